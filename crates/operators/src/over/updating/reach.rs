//! Which rows a change affects, and which further rows it takes to evaluate those.

use super::frame::{Edge, Offset};
use super::{Call, Evaluation};
use crate::over::call::OverFunction;

/// How far from a row the calls look, in one direction. A row is within it if any of its parts says so.
#[derive(Clone, Default)]
struct Reach {
    is_unbounded: bool,
    rows: u64,
    has_peers: bool,
    range: Option<Offset>,
    /// For each shift that ignores NULLs, how many rows with a value.
    values: Vec<u64>,
}

/// The reach of all calls together.
#[derive(Clone, Default)]
pub(super) struct Reaches {
    back: Reach,
    /// The same, less what only [wide](super::summaries) calls need.
    near_back: Reach,
    ahead: Reach,
    /// Whether some call is running. All later rows then depend on a row, but each needs only the state before it.
    has_running: bool,
}

impl Reaches {
    pub fn of(calls: &[Call]) -> Self {
        let all = Self::of_each(calls.iter());
        let narrow = Self::of_each(calls.iter().filter(|call| call.evaluation != Evaluation::WideFold));
        Self { near_back: Reach { has_peers: all.back.has_peers, ..narrow.back }, ..all }
    }

    fn of_each<'a>(calls: impl Iterator<Item = &'a Call>) -> Self {
        let mut reaches = Self::default();
        for call in calls {
            if let OverFunction::Shift { offset, .. } = call.typed.call.function {
                if call.counts_values() {
                    reaches.back.values.push(offset.max(0).unsigned_abs());
                    reaches.ahead.values.push(offset.min(0).unsigned_abs());
                } else {
                    reaches.include(Edge::Rows(offset.saturating_neg()));
                }
                continue;
            }
            let is_running = call.evaluation.is_running();
            reaches.has_running |= is_running;
            reaches.back.is_unbounded |= call.frame.start == Edge::Unbounded && !is_running;
            reaches.ahead.is_unbounded |= call.frame.end == Edge::Unbounded;
            reaches.include(call.frame.start);
            reaches.include(call.frame.end);
        }
        reaches
    }

    /// Those by which every change affects the whole partition.
    pub fn unbounded() -> Self {
        let reach = Reach { is_unbounded: true, ..Reach::default() };
        Self { back: reach.clone(), near_back: reach.clone(), ahead: reach, has_running: false }
    }

    /// Whether the frames of a row reach back to an `earlier` one, given their sort keys and how many rows are between.
    #[inline]
    pub fn looks_back(&self, row: &[u8], earlier: &[u8], rows_between: u64) -> bool {
        self.back.spans(row, earlier, &Passed { rows: rows_between, values: Vec::new() })
    }

    fn include(&mut self, edge: Edge) {
        match edge {
            Edge::Unbounded => {}
            Edge::Rows(offset) => {
                let reach = if offset < 0 { &mut self.back } else { &mut self.ahead };
                reach.rows = reach.rows.max(offset.unsigned_abs());
            }
            Edge::Peers => {
                self.back.has_peers = true;
                self.ahead.has_peers = true;
            }
            Edge::Range(offset) => {
                self.include(Edge::Peers);
                if offset.is_backwards() && self.back.range.is_none_or(|known| offset < known) {
                    self.back.range = Some(offset);
                } else if offset.is_forwards() && self.ahead.range.is_none_or(|known| offset > known) {
                    self.ahead.range = Some(offset);
                }
            }
        }
    }
}

impl Reach {
    /// Whether the row `from` looks as far as the row `to`, given their sort keys and the rows `between` them.
    #[inline]
    fn spans(&self, from: &[u8], to: &[u8], between: &Passed) -> bool {
        self.is_unbounded
            || between.rows < self.rows
            || (self.has_peers && from == to)
            || self.range.is_some_and(|offset| offset.reaches(from, to))
            || between.values.iter().zip(&self.values).any(|(passed, wanted)| passed < wanted)
    }
}

/// Counts rows as a [`Reach`] does.
struct Passed {
    rows: u64,
    values: Vec<u64>,
}

impl Passed {
    #[inline]
    fn add(&mut self, flags: &[u8]) {
        self.rows += 1;
        for (count, &flag) in self.values.iter_mut().zip(flags) {
            *count += u64::from(flag);
        }
    }

    #[inline]
    fn clear(&mut self) {
        self.rows = 0;
        self.values.iter_mut().for_each(|count| *count = 0);
    }
}

/// What a row is to a change.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// Its results may have changed.
    Affected,
    /// The results of an affected row depend on it.
    Context,
    Beyond,
}

/// Goes away from a change, a row at a time, and tells the role of each. They come in the order of the variants.
pub(super) struct Walk<'a> {
    /// How far rows look towards the change.
    towards: &'a Reach,
    away: &'a Reach,
    affects_all: bool,
    /// Whether the context has one more row, for its running states.
    needs_states: bool,

    role: Role,
    /// The sort keys of the change and of the last row that it affects. They are kept only where a reach needs them.
    origin: Vec<u8>,
    last_affected: Vec<u8>,
    /// The rows since the change, or in the context, since the last affected row.
    passed: Passed,
}

impl<'a> Walk<'a> {
    pub fn forwards(reaches: &'a Reaches) -> Self {
        Self { affects_all: reaches.has_running, ..Self::new(&reaches.back, &reaches.ahead) }
    }

    pub fn backwards(reaches: &'a Reaches) -> Self {
        Self { needs_states: reaches.has_running, ..Self::new(&reaches.ahead, &reaches.back) }
    }

    /// Like [`Self::backwards`], but it ends before the far context.
    pub fn backwards_near(reaches: &'a Reaches) -> Self {
        Self { away: &reaches.near_back, ..Self::backwards(reaches) }
    }

    fn new(towards: &'a Reach, away: &'a Reach) -> Self {
        Self {
            towards,
            away,
            affects_all: false,
            needs_states: false,
            role: Role::Beyond,
            origin: Vec::new(),
            last_affected: Vec::new(),
            passed: Passed { rows: 0, values: vec![0; away.values.len()] },
        }
    }

    /// Starts anew from a change with this `sort_key`.
    #[inline]
    pub fn start(&mut self, sort_key: &[u8]) {
        self.role = Role::Affected;
        self.passed.clear();
        if self.away.has_peers {
            sort_key.clone_into(&mut self.origin);
            sort_key.clone_into(&mut self.last_affected);
        }
    }

    /// The role of the next row, whose stored `value` starts with its flags.
    #[inline]
    pub fn step(&mut self, sort_key: &[u8], value: &[u8]) -> Role {
        if self.role == Role::Affected {
            if self.affects_all || self.towards.spans(sort_key, &self.origin, &self.passed) {
                if self.away.has_peers {
                    sort_key.clone_into(&mut self.last_affected);
                }
                self.passed.add(value);
                return Role::Affected;
            }
            self.role = Role::Context;
            self.passed.clear();
        }
        if self.role == Role::Context {
            if self.away.spans(&self.last_affected, sort_key, &self.passed) {
                self.passed.add(value);
                return Role::Context;
            }
            self.role = Role::Beyond;
            if self.needs_states {
                return Role::Context;
            }
        }
        Role::Beyond
    }
}
