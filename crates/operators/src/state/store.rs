//! The owner of one table's segments and runs: it flushes, spills and merges them.

use std::ops::Range;
use std::sync::Arc;

use weir_core::{Error, Result};

use super::fetch::Fetcher;
use super::run::{Merge, Run, RunWriter, Section, runs_to_merge};
use super::segment::{Segment, Spilled};
use super::snapshot::{FlushedGroup, FrozenTable, PendingRun, SliceSet, TableSnapshot};
use super::{KEY_GROUPS, KeyGroup, StateTable, TableSpec};
use crate::frontier::{END_OF_TIME, START_OF_TIME};
use crate::{Frontier, Resources, Time};

/// With more runs than this, the job waits for merges.
const MAX_RUNS: usize = 20;

/// A job that resumes waits for a merge of up to this size.
const MAX_AWAITED_MERGE_BYTES: u64 = 8 << 20;

/// To estimate how many timers are due, those of one key group in this many are counted.
const DUE_SAMPLE_STEP: usize = 32;

/// To load this many bytes is about as much work as one row is.
const BYTES_PER_WORK: u64 = 128;

/// [`TableStore::sample_due`] looks at about this many key groups, and at so many timers of each section.
const SAMPLED_GROUPS: usize = 8;
const SAMPLED_TIMERS: u64 = 1024;

/// The indexes of runs may take one part in this many of the reservable memory.
const INDEX_CACHE_SHARE: usize = 3;

/// Stands for about `bytes` of entries, whose timers are at about this `time`.
pub struct DueBytes {
    pub time: i64,
    pub bytes: u64,
}

pub struct TableStore {
    spec: TableSpec,
    /// One for each key group.
    segments: Vec<Segment>,
    /// Oldest first.
    runs: Vec<Arc<Run>>,
    /// The runs after those, which are being written. Their entries stay in memory until they are.
    pending: Vec<Arc<PendingRun>>,
    /// The newest run, if that is being written ahead of a checkpoint. No other is pending then.
    open_run: Option<OpenRun>,
    /// What the last step of writing ahead left dirty. `None` if there has been no step since the last checkpoint.
    dirty_bytes_after_step: Option<usize>,
    /// Oldest first. No two have a run in common.
    merges: Vec<Merge>,
    changed: SliceSet,
    /// How many bytes of changed entries have been spilled since it was last frozen.
    pub spilled_bytes: usize,
}

/// A run that is written a few key groups at a time, between micro-batches. Its entries stay in memory until it ends.
struct OpenRun {
    writer: RunWriter,
    next_group: usize,
}

impl TableStore {
    pub fn new(spec: TableSpec) -> Self {
        let segments = (0..KEY_GROUPS).map(|_| Segment::new()).collect();
        Self {
            spec,
            segments,
            runs: Vec::new(),
            pending: Vec::new(),
            open_run: None,
            dirty_bytes_after_step: None,
            merges: Vec::new(),
            changed: SliceSet::default(),
            spilled_bytes: 0,
        }
    }

    /// Makes an empty table the one of a checkpoint. No entry is read.
    pub fn restore(&mut self, runs: Vec<Arc<Run>>, fired: i64, resources: &Resources) -> Result<()> {
        for (group, segment) in self.segments.iter_mut().enumerate() {
            if runs.iter().any(|run| run.section(group as KeyGroup).is_some()) {
                *segment = Segment::spilled(fired);
            }
            segment.fired = fired;
        }
        self.runs = runs;
        self.merge(resources)?;
        // A job that drains a few rows at a time would end before any merge does.
        if let [merge] = &self.merges[..] {
            let inputs = &self.runs[self.runs.len() - merge.input_count..];
            if inputs.iter().map(|run| run.size()).sum::<u64>() <= MAX_AWAITED_MERGE_BYTES {
                self.finish_merge(0)?;
            }
        }
        Ok(())
    }

    fn has_spilled(&self) -> bool {
        self.segments.iter().any(|segment| segment.spilled.is_some())
    }

    pub fn memory_bytes(&self) -> usize {
        let segments: usize = self.segments.iter().map(Segment::memory_bytes).sum();
        let inline: usize = self.runs.iter().filter_map(|run| run.inline_bytes()).map(<[u8]>::len).sum();
        segments + inline + if self.has_spilled() { self.cached_bytes() } else { 0 }
    }

    fn cached_bytes(&self) -> usize {
        self.runs.iter().map(|run| run.cached_bytes()).sum()
    }

    pub fn stored_bytes(&self) -> u64 {
        let just_written = self.pending.iter().filter_map(|pending| pending.written_run());
        self.runs.iter().chain(just_written).map(|run| run.size()).sum()
    }

    /// About how much the next flush would write.
    pub fn dirty_bytes(&self) -> usize {
        self.segments.iter().map(Segment::dirty_bytes).sum()
    }

    /// The frontier before which all timers have fired.
    fn fired(&self) -> i64 {
        self.segments.iter().map(|segment| segment.fired).min().unwrap_or(START_OF_TIME)
    }

    /// About how many entries the operator will handle at `time`, even if it is given no row.
    pub fn estimate_work(&mut self, time: &Time, takes_changes: bool) -> usize {
        let frontier = time.frontier(self.spec.frontier.as_ref());
        let mut count = 0;
        for (group, segment) in self.segments.iter_mut().enumerate().step_by(DUE_SAMPLE_STEP) {
            count += if frontier == END_OF_TIME { segment.count() } else { segment.timers.peek_due(frontier).len() };
            if takes_changes {
                count += segment.changes.entries.len();
            }
            let has_due = |spilled: &Spilled| frontier == END_OF_TIME || spilled.earliest_timer < frontier;
            if segment.spilled.as_ref().is_some_and(has_due) {
                let sections = self.runs.iter().filter_map(|run| run.section(group as KeyGroup));
                let work_of = |section: &Section| section.record_count.max(section.record_bytes / BYTES_PER_WORK);
                count += sections.map(work_of).sum::<u64>() as usize;
            }
        }
        // At the end all is due, and the sample may miss a few large keys.
        let at_least =
            if frontier == END_OF_TIME && self.has_spilled() { self.stored_bytes() / BYTES_PER_WORK } else { 0 };
        (count * DUE_SAMPLE_STEP).max(at_least as usize)
    }

    /// The frontier that fires its timers.
    pub fn frontier(&self) -> Option<&Frontier> {
        self.spec.frontier.as_ref()
    }

    /// The size of the largest key group of the largest run.
    pub fn largest_group_bytes(&self) -> u64 {
        let largest = self.runs.iter().max_by_key(|run| run.size());
        largest.map_or(0, |run| run.largest_section_bytes())
    }

    /// A sample of the timers before `frontier`. It counts an entry again for each run that has a version of it.
    pub fn sample_due(&mut self, frontier: i64) -> Result<Vec<DueBytes>> {
        let mut with_due: Vec<_> = self.segments.iter_mut().enumerate().collect();
        with_due.retain(|(_, segment)| {
            let earliest_spilled = segment.spilled.as_ref().map_or(END_OF_TIME, |spilled| spilled.earliest_timer);
            segment.timers.earliest().min(earliest_spilled) < frontier
        });
        let group_step = (with_due.len() / SAMPLED_GROUPS).max(1);
        let mut sample = Vec::new();
        for (group, segment) in with_due.into_iter().step_by(group_step) {
            let bytes = (group_step * segment.arena.used_bytes() / segment.count().max(1)) as u64;
            sample.extend(segment.timers.peek_due(frontier).iter().map(|timer| DueBytes { time: timer.time, bytes }));
            if segment.spilled.is_none() {
                continue;
            }
            for run in &self.runs {
                let Some(section) = run.section(group as KeyGroup) else { continue };
                let timer_step = section.record_count.div_ceil(SAMPLED_TIMERS);
                let bytes = group_step as u64 * timer_step * section.record_bytes / section.record_count;
                let mut index = 0;
                section.timers_in(run, segment.fired..frontier, |time, _| {
                    if index % timer_step == 0 {
                        sample.push(DueBytes { time, bytes });
                    }
                    index += 1;
                })?;
            }
        }
        Ok(sample)
    }

    /// The table as it is at `time`, for each of some `ranges` of key groups, which ascend.
    pub fn split(&mut self, ranges: &[Range<usize>], time: &Time, resources: &Resources) -> Vec<StateTable<'_>> {
        let frontier = time.frontier(self.spec.frontier.as_ref());
        let may_load = 2 * self.stored_bytes() < resources.memory.reservable() as u64
            && resources.memory.available() > resources.memory.buffer_bytes();
        let mut rest = self.segments.as_mut_slice();
        let mut tables = Vec::with_capacity(ranges.len());
        for range in ranges {
            let skipped = range.start - (KEY_GROUPS - rest.len());
            let (segments, after) = rest[skipped..].split_at_mut(range.len());
            rest = after;
            let has_spilled = segments.iter().any(|segment| segment.spilled.is_some());
            tables.push(StateTable {
                spec: &self.spec,
                first_group: range.start,
                frontier: frontier.max(segments[0].fired),
                segments,
                fetcher: has_spilled.then_some(Fetcher { runs: &self.runs, may_load }),
                has_pending_runs: !self.pending.is_empty() || self.open_run.is_some(),
                sequence: 0,
            });
        }
        tables
    }

    /// Takes in the runs that have been written or merged since the last call, and starts the merges that are due.
    pub fn maintain(&mut self, resources: &Resources) -> Result<()> {
        let written = self.pending.iter().take_while(|pending| pending.is_written()).count();
        if written == 0 && !self.merges.iter().any(Merge::is_finished) {
            return Ok(());
        }
        self.take_pending(written, resources)?;
        self.merge(resources)
    }

    /// Waits for the oldest `count` of the pending runs.
    fn take_pending(&mut self, count: usize, resources: &Resources) -> Result<()> {
        for pending in self.pending.drain(..count) {
            self.runs.extend(pending.write(resources)?);
        }
        Ok(())
    }

    fn merge(&mut self, resources: &Resources) -> Result<()> {
        loop {
            while let Some(finished) = self.merges.iter().position(Merge::is_finished) {
                self.finish_merge(finished)?;
            }
            let fired = self.fired();
            if self.merges.is_empty() {
                let expired = self.runs.iter().take_while(|run| run.has_expired(fired)).count();
                self.runs.drain(..expired);
            }
            let first_idle = self.merges.last().map_or(0, |merge| self.end_of(merge));
            if let Some(count) = runs_to_merge(&self.runs[first_idle..]) {
                let first = self.runs.len() - count;
                self.merges.push(Merge::start(&self.runs[first..], (first == 0).then_some(fired), &resources.runs)?);
            } else if self.runs.len() > MAX_RUNS && !self.merges.is_empty() {
                self.finish_merge(self.merges.len() - 1)?;
            } else {
                return Ok(());
            }
        }
    }

    /// The index of the first run after the inputs of `merge`.
    fn end_of(&self, merge: &Merge) -> usize {
        self.runs.iter().position(|run| run.id() == merge.last_input).map_or(self.runs.len(), |last| last + 1)
    }

    fn finish_merge(&mut self, index: usize) -> Result<()> {
        let mut merge = self.merges.remove(index);
        let end = self.end_of(&merge);
        self.runs.splice(end - merge.input_count..end, merge.wait()?);
        Ok(())
    }

    /// Flushes the segments for which `is_chosen` holds, and passes their dirty records to `take`, on all cores.
    fn flush<T: Send>(
        &mut self,
        is_chosen: &[bool],
        resources: &Resources,
        take: impl Fn(FlushedGroup) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let workers = resources.workers.for_bytes(self.dirty_bytes());
        let segments = self.segments.iter_mut().enumerate();
        let dirty: Vec<_> =
            segments.filter(|(group, segment)| is_chosen[*group] && segment.dirty_bytes() > 0).collect();
        let flushed = workers.try_map(dirty, |(group, segment)| {
            let flushed = FlushedGroup { group: group as KeyGroup, records: segment.flush() };
            Ok((flushed.slices(), take(flushed)?))
        })?;
        let mut taken = Vec::new();
        for (slices, result) in flushed {
            for slice in slices {
                self.changed.insert(slice);
            }
            taken.push(result);
        }
        Ok(taken)
    }

    /// Writes the dirty entries of some segments as a run, a key group at a time.
    fn write_now(&mut self, is_chosen: &[bool], resources: &Resources) -> Result<()> {
        self.take_pending(self.pending.len(), resources)?;
        self.finish_open_run()?;
        let chosen = self.segments.iter().zip(is_chosen).filter(|(_, is_chosen)| **is_chosen);
        let dirty_bytes: usize = chosen.map(|(segment, _)| segment.dirty_bytes()).sum();
        let writer = RunWriter::new(&resources.runs, dirty_bytes as u64)?;
        self.flush(is_chosen, resources, |flushed| writer.write_unsorted(flushed.group, &flushed.records))?;
        self.runs.extend(writer.finish()?);
        self.spilled_bytes += dirty_bytes;
        Ok(())
    }

    /// If more has changed than two steps would take, writes one step of it. Tells whether it did.
    ///
    /// A step has `min_step_bytes`, or three times what has changed since the step before, so the steps always catch up.
    ///
    /// The steps go through the key groups once, and make one run. A checkpoint then has only what changed meanwhile.
    pub fn write_ahead(&mut self, min_step_bytes: usize, resources: &Resources) -> Result<bool> {
        if !self.segments.iter().all(Segment::can_spill) {
            return Ok(false);
        }
        let new_bytes = self.dirty_bytes_after_step.map_or(0, |left| self.dirty_bytes().saturating_sub(left));
        let step_bytes = min_step_bytes.max(3 * new_bytes);
        let OpenRun { writer, mut next_group } = match self.open_run.take() {
            Some(open_run) => open_run,
            None if self.dirty_bytes() <= 2 * step_bytes => return Ok(false),
            None => {
                self.take_pending(self.pending.len(), resources)?;
                OpenRun { writer: RunWriter::new(&resources.runs, self.dirty_bytes() as u64)?, next_group: 0 }
            }
        };
        let mut is_chosen = [false; KEY_GROUPS];
        let mut chosen_bytes = 0;
        while next_group < KEY_GROUPS && chosen_bytes < step_bytes {
            is_chosen[next_group] = true;
            chosen_bytes += self.segments[next_group].dirty_bytes();
            next_group += 1;
        }
        self.flush(&is_chosen, resources, |flushed| writer.write_unsorted(flushed.group, &flushed.records))?;
        self.open_run = Some(OpenRun { writer, next_group });
        self.dirty_bytes_after_step = Some(self.dirty_bytes());
        if next_group == KEY_GROUPS {
            self.finish_open_run()?;
        }
        Ok(true)
    }

    fn finish_open_run(&mut self) -> Result<()> {
        if let Some(open_run) = self.open_run.take() {
            self.runs.extend(open_run.writer.finish()?);
        }
        Ok(())
    }

    /// Writes all the dirty entries as a run.
    pub fn write_dirty(&mut self, resources: &Resources) -> Result<()> {
        if !self.segments.iter().all(Segment::can_spill) || self.dirty_bytes() == 0 {
            return Ok(());
        }
        self.write_now(&[true; KEY_GROUPS], resources)
    }

    /// The table as it stands between two micro-batches. The dirty entries are copied, and written later.
    pub fn freeze(&mut self, resources: &Resources) -> Result<FrozenTable> {
        if !self.segments.iter().all(Segment::can_spill) {
            return Err(Error::internal("an operator's state is saved before it has given its changes"));
        }
        self.finish_open_run()?;
        self.dirty_bytes_after_step = None;
        let dirty_bytes = self.dirty_bytes();
        if dirty_bytes > resources.memory.buffer_bytes() {
            self.write_dirty(resources)?;
        } else if dirty_bytes > 0 {
            let groups = self.flush(&[true; KEY_GROUPS], resources, Ok)?;
            self.pending.push(Arc::new(PendingRun::new(groups, resources)));
        }
        self.spilled_bytes = 0;
        self.merge(resources)?;
        let written =
            TableSnapshot { fired: self.fired(), runs: self.runs.clone(), changed: std::mem::take(&mut self.changed) };
        Ok(FrozenTable { written, pending: self.pending.clone() })
    }

    /// Frees about `wanted_bytes` of memory, or as much as it can.
    ///
    /// Key groups that have been spilled before go first. The others can then stay whole, and need no lookups.
    pub fn spill(&mut self, wanted_bytes: usize, resources: &Resources) -> Result<()> {
        let mut is_chosen = [false; KEY_GROUPS];
        let mut candidates: Vec<(usize, &Segment)> = self.segments.iter().enumerate().collect();
        candidates.retain(|(_, segment)| segment.can_spill() && segment.memory_bytes() > 0);
        candidates.sort_by_key(|(_, segment)| std::cmp::Reverse((segment.spilled.is_some(), segment.memory_bytes())));
        let mut freed_bytes = 0;
        for (group, segment) in candidates {
            if freed_bytes < wanted_bytes || segment.spilled.is_some() {
                is_chosen[group] = true;
                freed_bytes += segment.memory_bytes();
            }
        }
        self.write_now(&is_chosen, resources)?;
        for (segment, is_chosen) in self.segments.iter_mut().zip(is_chosen) {
            if is_chosen {
                *segment = Segment::spilled(segment.fired);
            }
        }
        if self.cached_bytes() > resources.memory.reservable() / INDEX_CACHE_SHARE {
            for run in &self.runs {
                run.clear_cache();
            }
        }
        self.merge(resources)
    }
}
