//! A session whose results go to standard output, with its signals and its dashboard.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use tokio::runtime::{Handle, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use weir::{Board, Dashboard, Error, Options, Result, ResultKind, Script, Server, Session};

use super::print::{Format, Printer, Stop};
use super::run::runtime;
use super::screen::{FRAME, Screen};
use super::{failed_to, report, serve};

/// How long a job may take to wind down after a signal, when its output is stuck.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// How long the exit waits for threads that are stuck on a pipe.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(200);

/// By the shell's convention, a process that a signal ends exits with this plus the signal's number.
const SIGNAL_EXIT_BASE: u8 = 128;

/// Where results are shown.
#[derive(Clone, clap::Args)]
pub struct Output {
    /// Of standard output [default: table on a terminal, else csv]
    #[arg(long)]
    format: Option<Format>,
    /// Serve the dashboard, /metrics and /healthz [default: 127.0.0.1:4040]
    #[arg(long, value_name = "HOST:PORT", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = serve::DASHBOARD, value_parser = weir_replay::full_address)]
    pub ui: Option<String>,
}

/// What the dashboard asks for on loopback. On any other address, it asks for a login.
#[derive(Clone, Copy)]
pub enum Credentials {
    None,
    Token,
    Login,
}

pub struct Console {
    pub runtime: Runtime,
    pub session: Session,
    /// What keeps it up after its scripts have ended.
    pub server: Option<Server>,
    _dashboard: Option<Dashboard>,
    screen: Arc<Screen>,
    format: Format,
}

/// How a run of scripts ended.
pub struct RunOutcome {
    pub result: Result<()>,
    /// The number of the signal that stopped it.
    signal: Option<u8>,
}

impl Console {
    pub fn open(mut options: Options, output: &Output, credentials: Credentials) -> Result<Self> {
        let screen = Arc::new(Screen::new());
        report::show_notices(screen.clone());
        let default_format = if io::stdout().is_terminal() { Format::Table } else { Format::Csv };
        let format = output.format.unwrap_or(default_format);
        let board = Board::default();
        options.show_open_rows = format == Format::Table && screen.is_live();
        if output.ui.is_some() {
            Dashboard::record_metrics();
            options.board = Some(board.clone());
        }
        let runtime = runtime(&options)?;
        let session = Session::new(options)?;
        let start = |address: &str| {
            let logins = serve::logins(&session)?;
            match credentials {
                Credentials::None => Dashboard::start(address, board, logins, false),
                Credentials::Token => Dashboard::start_with_token(address, board, logins),
                Credentials::Login => Dashboard::start(address, board, logins, true),
            }
        };
        let dashboard = output.ui.as_deref().map(start).transpose()?;
        if let Some(dashboard) = &dashboard {
            report::notice_with_secret(&screen, &format!("the dashboard is at {}", dashboard.url()));
        }
        Ok(Self { runtime, session, server: None, _dashboard: dashboard, screen, format })
    }

    pub fn run(&self, scripts: Vec<Script>) -> RunOutcome {
        let outcome = self.runtime.block_on(self.supervise(scripts));
        self.screen.clear();
        outcome
    }

    pub fn run_to_exit(self, scripts: Vec<Script>, summary: Option<&Path>) -> Result<ExitCode> {
        let RunOutcome { result, signal } = self.run(scripts);
        self.runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
        if let Some(path) = summary {
            let json = serde_json::to_string_pretty(&self.session.summary()).map_err(failed_to("write the summary"))?;
            let written = std::fs::write(path, json + "\n").map_err(failed_to(format!("write {}", path.display())));
            // The job's own failure matters more than one to write its summary.
            if let Err(error) = &result
                && !error.is_interrupted()
            {
                return Err(error.clone());
            }
            written?;
        }
        match (result, signal) {
            (Err(_), Some(signal)) => Ok(ExitCode::from(SIGNAL_EXIT_BASE + signal)),
            (result, _) => result.map(|()| ExitCode::SUCCESS),
        }
    }

    /// Runs `scripts` while it draws the status and watches for signals. The first signal stops them, and
    /// the second gives up waiting for that.
    async fn supervise(&self, scripts: Vec<Script>) -> RunOutcome {
        let (Ok(mut interrupt), Ok(mut terminate)) = (signal(SignalKind::interrupt()), signal(SignalKind::terminate()))
        else {
            return RunOutcome { result: Err(Error::new("cannot watch for signals")), signal: None };
        };
        let started = Instant::now();
        let mut received = None;
        let stopped = CancellationToken::new();
        let work = self.work(scripts, &stopped);
        let mut frames = tokio::time::interval(FRAME);
        let give_up = tokio::time::sleep(Duration::MAX);
        tokio::pin!(work, give_up);
        loop {
            let kind = tokio::select! {
                result = &mut work => return RunOutcome { result, signal: received },
                _ = frames.tick(), if self.screen.is_drawn() => {
                    self.screen.show_status(&self.session.summary(), started);
                    continue;
                }
                _ = interrupt.recv() => SignalKind::interrupt(),
                _ = terminate.recv() => SignalKind::terminate(),
                () = &mut give_up => SignalKind::interrupt(),
            };
            if received.is_some() {
                let result = Err(Error::new("stopped before the output was written"));
                return RunOutcome { result, signal: received };
            }
            received = Some(kind.as_raw_value() as u8);
            give_up.as_mut().reset((Instant::now() + STOP_TIMEOUT).into());
            stopped.cancel();
            self.session.stop();
        }
    }

    async fn work(&self, scripts: Vec<Script>, stopped: &CancellationToken) -> Result<()> {
        let Some(server) = &self.server else { return self.print_all(scripts).await };
        let serving = async {
            server.open().await?;
            tracing::info!("PostgreSQL clients can connect to {}", server.address());
            stopped.cancelled().await;
            Ok(())
        };
        let outcome = tokio::try_join!(self.print_all(scripts), serving);
        server.stop().await;
        outcome.map(drop)
    }

    async fn print_all(&self, scripts: Vec<Script>) -> Result<()> {
        let mut run = self.session.run(scripts);
        let mut printers = JoinSet::new();
        let mut outcome = Ok(());
        let mut number = 0;
        let mut was_streaming = false;
        loop {
            let next = tokio::select! {
                next = run.next() => next,
                Some(printed) = printers.join_next() => {
                    check_printed(printed?)?;
                    continue;
                }
            };
            // Only queries that stream together print together.
            let is_streaming = matches!(&next, Some(Ok(rows)) if rows.kind() != ResultKind::Bounded);
            while !(was_streaming && is_streaming)
                && let Some(printed) = printers.join_next().await
            {
                check_printed(printed?)?;
            }
            match next {
                Some(Ok(rows)) => {
                    let screen = self.screen.clone();
                    let format = self.format;
                    let runtime = Handle::current();
                    printers.spawn_blocking(move || {
                        Printer { rows, screen: &screen, runtime: &runtime, number }.print(format)
                    });
                    number += 1;
                    was_streaming = is_streaming;
                }
                Some(Err(error)) => outcome = Err(error),
                None => return outcome,
            }
        }
    }
}

/// A closed pipe has quietly ended its query. Any other failure to print fails the run.
fn check_printed(printed: Result<(), Stop>) -> Result<()> {
    match printed {
        Err(Stop::Output(error)) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(failed_to("print the result")(error))
        }
        _ => Ok(()),
    }
}
