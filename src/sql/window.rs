//! `TUMBLE`, `HOP` and `SESSION`, which add `window_start` and `window_end` to a table or stream.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, ListArray, TimestampMicrosecondArray};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, Field, TimestampMicrosecondType};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, TableFactor};

use super::function::Builder;
use crate::operators::{Edge, Window};
use crate::types::{DAY, sql_name, timestamp};
use crate::{Error, Result};

/// The most hopping windows that one row may be in.
const MAX_OVERLAP: i64 = 1_000_000;

/// The most pairs of a row and a window that are made of one batch.
const MAX_EXPANDED: i64 = 200_000_000;

/// Windows that a row is not simply in one of.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Grouped {
    Hop(Window),
    /// With this gap.
    Session(i64),
}

/// A function from a time to its windows. Streaming plans recognise it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum WindowFunction {
    Tumble(Window, Edge),
    /// Stands for an edge that only an aggregate can give. Until then it is the row's pane, or its time.
    Pending(Grouped, Edge),
    /// The array of the starts of the windows that hold a time.
    Starts(Window),
    /// The end of the window that starts at a time.
    EndOf(Window),
}

impl WindowFunction {
    pub fn call(self, time: Expr) -> Expr {
        ScalarUDF::from(self).call(vec![time])
    }

    /// The function and its argument, if `expr` calls it.
    pub fn of(expr: &Expr) -> Option<(&Self, &Expr)> {
        match expr {
            Expr::Alias(alias) => Self::of(&alias.expr),
            Expr::ScalarFunction(call) => Some((call.func.inner().downcast_ref()?, call.args.first()?)),
            _ => None,
        }
    }
}

impl ScalarUDFImpl for WindowFunction {
    fn name(&self) -> &str {
        match self {
            Self::Tumble(_, Edge::Start) | Self::Pending(_, Edge::Start) => "window_start",
            Self::Starts(_) => "window_starts",
            _ => "window_end",
        }
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: std::sync::LazyLock<Signature> =
            std::sync::LazyLock::new(|| Signature::any(1, Volatility::Immutable));
        &SIGNATURE
    }

    fn return_type(&self, types: &[DataType]) -> datafusion::common::Result<DataType> {
        Ok(if let Self::Starts(_) = self { DataType::new_list(types[0].clone(), true) } else { types[0].clone() })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::common::Result<ColumnarValue> {
        // The optimiser tries a filter on an untyped NULL, to learn whether an outer join's added rows can pass it.
        if call.args[0].data_type().is_null() {
            return Ok(ColumnarValue::Scalar(ScalarValue::try_new_null(call.return_type())?));
        }
        let times = call.args[0].to_array(call.number_rows)?;
        let (data_type, values, nulls) = times.as_primitive::<TimestampMicrosecondType>().clone().into_parts();
        let edges = |window: &Window, edge| {
            let mut find = window.finder();
            match edge {
                Edge::Start => values.iter().map(|&time| find(time).0).collect(),
                Edge::End => values.iter().map(|&time| find(time).1).collect(),
            }
        };
        let results = match self {
            Self::Tumble(window, edge) => edges(window, *edge),
            Self::Pending(Grouped::Hop(window), _) => edges(window.panes().as_ref().unwrap_or(window), Edge::Start),
            Self::Pending(Grouped::Session(_), _) => values,
            Self::EndOf(window) => values.iter().map(|&start| window.end_of(start)).collect(),
            Self::Starts(window) => {
                if values.len() as i64 * (window.size / window.slide + 1) > MAX_EXPANDED {
                    return Err(Error::new("too many hopping windows to list each row in each")
                        .with_help("GROUP BY window_start, with no EMIT CHANGES")
                        .into());
                }
                let offsets = OffsetBuffer::from_lengths(values.iter().map(|&time| window.starts(time).count()));
                let starts =
                    TimestampMicrosecondArray::from_iter_values(values.iter().flat_map(|&time| window.starts(time)));
                let item = Field::new_list_field(data_type.clone(), true).into();
                return Ok(ColumnarValue::Array(Arc::new(ListArray::try_new(
                    item,
                    offsets,
                    Arc::new(starts.with_data_type(data_type)),
                    nulls,
                )?)));
            }
        };
        Ok(ColumnarValue::Array(Arc::new(TimestampMicrosecondArray::new(results, nulls).with_data_type(data_type))))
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
        ast::Expr::BinaryOp { left, op: ast::BinaryOperator::Custom(_), .. } => return table_argument(left),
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

pub const NAMES: [&str; 3] = ["tumble", "hop", "session"];

/// Plans a window function, with days in this time `zone`.
pub fn plan(
    name: &str,
    arguments: &[&ast::Expr],
    zone: &Arc<str>,
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    let (table, time, lengths) = match arguments {
        [table, time, lengths @ ..] if lengths.len() == if name == "hop" { 2 } else { 1 } => (*table, *time, lengths),
        _ => {
            return Err(Error::new(format!("{} does not take these arguments", name.to_uppercase())).with_help(
                "write TUMBLE(table, time, size), HOP(table, time, slide, size) or SESSION(table, time, gap), with lengths like INTERVAL '1' MINUTE",
            ));
        }
    };
    let input = context.plan(table_argument(table)?)?;
    let time = as_timestamp(context.sql_to_expr(time.clone(), input.schema())?, Builder::new(input.schema(), zone))?;
    let length = |length: &&ast::Expr| interval_micros(&context.sql_to_expr((*length).clone(), &DFSchema::empty())?);
    let lengths = lengths.iter().map(length).collect::<Result<Vec<_>>>()?;
    let (slide, size) = (lengths[0], lengths[lengths.len() - 1]);
    if slide == 0 || size == 0 {
        return Err(Error::new("a window must be at least a microsecond long"));
    }
    if slide > size || size / slide > MAX_OVERLAP {
        return Err(Error::new(format!("the size of a HOP must be from 1 to {MAX_OVERLAP} times its slide"))
            .with_help("the slide comes first: HOP(table, time, slide, size)"));
    }
    let function = |edge| match name {
        "session" => WindowFunction::Pending(Grouped::Session(size), edge),
        _ if slide < size => WindowFunction::Pending(Grouped::Hop(Window::new(slide, size, zone)), edge),
        _ => WindowFunction::Tumble(Window::new(slide, size, zone), edge),
    };
    let edges = [("window_start", Edge::Start), ("window_end", Edge::End)];
    let kept = input.schema().columns().into_iter().filter(|column| edges.iter().all(|(name, _)| column.name != *name));
    let added = edges.map(|(name, edge)| function(edge).call(time.clone()).alias(name));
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
