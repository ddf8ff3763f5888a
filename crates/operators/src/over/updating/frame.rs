//! The frame of a call, in terms of encoded sort keys.

use std::ops::Range;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion_common::ScalarValue;
use datafusion_expr::{WindowFrameBound, WindowFrameUnits};

use super::stretches::{Stretch, Stretches};
use crate::over::call::{OverCall, OverFunction};
use crate::over::distance::Distance;

#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub start: Edge,
    pub end: Edge,
}

/// Where a frame starts or ends. An offset is negative if that is before the current row.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Edge {
    Unbounded,
    Rows(i64),
    /// The first or the last of the current row's peers.
    Peers,
    /// It is not zero.
    Range(Offset),
}

impl Frame {
    /// `None` for `GROUPS`, and for a `RANGE` that is not of a fixed length.
    pub fn of(call: &OverCall, order_types: &[DataType]) -> Option<Self> {
        let (start, end) = match call.function {
            OverFunction::Rank(_) => (Edge::Unbounded, Edge::Rows(0)),
            OverFunction::Shift { offset: 0, .. } => (Edge::Rows(0), Edge::Rows(0)),
            OverFunction::Shift { offset: 1.., .. } => (Edge::Unbounded, Edge::Rows(-1)),
            OverFunction::Shift { .. } => (Edge::Rows(1), Edge::Unbounded),
            OverFunction::Nth { .. } | OverFunction::Aggregate(_) => {
                let edge = |bound| Edge::of(bound, call.frame.units, order_types);
                (edge(&call.frame.start_bound)?, edge(&call.frame.end_bound)?)
            }
        };
        Some(Self { start, end })
    }

    /// The frame of each row that is to be evaluated. None goes beyond its stretch.
    pub fn of_each(self, stretches: &Stretches) -> Vec<Range<usize>> {
        let mut frames = Vec::with_capacity(stretches.rows.len());
        for stretch in &stretches.all {
            let mut start = if self.start == Edge::Unbounded { stretch.rows.start } else { 0 };
            let mut end = if self.end == Edge::Unbounded { stretch.rows.end } else { 0 };
            for row in stretch.evaluated.clone() {
                self.start.advance(&mut start, row, false, stretch, stretches);
                self.end.advance(&mut end, row, true, stretch, stretches);
                frames.push(start..end.max(start));
            }
        }
        frames
    }
}

impl Edge {
    fn of(bound: &WindowFrameBound, units: WindowFrameUnits, order_types: &[DataType]) -> Option<Self> {
        let (distance, sign) = match (bound, units) {
            _ if bound.is_unbounded() => return Some(Self::Unbounded),
            (WindowFrameBound::CurrentRow, WindowFrameUnits::Rows) => return Some(Self::Rows(0)),
            (WindowFrameBound::CurrentRow, _) => return Some(Self::Peers),
            (WindowFrameBound::Preceding(distance), _) => (distance, -1),
            (WindowFrameBound::Following(distance), _) => (distance, 1),
        };
        match (units, distance, order_types) {
            (WindowFrameUnits::Rows, ScalarValue::UInt64(Some(rows)), _) => {
                Some(Self::Rows(i64::from(sign) * i64::try_from(*rows).unwrap_or(i64::MAX)))
            }
            (WindowFrameUnits::Range, _, [order_type]) => {
                let offset = Offset::of(distance, sign, order_type)?;
                Some(if offset.is_forwards() || offset.is_backwards() { Self::Range(offset) } else { Self::Peers })
            }
            _ => None,
        }
    }

    /// Moves `index` on to the first row of the frame of `row`, or if this edge `is_end`, to the row after its last.
    #[inline]
    fn advance(self, index: &mut usize, row: usize, is_end: bool, stretch: &Stretch, stretches: &Stretches) {
        let Range { start, end } = stretch.rows;
        let mut pass_while = |is_passed: &dyn Fn(&[u8]) -> bool| {
            *index = start.max(*index);
            while *index < end && is_passed(stretches.sort_key(*index)) {
                *index += 1;
            }
        };
        match self {
            Self::Unbounded => {}
            Self::Rows(offset) => *index = stretch.row_at(row + usize::from(is_end), offset),
            Self::Peers => {
                let own = stretches.sort_key(row);
                pass_while(&|other| if is_end { other <= own } else { other < own });
            }
            Self::Range(offset) => {
                let edge = offset.edge(stretches.sort_key(row));
                pass_while(&|other| {
                    if is_end { offset.position(other) <= edge } else { offset.position(other) < edge }
                });
            }
        }
    }
}

/// A signed distance along the order, which then has one column of a fixed width.
///
/// A row's **position** is its value there, as a number that ascends with the order even if the values descend.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Offset {
    /// For integers, decimals, dates and times, in their smallest unit.
    Integer(i128),
    Double(f64),
}

/// The first byte of an encoded value that is NULL.
const NULL_FIRST: u8 = 0;
const NULL_LAST: u8 = 255;

impl Offset {
    fn of(distance: &ScalarValue, sign: i8, order_type: &DataType) -> Option<Self> {
        let units = match (distance, order_type) {
            (ScalarValue::IntervalMonthDayNano(Some(interval)), DataType::Timestamp(TimeUnit::Microsecond, _)) => {
                let Distance::Fixed(micros) = Distance::of_interval(*interval, order_type)? else { return None };
                micros.into()
            }
            (ScalarValue::IntervalMonthDayNano(Some(interval)), DataType::Date32) => {
                (interval.months == 0 && interval.nanoseconds == 0).then_some(interval.days.into())?
            }
            _ if distance.data_type() != *order_type => return None,
            (ScalarValue::Float64(Some(distance)), _) => {
                return distance.is_finite().then_some(Self::Double(f64::from(sign) * distance));
            }
            (ScalarValue::Decimal128(Some(units), ..), _) => *units,
            _ if order_type.is_integer() => i64::try_from(distance.cast_to(&DataType::Int64).ok()?).ok()?.into(),
            _ => return None,
        };
        Some(Self::Integer(i128::from(sign) * units))
    }

    pub fn is_forwards(self) -> bool {
        match self {
            Self::Integer(offset) => offset > 0,
            Self::Double(offset) => offset > 0.0,
        }
    }

    pub fn is_backwards(self) -> bool {
        match self {
            Self::Integer(offset) => offset < 0,
            Self::Double(offset) => offset < 0.0,
        }
    }

    /// Whether the row `to` is no further than this from the row `from`. Both are sort keys.
    #[inline]
    pub fn reaches(self, from: &[u8], to: &[u8]) -> bool {
        let edge = self.edge(from);
        if self.is_forwards() { self.position(to) <= edge } else { self.position(to) >= edge }
    }

    /// Whether this far from any row between two `rows` may be between two `others`. All are sort keys.
    pub fn sweeps(self, rows: [&[u8]; 2], others: [&[u8]; 2]) -> bool {
        self.edge(rows[0]) <= self.position(others[1]) && self.position(others[0]) <= self.edge(rows[1])
    }

    /// That of a double is its sign with the bits of its magnitude. Only a NULL has the least or the greatest number.
    #[inline]
    fn position(self, sort_key: &[u8]) -> i128 {
        let value = match sort_key {
            [] | [NULL_FIRST, ..] => return i128::MIN,
            [NULL_LAST, ..] => return i128::MAX,
            [_, value @ ..] => value,
        };
        let unsigned = value.iter().fold(0_u128, |number, &byte| number << u8::BITS | u128::from(byte));
        let signed = unsigned.wrapping_sub(1 << (8 * value.len() - 1)) as i128;
        match self {
            Self::Integer(_) => signed,
            Self::Double(_) => signed + i128::from(signed < 0),
        }
    }

    /// The position that is this far from a row. From a NULL or a NaN, that is its own.
    #[inline]
    fn edge(self, sort_key: &[u8]) -> i128 {
        let position = self.position(sort_key);
        match self {
            _ if position == i128::MIN || position == i128::MAX => position,
            Self::Integer(offset) => position.saturating_add(offset).clamp(i128::MIN + 1, i128::MAX - 1),
            Self::Double(offset) => {
                let edge = f64::from_bits(position.unsigned_abs() as u64).copysign(position as f64) + offset;
                let magnitude = i128::from(edge.abs().to_bits());
                match edge {
                    _ if edge.is_nan() => position,
                    ..0.0 => -magnitude,
                    _ => magnitude,
                }
            }
        }
    }
}
