//! Keeps asking where the partitions of a topic end. It has a thread and a connection of its own, so that neither
//! reading nor asking waits for the other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::Offset;
use rdkafka::error::KafkaResult;

use super::brokers::Brokers;

/// How often the ends are asked for, and how often the number of partitions.
const END_INTERVAL: Duration = Duration::from_millis(500);
const PARTITION_INTERVAL: Duration = Duration::from_secs(5);

const TIMEOUT: Duration = Duration::from_secs(5);

pub struct EndOffsets {
    pub asked_at: Instant,
    /// The end of each partition, new ones included.
    pub ends: KafkaResult<Vec<i64>>,
}

/// Dropping it ends its thread.
pub struct Watcher(Arc<Mutex<Option<EndOffsets>>>);

impl Watcher {
    /// Watches a topic that has `count` partitions now.
    pub fn start(brokers: Brokers, mut count: i32) -> Self {
        let newest = Arc::new(Mutex::new(None));
        let reader = Arc::downgrade(&newest);
        std::thread::spawn(move || {
            let mut counted_at = Instant::now();
            while let Some(newest) = reader.upgrade() {
                if counted_at.elapsed() >= PARTITION_INTERVAL {
                    count = count.max(brokers.partition_count(TIMEOUT).unwrap_or(0));
                    counted_at = Instant::now();
                }
                let asked_at = Instant::now();
                let ends = brokers.offsets(count, Offset::End, TIMEOUT);
                *newest.lock() = Some(EndOffsets { asked_at, ends });
                brokers.take_in_errors();
                std::thread::sleep(END_INTERVAL);
            }
        });
        Self(newest)
    }

    /// The newest report, if it has not been taken yet.
    pub fn take_report(&self) -> Option<EndOffsets> {
        self.0.lock().take()
    }
}
