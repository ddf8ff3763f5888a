//! One call of a window function, and the columns that it reads.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, Schema};
use datafusion_common::ScalarValue;
use datafusion_expr::WindowFrame;
use datafusion_physical_expr::PhysicalExprRef;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use weir_core::{Error, Result};

use super::fold::{FoldJob, Folding};
use crate::Ranking;

/// A call of a window function, without its `PARTITION BY` and `ORDER BY`.
#[derive(Clone, Debug)]
pub struct OverCall {
    /// The function, with its constant arguments.
    pub function: OverFunction,
    /// Its other arguments, over the operator's input.
    pub arguments: Vec<PhysicalExprRef>,
    /// The condition of an aggregate's `FILTER`.
    pub filter: Option<PhysicalExprRef>,
    /// Ranks and shifts ignore it.
    pub frame: WindowFrame,
}

/// A window function.
#[derive(Clone, Debug)]
pub enum OverFunction {
    /// `row_number`, `rank` or `dense_rank`.
    Rank(Ranking),
    /// `lag` or `lead`.
    Shift {
        /// How many rows it looks back. It is negative if it looks ahead.
        offset: i64,
        /// The value if there is no such row.
        default: ScalarValue,
        /// Whether only rows with a value are counted.
        ignores_nulls: bool,
    },
    /// `nth_value`.
    Nth {
        /// Counts from 1 at the start of the frame, or from -1 at its end.
        n: i64,
        /// Whether only rows with a value are counted.
        ignores_nulls: bool,
    },
    /// An aggregate of the frame, which may be `first_value` or `last_value`. Its own expressions are not evaluated.
    Aggregate(Arc<AggregateFunctionExpr>),
}

/// A call whose types are known.
pub(super) struct TypedCall {
    pub call: OverCall,
    pub argument_types: Vec<DataType>,
    pub result_type: DataType,
    /// `None` for a rank, and for an aggregate that is left to DataFusion.
    pub folding: Option<Folding>,
}

impl TypedCall {
    /// Types `calls`, whose values are the last columns of `output`.
    pub fn all(calls: Vec<OverCall>, input: &Schema, output: &Schema) -> Result<Vec<Self>> {
        let passed_count = output.fields().len().saturating_sub(calls.len());
        let mut typed = Vec::new();
        for (call, field) in calls.into_iter().zip(&output.fields()[passed_count..]) {
            if call.arguments.is_empty() && !matches!(call.function, OverFunction::Rank(_)) {
                return Err(Error::internal("a window function has no argument"));
            }
            let types = call.arguments.iter().map(|argument| argument.data_type(input));
            let argument_types = types.collect::<Result<Vec<_>, _>>()?;
            let result_type = field.data_type().clone();
            let folding = Folding::of(&call.function, &argument_types, &result_type)?;
            typed.push(Self { call, argument_types, result_type, folding });
        }
        Ok(typed)
    }

    /// Its folding, if that takes every value: `DISTINCT` needs more than a fold.
    pub fn plain_folding(&self) -> Option<&Folding> {
        self.folding.as_ref().filter(|folding| !folding.is_distinct)
    }

    pub fn input(&self, batch: &RecordBatch) -> Result<CallInput> {
        let arguments = self.call.arguments.iter().map(|argument| evaluate(argument, batch)).collect::<Result<_>>()?;
        let filter = self.call.filter.as_ref().map(|filter| evaluate(filter, batch)).transpose()?;
        Ok(CallInput { arguments, filter: filter.as_ref().map(true_rows).transpose()? })
    }
}

pub(super) fn evaluate(expr: &PhysicalExprRef, batch: &RecordBatch) -> Result<ArrayRef> {
    Ok(expr.evaluate(batch)?.into_array(batch.num_rows())?)
}

/// `values`, cast to `data_type` unless they have it.
pub(super) fn with_type(values: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    if values.data_type() == data_type { Ok(values.clone()) } else { Ok(cast(values, data_type)?) }
}

/// The rows in which `condition` is neither false nor NULL.
pub(super) fn true_rows(condition: &ArrayRef) -> Result<BooleanBuffer> {
    let condition = with_type(condition, &DataType::Boolean)?;
    let values = condition.as_boolean().values();
    Ok(condition.nulls().map_or_else(|| values.clone(), |nulls| values & nulls.inner()))
}

/// What a call reads of some rows.
pub(super) struct CallInput {
    pub arguments: Vec<ArrayRef>,
    /// The rows that it takes. `None` for all.
    pub filter: Option<BooleanBuffer>,
}

impl CallInput {
    /// The rows that pass the filter and, if the call `skips_nulls`, have a first argument. `None` for all.
    pub fn counted_rows(&self, skips_nulls: bool) -> Option<NullBuffer> {
        let present = if skips_nulls { self.arguments[0].logical_nulls() } else { None };
        NullBuffer::union(present.as_ref(), self.filter.clone().map(NullBuffer::new).as_ref())
    }

    /// Runs `job` with the state that each row has in `folding`.
    pub fn fold<J: FoldJob>(&self, folding: &Folding, job: J) -> Result<J::Output> {
        folding.run(&self.arguments[0], self.counted_rows(folding.skips_nulls).as_ref(), job)
    }

    /// The arguments in those of `rows` that pass the filter.
    pub fn slice(&self, rows: Range<usize>) -> Result<Vec<ArrayRef>> {
        let slices = self.arguments.iter().map(|values| values.slice(rows.start, rows.len()));
        let Some(passed) = &self.filter else { return Ok(slices.collect()) };
        let mask = passed.slice(rows.start, rows.len()).into();
        slices.map(|values| Ok(filter(&values, &mask)?)).collect()
    }
}
