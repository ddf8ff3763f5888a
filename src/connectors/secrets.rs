//! Tells the process what connectors know of their secrets.

use std::borrow::Cow;
use std::sync::Once;

use super::{Connector, built_in};
use crate::secret::{self, declare_rule, declare_secret_option, watch_option};
use crate::{Error, Result};

/// `text` with a star for each byte of each password or key in it. It needs no session.
pub fn hide_secrets(text: &str) -> Cow<'_, str> {
    declare_built_in();
    secret::hide_secrets(text)
}

/// Declares the secrets of the built-in connectors, the first time that it is called.
pub(super) fn declare_built_in() {
    static DECLARED: Once = Once::new();
    DECLARED.call_once(|| {
        for connector in built_in() {
            declare(connector.as_ref());
        }
    });
}

/// Declares the secrets of a program's own connector. All its options are watched, so it needs no rule for those.
pub(super) fn declare_registered(connector: &dyn Connector) -> Result<()> {
    for rule in connector.secret_rules() {
        rule.check().map_err(|error| Error::new(format!("a connector's rule for secrets is not valid: {error}")))?;
    }
    declare(connector);
    for name in connector.options() {
        watch_option(name);
    }
    Ok(())
}

fn declare(connector: &dyn Connector) {
    for name in connector.secret_options() {
        declare_secret_option(name);
        watch_option(name);
    }
    for &rule in connector.secret_rules() {
        declare_rule(rule);
    }
}
