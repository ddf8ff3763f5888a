//! What executors report beside their rows, so that the client can count them as if it had read them itself.

use serde::{Deserialize, Serialize};

use super::backlog::FileOutcome;
use super::sharding::FileSplit;
use super::wire::{Base64Bytes, SentError};
use crate::Result;
use crate::catalog::Table;
use crate::connectors::source::FileEntry;
use crate::context::RuntimeContext;
use crate::formats::warn_of_missing_column;
use crate::ingest::intake::{Intake, Work};
use crate::observe::Reject;

/// What an executor tells the client of one shard.
#[derive(Serialize, Deserialize)]
pub struct ShardReport {
    /// Shows it to be of the run that the client waits for.
    pub token: u128,
    /// The index of its scan in the query.
    pub scan: usize,
    pub accounts: Vec<Account>,
    pub failure: Option<ReportedFailure>,
}

#[derive(Serialize, Deserialize)]
pub struct ReportedFailure {
    pub error: SentError,
    /// Whether the columns that were inferred from a sample proved too narrow.
    pub outgrew_sample: bool,
}

/// What came of one piece, beside its rows.
#[derive(Serialize, Deserialize)]
pub struct Account {
    pub piece: FileSplit,
    pub rows: u64,
    pub lines: u64,
    /// How many records were left out as no rows.
    pub skipped: u64,
    /// Lines of the rejects file, with their line numbers counted from the piece's start.
    pub rejects: Base64Bytes,
    /// `None` unless the piece is a file of a stream's backlog.
    pub backlog: Option<FileOutcome>,
    notices: Vec<String>,
    warning: Option<String>,
    /// The wanted columns that no record has had.
    unseen_columns: Vec<String>,
}

impl Account {
    pub fn new(piece: FileSplit) -> Self {
        Self {
            piece,
            rows: 0,
            lines: 0,
            skipped: 0,
            rejects: Base64Bytes::default(),
            backlog: None,
            notices: Vec::new(),
            warning: None,
            unseen_columns: Vec::new(),
        }
    }

    /// Takes what the user is to be told from the `intake` that has read the piece.
    pub fn take_notices(&mut self, intake: &mut Intake<impl Work>) {
        self.notices = std::mem::take(&mut intake.held_notices);
        let decoder = &intake.reader.decoder;
        self.warning = decoder.warning.get().cloned();
        self.unseen_columns = decoder.unseen_columns().map(|(name, _)| name.clone()).collect();
    }
}

/// Counts the rows of one scan of `files`, keeps their rejects, and passes their notices on.
///
/// The `accounts` must be in the order of the files and of their pieces.
pub fn record_accounts(
    table: &Table,
    files: &[FileEntry],
    accounts: &[Account],
    context: &RuntimeContext,
) -> Result<()> {
    // These count from the start of the current file.
    let mut rows = 0;
    let mut lines = 0;
    for account in accounts {
        let FileSplit { file, range } = &account.piece;
        if range.start == 0 {
            rows = 0;
            lines = 0;
        }
        let mut rejects: Vec<_> =
            account.rejects.0.split_inclusive(|&byte| byte == b'\n').filter_map(Reject::parse).collect();
        for reject in &mut rejects {
            reject.line = reject.line.map(|line| line + lines);
        }
        rows += account.rows;
        lines += account.lines;
        let new_rows = match account.backlog {
            Some(_) => account.rows,
            None => context.inputs.count_once(&table.name, &files[*file].name, rows, &mut rejects),
        };
        context.observer.read(new_rows, range.end - range.start);
        // A table that is read twice counts once.
        if new_rows == account.rows {
            context.observer.skip(account.skipped);
        }
        context.observer.reject(&rejects)?;
        for notice in &account.notices {
            tracing::info!("{notice}");
        }
    }
    for column in accounts.first().into_iter().flat_map(|first| &first.unseen_columns) {
        if accounts.iter().all(|account| account.unseen_columns.contains(column)) {
            warn_of_missing_column(&table.name, column);
        }
    }
    if let Some(warning) = accounts.iter().find_map(|account| account.warning.as_ref()) {
        tracing::warn!("{warning}");
    }
    Ok(())
}
