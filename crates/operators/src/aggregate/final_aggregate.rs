//! An aggregate with an append-only result, as over tumbling windows.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use arrow::array::RecordBatch;
use weir_core::batch::{take_rows, times};
use weir_core::state::{StateReader, StateWriter};
use weir_core::{Changes, Result};

use super::Aggregation;
use super::group_table::GroupTable;
use crate::frontier::END_OF_TIME;
use crate::{Context, Operator, TimeColumn};

/// How many consecutive windows share one hash table. Small windows then close many at a time, and to close one never
/// disturbs more than this many that stay open.
const WINDOWS_PER_BUCKET: i64 = 64;

/// The groups of some consecutive windows.
struct Bucket {
    earliest_window: i64,
    groups: GroupTable,
}

/// The rows of a partial that go to one bucket.
struct BucketRows {
    earliest_window: i64,
    rows: Vec<u32>,
}

/// Emits each group once, when it is final. It takes append-only partials.
pub struct FinalAggregate {
    aggregation: Arc<Aggregation>,
    closing: Option<TimeColumn>,
    /// In the order of their windows. With no closing column there is at most one.
    buckets: BTreeMap<i64, Bucket>,
}

impl FinalAggregate {
    /// `closing` is one of the keys. With none, groups are final only when the input ends.
    pub fn new(aggregation: Arc<Aggregation>, closing: Option<TimeColumn>) -> Self {
        Self { aggregation, closing, buckets: BTreeMap::new() }
    }

    fn add_partial(&mut self, partial: &RecordBatch) -> Result<()> {
        let Some(closing) = &self.closing else { return self.add_to_bucket(0, END_OF_TIME, partial) };
        let bucket_length = closing.frontier.grain().saturating_mul(WINDOWS_PER_BUCKET);
        let mut parts: BTreeMap<i64, BucketRows> = BTreeMap::new();
        for (row, &window) in times(partial, closing.column).iter().enumerate() {
            let empty_part = BucketRows { earliest_window: window, rows: Vec::new() };
            let part = parts.entry(window.div_euclid(bucket_length)).or_insert(empty_part);
            part.earliest_window = part.earliest_window.min(window);
            part.rows.push(row as u32);
        }
        for (index, BucketRows { earliest_window, rows }) in parts {
            if rows.len() == partial.num_rows() {
                self.add_to_bucket(index, earliest_window, partial)?;
            } else {
                self.add_to_bucket(index, earliest_window, &take_rows(partial, rows)?)?;
            }
        }
        Ok(())
    }

    fn add_to_bucket(&mut self, index: i64, earliest_window: i64, partial: &RecordBatch) -> Result<()> {
        let bucket = match self.buckets.entry(index) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Bucket { earliest_window, groups: GroupTable::new(&self.aggregation)? })
            }
        };
        bucket.earliest_window = bucket.earliest_window.min(earliest_window);
        bucket.groups.merge(partial)
    }

    /// A partial for each bucket.
    fn snapshot(&mut self) -> Result<Vec<RecordBatch>> {
        self.buckets.values_mut().map(|bucket| bucket.groups.snapshot()).collect()
    }

    /// Takes out the results of the windows in `column` that `frontier` has closed, in the order of the windows.
    fn close_windows(&mut self, column: usize, frontier: i64, has_ended: bool) -> Result<Vec<RecordBatch>> {
        let is_closed = |window: i64| has_ended || window < frontier;
        let mut results = Vec::new();
        while let Some(bucket) = self.buckets.first_entry()
            && is_closed(bucket.get().earliest_window)
        {
            let partial = bucket.remove().groups.into_partial()?;
            let windows = times(&partial, column);
            let all_rows = 0..windows.len() as u32;
            let (mut closed, open): (Vec<u32>, Vec<u32>) = all_rows.partition(|&row| is_closed(windows[row as usize]));
            closed.sort_by_key(|&row| windows[row as usize]);
            results.push(self.aggregation.evaluate(&take_rows(&partial, closed)?)?);
            self.add_partial(&take_rows(&partial, open)?)?;
        }
        Ok(results)
    }

    /// Takes out all results of an aggregate that has no closing column.
    fn finish(&mut self) -> Result<Vec<RecordBatch>> {
        Ok(match self.buckets.pop_first() {
            Some((_, bucket)) => vec![bucket.groups.into_results()?],
            None if self.aggregation.key_count() == 0 => vec![self.aggregation.result_of_no_rows()?],
            None => Vec::new(),
        })
    }
}

impl Operator for FinalAggregate {
    fn process(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        for partial in Changes::all_inserted(inputs) {
            self.add_partial(&partial)?;
        }
        let time = &*context.time;
        let results = match &self.closing {
            Some(closing) => self.close_windows(closing.column, closing.frontier.at(time), time.ended)?,
            None if time.ended => self.finish()?,
            None => Vec::new(),
        };
        Ok(Changes::inserts(results))
    }

    fn state_size(&self) -> usize {
        self.buckets.values().map(|bucket| bucket.groups.size()).sum()
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.batches(&self.snapshot()?);
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        for partial in saved.batches()? {
            self.add_partial(&partial)?;
        }
        Ok(())
    }

    fn open_rows(&mut self, open_input: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let partials = self.snapshot()?;
        let merged = self.aggregation.merge(partials.iter().chain(&open_input))?;
        Ok(vec![self.aggregation.evaluate(&merged)?])
    }
}
