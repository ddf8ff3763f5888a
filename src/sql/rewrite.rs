//! Changes to a query's syntax tree that make DataFusion's planner read it as weir means it.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::*;

use super::planner::{Planner, TableName};
use super::relation::ROWS;
use super::typed::unmark_number;
use super::{analytics, desugar, dialect, generator, scope, window};
use crate::{Error, Result};

/// Ends the name of a column that stands twice in a result, before a number that sets it apart.
pub const REPEATED: char = '\u{1f}';

pub struct Rewrite<'a> {
    planner: &'a Planner<'a>,
    common_tables: HashSet<String>,
}

impl<'a> Rewrite<'a> {
    pub fn apply(planner: &'a Planner<'a>, node: &mut impl VisitMut) -> Result<()> {
        node.visit(&mut Self { planner, common_tables: HashSet::new() }).break_value().map_or(Ok(()), Err)
    }

    /// The hidden columns that a table in `FROM` shows, because the statement names them.
    fn hidden_columns(&self, factor: &TableFactor) -> Result<Vec<String>> {
        match factor {
            TableFactor::Table { name, args: None, .. }
                if !self.common_tables.contains(&name.to_string().to_lowercase()) =>
            {
                Ok(self.planner.resolve(&TableName::of(name)?)?.hidden)
            }
            TableFactor::Table { name, args: Some(call), .. } if takes_table(name) => {
                match window::arguments(&call.args).first() {
                    Some(table) => self.hidden_columns(&window::table_argument(table)?),
                    None => Ok(Vec::new()),
                }
            }
            TableFactor::NestedJoin { table_with_joins, .. } => Ok(factors(table_with_joins)
                .map(|factor| self.hidden_columns(factor))
                .collect::<Result<Vec<_>>>()?
                .concat()),
            _ => Ok(Vec::new()),
        }
    }

    fn select(&self, select: &mut Select) -> Result<()> {
        if let Some(into) = &select.into {
            return Err(Error::new("weir has no SELECT INTO")
                .with_help(format!("write CREATE TABLE {} AS SELECT", into.name))
                .at_word("into"));
        }
        generator::move_to_from(select)?;
        // Rows are in no particular partition here, so only the order means anything.
        select.distribute_by.clear();
        let mut hidden = Vec::new();
        for from in &select.from {
            for factor in factors(from) {
                let names = self.hidden_columns(factor)?;
                hidden.extend(names.into_iter().map(|name| (visible_name(factor), name)));
            }
        }
        let mut names = Names::default();
        select.from.iter().for_each(|from| names.note_tables(from));
        if select.projection.iter().any(|item| matches!(item, SelectItem::Wildcard(_))) {
            names.all_but = Some(hidden.iter().map(|(_, name)| name.clone()).collect());
        }
        for (position, item) in select.projection.iter_mut().enumerate() {
            match item {
                SelectItem::Wildcard(options) => leave_out(options, hidden.iter().map(|(_, name)| name)),
                SelectItem::QualifiedWildcard(table, options) => {
                    let table = table.to_string().to_lowercase();
                    let own = hidden.iter().filter(|(of, _)| table.rsplit('.').nth(1) == Some(of));
                    leave_out(options, own.map(|(_, name)| name));
                }
                _ => self.name_column(item, position, &mut names),
            }
        }
        scope::resolve_aliases(select);
        scope::complete_grouping_sets(select);
        scope::merge_using_keys(select)?;
        select
            .selection
            .iter_mut()
            .chain(&mut select.having)
            .chain(&mut select.qualify)
            .try_for_each(scope::keep_unknown_of_in)
    }

    /// Names a column after its text, as Spark does, and keeps a repeated name apart.
    fn name_column(&self, item: &mut SelectItem, position: usize, names: &mut Names) {
        let (expr, name, is_column) = match &*item {
            SelectItem::UnnamedExpr(expr @ Expr::Identifier(name)) => (expr, name.value.clone(), true),
            SelectItem::UnnamedExpr(expr @ Expr::CompoundIdentifier(parts)) if let [.., owner, name] = &parts[..] => {
                (expr, name.value.clone(), names.tables.contains(&owner.value.to_lowercase()))
            }
            SelectItem::UnnamedExpr(expr) => (expr, expr.to_string(), false),
            SelectItem::ExprWithAlias { expr, alias } => (expr, alias.value.clone(), false),
            _ => return,
        };
        self.planner.note_spelling(&name);
        let name = name.to_lowercase();
        let qualified =
            (is_column && matches!(expr, Expr::CompoundIdentifier(_))).then(|| expr.to_string().to_lowercase());
        let is_shown = is_column && names.all_but.as_ref().is_some_and(|hidden| !hidden.contains(&name));
        let clashes = |(known, own): &(String, Option<String>)| {
            *known == name && (own.is_none() || qualified.is_none() || *own == qualified)
        };
        let is_new = !is_shown && !names.taken.iter().any(clashes);
        names.taken.push((name.clone(), qualified));
        if !is_column || !is_new {
            let alias = Ident::new(if is_new { name } else { format!("{name}{REPEATED}{position}") });
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
        }
    }
}

/// The columns of a select list so far.
#[derive(Default)]
struct Names {
    /// Each name, and its full form if it is a qualified column.
    taken: Vec<(String, Option<String>)>,
    /// With `*` in the list, the columns that it leaves out.
    all_but: Option<Vec<String>>,
    /// The names that qualify a column. After any other comes a field.
    tables: Vec<String>,
}

impl Names {
    fn note_tables(&mut self, from: &TableWithJoins) {
        for factor in factors(from) {
            if let TableFactor::NestedJoin { table_with_joins, .. } = factor {
                self.note_tables(table_with_joins);
            }
            self.tables.push(visible_name(factor));
        }
    }
}

fn takes_table(function: &ObjectName) -> bool {
    let name = function.to_string().to_lowercase();
    name != "range" && (window::NAMES.contains(&&*name) || analytics::NAMES.contains(&&*name))
}

fn factors(from: &TableWithJoins) -> impl Iterator<Item = &TableFactor> {
    std::iter::once(&from.relation).chain(from.joins.iter().map(|join| &join.relation))
}

/// Mends what joins the `SELECT`s of a query, and makes `VALUES` one, so that weir gives its columns their types.
fn body(set: &mut SetExpr) -> Result<()> {
    match set {
        SetExpr::SetOperation { op, set_quantifier: SetQuantifier::All, .. } if *op != SetOperator::Union => {
            Err(Error::new(format!("weir has no {op} ALL"))
                .with_help("number equal rows with row_number(), and leave ALL out")
                .at_word(&op.to_string()))
        }
        SetExpr::SetOperation { op, left, right, .. } => {
            *op = if *op == SetOperator::Minus { SetOperator::Except } else { *op };
            body(left).and_then(|()| body(right))
        }
        SetExpr::Values(values) => {
            let width = values.rows[0].len();
            if values.rows.iter().any(|row| row.len() != width) {
                return Err(Error::new("the rows of VALUES have different numbers of columns").at_word("values"));
            }
            let cells = std::mem::take(&mut values.rows)
                .into_iter()
                .flat_map(|row| row.content)
                .map(|cell| FunctionArg::Unnamed(cell.into()));
            let mut query = dialect::parser_of(&format!("SELECT * FROM {ROWS}({width})")).parse_query()?;
            if let SetExpr::Select(select) = query.body.as_mut()
                && let TableFactor::Table { args: Some(call), .. } = &mut select.from[0].relation
            {
                call.args.extend(cells);
            }
            *set = *query.body;
            Ok(())
        }
        _ => Ok(()),
    }
}

fn replace(expr: &mut Expr, change: fn(Expr) -> Result<Expr>) -> ControlFlow<Error> {
    flow(change(std::mem::replace(expr, Expr::value(Value::Null))).map(|changed| *expr = changed))
}

/// The name by which a table in `FROM` qualifies its columns.
fn visible_name(factor: &TableFactor) -> String {
    let name = match factor {
        TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { alias: Some(alias), .. }
        | TableFactor::Function { alias: Some(alias), .. }
        | TableFactor::NestedJoin { alias: Some(alias), .. } => alias.name.value.clone(),
        TableFactor::Table { args: Some(call), .. } => call.args.first().map(ToString::to_string).unwrap_or_default(),
        other => other.to_string(),
    };
    name.rsplit('.').next().unwrap_or_default().to_lowercase()
}

fn leave_out<'a>(options: &mut WildcardAdditionalOptions, hidden: impl Iterator<Item = &'a String>) {
    let written = options.opt_except.take().into_iter().flat_map(|except| {
        std::iter::once(except.first_element).chain(except.additional_elements).map(|name| name.value.to_lowercase())
    });
    let mut names =
        written.chain(hidden.cloned()).collect::<std::collections::BTreeSet<_>>().into_iter().map(Ident::new);
    options.opt_except =
        names.next().map(|first_element| ExceptSelectItem { first_element, additional_elements: names.collect() });
}

fn flow(result: Result<()>) -> ControlFlow<Error> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl VisitorMut for Rewrite<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        let tables = query.with.iter().flat_map(|with| &with.cte_tables);
        self.common_tables.extend(tables.map(|table| table.alias.name.value.to_lowercase()));
        if let SetExpr::Select(select) = query.body.as_mut() {
            let clustered = select.cluster_by.drain(..).map(|expr| OrderByExpr {
                expr,
                options: Default::default(),
                with_fill: None,
            });
            let order: Vec<_> = clustered.chain(select.sort_by.drain(..)).collect();
            if !order.is_empty() {
                query.order_by.get_or_insert(OrderBy { kind: OrderByKind::Expressions(order), interpolate: None });
            }
            flow(scope::merge_using_keys_in_order(select, &mut query.order_by))?;
        }
        flow(body(&mut query.body))
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        if let Some(OrderBy { kind: OrderByKind::Expressions(order), .. }) = &mut query.order_by {
            order.iter_mut().for_each(|by| unmark_number(&mut by.expr));
        }
        if let Some(LimitClause::LimitOffset { limit, offset, .. }) = &mut query.limit_clause {
            limit.iter_mut().chain(offset.iter_mut().map(|offset| &mut offset.value)).for_each(unmark_number);
        }
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        if let GroupByExpr::Expressions(keys, _) = &mut select.group_by {
            keys.iter_mut().for_each(unmark_number);
        }
        for NamedWindowDefinition(_, window) in &mut select.named_window {
            if let NamedWindowExpr::WindowSpec(window) = window {
                desugar::unmark_frame(window);
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        replace(expr, desugar::plain)
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        flow(self.select(select))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        replace(expr, desugar::marked)
    }
}
