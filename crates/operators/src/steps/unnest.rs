//! Turns the items of arrays into rows.

use arrow::array::{Array, ListArray, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::SchemaRef;
use datafusion_common::cast::as_list_array;
use weir_core::Result;
use weir_core::batch::batch_of;

use super::TracedRows;

/// A row of the result: the items with one index in the arrays of one row of the input.
struct Item {
    row: usize,
    index: i32,
}

fn item_count(lists: &ListArray, row: usize) -> i32 {
    if lists.is_valid(row) { lists.value_length(row) } else { 0 }
}

/// See [`Step::Unnest`](super::Step::Unnest).
pub fn unnest(
    batch: &RecordBatch,
    list_columns: &[usize],
    keeps_nulls: bool,
    schema: &SchemaRef,
) -> Result<TracedRows> {
    let mut all_lists = Vec::new();
    for &column in list_columns {
        all_lists.push(as_list_array(batch.column(column))?);
    }
    let mut items = Vec::new();
    for row in 0..batch.num_rows() {
        let rows_for = |lists: &&ListArray| if keeps_nulls && lists.is_null(row) { 1 } else { item_count(lists, row) };
        let longest = all_lists.iter().map(rows_for).max().unwrap_or(0);
        items.extend((0..longest).map(|index| Item { row, index }));
    }
    let origins = UInt32Array::from_iter_values(items.iter().map(|item| item.row as u32));

    let mut columns = Vec::new();
    for (column, values) in batch.columns().iter().enumerate() {
        let Some(position) = list_columns.iter().position(|&list_column| list_column == column) else {
            columns.push(take(values, &origins, None)?);
            continue;
        };
        let lists = all_lists[position];
        let offset_of = |item: &Item| {
            (item.index < item_count(lists, item.row)).then(|| (lists.offsets()[item.row] + item.index) as u32)
        };
        let offsets: UInt32Array = items.iter().map(offset_of).collect();
        columns.push(take(lists.values(), &offsets, None)?);
    }
    Ok(TracedRows { rows: batch_of(schema, columns, items.len())?, origins: origins.values().to_vec() })
}
