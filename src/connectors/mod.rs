//! Connectors: how weir reads and writes tables outside itself, and how a program adds one of its own.
//!
//! A [`Connector`] owns some URL schemes and options. For each declaration it makes an [`ExternalTable`], which says
//! what it can do in its [`Capabilities`]. The table's source sends bytes, messages, rows or changes through
//! a [`SourceContext`], and weir decodes them in the table's format. A bounded statement writes to the table's
//! [`BatchSink`], and a streaming job to its [`TwoPhaseSink`].
//!
//! Register a connector in the [`Connectors`] of a session's [`Options`](crate::Options).

// One folder for each connector.
pub(crate) mod file;
pub(crate) mod http;
pub(crate) mod kafka;
pub(crate) mod object_store;
pub(crate) mod postgres;
pub(crate) mod socket;
pub(crate) mod sqlite;
pub(crate) mod stdin;

// What they share.
mod backoff;
mod connector;
pub(crate) mod database;
mod location;
mod registry;
pub(crate) mod remote;
pub(crate) mod secrets;
pub(crate) mod sink;
pub(crate) mod source;
mod table;

use std::sync::Arc;

pub use async_trait::async_trait;
pub use weir_core::Changes;
pub use weir_core::secret::SecretRule;

pub use self::connector::{Connector, Declared, TableSpec};
pub(crate) use self::location::Location;
pub use self::registry::Connectors;
pub use self::sink::{
    ALL_SLICES, BatchSink, ChangeBuffer, CommitMarker, Prepared, RefusedRow, Replace, ResultView, RowCheck, SinkId,
    SinkState, SinkTable, SinkWrite, SliceSet, TwoPhaseSink, UpdateMode,
};
pub use self::source::context::{Connection, Partition, SourceContext};
pub use self::source::position::Position;
pub(crate) use self::table::OWN_ORDER_KEY;
pub use self::table::{Capabilities, ExternalTable, Payload, ScanRequest, TableScan};

/// The connectors that every session has, in the order in which help texts list them.
fn built_in() -> Vec<Arc<dyn Connector>> {
    vec![
        Arc::new(file::FileConnector),
        Arc::new(socket::SocketConnector::Client),
        Arc::new(socket::SocketConnector::Listener),
        Arc::new(kafka::KafkaConnector),
        Arc::new(object_store::Cloud::S3),
        Arc::new(object_store::Cloud::Gcs),
        Arc::new(object_store::Cloud::Azure),
        Arc::new(http::HttpConnector),
        Arc::new(sqlite::SqliteConnector),
        Arc::new(postgres::PostgresConnector),
    ]
}
