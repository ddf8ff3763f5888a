//! A client's connection to a cluster: it submits plans, and listens for the executors' reports.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Seek};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ballista_core::execution_plans::execute_physical_plan;
use ballista_core::extension::SessionConfigExt;
use datafusion::arrow::datatypes::Schema;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::DataFusionError;
use datafusion::physical_plan::{ExecutionPlan, SendableRecordBatchStream};
use datafusion::prelude::SessionConfig;
use datafusion_proto::protobuf::PhysicalPlanNode;
use futures::{FutureExt, TryStreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::MAX_MESSAGE_BYTES;
use super::account::{Account, ReportedFailure, ShardReport};
use super::codec::Codec;
use super::task::ReportAddress;
use super::wire::{decode_error, from_json};
use crate::error::Pointer;
use crate::{Error, ErrorKind, Result};

/// How often a job is submitted, if executors keep going away between its end and the fetching of its result.
const MAX_ATTEMPTS: usize = 3;

/// After this long with no report from any executor, the user is told.
const MAX_SILENCE: Duration = Duration::from_secs(10);

/// How long the scheduler has to answer after a failure, before it is taken to be gone.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// What a client of HTTP/2, and so of gRPC, sends first. A server answers it with its settings.
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

const MAX_REPORT_BYTES: u64 = 1 << 30;

/// This machine's address on the way to the `scheduler`, and the scheduler's.
pub async fn route_to(scheduler: &str) -> Result<(IpAddr, SocketAddr)> {
    let route = TcpStream::connect(scheduler).await.and_then(|it| Ok((it.local_addr()?.ip(), it.peer_addr()?)));
    route.map_err(|error| {
        Error::io(format_args!("reach the scheduler at {scheduler}"), error)
            .with_help("start it with `weir cluster scheduler`")
    })
}

pub struct Link {
    scheduler: SocketAddr,
    /// Where executors report.
    listener: TcpListener,
    /// Random, so that only those who were sent a task can report.
    token: u128,
    config: SessionConfig,
}

/// Tells apart the plans that run on one link, so that a late report of one is not taken for the next one's.
#[derive(Clone, Copy)]
pub struct Round(pub u128);

/// What a plan gave.
pub struct Finished {
    /// A temporary file of its rows, as an Arrow IPC stream.
    pub rows: File,
    /// By scan, file and first byte, so that a piece that was read twice has one.
    accounts: BTreeMap<(usize, usize, u64), Account>,
}

impl Finished {
    /// Takes the accounts of the scan with this index, in the order of their pieces.
    pub fn take_accounts(&mut self, scan: usize) -> Vec<Account> {
        let own = self.accounts.extract_if(.., |(of_scan, ..), _| *of_scan == scan);
        own.map(|(_, account)| account).collect()
    }
}

pub enum RoundError {
    /// What an executor met in the input of the scan with this index.
    Input {
        scan: usize,
        reported: ReportedFailure,
    },
    Other(Error),
}

impl From<RoundError> for Error {
    fn from(failure: RoundError) -> Self {
        match failure {
            RoundError::Input { reported, .. } => reported.error.receive().pointing(Pointer::Data),
            RoundError::Other(error) => error,
        }
    }
}

enum SubmitError {
    Job(DataFusionError),
    /// The job ended, but its rows could not be fetched.
    Fetch(Error),
}

impl Link {
    pub async fn open(scheduler: &str, config: &SessionConfig) -> Result<Self> {
        let (own_ip, scheduler) = route_to(scheduler).await?;
        let listener =
            TcpListener::bind((own_ip, 0)).await.map_err(|error| Error::io("listen for executors", error))?;
        let mut config = config.clone().with_ballista_grpc_client_max_message_size(MAX_MESSAGE_BYTES as usize);
        // The plan is finished: Ballista's own planners would give its nodes other partitions than they expect.
        config.options_mut().set("ballista.planner.adaptive.enabled", "false")?;
        config.options_mut().set("ballista.optimizer.broadcast_join_threshold_bytes", "0")?;
        Ok(Self { scheduler, listener, token: u128::from_le_bytes(crate::random::random_bytes()?), config })
    }

    /// Where the executors of the scan with this index are to report.
    pub fn report_address(&self, round: Round, scan: usize) -> Result<ReportAddress> {
        let client = self.listener.local_addr().map_err(|error| Error::io("listen for executors", error))?;
        Ok(ReportAddress { client, token: self.token_of(round), scan })
    }

    fn token_of(&self, round: Round) -> u128 {
        self.token ^ round.0
    }

    /// Runs `plan` to its end. The first failure that an executor reports ends it.
    pub async fn run(&self, round: Round, plan: &Arc<dyn ExecutionPlan>) -> Result<Finished, RoundError> {
        let mut accounts = BTreeMap::new();
        let mut reports = JoinSet::new();
        let mut attempts = 1;
        let mut job = Box::pin(self.submit(plan));
        let mut silence = Box::pin(tokio::time::sleep(MAX_SILENCE).fuse());
        loop {
            tokio::select! {
                () = &mut silence, if accounts.is_empty() => {
                    tracing::info!("no executor has finished a task yet; is one running for {}?", self.scheduler);
                }
                Ok((executor, _)) = self.listener.accept() => {
                    reports.spawn(read_report(executor));
                }
                Some(Ok(read)) = reports.join_next() => {
                    let Some((report, mut executor)) = read else { continue };
                    if report.token != self.token_of(round) {
                        continue;
                    }
                    // The executor ends its task only once it has this byte, so no job ends before its reports are in.
                    let _ = executor.write_u8(0).await;
                    if let Some(reported) = report.failure {
                        return Err(RoundError::Input { scan: report.scan, reported });
                    }
                    for account in report.accounts {
                        accounts.insert((report.scan, account.piece.file, account.piece.range.start), account);
                    }
                }
                done = &mut job => match done {
                    Ok(rows) => return Ok(Finished { rows, accounts }),
                    Err(SubmitError::Fetch(_)) if attempts < MAX_ATTEMPTS => {
                        job = Box::pin(self.submit(plan));
                        attempts += 1;
                    }
                    Err(failure) => return Err(RoundError::Other(self.diagnose(failure).await)),
                },
            }
        }
    }

    /// The error to show for a failed job: weir's own if the cluster has sent one, and else what can be found out.
    async fn diagnose(&self, failure: SubmitError) -> Error {
        let cause = match failure {
            SubmitError::Job(error) => match decode_error(&error.to_string()) {
                Some(sent) => return sent,
                None => Error::from(error),
            },
            SubmitError::Fetch(error) => error,
        };
        if self.is_scheduler_reachable().await {
            return Error::io("run the query on the cluster", cause.message());
        }
        Error::in_data("the connection to the cluster was lost")
            .with_kind(ErrorKind::Io)
            .with_help("see that its scheduler runs, and try again")
    }

    /// Whether the scheduler answers. To connect is not enough: the port of a process that is dying still accepts.
    async fn is_scheduler_reachable(&self) -> bool {
        let probe = async {
            let mut connection = TcpStream::connect(self.scheduler).await?;
            connection.write_all(HTTP2_PREFACE).await?;
            connection.read_u8().await
        };
        matches!(tokio::time::timeout(PROBE_TIMEOUT, probe).await, Ok(Ok(_)))
    }

    async fn submit(&self, plan: &Arc<dyn ExecutionPlan>) -> Result<File, SubmitError> {
        let url = format!("http://{}", self.scheduler);
        let session = crate::connectors::sink::unique_name();
        let codec = Codec::default();
        let settings = self.config.ballista_config();
        let job = execute_physical_plan::<PhysicalPlanNode>(
            url,
            &settings,
            plan.clone(),
            &codec,
            session,
            self.config.clone(),
        );
        let batches = job.await.map_err(SubmitError::Job)?;
        spool(batches, &plan.schema()).await.map_err(SubmitError::Fetch)
    }
}

/// `None` if what came is no report.
async fn read_report(mut executor: TcpStream) -> Option<(ShardReport, TcpStream)> {
    let mut json = Vec::new();
    (&mut executor).take(MAX_REPORT_BYTES).read_to_end(&mut json).await.ok()?;
    Some((from_json(&json).ok()?, executor))
}

/// Writes `batches` to a temporary file. No row is handed on before all are here, since the job may have to run again.
async fn spool(mut batches: SendableRecordBatchStream, schema: &Schema) -> Result<File> {
    let failed = |error: std::io::Error| Error::io("keep the result", error);
    let mut writer = StreamWriter::try_new(BufWriter::new(tempfile::tempfile().map_err(failed)?), schema)?;
    while let Some(batch) = batches.try_next().await? {
        writer.write(&batch)?;
    }
    let mut file = writer.into_inner()?.into_inner().map_err(|error| failed(error.into_error()))?;
    file.rewind().map_err(failed)?;
    Ok(file)
}
