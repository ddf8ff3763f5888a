//! Logical nodes that have no incremental operator. Each runs as a small bounded query, over rows that are kept for it.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::time_attribute::{TimeAttribute, window_column};
use super::{Compiler, Fragment, nodes_of};
use crate::operators::TimeColumn;
use crate::planner::expression::all_columns;
use crate::planner::operator_spec::{OperatorSpec, PassedColumn, Rerun};
use crate::planner::plan::{Cleanup, PlanNode};
use crate::sql::may_fail;
use crate::{Error, Result};

impl Compiler<'_> {
    /// Runs the top node of `plan` over `inputs`: on each window as it closes, or on each partition as it changes.
    ///
    /// `keys` are the columns that partition the rows.
    pub(super) fn rerun(
        &mut self,
        plan: &LogicalPlan,
        inputs: Vec<Fragment>,
        keys: Vec<PassedColumn>,
        description: String,
    ) -> Result<Fragment> {
        let inputs =
            inputs.into_iter().map(|input| self.without_failing_rows(plan, input)).collect::<Result<Vec<_>>>()?;
        let (closing, times) = self.close_by_window(plan, &inputs[0], &keys);
        let cleanup = Cleanup::WindowClose.given(&closing);
        let is_updating = inputs.iter().any(|input| input.is_updating) || !self.gives_final_rows(closing.is_some());
        self.holds_rows_back |= !is_updating;
        let rerun = self.rerun_spec(plan, keys, closing);
        let (spec, keeps) = if is_updating {
            (OperatorSpec::Recompute(rerun), "the rows of its input and of its result")
        } else {
            (OperatorSpec::BufferUntilWatermark(rerun), "the rows of its input")
        };
        let node = PlanNode::operator(spec, description, nodes_of(inputs)).keeping(keeps, cleanup).defined_by(plan);
        Ok(Fragment::new(node, is_updating, times))
    }

    /// The one of `keys` by which partitions close, if any is a window's edge, and the time attributes of the result.
    pub(super) fn close_by_window(
        &mut self,
        plan: &LogicalPlan,
        input: &Fragment,
        keys: &[PassedColumn],
    ) -> (Option<TimeColumn>, Vec<TimeAttribute>) {
        let closing = window_column(&input.times, keys.iter().map(|key| key.input));
        let mut times = TimeAttribute::none_in(plan.schema());
        if let Some(closing) = &closing {
            self.rely_on(&closing.frontier);
            for key in keys {
                times[key.output] = input.times[key.input].after_whole_windows();
            }
        }
        (closing, times)
    }

    /// Runs the top node of `plan`, which keeps its input's columns, on rows once time has passed them, or at the end.
    pub(super) fn buffer_until_watermark(
        &mut self,
        plan: &LogicalPlan,
        input: Fragment,
        closing: Option<TimeColumn>,
        description: String,
    ) -> Result<Fragment> {
        let input = self.without_failing_rows(plan, input)?;
        let mut times = vec![TimeAttribute::None; input.times.len()];
        if let Some(closing) = &closing {
            self.rely_on(&closing.frontier);
            times[closing.column] = input.times[closing.column].clone();
        }
        self.holds_rows_back = true;
        let cleanup = Cleanup::Watermark.given(&closing);
        let spec = OperatorSpec::BufferUntilWatermark(self.rerun_spec(plan, Vec::new(), closing));
        let node = PlanNode::operator(spec, description, vec![input.node])
            .keeping("the rows of its input", cleanup)
            .defined_by(plan);
        Ok(Fragment::append_only(node, times))
    }

    /// Runs a node that has no streaming form over all the rows of its inputs.
    pub(super) fn rerun_whole(&mut self, plan: &LogicalPlan) -> Result<Fragment> {
        if plan.inputs().is_empty() || matches!(plan, LogicalPlan::RecursiveQuery(_)) {
            return Err(Error::new("WITH RECURSIVE cannot run on a stream")
                .with_help("run with --batch, which reads the stream as a table")
                .at_word("recursive"));
        }
        let inputs = plan.inputs().into_iter().map(|input| self.compile(input)).collect::<Result<_>>()?;
        self.rerun(plan, inputs, Vec::new(), plan.display().to_string().to_lowercase())
    }

    fn rerun_spec(&mut self, plan: &LogicalPlan, keys: Vec<PassedColumn>, closing: Option<TimeColumn>) -> Rerun {
        Rerun { node: plan.clone(), keys, closing }
    }

    /// Sets aside the rows on which an argument or a key of `plan` fails. Within the rerun, one would fail them all.
    pub(super) fn without_failing_rows(&mut self, plan: &LogicalPlan, input: Fragment) -> Result<Fragment> {
        let schema = match plan {
            LogicalPlan::Aggregate(aggregate) => aggregate.input.schema(),
            LogicalPlan::Window(window) => window.input.schema(),
            LogicalPlan::Sort(sort) => sort.input.schema(),
            _ => return Ok(input),
        };
        let fallible = fallible_row_expressions(plan)?;
        if fallible.is_empty() {
            return Ok(input);
        }
        let (tried, _) = self.append_columns(input, &fallible, schema)?;
        self.project(tried, &all_columns(schema), schema, schema.as_arrow())
    }
}

/// The keys and arguments that the top node of `plan` evaluates on each row, and that can fail.
fn fallible_row_expressions(plan: &LogicalPlan) -> Result<Vec<Expr>> {
    let mut fallible = Vec::new();
    for expr in plan.expressions() {
        expr.apply(|part| {
            if matches!(
                part,
                Expr::Alias(_) | Expr::AggregateFunction(_) | Expr::WindowFunction(_) | Expr::GroupingSet(_)
            ) {
                return Ok(TreeNodeRecursion::Continue);
            }
            if may_fail(part) {
                fallible.push(part.clone());
            }
            Ok(TreeNodeRecursion::Jump)
        })?;
    }
    Ok(fallible)
}
