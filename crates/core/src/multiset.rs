//! Sets that count the copies of each item, as SQL does with equal rows.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::hash::Hash;
use std::iter::repeat_n;

use hashbrown::HashMap;
use hashbrown::hash_map::RawEntryMut;

/// A multiset in no order.
#[derive(Clone, Debug)]
pub struct Multiset<T> {
    /// No count is zero.
    counts: HashMap<T, usize>,
}

impl<T> Default for Multiset<T> {
    fn default() -> Self {
        Self { counts: HashMap::new() }
    }
}

impl<T: Eq + Hash> Multiset<T> {
    /// Adds one copy of `item`.
    #[inline]
    pub fn insert(&mut self, item: T) {
        *self.counts.entry(item).or_default() += 1;
    }

    /// Removes one copy of `item`, and says whether there was one.
    #[inline]
    pub fn remove<Q: Eq + Hash + ?Sized>(&mut self, item: &Q) -> bool
    where
        T: Borrow<Q>,
    {
        let RawEntryMut::Occupied(mut entry) = self.counts.raw_entry_mut().from_key(item) else {
            return false;
        };
        *entry.get_mut() -= 1;
        if *entry.get() == 0 {
            entry.remove();
        }
        true
    }

    /// Each item, as many times as there are copies of it.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.counts.iter().flat_map(|(item, &count)| repeat_n(item, count))
    }

    /// Each item once.
    pub fn distinct(&self) -> impl Iterator<Item = &T> {
        self.counts.keys()
    }
}

impl<T: Eq + Hash> FromIterator<T> for Multiset<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut multiset = Self::default();
        for item in items {
            multiset.insert(item);
        }
        multiset
    }
}

/// A multiset in the order of its items.
#[derive(Clone, Debug)]
pub struct SortedMultiset<T> {
    /// No count is zero.
    counts: BTreeMap<T, usize>,
}

impl<T> Default for SortedMultiset<T> {
    fn default() -> Self {
        Self { counts: BTreeMap::new() }
    }
}

impl<T: Ord> SortedMultiset<T> {
    /// Adds one copy of `item`.
    pub fn insert(&mut self, item: T) {
        *self.counts.entry(item).or_default() += 1;
    }

    /// Removes one copy of `item`, if there is one.
    pub fn remove<Q: Ord + ?Sized>(&mut self, item: &Q)
    where
        T: Borrow<Q>,
    {
        match self.counts.get_mut(item) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                self.counts.remove(item);
            }
        }
    }

    /// The least item.
    pub fn first(&self) -> Option<&T> {
        self.counts.first_key_value().map(|(item, _)| item)
    }

    /// Removes every copy of the least item.
    pub fn remove_first(&mut self) {
        self.counts.pop_first();
    }

    /// How many different items there are.
    pub fn distinct_count(&self) -> usize {
        self.counts.len()
    }

    /// Each item in order, as many times as there are copies of it.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.counts.iter().flat_map(|(item, &count)| repeat_n(item, count))
    }
}
