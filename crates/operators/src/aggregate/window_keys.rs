//! The keys of an aggregation that hold the start or the end of a window.

use std::ops::Range;

use arrow::array::{ArrayRef, RecordBatch};
use weir_core::Result;
use weir_core::batch::{batch_of, time_column};
use weir_core::window::Edge;

use super::Aggregation;

/// The index of each such key column, with the edge that it holds. There is at least one, and they ascend.
pub struct WindowKeys(pub Vec<(usize, Edge)>);

impl WindowKeys {
    /// A column that, in the input, holds the time by which each row is assigned to windows.
    pub fn time_column(&self) -> usize {
        self.0[0].0
    }

    /// The indices below `column_count` that are not those of window keys.
    pub fn other_columns(&self, column_count: usize) -> impl Iterator<Item = usize> {
        (0..column_count).filter(|column| self.0.iter().all(|(key, _)| key != column))
    }

    /// The same aggregates as `aggregation`, by its other keys alone.
    pub fn aggregation_without(&self, aggregation: &Aggregation) -> Result<Aggregation> {
        let columns: Vec<usize> = self.other_columns(aggregation.output.fields().len()).collect();
        let output = aggregation.output.project(&columns)?;
        Aggregation::new(aggregation.key_count() - self.0.len(), aggregation.calls.clone(), output.into())
    }

    /// Drops the window keys from `partial`, which makes it a partial of `target`.
    pub fn drop_from(&self, partial: &RecordBatch, target: &Aggregation) -> Result<RecordBatch> {
        let columns = self.other_columns(partial.num_columns()).map(|column| partial.column(column).clone());
        batch_of(&target.partial, columns.collect(), partial.num_rows())
    }

    /// The reverse of [`Self::drop_from`]. `windows` has the window of each row.
    pub fn add_to(&self, partial: &RecordBatch, windows: &[Range<i64>], target: &Aggregation) -> Result<RecordBatch> {
        let mut columns = partial.columns().to_vec();
        for &(column, edge) in &self.0 {
            columns.insert(column, edge_column(target, column, edge, windows));
        }
        batch_of(&target.partial, columns, windows.len())
    }

    /// Overwrites the window keys of a `partial` of `target`. `windows` has the window of each row.
    pub fn set_in(&self, partial: &RecordBatch, windows: &[Range<i64>], target: &Aggregation) -> Result<RecordBatch> {
        let mut columns = partial.columns().to_vec();
        for &(column, edge) in &self.0 {
            columns[column] = edge_column(target, column, edge, windows);
        }
        batch_of(&target.partial, columns, windows.len())
    }
}

fn edge_column(aggregation: &Aggregation, column: usize, edge: Edge, windows: &[Range<i64>]) -> ArrayRef {
    let times = windows.iter().map(|window| match edge {
        Edge::Start => window.start,
        Edge::End => window.end,
    });
    time_column(times, aggregation.keys.field(column).data_type())
}
