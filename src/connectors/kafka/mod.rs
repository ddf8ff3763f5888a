//! Kafka topics. A build without the feature `kafka` has only the connector, which says so.

#[cfg(feature = "kafka")]
pub mod client;
#[cfg(feature = "kafka")]
pub mod sink;
#[cfg(feature = "kafka")]
mod source;
#[cfg(feature = "kafka")]
pub mod table;

use std::sync::Arc;

use crate::Result;
use crate::connectors::{Connector, ExternalTable, SecretRule, TableSpec};

/// What the names of the options for librdkafka start with.
const OPTION_PREFIX: &str = "kafka.";

/// A private key, as in `ssl.key.pem`.
const PRIVATE_KEY: SecretRule = SecretRule::Pattern {
    sign: "key.pem",
    regex: r#"\.[\w.]*?key\.pem['"`]?\s*=?\s*(?:'((?:[^'\\]|\\.|'')+)|"([^"]+))"#,
};

pub struct KafkaConnector;

impl Connector for KafkaConnector {
    fn schemes(&self) -> &[&str] {
        &["kafka"]
    }

    fn options(&self) -> &[&str] {
        &[OPTION_PREFIX]
    }

    fn secret_rules(&self) -> &[SecretRule] {
        &[SecretRule::OptionPrefix(OPTION_PREFIX), PRIVATE_KEY]
    }

    #[cfg(feature = "kafka")]
    fn table(&self, spec: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        Ok(Arc::new(table::Topic::new(spec)))
    }

    #[cfg(not(feature = "kafka"))]
    fn table(&self, spec: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        Err(crate::connectors::remote::missing_feature("kafka").at_word(spec.url))
    }
}
