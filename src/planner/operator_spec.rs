//! The stateful operators of a plan: all that it takes to build each, and what is known of its state.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::LogicalPlan;
use weir_core::window::{Edge, Window};

use crate::operators::{
    Aggregation, DistinctColumn, Frontier, JoinSpec, NotInSide, OverSpec, RetractingSpec, SessionSpec, TimeColumn,
    TopNSpec, UpdatingOverSpec,
};

/// The settings of one operator. Each variant is named after the operator that it builds.
///
/// `closing` is the column by which its state is freed: a group, a partition or a row is final once that column's
/// frontier has passed it. With none, nothing is final before the input ends.
#[derive(Clone, Debug)]
pub enum OperatorSpec {
    FinalAggregate {
        aggregation: Arc<Aggregation>,
        closing: Option<TimeColumn>,
    },
    UpdatingAggregate {
        aggregation: Arc<Aggregation>,
        closing: Option<TimeColumn>,
    },
    QuantileAggregate {
        aggregation: Arc<Aggregation>,
        closing: Option<TimeColumn>,
    },
    RetractingAggregate {
        /// Its last columns are the keys.
        input: SchemaRef,
        spec: RetractingSpec,
    },
    DistinctFilter {
        input: SchemaRef,
        key_count: usize,
        distincts: Vec<DistinctColumn>,
        closing: Option<TimeColumn>,
        /// Whether the aggregate's result may depend on the order of a group's rows.
        keeps_order: bool,
    },
    HopAggregate {
        grouping: WindowGrouping,
        window: Window,
    },
    SessionAggregate {
        grouping: WindowGrouping,
        sessions: SessionSpec,
    },
    Join {
        spec: JoinSpec,
        /// Whether a row with no match waits until it expires, so that it need never be retracted.
        defers_unmatched: bool,
        is_updating: bool,
    },
    NotIn([NotInSide; 2]),
    /// The rows of a bounded query, as their changes since the run before.
    ReloadedTable {
        query: LogicalPlan,
    },
    TopN(TopNSpec),
    Over(OverSpec),
    UpdatingOver(UpdatingOverSpec),
    BufferUntilWatermark(Rerun),
    Recompute(Rerun),
    Limit {
        skip: usize,
        fetch: usize,
    },
    Materialize {
        schema: SchemaRef,
    },
}

/// An aggregate by hopping windows or sessions, and by any other keys.
#[derive(Clone, Debug)]
pub struct WindowGrouping {
    pub aggregation: Arc<Aggregation>,
    /// The keys that are `window_start` or `window_end`.
    pub edges: Vec<(usize, Edge)>,
    /// The frontier of the rows' own time.
    pub frontier: Option<Frontier>,
}

/// A logical node that has no incremental form, and runs as a small bounded query over rows that are kept for it.
#[derive(Clone, Debug)]
pub struct Rerun {
    /// Only the top node runs. The kept rows stand in for its inputs.
    pub node: LogicalPlan,
    /// The columns that partition the rows, such that the node can run on each partition alone.
    pub keys: Vec<PassedColumn>,
    pub closing: Option<TimeColumn>,
}

/// A column that a node passes on unchanged.
#[derive(Clone, Copy, Debug)]
pub struct PassedColumn {
    /// Its index in the node's input.
    pub input: usize,
    /// Its index in the node's result.
    pub output: usize,
}

/// What checkpoints call an operator.
#[derive(Clone, Copy, Debug)]
pub struct OperatorKind {
    /// Checkpoints hold this name, so it must never change.
    pub name: &'static str,
    /// The version of the layout in which the operator saves its state. State of another version is refused.
    pub version: u32,
}

impl OperatorSpec {
    pub fn kind(&self) -> OperatorKind {
        let has_sketch = self.aggregation().is_some_and(Aggregation::has_sketch);
        let (name, version) = match self {
            Self::QuantileAggregate { .. } if has_sketch => ("changing sketches", 1),
            Self::SessionAggregate { sessions, .. } if has_sketch && sessions.is_updating => ("sessions' sketches", 1),
            Self::FinalAggregate { .. } => ("final aggregate", 1),
            Self::UpdatingAggregate { .. } | Self::QuantileAggregate { .. } => ("changing aggregate", 1),
            Self::RetractingAggregate { .. } => ("rows and result", 1),
            Self::DistinctFilter { .. } => ("distinct values", 1),
            Self::HopAggregate { .. } => ("hop", 1),
            Self::SessionAggregate { .. } => ("sessions", 1),
            Self::Join { .. } => ("join", 1),
            Self::NotIn(_) => ("rows and result", 1),
            Self::ReloadedTable { .. } => ("table", 1),
            Self::TopN(_) => ("top rows", 1),
            Self::Over(_) => ("window functions", 1),
            // In format 1, this is a `Recompute`.
            Self::UpdatingOver(_) => ("rows and result", 2),
            Self::BufferUntilWatermark(_) => ("waiting rows", 1),
            Self::Recompute(_) => ("rows and result", 1),
            Self::Limit { .. } => ("limit", 1),
            Self::Materialize { .. } => ("held result", 1),
        };
        OperatorKind { name, version }
    }

    /// The keys and the calls, if it is an aggregate.
    pub fn aggregation(&self) -> Option<&Aggregation> {
        match self {
            Self::FinalAggregate { aggregation, .. }
            | Self::UpdatingAggregate { aggregation, .. }
            | Self::QuantileAggregate { aggregation, .. } => Some(aggregation),
            Self::RetractingAggregate { spec, .. } => Some(&spec.aggregation),
            Self::HopAggregate { grouping, .. } | Self::SessionAggregate { grouping, .. } => {
                Some(&grouping.aggregation)
            }
            _ => None,
        }
    }

    /// The columns of the input with this index by which the state is keyed.
    ///
    /// Rows that differ in them never affect each other. With none, any row may affect any other.
    pub fn key_columns(&self, input: usize) -> Vec<usize> {
        match self {
            Self::FinalAggregate { aggregation, .. }
            | Self::UpdatingAggregate { aggregation, .. }
            | Self::QuantileAggregate { aggregation, .. } => (0..aggregation.key_count()).collect(),
            Self::RetractingAggregate { input, spec } => {
                (input.fields().len() - spec.aggregation.key_count()..input.fields().len()).collect()
            }
            Self::DistinctFilter { key_count, .. } => (0..*key_count).collect(),
            Self::HopAggregate { grouping, .. } | Self::SessionAggregate { grouping, .. } => {
                let is_edge = |key: usize| grouping.edges.iter().any(|(edge, _)| *edge == key);
                (0..grouping.aggregation.key_count()).filter(|&key| !is_edge(key)).collect()
            }
            Self::Join { spec, .. } => {
                let first = spec.sides[input].width;
                (first..first + spec.key_count).collect()
            }
            Self::TopN(spec) => spec.partition.clone(),
            Self::Over(spec) => spec.partition.clone(),
            Self::UpdatingOver(spec) => spec.partition.clone(),
            Self::BufferUntilWatermark(rerun) | Self::Recompute(rerun) => {
                rerun.keys.iter().map(|key| key.input).collect()
            }
            Self::Materialize { schema } => (0..schema.fields().len()).collect(),
            Self::NotIn(_) | Self::ReloadedTable { .. } | Self::Limit { .. } => Vec::new(),
        }
    }
}
