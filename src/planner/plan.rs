//! A streaming query as data: a tree of nodes that says what is to run, and holds nothing that runs.
//!
//! The operators, the output of `weir check`, the dashboard's pipeline and the fingerprint of the state are all made
//! from this one value.

use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::{JoinType, LogicalPlan};
use datafusion::physical_expr::PhysicalExprRef;

use super::expression::nullable;
use super::format_1::Rules;
use super::operator_spec::OperatorSpec;
use crate::catalog::Table;
use crate::operators::{Aggregation, JoinSpec, Lateness, Step};

/// A compiled streaming query. It never changes while the query runs, so any number of pipelines may be built from it.
#[derive(Clone, Debug)]
pub struct StreamingPlan {
    /// The query with its windows lowered, and its conditions still where they were written.
    pub unoptimized: LogicalPlan,
    /// The optimised form of that, which it was compiled from.
    pub logical: LogicalPlan,
    /// Those by which it was planned.
    pub rules: Rules,
    pub root: PlanNode,
    /// Each scan of a stream. [`NodeKind::Source`] and `Frontier::Event` refer to them by index.
    pub sources: Vec<Source>,
    /// Whether it may retract rows that it gave. If not, its result is append-only.
    pub is_updating: bool,
    /// The columns by which its `ORDER BY` sorts an updating result.
    pub order: Vec<(usize, SortOptions)>,
    /// Whether the wall clock closes its windows, so that it needs micro-batches even when no row comes.
    pub follows_clock: bool,
    /// Whether rows wait in it until a watermark has passed them, or the input ends.
    pub holds_rows_back: bool,
}

/// One scan of a stream.
#[derive(Clone, Debug)]
pub struct Source {
    pub table: Arc<Table>,
    /// The columns of the table that it gives.
    pub columns: Vec<usize>,
    /// The columns of the table that are event times, and so must not be NULL.
    pub event_times: Vec<usize>,
    /// A row is late once any of these says so. With none, the query does not rely on this scan's watermark.
    pub lateness: Vec<Lateness>,
}

/// Names a node within its plan. Ids count from zero, with no gaps.
///
/// The stateful operators come first, in the order in which they run. So an edit that adds or removes a stateless node,
/// such as a filter, leaves their ids as they were.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeId(pub usize);

#[derive(Clone, Debug)]
pub struct PlanNode {
    pub id: NodeId,
    pub kind: NodeKind,
    pub inputs: Vec<PlanNode>,
    /// Its line in `weir check`. A node with none has one input, and is left out there.
    pub description: Option<String>,
    /// `None` if it keeps no rows.
    pub retention: Option<Retention>,
    /// The nodes of the logical plan that define what its state holds. An edit of one changes the fingerprint.
    pub defined_by: Vec<LogicalPlan>,
}

#[derive(Clone, Debug)]
pub enum NodeKind {
    /// The scan with this index in [`StreamingPlan::sources`].
    Source(usize),
    /// The rows of a bounded query, which runs when the job starts.
    Table(Box<LogicalPlan>),
    Union,
    Transform(Transform),
    /// Its inputs are a stream and then a [`Self::Table`].
    LookupJoin(Box<LookupJoinSpec>),
    /// Cancels each retraction against an insertion of the same row.
    Consolidate,
    /// A node with state, which checkpoints store.
    Operator(Box<OperatorSpec>),
}

/// A function from rows to rows, which needs nothing but those rows.
#[derive(Clone, Debug)]
pub enum Transform {
    Filter(PhysicalExprRef),
    Project(Vec<PhysicalExprRef>, SchemaRef),
    /// Gives a row for each item of the arrays in the columns `lists`, and one for a NULL array if `keeps_nulls`.
    Unnest {
        lists: Vec<usize>,
        keeps_nulls: bool,
        schema: SchemaRef,
    },
    /// Gives the keys and the partial aggregates of each batch.
    PreAggregate(Arc<Aggregation>),
}

/// A join that looks each row of a stream up in a table.
#[derive(Clone, Debug)]
pub struct LookupJoinSpec {
    pub join_type: JoinType,
    pub spec: JoinSpec,
    /// Which side of `spec` the stream is.
    pub stream_side: usize,
    /// Whether it is `NOT IN`, for which a NULL on either side leaves the answer unknown.
    pub is_null_aware: bool,
}

/// What a node keeps, and for how long.
#[derive(Clone, Debug)]
pub struct Retention {
    /// In words, such as "one row for each key".
    pub keeps: String,
    pub cleanup: Cleanup,
}

/// What frees the state of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cleanup {
    /// Nothing does, so it grows until the input ends.
    Never,
    /// Nothing needs to, since it has a fixed size.
    FixedSize,
    /// Nothing needs to, since it is a table that is read once.
    ReadOnce,
    /// The watermark, as it passes each row.
    Watermark,
    WindowClose,
    /// The close of the last hopping window that a pane is in.
    LastWindowClose,
    SessionEnd,
    /// The watermark of a join's other side, once no row that could match is still to come.
    JoinExpiry,
}

impl StreamingPlan {
    /// Every node, each after its inputs. That is the order in which they run.
    pub fn nodes(&self) -> Vec<&PlanNode> {
        self.root.post_order()
    }

    /// The stateful operators, in the order in which they run and are stored.
    pub fn operators(&self) -> Vec<&OperatorSpec> {
        self.nodes().into_iter().filter_map(PlanNode::operator_spec).collect()
    }

    /// The transforms between the source with this index and the first operator above it.
    ///
    /// `None` if a lookup join is among them, which needs more than the source's rows.
    pub fn transforms_after(&self, source: usize) -> Option<Vec<Transform>> {
        let mut transforms = Vec::new();
        for node in self.root.path_from(source)? {
            match &node.kind {
                NodeKind::Transform(transform) => transforms.push(transform.clone()),
                NodeKind::LookupJoin(_) => return None,
                NodeKind::Operator(_) | NodeKind::Consolidate => break,
                NodeKind::Source(_) | NodeKind::Table(_) | NodeKind::Union => {}
            }
        }
        Some(transforms)
    }

    /// The same plan, which also keeps its whole result. A sink that takes no retractions rewrites its rows from that.
    pub fn materialized(mut self) -> Self {
        let spec = OperatorSpec::Materialize { schema: nullable(self.logical.schema().as_arrow()) };
        self.root = PlanNode::operator(spec, "the whole result", vec![self.root])
            .keeping("its rows, to write them again", Cleanup::Never);
        self.with_ids()
    }

    pub(super) fn with_ids(mut self) -> Self {
        let mut next_stateless = self.operators().len();
        self.root.assign_ids(&mut 0, &mut next_stateless);
        self
    }
}

impl Source {
    /// The column of the table's watermark, if the query relies on that.
    pub fn watermark_column(&self) -> Option<usize> {
        if self.lateness.is_empty() {
            return None;
        }
        self.table.watermark.map(|watermark| watermark.column)
    }
}

impl PlanNode {
    /// A node whose id is assigned once its plan is complete.
    pub(super) fn new(kind: NodeKind, inputs: Vec<Self>) -> Self {
        Self { id: NodeId::default(), kind, inputs, description: None, retention: None, defined_by: Vec::new() }
    }

    pub(super) fn operator(spec: OperatorSpec, description: impl Into<String>, inputs: Vec<Self>) -> Self {
        Self::new(NodeKind::Operator(Box::new(spec)), inputs).described(description)
    }

    /// A node that applies `transform` to the rows of this one.
    pub(super) fn then(self, transform: Transform) -> Self {
        Self::new(NodeKind::Transform(transform), vec![self])
    }

    pub(super) fn described(mut self, description: impl Into<String>) -> Self {
        self.description = Some(description.into());
        self
    }

    pub(super) fn keeping(mut self, keeps: impl Into<String>, cleanup: Cleanup) -> Self {
        self.retention = Some(Retention { keeps: keeps.into(), cleanup });
        self
    }

    pub(super) fn defined_by(mut self, logical: &LogicalPlan) -> Self {
        self.defined_by.push(logical.clone());
        self
    }

    pub fn operator_spec(&self) -> Option<&OperatorSpec> {
        match &self.kind {
            NodeKind::Operator(spec) => Some(spec),
            _ => None,
        }
    }

    /// This node and all below it, each after its inputs.
    pub fn post_order(&self) -> Vec<&Self> {
        let mut nodes = Vec::new();
        let mut pending = vec![self];
        while let Some(node) = pending.pop() {
            nodes.push(node);
            pending.extend(&node.inputs);
        }
        nodes.reverse();
        nodes
    }

    /// The nodes from the source with this index up to this one, if that is below it.
    fn path_from(&self, source: usize) -> Option<Vec<&Self>> {
        let mut path = match self.kind {
            NodeKind::Source(index) if index == source => Vec::new(),
            _ => self.inputs.iter().find_map(|input| input.path_from(source))?,
        };
        path.push(self);
        Some(path)
    }

    fn assign_ids(&mut self, next_operator: &mut usize, next_stateless: &mut usize) {
        for input in &mut self.inputs {
            input.assign_ids(next_operator, next_stateless);
        }
        let next = if self.operator_spec().is_some() { next_operator } else { next_stateless };
        self.id = NodeId(*next);
        *next += 1;
    }
}

impl Transform {
    pub fn to_step(&self) -> Step {
        match self.clone() {
            Self::Filter(predicate) => Step::Filter(predicate),
            Self::Project(exprs, schema) => Step::Project(exprs, schema),
            Self::Unnest { lists, keeps_nulls, schema } => Step::Unnest { lists, keeps_nulls, schema },
            Self::PreAggregate(aggregation) => Step::PreAggregate(aggregation),
        }
    }
}

impl Cleanup {
    /// This cleanup if there is a `frontier` to drive it, and else none.
    pub(super) fn given<T>(self, frontier: &Option<T>) -> Self {
        if frontier.is_some() { self } else { Self::Never }
    }
}
