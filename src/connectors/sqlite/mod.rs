//! Tables of a SQLite database.

pub mod sink;
pub mod source;

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::Field;

use self::source::{SqliteScan, sqlite_columns};
use crate::Result;
use crate::connectors::connector::TABLE_OPTION;
use crate::connectors::sink::{BatchSink, Replace, SinkId, SinkTable, TwoPhaseSink};
use crate::connectors::{Capabilities, Connector, ExternalTable, Payload, ScanRequest, TableScan, TableSpec};

pub struct SqliteConnector;

impl Connector for SqliteConnector {
    fn schemes(&self) -> &[&str] {
        &["sqlite"]
    }

    fn options(&self) -> &[&str] {
        &[TABLE_OPTION]
    }

    fn table(&self, spec: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        Ok(Arc::new(SqliteTable { path: spec.path(), table: spec.database_table()? }))
    }

    fn reopen_sink(&self, id: &SinkId) -> Option<Box<dyn TwoPhaseSink>> {
        sink::reopen(id)
    }
}

#[derive(Clone)]
pub struct SqliteTable {
    /// The path of the database's file.
    pub path: String,
    pub table: String,
}

impl fmt::Display for SqliteTable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sqlite://{}, table {}", self.path, self.table)
    }
}

impl ExternalTable for SqliteTable {
    fn capabilities(&self) -> Capabilities {
        Capabilities { payload: Payload::Rows, ..Capabilities::default() }
    }

    fn columns(&self, zone: &Arc<str>) -> Result<Vec<Field>> {
        sqlite_columns(&self.path, &self.table, zone)
    }

    fn scan(&self, request: &ScanRequest) -> Result<Box<dyn TableScan>> {
        Ok(Box::new(SqliteScan::new(self.clone(), request)))
    }

    fn size(&self) -> Option<u64> {
        Some(std::fs::metadata(&self.path).map_or(0, |metadata| metadata.len()))
    }

    fn batch_sink(&self, table: &SinkTable, replace: Replace) -> Result<Box<dyn BatchSink>> {
        sink::batch_sink(&self.path, &self.table, table, &replace)
    }

    fn stream_sink(&self, _: &SinkTable) -> Result<Box<dyn TwoPhaseSink>> {
        Ok(sink::stream_sink(&self.path, &self.table))
    }
}
