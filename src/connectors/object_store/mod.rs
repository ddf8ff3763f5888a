//! Files in S3, Google Cloud Storage and Azure Blob Storage.

pub mod credentials;
pub mod download;
pub mod settings;
pub mod sink;
pub mod source;
pub mod store;
pub mod transport;
pub mod upload;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;

use self::source::{Listing, Remote};
use crate::connectors::file::FileSet;
use crate::connectors::file::entry::FileEntry;
use crate::connectors::remote::{Address, Store, UrlStyle};
use crate::connectors::sink::{BatchSink, Replace, SinkTable, TwoPhaseSink};
use crate::connectors::{Capabilities, Connector, Connectors, ExternalTable, SecretRule, SourceContext, TableSpec};
use crate::{Error, Result};

/// Hadoop's settings, as in `fs.s3a.secret.key`, which Hive's and Spark's DDL may have.
const HADOOP_OPTIONS: SecretRule = SecretRule::OptionPrefix("fs.");

/// S3's secret key, written without its prefix.
const BARE_SECRET_KEY: SecretRule = SecretRule::Pattern {
    sign: "secret_access_key",
    regex: r#"\bsecret_access_key['"`]?\s*=?\s*(?:'((?:[^'\\]|\\.|'')+)|"([^"]+))"#,
};

/// A kind of object store, and its connector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloud {
    S3,
    Gcs,
    Azure,
}

impl Cloud {
    /// The kind of the store at `address`.
    pub fn of(address: &Address) -> Result<Self> {
        let has_scheme = |cloud: &Self| cloud.schemes().contains(&address.scheme());
        let found = [Self::S3, Self::Gcs, Self::Azure].into_iter().find(has_scheme);
        found.ok_or_else(|| Error::new(format!("{address} is in no object store")))
    }

    /// What the names of its options start with.
    pub fn option_prefix(self) -> &'static str {
        match self {
            Self::S3 => "s3.",
            Self::Gcs => "gcs.",
            Self::Azure => "azure.",
        }
    }
}

impl Connector for Cloud {
    fn schemes(&self) -> &[&str] {
        match self {
            Self::S3 => &["s3", "s3a"],
            Self::Gcs => &["gs"],
            Self::Azure => &["az", "abfs", "abfss", "wasb", "wasbs"],
        }
    }

    fn options(&self) -> &[&str] {
        match self {
            Self::S3 => &["s3.", "instance_credentials"],
            Self::Gcs => &["gcs.", "instance_credentials"],
            Self::Azure => &["azure.", "instance_credentials"],
        }
    }

    fn secret_rules(&self) -> &[SecretRule] {
        match self {
            Self::S3 => &[SecretRule::OptionPrefix("s3."), HADOOP_OPTIONS, BARE_SECRET_KEY],
            Self::Gcs => {
                &[SecretRule::OptionPrefix("gcs."), HADOOP_OPTIONS, SecretRule::PathOption("application_credentials")]
            }
            Self::Azure => &[SecretRule::OptionPrefix("azure."), HADOOP_OPTIONS],
        }
    }

    fn table(&self, spec: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        let address = Address::new(spec.url, UrlStyle::ObjectKey).with_options(spec.options, self.option_prefix());
        Ok(Arc::new(ObjectTable { address }))
    }
}

/// The address of one of weir's own directories, such as a warehouse, if it is in an object store.
pub fn address_of(directory: &Path) -> Result<Option<Address>> {
    let location = Connectors::default().locate(&directory.to_string_lossy())?;
    if location.is_local() {
        return Ok(None);
    }
    match location.downcast::<ObjectTable>() {
        Some(table) => Ok(Some(table.address.clone())),
        None => Err(Error::new(format!("weir cannot keep files at {location}"))
            .with_help("name a directory, or a prefix in an object store")),
    }
}

/// Whether `name` is a URL, and no path.
pub fn is_url(name: &Path) -> bool {
    name.to_string_lossy().contains("://")
}

/// The place in an object store that has this `name`, unless that is a path.
pub fn store_at(name: &Path) -> Result<Option<Store>> {
    if !is_url(name) {
        return Ok(None);
    }
    let address = address_of(name)?.ok_or_else(|| Error::new("a directory is named by its path, and by no URL"))?;
    address.store().map(Some)
}

/// Removes weir's files from the `directory` of a managed table, which is on a disk or in an object store.
pub fn remove_table_files(directory: &Path) -> Result<()> {
    match address_of(directory)? {
        Some(address) => sink::remove_own_files(&address),
        None => crate::connectors::file::sink::journal::remove_own_files(directory),
    }
}

/// An object, a prefix or a glob.
pub struct ObjectTable {
    pub address: Address,
}

impl fmt::Display for ObjectTable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.address)
    }
}

#[async_trait]
impl ExternalTable for ObjectTable {
    fn capabilities(&self) -> Capabilities {
        Capabilities { can_replay: true, takes_start: true, ..Capabilities::default() }
    }

    async fn stream(&self, context: SourceContext) -> Result<()> {
        let remote = Remote { address: self.address.clone(), list: source::list, may_grow: false };
        source::watch(remote, context).await
    }

    fn file_set(&self) -> Option<&dyn FileSet> {
        Some(self)
    }

    fn batch_sink(&self, table: &SinkTable, replace: Replace) -> Result<Box<dyn BatchSink>> {
        sink::batch_sink(&self.address, table, replace)
    }

    fn stream_sink(&self, table: &SinkTable) -> Result<Box<dyn TwoPhaseSink>> {
        sink::stream_sink(&self.address, table)
    }
}

impl FileSet for ObjectTable {
    fn is_local(&self) -> bool {
        false
    }

    fn is_directory(&self) -> bool {
        self.address.url.ends_with('/')
    }

    fn list(&self) -> Result<Vec<FileEntry>> {
        source::list(&self.address, Listing::Table)
    }

    fn snapshot(&self) -> Result<Vec<FileEntry>> {
        if self.is_directory() {
            sink::try_to_recover(&self.address)?;
        }
        self.list()
    }

    fn executor_options(&self) -> Option<Vec<(String, String)>> {
        Some(self.address.whereabouts())
    }
}
