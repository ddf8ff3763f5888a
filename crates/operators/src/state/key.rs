//! Keys with their hashes, and the key groups that those put them in.

use weir_core::row_codec::EncodedRows;
use weir_core::short_bytes;
use xxhash_rust::xxh3::xxh3_64;

/// How many key groups there are. Checkpoints depend on this, and on the hash: XXH3 with no seed.
pub const KEY_GROUPS: usize = 256;

/// One of the [`KEY_GROUPS`].
pub type KeyGroup = u8;

/// The key of an entry.
#[derive(Clone, Copy, Debug)]
pub struct Key<'a> {
    pub(super) bytes: &'a [u8],
    /// The low half of the hash. The top byte is the key group.
    pub(super) hash: u32,
    pub(super) group: KeyGroup,
}

impl<'a> Key<'a> {
    /// A key that the operator's input is partitioned by.
    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Self {
        let hash = xxh3_64(bytes);
        Self { bytes, hash: hash as u32, group: (hash >> 56) as KeyGroup }
    }

    /// Any other key. It must be put in the `group` of the partition key whose rows it is for.
    #[inline]
    pub fn in_group(group: KeyGroup, bytes: &'a [u8]) -> Self {
        Self { group, ..Self::new(bytes) }
    }

    /// The key of each of `rows`.
    pub fn of_each(rows: &'a EncodedRows) -> Vec<Self> {
        rows.iter().map(Self::new).collect()
    }

    /// The encoded key.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The key group that it is in.
    #[inline]
    pub fn group(&self) -> KeyGroup {
        self.group
    }
}

/// The different keys of some rows, in the order of their first rows.
pub struct DistinctKeys<'a> {
    /// Each key once.
    pub keys: Vec<Key<'a>>,
    /// For each key, its first row.
    pub first_rows: Vec<u32>,
    /// For each row, the index of its key.
    pub key_of_row: Vec<u32>,
}

impl<'a> DistinctKeys<'a> {
    /// Groups `rows`, which are partition keys.
    pub fn of_rows(rows: &'a EncodedRows) -> Self {
        Self::new((0..rows.row_count()).map(|row| Key::new(rows.row(row))))
    }

    /// Groups the keys of some rows.
    pub fn new(row_keys: impl ExactSizeIterator<Item = Key<'a>>) -> Self {
        const FREE: u32 = u32::MAX;
        let row_count = row_keys.len();
        let mut slots = vec![FREE; (3 * row_count).next_power_of_two()];
        let mask = slots.len() - 1;
        let mut keys: Vec<Key> = Vec::with_capacity(row_count);
        let mut first_rows = Vec::with_capacity(row_count);
        let mut key_of_row = Vec::with_capacity(row_count);
        for (row, key) in row_keys.enumerate() {
            let mut slot = key.hash as usize & mask;
            while let Some(known) = keys.get(slots[slot] as usize)
                && (known.hash != key.hash || !short_bytes::equal(known.bytes, key.bytes))
            {
                slot = (slot + 1) & mask;
            }
            if slots[slot] == FREE {
                slots[slot] = keys.len() as u32;
                keys.push(key);
                first_rows.push(row as u32);
            }
            key_of_row.push(slots[slot]);
        }
        Self { keys, first_rows, key_of_row }
    }

    /// The rows of each key.
    pub fn rows_by_key(&self) -> RowsByKey {
        RowsByKey::new(&self.key_of_row, self.keys.len())
    }
}

/// The indices of some rows, sorted by a small number that each has. The rows of one number keep their order.
pub struct RowsByKey {
    /// All rows: those of the first key, then those of the second, and so on.
    pub rows: Vec<u32>,
    /// Where the rows of each key start, and then where the last ones end.
    pub starts: Vec<u32>,
}

impl RowsByKey {
    /// A counting sort. Each number in `key_of_row` is below `key_count`.
    pub fn new(key_of_row: &[u32], key_count: usize) -> Self {
        let mut starts = vec![0; key_count + 1];
        for &key in key_of_row {
            starts[key as usize + 1] += 1;
        }
        for key in 0..key_count {
            starts[key + 1] += starts[key];
        }
        let mut next = starts.clone();
        let mut rows = vec![0; key_of_row.len()];
        for (row, &key) in key_of_row.iter().enumerate() {
            rows[next[key as usize] as usize] = row as u32;
            next[key as usize] += 1;
        }
        Self { rows, starts }
    }

    /// The rows of the key with this index.
    #[inline]
    pub fn of(&self, key: usize) -> &[u32] {
        &self.rows[self.starts[key] as usize..self.starts[key + 1] as usize]
    }
}
