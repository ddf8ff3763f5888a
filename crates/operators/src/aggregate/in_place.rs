//! The aggregates whose states have a fixed width, and are merged as bytes.
//!
//! Each column of a state is a **cell** in the codec's plain encoding: a validity byte, and then a little-endian value
//! that is zero if it is NULL. Which calls are kept in place is a part of the stored layout, so it must not change.

use std::cmp::Ordering;
use std::mem::replace;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array};
use arrow::compute::binary;
use arrow::datatypes::{DataType, Float64Type, UInt64Type, i256};
use weir_core::Result;
use weir_core::row_codec::{EncodedRows, RowCodec};

use super::byte_list::{first_bytes, read_i64};
use super::{AggregateCall, Aggregation};

/// How two values of one column are merged. Sums wrap, as DataFusion's do: the dialect makes them too wide for that.
#[derive(Clone, Copy)]
enum Operation {
    Add64,
    Add128,
    Add256,
    AddFloats,
    Min,
    Max,
    And,
    Or,
    Xor,
}

/// The operation for each column of the state of `call`, whose types are `state`. `None` unless it is kept in place.
fn operations(call: &AggregateCall, state: &[DataType]) -> Option<&'static [Operation]> {
    use DataType::*;
    if call.function.is_distinct() || !call.function.order_bys().is_empty() {
        return None;
    }
    let is_signed = |data_type: &DataType| {
        data_type.is_signed_integer()
            || matches!(data_type, Decimal128(..) | Decimal256(..) | Date32 | Timestamp(..) | Duration(_))
    };
    Some(match (call.function.fun().name(), state) {
        ("count" | "sum", [Int64]) => &[Operation::Add64],
        ("sum", [Decimal128(..)]) => &[Operation::Add128],
        ("sum", [Decimal256(..)]) => &[Operation::Add256],
        ("sum", [Float64]) => &[Operation::AddFloats],
        ("avg", [UInt64, Float64]) => &[Operation::Add64, Operation::AddFloats],
        ("min", [value]) if is_signed(value) => &[Operation::Min],
        ("max", [value]) if is_signed(value) => &[Operation::Max],
        ("min" | "bool_and", [Boolean]) => &[Operation::And],
        ("max" | "bool_or", [Boolean]) => &[Operation::Or],
        ("bit_and", [value]) if value.is_integer() => &[Operation::And],
        ("bit_or", [value]) if value.is_integer() => &[Operation::Or],
        ("bit_xor", [value]) if value.is_integer() => &[Operation::Xor],
        _ => return None,
    })
}

/// Whether the call of `aggregation` with this index is kept in place.
pub fn is_in_place(aggregation: &Aggregation, call: usize) -> bool {
    operations(&aggregation.calls[call], &aggregation.state_types(call)).is_some()
}

struct Cell {
    operation: Operation,
    /// Where its validity byte is.
    start: usize,
    end: usize,
}

/// The states of those calls of an aggregation that are kept in place.
pub struct InPlace {
    /// Their columns among those of all the states.
    columns: Vec<usize>,
    codec: RowCodec,
    cells: Vec<Cell>,
    /// For each call, whether it is a mean. The result of any other is its one column of state.
    is_mean: Vec<bool>,
    /// The states of no rows.
    initial: Vec<u8>,
}

impl InPlace {
    pub fn new(aggregation: &Aggregation) -> Result<Self> {
        let mut columns = Vec::new();
        let mut types = Vec::new();
        let mut cells = Vec::new();
        let mut is_mean = Vec::new();
        let mut initial = Vec::new();
        for (index, call) in aggregation.calls.iter().enumerate() {
            let state = aggregation.state_types(index);
            let Some(operations) = operations(call, &state) else { continue };
            let name = call.function.fun().name();
            for (&operation, data_type) in operations.iter().zip(&state) {
                let start = initial.len();
                initial.push(u8::from(name == "count"));
                initial.resize(initial.len() + data_type.primitive_width().unwrap_or(1), 0);
                cells.push(Cell { operation, start, end: initial.len() });
            }
            columns.extend(aggregation.state_range(index));
            types.extend(state);
            is_mean.push(name == "avg");
        }
        Ok(Self { columns, codec: RowCodec::for_types(types)?, cells, is_mean, initial })
    }

    /// The states of no rows.
    #[inline]
    pub fn initial(&self) -> &[u8] {
        &self.initial
    }

    /// Whether different states always have different results.
    pub fn results_are_states(&self) -> bool {
        !self.is_mean.contains(&true)
    }

    /// Encodes its columns among those of all the `states`.
    pub fn encode(&self, states: &[ArrayRef], row_count: usize) -> Result<EncodedRows> {
        let columns: Vec<ArrayRef> = self.columns.iter().map(|&column| states[column].clone()).collect();
        self.codec.encode_columns(&columns, row_count)
    }

    /// Merges the states that `source` starts with into those that `target` starts with.
    #[inline]
    pub fn merge(&self, target: &mut [u8], source: &[u8]) {
        for cell in &self.cells {
            if source[cell.start] == 0 {
                continue;
            }
            let was_null = replace(&mut target[cell.start], 1) == 0;
            let target = &mut target[cell.start + 1..cell.end];
            let source = &source[cell.start + 1..cell.end];
            match cell.operation {
                Operation::Add64 => combine(target, source, |a, b| {
                    i64::from_le_bytes(a).wrapping_add(i64::from_le_bytes(b)).to_le_bytes()
                }),
                Operation::Add128 => combine(target, source, |a, b| {
                    i128::from_le_bytes(a).wrapping_add(i128::from_le_bytes(b)).to_le_bytes()
                }),
                Operation::Add256 => combine(target, source, |a, b| {
                    i256::from_le_bytes(a).wrapping_add(i256::from_le_bytes(b)).to_le_bytes()
                }),
                // The first value is added to zero too, so a sum is never `-0.0`.
                Operation::AddFloats => {
                    combine(target, source, |a, b| (f64::from_le_bytes(a) + f64::from_le_bytes(b)).to_le_bytes())
                }
                _ if was_null => target.copy_from_slice(source),
                Operation::Min if compare_signed(source, target).is_lt() => target.copy_from_slice(source),
                Operation::Max if compare_signed(source, target).is_gt() => target.copy_from_slice(source),
                Operation::Min | Operation::Max => {}
                Operation::And => combine_bytes(target, source, |a, b| a & b),
                Operation::Or => combine_bytes(target, source, |a, b| a | b),
                Operation::Xor => combine_bytes(target, source, |a, b| a ^ b),
            }
        }
    }

    /// A column of results for each call, from bytes that start with its `states`.
    pub fn evaluate<'a>(&self, states: impl Iterator<Item = &'a [u8]>) -> Result<Vec<ArrayRef>> {
        let columns = self.codec.decode_columns(states)?;
        let mut results = Vec::with_capacity(self.is_mean.len());
        let mut next = 0;
        for &is_mean in &self.is_mean {
            results.push(if is_mean { mean(&columns[next], &columns[next + 1])? } else { columns[next].clone() });
            next += 1 + usize::from(is_mean);
        }
        Ok(results)
    }
}

fn mean(counts: &dyn Array, sums: &dyn Array) -> Result<ArrayRef> {
    let counts = counts.as_primitive::<UInt64Type>();
    let means: Float64Array = binary(counts, sums.as_primitive::<Float64Type>(), |count, sum| sum / count as f64)?;
    Ok(Arc::new(means))
}

#[inline(always)]
fn combine<const N: usize>(target: &mut [u8], source: &[u8], function: impl Fn([u8; N], [u8; N]) -> [u8; N]) {
    let merged = function(first_bytes(target), first_bytes(source));
    target[..N].copy_from_slice(&merged);
}

#[inline(always)]
fn combine_bytes(target: &mut [u8], source: &[u8], function: impl Fn(u8, u8) -> u8) {
    for (target, &source) in target.iter_mut().zip(source) {
        *target = function(*target, source);
    }
}

/// Compares two little-endian signed numbers of one width.
#[inline]
fn compare_signed(a: &[u8], b: &[u8]) -> Ordering {
    if a.len() == size_of::<i64>() {
        return read_i64(a).cmp(&read_i64(b));
    }
    let top_byte = |number: &[u8]| number[number.len() - 1] as i8;
    top_byte(a).cmp(&top_byte(b)).then_with(|| a.iter().rev().cmp(b.iter().rev()))
}
