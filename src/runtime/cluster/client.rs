//! Runs a plan on a cluster, and accounts for its rows as if they had been read here.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Seek};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ballista_core::execution_plans::execute_physical_plan;
use ballista_core::extension::SessionConfigExt;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::DataFusionError;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, SendableRecordBatchStream};
use datafusion::prelude::SessionConfig;
use datafusion_proto::bytes::physical_plan_to_bytes_with_extension_codec;
use datafusion_proto::protobuf::PhysicalPlanNode;
use futures::{FutureExt, TryStreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::MESSAGE_BYTES;
use super::codec::Codec;
use super::obstacle::obstacle;
use super::shard::{Account, Piece, Report, ShardExec, Task, Work};
use super::wire::{Batches, SentTable, from_json};
use crate::catalog::Table;
use crate::format::warn_of_missing_column;
use crate::observe::Reject;
use crate::runtime::Shared;
use crate::runtime::opening::reading;
use crate::runtime::scan::ScanExec;
use crate::source::FileEntry;
use crate::{Error, Result};

/// About how much text one task reads.
const SHARD_BYTES: u64 = 64 << 20;
const MOST_SHARDS: u64 = 256;

/// How often a job is submitted, if executors keep going away between its end and the fetching of its result.
const ATTEMPTS: usize = 3;

/// After this long with no word from any executor, the user is told.
const SILENCE: std::time::Duration = std::time::Duration::from_secs(10);

/// This machine's address on the way to the `scheduler`, and that one's.
pub async fn route_to(scheduler: &str) -> Result<(IpAddr, SocketAddr)> {
    let route = TcpStream::connect(scheduler).await.and_then(|it| Ok((it.local_addr()?.ip(), it.peer_addr()?)));
    route.map_err(|error| {
        Error::io(format_args!("reach the scheduler at {scheduler}"), error)
            .with_help("start it with `weir cluster scheduler`")
    })
}

/// Has a plan made that keeps its meaning when its partitions run apart, for about this many bytes of text.
pub fn configure(settings: &mut ConfigOptions, plan: &LogicalPlan, bytes: u64) {
    // As a join, a subquery of several rows would multiply the result, where it must fail.
    let mut may_fail = false;
    let _ = plan.apply_with_subqueries(|node| {
        let may_be_several = |it: &Expr| {
            Ok(matches!(it, Expr::ScalarSubquery(query) if query.subquery.max_rows().is_none_or(|rows| rows > 1)))
        };
        may_fail |= node.expressions().iter().any(|expr| expr.exists(may_be_several).unwrap_or(true));
        Ok(TreeNodeRecursion::Continue)
    });
    settings.execution.target_partitions = settings.execution.target_partitions.max(shard_count(bytes));
    settings.optimizer.enable_round_robin_repartition = false;
    settings.optimizer.enable_physical_uncorrelated_scalar_subquery = may_fail;
    let _ = settings.set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false");
}

pub fn shard_count(text_bytes: u64) -> usize {
    (text_bytes / SHARD_BYTES).min(MOST_SHARDS) as usize
}

/// Cuts `files` into `count` shards of about one size. Only with `divides` is a file shared among several.
pub fn shards(table: &Table, files: &[FileEntry], count: usize, divides: bool) -> Vec<Vec<Piece>> {
    let (reading, total) =
        (reading(&table.options, Vec::new(), false), files.iter().map(|file| file.size).sum::<u64>());
    let (share, mut shards, mut passed) = (total / count as u64 + 1, vec![Vec::new(); count], 0);
    for (number, entry) in files.iter().enumerate() {
        let plain = (divides && entry.size > share / 2)
            .then(|| entry.open().ok().flatten())
            .flatten()
            .filter(|it| entry.is_plain(it, &reading));
        let mut start = 0;
        loop {
            let shard = ((passed + start + entry.size.min(share) / 16) / share).min(count as u64 - 1);
            let border = ((shard + 1) * share).saturating_sub(passed);
            let cut = plain
                .as_ref()
                .filter(|_| border < entry.size)
                .and_then(|file| crate::source::record_end_before(file, border, &reading.cut).ok()?);
            let end = cut.filter(|&cut| cut > start.max(1 << 16)).unwrap_or(entry.size);
            shards[shard as usize].push(Piece(number, start..end));
            start = end;
            if end == entry.size {
                break;
            }
        }
        passed += entry.size;
    }
    shards
}

/// The way to a cluster, and the port on which its executors report.
pub struct Link {
    scheduler: SocketAddr,
    listener: TcpListener,
    token: u128,
    config: SessionConfig,
}

/// For each scan, file and start of a piece, its end and its account. A piece that was done twice has one.
pub type Accounts = BTreeMap<(usize, usize, u64), (u64, Account)>;

pub enum Failure {
    /// What an executor met in the input of the scan with this number, and whether its sample was too small.
    Input(Error, usize, bool),
    Other(Error),
}

impl Link {
    pub async fn open(scheduler: &str, config: &SessionConfig) -> Result<Self> {
        let (own, scheduler) = route_to(scheduler).await?;
        let listener = TcpListener::bind((own, 0)).await.map_err(|error| Error::io("listen for executors", error))?;
        let mut config = config.clone().with_ballista_grpc_client_max_message_size(MESSAGE_BYTES as usize);
        // The plan is finished: Ballista's own planners would give its steps other partitions than they expect.
        for (name, value) in [("planner.adaptive.enabled", "false"), ("optimizer.broadcast_join_threshold_bytes", "0")]
        {
            config.options_mut().set(&format!("ballista.{name}"), value)?;
        }
        Ok(Self { scheduler, listener, token: u128::from_le_bytes(crate::secret::random_bytes()?), config })
    }

    /// Each `round` of a query has a token of its own, so that a late report of the one before is not taken for its.
    pub fn task(&self, (round, scan): (u128, usize), table: SentTable, work: Work, output: Batches) -> Result<Task> {
        let address = self.listener.local_addr().map_err(|error| Error::io("listen for executors", error))?;
        Ok(Task { table, work, output, client: (address, self.token ^ round, scan) })
    }

    /// Runs `plan` to its end, and gives a file of its rows.
    pub async fn run(&self, round: u128, plan: &Arc<dyn ExecutionPlan>) -> Result<(File, Accounts), Failure> {
        let (mut accounts, mut readers, mut attempts) = (Accounts::new(), JoinSet::new(), 1);
        let mut job = Box::pin(self.submit(plan));
        let mut silence = Box::pin(tokio::time::sleep(SILENCE).fuse());
        loop {
            tokio::select! {
                () = &mut silence, if accounts.is_empty() => {
                    tracing::info!("no executor has finished a task yet; is one running for {}?", self.scheduler);
                }
                Ok((mut executor, _)) = self.listener.accept() => drop(readers.spawn(async move {
                    let mut json = Vec::new();
                    (&mut executor).take(1 << 30).read_to_end(&mut json).await.ok()?;
                    Some((from_json::<Report>(&json).ok()?, executor))
                })),
                Some(Ok(read)) = readers.join_next() => {
                    let Some((report, mut executor)) = read.filter(|(report, _)| report.token == self.token ^ round) else { continue };
                    let _ = executor.write_u8(0).await;
                    if let Some((cause, help, is_outgrown)) = report.failure {
                        return Err(Failure::Input(help.into_iter().fold(Error::in_data(cause), Error::with_help), report.scan, is_outgrown));
                    }
                    accounts.extend(report.accounts.into_iter().map(|(Piece(file, range), it)| ((report.scan, file, range.start), (range.end, it))));
                }
                done = &mut job => match done {
                    Err((_, true)) if attempts < ATTEMPTS => (job, attempts) = (Box::pin(self.submit(plan)), attempts + 1),
                    done => return done.map(|rows| (rows, accounts)).map_err(|(error, _)| Failure::Other(error)),
                },
            }
        }
    }

    /// An error says whether it was only the fetching that failed.
    async fn submit(&self, plan: &Arc<dyn ExecutionPlan>) -> Result<File, (Error, bool)> {
        let (url, session, codec) = (format!("http://{}", self.scheduler), crate::sink::new_stem(), Codec::default());
        let job = execute_physical_plan::<PhysicalPlanNode>(
            url,
            &self.config.ballista_config(),
            plan.clone(),
            &codec,
            session,
            self.config.clone(),
        )
        .await;
        let mut batches = job.map_err(|error| (explain(error.into()), false))?;
        let keep = async {
            let file = tempfile::tempfile().map_err(|error| Error::io("keep the result", error))?;
            let mut writer = StreamWriter::try_new(BufWriter::new(file), &plan.schema())?;
            while let Some(batch) = batches.try_next().await? {
                writer.write(&batch)?;
            }
            let file = writer.into_inner()?.into_inner().map_err(|error| error.into_error());
            file.and_then(|mut file| file.rewind().map(|()| file)).map_err(|error| Error::io("keep the result", error))
        };
        keep.await.map_err(|error| (explain(error), true))
    }
}

/// Ballista wraps an executor's error in a dump of each layer.
fn explain(error: Error) -> Error {
    if ["h2 protocol error", "transport error"].iter().any(|sign| error.message().contains(sign)) {
        return Error::in_data("the connection to the cluster was lost")
            .with_help("see that its scheduler runs, and try again");
    }
    let dumped = error.message().rsplit_once("message: \"").and_then(|(_, rest)| rest.split_once("\", help: "));
    let dumped = dumped.or_else(|| error.message().rsplit_once("(\"")?.1.rsplit_once("\")"));
    let Some((cause, rest)) = dumped else { return Error::io("run the query on the cluster", error.message()) };
    let help = rest.strip_prefix("Some(\"").and_then(|rest| rest.split_once("\"), pointer:")).map(|(help, _)| help);
    let plain = |text: &str| serde_json::from_str(&format!("\"{text}\"")).unwrap_or_else(|_| text.to_owned());
    help.map(plain).into_iter().fold(Error::new(plain(cause)), Error::with_help)
}

/// Counts the rows of the `files` of a scan, and keeps their rejects.
pub fn settle<'a>(
    table: &Table,
    files: &[FileEntry],
    accounts: impl Iterator<Item = (&'a (usize, usize, u64), &'a (u64, Account))>,
    shared: &Shared,
) -> Result<()> {
    let (mut rows, mut lines, mut warning) = (0, 0, None);
    let mut unseen: Option<Vec<String>> = None;
    for (&(_, file, start), (end, account)) in accounts {
        (rows, lines) = if start == 0 { (0, 0) } else { (rows, lines) };
        let mut rejects: Vec<_> =
            account.rejects.0.split_inclusive(|&byte| byte == b'\n').filter_map(Reject::parse).collect();
        rejects.iter_mut().for_each(|reject| reject.line = reject.line.map(|line| line + lines));
        (rows, lines) = (rows + account.rows, lines + account.lines);
        let new = if account.backlog.is_some() {
            account.rows
        } else {
            shared.inputs.count_once(&table.name, &files[file].name, rows, &mut rejects)
        };
        shared.observer.read(new, end - start);
        // A table that is read twice counts once.
        if new == account.rows {
            shared.observer.skip(account.skipped);
        }
        shared.observer.reject(&rejects)?;
        account.notices.iter().for_each(|notice| tracing::info!("{notice}"));
        unseen.get_or_insert_with(|| account.unseen.clone()).retain(|column| account.unseen.contains(column));
        warning = warning.or(account.warning.as_ref());
    }
    unseen.iter().flatten().for_each(|column| warn_of_missing_column(&table.name, column));
    warning.iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(())
}

/// A bounded plan that can run on the cluster.
pub struct Distributed {
    link: Link,
    scans: Vec<(Arc<Table>, Vec<FileEntry>)>,
    /// With large files divided, and then with each file whole.
    plans: [Arc<dyn ExecutionPlan>; 2],
    shared: Arc<Shared>,
}

impl Distributed {
    /// `None`, with a notice, if `plan` must run here.
    pub async fn plan(
        plan: &Arc<dyn ExecutionPlan>,
        scheduler: &str,
        config: &SessionConfig,
        shared: &Arc<Shared>,
    ) -> Result<Option<Self>> {
        let (link, mut scans) = (Link::open(scheduler, config).await?, Vec::new());
        // A scan that is cut short cannot show that it was divided between records.
        let is_cut_short = plan.exists(|node| Ok(node.fetch().is_some() && !node.name().starts_with("Sort")))?;
        let mut with_shards = |round: u128, divides: bool| {
            scans.clear();
            let replace = |node: Arc<dyn ExecutionPlan>| {
                if let Some(cause) = obstacle(&node) {
                    return Err(Error::new(cause).into());
                }
                let Some(scan) = node.downcast_ref::<ScanExec>().map(|it| &it.scan) else {
                    return Ok(Transformed::no(node));
                };
                let (plan, count) = (&scan.reader.plan, node.output_partitioning().partition_count());
                let (work, output) =
                    (Work::Rows(plan.columns.clone(), plan.event_times.clone()), Batches(node.schema(), Vec::new()));
                let task = link.task((round, scans.len()), SentTable::of(&plan.table, &scan.files)?, work, output)?;
                scans.push((plan.table.clone(), scan.files.clone()));
                Ok(Transformed::yes(ShardExec::of(task, &shards(&plan.table, &scan.files, count, divides))?))
            };
            let sharded = plan.clone().transform_up(replace)?.data;
            physical_plan_to_bytes_with_extension_codec(sharded.clone(), &Codec::default())
                .map_err(|_| Error::new("a step of it cannot be sent"))?;
            Ok::<_, Error>(sharded)
        };
        match with_shards(0, !is_cut_short).and_then(|divided| Ok([divided, with_shards(1, false)?])) {
            Ok(plans) => Ok(Some(Self { link, scans, plans, shared: shared.clone() })),
            Err(error) => {
                tracing::info!("this statement runs here, and not on the cluster: {}", error.message());
                Ok(None)
            }
        }
    }

    pub fn physical(&self) -> &Arc<dyn ExecutionPlan> {
        &self.plans[0]
    }

    pub fn start(self: Arc<Self>) -> SendableRecordBatchStream {
        let schema = self.plans[0].schema();
        let rows = futures::stream::once(async move {
            let batches = StreamReader::try_new_buffered(self.run().await?, None)?;
            Ok::<_, DataFusionError>(futures::stream::iter(batches).err_into::<DataFusionError>())
        });
        Box::pin(RecordBatchStreamAdapter::new(schema, rows.try_flatten()))
    }

    async fn run(&self) -> Result<File> {
        // What seems bad in a piece may only have been divided inside quotes. Whole files leave no doubt.
        let done = match self.link.run(0, &self.plans[0]).await {
            Err(Failure::Input(..)) => self.link.run(1, &self.plans[1]).await,
            done => done,
        };
        let (rows, accounts) = done.map_err(|failure| match failure {
            Failure::Input(error, scan, true) => {
                self.shared.inputs.outgrew_sample(&self.scans[scan].0.options.location);
                error
            }
            Failure::Input(error, ..) | Failure::Other(error) => error,
        })?;
        for (scan, (table, files)) in self.scans.iter().enumerate() {
            settle(table, files, accounts.range((scan, 0, 0)..(scan + 1, 0, 0)), &self.shared)?;
            self.shared.inputs.set_confirmed(table, true);
        }
        Ok(rows)
    }
}
