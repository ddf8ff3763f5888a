//! Small operations on Arrow batches.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions, StringViewArray,
    TimestampMicrosecondArray, UInt32Array,
};
use arrow::compute::{filter_record_batch, take_arrays};
use arrow::datatypes::{DataType, SchemaRef, TimestampMicrosecondType};

use crate::Result;

/// Stands for NULL in what [`times`] gives. It is later than every time.
pub const NULL_TIME: i64 = i64::MAX;

/// About how much memory a column takes beside its values.
const COLUMN_OVERHEAD_BYTES: usize = 200;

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

/// The rows of `batch` for which `is_kept` gives true.
pub fn keep_rows(batch: &RecordBatch, is_kept: impl IntoIterator<Item = bool>) -> Result<RecordBatch> {
    let mask = BooleanArray::new(is_kept.into_iter().collect(), None);
    Ok(filter_record_batch(batch, &mask)?)
}

/// `batch` without the given `rows`.
pub fn without_rows(batch: &RecordBatch, rows: impl IntoIterator<Item = usize>) -> Result<RecordBatch> {
    let mut is_kept = vec![true; batch.num_rows()];
    for row in rows {
        is_kept[row] = false;
    }
    keep_rows(batch, is_kept)
}

/// The microseconds in a column of timestamps, with [`NULL_TIME`] for NULL.
pub fn times(batch: &RecordBatch, column: usize) -> Cow<'_, [i64]> {
    let times = batch.column(column).as_primitive::<TimestampMicrosecondType>();
    if times.null_count() == 0 {
        return Cow::Borrowed(times.values().as_ref());
    }
    times.iter().map(|time| time.unwrap_or(NULL_TIME)).collect()
}

/// A column of timestamps: the reverse of [`times`].
pub fn time_column(times: impl IntoIterator<Item = i64>, data_type: &DataType) -> ArrayRef {
    let times: TimestampMicrosecondArray = times.into_iter().map(|time| (time != NULL_TIME).then_some(time)).collect();
    Arc::new(times.with_data_type(data_type.clone()))
}

/// The memory that `batches` keep alive, counting whole buffers even where a batch is a slice of them.
pub fn size_of_batches<'a>(batches: impl IntoIterator<Item = &'a RecordBatch>) -> usize {
    batches.into_iter().map(RecordBatch::get_array_memory_size).sum()
}

/// About how much memory the rows of `batch` take, not counting the parts of its buffers that belong to other batches.
pub fn own_bytes(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(|column| own_bytes_of_column(column) + COLUMN_OVERHEAD_BYTES).sum()
}

fn own_bytes_of_column(column: &ArrayRef) -> usize {
    if let Some(text) = column.as_string_view_opt() {
        return size_of::<u128>() * text.len() + text.total_buffer_bytes_used();
    }
    if let Some(lists) = column.as_list_opt::<i32>() {
        let start = lists.offsets()[0] as usize;
        let end = lists.offsets()[lists.len()] as usize;
        return size_of::<i32>() * lists.len() + own_bytes_of_column(&lists.values().slice(start, end - start));
    }
    column.to_data().get_slice_memory_size().unwrap_or(0)
}

/// [`compact`], for only the text columns that use less than a quarter of the buffers that they keep alive.
pub fn compact_sparse_text(batch: &RecordBatch) -> Result<RecordBatch> {
    copy_text_if(batch, |text| {
        let buffer_bytes: usize = text.data_buffers().iter().map(|buffer| buffer.len()).sum();
        4 * text.total_buffer_bytes_used() < buffer_bytes
    })
}

/// `batch` with a copy of its own text. A string view otherwise keeps the text of other rows alive, too.
pub fn compact(batch: &RecordBatch) -> Result<RecordBatch> {
    copy_text_if(batch, |_| true)
}

fn copy_text_if(batch: &RecordBatch, is_copied: fn(&StringViewArray) -> bool) -> Result<RecordBatch> {
    let copy = |column: &ArrayRef| match column.as_string_view_opt() {
        Some(text) if is_copied(text) => Arc::new(text.gc()),
        _ => column.clone(),
    };
    batch_of(batch.schema_ref(), batch.columns().iter().map(copy).collect(), batch.num_rows())
}
