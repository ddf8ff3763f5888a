//! The inputs that may hold the watermark, in the order of their times. The slowest is found without a look at the rest.

use std::collections::BTreeSet;

use super::input::InputProgress;

#[derive(Debug)]
pub struct Holders<K> {
    /// Those with one row, by its time. Other inputs must vouch for that.
    single_rows: BTreeSet<(i64, K)>,
    others: BTreeSet<(i64, K)>,
}

impl<K: Clone + Ord> Holders<K> {
    pub fn new() -> Self {
        Self { single_rows: BTreeSet::new(), others: BTreeSet::new() }
    }

    /// The set for an input, and its time there.
    fn place_of(&mut self, input_state: &InputProgress) -> (&mut BTreeSet<(i64, K)>, i64) {
        match input_state.previewed_start() {
            Some(start) => (&mut self.others, start),
            None if input_state.has_one_row() => (&mut self.single_rows, input_state.progress.previous),
            None => (&mut self.others, input_state.progress.newest),
        }
    }

    pub fn insert(&mut self, input: &K, input_state: &InputProgress) {
        let (set, time) = self.place_of(input_state);
        set.insert((time, input.clone()));
    }

    /// `input_state` is as it was inserted.
    pub fn remove(&mut self, input: &K, input_state: &InputProgress) {
        let (set, time) = self.place_of(input_state);
        set.remove(&(time, input.clone()));
    }

    /// The earliest input that `holds` the watermark, and its time. No single row counts as later than `vouched`.
    pub fn slowest(&self, vouched: i64, holds: impl Fn(&K) -> bool) -> Option<(&K, i64)> {
        let single_row = self.single_rows.iter().find(|(_, input)| holds(input));
        let single_row = single_row.map(|(time, input)| (input, vouched.min(*time)));
        let other = self.others.iter().find(|(_, input)| holds(input)).map(|(time, input)| (input, *time));
        other.into_iter().chain(single_row).min_by_key(|&(_, time)| time)
    }

    /// Forgets the inputs that [`Self::slowest`] would pass over.
    pub fn prune(&mut self, holds: impl Fn(&K) -> bool) {
        for set in [&mut self.single_rows, &mut self.others] {
            while set.first().is_some_and(|(_, input)| !holds(input)) {
                set.pop_first();
            }
        }
    }
}
