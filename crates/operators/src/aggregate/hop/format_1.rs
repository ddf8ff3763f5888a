//! Reads hopping windows from a checkpoint of format 1.
//!
//! That has one queue for all keys: the start of the next window, the open panes, the older stack from its newest pane,
//! the newer stack from its oldest, and the merge of the newer stack. A pane is its start, and partials with no edges.

use arrow::array::RecordBatch;
use weir_core::Result;
use weir_core::row_codec::{EncodedRows, RowCodec};
use weir_core::state::StateReader;

use super::HopAggregate;
use super::queue::{Pane, Queue, Storage};
use crate::aggregate::byte_list::ByteList;
use crate::aggregate::format_1::checked;
use crate::aggregate::grouping::tables_of;
use crate::state::{Key, StateTable};

impl HopAggregate {
    /// `sequence` numbers the rows that it reads.
    pub(super) fn read_format_1(
        &self,
        saved: &mut StateReader,
        state: &mut [StateTable],
        sequence: &mut u64,
    ) -> Result<()> {
        let next_start = saved.number()?;
        for _ in 0..saved.count()? {
            let start = saved.number()?;
            for partial in saved.batches()? {
                let (keys, states) = self.encode_saved(partial)?;
                self.add_states(&keys, &vec![start; states.len()], &states, *sequence, state)?;
                *sequence += states.len() as u64;
            }
        }

        let [_, queues, overflow] = tables_of(state)?;
        let merger = &self.grouping.merger;
        let mut queue = Queue::new(merger);
        let mut value = Vec::new();
        for is_older in [true, false] {
            for _ in 0..saved.count()? {
                let start = saved.number()?;
                let (keys, states) = self.encode_saved(saved.batch()?)?;
                if start < next_start {
                    continue;
                }
                queues.for_each_entry(&Key::of_each(&keys), &[], |queues, row, mut entry| {
                    let pane = Pane { start, rank: row as u32 };
                    let mut storage = Storage { overflow, group: entry.group() };
                    queue.read(queues.value(entry));
                    queue.next_start = next_start;
                    if is_older {
                        queue.push_merged_front(pane, states.get(row), &mut storage)?;
                    } else {
                        queue.push(pane, states.get(row), &mut storage)?;
                    }
                    queue.write(&mut value);
                    queues.set_value(&mut entry, &value)?;
                    queues.set_timer(entry, self.window_from(next_start).end - 1);
                    Ok(())
                })?;
            }
        }
        saved.batches()?;
        Ok(())
    }

    /// The keys and the states of a saved `partial`.
    fn encode_saved(&self, partial: RecordBatch) -> Result<(EncodedRows, ByteList)> {
        let grouping = &self.grouping;
        let schema = &grouping.aggregation.partial;
        let is_kept = |column: &usize| grouping.edges.iter().all(|(edge, _)| edge != column);
        let columns: Vec<usize> = (0..schema.fields().len()).filter(is_kept).collect();
        let partial = checked(partial, &schema.project(&columns)?.into())?;
        let key_count = grouping.key_codec.column_count();
        let keys = RowCodec::for_keys(partial.schema_ref(), 0..key_count)?.encode(&partial)?;
        Ok((keys, grouping.merger.encode(&partial.columns()[key_count..], partial.num_rows())?))
    }
}
