//! State by encoded key, with a time at which each key wants to be looked at again.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hashbrown::HashMap;

use super::codec::RowCodec;
use super::saved::SavedRows;
use super::{Saved, Saving};
use crate::Result;

pub type Bytes = Box<[u8]>;

/// What the allocator and the tables add to each key or row, about.
pub const OVERHEAD: usize = 48;

pub struct Keyed<V> {
    /// Each value, and when it is due.
    values: HashMap<Bytes, (V, i64)>,
    due: BinaryHeap<Reverse<(i64, Bytes)>>,
}

impl<V> Default for Keyed<V> {
    fn default() -> Self {
        Self { values: HashMap::new(), due: BinaryHeap::new() }
    }
}

impl<V: Default> Keyed<V> {
    pub fn get(&self, key: &[u8]) -> Option<&V> {
        self.values.get(key).map(|(value, _)| value)
    }

    pub fn get_mut(&mut self, key: &[u8]) -> Option<&mut V> {
        self.values.get_mut(key).map(|(value, _)| value)
    }

    /// The value of `key`, made if need be. It is due by `time`, unless that is `i64::MAX`.
    #[inline]
    pub fn entry(&mut self, key: &[u8], time: i64) -> &mut V {
        let (_, (value, due)) =
            self.values.raw_entry_mut().from_key(key).or_insert_with(|| (key.into(), (V::default(), i64::MAX)));
        if time < *due {
            *due = time;
            self.due.push(Reverse((time, key.into())));
        }
        value
    }

    pub fn remove(&mut self, key: &[u8]) -> Option<V> {
        self.values.remove(key).map(|(value, _)| value)
    }

    /// Shows `visit` each value that is due before `frontier`, or all if that is `i64::MAX`. It says
    /// when the value is next due, or with `None` that it can go.
    pub fn expire(&mut self, frontier: i64, mut visit: impl FnMut(&mut V) -> Option<i64>) {
        if frontier == i64::MAX {
            self.due.clear();
            return self.values.retain(|_, (value, _)| visit(value).is_some());
        }
        while self.due.peek().is_some_and(|Reverse((time, _))| *time < frontier) {
            let Some(Reverse((time, key))) = self.due.pop() else { break };
            let Some((value, due)) = self.values.get_mut(&key).filter(|(_, due)| *due == time) else { continue };
            match visit(value) {
                None => drop(self.values.remove(&key)),
                Some(next) => {
                    *due = next;
                    self.due.extend((next < i64::MAX).then_some(Reverse((next, key))));
                }
            }
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.values.values().map(|(value, _)| value)
    }

    /// Saves the keys as one batch, and has `numbers` save what it will of each value, in the order of [`Self::values`].
    pub fn save(&self, codec: &RowCodec, out: &mut Saving, mut numbers: impl FnMut(&V, &mut Saving)) -> Result<()> {
        out.count(self.values.len());
        for (value, due) in self.values.values() {
            out.number(*due);
            numbers(value, out);
        }
        out.rows(codec, self.values.keys().map(AsRef::as_ref))
    }

    pub fn restore(
        &mut self,
        mut keys: SavedRows,
        saved: &mut Saved,
        mut value: impl FnMut(&mut Saved) -> Result<V>,
    ) -> Result<()> {
        let count = saved.count()?;
        self.values.reserve(count);
        for _ in 0..count {
            let due = saved.number()?;
            *self.entry(keys.next()?, due) = value(saved)?;
        }
        Ok(())
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.values.values_mut().map(|(value, _)| value)
    }

    pub fn size(&self, size_of_value: impl Fn(&V) -> usize) -> usize {
        self.values.iter().map(|(key, (value, _))| key.len() + OVERHEAD + size_of::<V>() + size_of_value(value)).sum()
    }
}

/// Removes one of each of `going` from `rows`, in one pass.
pub fn remove_each<T>(rows: &mut Vec<T>, going: &[&[u8]], bytes_of: impl Fn(&T) -> &[u8]) {
    let mut counts: HashMap<&[u8], usize> = HashMap::new();
    going.iter().for_each(|row| *counts.entry(row).or_default() += 1);
    rows.retain(|row| counts.get_mut(bytes_of(row)).filter(|count| **count > 0).map(|count| *count -= 1).is_none());
}
