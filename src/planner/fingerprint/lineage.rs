//! Where the rows of a logical plan come from, in terms that no alias changes.

use datafusion::common::{Column, DFSchema, NullEquality};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Aggregate, Expr, Join, JoinType, LogicalPlan, TableScan};

use super::term::{Term, sort_direction};
use crate::Result;
use crate::catalog::{ColumnKind, Relation};
use crate::planner::compile::preserves_side;
use crate::sql::workarounds::Barrier;
use crate::types::sql_name;

/// What the top node of `plan` computes, and of which rows.
pub fn definition(plan: &LogicalPlan) -> Result<Term> {
    Ok(LineageNode::trace(plan)?.definition())
}

/// What the top node of `plan` does, whichever rows it is given.
pub fn operation(plan: &LogicalPlan) -> Result<Term> {
    Ok(LineageNode::trace(plan)?.operation())
}

/// The rows that `plan` gives.
pub fn rows(plan: &LogicalPlan) -> Result<Term> {
    Ok(LineageNode::trace(plan)?.lineage()?.rows())
}

/// Whether the top node of `plan` keeps state in a streaming plan.
pub fn is_stateful(plan: &LogicalPlan) -> Result<bool> {
    Ok(LineageNode::trace(plan)?.is_stateful())
}

/// What decides which rows the top node of `plan` gives: the stream or table that it scans, or its conditions.
pub fn criteria(plan: &LogicalPlan) -> Result<Vec<Term>> {
    let node = LineageNode::trace(plan)?;
    match plan {
        LogicalPlan::TableScan(scan) if let Some(relation) = Relation::of(scan) => {
            Ok(vec![Term::word(&relation.table.name)])
        }
        LogicalPlan::Filter(filter) => {
            split_conjunction(&filter.predicate).into_iter().map(|condition| node.term(condition.clone())).collect()
        }
        LogicalPlan::Join(_) => Ok(vec![node.operation()]),
        _ => Ok(Vec::new()),
    }
}

pub fn join_name(join_type: JoinType) -> &'static str {
    match join_type {
        JoinType::Inner => "inner join",
        JoinType::Left => "left join",
        JoinType::Right => "right join",
        JoinType::Full => "full join",
        JoinType::LeftSemi => "left semi join",
        JoinType::RightSemi => "right semi join",
        JoinType::LeftAnti => "left anti join",
        JoinType::RightAnti => "right anti join",
        JoinType::LeftMark => "left mark join",
        JoinType::RightMark => "right mark join",
    }
}

struct Lineage {
    /// Each column, in terms of the columns of streams and tables.
    columns: Vec<Term>,
    /// The conditions that the rows have passed since the last stateful node. `None` before the first such node.
    filters: Option<Vec<Term>>,
    reads_a_stream: bool,
}

impl Lineage {
    fn rows(&self) -> Term {
        let mut parts = vec![Term::list(self.columns.iter().cloned())];
        for filter in self.filters.iter().flatten() {
            parts.extend([Term::word("where"), filter.clone()]);
        }
        Term::phrase(parts)
    }
}

/// A logical node, with the lineage of its inputs and of its expressions.
struct LineageNode<'a> {
    plan: &'a LogicalPlan,
    inputs: Vec<Lineage>,
    exprs: Vec<Term>,
}

impl<'a> LineageNode<'a> {
    fn trace(plan: &'a LogicalPlan) -> Result<Self> {
        let inputs = plan.inputs().into_iter().map(|input| Self::trace(input)?.lineage()).collect::<Result<_>>()?;
        let mut node = Self { plan, inputs, exprs: Vec::new() };
        node.exprs = plan.expressions().into_iter().map(|expr| node.term(expr)).collect::<Result<_>>()?;
        Ok(node)
    }

    /// The lineage of `expr`, which reads its inputs.
    fn term(&self, expr: Expr) -> Result<Term> {
        Term::of_expr(expr, &|column: &Column| self.origin(column).unwrap_or_else(|| Term::word(&column.name)))
    }

    /// The lineage of `column`, if an input has it.
    fn origin(&self, column: &Column) -> Option<Term> {
        let mut inputs = self.plan.inputs().into_iter().zip(&self.inputs);
        inputs.find_map(|(plan, lineage)| lineage.columns.get(plan.schema().maybe_index_of_column(column)?).cloned())
    }

    fn lineage(&self) -> Result<Lineage> {
        let mut reads_a_stream = self.inputs.iter().any(|input| input.reads_a_stream);
        let mut filters = self.inputs.iter().filter_map(|input| input.filters.clone()).reduce(|a, b| [a, b].concat());
        if self.is_stateful() {
            filters = Some(Vec::new());
        }
        let columns = match self.plan {
            LogicalPlan::TableScan(scan) if let Some(relation) = Relation::of(scan) => {
                reads_a_stream = relation.table.options.is_stream;
                scanned_columns(scan, relation)?
            }
            LogicalPlan::Projection(_) => self.exprs.clone(),
            LogicalPlan::SubqueryAlias(_) => self.inputs[0].columns.clone(),
            LogicalPlan::Filter(_) => {
                if let Some(filters) = &mut filters {
                    filters.extend(self.exprs.iter().cloned());
                }
                self.inputs[0].columns.clone()
            }
            LogicalPlan::Union(union) => {
                let any_of = |index: usize| Term::joined("or", self.inputs.iter().map(|it| it.columns[index].clone()));
                (0..union.schema.fields().len()).map(any_of).collect()
            }
            LogicalPlan::Aggregate(aggregate) => self.aggregated_columns(aggregate),
            other => self.passed_and_added_columns(other.schema()),
        };
        Ok(Lineage { columns, filters, reads_a_stream })
    }

    /// Whether it keeps state in a streaming plan.
    fn is_stateful(&self) -> bool {
        let reads_a_stream = self.inputs.iter().any(|input| input.reads_a_stream);
        match self.plan {
            LogicalPlan::Projection(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::Union(_)
            | LogicalPlan::Unnest(_) => false,
            LogicalPlan::Join(join) => {
                let is_looked_up = |side: usize| !self.inputs[side].reads_a_stream && !preserves_side(join, side);
                reads_a_stream && !is_looked_up(0) && !is_looked_up(1)
            }
            other => reads_a_stream && Barrier::of(other).is_none(),
        }
    }

    fn definition(&self) -> Term {
        let input_rows = Term::joined("and", self.inputs.iter().map(Lineage::rows));
        let LogicalPlan::Aggregate(aggregate) = self.plan else {
            return Term::phrase([self.operation(), Term::word("of"), input_rows]);
        };
        let (keys, calls) = self.keys_and_calls(aggregate);
        let mut parts = vec![Term::list(calls.iter().cloned()), grouped_by(keys)];
        // The first stateful node stores only its keys and calls, whatever else its input has.
        if self.inputs[0].filters.is_some() {
            parts.extend([Term::word("over"), input_rows]);
        }
        let types = aggregate.schema.fields().iter().map(|field| Term::word(sql_name(field.data_type())));
        parts.extend([Term::word("as"), Term::list(types)]);
        Term::phrase(parts)
    }

    /// What it does, whichever rows it is given.
    fn operation(&self) -> Term {
        let name = match self.plan {
            LogicalPlan::Join(join) => join_operation(join),
            LogicalPlan::Sort(sort) => {
                let directions: Vec<_> = sort.expr.iter().map(sort_direction).collect();
                let limit = sort.fetch.map(|fetch| format!(" limit {fetch}")).unwrap_or_default();
                format!("order {}{limit}", directions.join(", "))
            }
            LogicalPlan::Limit(limit) if limit.fetch.is_none() => "offset".to_owned(),
            LogicalPlan::Limit(_) => "limit".to_owned(),
            LogicalPlan::Window(_) => "window functions".to_owned(),
            LogicalPlan::Filter(_) => "keeping".to_owned(),
            LogicalPlan::Projection(_) => "select".to_owned(),
            LogicalPlan::Unnest(_) => "explode".to_owned(),
            LogicalPlan::Values(_) => "values".to_owned(),
            LogicalPlan::Distinct(_) => "distinct".to_owned(),
            LogicalPlan::RecursiveQuery(_) => "recursion".to_owned(),
            _ => "rows".to_owned(),
        };
        Term::phrase([Term::word(name), Term::call("", self.exprs.iter().cloned())])
    }

    fn keys_and_calls(&self, aggregate: &Aggregate) -> (&[Term], &[Term]) {
        self.exprs.split_at(self.exprs.len() - aggregate.aggr_expr.len())
    }

    fn aggregated_columns(&self, aggregate: &Aggregate) -> Vec<Term> {
        let (keys, calls) = self.keys_and_calls(aggregate);
        // Grouping sets are one expression, which gives several columns.
        let key = |index: usize| keys.get(index).cloned().unwrap_or_else(|| Term::word(format!("key {index}")));
        let mut columns: Vec<Term> = (0..aggregate.schema.fields().len() - calls.len()).map(key).collect();
        let by = grouped_by(keys);
        columns.extend(calls.iter().map(|call| Term::phrase([call.clone(), by.clone()])));
        columns
    }

    fn passed_and_added_columns(&self, schema: &DFSchema) -> Vec<Term> {
        let operation = self.operation();
        let added = |index: usize| Term::phrase([Term::word(format!("column {index} of")), operation.clone()]);
        let columns = schema.columns().into_iter().enumerate();
        columns.map(|(index, column)| self.origin(&column).unwrap_or_else(|| added(index))).collect()
    }
}

fn grouped_by(keys: &[Term]) -> Term {
    Term::phrase([Term::word("by"), Term::call("", keys.iter().cloned())])
}

fn join_operation(join: &Join) -> String {
    let name = join_name(join.join_type);
    if join.null_aware {
        format!("{name} that minds NULL keys")
    } else if join.null_equality == NullEquality::NullEqualsNull {
        format!("{name} that matches NULL keys")
    } else {
        name.to_owned()
    }
}

fn scanned_columns(scan: &TableScan, relation: &Relation) -> Result<Vec<Term>> {
    let table = &relation.table;
    let stored = |name: &str| Term::word(format!("{}.{name}", table.name));
    let column = |index: usize| match &table.columns[index].kind {
        ColumnKind::Computed(expr) => Term::of_expr(expr.clone(), &|column| stored(&column.name)),
        _ => Ok(stored(table.columns[index].field.name())),
    };
    relation.project(scan.projection.as_ref()).into_iter().map(column).collect()
}
