//! The state of the calls that a retraction is subtracted from. That of some rows has the same form as that of a group.
//!
//! ```text
//! rows: i64 | for each call: the rows that it took: i64, and its integer sum, if any | the exact sums of all the calls
//! ```
//!
//! Integers are little-endian.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, PrimitiveArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{
    ArrowNativeTypeOp, ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Float64Type, Int64Type, i256,
};
use weir_core::Result;

use super::exact_sum::{ExactSum, STORED_ZERO, StoredSum};
use super::formula::{Formula, Moments, Term};
use super::selection::Selection;
use crate::aggregate::byte_list::{ByteList, first_bytes, read_i64};
use crate::aggregate::emitted::TouchedGroups;
use crate::state::{RowsByKey, StateTable};
use crate::value_reader::ValueReader;

const COUNT_BYTES: usize = size_of::<i64>();

struct SummedCall {
    formula: Formula,
    selection: Selection,
    result_type: DataType,
    /// Where its count is. Its integer sum follows.
    offset: usize,
}

/// Makes, adds and evaluates the states of some calls.
pub struct Sums {
    calls: Vec<SummedCall>,
    /// Where each count and each integer sum is. The exact sums follow the last.
    integers: Vec<Range<usize>>,
    integer_bytes: usize,
    exact_sum_count: usize,
    of_no_rows: Vec<u8>,
}

impl Default for Sums {
    fn default() -> Self {
        let integers = Vec::from_iter(Some(0..COUNT_BYTES));
        let of_no_rows = vec![0; COUNT_BYTES];
        Self { calls: Vec::new(), integers, integer_bytes: COUNT_BYTES, exact_sum_count: 0, of_no_rows }
    }
}

impl Sums {
    /// Adds a call, and gives its index.
    pub fn push(&mut self, formula: Formula, selection: Selection, result_type: DataType) -> usize {
        self.calls.push(SummedCall { formula, selection, result_type, offset: self.integer_bytes });
        for width in [COUNT_BYTES, formula.integer_bytes()] {
            self.integers.push(self.integer_bytes..self.integer_bytes + width);
            self.integer_bytes += width;
        }
        self.exact_sum_count += formula.terms().len();
        self.of_no_rows = [vec![0; self.integer_bytes], STORED_ZERO.repeat(self.exact_sum_count)].concat();
        self.calls.len() - 1
    }

    /// The state of each of the `groups` of the rows of `columns`.
    pub fn states_of(&self, columns: &[ArrayRef], groups: &RowsByKey) -> ByteList {
        let group_count = groups.starts.len() - 1;
        let passing: Vec<Option<NullBuffer>> = self.calls.iter().map(|call| call.selection.passing(columns)).collect();
        let mut states = ByteList::with_capacity(group_count, group_count * self.of_no_rows.len());
        let mut sum = ExactSum::default();
        let mut exact_sums = Vec::new();
        let mut selected = Vec::new();
        for group in 0..group_count {
            states.push(&(groups.of(group).len() as i64).to_le_bytes());
            exact_sums.clear();
            for (call, passing) in self.calls.iter().zip(&passing) {
                let rows = Selection::among(groups.of(group), passing.as_ref(), &mut selected);
                let argument = |index: usize| &columns[call.selection.columns[index]];
                states.extend_last(&(rows.len() as i64).to_le_bytes());
                match call.formula {
                    Formula::Count => {}
                    Formula::IntegerSum(_) => append_integer_sum(argument(0), rows, &mut states),
                    Formula::All | Formula::Any => {
                        let values = argument(0).as_boolean();
                        let true_count = rows.iter().filter(|&&row| values.value(row as usize)).count();
                        states.extend_last(&(true_count as i64).to_le_bytes());
                    }
                    Formula::Floating(terms, _) => {
                        let values = |index: usize| {
                            let values = argument(index).as_primitive::<Float64Type>().values();
                            rows.iter().map(|&row| values[row as usize])
                        };
                        for &term in terms {
                            match term {
                                Term::Value(x) => values(x).for_each(|x| sum.add(x)),
                                Term::Product(x, y) => {
                                    values(x).zip(values(y)).for_each(|(x, y)| sum.add_product(x, y))
                                }
                            }
                            sum.take(&mut exact_sums);
                        }
                    }
                }
            }
            states.extend_last(&exact_sums);
        }
        states
    }

    /// Adds to the entry of each of the `groups` the states that `changes_of` gives for its index, each with a sign of
    /// 1 or -1. An entry that is left with no rows is removed.
    pub fn add<'a, Signed: Iterator<Item = (&'a [u8], i64)>>(
        &self,
        groups: &TouchedGroups,
        table: &mut StateTable,
        changes_of: impl Fn(usize) -> Signed,
    ) -> Result<()> {
        let mut sum = ExactSum::default();
        let mut exact_sums = Vec::new();
        table.for_each_entry(&groups.keys, &self.of_no_rows, |table, group, mut entry| {
            for (change, sign) in changes_of(group) {
                let state = table.value_mut(entry);
                for range in &self.integers {
                    add_integer(&mut state[range.clone()], &change[range.clone()], sign);
                }
                if self.exact_sum_count == 0 {
                    continue;
                }
                let stored = self.integer_bytes..state.len();
                let mut old = ValueReader::new(&state[stored.clone()]);
                let mut added = ValueReader::new(&change[self.integer_bytes..]);
                exact_sums.clear();
                for _ in 0..self.exact_sum_count {
                    sum.add_stored(StoredSum::read(&mut old)?, 1);
                    sum.add_stored(StoredSum::read(&mut added)?, sign);
                    sum.take(&mut exact_sums);
                }
                table.splice(&mut entry, stored, exact_sums.len())?.copy_from_slice(&exact_sums);
            }
            if read_i64(table.value(entry)) <= 0 {
                return table.remove(entry);
            }
            groups.set_timer(table, group, entry);
            Ok(())
        })
    }

    /// A column for each call, with the results of some `states`. A group with no rows has none.
    pub fn evaluate(&self, states: &[Option<&[u8]>]) -> Result<Vec<ArrayRef>> {
        let states: Vec<&[u8]> = states.iter().map(|state| state.unwrap_or(&self.of_no_rows)).collect();
        let mut exact_sums: Vec<_> = states.iter().map(|it| ValueReader::new(&it[self.integer_bytes..])).collect();
        let mut sum = ExactSum::default();
        let mut columns: Vec<ArrayRef> = Vec::new();
        for call in &self.calls {
            let counts = states.iter().map(|state| read_i64(&state[call.offset..]));
            let integers = states.iter().map(|state| &state[call.offset + COUNT_BYTES..]);
            let sums = counts.clone().zip(integers).map(|(count, sum)| (count > 0).then_some((count, sum)));
            let truths = |test: fn(i64, i64) -> bool| {
                BooleanArray::from_iter(sums.clone().map(|sum| sum.map(|(count, sum)| test(read_i64(sum), count))))
            };
            columns.push(match call.formula {
                Formula::Count => Arc::new(Int64Array::from_iter_values(counts)),
                Formula::IntegerSum(_) => integer_column(sums.map(|sum| Some(sum?.1)), &call.result_type),
                Formula::All => Arc::new(truths(|true_count, count| true_count == count)),
                Formula::Any => Arc::new(truths(|true_count, _| true_count > 0)),
                Formula::Floating(terms, finish) => {
                    let result = |(count, reader): (i64, &mut ValueReader)| {
                        let moments = read_moments(count, terms, reader, &mut sum)?;
                        Ok(finish(&moments).filter(|_| count > 0))
                    };
                    Arc::new(counts.zip(&mut exact_sums).map(result).collect::<Result<Float64Array>>()?)
                }
            });
        }
        Ok(columns)
    }
}

/// Reads the sums of the `terms` of `count` rows. `scratch` must be zero.
fn read_moments(count: i64, terms: &[Term], reader: &mut ValueReader, scratch: &mut ExactSum) -> Result<Moments> {
    let mut moments = Moments { count: count as f64, ..Moments::default() };
    let mut sums = [StoredSum::ZERO; 2];
    for &term in terms {
        let sum = StoredSum::read(reader)?;
        match term {
            Term::Value(x) => {
                sums[x] = sum;
                moments.sums[x] = sum.value();
            }
            Term::Product(x, y) => {
                moments.co_moments[x][y] = scratch.co_moment(count as u64, [sums[x], sums[y]], sum)?
            }
        }
    }
    Ok(moments)
}

/// Adds `source` to `target`, or subtracts it if `sign` is -1. Their width is a multiple of eight bytes.
#[inline]
fn add_integer(target: &mut [u8], source: &[u8], sign: i64) {
    // To subtract is to add the complement and one.
    let inverted = if sign < 0 { u64::MAX } else { 0 };
    let mut carry = u128::from(sign < 0);
    for (target, source) in target.as_chunks_mut().0.iter_mut().zip(source.as_chunks().0) {
        carry += u128::from(u64::from_le_bytes(*target)) + u128::from(u64::from_le_bytes(*source) ^ inverted);
        *target = (carry as u64).to_le_bytes();
        carry >>= u64::BITS;
    }
}

#[inline]
fn append_integer_sum(values: &ArrayRef, rows: &[u32], out: &mut ByteList) {
    fn sum<T: ArrowPrimitiveType>(values: &ArrayRef, rows: &[u32]) -> T::Native {
        let values = values.as_primitive::<T>().values();
        rows.iter().fold(T::Native::ZERO, |sum, &row| sum.add_wrapping(values[row as usize]))
    }
    match values.data_type() {
        DataType::Int64 => out.extend_last(&sum::<Int64Type>(values, rows).to_le_bytes()),
        DataType::Decimal128(..) => out.extend_last(&sum::<Decimal128Type>(values, rows).to_le_bytes()),
        _ => out.extend_last(&sum::<Decimal256Type>(values, rows).to_le_bytes()),
    }
}

/// A column of the integers that some bytes start with.
fn integer_column<'a>(sums: impl Iterator<Item = Option<&'a [u8]>>, data_type: &DataType) -> ArrayRef {
    fn column<'a, T: ArrowPrimitiveType, const BYTES: usize>(
        sums: impl Iterator<Item = Option<&'a [u8]>>,
        read: fn([u8; BYTES]) -> T::Native,
        data_type: &DataType,
    ) -> ArrayRef {
        let sums: PrimitiveArray<T> = sums.map(|sum| sum.map(|sum| read(first_bytes(sum)))).collect();
        Arc::new(sums.with_data_type(data_type.clone()))
    }
    match data_type {
        DataType::Int64 => column::<Int64Type, 8>(sums, i64::from_le_bytes, data_type),
        DataType::Decimal128(..) => column::<Decimal128Type, 16>(sums, i128::from_le_bytes, data_type),
        _ => column::<Decimal256Type, 32>(sums, i256::from_le_bytes, data_type),
    }
}
