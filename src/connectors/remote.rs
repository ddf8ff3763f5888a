//! Connections to servers, for sources and sinks alike.
//!
//! They run on threads of their own, so that blocking code may wait for them and decoding never starves them.

use std::fmt;
use std::sync::LazyLock;

pub use crate::connectors::object_store::download::{Download, Object, Transfers, is_gone};
pub use crate::connectors::object_store::store::{Store, folders_of};
use futures::FutureExt;
use futures::future::RemoteHandle;
use tokio::runtime::{Builder, Runtime};

use crate::secret::{hide_secrets, is_secret, remember};
use crate::{Error, Result};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2).min(8));
    Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name("weir-network")
        .enable_all()
        .build()
        .expect("threads can be started")
});

/// Starts `work`, which stops if the result is dropped.
pub fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> RemoteHandle<T> {
    let (task, handle) = work.remote_handle();
    RUNTIME.spawn(task);
    handle
}

/// Blocks until `work` is done.
pub fn wait<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    futures::executor::block_on(spawn(work))
}

/// Which parts of a URL are left out where it is shown.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum UrlStyle {
    /// The password and the query, so that it names the same thing when those change.
    Server,
    /// The user too, which may be a token.
    Web,
    /// Only what looks like a secret, since the rest is an object's key, in which `?` is a wildcard.
    ObjectKey,
}

/// A URL, and the options for reaching it. Both may hold secrets, which it never shows.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    pub url: String,
    /// The options for the client's library, by the names that it has for them.
    pub settings: Vec<(String, String)>,
    style: UrlStyle,
}

impl Address {
    pub fn new(url: &str, style: UrlStyle) -> Self {
        Self { url: url.to_owned(), settings: Vec::new(), style }
    }

    /// Takes a table's `options` as settings, each without its `prefix`.
    pub fn with_options(mut self, options: &[(String, String)], prefix: &str) -> Self {
        for (name, value) in options {
            self.set(name.strip_prefix(prefix).unwrap_or(name), value);
        }
        self
    }

    /// Another URL that is reached in the same way.
    pub fn with_url(&self, url: String) -> Self {
        Self { url, ..self.clone() }
    }

    pub fn set(&mut self, name: &str, value: &str) {
        if is_secret(name) {
            remember(value);
        }
        self.settings.push((name.to_owned(), value.to_owned()));
    }

    pub fn scheme(&self) -> &str {
        self.url.split_once("://").map_or("", |(scheme, _)| scheme)
    }

    pub fn parsed(&self) -> Result<url::Url> {
        url::Url::parse(&self.url).map_err(|error| Error::new(format!("`{self}` is no address: {error}")))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.style != UrlStyle::ObjectKey
            && let Ok(mut url) = url::Url::parse(&self.url)
        {
            // These fail only for a URL that cannot have a user.
            let _ = url.set_password(None);
            if self.style == UrlStyle::Web {
                let _ = url.set_username("");
            }
            url.set_query(None);
            return write!(f, "{url}");
        }
        write!(f, "{}", hide_secrets(&self.url))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self}")
    }
}

/// The error for what this build of weir was made without.
pub fn missing_feature(feature: &str) -> Error {
    Error::new(format!("this weir was built without its `{feature}` feature"))
        .with_help(format!("in weir's source, run: cargo install --locked --path . --features {feature}"))
}

/// An error with all its causes, which libraries leave out of their own text.
pub fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string);
    causes
        .reduce(|text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") })
        .unwrap_or_default()
}

/// What TLS is made with, for clients and servers.
#[expect(deprecated, reason = "its successor needs more than a C compiler, and `object_store` brings this one")]
pub fn cryptography() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
