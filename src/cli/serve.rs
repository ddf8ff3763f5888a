//! `weir serve`, and the dashboard of `--ui`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use weir::{Logins, Result, Server, Session};
use weir_replay::full_address;

use super::console::{Console, Credentials};
use super::run;

pub const DASHBOARD: &str = "127.0.0.1:4040";

#[derive(clap::Args)]
#[group(skip)]
pub struct ServeArgs {
    #[command(flatten)]
    run: run::RunArgs,
    /// Where PostgreSQL clients connect; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:5433", value_parser = full_address)]
    postgres: String,
    /// Have those clients use TLS, with this chain of certificates, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The private key of that certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The longest that a role's statement may take, such as 5min; 0 for no limit [default: 1min]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    role_timeout: Option<Duration>,
}

/// The process's arguments, with an address after `--ui` joined to it. Anything else there is not its value.
pub fn arguments() -> Vec<OsString> {
    let mut arguments = Vec::<OsString>::new();
    for argument in std::env::args_os() {
        if let Some(last) = arguments.last_mut()
            && *last == "--ui"
            && argument.to_str().is_some_and(|text| full_address(text).is_ok())
        {
            last.extend(["=".into(), argument]);
        } else {
            arguments.push(argument);
        }
    }
    arguments
}

pub fn logins(session: &Session) -> Result<Logins> {
    Logins::new(session, std::env::var("WEIR_ADMIN_PASSWORD").ok().as_deref())
}

pub fn command(ServeArgs { run, postgres, tls_cert, tls_key, role_timeout }: ServeArgs) -> Result<ExitCode> {
    let (scripts, mut options) = run.read()?;
    options.warehouse.get_or_insert(".weir/warehouse".into());
    let mut output = run.output.clone();
    output.ui.get_or_insert(DASHBOARD.to_owned());
    let mut console = Console::open(options, &output, Credentials::Login)?;
    if std::env::var("WEIR_ADMIN_PASSWORD").unwrap_or_default().is_empty() {
        tracing::info!("admin cannot log in, since WEIR_ADMIN_PASSWORD is not set");
    }
    let logins = logins(&console.session)?;
    let tls = tls_cert.as_deref().zip(tls_key.as_deref());
    let server = console.runtime.block_on(async { Server::bind(&postgres, logins, tls) })?;
    if let Some(timeout) = role_timeout {
        server.set_role_timeout((!timeout.is_zero()).then_some(timeout));
    }
    console.server = Some(server);
    console.run_to_exit(scripts, run.summary.as_deref())
}
