//! Safeguards: what is added to a planned expression so that DataFusion evaluates it as Spark would, in bounded memory.
//!
//! They are added after the optimiser, which needs to see the plain expressions. Only what the optimiser itself
//! evaluates, as it folds constants, gets them earlier. [`as_written`] takes them away again, so that they change
//! neither the fingerprint of a job's state nor the plan that people read.

mod conditions;
mod floats;
mod frames;
mod sizes;

use std::sync::LazyLock;

pub use conditions::{all_conjuncts, conjuncts, filtered, kernel_may_fail, may_fail};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
pub use floats::normalize_floats;
#[cfg(feature = "cluster")]
pub use frames::Limited;
pub use frames::limit_frames;
#[cfg(feature = "cluster")]
pub use sizes::SizeChecked;
pub use sizes::{Allowance, ResultBudget};

use super::constants::is_constant;
use super::kernel::{Kernel, percentile};

/// A function that gives the value of its one argument, or one that SQL takes for the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Safeguard {
    /// Leaves one zero and one NaN.
    Normalize,
    /// Leaves one NaN.
    NormalizeNan,
    /// Marks a `CASE` that stands for `AND` or `OR`.
    ShortCircuit,
    /// Marks a `CASE` that keeps an aggregate's argument from the rows that its `FILTER` leaves out.
    Filtered,
    /// Fails if a large constant would take too much memory once it is copied to each row.
    Broadcast,
    /// Marks a value that can be NULL, although DataFusion takes it for one that cannot.
    Nullable,
}

impl Safeguard {
    pub fn call(self, value: Expr) -> Expr {
        ScalarUDF::from(self).call(vec![value])
    }

    /// The safeguard and its argument, if `expr` calls one.
    pub fn of(expr: &Expr) -> Option<(Self, &Expr)> {
        let Expr::ScalarFunction(call) = expr else { return None };
        Some((*call.func.inner().downcast_ref::<Self>()?, call.args.first()?))
    }
}

impl ScalarUDFImpl for Safeguard {
    fn name(&self) -> &str {
        match self {
            Self::Normalize => "normalize",
            Self::NormalizeNan => "normalize_nan",
            Self::ShortCircuit => "short_circuit",
            Self::Filtered => "filtered",
            Self::Broadcast => "broadcast",
            Self::Nullable => "nullable",
        }
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> = LazyLock::new(|| Signature::any(1, Volatility::Immutable));
        &SIGNATURE
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let field = &args.arg_fields[0];
        Ok(if *self == Self::Nullable { field.as_ref().clone().with_nullable(true).into() } else { field.clone() })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let normalize = match self {
            Self::Normalize => normalize_floats,
            Self::NormalizeNan => floats::normalize_nans,
            Self::Broadcast => return sizes::broadcast(&call),
            Self::ShortCircuit | Self::Filtered | Self::Nullable => return Ok(call.args[0].clone()),
        };
        Ok(match &call.args[0] {
            ColumnarValue::Array(values) => normalize(values)?.into(),
            ColumnarValue::Scalar(value) => ScalarValue::try_from_array(&normalize(&value.to_array()?)?, 0)?.into(),
        })
    }
}

/// Adds every safeguard to an optimised plan.
pub fn safeguard_plan(plan: LogicalPlan) -> crate::Result<LogicalPlan> {
    let safeguard_node = |node: LogicalPlan| {
        // The filters of a scan are also evaluated above it. The other two hold only constants.
        if matches!(node, LogicalPlan::TableScan(_) | LogicalPlan::Limit(_) | LogicalPlan::Values(_)) {
            return Ok(Transformed::no(node));
        }
        let node = rewrite_expressions(node, add_safeguards)?.data;
        floats::normalize_keys(node).map(Transformed::yes)
    };
    Ok(plan.transform_up_with_subqueries(safeguard_node)?.data)
}

/// Adds every safeguard to a simplified expression over `schema`.
pub fn safeguard_expression(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    Ok(add_safeguards(expr, schema)?.data)
}

/// Adds the safeguards that `expr` needs before its constants are folded.
pub fn safeguard_constants(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    Ok(add_to_constants(expr, schema)?.data)
}

fn add_safeguards(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let add = |part: Expr| {
        floats::normalize_operands(part, schema, &|_| true)?
            .transform_data(|part| Ok(sizes::check_call(part)))?
            .transform_data(sizes::check_constant_operands)?
            .transform_data(|part| Ok(conditions::short_circuit(part)))
    };
    expr.transform_up(add)?.transform_data(|expr| Ok(sizes::check_constant(expr)))
}

fn add_to_constants(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    expr.transform_up(|part| {
        // The optimiser rewrites other calls of `concat_ws`, and would not know them once they are wrapped.
        let is_rewritten = matches!(&part, Expr::ScalarFunction(call) if call.name() == "concat_ws");
        if is_rewritten && !is_constant(&part) {
            return Ok(Transformed::no(part));
        }
        floats::normalize_operands(part, schema, &is_constant)?.transform_data(|part| Ok(sizes::check_call(part)))
    })
}

/// Rewrites the expressions of one node, which keeps the names of its columns.
fn rewrite_expressions(
    node: LogicalPlan,
    rewrite: fn(Expr, &DFSchema) -> Result<Transformed<Expr>>,
) -> Result<Transformed<LogicalPlan>> {
    let schema = merge_schema(&node.inputs());
    let is_named = !matches!(node, LogicalPlan::Sort(_) | LogicalPlan::Values(_));
    let names = NamePreserver::new(&node);
    node.map_expressions(|expr| {
        if is_named { keeping_names(expr, &names, |expr| rewrite(expr, &schema)) } else { rewrite(expr, &schema) }
    })
}

/// Rewrites `expr`, or each key of it if it is a set of groupings, and gives the result the name that it had.
fn keeping_names(
    expr: Expr,
    names: &NamePreserver,
    rewrite: impl Fn(Expr) -> Result<Transformed<Expr>>,
) -> Result<Transformed<Expr>> {
    let rewrite_named = |expr: Expr| {
        let name = names.save(&expr);
        let rewritten = rewrite(expr)?;
        Ok(if rewritten.transformed { rewritten.update_data(|expr| name.restore(expr)) } else { rewritten })
    };
    if let Expr::GroupingSet(_) = expr { expr.map_children(rewrite_named) } else { rewrite_named(expr) }
}

/// The optimiser's first rule, which readies constants to be folded.
#[derive(Debug)]
pub struct SafeguardConstants;

impl OptimizerRule for SafeguardConstants {
    fn name(&self) -> &str {
        "safeguard_constants"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        if let LogicalPlan::TableScan(_) = plan {
            return Ok(Transformed::no(plan));
        }
        rewrite_expressions(plan, add_to_constants)
    }
}

/// `expr` without a safeguard at its top, and with an operator in place of the kernel that stands for it.
///
/// Apply it to the operands first. The result is part of the fingerprint of a job's state, so it must stay as it is.
pub fn as_written(expr: Expr) -> Expr {
    if let Some((time, operator, other)) = super::time_operands(&expr) {
        return datafusion::logical_expr::binary_expr(time.clone(), operator, other.clone());
    }
    match (Safeguard::of(&expr), &expr) {
        (Some((Safeguard::ShortCircuit, case)), _) => conditions::short_circuit_as_written(case),
        (Some((Safeguard::Filtered, Expr::Case(case))), _) => *case.when_then_expr[0].1.clone(),
        (Some((_, value)), _) => value.clone(),
        (None, Expr::ScalarFunction(call)) if ["wall_clock", "whole_days", "within_length"].contains(&call.name()) => {
            call.args[0].clone()
        }
        (None, Expr::ScalarFunction(call)) if let Some(cast) = Kernel::of(call).and_then(Kernel::under_plain_name) => {
            ScalarUDF::from(cast).call(call.args.clone())
        }
        (None, Expr::ScalarFunction(call)) if let Some(exact) = percentile::as_discrete(call) => exact,
        _ => expr,
    }
}
