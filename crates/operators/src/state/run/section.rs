//! Reads the entries of one key group in a run: by hash, by a range of hashes, or by the time of their timers.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::{Buf, BufMut};
use parking_lot::Mutex;
use weir_core::Result;

use super::filter::BloomFilter;
use super::{Extent, Run};
use crate::state::KeyGroup;
use crate::state::record::{NO_TIMER, Record};

/// The bytes of a time and a hash, in a timer block.
pub const TIMER_BYTES: usize = 12;

/// One key group's part of a run, as the run's directory describes it.
pub struct Section {
    pub group: KeyGroup,
    pub record_count: u64,
    pub record_bytes: u64,
    pub earliest_timer: i64,
    /// Of the records that are not tombstones. One with no timer counts as the latest of all.
    pub latest_timer: i64,
    pub(super) block_list: Extent,
    pub(super) filter: Extent,
    pub(super) timer_list: Extent,
    pub(super) cache: SectionCache,
}

/// What lookups need of a section, once they have read it.
#[derive(Default)]
pub(super) struct SectionCache {
    index: Mutex<Option<Arc<SectionIndex>>>,
    bytes: AtomicUsize,
}

struct SectionIndex {
    blocks: BlockList,
    filter: BloomFilter,
    /// The first time of each timer block, and its extent.
    timer_blocks: Vec<(i64, Extent)>,
}

#[derive(Default)]
pub(super) struct BlockList {
    pub first_hashes: Vec<u32>,
    pub extents: Vec<Extent>,
}

impl BlockList {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (&first_hash, extent) in self.first_hashes.iter().zip(&self.extents) {
            bytes.put_u32_le(first_hash);
            extent.put(&mut bytes);
        }
        bytes
    }

    fn parse(bytes: &[u8]) -> Self {
        let items = bytes.chunks_exact(size_of::<u32>() + Extent::BYTES);
        let (first_hashes, extents) = items.map(|mut item| (item.get_u32_le(), Extent::take(&mut item))).unzip();
        Self { first_hashes, extents }
    }

    /// The only block that may have `hash`.
    fn block_of(&self, hash: u32) -> usize {
        self.first_hashes.partition_point(|&first| first <= hash).saturating_sub(1)
    }

    /// The blocks that may have any of `hashes`.
    pub fn covering(&self, hashes: &Range<u64>) -> &[Extent] {
        let end = self.first_hashes.partition_point(|&first| u64::from(first) < hashes.end);
        &self.extents[self.block_of(hashes.start as u32).min(end)..end]
    }
}

impl Section {
    pub(super) const BYTES: usize = 1 + 4 * size_of::<u64>() + 3 * Extent::BYTES;

    pub(super) fn put(&self, out: &mut Vec<u8>) {
        out.put_u8(self.group);
        out.put_u64_le(self.record_count);
        out.put_u64_le(self.record_bytes);
        out.put_i64_le(self.earliest_timer);
        out.put_i64_le(self.latest_timer);
        for extent in [self.block_list, self.filter, self.timer_list] {
            extent.put(out);
        }
    }

    pub(super) fn parse(mut bytes: &[u8]) -> Self {
        Self {
            group: bytes.get_u8(),
            record_count: bytes.get_u64_le(),
            record_bytes: bytes.get_u64_le(),
            earliest_timer: bytes.get_i64_le(),
            latest_timer: bytes.get_i64_le(),
            block_list: Extent::take(&mut bytes),
            filter: Extent::take(&mut bytes),
            timer_list: Extent::take(&mut bytes),
            cache: SectionCache::default(),
        }
    }

    pub(super) fn cached_bytes(&self) -> usize {
        self.cache.bytes.load(Ordering::Relaxed)
    }

    pub(super) fn clear_cache(&self) {
        *self.cache.index.lock() = None;
        self.cache.bytes.store(0, Ordering::Relaxed);
    }

    pub(super) fn read_block_list(&self, run: &Run) -> Result<BlockList> {
        Ok(BlockList::parse(&run.read(self.block_list)?))
    }

    fn index(&self, run: &Run) -> Result<Arc<SectionIndex>> {
        let mut cached = self.cache.index.lock();
        if let Some(index) = &*cached {
            return Ok(index.clone());
        }
        let timer_list = run.read(self.timer_list)?;
        let timer_blocks = timer_list.chunks_exact(size_of::<i64>() + Extent::BYTES);
        let index = SectionIndex {
            blocks: self.read_block_list(run)?,
            filter: BloomFilter::parse(&run.read(self.filter)?),
            timer_blocks: timer_blocks.map(|mut item| (item.get_i64_le(), Extent::take(&mut item))).collect(),
        };
        let bytes = self.block_list.length + self.filter.length + self.timer_list.length;
        self.cache.bytes.store(bytes as usize, Ordering::Relaxed);
        Ok(cached.insert(Arc::new(index)).clone())
    }

    /// Calls `visit` with each record that has one of `hashes`, which ascend. It is a section of `run`.
    pub fn look_up(
        &self,
        run: &Run,
        hashes: impl Iterator<Item = u32>,
        mut visit: impl FnMut(Record) -> Result<()>,
    ) -> Result<()> {
        let index = self.index(run)?;
        let hashes: Vec<u32> = hashes.filter(|&hash| index.filter.may_contain(hash)).collect();
        let mut extents: Vec<Extent> =
            hashes.iter().map(|&hash| index.blocks.extents[index.blocks.block_of(hash)]).collect();
        extents.dedup_by_key(|extent| extent.offset);

        let mut wanted = hashes.as_slice();
        run.read_each(&extents, |block| {
            for record in Record::all_in(block) {
                while wanted.first().is_some_and(|&hash| hash < record.hash()) {
                    wanted = &wanted[1..];
                }
                match wanted.first() {
                    Some(&hash) if hash == record.hash() => visit(record)?,
                    Some(_) => {}
                    None => break,
                }
            }
            Ok(())
        })
    }

    /// Calls `visit` with the time and the hash of each timer in `times`, and gives the next timer after those.
    pub fn timers_in(&self, run: &Run, times: Range<i64>, mut visit: impl FnMut(i64, u32)) -> Result<i64> {
        if self.earliest_timer >= times.end {
            return Ok(self.earliest_timer);
        }
        if self.latest_timer < times.start {
            return Ok(NO_TIMER);
        }
        let index = self.index(run)?;
        let blocks = &index.timer_blocks;
        let first = blocks.partition_point(|&(time, _)| time < times.start).saturating_sub(1);
        let end = blocks.partition_point(|&(time, _)| time < times.end);
        let extents: Vec<Extent> = blocks[first.min(end)..end].iter().map(|&(_, extent)| extent).collect();
        let mut next = blocks.get(end).map_or(NO_TIMER, |&(time, _)| time);
        run.read_each(&extents, |block| {
            for mut timer in block.chunks_exact(TIMER_BYTES) {
                let time = timer.get_i64_le();
                if time >= times.end {
                    next = next.min(time);
                } else if time >= times.start {
                    visit(time, timer.get_u32_le());
                }
            }
            Ok(())
        })?;
        Ok(next)
    }
}
