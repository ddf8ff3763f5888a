//! What a name in an expression means. That depends on the clause in which it stands.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ExprSchema};
use datafusion::logical_expr::{Expr, lit};
use datafusion::sql::sqlparser::ast::{Ident, NamedWindowDefinition};

use super::Binder;
use super::scope::{Named, NamedPlan, Scope, lower};
use crate::error::Pointer;
use crate::sql::typed::subscript;
use crate::{Error, Result};

/// Which wins when a name is both a column of the input and a result of the select list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precedence {
    /// The input's column, as in the select list and inside aggregates.
    Input,
    /// The input's column, and else the first result of that name: `GROUP BY`.
    InputOrFirstResult,
    /// The input's column if it is grouped by, and else the result: `HAVING`.
    GroupedInput,
    /// The result: `ORDER BY`.
    Result,
}

/// Everything that a name in an expression can refer to.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub input: &'a NamedPlan,
    /// The input's columns, and those that generators in the select list add.
    pub schema: &'a DFSchema,
    /// The results of the select list that are visible.
    pub results: Option<&'a Scope>,
    pub precedence: Precedence,
    /// The keys of `GROUP BY`.
    pub keys: &'a [Expr],
    pub windows: &'a [NamedWindowDefinition],
}

impl<'a> Names<'a> {
    /// Only the columns of `input`.
    pub fn of(input: &'a NamedPlan) -> Self {
        let schema = input.plan.schema();
        Self { input, schema, results: None, precedence: Precedence::Input, keys: &[], windows: &[] }
    }
}

impl Binder<'_> {
    /// What the name with these `parts` stands for. If nothing here has it, the query around this one may.
    pub(super) fn name(self, parts: &[Ident], names: Names) -> Result<Expr> {
        let path: Vec<_> = parts.iter().map(lower).collect();
        let found = match self.local_name(&path, names) {
            Ok(None) => self.outer_name(&path),
            local => local,
        };
        found.and_then(|found| found.ok_or_else(|| names.input.scope.unknown(&path))).map_err(|error| {
            match parts.last().map(|part| part.span.start) {
                Some(start) if start.line > 0 => error.pointing(Pointer::Token(start.line, start.column)),
                _ => error,
            }
        })
    }

    pub(super) fn local_name(self, path: &[String], names: Names) -> Result<Option<Expr>> {
        let input = || self.look_up(&names.input.scope, path, names.schema);
        let Some(results) = names.results else { return input() };
        let result = || self.look_up(results, path, names.schema);
        match names.precedence {
            Precedence::Result => match result() {
                Ok(Some(found)) => Ok(Some(found)),
                Ok(None) => input(),
                Err(error) => input()?.map(Some).ok_or(error),
            },
            Precedence::GroupedInput => match input() {
                Ok(Some(column)) if names.keys.iter().any(|key| is_or_holds(key, &column)) => Ok(Some(column)),
                column => result()?.map_or(column, |found| repeatable(found, &path[0]).map(Some)),
            },
            Precedence::InputOrFirstResult => match (input()?, results.0.iter().find(|it| it.name == path[0])) {
                (None, Some(first)) => self.fields_of(first, &path[1..], names.schema).map(Some),
                (column, _) => Ok(column),
            },
            Precedence::Input => match input()? {
                Some(column) => Ok(Some(column)),
                None => result()?.map(|found| repeatable(found, &path[0])).transpose(),
            },
        }
    }

    fn outer_name(self, path: &[String]) -> Result<Option<Expr>> {
        let Some(outer) = self.outer else { return Ok(None) };
        let found = self.look_up(&outer.scope, path, outer.plan.schema())?;
        found.map(|expr| from_outside(expr, outer.plan.schema())).transpose()
    }

    fn look_up(self, scope: &Scope, path: &[String], schema: &DFSchema) -> Result<Option<Expr>> {
        scope.find(path)?.map(|(column, fields)| self.fields_of(column, fields, schema)).transpose()
    }

    fn fields_of(self, column: &Named, fields: &[String], schema: &DFSchema) -> Result<Expr> {
        fields.iter().try_fold(column.expr.clone(), |value, field| subscript(value, lit(field), self.builder(schema)))
    }
}

/// Whether `value`, which is a column or a field of one, is `key` or a field of that.
fn is_or_holds(key: &Expr, value: &Expr) -> bool {
    key.as_literal().is_none() && value.exists(|part| Ok(part == key)).unwrap_or(false)
}

/// Turns the columns of `expr`, which is over `schema`, into outer references for use in a subquery.
pub fn from_outside(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let convert = |part| match part {
        Expr::Column(column) => {
            Ok(Transformed::yes(Expr::OuterReferenceColumn(schema.field_from_column(&column)?.clone(), column)))
        }
        other => Ok(Transformed::no(other)),
    };
    Ok(expr.transform_up(convert)?.data)
}

/// Whether computing `expr` a second time would give another value. An aggregate is computed once, wherever it stands.
pub fn is_random(expr: &Expr) -> Result<bool> {
    let mut is_found = false;
    expr.apply(|part| {
        is_found |= part.is_volatile_node() && !matches!(part, Expr::ScalarFunction(call) if call.name() == "now");
        Ok(if matches!(part, Expr::AggregateFunction(_)) {
            TreeNodeRecursion::Jump
        } else {
            TreeNodeRecursion::Continue
        })
    })?;
    Ok(is_found)
}

/// The expression of the alias `name`, to be computed again where the alias is used.
fn repeatable(expr: Expr, name: &str) -> Result<Expr> {
    if is_random(&expr)? {
        return Err(Error::new(format!("`{name}` is random, so only a query around its own can use it")));
    }
    super::size::check_expression(&expr)?;
    Ok(expr)
}
