//! The bodies of queries that are no single `SELECT`: set operations, recursion and `VALUES`.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Union};
use datafusion::sql::sqlparser::ast::{self, SetExpr, SetOperator, SetQuantifier, TableAlias};

use super::names::Names;
use super::scope::{Named, NamedPlan, columns_of, lower, project};
use super::{Binder, CommonTable};
use crate::sql::function::common_type;
use crate::types::sql_name;
use crate::{Error, Result};

impl Binder<'_> {
    /// After `WITH RECURSIVE`, `body` can read its own rows as `own_name`.
    pub(super) fn body(self, body: SetExpr, own_name: Option<&TableAlias>) -> Result<NamedPlan> {
        match body {
            SetExpr::Select(select) => self.select(*select, Vec::new(), None),
            SetExpr::Query(query) => self.query_named(*query, own_name),
            SetExpr::Values(values) => self.values(values),
            SetExpr::SetOperation { op: SetOperator::Union, set_quantifier, left, right } => {
                let is_distinct = set_quantifier != SetQuantifier::All;
                if let Some(own_name) = own_name {
                    return self.recursive_union(*left, *right, is_distinct, own_name);
                }
                let mut operands =
                    union_operands(*left, *right, set_quantifier).into_iter().map(|it| self.body(it, None));
                let first = operands.next().ok_or_else(|| Error::new("UNION needs a query"))??;
                self.union(first, operands, is_distinct)
            }
            SetExpr::SetOperation { op, left, right, .. } => {
                let left = self.body(*left, None)?;
                let right = self.body(*right, None)?;
                let types = self.common_types(&types_of(&left.plan), &right.plan, op)?;
                let kept = self.cast_columns(left.plan.clone(), &types)?;
                let compared = self.cast_columns(right.plan, &types)?;
                left.moved_exactly(match op {
                    SetOperator::Intersect => LogicalPlanBuilder::intersect(kept, compared, false)?,
                    _ => LogicalPlanBuilder::except(kept, compared, false)?,
                })
            }
            other => Err(Error::new(format!("`{other}` is no query"))),
        }
    }

    /// One step for any number of operands. As in Spark, their types are widened from left to right.
    fn union(
        self,
        first: NamedPlan,
        others: impl Iterator<Item = Result<NamedPlan>>,
        is_distinct: bool,
    ) -> Result<NamedPlan> {
        let combine = |mut inputs: Vec<LogicalPlan>| {
            if inputs.len() == 1 {
                return Ok(inputs.remove(0));
            }
            let all = LogicalPlan::Union(Union::try_new_with_loose_types(inputs.into_iter().map(Arc::new).collect())?);
            if is_distinct { LogicalPlanBuilder::from(all).distinct()?.build() } else { Ok(all) }
        };
        let mut types = types_of(&first.plan);
        let mut inputs = vec![first.plan.clone()];
        for next in others {
            let next = next?.plan;
            let wider = self.common_types(&types, &next, SetOperator::Union)?;
            if wider != types {
                inputs = vec![self.cast_columns(combine(inputs)?, &wider)?];
                types = wider;
            }
            inputs.push(self.cast_columns(next, &types)?);
        }
        first.moved_exactly(combine(inputs)?)
    }

    fn recursive_union(
        self,
        anchor: SetExpr,
        step: SetExpr,
        is_distinct: bool,
        own_name: &TableAlias,
    ) -> Result<NamedPlan> {
        let anchor = self.body(anchor, None)?.renamed(own_name)?;
        let name = lower(&own_name.name);
        let work_name = self.unique_name(&name);
        let fields = anchor.plan.schema().fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        let work_table = CteWorkTable::new(&work_name, Arc::new(Schema::new(fields.collect::<Vec<_>>())));
        let source = provider_as_source(Arc::new(work_table));
        let scan = LogicalPlanBuilder::scan(
            datafusion::common::TableReference::bare(work_name.as_str()),
            source.clone(),
            None,
        )?;
        let rows = anchor.clone().moved_exactly(scan.build()?)?.in_table(std::slice::from_ref(&name));
        let own = CommonTable { name: name.clone(), rows, level: self.level };
        let common_tables = [self.common_tables, &[own]].concat();
        let step = Binder { common_tables: &common_tables, ..self }.body(step, None)?;

        let is_read =
            |node: &LogicalPlan| matches!(node, LogicalPlan::TableScan(scan) if Arc::ptr_eq(&scan.source, &source));
        let mut reads = 0;
        step.plan.apply_with_subqueries(|node| {
            reads += usize::from(is_read(node));
            Ok(TreeNodeRecursion::Continue)
        })?;
        if reads == 0 {
            return self.union(anchor, std::iter::once(Ok(step)), is_distinct);
        }
        if reads > 1 || !step.plan.exists(|node| Ok(is_read(node)))? {
            let cause = format!("`{name}` can read its own rows only once, in FROM, and not under such a subquery");
            return Err(Error::new(cause).at_word(&name));
        }
        let types = types_of(&anchor.plan);
        for (first, wider) in types.iter().zip(self.common_types(&types, &step.plan, SetOperator::Union)?) {
            // A value that does not fit is an error, so only a fraction could be lost unseen.
            let keeps_fractions = match (first, &wider) {
                (DataType::Decimal128(_, scale), DataType::Decimal128(_, wider_scale)) => scale == wider_scale,
                _ => sql_name(first) == sql_name(&wider) || (first.is_integer() && wider.is_integer()),
            };
            if !keeps_fractions {
                let cause =
                    format!("a column of `{name}` starts as {}, and becomes {}", sql_name(first), sql_name(&wider));
                return Err(Error::new(cause).with_help("cast it in the first query").at_word(&name));
            }
        }
        let step = self.cast_columns(step.plan, &types)?;
        let plan = LogicalPlanBuilder::from(anchor.plan.clone()).to_recursive_query(work_name, step, is_distinct)?;
        anchor.moved_exactly(plan.build()?)
    }

    fn common_types(self, types: &[DataType], other: &LogicalPlan, op: SetOperator) -> Result<Vec<DataType>> {
        let others = types_of(other);
        if types.len() != others.len() {
            let cause = format!("the queries of {op} have {} and {} columns", types.len(), others.len());
            return Err(Error::new(cause).at_word(&op.to_string()));
        }
        let common =
            |(a, b): (&DataType, DataType)| if *a == b { Ok(b) } else { common_type(&[a.clone(), b], self.zone()) };
        types.iter().zip(others).map(common).collect::<Result<_>>().map_err(|error| error.at_word(&op.to_string()))
    }

    fn cast_columns(self, plan: LogicalPlan, types: &[DataType]) -> Result<LogicalPlan> {
        if types_of(&plan) == types {
            return Ok(plan);
        }
        let builder = self.builder(plan.schema());
        let cast = |(column, to): (datafusion::common::Column, &DataType)| {
            Ok(builder.cast(column.clone().into(), to)?.alias_qualified(column.relation, column.name))
        };
        let columns = plan.schema().columns().into_iter().zip(types).map(cast).collect::<Result<Vec<_>>>()?;
        project(plan, columns)
    }

    fn values(self, values: ast::Values) -> Result<NamedPlan> {
        let nothing = NamedPlan::single();
        let width = values.rows.first().map_or(0, |row| row.len());
        if width == 0 || values.rows.iter().any(|row| row.len() != width) {
            return Err(Error::new("the rows of VALUES have different numbers of columns").at_word("values"));
        }
        let mut rows = vec![Vec::new(); values.rows.len()];
        let mut columns: Vec<Vec<Expr>> = vec![Vec::new(); width];
        for row in values.rows {
            for (column, cell) in columns.iter_mut().zip(row.content) {
                column.push(self.row_expression(cell, Names::of(&nothing), "VALUES")?);
            }
        }
        for column in columns {
            let cells = self.builder(nothing.plan.schema()).unify(column).map_err(|error| error.at_word("values"))?;
            for (row, cell) in rows.iter_mut().zip(cells) {
                row.push(cell);
            }
        }
        let plan = LogicalPlanBuilder::values(rows)?.build()?;
        let named = |(index, column)| Named::new(&format!("col{}", index + 1), column);
        let columns = columns_of(&plan).into_iter().enumerate().map(named).collect();
        NamedPlan::project(plan, columns)
    }
}

impl NamedPlan {
    /// The same names, by position, for `plan`. Two columns that were the same may differ there.
    fn moved_exactly(mut self, plan: LogicalPlan) -> Result<Self> {
        for (column, expr) in self.scope.0.iter_mut().zip(columns_of(&plan)) {
            column.expr = expr;
        }
        super::size::check_plan(&plan)?;
        Ok(Self { plan, scope: self.scope })
    }
}

fn types_of(plan: &LogicalPlan) -> Vec<DataType> {
    plan.schema().fields().iter().map(|field| field.data_type().clone()).collect()
}

/// The operands of a run of the same kind of `UNION`, from left to right.
fn union_operands(left: SetExpr, right: SetExpr, quantifier: SetQuantifier) -> Vec<SetExpr> {
    let mut operands = Vec::new();
    let mut pending = vec![right, left];
    while let Some(next) = pending.pop() {
        match next {
            SetExpr::SetOperation { op: SetOperator::Union, set_quantifier, left, right }
                if set_quantifier == quantifier =>
            {
                pending.extend([*right, *left]);
            }
            operand => operands.push(operand),
        }
    }
    operands
}
