//! Folds: functions that make a small state of each row, and merge the states of adjacent runs of rows.
//!
//! No state is ever subtracted from another. So a sum of floats does not drift, and forgets a NaN, an infinity or a
//! huge value as soon as that has left the frame.
//!
//! | Fold | Its stored state, little-endian |
//! |---|---|
//! | [`Count`] | a varint |
//! | [`Sum`] | the sum, in the width of its type |
//! | [`Average`] | count: varint, sum: `f64` |
//! | [`Variance`] | count: varint, mean: `f64`, sum of squared deviations: `f64` |
//! | [`Pick`] | the encoded value; for `min` and `max`, in the ordered encoding |

use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::{ArrayRef, ArrowNativeTypeOp, AsArray, Float64Array, Int64Array, PrimitiveArray};
use arrow::buffer::NullBuffer;
use arrow::compute::SortOptions;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Field, Float64Type, Int64Type, Schema, i256,
};
use datafusion_common::ScalarValue;
use weir_core::Result;
use weir_core::row_codec::{EncodedRows, RowCodec};

use super::call::{OverFunction, with_type};
use crate::value_reader::{ValueReader, write_varint};

pub(super) trait Fold {
    /// Stands for a run of one or more rows. `None` takes its place for no rows.
    type State: Copy;

    /// It must be associative.
    fn merge(&self, earlier: Self::State, later: Self::State) -> Self::State;

    fn write(&self, state: Self::State, out: &mut Vec<u8>);

    fn read(&mut self, reader: &mut ValueReader) -> Result<Self::State>;

    /// The function's value for each of `totals`.
    fn finish(&self, totals: &[Option<Self::State>]) -> Result<ArrayRef>;

    #[inline]
    fn merge_any(&self, earlier: Option<Self::State>, later: Option<Self::State>) -> Option<Self::State> {
        match (earlier, later) {
            (Some(earlier), Some(later)) => Some(self.merge(earlier, later)),
            _ => earlier.or(later),
        }
    }
}

/// Work that is written once for all folds.
pub(super) trait FoldJob {
    type Output;

    /// `states` has one for each row, or `None` if the function skips the row.
    fn run<F: Fold>(self, fold: F, states: Vec<Option<F::State>>) -> Result<Self::Output>;
}

/// How a function is evaluated as a fold.
pub(super) struct Folding {
    pub kind: FoldKind,
    pub skips_nulls: bool,
    /// Whether the fold must be given each value only once.
    pub is_distinct: bool,
    result_type: DataType,
}

pub(super) enum FoldKind {
    Count,
    Sum,
    Average,
    Variance(Variance),
    Pick(Picking),
}

/// What the picks of one call share.
pub(super) struct Picking {
    choice: Choice,
    codec: RowCodec,
    /// The encoded value for no rows.
    default: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Choice {
    First,
    Last,
    Least,
    Greatest,
}

impl Picking {
    fn new(choice: Choice, default: &ScalarValue, data_type: &DataType) -> Result<Self> {
        let schema = Schema::new(vec![Field::new("", data_type.clone(), true)]).into();
        let codec = match choice {
            Choice::First | Choice::Last => RowCodec::new(&schema)?,
            Choice::Least | Choice::Greatest => RowCodec::for_order(&schema, &[(0, SortOptions::default())])?,
        };
        let default = codec.encode_columns(&[with_type(&default.to_array()?, data_type)?], 1)?.row(0).to_vec();
        Ok(Self { choice, codec, default })
    }
}

impl Folding {
    /// A shift picks the first row, and `nth_value` the last: each is given only the rows up to the one that it wants.
    pub fn of(function: &OverFunction, argument_types: &[DataType], result_type: &DataType) -> Result<Option<Self>> {
        let [argument_type] = argument_types else { return Ok(None) };
        let pick_or = |choice, default| Picking::new(choice, default, result_type).map(FoldKind::Pick);
        let pick = |choice| pick_or(choice, &ScalarValue::Null);
        let folding = |kind, skips_nulls, is_distinct| {
            Ok(Some(Self { kind, skips_nulls, is_distinct, result_type: result_type.clone() }))
        };
        let aggregate = match function {
            OverFunction::Rank(_) => return Ok(None),
            OverFunction::Shift { default, ignores_nulls, .. } => {
                return folding(pick_or(Choice::First, default)?, *ignores_nulls, false);
            }
            OverFunction::Nth { ignores_nulls, .. } => return folding(pick(Choice::Last)?, *ignores_nulls, false),
            OverFunction::Aggregate(aggregate) => aggregate,
        };

        let is_distinct = aggregate.is_distinct();
        let is_double = *argument_type == DataType::Float64;
        let is_summed = matches!(
            (argument_type, result_type),
            (DataType::Int64, DataType::Int64)
                | (DataType::Float64, DataType::Float64)
                | (DataType::Decimal128(..), DataType::Decimal128(..))
                | (DataType::Decimal256(..), DataType::Decimal256(..))
        );
        let is_ordered_as_bytes = !argument_type.is_nested() && !argument_type.is_floating();
        match aggregate.fun().name() {
            "count" => folding(FoldKind::Count, true, is_distinct),
            "sum" if is_summed => folding(FoldKind::Sum, true, is_distinct),
            "avg" if is_double => folding(FoldKind::Average, true, is_distinct),
            "min" | "bool_and" if is_ordered_as_bytes => folding(pick(Choice::Least)?, true, false),
            "max" | "bool_or" if is_ordered_as_bytes => folding(pick(Choice::Greatest)?, true, false),
            "first_value" => folding(pick(Choice::First)?, aggregate.ignore_nulls(), false),
            "last_value" => folding(pick(Choice::Last)?, aggregate.ignore_nulls(), false),
            name @ ("var" | "var_pop" | "stddev" | "stddev_pop") if is_double && !is_distinct => {
                let variance = Variance { is_of_sample: !name.ends_with("_pop"), is_root: name.starts_with("stddev") };
                folding(FoldKind::Variance(variance), true, false)
            }
            _ => Ok(None),
        }
    }

    /// Runs `job` on the `counted` rows of `values`, or on all.
    pub fn run<J: FoldJob>(&self, values: &ArrayRef, counted: Option<&NullBuffer>, job: J) -> Result<J::Output> {
        let doubles = || values.as_primitive::<Float64Type>().values().iter().copied();
        match &self.kind {
            FoldKind::Count => job.run(Count, states((0..values.len()).map(|_| 1), counted)),
            FoldKind::Sum => match self.result_type {
                DataType::Int64 => self.run_sum::<Int64Type, J>(values, counted, job),
                DataType::Float64 => self.run_sum::<Float64Type, J>(values, counted, job),
                DataType::Decimal128(..) => self.run_sum::<Decimal128Type, J>(values, counted, job),
                _ => self.run_sum::<Decimal256Type, J>(values, counted, job),
            },
            FoldKind::Average => job.run(Average, states(doubles().map(|value| (1, value + 0.0)), counted)),
            FoldKind::Variance(variance) => job.run(*variance, states(doubles().map(Moments::of), counted)),
            FoldKind::Pick(picking) => {
                let rows = picking.codec.encode_columns(&[with_type(values, &self.result_type)?], values.len())?;
                let pick = Pick { picking, rows, stored: Vec::new(), stored_offsets: vec![0] };
                job.run(pick, states(0..values.len() as u32, counted))
            }
        }
    }

    fn run_sum<T, J>(&self, values: &ArrayRef, counted: Option<&NullBuffer>, job: J) -> Result<J::Output>
    where
        T: ArrowPrimitiveType<Native: Number>,
        J: FoldJob,
    {
        // A sum starts from zero, and so is never the negative zero.
        let terms = values.as_primitive::<T>().values().iter().map(|term| term.add_wrapping(T::Native::ZERO));
        job.run(Sum::<T> { data_type: &self.result_type, terms: PhantomData }, states(terms, counted))
    }
}

fn states<S>(all: impl Iterator<Item = S>, counted: Option<&NullBuffer>) -> Vec<Option<S>> {
    match counted {
        Some(counted) => all.zip(counted).map(|(state, is_counted)| is_counted.then_some(state)).collect(),
        None => all.map(Some).collect(),
    }
}

/// A number that is stored as its little-endian bytes.
trait Number: ArrowNativeTypeOp {
    fn write(self, out: &mut Vec<u8>);

    fn read(reader: &mut ValueReader) -> Result<Self>;
}

macro_rules! numbers {
    ($($native:ty),*) => {$(
        impl Number for $native {
            #[inline]
            fn write(self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }

            #[inline]
            fn read(reader: &mut ValueReader) -> Result<Self> {
                reader.array().map(Self::from_le_bytes)
            }
        }
    )*};
}

numbers!(i64, i128, i256, f64);

pub(super) struct Count;

impl Fold for Count {
    type State = u64;

    #[inline]
    fn merge(&self, earlier: u64, later: u64) -> u64 {
        earlier + later
    }

    #[inline]
    fn write(&self, count: u64, out: &mut Vec<u8>) {
        write_varint(count, out);
    }

    #[inline]
    fn read(&mut self, reader: &mut ValueReader) -> Result<u64> {
        reader.varint()
    }

    fn finish(&self, totals: &[Option<u64>]) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from_iter_values(totals.iter().map(|count| count.unwrap_or(0) as i64))))
    }
}

/// It wraps, as DataFusion's does. A query sums in a type that is too wide for that, and checks as it narrows the sum.
struct Sum<'a, T> {
    data_type: &'a DataType,
    terms: PhantomData<T>,
}

impl<T: ArrowPrimitiveType<Native: Number>> Fold for Sum<'_, T> {
    type State = T::Native;

    #[inline]
    fn merge(&self, earlier: T::Native, later: T::Native) -> T::Native {
        earlier.add_wrapping(later)
    }

    #[inline]
    fn write(&self, sum: T::Native, out: &mut Vec<u8>) {
        sum.write(out);
    }

    #[inline]
    fn read(&mut self, reader: &mut ValueReader) -> Result<T::Native> {
        Number::read(reader)
    }

    fn finish(&self, totals: &[Option<T::Native>]) -> Result<ArrayRef> {
        let sums = totals.iter().map(|sum| sum.unwrap_or_default()).collect();
        let nulls = NullBuffer::from_iter(totals.iter().map(Option::is_some));
        let nulls = (nulls.null_count() > 0).then_some(nulls);
        Ok(Arc::new(PrimitiveArray::<T>::new(sums, nulls).with_data_type(self.data_type.clone())))
    }
}

pub(super) struct Average;

impl Fold for Average {
    /// The count and the sum.
    type State = (u64, f64);

    #[inline]
    fn merge(&self, earlier: (u64, f64), later: (u64, f64)) -> (u64, f64) {
        (earlier.0 + later.0, earlier.1 + later.1)
    }

    #[inline]
    fn write(&self, (count, sum): (u64, f64), out: &mut Vec<u8>) {
        write_varint(count, out);
        sum.write(out);
    }

    #[inline]
    fn read(&mut self, reader: &mut ValueReader) -> Result<(u64, f64)> {
        Ok((reader.varint()?, f64::read(reader)?))
    }

    fn finish(&self, totals: &[Option<(u64, f64)>]) -> Result<ArrayRef> {
        let means = totals.iter().map(|total| total.map(|(count, sum)| sum / count as f64));
        Ok(Arc::new(means.collect::<Float64Array>()))
    }
}

/// A variance, or with `is_root` a standard deviation.
#[derive(Clone, Copy)]
pub(super) struct Variance {
    is_of_sample: bool,
    is_root: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Moments {
    pub count: u64,
    pub mean: f64,
    /// The sum of the squared deviations from the mean.
    pub squares: f64,
}

impl Moments {
    fn of(value: f64) -> Self {
        Self { count: 1, mean: value, squares: if value.is_finite() { 0.0 } else { f64::NAN } }
    }
}

impl Fold for Variance {
    type State = Moments;

    /// For one later row this is Welford's update, and rounds as DataFusion does.
    #[inline]
    fn merge(&self, earlier: Moments, later: Moments) -> Moments {
        let count = earlier.count + later.count;
        let weighted_gap = (later.mean - earlier.mean) * later.count as f64;
        let mean = earlier.mean + weighted_gap / count as f64;
        Moments { count, mean, squares: earlier.squares + later.squares + weighted_gap * (later.mean - mean) }
    }

    fn write(&self, moments: Moments, out: &mut Vec<u8>) {
        write_varint(moments.count, out);
        moments.mean.write(out);
        moments.squares.write(out);
    }

    fn read(&mut self, reader: &mut ValueReader) -> Result<Moments> {
        Ok(Moments { count: reader.varint()?, mean: f64::read(reader)?, squares: f64::read(reader)? })
    }

    fn finish(&self, totals: &[Option<Moments>]) -> Result<ArrayRef> {
        let value = |moments: Moments| {
            if moments.count <= 1 {
                return (!self.is_of_sample).then_some(0.0);
            }
            let variance = moments.squares / (moments.count - u64::from(self.is_of_sample)) as f64;
            Some(if self.is_root { variance.sqrt() } else { variance })
        };
        Ok(Arc::new(totals.iter().map(|total| total.and_then(value)).collect::<Float64Array>()))
    }
}

/// Chooses the value of one row, of any type. A state numbers a value: first the `rows`, and then those that were read.
struct Pick<'a> {
    picking: &'a Picking,
    rows: EncodedRows,
    stored: Vec<u8>,
    /// Where each value starts in `stored`, and where the last one ends.
    stored_offsets: Vec<usize>,
}

impl Pick<'_> {
    #[inline]
    fn value(&self, state: u32) -> &[u8] {
        match (state as usize).checked_sub(self.rows.row_count()) {
            Some(index) => &self.stored[self.stored_offsets[index]..self.stored_offsets[index + 1]],
            None => self.rows.row(state as usize),
        }
    }
}

impl Fold for Pick<'_> {
    type State = u32;

    #[inline]
    fn merge(&self, earlier: u32, later: u32) -> u32 {
        let takes_later = match self.picking.choice {
            Choice::First => false,
            Choice::Last => true,
            Choice::Least => self.value(later) < self.value(earlier),
            Choice::Greatest => self.value(later) > self.value(earlier),
        };
        if takes_later { later } else { earlier }
    }

    #[inline]
    fn write(&self, state: u32, out: &mut Vec<u8>) {
        out.extend_from_slice(self.value(state));
    }

    #[inline]
    fn read(&mut self, reader: &mut ValueReader) -> Result<u32> {
        let state = self.rows.row_count() + self.stored_offsets.len() - 1;
        self.stored.extend_from_slice(reader.row(&self.picking.codec)?);
        self.stored_offsets.push(self.stored.len());
        Ok(state as u32)
    }

    fn finish(&self, totals: &[Option<u32>]) -> Result<ArrayRef> {
        let default = self.picking.default.as_slice();
        let values = totals.iter().map(|total| total.map_or(default, |state| self.value(state)));
        Ok(self.picking.codec.decode_columns(values)?.swap_remove(0))
    }
}
