//! What a session remembers of its inputs from one statement to the next.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::sample::{Sample, Sampler};
use super::table_source::read_options;
use crate::catalog::{Table, TableOptions};
use crate::connectors::Location;
use crate::connectors::source::{FileEntry, ReadOptions, Source, Spool};
use crate::formats::Coding;
use crate::observe::Reject;
use crate::{Error, Result};

/// How much of one input of a table has been counted.
#[derive(Debug, Default)]
struct Counted {
    rows: u64,
    /// A bit for each line, in words of 64 by their number, since a damaged file may have nothing but bad lines.
    rejected_lines: HashMap<u64, u64>,
}

impl Counted {
    /// Notes that `line` was rejected, and says whether that is news.
    fn reject(&mut self, line: u64) -> bool {
        let word = self.rejected_lines.entry(line / 64).or_default();
        let bit = 1 << (line % 64);
        let is_new = *word & bit == 0;
        *word |= bit;
        is_new
    }
}

#[derive(Default)]
pub struct InputCache {
    /// Sources that were opened early, to see their first rows.
    peeked: Mutex<HashMap<Location, Sampler>>,
    /// The locations whose sources can be started only once, and have been.
    used_up: Mutex<HashSet<Location>>,
    spools: Mutex<HashMap<Location, Arc<OnceCell<Arc<Spool>>>>>,
    /// Files on web servers, which may have had to be downloaded whole.
    downloads: Mutex<HashMap<Location, Vec<FileEntry>>>,
    /// The locations at which a value beyond the sample did not fit the columns inferred from it.
    outgrown: Mutex<HashSet<Location>>,
    /// The tables that a scan has read to the end and found to fit their samples, in the current statement.
    confirmed: Mutex<HashSet<String>>,
    counted: Mutex<HashMap<(String, Arc<str>), Counted>>,
}

impl std::fmt::Debug for InputCache {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("InputCache").finish_non_exhaustive()
    }
}

impl InputCache {
    pub fn open(&self, options: &TableOptions, read_options: ReadOptions) -> Result<Source> {
        let location = &options.location;
        if location.capabilities().is_single_use && !self.used_up.lock().insert(location.clone()) {
            let cause = format!("another statement has taken the rows of {location}, which can be read only once");
            return Err(Error::new(cause)
                .with_help("read it as one stream, in statements that follow each other; or run with --batch"));
        }
        match self.peeked.lock().remove(location) {
            Some(sampler) => Ok(sampler.source),
            None => location.open(read_options),
        }
    }

    /// Waits for the first rows of a feed; or if it `needs_more`, for more than were given before.
    pub async fn sample(&self, options: &TableOptions, follow: bool, needs_more: bool) -> Result<Sample> {
        let location = &options.location;
        let known = self.peeked.lock().remove(location);
        let must_gather = known.is_none() || needs_more;
        let mut sampler = match known {
            Some(sampler) => sampler,
            None => Sampler::new(location.open(read_options(options, vec![], follow))?, options.format.clone()),
        };
        if must_gather {
            sampler.gather(location, follow).await?;
        }
        let sample = sampler.sample();
        self.peeked.lock().insert(location.clone(), sampler);
        Ok(sample)
    }

    /// The files that hold a table. What can be read only once is first read to its end.
    pub async fn files(&self, options: &TableOptions, may_be_absent: bool) -> Result<Vec<FileEntry>> {
        let location = &options.location;
        let capabilities = location.capabilities();
        if capabilities.payload.is_rows() {
            return Ok(Vec::new());
        }
        if capabilities.is_unbounded && !options.is_stream {
            return Err(Error::new("a topic can be written as a table, and read only as a stream")
                .with_help("write CREATE STREAM"));
        }
        if location.has_files() { self.list(location, may_be_absent).await } else { self.spool(options).await }
    }

    /// The files that `location` has for one query.
    async fn list(&self, location: &Location, may_be_absent: bool) -> Result<Vec<FileEntry>> {
        if let Some(files) = self.downloads.lock().get(location) {
            return Ok(files.clone());
        }
        let own = location.clone();
        let list = move || -> Result<Vec<FileEntry>> {
            let Some(set) = own.file_set() else { return Ok(Vec::new()) };
            let files = set.snapshot()?;
            if files.is_empty() && !may_be_absent {
                set.check_exists()?;
            }
            Ok(files)
        };
        let files = tokio::task::spawn_blocking(list).await??;
        if !files.is_empty() && location.file_set().is_some_and(|set| set.lists_by_downloading()) {
            self.downloads.lock().insert(location.clone(), files.clone());
        }
        Ok(files)
    }

    /// Temporary files with all that the source of a table gives. It is read only the first time.
    async fn spool(&self, options: &TableOptions) -> Result<Vec<FileEntry>> {
        let location = &options.location;
        let spool = self.spools.lock().entry(location.clone()).or_default().clone();
        let raw = ReadOptions { pieces: None, coding: Coding::default(), ..read_options(options, vec![], false) };
        let fill = || async { Spool::fill(self.open(options, raw)?, &options.format).await.map(Arc::new) };
        Ok(spool.get_or_try_init(fill).await?.files.clone())
    }

    /// The copy of what `location` gave, if that was messages.
    pub fn spooled_messages(&self, location: &Location) -> Option<Arc<Spool>> {
        let spool = self.spools.lock().get(location)?.get()?.clone();
        spool.has_messages().then_some(spool)
    }

    /// Has files on web servers asked for again.
    pub fn forget_downloads(&self) {
        self.downloads.lock().clear();
    }

    pub fn needs_full_inference(&self, location: &Location) -> bool {
        self.outgrown.lock().contains(location)
    }

    /// Has the columns at `location` inferred from all of its input from now on.
    pub fn outgrew_sample(&self, location: &Location) {
        self.outgrown.lock().insert(location.clone());
    }

    /// Whether the columns of `table` come from a sample, and the rest of it is yet to be seen.
    pub fn is_in_doubt(&self, table: &Table) -> bool {
        table.options.inferred.is_sampled && !self.confirmed.lock().contains(&table.name)
    }

    pub fn set_confirmed(&self, table: &Table, is_confirmed: bool) {
        let mut confirmed = self.confirmed.lock();
        if is_confirmed {
            confirmed.insert(table.name.clone());
        } else {
            confirmed.remove(&table.name);
        }
    }

    /// How many locations have outgrown their samples.
    pub fn outgrown_count(&self) -> usize {
        self.outgrown.lock().len()
    }

    /// Lets the rows of `table`, which has been written to, count afresh.
    pub fn forget(&self, table: &str) {
        self.counted.lock().retain(|(name, _), _| name != table);
    }

    /// A scan has read `rows` of an input so far, and just set `rejects` aside. Drops the rejects
    /// that an earlier scan had, and gives how many rows no scan had read before.
    pub fn count_once(&self, table: &str, input: &Arc<str>, rows: u64, rejects: &mut Vec<Reject>) -> u64 {
        let mut counted = self.counted.lock();
        let counted = counted.entry((table.to_owned(), input.clone())).or_default();
        rejects.retain(|reject| counted.reject(reject.line.unwrap_or(0)));
        let new = rows.saturating_sub(counted.rows);
        counted.rows += new;
        new
    }
}
