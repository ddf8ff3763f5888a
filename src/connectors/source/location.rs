//! Where a table or stream is.

use std::path::Path;

use super::FileEntry;
use crate::connectors::file::listing::{is_glob, list_present, list_visible};
use crate::connectors::object_store::source as objects;
use crate::connectors::postgres::client::Database;
use crate::connectors::remote::{Address, missing_feature};
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    /// A file, a directory or a glob.
    Files(String),
    /// The same in an object store, or one file on a web server.
    Objects(Address),
    Stdin,
    /// `host:port` to connect to.
    Connect(String),
    /// `host:port` to accept senders on.
    Listen(String),
    Kafka(Address),
    Sqlite {
        path: String,
        table: String,
    },
    Postgres(Database),
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Files(path) => write!(f, "{path}"),
            Self::Objects(address) | Self::Kafka(address) => write!(f, "{address}"),
            Self::Stdin => write!(f, "standard input"),
            Self::Connect(address) => write!(f, "tcp://{address}"),
            Self::Listen(address) => write!(f, "tcp-listen://{address}"),
            Self::Sqlite { path, table } => write!(f, "sqlite://{path}, table {table}"),
            Self::Postgres(database) => write!(f, "{database}"),
        }
    }
}

impl Location {
    pub fn parse(text: &str) -> Result<Self> {
        let address = |address: &str| {
            let lack = |_| Error::new(format!("`{text}` has no port")).with_help("write it like tcp://localhost:7777");
            weir_replay::full_address(address.trim_end_matches('/')).map_err(lack)
        };
        let location = match text.split_once("://") {
            None if text == "-" => Ok(Self::Stdin),
            None if text.is_empty() => Err(Error::new("the location is empty")),
            None => Ok(Self::Files(text.to_owned())),
            Some(("file", path)) => Ok(Self::Files(path.to_owned())),
            Some(("sqlite", path)) => Ok(Self::Sqlite { path: path.to_owned(), table: String::new() }),
            Some(("postgres" | "postgresql", _)) => Ok(Self::Postgres(Database { address: Address::new(text), table: String::new() })),
            Some(("s3" | "s3a" | "gs" | "az" | "abfs" | "abfss" | "wasb" | "wasbs" | "http" | "https", _)) => Ok(Self::Objects(Address::new(text))),
            Some(("kafka", _)) if cfg!(feature = "kafka") => Ok(Self::Kafka(Address::new(text))),
            Some(("kafka", _)) => Err(missing_feature("kafka")),
            Some(("tcp", rest)) => address(rest).map(Self::Connect),
            Some(("tcp-listen", rest)) => address(rest).map(Self::Listen),
            Some((scheme, _)) => Err(Error::new(format!("weir cannot reach `{scheme}://` locations"))
                .with_help("use a path, `-`, tcp://, tcp-listen://, kafka://, s3://, gs://, az://, https://, sqlite:// or postgres://")),
        };
        location.map_err(|error| error.at_word(text))
    }

    /// How its server is reached.
    pub fn address_mut(&mut self) -> Option<&mut Address> {
        match self {
            Self::Objects(address) | Self::Kafka(address) | Self::Postgres(Database { address, .. }) => Some(address),
            _ => None,
        }
    }

    /// Whether it is a directory, or is to be one.
    pub fn is_directory(&self) -> bool {
        match self {
            Self::Files(path) => path.ends_with('/') || Path::new(path).is_dir(),
            Self::Objects(address) => address.family() != "http" && address.to_string().ends_with('/'),
            _ => false,
        }
    }

    /// Whether it may stand for more files than one.
    pub fn is_several(&self) -> bool {
        self.is_directory() || (self.has_files() && is_glob(&self.to_string()))
    }

    /// Whether it stands for files that can be read again.
    pub fn has_files(&self) -> bool {
        matches!(self, Self::Objects(_)) || matches!(self, Self::Files(path) if !is_pipe(path))
    }

    /// Whether it is a stream, whatever it is declared as.
    pub fn is_feed(&self) -> bool {
        matches!(self, Self::Connect(_) | Self::Listen(_) | Self::Kafka(_))
    }

    pub fn is_database(&self) -> bool {
        matches!(self, Self::Sqlite { .. } | Self::Postgres(_))
    }

    /// Its files as they are now, by name. For objects, this blocks.
    pub fn present_files(&self) -> Result<Vec<FileEntry>> {
        match self {
            Self::Files(pattern) => list_present(pattern),
            Self::Objects(address) => objects::list(address),
            _ => Ok(Vec::new()),
        }
    }

    /// The files below a local `directory` as a writer sees them: also those that another program's log leaves out.
    pub fn visible_files(directory: &Path) -> Result<Vec<FileEntry>> {
        list_visible(&directory.to_string_lossy())
    }

    /// Its present files, where a missing path, or a glob with no match, is an error.
    pub fn files(&self) -> Result<Vec<FileEntry>> {
        let (files, name) = (self.present_files()?, self.to_string());
        if !files.is_empty() || Path::new(&name).is_dir() {
            return Ok(files);
        }
        let error = Error::new(format!("no file matches `{name}`")).at_word(&name);
        Err(match self {
            Self::Files(path) if Path::new(path).is_relative() => error.with_help(format!(
                "relative paths start at {}",
                std::env::current_dir().unwrap_or_default().display()
            )),
            _ => error,
        })
    }
}

/// Whether `path` is a named pipe or a device, which can be read only once.
pub fn is_pipe(path: impl AsRef<Path>) -> bool {
    path.as_ref().metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}
