//! The memory that the steps of a bounded query share.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::memory_pool::{FairSpillPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation};
use parking_lot::Mutex;
use weir_core::memory::{MemoryBudget, Reservation};

/// Enough for a few batches, without which a step can neither spill nor merge what it spilled.
const MIN_SHARE: usize = 8 << 20;

/// A step that cannot spill would fail without memory, so it is granted that until the pool has this much of the limit.
const OVERDRAFT_PERCENT: usize = 75;

/// The name of a consumer that has another way to go on, and so gets no overdraft.
pub const OPTIONAL_CONSUMER: &str = "Sort in memory";

/// Shares memory fairly, and grants every step the little that it needs to go on, even when others hold the rest.
///
/// What it grants is reserved in the process's budget, so that jobs spill their state to make room.
#[derive(Debug)]
pub struct Pool {
    shares: FairSpillPool,
    overdraft_limit: usize,
    reservation: Mutex<Reservation>,
}

impl Pool {
    pub fn new(memory: &Arc<MemoryBudget>) -> Self {
        Self {
            shares: FairSpillPool::new(memory.reservable()),
            overdraft_limit: memory.limit() / 100 * OVERDRAFT_PERCENT,
            reservation: Mutex::new(memory.reservation()),
        }
    }

    fn update_budget(&self) {
        self.reservation.lock().resize(self.shares.reserved());
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.shares.fmt(f)
    }
}

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        self.shares.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.shares.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.shares.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.shares.grow(reservation, additional);
        self.update_budget();
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        self.shares.shrink(reservation, shrink);
        self.update_budget();
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        // The last merge of a sort holds a batch or two of each core's rows, however many there are.
        let is_last_merge = reservation.consumer().name().starts_with("SortPreservingMerge");
        let consumer = reservation.consumer();
        let is_overdraft = !consumer.can_spill()
            && consumer.name() != OPTIONAL_CONSUMER
            && self.shares.reserved() + additional <= self.overdraft_limit;
        if !is_last_merge && !is_overdraft && reservation.size() + additional > MIN_SHARE {
            return self.shares.try_grow(reservation, additional).inspect(|()| self.update_budget());
        }
        self.grow(reservation, additional);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.shares.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.shares.memory_limit()
    }
}
