//! What the passing of time promises about a column.

use std::collections::BTreeMap;

use super::{Edge, Window};
use weir_core::types::SECOND;

/// How far time has come, as of a micro-batch.
#[derive(Clone, Debug)]
pub struct Time {
    /// The watermark of the stream that each branch reads. `i64::MIN` until it has one.
    pub watermarks: Vec<i64>,
    /// No row to come has an earlier `_arrived`.
    pub arrival: i64,
    /// Whether this is the last micro-batch, in which everything is final.
    pub ended: bool,
    /// The frontiers that the session operators have given in this micro-batch, by their ids.
    pub(crate) sessions: BTreeMap<usize, SessionFrontiers>,
}

/// No session that is still to be given starts before `start`, or ends before `end`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SessionFrontiers {
    pub start: i64,
    pub end: i64,
}

impl Time {
    pub fn new(watermarks: Vec<i64>, arrival: i64, ended: bool) -> Self {
        Self { watermarks, arrival, ended, sessions: BTreeMap::new() }
    }
}

/// A value below which a column of times has no more changes to come.
#[derive(Clone, Debug)]
pub enum Frontier {
    /// The event time of a branch. It holds once the branch sets late rows aside.
    Event(usize),
    Arrival,
    /// An edge of the windows that a time is in.
    Window(Box<Frontier>, Window, Edge),
    /// The end of the window that a time starts.
    EndOf(Box<Frontier>, Window),
    Shifted(Box<Frontier>, i64),
    Least(Vec<Frontier>),
    /// The same bound, on a column that may also be NULL at any time.
    OrNull(Box<Frontier>),
    /// An edge of the sessions that the operator with this `id` gives. That steps before any that reads this.
    Session {
        id: usize,
        edge: Edge,
        gap: i64,
    },
}

impl Frontier {
    pub fn at(&self, time: &Time) -> i64 {
        let within = |inner: &Self, change: &dyn Fn(i64) -> i64| match inner.at(time) {
            limit @ (i64::MIN | i64::MAX) => limit,
            value => change(value),
        };
        match self {
            _ if time.ended => i64::MAX,
            Self::Event(branch) => time.watermarks[*branch],
            Self::Arrival => time.arrival,
            Self::Window(inner, window, Edge::Start) => within(inner, &|value| window.around(value).0),
            Self::Window(inner, window, Edge::End) => within(inner, &|value| window.around(value).1),
            Self::EndOf(inner, window) => within(inner, &|value| window.end_of(value)),
            Self::Shifted(inner, by) => within(inner, &|value| value.saturating_add(*by)),
            Self::Least(all) => all.iter().map(|bound| bound.at(time)).min().unwrap_or(i64::MAX),
            Self::OrNull(inner) => inner.at(time),
            Self::Session { id, edge: Edge::Start, .. } => time.sessions.get(id).map_or(i64::MIN, |it| it.start),
            Self::Session { id, edge: Edge::End, .. } => time.sessions.get(id).map_or(i64::MIN, |it| it.end),
        }
    }

    /// Where `bound` stands. With none, nothing is final until the end.
    pub fn frontier(bound: Option<&Self>, time: &Time) -> i64 {
        bound.map_or(if time.ended { i64::MAX } else { i64::MIN }, |bound| bound.at(time))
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

/// A column whose rows are final once time has passed them.
#[derive(Clone, Debug)]
pub struct TimeColumn {
    pub column: usize,
    pub bound: Frontier,
}

impl TimeColumn {
    pub fn frontier(closing: &Option<Self>, time: &Time) -> i64 {
        Frontier::frontier(closing.as_ref().map(|closing| &closing.bound), time)
    }
}
