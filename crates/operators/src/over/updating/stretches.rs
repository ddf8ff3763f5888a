//! Reads the rows around some changes out of their partitions, with the changes applied.

use std::ops::{Bound, Range};

use weir_core::Result;
use weir_core::row_codec::RowCodec;

use super::NUMBER_BYTES;
use super::reach::{Reaches, Role, Walk};
use super::summaries::FarContext;
use crate::state::{SortedMap, StateTable};

/// Copies of the items of a sorted map.
#[derive(Default)]
pub(super) struct Items {
    bytes: Vec<u8>,
    places: Vec<Place>,
}

#[derive(Clone, Copy)]
struct Place {
    start: usize,
    sort_key_length: u32,
    key_length: u32,
    value_length: u32,
    is_stored: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Item<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    /// The start of the key.
    pub sort_key: &'a [u8],
    /// Whether it is in the map. The value of a new row has only its flags.
    pub is_stored: bool,
}

impl Items {
    #[inline]
    pub fn push(&mut self, item: Item) {
        self.push_parts(item.sort_key, [&item.key[item.sort_key.len()..], &[]], item.value, item.is_stored);
    }

    /// Adds the item whose key is a `sort_key` and the two parts of a `rest`.
    #[inline]
    pub fn push_parts(&mut self, sort_key: &[u8], rest: [&[u8]; 2], value: &[u8], is_stored: bool) {
        self.places.push(Place {
            start: self.bytes.len(),
            sort_key_length: sort_key.len() as u32,
            key_length: (sort_key.len() + rest[0].len() + rest[1].len()) as u32,
            value_length: value.len() as u32,
            is_stored,
        });
        for part in [sort_key, rest[0], rest[1], value] {
            self.bytes.extend_from_slice(part);
        }
    }

    #[inline]
    pub fn get(&self, index: usize) -> Item<'_> {
        let place = self.places[index];
        let (key, rest) = self.bytes[place.start..].split_at(place.key_length as usize);
        let sort_key = &key[..place.sort_key_length as usize];
        Item { key, value: &rest[..place.value_length as usize], sort_key, is_stored: place.is_stored }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Item<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.places.clear();
    }
}

/// Adjacent rows of one partition: those that some changes affect, and the context on both sides.
pub(super) struct Stretch {
    /// The index of its partition among those that are loaded together.
    pub partition: usize,
    pub rows: Range<usize>,
    pub evaluated: Range<usize>,
    /// Which of the removed items it has.
    pub removed: Range<usize>,
    /// The rows from this one on are after all that the map has.
    pub first_appended: usize,
    pub far: Option<Box<FarContext>>,
}

impl Stretch {
    /// The row that is `offset` rows of the partition from an evaluated `row`, or else an end of the stretch.
    #[inline]
    pub fn row_at(&self, row: usize, offset: i64) -> usize {
        if let Some(far) = &self.far {
            let from_first = offset.saturating_add((row - self.evaluated.start) as i64);
            if far.offsets.last().is_some_and(|&last| from_first <= last) {
                return self.rows.start + far.offsets.partition_point(|&other| other < from_first);
            }
        }
        row.saturating_add_signed(offset as isize).clamp(self.rows.start, self.rows.end)
    }
}

/// Stretches of some partitions, one after another.
#[derive(Default)]
pub(super) struct Stretches {
    pub all: Vec<Stretch>,
    pub rows: Items,
    pub removed: Items,
}

impl Stretches {
    #[inline]
    pub fn sort_key(&self, row: usize) -> &[u8] {
        self.rows.get(row).sort_key
    }

    /// The rows that are to be evaluated.
    pub fn evaluated(&self) -> impl Iterator<Item = usize> {
        self.all.iter().flat_map(|stretch| stretch.evaluated.clone())
    }

    /// Moves the rows of a `far` context to the start of the stretch with this `index`. They are the last rows now, and
    /// are in reverse order.
    pub fn prepend(&mut self, index: usize, far: FarContext) {
        let count = far.offsets.len();
        let start = self.all[index].rows.start;
        let places = &mut self.rows.places[start..];
        places.rotate_right(count);
        places[..count].reverse();
        for stretch in &mut self.all[index..] {
            stretch.rows = stretch.rows.start + count..stretch.rows.end + count;
            stretch.evaluated = stretch.evaluated.start + count..stretch.evaluated.end + count;
            stretch.first_appended += count;
        }
        self.all[index].rows.start = start;
        self.all[index].far = Some(Box::new(far));
    }

    /// Each far context, with its stretch.
    pub fn far_contexts(&self) -> impl Iterator<Item = (&Stretch, &FarContext)> {
        self.all.iter().filter_map(|stretch| Some((stretch, stretch.far.as_deref()?)))
    }

    pub fn clear(&mut self) {
        self.all.clear();
        self.rows.clear();
        self.removed.clear();
    }
}

/// Loads the stretches of one partition after another.
pub(super) struct Loader<'a> {
    order: &'a RowCodec,
    /// For the first stretch of a partition.
    first_backwards: Walk<'a>,
    backwards: Walk<'a>,
    forwards: Walk<'a>,
    /// The key of the stored row that follows the last stretch.
    next_key: Vec<u8>,
}

impl<'a> Loader<'a> {
    pub fn new(order: &'a RowCodec, reaches: &'a Reaches) -> Self {
        Self {
            order,
            first_backwards: Walk::backwards(reaches),
            backwards: Walk::backwards(reaches),
            forwards: Walk::forwards(reaches),
            next_key: Vec::new(),
        }
    }

    /// One that leaves out the far context of each partition's first stretch.
    pub fn without_far_context(order: &'a RowCodec, reaches: &'a Reaches) -> Self {
        Self { first_backwards: Walk::backwards_near(reaches), ..Self::new(order, reaches) }
    }

    /// Adds to `out` the stretches of a `partition` that has these `changes`, which are in order.
    ///
    /// A change that [is stored](Item::is_stored) deletes the first copy of its row, and has the number 0.
    pub fn load(
        &mut self,
        partition: usize,
        changes: &Items,
        map: &SortedMap,
        table: &mut StateTable,
        out: &mut Stretches,
    ) -> Result<()> {
        let mut pending = 0..changes.len();
        while !pending.is_empty() {
            let mut stretch = self.load_before(partition, changes.get(pending.start), map, table, out)?;
            self.load_after(&mut stretch, changes, &mut pending, map, table, out)?;
            out.all.push(stretch);
        }
        Ok(())
    }

    /// Starts a stretch with the rows before a `change`. If those run into the last stretch, that goes on.
    fn load_before(
        &mut self,
        partition: usize,
        change: Item,
        map: &SortedMap,
        table: &mut StateTable,
        out: &mut Stretches,
    ) -> Result<Stretch> {
        let follows_stretch = out.all.last().is_some_and(|last| last.partition == partition);
        let start = out.rows.len();
        let mut context_count = 0;
        let mut is_apart = false;
        let walk = if follows_stretch { &mut self.backwards } else { &mut self.first_backwards };
        walk.start(change.sort_key);
        map.scan_back(table, Bound::Excluded(change.key), |key, value| {
            if follows_stretch && key < self.next_key.as_slice() {
                return false;
            }
            let item = stored_item(self.order, key, value);
            let role = walk.step(item.sort_key, value);
            is_apart = role == Role::Beyond;
            if !is_apart {
                context_count += usize::from(role == Role::Context);
                out.rows.push(item);
            }
            !is_apart
        })?;
        out.rows.places[start..].reverse();

        let evaluated = start + context_count..start + context_count;
        let removed = out.removed.len()..out.removed.len();
        let new = Stretch { partition, rows: start..start, evaluated, removed, first_appended: start, far: None };
        Ok(out.all.pop_if(|_| follows_stretch && !is_apart).unwrap_or(new))
    }

    /// Merges the `pending` changes with the stored rows, until a row is beyond the last change that it has taken.
    fn load_after(
        &mut self,
        stretch: &mut Stretch,
        changes: &Items,
        pending: &mut Range<usize>,
        map: &SortedMap,
        table: &mut StateTable,
        out: &mut Stretches,
    ) -> Result<()> {
        let Self { order, forwards: walk, next_key, .. } = self;
        let take_change = |change: Item, stretch: &mut Stretch, walk: &mut Walk, rows: &mut Items| {
            walk.start(change.sort_key);
            if !change.is_stored {
                rows.push(change);
            }
            stretch.evaluated.end = rows.len();
        };
        let mut has_ended = true;
        stretch.first_appended = out.rows.len();
        map.scan(table, Bound::Included(changes.get(pending.start).key), |key, value| {
            let item = stored_item(order, key, value);
            let mut is_deleted = false;
            while !is_deleted
                && let Some(change) = pending.clone().next().map(|index| changes.get(index))
                && change.key <= key
            {
                pending.start += 1;
                take_change(change, stretch, walk, &mut out.rows);
                is_deleted = change.is_stored && key.starts_with(&change.key[..change.key.len() - NUMBER_BYTES]);
            }
            if is_deleted {
                out.removed.push(item);
            } else {
                let role = walk.step(item.sort_key, value);
                has_ended = role != Role::Beyond;
                if has_ended {
                    out.rows.push(item);
                } else {
                    key.clone_into(next_key);
                }
                if role == Role::Affected {
                    stretch.evaluated.end = out.rows.len();
                }
            }
            stretch.first_appended = out.rows.len();
            has_ended
        })?;
        if has_ended {
            pending.for_each(|index| take_change(changes.get(index), stretch, walk, &mut out.rows));
        }
        stretch.rows.end = out.rows.len();
        stretch.removed.end = out.removed.len();
        Ok(())
    }
}

#[inline]
pub(super) fn stored_item<'a>(order: &RowCodec, key: &'a [u8], value: &'a [u8]) -> Item<'a> {
    let sort_key = order.split_row(key).map_or(key, |(sort_key, _)| sort_key);
    Item { key, value, sort_key, is_stored: true }
}
