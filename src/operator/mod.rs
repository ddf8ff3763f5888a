//! Windows, aggregates and their state. All of it is synchronous, and none of it reads a clock.

mod aggregate;
mod bound;
mod changing;
mod clock;
mod codec;
mod groups;
mod numbering;
mod steps;
mod window;

pub use aggregate::FinalAggregate;
pub use bound::{Bound, Closing, Time};
pub use changing::ChangingAggregate;
pub use clock::{Lateness, StreamClock};
use datafusion::arrow::array::{AsArray, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array};
use datafusion::arrow::compute::{filter_record_batch, take_arrays};
use datafusion::arrow::datatypes::{SchemaRef, TimestampMicrosecondType};
pub use groups::{AggregateCall, Aggregation};
pub use steps::{Failure, Step, Steps};
pub use window::Window;

use crate::Result;

/// What one micro-batch does to a result. The deletes apply first.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    pub deleted: Vec<RecordBatch>,
    pub inserted: Vec<RecordBatch>,
}

impl Changes {
    pub fn inserts(inserted: Vec<RecordBatch>) -> Self {
        Self { deleted: Vec::new(), inserted }
    }

    pub fn extend(&mut self, other: Self) {
        self.deleted.extend(other.deleted);
        self.inserted.extend(other.inserted);
    }
}

/// What an operator may use during a micro-batch.
pub struct Context<'a> {
    pub time: &'a Time,
    /// Result rows on which an expression failed, one to a batch, with the cause.
    pub failed: Vec<(RecordBatch, String)>,
}

/// A step of a streaming query that runs once a micro-batch.
pub trait Operator: Send {
    /// Takes what changed in each input, and gives what changes in the result.
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes>;

    /// The rows that are not final yet, as they stand, given those of the input.
    fn open_rows(&mut self, _input: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        Ok(Vec::new())
    }

    /// Whether it will give nothing more.
    fn is_done(&self) -> bool {
        false
    }
}

/// Skips, then passes, a number of rows of an input that only grows.
pub struct Limit {
    pub skip: usize,
    pub fetch: usize,
}

impl Operator for Limit {
    fn step(&mut self, inputs: Vec<Changes>, _: &mut Context) -> Result<Changes> {
        let cut = |batch: RecordBatch| {
            let skipped = self.skip.min(batch.num_rows());
            let taken = self.fetch.min(batch.num_rows() - skipped);
            (self.skip, self.fetch) = (self.skip - skipped, self.fetch - taken);
            batch.slice(skipped, taken)
        };
        Ok(Changes::inserts(inputs.into_iter().flat_map(|input| input.inserted).map(cut).collect()))
    }

    fn is_done(&self) -> bool {
        self.fetch == 0
    }
}

/// A batch that keeps its row count when it has no columns.
pub fn batch_of(
    schema: &SchemaRef,
    columns: Vec<datafusion::arrow::array::ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows)).with_match_field_names(false);
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}

/// The `rows` of `batch`, in that order.
pub fn take_rows(batch: &RecordBatch, rows: impl Into<UInt32Array>) -> Result<RecordBatch> {
    let rows = rows.into();
    batch_of(batch.schema_ref(), take_arrays(batch.columns(), &rows, None)?, rows.len())
}

/// `batch` less some `rows`.
pub fn without_rows(batch: &RecordBatch, rows: impl IntoIterator<Item = usize>) -> Result<RecordBatch> {
    let mut keep = vec![true; batch.num_rows()];
    rows.into_iter().for_each(|row| keep[row] = false);
    Ok(filter_record_batch(batch, &BooleanArray::from(keep))?)
}

/// The microseconds in a column of timestamps. NULL is later than every time.
pub fn times(batch: &RecordBatch, column: usize) -> std::borrow::Cow<'_, [i64]> {
    let times = batch.column(column).as_primitive::<TimestampMicrosecondType>();
    match datafusion::arrow::array::Array::null_count(times) {
        0 => times.values().as_ref().into(),
        _ => times.iter().map(|time| time.unwrap_or(i64::MAX)).collect(),
    }
}
