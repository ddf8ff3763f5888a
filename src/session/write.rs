//! `INSERT` and its kin: a query's rows brought to a table's columns, and then to its sink.

use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Field;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use futures::StreamExt;
use tokio::sync::mpsc;

use super::Session;
use super::resolve::Resolver;
use crate::batch::{Bounded, explain_failure};
use crate::catalog::{ColumnKind, Relation, Table};
use crate::connectors::file::partition::partition_directory;
use crate::connectors::sink::Replace;
use crate::disk::real_path;
use crate::formats::binary::column_type;
use crate::formats::cell_text;
use crate::sql::{Builder, Emit, Insert, InsertRows, ObjectKind, TableName, Target};
use crate::{Error, Result};

/// How many batches of a bounded write may wait for its sink.
const CHANNEL_BATCHES: usize = 4;

/// A query whose columns are the written columns of `table`.
pub struct Write {
    pub table: Table,
    pub plan: LogicalPlan,
    pub replace: Replace,
    pub emit: Option<Emit>,
    /// The columns of the table that the statement gives no value.
    pub omitted: Vec<usize>,
}

/// A column's index in its table, and the value that it gets.
type Assignment = (usize, Expr);

fn value_of(column: usize, assignments: &[Assignment]) -> Option<&Expr> {
    assignments.iter().find(|(assigned, _)| *assigned == column).map(|(_, value)| value)
}

/// The columns of `table` that get the columns of the rows of `insert`, in their order.
fn target_columns(insert: &Insert, table: &Table, fixed: &[Assignment]) -> Result<Vec<usize>> {
    let written = table.written_columns();
    if insert.columns.is_empty() {
        return Ok(written.into_iter().filter(|&column| value_of(column, fixed).is_none()).collect());
    }
    let targets = insert.columns.iter().map(|name| table.find(name)).collect::<Result<Vec<_>>>()?;
    for (index, column) in targets.iter().enumerate() {
        let name = &table.columns[*column].spelling;
        if targets[..index].contains(column) || value_of(*column, fixed).is_some() {
            return Err(Error::new(format!("`{name}` is given two values")).at_word(name));
        }
        if !written.contains(column) {
            return Err(Error::new(format!("`{name}` is not stored, so it takes no value")).at_word(name));
        }
    }
    Ok(targets)
}

impl Resolver<'_> {
    pub fn insert(&self, insert: Insert) -> Result<Write> {
        let table = self.target_table(&insert)?;
        let fixed = self.fixed_partitions(&insert, &table)?;
        let targets = target_columns(&insert, &table, &fixed)?;
        let plan = self.inserted_rows(&insert.rows, &table, &targets)?;
        let partitions = &table.written_columns()[table.stored.len()..];
        let is_dynamic = insert.rows != InsertRows::None && fixed.len() < partitions.len();
        let replace = if !insert.overwrite {
            Replace::Nothing
        } else if is_dynamic {
            Replace::Written
        } else {
            Replace::Under(self.fixed_directory(&table, &partitions[..fixed.len()], &fixed)?)
        };
        let emit = if let InsertRows::Query(_, emit) = insert.rows { emit } else { None };
        Ok(Write { emit, ..self.write(table, plan, &targets, fixed, replace)? })
    }

    /// The table that `insert` writes. One that is only a location has the columns of the query.
    fn target_table(&self, insert: &Insert) -> Result<Table> {
        match (&insert.target, &insert.rows) {
            (Target::Location(options), InsertRows::Query(query, _)) => {
                let (plan, names) = self.planner().query(query.clone())?;
                let field = |(name, field): (&String, &Arc<Field>)| {
                    Field::new(name, column_type(field.data_type(), &self.zone()), true)
                };
                let fields: Vec<_> = names.iter().zip(plan.schema().fields()).map(field).collect();
                self.anonymous(options, false, Some(&fields))
            }
            (Target::Location(_), _) => Err(Error::new("a query is needed here")),
            (Target::Table(name), _) => {
                let definition = self.definition(&TableName::of(name)?)?;
                if definition.create.kind != ObjectKind::Table || definition.create.materialized {
                    let name = &definition.name;
                    return Err(Error::new(format!("`{name}` is no table, so it cannot be written to")).at_word(name));
                }
                self.table(&definition)
            }
        }
    }

    /// The partition columns that `PARTITION (column = value)` gives a value.
    fn fixed_partitions(&self, insert: &Insert, table: &Table) -> Result<Vec<Assignment>> {
        let has_rows = matches!(insert.rows, InsertRows::Query(..) | InsertRows::Files(_));
        let mut fixed = Vec::new();
        for (name, value) in &insert.partition {
            let column = table.find(name)?;
            if table.columns[column].kind != ColumnKind::Partition {
                return Err(
                    Error::new(format!("`{name}` is no partition column of `{}`", table.name)).at_word(&name.value)
                );
            }
            match value {
                Some(value) => fixed.push((column, self.planner().expression(value.clone(), &DFSchema::empty())?)),
                None if has_rows => {}
                None => return Err(Error::new(format!("`{name}` needs a value")).at_word(&name.value)),
            }
        }
        Ok(fixed)
    }

    /// The plan of the `rows` for the `targets` of `table`: a query, files in the table's format, or no rows.
    fn inserted_rows(&self, rows: &InsertRows, table: &Table, targets: &[usize]) -> Result<LogicalPlan> {
        if let InsertRows::Query(query, _) = rows {
            let planner = self.planner();
            let types: Vec<_> = targets.iter().map(|&column| table.columns[column].field.data_type()).collect();
            let mut query = query.clone();
            planner.cast_values(&mut query, &types)?;
            let (plan, _) = planner.query(query)?;
            return Ok(plan);
        }
        let mut source = Table { is_managed: false, ..table.clone() };
        if let InsertRows::Files(path) = rows {
            source.name = path.clone();
            source.options.location = self.locate(path)?;
        }
        let scan = LogicalPlanBuilder::scan("rows", Arc::new(Relation::new(Arc::new(source), targets.to_vec())), None)?;
        Ok(scan.filter(lit(*rows != InsertRows::None))?.build()?)
    }

    /// The directory for the `fixed` values of the leading `partitions`.
    fn fixed_directory(&self, table: &Table, partitions: &[usize], fixed: &[Assignment]) -> Result<String> {
        let schema = DFSchema::empty();
        let zone = self.zone();
        let one_row = weir_core::batch::batch_of(schema.inner(), vec![], 1)?;
        let mut directories = Vec::new();
        for &index in partitions {
            let column = &table.columns[index];
            let name = &column.spelling;
            let value = value_of(index, fixed).ok_or_else(|| Error::new(format!("`{name}` needs a value")))?;
            let value = Builder::new(&schema, &zone).cast(value.clone(), column.field.data_type())?;
            let value = self.state.create_physical_expr(value, &schema)?.evaluate(&one_row)?.into_array(1)?;
            directories.push(partition_directory(name, cell_text(&value)?[0].as_deref()));
        }
        Ok(directories.join("/"))
    }

    /// A write of `plan`, whose columns go to `targets`. Other columns get their `fixed` value, or are omitted.
    pub fn write(
        &self,
        table: Table,
        plan: LogicalPlan,
        targets: &[usize],
        fixed: Vec<Assignment>,
        replace: Replace,
    ) -> Result<Write> {
        let given = plan.schema().columns();
        if given.len() != targets.len() {
            let names: Vec<_> = targets.iter().map(|&column| table.columns[column].spelling.as_str()).collect();
            return Err(Error::new(format!(
                "the query has {} columns, and `{}` takes {}: {}",
                given.len(),
                table.name,
                names.len(),
                names.join(", ")
            )));
        }
        self.check_no_stream_reads(&table)?;
        if table.options.location.capabilities().is_unbounded && replace != Replace::Nothing {
            return Err(Error::new("the records of a topic cannot be replaced")
                .with_help("declare its columns, and write INSERT INTO"));
        }
        let zone = self.zone();
        let builder = Builder::new(plan.schema(), &zone);
        let values: Vec<_> = targets.iter().copied().zip(given.into_iter().map(Expr::Column)).chain(fixed).collect();
        let mut columns = Vec::new();
        let mut omitted = Vec::new();
        for column in table.written_columns() {
            let value = value_of(column, &values);
            if value.is_none() {
                omitted.push(column);
            }
            columns.push(stored_value(&table, column, value.cloned().unwrap_or_default(), builder)?);
        }
        let plan = LogicalPlanBuilder::from(plan).project(columns)?.build()?;
        Ok(Write { table, plan, replace, emit: None, omitted })
    }

    /// Fails if a declared stream would read the files that are written to `table`.
    fn check_no_stream_reads(&self, table: &Table) -> Result<()> {
        let mut target = real_path(table.options.location.to_string().as_ref());
        if table.options.location.is_directory() {
            target.push(format!("weir.{}", table.options.format.written_extension()));
        }
        let definitions = self.session.catalog.lock().all_definitions()?;
        for stream in definitions.iter().filter(|it| it.create.kind == ObjectKind::Stream && it.lack.is_none()) {
            let pattern = real_path(self.options(stream)?.location.to_string().as_ref());
            let options = glob::MatchOptions { require_literal_separator: true, ..Default::default() };
            let matches = |path: &Path| {
                glob::Pattern::new(&pattern.to_string_lossy()).is_ok_and(|glob| glob.matches_path_with(path, options))
            };
            if target.starts_with(&pattern) || target.ancestors().any(matches) {
                return Err(Error::new(format!("`{}` is where the stream `{}` reads", table.name, stream.name))
                    .with_help("write somewhere else"));
            }
        }
        Ok(())
    }
}

/// `value` with the type and the name of a `column` of `table`, as an expression that fails where it breaks a constraint.
fn stored_value(table: &Table, column: usize, value: Expr, builder: Builder) -> Result<Expr> {
    let name = &table.columns[column].spelling;
    let field = &table.columns[column].field;
    let value = builder
        .cast(value, field.data_type())
        .map_err(|error| Error::new(format!("column `{name}`: {}", error.message())))?;
    let mut value = table.within_length(column, value, builder)?;
    if table.primary_key.contains(&column) || table.not_null.contains(&column) {
        let message = lit(format!("`{name}` of `{}` cannot be NULL", table.name));
        value = builder.expand("coalesce(a, raise_error(b))", &[value, message], &[])?;
    }
    Ok(value.alias(field.name()))
}

/// What the query of a bounded write tells the thread of its sink. A channel that closes before `Commit` aborts it.
enum Message {
    Rows(RecordBatch),
    Commit,
}

impl Session {
    /// Runs a bounded write. The table changes only if all of it succeeds.
    pub(super) async fn run_write(&self, write: Write) -> Result<()> {
        let name = write.table.name.clone();
        let plan = write.plan.clone();
        let memory_limit = self.context.memory_limit;
        let mut sink = tokio::task::spawn_blocking(move || write.batch_sink(memory_limit)).await??;
        let (sender, mut messages) = mpsc::channel(CHANNEL_BATCHES);
        let writer = tokio::task::spawn_blocking(move || {
            while let Some(message) = messages.blocking_recv() {
                match message {
                    Message::Rows(batch) => sink.write(&batch)?,
                    Message::Commit => return sink.commit(),
                }
            }
            Ok(())
        });
        // A message cannot be sent only if the writer has failed, and then the error is the writer's.
        let produce = async move {
            let mut rows = Bounded::plan(plan, &self.state(), &self.context).await?.start()?;
            while let Some(batch) = rows.next().await {
                let batch = batch.map_err(explain_failure)?;
                self.rows_written.fetch_add(batch.num_rows(), std::sync::atomic::Ordering::Relaxed);
                if sender.send(Message::Rows(batch)).await.is_err() {
                    return Ok(());
                }
            }
            drop(rows);
            let _ = sender.send(Message::Commit).await;
            Ok(())
        };
        let produced = self.until_stopped(produce).await;
        writer.await??;
        produced?;
        self.context.observer.batch(None);
        self.context.inputs.forget(&name);
        Ok(())
    }
}
