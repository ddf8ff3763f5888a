//! A PostgreSQL URL, its options and the `PG…` variables, read as libpq reads them, so that a password goes to the server
//! that `psql` would send it to.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use tokio_postgres::Config;
use tokio_postgres::config::SslMode;

use super::tls::{Roots, Verification};
use super::{PostgresError, TIMEOUT};
use crate::connectors::remote::Address;
use crate::{Error, Result};

/// The variable for each setting that neither the URL nor an option gives.
const VARIABLES: [(&str, &str); 11] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("options", "PGOPTIONS"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
];

const SSL_MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

type Settings = BTreeMap<String, String>;

/// `variable` looks into the environment.
pub fn configuration(
    address: &Address,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<(Config, Verification), PostgresError> {
    let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
    let mut settings = from_url(&address.url).ok_or_else(|| {
        Error::new(format!("`{address}` is no address"))
            .with_help("write it like postgres://user:password@host:5432/database, with the password percent-encoded")
    })?;
    settings.extend(address.settings.iter().cloned());
    if variable("PGSERVICE").is_some() && !["host", "port", "dbname"].iter().all(|name| settings.contains_key(*name)) {
        return Err(Error::new("PGSERVICE is set, and weir reads no service file")
            .with_help("give the host, the port and the database in the URL, or unset PGSERVICE")
            .into());
    }
    for (name, variable_name) in VARIABLES {
        if let Some(value) = variable(variable_name) {
            settings.entry(name.to_owned()).or_insert(value);
        }
    }
    if !settings.contains_key("host") && !settings.contains_key("hostaddr") {
        return Err(Error::new(format!("`{address}` names no host")).with_help("add one, or set PGHOST").into());
    }
    let default_roots = variable("HOME").map(|home| PathBuf::from(home).join(".postgresql/root.crt"));
    let (mode, verification) =
        tls(settings.remove("sslmode"), settings.remove("sslrootcert"), default_roots.filter(|path| path.exists()))?;
    let pair =
        |(name, value): (&String, &String)| format!("{name}='{}' ", value.replace('\\', "\\\\").replace('\'', "\\'"));
    let mut config: Config = settings.iter().map(pair).collect::<String>().parse()?;
    config.ssl_mode(mode).application_name("weir").connect_timeout(TIMEOUT).keepalives_idle(Duration::from_secs(30));
    Ok((config, verification))
}

/// `postgres://USER:PASSWORD@HOST:PORT,HOST:PORT/DATABASE?NAME=VALUE&…`, in which every part may be left out.
///
/// `tokio_postgres` has a parser too, which takes a missing port for 5432 and knows few of the values of `sslmode`.
fn from_url(url: &str) -> Option<Settings> {
    let (_, rest) = url.split_once("://")?;
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (login, servers) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let mut hosts = Vec::new();
    let mut ports = Vec::new();
    for server in servers.split(',') {
        let (host, port) = server.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).unwrap_or((server, ""));
        if !port.is_empty() {
            port.parse::<u16>().ok()?;
        }
        hosts.push(host.trim_start_matches('[').trim_end_matches(']'));
        ports.push(port);
    }
    let hosts = hosts.join(",");
    let ports = ports.join(",");
    let parts = [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)];
    let pairs = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('='));
    let mut settings = Settings::new();
    for pair in parts.into_iter().map(Some).chain(pairs) {
        let (name, value) = pair?;
        if !value.is_empty() {
            let value = percent_encoding::percent_decode_str(value).decode_utf8().ok()?;
            settings.insert(name.to_owned(), value.into_owned());
        }
    }
    Some(settings)
}

/// From `sslmode` and `sslrootcert`. `default_roots` is `~/.postgresql/root.crt`, if there is such a file.
fn tls(mode: Option<String>, roots: Option<String>, default_roots: Option<PathBuf>) -> Result<(SslMode, Verification)> {
    let roots = match roots {
        Some(path) if path == "system" => Some(Roots::System),
        Some(path) => Some(Roots::File(path.into())),
        None => default_roots.map(Roots::File),
    };
    let default_mode = if roots == Some(Roots::System) { "verify-full" } else { "prefer" };
    Ok(match (mode.as_deref().unwrap_or(default_mode), roots) {
        (unknown, _) if !SSL_MODES.contains(&unknown) => return Err(Error::unknown("`sslmode`", unknown, SSL_MODES)),
        ("verify-full", roots) => (SslMode::Require, Verification::IssuerAndName(roots.unwrap_or(Roots::System))),
        (weak @ "verify-ca", None) | (weak, Some(Roots::System)) => {
            return Err(Error::new(format!(
                "`sslmode={weak}` is too weak for the system's trusted certificates, since anyone can have one issued"
            ))
            .with_help("use `sslmode=verify-full`, or name the certificate of your own CA with `sslrootcert`"));
        }
        ("require" | "verify-ca", Some(Roots::File(path))) => (SslMode::Require, Verification::Issuer(path)),
        ("require", None) => (SslMode::Require, Verification::Nothing),
        ("disable", _) => (SslMode::Disable, Verification::Nothing),
        _ => (SslMode::Prefer, Verification::Nothing),
    })
}
