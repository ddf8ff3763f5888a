//! Keyed state with event-time timers.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use hashbrown::hash_map::RawEntryMut;
use weir_core::Result;
use weir_core::row_codec::{RowBytes, RowCodec};
use weir_core::state::{SavedRows, StateReader, StateWriter};

use super::ENTRY_OVERHEAD_BYTES;
use crate::frontier::END_OF_TIME;

/// A value for each encoded key. Each key has one timer, which fires once the frontier has passed it.
pub struct KeyedState<V> {
    slots: HashMap<RowBytes, Slot<V>>,
    timers: Timers,
}

struct Slot<V> {
    value: V,
    timer: i64,
}

/// The keys whose timers were set for each time. A key stays listed when its timer is moved or the key is removed, so
/// only the time in its [`Slot`] counts.
#[derive(Default)]
struct Timers(BTreeMap<i64, KeyList>);

impl Timers {
    fn set(&mut self, key: &[u8], time: i64) {
        if time < END_OF_TIME {
            self.0.entry(time).or_default().push(key);
        }
    }

    /// Removes the earliest time with its keys, if it is before `frontier`.
    fn pop_before(&mut self, frontier: i64) -> Option<(i64, KeyList)> {
        let earliest = self.0.first_entry()?;
        (*earliest.key() < frontier).then(|| earliest.remove_entry())
    }
}

/// Keys in one allocation, each after its length.
#[derive(Default)]
struct KeyList(Vec<u8>);

impl KeyList {
    fn push(&mut self, key: &[u8]) {
        self.0.extend((key.len() as u32).to_le_bytes());
        self.0.extend_from_slice(key);
    }

    fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = self.0.as_slice();
        std::iter::from_fn(move || {
            let (length, after_length) = rest.split_first_chunk()?;
            let (key, after_key) = after_length.split_at(u32::from_le_bytes(*length) as usize);
            rest = after_key;
            Some(key)
        })
    }
}

impl<V> Default for KeyedState<V> {
    fn default() -> Self {
        Self { slots: HashMap::new(), timers: Timers::default() }
    }
}

impl<V: Default> KeyedState<V> {
    pub fn get(&self, key: &[u8]) -> Option<&V> {
        self.slots.get(key).map(|slot| &slot.value)
    }

    pub fn get_mut(&mut self, key: &[u8]) -> Option<&mut V> {
        self.slots.get_mut(key).map(|slot| &mut slot.value)
    }

    /// The value of `key`, which is made if need be. Its timer is brought forward to `timer`, if it was later.
    #[inline]
    pub fn entry(&mut self, key: &[u8], timer: i64) -> &mut V {
        let new_entry = || (key.into(), Slot { value: V::default(), timer: END_OF_TIME });
        let (_, slot) = self.slots.raw_entry_mut().from_key(key).or_insert_with(new_entry);
        if timer < slot.timer {
            slot.timer = timer;
            self.timers.set(key, timer);
        }
        &mut slot.value
    }

    pub fn remove(&mut self, key: &[u8]) {
        self.slots.remove(key);
    }

    /// Calls `on_timer` with each value whose timer is before `frontier`, or with every value at the end of time.
    ///
    /// `on_timer` gives the time of the key's next timer, or `None` to have the key removed.
    pub fn fire_timers(&mut self, frontier: i64, mut on_timer: impl FnMut(&mut V) -> Option<i64>) {
        if frontier == END_OF_TIME {
            self.timers = Timers::default();
            self.slots.retain(|_, slot| on_timer(&mut slot.value).is_some());
            return;
        }
        while let Some((time, keys)) = self.timers.pop_before(frontier) {
            for key in keys.iter() {
                let RawEntryMut::Occupied(mut entry) = self.slots.raw_entry_mut().from_key(key) else { continue };
                let slot = entry.get_mut();
                if slot.timer != time {
                    continue;
                }
                if let Some(next) = on_timer(&mut slot.value) {
                    slot.timer = next;
                    self.timers.set(key, next);
                } else {
                    entry.remove();
                }
            }
        }
    }

    /// The values, in an order that stays the same until a key is added or removed.
    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.slots.values().map(|slot| &slot.value)
    }

    /// The values, in the order of [`Self::values`].
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.slots.values_mut().map(|slot| &mut slot.value)
    }

    /// About how many bytes all of it takes, given how many a value has on the heap.
    pub fn size(&self, heap_size: impl Fn(&V) -> usize) -> usize {
        let fixed_size = ENTRY_OVERHEAD_BYTES + size_of::<V>();
        self.slots.iter().map(|(key, slot)| key.len() + fixed_size + heap_size(&slot.value)).sum()
    }

    /// Writes the timers, and the keys as one batch. `save_numbers` writes the numbers of each value.
    ///
    /// The caller then writes the rows of all values as further batches, in the order of [`Self::values`].
    pub fn save(
        &self,
        key_codec: &RowCodec,
        out: &mut StateWriter,
        mut save_numbers: impl FnMut(&V, &mut StateWriter),
    ) -> Result<()> {
        out.count(self.slots.len());
        for slot in self.slots.values() {
            out.number(slot.timer);
            save_numbers(&slot.value, out);
        }
        out.rows(key_codec, self.slots.keys().map(AsRef::as_ref))
    }

    /// The reverse of [`Self::save`]. The caller reads the batch of `keys`, as it must read its own batches after that.
    pub fn restore(
        &mut self,
        mut keys: SavedRows,
        saved: &mut StateReader,
        mut read_value: impl FnMut(&mut StateReader) -> Result<V>,
    ) -> Result<()> {
        let count = saved.count()?;
        self.slots.reserve(count);
        for _ in 0..count {
            let timer = saved.number()?;
            let value = read_value(saved)?;
            *self.entry(keys.next_row()?, timer) = value;
        }
        Ok(())
    }
}
