//! `rank` and `dense_rank`, where rows that tie share a rank.
//!
//! A second map has an item for each group of peers: its key is their sort key, and its value is a tally. So a row
//! joins or leaves a group without a look at its peers, and the rows of a group are read only if its rank changes.

use std::ops::Bound;

use weir_core::Result;

use super::{Partition, RowChange, Scratch, Sorted};
use crate::state::SortedMap;
use crate::top_n::ranks::{
    COUNT_BYTES, Move, Reranker, Standing, TALLY_BYTES, UNRANKED, add_rows, count_in, ranks_taken,
};
use crate::top_n::rows::Output;

impl Partition<'_, '_> {
    /// The map of its groups of peers, which is in the second table.
    pub(super) fn groups(&mut self) -> Result<SortedMap> {
        Ok(SortedMap::new(self.second_table.entry(self.key, &[])?, 0))
    }
}

impl Sorted {
    /// Deleted rows go with their group's old rank, the rows that stay move with their group, and inserted rows come
    /// with its new rank.
    pub(super) fn change_peers(
        &self,
        partition: &mut Partition,
        changes: &[RowChange],
        scratch: &mut Scratch,
        output: &mut Output,
    ) -> Result<()> {
        let key = partition.key.bytes();
        let mut groups = partition.groups()?;
        let changed: Vec<_> = changes.chunk_by(|a, b| a.sort_key == b.sort_key).collect();
        for peers in &changed {
            let difference = peers.iter().map(|change| change.difference).sum();
            let mut old_rank = UNRANKED;
            add_rows(
                &mut groups,
                partition.second_table,
                (peers[0].sort_key, &[0; TALLY_BYTES]),
                difference,
                |tally| {
                    old_rank = Standing::read(tally).rank;
                    old_rank != UNRANKED
                },
            )?;
            for delete in peers.iter().filter(|change| change.difference < 0) {
                self.store(partition, delete, &mut scratch.value)?;
                self.emit(key, self.parts(delete.position, delete.payload), old_rank, delete.difference, output);
            }
        }

        let mut new_ranks = vec![UNRANKED; changed.len()];
        if !self.spec.is_final {
            let reranker = Reranker { ranking: self.spec.ranking, last_rank: self.spec.last_rank() };
            let on_move = |Move { key: sort_key, old, new, change, .. }: Move| {
                if let Some(change) = change {
                    new_ranks[change] = new.rank;
                }
                if old.rank == new.rank {
                    return Ok(());
                }
                partition.rows.scan(partition.table, Bound::Included(sort_key), |position, value| {
                    let is_peer = position.starts_with(sort_key);
                    if is_peer {
                        let parts = self.parts(position, &value[COUNT_BYTES..]);
                        let copies = i64::from(count_in(value));
                        self.emit(key, parts, old.rank, -copies, output);
                        self.emit(key, parts, new.rank, copies, output);
                    }
                    is_peer
                })
            };
            reranker.run(&mut groups, partition.second_table, &changed, |peers| peers[0].sort_key, on_move)?;
        }

        for (peers, rank) in changed.iter().zip(new_ranks) {
            for insert in peers.iter().filter(|change| change.difference > 0) {
                self.store(partition, insert, &mut scratch.value)?;
                self.emit(key, self.parts(insert.position, insert.payload), rank, insert.difference, output);
            }
        }
        if self.spec.is_input_updating { Ok(()) } else { self.trim_groups(partition, groups, &mut scratch.value) }
    }

    fn emit(&self, key: &[u8], parts: [&[u8]; 2], rank: u64, copies: i64, output: &mut Output) {
        if self.spec.ranks.contains(&rank) {
            output.add(key, parts, rank, copies);
        }
    }

    /// Drops the groups after the last wanted rank. With an append-only input, they can never move up.
    fn trim_groups(&self, partition: &mut Partition, mut groups: SortedMap, first_dropped: &mut Vec<u8>) -> Result<()> {
        let mut excess = self.ranks_in_use(partition)?.saturating_sub(self.room(partition)) as u64;
        let dropped_count = groups.drain_back_while(partition.second_table, |sort_key, tally| {
            let Some(left) = excess.checked_sub(ranks_taken(self.spec.ranking, count_in(tally))) else { return false };
            excess = left;
            sort_key.clone_into(first_dropped);
            true
        })?;
        if dropped_count > 0 {
            partition.rows.drain_back_while(partition.table, |position, _| position >= first_dropped.as_slice())?;
        }
        Ok(())
    }
}
