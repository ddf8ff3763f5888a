//! Brings spilled entries back into memory.

use std::sync::Arc;

use weir_core::Result;

use super::KeyGroup;
use super::record::{NO_TIMER, PAGE};
use super::run::{ALL_HASHES, Run, scan};
use super::segment::Segment;

/// One lookup costs about as much as to load this many bytes of a key group.
const BYTES_PER_LOOKUP: u64 = 512;

/// A key group that is smaller than this is loaded at its first lookup.
const MIN_LOOKED_UP_BYTES: u64 = 8 << 10;

/// The entry with a `key`, or with none, every entry that has the `hash`.
pub struct Lookup<'a> {
    pub hash: u32,
    pub key: Option<&'a [u8]>,
}

#[derive(Clone, Copy)]
pub struct Fetcher<'a> {
    /// Oldest first.
    pub runs: &'a [Arc<Run>],
    /// Whether there is memory for all of the table.
    pub may_load: bool,
}

impl Fetcher<'_> {
    /// Brings in what `lookups` name, which are in the order of their hashes.
    ///
    /// Once its lookups have cost as much as to load the whole key group would, that is loaded. A job that has resumed
    /// thus answers at once, and comes to run from memory.
    pub fn fetch(&self, segment: &mut Segment, group: KeyGroup, mut lookups: Vec<Lookup>) -> Result<()> {
        let Some(spilled) = &mut segment.spilled else { return Ok(()) };
        spilled.lookups += lookups.len();
        let sections = self.runs.iter().filter_map(|run| run.section(group));
        let stored_bytes: u64 = sections.map(|section| section.record_bytes).sum();
        let spent_bytes = MIN_LOOKED_UP_BYTES + spilled.lookups as u64 * BYTES_PER_LOOKUP;
        if stored_bytes == 0 || (self.may_load && stored_bytes <= spent_bytes) {
            return self.load(segment, group, true);
        }
        for run in self.runs.iter().rev() {
            if lookups.is_empty() {
                break;
            }
            let Some(section) = run.section(group) else { continue };
            let count_before = segment.count();
            section.look_up(run, lookups.iter().map(|lookup| lookup.hash), |record| segment.adopt(record))?;
            if segment.count() > count_before {
                lookups.retain(|lookup| lookup.key.is_none_or(|key| segment.find(lookup.hash, key).is_none()));
            }
        }
        Ok(())
    }

    /// Brings in the entries whose timers are before `frontier`.
    pub fn fetch_due(&self, segment: &mut Segment, group: KeyGroup, frontier: i64) -> Result<()> {
        let Some(spilled) = &mut segment.spilled else { return Ok(()) };
        if spilled.earliest_timer >= frontier {
            return Ok(());
        }
        let mut hashes = Vec::new();
        spilled.earliest_timer = NO_TIMER;
        for run in self.runs {
            if let Some(section) = run.section(group) {
                let next = section.timers_in(run, segment.fired..frontier, |_, hash| hashes.push(hash))?;
                spilled.earliest_timer = spilled.earliest_timer.min(next);
            }
        }
        if hashes.is_empty() {
            return Ok(());
        }
        hashes.sort_unstable();
        hashes.dedup();
        self.fetch(segment, group, hashes.into_iter().map(|hash| Lookup { hash, key: None }).collect())
    }

    /// Brings in all the entries of `group`, but its pages only if there is memory. One key may have very many.
    pub fn fetch_entries(&self, segment: &mut Segment, group: KeyGroup) -> Result<()> {
        match &segment.spilled {
            Some(spilled) if !spilled.are_only_pages => self.load(segment, group, self.may_load),
            _ => Ok(()),
        }
    }

    fn load(&self, segment: &mut Segment, group: KeyGroup, with_pages: bool) -> Result<()> {
        let mut has_left_pages = false;
        scan(self.runs, group, ALL_HASHES, |records| {
            for &record in records {
                if record.is_deleted(segment.fired) {
                    continue;
                }
                if with_pages || !record.has(PAGE) {
                    segment.adopt(record)?;
                } else {
                    has_left_pages = true;
                }
            }
            Ok(())
        })?;
        match &mut segment.spilled {
            Some(spilled) if has_left_pages => spilled.are_only_pages = true,
            _ => segment.mark_complete(),
        }
        Ok(())
    }
}
