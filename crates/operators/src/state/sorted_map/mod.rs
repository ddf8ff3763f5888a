//! An ordered map from bytes to bytes, which lives in one entry of a [`StateTable`].
//!
//! The entry's value starts with a **header** of a fixed length, which is the operator's. The rest is the map:
//!
//! ```text
//! empty:  nothing
//! inline: a leaf
//! tree:   0: u8 | height: u8 | number of items: u64 | number of the next new page: u64 | a branch
//! ```
//!
//! Leaves and branches are the [nodes](node) of a B+ tree. Each node below the root is a **page**: an entry of the same
//! table and key group, whose key is the root's key and then the page's number as a `u64`. So a checkpoint writes only
//! the pages that changed, and a spilled map is read a page at a time. Numbers are little-endian.

mod node;
mod tree;

use std::ops::{Bound, Range};

use weir_core::Result;

use self::node::{Place, Target};
use self::tree::{Direction, Root};
use super::{EntryId, StateTable};

/// A leaf takes about this many keys at a time, before it is split.
const MAX_KEYS_PER_MERGE: usize = 1024;

/// A handle on the map in one entry. It costs nothing to make. Keys are ordered as byte strings.
///
/// - No key of the table may be a prefix of another, lest it be taken for a page. Encoded rows are such keys.
/// - A change may move the entry. [`Self::entry`] has its id from then on, and other copies of the id are stale.
/// - [`StateTable::remove`] and [`StateTable::expire`] know nothing of pages. Use [`Self::delete`].
/// - A value that changes in a page leaves the entry as it is, so [`StateTable::take_changes`] does not report it.
#[derive(Debug)]
pub struct SortedMap {
    root: Root,
}

impl SortedMap {
    /// The map in `entry`, whose value has at least `header_length` bytes. If it has no more, the map is empty.
    #[inline]
    pub fn new(entry: EntryId, header_length: usize) -> Self {
        Self { root: Root { entry, header_length } }
    }

    /// Where its entry is now.
    #[inline]
    pub fn entry(&self) -> EntryId {
        self.root.entry
    }

    /// The operator's bytes.
    #[inline]
    pub fn header<'t>(&self, table: &'t StateTable) -> &'t [u8] {
        &table.value(self.root.entry)[..self.root.header_length]
    }

    /// The operator's bytes, to be changed in place.
    #[inline]
    pub fn header_mut<'t>(&self, table: &'t mut StateTable) -> &'t mut [u8] {
        &mut table.value_mut(self.root.entry)[..self.root.header_length]
    }

    /// How many items it has. This reads no page.
    #[inline]
    pub fn len(&self, table: &StateTable) -> usize {
        self.root.item_count(table)
    }

    /// Whether it has no items.
    #[inline]
    pub fn is_empty(&self, table: &StateTable) -> bool {
        table.value(self.root.entry).len() == self.root.header_length
    }

    /// The value of `key`.
    #[inline]
    pub fn get<'t>(&self, table: &'t mut StateTable, key: &[u8]) -> Result<Option<&'t [u8]>> {
        let leaf = self.root.leaf(table, Target::Key(key))?.node(table);
        Ok(leaf.search(key).ok().map(|index| leaf.item(index).1))
    }

    /// The value of `key`, to be changed in place.
    #[inline]
    pub fn get_mut<'t>(&self, table: &'t mut StateTable, key: &[u8]) -> Result<Option<&'t mut [u8]>> {
        let leaf = self.root.leaf(table, Target::Key(key))?;
        let found = leaf.node(table).search(key);
        Ok(found.ok().map(|index| leaf.item_mut(table, index).1))
    }

    /// The least key, and its value.
    #[inline]
    pub fn first<'t>(&self, table: &'t mut StateTable) -> Result<Option<(&'t [u8], &'t [u8])>> {
        let leaf = self.root.leaf(table, Target::First)?.node(table);
        Ok((leaf.count() > 0).then(|| leaf.item(0)))
    }

    /// The greatest key, and its value.
    #[inline]
    pub fn last<'t>(&self, table: &'t mut StateTable) -> Result<Option<(&'t [u8], &'t [u8])>> {
        let leaf = self.root.leaf(table, Target::Last)?.node(table);
        Ok(leaf.count().checked_sub(1).map(|index| leaf.item(index)))
    }

    /// Sets the value of `key`, and tells whether the key is new. A key past all others takes no search.
    #[inline]
    pub fn insert(&mut self, table: &mut StateTable, key: &[u8], value: &[u8]) -> Result<bool> {
        self.root.edit(table, Target::Key(key), |table, leaf| {
            let found = leaf.node(table).search(key);
            match found {
                Ok(index) => leaf.replace(table, index, key, value)?,
                Err(index) => leaf.insert(table, index, key, value)?,
            }
            Ok(found.is_err())
        })
    }

    /// Has `change` alter the value of `key` in place. A key that is missing is first inserted with the value `initial`.
    /// The item is removed if `change` returns false, as when a count has come to zero.
    #[inline]
    pub fn update(
        &mut self,
        table: &mut StateTable,
        key: &[u8],
        initial: &[u8],
        change: impl FnOnce(&mut [u8]) -> bool,
    ) -> Result<()> {
        self.root.edit(table, Target::Key(key), |table, leaf| leaf.update(table, key, initial, change))
    }

    /// [`Self::update`] for each of `keys`, which ascend and do not repeat. Those of one leaf are merged into it together.
    pub fn update_sorted<K: AsRef<[u8]>>(
        &mut self,
        table: &mut StateTable,
        keys: &[K],
        initial: &[u8],
        mut change: impl FnMut(&K, &mut [u8]) -> bool,
    ) -> Result<()> {
        if let [key] = keys {
            return self.update(table, key.as_ref(), initial, |value| change(key, value));
        }
        let within_count = self.last(table)?.map_or(0, |(last, _)| keys.partition_point(|key| key.as_ref() <= last));
        let (mut within, past_end) = keys.split_at(within_count);
        while let Some((first, later)) = within.split_first() {
            let count = self.root.edit(table, Target::Key(first.as_ref()), |table, leaf| {
                let node = leaf.node(table);
                let last = node.count().checked_sub(1).map_or(&[][..], |index| node.key(index));
                let count = 1 + later.iter().take(MAX_KEYS_PER_MERGE).take_while(|key| key.as_ref() <= last).count();
                leaf.update_all(table, &within[..count], initial, &mut change)?;
                Ok(count)
            })?;
            within = &within[count..];
        }
        for keys in past_end.chunks(MAX_KEYS_PER_MERGE) {
            self.root.edit(table, Target::Last, |table, leaf| leaf.update_all(table, keys, initial, &mut change))?;
        }
        Ok(())
    }

    /// Removes `key`, and tells whether it was there.
    #[inline]
    pub fn remove(&mut self, table: &mut StateTable, key: &[u8]) -> Result<bool> {
        self.root.edit(table, Target::Key(key), |table, leaf| {
            let Ok(index) = leaf.node(table).search(key) else { return Ok(false) };
            leaf.remove(table, index..index + 1)?;
            Ok(true)
        })
    }

    /// [Inserts](Self::insert) each of `items`. Those that come in order and past all others fill a page at a time.
    pub fn extend<K: AsRef<[u8]>, V: AsRef<[u8]>>(
        &mut self,
        table: &mut StateTable,
        mut items: impl Iterator<Item = (K, V)> + Clone,
    ) -> Result<()> {
        while let Some((key, value)) = items.clone().next() {
            let appended = self.root.edit(table, Target::Last, |table, leaf| leaf.append(table, items.clone()))?;
            if appended == 0 {
                self.insert(table, key.as_ref(), value.as_ref())?;
            }
            items.nth(appended.saturating_sub(1));
        }
        Ok(())
    }

    /// Calls `visit` with each key and value from the lower bound `from` upwards, for as long as it returns true.
    #[inline]
    pub fn scan(
        &self,
        table: &mut StateTable,
        from: Bound<&[u8]>,
        mut visit: impl FnMut(&[u8], &[u8]) -> bool,
    ) -> Result<()> {
        self.root.scan(table, from, Direction::Forwards, |table, leaf, indices| {
            leaf.node(table).items(indices).all(|(key, value)| visit(key, value))
        })
    }

    /// Calls `visit` with each key and value from the upper bound `from` downwards, for as long as it returns true.
    #[inline]
    pub fn scan_back(
        &self,
        table: &mut StateTable,
        from: Bound<&[u8]>,
        mut visit: impl FnMut(&[u8], &[u8]) -> bool,
    ) -> Result<()> {
        self.root.scan(table, from, Direction::Backwards, |table, leaf, indices| {
            leaf.node(table).items(indices).rev().all(|(key, value)| visit(key, value))
        })
    }

    /// Like [`Self::scan`], but `visit` may change the values. The next checkpoint writes each page that it visits.
    #[inline]
    pub fn scan_mut(
        &self,
        table: &mut StateTable,
        from: Bound<&[u8]>,
        mut visit: impl FnMut(&[u8], &mut [u8]) -> bool,
    ) -> Result<()> {
        self.root
            .scan(table, from, Direction::Forwards, |table, leaf, indices| leaf.visit_mut(table, indices, &mut visit))
    }

    /// Like [`Self::scan_back`], but `visit` may change the values.
    #[inline]
    pub fn scan_back_mut(
        &self,
        table: &mut StateTable,
        from: Bound<&[u8]>,
        mut visit: impl FnMut(&[u8], &mut [u8]) -> bool,
    ) -> Result<()> {
        self.root.scan(table, from, Direction::Backwards, |table, leaf, indices| {
            leaf.visit_mut(table, indices.rev(), &mut visit)
        })
    }

    /// Removes a prefix: the items from the first upwards, for as long as `take` returns true. Gives their number.
    #[inline]
    pub fn drain_while(&mut self, table: &mut StateTable, mut take: impl FnMut(&[u8], &[u8]) -> bool) -> Result<usize> {
        self.drain(table, Target::First, |table, leaf| {
            let node = leaf.node(table);
            0..node.items(0..node.count()).take_while(|(key, value)| take(key, value)).count()
        })
    }

    /// Removes a suffix: the items from the last downwards, for as long as `take` returns true. Gives their number.
    #[inline]
    pub fn drain_back_while(
        &mut self,
        table: &mut StateTable,
        mut take: impl FnMut(&[u8], &[u8]) -> bool,
    ) -> Result<usize> {
        self.drain(table, Target::Last, |table, leaf| {
            let node = leaf.node(table);
            let taken = node.items(0..node.count()).rev().take_while(|(key, value)| take(key, value)).count();
            node.count() - taken..node.count()
        })
    }

    /// Removes the items that `choose` picks of the leaf at one `end`, until it leaves one.
    #[inline]
    fn drain(
        &mut self,
        table: &mut StateTable,
        end: Target,
        mut choose: impl FnMut(&StateTable, Place) -> Range<usize>,
    ) -> Result<usize> {
        let mut removed = 0;
        let mut goes_on = true;
        while goes_on && !self.is_empty(table) {
            goes_on = self.root.edit(table, end, |table, leaf| {
                let chosen = choose(table, *leaf);
                let is_whole = chosen.len() == leaf.node(table).count();
                removed += chosen.len();
                leaf.remove(table, chosen)?;
                Ok(is_whole)
            })?;
        }
        Ok(removed)
    }

    /// Keeps the first `length` items, and removes the others.
    #[inline]
    pub fn truncate(&mut self, table: &mut StateTable, length: usize) -> Result<()> {
        let mut excess = length..self.len(table);
        if !excess.is_empty() {
            self.drain_back_while(table, |_, _| excess.next().is_some())?;
        }
        Ok(())
    }

    /// Removes all items, and frees their pages. The header stays.
    pub fn clear(&mut self, table: &mut StateTable) -> Result<()> {
        self.root.free_pages(table)?;
        let length = table.value(self.root.entry).len();
        table.splice(&mut self.root.entry, self.root.header_length..length, 0)?;
        Ok(())
    }

    /// Removes the entry from its table, with all its pages.
    #[inline]
    pub fn delete(self, table: &mut StateTable) -> Result<()> {
        self.root.free_pages(table)?;
        table.remove(self.root.entry)
    }
}
