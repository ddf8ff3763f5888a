//! Frontiers: what the watermarks promise about a column of times.

use std::collections::BTreeMap;

use weir_core::types::SECOND;
use weir_core::window::{Edge, Window};

/// The frontier while no row is final.
pub(crate) const START_OF_TIME: i64 = i64::MIN;

/// The frontier once the input has ended, when every row is final. A timer that is set for this fires only then.
pub(crate) const END_OF_TIME: i64 = i64::MAX;

/// The frontier of a stream that has ended while its job goes on. Every time is before it, and more micro-batches follow.
const AFTER_ALL_TIMES: i64 = END_OF_TIME - 1;

/// How far time has come, as of a micro-batch.
#[derive(Clone, Debug)]
pub struct Time {
    /// The watermark of the stream that each source of the query reads. `i64::MIN` until the stream has one.
    pub watermarks: Vec<i64>,
    /// No row to come has an earlier `_arrived`.
    pub arrival: i64,
    /// Whether this is the last micro-batch, in which everything is final.
    pub ended: bool,
    /// The frontiers that the session operators have given in this micro-batch, by their ids.
    pub(crate) sessions: BTreeMap<usize, SessionFrontiers>,
}

/// No session that is still to be emitted starts before `start`, or ends before `end`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SessionFrontiers {
    pub start: i64,
    pub end: i64,
}

impl SessionFrontiers {
    /// The frontiers of the sessions of both.
    pub fn least(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.min(other.end) }
    }
}

impl Time {
    /// The time at the start of a micro-batch.
    pub fn new(watermarks: Vec<i64>, arrival: i64, ended: bool) -> Self {
        Self { watermarks, arrival, ended, sessions: BTreeMap::new() }
    }

    /// The time for rows of this micro-batch that more are to follow. No frontier has passed anything at it.
    pub fn held_back(&self) -> Self {
        Self::new(vec![START_OF_TIME; self.watermarks.len()], START_OF_TIME, false)
    }

    /// A time on the way to this one, at which no watermark has passed `cap`.
    pub(crate) fn capped(&self, cap: i64) -> Self {
        let capped = |time: i64| if self.ended { cap } else { time.min(cap) };
        let of_sessions = |(&id, frontiers): (&usize, &SessionFrontiers)| {
            (id, SessionFrontiers { start: capped(frontiers.start), end: capped(frontiers.end) })
        };
        Self {
            watermarks: self.watermarks.iter().copied().map(capped).collect(),
            arrival: capped(self.arrival),
            ended: false,
            sessions: self.sessions.iter().map(of_sessions).collect(),
        }
    }

    /// The value of `frontier`. With none, nothing is final until the input ends.
    pub(crate) fn frontier(&self, frontier: Option<&Frontier>) -> i64 {
        match frontier {
            Some(frontier) => frontier.at(self),
            None if self.ended => END_OF_TIME,
            None => START_OF_TIME,
        }
    }
}

/// A formula for the value below which a column of times has no more changes to come.
#[derive(Clone, Debug)]
pub enum Frontier {
    /// The watermark of the source with this index. It holds because that source sets late rows aside.
    Event(usize),
    /// The frontier of `_arrived`.
    Arrival,
    /// For an edge of the windows that another column's times are in.
    Window(Box<Frontier>, Window, Edge),
    /// For the ends of the windows whose starts another column holds.
    EndOf(Box<Frontier>, Window),
    /// For another column plus this many microseconds.
    Shifted(Box<Frontier>, i64),
    /// For a column whose values may come from any of several others.
    Least(Vec<Frontier>),
    /// The same frontier, for a column that may also be NULL at any time.
    OrNull(Box<Frontier>),
    /// For an edge of sessions. Their operator runs before any that reads this.
    Session {
        /// The id of the [`SessionAggregate`](crate::SessionAggregate).
        id: usize,
        /// The edge that the column holds.
        edge: Edge,
        /// The gap of the sessions, in microseconds.
        gap: i64,
    },
}

impl Frontier {
    /// The value at `time`. It is `i64::MIN` while no row is final, and `i64::MAX` once the input has ended.
    pub fn at(&self, time: &Time) -> i64 {
        if time.ended {
            return END_OF_TIME;
        }
        match self {
            Self::Event(source) => time.watermarks[*source].min(AFTER_ALL_TIMES),
            Self::Arrival => time.arrival,
            Self::Window(inner, window, Edge::Start) => map_finite(inner.at(time), |value| window.around(value).0),
            Self::Window(inner, window, Edge::End) => map_finite(inner.at(time), |value| window.around(value).1),
            Self::EndOf(inner, window) => map_finite(inner.at(time), |value| window.end_of(value)),
            Self::Shifted(inner, micros) => map_finite(inner.at(time), |value| value.saturating_add(*micros)),
            Self::Least(all) => all.iter().map(|frontier| frontier.at(time)).min().unwrap_or(AFTER_ALL_TIMES),
            Self::OrNull(inner) => inner.at(time),
            Self::Session { id, edge, .. } => match (time.sessions.get(id), edge) {
                (Some(frontiers), Edge::Start) => frontiers.start,
                (Some(frontiers), Edge::End) => frontiers.end,
                (None, _) => START_OF_TIME,
            },
        }
    }

    /// How far apart the windows are whose edges the column holds. `None` if it holds plain times.
    pub fn window_step(&self) -> Option<i64> {
        match self {
            Self::Event(_) | Self::Arrival => None,
            Self::Window(_, window, _) | Self::EndOf(_, window) => Some(window.slide),
            Self::Shifted(inner, _) | Self::OrNull(inner) => inner.window_step(),
            Self::Least(all) => all.iter().map(Self::window_step).min().flatten(),
            Self::Session { gap, .. } => Some(*gap),
        }
    }

    /// Whether the column may hold NULLs, which no frontier passes.
    pub fn may_be_null(&self) -> bool {
        match self {
            Self::OrNull(_) => true,
            Self::Event(_) | Self::Arrival | Self::Session { .. } => false,
            Self::Window(inner, ..) | Self::EndOf(inner, _) | Self::Shifted(inner, _) => inner.may_be_null(),
            Self::Least(all) => all.iter().any(Self::may_be_null),
        }
    }

    /// Roughly how far apart the column's values are.
    pub fn grain(&self) -> i64 {
        self.window_step().unwrap_or(SECOND)
    }
}

/// Applies `function` to a frontier, unless that is before or after all times.
fn map_finite(frontier: i64, function: impl Fn(i64) -> i64) -> i64 {
    match frontier {
        START_OF_TIME | AFTER_ALL_TIMES => frontier,
        _ => function(frontier).min(AFTER_ALL_TIMES),
    }
}

/// A column of times with its frontier. A row is final once its time is below that.
#[derive(Clone, Debug)]
pub struct TimeColumn {
    /// The index of the column.
    pub column: usize,
    /// The value below which the column has no more changes to come.
    pub frontier: Frontier,
}
