//! Which of the rows up to the current one a call depends on.

use arrow::datatypes::DataType;
use datafusion_common::ScalarValue;
use datafusion_expr::{WindowFrameBound, WindowFrameUnits};
use weir_core::{Error, Result};

use crate::frontier::END_OF_TIME;
use crate::over::call::{OverCall, OverFunction};
use crate::over::distance::Distance;

pub(super) enum Extent {
    /// All the rows so far.
    AllRows {
        includes_peers: bool,
    },
    /// A `lag` by no rows.
    CurrentRow,
    /// The row and its peers, which all become final together. Without `includes_peers`, the row alone.
    Peers {
        includes_peers: bool,
    },
    /// The row that is this many back.
    Lag(u64),
    Moving(Lookback),
}

impl Extent {
    pub fn of(call: &OverCall, time_type: &DataType) -> Result<Self> {
        let unsupported = || Error::internal(format!("{} cannot be evaluated in the order of time", call.frame));
        match call.function {
            OverFunction::Rank(_) => return Ok(Self::AllRows { includes_peers: true }),
            OverFunction::Shift { offset: 0, .. } => return Ok(Self::CurrentRow),
            OverFunction::Shift { offset, .. } => return offset.try_into().map(Self::Lag).map_err(|_| unsupported()),
            OverFunction::Nth { .. } | OverFunction::Aggregate(_) => {}
        }
        let start = &call.frame.start_bound;
        let end = &call.frame.end_bound;
        let is_by_rows = call.frame.units == WindowFrameUnits::Rows;
        if start.is_unbounded() && *end == WindowFrameBound::CurrentRow {
            return Ok(Self::AllRows { includes_peers: !is_by_rows });
        }
        if *start == WindowFrameBound::CurrentRow || rows_before(start) == Some(0) {
            return Ok(Self::Peers { includes_peers: !is_by_rows });
        }
        let lookback = if is_by_rows {
            rows_before(start).zip(rows_before(end)).map(|(start, end)| Lookback::Rows { start, end })
        } else {
            let distance = |bound| Distance::of(bound, time_type);
            distance(start).zip(distance(end)).map(|(start, end)| Lookback::Range { start, end })
        };
        lookback.map(Self::Moving).ok_or_else(unsupported)
    }
}

fn rows_before(bound: &WindowFrameBound) -> Option<i64> {
    match bound {
        WindowFrameBound::CurrentRow => Some(0),
        WindowFrameBound::Preceding(ScalarValue::UInt64(Some(rows))) => Some(i64::try_from(*rows).unwrap_or(i64::MAX)),
        _ => None,
    }
}

/// How far before a row its frame starts and ends.
///
/// A row's **position** is its number in its partition for `ROWS`, and its time for `RANGE`. A partition's **clock** is
/// the position of its last row.
pub(super) enum Lookback {
    Rows { start: i64, end: i64 },
    Range { start: Distance, end: Distance },
}

impl Lookback {
    pub fn includes_peers(&self) -> bool {
        matches!(self, Self::Range { .. })
    }

    /// Whether a row enters its own frame.
    pub fn ends_at_current_row(&self) -> bool {
        matches!(self, Self::Rows { end: 0, .. } | Self::Range { end: Distance::Fixed(0), .. })
    }

    /// Moves the `clock` to the next row, or peers, at `time`. Gives the first and the last position in their frame.
    #[inline]
    pub fn advance(&self, clock: &mut i64, time: i64) -> (i64, i64) {
        match self {
            Self::Rows { start, end } => {
                *clock += 1;
                (*clock - start, *clock - end)
            }
            Self::Range { start, end } => {
                *clock = time;
                (start.before(time), end.before(time))
            }
        }
    }

    /// The time after which no frame has any row of a partition with this `clock`.
    pub fn expiry(&self, clock: i64) -> i64 {
        match self {
            Self::Rows { .. } => END_OF_TIME,
            Self::Range { start, .. } => clock.saturating_add(start.longest()),
        }
    }
}
