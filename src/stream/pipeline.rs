//! Builds the running form of a streaming plan.
//!
//! Stateless nodes are chained onto what comes before them. Those that follow a source make up its *branch*, which runs
//! on whichever core decodes a chunk. The rest of the plan becomes a tree of [`Node`]s, which runs once a micro-batch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;

use super::tree::{Node, OperatorNode, is_materialized_for_good, relax_order};
use crate::Result;
use crate::batch::{rerun_function, rerun_in_pieces};
use crate::catalog::Table;
use crate::operators::{
    BatchQuery, BufferUntilEnd, BufferUntilWatermark, DistinctFilter, FinalAggregate, HopAggregate, Join, Lateness,
    Limit, LoadedTable, LookupJoin, Materialize, Meter, NotIn, Operator, OverAggregate, QuantileAggregate, Recompute,
    ReloadedTable, RetractingAggregate, SessionAggregate, StateSize, Step, Steps, Task, TopN, UpdatingAggregate,
    UpdatingOver,
};
use crate::planner::{
    NodeId, NodeKind, NodeMetrics, NodeUsage, OperatorSpec, PlanNode, Rerun, StreamingPlan, Transform, nullable,
};

/// A streaming query, ready to run. Two that are built from one plan share nothing that changes.
pub struct Pipeline {
    pub plan: Arc<StreamingPlan>,
    /// One for each source of the plan.
    pub branches: Vec<Branch>,
    /// The bounded queries to run before the first row, and where their rows go.
    pub tables: Vec<(LogicalPlan, LoadedTable)>,
    pub root: Node,
    /// The batch queries that format 1 reran in place of some operators, by the numbers of their ids.
    pub format_1_queries: BTreeMap<usize, BatchQuery>,
    /// One for each node of the plan, by its id.
    probes: Vec<Probe>,
}

/// The part of a query that runs on each chunk of one stream, on any core.
#[derive(Clone, Debug)]
pub struct Branch {
    pub table: Arc<Table>,
    /// The columns of the table that the steps start from.
    pub columns: Vec<usize>,
    /// Columns of the table that must not be NULL.
    pub event_times: Vec<usize>,
    pub steps: Steps,
    /// The same steps as the plan has them, for another process to build. `None` if they look rows up in a table.
    pub transforms: Option<Vec<Transform>>,
    /// A row is late once any of these says so.
    pub lateness: Vec<Lateness>,
    /// The index of its query in the job.
    pub query: usize,
    /// The names of the streams whose watermarks its query relies on.
    pub awaited_streams: String,
}

impl Branch {
    /// The column of the table's watermark, if the branch relies on that.
    pub fn watermark_column(&self) -> Option<usize> {
        if self.lateness.is_empty() {
            return None;
        }
        self.table.watermark.map(|watermark| watermark.column)
    }
}

/// Where the rows and the bytes of one node are read from.
#[derive(Default)]
struct Probe {
    meter: Meter,
    /// For a node that holds a table.
    table: Option<LoadedTable>,
}

impl Pipeline {
    /// Makes the operators of `plan`, with no state. Reruns are planned with the settings of `state`.
    pub fn build(plan: Arc<StreamingPlan>, state: &SessionState) -> Result<Self> {
        let probes = plan.nodes().iter().map(|_| Probe::default()).collect();
        let mut builder = Builder { state, branches: bare_branches(&plan), tables: Vec::new(), probes };
        let root = builder.build(&plan.root)?;
        let mut format_1_queries = BTreeMap::new();
        for node in plan.nodes() {
            if let Some(OperatorSpec::RetractingAggregate { .. } | OperatorSpec::UpdatingOver(_)) = node.operator_spec()
                && let Some(query) = node.defined_by.first()
            {
                format_1_queries.insert(node.id.0, rerun_function(query, state)?);
            }
        }
        let Builder { branches, tables, probes, .. } = builder;
        Ok(Self { plan, branches, tables, root, format_1_queries, probes })
    }

    /// The same pipeline, with `steps` applied to its result.
    pub fn followed_by(self, steps: Steps) -> Self {
        Self { root: Node::Steps(steps, Box::new(self.root)), ..self }
    }

    /// What each node of the plan has given, and what it held when it was last measured.
    pub fn metrics(&self) -> NodeMetrics {
        self.plan.root.metrics(&|id| self.usage(id))
    }

    fn usage(&self, id: NodeId) -> NodeUsage {
        let probe = &self.probes[id.0];
        if let Some(rows) = probe.table.as_ref().and_then(|table| table.get()) {
            let state = StateSize { memory_bytes: rows.get_array_memory_size() as u64, disk_bytes: 0 };
            return NodeUsage { rows: rows.num_rows(), state };
        }
        NodeUsage { rows: probe.meter.rows(), state: probe.meter.state() }
    }
}

/// A branch for each source of `plan`, with no steps yet.
fn bare_branches(plan: &StreamingPlan) -> Vec<Branch> {
    let awaited = plan.sources.iter().filter(|source| source.watermark_column().is_some());
    let names: BTreeSet<&str> = awaited.map(|source| source.table.name.as_str()).collect();
    let awaited_streams = Vec::from_iter(names).join(", ");
    let mut branches = Vec::new();
    for (index, source) in plan.sources.iter().enumerate() {
        branches.push(Branch {
            table: source.table.clone(),
            columns: source.columns.clone(),
            event_times: source.event_times.clone(),
            steps: Steps::default(),
            transforms: plan.transforms_after(index),
            lateness: source.lateness.clone(),
            query: 0,
            awaited_streams: awaited_streams.clone(),
        });
    }
    branches
}

/// `node`, for a result whose changes nobody needs, since it is read from the last operator's state.
fn without_consolidation(node: Node) -> Node {
    match node {
        Node::Consolidate(input) => *input,
        other => other,
    }
}

struct Builder<'a> {
    state: &'a SessionState,
    branches: Vec<Branch>,
    tables: Vec<(LogicalPlan, LoadedTable)>,
    probes: Vec<Probe>,
}

impl Builder<'_> {
    fn build(&mut self, node: &PlanNode) -> Result<Node> {
        let meter = self.probes[node.id.0].meter.clone();
        let built = match &node.kind {
            NodeKind::Table(query) => return Ok(Node::Table(Some(self.load(node.id, query)))),
            NodeKind::Operator(spec) => {
                let mut inputs = self.build_inputs(node)?;
                match **spec {
                    OperatorSpec::Materialize { .. } if is_materialized_for_good(&inputs[0]) => {
                        return Ok(self.chain(without_consolidation(inputs.remove(0)), &Step::Count(meter)));
                    }
                    OperatorSpec::Limit { .. } => {}
                    _ => inputs.iter_mut().for_each(relax_order),
                }
                let task = Task::new(self.operator(node.id, spec)?.into());
                return Ok(Node::Operator(Box::new(OperatorNode::new(node.id, task, meter)), inputs));
            }
            NodeKind::Source(index) => Node::Branch(*index),
            NodeKind::Union => Node::Union(self.build_inputs(node)?),
            NodeKind::Consolidate => Node::Consolidate(Box::new(self.build(&node.inputs[0])?)),
            NodeKind::Transform(transform) => {
                let input = self.build(&node.inputs[0])?;
                self.chain(input, &transform.to_step())
            }
            NodeKind::LookupJoin(join) => {
                let input = self.build(&node.inputs[0])?;
                let Node::Table(Some(table)) = self.build(&node.inputs[1])? else {
                    return Err(crate::Error::internal("a lookup join has no table"));
                };
                let lookup = LookupJoin::new(join.spec.clone(), join.stream_side, join.is_null_aware, table)?;
                self.chain(input, &Step::Lookup(Arc::new(lookup)))
            }
        };
        // Tables and operators count their own rows. Another node's are counted only if they are shown.
        Ok(if node.description.is_some() { self.chain(built, &Step::Count(meter)) } else { built })
    }

    fn build_inputs(&mut self, node: &PlanNode) -> Result<Vec<Node>> {
        node.inputs.iter().map(|input| self.build(input)).collect()
    }

    /// Adds `step` after `node`. It goes into the branches under that, unless an operator stands between.
    fn chain(&mut self, node: Node, step: &Step) -> Node {
        match node {
            Node::Branch(index) => {
                self.branches[index].steps.0.push(step.clone());
                node
            }
            Node::Union(inputs) => Node::Union(inputs.into_iter().map(|input| self.chain(input, step)).collect()),
            Node::Steps(mut steps, input) => {
                steps.0.push(step.clone());
                Node::Steps(steps, input)
            }
            Node::Table(_) | Node::Consolidate(_) | Node::Operator(..) => {
                Node::Steps(Steps(vec![step.clone()]), Box::new(node))
            }
        }
    }

    /// Has the bounded `query` of the node `id` run when the job starts, and gives the cell that its rows will be in.
    fn load(&mut self, id: NodeId, query: &LogicalPlan) -> LoadedTable {
        let rows = LoadedTable::default();
        self.tables.push((query.clone(), rows.clone()));
        self.probes[id.0].table = Some(rows.clone());
        rows
    }

    fn operator(&mut self, id: NodeId, spec: &OperatorSpec) -> Result<Box<dyn Operator>> {
        Ok(match spec.clone() {
            OperatorSpec::FinalAggregate { aggregation, closing } => {
                Box::new(FinalAggregate::new(aggregation, closing)?)
            }
            OperatorSpec::UpdatingAggregate { aggregation, closing } => {
                Box::new(UpdatingAggregate::new(aggregation, closing)?)
            }
            OperatorSpec::QuantileAggregate { aggregation, closing } => {
                Box::new(QuantileAggregate::new(aggregation, closing)?)
            }
            OperatorSpec::RetractingAggregate { spec, .. } => Box::new(RetractingAggregate::new(spec)?),
            OperatorSpec::DistinctFilter { input, key_count, distincts, closing, keeps_order } => {
                Box::new(DistinctFilter::new(&input, key_count, distincts, closing, keeps_order)?)
            }
            OperatorSpec::HopAggregate { grouping, window } => {
                Box::new(HopAggregate::new(grouping.aggregation, grouping.edges, window, grouping.frontier)?)
            }
            OperatorSpec::SessionAggregate { grouping, sessions } => {
                Box::new(SessionAggregate::new(grouping.aggregation, grouping.edges, grouping.frontier, sessions)?)
            }
            OperatorSpec::Join { spec, defers_unmatched, is_updating } => {
                Box::new(Join::new(spec, defers_unmatched, is_updating)?)
            }
            OperatorSpec::NotIn(sides) => Box::new(NotIn::new(sides)?),
            OperatorSpec::ReloadedTable { query } => {
                Box::new(ReloadedTable::new(self.load(id, &query), &nullable(query.schema().as_arrow()))?)
            }
            OperatorSpec::TopN(spec) => Box::new(TopN::new(spec)?),
            OperatorSpec::Over(spec) => Box::new(OverAggregate::new(spec)?),
            OperatorSpec::UpdatingOver(spec) => Box::new(UpdatingOver::new(spec)?),
            OperatorSpec::BufferUntilWatermark(Rerun { node, keys, closing }) => {
                let inputs: Vec<_> = node.inputs().iter().map(|input| nullable(input.schema().as_arrow())).collect();
                let keys: Vec<_> = keys.iter().map(|key| (key.input, key.output)).collect();
                let query = rerun_function(&node, self.state)?;
                match &inputs[..] {
                    [input] if closing.is_none() && keys.is_empty() => {
                        Box::new(BufferUntilEnd::new(query, rerun_in_pieces(&node, self.state), input)?)
                    }
                    _ => Box::new(BufferUntilWatermark::new(query, closing, &inputs, &keys)?),
                }
            }
            OperatorSpec::Recompute(rerun) => Box::new(self.recompute(rerun)?),
            OperatorSpec::Limit { skip, fetch } => Box::new(Limit { skip, fetch }),
            OperatorSpec::Materialize { schema } => Box::new(Materialize::new(&schema)?),
        })
    }

    fn recompute(&self, Rerun { node, keys, closing }: Rerun) -> Result<Recompute> {
        let mut keyed_schemas = Vec::new();
        for input in node.inputs() {
            keyed_schemas.push((nullable(input.schema().as_arrow()), keys.iter().map(|key| key.input).collect()));
        }
        keyed_schemas.push((nullable(node.schema().as_arrow()), keys.iter().map(|key| key.output).collect()));
        Recompute::new(rerun_function(&node, self.state)?, closing, &keyed_schemas)
    }
}
