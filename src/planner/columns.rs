//! What is known of the time in a column, and how that passes through expressions.

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator};

use super::Settings;
use crate::operators::{Edge, Frontier, TimeColumn};
use crate::sql::{Grouped, WindowFunction, as_written, interval_micros, time_operands};
use crate::types::{DAY, HOUR, UTC};

#[derive(Clone, Debug, Default)]
pub enum Timing {
    #[default]
    Unknown,
    Bounded(Frontier),
    /// An edge of hopping windows or sessions that an aggregate is yet to give, and the bound on the rows' time.
    Pending(Grouped, Edge, Option<Frontier>),
}

impl Timing {
    pub fn bound(&self) -> Option<&Frontier> {
        if let Self::Bounded(bound) = self { Some(bound) } else { None }
    }

    /// The bound, if rows that are sorted on the column with these `options` are final in that order.
    pub fn ordered_bound(&self, options: SortOptions, settings: &Settings) -> Option<&Frontier> {
        let bound = self.bound()?;
        // A NULL can come at any time, so no row is sure to be the next if NULLs go first.
        let awaits_nulls = options.nulls_first && bound.may_be_null() && !settings.as_first_release;
        (!options.descending && !awaits_nulls).then_some(bound)
    }

    /// The same, for a column that an outer join may make NULL.
    pub fn or_null(&self) -> Self {
        self.bound().map(|bound| Frontier::OrNull(Box::new(bound.clone()))).into()
    }

    /// The same, if it is of the edges of windows. Those stay true above an operator that holds whole windows back.
    pub fn if_windowed(&self) -> Self {
        self.bound().filter(|bound| bound.window_step().is_some()).cloned().into()
    }

    /// The timing of `expr`, over columns of `schema` that have `timings`.
    pub fn of(expr: &Expr, schema: &DFSchema, timings: &[Self]) -> Self {
        let bound = |inner: &Expr| Self::of(inner, schema, timings).bound().cloned();
        if let Some((function, time)) = WindowFunction::of(expr) {
            let inner = || bound(time).map(Box::new);
            return match function.clone() {
                WindowFunction::Tumble(window, edge) => {
                    inner().map(|inner| Frontier::Window(inner, window, edge)).into()
                }
                WindowFunction::Starts(window) => {
                    inner().map(|inner| Frontier::Window(inner, window, Edge::Start)).into()
                }
                WindowFunction::EndOf(window) => inner().map(|inner| Frontier::EndOf(inner, window)).into(),
                WindowFunction::Pending(grouped, edge) => Self::Pending(grouped, edge, bound(time)),
            };
        }
        match expr {
            Expr::Alias(alias) => Self::of(&alias.expr, schema, timings),
            Expr::Column(column) => {
                schema.maybe_index_of_column(column).map(|place| timings[place].clone()).unwrap_or_default()
            }
            _ => shift_of(expr, schema)
                .and_then(|(time, by, slack)| Some(Frontier::Shifted(Box::new(bound(time)?), by - slack)))
                .into(),
        }
    }
}

impl From<Option<Frontier>> for Timing {
    fn from(bound: Option<Frontier>) -> Self {
        bound.map_or(Self::Unknown, Self::Bounded)
    }
}

/// For a time plus or minus an interval: the time, the microseconds added, and by how much that may be off.
pub fn shift_of<'a>(expr: &'a Expr, schema: &DFSchema) -> Option<(&'a Expr, i64, i64)> {
    let (left, op, right) = match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Plus | Operator::Minus), right }) => {
            (&**left, *op, &**right)
        }
        _ => time_operands(expr)?,
    };
    let micros = interval_micros(right).ok()?;
    let slack = clock_change_slack(micros, &left.get_type(schema).ok()?)?;
    Some((left, if op == Operator::Plus { micros } else { -micros }, slack))
}

/// By how much an interval of `micros` may be longer or shorter, since a day on which the clocks change is not 24 hours.
/// `None` unless it is added to a timestamp.
pub fn clock_change_slack(micros: i64, time: &DataType) -> Option<i64> {
    let DataType::Timestamp(_, zone) = time else { return None };
    let may_change = micros >= DAY && zone.as_deref().is_some_and(|zone| zone != UTC);
    Some(if may_change { 2 * HOUR } else { 0 })
}

/// The first of some columns that holds the edges of windows.
pub fn closing_among(timings: &[Timing], columns: impl IntoIterator<Item = usize>) -> Option<TimeColumn> {
    columns
        .into_iter()
        .find_map(|column| Some(TimeColumn { column, bound: timings[column].if_windowed().bound()?.clone() }))
}

pub fn column_of(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    schema.maybe_index_of_column(as_written(expr.clone().unalias()).try_as_col()?)
}
