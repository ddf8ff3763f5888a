//! Transformations that keep no state, so that any core may apply them to any chunk.

mod meter;
mod readable;
mod unnest;

use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use datafusion_common::cast::as_boolean_array;
use datafusion_physical_expr::PhysicalExprRef;
use weir_core::batch::{batch_of, without_rows};
use weir_core::{Changes, Error, Result};

pub use self::meter::{Meter, StateSize};
use self::readable::readable;
use self::unnest::unnest;
use crate::{Aggregation, FailedRow, LookupJoin, Workers};

/// One stateless transformation. Whether it fails on a row must not depend on the other rows of the batch.
#[derive(Clone, Debug)]
pub enum Step {
    /// Only counts the rows that pass.
    Count(Meter),
    /// Keeps the rows for which the predicate is true.
    Filter(PhysicalExprRef),
    /// Computes the columns of this schema.
    Project(Vec<PhysicalExprRef>, SchemaRef),
    /// Fails, with this cause, on a row that has NULL in this column.
    Require(usize, String),
    /// Joins the rows with a table.
    Lookup(Arc<LookupJoin>),
    /// Gives a row for each item of some arrays. Several arrays go side by side, the shorter ones padded with NULLs.
    Unnest {
        /// The columns of the arrays.
        lists: Vec<usize>,
        /// Whether a NULL array gives one row, and not none.
        keeps_nulls: bool,
        /// The columns of the result, in which each array is replaced by its item.
        schema: SchemaRef,
    },
    /// Turns the rows into a partial.
    PreAggregate(Arc<Aggregation>),
}

/// The result of a step that may repeat rows.
pub(crate) struct TracedRows {
    pub rows: RecordBatch,
    /// For each row, the row of the step's input that it came from.
    pub origins: Vec<u32>,
}

impl TracedRows {
    /// Gives the rows, and carries the `origins` of the step's input over to them.
    fn into_rows(self, origins: Option<&mut Vec<u32>>) -> RecordBatch {
        if let Some(origins) = origins {
            *origins = self.origins.into_iter().map(|row| origins[row as usize]).collect();
        }
        self.rows
    }
}

impl Step {
    /// Applies the step. If `origins` has a number for each row of `batch`, it is left with that of each result row.
    ///
    /// A row of a partial has no one origin, so pre-aggregation is skipped when there are `origins`.
    fn apply(&self, batch: RecordBatch, origins: Option<&mut Vec<u32>>) -> Result<RecordBatch> {
        let row_count = batch.num_rows();
        match self {
            Self::Count(_) => Ok(batch),
            Self::Filter(predicate) => {
                let mask = predicate.evaluate(&batch)?.into_array(row_count)?;
                let mask = as_boolean_array(&mask)?;
                if let Some(origins) = origins {
                    let mut is_kept = mask.iter();
                    origins.retain(|_| is_kept.next().flatten() == Some(true));
                }
                Ok(filter_record_batch(&batch, mask)?)
            }
            Self::Project(expressions, schema) => {
                let columns = expressions.iter().map(|expression| expression.evaluate(&batch)?.into_array(row_count));
                batch_of(schema, columns.collect::<Result<_, _>>()?, row_count)
            }
            Self::Require(column, cause) if batch.column(*column).null_count() > 0 => Err(Error::in_data(cause)),
            Self::Require(..) => Ok(batch),
            Self::Lookup(join) => Ok(join.apply(&batch)?.into_rows(origins)),
            Self::Unnest { lists, keeps_nulls, schema } => {
                Ok(unnest(&batch, lists, *keeps_nulls, schema)?.into_rows(origins))
            }
            Self::PreAggregate(_) if origins.is_some() => Ok(batch),
            Self::PreAggregate(aggregation) => aggregation.pre_aggregate(&batch),
        }
    }
}

/// A row on which a step failed.
#[derive(Clone, Debug)]
pub struct RowFailure {
    /// The index of the row in the batch that the steps were given.
    pub row: usize,
    /// The error's message.
    pub cause: String,
}

/// What [`Steps::apply`] made of a batch.
pub struct Applied {
    /// The result for the rows on which nothing failed.
    pub rows: RecordBatch,
    /// The other rows, in order.
    pub failures: Vec<RowFailure>,
    /// How many rows passed each [`Step::Count`].
    counts: Vec<(Meter, usize)>,
}

impl Applied {
    /// Gives the rows and adds them to the meters. Call it only once the rows are sure to be used.
    pub fn counted(self) -> RecordBatch {
        for (meter, rows) in &self.counts {
            meter.add_rows(*rows);
        }
        self.rows
    }
}

/// What [`Steps::select`] made of a batch.
pub struct Selection {
    /// The result for the rows on which nothing failed.
    pub rows: RecordBatch,
    /// For each row of the result, the row of the batch that it came from.
    pub origins: Vec<u32>,
    /// The rows of the batch on which a step failed, in order.
    pub failures: Vec<RowFailure>,
}

/// A chain of steps. A row on which one fails is left out, and the other rows of its batch go on.
#[derive(Clone, Debug, Default)]
pub struct Steps(pub Vec<Step>);

impl Steps {
    /// Applies all the steps to `batch`.
    pub fn apply(&self, batch: &RecordBatch) -> Result<Applied> {
        let error = match self.run(batch.clone()) {
            Ok(applied) => return Ok(applied),
            Err(error) => error,
        };
        let mut failures = Vec::new();
        self.find_failures(batch, 0, error, &mut failures);
        let applied = self.run(without_rows(batch, failures.iter().map(|failure| failure.row))?)?;
        Ok(Applied { failures, ..applied })
    }

    /// Applies the steps other than pre-aggregation, and says which row of `batch` each result came from.
    pub fn select(&self, batch: &RecordBatch) -> Result<Selection> {
        let all_rows = 0..batch.num_rows() as u32;
        let error = match self.run_traced(batch.clone(), all_rows.clone().collect()) {
            Ok(selection) => return Ok(selection),
            Err(error) => error,
        };
        let mut failures = Vec::new();
        self.find_failures(batch, 0, error, &mut failures);
        let has_failed = |row: u32| failures.binary_search_by_key(&(row as usize), |failure| failure.row).is_ok();
        let origins = all_rows.filter(|&row| !has_failed(row)).collect();
        let selection = self.run_traced(without_rows(batch, failures.iter().map(|failure| failure.row))?, origins)?;
        Ok(Selection { failures, ..selection })
    }

    /// Applies the steps to rows that have been counted and reported already. Those that fail are left out in silence.
    pub fn apply_again(&self, batches: &[RecordBatch]) -> Result<Vec<RecordBatch>> {
        batches.iter().map(|batch| Ok(self.apply(batch)?.rows)).collect()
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

    fn run_traced(&self, mut rows: RecordBatch, mut origins: Vec<u32>) -> Result<Selection> {
        for step in &self.0 {
            rows = step.apply(rows, Some(&mut origins))?;
        }
        Ok(Selection { rows, origins, failures: Vec::new() })
    }

    /// Bisects a `batch` that failed with `error`, down to the rows that are to blame. It starts at the row
    /// `first_row`.
    fn find_failures(&self, batch: &RecordBatch, first_row: usize, error: Error, found: &mut Vec<RowFailure>) {
        match batch.num_rows() {
            0 => {}
            1 => found.push(RowFailure { row: first_row, cause: error.message().to_owned() }),
            row_count => {
                let middle = row_count / 2;
                for rows in [0..middle, middle..row_count] {
                    let half = batch.slice(rows.start, rows.len());
                    if let Err(error) = self.run(half.clone()) {
                        self.find_failures(&half, first_row + rows.start, error, found);
                    }
                }
            }
        }
    }

    /// Applies the steps to `changes`, on all cores if they are many. Rows on which a step fails are added to `failed`.
    pub fn apply_to_changes(
        &self,
        changes: Changes,
        workers: &Workers,
        failed: &mut Vec<FailedRow>,
    ) -> Result<Changes> {
        let workers = workers.for_rows(changes.row_count());
        // A row that fails here failed when it was inserted too, so there is nothing to retract.
        let deleted = workers.try_map(changes.deleted, |batch| Ok(self.apply(&batch)?.rows))?;
        let mut inserted = Vec::new();
        for (mut applied, batch) in workers.try_map(changes.inserted, |batch| Ok((self.apply(&batch)?, batch)))? {
            if !applied.failures.is_empty() {
                let rows = readable(&self.0, &batch)?;
                for failure in applied.failures.drain(..) {
                    failed.push(FailedRow { row: rows.slice(failure.row, 1), cause: failure.cause });
                }
            }
            inserted.push(applied.counted());
        }
        Ok(Changes { deleted, inserted })
    }
}
