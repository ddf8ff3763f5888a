//! A queue of a fold's states that knows their total, and of which only the two ends are at hand.
//!
//! ```text
//! oldest                                                    newest
//! [ front ] [ block ] [ block ] [ block ] ... [ block ] [ back ]
//!           └─ in the history; their totals are a queue ─┘
//! ```
//!
//! Each item of the **front** knows the total of itself and of the newer ones there, and the **back** knows its own
//! total. A full back becomes a **block** in the partition's history, and an empty front takes the oldest block. The
//! blocks' totals are the items of another such queue. So a step reads O(log n) items at worst, and O(1) on average.
//!
//! ```text
//! queue: length: varint | unless that is 0: the front: items | the back: items | the queue of any blocks
//! items: count: varint | for each, oldest first: its position less the one before: varint | its state
//! block: in the history, its number: u64, big-endian, maps to its items. That number is the position of its total.
//! ```

use weir_core::Result;

use super::partitions::{history_of, next_number};
use crate::over::fold::Fold;
use crate::state::{EntryId, StateTable};
use crate::value_reader::{ValueReader, write_varint};

const BLOCK_ITEMS: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Item<S> {
    pub position: i64,
    pub state: S,
}

/// What a queue needs to merge its states and to reach its blocks.
pub(super) struct Storage<'a, 't, F> {
    pub fold: &'a mut F,
    pub table: &'a mut StateTable<'t>,
    pub root: EntryId,
    /// Its contents mean nothing between calls.
    pub buffer: &'a mut Vec<u8>,
}

pub(super) struct Queue<F: Fold> {
    length: u64,
    /// Newest first. Each item stands beside the total of itself and of those before it here.
    front: Vec<(Item<F::State>, F::State)>,
    /// `None` if there are no blocks.
    blocks: Option<Box<Self>>,
    blocks_total: Option<F::State>,
    /// Oldest first.
    back: Vec<Item<F::State>>,
    back_total: Option<F::State>,
}

impl<F: Fold> Queue<F> {
    pub fn new() -> Self {
        Self { length: 0, front: Vec::new(), blocks: None, blocks_total: None, back: Vec::new(), back_total: None }
    }

    #[inline]
    pub fn length(&self) -> u64 {
        self.length
    }

    /// The merge of all its states.
    #[inline]
    pub fn total(&self, fold: &F) -> Option<F::State> {
        let front_total = self.front.last().map(|&(_, total)| total);
        fold.merge_any(fold.merge_any(front_total, self.blocks_total), self.back_total)
    }

    #[inline]
    pub fn push(&mut self, item: Item<F::State>, storage: &mut Storage<F>) -> Result<()> {
        if self.back.len() >= BLOCK_ITEMS {
            self.empty_back(storage)?;
        }
        self.back_total = storage.fold.merge_any(self.back_total, Some(item.state));
        self.back.push(item);
        self.length += 1;
        Ok(())
    }

    #[inline]
    pub fn oldest(&mut self, storage: &mut Storage<F>) -> Result<Option<Item<F::State>>> {
        if self.front.is_empty() && self.length > 0 {
            self.fill_front(storage)?;
        }
        Ok(self.front.last().map(|&(item, _)| item))
    }

    /// Removes the oldest item, if there is one and its position `is_due`.
    #[inline]
    pub fn pop_if(
        &mut self,
        storage: &mut Storage<F>,
        is_due: impl FnOnce(i64) -> bool,
    ) -> Result<Option<Item<F::State>>> {
        let oldest = self.oldest(storage)?.filter(|item| is_due(item.position));
        if oldest.is_some() {
            self.front.pop();
            self.length -= 1;
        }
        Ok(oldest)
    }

    fn empty_back(&mut self, storage: &mut Storage<F>) -> Result<()> {
        if self.front.is_empty() && self.blocks.is_none() {
            self.move_back_to_front(storage.fold);
            return Ok(());
        }
        let Some(state) = self.back_total.take() else { return Ok(()) };
        let mut history = history_of(storage.table, storage.root, storage.buffer)?;
        let number = next_number(&history, storage.table)?;
        storage.buffer.clear();
        write_items(storage.fold, self.back.drain(..), storage.buffer);
        history.insert(storage.table, &number.to_be_bytes(), storage.buffer)?;

        let blocks = self.blocks.get_or_insert_with(|| Box::new(Self::new()));
        blocks.push(Item { position: number as i64, state }, storage)?;
        self.blocks_total = blocks.total(storage.fold);
        Ok(())
    }

    fn fill_front(&mut self, storage: &mut Storage<F>) -> Result<()> {
        let Some(blocks) = &mut self.blocks else {
            self.move_back_to_front(storage.fold);
            return Ok(());
        };
        let key = blocks.pop_if(storage, |_| true)?.ok_or_else(ValueReader::damaged)?.position.to_be_bytes();
        self.blocks_total = blocks.total(storage.fold);
        if blocks.length == 0 {
            self.blocks = None;
        }
        let mut history = history_of(storage.table, storage.root, storage.buffer)?;
        let block = history.get(storage.table, &key)?.ok_or_else(ValueReader::damaged)?;
        self.read_front(storage.fold, &mut ValueReader::new(block))?;
        history.remove(storage.table, &key)?;
        Ok(())
    }

    #[inline]
    fn move_back_to_front(&mut self, fold: &F) {
        self.front.extend(self.back.iter().rev().map(|&item| (item, item.state)));
        self.back.clear();
        self.back_total = None;
        self.total_front(fold);
    }

    fn read_front(&mut self, fold: &mut F, reader: &mut ValueReader) -> Result<()> {
        read_items(fold, reader, |item| self.front.push((item, item.state)))?;
        self.front.reverse();
        self.total_front(fold);
        Ok(())
    }

    #[inline]
    fn total_front(&mut self, fold: &F) {
        for index in 1..self.front.len() {
            self.front[index].1 = fold.merge(self.front[index].0.state, self.front[index - 1].1);
        }
    }

    /// Replaces its contents by what [`Self::write`] wrote. No bytes at all stand for an empty queue.
    pub fn read(&mut self, fold: &mut F, reader: &mut ValueReader) -> Result<()> {
        self.front.clear();
        self.back.clear();
        self.back_total = None;
        self.blocks_total = None;
        let old_blocks = self.blocks.take();
        self.length = if reader.rest().is_empty() { 0 } else { reader.varint()? };
        if self.length == 0 {
            return Ok(());
        }
        self.read_front(fold, reader)?;
        read_items(fold, reader, |item| self.back.push(item))?;
        self.back_total = self.back.iter().map(|item| item.state).reduce(|total, state| fold.merge(total, state));
        if self.length == (self.front.len() + self.back.len()) as u64 {
            return Ok(());
        }
        let blocks = self.blocks.insert(old_blocks.unwrap_or_else(|| Box::new(Self::new())));
        blocks.read(fold, reader)?;
        self.blocks_total = blocks.total(fold);
        Ok(())
    }

    pub fn write(&self, fold: &F, out: &mut Vec<u8>) {
        write_varint(self.length, out);
        if self.length == 0 {
            return;
        }
        write_items(fold, self.front.iter().rev().map(|&(item, _)| item), out);
        write_items(fold, self.back.iter().copied(), out);
        if let Some(blocks) = &self.blocks {
            blocks.write(fold, out);
        }
    }
}

#[inline]
fn write_items<F: Fold>(fold: &F, items: impl ExactSizeIterator<Item = Item<F::State>>, out: &mut Vec<u8>) {
    write_varint(items.len() as u64, out);
    let mut previous = 0;
    for item in items {
        write_varint(item.position.wrapping_sub(previous) as u64, out);
        fold.write(item.state, out);
        previous = item.position;
    }
}

#[inline]
fn read_items<F: Fold>(fold: &mut F, reader: &mut ValueReader, mut visit: impl FnMut(Item<F::State>)) -> Result<()> {
    let mut position: i64 = 0;
    for _ in 0..reader.varint()? {
        position = position.wrapping_add(reader.varint()? as i64);
        visit(Item { position, state: fold.read(reader)? });
    }
    Ok(())
}
