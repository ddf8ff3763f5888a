//! The connectors of a session, by scheme.

use std::fmt;
use std::sync::Arc;

use super::connector::TABLE_OPTION;
use super::stdin::StdinConnector;
use super::{Connector, Location, SinkId, TableSpec, TwoPhaseSink, built_in, secrets};
use crate::secret::{is_secret, remember};
use crate::{Error, Result};

/// The scheme of a location that has none.
const DEFAULT_SCHEME: &str = "file";

/// The connectors that a session can use. By default they are the built-in ones.
#[derive(Clone)]
pub struct Connectors(Vec<Arc<dyn Connector>>);

impl Default for Connectors {
    fn default() -> Self {
        secrets::declare_built_in();
        Self(built_in())
    }
}

impl fmt::Debug for Connectors {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.0.iter().flat_map(|connector| connector.schemes())).finish()
    }
}

impl Connectors {
    /// Adds a connector. Fails if another has one of its schemes.
    pub fn register(&mut self, connector: impl Connector) -> Result<()> {
        if let Some(scheme) = connector.schemes().iter().find(|scheme| self.find(scheme).is_some()) {
            return Err(Error::new(format!("`{scheme}://` has a connector already")).with_help("choose another scheme"));
        }
        secrets::declare_registered(&connector)?;
        self.0.push(Arc::new(connector));
        Ok(())
    }

    /// Whether `name` is an option of any connector.
    pub(crate) fn has_option(&self, name: &str) -> bool {
        self.0.iter().any(|connector| takes_option(connector.as_ref(), name))
    }

    /// The table at a location that is only named, with no options.
    pub(crate) fn locate(&self, url: &str) -> Result<Location> {
        self.open(&TableSpec::of_url(url))
    }

    /// The table that `spec` declares. Fails if one of its options is for another connector.
    pub(crate) fn open(&self, spec: &TableSpec) -> Result<Location> {
        let connector = self.connector_for(spec.url).map_err(|error| error.at_word(spec.url))?;
        for (name, value) in spec.options {
            if is_secret(name) {
                remember(value);
            }
        }
        let location = Location::new(connector.table(spec)?, spec);
        match spec.options.iter().find(|(name, _)| !takes_option(connector, name)) {
            None => Ok(location),
            Some((name, _)) if name == TABLE_OPTION => {
                Err(Error::new(format!("`{name}` is an option of databases")).at_word(name))
            }
            Some((name, _)) => Err(Error::new(format!("`{name}` is no option of {location}")).at_word(name)),
        }
    }

    /// The sink that a checkpoint knows by this `id`, if a connector can reach it with no declaration.
    pub(crate) fn reopen_sink(&self, id: &SinkId) -> Option<Box<dyn TwoPhaseSink>> {
        self.0.iter().find_map(|connector| connector.reopen_sink(id))
    }

    fn connector_for(&self, url: &str) -> Result<&dyn Connector> {
        if url.is_empty() {
            return Err(Error::new("the location is empty"));
        }
        if url == "-" {
            return Ok(&StdinConnector);
        }
        let scheme = url.split_once("://").map_or(DEFAULT_SCHEME, |(scheme, _)| scheme);
        self.find(scheme).ok_or_else(|| self.unknown_scheme(scheme))
    }

    fn find(&self, scheme: &str) -> Option<&dyn Connector> {
        self.0.iter().map(Arc::as_ref).find(|connector| connector.schemes().contains(&scheme))
    }

    fn unknown_scheme(&self, scheme: &str) -> Error {
        let schemes = self.0.iter().filter_map(|connector| connector.schemes().first());
        let mut known: Vec<_> = schemes.filter(|it| **it != DEFAULT_SCHEME).map(|it| format!("{it}://")).collect();
        let last = known.pop().unwrap_or_default();
        Error::new(format!("weir cannot reach `{scheme}://` locations"))
            .with_help(format!("use a path, `-`, {} or {last}", known.join(", ")))
    }
}

fn takes_option(connector: &dyn Connector, name: &str) -> bool {
    connector.options().iter().any(|own| if own.ends_with('.') { name.starts_with(own) } else { name == *own })
}
