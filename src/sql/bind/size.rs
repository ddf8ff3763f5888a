//! Limits on what a query grows to, once its views, common tables, aliases and functions are written out.
//!
//! A short text can stand for a huge plan. Every later pass walks all of it, and most of them by recursion.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::sql::nesting::{MAX_DEPTH, MAX_TYPE_DEPTH};
use crate::{Error, Result};

/// The most operations and names in one expression. Constants do not count.
pub const MAX_EXPRESSION_SIZE: usize = 50_000;

/// The most steps in a plan, and the most operations and names in all of them.
const MAX_STEPS: usize = 20_000;
const MAX_PLAN_SIZE: usize = 500_000;

/// The most operations that a value may pass through, one inside another. The optimiser may merge them all.
const MAX_OPERATION_DEPTH: usize = 4 * MAX_DEPTH;

/// The most conditions, joined by `AND`, that a row may pass through. The optimiser may make one chain of them all.
const MAX_CONDITIONS: usize = 3000;

/// DataFusion visits a subquery twice for each visit of the query around it. This is the most visits of operations in
/// subqueries, where a step counts as so many operations.
const MAX_SUBQUERY_VISITS: usize = 2 * MAX_PLAN_SIZE;
const OPERATIONS_PER_STEP: usize = 10;

/// The most parts in the type of one column, such as the fields of its structs.
const MAX_TYPE_SIZE: usize = 50_000;

pub fn expression_too_large() -> Error {
    Error::new(format!("written out, an expression has more than {MAX_EXPRESSION_SIZE} operations"))
        .with_help("compute a part of it in a subquery")
}

/// The operations and names in `expr`, as the optimiser will write it out.
pub fn written_size(expr: &Expr) -> Result<usize> {
    Ok(extent(expr)?.size)
}

pub fn check_expression(expr: &Expr) -> Result<()> {
    let extent = extent(expr)?;
    if extent.size > MAX_EXPRESSION_SIZE {
        return Err(expression_too_large());
    }
    if extent.depth > MAX_OPERATION_DEPTH {
        return Err(too_deep());
    }
    Ok(())
}

pub fn check_plan(plan: &LogicalPlan) -> Result<()> {
    Totals::default().add(plan, Depth::default())
}

fn too_deep() -> Error {
    Error::new("the query is nested too deeply, with its joins, subqueries and views")
        .with_help("keep a part of it in a table, with CREATE TABLE … AS")
}

#[derive(Default)]
struct Extent {
    size: usize,
    depth: usize,
}

fn extent(expr: &Expr) -> datafusion::common::Result<Extent> {
    let mut whole = Extent::default();
    let mut last_size = 0;
    expr.apply_children(|operand| {
        let operand = extent(operand)?;
        whole.size = whole.size.saturating_add(operand.size);
        whole.depth = whole.depth.max(operand.depth);
        last_size = operand.size;
        Ok(TreeNodeRecursion::Continue)
    })?;
    match expr {
        Expr::Literal(..) | Expr::Alias(_) => return Ok(whole),
        Expr::Column(_) => return Ok(Extent { size: 1, depth: 0 }),
        // `coalesce` will become a `CASE` that has each argument but the last twice: as a test, and as a value.
        Expr::ScalarFunction(call) if call.name() == "coalesce" => {
            whole.size = whole.size.saturating_mul(2) - last_size
        }
        _ => {}
    }
    Ok(Extent { size: whole.size.saturating_add(1), depth: whole.depth + 1 })
}

#[derive(Default)]
struct Totals {
    steps: usize,
    size: usize,
    subquery_visits: usize,
}

/// What lies between a step and the top of the plan.
#[derive(Clone, Copy, Default)]
struct Depth {
    steps: usize,
    operations: usize,
    conditions: usize,
    subqueries: u32,
}

impl Totals {
    fn add(&mut self, plan: &LogicalPlan, mut depth: Depth) -> Result<()> {
        let mut deepest = 0;
        let size_before = self.size;
        if !matches!(plan, LogicalPlan::Values(_)) {
            plan.apply_expressions(|expr| {
                let extent = extent(expr)?;
                self.size = self.size.saturating_add(extent.size);
                deepest = deepest.max(extent.depth);
                if matches!(plan, LogicalPlan::Filter(_) | LogicalPlan::Join(_)) {
                    depth.conditions += split_conjunction(expr).len();
                }
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        self.steps += 1;
        if self.steps > MAX_STEPS || self.size > MAX_PLAN_SIZE {
            let limits = format!("{MAX_STEPS} steps or {MAX_PLAN_SIZE} operations");
            let cause =
                format!("with each view and WITH written out where it is read, the query has more than {limits}");
            return Err(Error::new(cause).with_help("keep a part of it in a table, with CREATE TABLE … AS"));
        }
        if depth.subqueries > 0 {
            self.subquery_visits += (OPERATIONS_PER_STEP + self.size - size_before) << depth.subqueries;
        }
        if self.subquery_visits > MAX_SUBQUERY_VISITS {
            let help = "write some of them as joins, or keep their rows in a table";
            return Err(Error::new("the subqueries in expressions are nested too deeply").with_help(help));
        }
        if depth.conditions > MAX_CONDITIONS {
            let cause = format!("a row would have to meet more than {MAX_CONDITIONS} conditions");
            return Err(Error::new(cause).with_help("write NOT IN (…), or join a table of the values"));
        }
        // Each subquery will become a join.
        plan.apply_subqueries(|_| {
            depth.steps += 1;
            Ok(TreeNodeRecursion::Continue)
        })?;
        depth.steps += 1;
        depth.operations += deepest;
        if depth.steps > MAX_DEPTH || depth.operations > MAX_OPERATION_DEPTH {
            return Err(too_deep());
        }
        if deepest > 0 {
            for field in plan.schema().fields() {
                check_type(field.data_type(), 0, &mut 0)?;
            }
        }
        plan.apply_subqueries(|subquery| {
            self.add(subquery, Depth { subqueries: depth.subqueries + 1, ..depth })?;
            Ok(TreeNodeRecursion::Continue)
        })?;
        plan.inputs().into_iter().try_for_each(|input| self.add(input, depth))
    }
}

/// Checks a type that stands inside `depth` others, and adds its parts to `size`.
fn check_type(data_type: &DataType, depth: usize, size: &mut usize) -> Result<()> {
    *size += 1;
    if depth > MAX_TYPE_DEPTH {
        return Err(crate::sql::nesting::type_too_deep());
    }
    if *size > MAX_TYPE_SIZE {
        let cause = format!("written out, the type of a column has more than {MAX_TYPE_SIZE} fields");
        return Err(Error::new(cause).with_help("put fewer structs into one another"));
    }
    match data_type {
        DataType::List(item) => check_type(item.data_type(), depth + 1, size),
        DataType::Map(entries, _) => check_type(entries.data_type(), depth, size),
        DataType::Struct(fields) => fields.iter().try_for_each(|field| check_type(field.data_type(), depth + 1, size)),
        _ => Ok(()),
    }
}
