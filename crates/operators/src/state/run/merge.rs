//! Reads several runs as one, and merges them in the background so that a lookup has few to try.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use weir_core::{Error, Result};

use super::{Run, RunDirectory, RunWriter};
use crate::state::KeyGroup;
use crate::state::record::Record;

pub const ALL_HASHES: Range<u64> = 0..1 << u32::BITS;

/// About how much a scan reads at once.
const SCAN_BYTES: u64 = 1 << 20;

/// Fewer runs than this are not merged. A record is then written again about once each time that the state quadruples.
const MIN_MERGED_RUNS: usize = 4;

/// With this many runs, the newest are merged whatever their sizes.
const MAX_UNMERGED_RUNS: usize = 10;

/// To merge less than this costs about as much as to start a thread.
const MAX_FOREGROUND_BYTES: u64 = 16 << 10;

/// Calls `visit` with the newest record of each key of `group` whose hash is in `hashes`, tombstones included.
///
/// `runs` are oldest first. The records come in the order of their hashes, some at a time.
pub fn scan(
    runs: &[Arc<Run>],
    group: KeyGroup,
    hashes: Range<u64>,
    mut visit: impl FnMut(&[Record]) -> Result<()>,
) -> Result<()> {
    let mut sources = Vec::new();
    let mut total_bytes = 0;
    for run in runs.iter().rev() {
        if let Some(section) = run.section(group) {
            sources.push((run, section.read_block_list(run)?, Vec::new()));
            total_bytes += section.record_bytes;
        }
    }
    let step = ALL_HASHES.end.div_ceil(total_bytes / SCAN_BYTES + 1);
    for start in hashes.clone().step_by(step as usize) {
        let piece = start..hashes.end.min(start + step);
        for (run, blocks, bytes) in &mut sources {
            bytes.clear();
            run.read_each(blocks.covering(&piece), |block| {
                bytes.extend_from_slice(block);
                Ok(())
            })?;
        }
        let all = sources.iter().flat_map(|(_, _, bytes)| Record::all_in(bytes));
        let mut records: Vec<Record> = all.filter(|record| piece.contains(&record.hash().into())).collect();
        if sources.len() > 1 {
            records = newest_of_each_key(&records);
        }
        visit(&records)?;
    }
    Ok(())
}

/// `records` are those of one run after another, newest first.
fn newest_of_each_key<'a>(records: &[Record<'a>]) -> Vec<Record<'a>> {
    let with_hash = |(index, record): (usize, &Record)| u64::from(record.hash()) << u32::BITS | index as u64;
    let mut order: Vec<u64> = records.iter().enumerate().map(with_hash).collect();
    // The stable sort finds the stretches that are sorted already, and merges them.
    #[allow(clippy::stable_sort_primitive)]
    order.sort();
    let mut newest: Vec<Record> = Vec::with_capacity(records.len());
    for same_hash in order.chunk_by(|a, b| a >> u32::BITS == b >> u32::BITS) {
        let start = newest.len();
        for &index in same_hash {
            let record = records[index as u32 as usize];
            if newest[start..].iter().all(|newer| newer.key() != record.key()) {
                newest.push(record);
            }
        }
    }
    newest
}

/// How many of the newest `runs` should be merged: as many as there are while none outweighs those after it.
pub fn runs_to_merge(runs: &[Arc<Run>]) -> Option<usize> {
    let mut count = 0;
    let mut newer_bytes = 0;
    for (index, run) in runs.iter().rev().enumerate() {
        if run.size() <= newer_bytes {
            count = index + 1;
        }
        newer_bytes += run.size();
    }
    if count >= MIN_MERGED_RUNS {
        return Some(count);
    }
    (runs.len() >= MAX_UNMERGED_RUNS).then_some(MIN_MERGED_RUNS)
}

/// What a merge needs.
struct MergeJob {
    inputs: Vec<Arc<Run>>,
    /// If there is no older run, deleted entries have nothing to hide. Those are the ones before this frontier.
    drops_before: Option<i64>,
    directory: Arc<RunDirectory>,
    is_cancelled: Arc<AtomicBool>,
}

impl MergeJob {
    fn input_bytes(&self) -> u64 {
        self.inputs.iter().flat_map(|run| &run.sections).map(|section| section.record_bytes).sum()
    }

    fn run(self) -> Result<Option<Arc<Run>>> {
        let writer = RunWriter::new(&self.directory, self.input_bytes())?;
        for group in 0..=KeyGroup::MAX {
            let mut section = writer.section(group);
            scan(&self.inputs, group, ALL_HASHES, |records| {
                if self.is_cancelled.load(Ordering::Relaxed) {
                    return Err(Error::interrupted());
                }
                for &record in records {
                    if !self.drops_before.is_some_and(|fired| record.is_deleted(fired)) {
                        section.push(record)?;
                    }
                }
                Ok(())
            })?;
            section.finish()?;
        }
        writer.finish()
    }
}

enum Outcome {
    Ready(Option<Arc<Run>>),
    Running(JoinHandle<Result<Option<Arc<Run>>>>),
}

/// A merge of consecutive runs of a table. To drop it cancels it.
pub struct Merge {
    /// The id of the newest of them.
    pub last_input: u64,
    pub input_count: usize,
    outcome: Outcome,
    is_cancelled: Arc<AtomicBool>,
}

impl Merge {
    /// `drops_before` is the table's frontier if `inputs` start with its oldest run.
    pub fn start(inputs: &[Arc<Run>], drops_before: Option<i64>, directory: &Arc<RunDirectory>) -> Result<Self> {
        let is_cancelled = Arc::new(AtomicBool::new(false));
        let job = MergeJob {
            inputs: inputs.to_vec(),
            drops_before,
            directory: directory.clone(),
            is_cancelled: is_cancelled.clone(),
        };
        let outcome = if job.input_bytes() <= MAX_FOREGROUND_BYTES {
            Outcome::Ready(job.run()?)
        } else {
            let thread = std::thread::Builder::new().name("weir-merge".to_owned()).spawn(move || job.run());
            Outcome::Running(thread.map_err(|error| Error::io("start a thread", error))?)
        };
        let last_input = inputs.last().map_or(0, |run| run.id());
        Ok(Self { last_input, input_count: inputs.len(), outcome, is_cancelled })
    }

    pub fn is_finished(&self) -> bool {
        match &self.outcome {
            Outcome::Ready(_) => true,
            Outcome::Running(thread) => thread.is_finished(),
        }
    }

    /// Waits for the merged run. There is none if no entry is left.
    pub fn wait(&mut self) -> Result<Option<Arc<Run>>> {
        match std::mem::replace(&mut self.outcome, Outcome::Ready(None)) {
            Outcome::Ready(run) => Ok(run),
            Outcome::Running(thread) => thread.join().map_err(|_| Error::internal("a merge of state has panicked"))?,
        }
    }
}

impl Drop for Merge {
    fn drop(&mut self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
        // To wait lets the thread delete its file.
        let _ = self.wait();
    }
}
