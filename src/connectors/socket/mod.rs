//! TCP feeds.

mod source;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;

use crate::connectors::{Capabilities, Connector, Declared, ExternalTable, SourceContext, TableSpec};
use crate::{Error, Result};

/// Which end of a connection weir is, and the connector for that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SocketConnector {
    /// `tcp://`: weir connects to one feed.
    Client,
    /// `tcp-listen://`: weir accepts any number of senders.
    Listener,
}

impl Connector for SocketConnector {
    fn schemes(&self) -> &[&str] {
        match self {
            Self::Client => &["tcp"],
            Self::Listener => &["tcp-listen"],
        }
    }

    fn table(&self, spec: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        let url = spec.url;
        let Ok(address) = weir_replay::full_address(spec.after_scheme().trim_end_matches('/')) else {
            let error = Error::new(format!("`{url}` has no port"));
            return Err(error.with_help("write it like tcp://localhost:7777").at_word(url));
        };
        if spec.declared == Some(Declared::Table) {
            return Err(Error::new("a socket cannot be a table").with_help("write CREATE STREAM").at_word(url));
        }
        Ok(Arc::new(Socket { role: *self, address }))
    }
}

struct Socket {
    role: SocketConnector,
    /// `host:port`
    address: String,
}

impl fmt::Display for Socket {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}://{}", self.role.schemes()[0], self.address)
    }
}

#[async_trait]
impl ExternalTable for Socket {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            is_unbounded: true,
            is_exclusive: self.role == SocketConnector::Listener,
            ..Capabilities::default()
        }
    }

    async fn stream(&self, context: SourceContext) -> Result<()> {
        match self.role {
            SocketConnector::Client => source::connect(self.address.clone(), context.output).await,
            SocketConnector::Listener => source::listen(self.address.clone(), context.output).await,
        }
    }
}
