//! A kernel's arguments, read row by row, and its result, built row by row.

use std::borrow::Cow;
use std::sync::Arc;

use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::array::*;
use datafusion::arrow::buffer::{NullBuffer, ScalarBuffer};
use datafusion::arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::logical_expr::ColumnarValue;

use crate::Result;
use crate::sql::function::safeguard::Allowance;

pub struct Args<'a> {
    /// Each argument, and the mask that turns a row into its index: 0 for a constant.
    values: Vec<(ArrayRef, usize)>,
    pub rows: usize,
    pub returns: &'a DataType,
    pub zone: Tz,
    pub lenient: bool,
    pub now: i64,
    /// The memory budget, for a result that can be far larger than the arguments.
    pub allowance: Allowance,
}

impl<'a> Args<'a> {
    pub fn new(
        values: &[ColumnarValue],
        rows: usize,
        returns: &'a DataType,
        zone: &str,
        lenient: bool,
        allowance: Allowance,
    ) -> Result<Self> {
        let value = |value: &ColumnarValue| {
            let (mut array, mask) = match value {
                ColumnarValue::Array(array) => (array.clone(), usize::MAX),
                ColumnarValue::Scalar(constant) => (constant.to_array()?, 0),
            };
            if array.data_type().is_string() {
                array = datafusion::arrow::compute::cast(&array, &DataType::Utf8View)?;
            }
            Ok((array, mask))
        };
        let values = values.iter().map(value).collect::<Result<_>>()?;
        Ok(Self { values, rows, returns, zone: zone.parse()?, lenient, now: crate::types::now(), allowance })
    }

    /// The arguments of a kernel that takes `array` alone, and gives `returns`.
    pub fn of<'b>(&self, array: ArrayRef, returns: &'b DataType) -> Args<'b> {
        Args {
            rows: array.len(),
            values: vec![(array, usize::MAX)],
            returns,
            zone: self.zone,
            lenient: self.lenient,
            now: self.now,
            allowance: self.allowance.clone(),
        }
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// The argument's values, and whether it is one constant for all rows.
    pub fn array(&self, at: usize) -> (&ArrayRef, bool) {
        (&self.values[at].0, self.values[at].1 == 0)
    }

    pub fn text<'s>(&'s self, at: usize) -> impl Fn(usize) -> &'s str {
        let array = self.values[at].0.as_string_view();
        let mask = self.values[at].1;
        move |row| array.value(row & mask)
    }

    pub fn bytes<'s>(&'s self, at: usize) -> impl Fn(usize) -> &'s [u8] {
        let array = self.values[at].0.as_binary::<i32>();
        let mask = self.values[at].1;
        move |row| array.value(row & mask)
    }

    pub fn list(&self, at: usize) -> impl Fn(usize) -> ArrayRef {
        let array = self.values[at].0.as_list::<i32>();
        let mask = self.values[at].1;
        move |row| array.value(row & mask)
    }

    /// A number, date or time, as the native type that holds it.
    pub fn native<T: ArrowNativeType>(&self, at: usize) -> impl Fn(usize) -> T + use<T> {
        let data = self.values[at].0.to_data();
        let mask = self.values[at].1;
        let values = ScalarBuffer::<T>::new(data.buffers()[0].clone(), data.offset(), data.len());
        move |row| values[row & mask]
    }

    /// A text argument that is costly to parse, such as a zone. It is parsed again only when it changes.
    pub fn prepared<T>(
        &self,
        at: usize,
        prepare: impl Fn(&str) -> Result<T>,
    ) -> impl FnMut(usize) -> Result<std::rc::Rc<T>> {
        let text = self.text(at);
        let mut last = None::<(&str, std::rc::Rc<T>)>;
        move |row| match &last {
            Some((known, prepared)) if *known == text(row) => Ok(prepared.clone()),
            _ => Ok(last.insert((text(row), prepare(text(row))?.into())).1.clone()),
        }
    }

    /// Builds the result by calling `each` for every row. A row with a NULL argument gives NULL.
    pub fn map<T: Output>(&self, mut each: impl FnMut(usize) -> Result<Option<T>>) -> Result<ArrayRef> {
        let mut nulls = None;
        for (array, mask) in &self.values {
            match array.logical_nulls().filter(|nulls| nulls.null_count() > 0) {
                Some(_) if *mask == 0 => return Ok(new_null_array(self.returns, self.rows)),
                own => nulls = NullBuffer::union(nulls.as_ref(), own.as_ref()),
            }
        }
        let mut failure = None;
        let value = |row| {
            if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) || failure.is_some() {
                None
            } else {
                each(row).unwrap_or_else(|error| {
                    failure = (!self.lenient).then_some(error);
                    None
                })
            }
        };
        let array = T::collect((0..self.rows).map(value));
        failure.map_or_else(|| relabel(&array, self.returns), Err)
    }
}

/// The same bits under another type of the same layout.
pub fn relabel(array: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    Ok(match data_type {
        _ if array.data_type() == data_type => array.clone(),
        DataType::Null => new_null_array(data_type, array.len()),
        _ => make_array(array.to_data().into_builder().data_type(data_type.clone()).build()?),
    })
}

/// A value that a kernel can give for a row.
pub trait Output: Sized {
    fn collect(values: impl ExactSizeIterator<Item = Option<Self>>) -> ArrayRef;
}

macro_rules! outputs {
    ($($value:ty => $array:ty),* $(,)?) => { $(
        impl Output for $value {
            fn collect(values: impl ExactSizeIterator<Item = Option<Self>>) -> ArrayRef {
                Arc::new(values.collect::<$array>())
            }
        }
    )* };
}

outputs! {
    bool => BooleanArray, i8 => Int8Array, i16 => Int16Array, i32 => Int32Array, i64 => Int64Array,
    i128 => Decimal128Array, f32 => Float32Array, f64 => Float64Array, Vec<u8> => BinaryArray,
    datafusion::arrow::datatypes::IntervalMonthDayNano => IntervalMonthDayNanoArray,
    &str => StringViewArray, String => StringViewArray, Cow<'_, str> => StringViewArray,
}

impl<S: AsRef<str>> Output for Vec<Option<S>> {
    fn collect(values: impl ExactSizeIterator<Item = Option<Self>>) -> ArrayRef {
        let mut lists = ListBuilder::new(StringViewBuilder::new());
        lists.extend(values);
        Arc::new(lists.finish())
    }
}

/// Dates.
impl Output for Vec<i32> {
    fn collect(values: impl ExactSizeIterator<Item = Option<Self>>) -> ArrayRef {
        let mut lists = ListBuilder::new(Date32Builder::new());
        lists.extend(values.map(|days| Some(days?.into_iter().map(Some))));
        Arc::new(lists.finish())
    }
}
