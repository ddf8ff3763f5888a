//! What a session remembers of its inputs from one statement to the next.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::Result;
use crate::catalog::TableOptions;
use crate::format::first_row;
use crate::observe::Reject;
use crate::source::{self, FileEntry, Location, Reading, Source, Spool};

/// How much of one input of a table has been counted.
#[derive(Debug, Default)]
struct Counted {
    rows: u64,
    rejected_lines: HashSet<Option<u64>>,
}

#[derive(Default)]
pub struct Inputs {
    /// Sources that were opened early, to see their first row.
    peeked: Mutex<HashMap<Location, (Source, usize)>>,
    spools: Mutex<HashMap<Location, Arc<OnceCell<Spool>>>>,
    counted: Mutex<HashMap<(String, Arc<str>), Counted>>,
}

impl std::fmt::Debug for Inputs {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Inputs").finish_non_exhaustive()
    }
}

pub fn reading(options: &TableOptions, follow: bool) -> Reading {
    let syntax = options.format.syntax;
    Reading { follow, from_end: options.from_end, cut: Arc::new(move |bytes| syntax.likely_record_end(bytes)) }
}

impl Inputs {
    pub fn open(&self, options: &TableOptions, follow: bool) -> Result<Source> {
        match self.peeked.lock().remove(&options.location) {
            Some((source, _)) => Ok(source),
            None => Source::open(&options.location, reading(options, follow)),
        }
    }

    /// Waits for the first row of a feed, and gives the number of its cells.
    pub async fn first_row_width(&self, options: &TableOptions, follow: bool) -> Result<usize> {
        if let Some((_, width)) = self.peeked.lock().get(&options.location) {
            return Ok(*width);
        }
        let (mut source, mut start) = (self.open(options, follow)?, Vec::new());
        let mut row = None;
        while row.is_none() && start.len() <= weir_decode::RECORD_LIMIT {
            let Some(chunk) = source.peek().await? else { break };
            chunk
                .with_bytes(|bytes| start.extend_from_slice(bytes))
                .map_err(|error| crate::Error::io("read the feed", error))?;
            row = first_row(&start, options.format.syntax);
        }
        start.push(b'\n');
        let width = row.or_else(|| first_row(&start, options.format.syntax)).map_or(1, |row| row.cells.len());
        self.peeked.lock().insert(options.location.clone(), (source, width));
        Ok(width)
    }

    /// The files that hold a table. What can be read only once is first read to its end.
    pub async fn files(&self, options: &TableOptions) -> Result<Vec<FileEntry>> {
        match &options.location {
            Location::Files(pattern) if !source::is_pipe(pattern) => source::list(pattern),
            location => {
                let spool = self.spools.lock().entry(location.clone()).or_default().clone();
                let fill = || async { Spool::fill(self.open(options, false)?).await };
                Ok(spool.get_or_try_init(fill).await?.files.clone())
            }
        }
    }

    /// A scan has read `rows` of an input so far, and just set `rejects` aside. Drops the rejects
    /// that an earlier scan had, and gives how many rows no scan had read before.
    pub fn count_once(&self, table: &str, input: &Arc<str>, rows: u64, rejects: &mut Vec<Reject>) -> u64 {
        let mut counted = self.counted.lock();
        let counted = counted.entry((table.to_owned(), input.clone())).or_default();
        rejects.retain(|reject| counted.rejected_lines.insert(reject.line));
        let new = rows.saturating_sub(counted.rows);
        counted.rows += new;
        new
    }
}
