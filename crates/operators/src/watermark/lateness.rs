//! When a row is late.

use serde::{Deserialize, Serialize};
use weir_core::window::Window;

/// When a query can no longer use a row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lateness {
    /// Once the watermark has reached the end of the row's first window.
    Window(Window),
    /// Once it has passed the row's own time.
    Row,
}

impl Lateness {
    /// The first watermark at which a row with this `time` is late.
    pub fn deadline(&self, time: i64) -> i64 {
        match self {
            Self::Window(window) => window.around(time).1,
            Self::Row => time.saturating_add(1),
        }
    }
}
