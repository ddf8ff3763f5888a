//! Small things done to batches.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions, StringViewArray,
    TimestampMicrosecondArray, UInt32Array,
};
use arrow::compute::{filter_record_batch, take_arrays};
use arrow::datatypes::{DataType, SchemaRef, TimestampMicrosecondType};

use crate::Result;

/// A batch that keeps its row count when it has no columns.
pub fn batch_of(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows)).with_match_field_names(false);
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}

/// The `rows` of `batch`, in that order.
pub fn take_rows(batch: &RecordBatch, rows: impl Into<UInt32Array>) -> Result<RecordBatch> {
    let rows = rows.into();
    batch_of(batch.schema_ref(), take_arrays(batch.columns(), &rows, None)?, rows.len())
}

/// The rows of `batch` that `keep` says.
pub fn keep_rows(batch: &RecordBatch, keep: impl IntoIterator<Item = bool>) -> Result<RecordBatch> {
    Ok(filter_record_batch(batch, &BooleanArray::new(keep.into_iter().collect(), None))?)
}

/// `batch` less some `rows`.
pub fn without_rows(batch: &RecordBatch, rows: impl IntoIterator<Item = usize>) -> Result<RecordBatch> {
    let mut keep = vec![true; batch.num_rows()];
    rows.into_iter().for_each(|row| keep[row] = false);
    keep_rows(batch, keep)
}

/// The microseconds in a column of timestamps. NULL is later than every time.
pub fn times(batch: &RecordBatch, column: usize) -> Cow<'_, [i64]> {
    let times = batch.column(column).as_primitive::<TimestampMicrosecondType>();
    match times.null_count() {
        0 => times.values().as_ref().into(),
        _ => times.iter().map(|time| time.unwrap_or(i64::MAX)).collect(),
    }
}

/// The reverse of [`times`].
pub fn time_column(times: impl IntoIterator<Item = i64>, data_type: &DataType) -> ArrayRef {
    let times: TimestampMicrosecondArray = times.into_iter().map(|time| (time < i64::MAX).then_some(time)).collect();
    Arc::new(times.with_data_type(data_type.clone()))
}

pub fn size_of_batches<'a>(batches: impl IntoIterator<Item = &'a RecordBatch>) -> usize {
    batches.into_iter().map(RecordBatch::get_array_memory_size).sum()
}

/// About how much memory the rows of `batch` take, where it may share its buffers with many others.
pub fn own_bytes(batch: &RecordBatch) -> usize {
    fn size(column: &ArrayRef) -> usize {
        match (column.as_string_view_opt(), column.as_list_opt::<i32>()) {
            (Some(text), _) => 16 * text.len() + text.total_buffer_bytes_used(),
            (_, Some(lists)) => {
                let (first, end) = (lists.offsets()[0] as usize, lists.offsets()[lists.len()] as usize);
                4 * lists.len() + size(&lists.values().slice(first, end - first))
            }
            _ => column.to_data().get_slice_memory_size().unwrap_or(0),
        }
    }
    batch.columns().iter().map(size).sum::<usize>() + 200 * batch.num_columns()
}

/// `batch`, with its own copy of any text that is a small part of the buffers that it keeps in memory.
pub fn without_slack(batch: &RecordBatch) -> Result<RecordBatch> {
    with_own_text(batch, |text| {
        4 * text.total_buffer_bytes_used() < text.data_buffers().iter().map(|it| it.len()).sum()
    })
}

/// `batch` without the text of other rows, which its views may share.
pub fn compact(batch: &RecordBatch) -> Result<RecordBatch> {
    with_own_text(batch, |_| true)
}

fn with_own_text(batch: &RecordBatch, is_copied: fn(&StringViewArray) -> bool) -> Result<RecordBatch> {
    let own = |column: &ArrayRef| match column.as_string_view_opt() {
        Some(text) if is_copied(text) => Arc::new(text.gc()),
        _ => column.clone(),
    };
    batch_of(batch.schema_ref(), batch.columns().iter().map(own).collect(), batch.num_rows())
}
