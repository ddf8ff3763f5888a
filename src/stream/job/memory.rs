//! Ends a job whose state has outgrown the memory limit.

use bytesize::ByteSize;

use super::RunningQuery;
use crate::stream::tree::sizes;
use crate::{Error, Result};

/// Measuring walks all the state, so it is done only so many times while as many bytes as the limit are read.
const MEASUREMENTS_PER_LIMIT: u64 = 16;

pub struct MemoryCheck {
    limit: u64,
    /// How much has gone to the operators since their state was last measured.
    unmeasured_bytes: u64,
}

impl MemoryCheck {
    pub fn new(limit: u64) -> Self {
        Self { limit, unmeasured_bytes: 0 }
    }

    /// Fails, naming the largest state, if the operators hold more than the limit after `input_bytes` more.
    pub fn after_batch(&mut self, input_bytes: usize, queries: &[RunningQuery]) -> Result<()> {
        self.unmeasured_bytes += input_bytes as u64;
        if self.unmeasured_bytes < self.limit / MEASUREMENTS_PER_LIMIT {
            return Ok(());
        }
        self.unmeasured_bytes = 0;

        let mut total = 0;
        let mut largest = None;
        for RunningQuery { query, .. } in queries {
            for (size, operator) in sizes(&query.pipeline.root) {
                total += size as u64;
                largest = largest.max(Some((size, operator, &query.label)));
            }
        }
        let Some((size, operator, query)) = largest else { return Ok(()) };
        if total <= self.limit {
            return Ok(());
        }
        let cause = format!(
            "the state of `{operator}` at {query} has grown to {}, and the memory limit is {}",
            ByteSize(size as u64),
            ByteSize(self.limit)
        );
        let help = "raise --memory-limit, or keep less, as with a window or a shorter one; \
                    `weir check` shows what frees each state";
        Err(Error::in_data(cause).with_help(help))
    }
}
