//! Moves rows between the parts of a micro-batch: out by key group, and back together in the order of time.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{concat, interleave};
use weir_core::batch::{batch_of, take_rows, times};
use weir_core::row_codec::RowCodec;
use weir_core::{Changes, Result};

use super::Workers;
use crate::state::{KEY_GROUPS, Key, RowsByKey};

/// About how many rows one call of an operator is given. Its keys, rows and temporary columns then fit a core's cache.
const ROWS_PER_PART: usize = 32 << 10;

/// Each thread gets several parts, so that one with a hot key does not leave the others idle.
const PARTS_PER_THREAD: usize = 4;

/// Into how many parts to cut this much work. It is a power of two, so that they share the key groups evenly.
pub fn part_count(rows: usize, workers: &Workers) -> usize {
    let threads = workers.for_rows(rows).threads();
    let for_threads = if threads > 1 { PARTS_PER_THREAD * threads } else { 1 };
    (rows / ROWS_PER_PART).max(for_threads).min(KEY_GROUPS).next_power_of_two()
}

/// Cuts `changes` into `part_count` parts, by the key group of `key`. The rows of one key keep their order.
pub fn split(changes: Changes, key: &RowCodec, part_count: usize, workers: &Workers) -> Result<Vec<Changes>> {
    let mut parts = vec![Changes::default(); part_count];
    for (part, batch) in split_batches(changes.deleted, key, part_count, workers)? {
        parts[part].deleted.push(batch);
    }
    for (part, batch) in split_batches(changes.inserted, key, part_count, workers)? {
        parts[part].inserted.push(batch);
    }
    Ok(parts)
}

fn split_batches(
    batches: Vec<RecordBatch>,
    key: &RowCodec,
    part_count: usize,
    workers: &Workers,
) -> Result<impl Iterator<Item = (usize, RecordBatch)>> {
    let mut pieces = Vec::new();
    for batch in batches {
        for start in (0..batch.num_rows()).step_by(ROWS_PER_PART) {
            pieces.push(batch.slice(start, ROWS_PER_PART.min(batch.num_rows() - start)));
        }
    }
    let split = workers.try_map(pieces, |batch| split_batch(batch, key, part_count))?;
    Ok(split.into_iter().flatten())
}

/// Sorts `batch` by part, while it is in this core's cache, and gives a slice of that for each part that has rows.
fn split_batch(batch: RecordBatch, key: &RowCodec, part_count: usize) -> Result<Vec<(usize, RecordBatch)>> {
    let shift = (KEY_GROUPS / part_count).ilog2();
    let keys = key.encode(&batch)?;
    let part_of_row: Vec<u32> = keys.iter().map(|key| u32::from(Key::new(key).group()) >> shift).collect();
    if part_of_row.iter().all(|&part| part == part_of_row[0]) {
        return Ok(vec![(part_of_row[0] as usize, batch)]);
    }
    let RowsByKey { rows, starts } = RowsByKey::new(&part_of_row, part_count);
    let sorted = take_rows(&batch, rows)?;
    let with_rows = starts.windows(2).enumerate().filter(|(_, edges)| edges[0] < edges[1]);
    Ok(with_rows.map(|(part, edges)| (part, sorted.slice(edges[0] as usize, (edges[1] - edges[0]) as usize))).collect())
}

/// The same changes, in fewer and larger batches.
pub fn coalesce(changes: Changes) -> Result<Changes> {
    Ok(Changes { deleted: coalesce_batches(changes.deleted)?, inserted: coalesce_batches(changes.inserted)? })
}

pub fn coalesce_batches(mut batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
    batches.retain(|batch| batch.num_rows() > 0);
    if batches.len() <= 1 {
        return Ok(batches);
    }
    let mut coalesced = Vec::new();
    let mut rest = batches.as_slice();
    while let Some(first) = rest.first() {
        let mut row_count = first.num_rows();
        let mut count = 1;
        while let Some(next) = rest.get(count)
            && row_count + next.num_rows() <= 2 * ROWS_PER_PART
            && next.schema_ref() == first.schema_ref()
        {
            row_count += next.num_rows();
            count += 1;
        }
        coalesced.push(combine(&rest[..count], row_count, concat)?);
        rest = &rest[count..];
    }
    Ok(coalesced)
}

/// A batch of `row_count` rows, each column of which `kernel` makes of the same column of all `batches`.
fn combine(
    batches: &[RecordBatch],
    row_count: usize,
    kernel: impl Fn(&[&dyn arrow::array::Array]) -> Result<ArrayRef, arrow::error::ArrowError>,
) -> Result<RecordBatch> {
    let mut columns = Vec::new();
    for index in 0..batches[0].num_columns() {
        let parts: Vec<_> = batches.iter().map(|batch| batch.column(index).as_ref()).collect();
        columns.push(kernel(&parts)?);
    }
    batch_of(batches[0].schema_ref(), columns, row_count)
}

/// Merges `batches`, each of which is sorted by the times in `column`. Each core takes a stretch of time.
pub fn merge_in_order(mut batches: Vec<RecordBatch>, column: usize, workers: &Workers) -> Result<Vec<RecordBatch>> {
    /// The stretches are found from one row in this many.
    const SAMPLE_STEP: usize = 256;

    batches.retain(|batch| batch.num_rows() > 0);
    if batches.len() <= 1 {
        return Ok(batches);
    }
    let times: Vec<_> = batches.iter().map(|batch| times(batch, column)).collect();
    let mut sample: Vec<i64> = times.iter().flat_map(|times| times.iter().step_by(SAMPLE_STEP)).copied().collect();
    sample.sort_unstable();
    let mut edges: Vec<Option<i64>> = sample.into_iter().step_by(ROWS_PER_PART / SAMPLE_STEP / 2).map(Some).collect();
    edges.dedup();
    edges.push(None);
    // For each edge, the first row of each batch that is not before it.
    let rows_at = |edge: &Option<i64>| -> Vec<usize> {
        times.iter().map(|times| edge.map_or(times.len(), |edge| times.partition_point(|&time| time < edge))).collect()
    };
    let starts: Vec<Vec<usize>> = [vec![0; times.len()]].into_iter().chain(edges[1..].iter().map(rows_at)).collect();

    let merged = workers.try_map(starts.windows(2).collect(), |stretch| {
        let mut rows = Vec::new();
        for (batch, times) in times.iter().enumerate() {
            rows.extend((stretch[0][batch]..stretch[1][batch]).map(|row| (times[row], batch as u32, row as u32)));
        }
        if rows.iter().all(|row| row.0 == rows[0].0) {
            let slice = |(index, batch): (usize, &RecordBatch)| {
                batch.slice(stretch[0][index], stretch[1][index] - stretch[0][index])
            };
            return Ok(batches.iter().enumerate().map(slice).filter(|batch| batch.num_rows() > 0).collect());
        }
        rows.sort_by_key(|row| row.0);
        let indices: Vec<_> = rows.into_iter().map(|(_, batch, row)| (batch as usize, row as usize)).collect();
        Ok(vec![combine(&batches, indices.len(), |columns| interleave(columns, &indices))?])
    })?;
    Ok(merged.into_iter().flatten().collect())
}

/// [`Changes::consolidated`], on all cores if the changes are many.
pub fn consolidate(changes: Changes, workers: &Workers) -> Result<Changes> {
    let part_count = part_count(changes.row_count(), workers);
    let Some(deleted) = changes.deleted.iter().find(|batch| batch.num_rows() > 0) else { return Ok(changes) };
    if part_count == 1 {
        return changes.consolidated();
    }
    let whole_row = RowCodec::new(deleted.schema_ref())?;
    let parts = split(changes, &whole_row, part_count, workers)?;
    Ok(Changes::merged(workers.try_map(parts, |part| coalesce(part)?.consolidated())?))
}
