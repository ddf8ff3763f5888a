//! Windows, aggregates, joins and their state. All of it is synchronous, and none of it reads a clock.

#![allow(missing_docs)]

mod aggregate;
mod bound;
mod changing;
mod clock;
mod first_seen;
mod groups;
mod held;
mod hop;
mod join;
mod join_shape;
mod keyed;
mod limit;
mod lookup;
mod numbering;
mod over;
mod pending;
mod ranking;
mod recompute;
mod reloaded;
mod running;
mod session;
mod sorted;
mod steps;
mod top;

pub use aggregate::FinalAggregate;
use arrow::array::RecordBatch;
pub use bound::{Frontier, Time, TimeColumn};
pub use changing::UpdatingAggregate;
pub use clock::{ClockState, InputKind, InputProgress, Lateness, Obstacle, WatermarkTracker};
pub use first_seen::{Distinct, DistinctFilter};
pub use groups::{AggregateCall, Aggregation};
pub use held::Materialize;
pub use hop::HopAggregate;
pub use join::Join;
pub use join_shape::{JoinSpec, Side, UnmatchedRows};
pub use limit::Limit;
pub use lookup::{Loaded, Lookup};
pub use over::{Over, OverCall, Reach};
pub use ranking::Ranking;
pub use recompute::{BufferUntilWatermark, Function, Recompute};
pub use reloaded::Reloaded;
pub use running::Running;
pub use session::SessionAggregate;
pub use steps::{Applied, Meter, Step, Steps};
pub use top::{TopN, TopNSpec};
pub use weir_core::Changes;
pub use weir_core::batch::{batch_of, own_bytes, size_of_batches, take_rows, times, without_rows, without_slack};
pub use weir_core::state::{StateReader, StateWriter};
pub use weir_core::window::{Edge, Window};

use weir_core::Result;

/// What an operator may use during a micro-batch.
pub struct Context<'a> {
    pub time: &'a mut Time,
    /// Result rows on which an expression failed, one to a batch, with the cause.
    pub failed: Vec<(RecordBatch, String)>,
}

/// A step of a streaming query that runs once a micro-batch.
pub trait Operator: Send {
    /// Takes what changed in each input, and gives what changes in the result.
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes>;

    /// About how many bytes its state takes. This may walk all of it.
    fn size(&self) -> usize {
        0
    }

    /// The rows that are not final yet, as they stand, given those of the input.
    fn open_rows(&mut self, _input: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        Ok(Vec::new())
    }

    /// All the rows that it has given and not taken back, if it holds them. Unless they are `wanted`, none are made.
    fn whole_result(&self, _wanted: bool) -> Result<Option<Vec<RecordBatch>>> {
        Ok(None)
    }

    /// Whether it will give nothing more.
    fn is_done(&self) -> bool {
        false
    }

    /// What checkpoints call its state, if it has any. Another layout of that needs another name.
    fn state_name(&self) -> Option<&'static str> {
        None
    }

    /// Puts all its state into `out`.
    fn save(&mut self, _out: &mut StateWriter) -> Result<()> {
        Ok(())
    }

    /// Takes on, before its first step, the state that [`Self::save`] put out.
    fn restore(&mut self, _saved: &mut StateReader) -> Result<()> {
        Ok(())
    }
}
