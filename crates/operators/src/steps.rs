//! Steps that keep no state, so that any core may apply them to any chunk.

mod readable;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::array::{Array, ArrayRef, ListArray, RecordBatch, UInt32Array};
use arrow::compute::{filter_record_batch, take};
use arrow::datatypes::SchemaRef;
use datafusion_common::cast::{as_boolean_array, as_list_array};
use datafusion_physical_expr::PhysicalExprRef;

use super::{Aggregation, Changes, Context, Lookup, Operator, batch_of, without_rows};
use weir_core::{Error, Result};

/// What a step of a pipeline has given, and what it holds. Clones count together.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<[AtomicUsize; 2]>);

impl Meter {
    pub fn add_rows(&self, rows: usize) {
        self.0[0].fetch_add(rows, Relaxed);
    }

    pub fn set_bytes(&self, bytes: usize) {
        self.0[1].store(bytes, Relaxed);
    }

    /// The rows and the bytes.
    pub fn read(&self) -> (usize, usize) {
        (self.0[0].load(Relaxed), self.0[1].load(Relaxed))
    }
}

#[derive(Clone, Debug)]
pub enum Step {
    /// Only notes how many rows pass.
    Count(Meter),
    Filter(PhysicalExprRef),
    Project(Vec<PhysicalExprRef>, SchemaRef),
    /// Fails, with this cause, on a row that has NULL in this column.
    Require(usize, String),
    Lookup(Arc<Lookup>),
    /// Gives a row for each item of these arrays, side by side, and one for a NULL array if `keeps_nulls`.
    Unnest {
        lists: Vec<usize>,
        keeps_nulls: bool,
        schema: SchemaRef,
    },
    /// Sums the rows up as keys and partial states.
    PreAggregate(Arc<Aggregation>),
}

impl Step {
    /// Applies the step. `origins` follows which input row each row came from.
    fn apply(&self, batch: RecordBatch, origins: Option<&mut Vec<u32>>) -> Result<RecordBatch> {
        let rows = batch.num_rows();
        match self {
            Self::Filter(predicate) => {
                let keep = predicate.evaluate(&batch)?.into_array(rows)?;
                let keep = as_boolean_array(&keep)?;
                if let Some(origins) = origins {
                    let mut keep = keep.iter();
                    origins.retain(|_| keep.next().flatten() == Some(true));
                }
                Ok(filter_record_batch(&batch, keep)?)
            }
            Self::Project(expressions, schema) => {
                let columns = expressions.iter().map(|expression| expression.evaluate(&batch)?.into_array(rows));
                batch_of(schema, columns.collect::<Result<_, _>>()?, rows)
            }
            Self::Require(column, cause) if batch.column(*column).null_count() > 0 => Err(Error::in_data(cause)),
            Self::Lookup(lookup) => lookup.apply(&batch).map(|result| traced(result, origins)),
            Self::Unnest { lists, keeps_nulls, schema } => {
                unnest(&batch, lists, *keeps_nulls, schema).map(|result| traced(result, origins))
            }
            Self::PreAggregate(aggregation) if origins.is_none() => aggregation.pre_aggregate(&batch),
            Self::Require(..) | Self::PreAggregate(_) | Self::Count(_) => Ok(batch),
        }
    }
}

fn traced((batch, sources): (RecordBatch, Vec<u32>), origins: Option<&mut Vec<u32>>) -> RecordBatch {
    if let Some(origins) = origins {
        *origins = sources.into_iter().map(|row| origins[row as usize]).collect();
    }
    batch
}

fn unnest(
    batch: &RecordBatch,
    lists: &[usize],
    keeps_nulls: bool,
    schema: &SchemaRef,
) -> Result<(RecordBatch, Vec<u32>)> {
    let arrays = lists.iter().map(|&column| as_list_array(batch.column(column))).collect::<Result<Vec<_>, _>>()?;
    let length = |array: &ListArray, row| if array.is_valid(row) { array.value_length(row) } else { 0 };
    let count = |row| {
        arrays
            .iter()
            .map(|array| length(array, row).max(i32::from(keeps_nulls && array.is_null(row))))
            .max()
            .unwrap_or(0)
    };
    let items: Vec<(usize, i32)> =
        (0..batch.num_rows()).flat_map(|row| (0..count(row)).map(move |item| (row, item))).collect();
    let sources = UInt32Array::from_iter_values(items.iter().map(|(row, _)| *row as u32));
    let column = |(place, values): (usize, &ArrayRef)| match lists
        .iter()
        .position(|&list| list == place)
        .map(|list| arrays[list])
    {
        Some(array) => {
            let offsets = items
                .iter()
                .map(|&(row, item)| (item < length(array, row)).then(|| (array.offsets()[row] + item) as u32));
            take(array.values(), &offsets.collect::<UInt32Array>(), None)
        }
        None => take(values, &sources, None),
    };
    let columns = batch.columns().iter().enumerate().map(column).collect::<Result<_, _>>()?;
    Ok((batch_of(schema, columns, items.len())?, sources.values().to_vec()))
}

/// A row on which a step failed.
#[derive(Clone, Debug)]
pub struct Failure {
    pub row: usize,
    pub cause: String,
}

/// What steps made of a batch.
pub struct Applied {
    /// The result for the rows on which nothing failed.
    pub rows: RecordBatch,
    /// The other rows, in order.
    pub failures: Vec<Failure>,
    counts: Vec<(Meter, usize)>,
}

impl Applied {
    /// The rows, once they are sure to be used. Only then do they count.
    pub fn counted(self) -> RecordBatch {
        self.counts.iter().for_each(|(meter, rows)| meter.add_rows(*rows));
        self.rows
    }
}

/// Steps in a row. A row on which one fails costs that row alone.
#[derive(Clone, Debug, Default)]
pub struct Steps(pub Vec<Step>);

impl Steps {
    pub fn apply(&self, batch: &RecordBatch) -> Result<Applied> {
        self.run(batch.clone()).or_else(|error| {
            let mut failures = Vec::new();
            self.find_failures(batch, 0, error, &mut failures);
            let applied = self.run(without_rows(batch, failures.iter().map(|failure| failure.row))?)?;
            Ok(Applied { failures, ..applied })
        })
    }

    /// As [`Self::apply`], but before any pre-aggregation, and with the row of `batch` that each result came from.
    pub fn select(&self, batch: &RecordBatch) -> Result<(RecordBatch, Vec<u32>, Vec<Failure>)> {
        let trace = |batch, origins: &mut Vec<u32>| {
            self.0.iter().try_fold(batch, |batch, step| step.apply(batch, Some(origins)))
        };
        let all = || (0..batch.num_rows() as u32).collect::<Vec<_>>();
        let (mut origins, mut failures) = (all(), Vec::new());
        let result = trace(batch.clone(), &mut origins).or_else(|error| {
            self.find_failures(batch, 0, error, &mut failures);
            origins = all();
            origins.retain(|&row| failures.binary_search_by_key(&(row as usize), |failure| failure.row).is_err());
            trace(without_rows(batch, failures.iter().map(|failure| failure.row))?, &mut origins)
        })?;
        Ok((result, origins, failures))
    }

    fn run(&self, mut rows: RecordBatch) -> Result<Applied> {
        let mut counts = Vec::new();
        for step in &self.0 {
            match step {
                Step::Count(meter) => counts.push((meter.clone(), rows.num_rows())),
                step => rows = step.apply(rows, None)?,
            }
        }
        Ok(Applied { rows, failures: Vec::new(), counts })
    }

    /// Halves a batch that failed with `error` until single rows are to blame.
    fn find_failures(&self, batch: &RecordBatch, first_row: usize, error: Error, found: &mut Vec<Failure>) {
        let rows = batch.num_rows();
        if rows <= 1 {
            return found.extend((rows == 1).then(|| Failure { row: first_row, cause: error.message().to_owned() }));
        }
        for (start, length) in [(0, rows / 2), (rows / 2, rows - rows / 2)] {
            let half = batch.slice(start, length);
            if let Err(error) = self.run(half.clone()) {
                self.find_failures(&half, first_row + start, error, found);
            }
        }
    }
}

impl Operator for Steps {
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let mut changes = Changes::default();
        for input in inputs {
            // A row that fails here failed when it was inserted too, so there is nothing to take back.
            changes.deleted.extend(self.open_rows(input.deleted)?);
            for batch in input.inserted {
                let mut applied = self.apply(&batch)?;
                if !applied.failures.is_empty() {
                    let rows = readable::readable(&self.0, &batch)?;
                    let failures = applied.failures.drain(..);
                    context.failed.extend(failures.map(|failure| (rows.slice(failure.row, 1), failure.cause)));
                }
                changes.inserted.push(applied.counted());
            }
        }
        Ok(changes)
    }

    fn open_rows(&mut self, input: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        input.iter().map(|batch| Ok(self.apply(batch)?.rows)).collect()
    }
}
