//! Percentiles of a group's values, which come as a list, and what a streaming plan needs to know of their calls.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, ListArray, UInt32Array};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{Expr, ScalarUDF, lit};

use super::statistics::each_sorted;
use super::{Args, Kernel};
use crate::operators::Statistic;
use crate::sql::as_written;
use crate::{Error, Result};

pub const INTERPOLATED: &str = "percentile";
pub const DISCRETE: &str = "percentile_disc";
pub const APPROXIMATE: &str = "approx_percentile";

/// The shares in the first of some `lists`, if each is from 0 to 1.
fn shares_in(lists: &ArrayRef) -> Option<Vec<f64>> {
    let shares = lists.as_list_opt::<i32>()?.value(0);
    shares.as_primitive_opt::<Float64Type>()?.iter().map(|it| it.filter(|it| (0.0..=1.0).contains(it))).collect()
}

fn shares(args: &Args) -> Result<Vec<f64>> {
    let (lists, is_constant) = args.array(1);
    let shares = if is_constant { shares_in(lists) } else { None };
    shares.ok_or_else(|| Error::new("a percentile must be a constant from 0 to 1"))
}

fn accuracy_in(value: &ScalarValue) -> Option<usize> {
    let ScalarValue::Int64(Some(accuracy)) = *value else { return None };
    (1..=i32::MAX.into()).contains(&accuracy).then_some(accuracy as usize)
}

pub fn interpolated(args: &Args) -> Result<ArrayRef> {
    let shares = shares(args)?;
    each_sorted(args, shares.len(), |_, sorted| {
        let values = sorted.as_primitive::<Float64Type>().values();
        let between = |&share: &f64| {
            let position = Statistic::Interpolated(share).position(values.len());
            Statistic::interpolate(position, values[position.floor() as usize], values[position.ceil() as usize])
        };
        Ok(Arc::new(Float64Array::from_iter_values(shares.iter().map(between))))
    })
}

pub fn discrete(args: &Args) -> Result<ArrayRef> {
    let shares = shares(args)?;
    each_sorted(args, shares.len(), |_, sorted| {
        let position = |&share: &f64| Statistic::Discrete(share).position(sorted.len()) as u32;
        Ok(take(sorted, &UInt32Array::from_iter_values(shares.iter().map(position)), None)?)
    })
}

/// With all the values at hand, the exact answer costs no more.
pub fn approximate(args: &Args) -> Result<ArrayRef> {
    let (accuracy, is_constant) = args.array(2);
    if !is_constant || accuracy_in(&ScalarValue::try_from_array(accuracy, 0)?).is_none() {
        return Err(Error::new(format!("the accuracy of a percentile must be a constant from 1 to {}", i32::MAX)));
    }
    discrete(args)
}

/// The items of each list at the indices that the other arguments give: as a list, or else the one item.
fn pick(args: &Args) -> Result<ArrayRef> {
    let lists = args.array(0).0.as_list::<i32>();
    let picked: Vec<u32> = (1..args.len()).map(|at| args.native::<u32>(at)(0)).collect();
    let starts = (0..lists.len()).map(|row| lists.is_valid(row).then_some(lists.value_offsets()[row] as u32));
    let indices = starts.flat_map(|start| picked.iter().map(move |index| Some(start? + index)));
    let values = take(lists.values(), &indices.collect::<UInt32Array>(), None)?;
    let DataType::List(item) = args.returns else { return Ok(values) };
    let offsets = OffsetBuffer::from_repeated_length(picked.len(), lists.len());
    Ok(Arc::new(ListArray::try_new(item.clone(), offsets, values, lists.nulls().cloned())?))
}

/// A call of an approximate percentile as that of the exact one, which a job's fingerprint has in its place.
pub fn as_discrete(call: &ScalarFunction) -> Option<Expr> {
    let kernel = Kernel::of(call).filter(|kernel| kernel.name == APPROXIMATE)?;
    let exact = Kernel { name: DISCRETE.to_owned(), body: discrete, ..kernel.clone() };
    Some(ScalarUDF::from(exact).call(call.args[..2].to_vec()))
}

/// A call of a percentile or of `mode`, whose arguments after the list are valid constants.
pub struct StatisticCall<'a> {
    kernel: &'a Kernel,
    list: &'a Expr,
    pub statistics: Vec<Statistic>,
    /// `None` if it must be exact.
    pub accuracy: Option<usize>,
}

impl<'a> StatisticCall<'a> {
    pub fn of(expr: &'a Expr) -> Option<Self> {
        let Expr::ScalarFunction(call) = expr else { return None };
        let kernel = Kernel::of(call)?;
        let constant = |at: usize| as_written(call.args.get(at)?.clone().unalias()).as_literal().cloned();
        let percentiles = |statistic: fn(f64) -> Statistic| {
            Some(shares_in(&constant(1)?.to_array().ok()?)?.into_iter().map(statistic).collect())
        };
        let (statistics, accuracy) = match kernel.name.as_str() {
            "mode" => (vec![Statistic::Mode], None),
            INTERPOLATED => (percentiles(Statistic::Interpolated)?, None),
            DISCRETE => (percentiles(Statistic::Discrete)?, None),
            APPROXIMATE => (percentiles(Statistic::Discrete)?, Some(accuracy_in(&constant(2)?)?)),
            _ => return None,
        };
        Some(Self { kernel, list: call.args.first()?, statistics, accuracy })
    }

    /// The argument that has the values.
    pub fn list(&self) -> &'a Expr {
        self.list
    }

    /// The same call, for a list that has the values of the `listed` statistics. Its own must be among those.
    pub fn picked_from(&self, listed: &[Statistic]) -> Expr {
        let indices = self.statistics.iter().filter_map(|wanted| listed.iter().position(|it| it == wanted));
        let arguments = [self.list.clone()].into_iter().chain(indices.map(|index| lit(index as u32)));
        ScalarUDF::from(Kernel { name: "pick".to_owned(), body: pick, ..self.kernel.clone() }).call(arguments.collect())
    }
}
