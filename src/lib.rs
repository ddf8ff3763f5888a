//! weir runs SQL over TCP feeds and files, as a stream or in batch mode, with one answer for both.
//!
//! Open a [`Session`], run SQL, and read Arrow batches from a [`Stream`](futures::Stream):
//!
//! ```
//! use futures::TryStreamExt;
//!
//! # #[tokio::main]
//! # async fn main() -> weir::Result<()> {
//! let session = weir::Session::new(weir::Options::default())?;
//! let mut rows = session.query("SELECT sum(n) FROM VALUES (1), (2) t(n)").await?;
//! while let Some(batch) = rows.try_next().await? {
//!     assert_eq!(batch.num_rows(), 1);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Notices and warnings are `tracing` events, and counters go to the `metrics` recorder.

// Some of the engine serves only an optional feature. A build with all of them still finds all dead code.
#![cfg_attr(not(all(feature = "cluster", feature = "kafka", feature = "server")), allow(dead_code, unused_imports))]

mod analytics;
mod batch;
mod catalog;
mod checkpoint;
#[cfg(feature = "cluster")]
mod cluster;
pub mod connectors;
mod context;
mod formats;
#[doc(hidden)]
pub mod fuzzing;
mod ingest;
mod observe;
mod open_files;
mod options;
mod planner;
mod results;
#[cfg(feature = "server")]
mod server;
mod session;
mod sql;
mod stream;

#[cfg(feature = "cluster")]
pub use cluster::{run_executor, run_scheduler};
pub use connectors::file::replayed::open_for_replay;
#[cfg(feature = "kafka")]
pub use connectors::kafka::client::Producer;
pub use connectors::remote::missing_feature;
pub use connectors::secrets::hide_secrets;
pub use datafusion::arrow;
pub use error::{Error, ErrorKind, Place, Result};
pub use formats::{TextFormat, TextWriter, cell_text};
pub use observe::{Board, Latencies, Percentiles, Summary};
pub use open_files::raise_open_file_limit;
pub use options::{Mode, Options, THREAD_STACK_BYTES};
pub use results::{ResultKind, Rows, Run, Update};
#[cfg(feature = "server")]
pub use server::{Dashboard, Logins, Server};
pub use session::Session;
pub use sql::Script;
use weir_core::{disk, error, random, secret, types};
use weir_operators as operators;
