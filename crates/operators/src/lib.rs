//! weir's streaming operators. All of them are synchronous, and none reads a clock.
//!
//! A job runs in **micro-batches**. In each, an [`Operator`] takes the [`Changes`](weir_core::Changes) of its inputs
//! and gives the changes to its result. A result is **append-only** if rows are only ever inserted into it, and
//! **updating** if they may also be deleted. Such a delete is a **retraction**.
//!
//! A stream's **watermark** is the event time before which it is expected to have no more rows. The
//! [`WatermarkTracker`] works it out. A **frontier** carries that promise through a query: it is the value below which
//! one column of times has no more changes to come. The planner derives a [`Frontier`] for each such column, as a
//! formula over watermarks.
//!
//! An operator's **closing column** is the [`TimeColumn`] that tells it when rows are **final**: they are once the
//! column's frontier has passed them. It then emits them, if it had held them back, and frees their state. Rows that
//! are not final yet are **open**. With no closing column, nothing is final until the input ends.
//!
//! An operator keeps all that changes in the tables of [`state`]. A [`Task`] owns those, and runs the operator on them.
//!
//! A **step** is a stateless transformation, such as a filter. [`Steps`] may run on any core, before any operator.
//!
//! A **partial** is a batch of group keys and of accumulator states. Aggregates take partials and not rows, so that
//! each chunk of input is pre-aggregated on the core that decoded it.
//!
//! | SQL | Append-only result | Updating result |
//! |---|---|---|
//! | `GROUP BY` | [`FinalAggregate`], [`HopAggregate`] | [`UpdatingAggregate`], [`QuantileAggregate`] |
//! | `GROUP BY` over an updating input | | [`RetractingAggregate`] |
//! | `GROUP BY` a session | [`SessionAggregate`] | [`SessionAggregate`] |
//! | `JOIN` | [`Join`], [`LookupJoin`] | [`Join`] |
//! | Top-N, deduplication | [`TopN`] | [`TopN`] |
//! | `OVER` | [`OverAggregate`], in the order of event time | [`UpdatingOver`] |
//! | `LIMIT` with no order | [`Limit`] | |
//! | Anything else, by a batch query | [`BufferUntilWatermark`], [`BufferUntilEnd`] | [`Recompute`] |

mod aggregate;
mod buffer_until_end;
mod buffer_until_watermark;
mod deferred;
mod frontier;
mod join;
mod limit;
mod materialize;
mod operator;
mod over;
mod ranking;
mod recompute;
mod sort;
pub mod state;
mod steps;
mod task;
mod top_n;
mod value_reader;
mod waiting_rows;
mod watermark;

pub use aggregate::*;
pub use buffer_until_end::{BufferUntilEnd, QueryRun, StartQuery};
pub use buffer_until_watermark::BufferUntilWatermark;
pub use frontier::{Frontier, Time, TimeColumn};
pub use join::*;
pub use limit::Limit;
pub use materialize::Materialize;
pub use operator::{Context, FailedRow, MAX_OPEN_ENTRIES, Operator};
pub use over::{OverAggregate, OverCall, OverFunction, OverSpec, UpdatingOver, UpdatingOverSpec};
pub use ranking::Ranking;
pub use recompute::{BatchQuery, Recompute, rerun_after_log};
pub use steps::{Applied, Meter, RowFailure, Selection, StateSize, Step, Steps};
pub use task::{
    FrozenState, OperatorSnapshot, Resources, ResultSample, Round, StoredOperator, StoredTable, Task, Workers,
    consolidate, spill_if_over_budget, spill_past_fair_share,
};
pub use top_n::{TopN, TopNSpec};
pub use watermark::{
    FilePreview, InputKind, InputProgress, Lateness, MAX_WATERMARK, NO_WATERMARK, Obstacle, WatermarkState,
    WatermarkTracker,
};
