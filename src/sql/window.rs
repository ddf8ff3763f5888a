//! `TUMBLE`, which adds `window_start` and `window_end` to a table or stream.

use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, TimestampMicrosecondType};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, TableFactor};

use super::function::Builder;
use crate::operator::Window;
use crate::types::{DAY, sql_name, timestamp};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Edge {
    Start,
    End,
}

/// The function from a time to an edge of its window. Streaming plans recognise it.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct WindowEdge {
    pub window: Window,
    pub edge: Edge,
    signature: Signature,
}

impl WindowEdge {
    fn call(window: &Window, edge: Edge, time: Expr) -> Expr {
        let signature = Signature::any(1, Volatility::Immutable);
        ScalarUDF::from(Self { window: window.clone(), edge, signature }).call(vec![time])
    }

    /// The function and its argument, if `expr` calls it.
    pub fn of(expr: &Expr) -> Option<(&Self, &Expr)> {
        let Expr::ScalarFunction(call) = expr else { return None };
        Some((call.func.inner().downcast_ref()?, call.args.first()?))
    }
}

impl ScalarUDFImpl for WindowEdge {
    fn name(&self) -> &str {
        if self.edge == Edge::Start { "window_start" } else { "window_end" }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> datafusion::common::Result<DataType> {
        Ok(types[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::common::Result<ColumnarValue> {
        let times = call.args[0].to_array(call.number_rows)?;
        let mut find = self.window.finder();
        let (_, values, nulls) = times.as_primitive::<TimestampMicrosecondType>().clone().into_parts();
        let edges = match self.edge {
            Edge::Start => values.iter().map(|&time| find(time).0).collect(),
            Edge::End => values.iter().map(|&time| find(time).1).collect(),
        };
        let edges = datafusion::arrow::array::TimestampMicrosecondArray::new(edges, nulls);
        Ok(ColumnarValue::Array(Arc::new(edges.with_data_type(times.data_type().clone()))))
    }
}

/// The length of an interval of fixed length, in microseconds.
pub fn interval_micros(expr: &Expr) -> Result<i64> {
    let Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(interval)), _) = expr else {
        return Err(Error::new("an interval is needed here").with_help("write it like INTERVAL '1' MINUTE"));
    };
    let micros = i64::from(interval.days).saturating_mul(DAY).saturating_add(interval.nanoseconds / 1000);
    match interval.months {
        0 if (0..=100_000 * DAY).contains(&micros) => Ok(micros),
        0 => Err(Error::new("the interval is negative, or longer than 100,000 days").at_word("interval")),
        _ => Err(Error::new("months and years have no fixed length")
            .with_help("use days, or group by date_trunc('month', …)")
            .at_word("interval")),
    }
}

/// The expressions that a table function is called with.
pub fn arguments(args: &[FunctionArg]) -> Vec<&ast::Expr> {
    let expression = |argument| match argument {
        &FunctionArg::Unnamed(FunctionArgExpr::Expr(ref expr)) => Some(expr),
        _ => None,
    };
    args.iter().filter_map(expression).collect()
}

/// The table that an argument of a table function names.
pub fn table_argument(expr: &ast::Expr) -> Result<TableFactor> {
    let name = match expr {
        ast::Expr::Identifier(name) => vec![name.clone()],
        ast::Expr::CompoundIdentifier(parts) => parts.clone(),
        ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::SingleQuotedString(path), .. }) => {
            vec![ast::Ident::with_quote('\'', path)]
        }
        ast::Expr::Subquery(query) => {
            return Ok(TableFactor::Derived { lateral: false, subquery: query.clone(), alias: None, sample: None });
        }
        other => return Err(Error::new(format!("`{other}` is not the name of a table or stream"))),
    };
    Ok(TableFactor::Table {
        name: name.into(),
        alias: None,
        args: None,
        with_hints: vec![],
        version: None,
        with_ordinality: false,
        partitions: vec![],
        json_path: None,
        sample: None,
        index_hints: vec![],
    })
}

pub const NAMES: [&str; 1] = ["tumble"];

/// Plans a window function, with days in this time `zone`.
pub fn plan(
    _name: &str,
    arguments: &[&ast::Expr],
    zone: &Arc<str>,
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    let &[table, time, size] = arguments else {
        return Err(Error::new("TUMBLE takes a table, a time and a size")
            .with_help("write it like TUMBLE(readings, ts, INTERVAL '1' MINUTE)"));
    };
    let input = context.plan(table_argument(table)?)?;
    let time = as_timestamp(context.sql_to_expr(time.clone(), input.schema())?, Builder::new(input.schema(), zone))?;
    let size = interval_micros(&context.sql_to_expr(size.clone(), &DFSchema::empty())?)?;
    if size == 0 {
        return Err(Error::new("a window must be at least a microsecond long"));
    }
    let window = Window::new(size, zone);
    let edges = [("window_start", Edge::Start), ("window_end", Edge::End)];
    let kept = input.schema().columns().into_iter().filter(|column| edges.iter().all(|(name, _)| column.name != *name));
    let added = edges.map(|(name, edge)| WindowEdge::call(&window, edge, time.clone()).alias(name));
    let columns: Vec<_> = kept.map(Expr::Column).chain(added).collect();
    Ok(LogicalPlanBuilder::from(input).project(columns)?.build()?)
}

fn as_timestamp(time: Expr, builder: Builder) -> Result<Expr> {
    match builder.type_of(&time)? {
        DataType::Timestamp(..) | DataType::Date32 => builder.cast(time, &timestamp(builder.zone)),
        other => {
            let name = time.try_as_col().map_or("the time", |column| &column.name);
            Err(Error::new(format!("windows need a TIMESTAMP, and `{name}` is {}", sql_name(&other)))
                .with_help("declare it as TIMESTAMP, or add a column such as `ts AS timestamp_millis(millis)`"))
        }
    }
}
