//! How to get some columns of a table from its input.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, ident};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;

use super::expression::projection;
use crate::catalog::{ColumnKind, Table};
use crate::operators::{Step, Steps};
use crate::sql::{safeguard_constants, safeguard_expression};
use crate::{Error, Result};

#[derive(Debug)]
pub struct ScanPlan {
    pub table: Arc<Table>,
    /// The columns of the table that it gives.
    pub columns: Vec<usize>,
    /// The columns of the table in which NULL fails a row.
    pub event_times: Vec<usize>,
    /// The columns of the table that are read or filled in, in the table's order.
    pub sources: Vec<usize>,
    pub source_schema: SchemaRef,
    /// The steps that compute the `columns` from the `sources`.
    pub steps: Steps,
    pub schema: SchemaRef,
}

/// Why a row is bad that has NULL in `column`, which a query needs as its event time.
pub fn missing_time_cause(table: &Table, column: usize) -> String {
    format!("it has no event time: `{}` is NULL", table.columns[column].spelling)
}

/// Fails if one of the `columns` of an updating `table` may have another value in a delete than in its insert.
pub(super) fn check_retractable(table: &Table, columns: &[usize]) -> Result<()> {
    let is_arrival = |column: usize| table.columns[column].kind == ColumnKind::Arrived;
    for &column in columns {
        let may_differ = match &table.columns[column].kind {
            ColumnKind::Arrived => true,
            ColumnKind::Computed(expr) => {
                let mut inputs = expr.column_refs().into_iter().filter_map(|input| table.position(&input.name));
                expr.is_volatile() || inputs.any(is_arrival)
            }
            ColumnKind::Stored(_) | ColumnKind::Partition | ColumnKind::File => false,
        };
        if may_differ {
            let stream = &table.name;
            let name = &table.columns[column].spelling;
            let cause = format!("`{stream}` deletes rows, and a delete would not have the `{name}` of its insert");
            return Err(Error::new(cause).with_help("call now() or rand() in the query, which keeps their values"));
        }
    }
    Ok(())
}

impl ScanPlan {
    /// A plan for `columns` of `table`, on which a row fails if one of `event_times` is NULL.
    pub fn new(table: &Arc<Table>, columns: &[usize], event_times: &[usize], props: &ExecutionProps) -> Result<Self> {
        let expression = |&column: &usize| match &table.columns[column].kind {
            ColumnKind::Computed(expr) => expr.clone(),
            _ => ident(table.columns[column].field.name()),
        };
        let mut computed = columns.to_vec();
        computed.extend(event_times.iter().filter(|column| !columns.contains(column)));
        let exprs: Vec<Expr> = computed.iter().map(expression).collect();
        let used = exprs.iter().flat_map(Expr::column_refs).filter_map(|column| table.position(&column.name));
        let sources: Vec<usize> = used.collect::<BTreeSet<_>>().into_iter().collect();
        let source_schema = Arc::new(table.schema(&sources));

        let input = Arc::new(DFSchema::try_from(source_schema.clone())?);
        let exprs = simplified(exprs, &input, props)?;
        let computed_schema = table.schema(&computed);
        let mut steps = vec![projection(&exprs, &input, &computed_schema, props)?.to_step()];
        for (index, column) in computed.iter().enumerate() {
            let name = &table.columns[*column].spelling;
            if event_times.contains(column) {
                steps.push(Step::Require(index, missing_time_cause(table, *column)));
            } else if table.not_null.contains(column) {
                steps.push(Step::Require(index, format!("`{name}` is NULL, and is declared NOT NULL")));
            }
        }
        let schema = table.schema(columns);
        if computed.len() > columns.len() {
            let kept: Vec<Expr> = schema.fields().iter().map(|field| ident(field.name())).collect();
            steps.push(projection(&kept, &computed_schema.try_into()?, &schema, props)?.to_step());
        }
        Ok(Self {
            table: table.clone(),
            columns: columns.to_vec(),
            event_times: event_times.to_vec(),
            sources,
            source_schema,
            steps: Steps(steps),
            schema: schema.into(),
        })
    }
}

/// `exprs` coerced, simplified and safeguarded, as the optimiser would leave them.
fn simplified(exprs: Vec<Expr>, input: &DFSchemaRef, props: &ExecutionProps) -> Result<Vec<Expr>> {
    let mut context = SimplifyContext::builder().with_schema(input.clone());
    if let Some(config) = props.config_options.clone() {
        context = context.with_config_options(config);
    }
    let simplifier = ExprSimplifier::new(context.build());
    let mut results = Vec::new();
    for expr in exprs {
        let coerced = safeguard_constants(simplifier.coerce(expr, input)?, input)?;
        results.push(safeguard_expression(simplifier.simplify(coerced)?, input)?);
    }
    Ok(results)
}
