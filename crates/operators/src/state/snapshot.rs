//! A table as it stood at one moment, which other threads can write and read while the job goes on.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use weir_core::Result;
use weir_core::memory::Reservation;

use super::record::{PAGE, Record};
use super::run::{Run, RunWriter, scan};
use super::{KEY_GROUPS, KeyGroup};
use crate::Resources;

/// Into how many slices the hashes of keys are cut. A slice is a key group, and the top byte of the hash within it.
pub const KEY_SLICES: u32 = SLICES_PER_GROUP * KEY_GROUPS as u32;
const SLICES_PER_GROUP: u32 = 256;
const SLICE_SHIFT: u32 = u32::BITS - SLICES_PER_GROUP.ilog2();

/// A set of the [`KEY_SLICES`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SliceSet {
    /// A bit for each slice. There are no words while it is empty.
    words: Vec<u64>,
}

impl SliceSet {
    const WORDS: usize = (KEY_SLICES / u64::BITS) as usize;

    /// The set of all slices.
    pub fn all() -> Self {
        Self { words: vec![u64::MAX; Self::WORDS] }
    }

    /// Whether it has no slice.
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// Adds `slice`.
    pub fn insert(&mut self, slice: u32) {
        self.words.resize(Self::WORDS, 0);
        self.words[(slice / u64::BITS) as usize] |= 1 << (slice % u64::BITS);
    }

    /// Whether it has `slice`.
    pub fn contains(&self, slice: u32) -> bool {
        self.words.get((slice / u64::BITS) as usize).is_some_and(|word| word >> (slice % u64::BITS) & 1 == 1)
    }

    /// Whether it has any of `slices`.
    pub fn intersects(&self, mut slices: Range<u32>) -> bool {
        !self.is_empty() && slices.any(|slice| self.contains(slice))
    }

    /// Its slices, in order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        (0..self.words.len() as u32 * u64::BITS).filter(|&slice| self.contains(slice))
    }

    /// Adds the slices of `other`.
    pub fn union_with(&mut self, other: &Self) {
        self.words.resize(self.words.len().max(other.words.len()), 0);
        for (word, other) in self.words.iter_mut().zip(&other.words) {
            *word |= other;
        }
    }
}

/// The dirty records of one key group, as they were flushed.
pub(super) struct FlushedGroup {
    pub group: KeyGroup,
    pub records: Vec<u8>,
}

impl FlushedGroup {
    /// The slices that its records are in, each once.
    pub fn slices(&self) -> Vec<u32> {
        let mut is_changed = [false; SLICES_PER_GROUP as usize];
        for record in Record::all_in(&self.records) {
            is_changed[(record.hash() >> SLICE_SHIFT) as usize] = true;
        }
        let first = u32::from(self.group) * SLICES_PER_GROUP;
        (0..SLICES_PER_GROUP).filter(|&slice| is_changed[slice as usize]).map(|slice| first + slice).collect()
    }
}

/// Flushed records that are yet to be sorted and written. The first thread that needs the run does that.
pub(super) struct PendingRun {
    groups: Mutex<Option<(Vec<FlushedGroup>, Reservation)>>,
    run: OnceLock<Result<Option<Arc<Run>>>>,
}

impl PendingRun {
    pub fn new(groups: Vec<FlushedGroup>, resources: &Resources) -> Self {
        let mut reservation = resources.memory.reservation();
        reservation.resize(groups.iter().map(|group| group.records.capacity()).sum());
        Self { groups: Mutex::new(Some((groups, reservation))), run: OnceLock::new() }
    }

    pub fn is_written(&self) -> bool {
        self.run.get().is_some()
    }

    pub fn written_run(&self) -> Option<&Arc<Run>> {
        self.run.get()?.as_ref().ok()?.as_ref()
    }

    /// It must not be called on one of the workers, since it waits for them.
    pub fn write(&self, resources: &Resources) -> Result<Option<Arc<Run>>> {
        let write = || {
            let Some((groups, reservation)) = self.groups.lock().take() else { return Ok(None) };
            let writer = RunWriter::new(&resources.runs, reservation.bytes() as u64)?;
            let workers = resources.workers.for_bytes(reservation.bytes());
            workers.try_map(groups, |flushed| writer.write_unsorted(flushed.group, &flushed.records))?;
            writer.finish()
        };
        self.run.get_or_init(write).clone()
    }
}

/// A table as it stood, whose newest runs may not be written yet.
pub(crate) struct FrozenTable {
    pub(super) written: TableSnapshot,
    pub(super) pending: Vec<Arc<PendingRun>>,
}

impl FrozenTable {
    pub fn write(mut self, resources: &Resources) -> Result<TableSnapshot> {
        for pending in self.pending {
            self.written.runs.extend(pending.write(resources)?);
        }
        Ok(self.written)
    }
}

/// A table as it stood.
#[derive(Clone)]
pub struct TableSnapshot {
    /// Its timers before this had fired.
    pub fired: i64,
    /// All its entries, oldest first.
    pub runs: Vec<Arc<Run>>,
    /// The slices whose entries had changed since the snapshot before, or since the table was restored.
    pub changed: SliceSet,
}

/// Cuts `slices` at the edges of key groups, and gives each group with its range of hashes.
fn hash_ranges(slices: Range<u32>) -> impl Iterator<Item = (KeyGroup, Range<u64>)> {
    (slices.start / SLICES_PER_GROUP..slices.end.div_ceil(SLICES_PER_GROUP)).map(move |group| {
        let first = group * SLICES_PER_GROUP;
        let start = slices.start.saturating_sub(first);
        let end = (slices.end - first).min(SLICES_PER_GROUP);
        (group as KeyGroup, u64::from(start) << SLICE_SHIFT..u64::from(end) << SLICE_SHIFT)
    })
}

impl TableSnapshot {
    /// About how many bytes the keys and values in `slices` have. It takes the largest run to have nearly all of them.
    pub fn estimated_bytes(&self, slices: Range<u32>) -> u64 {
        let bytes_in = |(group, hashes): (KeyGroup, Range<u64>)| {
            let sizes = self.runs.iter().filter_map(|run| run.section(group)).map(|section| section.record_bytes);
            let share = (hashes.end - hashes.start) >> SLICE_SHIFT;
            (sizes.max().unwrap_or(0) * share).div_ceil(SLICES_PER_GROUP.into())
        };
        hash_ranges(slices).map(bytes_in).sum()
    }

    /// Calls `visit` with the key and the value of each entry in `slices`, some entries at a time.
    pub fn scan(&self, slices: Range<u32>, mut visit: impl FnMut(&[(&[u8], &[u8])]) -> Result<()>) -> Result<()> {
        for (group, hashes) in hash_ranges(slices) {
            scan(&self.runs, group, hashes, |records| {
                let live = records.iter().filter(|record| !record.is_deleted(self.fired) && !record.has(PAGE));
                let entries: Vec<_> = live.map(|record| (record.key(), record.value())).collect();
                if entries.is_empty() { Ok(()) } else { visit(&entries) }
            })?;
        }
        Ok(())
    }
}
