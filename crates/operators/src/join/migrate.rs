//! Reads the state that joins have in checkpoints of format 1.

use weir_core::state::StateReader;
use weir_core::{ChangeKind, Changes, Error, Result};

use super::side::{Rows, Storage, key_count};
use super::{Join, NotIn};
use crate::frontier::START_OF_TIME;
use crate::state::{Key, StateTable};
use crate::{Context, Operator};

impl Join {
    /// Each side has a batch of keys and a batch of rows. Its numbers are the count of keys; for each key, a timer and
    /// the count of its rows; and for each of those, its expiry and its match count.
    pub(super) fn migrate_format_1(
        &self,
        saved: &mut StateReader,
        state: &mut [StateTable],
        context: &mut Context,
    ) -> Result<()> {
        // Keys whose rows have more matches than the other side may have kept, since those have expired.
        let mut matched_keys: Vec<(Vec<u8>, u32)> = Vec::new();
        for (index, side) in self.sides.iter().enumerate() {
            let key_batch = saved.batch()?;
            let batch = saved.batch()?;
            let mut key_of_row = Vec::new();
            let mut expiries = Vec::new();
            let mut match_counts = Vec::new();
            let saved_key_count = saved.count()?;
            for key in 0..saved_key_count {
                let _timer = saved.number()?;
                for _ in 0..saved.count()? {
                    key_of_row.push(key as u32);
                    expiries.push(saved.number()?);
                    match_counts.push(saved.number()? as u32);
                }
            }
            if saved_key_count != key_batch.num_rows() || key_of_row.len() != batch.num_rows() {
                return Err(Error::internal("a join's stored rows do not go with their counts"));
            }
            let encoded_keys = side.key_codec.encode_columns(key_batch.columns(), saved_key_count)?;
            let keys = Key::of_each(&encoded_keys);

            if self.counted_side() == Some(1 - index) && self.sides[1 - index].is_updating {
                let mut key_matches = vec![0; keys.len()];
                for (&key, count) in key_of_row.iter().zip(&mut match_counts) {
                    key_matches[key as usize] = *count;
                    *count = u32::from(*count > 0);
                }
                let matched = keys.iter().zip(key_matches).filter(|(_, count)| *count > 0);
                matched_keys.extend(matched.map(|(key, count)| (key.bytes().to_vec(), count)));
            }
            let is_kept = |&row: &u32| side.storage != Storage::UnmatchedRows || match_counts[row as usize] == 0;
            let kept: Vec<u32> = (0..batch.num_rows() as u32).filter(is_kept).collect();
            let rows = Rows {
                side: index,
                kind: ChangeKind::Insert,
                batch: &batch,
                keys: &keys,
                key_of_row: &key_of_row,
                times: if side.expires { expiries } else { side.times(&batch)? },
                match_counts,
                first_sequence: context.first_sequence,
            };
            side.insert(&mut state[index], &rows, &kept)?;
            context.first_sequence += batch.num_rows() as u64;
        }
        match self.counted_side() {
            Some(side) => restore_expired_counts(&mut state[side], &matched_keys),
            None => Ok(()),
        }
    }
}

/// Raises the count of each key to the number of matches that the other side's rows with that key have.
fn restore_expired_counts(table: &mut StateTable, matched_keys: &[(Vec<u8>, u32)]) -> Result<()> {
    for (key, matches) in matched_keys {
        let entry = table.entry(Key::new(key), &0_u64.to_le_bytes())?;
        if key_count(table, entry) < u64::from(*matches) {
            table.value_mut(entry).copy_from_slice(&u64::from(*matches).to_le_bytes());
            table.set_timer(entry, START_OF_TIME);
        }
    }
    Ok(())
}

impl NotIn {
    /// Format 1 reran the query, and kept batches of its partitions' keys, of each input's rows and of the result. Its
    /// numbers are a flag, the count of partitions, and for each of those a timer and three counts of rows.
    pub(super) fn migrate_format_1(
        &self,
        saved: &mut StateReader,
        state: &mut [StateTable],
        context: &mut Context,
    ) -> Result<()> {
        let _has_started = saved.number()?;
        saved.list(|saved| (0..4).try_for_each(|_| saved.number().map(drop)))?;
        let _keys = saved.batch()?;
        let inputs = [saved.batch()?, saved.batch()?];
        let _result = saved.batch()?;

        let mut replay = Context::new(context.time, context.first_sequence);
        context.first_sequence += inputs.iter().map(|rows| rows.num_rows() as u64).sum::<u64>();
        self.process(inputs.map(|rows| Changes::inserts(vec![rows])).into(), state, &mut replay)?;
        Ok(())
    }
}
