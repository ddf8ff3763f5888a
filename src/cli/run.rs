//! `weir run`.

use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use weir::{Error, Mode, Options, Result, ResultKind, Script, Session};

use super::print::{Format, Printer, Stop};
use super::screen::{FRAME, Screen};
use super::{failed_to, report};

/// How long a job may take to wind down after a signal, when its output is stuck.
const GRACE: Duration = Duration::from_secs(10);

/// What to run, and how its streams are read.
#[derive(clap::Args)]
pub struct Scripts {
    /// Files of SQL statements
    #[arg(value_name = "JOB.sql")]
    jobs: Vec<PathBuf>,
    /// Statements to run after those of the files
    #[arg(short, long, value_name = "SQL")]
    execute: Vec<String>,
    /// End streams where their input ends now; a socket, when its peer closes
    #[arg(long)]
    drain: bool,
    /// Read every stream to its end as a table
    #[arg(long, conflicts_with = "drain")]
    batch: bool,
    #[command(flatten)]
    engine: Engine,
}

impl Scripts {
    pub fn read(&self) -> Result<(Vec<Script>, Options)> {
        let mut scripts = self.jobs.iter().map(|path| read_script(path)).collect::<Result<Vec<_>>>()?;
        scripts.extend(self.execute.iter().map(|sql| Script::new("-e", sql)));
        let mode = match (self.batch, self.drain) {
            (true, _) => Mode::Batch,
            (_, true) => Mode::Drain,
            _ => Mode::Follow,
        };
        Ok((scripts, Options { mode, ..self.engine.options() }))
    }
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    scripts: Scripts,
    /// Of standard output [default: table on a terminal, else csv]
    #[arg(long)]
    format: Option<Format>,
    /// A fixed time between micro-batches, such as 1s [default: as soon as there are rows]
    #[arg(long, value_name = "TIME", value_parser = cadence)]
    trigger: Option<Duration>,
    /// Keep the checkpoint here [default: under .weir/ beside the job, if it inserts from a stream]
    #[arg(long, value_name = "DIR", conflicts_with = "batch")]
    state: Option<PathBuf>,
    /// Read files on the executors of this scheduler
    #[arg(long, value_name = "HOST:PORT")]
    cluster: Option<String>,
    /// Take back what this job wrote, and start over
    #[arg(long, conflicts_with = "batch")]
    fresh: bool,
    /// Add late and bad rows to this file, as JSON Lines [default: a file under .weir/]
    #[arg(long, value_name = "FILE")]
    rejects: Option<PathBuf>,
    /// At exit, write this run's row counts here, as JSON
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
}

/// The options of every command that runs SQL.
#[derive(Clone, clap::Args)]
pub struct Engine {
    /// Replace ${NAME} in the SQL
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = assignment)]
    variables: Vec<(String, String)>,
    /// Keep the catalog and the managed tables here, or in an object store [default: they last for the run]
    #[arg(long, value_name = "DIR")]
    warehouse: Option<PathBuf>,
    #[command(flatten)]
    resources: Resources,
}

#[derive(Clone, clap::Args)]
pub struct Resources {
    /// How many cores to use [default: all that the process may]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// The memory that queries may hold, such as 2GB; what can spill to disk does [default: most of the machine's]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<bytesize::ByteSize>,
}

impl Engine {
    pub fn options(&self) -> Options {
        Options {
            variables: self.variables.iter().cloned().collect(),
            warehouse: self.warehouse.clone(),
            ..self.resources.options()
        }
    }
}

impl Resources {
    pub fn options(&self) -> Options {
        let defaults = Options::default();
        let threads = self.threads.and_then(|threads| NonZeroUsize::new(threads.into())).unwrap_or(defaults.threads);
        Options { threads, memory_limit: self.memory_limit.map(|size| size.as_u64()), ..defaults }
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write it as NAME=VALUE")
}

fn cadence(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let sensible = Duration::from_millis(1)..=Duration::from_secs(86_400);
    sensible.contains(&time).then_some(time).ok_or_else(|| "it must be from 1ms to 24h".to_owned())
}

pub fn read_script(path: &Path) -> Result<Script> {
    let failed = || failed_to(format!("read {}", path.display()));
    let mut text = String::new();
    let mut reader = encoding_rs_io::DecodeReaderBytes::new(std::fs::File::open(path).map_err(failed())?);
    io::Read::read_to_string(&mut reader, &mut text).map_err(failed())?;
    Ok(Script::new(&path.to_string_lossy(), &text))
}

pub fn runtime(options: &Options) -> Result<Runtime> {
    // A task here is a whole chunk, so sockets and timers are looked at after every few.
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(options.threads.get()).event_interval(7).thread_stack_size(16 << 20).enable_all();
    builder.build().map_err(failed_to("start threads"))
}

pub fn command(arguments: Arguments) -> Result<ExitCode> {
    let (mut scripts, options) = arguments.scripts.read()?;
    let Arguments { trigger, rejects, state, fresh, cluster, .. } = arguments;
    let options = Options { trigger, rejects, state, fresh, cluster, ..options };
    let console = Console::open(options, arguments.format)?;
    if scripts.is_empty() && io::IsTerminal::is_terminal(&io::stdin()) {
        super::shell::run(&console)?;
    } else if scripts.is_empty() {
        scripts.push(Script::new(
            "standard input",
            &io::read_to_string(io::stdin()).map_err(failed_to("read standard input"))?,
        ));
    }
    console.run_to_exit(scripts, arguments.summary.as_deref())
}

/// A session whose results go to standard output.
pub struct Console {
    runtime: Runtime,
    pub session: Session,
    screen: Arc<Screen>,
    format: Format,
}

impl Console {
    pub fn open(mut options: Options, format: Option<Format>) -> Result<Self> {
        let screen = Arc::new(Screen::new());
        report::show_notices(screen.clone());
        let format =
            format.unwrap_or(if io::IsTerminal::is_terminal(&io::stdout()) { Format::Table } else { Format::Csv });
        options.show_open_rows = format == Format::Table && screen.is_live();
        Ok(Self { runtime: runtime(&options)?, session: Session::new(options)?, screen, format })
    }

    /// Runs `scripts`, and also gives the signal that stopped them.
    pub fn run(&self, scripts: Vec<Script>) -> (Result<()>, Option<u8>) {
        let outcome = self.runtime.block_on(self.supervise(scripts));
        self.screen.clear();
        outcome
    }

    pub fn run_to_exit(self, scripts: Vec<Script>, summary: Option<&Path>) -> Result<ExitCode> {
        let (result, signal) = self.run(scripts);
        // Threads that are stuck on a pipe must not hold the exit up.
        self.runtime.shutdown_timeout(Duration::from_millis(200));
        if let Some(path) = summary {
            let json = serde_json::to_string_pretty(&self.session.summary()).map_err(failed_to("write the summary"))?;
            let written = std::fs::write(path, json + "\n").map_err(failed_to(format!("write {}", path.display())));
            result.clone().or_else(|error| if error.is_interrupted() { Ok(()) } else { Err(error) }).and(written)?;
        }
        match (result, signal) {
            (Err(_), Some(signal)) => Ok(ExitCode::from(128 + signal)),
            (result, _) => result.map(|()| ExitCode::SUCCESS),
        }
    }

    /// Runs `scripts` while it draws the status and watches for signals. Gives the signal that came.
    async fn supervise(&self, scripts: Vec<Script>) -> (Result<()>, Option<u8>) {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()];
        let [Ok(mut interrupt), Ok(mut terminate)] = kinds.map(signal) else {
            return (Err(Error::new("cannot watch for signals")), None);
        };
        let (started, mut received) = (Instant::now(), None);
        let (work, mut frames) = (self.print_all(scripts), tokio::time::interval(FRAME));
        let give_up = tokio::time::sleep(Duration::MAX);
        tokio::pin!(work, give_up);
        loop {
            let kind = tokio::select! {
                result = &mut work => return (result, received),
                _ = frames.tick(), if self.screen.is_drawn() => {
                    self.screen.show_status(&self.session.summary(), started);
                    continue;
                }
                _ = interrupt.recv() => kinds[0],
                _ = terminate.recv() => kinds[1],
                () = &mut give_up => kinds[0],
            };
            if received.is_some() {
                return (Err(Error::new("stopped before the output was written")), received);
            }
            received = Some(kind.as_raw_value() as u8);
            give_up.as_mut().reset((Instant::now() + GRACE).into());
            self.session.stop();
        }
    }

    async fn print_all(&self, scripts: Vec<Script>) -> Result<()> {
        let (mut run, mut printers) = (self.session.run(scripts), JoinSet::new());
        let (mut outcome, mut number, mut streaming) = (Ok(()), 0, false);
        loop {
            let next = tokio::select! {
                next = run.next() => next,
                Some(printed) = printers.join_next() => {
                    printed_well(printed?)?;
                    continue;
                }
            };
            // Only queries that stream together print together.
            let is_streaming = matches!(&next, Some(Ok(rows)) if rows.kind() != ResultKind::Bounded);
            while !(streaming && is_streaming)
                && let Some(printed) = printers.join_next().await
            {
                printed_well(printed?)?;
            }
            match next {
                Some(Ok(rows)) => {
                    let (screen, format, runtime) = (self.screen.clone(), self.format, Handle::current());
                    printers.spawn_blocking(move || {
                        Printer { rows, screen: &screen, runtime: &runtime, number }.print(format)
                    });
                    (number, streaming) = (number + 1, is_streaming);
                }
                Some(Err(error)) => outcome = Err(error),
                None => return outcome,
            }
        }
    }
}

/// A closed pipe has quietly ended its query. Any other failure to print fails the run.
fn printed_well(printed: Result<(), Stop>) -> Result<()> {
    match printed {
        Err(Stop::Output(error)) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(failed_to("print the result")(error))
        }
        _ => Ok(()),
    }
}
