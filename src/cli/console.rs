//! A session whose results go to standard output, with its signals and its dashboard.

use std::io;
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
const GRACE: Duration = Duration::from_secs(10);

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

impl Console {
    pub fn open(mut options: Options, output: &Output, credentials: Credentials) -> Result<Self> {
        let screen = Arc::new(Screen::new());
        report::show_notices(screen.clone());
        let by_default = if io::IsTerminal::is_terminal(&io::stdout()) { Format::Table } else { Format::Csv };
        let (format, board) = (output.format.unwrap_or(by_default), Board::default());
        options.show_open_rows = format == Format::Table && screen.is_live();
        if output.ui.is_some() {
            Dashboard::record_metrics();
            options.board = Some(board.clone());
        }
        let (runtime, session) = (runtime(&options)?, Session::new(options)?);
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
        let stopped = CancellationToken::new();
        let (work, mut frames) = (self.work(scripts, &stopped), tokio::time::interval(FRAME));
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
