//! A sorted map that takes little memory while it is small.

use std::collections::BTreeMap;

use weir_core::row_codec::RowBytes;

const MAX_LIST_LENGTH: usize = 32;

/// A map in the order of its keys. It starts as a sorted list, because a B-tree's first node has room for eleven
/// entries and most maps hold one or two. At any time, either `list` or `tree` is empty.
pub struct SmallSortedMap<V> {
    list: Vec<(RowBytes, V)>,
    tree: BTreeMap<RowBytes, V>,
}

impl<V> Default for SmallSortedMap<V> {
    fn default() -> Self {
        Self { list: Vec::new(), tree: BTreeMap::new() }
    }
}

impl<V> SmallSortedMap<V> {
    pub fn len(&self) -> usize {
        self.list.len() + self.tree.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&RowBytes, &V)> {
        self.list.iter().map(|(key, value)| (key, value)).chain(&self.tree)
    }

    fn search_list(&self, key: &[u8]) -> Result<usize, usize> {
        self.list.binary_search_by(|(other, _)| (**other).cmp(key))
    }

    pub fn get_mut(&mut self, key: &[u8]) -> Option<&mut V> {
        match self.search_list(key) {
            Ok(index) => Some(&mut self.list[index].1),
            Err(_) => self.tree.get_mut(key),
        }
    }

    /// Adds a `key` that the map must not have yet.
    pub fn insert(&mut self, key: RowBytes, value: V) {
        if self.tree.is_empty() && self.list.len() < MAX_LIST_LENGTH {
            // A vector would make room for four at once.
            if self.list.len() < 2 {
                self.list.reserve_exact(1);
            }
            let (Ok(index) | Err(index)) = self.search_list(&key);
            self.list.insert(index, (key, value));
        } else {
            self.tree.extend(std::mem::take(&mut self.list));
            self.tree.insert(key, value);
        }
    }

    pub fn remove(&mut self, key: &[u8]) {
        if let Ok(index) = self.search_list(key) {
            self.list.remove(index);
        } else {
            self.tree.remove(key);
        }
    }

    /// Keeps only the first `length` entries.
    pub fn truncate(&mut self, length: usize) {
        self.list.truncate(length);
        while self.tree.len() > length {
            self.tree.pop_last();
        }
    }
}
