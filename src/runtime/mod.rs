//! Runs plans: the micro-batch loop for streams, and the scans of bounded queries.

mod bounded;
mod feed;
mod inputs;
mod intake;
mod job;
mod reading;
mod scan;

use std::sync::Arc;

pub use bounded::execute;
pub use inputs::Inputs;
pub use job::{Job, Query};
use tokio_util::sync::CancellationToken;

use crate::Options;
use crate::observe::Observer;

/// What all the work of a session shares.
#[derive(Debug)]
pub struct Shared {
    pub options: Options,
    pub observer: Observer,
    pub inputs: Inputs,
    pub stop: CancellationToken,
    /// When the session began, which is every row's `_arrived` in batch mode.
    pub started: i64,
}

impl Shared {
    pub fn new(options: Options) -> Arc<Self> {
        let (observer, started) = (Observer::new(options.rejects.clone()), crate::types::now());
        Arc::new(Self { options, observer, inputs: Inputs::default(), stop: CancellationToken::new(), started })
    }
}
