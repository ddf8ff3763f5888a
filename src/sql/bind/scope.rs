//! The names by which a query can use the columns of a plan.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, TableReference};
use datafusion::logical_expr::{EmptyRelation, Expr, LogicalPlan, Projection, SubqueryAlias};
use datafusion::sql::sqlparser::ast::{Ident, TableAlias};

use crate::{Error, Result};

pub fn lower(name: &Ident) -> String {
    name.value.to_lowercase()
}

/// How a query can refer to a column.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Always,
    /// By its name, and not by `*`: a hidden column such as `_file`.
    ByName,
    /// Only after its table's name: one side's own key of a join with `USING`.
    ByTable,
}

/// One column, as SQL knows it.
#[derive(Clone)]
pub struct Named {
    /// The name of its table, after that of its schema if it has one. Empty if nothing qualifies it.
    pub table: Vec<String>,
    /// The column's name, in lower case.
    pub name: String,
    /// The name that a result shows.
    pub spelling: String,
    pub expr: Expr,
    pub reach: Reach,
}

impl Named {
    pub fn new(spelling: &str, expr: Expr) -> Self {
        let name = spelling.to_lowercase();
        Self { table: Vec::new(), name, spelling: spelling.to_owned(), expr, reach: Reach::Always }
    }

    /// Whether `qualifier.name` can refer to this column. A catalog before the schema is ignored.
    pub fn is_under(&self, qualifier: &[String]) -> bool {
        match qualifier {
            [] => self.reach != Reach::ByTable,
            [_, schema_and_table @ ..] if qualifier.len() == 3 => self.table == schema_and_table,
            _ => self.table.ends_with(qualifier),
        }
    }
}

#[derive(Clone, Default)]
pub struct Scope(pub Vec<Named>);

impl Scope {
    /// The column that `path` starts with, and the rest of the path, which names fields. The longest reading wins.
    pub fn find<'p>(&self, path: &'p [String]) -> Result<Option<(&Named, &'p [String])>> {
        for length in (0..path.len().min(4)).rev() {
            let name = &path[length];
            let mut found = self.0.iter().filter(|column| column.name == *name && column.is_under(&path[..length]));
            let Some(first) = found.next() else { continue };
            if found.any(|other| other.expr != first.expr) {
                let help = if length == 0 { "put its table's name before it" } else { "give each another alias" };
                return Err(Error::new(format!("`{name}` is ambiguous")).with_help(help).at_word(name));
            }
            return Ok(Some((first, &path[length + 1..])));
        }
        Ok(None)
    }

    /// The columns of `*`, or of `qualifier.*`.
    pub fn star<'s>(&'s self, qualifier: &'s [String]) -> impl Iterator<Item = &'s Named> {
        self.0.iter().filter(move |column| column.reach != Reach::ByName && column.is_under(qualifier))
    }

    /// The error for a `path` that names nothing here.
    pub fn unknown(&self, path: &[String]) -> Error {
        let spell = |column: &Named| match column.table.last() {
            Some(table) if path.len() > 1 => format!("{table}.{}", column.name),
            _ => column.name.clone(),
        };
        Error::unknown_column(&path.join("."), self.0.iter().map(spell))
    }
}

/// A plan, and the names of its columns. The result of a whole query has one name for each column, in order.
#[derive(Clone)]
pub struct NamedPlan {
    pub(super) plan: LogicalPlan,
    pub(super) scope: Scope,
}

impl NamedPlan {
    /// Names each column as `plan` does.
    pub(super) fn of(plan: LogicalPlan) -> Self {
        let columns = plan.schema().columns().into_iter();
        let scope = Scope(columns.map(|column| Named::new(&column.name.clone(), column.into())).collect());
        Self { plan, scope }
    }

    /// One row with no columns, which a `SELECT` with no `FROM` reads.
    pub(super) fn single() -> Self {
        Self::without_plan(&DFSchema::empty())
    }

    /// The columns of `schema`, for where only their names and types matter.
    pub(super) fn without_plan(schema: &DFSchema) -> Self {
        Self::of(LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: true, schema: Arc::new(schema.clone()) }))
    }

    /// The same names for `plan`, which has the same columns in the same order.
    pub(super) fn moved_to(mut self, plan: LogicalPlan) -> Result<Self> {
        let new_columns = plan.schema().columns();
        for column in &mut self.scope.0 {
            let moved = std::mem::take(&mut column.expr).transform_up(|part| match &part {
                Expr::Column(old) => {
                    Ok(Transformed::yes(new_columns[self.plan.schema().index_of_column(old)?].clone().into()))
                }
                _ => Ok(Transformed::no(part)),
            });
            column.expr = moved?.data;
        }
        Ok(Self { plan, scope: self.scope })
    }

    /// Puts the plan's columns under `qualifier`. Their names in SQL stay.
    pub(super) fn qualified(self, qualifier: &str) -> Result<Self> {
        let alias = SubqueryAlias::try_new(Arc::new(self.plan.clone()), TableReference::bare(qualifier))?;
        self.moved_to(LogicalPlan::SubqueryAlias(alias))
    }

    /// Makes `table` the only name that qualifies the columns in SQL.
    pub(super) fn in_table(mut self, table: &[String]) -> Self {
        self.scope.0.retain(|column| column.reach != Reach::ByTable);
        for column in &mut self.scope.0 {
            column.table = table.to_vec();
        }
        self
    }

    /// The rows after `AS name` or `AS name(column, …)`.
    pub(super) fn aliased(self, alias: &TableAlias) -> Result<Self> {
        let name = lower(&alias.name);
        Ok(self.renamed(alias)?.qualified(&name)?.in_table(&[name]))
    }

    /// Gives the columns the names that `alias` lists, if it lists any.
    pub(super) fn renamed(self, alias: &TableAlias) -> Result<Self> {
        if alias.columns.is_empty() {
            return Ok(self);
        }
        let old: Vec<_> = self.scope.star(&[]).collect();
        if old.len() != alias.columns.len() {
            let counts = format!("names {} columns, and there are {}", alias.columns.len(), old.len());
            return Err(Error::new(format!("`{}` {counts}", alias.name)).at_word(&alias.name.value));
        }
        let new = old.iter().zip(&alias.columns).map(|(old, new)| Named::new(&new.name.value, old.expr.clone()));
        let new = new.collect();
        Self::project(self.plan, new)
    }

    /// Computes `columns` from the rows of `input`. In the plan, a repeated name gets a number.
    pub(super) fn project(input: LogicalPlan, mut columns: Vec<Named>) -> Result<Self> {
        let mut taken = std::collections::HashSet::new();
        let mut exprs = Vec::new();
        for (position, column) in columns.iter().enumerate() {
            let mut name = column.name.clone();
            while !taken.insert(name.clone()) {
                name = format!("{name} #{position}");
            }
            exprs.push(match &column.expr {
                Expr::Column(same) if same.name == name => column.expr.clone(),
                other => other.clone().alias(name),
            });
        }
        let plan = project(input, exprs)?;
        let projected = plan.schema().columns();
        // A column that is merely listed twice is not ambiguous.
        let is_same = |a: &Named, b: &Named| a.name == b.name && a.expr.try_as_col().is_some() && a.expr == b.expr;
        for position in (0..columns.len()).rev() {
            let first = columns[..position].iter().position(|other| is_same(other, &columns[position]));
            columns[position].expr = projected[first.unwrap_or(position)].clone().into();
        }
        Ok(Self { plan, scope: Scope(columns) })
    }
}

pub fn project(input: LogicalPlan, exprs: impl IntoIterator<Item = Expr>) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Projection(Projection::try_new(exprs.into_iter().collect(), Arc::new(input))?))
}

/// Each column of `plan`, as an expression.
pub fn columns_of(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}
