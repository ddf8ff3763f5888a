//! `TUMBLE`, `HOP` and `SESSION`, which add `window_start` and `window_end` to a table or stream.
//!
//! Each call is bound to a [`Windowing`] node. The planner lowers that to calls of a [`WindowFunction`].

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, ListArray, TimestampMicrosecondArray};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, Field, TimestampMicrosecondType};
use datafusion::common::{DFSchema, DFSchemaRef, ScalarValue};
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{
    ColumnarValue, Expr, Extension, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, UserDefinedLogicalNodeCore, Volatility,
};
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, TableFactor};
use weir_core::window::{Edge, Window};

use super::function::Builder;
use crate::types::{DAY, sql_name, timestamp};
use crate::{Error, Result};

/// The most hopping windows that one row may be in.
const MAX_OVERLAP: i64 = 1_000_000;

/// The most pairs of a row and a window that are made of one batch.
const MAX_EXPANDED: i64 = 200_000_000;

/// The columns that a [`Windowing`] adds, in their order.
pub const EDGE_COLUMNS: [(&str, Edge); 2] = [("window_start", Edge::Start), ("window_end", Edge::End)];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum WindowKind {
    /// Each row is in one window, which its time alone decides.
    Tumble(Window),
    Grouped(Grouped),
}

/// Windows that are best found by the aggregate that groups by them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Grouped {
    Hop(Window),
    /// With this gap, in microseconds.
    Session(i64),
}

/// The node of a logical plan that puts rows in windows. It gives each row once for each window that it is in.
///
/// Its columns are those of its input, less any named as the [`EDGE_COLUMNS`], and then those.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Windowing {
    pub input: LogicalPlan,
    pub time: Expr,
    pub kind: WindowKind,
    schema: DFSchemaRef,
}

impl Windowing {
    fn new(input: LogicalPlan, time: Expr, kind: WindowKind) -> Result<Self> {
        let mut windowing = Self { input, time, kind, schema: DFSchema::empty().into() };
        windowing.schema = windowing.to_projection()?.schema().clone();
        Ok(windowing)
    }

    /// The windowing that the top node of `plan` is, if it is one.
    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        let LogicalPlan::Extension(extension) = plan else { return None };
        extension.node.as_any().downcast_ref()
    }

    /// The columns of its input that it passes on.
    pub fn passed_columns(&self) -> Vec<Expr> {
        let columns = self.input.schema().columns().into_iter();
        columns.filter(|column| EDGE_COLUMNS.iter().all(|(name, _)| column.name != *name)).map(Expr::Column).collect()
    }

    /// A projection with the same columns. Unless the windows tumble, its edges are [`WindowFunction::Pending`].
    pub fn to_projection(&self) -> Result<LogicalPlan> {
        let mut columns = self.passed_columns();
        for (name, edge) in EDGE_COLUMNS {
            let function = match self.kind.clone() {
                WindowKind::Tumble(window) => WindowFunction::Tumble(window, edge),
                WindowKind::Grouped(windows) => WindowFunction::Pending(windows, edge),
            };
            columns.push(function.call(self.time.clone()).alias(name));
        }
        Ok(LogicalPlanBuilder::from(self.input.clone()).project(columns)?.build()?)
    }
}

/// DataFusion asks every node for an order, though two different windowings need have none.
impl PartialOrd for Windowing {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for Windowing {
    fn name(&self) -> &str {
        "Windowing"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        vec![self.time.clone()]
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Windowing: {:?} on {}", self.kind, self.time)
    }

    fn with_exprs_and_inputs(
        &self,
        mut exprs: Vec<Expr>,
        mut inputs: Vec<LogicalPlan>,
    ) -> datafusion::common::Result<Self> {
        Ok(Self::new(inputs.swap_remove(0), exprs.swap_remove(0), self.kind.clone())?)
    }
}

/// A function from a time to the edges of its windows. A streaming plan derives their frontiers from its calls.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum WindowFunction {
    Tumble(Window, Edge),
    /// The start of the row's pane, or for a session its time. The aggregate above replaces that with this edge.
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
    let slide = lengths[0];
    let size = lengths[lengths.len() - 1];
    if slide == 0 || size == 0 {
        return Err(Error::new("a window must be at least a microsecond long"));
    }
    if slide > size || size / slide > MAX_OVERLAP {
        return Err(Error::new(format!("the size of a HOP must be from 1 to {MAX_OVERLAP} times its slide"))
            .with_help("the slide comes first: HOP(table, time, slide, size)"));
    }
    let kind = match name {
        "session" => WindowKind::Grouped(Grouped::Session(size)),
        _ if slide < size => WindowKind::Grouped(Grouped::Hop(Window::new(slide, size, zone))),
        _ => WindowKind::Tumble(Window::new(slide, size, zone)),
    };
    Ok(LogicalPlan::Extension(Extension { node: Arc::new(Windowing::new(input, time, kind)?) }))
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
