//! An executor's share of a table's files.
//!
//! Ballista hands out only partitions of the sources that it knows. So each shard is a row of a table in memory,
//! and the step above that turns it into the rows of its files.

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BinaryArray, RecordBatch};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::*;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc::Sender;

use super::backlog::{Backlog, Outcome};
use super::wire::{Batches, SentTable, from_json, to_json};
use crate::catalog::Table;
use crate::disk::Blob;
use crate::plan::ScanPlan;
use crate::runtime::Shared;
use crate::runtime::intake::{self, Intake};
use crate::runtime::rows::Item;
use crate::runtime::scan::Scan;
use crate::source::{Ending, FileEntry, InputId};
use crate::{Error, Mode, Options, Result};

/// The most bytes of late and bad rows that one shard sends back.
const REJECT_BYTES: usize = 64 << 20;

/// What all the shards of one scan have in common.
#[derive(Debug, Serialize, Deserialize)]
pub struct Task {
    pub table: SentTable,
    pub work: Work,
    pub output: Batches,
    /// Where reports go, what shows them to be of this query, and the scan's number there.
    pub client: (SocketAddr, u128, usize),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Work {
    /// Give these columns, and fail a row on NULL in these others.
    Rows(Vec<usize>, Vec<usize>),
    /// Give no rows, and report what a stream's queries make of them.
    Backlog(Backlog),
}

/// Some bytes of the file with this number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Piece(pub usize, pub Range<u64>);

/// What came of a piece, beside its rows.
#[derive(Default, Serialize, Deserialize)]
pub struct Account {
    pub rows: u64,
    pub lines: u64,
    /// How many records were left out as no rows.
    pub skipped: u64,
    /// Lines of the rejects file, with lines counted from the piece's start.
    pub rejects: Blob,
    pub backlog: Option<Outcome>,
    /// What the user is to be told of the file, and warned of.
    pub notices: Vec<String>,
    pub warning: Option<String>,
    /// The wanted columns that no record has had.
    pub unseen: Vec<String>,
}

impl Account {
    pub fn take_notices(&mut self, intake: &mut Intake<impl intake::Work>) {
        self.notices = std::mem::take(&mut intake.unsaid);
        let decoder = &intake.reader.decoder;
        (self.warning, self.unseen) =
            (decoder.doubted.get().cloned(), decoder.unseen_columns().map(|(name, _)| name.clone()).collect());
    }
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub token: u128,
    pub scan: usize,
    pub accounts: Vec<(Piece, Account)>,
    /// The cause, the way out, and whether inferred columns proved too narrow.
    pub failure: Option<(String, Option<String>, bool)>,
}

#[derive(Debug)]
pub struct ShardExec {
    pub task: Arc<Task>,
    shards: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
}

impl ShardExec {
    /// A step with a partition for each of the `shards`.
    pub fn of(task: Task, shards: &[Vec<Piece>]) -> Result<Arc<dyn ExecutionPlan>> {
        let row = |shard| {
            Ok(vec![RecordBatch::try_from_iter([(
                "shard",
                Arc::new(BinaryArray::from_vec(vec![&to_json(shard)?])) as ArrayRef,
            )])?])
        };
        let rows = shards.iter().map(row).collect::<Result<Vec<_>>>()?;
        Ok(Self::over(task.into(), MemorySourceConfig::try_new_exec(&rows, rows[0][0].schema(), None)?))
    }

    pub fn over(task: Arc<Task>, shards: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        let partitioning = Partitioning::UnknownPartitioning(shards.output_partitioning().partition_count());
        let columns = EquivalenceProperties::new(task.output.0.clone());
        let properties =
            PlanProperties::new(columns, partitioning, EmissionType::Incremental, Boundedness::Bounded).into();
        Arc::new(Self { task, shards, properties })
    }
}

type Rows = Sender<datafusion::common::Result<RecordBatch>>;

/// One shard's reading, on an executor.
pub struct Reading {
    pub table: Arc<Table>,
    pub files: Vec<FileEntry>,
    pub state: SessionState,
    pub shared: Arc<Shared>,
}

impl Task {
    /// Reads a shard, and tells the client how that went before its rows end.
    async fn run(self: Arc<Self>, pieces: Vec<Piece>, context: &TaskContext, rows: &Rows) -> Result<()> {
        let mut state =
            SessionStateBuilder::new().with_config(context.session_config().clone()).with_default_features().build();
        state.mark_start_execution();
        let shared =
            Shared::new(Options { mode: Mode::Drain, threads: std::num::NonZero::<usize>::MIN, ..Options::default() });
        shared.observer.hold_rejects(None);
        let mut report = Report { token: self.client.1, scan: self.client.2, accounts: Vec::new(), failure: None };
        let read = async {
            let (task, own) = (self.clone(), state.clone());
            let (table, files) = tokio::task::spawn_blocking(move || task.table.receive(&own)).await??;
            self.read(Reading { table, files, state, shared: shared.clone() }, pieces, rows, &mut report.accounts).await
        };
        let done = read.await;
        report.failure = done
            .as_ref()
            .err()
            .map(|it| (it.message().into(), it.help().map(Into::into), shared.inputs.outgrown_count() > 0));
        let (json, address) = (to_json(&report)?, self.client.0);
        let tell = async {
            let mut client = tokio::net::TcpStream::connect(address).await?;
            client.write_all(&json).await?;
            client.shutdown().await?;
            client.read_u8().await
        };
        done.and(
            tell.await.map(drop).map_err(|error| Error::io(format_args!("report to the client at {address}"), error)),
        )
    }

    async fn read(
        &self,
        reading: Reading,
        pieces: Vec<Piece>,
        rows: &Rows,
        accounts: &mut Vec<(Piece, Account)>,
    ) -> Result<()> {
        let (observer, mut reject_bytes) = (&reading.shared.observer, 0);
        let scan = match &self.work {
            Work::Rows(columns, event_times) => {
                let plan = ScanPlan::new(&reading.table, columns, event_times, reading.state.execution_props())?;
                Some(Scan::new(plan, reading.files.clone(), &reading.shared))
            }
            Work::Backlog(_) => None,
        };
        for piece in pieces {
            let (entry, before, mut account) = (&reading.files[piece.0], observer.rows_read(), Account::default());
            let skipped_before = observer.summary().rows_skipped;
            if let Work::Backlog(backlog) = &self.work {
                backlog.read(&reading, entry, &mut account).await?;
            }
            if let Some(scan) = &scan {
                let is_last = piece.1.end == entry.size;
                let mut intake = scan.start_piece(entry, piece.1.clone(), is_last.then_some(Ending::Complete));
                intake.is_quiet = true;
                while let Some(item) = poll_fn(|cx| intake.poll_next(cx)).await {
                    let Item::Rows(mut read) = item? else { continue };
                    scan.check_fit(&read)?;
                    let rejects = read.take_bad(reading.table.options.on_bad_row, observer)?;
                    observer.read((read.batch.num_rows() + rejects.len()) as u64, 0);
                    observer.reject(&rejects)?;
                    check_size(reject_bytes + observer.held_reject_bytes())?;
                    if read.batch.num_rows() > 0 && rows.send(Ok(read.batch)).await.is_err() {
                        return Ok(());
                    }
                }
                account.take_notices(&mut intake);
                // Each piece that ends between records shows that the next starts at one.
                let lines = intake.input(InputId(0)).map_or(Some(0), |input| input.whole_lines());
                account.lines =
                    lines.ok_or_else(|| Error::in_data(format!("{} was divided inside a record", entry.name)))?;
            }
            (account.rows, account.rejects) = (observer.rows_read() - before, Blob(observer.take_held_rejects().1));
            account.skipped = observer.summary().rows_skipped - skipped_before;
            reject_bytes += account.rejects.0.len();
            check_size(reject_bytes)?;
            accounts.push((piece, account));
        }
        Ok(())
    }
}

fn check_size(reject_bytes: usize) -> Result<()> {
    let error = || {
        Error::in_data("an executor has met more than 64 MiB of late and bad rows").with_help("run without --cluster")
    };
    if reject_bytes > REJECT_BYTES { Err(error()) } else { Ok(()) }
}

impl DisplayAs for ShardExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Shards: {}", self.properties.partitioning.partition_count())
    }
}

impl ExecutionPlan for ShardExec {
    fn name(&self) -> &str {
        "Shards"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.shards]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> datafusion::common::Result<TreeNodeRecursion>,
    ) -> datafusion::common::Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::over(self.task.clone(), children.swap_remove(0)))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::common::Result<SendableRecordBatchStream> {
        let (mut shards, task) = (self.shards.execute(partition, context.clone())?, self.task.clone());
        let mut stream = RecordBatchReceiverStream::builder(self.schema(), 2);
        let rows = stream.tx();
        stream.spawn(async move {
            while let Some(batch) = shards.try_next().await? {
                for shard in batch.column(0).as_binary::<i32>().iter().flatten() {
                    task.clone().run(from_json(shard)?, &context, &rows).await?;
                }
            }
            Ok(())
        });
        Ok(stream.build())
    }
}
