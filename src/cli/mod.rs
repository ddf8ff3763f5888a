//! Flags, the terminal and exit codes. It uses only the library's public API.

mod allocator;
mod bench;
mod check;
mod cluster;
mod console;
mod demo;
mod digest;
mod print;
mod replay;
mod report;
mod run;
mod sample;
mod screen;
mod serve;
mod shell;
mod sorted_result;
mod table;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use weir::{Error, Result};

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
    Serve(serve::ServeArgs),
    /// Plan a job without running it: its sources, its sinks, what it keeps and what frees that
    #[command(group = clap::ArgGroup::new("sql").args(["jobs", "execute"]).required(true).multiple(true))]
    Check(check::Check),
    /// Play files as a feed
    Replay(replay::ReplayArgs),
    /// Watch a job run on a generated feed, over a loopback socket
    Demo(demo::DemoArgs),
    /// Measure throughput, memory and latency
    Bench(bench::BenchArgs),
    /// Be a part of a cluster, on Apache Ballista
    #[command(subcommand)]
    Cluster(cluster::ClusterCommand),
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
    let Cli { command, log_format } = Cli::parse_from(serve::arguments());
    let _ = report::LOG_FORMAT.set(log_format);
    weir::raise_open_file_limit();
    execute(command).unwrap_or_else(|error| {
        report::error(&error);
        ExitCode::FAILURE
    })
}

fn execute(command: Command) -> Result<ExitCode> {
    match command {
        // A signal gives these three an exit code of its own.
        Command::Run(arguments) => return run::command(arguments),
        Command::Serve(arguments) => return serve::command(arguments),
        Command::Demo(arguments) => return demo::command(arguments),
        Command::Check(check) => check::command(check)?,
        Command::Cluster(role) => cluster::command(role)?,
        Command::Bench(arguments) => bench::command(arguments)?,
        Command::Replay(arguments) => replay::command(arguments)?,
        Command::Completions { shell } => print_completions(shell).map_err(io_error)?,
        Command::Sample { kind, rows } => match kind.write(rows, &mut io::stdout().lock()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            written => written.map_err(io_error)?,
        },
    }
    Ok(ExitCode::SUCCESS)
}

fn print_completions(shell: clap_complete::Shell) -> io::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "weir", &mut script);
    io::stdout().write_all(&script)
}

/// For an error whose own message already says what was being done.
fn io_error(error: io::Error) -> Error {
    Error::new(error.to_string())
}

/// Turns an error from outside into one that says what was being done.
fn failed_to<E: std::fmt::Display>(action: impl std::fmt::Display) -> impl FnOnce(E) -> Error {
    move |error| Error::new(format!("cannot {action}: {error}"))
}
