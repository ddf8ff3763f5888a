//! Tables and steps as they are sent to an executor. No password or key goes with them: it has its own.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weir_decode::Convention;

use super::codec::Codec;
use crate::catalog::{Table, TableOptions};
use crate::disk::Blob;
use crate::format::Kind;
use crate::operator::{AggregateCall, Aggregation, Lateness, Step, Steps};
use crate::plan::Branch;
use crate::source::{FileEntry, Location};
use crate::sql::{Planner, Portable, Resolved, Statement, TableName, Tables, Written};
use crate::{Error, Result, Script};

pub fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|error| Error::io("write to the cluster", error))
}

pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| Error::io("understand the cluster", error))
}

/// Batches of one schema, or the schema alone.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Blob", into = "Blob")]
pub struct Batches(pub SchemaRef, pub Vec<RecordBatch>);

impl From<Batches> for Blob {
    fn from(Batches(schema, batches): Batches) -> Self {
        let written = StreamWriter::try_new(Vec::new(), &schema).and_then(|mut writer| {
            batches.iter().try_for_each(|batch| writer.write(batch))?;
            writer.into_inner()
        });
        // No bytes are no stream, so the other side fails.
        Self(written.unwrap_or_default())
    }
}

impl TryFrom<Blob> for Batches {
    type Error = Error;

    fn try_from(Blob(bytes): Blob) -> Result<Self> {
        let reader = StreamReader::try_new(&bytes[..], None)?;
        Ok(Self(reader.schema(), reader.collect::<Result<_, _>>()?))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SentTable {
    name: String,
    options: Written,
    is_stream: bool,
    columns: Batches,
    partitions: Vec<String>,
    sql: Option<String>,
    inferred: Inferred,
    /// The name, the path and the size of each file.
    files: Vec<(String, PathBuf, u64)>,
}

/// What the client has learnt from the files themselves.
#[derive(Debug, Serialize, Deserialize)]
struct Inferred {
    kind: Kind,
    delimiter: u8,
    escape: Option<u8>,
    header: Option<bool>,
    has_optional_columns: bool,
    has_decimal_commas: bool,
    is_guessed: bool,
    is_lenient: bool,
    is_sampled: bool,
    blank_columns: Vec<usize>,
}

struct NoTables;

impl Tables for NoTables {
    fn resolve(&self, _: &TableName) -> Result<Resolved> {
        Err(Error::new("a computed column cannot read a table"))
    }

    fn current_schema(&self) -> &str {
        "default"
    }
}

impl SentTable {
    pub fn of(table: &Table, files: &[FileEntry]) -> Result<Self> {
        let (options, format) = (&table.options, &table.options.format);
        let is_http = matches!(&options.location, Location::Objects(address) if address.family() == "http");
        if !options.location.has_files() || is_http {
            return Err(Error::new(format!("executors cannot read {}", options.location)));
        }
        let written: Vec<_> = table.written_columns().into_iter().map(|place| &table.columns[place]).collect();
        let fields: Vec<_> =
            written.iter().map(|it| Field::new(&it.spelling, it.field.data_type().clone(), true)).collect();
        let file = |it: &FileEntry| (it.name.to_string(), std::path::absolute(&it.path).unwrap_or_default(), it.size);
        let whereabouts =
            if let Location::Objects(address) = &options.location { address.whereabouts() } else { Vec::new() };
        Ok(Self {
            name: table.name.clone(),
            options: options
                .written
                .iter()
                .cloned()
                .chain(whereabouts)
                .chain([("location".into(), options.location.to_string())])
                .collect(),
            is_stream: options.is_stream,
            columns: Batches(Schema::new(fields).into(), Vec::new()),
            partitions: written[table.stored.len()..].iter().map(|it| it.field.name().clone()).collect(),
            sql: table.sql.clone(),
            inferred: Inferred {
                kind: format.kind,
                delimiter: format.syntax.delimiter,
                escape: format.syntax.escape,
                header: format.header,
                has_optional_columns: format.has_optional_columns,
                has_decimal_commas: format.notation.decimal == Some(Convention::European),
                is_guessed: format.notation.is_guessed,
                is_lenient: format.notation.is_lenient,
                is_sampled: options.is_sampled,
                blank_columns: format.blank_columns.clone(),
            },
            files: files.iter().map(file).collect(),
        })
    }

    /// The table again, and its files. This blocks.
    pub fn receive(&self, state: &SessionState) -> Result<(Arc<Table>, Vec<FileEntry>)> {
        let (mut options, inferred) = (TableOptions::parse(&self.options, self.is_stream, |_| None)?, &self.inferred);
        if options.format.kind != inferred.kind {
            options.set_kind(inferred.kind);
        }
        let format = &mut options.format;
        format.syntax.escape = inferred.escape;
        format.notation.is_lenient = inferred.is_lenient;
        (format.syntax.delimiter, format.header, format.has_optional_columns) =
            (inferred.delimiter, inferred.header, inferred.has_optional_columns);
        (format.notation.is_guessed, format.blank_columns, options.is_sampled) =
            (inferred.is_guessed, inferred.blank_columns.clone(), inferred.is_sampled);
        format.notation.decimal =
            inferred.has_decimal_commas.then_some(Convention::European).or(format.notation.decimal);
        let files = self.find_files(&options.location).map_err(|error| match &options.location {
            Location::Objects(_) => Error::in_data(format!("on an executor: {}", error.message()))
                .with_help("no key is sent to executors: give each its own, in its variables"),
            _ => error,
        })?;

        let (planner, fields): (_, Vec<_>) =
            (Planner::new(state, &NoTables), self.columns.0.fields().iter().map(|it| (**it).clone()).collect());
        let table = Table::new(&self.name, options, &fields, &self.partitions, planner.zone())?;
        let statement = self.sql.as_deref().map(|sql| Script::from(sql).parse(&HashMap::new())).transpose()?;
        Ok(match statement.and_then(|mut all| all.pop()) {
            Some((Statement::Create(create), _)) => (table.complete(&create, &planner)?.into(), files),
            _ => (table.into(), files),
        })
    }

    fn find_files(&self, location: &Location) -> Result<Vec<FileEntry>> {
        let objects = if let Location::Objects(_) = location { location.present_files()? } else { Vec::new() };
        let find = |(name, path, size): &(String, PathBuf, u64)| {
            let found = match objects.binary_search_by(|it| (*it.name).cmp(name)) {
                Ok(place) => Some(objects[place].clone()).filter(|it| it.size == *size),
                Err(_) => path
                    .metadata()
                    .ok()
                    .filter(|it| it.len() >= *size)
                    .map(|metadata| FileEntry::new(path.clone(), &metadata)),
            };
            let mut entry = found.ok_or_else(|| {
                Error::in_data(format!("an executor cannot find {name} as the client saw it"))
                    .with_help("keep the files in an object store, or at the same path on every machine")
            })?;
            (entry.name, entry.size) = (name.as_str().into(), *size);
            Ok(entry)
        };
        self.files.iter().map(find).collect()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SentBranch {
    columns: Vec<usize>,
    event_times: Vec<usize>,
    lateness: Vec<Lateness>,
    query: usize,
    awaited_streams: String,
    steps: Vec<SentStep>,
}

#[derive(Debug, Serialize, Deserialize)]
enum SentStep {
    Filter(Blob),
    Project(Blob, Batches),
    Require(usize, String),
    PreAggregate { keys: usize, calls: Vec<SentCall>, output: Batches },
}

#[derive(Debug, Serialize, Deserialize)]
struct SentCall {
    name: String,
    arguments: std::ops::Range<usize>,
    filter: Option<usize>,
    /// For each of the last arguments, whether it sorts descending and with NULL first.
    order: Vec<(bool, bool)>,
    is_distinct: bool,
    ignores_nulls: bool,
}

/// Expressions travel as the projection of a table with no rows.
fn send_expressions(exprs: &[PhysicalExprRef], input: &SchemaRef) -> Result<Blob> {
    let named = exprs.iter().enumerate().map(|(place, expr)| (expr.clone(), place.to_string()));
    let plan = ProjectionExec::try_new(named, Arc::new(EmptyExec::new(input.clone())))?;
    Ok(Blob(physical_plan_to_bytes_with_extension_codec(Arc::new(plan), &Codec::default())?.into()))
}

fn receive_expressions(Blob(bytes): &Blob, context: &TaskContext) -> Result<Vec<PhysicalExprRef>> {
    let plan = physical_plan_from_bytes_with_extension_codec(bytes, context, &Codec::default())?;
    Ok(plan.downcast_ref::<ProjectionExec>().iter().flat_map(|it| it.expr()).map(|it| it.expr.clone()).collect())
}

impl SentBranch {
    /// Fails unless the branch ends in partial aggregates, which are small, and needs nothing but its rows.
    pub fn of(branch: &Branch) -> Result<Self> {
        let (mut schema, mut steps) = (Arc::new(branch.table.schema(&branch.columns)), Vec::new());
        for step in &branch.steps.0 {
            steps.push(match step {
                Step::Count(_) => continue,
                Step::Filter(condition) => {
                    SentStep::Filter(send_expressions(std::slice::from_ref(condition), &schema)?)
                }
                Step::Project(exprs, output) => SentStep::Project(
                    send_expressions(exprs, &std::mem::replace(&mut schema, output.clone()))?,
                    Batches(output.clone(), Vec::new()),
                ),
                Step::Require(column, cause) => SentStep::Require(*column, cause.clone()),
                Step::PreAggregate(aggregation) => SentStep::PreAggregate {
                    keys: aggregation.key_count(),
                    calls: aggregation.calls.iter().map(SentCall::of).collect(),
                    output: Batches(aggregation.output.clone(), Vec::new()),
                },
                Step::Lookup(_) | Step::Unnest { .. } => {
                    return Err(Error::new("a query joins or explodes its rows before it adds them up"));
                }
            });
        }
        if !matches!(steps.last(), Some(SentStep::PreAggregate { .. })) {
            return Err(Error::new("a query needs each of its rows, in order"));
        }
        Ok(Self {
            columns: branch.columns.clone(),
            event_times: branch.event_times.clone(),
            lateness: branch.lateness.clone(),
            query: branch.query,
            awaited_streams: branch.awaited_streams.clone(),
            steps,
        })
    }

    pub fn receive(&self, table: &Arc<Table>, context: &TaskContext) -> Result<Branch> {
        let (mut schema, mut steps) = (Arc::new(table.schema(&self.columns)), Vec::new());
        for step in &self.steps {
            match step {
                SentStep::Filter(condition) => {
                    steps.extend(receive_expressions(condition, context)?.into_iter().map(Step::Filter))
                }
                SentStep::Project(exprs, Batches(output, _)) => {
                    steps.push(Step::Project(receive_expressions(exprs, context)?, output.clone()));
                    schema = output.clone();
                }
                SentStep::Require(column, cause) => steps.push(Step::Require(*column, cause.clone())),
                SentStep::PreAggregate { keys, calls, output } => {
                    let calls = calls.iter().map(|call| call.receive(&schema)).collect::<Result<_>>()?;
                    steps.push(Step::PreAggregate(Aggregation::new(*keys, calls, output.0.clone())?.into()));
                }
            }
        }
        Ok(Branch {
            table: table.clone(),
            columns: self.columns.clone(),
            event_times: self.event_times.clone(),
            steps: Steps(steps),
            lateness: self.lateness.clone(),
            query: self.query,
            awaited_streams: self.awaited_streams.clone(),
        })
    }
}

impl SentCall {
    fn of(AggregateCall { function, arguments, filter }: &AggregateCall) -> Self {
        Self {
            name: function.fun().name().to_owned(),
            arguments: arguments.clone(),
            filter: *filter,
            order: function.order_bys().iter().map(|by| (by.options.descending, by.options.nulls_first)).collect(),
            is_distinct: function.is_distinct(),
            ignores_nulls: function.ignore_nulls(),
        }
    }

    fn receive(&self, input: &SchemaRef) -> Result<AggregateCall> {
        let column = |place: usize| Arc::new(Column::new(input.field(place).name(), place)) as PhysicalExprRef;
        let mut columns: Vec<_> = self.arguments.clone().map(column).collect();
        let sorted = columns.split_off(columns.len() - self.order.len()).into_iter().zip(&self.order);
        let order = sorted.map(|(expr, &(descending, nulls_first))| {
            PhysicalSortExpr::new(expr, SortOptions { descending, nulls_first })
        });
        let builder = AggregateExprBuilder::new(Portable::DataFusion.aggregate(&self.name)?, columns)
            .schema(input.clone())
            .alias(&self.name);
        let function = builder
            .order_by(order.collect())
            .with_distinct(self.is_distinct)
            .with_ignore_nulls(self.ignores_nulls)
            .build()?;
        Ok(AggregateCall { function: function.into(), arguments: self.arguments.clone(), filter: self.filter })
    }
}
