//! A node of the logical plan that the optimiser moves no condition below. DataFusion has none of its own.
//!
//! It gives the rows of its input as they are. Columns that nothing above it needs are still pruned.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchemaRef, Result};
use datafusion::logical_expr::{Expr, Extension, Limit, LogicalPlan, UserDefinedLogicalNodeCore};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

#[derive(Debug, PartialEq, Eq, PartialOrd, Hash)]
pub struct Barrier {
    pub input: LogicalPlan,
}

impl Barrier {
    pub fn over(input: LogicalPlan) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(Self { input }) })
    }

    /// The barrier that the top node of `plan` is, if it is one.
    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        let LogicalPlan::Extension(extension) = plan else { return None };
        extension.node.as_any().downcast_ref()
    }
}

impl UserDefinedLogicalNodeCore for Barrier {
    fn name(&self) -> &str {
        "Barrier"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.input.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Barrier")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self { input: inputs.swap_remove(0) })
    }

    fn necessary_children_exprs(&self, output_columns: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![output_columns.to_vec()])
    }
}

/// Replaces each barrier of an optimised plan with a node that DataFusion can execute: a limit that limits nothing.
pub fn lower_barriers(plan: LogicalPlan) -> Result<LogicalPlan> {
    let lower = |node: LogicalPlan| {
        let Some(barrier) = Barrier::of(&node) else { return Ok(Transformed::no(node)) };
        Ok(Transformed::yes(LogicalPlan::Limit(Limit { skip: None, fetch: None, input: barrier.input.clone().into() })))
    };
    Ok(plan.transform_up_with_subqueries(lower)?.data)
}

/// DataFusion's rule that drops the nodes above an input with no rows, extended to barriers.
#[derive(Debug)]
pub struct PropagateEmpty(pub Arc<dyn OptimizerRule + Send + Sync>);

impl OptimizerRule for PropagateEmpty {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        match Barrier::of(&plan) {
            Some(Barrier { input: LogicalPlan::EmptyRelation(empty) }) if !empty.produce_one_row => {
                Ok(Transformed::yes(LogicalPlan::EmptyRelation(empty.clone())))
            }
            _ => self.0.rewrite(plan, config),
        }
    }
}
