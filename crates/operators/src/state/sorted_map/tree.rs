//! The shape of the tree: how a leaf is found, and how nodes are split and merged after one has changed.
//!
//! No node is empty. A **height** counts the levels below a node, so that of a leaf is 0.

use std::ops::{Bound, Range};

use weir_core::{Error, Result};

use super::node::{MAX_NODE_BYTES, Node, Place, Target, encode};
use crate::state::{EntryId, Key, KeyGroup, StateTable};

/// A node that shrinks below this is merged with a neighbour, if both fit in [`MAX_MERGED_BYTES`].
const MIN_NODE_BYTES: usize = MAX_NODE_BYTES / 4;
const MAX_MERGED_BYTES: usize = MAX_NODE_BYTES * 7 / 8;

/// The keys of pages need no allocation up to this length.
const SHORT_KEY_BYTES: usize = 64;

const PAGE_NUMBER_BYTES: usize = size_of::<u64>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forwards,
    Backwards,
}

/// What stands between the header and a root that is a branch.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Summary {
    height: u8,
    item_count: u64,
    next_page: u64,
}

impl Summary {
    const BYTES: usize = 18;

    /// `None` if the map that these are the `bytes` of is inline.
    #[inline]
    fn read(bytes: &[u8]) -> Option<Self> {
        let [0, height, rest @ ..] = bytes else { return None };
        let (item_count, rest) = rest.split_first_chunk()?;
        let next_page = u64::from_le_bytes(*rest.first_chunk()?);
        Some(Self { height: *height, item_count: u64::from_le_bytes(*item_count), next_page })
    }

    #[inline]
    fn write(self, bytes: &mut [u8]) {
        bytes[..2].copy_from_slice(&[0, self.height]);
        bytes[2..10].copy_from_slice(&self.item_count.to_le_bytes());
        bytes[10..Self::BYTES].copy_from_slice(&self.next_page.to_le_bytes());
    }
}

/// The entry that a map lives in.
#[derive(Debug)]
pub struct Root {
    pub entry: EntryId,
    pub header_length: usize,
}

impl Root {
    #[inline]
    fn summary(&self, table: &StateTable) -> Option<Summary> {
        Summary::read(&table.value(self.entry)[self.header_length..])
    }

    #[inline]
    fn inline_leaf(&self) -> Place {
        Place { entry: self.entry, offset: self.header_length }
    }

    #[inline]
    fn branch(&self) -> Place {
        Place { entry: self.entry, offset: self.header_length + Summary::BYTES }
    }

    #[inline]
    pub fn item_count(&self, table: &StateTable) -> usize {
        match self.summary(table) {
            Some(summary) => summary.item_count as usize,
            None => self.inline_leaf().node(table).count(),
        }
    }

    /// The leaf in which `target` is or belongs.
    #[inline]
    pub fn leaf(&self, table: &mut StateTable, target: Target) -> Result<Place> {
        let Some(summary) = self.summary(table) else { return Ok(self.inline_leaf()) };
        let mut tree = Tree::new(table, self.entry, summary);
        let mut place = self.branch();
        for _ in 0..summary.height {
            let index = place.node(table).child_index(target);
            place = tree.child(table, place, index)?;
        }
        Ok(place)
    }

    /// Calls `visit` with each leaf and the indices of its items that are within the bound, until it returns false.
    #[inline]
    pub fn scan(
        &self,
        table: &mut StateTable,
        from: Bound<&[u8]>,
        direction: Direction,
        mut visit: impl FnMut(&mut StateTable, Place, Range<usize>) -> bool,
    ) -> Result<()> {
        if let Some(summary) = self.summary(table) {
            let mut tree = Tree::new(table, self.entry, summary);
            tree.scan(table, self.branch(), summary.height, from, direction, &mut visit)?;
        } else {
            scan_leaf(table, self.inline_leaf(), from, direction, &mut visit);
        }
        Ok(())
    }

    /// Has `change` alter the leaf of `target`, and then mends the tree.
    #[inline]
    pub fn edit<R>(
        &mut self,
        table: &mut StateTable,
        target: Target,
        change: impl FnOnce(&mut StateTable, &mut Place) -> Result<R>,
    ) -> Result<R> {
        let Some(summary) = self.summary(table) else {
            let mut leaf = self.inline_leaf();
            let result = change(table, &mut leaf)?;
            self.entry = leaf.entry;
            if leaf.is_overfull(table) {
                let summary = Summary { height: 0, item_count: leaf.node(table).count() as u64, next_page: 0 };
                let mut tree = Tree::new(table, self.entry, summary);
                tree.is_appending = matches!(target, Target::Last);
                self.reshape(table, &mut tree)?;
            }
            return Ok(result);
        };
        let mut tree = Tree::new(table, self.entry, summary);
        let mut branch = self.branch();
        let result = tree.edit(table, &mut branch, summary.height, target, change)?;
        self.entry = branch.entry;
        if tree.is_reshaped || tree.summary != summary {
            self.reshape(table, &mut tree)?;
        }
        Ok(result)
    }

    /// Adds levels while the root is too large, takes them away while it has one child, and stores the summary.
    fn reshape(&mut self, table: &mut StateTable, tree: &mut Tree) -> Result<()> {
        loop {
            let height = tree.summary.height;
            let node = if height == 0 { self.inline_leaf() } else { self.branch() }.node(table);
            if must_split(node, height) {
                let bytes = node.bytes.to_vec();
                let (number, child) = tree.add_page(table, &bytes)?;
                let branch = encode(std::iter::once((&[][..], &number.to_le_bytes()[..])));
                tree.summary.height += 1;
                self.write(table, tree.summary, &branch)?;
                let mut branch = self.branch();
                tree.split(table, &mut branch, 0, child, height)?;
                self.entry = branch.entry;
            } else if height > 0 && node.count() == 1 {
                let child = tree.child(table, self.branch(), 0)?;
                let bytes = child.node(table).bytes.to_vec();
                table.remove(child.entry)?;
                tree.summary.height -= 1;
                self.write(table, tree.summary, &bytes)?;
            } else {
                if height > 0 {
                    tree.summary.write(&mut table.value_mut(self.entry)[self.header_length..]);
                }
                return Ok(());
            }
        }
    }

    /// Replaces the root's `node`.
    fn write(&mut self, table: &mut StateTable, summary: Summary, node: &[u8]) -> Result<()> {
        let summary_bytes = if summary.height == 0 { 0 } else { Summary::BYTES };
        let old = self.header_length..table.value(self.entry).len();
        let bytes = table.splice(&mut self.entry, old, summary_bytes + node.len())?;
        if summary.height > 0 {
            summary.write(bytes);
        }
        bytes[summary_bytes..].copy_from_slice(node);
        Ok(())
    }

    /// Removes all pages, and leaves the root as it is.
    #[inline]
    pub fn free_pages(&self, table: &mut StateTable) -> Result<()> {
        let Some(summary) = self.summary(table) else { return Ok(()) };
        Tree::new(table, self.entry, summary).free_below(table, self.branch(), summary.height)
    }
}

/// A map that has pages, for the length of one operation.
struct Tree {
    summary: Summary,
    group: KeyGroup,
    /// The key of a page is built in one of these: in the second if the first is too short.
    short_key: [u8; SHORT_KEY_BYTES],
    long_key: Vec<u8>,
    key_length: usize,
    /// Whether the change is at the end of the map. A split then leaves the earlier node full.
    is_appending: bool,
    /// Whether a page has been added or removed.
    is_reshaped: bool,
}

impl Tree {
    #[inline]
    fn new(table: &StateTable, root: EntryId, summary: Summary) -> Self {
        let root_key = table.key(root);
        let key_length = root_key.len() + PAGE_NUMBER_BYTES;
        let mut short_key = [0; SHORT_KEY_BYTES];
        let mut long_key = Vec::new();
        if key_length <= SHORT_KEY_BYTES {
            short_key[..root_key.len()].copy_from_slice(root_key);
        } else {
            long_key = [root_key, &[0; PAGE_NUMBER_BYTES]].concat();
        }
        Self { summary, group: root.group(), short_key, long_key, key_length, is_appending: true, is_reshaped: false }
    }

    #[inline]
    fn page_key(&mut self, number: u64) -> Key<'_> {
        let key = self.short_key.get_mut(..self.key_length).unwrap_or(&mut self.long_key);
        key[self.key_length - PAGE_NUMBER_BYTES..].copy_from_slice(&number.to_le_bytes());
        Key::in_group(self.group, key)
    }

    /// The page that an item of `branch` leads to.
    fn child(&mut self, table: &mut StateTable, branch: Place, index: usize) -> Result<Place> {
        let number = branch.node(table).child(index);
        let entry = table.find(self.page_key(number))?;
        let entry = entry.ok_or_else(|| Error::internal("a page of the query's state is missing"))?;
        Ok(Place { entry, offset: 0 })
    }

    fn add_page(&mut self, table: &mut StateTable, node: &[u8]) -> Result<(u64, Place)> {
        let number = self.summary.next_page;
        self.summary.next_page += 1;
        self.is_reshaped = true;
        Ok((number, Place { entry: table.page(self.page_key(number), node)?, offset: 0 }))
    }

    /// Removes `child`, and the item of `branch` that leads to it.
    fn remove_child(&mut self, table: &mut StateTable, branch: &mut Place, index: usize, child: Place) -> Result<()> {
        self.is_reshaped = true;
        table.remove(child.entry)?;
        branch.remove(table, index..index + 1)
    }

    fn free_below(&mut self, table: &mut StateTable, branch: Place, height: u8) -> Result<()> {
        for index in 0..branch.node(table).count() {
            let child = self.child(table, branch, index)?;
            if height > 1 {
                self.free_below(table, child, height - 1)?;
            }
            table.remove(child.entry)?;
        }
        Ok(())
    }

    /// Tells whether `visit` wants more.
    fn scan(
        &mut self,
        table: &mut StateTable,
        place: Place,
        height: u8,
        mut from: Bound<&[u8]>,
        direction: Direction,
        visit: &mut impl FnMut(&mut StateTable, Place, Range<usize>) -> bool,
    ) -> Result<bool> {
        if height == 0 {
            return Ok(scan_leaf(table, place, from, direction, visit));
        }
        let node = place.node(table);
        let count = node.count();
        let mut index = node.child_index(match (from, direction) {
            (Bound::Included(key) | Bound::Excluded(key), _) => Target::Key(key),
            (Bound::Unbounded, Direction::Forwards) => Target::First,
            (Bound::Unbounded, Direction::Backwards) => Target::Last,
        });
        while index < count {
            let child = self.child(table, place, index)?;
            if !self.scan(table, child, height - 1, from, direction, visit)? {
                return Ok(false);
            }
            from = Bound::Unbounded;
            index = if direction == Direction::Forwards { index + 1 } else { index.wrapping_sub(1) };
        }
        Ok(true)
    }

    /// Changes a leaf at or under `place`, and mends the nodes under `place`.
    fn edit<R>(
        &mut self,
        table: &mut StateTable,
        place: &mut Place,
        height: u8,
        target: Target,
        change: impl FnOnce(&mut StateTable, &mut Place) -> Result<R>,
    ) -> Result<R> {
        let node = place.node(table);
        let count = node.count();
        if height == 0 {
            let result = change(table, place)?;
            let node = place.node(table);
            self.summary.item_count = self.summary.item_count + node.count() as u64 - count as u64;
            if let Target::Key(key) = target
                && must_split(node, 0)
            {
                self.is_appending &= key == node.key(node.count() - 1);
            }
            return Ok(result);
        }
        let index = node.child_index(target);
        self.is_appending &= index + 1 == count;
        let mut child = self.child(table, *place, index)?;
        let old_size = child.size(table);
        let result = self.edit(table, &mut child, height - 1, target, change)?;
        let node = child.node(table);
        if node.count() == 0 {
            self.remove_child(table, place, index, child)?;
        } else if must_split(node, height - 1) {
            self.split(table, place, index, child, height - 1)?;
        } else if node.bytes.len() < old_size.min(MIN_NODE_BYTES) {
            let is_merged = index > 0 && self.merge(table, place, index - 1, height - 1)?;
            if !is_merged && index + 1 < count {
                self.merge(table, place, index, height - 1)?;
            }
        }
        Ok(result)
    }

    /// Cuts a `child` of this `height` into pieces. The item `index` of `branch` leads to it.
    fn split(
        &mut self,
        table: &mut StateTable,
        branch: &mut Place,
        index: usize,
        mut child: Place,
        height: u8,
    ) -> Result<()> {
        let node = child.node(table);
        let count = node.count();
        let mut pieces = Vec::new();
        cut(node, 0..count, min_items(height), self.is_appending, &mut pieces);
        for (position, piece) in pieces.iter().enumerate().skip(1) {
            let node = child.node(table);
            let piece_bytes = encode(node.items(piece.clone()));
            let mut separator = node.key(piece.start);
            if height == 0 {
                let common = node.key(piece.start - 1).iter().zip(separator).take_while(|(a, b)| a == b).count();
                separator = &separator[..=common];
            }
            let separator = separator.to_vec();
            let (number, _) = self.add_page(table, &piece_bytes)?;
            branch.insert(table, index + position, &separator, &number.to_le_bytes())?;
        }
        child.remove(table, pieces[0].end..count)
    }

    /// Makes one node of the children `index` and `index + 1` of `branch`, if they fit. Tells whether they did.
    fn merge(&mut self, table: &mut StateTable, branch: &mut Place, index: usize, height: u8) -> Result<bool> {
        let mut left = self.child(table, *branch, index)?;
        let right = self.child(table, *branch, index + 1)?;
        let (left_node, right_node) = (left.node(table), right.node(table));
        let (mut key, value) = right_node.item(0);
        let size = left_node.bytes.len() + right_node.bytes.len() - key.len();
        if height > 0 {
            key = branch.node(table).key(index + 1);
        }
        if size + key.len() > MAX_MERGED_BYTES {
            return Ok(false);
        }
        let items = left_node.items(0..left_node.count()).chain([(key, value)]);
        let bytes = encode(items.chain(right_node.items(1..right_node.count())));
        left.write(table, &bytes)?;
        self.remove_child(table, branch, index + 1, right)?;
        Ok(true)
    }
}

#[inline]
fn scan_leaf(
    table: &mut StateTable,
    leaf: Place,
    from: Bound<&[u8]>,
    direction: Direction,
    visit: &mut impl FnMut(&mut StateTable, Place, Range<usize>) -> bool,
) -> bool {
    let node = leaf.node(table);
    let before = |key| node.search(key).unwrap_or_else(|index| index);
    let after = |key| node.search(key).map_or_else(|index| index, |index| index + 1);
    let indices = match (from, direction) {
        (Bound::Unbounded, _) => 0..node.count(),
        (Bound::Included(key), Direction::Forwards) => before(key)..node.count(),
        (Bound::Excluded(key), Direction::Forwards) => after(key)..node.count(),
        (Bound::Included(key), Direction::Backwards) => 0..after(key),
        (Bound::Excluded(key), Direction::Backwards) => 0..before(key),
    };
    indices.is_empty() || visit(table, leaf, indices)
}

/// The fewest items that a split leaves in a node. Two in a branch keep the tree low however long its keys are.
#[inline]
fn min_items(height: u8) -> usize {
    if height == 0 { 1 } else { 2 }
}

#[inline]
fn must_split(node: Node, height: u8) -> bool {
    node.bytes.len() > MAX_NODE_BYTES && node.count() >= 2 * min_items(height)
}

/// Divides the items `indices` into `pieces` that need no split: in halves, or else just before the end.
fn cut(node: Node, indices: Range<usize>, min_items: usize, is_appending: bool, pieces: &mut Vec<Range<usize>>) {
    if node.size_of(&indices) <= MAX_NODE_BYTES || indices.len() < 2 * min_items {
        pieces.push(indices);
        return;
    }
    let latest = indices.end - min_items;
    let middle = node.start(indices.start).midpoint(node.start(indices.end));
    let is_past_middle = |&index: &usize| !is_appending && node.start(index) >= middle;
    let position = (indices.start + min_items..latest).find(is_past_middle).unwrap_or(latest);
    cut(node, indices.start..position, min_items, false, pieces);
    cut(node, position..indices.end, min_items, false, pieces);
}
