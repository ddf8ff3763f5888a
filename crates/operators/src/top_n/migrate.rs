//! Reads the state of a top-N from a checkpoint of format 1.
//!
//! Its batches are the partitions' keys, and the sort keys and the rows of all partitions in order. Its numbers are:
//!
//! ```text
//! all:       how many rows have arrived | how many partitions there are | each partition
//! partition: its timer | how many of its rows were emitted as final | how many rows it has | each row
//! row:       its order of arrival | its copies | its time
//! ```

use std::iter::repeat_n;

use arrow::array::new_null_array;
use weir_core::batch::{batch_of, take_rows};
use weir_core::state::StateReader;
use weir_core::{Changes, Error, Result};

use super::rows::RowList;
use super::{Storage, TopN};
use crate::Context;
use crate::state::{DueEntry, Key, StateTable};

impl TopN {
    /// Inserts the saved rows again, and drops the changes that were emitted for them then.
    pub(super) fn read_format_1(
        &self,
        saved: &mut StateReader,
        state: &mut [StateTable],
        context: &mut Context,
    ) -> Result<()> {
        let spec = &self.spec;
        let keys = saved.batch()?;
        let sort_keys = saved.batch()?;
        let rows = saved.batch()?;

        let mut partition_of_copy = Vec::new();
        let mut row_of_copy = Vec::new();
        // For each partition that has emitted final rows, the time of the last of them.
        let mut emitted_times = Vec::new();
        let mut row_count = 0;
        let _arrivals = saved.number()?;
        let partition_count = saved.count()?;
        for partition in 0..partition_count {
            let _timer = saved.number()?;
            let emitted_count = saved.count()? as u64;
            for index in 0..saved.count()? as u64 {
                let _arrival = saved.number()?;
                let copies = saved.number()? as u32 as usize;
                let time = saved.number()?;
                partition_of_copy.extend(repeat_n(partition as u32, copies));
                row_of_copy.extend(repeat_n(row_count as u32, copies));
                row_count += 1;
                if emitted_count > 0 && index + 2 == spec.ranks.start().saturating_add(emitted_count) {
                    emitted_times.push((partition, time));
                }
            }
        }
        let shapes = [&keys, &sort_keys, &rows].map(|batch| (batch.num_rows(), batch.num_columns()));
        if shapes
            != [(partition_count, spec.partition.len()), (row_count, spec.order.len()), (row_count, spec.row_width())]
        {
            return Err(Error::in_data("its state does not have the shape that the query needs"));
        }
        // Rows that tie must keep their order.
        if spec.latest_leads() {
            partition_of_copy.reverse();
            row_of_copy.reverse();
        }

        let copy_count = row_of_copy.len();
        let mut columns: Vec<_> =
            spec.input.fields().iter().map(|field| new_null_array(field.data_type(), 0)).collect();
        let sources = [
            (take_rows(&keys, partition_of_copy)?, spec.partition.clone()),
            (take_rows(&sort_keys, row_of_copy.clone())?, spec.order.iter().map(|&(column, _)| column).collect()),
            (take_rows(&rows, row_of_copy)?, (0..spec.row_width()).collect()),
        ];
        for (batch, places) in sources {
            for (column, place) in batch.columns().iter().zip(places) {
                columns[place] = column.clone();
            }
        }
        let input = Changes::inserts(vec![batch_of(&spec.input, columns, copy_count)?]);
        self.apply(&input, state, context.first_sequence)?;
        context.first_sequence += copy_count as u64;
        if matches!(self.storage, Storage::Inline(_)) && !spec.is_final {
            state[0].take_changes()?;
        }

        let keys = self.codecs.key.encode_columns(keys.columns(), keys.num_rows())?;
        for (partition, time) in emitted_times {
            if let Some(entry) = state[0].find(Key::new(keys.row(partition)))? {
                self.close(DueEntry { entry, time }, time.saturating_add(1), state, &mut RowList::default())?;
            }
        }
        Ok(())
    }
}
