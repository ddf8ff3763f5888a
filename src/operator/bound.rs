//! What the passing of time promises about a column.

use super::Window;
use crate::types::SECOND;

/// How far time has come, as of a micro-batch.
#[derive(Clone, Debug)]
pub struct Time {
    /// The watermark of the stream that each branch reads. `i64::MIN` until it has one.
    pub watermarks: Vec<i64>,
    /// No row to come has an earlier `_arrived`.
    pub arrival: i64,
    /// Whether this is the last micro-batch, in which everything is final.
    pub ended: bool,
}

/// A value below which a column of times has no more changes to come.
#[derive(Clone, Debug, PartialEq)]
pub enum Bound {
    /// The event time of a branch. It holds once the branch sets late rows aside.
    Event(usize),
    Arrival,
    WindowStart(Box<Bound>, Window),
    WindowEnd(Box<Bound>, Window),
}

impl Bound {
    pub fn at(&self, time: &Time) -> i64 {
        let within = |inner: &Self, change: &dyn Fn(i64) -> i64| match inner.at(time) {
            limit @ (i64::MIN | i64::MAX) => limit,
            value => change(value),
        };
        match self {
            _ if time.ended => i64::MAX,
            Self::Event(branch) => time.watermarks[*branch],
            Self::Arrival => time.arrival,
            Self::WindowStart(inner, window) => within(inner, &|value| window.around(value).0),
            Self::WindowEnd(inner, window) => within(inner, &|value| window.around(value).1),
        }
    }

    /// The size of the windows whose edges the column holds.
    pub fn window_size(&self) -> Option<i64> {
        match self {
            Self::Event(_) | Self::Arrival => None,
            Self::WindowStart(_, window) | Self::WindowEnd(_, window) => Some(window.size),
        }
    }

    /// Roughly how far apart the column's values are.
    pub fn grain(&self) -> i64 {
        self.window_size().unwrap_or(SECOND)
    }
}

/// A column whose rows are final once time has passed them.
#[derive(Clone, Debug)]
pub struct Closing {
    pub column: usize,
    pub bound: Bound,
}
