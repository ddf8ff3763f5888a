//! Hides long chains such as `a + b + c + …` from the optimiser.
//!
//! To learn the type of a call, DataFusion writes out the name of every call inside it, and it asks at every level. So
//! while a plan is optimised, each long chain is one flat call of all its operands.

use std::hash::{DefaultHasher, Hash, Hasher};

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, internal_err};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::sql::{balanced, is_kernel};

/// A chain of at least this many links is folded.
const MIN_LINKS: usize = 32;

/// Applies `optimize` to `plan`, whose long chains are folded meanwhile.
pub fn with_chains_folded(
    plan: LogicalPlan,
    optimize: impl FnOnce(LogicalPlan) -> Result<LogicalPlan>,
) -> Result<LogicalPlan> {
    let folded = plan.transform_up_with_subqueries(fold_node)?;
    let optimized = optimize(folded.data)?;
    let optimized = optimized.transform_up_with_subqueries(balance_conditions)?.data;
    if !folded.transformed {
        return Ok(optimized);
    }
    let unfold_node =
        |node| rewrite_keeping_names(node, |part| as_chain(part).is_some(), |expr| expr.transform_up(unfold));
    Ok(optimized.transform_up_with_subqueries(unfold_node)?.data)
}

/// The optimiser takes a condition apart at each `AND`, and puts it together as one chain. This balances a long one.
fn balance_conditions(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    if !matches!(node, LogicalPlan::Filter(_) | LogicalPlan::Join(_)) {
        return Ok(Transformed::no(node));
    }
    node.map_expressions(|condition| {
        if split_conjunction(&condition).len() < MIN_LINKS {
            return Ok(Transformed::no(condition));
        }
        Ok(Transformed::yes(balanced(split_conjunction_owned(condition), Expr::and).unwrap_or_default()))
    })
}

/// Comes before the search for common expressions, which compares conditions by a recursion as deep as they are.
#[derive(Debug)]
pub struct BalanceConditions;

impl OptimizerRule for BalanceConditions {
    fn name(&self) -> &str {
        "balance_conditions"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        balance_conditions(plan)
    }
}

fn fold_node(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let schema = match node.inputs()[..] {
        [input] => input.schema().clone(),
        [left, right] if matches!(node, LogicalPlan::Join(_)) => left.schema().join(right.schema())?.into(),
        _ => return Ok(Transformed::no(node)),
    };
    let is_long = |part: &Expr| is_long(part, &schema);
    let fold =
        |part| if is_long(&part) { fold(part, &schema).map(Transformed::yes) } else { Ok(Transformed::no(part)) };
    rewrite_keeping_names(node, is_long, |expr| expr.transform_down(fold))
}

/// Applies `rewrite` to each expression of `node` in which some part `is_sought`.
fn rewrite_keeping_names(
    node: LogicalPlan,
    is_sought: impl Fn(&Expr) -> bool,
    rewrite: impl Fn(Expr) -> Result<Transformed<Expr>>,
) -> Result<Transformed<LogicalPlan>> {
    let names = NamePreserver::new(&node);
    let rewrite_one = |expr: Expr| {
        if !expr.exists(|part| Ok(is_sought(part)))? {
            return Ok(Transformed::no(expr));
        }
        let name = names.save(&expr);
        Ok(rewrite(expr)?.update_data(|expr| name.restore(expr)))
    };
    node.map_expressions(|expr| match expr {
        Expr::GroupingSet(_) => expr.map_children(rewrite_one),
        _ => rewrite_one(expr),
    })
}

/// The first operand of `expr`, if that is a link: a step that needs no coercion, and always evaluates its operands.
fn next_in_chain<'e>(expr: &'e Expr, schema: &DFSchema) -> Option<&'e Expr> {
    match expr {
        Expr::Cast(cast) => Some(&cast.expr),
        Expr::ScalarFunction(call) if is_kernel(expr) => call.args.first(),
        Expr::BinaryExpr(it)
            if matches!(it.op, Operator::Plus | Operator::Minus | Operator::Multiply | Operator::Divide)
                && it.right.get_type(schema).is_ok_and(|it| it.is_floating()) =>
        {
            Some(&it.left)
        }
        _ => None,
    }
}

fn is_long(expr: &Expr, schema: &DFSchema) -> bool {
    std::iter::successors(Some(expr), |link| next_in_chain(link, schema)).nth(MIN_LINKS).is_some()
}

fn fold(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let returns = expr.get_type(schema)?;
    let mut links = Vec::new();
    let mut operands = Vec::new();
    let mut rest = expr;
    while next_in_chain(&rest, schema).is_some() {
        let mut own = Vec::new();
        let take = |operand| {
            own.push(operand);
            Ok(Transformed::yes(Expr::default()))
        };
        links.push(rest.map_children(take)?.data);
        rest = own.remove(0);
        operands.extend(own.into_iter().rev());
    }
    operands.push(rest);
    links.reverse();
    operands.reverse();

    // DataFusion tells calls apart by name.
    let mut hasher = DefaultHasher::new();
    links.hash(&mut hasher);
    let name = format!("chain_{:x}", hasher.finish());
    let signature = Signature::variadic_any(Volatility::Immutable);
    Ok(ScalarUDF::from(Chain { name, links, returns, signature }).call(operands))
}

fn as_chain(expr: &Expr) -> Option<&Chain> {
    let Expr::ScalarFunction(call) = expr else { return None };
    call.func.inner().downcast_ref()
}

fn unfold(expr: Expr) -> Result<Transformed<Expr>> {
    let (Some(chain), Expr::ScalarFunction(call)) = (as_chain(&expr), &expr) else { return Ok(Transformed::no(expr)) };
    let mut operands = call.args.iter().cloned();
    let mut whole = operands.next().unwrap_or_default();
    for link in &chain.links {
        let mut so_far = Some(whole);
        whole = link
            .clone()
            .map_children(|_| Ok(Transformed::yes(so_far.take().or_else(|| operands.next()).unwrap_or_default())))?
            .data;
    }
    Ok(Transformed::new(whole, true, TreeNodeRecursion::Continue))
}

/// A folded chain. It is called with the innermost link's operands, and then the further operands of each other link.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Chain {
    name: String,
    /// Innermost first, with NULLs for their operands.
    links: Vec<Expr>,
    returns: DataType,
    signature: Signature,
}

impl ScalarUDFImpl for Chain {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.returns.clone())
    }

    /// Only the optimiser calls it, on constants. It then keeps the call as it is.
    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        internal_err!("a folded chain is not evaluated")
    }
}
