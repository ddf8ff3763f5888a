//! Expressions in weir's own notation, so that a fingerprint does not depend on how DataFusion prints them.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::expr::{NullTreatment, SetQuantifier};
use datafusion::logical_expr::{
    Case, Expr, GroupingSet, Like, Operator, SortExpr, Subquery, WindowFrame, WindowFrameBound, WindowFrameUnits,
};
use ring::digest::{Context, SHA256};

use super::MAX_QUOTED_LENGTH;
use crate::planner::explain::constant_text;
use crate::sql::{Grouped, WindowFunction, as_written};
use crate::types::sql_name;
use crate::{Error, Result};

/// The stack that one level of an expression may need, and how much is added when less is left.
const STACK_PER_LEVEL: usize = 256 << 10;
const STACK_GROWTH: usize = 4 << 20;

/// Functions that only keep a sum from overflowing. Messages leave them out.
const UNWRITTEN_FUNCTIONS: [&str; 2] = ["widen", "narrow_sum"];

/// A tree of words, of which only a digest and the start of its text are kept.
///
/// So a term has a fixed size, even if it stands for a column that is used many times at each of many levels.
#[derive(Clone, Debug)]
pub struct Term {
    digest: u64,
    /// The same tree, with each scalar expression reduced to the set of columns and aggregates that it reads.
    outline: Arc<BTreeSet<u64>>,
    /// For messages. It may be reworded freely, since it is not in the digest.
    text: Arc<str>,
}

impl Term {
    pub fn word(word: impl AsRef<str>) -> Self {
        let word = word.as_ref();
        Self::new(&["word", word], &[], word)
    }

    /// Terms one after another.
    pub fn phrase(parts: impl IntoIterator<Item = Self>) -> Self {
        let parts: Vec<Self> = parts.into_iter().collect();
        Self::new(&["phrase"], &parts, &join_texts(&parts, " "))
    }

    /// Terms with commas between them.
    pub fn list(items: impl IntoIterator<Item = Self>) -> Self {
        let items: Vec<Self> = items.into_iter().collect();
        Self::new(&["list"], &items, &join_texts(&items, ", "))
    }

    /// Terms with an `operator` between them.
    pub fn joined(operator: &str, operands: impl IntoIterator<Item = Self>) -> Self {
        let operands: Vec<Self> = operands.into_iter().collect();
        Self::new(&["operator", operator], &operands, &join_texts(&operands, &format!(" {operator} ")))
    }

    pub fn call(name: &str, arguments: impl IntoIterator<Item = Self>) -> Self {
        let arguments: Vec<Self> = arguments.into_iter().collect();
        let listed = join_texts(&arguments, ", ");
        let text = if UNWRITTEN_FUNCTIONS.contains(&name) { listed } else { format!("{name}({listed})") };
        Self::new(&["call", name], &arguments, &text)
    }

    /// The term for `expr`, in which `origin` gives that for each column.
    pub fn of_expr(expr: Expr, origin: &dyn Fn(&Column) -> Self) -> Result<Self> {
        let written = expr.transform_up(|part| Ok(Transformed::yes(as_written(part))))?.data;
        let speller = Speller { origin };
        Ok(Self { outline: speller.outline(&written)?.into(), ..speller.spell(&written)? })
    }

    pub fn digest(&self) -> u64 {
        self.digest
    }

    pub fn outline_digest(&self) -> u64 {
        outline_digest(&[], [&*self.outline])
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    fn new(labels: &[&str], parts: &[Self], text: &str) -> Self {
        let mut hasher = Hasher::new();
        for label in labels {
            hasher.add(label.as_bytes());
        }
        for part in parts {
            hasher.add(&part.digest.to_le_bytes());
        }
        Self {
            digest: hasher.finish(),
            outline: BTreeSet::from([outline_digest(labels, parts.iter().map(|part| &*part.outline))]).into(),
            text: text.chars().take(MAX_QUOTED_LENGTH).collect::<String>().into(),
        }
    }

    fn constant(value: &ScalarValue) -> Result<Self> {
        let mut hasher = Hasher::new();
        hasher.add(b"constant");
        hasher.add(type_name(&value.data_type()).as_bytes());
        hasher.add_values(&value.to_array()?)?;
        Ok(Self { digest: hasher.finish(), ..Self::word(constant_text(value)) })
    }
}

fn outline_digest<'a>(labels: &[&str], parts: impl IntoIterator<Item = &'a BTreeSet<u64>>) -> u64 {
    let mut hasher = Hasher::new();
    for label in labels {
        hasher.add(label.as_bytes());
    }
    for part in parts {
        hasher.add(&Vec::from_iter(part.iter().flat_map(|digest| digest.to_le_bytes())));
    }
    hasher.finish()
}

fn join_texts(terms: &[Term], separator: &str) -> String {
    terms.iter().map(Term::text).filter(|text| !text.is_empty()).collect::<Vec<_>>().join(separator)
}

/// SHA-256 of a sequence of byte strings, cut to 64 bits. A CRC is linear, so it would let some operands swap unseen.
struct Hasher(Context);

impl Hasher {
    fn new() -> Self {
        Self(Context::new(&SHA256))
    }

    fn add(&mut self, bytes: &[u8]) {
        self.0.update(&(bytes.len() as u64).to_le_bytes());
        self.0.update(bytes);
    }

    /// Adds the values of `array`, whichever of Arrow's layouts they are in.
    fn add_values(&mut self, array: &dyn Array) -> Result<()> {
        self.add(&(array.len() as u64).to_le_bytes());
        for row in 0..array.len() {
            let value = ScalarValue::try_from_array(array, row)?;
            self.add(&[u8::from(value.is_null())]);
            if !value.is_null() {
                self.add_value(&value)?;
            }
        }
        Ok(())
    }

    fn add_value(&mut self, value: &ScalarValue) -> Result<()> {
        let array = value.to_array()?;
        match array.data_type() {
            DataType::Boolean => self.add(&[u8::from(array.as_boolean().value(0))]),
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => {
                self.add(value.try_as_str().flatten().unwrap_or_default().as_bytes());
            }
            DataType::Binary => self.add(array.as_binary::<i32>().value(0)),
            DataType::LargeBinary => self.add(array.as_binary::<i64>().value(0)),
            DataType::BinaryView => self.add(array.as_binary_view().value(0)),
            DataType::List(_) => self.add_values(&array.as_list::<i32>().value(0))?,
            DataType::LargeList(_) => self.add_values(&array.as_list::<i64>().value(0))?,
            DataType::Map(..) => self.add_values(&array.as_map().value(0))?,
            DataType::Struct(_) => {
                for field in array.as_struct().columns() {
                    self.add_values(field)?;
                }
            }
            // Numbers, times and intervals are one buffer, whose bytes Arrow's format fixes.
            primitive if primitive.is_primitive() => self.add(&array.to_data().buffers()[0]),
            _ => self.add(constant_text(value).as_bytes()),
        }
        Ok(())
    }

    fn finish(self) -> u64 {
        let mut first_bytes = [0; 8];
        first_bytes.copy_from_slice(&self.0.finish().as_ref()[..8]);
        u64::from_le_bytes(first_bytes)
    }
}

/// Makes terms of expressions.
struct Speller<'a> {
    origin: &'a dyn Fn(&Column) -> Term,
}

impl Speller<'_> {
    fn spell(&self, expr: &Expr) -> Result<Term> {
        stacker::maybe_grow(STACK_PER_LEVEL, STACK_GROWTH, || self.spell_node(expr))
    }

    /// What `expr` reads, whichever scalar functions, operators and constants it is made of.
    fn outline(&self, expr: &Expr) -> Result<BTreeSet<u64>> {
        let mut outline = BTreeSet::new();
        let mut calls = Vec::new();
        expr.apply(|part| {
            let name = match part {
                Expr::Column(column) | Expr::OuterReferenceColumn(_, column) => {
                    outline.extend((self.origin)(column).outline.iter());
                    return Ok(TreeNodeRecursion::Continue);
                }
                Expr::AggregateFunction(call) => call.func.name(),
                Expr::WindowFunction(call) => call.fun.name(),
                Expr::ScalarFunction(call) if WindowFunction::of(part).is_some() => call.name(),
                _ => return Ok(TreeNodeRecursion::Continue),
            };
            let mut operands = Vec::new();
            part.apply_children(|operand| {
                operands.push(operand);
                Ok(TreeNodeRecursion::Continue)
            })?;
            calls.push((name, operands));
            Ok(TreeNodeRecursion::Jump)
        })?;
        for (name, operands) in calls {
            let operands = operands.into_iter().map(|operand| self.outline(operand)).collect::<Result<Vec<_>>>()?;
            outline.insert(outline_digest(&[name], &operands));
        }
        Ok(outline)
    }

    fn spell_all<'e>(&self, exprs: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<Term>> {
        exprs.into_iter().map(|expr| self.spell(expr)).collect()
    }

    fn spell_node(&self, expr: &Expr) -> Result<Term> {
        Ok(match expr {
            Expr::Alias(alias) => self.spell(&alias.expr)?,
            Expr::Column(column) | Expr::OuterReferenceColumn(_, column) => (self.origin)(column),
            Expr::Literal(value, _) => Term::constant(value)?,
            Expr::BinaryExpr(binary) => {
                Term::joined(symbol(binary.op), self.spell_all([&*binary.left, &*binary.right])?)
            }
            Expr::Not(operand) => Term::phrase([Term::word("NOT"), self.spell(operand)?]),
            Expr::Negative(operand) => Term::call("-", [self.spell(operand)?]),
            Expr::IsNull(operand) | Expr::IsUnknown(operand) => self.suffixed(operand, "IS NULL")?,
            Expr::IsNotNull(operand) | Expr::IsNotUnknown(operand) => self.suffixed(operand, "IS NOT NULL")?,
            Expr::IsTrue(operand) => self.suffixed(operand, "IS TRUE")?,
            Expr::IsNotTrue(operand) => self.suffixed(operand, "IS NOT TRUE")?,
            Expr::IsFalse(operand) => self.suffixed(operand, "IS FALSE")?,
            Expr::IsNotFalse(operand) => self.suffixed(operand, "IS NOT FALSE")?,
            Expr::Like(like) => self.like(if like.case_insensitive { "ILIKE" } else { "LIKE" }, like)?,
            Expr::SimilarTo(like) => self.like("SIMILAR TO", like)?,
            Expr::Between(between) => {
                let range = Term::joined("AND", self.spell_all([&*between.low, &*between.high])?);
                Term::joined(&negated("BETWEEN", between.negated), [self.spell(&between.expr)?, range])
            }
            Expr::InList(test) => {
                let list = Term::call("", self.spell_all(&test.list)?);
                Term::joined(&negated("IN", test.negated), [self.spell(&test.expr)?, list])
            }
            Expr::Case(case) => self.case(case)?,
            Expr::Cast(cast) => self.cast("CAST", &cast.expr, cast.field.data_type())?,
            Expr::TryCast(cast) => self.cast("TRY_CAST", &cast.expr, cast.field.data_type())?,
            Expr::ScalarFunction(function) => {
                let call = Term::call(function.name(), self.spell_all(&function.args)?);
                match WindowFunction::of(expr) {
                    Some((windows, _)) => Term::joined("of", [call, windows_term(windows)]),
                    None => call,
                }
            }
            Expr::AggregateFunction(function) => {
                let params = &function.params;
                let mut parts = vec![self.aggregate_call(function.func.name(), params.distinct, &params.args)?];
                parts.extend(self.clauses(params.null_treatment, params.filter.as_deref(), &params.order_by)?);
                Term::phrase(parts)
            }
            Expr::WindowFunction(function) => {
                let params = &function.params;
                let mut parts = vec![self.aggregate_call(function.fun.name(), params.distinct, &params.args)?];
                parts.push(Term::call("PARTITION BY ", self.spell_all(&params.partition_by)?));
                parts.extend(self.clauses(params.null_treatment, params.filter.as_deref(), &params.order_by)?);
                parts.push(frame_term(&params.window_frame)?);
                Term::phrase(parts)
            }
            Expr::GroupingSet(GroupingSet::Rollup(keys)) => Term::call("ROLLUP", self.spell_all(keys)?),
            Expr::GroupingSet(GroupingSet::Cube(keys)) => Term::call("CUBE", self.spell_all(keys)?),
            Expr::GroupingSet(GroupingSet::GroupingSets(sets)) => {
                let sets = sets.iter().map(|keys| Ok(Term::call("", self.spell_all(keys)?)));
                Term::call("GROUPING SETS", sets.collect::<Result<Vec<_>>>()?)
            }
            Expr::HigherOrderFunction(function) => Term::call(function.name(), self.spell_all(&function.args)?),
            Expr::Lambda(lambda) => {
                Term::joined("->", [Term::call("", lambda.params.iter().map(Term::word)), self.spell(&lambda.body)?])
            }
            Expr::LambdaVariable(variable) => Term::word(&variable.name),
            Expr::Unnest(unnest) => Term::call("explode", [self.spell(&unnest.expr)?]),
            Expr::ScalarSubquery(query) => subquery_term(query)?,
            Expr::Exists(test) => {
                Term::phrase([Term::word(negated("EXISTS", test.negated)), subquery_term(&test.subquery)?])
            }
            Expr::InSubquery(test) => {
                Term::joined(&negated("IN", test.negated), [self.spell(&test.expr)?, subquery_term(&test.subquery)?])
            }
            Expr::SetComparison(test) => {
                let quantifier = if test.quantifier == SetQuantifier::All { "ALL" } else { "ANY" };
                let rows = Term::phrase([Term::word(quantifier), subquery_term(&test.subquery)?]);
                Term::joined(symbol(test.op), [self.spell(&test.expr)?, rows])
            }
            #[expect(deprecated)]
            Expr::Wildcard { .. } | Expr::ScalarVariable(..) | Expr::Placeholder(_) => {
                return Err(Error::internal("a streaming plan has an expression that was never resolved"));
            }
        })
    }

    fn suffixed(&self, operand: &Expr, suffix: &str) -> Result<Term> {
        Ok(Term::phrase([self.spell(operand)?, Term::word(suffix)]))
    }

    fn like(&self, operator: &str, like: &Like) -> Result<Term> {
        let mut parts =
            vec![Term::joined(&negated(operator, like.negated), self.spell_all([&*like.expr, &*like.pattern])?)];
        parts.extend(like.escape_char.map(|escape| Term::word(format!("ESCAPE '{escape}'"))));
        Ok(Term::phrase(parts))
    }

    fn case(&self, case: &Case) -> Result<Term> {
        let mut parts = vec![Term::word("CASE")];
        parts.extend(self.spell_all(case.expr.as_deref())?);
        for (when, then) in &case.when_then_expr {
            parts.extend([Term::word("WHEN"), self.spell(when)?, Term::word("THEN"), self.spell(then)?]);
        }
        if let Some(otherwise) = &case.else_expr {
            parts.extend([Term::word("ELSE"), self.spell(otherwise)?]);
        }
        parts.push(Term::word("END"));
        Ok(Term::phrase(parts))
    }

    fn cast(&self, name: &str, operand: &Expr, to: &DataType) -> Result<Term> {
        Ok(Term::call(name, [Term::joined("AS", [self.spell(operand)?, Term::word(type_name(to))])]))
    }

    fn aggregate_call(&self, name: &str, is_distinct: bool, arguments: &[Expr]) -> Result<Term> {
        let arguments = Term::list(self.spell_all(arguments)?);
        Ok(Term::call(name, [if is_distinct { Term::phrase([Term::word("DISTINCT"), arguments]) } else { arguments }]))
    }

    /// The clauses that calls of aggregates and of window functions have in common.
    fn clauses(&self, nulls: Option<NullTreatment>, filter: Option<&Expr>, order: &[SortExpr]) -> Result<Vec<Term>> {
        let mut clauses = Vec::new();
        if nulls == Some(NullTreatment::IgnoreNulls) {
            clauses.push(Term::word("IGNORE NULLS"));
        }
        if let Some(filter) = filter {
            clauses.push(Term::call("FILTER ", [self.spell(filter)?]));
        }
        if !order.is_empty() {
            let keys = order.iter().map(|by| self.suffixed(&by.expr, sort_direction(by)));
            clauses.push(Term::call("ORDER BY ", keys.collect::<Result<Vec<_>>>()?));
        }
        Ok(clauses)
    }
}

fn negated(operator: &str, is_negated: bool) -> String {
    if is_negated { format!("NOT {operator}") } else { operator.to_owned() }
}

pub fn sort_direction(by: &SortExpr) -> &'static str {
    match (by.asc, by.nulls_first) {
        (true, true) => "ASC NULLS FIRST",
        (true, false) => "ASC NULLS LAST",
        (false, true) => "DESC NULLS FIRST",
        (false, false) => "DESC NULLS LAST",
    }
}

fn subquery_term(query: &Subquery) -> Result<Term> {
    Ok(Term::call("SELECT ", [super::lineage::rows(&query.subquery)?]))
}

fn windows_term(function: &WindowFunction) -> Term {
    match function {
        WindowFunction::Pending(Grouped::Session(gap), _) => {
            Term::word(format!("sessions {} s apart", *gap as f64 / 1e6))
        }
        WindowFunction::Pending(Grouped::Hop(window), _)
        | WindowFunction::Tumble(window, _)
        | WindowFunction::Starts(window)
        | WindowFunction::EndOf(window) => Term::word(window.to_string()),
    }
}

fn frame_term(frame: &WindowFrame) -> Result<Term> {
    let units = match frame.units {
        WindowFrameUnits::Rows => "ROWS BETWEEN",
        WindowFrameUnits::Range => "RANGE BETWEEN",
        WindowFrameUnits::Groups => "GROUPS BETWEEN",
    };
    let bounds = [frame_bound_term(&frame.start_bound)?, frame_bound_term(&frame.end_bound)?];
    Ok(Term::phrase([Term::word(units), Term::joined("AND", bounds)]))
}

fn frame_bound_term(bound: &WindowFrameBound) -> Result<Term> {
    let (distance, direction) = match bound {
        WindowFrameBound::CurrentRow => return Ok(Term::word("CURRENT ROW")),
        WindowFrameBound::Preceding(distance) => (distance, "PRECEDING"),
        WindowFrameBound::Following(distance) => (distance, "FOLLOWING"),
    };
    let distance = if distance.is_null() { Term::word("UNBOUNDED") } else { Term::constant(distance)? };
    Ok(Term::phrase([distance, Term::word(direction)]))
}

/// SQL's name for a type, with what that leaves out and a value depends on.
fn type_name(data_type: &DataType) -> String {
    let name = sql_name(data_type);
    let unit_name = |unit: &TimeUnit| match unit {
        TimeUnit::Second => "s",
        TimeUnit::Millisecond => "ms",
        TimeUnit::Microsecond => "us",
        TimeUnit::Nanosecond => "ns",
    };
    match data_type {
        DataType::Timestamp(unit, Some(zone)) => format!("{name}({}, {zone})", unit_name(unit)),
        DataType::Timestamp(unit, None) | DataType::Duration(unit) => format!("{name}({})", unit_name(unit)),
        DataType::Interval(IntervalUnit::YearMonth) => format!("{name} YEAR TO MONTH"),
        DataType::Interval(IntervalUnit::DayTime) => format!("{name} DAY TO SECOND"),
        unsigned if unsigned.is_unsigned_integer() => format!("{name} UNSIGNED"),
        _ => name,
    }
}

fn symbol(operator: Operator) -> &'static str {
    use Operator::*;
    match operator {
        Eq => "=",
        NotEq => "<>",
        Lt => "<",
        LtEq => "<=",
        Gt => ">",
        GtEq => ">=",
        IsDistinctFrom => "IS DISTINCT FROM",
        IsNotDistinctFrom => "IS NOT DISTINCT FROM",
        Plus => "+",
        Minus => "-",
        Multiply => "*",
        Divide => "/",
        IntegerDivide => "DIV",
        Modulo => "%",
        And => "AND",
        Or => "OR",
        RegexMatch => "~",
        RegexIMatch => "~*",
        RegexNotMatch => "!~",
        RegexNotIMatch => "!~*",
        LikeMatch => "LIKE",
        ILikeMatch => "ILIKE",
        NotLikeMatch => "NOT LIKE",
        NotILikeMatch => "NOT ILIKE",
        BitwiseAnd => "&",
        BitwiseOr => "|",
        BitwiseXor => "^",
        BitwiseShiftLeft => "<<",
        BitwiseShiftRight => ">>",
        StringConcat => "||",
        AtArrow => "@>",
        ArrowAt => "<@",
        // These are PostgreSQL's operators on JSON, which the dialect does not admit.
        Arrow | LongArrow | HashArrow | HashLongArrow | AtAt | HashMinus | AtQuestion | Question | QuestionAnd
        | QuestionPipe | Colon => "?",
    }
}
