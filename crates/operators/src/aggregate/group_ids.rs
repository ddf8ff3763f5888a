//! Gives the distinct keys of one chunk their group ids, a column at a time.
//!
//! Rows are grouped by hash alone, and then compared with the first of their group. That makes
//! three tight loops where a hash table of keys has one with a branch for every column.

use std::hash::BuildHasher;
use std::iter::successors;

use arrow::array::{Array, ArrayRef, AsArray, StringViewArray, UInt32Array};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::take_arrays;
use arrow::datatypes::{ArrowNativeType, DataType, Field, Schema};
use datafusion_physical_plan::aggregates::group_values::new_group_values;
use datafusion_physical_plan::aggregates::order::GroupOrdering;
use weir_core::Result;

/// Fewer rows than this are always grouped.
const MIN_SAMPLED_ROWS: usize = 2048;

/// About this many keys repeat in a sample when there are twice as many keys as rows. To group would save a fifth.
const MAX_REPEATED_KEYS: usize = 4;

/// The hash of a row before any column is mixed in. These are digits of pi.
const HASH_SEED: u64 = 0x243f_6a88_85a3_08d3;

/// What a NULL mixes into a hash, in place of whatever value its slot holds.
const NULL_WORD: u64 = u64::MAX / 7;

/// The groups of some rows. Their ids count from 0, in the order of their first rows.
pub struct GroupIds {
    /// For each row, the id of its group.
    pub ids: Vec<usize>,
    /// For each group, its first row.
    pub first_rows: Vec<u32>,
}

/// Groups the rows by their `keys`.
pub fn group_rows(keys: &[ArrayRef], row_count: usize) -> Result<GroupIds> {
    if let Some(groups) = assign_group_ids(keys, row_count) {
        return Ok(groups);
    }
    let fields: Vec<Field> = keys.iter().map(|key| Field::new("", key.data_type().clone(), true)).collect();
    let mut table = new_group_values(Schema::new(fields).into(), &GroupOrdering::None)?;
    let mut ids = Vec::new();
    table.intern(keys, &mut ids)?;
    // DataFusion's ids need not be in the order of their first rows.
    let mut new_ids = vec![usize::MAX; table.len()];
    let mut first_rows = Vec::with_capacity(table.len());
    for (row, id) in ids.iter_mut().enumerate() {
        if new_ids[*id] == usize::MAX {
            new_ids[*id] = first_rows.len();
            first_rows.push(row as u32);
        }
        *id = new_ids[*id];
    }
    Ok(GroupIds { ids, first_rows })
}

/// Whether so few of the rows share their `keys` that it would not pay to group them. This is judged by a sample.
///
/// Of a sample of `s` rows with `k` equally common keys, about `s² / 2k` keys repeat. So the sample grows with the root
/// of the row count. A few keys that are very common make no difference, unless they have a good part of the rows.
pub fn keys_hardly_repeat(keys: &[ArrayRef], row_count: usize) -> Result<bool> {
    if row_count < MIN_SAMPLED_ROWS || keys.is_empty() {
        return Ok(false);
    }
    // The steps are irregular, or keys that come in turn or in runs might never meet.
    let max_step = row_count.isqrt() as u64 / 2;
    let next_row = |&row: &u32| Some(row + 1 + (mix(HASH_SEED, row.into()) % max_step) as u32);
    let rows = UInt32Array::from_iter_values(successors(Some(0), next_row).take_while(|&row| row < row_count as u32));
    let sample = group_rows(&take_arrays(keys, &rows, None)?, rows.len())?;
    if 4 * sample.first_rows.len() < 3 * rows.len() {
        return Ok(false);
    }
    let mut sizes = vec![0_u32; sample.first_rows.len()];
    for &group in &sample.ids {
        sizes[group] += 1;
    }
    Ok(sizes.iter().filter(|&&size| size > 1).count() <= MAX_REPEATED_KEYS)
}

/// Groups the rows whose keys have the same bits. `None` if a key's type is not supported, or if hashes collide.
fn assign_group_ids(keys: &[ArrayRef], row_count: usize) -> Option<GroupIds> {
    let columns = keys.iter().map(key_column).collect::<Option<Vec<_>>>()?;
    let mut hashes = vec![HASH_SEED; row_count];
    for (column, key) in columns.iter().zip(keys) {
        match key.nulls() {
            None => column.hash(&mut hashes),
            Some(nulls) => {
                let before = hashes.clone();
                column.hash(&mut hashes);
                for row in (!nulls.inner()).set_indices() {
                    hashes[row] = mix(before[row], NULL_WORD);
                }
            }
        }
    }
    let groups = group_by_hash(&hashes);
    let is_exact = columns.iter().zip(keys).all(|(column, key)| column.confirms(&groups, key.nulls()));
    is_exact.then_some(groups)
}

/// A slot of an open-addressing table, whose size is a power of two.
#[derive(Clone, Copy)]
struct Slot {
    hash: u64,
    group: u32,
}

impl Slot {
    const FREE: Self = Self { hash: 0, group: u32::MAX };

    fn is_free(self) -> bool {
        self.group == Self::FREE.group
    }
}

/// The slot that has `hash`, or else the free one where it belongs.
fn find_slot(slots: &mut [Slot], hash: u64) -> &mut Slot {
    let mask = slots.len() - 1;
    let mut index = hash as usize & mask;
    while slots[index].hash != hash && !slots[index].is_free() {
        index = (index + 1) & mask;
    }
    &mut slots[index]
}

fn group_by_hash(hashes: &[u64]) -> GroupIds {
    let mut slots = vec![Slot::FREE; hashes.len().next_power_of_two().clamp(8, 1024)];
    let mut first_rows: Vec<u32> = Vec::new();
    let group_of = |(row, &hash): (usize, &u64)| {
        let slot = find_slot(&mut slots, hash);
        if !slot.is_free() {
            return slot.group as usize;
        }
        *slot = Slot { hash, group: first_rows.len() as u32 };
        first_rows.push(row as u32);
        // The table is kept under a quarter full, so that probes are short.
        if first_rows.len() * 4 > slots.len() {
            slots = vec![Slot::FREE; 4 * slots.len()];
            for (group, &first_row) in first_rows.iter().enumerate() {
                let hash = hashes[first_row as usize];
                *find_slot(&mut slots, hash) = Slot { hash, group: group as u32 };
            }
        }
        first_rows.len() - 1
    };
    let ids = hashes.iter().enumerate().map(group_of).collect();
    GroupIds { ids, first_rows }
}

/// A folded multiplication, by the bits of the golden ratio.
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
    /// Mixes the value of each row into its hash.
    fn hash(&self, hashes: &mut [u64]);

    /// Whether each row has the value of the first row of its group.
    fn confirms(&self, groups: &GroupIds, nulls: Option<&NullBuffer>) -> bool;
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

/// Whether each row is the `same` as the first of its group. It does not stop early, so that the loop has no branch.
#[inline(always)]
fn all_match(groups: &GroupIds, nulls: Option<&NullBuffer>, same: impl Fn(usize, usize) -> bool) -> bool {
    let pairs = groups.ids.iter().enumerate().map(|(row, &group)| (row, groups.first_rows[group] as usize));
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

    fn confirms(&self, groups: &GroupIds, nulls: Option<&NullBuffer>) -> bool {
        let values: &[T] = self;
        all_match(groups, nulls, |row, first| values[row] == values[first])
    }
}

impl KeyColumn for StringViewArray {
    fn hash(&self, hashes: &mut [u64]) {
        // With no buffers, each string is all in its view.
        if self.data_buffers().is_empty() {
            return self.views().hash(hashes);
        }
        let hasher = foldhash::fast::FixedState::default();
        for (hash, text) in hashes.iter_mut().zip(self.bytes_iter()) {
            *hash = mix(*hash, hasher.hash_one(text));
        }
    }

    fn confirms(&self, groups: &GroupIds, nulls: Option<&NullBuffer>) -> bool {
        if self.data_buffers().is_empty() {
            return self.views().confirms(groups, nulls);
        }
        all_match(groups, nulls, |row, first| self.value(row) == self.value(first))
    }
}
