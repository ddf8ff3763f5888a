//! What an executor does with a shard.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::num::NonZero;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc::Sender;

use super::account::{Account, ReportedFailure, ShardReport};
use super::backlog::BacklogWork;
use super::sharding::FileSplit;
use super::wire::{Base64Bytes, Batches, SentError, SentTable, to_json};
use crate::batch::scan::Scan;
use crate::catalog::Table;
use crate::connectors::source::{Ending, FileEntry, InputId};
use crate::context::RuntimeContext;
use crate::ingest::output::IntakeItem;
use crate::planner::ScanPlan;
use crate::{Error, Mode, Options, Result};

/// The most bytes of late and bad rows that one shard sends back.
const MAX_REJECT_BYTES: usize = 64 << 20;

/// What all the shards of one scan have in common.
#[derive(Debug, Serialize, Deserialize)]
pub struct Task {
    pub table: SentTable,
    pub work: Work,
    /// The schema of the rows that it gives.
    pub output: Batches,
    pub report_to: ReportAddress,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Work {
    /// Give the rows, as a [`ScanPlan`] with these fields does.
    Rows { columns: Vec<usize>, event_times: Vec<usize> },
    /// Give no rows, and report what a stream's queries make of them.
    Backlog(BacklogWork),
}

/// Where a [`ShardReport`] goes, and the fields by which the client knows it.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReportAddress {
    pub client: SocketAddr,
    pub token: u128,
    pub scan: usize,
}

type RowSender = Sender<datafusion::common::Result<RecordBatch>>;

/// The table of a task as an executor has found it, and the means to read it.
pub struct ShardReader {
    pub table: Arc<Table>,
    pub files: Vec<FileEntry>,
    pub state: SessionState,
    pub context: Arc<RuntimeContext>,
}

impl Task {
    /// Reads a shard, and tells the client how that went before its rows end.
    pub async fn run(self: Arc<Self>, pieces: Vec<FileSplit>, ballista: &TaskContext, rows: &RowSender) -> Result<()> {
        let mut state =
            SessionStateBuilder::new().with_config(ballista.session_config().clone()).with_default_features().build();
        state.mark_start_execution();
        let options = Options { mode: Mode::Drain, threads: NonZero::<usize>::MIN, ..Options::default() };
        let context = RuntimeContext::new(options);
        context.observer.hold_rejects(None);

        let ReportAddress { client, token, scan } = self.report_to;
        let mut report = ShardReport { token, scan, accounts: Vec::new(), failure: None };
        let done = self.read(pieces, state, context.clone(), rows, &mut report.accounts).await;
        if let Err(error) = &done {
            report.failure = Some(ReportedFailure {
                error: SentError::of(error),
                outgrew_sample: context.inputs.outgrown_count() > 0,
            });
        }
        let sent = send_report(client, &to_json(&report)?).await;
        done?;
        sent.map_err(|error| Error::io(format_args!("report to the client at {client}"), error))
    }

    /// Adds to `accounts` one for each piece that it reads to its end.
    async fn read(
        self: Arc<Self>,
        pieces: Vec<FileSplit>,
        state: SessionState,
        context: Arc<RuntimeContext>,
        rows: &RowSender,
        accounts: &mut Vec<Account>,
    ) -> Result<()> {
        let task = self.clone();
        let receiving_state = state.clone();
        let (table, files) = tokio::task::spawn_blocking(move || task.table.receive(&receiving_state)).await??;
        let reader = ShardReader { table, files, state, context };
        let observer = &reader.context.observer;
        let mut scan = None;
        if let Work::Rows { columns, event_times } = &self.work {
            let plan = ScanPlan::new(&reader.table, columns, event_times, reader.state.execution_props())?;
            scan = Some(Scan::new(plan, reader.files.clone(), &reader.context));
        }
        let mut reject_bytes = 0;
        for piece in pieces {
            let rows_before = observer.rows_read();
            let skipped_before = observer.summary().rows_skipped;
            let mut account = Account::new(piece);
            if let Work::Backlog(work) = &self.work {
                work.read(&reader, &mut account).await?;
            } else if let Some(scan) = &scan {
                reader.send_rows(scan, rows, reject_bytes, &mut account).await?;
                if rows.is_closed() {
                    return Ok(());
                }
            }
            account.rows = observer.rows_read() - rows_before;
            account.skipped = observer.summary().rows_skipped - skipped_before;
            account.rejects = Base64Bytes(observer.take_held_rejects().1);
            reject_bytes += account.rejects.0.len();
            check_reject_bytes(reject_bytes)?;
            accounts.push(account);
        }
        Ok(())
    }
}

impl ShardReader {
    /// Sends the rows of the piece of `account`, or as many as are wanted.
    ///
    /// `reject_bytes` is the size of the rejects of earlier pieces.
    async fn send_rows(&self, scan: &Scan, rows: &RowSender, reject_bytes: usize, account: &mut Account) -> Result<()> {
        let observer = &self.context.observer;
        let entry = &self.files[account.piece.file];
        let range = account.piece.range.clone();
        let ending = (range.end == entry.size).then_some(Ending::Complete);
        let mut intake = scan.start_piece(entry, range, ending);
        intake.is_quiet = true;
        while let Some(item) = poll_fn(|cx| intake.poll_next(cx)).await {
            let IntakeItem::Rows(mut read) = item? else { continue };
            scan.check_fit(&read)?;
            let rejects = read.take_bad(self.table.options.on_bad_row, observer)?;
            observer.read((read.batch.num_rows() + rejects.len()) as u64, 0);
            observer.reject(&rejects)?;
            check_reject_bytes(reject_bytes + observer.held_reject_bytes())?;
            if read.batch.num_rows() > 0 && rows.send(Ok(read.batch)).await.is_err() {
                return Ok(());
            }
        }
        account.take_notices(&mut intake);
        // Each piece that ends between records shows that the next starts at one.
        let lines = intake.input(InputId(0)).map_or(Some(0), |input| input.whole_lines());
        account.lines = lines.ok_or_else(|| Error::in_data(format!("{} was divided inside a record", entry.name)))?;
        Ok(())
    }
}

/// Sends a report, and waits until the client has taken it.
async fn send_report(client: SocketAddr, json: &[u8]) -> std::io::Result<()> {
    let mut connection = TcpStream::connect(client).await?;
    connection.write_all(json).await?;
    connection.shutdown().await?;
    connection.read_u8().await?;
    Ok(())
}

fn check_reject_bytes(bytes: usize) -> Result<()> {
    if bytes > MAX_REJECT_BYTES {
        return Err(Error::in_data("an executor has met more than 64 MiB of late and bad rows")
            .with_help("run without --cluster"));
    }
    Ok(())
}
