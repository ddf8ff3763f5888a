//! The files of a directory's updating results. Each [shard](super::shards) has one in each partition where it has rows.
//!
//! | Name | Holds |
//! |---|---|
//! | `JOB-rest-open.csv` | A result that is one shard |
//! | `JOB-rest-0100-01ff-open.csv` | These slices of a result, in hexadecimal |
//! | `JOB-rest2-…` | The same for the table's second result, and so on |
//!
//! A checkpoint stores only the shards. Which files they have is found by listing the table, once in each run.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::layout::FileLayout;
use super::shard_files::{FileIndex, ShardFiles, ShardTask, paths_of};
use super::shards::{SMALL_RESULT_BYTES, ShardSizes, Shards};
use super::staged::StagedFiles;
use super::stager::Stager;
use crate::Result;
use crate::connectors::file::listing::REPLACEABLE;
use crate::connectors::sink::{ALL_SLICES, ResultView, SliceSet};

/// What follows the job's name in the name of a result's file.
pub const RESULT_STEM: &str = "rest";

/// The last write of a run has no next one to make cheap, so it puts what changed together into larger files.
const MIN_LAST_FILE_BYTES: u64 = 2 << 20;

/// How much of a result is read to tell how many partitions its shards have.
const SAMPLE_BYTES: u64 = 64 << 10;

/// What a job remembers of the files of its updating results.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ResultFiles {
    results: Vec<StoredResult>,
    /// How many files they have.
    file_count: usize,
    /// One of those, by which a write tells cheaply that the table has not been emptied.
    pub witness: Option<PathBuf>,
    /// The [digests](FileIndex::digests) of a partitioned table's files. They would weigh on every checkpoint, so only
    /// the last write of a run stores them.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    digests: String,
    /// `None` before the first write of a run.
    #[serde(skip)]
    index: Option<FileIndex>,
    /// Whether all files must be written again, whatever has changed.
    #[serde(skip)]
    pub are_outdated: bool,
}

#[derive(Debug, Serialize, Deserialize)]
struct StoredResult {
    /// The [id](ResultView::id) of its statement.
    statement: u64,
    /// Sets its files' names apart from those of the table's other results. The first is 1.
    number: u32,
    shards: Shards,
}

/// Whether `path` is a file of one of the results of `job`.
pub fn is_result_file(path: &Path, job: &str) -> bool {
    let after_job = path.file_name().and_then(|name| name.to_str()?.strip_prefix(job)?.strip_prefix('-'));
    after_job.is_some_and(|rest| rest.starts_with(RESULT_STEM))
}

fn file_name(stager: &Stager, number: u32, slices: &Range<u32>) -> String {
    let number = if number == 1 { String::new() } else { number.to_string() };
    let range =
        if *slices == ALL_SLICES { String::new() } else { format!("-{:04x}-{:04x}", slices.start, slices.end - 1) };
    let extension = stager.layout.format.written_extension();
    format!("{}-{RESULT_STEM}{number}{range}{REPLACEABLE}.{extension}", stager.job)
}

impl ResultFiles {
    pub fn is_empty(&self) -> bool {
        self.results.is_empty()
    }

    /// Finds the results' files, unless an earlier write of this run has. `open` are the files of open rows, which
    /// may have the same name. In a checkpoint of format 1 they hold the results too.
    pub fn find_files(&mut self, stager: &Stager, open: &[PathBuf]) -> io::Result<()> {
        if self.index.is_some() {
            return Ok(());
        }
        let mut index = if self.results.is_empty() { FileIndex::default() } else { FileIndex::list(stager, open)? };
        if index.file_count() != self.file_count {
            tracing::warn!(
                "{} has {} files of the job's updating results, and should have {}; they are all written again",
                stager.table,
                index.file_count(),
                self.file_count
            );
            self.are_outdated = true;
        }
        if !self.are_outdated {
            index.set_digests(&self.digests);
        }
        self.index = Some(index);
        Ok(())
    }

    /// Stages the files that `views` have changed, and adds the files that those supersede to the removals.
    pub fn stage(
        &mut self,
        stager: &Stager,
        views: &[Arc<dyn ResultView>],
        ends_run: bool,
        staged: &mut StagedFiles,
    ) -> io::Result<()> {
        let mut index = self.index.take().unwrap_or_default();
        let are_outdated = std::mem::take(&mut self.are_outdated);
        let is_new = self.match_statements(views);
        let mut tasks = Vec::new();
        for ((result, view), is_new) in self.results.iter_mut().zip(views).zip(is_new) {
            let view = view.as_ref();
            let is_written_whole = is_new || are_outdated;
            if !is_written_whole && !result.shards.is_behind(view) {
                continue;
            }
            let sizes = shard_sizes(stager, view, &index, ends_run).map_err(io::Error::other)?;
            let changed = if is_written_whole { &SliceSet::all() } else { view.changed() };
            for slices in result.shards.advance(view, changed, sizes) {
                let name = file_name(stager, result.number, &slices);
                let old_files = index.shards.remove(&name).unwrap_or_default();
                tasks.push(ShardTask { view, slices, name, old_files });
            }
        }

        let current = self.file_names(stager);
        for (name, files) in index.shards.extract_if(.., |name, _| !current.contains(name)) {
            staged.removals.extend(paths_of(&name, &files));
        }
        let written = stager.for_each(tasks.iter().collect(), |task| task.write(stager))?;
        for (mut task, files) in tasks.into_iter().zip(written) {
            let mut new_files = ShardFiles::new();
            for file in files {
                match file.staged {
                    Some(new) => staged.add(new, Path::new(&file.partition).join(&task.name)),
                    None => _ = task.old_files.remove(&file.partition),
                }
                new_files.insert(file.partition, file.digest);
            }
            staged.removals.extend(paths_of(&task.name, &task.old_files));
            index.shards.insert(task.name, new_files);
        }
        self.file_count = index.file_count();
        self.witness = index.any_file();
        let is_partitioned = !stager.layout.partitions.is_empty();
        self.digests = if ends_run && is_partitioned { index.digests() } else { String::new() };
        self.index = Some(index);
        Ok(())
    }

    /// Puts the results of `views` first, in their order. Returns whether each is new.
    ///
    /// The results of statements that have left the job come after them, so that their files stay.
    fn match_statements(&mut self, views: &[Arc<dyn ResultView>]) -> Vec<bool> {
        let mut stored = std::mem::take(&mut self.results);
        let take_stored = |view: &Arc<dyn ResultView>| stored.extract_if(.., |it| it.statement == view.id()).next();
        let found: Vec<_> = views.iter().map(take_stored).collect();
        let is_new = found.iter().map(Option::is_none).collect();
        let taken: BTreeSet<u32> = found.iter().flatten().chain(&stored).map(|result| result.number).collect();
        let mut free_numbers = (1..).filter(|number| !taken.contains(number));
        for (view, found) in views.iter().zip(found) {
            let new_result = || StoredResult {
                statement: view.id(),
                number: free_numbers.next().unwrap_or_default(),
                shards: Shards::default(),
            };
            self.results.push(found.unwrap_or_else(new_result));
        }
        self.results.extend(stored);
        is_new
    }

    /// The name that the files of each shard have.
    fn file_names(&self, stager: &Stager) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for result in &self.results {
            names.extend(result.shards.iter().map(|shard| file_name(stager, result.number, &shard.slices)));
        }
        names
    }
}

fn shard_sizes(stager: &Stager, view: &dyn ResultView, index: &FileIndex, ends_run: bool) -> Result<ShardSizes> {
    let total_bytes = view.estimated_bytes(ALL_SLICES);
    let mut partitions = 1;
    if !stager.layout.partitions.is_empty() && total_bytes > SMALL_RESULT_BYTES {
        partitions = sample_partitions(stager.layout, view, total_bytes)?.max(index.max_partitions()).max(1);
    }
    let min_fine = stager.table.file_cost_bytes();
    let min_coarse = if ends_run { MIN_LAST_FILE_BYTES } else { min_fine };
    Ok(ShardSizes::new(total_bytes, partitions as u64, min_fine, min_coarse))
}

/// How many partitions the first slices of `view` have rows in.
fn sample_partitions(layout: &FileLayout, view: &dyn ResultView, total_bytes: u64) -> Result<usize> {
    let pieces = total_bytes.div_ceil(SAMPLE_BYTES).clamp(1, ALL_SLICES.end.into()).next_power_of_two();
    let mut partitions = BTreeSet::new();
    for batch in view.read(0..ALL_SLICES.end / pieces as u32)? {
        partitions.extend(layout.partition(&batch)?.into_iter().map(|(partition, _)| partition));
    }
    Ok(partitions.len())
}
