//! The bytes of one node of the tree: some items, in the order of their keys.
//!
//! ```text
//! node: items | where each item ends: u16 each, or u32 each in a node of more than 65,535 bytes
//! item: the length of the key plus one, as LEB128 | key | value
//! ```
//!
//! The last end tells where the list of ends starts, and so how many items there are. No node starts with a zero.
//!
//! A leaf has the map's items. An item of a branch has the number of a page as its value, and a key that no key under
//! that page is less than. The key of a branch's first item counts for nothing.

use std::cmp::Ordering;
use std::ops::Range;

use weir_core::{Result, short_bytes};

use crate::state::{EntryId, StateTable};

/// A larger node is split, if it has enough items. With its record's header and a short key it fills a slot of 2 KiB.
pub const MAX_NODE_BYTES: usize = 1984;

/// The largest node whose ends take [`NARROW`] bytes.
const MAX_NARROW_BYTES: usize = u16::MAX as usize;
const NARROW: usize = size_of::<u16>();
const WIDE: usize = size_of::<u32>();

/// For fewer keys than this it is quicker to move a leaf's bytes for each than to write the leaf again.
const MIN_KEYS_TO_REWRITE: usize = 8;

/// A key and its value.
pub type Item<'a> = (&'a [u8], &'a [u8]);

/// Which leaf is wanted.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    First,
    Last,
    Key(&'a [u8]),
}

/// Compares as byte strings do. Most keys differ in their first words, which is quicker to see than to call `memcmp`.
#[inline]
fn compare(mut left: &[u8], mut right: &[u8]) -> Ordering {
    while let (Some((a, left_rest)), Some((b, right_rest))) = (left.split_first_chunk(), right.split_first_chunk()) {
        if a != b {
            return u64::from_be_bytes(*a).cmp(&u64::from_be_bytes(*b));
        }
        (left, right) = (left_rest, right_rest);
    }
    left.iter().cmp(right)
}

#[inline]
fn item_length((key, value): Item) -> usize {
    (key.len() + 1).ilog2() as usize / 7 + 1 + key.len() + value.len()
}

/// Fills `bytes`, which are as many as [`item_length`] says.
#[inline]
fn write_item(bytes: &mut [u8], (key, value): Item) {
    let mut length = key.len() + 1;
    let mut position = 0;
    while length >= 0x80 {
        bytes[position] = length as u8 | 0x80;
        length >>= 7;
        position += 1;
    }
    bytes[position] = length as u8;
    let (key_bytes, value_bytes) = bytes[position + 1..].split_at_mut(key.len());
    short_bytes::copy(key, key_bytes);
    short_bytes::copy(value, value_bytes);
}

/// Where the key is of the item that starts at `position`.
#[inline]
fn key_range(bytes: &[u8], mut position: usize) -> Range<usize> {
    let mut length = 0;
    let mut shift = 0;
    while bytes[position] >= 0x80 {
        length |= usize::from(bytes[position] & 0x7f) << shift;
        shift += 7;
        position += 1;
    }
    length |= usize::from(bytes[position]) << shift;
    position + 1..position + length
}

/// The node that has these `items`.
pub fn encode<'a>(items: impl Iterator<Item = Item<'a>> + Clone) -> Vec<u8> {
    let count = items.clone().count();
    let item_bytes: usize = items.clone().map(item_length).sum();
    let width = if item_bytes + count * NARROW > MAX_NARROW_BYTES { WIDE } else { NARROW };
    let mut bytes = vec![0; item_bytes + count * width];
    let mut start = 0;
    for (index, item) in items.enumerate() {
        let end = start + item_length(item);
        write_item(&mut bytes[start..end], item);
        bytes[item_bytes + index * width..][..width].copy_from_slice(&end.to_le_bytes()[..width]);
        start = end;
    }
    bytes
}

/// A node, to be read.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub bytes: &'a [u8],
    /// Where the list of ends starts.
    item_bytes: usize,
}

impl<'a> Node<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        let item_bytes = if bytes.len() > MAX_NARROW_BYTES {
            bytes.last_chunk().map_or(0, |end| u32::from_le_bytes(*end) as usize)
        } else {
            bytes.last_chunk().map_or(0, |end| usize::from(u16::from_le_bytes(*end)))
        };
        Self { bytes, item_bytes }
    }

    #[inline]
    fn is_wide(self) -> bool {
        self.bytes.len() > MAX_NARROW_BYTES
    }

    #[inline]
    pub fn count(self) -> usize {
        let end_bytes = self.bytes.len() - self.item_bytes;
        if self.is_wide() { end_bytes / WIDE } else { end_bytes / NARROW }
    }

    /// Where an item starts. For the index past the last item, that is where the items end.
    #[inline]
    pub fn start(self, index: usize) -> usize {
        let Some(previous) = index.checked_sub(1) else { return 0 };
        let ends = &self.bytes[self.item_bytes..];
        if self.is_wide() {
            return u32::from_le_bytes(ends.as_chunks().0[previous]) as usize;
        }
        usize::from(u16::from_le_bytes(ends.as_chunks().0[previous]))
    }

    /// How large a node of just these items would be, if its ends are narrow.
    pub fn size_of(self, indices: &Range<usize>) -> usize {
        self.start(indices.end) - self.start(indices.start) + indices.len() * NARROW
    }

    #[inline]
    pub fn key(self, index: usize) -> &'a [u8] {
        &self.bytes[key_range(self.bytes, self.start(index))]
    }

    /// Where the key of an item is, and where its value ends.
    #[inline]
    fn span(self, index: usize) -> (Range<usize>, usize) {
        (key_range(self.bytes, self.start(index)), self.start(index + 1))
    }

    #[inline]
    pub fn item(self, index: usize) -> Item<'a> {
        let (key, end) = self.span(index);
        self.bytes[key.start..end].split_at(key.len())
    }

    #[inline]
    pub fn items(self, indices: Range<usize>) -> impl DoubleEndedIterator<Item = Item<'a>> + Clone {
        indices.map(move |index| self.item(index))
    }

    /// The index of `key` in a leaf, or else the index that it would have.
    #[inline]
    pub fn search(self, key: &[u8]) -> Result<usize, usize> {
        self.search_from(0, key)
    }

    /// Looks at the last item first, since keys often come in order.
    #[inline]
    fn search_from(self, mut low: usize, key: &[u8]) -> Result<usize, usize> {
        let mut high = self.count();
        let mut probe = high.saturating_sub(1);
        while low < high {
            match compare(self.key(probe), key) {
                Ordering::Less => low = probe + 1,
                Ordering::Equal => return Ok(probe),
                Ordering::Greater => high = probe,
            }
            probe = low.midpoint(high);
        }
        Err(low)
    }

    /// The index of the item of a branch that leads to `target`.
    #[inline]
    pub fn child_index(self, target: Target) -> usize {
        match target {
            Target::First => 0,
            Target::Last => self.count() - 1,
            Target::Key(key) => self.search_from(1, key).unwrap_or_else(|next| next - 1),
        }
    }

    /// The number of the page that an item of a branch leads to.
    #[inline]
    pub fn child(self, index: usize) -> u64 {
        self.bytes[..self.start(index + 1)].last_chunk().map_or(0, |number| u64::from_le_bytes(*number))
    }
}

/// Where a node is: in the value of an entry, from an offset to its end.
#[derive(Clone, Copy)]
pub struct Place {
    pub entry: EntryId,
    pub offset: usize,
}

impl Place {
    #[inline]
    pub fn node<'t>(self, table: &'t StateTable) -> Node<'t> {
        Node::new(&table.value(self.entry)[self.offset..])
    }

    #[inline]
    pub fn size(self, table: &StateTable) -> usize {
        table.value(self.entry).len() - self.offset
    }

    #[inline]
    pub fn is_overfull(self, table: &StateTable) -> bool {
        self.size(table) > MAX_NODE_BYTES
    }

    #[inline]
    fn bytes_mut<'t>(self, table: &'t mut StateTable) -> &'t mut [u8] {
        &mut table.value_mut(self.entry)[self.offset..]
    }

    #[inline]
    pub fn item_mut<'t>(self, table: &'t mut StateTable, index: usize) -> (&'t [u8], &'t mut [u8]) {
        item_in(self.bytes_mut(table), index)
    }

    /// Calls `visit` with these items until it returns false, and tells whether it never did.
    #[inline]
    pub fn visit_mut(
        self,
        table: &mut StateTable,
        mut indices: impl Iterator<Item = usize>,
        visit: &mut impl FnMut(&[u8], &mut [u8]) -> bool,
    ) -> bool {
        let bytes = self.bytes_mut(table);
        indices.all(|index| {
            let (key, value) = item_in(bytes, index);
            visit(key, value)
        })
    }

    /// Replaces the whole node.
    pub fn write(&mut self, table: &mut StateTable, bytes: &[u8]) -> Result<()> {
        let end = table.value(self.entry).len();
        table.splice(&mut self.entry, self.offset..end, bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    #[inline]
    pub fn insert(&mut self, table: &mut StateTable, index: usize, key: &[u8], value: &[u8]) -> Result<()> {
        let length = item_length((key, value));
        if self.size(table) > 0 || length + NARROW > MAX_NARROW_BYTES {
            return self.splice(table, index..index, Some((key, value)));
        }
        let bytes = table.splice(&mut self.entry, self.offset..self.offset, length + NARROW)?;
        write_item(&mut bytes[..length], (key, value));
        bytes[length..].copy_from_slice(&(length as u16).to_le_bytes());
        Ok(())
    }

    /// Adds the first of `items` to the end of a leaf, for as long as their keys ascend past its own and it is not yet
    /// overfull. Gives how many it has taken.
    #[inline]
    pub fn append<K: AsRef<[u8]>, V: AsRef<[u8]>>(
        &mut self,
        table: &mut StateTable,
        items: impl Iterator<Item = (K, V)> + Clone,
    ) -> Result<usize> {
        let node = self.node(table);
        let old_size = node.bytes.len();
        let old_ends = node.item_bytes..old_size;
        let last_key = node.count().checked_sub(1).map(|last| node.key(last));
        let mut previous: Option<K> = None;
        let mut count = 0;
        let mut size = old_size;
        for (key, value) in items.clone() {
            let new_size = size + item_length((key.as_ref(), value.as_ref())) + NARROW;
            let before = previous.as_ref().map(AsRef::as_ref).or(last_key);
            let ascends = before.is_none_or(|before| compare(before, key.as_ref()).is_lt());
            if !ascends || size > MAX_NODE_BYTES || new_size > MAX_NARROW_BYTES {
                break;
            }
            previous = Some(key);
            count += 1;
            size = new_size;
        }
        if count == 0 {
            return Ok(0);
        }

        let value_end = self.offset + old_size;
        table.splice(&mut self.entry, value_end..value_end, size - old_size)?;
        let bytes = self.bytes_mut(table);
        let first_new_end = size - count * NARROW;
        bytes.copy_within(old_ends.clone(), first_new_end - old_ends.len());
        let mut start = old_ends.start;
        for (index, (key, value)) in items.take(count).enumerate() {
            let item = (key.as_ref(), value.as_ref());
            let end = start + item_length(item);
            write_item(&mut bytes[start..end], item);
            bytes[first_new_end + index * NARROW..][..NARROW].copy_from_slice(&(end as u16).to_le_bytes());
            start = end;
        }
        Ok(count)
    }

    /// Gives another `value` to an item, which has this `key`.
    #[inline]
    pub fn replace(&mut self, table: &mut StateTable, index: usize, key: &[u8], value: &[u8]) -> Result<()> {
        let old_value = self.item_mut(table, index).1;
        if old_value.len() != value.len() {
            return self.splice(table, index..index + 1, Some((key, value)));
        }
        old_value.copy_from_slice(value);
        Ok(())
    }

    #[inline]
    pub fn remove(&mut self, table: &mut StateTable, indices: Range<usize>) -> Result<()> {
        if indices.is_empty() {
            return Ok(());
        }
        self.splice(table, indices, None)
    }

    /// See [`SortedMap::update`](super::SortedMap::update).
    #[inline]
    pub fn update(
        &mut self,
        table: &mut StateTable,
        key: &[u8],
        initial: &[u8],
        change: impl FnOnce(&mut [u8]) -> bool,
    ) -> Result<()> {
        let found = self.node(table).search(key);
        let (Ok(index) | Err(index)) = found;
        if found.is_err() {
            self.insert(table, index, key, initial)?;
        }
        if !change(self.item_mut(table, index).1) {
            self.remove(table, index..index + 1)?;
        }
        Ok(())
    }

    /// [`Self::update`] for each of `keys`, which ascend.
    pub fn update_all<K: AsRef<[u8]>>(
        &mut self,
        table: &mut StateTable,
        keys: &[K],
        initial: &[u8],
        change: &mut impl FnMut(&K, &mut [u8]) -> bool,
    ) -> Result<()> {
        if keys.len() < MIN_KEYS_TO_REWRITE {
            return keys.iter().try_for_each(|key| self.update(table, key.as_ref(), initial, |it| change(key, it)));
        }
        let node = self.node(table);
        let mut old = node.items(0..node.count()).peekable();
        let mut values = Vec::with_capacity(node.bytes.len() + keys.len() * initial.len());
        let mut items = Vec::with_capacity(node.count() + keys.len());
        let mut keys = keys.iter().peekable();
        loop {
            let is_changed = |key: &&K| old.peek().is_none_or(|(next, _)| compare(key.as_ref(), next).is_le());
            let changed = keys.next_if(is_changed);
            let (key, value) = match changed {
                Some(key) => old.next_if(|(next, _)| *next == key.as_ref()).unwrap_or((key.as_ref(), initial)),
                None if let Some(item) = old.next() => item,
                None => break,
            };
            let start = values.len();
            values.extend_from_slice(value);
            if changed.is_none_or(|key| change(key, &mut values[start..])) {
                items.push((key, start..values.len()));
            }
        }
        drop(old);
        let bytes = encode(items.iter().map(|(key, value)| (*key, &values[value.clone()])));
        self.write(table, &bytes)
    }

    /// Replaces the items `indices` by `item`. If that is given, they are at most one.
    fn splice(&mut self, table: &mut StateTable, indices: Range<usize>, item: Option<Item>) -> Result<()> {
        let node = self.node(table);
        let old_size = node.bytes.len();
        let old = node.start(indices.start)..node.start(indices.end);
        let new = old.start..old.start + item.map_or(0, item_length);
        let new_end_bytes = usize::from(item.is_some()) * NARROW;
        let new_size = old_size + new.len() + new_end_bytes - old.len() - indices.len() * NARROW;
        if old_size.max(new_size) > MAX_NARROW_BYTES {
            let bytes = encode(node.items(0..indices.start).chain(item).chain(node.items(indices.end..node.count())));
            return self.write(table, &bytes);
        }

        // Two stretches move, the same way: the later items with the earlier ends, and the later ends.
        let middle = old.end..node.item_bytes + indices.start * NARROW;
        let later_ends = node.item_bytes + indices.end * NARROW..old_size;
        let new_later_ends = new_size - later_ends.len();
        let value_end = self.offset + old_size;
        if new_size > old_size {
            table.splice(&mut self.entry, value_end..value_end, new_size - old_size)?;
        }
        let bytes = self.bytes_mut(table);
        if new_size > old_size {
            bytes.copy_within(later_ends, new_later_ends);
            bytes.copy_within(middle, new.end);
        } else {
            bytes.copy_within(middle, new.end);
            bytes.copy_within(later_ends, new_later_ends);
        }
        let shift = (new.end as u16).wrapping_sub(old.end as u16);
        for end in bytes[new_later_ends..new_size].as_chunks_mut().0 {
            *end = u16::from_le_bytes(*end).wrapping_add(shift).to_le_bytes();
        }
        if let Some(item) = item {
            bytes[new_later_ends - NARROW..new_later_ends].copy_from_slice(&(new.end as u16).to_le_bytes());
            write_item(&mut bytes[new], item);
        }
        if new_size < old_size {
            table.splice(&mut self.entry, self.offset + new_size..value_end, 0)?;
        }
        Ok(())
    }
}

#[inline]
fn item_in(node: &mut [u8], index: usize) -> (&[u8], &mut [u8]) {
    let (key, end) = Node::new(node).span(index);
    let (key, value) = node[key.start..end].split_at_mut(key.len());
    (key, value)
}
