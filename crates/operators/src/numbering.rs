//! Numbers the distinct keys of one chunk, a column at a time.
//!
//! Rows are grouped by hash alone, and then compared with the first of their group. That makes
//! three tight loops where a hash table of keys has one with a branch for every column.

use std::hash::BuildHasher;

use arrow::array::{Array, ArrayRef, AsArray, StringViewArray};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, DataType};

/// The groups of some rows.
pub struct Numbering {
    /// For each row, its group.
    pub groups: Vec<usize>,
    /// For each group, its first row.
    pub firsts: Vec<u32>,
}

/// Groups rows whose keys have the same bits. `None` for other types of key, or if hashes collide.
pub fn number_rows(keys: &[ArrayRef], rows: usize) -> Option<Numbering> {
    let columns = keys.iter().map(key_column).collect::<Option<Vec<_>>>()?;
    let mut hashes = vec![0x243f_6a88_85a3_08d3; rows];
    for (column, key) in columns.iter().zip(keys) {
        match key.nulls() {
            None => column.hash(&mut hashes),
            Some(nulls) => {
                let before = hashes.clone();
                column.hash(&mut hashes);
                (!nulls.inner()).set_indices().for_each(|row| hashes[row] = mix(before[row], u64::MAX / 7));
            }
        }
    }
    let numbering = number_hashes(&hashes);
    columns.iter().zip(keys).all(|(column, key)| column.confirms(&numbering, key.nulls())).then_some(numbering)
}

fn number_hashes(hashes: &[u64]) -> Numbering {
    const FREE: u32 = u32::MAX;
    fn find(slots: &mut [(u64, u32)], hash: u64) -> &mut (u64, u32) {
        let mut at = hash as usize & (slots.len() - 1);
        while slots[at].0 != hash && slots[at].1 != FREE {
            at = (at + 1) & (slots.len() - 1);
        }
        &mut slots[at]
    }
    let mut slots = vec![(0, FREE); hashes.len().next_power_of_two().clamp(8, 1024)];
    let mut firsts: Vec<u32> = Vec::new();
    let group = |(row, &hash): (usize, &u64)| {
        let slot = find(&mut slots, hash);
        if slot.1 != FREE {
            return slot.1 as usize;
        }
        *slot = (hash, firsts.len() as u32);
        firsts.push(row as u32);
        if firsts.len() * 4 > slots.len() {
            slots = vec![(0, FREE); 4 * slots.len()];
            for (group, &first) in firsts.iter().enumerate() {
                *find(&mut slots, hashes[first as usize]) = (hashes[first as usize], group as u32);
            }
        }
        firsts.len() - 1
    };
    let groups = hashes.iter().enumerate().map(group).collect();
    Numbering { groups, firsts }
}

#[inline(always)]
fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

#[inline(always)]
fn mix_wide(hash: u64, wide: u128) -> u64 {
    mix(mix(hash, wide as u64), (wide >> 64) as u64)
}

trait KeyColumn {
    fn hash(&self, hashes: &mut [u64]);

    /// Whether each row has the value of the first row of its group.
    fn confirms(&self, numbering: &Numbering, nulls: Option<&NullBuffer>) -> bool;
}

fn key_column(array: &ArrayRef) -> Option<Box<dyn KeyColumn>> {
    fn bits<T: ArrowNativeType + Into<u128>>(array: &ArrayRef) -> Option<Box<dyn KeyColumn>> {
        let data = array.to_data();
        Some(Box::new(ScalarBuffer::<T>::new(data.buffers()[0].clone(), data.offset(), data.len())))
    }
    match (array.data_type(), array.data_type().primitive_width()) {
        (DataType::Utf8View, _) => Some(Box::new(array.as_string_view().clone())),
        (DataType::Interval(_), _) => None,
        (_, Some(1)) => bits::<u8>(array),
        (_, Some(2)) => bits::<u16>(array),
        (_, Some(4)) => bits::<u32>(array),
        (_, Some(8)) => bits::<u64>(array),
        (_, Some(16)) => bits::<u128>(array),
        _ => None,
    }
}

#[inline(always)]
fn all_match(numbering: &Numbering, nulls: Option<&NullBuffer>, same: impl Fn(usize, usize) -> bool) -> bool {
    let pairs = numbering.groups.iter().enumerate().map(|(row, &group)| (row, numbering.firsts[group] as usize));
    match nulls {
        None => pairs.fold(true, |all, (row, first)| all & same(row, first)),
        Some(nulls) => pairs.fold(true, |all, (row, first)| {
            all & (nulls.is_null(row) == nulls.is_null(first)) & (nulls.is_null(row) || same(row, first))
        }),
    }
}

impl<T: ArrowNativeType + Into<u128>> KeyColumn for ScalarBuffer<T> {
    fn hash(&self, hashes: &mut [u64]) {
        for (hash, &value) in hashes.iter_mut().zip(self.iter()) {
            *hash = if size_of::<T>() > 8 { mix_wide(*hash, value.into()) } else { mix(*hash, value.into() as u64) };
        }
    }

    fn confirms(&self, numbering: &Numbering, nulls: Option<&NullBuffer>) -> bool {
        let values: &[T] = self;
        all_match(numbering, nulls, |row, first| values[row] == values[first])
    }
}

impl KeyColumn for StringViewArray {
    fn hash(&self, hashes: &mut [u64]) {
        if self.data_buffers().is_empty() {
            return self.views().hash(hashes);
        }
        let hasher = foldhash::fast::FixedState::default();
        for (hash, text) in hashes.iter_mut().zip(self.bytes_iter()) {
            *hash = mix(*hash, hasher.hash_one(text));
        }
    }

    fn confirms(&self, numbering: &Numbering, nulls: Option<&NullBuffer>) -> bool {
        match self.data_buffers().is_empty() {
            true => self.views().confirms(numbering, nulls),
            false => all_match(numbering, nulls, |row, first| self.value(row) == self.value(first)),
        }
    }
}
