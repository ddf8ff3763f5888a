//! Rewrites of one `SELECT` that depend on the names in it: `USING` keys, aliases, and `IN` with a subquery.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::*;

use super::desugar::{binary, call, not_if};
use super::function::{Family, family};
use super::typed::{Mark, mark_with};
use super::{dialect, tokens};
use crate::{Error, Result};

/// Replaces the bare names in a node, but not those of its subqueries.
struct Names<F> {
    replacement: F,
    /// Whether to leave the arguments of aggregates alone too.
    skips_aggregates: bool,
    depth: usize,
}

impl<F> Names<F> {
    fn is_barrier(&self, expr: &Expr) -> bool {
        let is_aggregate =
            |function: &Function| family(&function.name.to_string().to_lowercase()) == Some(Family::Aggregate);
        matches!(expr, Expr::Lambda(_) | Expr::CompoundFieldAccess { .. })
            || (self.skips_aggregates && matches!(expr, Expr::Function(it) if is_aggregate(it)))
    }
}

impl<F: Fn(&Ident) -> Option<Expr>> VisitorMut for Names<F> {
    type Break = ();

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        self.depth += usize::from(self.is_barrier(expr));
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        self.depth -= usize::from(self.is_barrier(expr));
        if let (Expr::Identifier(name), 0) = (&expr, self.depth)
            && let Some(replacement) = (self.replacement)(name)
        {
            *expr = replacement;
        }
        ControlFlow::Continue(())
    }
}

fn replace_names(node: &mut impl VisitMut, skips_aggregates: bool, replacement: impl Fn(&Ident) -> Option<Expr>) {
    let _ = node.visit(&mut Names { replacement, skips_aggregates, depth: 0 });
}

fn same(a: &Ident, b: &Ident) -> bool {
    a.value.eq_ignore_ascii_case(&b.value)
}

/// Lets an alias be used further on in the select list where no column has its name, and in `HAVING` always.
pub fn resolve_aliases(select: &mut Select) {
    let mut aliases: Vec<(Ident, Expr)> = Vec::new();
    let meaning = |aliases: &[(Ident, Expr)], name: &Ident| {
        Some(Expr::Nested(Box::new(aliases.iter().rfind(|it| same(&it.0, name))?.1.clone())))
    };
    for item in &mut select.projection {
        let SelectItem::ExprWithAlias { expr, alias } = item else { continue };
        if !matches!(expr, Expr::Identifier(_)) {
            replace_names(expr, true, |name| {
                Some(mark_with(Expr::Identifier(name.clone()), Mark::ElseAlias, meaning(&aliases, name)?))
            });
        }
        aliases.push((alias.clone(), expr.clone()));
    }
    let keys = if let GroupByExpr::Expressions(keys, _) = &select.group_by { &keys[..] } else { &[] };
    let is_key = |name: &Ident| keys.iter().any(|key| matches!(key, Expr::Identifier(key) if same(key, name)));
    replace_names(&mut select.having, true, |name| meaning(&aliases, name).filter(|_| !is_key(name)));
}

/// Makes a bare `USING` key mean the value of whichever side has the row, as DataFusion's does not.
pub fn merge_using_keys(select: &mut Select) -> Result<()> {
    let mut keys: Vec<(Ident, Mark)> = Vec::new();
    for join in select.from.iter_mut().flat_map(|from| &mut from.joins) {
        use JoinOperator::*;
        match &mut join.join_operator {
            Semi(on) => join.join_operator = LeftSemi(on.clone()),
            Anti(on) => join.join_operator = LeftAnti(on.clone()),
            _ => {}
        }
        let (constraint, mark) = match &join.join_operator {
            Join(on) | Inner(on) | Left(on) | LeftOuter(on) => (on, Mark::LeftKey),
            Right(on) | RightOuter(on) | FullOuter(on) => (on, Mark::EitherKey),
            _ => continue,
        };
        let names = match constraint {
            JoinConstraint::Using(names) => names.iter().filter_map(|name| name.0.last()?.as_ident()),
            JoinConstraint::Natural => {
                return Err(Error::new("weir has no NATURAL JOIN")
                    .with_help("name the keys with USING")
                    .at_word("natural"));
            }
            _ => continue,
        };
        for name in names.rev() {
            if keys.iter().any(|(known, mark)| same(known, name) && *mark == Mark::EitherKey) {
                return Err(Error::new(format!("USING ({name}) cannot follow a right or full join on that key"))
                    .with_help("write ON")
                    .at_word("using"));
            }
            keys.retain(|(known, _)| !same(known, name));
            keys.insert(0, (name.clone(), mark));
        }
    }
    let merged = |name: &Ident, place: Value| {
        let (_, mark) = keys.iter().find(|(key, _)| same(key, name))?;
        Some(mark_with(Expr::Identifier(name.clone()), *mark, Expr::value(place)))
    };
    for item in select.projection.iter_mut().filter(|_| !keys.is_empty()) {
        match item {
            SelectItem::UnnamedExpr(Expr::Identifier(name)) if let Some(expr) = merged(name, Value::Null) => {
                *item = SelectItem::ExprWithAlias { expr, alias: Ident::new(name.value.to_lowercase()) };
            }
            SelectItem::Wildcard(options) => {
                let element = |(place, (key, _)): (usize, &(Ident, Mark))| {
                    let expr = merged(key, Value::SingleQuotedString(format!("{place:04}")))?;
                    Some(Box::new(ReplaceSelectElement {
                        expr,
                        column_name: Ident::new(key.value.to_lowercase()),
                        as_keyword: true,
                    }))
                };
                options.opt_replace =
                    Some(ReplaceSelectItem { items: keys.iter().enumerate().filter_map(element).collect() });
            }
            _ => replace_names(item, false, |name| merged(name, Value::Null)),
        }
    }
    replace_names(&mut select.selection, false, |name| merged(name, Value::Null));
    replace_names(&mut select.group_by, false, |name| merged(name, Value::Null));
    replace_names(&mut select.having, false, |name| merged(name, Value::Null));
    Ok(())
}

/// Gives each `IN` with a subquery its NULL result. DataFusion has that only where it is a whole condition.
pub fn keep_unknown_of_in(condition: &mut Expr) -> Result<()> {
    match condition {
        Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
            keep_unknown_of_in(left).and_then(|()| keep_unknown_of_in(right))
        }
        Expr::Nested(inner) => keep_unknown_of_in(inner),
        Expr::InSubquery { expr, negated, .. }
            if !*negated || matches!(**expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_)) =>
        {
            Ok(())
        }
        _ => spell_out_in(condition, false),
    }
}

/// `is_negated` says whether the row is kept when `expr` is false, so that NULL and false differ.
fn spell_out_in(expr: &mut Expr, is_negated: bool) -> Result<()> {
    match expr {
        Expr::BinaryOp { left, op: BinaryOperator::And | BinaryOperator::Or, right } => {
            spell_out_in(left, is_negated).and_then(|()| spell_out_in(right, is_negated))
        }
        Expr::Nested(inner) => spell_out_in(inner, is_negated),
        Expr::UnaryOp { expr: inner, .. }
        | Expr::IsNull(inner)
        | Expr::IsNotNull(inner)
        | Expr::IsFalse(inner)
        | Expr::IsNotFalse(inner) => spell_out_in(inner, true),
        Expr::InSubquery { expr: value, subquery, negated } if is_negated || *negated => {
            let counted = |test: &str| {
                let mut query = dialect::parser(
                    tokens::tokenize(&format!("SELECT {test} FROM (SELECT 1) listed(item)")).unwrap_or_default(),
                )
                .parse_query()?;
                if let SetExpr::Select(select) = query.body.as_mut()
                    && let TableFactor::Derived { subquery: inner, .. } = &mut select.from[0].relation
                {
                    *inner = subquery.clone();
                }
                Ok::<_, Error>(Expr::Subquery(query))
            };
            let no_value = binary(Expr::IsNull(value.clone()), BinaryOperator::And, counted("count(*) > 0")?);
            let unknown = binary(counted("count(*) > count(item)")?, BinaryOperator::Or, no_value);
            let found = Expr::InSubquery { expr: value.clone(), subquery: subquery.clone(), negated: false };
            *expr = not_if(
                *negated,
                binary(found, BinaryOperator::Or, call("nullif", [unknown, Expr::value(Value::Boolean(true))])),
            );
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Fills in `grouping_id()`, and drops the total of no rows, which Spark does not give.
pub fn complete_grouping_sets(select: &mut Select) {
    let GroupByExpr::Expressions(keys, modifiers) = &mut select.group_by else { return };
    let singly = keys.iter().map(|key| vec![key.clone()]).collect();
    match modifiers.pop() {
        Some(GroupByWithModifier::Rollup) => *keys = vec![Expr::Rollup(singly)],
        Some(GroupByWithModifier::Cube) => *keys = vec![Expr::Cube(singly)],
        Some(GroupByWithModifier::GroupingSets(sets)) => *keys = vec![sets],
        other => modifiers.extend(other),
    }
    let [Expr::Rollup(sets) | Expr::Cube(sets) | Expr::GroupingSets(sets)] = &keys[..] else { return };
    let all =
        sets.iter().flatten().fold(
            Vec::new(),
            |all: Vec<Expr>, key| if all.contains(key) { all } else { [all, vec![key.clone()]].concat() },
        );
    let _ = visit_expressions_mut(&mut select.projection, |expr| {
        if ["grouping_id()", "grouping__id"].contains(&expr.to_string().to_lowercase().as_str()) {
            *expr = call("grouping_id", all.clone());
        }
        ControlFlow::<()>::Continue(())
    });
    let number = |digits: &str| Expr::value(Value::Number(digits.into(), false));
    let has_rows = binary(call("count", [number("1")]), BinaryOperator::Gt, number("0"));
    select.having =
        Some(select.having.take().into_iter().fold(has_rows, |all, own| binary(all, BinaryOperator::And, own)));
}
