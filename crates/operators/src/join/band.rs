//! Bands: the times at which a row's matches lie, so that it is compared with those rows only.
//!
//! A **time** here is any value that orders as an integer does: a timestamp, a date or an integer.

use arrow::array::{Array, AsArray, Int64Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use weir_core::Result;

/// The time of a row that has NULL for it. It is in no band that has a bound.
pub(super) const NO_TIME: i64 = i64::MIN;

/// Other times and all bounds are raised to this. That changes only the lowest `BIGINT`, and takes no row out of a band.
const EARLIEST_TIME: i64 = NO_TIME + 1;

/// The bounds that a join's condition sets on one column of a side, given a row of the other side.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Band {
    /// The column of this side's input. Its rows are stored in that order.
    pub column: usize,
    /// A match has no less than each of these.
    pub lower: Vec<BandBound>,
    /// A match has no more than each of these.
    pub upper: Vec<BandBound>,
    /// Whether the condition says no more than this, so that every row in the band is a match. A band on a `BIGINT`
    /// column is never exact.
    pub is_exact: bool,
}

/// A column of the other side's input, plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BandBound {
    /// The column.
    pub column: usize,
    /// The constant, in the column's unit.
    pub offset: i64,
}

/// The times from `first` to `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TimeRange {
    pub first: i64,
    pub last: i64,
}

impl TimeRange {
    pub const ALL: Self = Self { first: i64::MIN, last: i64::MAX };
    pub const EMPTY: Self = Self { first: i64::MAX, last: i64::MIN };

    #[inline]
    pub fn is_empty(self) -> bool {
        self.first > self.last
    }

    /// The least range that covers both.
    #[inline]
    pub fn hull(self, other: Self) -> Self {
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }
}

impl Band {
    /// The band of each row of a `batch` of the other side. It is empty if a bound is NULL.
    pub(super) fn ranges(&self, batch: &RecordBatch) -> Result<Vec<TimeRange>> {
        let mut ranges = vec![TimeRange { first: EARLIEST_TIME, last: i64::MAX }; batch.num_rows()];
        for bound in &self.lower {
            bound.narrow(batch, &mut ranges, |range, time| range.first = range.first.max(time))?;
        }
        for bound in &self.upper {
            bound.narrow(batch, &mut ranges, |range, time| range.last = range.last.min(time))?;
        }
        Ok(ranges)
    }
}

impl BandBound {
    fn narrow(self, batch: &RecordBatch, ranges: &mut [TimeRange], apply: impl Fn(&mut TimeRange, i64)) -> Result<()> {
        let values = integers(batch, self.column)?;
        for (range, value) in ranges.iter_mut().zip(values.values()) {
            apply(range, value.saturating_add(self.offset).max(EARLIEST_TIME));
        }
        for row in null_rows(&values) {
            ranges[row] = TimeRange::EMPTY;
        }
        Ok(())
    }
}

/// The times in a `column` of `batch`, with `null_time` for NULL.
pub(super) fn times_in(batch: &RecordBatch, column: usize, null_time: i64) -> Result<Vec<i64>> {
    let values = integers(batch, column)?;
    let mut times: Vec<i64> = values.values().iter().map(|&value| value.max(EARLIEST_TIME)).collect();
    for row in null_rows(&values) {
        times[row] = null_time;
    }
    Ok(times)
}

fn integers(batch: &RecordBatch, column: usize) -> Result<Int64Array> {
    Ok(cast(batch.column(column), &DataType::Int64)?.as_primitive::<Int64Type>().clone())
}

fn null_rows(values: &Int64Array) -> impl Iterator<Item = usize> {
    let row_count = if values.null_count() > 0 { values.len() } else { 0 };
    (0..row_count).filter(|&row| values.is_null(row))
}
