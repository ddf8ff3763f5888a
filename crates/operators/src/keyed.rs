//! State by encoded key, with a time at which each key wants to be looked at again.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use hashbrown::hash_map::RawEntryMut;

use super::{StateReader, StateWriter};
use weir_core::Result;
use weir_core::row_codec::RowCodec;
use weir_core::state::SavedRows;

pub type Bytes = Box<[u8]>;

/// What the allocator and the tables add to each key or row, about.
pub const OVERHEAD: usize = 48;

pub struct Keyed<V> {
    /// Each value, and when it is due.
    values: HashMap<Bytes, (V, i64)>,
    /// The keys that are due at each time, each after its length.
    due: BTreeMap<i64, Vec<u8>>,
}

impl<V> Default for Keyed<V> {
    fn default() -> Self {
        Self { values: HashMap::new(), due: BTreeMap::new() }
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
            schedule(&mut self.due, key, time);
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
        while let Some((time, keys)) =
            self.due.first_entry().filter(|due| *due.key() < frontier).map(|due| due.remove_entry())
        {
            let mut rest = &keys[..];
            while let Some((length, after)) = rest.split_first_chunk() {
                let key;
                (key, rest) = after.split_at(u32::from_le_bytes(*length) as usize);
                let RawEntryMut::Occupied(mut entry) = self.values.raw_entry_mut().from_key(key) else { continue };
                let (value, due) = entry.get_mut();
                match (*due == time).then(|| visit(value)) {
                    None => {}
                    Some(None) => drop(entry.remove()),
                    Some(Some(next)) => {
                        *due = next;
                        schedule(&mut self.due, key, next);
                    }
                }
            }
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.values.values().map(|(value, _)| value)
    }

    /// Saves the keys as one batch, and has `numbers` save what it will of each value, in the order of [`Self::values`].
    pub fn save(
        &self,
        codec: &RowCodec,
        out: &mut StateWriter,
        mut numbers: impl FnMut(&V, &mut StateWriter),
    ) -> Result<()> {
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
        saved: &mut StateReader,
        mut value: impl FnMut(&mut StateReader) -> Result<V>,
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

fn schedule(due: &mut BTreeMap<i64, Vec<u8>>, key: &[u8], time: i64) {
    if time < i64::MAX {
        let keys = due.entry(time).or_default();
        keys.extend((key.len() as u32).to_le_bytes());
        keys.extend_from_slice(key);
    }
}

/// Removes one of each of `going` from `rows`, in one pass.
pub fn remove_each<T>(rows: &mut Vec<T>, going: &[&[u8]], bytes_of: impl Fn(&T) -> &[u8]) {
    let mut counts: HashMap<&[u8], usize> = HashMap::new();
    going.iter().for_each(|row| *counts.entry(row).or_default() += 1);
    rows.retain(|row| counts.get_mut(bytes_of(row)).filter(|count| **count > 0).map(|count| *count -= 1).is_none());
}
