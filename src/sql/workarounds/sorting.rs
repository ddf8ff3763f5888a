//! Keeps DataFusion from reasoning wrongly about the order of rows.
//!
//! It moves a sort below a union or a join, drops the keys that are constant or equal there, and then no longer knows
//! that above, so it rejects its own plan. And it takes a key that is constant in an aggregate's input for constant in
//! the output, although grouping sets add NULLs, so it drops a sort that is needed.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExprRef};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};

type Plan = Arc<dyn ExecutionPlan>;

/// Comes before sorts are placed, and hides from each aggregate with grouping sets what is known of its input.
#[derive(Debug)]
pub struct ForgetBelowGroupingSets;

impl PhysicalOptimizerRule for ForgetBelowGroupingSets {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let forget = |input: Plan| {
            let known = input.equivalence_properties();
            if known.constants().is_empty() && known.oeq_class().is_empty() && known.eq_group().is_empty() {
                return Ok(Transformed::no(input));
            }
            Ok(Transformed::yes(UnorderedExec::over(input)))
        };
        let visit = |node: Plan| match node.downcast_ref::<AggregateExec>() {
            Some(aggregate) if aggregate.group_expr().has_grouping_set() => node.map_children(forget),
            _ => Ok(Transformed::no(node)),
        };
        Ok(plan.transform_up(visit)?.data)
    }

    fn name(&self) -> &str {
        "forget_below_grouping_sets"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Comes before sorts are placed, and hides what is known of rows that were grouped and then sorted from a later sort.
///
/// DataFusion remembers a unique key by its index, even after a projection has put another column there. Once rows are
/// in the order of that column, it takes them to be in the order of any further keys too.
#[derive(Debug)]
pub struct ForgetUniqueKeys;

impl PhysicalOptimizerRule for ForgetUniqueKeys {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let forget = |input: Plan| {
            if input.exists(sorts_groups)? {
                return Ok(Transformed::yes(UnorderedExec::over(input)));
            }
            Ok(Transformed::no(input))
        };
        let visit = |node: Plan| if needs_order(&node) { node.map_children(forget) } else { Ok(Transformed::no(node)) };
        Ok(plan.transform_up(visit)?.data)
    }

    fn name(&self) -> &str {
        "forget_unique_keys"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Whether `node` is a sort, or a step such as a window that will get a sort below it.
fn needs_order(node: &Plan) -> bool {
    node.is::<SortExec>() || (!node.is::<AggregateExec>() && node.required_input_ordering().iter().any(Option::is_some))
}

/// Whether `node` puts in order the rows that come from a `GROUP BY`.
fn sorts_groups(node: &Plan) -> Result<bool> {
    if !needs_order(node) {
        return Ok(false);
    }
    node.exists(|below: &Plan| Ok(below.downcast_ref::<AggregateExec>().is_some_and(|it| !it.group_expr().is_empty())))
}

/// Comes after all the rules that change the plan, and sorts each input that is not known to be in the order needed.
#[derive(Debug)]
pub struct RestoreSorts;

impl PhysicalOptimizerRule for RestoreSorts {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let visit =
            |node: Plan| {
                let mut requirements = node.required_input_ordering().into_iter();
                node.map_children(|input| {
                    let Some(needed) = requirements.next().flatten().map(|it| it.into_single()) else {
                        return Ok(Transformed::no(input));
                    };
                    if input.equivalence_properties().ordering_satisfy_requirement(needed.clone())? {
                        return Ok(Transformed::no(input));
                    }
                    Ok(Transformed::yes(
                        Arc::new(SortExec::new(needed.into(), input).with_preserve_partitioning(true)) as _
                    ))
                })
            };
        Ok(plan.transform_up(visit)?.data)
    }

    fn name(&self) -> &str {
        "restore_sorts"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Passes rows on as they are, and says nothing of their order or values.
#[derive(Debug)]
struct UnorderedExec {
    input: Plan,
    properties: Arc<PlanProperties>,
}

impl UnorderedExec {
    fn over(input: Plan) -> Plan {
        let nothing = EquivalenceProperties::new(input.schema());
        let properties = Arc::new(input.properties().as_ref().clone().with_eq_properties(nothing));
        Arc::new(Self { input, properties })
    }
}

impl DisplayAs for UnorderedExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for UnorderedExec {
    fn name(&self) -> &str {
        "Unordered"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut inputs: Vec<Plan>) -> Result<Plan> {
        Ok(Self::over(inputs.remove(0)))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }
}
