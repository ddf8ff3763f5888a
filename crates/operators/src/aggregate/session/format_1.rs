//! Reads sessions from a checkpoint of format 1.
//!
//! Its batches are the keys, a partial with a row for each session, and their results if those are updating. Its
//! numbers are, for each key, a timer and the start and the end of each session.

use weir_core::Result;
use weir_core::state::StateReader;

use super::{SessionAggregate, encode_start, timer_for};
use crate::aggregate::format_1::{checked, expect};
use crate::aggregate::grouping::{Grouping, tables_of};
use crate::state::{Key, SortedMap, StateTable};

impl SessionAggregate {
    pub(super) fn read_format_1(&self, saved: &mut StateReader, state: &mut [StateTable]) -> Result<()> {
        let [sessions, _, starts] = tables_of(state)?;
        let Grouping { aggregation, key_codec, merger, .. } = &self.grouping;
        // The partial has the keys too.
        saved.batch()?;
        let partial = checked(saved.batch()?, &aggregation.partial)?;
        let results = checked(saved.batch()?, &aggregation.output)?;
        let keys = key_codec.encode(&partial)?;
        let states = if self.spec.is_updating {
            expect(results.num_rows() == partial.num_rows())?;
            let columns = aggregation.after_keys(&partial);
            merger.encode_settled(columns, aggregation.after_keys(&results), partial.num_rows())?
        } else {
            self.grouping.states_of(&partial)?
        };

        let mut row = 0;
        for _ in 0..saved.count()? {
            saved.number()?;
            for _ in 0..saved.count()? {
                let start = saved.number()?;
                let end = saved.number()?;
                expect(row < states.len())?;
                let key = Key::new(keys.row(row));
                let mut map = SortedMap::new(sessions.entry(key, &[])?, 0);
                map.insert(sessions, &encode_start(start), &[&end.to_le_bytes(), states.get(row)].concat())?;
                sessions.set_timer(map.entry(), timer_for(end));
                self.count_start(starts, key.group(), start, 1)?;
                row += 1;
            }
        }
        expect(row == states.len())
    }
}
