//! Calls of DataFusion's aggregate and window functions.

use std::sync::{Arc, LazyLock};

use datafusion::common::ScalarValue;
use datafusion::execution::SessionStateDefaults;
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment, WindowFunction, WindowFunctionParams};
use datafusion::logical_expr::{
    AggregateUDF, Expr, SortExpr, WindowFrame, WindowFrameBound, WindowFunctionDefinition, WindowUDF,
};

use super::Builder;
use super::safeguard::filtered;
use super::sliding::Afresh;
use super::template::faulty;
use crate::{Error, Result};

pub(super) static AGGREGATES: LazyLock<Vec<Arc<AggregateUDF>>> =
    LazyLock::new(SessionStateDefaults::default_aggregate_functions);
static WINDOWS: LazyLock<Vec<Arc<WindowUDF>>> = LazyLock::new(SessionStateDefaults::default_window_functions);

/// What a call of an aggregate or window function has beside its arguments.
#[derive(Clone, Debug, Default)]
pub struct Clauses {
    pub distinct: bool,
    pub filter: Option<Expr>,
    pub order_by: Vec<SortExpr>,
    pub null_treatment: Option<NullTreatment>,
    /// `PARTITION BY`, `ORDER BY` and the frame.
    pub over: Option<(Vec<Expr>, Vec<SortExpr>, WindowFrame)>,
}

impl Clauses {
    pub fn and_filter(&mut self, condition: Expr) {
        self.filter = Some(match self.filter.take() {
            Some(filter) => filter.and(condition),
            None => condition,
        });
    }
}

impl Builder<'_> {
    /// Calls the function `name`, in the way that the list's `prefix` says.
    pub(super) fn over_rows(&self, prefix: &str, name: &str, mut args: Vec<Expr>) -> Result<Expr> {
        let mut clauses = self.clauses.cloned().unwrap_or_default();
        if let Some(filter) = &clauses.filter {
            // DataFusion evaluates arguments on the rows that FILTER leaves out, too.
            args = args.into_iter().map(|argument| filtered(argument, filter)).collect();
        }
        let window = if clauses.over.is_some() { WINDOWS.iter().find(|it| it.name() == name) } else { None };
        if prefix == "present" || prefix == "distinct" {
            clauses.distinct |= prefix == "distinct";
            match name {
                "array_agg" if clauses.over.is_none() => clauses.and_filter(args[0].clone().is_not_null()),
                _ => clauses.null_treatment = Some(NullTreatment::IgnoreNulls),
            }
        }
        let aggregate = if prefix == "window" { None } else { AGGREGATES.iter().find(|it| it.name() == name) };
        let Clauses { distinct, filter, order_by, null_treatment, over } = clauses;
        let filter = filter.map(Box::new);
        let Some((partition_by, order_by, mut window_frame)) = over else {
            let function = aggregate.ok_or_else(|| Error::new("it needs an OVER clause"))?.clone();
            let call = AggregateFunction::new_udf(function, args, distinct, filter, order_by, null_treatment);
            return Ok(Expr::AggregateFunction(call));
        };
        let is_by_date =
            order_by.first().map(|by| self.type_of(&by.expr)).transpose()?.is_some_and(|it| it.is_temporal());
        for bound in [&mut window_frame.start_bound, &mut window_frame.end_bound] {
            // A bare number counts days, where DataFusion would take it for months.
            if let WindowFrameBound::Preceding(ScalarValue::Utf8(Some(offset)))
            | WindowFrameBound::Following(ScalarValue::Utf8(Some(offset))) = bound
                && is_by_date
                && offset.parse::<u64>().is_ok()
            {
                offset.push_str(" days");
            }
        }
        let is_exact =
            ["count", "min", "max"].contains(&name) || (name == "sum" && !self.type_of(&args[0])?.is_floating());
        let is_moving = !window_frame.start_bound.is_unbounded() && (!is_exact || distinct);
        let aggregate = aggregate.map(|it| if is_moving { Arc::new(Afresh(it.clone()).into()) } else { it.clone() });
        let window = window.cloned().map(WindowFunctionDefinition::WindowUDF);
        let fun = window.or(aggregate.map(WindowFunctionDefinition::AggregateUDF)).ok_or_else(|| faulty(name))?;
        let params =
            WindowFunctionParams { args, partition_by, order_by, window_frame, filter, null_treatment, distinct };
        Ok(WindowFunction { fun, params }.into())
    }
}
