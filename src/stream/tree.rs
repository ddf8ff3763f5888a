//! The part of a pipeline that runs once a micro-batch, and the walks over it.

use datafusion::arrow::array::RecordBatch;
use weir_core::Changes;

use crate::Result;
use crate::operators::{Context, LoadedTable, Meter, Operator, Steps, Time};

pub enum Node {
    /// What the branch with this index gave since the last micro-batch.
    Branch(usize),
    /// The rows of a bounded query, until the first micro-batch takes them.
    Table(Option<LoadedTable>),
    Union(Vec<Node>),
    Steps(Steps, Box<Node>),
    /// Cancels each retraction against an insertion of the same row.
    Consolidate(Box<Node>),
    /// An operator with state.
    Operator {
        operator: Box<dyn Operator>,
        inputs: Vec<Node>,
        /// What messages call its state.
        name: String,
        meter: Meter,
    },
}

/// An entry of the write-ahead log: what went into each operator in one micro-batch.
pub struct BatchLogEntry {
    pub time: Time,
    /// The inputs of each operator, in the order of [`operators`].
    pub inputs: Vec<Vec<Changes>>,
    /// Whether any rows went in or came out. If not, the entry need not be stored: a later one's time makes up for it.
    pub is_eventful: bool,
    /// Whether replaying it brings the operators to the same state again. If not, a snapshot must be taken.
    pub is_repeatable: bool,
}

impl BatchLogEntry {
    fn record(&mut self, inputs: Vec<Changes>, output: &Changes) {
        self.is_eventful |= !output.is_empty() || inputs.iter().any(|input| !input.is_empty());
        // An operator with no inputs reads a table, which may have changed by the time of the replay.
        if inputs.is_empty() && !output.is_empty() {
            self.is_repeatable = false;
        }
        self.inputs.push(inputs);
    }
}

impl Node {
    fn inputs(&self) -> &[Self] {
        match self {
            Self::Branch(_) | Self::Table(_) => &[],
            Self::Steps(_, input) | Self::Consolidate(input) => std::slice::from_ref(input),
            Self::Union(inputs) | Self::Operator { inputs, .. } => inputs,
        }
    }

    fn inputs_mut(&mut self) -> &mut [Self] {
        match self {
            Self::Branch(_) | Self::Table(_) => &mut [],
            Self::Steps(_, input) | Self::Consolidate(input) => std::slice::from_mut(input),
            Self::Union(inputs) | Self::Operator { inputs, .. } => inputs,
        }
    }
}

/// Runs one micro-batch, given what each branch gave for it. It is recorded in `log`, if there is one.
pub fn step(
    node: &mut Node,
    branches: &mut [Changes],
    context: &mut Context,
    log: &mut Option<BatchLogEntry>,
) -> Result<Changes> {
    let inputs = node.inputs_mut().iter_mut().map(|input| step(input, branches, context, log));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    match node {
        Node::Branch(index) => Ok(std::mem::take(&mut branches[*index])),
        Node::Table(table) => {
            let Some(table) = table.take() else { return Ok(Changes::default()) };
            if let Some(log) = log {
                log.is_eventful = true;
            }
            Ok(Changes::inserts(table.get().cloned().into_iter().collect()))
        }
        Node::Union(_) => Ok(Changes::merged(inputs)),
        Node::Steps(steps, _) => steps.process(inputs, context),
        Node::Consolidate(_) => Changes::merged(inputs).consolidated(),
        Node::Operator { operator, meter, .. } => {
            let logged_inputs = if log.is_some() { inputs.clone() } else { Vec::new() };
            let output = operator.process(inputs, context)?;
            meter.add_rows(output.inserted.iter().map(RecordBatch::num_rows).sum());
            if let Some(log) = log {
                log.record(logged_inputs, &output);
            }
            Ok(output)
        }
    }
}

/// The operators, in the order in which they step. That is the order of their ids in the plan.
pub fn operators(node: &mut Node) -> Vec<&mut Box<dyn Operator>> {
    match node {
        Node::Operator { operator, inputs, .. } => inputs.iter_mut().flat_map(operators).chain([operator]).collect(),
        other => other.inputs_mut().iter_mut().flat_map(operators).collect(),
    }
}

/// The rows of the tables that the first micro-batch takes. Each is `None` once it has.
pub fn tables(node: &mut Node) -> Vec<&mut Option<LoadedTable>> {
    match node {
        Node::Table(table) => vec![table],
        other => other.inputs_mut().iter_mut().flat_map(tables).collect(),
    }
}

/// The rows of the result that are not final yet, as they stand.
pub fn open_rows(node: &mut Node) -> Result<Vec<RecordBatch>> {
    let mut rows = Vec::new();
    for input in node.inputs_mut() {
        rows.extend(open_rows(input)?);
    }
    match node {
        Node::Steps(steps, _) => steps.open_rows(rows),
        Node::Operator { operator, .. } => operator.open_rows(rows),
        Node::Branch(_) | Node::Table(_) | Node::Union(_) | Node::Consolidate(_) => Ok(rows),
    }
}

/// Whether the last operator holds the whole result, so that [`materialized_result`] can give it.
pub fn is_materialized(node: &Node) -> bool {
    match node {
        Node::Branch(_) | Node::Table(_) | Node::Union(_) => false,
        Node::Consolidate(input) | Node::Steps(_, input) => is_materialized(input),
        Node::Operator { operator, .. } => operator.is_materialized(),
    }
}

/// All the rows of the result. There are none unless it [`is_materialized`].
pub fn materialized_result(node: &Node) -> Result<Vec<RecordBatch>> {
    match node {
        Node::Consolidate(input) => materialized_result(input),
        Node::Steps(steps, input) => steps.apply_again(&materialized_result(input)?),
        Node::Operator { operator, .. } if operator.is_materialized() => operator.materialized_result(),
        Node::Branch(_) | Node::Table(_) | Node::Union(_) | Node::Operator { .. } => Ok(Vec::new()),
    }
}

/// Whether `node` will give nothing more, whatever its streams do.
pub fn is_done(node: &Node) -> bool {
    match node {
        Node::Branch(_) => false,
        Node::Table(table) => table.is_none(),
        Node::Operator { operator, .. } => operator.is_done(),
        Node::Union(_) | Node::Steps(..) | Node::Consolidate(_) => node.inputs().iter().all(is_done),
    }
}

/// The size of each operator's state, and what that is called. The operators' meters get the sizes too.
pub fn sizes(node: &Node) -> Vec<(usize, &str)> {
    let mut all: Vec<_> = node.inputs().iter().flat_map(sizes).collect();
    if let Node::Operator { operator, name, meter, .. } = node {
        let size = operator.state_size();
        meter.set_bytes(size);
        all.push((size, name));
    }
    all
}
