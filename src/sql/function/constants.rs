//! Refuses a constant that would make an expression fail on every row, before any row is read.
//!
//! On a stream such a mistake would otherwise turn each row into a bad one.

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, ExprSchemable, Operator, lit};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExprRef;

use super::date_pattern::DatePattern;
use super::java_regex::JavaRegex;
use super::kernel::arithmetic::by_zero;
use super::safeguard::{may_fail, safeguard_constants, safeguard_expression};
use crate::{Error, Result};

/// Functions that are tried on a sample row, and the arguments that must be constant for a failure to say anything.
const TRIED: [(&str, &[usize]); 18] = [
    ("approx_percentile", &[1, 2]),
    ("bit_get", &[1]),
    ("date_format", &[1]),
    ("decode", &[1]),
    ("encode", &[1]),
    ("format_string", &[0]),
    ("from_utc_timestamp", &[1]),
    ("make_date", &[]),
    ("make_timestamp", &[4]),
    ("next_day", &[1]),
    ("percentile", &[1]),
    ("percentile_disc", &[1]),
    ("sha2", &[1]),
    ("slice", &[]),
    ("split_part", &[2]),
    ("timestampadd", &[0]),
    ("timestampdiff", &[0]),
    ("to_utc_timestamp", &[1]),
];

/// The number in a sample row. As a year it is a leap year, and as a month it has 31 days.
const SAMPLE_NUMBER: i32 = 8;

/// Whether `expr` has one value for all rows and all times.
pub fn is_constant(expr: &Expr) -> bool {
    let varies = |node: &Expr| {
        Ok(node.is_volatile_node()
            || matches!(
                node,
                Expr::AggregateFunction(_)
                    | Expr::Column(_)
                    | Expr::Exists(_)
                    | Expr::GroupingSet(_)
                    | Expr::InSubquery(_)
                    | Expr::OuterReferenceColumn(..)
                    | Expr::Placeholder(_)
                    | Expr::ScalarSubquery(_)
                    | Expr::SetComparison(_)
                    | Expr::Unnest(_)
                    | Expr::WindowFunction(_)
            ))
    };
    !expr.exists(varies).unwrap_or(true)
}

/// Fails if a constant in `expr`, which is over `schema`, would fail on every row that reaches it.
pub fn check_constants(expr: &Expr, schema: &DFSchema, state: &SessionState) -> Result<()> {
    let checker = Checker { schema, state };
    // Each part, and whether it is in a branch that perhaps no row takes.
    let mut pending = vec![(expr, false)];
    while let Some((part, is_in_branch)) = pending.pop() {
        if is_closed_constant(part) {
            if !is_in_branch && may_fail(part) && !fails_on_purpose(part) {
                checker.evaluate(part)?;
            }
            continue;
        }
        if let Expr::ScalarFunction(call) = part {
            checker.check_arguments(call, is_in_branch)?;
        }
        let mut is_first = true;
        part.apply_children(|operand| {
            pending.push((operand, is_in_branch || (!is_first && has_branches(part))));
            is_first = false;
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    Ok(())
}

fn is_closed_constant(expr: &Expr) -> bool {
    is_constant(expr)
        && !expr.exists(|node| Ok(matches!(node, Expr::Lambda(_) | Expr::LambdaVariable(_)))).unwrap_or(true)
}

/// Whether `expr` may leave all operands but its first alone.
fn has_branches(expr: &Expr) -> bool {
    match expr {
        Expr::Case(_) => true,
        Expr::ScalarFunction(call) => call.name() == "coalesce",
        Expr::BinaryExpr(binary) => matches!(binary.op, Operator::And | Operator::Or) && is_constant(&binary.left),
        _ => false,
    }
}

fn fails_on_purpose(expr: &Expr) -> bool {
    expr.exists(|node| Ok(matches!(node, Expr::ScalarFunction(call) if call.name() == "raise_error"))).unwrap_or(true)
}

struct Checker<'a> {
    schema: &'a DFSchema,
    state: &'a SessionState,
}

impl Checker<'_> {
    /// The value of a constant. `None` if it can be evaluated only as part of a plan.
    fn evaluate(&self, constant: &Expr) -> Result<Option<ScalarValue>> {
        let Ok(physical) = self.compile(constant) else { return Ok(None) };
        let options = RecordBatchOptions::new().with_row_count(Some(1));
        let row = RecordBatch::try_new_with_options(Schema::empty().into(), Vec::new(), &options)?;
        Ok(Some(ScalarValue::try_from_array(&physical.evaluate(&row)?.into_array(1)?, 0)?))
    }

    /// Some functions, such as `coalesce`, can be evaluated only once the simplifier has rewritten them.
    fn compile(&self, constant: &Expr) -> datafusion::common::Result<PhysicalExprRef> {
        let no_columns = DFSchema::empty();
        let context = SimplifyContext::builder().with_config_options(self.state.config_options().clone());
        let simplifier = ExprSimplifier::new(context.build());
        let coerced = safeguard_constants(simplifier.coerce(constant.clone(), &no_columns)?, &no_columns)?;
        let simplified = safeguard_expression(simplifier.simplify(coerced)?, &no_columns)?;
        self.state.create_physical_expr(simplified, &no_columns)
    }

    /// An argument's value, if it is a constant other than NULL.
    fn argument(&self, call: &ScalarFunction, at: usize) -> Option<ScalarValue> {
        let constant = call.args.get(at).filter(|it| is_closed_constant(it))?;
        self.evaluate(constant).ok().flatten().filter(|value| !value.is_null())
    }

    fn text(&self, call: &ScalarFunction, at: usize) -> Option<String> {
        Some(self.argument(call, at)?.try_as_str()??.to_owned())
    }

    fn is_zero(&self, call: &ScalarFunction, at: usize) -> bool {
        let number = self.argument(call, at).and_then(|value| value.cast_to(&DataType::Float64).ok());
        matches!(number, Some(ScalarValue::Float64(Some(0.0))))
    }

    fn check_arguments(&self, call: &ScalarFunction, is_in_branch: bool) -> Result<()> {
        let name = call.name();
        let checked = match name {
            "divide" | "mod" if !is_in_branch && self.is_zero(call, 1) => return Err(by_zero()),
            "element_index" if !is_in_branch && self.is_zero(call, 0) => Err(Error::new("element_at counts from 1")),
            "parse_timestamp" | "try_parse_timestamp" => {
                self.text(call, 1).map_or(Ok(()), |pattern| DatePattern::for_parsing(&pattern).map(drop))
            }
            _ if name.starts_with("regexp_") || name == "split" || name == "entry_part" => self.check_regex(call),
            _ => match TRIED.iter().find(|(tried, _)| *tried == name) {
                Some((_, needed)) if needed.iter().all(|&at| self.argument(call, at).is_some()) => {
                    self.try_on_sample(call)
                }
                _ => Ok(()),
            },
        };
        checked.map_err(|error| error.at_word(name))
    }

    fn check_regex(&self, call: &ScalarFunction) -> Result<()> {
        let Some(pattern) = self.text(call, 1) else { return Ok(()) };
        let regex = JavaRegex::new(&pattern)?;
        match (call.name(), self.argument(call, 2)) {
            ("regexp_extract" | "regexp_extract_all", Some(ScalarValue::Int32(Some(group)))) => {
                regex.group_index(group).map(drop)
            }
            ("regexp_replace", Some(text)) => regex.replacement(text.try_as_str().flatten().unwrap_or("")).map(drop),
            _ => Ok(()),
        }
    }

    /// Calls the function with its constants, and a harmless value for each other argument.
    fn try_on_sample(&self, call: &ScalarFunction) -> Result<()> {
        let stand_in = |(at, argument): (usize, &Expr)| {
            let value = self.argument(call, at).or_else(|| sample(&argument.get_type(self.schema).ok()?))?;
            Some(lit(value))
        };
        let Some(arguments) = call.args.iter().enumerate().map(stand_in).collect() else { return Ok(()) };
        self.evaluate(&call.func.call(arguments)).map(drop)
    }
}

fn sample(data_type: &DataType) -> Option<ScalarValue> {
    if data_type.is_numeric() {
        return ScalarValue::from(SAMPLE_NUMBER).cast_to(data_type).ok();
    }
    ScalarValue::new_default(data_type).ok()
}
