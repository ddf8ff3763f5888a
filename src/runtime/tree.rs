//! The walks over a pipeline's operators.

use datafusion::arrow::array::RecordBatch;

use crate::Result;
use crate::operator::{Changes, Context, Operator};
use crate::plan::Node;

/// Runs one micro-batch, given what each branch gave for it.
pub fn step(node: &mut Node, branches: &mut [Vec<RecordBatch>], context: &mut Context) -> Result<Changes> {
    let mut step_all = |inputs: &mut [Node], context: &mut Context| {
        inputs.iter_mut().map(|input| step(input, branches, context)).collect::<Result<Vec<_>>>()
    };
    match node {
        Node::Table(rows) => {
            Ok(Changes::inserts(rows.take().and_then(|rows| rows.get().cloned()).into_iter().collect()))
        }
        Node::Union(inputs) => step_all(inputs, context).map(Changes::merged),
        Node::Steps(steps, input) => steps.step(step_all(std::slice::from_mut(input), context)?, context),
        Node::Operator { operator, inputs, .. } => operator.step(step_all(inputs, context)?, context),
        Node::Branch(branch) => Ok(Changes::inserts(std::mem::take(&mut branches[*branch]))),
    }
}

pub fn open_rows(node: &mut Node) -> Result<Vec<RecordBatch>> {
    let of_all = |inputs: &mut [Node]| {
        Ok::<_, crate::Error>(inputs.iter_mut().map(open_rows).collect::<Result<Vec<_>>>()?.concat())
    };
    match node {
        Node::Branch(_) | Node::Table(_) => Ok(Vec::new()),
        Node::Union(inputs) => of_all(inputs),
        Node::Steps(steps, input) => steps.open_rows(open_rows(input)?),
        Node::Operator { operator, inputs, .. } => operator.open_rows(of_all(inputs)?),
    }
}

/// Whether `node` will give nothing more, whatever its streams do.
pub fn is_done(node: &Node) -> bool {
    match node {
        Node::Branch(_) => false,
        Node::Table(rows) => rows.is_none(),
        Node::Union(inputs) => inputs.iter().all(is_done),
        Node::Steps(_, input) => is_done(input),
        Node::Operator { operator, .. } => operator.is_done(),
    }
}

/// The size of each operator's state, and what it is called.
pub fn sizes(node: &Node) -> Vec<(usize, &str)> {
    match node {
        Node::Branch(_) | Node::Table(_) => Vec::new(),
        Node::Union(inputs) => inputs.iter().flat_map(sizes).collect(),
        Node::Steps(_, input) => sizes(input),
        Node::Operator { operator, inputs, name } => {
            inputs.iter().flat_map(sizes).chain([(operator.size(), name.as_str())]).collect()
        }
    }
}
