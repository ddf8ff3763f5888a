//! The part of a pipeline that runs once a micro-batch, and the walks over it.

use datafusion::arrow::array::RecordBatch;
use weir_core::Changes;

use crate::Result;
use crate::operators::{LoadedTable, Meter, Resources, ResultSample, Round, Step, Steps, Task, Time, consolidate};
use crate::planner::NodeId;

pub enum Node {
    /// What the branch with this index gave since the last micro-batch.
    Branch(usize),
    /// The rows of a bounded query, until the first micro-batch takes them.
    Table(Option<LoadedTable>),
    Union(Vec<Node>),
    Steps(Steps, Box<Node>),
    /// Cancels each retraction against an insertion of the same row.
    Consolidate(Box<Node>),
    Operator(Box<OperatorNode>, Vec<Node>),
}

/// An operator with state.
pub struct OperatorNode {
    pub id: NodeId,
    pub task: Task,
    pub meter: Meter,
    /// Whether its inputs have given all that they have in the current micro-batch.
    has_all_input: bool,
}

impl OperatorNode {
    pub fn new(id: NodeId, task: Task, meter: Meter) -> Self {
        Self { id, task, meter, has_all_input: false }
    }

    fn is_complete(&self) -> bool {
        self.has_all_input && !self.task.has_work()
    }
}

/// What a node gives in one round of a micro-batch.
pub struct RoundOutput {
    pub changes: Changes,
    /// Whether it has nothing more in this micro-batch.
    pub is_complete: bool,
}

impl Node {
    fn inputs(&self) -> &[Self] {
        match self {
            Self::Branch(_) | Self::Table(_) => &[],
            Self::Steps(_, input) | Self::Consolidate(input) => std::slice::from_ref(input),
            Self::Union(inputs) | Self::Operator(_, inputs) => inputs,
        }
    }

    fn inputs_mut(&mut self) -> &mut [Self] {
        match self {
            Self::Branch(_) | Self::Table(_) => &mut [],
            Self::Steps(_, input) | Self::Consolidate(input) => std::slice::from_mut(input),
            Self::Union(inputs) | Self::Operator(_, inputs) => inputs,
        }
    }
}

/// Runs one round of a micro-batch, given what each branch gave for that. It is called until its output is complete.
pub fn run_round(root: &mut Node, branches: &mut [Changes], round: &mut Round) -> Result<RoundOutput> {
    let output = pull(root, branches, round)?;
    if output.is_complete {
        for operator in operators(root) {
            operator.has_all_input = false;
        }
    }
    Ok(output)
}

/// An operator takes more from its inputs only once it has worked off what they gave before.
fn pull(node: &mut Node, branches: &mut [Changes], round: &mut Round) -> Result<RoundOutput> {
    let wants_input = match node {
        Node::Operator(operator, _) => !operator.has_all_input && !operator.task.has_work(),
        _ => true,
    };
    let mut inputs = Vec::new();
    let mut is_complete = true;
    if wants_input {
        for input in node.inputs_mut() {
            let output = pull(input, branches, round)?;
            inputs.push(output.changes);
            is_complete &= output.is_complete;
        }
    }
    let workers = &round.resources.workers;
    let changes = match node {
        Node::Branch(index) => std::mem::take(&mut branches[*index]),
        Node::Table(table) => Changes::inserts(Vec::from_iter(table.take().and_then(|table| table.get().cloned()))),
        Node::Union(_) => Changes::merged(inputs),
        Node::Steps(steps, _) => steps.apply_to_changes(Changes::merged(inputs), workers, &mut round.failed)?,
        Node::Consolidate(_) => consolidate(Changes::merged(inputs), workers)?,
        Node::Operator(operator, _) => {
            if wants_input {
                operator.has_all_input = is_complete;
                operator.task.accept(inputs, is_complete, round)?;
            }
            let changes = if operator.task.has_work() { operator.task.advance(round)? } else { Changes::default() };
            operator.meter.add_rows(changes.inserted.iter().map(RecordBatch::num_rows).sum());
            is_complete = operator.is_complete();
            changes
        }
    };
    Ok(RoundOutput { changes, is_complete })
}

/// The operators, in the order in which they run. That is the order of their ids in the plan.
pub fn operators(node: &mut Node) -> Vec<&mut OperatorNode> {
    fn collect<'a>(node: &'a mut Node, all: &mut Vec<&'a mut OperatorNode>) {
        match node {
            Node::Operator(operator, inputs) => {
                inputs.iter_mut().for_each(|input| collect(input, all));
                all.push(operator);
            }
            other => other.inputs_mut().iter_mut().for_each(|input| collect(input, all)),
        }
    }
    let mut all = Vec::new();
    collect(node, &mut all);
    all
}

/// The rows of the tables that the first micro-batch takes. Each is `None` once it has.
pub fn tables(node: &mut Node) -> Vec<&mut Option<LoadedTable>> {
    match node {
        Node::Table(table) => vec![table],
        other => other.inputs_mut().iter_mut().flat_map(tables).collect(),
    }
}

/// A time for reading state between micro-batches.
pub fn no_time(source_count: usize) -> Time {
    Time::new(vec![0; source_count], 0, false).held_back()
}

/// The rows of the result that are not final yet, as they stand.
pub fn open_rows(node: &mut Node, time: &Time, resources: &Resources) -> Result<Vec<RecordBatch>> {
    let mut rows = Vec::new();
    for input in node.inputs_mut() {
        rows.extend(open_rows(input, time, resources)?);
    }
    match node {
        Node::Steps(steps, _) => steps.apply_again(&rows),
        Node::Operator(operator, _) => operator.task.open_rows(rows, time, resources),
        Node::Branch(_) | Node::Table(_) | Node::Union(_) | Node::Consolidate(_) => Ok(rows),
    }
}

/// If the last operator holds the whole result, the steps that make the rows of `node` of that.
pub fn steps_after_materialized(node: &Node) -> Option<Steps> {
    match node {
        Node::Branch(_) | Node::Table(_) | Node::Union(_) => None,
        Node::Consolidate(input) => steps_after_materialized(input),
        Node::Steps(steps, input) => {
            let mut all = steps_after_materialized(input)?;
            all.0.extend(steps.0.iter().cloned());
            Some(all)
        }
        Node::Operator(operator, _) => operator.task.is_materialized().then(Steps::default),
    }
}

/// Whether the last operator's state gives the same rows of `node` in every run, so that no copy of them is needed.
pub fn is_materialized_for_good(node: &Node) -> bool {
    steps_after_materialized(node).is_some_and(|steps| !steps.0.iter().any(|step| matches!(step, Step::Lookup(_))))
}

/// The rows of the result that up to `max_entries` of state make. There are none unless the last operator holds them.
pub fn materialized_result(
    node: &mut Node,
    max_entries: usize,
    time: &Time,
    resources: &Resources,
) -> Result<ResultSample> {
    let (Some(steps), Some(last)) = (steps_after_materialized(node), operators(node).pop()) else {
        return Ok(ResultSample::default());
    };
    let sample = last.task.result(max_entries, time, resources)?;
    Ok(ResultSample { rows: steps.apply_again(&sample.rows)?, ..sample })
}

/// Lets the operators under `node` give their rows in any order, up to and including the nearest on each path.
pub fn relax_order(node: &mut Node) {
    match node {
        Node::Operator(operator, _) => operator.task.keeps_order = false,
        other => other.inputs_mut().iter_mut().for_each(relax_order),
    }
}

/// Whether `node` will give nothing more, whatever its streams do.
pub fn is_done(node: &Node) -> bool {
    match node {
        Node::Branch(_) => false,
        Node::Table(table) => table.is_none(),
        Node::Operator(operator, _) => operator.task.is_done(),
        Node::Union(_) | Node::Steps(..) | Node::Consolidate(_) => node.inputs().iter().all(is_done),
    }
}
