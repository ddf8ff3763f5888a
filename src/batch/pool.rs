//! The memory that the steps of a bounded query share.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::memory_pool::{FairSpillPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation};
use parking_lot::Mutex;
use weir_core::memory::{MemoryBudget, Reservation};

/// Enough for a few batches, without which a step can neither spill nor merge what it spilled.
const MIN_SHARE: usize = 8 << 20;

/// Shares memory fairly, and grants every step the little that it needs to go on, even when others hold the rest.
///
/// What it grants is reserved in the process's budget, so that jobs spill their state to make room.
#[derive(Debug)]
pub struct Pool {
    shares: FairSpillPool,
    reservation: Mutex<Reservation>,
}

impl Pool {
    pub fn new(memory: &Arc<MemoryBudget>) -> Self {
        Self { shares: FairSpillPool::new(memory.reservable()), reservation: Mutex::new(memory.reservation()) }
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
        if !is_last_merge && reservation.size() + additional > MIN_SHARE {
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
