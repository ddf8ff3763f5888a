//! The walks over a pipeline's operators.

use datafusion::arrow::array::RecordBatch;

use crate::Result;
use crate::operators::{Changes, Context, Loaded, Operator, Time};
use crate::planner::Node;

/// One micro-batch, as the operators that have state met it.
pub struct BatchLogEntry {
    pub time: Time,
    /// Of each, in the order of [`operators`].
    pub inputs: Vec<Vec<Changes>>,
    /// Whether any rows went in or came out. If not, a later micro-batch makes up for it.
    pub is_eventful: bool,
    /// Whether its inputs alone bring the operators to the same state again.
    pub is_repeatable: bool,
}

/// Runs one micro-batch, given what each branch gave for it, and notes it in `lap`.
pub fn step(
    node: &mut Node,
    branches: &mut [Vec<RecordBatch>],
    context: &mut Context,
    lap: &mut Option<BatchLogEntry>,
) -> Result<Changes> {
    let mut step_all = |inputs: &mut [Node], context: &mut Context| {
        inputs.iter_mut().map(|input| step(input, branches, context, lap)).collect::<Result<Vec<_>>>()
    };
    match node {
        Node::Table(rows) => {
            lap.iter_mut().for_each(|lap| lap.is_eventful |= rows.is_some());
            Ok(Changes::inserts(rows.take().and_then(|rows| rows.get().cloned()).into_iter().collect()))
        }
        Node::Union(inputs) => step_all(inputs, context).map(Changes::merged),
        Node::Steps(steps, input) => steps.step(step_all(std::slice::from_mut(input), context)?, context),
        Node::Consolidate(input) => Changes::merged(step_all(std::slice::from_mut(input), context)?).consolidated(),
        Node::Operator { operator, inputs, meter, .. } => {
            let inputs = step_all(inputs, context)?;
            let noted = lap.as_mut().filter(|_| operator.state_name().is_some()).map(|lap| (lap, inputs.clone()));
            let changes = operator.step(inputs, context)?;
            meter.add_rows(changes.inserted.iter().map(RecordBatch::num_rows).sum());
            if let Some((lap, inputs)) = noted {
                lap.is_eventful |= !inputs.iter().chain([&changes]).all(Changes::is_empty);
                lap.is_repeatable &= !inputs.is_empty() || changes.is_empty();
                lap.inputs.push(inputs);
            }
            Ok(changes)
        }
        Node::Branch(branch) => Ok(Changes::inserts(std::mem::take(&mut branches[*branch]))),
    }
}

/// The operators that have state, in the order in which they step.
pub fn operators(node: &mut Node) -> Vec<&mut Box<dyn Operator>> {
    match node {
        Node::Branch(_) | Node::Table(_) => Vec::new(),
        Node::Union(inputs) => inputs.iter_mut().flat_map(operators).collect(),
        Node::Steps(_, input) | Node::Consolidate(input) => operators(input),
        Node::Operator { operator, inputs, .. } => {
            inputs.iter_mut().flat_map(operators).chain(operator.state_name().map(|_| operator)).collect()
        }
    }
}

/// The rows of tables that the first micro-batch takes.
pub fn tables(node: &mut Node) -> Vec<&mut Option<Loaded>> {
    match node {
        Node::Branch(_) => Vec::new(),
        Node::Table(rows) => vec![rows],
        Node::Steps(_, input) | Node::Consolidate(input) => tables(input),
        Node::Union(inputs) | Node::Operator { inputs, .. } => inputs.iter_mut().flat_map(tables).collect(),
    }
}

pub fn open_rows(node: &mut Node) -> Result<Vec<RecordBatch>> {
    let of_all = |inputs: &mut [Node]| {
        Ok::<_, crate::Error>(inputs.iter_mut().map(open_rows).collect::<Result<Vec<_>>>()?.concat())
    };
    match node {
        Node::Branch(_) | Node::Table(_) => Ok(Vec::new()),
        Node::Union(inputs) => of_all(inputs),
        Node::Consolidate(input) => open_rows(input),
        Node::Steps(steps, input) => steps.open_rows(open_rows(input)?),
        Node::Operator { operator, inputs, .. } => operator.open_rows(of_all(inputs)?),
    }
}

/// See [`Operator::whole_result`].
pub fn whole_result(node: &mut Node, wanted: bool) -> Result<Option<Vec<RecordBatch>>> {
    match node {
        Node::Branch(_) | Node::Table(_) | Node::Union(_) => Ok(None),
        Node::Consolidate(input) => whole_result(input, wanted),
        Node::Steps(steps, input) => whole_result(input, wanted)?.map(|rows| steps.open_rows(rows)).transpose(),
        Node::Operator { operator, .. } => operator.whole_result(wanted),
    }
}

/// Whether `node` will give nothing more, whatever its streams do.
pub fn is_done(node: &Node) -> bool {
    match node {
        Node::Branch(_) => false,
        Node::Table(rows) => rows.is_none(),
        Node::Union(inputs) => inputs.iter().all(is_done),
        Node::Steps(_, input) | Node::Consolidate(input) => is_done(input),
        Node::Operator { operator, .. } => operator.is_done(),
    }
}

/// The size of each operator's state, and what it is called. The meters get the sizes too.
pub fn sizes(node: &Node) -> Vec<(usize, &str)> {
    match node {
        Node::Branch(_) | Node::Table(_) => Vec::new(),
        Node::Union(inputs) => inputs.iter().flat_map(sizes).collect(),
        Node::Steps(_, input) | Node::Consolidate(input) => sizes(input),
        Node::Operator { operator, inputs, name, meter } => {
            let size = operator.size();
            meter.set_bytes(size);
            inputs.iter().flat_map(sizes).chain([(size, name.as_str())]).collect()
        }
    }
}
