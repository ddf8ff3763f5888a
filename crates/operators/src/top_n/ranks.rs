//! Keeps the ranks of the items of a sorted map, at the cost of those whose rank changes.
//!
//! An item stands for some rows that are equal, or that are peers. Its value starts with a **tally**:
//!
//! ```text
//! how many rows it has: u32 | how many it had when it was last ranked: u32 | the rank of its first row then: u64
//! ```
//!
//! The numbers are little-endian. An item after the last wanted rank has the rank 0. In a map that keeps no ranks, a
//! tally is only the first number.

use std::ops::Bound;

use weir_core::{Error, Result};

use crate::Ranking;
use crate::state::{SortedMap, StateTable};

pub(super) const COUNT_BYTES: usize = 4;
pub(super) const TALLY_BYTES: usize = 16;

/// The rank of an item after the last wanted rank.
pub(super) const UNRANKED: u64 = 0;

/// Where an item stands in the result.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Standing {
    pub rank: u64,
    pub count: u32,
}

impl Standing {
    #[inline]
    pub fn read(tally: &[u8]) -> Self {
        let rank = tally.get(2 * COUNT_BYTES..).and_then(<[u8]>::first_chunk).map_or(0, |it| u64::from_le_bytes(*it));
        Self { rank, count: count_in(&tally[COUNT_BYTES..]) }
    }

    #[inline]
    fn write(self, tally: &mut [u8]) {
        tally[COUNT_BYTES..2 * COUNT_BYTES].copy_from_slice(&self.count.to_le_bytes());
        tally[2 * COUNT_BYTES..TALLY_BYTES].copy_from_slice(&self.rank.to_le_bytes());
    }
}

/// How many rows an item has, given its `value`.
#[inline]
pub(super) fn count_in(value: &[u8]) -> u32 {
    value.first_chunk().map_or(0, |count| u32::from_le_bytes(*count))
}

/// How many ranks an item with `count` rows takes up.
#[inline]
pub(super) fn ranks_taken(ranking: Ranking, count: u32) -> u64 {
    u64::from(if ranking == Ranking::DenseRank { count.min(1) } else { count })
}

/// Changes the number of rows of the item `key`, which starts as `initial`, and gives the new number.
///
/// An item with no rows is removed, unless `is_ranked` says so of its value. [`Reranker::run`] then removes it.
#[inline]
pub(super) fn add_rows(
    map: &mut SortedMap,
    table: &mut StateTable,
    (key, initial): (&[u8], &[u8]),
    difference: i64,
    is_ranked: impl FnOnce(&[u8]) -> bool,
) -> Result<u32> {
    let mut count = 0;
    map.update(table, key, initial, |value| {
        count = (i64::from(count_in(value)) + difference).max(0);
        value[..COUNT_BYTES].copy_from_slice(&(count as u32).to_le_bytes());
        is_ranked(value) || count > 0
    })?;
    u32::try_from(count).map_err(|_| Error::new(format!("a top-N cannot hold more than {} rows that tie", u32::MAX)))
}

/// An item whose standing may have changed.
pub(super) struct Move<'a> {
    pub key: &'a [u8],
    /// Its value after the tally.
    pub payload: &'a [u8],
    pub old: Standing,
    pub new: Standing,
    /// Its index among the changed items, if it is one of them.
    pub change: Option<usize>,
}

pub(super) struct Reranker {
    pub ranking: Ranking,
    pub last_rank: u64,
}

impl Reranker {
    /// Brings the tallies up to date after the numbers of rows of some items have changed.
    ///
    /// `changed` has those items in order, and `key_of` gives their keys. From each, it walks on only as far as ranks
    /// differ from what they were. A changed item that `on_move` is not told of is unranked, and was so before.
    pub fn run<T>(
        &self,
        map: &mut SortedMap,
        table: &mut StateTable,
        changed: &[T],
        key_of: impl Fn(&T) -> &[u8],
        mut on_move: impl FnMut(Move) -> Result<()>,
    ) -> Result<()> {
        let mut next_change = 0;
        let mut emptied = Vec::new();
        while let Some(first) = changed.get(next_change).map(&key_of) {
            let Some(mut next_rank) = self.rank_at(map, table, first)? else { break };
            let mut has_settled = false;
            let mut result = Ok(());
            map.scan_mut(table, Bound::Included(first), |key, value| {
                let mut change = None;
                while let Some(changed_key) = changed.get(next_change).map(&key_of)
                    && changed_key <= key
                {
                    change = (changed_key == key).then_some(next_change);
                    next_change += 1;
                }
                let count = count_in(value);
                let old = Standing::read(value);
                let rank = if count > 0 && next_rank <= self.last_rank { next_rank } else { UNRANKED };
                if change.is_none() && rank == old.rank {
                    has_settled = true;
                    return false;
                }
                next_rank += ranks_taken(self.ranking, count);
                let new = Standing { rank, count };
                new.write(value);
                emptied.extend(change.filter(|_| count == 0));
                result = on_move(Move { key, payload: &value[TALLY_BYTES..], old, new, change });
                result.is_ok()
            })?;
            result?;
            if !has_settled {
                break;
            }
        }
        for change in emptied {
            map.remove(table, key_of(&changed[change]))?;
        }
        Ok(())
    }

    /// The rank of an item with this `key`, if all before it are up to date. `None` if the one before it is unranked.
    fn rank_at(&self, map: &SortedMap, table: &mut StateTable, key: &[u8]) -> Result<Option<u64>> {
        let mut rank = Some(1);
        map.scan_back(table, Bound::Excluded(key), |_, value| {
            let before = Standing::read(value);
            rank = (before.rank != UNRANKED).then(|| before.rank + ranks_taken(self.ranking, before.count));
            false
        })?;
        Ok(rank)
    }
}
