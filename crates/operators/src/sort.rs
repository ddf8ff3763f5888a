//! Sorts rows by their encoded sort keys.

use std::cmp::Ordering;

use weir_core::row_codec::EncodedRows;

/// More rows than this are sorted by a copy of their first bytes, which saves a cache miss in each comparison.
const MAX_DIRECTLY_SORTED: usize = 64;

/// Compares as byte strings do. Most sort keys differ in their first word, which saves the call of `memcmp`.
#[inline]
pub(crate) fn compare(left: &[u8], right: &[u8]) -> Ordering {
    match (left.first_chunk(), right.first_chunk()) {
        (Some(a), Some(b)) if a != b => u64::from_be_bytes(*a).cmp(&u64::from_be_bytes(*b)),
        _ => left.cmp(right),
    }
}

/// Sorts `rows` by `order`, which must agree with the order of their `sort_keys`.
#[inline]
pub(crate) fn sort_rows(rows: &mut [u32], sort_keys: &EncodedRows, order: impl Fn(u32, u32) -> Ordering) {
    if rows.len() <= MAX_DIRECTLY_SORTED {
        return rows.sort_unstable_by(|&a, &b| order(a, b));
    }
    let with_prefix = |&row: &u32| {
        let sort_key = sort_keys.row(row as usize);
        let length = sort_key.len().min(size_of::<u128>());
        let mut prefix = [0; size_of::<u128>()];
        prefix[..length].copy_from_slice(&sort_key[..length]);
        (u128::from_be_bytes(prefix), row)
    };
    let mut prefixed: Vec<_> = rows.iter().map(with_prefix).collect();
    prefixed.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| order(a.1, b.1)));
    for (row, (_, sorted)) in rows.iter_mut().zip(prefixed) {
        *row = sorted;
    }
}
