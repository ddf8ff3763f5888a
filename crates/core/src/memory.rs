//! One budget for the memory of a process.
//!
//! Whatever holds rows for long takes a [`Reservation`], and keeps that equal to what it holds. A reservation is never
//! refused. Those who can spill do so while the budget [is exceeded](MemoryBudget::is_exceeded). A job that is idle
//! hears of that through its [`Shortages`].
//!
//! Reservations may take only a part of the limit. The rest is for what lives briefly and is not counted: the rows of
//! one micro-batch, each checkpoint's buffers, and the allocator's own free memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::watch;

/// The part of the limit that reservations may take, in percent.
const RESERVABLE_PERCENT: usize = 50;

/// How many buffers of [`MemoryBudget::buffer_bytes`] make up the limit, for a job that runs alone.
const BUFFERS_PER_LIMIT: usize = 32;

/// The memory limit, and how much of it is taken.
#[derive(Debug)]
pub struct MemoryBudget {
    limit: usize,
    reserved: AtomicUsize,
    /// Each job has a receiver.
    shortages: watch::Sender<()>,
}

impl MemoryBudget {
    /// A budget of `limit` bytes, none of which is taken.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, reserved: AtomicUsize::new(0), shortages: watch::Sender::new(()) })
    }

    /// The whole limit, in bytes.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// How many bytes all reservations together may take.
    pub fn reservable(&self) -> usize {
        self.limit / 100 * RESERVABLE_PERCENT
    }

    /// How many bytes they do take.
    pub fn reserved(&self) -> usize {
        self.reserved.load(Ordering::Relaxed)
    }

    /// How many more bytes they may take.
    pub fn available(&self) -> usize {
        self.reservable().saturating_sub(self.reserved())
    }

    /// Whether something must be spilled.
    pub fn is_exceeded(&self) -> bool {
        self.reserved() > self.reservable()
    }

    /// Counts one more job among those that share it, until the result is dropped.
    pub fn add_job(&self) -> Shortages {
        Shortages(self.shortages.subscribe())
    }

    /// How many jobs share it. That is at least one.
    pub fn job_count(&self) -> usize {
        self.shortages.receiver_count().max(1)
    }

    /// How large one of a job's buffers may be, which are not reserved. It changes as other jobs come and go.
    pub fn buffer_bytes(&self) -> usize {
        self.limit / BUFFERS_PER_LIMIT / self.job_count()
    }

    /// A reservation of no bytes yet.
    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }
}

/// Tells a job when any reservation has grown past the budget.
#[derive(Debug)]
pub struct Shortages(watch::Receiver<()>);

impl Shortages {
    /// Completes if that has happened since it last completed, or once it does. It may be cancelled.
    pub async fn next(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

/// Some bytes of a [`MemoryBudget`]. To drop it gives them back.
#[derive(Debug)]
pub struct Reservation {
    budget: Arc<MemoryBudget>,
    bytes: usize,
}

impl Reservation {
    /// How many bytes it has.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes it have `bytes`.
    pub fn resize(&mut self, bytes: usize) {
        if bytes != self.bytes {
            // To add the wrapped difference subtracts, when the reservation shrinks.
            self.budget.reserved.fetch_add(bytes.wrapping_sub(self.bytes), Ordering::Relaxed);
            if bytes > self.bytes && self.budget.is_exceeded() {
                self.budget.shortages.send_replace(());
            }
            self.bytes = bytes;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}
