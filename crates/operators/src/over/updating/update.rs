//! Stores the new results of some stretches, and makes the changes that they are.

use std::ops::{Bound, Range};

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take;
use weir_core::batch::{batch_of, take_rows};
use weir_core::row_codec::EncodedRows;
use weir_core::{Changes, Result};

use super::evaluate::{Evaluated, evaluate};
use super::stretches::{Item, Stretch, Stretches};
use super::summaries::Summaries;
use super::{BATCH_ROWS, Partition, UpdatingOver};
use crate::state::{SortedMap, StateTable};

/// The values of the evaluated rows of one stretch that differ from what is stored.
#[derive(Default)]
struct Writes {
    bytes: Vec<u8>,
    /// Each row, with where its value is in `bytes`. They are in order.
    rows: Vec<(usize, Range<usize>)>,
}

impl UpdatingOver {
    /// Evaluates `stretches`, writes them to their `partitions`, and gives the changes to the result.
    pub(super) fn update(
        &self,
        stretches: &Stretches,
        partitions: &mut [Partition],
        table: &mut StateTable,
        summary_table: &mut StateTable,
    ) -> Result<Changes> {
        let rows = self.rows.decode(stretches.rows.iter().map(|item| self.row_of(item)))?;
        let evaluated = evaluate(&self.calls, stretches, &rows, self.flag_count, &self.results)?;
        let results = self.results.encode_columns(&evaluated.results, stretches.evaluated().count())?;

        let mut deleted: Vec<Item> = stretches.removed.iter().collect();
        let mut inserted = Vec::new();
        let mut writes = Writes::default();
        let mut index = 0;
        for stretch in &stretches.all {
            writes.bytes.clear();
            writes.rows.clear();
            for row in stretch.evaluated.clone() {
                let item = stretches.rows.get(row);
                if !item.is_stored || !item.value[self.flag_count..].starts_with(results.row(index)) {
                    deleted.extend(item.is_stored.then_some(item));
                    inserted.push((row as u32, index as u32));
                }
                let start = writes.bytes.len();
                self.write_value(item, index, &results, &evaluated, &mut writes.bytes);
                if !item.is_stored || item.value != &writes.bytes[start..] {
                    writes.rows.push((row, start..writes.bytes.len()));
                }
                index += 1;
            }
            store(stretch, stretches, &writes, &mut partitions[stretch.partition].rows, table)?;
        }
        store_summaries(stretches, &evaluated, partitions, summary_table)?;

        let changes = Changes {
            deleted: deleted.chunks(BATCH_ROWS).map(|items| self.decode(items)).collect::<Result<_>>()?,
            inserted: inserted
                .chunks(BATCH_ROWS)
                .map(|it| self.gather(it, &rows, &evaluated))
                .collect::<Result<_>>()?,
        };
        // Equal rows may have passed their results on to each other.
        if may_have_copies(stretches) { changes.consolidated() } else { Ok(changes) }
    }

    /// Appends the value of an `item`, which has this `index` among the evaluated rows.
    #[inline]
    fn write_value(&self, item: Item, index: usize, results: &EncodedRows, evaluated: &Evaluated, out: &mut Vec<u8>) {
        out.extend_from_slice(&item.value[..self.flag_count]);
        out.extend_from_slice(results.row(index));
        for states in &evaluated.states {
            out.extend_from_slice(states.get(index));
        }
    }

    /// The rows of the result that some stored `items` are.
    fn decode(&self, items: &[Item]) -> Result<RecordBatch> {
        let mut columns = self.rows.decode_columns(items.iter().map(|&item| self.row_of(item)))?;
        columns.extend(self.results.decode_columns(items.iter().map(|item| &item.value[self.flag_count..]))?);
        batch_of(&self.spec.output, columns, items.len())
    }

    /// The rows of the result with these `indices`: each among the `rows`, and among the `evaluated` ones.
    fn gather(&self, indices: &[(u32, u32)], rows: &RecordBatch, evaluated: &Evaluated) -> Result<RecordBatch> {
        let (among_rows, among_evaluated): (Vec<u32>, Vec<u32>) = indices.iter().copied().unzip();
        let mut columns = take_rows(rows, among_rows)?.columns().to_vec();
        let among_evaluated = UInt32Array::from(among_evaluated);
        for values in &evaluated.results {
            columns.push(take(values, &among_evaluated, None)?);
        }
        batch_of(&self.spec.output, columns, indices.len())
    }
}

/// Whether two of the removed and the evaluated rows of some stretch may be equal. Only peers can be.
fn may_have_copies(stretches: &Stretches) -> bool {
    stretches.all.iter().any(|stretch| {
        let mut removed = stretch.removed.clone().map(|index| stretches.removed.get(index).sort_key).peekable();
        let mut previous = None;
        stretch.evaluated.clone().map(|row| stretches.sort_key(row)).any(|sort_key| {
            while removed.next_if(|&other| other < sort_key).is_some() {}
            removed.peek() == Some(&sort_key) || previous.replace(sort_key) == Some(sort_key)
        })
    })
}

fn store(
    stretch: &Stretch,
    stretches: &Stretches,
    writes: &Writes,
    map: &mut SortedMap,
    table: &mut StateTable,
) -> Result<()> {
    for removed in stretch.removed.clone() {
        map.remove(table, stretches.removed.get(removed).key)?;
    }
    let (among_stored, appended) =
        writes.rows.split_at(writes.rows.partition_point(|(row, _)| *row < stretch.first_appended));
    let with_value = |(row, value): &(usize, Range<usize>)| (stretches.rows.get(*row), &writes.bytes[value.clone()]);
    let fits = |(item, value): &(Item, &[u8])| item.is_stored && item.value.len() == value.len();

    let mut in_place = among_stored.iter().map(with_value).filter(fits).peekable();
    if let Some(&(first, _)) = in_place.peek() {
        map.scan_mut(table, Bound::Included(first.key), |key, stored| {
            if let Some((_, value)) = in_place.next_if(|(item, _)| item.key == key) {
                stored.copy_from_slice(value);
            }
            in_place.peek().is_some()
        })?;
    }
    for (item, value) in among_stored.iter().map(with_value).filter(|write| !fits(write)) {
        map.insert(table, item.key, value)?;
    }
    map.extend(table, appended.iter().map(with_value).map(|(item, value)| (item.key, value)))
}

fn store_summaries(
    stretches: &Stretches,
    evaluated: &Evaluated,
    partitions: &[Partition],
    table: &mut StateTable,
) -> Result<()> {
    let runs = stretches.far_contexts().flat_map(|(stretch, far)| far.new_runs.iter().map(move |run| (stretch, run)));
    for (index, (stretch, run)) in runs.enumerate() {
        let states: Vec<u8> = evaluated.summaries.iter().flat_map(|states| states.get(index)).copied().collect();
        let rows = stretch.rows.start + run.start..stretch.rows.start + run.end;
        Summaries::find_or_make(partitions[stretch.partition].key, table)?.insert(
            rows,
            &stretches.rows,
            &states,
            table,
        )?;
    }
    Ok(())
}
