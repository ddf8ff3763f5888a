//! The table functions `KMEANS`, `PAGERANK` and `range`.
//!
//! The first two gather their input into arrays, hand those to a kernel, and spread its result
//! into rows again. So they are ordinary plans, over any table, view or subquery.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::ScalarValue;
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionStateBuilder;
use datafusion::functions::core::expr_fn::get_field;
use datafusion::functions_table;
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use datafusion::sql::sqlparser::ast;

use super::function::{Builder, Clauses};
use super::window::table_argument;
use crate::{Error, Result};

pub const NAMES: [&str; 3] = ["kmeans", "pagerank", "range"];

const MAX_CLUSTERS: i32 = 10_000;

pub fn plan(
    name: &str,
    arguments: &[&ast::Expr],
    zone: &Arc<str>,
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    let (input, arguments) = match arguments.split_first() {
        Some((table, rest)) if name != "range" => (context.plan(table_argument(table)?)?, rest),
        _ => (LogicalPlanBuilder::empty(true).build()?, arguments),
    };
    let values = arguments.iter().map(|&value| context.sql_to_expr(value.clone(), input.schema()));
    let values = values.collect::<Result<Vec<_>, _>>()?;
    let schema = input.schema().clone();
    let builder = Builder::new(&schema, zone);
    let (columns, constant, names): (Vec<Expr>, _, Vec<String>) = match (name, &values[..]) {
        ("kmeans", [count @ Expr::Literal(ScalarValue::Int32(Some(1..=MAX_CLUSTERS)), _), columns @ ..])
            if !columns.is_empty() =>
        {
            let name = |(column, written): (&Expr, &&ast::Expr)| {
                column.try_as_col().map_or(written.to_string(), |it| it.name.clone())
            };
            let names = ["cluster", "size", "cost"]
                .map(String::from)
                .into_iter()
                .chain(columns.iter().zip(&arguments[1..]).map(name));
            let columns = columns.iter().map(|column| builder.cast(column.clone(), &DataType::Float64));
            (columns.collect::<Result<_>>()?, Some(count.clone()), names.collect())
        }
        ("pagerank", [_, _]) => (builder.unify(values)?, None, vec!["vertex".into(), "rank".into()]),
        ("range", [_] | [_, _] | [_, _, _]) => return range(values, input, builder),
        _ => {
            return Err(Error::new(format!("{} does not take these arguments", name.to_uppercase())).with_help(format!(
                "write KMEANS(table, k, column, …) with k up to {MAX_CLUSTERS}, PAGERANK(table, source, target), or range(start, end, step)"
            )));
        }
    };
    // A point or an edge with a NULL in it is skipped, as aggregates skip NULLs.
    let complete = columns.iter().fold(lit(true), |all, column| all.and(column.clone().is_not_null()));
    let gather = |(index, column): (usize, Expr)| {
        Ok(builder
            .with_clauses(&Clauses::default())
            .expand("aggregate.array_agg(a)", &[column], &[])?
            .alias(format!("values {index}")))
    };
    let arrays = columns.into_iter().enumerate().map(gather).collect::<Result<Vec<_>>>()?;
    let gathered = LogicalPlanBuilder::from(input).filter(complete)?.aggregate(Vec::<Expr>::new(), arrays)?;
    let inputs = gathered.schema().columns().into_iter().map(Expr::Column).chain(constant).collect::<Vec<_>>();
    let result = Builder::new(gathered.schema(), zone).expand(&format!("rule.{name}(rest)"), &[], &inputs)?;
    let fields =
        names.iter().enumerate().map(|(index, name)| get_field(ident("result"), index.to_string()).alias(name));
    Ok(spread(gathered, result, "result")?.project(fields)?.build()?)
}

fn spread(input: LogicalPlanBuilder, list: Expr, name: &str) -> Result<LogicalPlanBuilder> {
    let options = datafusion::common::UnnestOptions::new().with_preserve_nulls(false);
    Ok(input
        .project([list.alias(name)])?
        .unnest_column_with_options(datafusion::common::Column::from_name(name), options)?)
}

fn range(mut values: Vec<Expr>, input: LogicalPlan, builder: Builder) -> Result<LogicalPlan> {
    if values.len() == 1 {
        values.insert(0, lit(0));
    }
    values.resize(3, lit(1));
    let values = values.into_iter().map(|value| builder.cast(value, &DataType::Int64)).collect::<Result<Vec<_>>>()?;
    if values.iter().all(|value| value.as_literal().is_some()) {
        let session = SessionStateBuilder::new().build();
        let table =
            functions_table::range().create_table_provider_with_args(TableFunctionArgs::new(&values, &session))?;
        let source = provider_as_source(table);
        return Ok(LogicalPlanBuilder::scan("range", source, None)?.project([ident("value").alias("id")])?.build()?);
    }
    Ok(spread(input.into(), builder.expand("df.range(a, b, c)", &values, &[])?, "id")?.build()?)
}
