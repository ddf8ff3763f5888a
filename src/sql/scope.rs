//! Rewrites of one `SELECT` that depend on the names in it: `USING` keys, aliases, and `IN` with a subquery.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::*;

use super::desugar::{binary, call, integer, not_if, string};
use super::dialect;
use super::function::{Family, family};
use super::typed::{Mark, mark_with};
use crate::{Error, Result};

/// Changes the expressions in a node, but not those of its subqueries.
struct Own<F> {
    change: F,
    /// Whether to leave the arguments of aggregates alone too.
    skips_aggregates: bool,
    depth: usize,
}

impl<F> Own<F> {
    fn is_barrier(&self, expr: &Expr) -> bool {
        let is_aggregate =
            |function: &Function| family(&function.name.to_string().to_lowercase()) == Some(Family::Aggregate);
        matches!(expr, Expr::Lambda(_) | Expr::CompoundFieldAccess { .. })
            || (self.skips_aggregates && matches!(expr, Expr::Function(it) if is_aggregate(it)))
    }
}

impl<F: FnMut(&mut Expr)> VisitorMut for Own<F> {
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
        if self.depth == 0 {
            (self.change)(expr);
        }
        ControlFlow::Continue(())
    }
}

fn replace_names(node: &mut impl VisitMut, skips_aggregates: bool, replacement: impl Fn(&Ident) -> Option<Expr>) {
    let change = |expr: &mut Expr| {
        if let Expr::Identifier(name) = expr
            && let Some(replacement) = replacement(name)
        {
            *expr = replacement;
        }
    };
    let _ = node.visit(&mut Own { change, skips_aggregates, depth: 0 });
}

fn same(a: &Ident, b: &Ident) -> bool {
    a.value.eq_ignore_ascii_case(&b.value)
}

/// Whether `expr` calls a function whose name `is_sought`.
fn has_call(expr: &Expr, skips_aggregates: bool, is_sought: impl Fn(&str) -> bool) -> bool {
    let mut is_found = false;
    let change = |part: &mut Expr| {
        is_found |= matches!(part, Expr::Function(it) if is_sought(&it.name.to_string().to_lowercase()))
    };
    let _ = VisitMut::visit(&mut expr.clone(), &mut Own { change, skips_aggregates, depth: 0 });
    is_found
}

/// Lets an alias be used further on in the select list where no column has its name, and in `HAVING` always.
pub fn resolve_aliases(select: &mut Select) {
    let mut aliases: Vec<(Ident, Expr)> = Vec::new();
    let meaning = |aliases: &[(Ident, Expr)], name: &Ident| {
        let meant = &aliases.iter().rfind(|it| same(&it.0, name))?.1;
        let refusal =
            || call("raise_error", [string(format!("`{name}` is random, so only a query around its own can use it"))]);
        Some(if has_call(meant, true, |name| ["rand", "randn", "random", "shuffle", "uuid"].contains(&name)) {
            refusal()
        } else {
            Expr::Nested(Box::new(meant.clone()))
        })
    };
    for item in &mut select.projection {
        let SelectItem::ExprWithAlias { expr, alias } = item else { continue };
        if !matches!(expr, Expr::Identifier(name) if same(name, alias)) {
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

/// Adds the `USING` keys of `from` to the front of `keys`.
fn gather_keys(from: &mut TableWithJoins, keys: &mut Vec<(Ident, Mark)>) -> Result<()> {
    let within = |factor: &mut TableFactor, keys: Option<&mut Vec<_>>| {
        let TableFactor::NestedJoin { table_with_joins, alias } = factor else { return Ok(()) };
        let mut apart = Vec::new();
        gather_keys(table_with_joins, keys.filter(|_| alias.is_none()).unwrap_or(&mut apart))?;
        match apart.iter().find(|(_, mark)| *mark == Mark::EitherKey) {
            Some((name, _)) => {
                Err(Error::new(format!("a right or full join USING ({name}) cannot stand in these parentheses"))
                    .with_help("write SELECT * FROM inside them")
                    .at_word("using"))
            }
            None => Ok(()),
        }
    };
    within(&mut from.relation, Some(keys))?;
    for join in &mut from.joins {
        within(&mut join.relation, None)?;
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
    Ok(())
}

fn using_keys(select: &mut Select) -> Result<Vec<(Ident, Mark)>> {
    let mut keys = Vec::new();
    select.from.iter_mut().try_for_each(|from| gather_keys(from, &mut keys)).map(|()| keys)
}

fn merged(keys: &[(Ident, Mark)], name: &Ident, place: Value) -> Option<Expr> {
    let (_, mark) = keys.iter().find(|(key, _)| same(key, name))?;
    Some(mark_with(Expr::Identifier(name.clone()), *mark, Expr::value(place)))
}

/// As [`merge_using_keys`], for the keys that `select` is sorted by and does not give.
pub fn merge_using_keys_in_order(select: &mut Select, order: &mut Option<OrderBy>) -> Result<()> {
    let mut keys = using_keys(select)?;
    keys.retain(|(key, _)| {
        select.projection.iter().all(|item| match item {
            SelectItem::UnnamedExpr(Expr::Identifier(name)) | SelectItem::ExprWithAlias { alias: name, .. } => {
                !same(name, key)
            }
            SelectItem::UnnamedExpr(Expr::CompoundIdentifier(parts)) => {
                parts.last().is_none_or(|name| !same(name, key))
            }
            item => matches!(item, SelectItem::UnnamedExpr(_)),
        })
    });
    replace_names(order, false, |name| merged(&keys, name, Value::Null));
    Ok(())
}

/// Makes a bare `USING` key mean the value of whichever side has the row, as DataFusion's does not.
pub fn merge_using_keys(select: &mut Select) -> Result<()> {
    let keys = using_keys(select)?;
    let merged = |name: &Ident, place| merged(&keys, name, place);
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
    replace_names(&mut select.qualify, false, |name| merged(name, Value::Null));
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
            let no_value =
                binary(Expr::IsNull(value.clone()), BinaryOperator::And, counting(subquery, |_| integer(0))?);
            let unknown = binary(counting(subquery, |item| call("count", [item]))?, BinaryOperator::Or, no_value);
            let found = Expr::InSubquery { expr: value.clone(), subquery: subquery.clone(), negated: false };
            *expr = not_if(
                *negated,
                binary(found, BinaryOperator::Or, call("nullif", [unknown, Expr::value(Value::Boolean(true))])),
            );
            Ok(())
        }
        Expr::InSubquery { .. } => Ok(()),
        _ => {
            let mut done = Ok(());
            let change = |part: &mut Expr| {
                if matches!(part, Expr::InSubquery { .. }) && done.is_ok() {
                    done = spell_out_in(part, true);
                }
            };
            let _ = expr.visit(&mut Own { change, skips_aggregates: false, depth: 0 });
            done
        }
    }
}

/// Whether `subquery` has more rows than the number that `than` makes of its one column.
fn counting(subquery: &Query, than: impl Fn(Expr) -> Expr) -> Result<Expr> {
    let test =
        |item| vec![SelectItem::UnnamedExpr(binary(call("count", [integer(1)]), BinaryOperator::Gt, than(item)))];
    let mut query = Box::new(subquery.clone());
    // Inside another query, it could not use the columns of the one around it.
    if let SetExpr::Select(select) = query.body.as_mut()
        && let [SelectItem::UnnamedExpr(item) | SelectItem::ExprWithAlias { expr: item, .. }] = &select.projection[..]
        && matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty())
        && (&select.having, &select.qualify, &select.distinct) == (&None, &None, &None)
        && (&query.order_by, &query.limit_clause) == (&None, &None)
        && !has_call(item, false, |name| family(name) != Some(Family::Scalar))
    {
        select.projection = test(item.clone());
        return Ok(Expr::Subquery(query));
    }
    let mut around = dialect::parser_of("SELECT 1 FROM (SELECT 1) listed(item)").parse_query()?;
    if let SetExpr::Select(select) = around.body.as_mut()
        && let TableFactor::Derived { subquery: inner, .. } = &mut select.from[0].relation
    {
        (*inner, select.projection) = (query, test(Expr::Identifier(Ident::new("item"))));
    }
    Ok(Expr::Subquery(around))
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
    let has_rows = binary(call("count", [integer(1)]), BinaryOperator::Gt, integer(0));
    select.having =
        Some(select.having.take().into_iter().fold(has_rows, |all, own| binary(all, BinaryOperator::And, own)));
}
