//! Changes to a query's syntax tree that make DataFusion's planner read it as weir means it.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::*;

use super::planner::{Planner, TableName};
use super::{typed, window};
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
            TableFactor::Table { name, args: Some(call), .. } if window::is_window_function(name) => {
                match window::arguments(&call.args).first() {
                    Some(table) => self.hidden_columns(&window::table_argument(table)?),
                    None => Ok(Vec::new()),
                }
            }
            _ => Ok(Vec::new()),
        }
    }

    fn select(&self, select: &mut Select) -> Result<()> {
        let mut hidden = Vec::new();
        for from in &select.from {
            for factor in std::iter::once(&from.relation).chain(from.joins.iter().map(|join| &join.relation)) {
                let names = self.hidden_columns(factor)?;
                hidden.extend(names.into_iter().map(|name| (visible_name(factor), name)));
            }
        }
        let mut names = HashSet::new();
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
        Ok(())
    }

    /// Names a column after its text, as Spark does, and keeps a repeated name apart.
    fn name_column(&self, item: &mut SelectItem, position: usize, names: &mut HashSet<String>) {
        let (expr, name, is_column) = match &*item {
            SelectItem::UnnamedExpr(expr @ Expr::Identifier(name)) => (expr, name.value.clone(), true),
            SelectItem::UnnamedExpr(expr @ Expr::CompoundIdentifier(parts)) => {
                (expr, parts.last().map(|name| name.value.clone()).unwrap_or_default(), true)
            }
            SelectItem::UnnamedExpr(expr) => (expr, expr.to_string(), false),
            SelectItem::ExprWithAlias { expr, alias } => (expr, alias.value.clone(), false),
            _ => return,
        };
        self.planner.note_spelling(&name);
        let name = name.to_lowercase();
        let is_new = names.insert(if is_column { expr.to_string().to_lowercase() } else { name.clone() });
        if !is_column || !is_new {
            let alias = Ident::new(if is_new { name } else { format!("{name}{REPEATED}{position}") });
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
        }
    }
}

/// The name by which a table in `FROM` qualifies its columns.
fn visible_name(factor: &TableFactor) -> String {
    let name = match factor {
        TableFactor::Table { alias: Some(alias), .. } => alias.name.to_string(),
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
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        flow(self.select(select))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        if matches!(expr, Expr::Function(_)) {
            typed::mark(expr);
        }
        ControlFlow::Continue(())
    }
}
