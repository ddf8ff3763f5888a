//! `INSERT` and its kin: rows brought to a table's columns, and then to its sink.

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
use crate::batch::Bounded;
use crate::batch::explain_failure;
use crate::catalog::{ColumnKind, Relation, Table};
use crate::connectors::file::partition::partition_directory;
use crate::connectors::sink;
use crate::connectors::sink::Replace;
use crate::disk::real_path;
use crate::formats::binary::column_type;
use crate::formats::cell_text;
use crate::sql::{Builder, Emit, Insert, InsertRows, ObjectKind, TableName, Target};
use crate::{Error, Result};

/// A query whose columns are the written columns of `table`.
pub struct Write {
    pub table: Table,
    pub plan: LogicalPlan,
    pub replace: Replace,
    pub emit: Option<Emit>,
}

impl Resolver<'_> {
    pub fn insert(&self, insert: Insert) -> Result<Write> {
        let table = match (&insert.target, &insert.rows) {
            (Target::Location(options), InsertRows::Query(query, _)) => {
                let (plan, names) = self.planner().query(query.clone())?;
                let field = |(name, field): (&String, &Arc<Field>)| {
                    Field::new(name, column_type(field.data_type(), &self.zone()), true)
                };
                self.anonymous(
                    options,
                    false,
                    Some(&names.iter().zip(plan.schema().fields()).map(field).collect::<Vec<_>>()),
                )?
            }
            (Target::Table(name), _) => match self.definition(&TableName::of(name)?)? {
                definition if definition.create.kind == ObjectKind::Table && !definition.create.materialized => {
                    self.table(&definition)?
                }
                other => {
                    return Err(Error::new(format!("`{}` is no table, so it cannot be written to", other.name))
                        .at_word(&other.name));
                }
            },
            (Target::Location(_), _) => return Err(Error::new("a query is needed here")),
        };

        let mut fixed = Vec::new();
        for (name, value) in &insert.partition {
            let column = table.find(name)?;
            if table.columns[column].kind != ColumnKind::Partition {
                return Err(
                    Error::new(format!("`{name}` is no partition column of `{}`", table.name)).at_word(&name.value)
                );
            }
            if value.is_none() && !matches!(insert.rows, InsertRows::Query(..) | InsertRows::Files(_)) {
                return Err(Error::new(format!("`{name}` needs a value")).at_word(&name.value));
            }
            fixed.extend(
                value
                    .clone()
                    .map(|value| self.planner().expression(value, &DFSchema::empty()))
                    .transpose()?
                    .map(|it| (column, it)),
            );
        }
        let mut targets = insert.columns.iter().map(|name| table.find(name)).collect::<Result<Vec<_>>>()?;
        if targets.is_empty() {
            targets = table
                .written_columns()
                .into_iter()
                .filter(|column| fixed.iter().all(|(given, _)| given != column))
                .collect();
        }
        for (place, column) in targets.iter().enumerate() {
            let name = &table.columns[*column].spelling;
            if targets[..place].contains(column) || fixed.iter().any(|(given, _)| given == column) {
                return Err(Error::new(format!("`{name}` is given two values")).at_word(name));
            } else if !table.written_columns().contains(column) {
                return Err(Error::new(format!("`{name}` is not stored, so it takes no value")).at_word(name));
            }
        }
        let plan = match &insert.rows {
            InsertRows::Query(query, _) => {
                let (planner, mut query) = (self.planner(), query.clone());
                planner.cast_values(
                    &mut query,
                    &targets.iter().map(|&column| table.columns[column].field.data_type()).collect::<Vec<_>>(),
                )?;
                planner.query(query)?.0
            }
            rows => {
                let mut source = Table { is_managed: false, ..table.clone() };
                if let InsertRows::Files(path) = rows {
                    (source.name, source.options.location) = (path.clone(), self.locate(path)?);
                }
                let scan =
                    LogicalPlanBuilder::scan("rows", Arc::new(Relation::new(Arc::new(source), targets.clone())), None)?;
                scan.filter(lit(*rows != InsertRows::None))?.build()?
            }
        };
        let partitions = &table.written_columns()[table.stored.len()..];
        let is_dynamic = insert.rows != InsertRows::None && fixed.len() < partitions.len();
        let replace = match insert.overwrite {
            false => Replace::Nothing,
            true if is_dynamic => Replace::Written,
            true => Replace::Under(self.directory(&table, &partitions[..fixed.len()], &fixed)?),
        };
        let emit = if let InsertRows::Query(_, emit) = insert.rows { emit } else { None };
        Ok(Write { emit, ..self.write(table, plan, &targets, fixed, replace)? })
    }

    /// The directory for the `fixed` values of the leading `partitions`.
    fn directory(&self, table: &Table, partitions: &[usize], fixed: &[(usize, Expr)]) -> Result<String> {
        let (schema, zone) = (DFSchema::empty(), self.zone());
        let directory = |&column: &usize| {
            let (name, field) = (&table.columns[column].spelling, &table.columns[column].field);
            let value = fixed
                .iter()
                .find(|(given, _)| *given == column)
                .ok_or_else(|| Error::new(format!("`{name}` needs a value")))?;
            let value = Builder::new(&schema, &zone).cast(value.1.clone(), field.data_type())?;
            let no_columns = crate::operators::batch_of(schema.inner(), vec![], 1)?;
            let value = self.state.create_physical_expr(value, &schema)?.evaluate(&no_columns)?.into_array(1)?;
            Ok(partition_directory(name, cell_text(&value)?[0].as_deref()))
        };
        Ok(partitions.iter().map(directory).collect::<Result<Vec<_>>>()?.join("/"))
    }

    /// A write of `plan`, whose columns go to `targets`. Other columns get their `fixed` value, or NULL; in a
    /// database they are left alone.
    pub fn write(
        &self,
        mut table: Table,
        plan: LogicalPlan,
        targets: &[usize],
        fixed: Vec<(usize, Expr)>,
        replace: Replace,
    ) -> Result<Write> {
        let (given, zone) = (plan.schema().columns(), self.zone());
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
        let builder = Builder::new(plan.schema(), &zone);
        let values: Vec<_> = targets.iter().copied().zip(given.into_iter().map(Expr::Column)).chain(fixed).collect();
        if table.options.location.capabilities().payload.is_rows() {
            table.omitted = table.written_columns();
            table.omitted.retain(|column| values.iter().all(|(target, _)| target != column));
        }
        let convert = |column: usize| {
            let (name, field) = (&table.columns[column].spelling, &table.columns[column].field);
            let value =
                values.iter().find(|(target, _)| *target == column).map(|(_, value)| value.clone()).unwrap_or_default();
            let mut value = builder
                .cast(value, field.data_type())
                .map_err(|error| Error::new(format!("column `{name}`: {}", error.message())))?;
            value = table.within_length(column, value, builder)?;
            if table.primary_key.contains(&column) || table.not_null.contains(&column) {
                value = builder.expand(
                    "coalesce(a, raise_error(b))",
                    &[value, lit(format!("`{name}` of `{}` cannot be NULL", table.name))],
                    &[],
                )?;
            }
            Ok(value.alias(field.name()))
        };
        let columns = table.written_columns().into_iter().map(convert).collect::<Result<Vec<_>>>()?;
        Ok(Write { plan: LogicalPlanBuilder::from(plan).project(columns)?.build()?, table, replace, emit: None })
    }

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
                glob::Pattern::new(&pattern.to_string_lossy()).is_ok_and(|it| it.matches_path_with(path, options))
            };
            if target.starts_with(&pattern) || target.ancestors().any(matches) {
                return Err(Error::new(format!("`{}` is where the stream `{}` reads", table.name, stream.name))
                    .with_help("write somewhere else"));
            }
        }
        Ok(())
    }
}

impl Session {
    /// Runs a bounded write. The table changes only if all of it succeeds.
    pub(super) async fn run_write(&self, Write { table, plan, replace, .. }: Write) -> Result<()> {
        let name = table.name.clone();
        let mut sink = tokio::task::spawn_blocking(move || sink::open(&table, replace)).await??;
        // `None` says that all the rows have come. A channel that closes without it calls the write off.
        let (sender, mut batches) = mpsc::channel::<Option<RecordBatch>>(4);
        let writer = tokio::task::spawn_blocking(move || {
            while let Some(batch) = batches.blocking_recv() {
                match batch {
                    Some(batch) => sink.write(&batch)?,
                    None => return sink.commit(),
                }
            }
            Ok(())
        });
        let produce = async move {
            let mut rows = Bounded::plan(plan, &self.state(), &self.shared).await?.start()?;
            while let Some(batch) = rows.next().await {
                let batch = batch.map_err(explain_failure)?;
                self.rows_written.fetch_add(batch.num_rows(), std::sync::atomic::Ordering::Relaxed);
                if sender.send(Some(batch)).await.is_err() {
                    return Ok(());
                }
            }
            drop(rows);
            sender.send(None).await.or(Ok(()))
        };
        let produced = self.until_stopped(produce).await;
        writer.await?.and(produced)?;
        self.shared.observer.batch(None);
        self.shared.inputs.forget(&name);
        Ok(())
    }
}
