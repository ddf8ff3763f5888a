//! Keeps the keys of a join on `<=>` apart from those on `=`.
//!
//! A join has one flag that says whether NULL keys match. DataFusion adds further keys to a join, and regroups inner
//! joins, with no regard to it. So before it does either, keys on `<=>` are put back into the join's condition.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{LogicalPlan, Operator, binary_expr};
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

type Rule = Arc<dyn OptimizerRule + Send + Sync>;

/// `rule`, with the rules that must come before and after it.
pub fn around(rule: Rule) -> Vec<Rule> {
    match rule.name() {
        "extract_equijoin_predicate" | "eliminate_cross_join" => vec![Arc::new(KeysToCondition), rule],
        // Now the conditions are where they belong, and can be keys again.
        "push_down_filter" => vec![rule, Arc::new(KeysToCondition), Arc::new(ExtractEquijoinPredicate::new())],
        _ => vec![rule],
    }
}

/// `rules` without those that [`around`] has added.
pub fn without_null_safe_keys(mut rules: Vec<Rule>) -> Vec<Rule> {
    if let Some(index) = rules.iter().position(|rule| rule.name() == "push_down_filter") {
        rules.drain(index + 1..index + 3);
    }
    rules.retain(|rule| rule.name() != KeysToCondition.name());
    rules
}

#[derive(Debug)]
struct KeysToCondition;

impl OptimizerRule for KeysToCondition {
    fn name(&self) -> &str {
        "null_safe_keys_to_condition"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        match plan {
            LogicalPlan::Join(mut join)
                if join.null_equality == NullEquality::NullEqualsNull
                    && (join.join_type == JoinType::Inner || join.filter.is_some()) =>
            {
                let keys = join.on.drain(..).map(|(left, right)| binary_expr(left, Operator::IsNotDistinctFrom, right));
                join.filter = conjunction(keys.chain(join.filter.take()));
                join.null_equality = NullEquality::NullEqualsNothing;
                Ok(Transformed::yes(LogicalPlan::Join(join)))
            }
            other => Ok(Transformed::no(other)),
        }
    }
}
