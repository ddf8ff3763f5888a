//! One `SELECT`, with its `ORDER BY` and `LIMIT`.
//!
//! Every clause is first bound over the rows of `FROM`. Then the steps are stacked in SQL's order: aggregate, `HAVING`,
//! generators, window functions, `QUALIFY`, select list. Each step replaces what it computes by its own columns.

use std::collections::HashMap;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::utils::find_window_exprs;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, SortExpr};
use datafusion::sql::sqlparser::ast::{
    self, FunctionArguments, Ident, LimitClause, OrderByExpr, OrderByOptions, SelectItem,
    SelectItemQualifiedWildcardKind, UnaryOperator, Value, WildcardAdditionalOptions,
};

use super::Binder;
use super::expression::{has_aggregate, refuse_windows};
use super::names::{Names, Precedence};
use super::scope::{Named, NamedPlan, Reach, Scope, columns_of, lower, project};
use super::subquery::is_subquery;
use crate::sql::generator::{Generator, is_generator};
use crate::sql::workarounds::name_apart;
use crate::{Error, ErrorKind, Result};

/// A bound select list.
struct SelectList {
    results: Scope,
    /// The results that have an alias, which later items may use.
    aliases: Scope,
    generators: Vec<Generator>,
    /// The columns of the input and of the generators.
    schema: DFSchema,
}

/// A key of `ORDER BY`.
struct SortKey {
    /// Its place among the results, if it simply is one of them.
    result: Option<usize>,
    expr: Expr,
    options: OrderByOptions,
}

impl Binder<'_> {
    pub(super) fn select(
        self,
        select: ast::Select,
        mut order: Vec<OrderByExpr>,
        limit: Option<LimitClause>,
    ) -> Result<NamedPlan> {
        let mut input = self.tables(select.from)?;
        for view in select.lateral_views {
            input = self.lateral_view(input, view)?;
        }
        if let Some(condition) = select.selection {
            let condition = self.row_expression(condition, Names::of(&input), "WHERE")?;
            let condition = self.condition(condition, input.plan.schema())?;
            input.plan = self.filter(input.plan, condition)?;
        }
        if order.is_empty() {
            // Rows are in no particular partition here, so of Hive's clauses only the order means anything.
            let ascending = |expr| OrderByExpr { expr, options: OrderByOptions::default(), with_fill: None };
            order = select.cluster_by.into_iter().map(ascending).chain(select.sort_by).collect();
        }

        let names = Names { windows: &select.named_window, ..Names::of(&input) };
        let SelectList { mut results, mut generators, schema, .. } = self.select_list(select.projection, names)?;
        let names = Names { schema: &schema, results: Some(&results), ..names };
        let grouping = self.grouping(select.group_by, Names { precedence: Precedence::InputOrFirstResult, ..names })?;
        let is_grouped =
            grouping.is_written || select.having.is_some() || results.0.iter().any(|it| has_aggregate(&it.expr));
        let precedence = if is_grouped { Precedence::GroupedInput } else { Precedence::Input };
        let condition =
            |expr| self.condition(self.expression(expr, Names { precedence, keys: &grouping.keys, ..names })?, &schema);
        let having = select.having.map(condition).transpose()?;
        let mut qualify = select.qualify.map(condition).transpose()?;
        let mut order = self.sort_keys(order, names)?;

        let mut plan = input.plan;
        let mut having = grouping.without_total_of_nothing(having);
        let generated: Vec<_> =
            generators.iter().flat_map(|it| &it.columns).map(|it| Column::from_name(&it.name)).collect();
        let mut exprs: Vec<&mut Expr> = results.0.iter_mut().map(|it| &mut it.expr).collect();
        exprs.extend(generators.iter_mut().flat_map(|it| &mut it.columns).map(|it| &mut it.list));
        exprs.extend(having.iter_mut().chain(&mut qualify).chain(order.iter_mut().map(|it| &mut it.expr)));
        if is_grouped || exprs.iter().any(|expr| has_aggregate(expr)) {
            plan = self.aggregate(plan, grouping, exprs, &generated)?;
        }
        if let Some(having) = having {
            refuse_windows(&having, "HAVING")?;
            plan = self.filter(plan, having)?;
        }
        for generator in generators {
            plan = self.apply_generator(plan, generator)?;
        }
        let exprs = results.0.iter_mut().map(|it| &mut it.expr).chain(&mut qualify);
        let mut exprs: Vec<_> = exprs.chain(order.iter_mut().map(|it| &mut it.expr)).collect();
        let windows = find_window_exprs(exprs.iter().map(|expr| &**expr));
        plan = self.windows(plan, &windows, &mut exprs)?;
        if let Some(qualify) = qualify {
            if windows.is_empty() {
                return Err(Error::new("QUALIFY needs a window function")
                    .with_help("write WHERE or HAVING")
                    .at_word("qualify"));
            }
            plan = self.filter(plan, qualify)?;
        }
        let is_distinct = select.distinct == Some(ast::Distinct::Distinct);
        self.finish(plan, results, is_distinct, order, limit)
    }

    /// `ORDER BY` and `LIMIT` after a set operation, `VALUES` or a query in parentheses.
    pub(super) fn sort_whole(
        self,
        rows: NamedPlan,
        order: Vec<OrderByExpr>,
        limit: Option<LimitClause>,
    ) -> Result<NamedPlan> {
        if order.is_empty() {
            return Ok(NamedPlan { plan: self.limit(rows.plan, limit)?, scope: rows.scope });
        }
        let order = self.sort_keys(order, Names { results: Some(&rows.scope), ..Names::of(&rows) })?;
        for key in &order {
            super::expression::refuse_aggregates(&key.expr, "this ORDER BY")?;
            refuse_windows(&key.expr, "this ORDER BY")?;
        }
        self.finish(rows.plan, rows.scope, false, order, limit)
    }

    fn select_list(self, items: Vec<SelectItem>, names: Names) -> Result<SelectList> {
        let mut list = SelectList {
            results: Scope::default(),
            aliases: Scope::default(),
            generators: Vec::new(),
            schema: names.schema.clone(),
        };
        for item in items {
            let (expr, aliases) = match item {
                SelectItem::UnnamedExpr(expr) => (expr, Vec::new()),
                SelectItem::ExprWithAlias { expr, alias } => (expr, vec![alias]),
                SelectItem::ExprWithAliases { expr, aliases } => (expr, aliases),
                SelectItem::Wildcard(options) => {
                    list.results.0.extend(star(&names.input.scope, &[], options)?);
                    continue;
                }
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(table), options) => {
                    let qualifier: Vec<_> = table.0.iter().filter_map(|part| part.as_ident()).map(lower).collect();
                    list.results.0.extend(star(&names.input.scope, &qualifier, options)?);
                    continue;
                }
                SelectItem::QualifiedWildcard(other, _) => return Err(Error::new(format!("weir has no `{other}`"))),
            };
            let names = Names { schema: &list.schema, results: Some(&list.aliases), ..names };
            let columns: Vec<Named> = match expr {
                ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(call), .. })
                    if is_generator(&name) =>
                {
                    let generator = self.generator(&name, &call.args, &aliases, names)?;
                    let made =
                        generator.columns.iter().map(|it| Named::new(&it.spelling, Column::from_name(&it.name).into()));
                    let made = made.collect();
                    list.schema = list.schema.join(&generator.schema(&list.schema)?)?;
                    list.generators.push(generator);
                    made
                }
                expr => vec![self.select_item(expr, &aliases, names)?],
            };
            // The name of a field is an alias too.
            if !aliases.is_empty() || columns.iter().any(|column| column.expr.try_as_col().is_none()) {
                list.aliases.0.extend(columns.iter().cloned());
            }
            list.results.0.extend(columns);
        }
        Ok(list)
    }

    fn select_item(self, expr: ast::Expr, aliases: &[Ident], names: Names) -> Result<Named> {
        if let [alias] = aliases {
            return Ok(Named::new(&alias.value, self.expression(expr, names)?));
        }
        if !aliases.is_empty() {
            return Err(
                Error::new("only a generator such as posexplode takes several aliases").at_word(&aliases[0].value)
            );
        }
        let own_name = last_name(&expr).map(|name| name.value.clone());
        let cast_name = match &expr {
            ast::Expr::Cast { expr, .. } => last_name(expr).map(lower),
            _ => None,
        };
        let spelling = own_name.clone().unwrap_or_else(|| expr.to_string());
        let mut result = Named::new(&spelling, self.expression(expr, names)?);
        if own_name.is_some() {
            let source = names.input.scope.0.iter().find(|it| it.expr == result.expr && !it.table.is_empty());
            result.table = source.map(|it| it.table.clone()).unwrap_or_default();
        }
        // To Spark, the cast of a column has that column's name.
        result.name = cast_name.unwrap_or(result.name);
        Ok(result)
    }

    fn sort_keys(self, order: Vec<OrderByExpr>, names: Names) -> Result<Vec<SortKey>> {
        let names = Names { precedence: Precedence::Result, ..names };
        let results = names.results.map_or(&[][..], |results| &results.0);
        let result =
            |index: usize, options| SortKey { result: Some(index), expr: results[index].expr.clone(), options };
        if let [OrderByExpr { expr: ast::Expr::Identifier(name), options, .. }] = &order[..]
            && lower(name) == "all"
            && self.local_name(&[lower(name)], names)?.is_none()
        {
            return Ok((0..results.len()).map(|index| result(index, *options)).collect());
        }
        let key = |OrderByExpr { expr, options, .. }| {
            if let Some(index) = position(&expr, results.len(), "ORDER BY")? {
                return Ok(result(index, options));
            }
            let name = last_name(&expr).map(lower);
            let expr = self.expression(expr, names)?;
            let result = results.iter().position(|it| Some(&it.name) == name.as_ref() && it.expr == expr);
            Ok(SortKey { result, expr, options })
        };
        order.into_iter().map(key).collect()
    }

    /// Computes the window functions `calls`, and rewrites `exprs` to read their columns.
    fn windows(self, input: LogicalPlan, calls: &[Expr], exprs: &mut [&mut Expr]) -> Result<LogicalPlan> {
        if calls.is_empty() {
            return Ok(input);
        }
        for call in calls {
            call.apply_children(|operand| {
                refuse_windows(operand, "another")?;
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        let mut planned = calls.to_vec();
        let input = self.join_subqueries(input, &mut planned)?;
        name_apart(&mut planned)?;
        let column = |call: &Expr| Expr::Column(Column::from_name(call.schema_name().to_string()));
        let columns: HashMap<_, _> = calls.iter().zip(planned.iter().map(column)).collect();
        for expr in exprs {
            let replace = |part: Expr| match &part {
                Expr::WindowFunction(_) if let Some(column) = columns.get(&part) => {
                    Ok(Transformed::yes(column.clone()))
                }
                _ => Ok(Transformed::no(part)),
            };
            **expr = std::mem::take(*expr).transform_down(replace)?.data;
        }
        Ok(LogicalPlanBuilder::window_plan(input, planned)?)
    }

    /// The select list, `DISTINCT`, `ORDER BY` and `LIMIT`. What only the sort reads is carried along until then.
    fn finish(
        self,
        input: LogicalPlan,
        results: Scope,
        is_distinct: bool,
        order: Vec<SortKey>,
        limit: Option<LimitClause>,
    ) -> Result<NamedPlan> {
        let Scope(mut columns) = results;
        let width = columns.len();
        for key in order.iter().filter(|key| key.result.is_none()) {
            key.expr.apply(|part| {
                if !columns.iter().any(|column| column.expr == *part) {
                    if !matches!(part, Expr::Column(_)) && !is_subquery(part) {
                        return Ok(TreeNodeRecursion::Continue);
                    }
                    let name = part.try_as_col().map_or("subquery", |column| &column.name);
                    columns.push(Named { name: name.to_owned(), ..Named::new(name, part.clone()) });
                }
                Ok(TreeNodeRecursion::Jump)
            })?;
        }
        if is_distinct && columns.len() > width {
            return Err(
                Error::new("with SELECT DISTINCT, ORDER BY can use only what is in the select list").at_word("order")
            );
        }
        let sources: Vec<_> =
            if order.is_empty() { Vec::new() } else { columns.iter().map(|it| it.expr.clone()).collect() };
        let input = self.join_subqueries_of_projection(input, columns.iter_mut().map(|it| &mut it.expr))?;
        let NamedPlan { mut plan, mut scope } = NamedPlan::project(input, columns)?;
        let projected = columns_of(&plan);
        if is_distinct {
            plan = LogicalPlanBuilder::from(plan).distinct()?.build()?;
        }
        if !order.is_empty() {
            let order = order.into_iter().map(|key| key.over(&sources, &projected)).collect::<Result<Vec<_>>>()?;
            plan = LogicalPlan::Sort(datafusion::logical_expr::Sort { expr: order, input: plan.into(), fetch: None });
        }
        plan = self.limit(plan, limit)?;
        if projected.len() > width {
            plan = project(plan, projected.into_iter().take(width))?;
            scope.0.truncate(width);
        }
        Ok(NamedPlan { plan, scope })
    }
}

impl SortKey {
    /// The key over the columns `projected`, which hold the values of `sources`.
    fn over(self, sources: &[Expr], projected: &[Expr]) -> Result<SortExpr> {
        let replace = |part: Expr| match sources.iter().position(|source| *source == part) {
            Some(index) if part.as_literal().is_none() => {
                Ok(Transformed::new(projected[index].clone(), true, TreeNodeRecursion::Jump))
            }
            _ => Ok(Transformed::no(part)),
        };
        let expr = match self.result {
            Some(index) => projected[index].clone(),
            None => self.expr.transform_down(replace)?.data,
        };
        let is_ascending = self.options.asc.unwrap_or(true);
        Ok(expr.sort(is_ascending, self.options.nulls_first.unwrap_or(is_ascending)))
    }
}

/// The columns of `*` or `qualifier.*`, less those after `EXCEPT`.
fn star(input: &Scope, qualifier: &[String], options: WildcardAdditionalOptions) -> Result<Vec<Named>> {
    let mut columns = Scope(input.star(qualifier).map(|it| Named { reach: Reach::Always, ..it.clone() }).collect());
    if columns.0.is_empty() {
        return Err(match qualifier {
            [] => Error::new("`*` stands for no columns here").with_help("add FROM and a table"),
            _ => Error::unknown("table", &qualifier.join("."), input.0.iter().filter_map(|it| it.table.last()))
                .with_kind(ErrorKind::UnknownTable),
        });
    }
    if let Some(except) = options.opt_except {
        let names: Vec<_> = [except.first_element].iter().chain(&except.additional_elements).map(lower).collect();
        if let Some(unknown) = names.iter().find(|name| input.0.iter().all(|column| column.name != **name)) {
            return Err(columns.unknown(std::slice::from_ref(unknown)));
        }
        columns.0.retain(|column| !names.contains(&column.name));
        if columns.0.is_empty() && qualifier.is_empty() {
            return Err(Error::new("EXCEPT leaves no column of `*`").at_word("except"));
        }
    }
    Ok(columns.0)
}

/// The name that `expr` ends with, if it is only a name.
fn last_name(expr: &ast::Expr) -> Option<&Ident> {
    match expr {
        ast::Expr::Identifier(name) => Some(name),
        ast::Expr::CompoundIdentifier(parts) => parts.last(),
        ast::Expr::Nested(inner) => last_name(inner),
        _ => None,
    }
}

/// The index among `count` results that a bare integer in `clause` stands for.
pub fn position(expr: &ast::Expr, count: usize, clause: &str) -> Result<Option<usize>> {
    let integer = |expr: &ast::Expr| match expr {
        ast::Expr::Value(ast::ValueWithSpan { value: Value::Number(digits, false), .. }) => digits.parse::<i32>().ok(),
        _ => None,
    };
    let number = match expr {
        ast::Expr::Nested(inner) => return position(inner, count, clause),
        ast::Expr::UnaryOp { op: UnaryOperator::Minus, expr } => integer(expr).map(|number| -number),
        _ => integer(expr),
    };
    match number {
        None => Ok(None),
        Some(number @ 1..) if number as usize <= count => Ok(Some(number as usize - 1)),
        Some(number) => {
            Err(Error::new(format!("{clause} {number} is no position in the select list, which has {count}")))
        }
    }
}
