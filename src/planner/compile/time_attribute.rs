//! Time attributes: the columns whose values a watermark bounds, and how that passes through expressions.

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator};
use weir_core::window::Edge;

use crate::operators::{Frontier, TimeColumn};
use crate::planner::format_1::Rules;
use crate::sql::{Grouped, WindowFunction, interval_micros, time_operands};
use crate::types::{DAY, HOUR, UTC};

/// The most by which a change of the clocks makes a day longer or shorter.
const MAX_CLOCK_CHANGE: i64 = 2 * HOUR;

/// What the passing of time promises about a column.
#[derive(Clone, Debug, Default)]
pub enum TimeAttribute {
    #[default]
    None,
    /// No more changes come for rows whose value is below this frontier.
    Bounded(Frontier),
    /// It stands for an edge of hopping windows or sessions, which the aggregate above it is yet to give.
    PendingEdge {
        windows: Grouped,
        edge: Edge,
        /// The frontier of the rows' own time.
        frontier: Option<Frontier>,
    },
}

impl TimeAttribute {
    /// The attributes of the columns of `schema`, if nothing is promised about any.
    pub fn none_in(schema: &DFSchema) -> Vec<Self> {
        vec![Self::None; schema.fields().len()]
    }

    /// The attribute of `expr`, over columns of `schema` whose attributes are `times`.
    pub fn of(expr: &Expr, schema: &DFSchema, times: &[Self]) -> Self {
        let frontier_of = |inner: &Expr| Self::of(inner, schema, times).frontier().cloned();
        if let Some((function, time)) = WindowFunction::of(expr) {
            return Self::of_window(function.clone(), frontier_of(time));
        }
        match expr {
            Expr::Alias(alias) => Self::of(&alias.expr, schema, times),
            Expr::Column(column) => match schema.maybe_index_of_column(column) {
                Some(index) => times[index].clone(),
                None => Self::None,
            },
            _ => match Shift::of(expr, schema) {
                Some(shift) => frontier_of(shift.time)
                    .map(|inner| Frontier::Shifted(Box::new(inner), shift.micros - shift.slack))
                    .into(),
                None => Self::None,
            },
        }
    }

    /// The attribute of a window `function` of a time that has this `frontier`.
    fn of_window(function: WindowFunction, frontier: Option<Frontier>) -> Self {
        Self::Bounded(match (function, frontier) {
            (WindowFunction::Pending(windows, edge), frontier) => return Self::PendingEdge { windows, edge, frontier },
            (_, None) => return Self::None,
            (WindowFunction::Tumble(window, edge), Some(inner)) => Frontier::Window(Box::new(inner), window, edge),
            (WindowFunction::Starts(window), Some(inner)) => Frontier::Window(Box::new(inner), window, Edge::Start),
            (WindowFunction::EndOf(window), Some(inner)) => Frontier::EndOf(Box::new(inner), window),
        })
    }

    pub fn frontier(&self) -> Option<&Frontier> {
        match self {
            Self::Bounded(frontier) => Some(frontier),
            _ => None,
        }
    }

    pub fn is_pending_edge(&self) -> bool {
        matches!(self, Self::PendingEdge { .. })
    }

    /// The frontier, if the column holds the edges of windows.
    pub fn window_frontier(&self) -> Option<&Frontier> {
        self.frontier().filter(|frontier| frontier.window_step().is_some())
    }

    /// The frontier, if rows that are sorted on the column with these `options` become final in that order.
    pub fn sorted_frontier(&self, options: SortOptions, rules: Rules) -> Option<&Frontier> {
        let frontier = self.frontier()?;
        // A NULL can come at any time, so no row is sure to be the next if NULLs go first.
        let awaits_nulls = options.nulls_first && frontier.may_be_null() && rules.waits_for_null_times();
        if options.descending || awaits_nulls { None } else { Some(frontier) }
    }

    /// The attribute above an outer join that may make the column NULL.
    pub fn or_null(&self) -> Self {
        self.frontier().map(|frontier| Frontier::OrNull(Box::new(frontier.clone()))).into()
    }

    /// The attribute above an operator that holds whole windows back. Only the edges of windows keep theirs.
    pub fn after_whole_windows(&self) -> Self {
        self.window_frontier().cloned().into()
    }
}

impl From<Option<Frontier>> for TimeAttribute {
    fn from(frontier: Option<Frontier>) -> Self {
        frontier.map_or(Self::None, Self::Bounded)
    }
}

/// A time plus or minus a constant interval.
pub struct Shift<'a> {
    pub time: &'a Expr,
    /// What is added to the time.
    pub micros: i64,
    /// By how much more or less that may be. See [`clock_change_slack`].
    pub slack: i64,
}

impl<'a> Shift<'a> {
    pub fn of(expr: &'a Expr, schema: &DFSchema) -> Option<Self> {
        let (time, operator, interval) = match expr {
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Plus | Operator::Minus), right }) => {
                (&**left, *op, &**right)
            }
            _ => time_operands(expr)?,
        };
        let length = interval_micros(interval).ok()?;
        let slack = clock_change_slack(length, &time.get_type(schema).ok()?)?;
        let micros = if operator == Operator::Plus { length } else { -length };
        Some(Self { time, micros, slack })
    }
}

/// By how much an interval of `micros` may be longer or shorter, since a day on which the clocks change is not 24
/// hours. `None` unless it is added to a timestamp.
pub fn clock_change_slack(micros: i64, time: &DataType) -> Option<i64> {
    let DataType::Timestamp(_, zone) = time else { return None };
    let may_change = micros >= DAY && zone.as_deref().is_some_and(|zone| zone != UTC);
    Some(if may_change { MAX_CLOCK_CHANGE } else { 0 })
}

/// The first of `columns` that holds the edges of windows.
pub fn window_column(times: &[TimeAttribute], columns: impl IntoIterator<Item = usize>) -> Option<TimeColumn> {
    columns
        .into_iter()
        .find_map(|column| Some(TimeColumn { column, frontier: times[column].window_frontier()?.clone() }))
}
