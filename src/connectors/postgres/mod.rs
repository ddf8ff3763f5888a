//! Tables of PostgreSQL.

pub mod client;
mod pushdown;
pub mod sink;
mod source;

use std::sync::Arc;

use datafusion::arrow::datatypes::Field;

use self::client::Database;
use self::pushdown::{copy_statement, has_own_order, postgres_type};
use self::source::CopyScan;
use crate::Result;
use crate::connectors::OWN_ORDER_KEY;
use crate::connectors::connector::TABLE_OPTION;
use crate::connectors::remote::{Address, UrlStyle};
use crate::connectors::sink::{BatchSink, Replace, SinkTable, TwoPhaseSink};
use crate::connectors::{
    Capabilities, Connector, ExternalTable, Payload, ScanRequest, SecretRule, TableScan, TableSpec,
};

/// What the names of the options for the connection start with.
const OPTION_PREFIX: &str = "postgres.";

/// The password in a URL. Unlike in other URLs, the user may have an `@`, and the password a `"`.
const URL_PASSWORD: SecretRule = SecretRule::Pattern {
    sign: "postgres",
    regex: r#"\bpostgres(?:ql)?://[^\s:/'"]*:(?:\$\{env:[^}]*\}@|\d{1,5}(?:[/?]|\s|'|$)|((?:[^'\n]|'')+)@)"#,
};

pub struct PostgresConnector;

impl Connector for PostgresConnector {
    fn schemes(&self) -> &[&str] {
        &["postgres", "postgresql"]
    }

    fn options(&self) -> &[&str] {
        &[TABLE_OPTION, OPTION_PREFIX]
    }

    fn secret_rules(&self) -> &[SecretRule] {
        &[SecretRule::OptionPrefix(OPTION_PREFIX), SecretRule::PathOption("sslkey"), URL_PASSWORD]
    }

    fn table(&self, spec: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        let table = spec.database_table()?;
        let settings: Vec<_> = spec.options.iter().filter(|(name, _)| name != TABLE_OPTION).cloned().collect();
        let address = Address::new(spec.url, UrlStyle::Server).with_options(&settings, OPTION_PREFIX);
        Ok(Arc::new(Database { address, table }))
    }
}

impl ExternalTable for Database {
    fn capabilities(&self) -> Capabilities {
        Capabilities { payload: Payload::CsvRows, takes_filters: true, ..Capabilities::default() }
    }

    fn columns(&self, zone: &Arc<str>) -> Result<Vec<Field>> {
        let field = |(name, kind): (String, String)| {
            let mut field = Field::new(name, postgres_type(&kind, zone).0, true);
            if has_own_order(&kind) {
                field.metadata_mut().insert(OWN_ORDER_KEY.to_owned(), kind);
            }
            field
        };
        Ok(self.stored_columns()?.into_iter().map(field).collect())
    }

    fn scan(&self, request: &ScanRequest) -> Result<Box<dyn TableScan>> {
        let statement = copy_statement(request, self, &self.stored_columns()?)?;
        Ok(Box::new(CopyScan { database: self.clone(), statement }))
    }

    fn batch_sink(&self, table: &SinkTable, replace: Replace) -> Result<Box<dyn BatchSink>> {
        Ok(sink::batch_sink(self, table, &replace))
    }

    fn stream_sink(&self, _: &SinkTable) -> Result<Box<dyn TwoPhaseSink>> {
        Ok(sink::stream_sink(self))
    }
}
