//! Keeps syntax trees shallow. Nearly all that is done to a tree, even dropping it, takes stack in proportion to its depth.
//!
//! The parser limits how deep brackets go, but builds `a + b + c + …` in a loop, to any depth. So a statement is parsed
//! on a stack that suits its length. There its long runs of `AND`, `OR`, `||` and `UNION` are balanced, and what is
//! still too deep is refused.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, Query, SetExpr, SetOperator, TableFactor, Value, Values, Visit, VisitMut, Visitor, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use super::desugar::binary;
use super::tokens::is_word;
use crate::{Error, Result};

/// How many operators, calls and queries may stand one inside another, and how many steps of a plan.
pub const MAX_DEPTH: usize = 500;

/// How many brackets may be open at once.
pub const MAX_BRACKETS: usize = 200;

/// How many arrays, maps and structs may stand one inside another.
pub const MAX_TYPE_DEPTH: usize = 32;

/// A run of one operator that is longer than this is balanced.
const MAX_RUN: usize = 32;

/// The stack that parsing needs: for the parser itself, and to drop one level of a tree.
const PARSER_STACK: usize = 8 << 20;
const STACK_PER_OPERATOR: usize = 512;

/// The longest query of PostgreSQL's catalog. Those of drivers and tools are far shorter.
const MAX_CATALOG_WORDS: usize = 5000;

fn too_deep() -> Error {
    Error::new(format!(
        "the statement is nested too deeply: more than {MAX_DEPTH} operators or queries stand one inside another"
    ))
    .with_help("put a long sum into parentheses, in groups of a hundred terms")
}

pub fn type_too_deep() -> Error {
    Error::new(format!(
        "a type is nested too deeply: more than {MAX_TYPE_DEPTH} arrays, maps or structs stand one inside another"
    ))
}

/// The bytes of stack on which `tokens` can be parsed. Refuses the nesting to which the parser sets no limit.
pub fn stack_to_parse<'a>(tokens: impl IntoIterator<Item = &'a Token>) -> Result<usize> {
    let mut operators = 0;
    let mut brackets = 0_usize;
    let mut angles = 0_usize;
    // The length of a run such as `INT[][][]`, or `INTERVAL INTERVAL`.
    let mut run = 0;
    let mut previous = &Token::EOF;
    for token in tokens {
        match token {
            Token::LParen => brackets += 1,
            Token::RParen => brackets = brackets.saturating_sub(1),
            Token::Lt if ["array", "map", "struct"].iter().any(|word| is_word(previous, word)) => angles += 1,
            Token::Gt => angles = angles.saturating_sub(1),
            Token::ShiftRight => angles = angles.saturating_sub(2),
            _ => {}
        }
        match token {
            Token::Whitespace(_) => continue,
            Token::LBracket => run += 1,
            Token::RBracket | Token::Number(..) => {}
            _ if is_word(token, "interval") => run += 1,
            _ => run = 0,
        }
        if angles > MAX_TYPE_DEPTH || run > MAX_TYPE_DEPTH {
            return Err(type_too_deep());
        }
        if brackets > MAX_BRACKETS {
            return Err(Error::new(format!(
                "the statement is nested too deeply: more than {MAX_BRACKETS} parentheses are open at once"
            ))
            .with_help("check its parentheses, or split it up with views"));
        }
        let is_operand = matches!(token, Token::Number(..) | Token::SingleQuotedString(_));
        operators += usize::from(!is_operand && !matches!(token, Token::Comma | Token::LParen | Token::RParen));
        previous = token;
    }
    Ok(PARSER_STACK + operators * STACK_PER_OPERATOR)
}

/// Balances the long runs in `tree`, and fails if it is still deeper than [`MAX_DEPTH`].
pub fn flatten(tree: &mut impl VisitMut) -> Result<()> {
    if VisitMut::visit(tree, &mut Balancer(Gauge::default())).is_break() {
        return Err(too_deep());
    }
    Ok(())
}

/// Refuses a query of PostgreSQL's catalog that would be too deep. Other code parses and plans it, on any stack.
pub fn check_catalog_query(sql: &str) -> Result<()> {
    let dialect = PostgreSqlDialect {};
    let tokens = Tokenizer::new(&dialect, sql).tokenize().map_err(|error| Error::new(error.to_string()))?;
    let stack = stack_to_parse(&tokens)?;
    if stack > PARSER_STACK + MAX_CATALOG_WORDS * STACK_PER_OPERATOR {
        return Err(Error::new(format!(
            "a query of the catalog can have at most {MAX_CATALOG_WORDS} words and operators"
        )));
    }
    let is_deep = || Parser::new(&dialect).with_tokens(tokens).parse_statements().is_ok_and(|tree| is_too_deep(&tree));
    if stacker::maybe_grow(stack, stack, is_deep) {
        return Err(too_deep());
    }
    Ok(())
}

pub fn is_too_deep(tree: &impl Visit) -> bool {
    tree.visit(&mut Gauge::default()).is_break()
}

/// Stops a walk that gets deeper than [`MAX_DEPTH`].
#[derive(Default)]
struct Gauge {
    /// The depth inside each node that the walk is in.
    depths: Vec<usize>,
}

impl Gauge {
    fn enter(&mut self, levels: usize) -> ControlFlow<()> {
        let depth = self.depths.last().unwrap_or(&0) + levels;
        self.depths.push(depth);
        if depth > MAX_DEPTH { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn leave(&mut self) -> ControlFlow<()> {
        self.depths.pop();
        ControlFlow::Continue(())
    }
}

impl Visitor for Gauge {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        self.enter(set_depth(&query.body))
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.leave()
    }

    fn pre_visit_table_factor(&mut self, _: &TableFactor) -> ControlFlow<()> {
        self.enter(1)
    }

    fn post_visit_table_factor(&mut self, _: &TableFactor) -> ControlFlow<()> {
        self.leave()
    }

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.enter(1)
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.leave()
    }
}

/// Balances each node before the gauge enters it.
struct Balancer(Gauge);

impl VisitorMut for Balancer {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<()> {
        balance_unions(&mut query.body);
        self.0.pre_visit_query(query)
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.0.leave()
    }

    fn pre_visit_table_factor(&mut self, _: &mut TableFactor) -> ControlFlow<()> {
        self.0.enter(1)
    }

    fn post_visit_table_factor(&mut self, _: &mut TableFactor) -> ControlFlow<()> {
        self.0.leave()
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        balance_operators(expr);
        self.0.enter(1)
    }

    fn post_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<()> {
        self.0.leave()
    }
}

/// How many set operations stand one inside another, and one for their operands.
fn set_depth(body: &SetExpr) -> usize {
    let mut deepest = 0;
    let mut pending = vec![(body, 1)];
    while let Some((next, depth)) = pending.pop() {
        deepest = deepest.max(depth);
        if let SetExpr::SetOperation { left, right, .. } = next {
            pending.extend([(left.as_ref(), depth + 1), (right.as_ref(), depth + 1)]);
        }
    }
    deepest
}

/// Joins `operands`, which are in order, in pairs and pairs of pairs.
pub fn balanced<T>(mut operands: Vec<T>, join: impl Fn(T, T) -> T) -> Option<T> {
    while operands.len() > 1 {
        let mut rest = std::mem::take(&mut operands).into_iter();
        while let Some(left) = rest.next() {
            operands.push(match rest.next() {
                Some(right) => join(left, right),
                None => left,
            });
        }
    }
    operands.pop()
}

fn balance_operators(expr: &mut Expr) {
    let Expr::BinaryOp { op: op @ (BinaryOperator::And | BinaryOperator::Or | BinaryOperator::StringConcat), .. } =
        &*expr
    else {
        return;
    };
    let operator = op.clone();
    let run = std::iter::successors(Some(&*expr), |link| match link {
        Expr::BinaryOp { left, op, .. } if *op == operator => Some(left.as_ref()),
        _ => None,
    });
    if run.take(MAX_RUN + 1).count() <= MAX_RUN {
        return;
    }
    let mut operands = Vec::new();
    let mut rest = std::mem::replace(expr, Expr::value(Value::Null));
    loop {
        match rest {
            Expr::BinaryOp { left, op, right } if op == operator => {
                operands.push(*right);
                rest = *left;
            }
            first => break operands.push(first),
        }
    }
    operands.reverse();
    if let Some(tree) = balanced(operands, |left, right| binary(left, operator.clone(), right)) {
        *expr = tree;
    }
}

/// Balances each long run of one kind of `UNION`. The binder makes a list of the run again.
fn balance_unions(body: &mut SetExpr) {
    if set_depth(body) <= MAX_RUN {
        return;
    }
    let nothing = SetExpr::Values(Values { explicit_row: false, value_keyword: false, rows: Vec::new() });
    let mut links = Vec::new();
    let mut rest = Box::new(std::mem::replace(body, nothing));
    while let SetExpr::SetOperation { left, op, set_quantifier, right } = *rest {
        links.push((op, set_quantifier, right));
        rest = left;
    }
    let mut tree = Some(rest);
    while let Some((op, set_quantifier, right)) = links.pop() {
        let mut operands: Vec<_> = tree.into_iter().chain([right]).collect();
        while let Some((.., next)) =
            links.pop_if(|next| op == SetOperator::Union && next.0 == op && next.1 == set_quantifier)
        {
            operands.push(next);
        }
        tree = balanced(operands, |left, right| Box::new(SetExpr::SetOperation { left, op, set_quantifier, right }));
    }
    if let Some(tree) = tree {
        *body = *tree;
    }
}
