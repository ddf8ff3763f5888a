//! The partitions of some final rows, and the entries that a call keeps for them.

use weir_core::Result;
use weir_core::row_codec::EncodedRows;

use crate::state::{DistinctKeys, EntryId, Key, RowsByKey, SortedMap, StateTable};
use crate::value_reader::ValueReader;

const ROOT: u8 = 0;
const HISTORY: u8 = 1;
const SEEN_VALUE: u8 = 2;

/// The length of a role and of a call's index.
const PREFIX_BYTES: usize = 3;

/// Some rows in the order of the window, by partition.
pub(super) struct Partitions<'a> {
    keys: DistinctKeys<'a>,
    pub rows: RowsByKey,
    /// The time of each row.
    pub times: &'a [i64],
    /// For each row, a number that only its peers share.
    peer_ids: &'a [i64],
}

impl<'a> Partitions<'a> {
    pub fn new(keys: &'a EncodedRows, times: &'a [i64], peer_ids: &'a [i64]) -> Self {
        let keys = DistinctKeys::of_rows(keys);
        Self { rows: keys.rows_by_key(), keys, times, peer_ids }
    }

    pub fn count(&self) -> usize {
        self.keys.keys.len()
    }

    pub fn row_count(&self) -> usize {
        self.rows.rows.len()
    }

    /// The rows of a `partition`, in runs that share a frame: peers if the frame `includes_peers`, or else single rows.
    #[inline]
    pub fn steps(&self, partition: usize, includes_peers: bool) -> impl Iterator<Item = &[u32]> {
        let shares_frame =
            move |&a: &u32, &b: &u32| includes_peers && self.peer_ids[a as usize] == self.peer_ids[b as usize];
        self.rows.of(partition).chunk_by(shares_frame)
    }

    /// For each row, where it stands in [`Self::rows`].
    pub fn places(&self) -> Vec<u32> {
        let mut places = vec![0; self.row_count()];
        for (place, &row) in self.rows.rows.iter().enumerate() {
            places[row as usize] = place as u32;
        }
        places
    }
}

/// What one call keeps of some partitions.
pub(super) struct CallState<'a, 't> {
    pub partitions: &'a Partitions<'a>,
    pub table: &'a mut StateTable<'t>,
    pub call: u16,
}

impl CallState<'_, '_> {
    /// Calls `visit` with the index and the root of each partition. A new root has the value `initial`.
    #[inline]
    pub fn for_each_root(
        &mut self,
        initial: &[u8],
        visit: impl FnMut(&mut StateTable, usize, EntryId) -> Result<()>,
    ) -> Result<()> {
        let mut bytes = Vec::new();
        let keys = self.keys(ROOT, self.partitions.keys.keys.iter().map(|&key| (key, &[][..])), &mut bytes);
        self.table.for_each_entry(&keys, initial, visit)
    }

    /// Calls `visit` with each of `rows` whose value, in `values`, its partition has not had before.
    pub fn for_each_unseen(
        &mut self,
        rows: &[usize],
        values: &EncodedRows,
        mut visit: impl FnMut(usize),
    ) -> Result<()> {
        let DistinctKeys { keys, key_of_row, .. } = &self.partitions.keys;
        let mut bytes = Vec::new();
        let parts = rows.iter().map(|&row| (keys[key_of_row[row] as usize], values.row(row)));
        let keys = self.keys(SEEN_VALUE, parts, &mut bytes);
        // Only an entry that has just been made has a value.
        self.table.for_each_entry(&keys, &[0], |table, index, mut entry| {
            if !table.value(entry).is_empty() {
                table.set_value(&mut entry, &[])?;
                visit(rows[index]);
            }
            Ok(())
        })
    }

    /// The keys in a `role` for some partition keys, each with a suffix. Their bytes are put in `bytes`.
    fn keys<'k, 'p>(
        &self,
        role: u8,
        parts: impl Iterator<Item = (Key<'p>, &'p [u8])> + Clone,
        bytes: &'k mut Vec<u8>,
    ) -> Vec<Key<'k>> {
        let [low, high] = self.call.to_le_bytes();
        for (partition, suffix) in parts.clone() {
            bytes.extend_from_slice(&[role, low, high]);
            bytes.extend_from_slice(partition.bytes());
            bytes.extend_from_slice(suffix);
        }
        let mut rest = bytes.as_slice();
        let next_key = |(partition, suffix): (Key, &[u8])| {
            let (key, after) = rest.split_at(PREFIX_BYTES + partition.bytes().len() + suffix.len());
            rest = after;
            Key::in_group(partition.group(), key)
        };
        parts.map(next_key).collect()
    }
}

/// The index of the call that a `key` is for.
pub(super) fn call_of(key: &[u8]) -> Result<usize> {
    let [_, low, high] = ValueReader::new(key).array()?;
    Ok(u16::from_le_bytes([low, high]).into())
}

/// Appends the key of the history that goes with a root.
pub(super) fn history_key(root_key: &[u8], out: &mut Vec<u8>) {
    out.push(HISTORY);
    out.extend_from_slice(&root_key[1..]);
}

/// The history that goes with a `root`, which is made if need be. `buffer` is overwritten.
pub(super) fn history_of(table: &mut StateTable, root: EntryId, buffer: &mut Vec<u8>) -> Result<SortedMap> {
    buffer.clear();
    history_key(table.key(root), buffer);
    Ok(SortedMap::new(table.entry(Key::in_group(root.group(), buffer), &[])?, 0))
}

/// A number above that of every item in a `history`, whose keys are big-endian numbers.
pub(super) fn next_number(history: &SortedMap, table: &mut StateTable) -> Result<u64> {
    match history.last(table)? {
        Some((key, _)) => Ok(u64::from_be_bytes(ValueReader::new(key).array()?) + 1),
        None => Ok(0),
    }
}
