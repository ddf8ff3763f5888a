//! One file on a web server. It is downloaded and followed as an object in a store is.

pub mod client;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;

use crate::connectors::file::FileSet;
use crate::connectors::file::entry::FileEntry;
use crate::connectors::object_store::source::{Listing, Remote, watch};
use crate::connectors::remote::{Address, UrlStyle};
use crate::connectors::{Capabilities, Connector, ExternalTable, SecretRule, SourceContext, TableSpec};
use crate::{Error, Result};

/// A user with no password, which is a token.
const USER_TOKEN: SecretRule = SecretRule::Pattern { sign: "@", regex: r#"\bhttps?://([^\s:/@'"]+)@"# };

/// `code` is Azure's name for the key of a function. It is also an everyday parameter, so only a long one counts.
const FUNCTION_KEY: SecretRule = SecretRule::Pattern { sign: "code=", regex: r#"[?&]code=([^\s&'"`]{24,})"# };

pub struct HttpConnector;

impl Connector for HttpConnector {
    fn schemes(&self) -> &[&str] {
        &["https", "http"]
    }

    fn secret_rules(&self) -> &[SecretRule] {
        &[USER_TOKEN, FUNCTION_KEY]
    }

    fn table(&self, spec: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        Ok(Arc::new(WebFile { address: Address::new(spec.url, UrlStyle::Web) }))
    }
}

struct WebFile {
    address: Address,
}

impl fmt::Display for WebFile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.address)
    }
}

#[async_trait]
impl ExternalTable for WebFile {
    fn capabilities(&self) -> Capabilities {
        Capabilities { can_replay: true, takes_start: true, ..Capabilities::default() }
    }

    async fn stream(&self, context: SourceContext) -> Result<()> {
        watch(Remote { address: self.address.clone(), list, may_grow: true }, context).await
    }

    fn file_set(&self) -> Option<&dyn FileSet> {
        Some(self)
    }
}

impl FileSet for WebFile {
    fn is_local(&self) -> bool {
        false
    }

    fn is_directory(&self) -> bool {
        false
    }

    fn list(&self) -> Result<Vec<FileEntry>> {
        list(&self.address, Listing::Table)
    }

    fn lists_by_downloading(&self) -> bool {
        true
    }

    fn executor_options(&self) -> Option<Vec<(String, String)>> {
        None
    }
}

/// The file at `address`, if the server has one.
fn list(address: &Address, purpose: Listing) -> Result<Vec<FileEntry>> {
    let found = address.web_file(purpose != Listing::Table);
    let found = found.map_err(|error| Error::io(format_args!("read {address}"), error))?;
    Ok(found.into_iter().map(FileEntry::of_object).collect())
}
