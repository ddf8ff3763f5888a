//! `FROM`: tables, subqueries, table functions, joins and `LATERAL VIEW`.

use std::collections::HashSet;

use datafusion::common::{Column, DFSchema, JoinType, TableReference};
use datafusion::logical_expr::planner::{ContextProvider, RelationPlannerContext};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, FunctionArg, Ident, JoinConstraint, JoinOperator, ObjectName, TableAlias, TableFactor,
    TableWithJoins,
};

use super::correlated::is_correlated;
use super::names::Names;
use super::provider::Provider;
use super::scope::{Named, NamedPlan, Reach, Scope, lower};
use super::{Binder, size};
use crate::sql::generator::{GENERATORS, Generator, is_generator};
use crate::sql::planner::TableName;
use crate::sql::{analytics, window};
use crate::{Error, Result};

/// The size up to which the merged key of a join with `USING` is nested in that of the next join.
const MAX_NESTED_KEY_SIZE: usize = 20;

impl Binder<'_> {
    /// As in Spark, a comma is a cross join like any other: `a, b RIGHT JOIN c` joins both `a` and `b` to `c`.
    pub(super) fn tables(self, from: Vec<TableWithJoins>) -> Result<NamedPlan> {
        let mut joined: Option<NamedPlan> = None;
        for TableWithJoins { relation, joins } in from {
            let mut rows = match joined {
                Some(left) => self.join(left, relation, JoinOperator::CrossJoin(JoinConstraint::None))?,
                None => self.relation(relation)?,
            };
            for join in joins {
                rows = self.join(rows, join.relation, join.join_operator)?;
            }
            joined = Some(rows);
        }
        Ok(joined.unwrap_or_else(NamedPlan::single))
    }

    fn relation(self, relation: TableFactor) -> Result<NamedPlan> {
        let (rows, alias) = match relation {
            TableFactor::Table { name, alias, args: None, .. } => (self.table(&name)?, alias),
            TableFactor::Table { name, alias, args: Some(call), .. } => {
                (self.table_function(&name, &call.args)?, alias)
            }
            TableFactor::Derived { subquery, alias, .. } => return self.derived(self.query(*subquery)?, alias),
            TableFactor::NestedJoin { table_with_joins, alias } => (self.tables(vec![*table_with_joins])?, alias),
            other => return Err(Error::new(format!("weir cannot read from `{other}`"))),
        };
        match alias {
            Some(alias) => rows.aliased(&alias),
            None => Ok(rows),
        }
    }

    fn derived(self, rows: NamedPlan, alias: Option<TableAlias>) -> Result<NamedPlan> {
        match alias {
            Some(alias) => rows.aliased(&alias),
            None => Ok(rows.qualified(&self.unique_name("subquery"))?.in_table(&[])),
        }
    }

    fn table(self, written: &ObjectName) -> Result<NamedPlan> {
        let name = TableName::of(written)?;
        let (reference, path) = match &name {
            TableName::Named(None, table)
                if let Some(common) = self.common_tables.iter().rfind(|it| it.name == *table) =>
            {
                if common.level != self.level && is_correlated(&common.rows.plan)? {
                    let cause =
                        format!("`{table}` uses a column of an outer query, so a deeper subquery cannot read it");
                    return Err(Error::new(cause).with_help("write a join").at_word(table));
                }
                return Ok(common.rows.clone());
            }
            TableName::Named(None, table) => {
                (TableReference::bare(table.as_str()), vec![self.planner.schema().to_owned(), table.clone()])
            }
            TableName::Named(Some(schema), table) => {
                (TableReference::partial(schema.as_str(), table.as_str()), vec![schema.clone(), table.clone()])
            }
            TableName::Location(location) => (TableReference::bare(location.as_str()), vec![location.to_lowercase()]),
        };
        let resolved = self.planner.resolve(&name).map_err(|error| error.at_word(reference.table()))?;
        let mut rows =
            NamedPlan::of(LogicalPlanBuilder::scan(reference, resolved.source, None)?.build()?).in_table(&path);
        for (column, spelling) in rows.scope.0.iter_mut().zip(resolved.spellings) {
            if resolved.hidden.contains(&spelling) {
                column.reach = Reach::ByName;
            }
            column.spelling = spelling;
        }
        Ok(rows)
    }

    fn table_function(self, written: &ObjectName, arguments: &[FunctionArg]) -> Result<NamedPlan> {
        if is_generator(written) {
            let input = NamedPlan::single();
            let generator = self.generator(written, arguments, &[], Names::of(&input))?;
            return self.generate(input, generator, &[]);
        }
        let name = written.to_string().to_lowercase();
        let arguments = window::arguments(arguments);
        let provider = Provider { planner: self.planner, expressions: Vec::new() };
        let mut context = TableArguments { binder: self, provider, table: NamedPlan::single() };
        let plan = match name.as_str() {
            name if window::NAMES.contains(&name) => window::plan(name, &arguments, self.zone(), &mut context),
            name if analytics::NAMES.contains(&name) => analytics::plan(name, &arguments, self.zone(), &mut context),
            _ => Err(Error::unknown(
                "table function",
                &name,
                [&window::NAMES[..], &analytics::NAMES, &GENERATORS].concat(),
            )),
        };
        let mut rows = NamedPlan::of(plan.map_err(|error| error.at_word(&name))?);
        // The columns that pass through the function keep their names.
        for column in &mut rows.scope.0 {
            if let Some(passed) = context.table.scope.0.iter().find(|it| it.expr == column.expr) {
                *column = passed.clone();
            }
        }
        Ok(rows)
    }

    pub(super) fn lateral_view(self, input: NamedPlan, view: ast::LateralView) -> Result<NamedPlan> {
        let ast::Expr::Function(ast::Function { name, args: ast::FunctionArguments::List(list), .. }) =
            view.lateral_view
        else {
            return Err(Error::new("LATERAL VIEW needs a function such as explode").at_word("lateral"));
        };
        if !is_generator(&name) {
            return Err(Error::unknown("generator", &name.to_string(), GENERATORS));
        }
        let mut generator = self.generator(&name, &list.args, &view.lateral_col_alias, Names::of(&input))?;
        generator.keeps_empty |= view.outer;
        self.generate(input, generator, &[view.lateral_view_name.to_string().to_lowercase()])
    }

    /// Binds a call of a generator, whose columns are called `aliases` if there are any.
    pub(super) fn generator(
        self,
        name: &ObjectName,
        arguments: &[FunctionArg],
        aliases: &[Ident],
        names: Names,
    ) -> Result<Generator> {
        let values = window::arguments(arguments).into_iter().map(|value| self.expression(value.clone(), names));
        let values = values.collect::<Result<Vec<_>>>()?;
        let mut generator = Generator::new(name, &values, aliases, self.builder(names.schema))?;
        let mut taken: HashSet<_> = names.schema.fields().iter().map(|field| field.name().clone()).collect();
        for column in &mut generator.columns {
            if !taken.insert(column.name.clone()) {
                column.name = self.unique_name(&column.name);
            }
        }
        Ok(generator)
    }

    /// Adds the generator's columns to `input`, as those of `table`.
    fn generate(self, mut input: NamedPlan, generator: Generator, table: &[String]) -> Result<NamedPlan> {
        for column in &generator.columns {
            super::expression::refuse_aggregates(&column.list, "FROM")?;
            let named = Named::new(&column.spelling, Column::from_name(&column.name).into());
            input.scope.0.push(Named { table: table.to_vec(), ..named });
        }
        let plan = self.apply_generator(input.plan, generator)?;
        size::check_plan(&plan)?;
        Ok(NamedPlan { plan, scope: input.scope })
    }

    pub(super) fn apply_generator(self, input: LogicalPlan, mut generator: Generator) -> Result<LogicalPlan> {
        for column in &generator.columns {
            super::expression::refuse_windows(&column.list, "a generator")?;
        }
        let input = self.join_subqueries_of_projection(input, generator.columns.iter_mut().map(|it| &mut it.list))?;
        generator.apply(input)
    }

    fn join(self, left: NamedPlan, right: TableFactor, operator: JoinOperator) -> Result<NamedPlan> {
        let (kind, constraint) = match operator {
            JoinOperator::Join(on) | JoinOperator::Inner(on) | JoinOperator::CrossJoin(on) => (JoinType::Inner, on),
            JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (JoinType::Left, on),
            JoinOperator::Right(on) | JoinOperator::RightOuter(on) => (JoinType::Right, on),
            JoinOperator::FullOuter(on) => (JoinType::Full, on),
            JoinOperator::Semi(on) | JoinOperator::LeftSemi(on) => (JoinType::LeftSemi, on),
            JoinOperator::Anti(on) | JoinOperator::LeftAnti(on) => (JoinType::LeftAnti, on),
            _ => return Err(Error::new("weir has no such join").at_word("join")),
        };
        let mut is_lateral = false;
        let mut left = left;
        let mut right = match right {
            TableFactor::Derived { lateral: true, subquery, alias, .. } => {
                if left.plan.schema().iter().any(|(qualifier, _)| qualifier.is_none()) {
                    left = left.qualified(&self.unique_name("joined"))?;
                }
                let right = self.derived(self.subquery(*subquery, &left)?, alias)?;
                is_lateral = is_correlated(&right.plan)?;
                right
            }
            other => self.relation(other)?,
        };
        if have_clash(&left, &right) {
            right = right.qualified(&self.unique_name("joined"))?;
        }
        if have_clash(&left, &right) {
            left = left.qualified(&self.unique_name("joined"))?;
        }

        let schema = left.plan.schema().join(right.plan.schema())?;
        let both = Scope([&left.scope.0[..], &right.scope.0[..]].concat());
        let (condition, mut scope) = match constraint {
            JoinConstraint::On(on) => {
                let pair = NamedPlan { scope: both, ..NamedPlan::without_plan(&schema) };
                let on = self.row_expression(on, Names::of(&pair), "ON")?;
                (Some(self.condition(on, &schema)?), pair.scope)
            }
            JoinConstraint::Using(keys) => self.using(&keys, kind, &left.scope, &right.scope, &schema)?,
            _ => (None, both),
        };
        if matches!(kind, JoinType::LeftSemi | JoinType::LeftAnti) {
            scope.0.retain(|column| column.expr.column_refs().iter().all(|it| left.plan.schema().has_column(it)));
        }
        let plan = if is_lateral {
            self.lateral_join(left.plan, right.plan, kind, condition)?
        } else {
            self.join_on(left.plan, right.plan, kind, condition)?
        };
        size::check_plan(&plan)?;
        Ok(NamedPlan { plan, scope })
    }

    /// The condition of a join with `USING`, and its columns: each key once, and then the others of both sides.
    fn using(
        self,
        keys: &[ObjectName],
        kind: JoinType,
        left: &Scope,
        right: &Scope,
        schema: &DFSchema,
    ) -> Result<(Option<Expr>, Scope)> {
        let builder = self.builder(schema);
        let mut equalities = Vec::new();
        let mut merged = Vec::new();
        let mut own_keys: Vec<Named> = Vec::new();
        for key in keys {
            let path = [key.to_string().to_lowercase()];
            let left_key = left.find(&path)?.ok_or_else(|| left.unknown(&path))?.0;
            let right_key = right.find(&path)?.ok_or_else(|| right.unknown(&path))?.0;
            equalities.push(builder.binary(&BinaryOperator::Eq, left_key.expr.clone(), right_key.expr.clone())?);
            let types_differ = builder.type_of(&left_key.expr)? != builder.type_of(&right_key.expr)?;
            let expr = match kind {
                JoinType::Right if types_differ => right_key.expr.clone(),
                JoinType::Right | JoinType::Full => {
                    // Each `coalesce` around another doubles it, so a long run of joins adds to one.
                    let mut values = match &left_key.expr {
                        Expr::ScalarFunction(call)
                            if call.name() == "coalesce"
                                && size::written_size(&left_key.expr)? > MAX_NESTED_KEY_SIZE =>
                        {
                            call.args.clone()
                        }
                        other => vec![other.clone()],
                    };
                    values.push(right_key.expr.clone());
                    builder.call("coalesce", values)?
                }
                _ => left_key.expr.clone(),
            };
            merged.push(Named::new(&left_key.spelling, expr));
            own_keys.extend([left_key, right_key].map(|it| Named { reach: Reach::ByTable, ..it.clone() }));
        }
        let is_key = |column: &Named| {
            own_keys.iter().any(|key| key.name == column.name && key.expr == column.expr && key.table == column.table)
        };
        let others: Vec<_> = left.0.iter().chain(&right.0).filter(|column| !is_key(column)).cloned().collect();
        Ok((conjunction(equalities), Scope([merged, own_keys, others].concat())))
    }
}

/// Whether a plan could not tell some column of `left` from one of `right`.
fn have_clash(left: &NamedPlan, right: &NamedPlan) -> bool {
    right.plan.schema().iter().any(|(qualifier, field)| {
        left.plan.schema().iter().any(|(other_qualifier, other)| {
            field.name() == other.name() && qualifier.zip(other_qualifier).is_none_or(|(a, b)| a.table() == b.table())
        })
    })
}

/// Binds the arguments of a table function for it: first its table, and then expressions over that.
struct TableArguments<'a> {
    binder: Binder<'a>,
    provider: Provider<'a>,
    table: NamedPlan,
}

impl RelationPlannerContext for TableArguments<'_> {
    fn context_provider(&self) -> &dyn ContextProvider {
        &self.provider
    }

    fn plan(&mut self, relation: TableFactor) -> datafusion::common::Result<LogicalPlan> {
        self.table = self.binder.relation(relation)?;
        Ok(self.table.plan.clone())
    }

    fn sql_to_expr(&mut self, expr: ast::Expr, _: &DFSchema) -> datafusion::common::Result<Expr> {
        Ok(self.binder.row_expression(expr, Names::of(&self.table), "FROM")?)
    }

    fn sql_expr_to_logical_expr(&mut self, expr: ast::Expr, schema: &DFSchema) -> datafusion::common::Result<Expr> {
        self.sql_to_expr(expr, schema)
    }

    fn normalize_ident(&self, name: Ident) -> String {
        lower(&name)
    }

    fn object_name_to_table_reference(&self, name: ObjectName) -> datafusion::common::Result<TableReference> {
        Ok(TableReference::from(name.to_string()))
    }
}
