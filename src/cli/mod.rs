//! Flags, the terminal and exit codes. It uses only the library's public API.

mod bench;
mod check;
mod cluster;
mod console;
mod demo;
mod digest;
mod print;
mod report;
mod run;
mod sample;
mod screen;
mod serve;
mod shell;
mod table;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use weir::{Error, Result};
use weir_replay::Replay;

/// SQL over TCP feeds and files, streamed or in batch mode.
#[derive(Parser)]
#[command(name = "weir", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Of notices and errors, on standard error
    #[arg(long, global = true, default_value = "text", display_order = 100)]
    log_format: report::LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Run SQL statements in order; with none, open a SQL shell
    Run(run::Run),
    /// Keep a warehouse and its streaming jobs up, behind a PostgreSQL port and the dashboard
    Serve(serve::Arguments),
    /// Plan a job without running it: its sources, its sinks, what it keeps and what frees that
    #[command(group = clap::ArgGroup::new("sql").args(["jobs", "execute"]).required(true).multiple(true))]
    Check(run::Scripts),
    /// Play files as a feed
    Replay {
        #[command(flatten)]
        replay: Replay,
        /// Serve clients here; port 0 picks a free one
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7777")]
        listen: String,
        /// Send to one receiver or topic, append to a file, or print, in place of listening
        #[arg(long, value_name = "tcp://HOST:PORT|kafka://HOST:PORT/TOPIC|FILE|-", conflicts_with = "listen")]
        to: Option<String>,
    },
    /// Watch a job run on a generated feed, over a loopback socket
    Demo(demo::Arguments),
    /// Measure throughput, memory and latency
    Bench(bench::Arguments),
    /// Be a part of a cluster, on Apache Ballista
    #[command(subcommand)]
    Cluster(cluster::Role),
    /// Print generated rows in the layout of a sample job
    Sample {
        /// Which layout
        kind: sample::Kind,
        /// How many rows
        #[arg(long, value_name = "N", default_value_t = 1000)]
        rows: u64,
    },
    /// Print the script that completes weir's arguments in a shell
    Completions {
        /// Which shell
        shell: clap_complete::Shell,
    },
}

pub fn main() -> ExitCode {
    let Cli { mut command, log_format } = Cli::parse_from(serve::arguments());
    if let Command::Replay { replay, .. } = &mut command {
        replay.open = Some(weir::open_for_replay);
    }
    let _ = report::LOG_FORMAT.set(log_format);
    weir::raise_open_file_limit();
    let outcome = match command {
        Command::Serve(arguments) => serve::command(arguments),
        Command::Run(arguments) => run::command(arguments),
        Command::Check(scripts) => check::command(&scripts).map(|()| ExitCode::SUCCESS),
        Command::Cluster(role) => cluster::command(role).map(|()| ExitCode::SUCCESS),
        Command::Demo(arguments) => demo::command(arguments),
        Command::Bench(arguments) => bench::command(arguments).map(|()| ExitCode::SUCCESS),
        Command::Replay { replay, to: Some(topic), .. } if topic.starts_with("kafka://") => {
            replay_to_kafka(&replay, &topic)
        }
        Command::Replay { replay, listen, to } => finished(match to {
            Some(target) => replay.send_to(&target),
            None => replay.listen(&listen).and_then(|server| {
                eprintln!("listening on {}", server.address());
                server.run(|| {})
            }),
        }),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "weir", &mut script);
            finished(io::Write::write_all(&mut io::stdout(), &script))
        }
        Command::Sample { kind, rows } => finished(match kind.write(rows, &mut io::stdout().lock()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written,
        }),
    };
    outcome.unwrap_or_else(|error| {
        report::error(&error);
        ExitCode::FAILURE
    })
}

#[cfg(feature = "kafka")]
fn replay_to_kafka(replay: &Replay, topic: &str) -> Result<ExitCode> {
    let mut producer = weir::Producer::open(topic)?;
    let played = replay.send_each(|record| producer.send(record).map_err(io::Error::other));
    producer.flush().and(finished(played))
}

#[cfg(not(feature = "kafka"))]
fn replay_to_kafka(_: &Replay, _: &str) -> Result<ExitCode> {
    Err(weir::missing_feature("kafka"))
}

fn finished(result: io::Result<()>) -> Result<ExitCode> {
    result.map(|()| ExitCode::SUCCESS).map_err(|error| Error::new(error.to_string()))
}

/// Turns an error from outside into one that says what was being done.
fn failed_to<E: std::fmt::Display>(action: impl std::fmt::Display) -> impl FnOnce(E) -> Error {
    move |error| Error::new(format!("cannot {action}: {error}"))
}
