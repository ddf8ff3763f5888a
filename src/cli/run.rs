//! `weir run`.

use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use weir::{Mode, Options, Result, Script, THREAD_STACK_BYTES};

use super::console::{Console, Credentials, Output};
use super::failed_to;

/// How many tasks a worker runs before it looks at sockets and timers. It is low because a task is a whole chunk.
const TASKS_BETWEEN_POLLS: u32 = 7;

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
        let mode = if self.batch {
            Mode::Batch
        } else if self.drain {
            Mode::Drain
        } else {
            Mode::Follow
        };
        Ok((scripts, Options { mode, ..self.engine.options() }))
    }
}

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    arguments: RunArgs,
    /// Let every user of the machine open the dashboard, without the token in its address
    #[arg(long, requires = "ui")]
    no_ui_token: bool,
}

#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    scripts: Scripts,
    #[command(flatten)]
    pub output: Output,
    /// A fixed time between micro-batches, such as 1s [default: as soon as there are rows]
    #[arg(long, value_name = "TIME", value_parser = parse_trigger)]
    trigger: Option<Duration>,
    /// Keep the checkpoint in this directory, or under an s3://, gs:// or az:// prefix [default: under .weir/ beside the job, if it inserts from a stream]
    #[arg(long, value_name = "DIR", conflicts_with = "batch")]
    state: Option<PathBuf>,
    /// Read files on the executors of this scheduler
    #[arg(long, value_name = "HOST:PORT")]
    cluster: Option<String>,
    /// Delete what this job wrote, and start over
    #[arg(long, conflicts_with = "batch")]
    fresh: bool,
    /// Add late and bad rows to this file, as JSON Lines [default: a file under .weir/]
    #[arg(long, value_name = "FILE")]
    rejects: Option<PathBuf>,
    /// At exit, write this run's row counts here, as JSON
    #[arg(long, value_name = "FILE")]
    pub summary: Option<PathBuf>,
}

impl RunArgs {
    pub fn read(&self) -> Result<(Vec<Script>, Options)> {
        let (scripts, mut options) = self.scripts.read()?;
        options.trigger = self.trigger;
        options.rejects = self.rejects.clone();
        options.state = self.state.clone();
        options.fresh = self.fresh;
        options.cluster = self.cluster.clone();
        Ok((scripts, options))
    }
}

/// The options of every command that runs SQL.
#[derive(Clone, clap::Args)]
pub struct Engine {
    /// Replace ${NAME} in the SQL
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = parse_assignment)]
    variables: Vec<(String, String)>,
    /// Keep the catalog and the managed tables here, or in an object store [default: they last for the run; under serve, .weir/warehouse]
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
    /// The memory that all work shares, such as 2GB; state and sorts past it go to disk [default: most of the machine's]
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

fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write it as NAME=VALUE")
}

fn parse_trigger(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let sensible = Duration::from_millis(1)..=Duration::from_secs(86_400);
    if sensible.contains(&time) { Ok(time) } else { Err("it must be from 1ms to 24h".to_owned()) }
}

pub fn read_script(path: &Path) -> Result<Script> {
    let failed = || failed_to(format!("read {}", path.display()));
    let mut text = String::new();
    let mut reader = encoding_rs_io::DecodeReaderBytes::new(std::fs::File::open(path).map_err(failed())?);
    io::Read::read_to_string(&mut reader, &mut text).map_err(failed())?;
    Ok(Script::new(&path.to_string_lossy(), &text))
}

pub fn runtime(options: &Options) -> Result<Runtime> {
    super::allocator::fit_to(options.memory_bytes());
    let mut builder = Builder::new_multi_thread();
    builder
        .worker_threads(options.threads.get())
        .event_interval(TASKS_BETWEEN_POLLS)
        .thread_stack_size(THREAD_STACK_BYTES)
        .enable_all();
    builder.build().map_err(failed_to("start threads"))
}

pub fn command(Run { arguments, no_ui_token }: Run) -> Result<ExitCode> {
    let (mut scripts, options) = arguments.read()?;
    let credentials = if no_ui_token { Credentials::None } else { Credentials::Token };
    let console = Console::open(options, &arguments.output, credentials)?;
    if scripts.is_empty() && io::IsTerminal::is_terminal(&io::stdin()) {
        super::shell::run(&console)?;
    } else if scripts.is_empty() {
        let sql = io::read_to_string(io::stdin()).map_err(failed_to("read standard input"))?;
        scripts.push(Script::new("standard input", &sql));
    }
    console.run_to_exit(scripts, arguments.summary.as_deref())
}
