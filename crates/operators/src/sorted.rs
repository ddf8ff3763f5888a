//! A map in the order of its keys, which is a plain list while it is small: a tree's first node has room for eleven.

use std::collections::BTreeMap;

use super::keyed::Bytes;

const MAX_LISTED: usize = 32;

/// One of the two is empty.
pub struct Sorted<V> {
    list: Vec<(Bytes, V)>,
    tree: BTreeMap<Bytes, V>,
}

impl<V> Default for Sorted<V> {
    fn default() -> Self {
        Self { list: Vec::new(), tree: BTreeMap::new() }
    }
}

impl<V> Sorted<V> {
    pub fn len(&self) -> usize {
        self.list.len() + self.tree.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&Bytes, &V)> {
        self.list.iter().map(|(key, value)| (key, value)).chain(&self.tree)
    }

    fn place(&self, key: &[u8]) -> Result<usize, usize> {
        self.list.binary_search_by(|(other, _)| (**other).cmp(key))
    }

    pub fn get_mut(&mut self, key: &[u8]) -> Option<&mut V> {
        self.place(key).map_or_else(|_| self.tree.get_mut(key), |place| Some(&mut self.list[place].1))
    }

    /// Adds a key that it does not have.
    pub fn insert(&mut self, key: Bytes, value: V) {
        if self.tree.is_empty() && self.list.len() < MAX_LISTED {
            // Most lists stay this short.
            self.list.reserve_exact(usize::from(self.list.len() < 2));
            self.list.insert(self.place(&key).unwrap_or_else(|place| place), (key, value));
        } else {
            self.tree.extend(std::mem::take(&mut self.list).into_iter().chain([(key, value)]));
        }
    }

    pub fn remove(&mut self, key: &[u8]) {
        match self.place(key) {
            Ok(place) => drop(self.list.remove(place)),
            Err(_) => drop(self.tree.remove(key)),
        }
    }

    pub fn truncate(&mut self, length: usize) {
        self.list.truncate(length);
        while self.tree.len() > length {
            self.tree.pop_last();
        }
    }
}
