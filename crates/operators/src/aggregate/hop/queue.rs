//! The panes of one key that are in the window that closes next.
//!
//! They are a queue, which is kept as two stacks. The older one holds, for each pane, the merge of it and all after it
//! in that stack. The newer one is merged as it grows. So a window costs a few merges, however many panes it has.
//!
//! ```text
//! queue: start of the next window: i64 | the older stack | the newer stack | the merge of the newer stack, if any
//! stack: reference to the stack below, or zeros | number of panes: u32 | panes, from the bottom
//! pane:  start: i64 | rank: u32 | length of the state: u64 | state
//! ```
//!
//! A stack that has grown large moves to the [overflow table](crate::aggregate::overflow), and a new one starts on top
//! of it. States have all their pieces in them. Numbers are little-endian.

use weir_core::Result;

use crate::aggregate::byte_list::{ByteList, first_bytes, read_i64, read_u32};
use crate::aggregate::merger::Merger;
use crate::aggregate::overflow::{self, Access, REFERENCE_BYTES};
use crate::state::{KeyGroup, StateTable};

/// A stack with more bytes than this moves to the overflow table when another pane comes.
const MAX_STACK_BYTES: usize = 1 << 10;

const NO_REFERENCE: [u8; REFERENCE_BYTES] = [0; REFERENCE_BYTES];

/// A pane, but for its state.
#[derive(Clone, Copy)]
pub struct Pane {
    pub start: i64,
    pub rank: u32,
}

/// Where the lower parts of a key's stacks are.
pub struct Storage<'a, 't> {
    pub overflow: &'a mut StateTable<'t>,
    pub group: KeyGroup,
}

/// The top part of a stack, which is empty only if all of the stack is.
#[derive(Default)]
struct Stack {
    below: [u8; REFERENCE_BYTES],
    panes: Vec<Pane>,
    states: ByteList,
}

impl Stack {
    fn clear(&mut self) {
        self.below = NO_REFERENCE;
        self.panes.clear();
        self.states.clear();
    }

    /// Replaces it by the stack that `bytes` start with, and gives the rest of them.
    fn read<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        self.clear();
        self.below = first_bytes(bytes);
        let count = read_u32(&bytes[REFERENCE_BYTES..]);
        let mut rest = &bytes[REFERENCE_BYTES + 4..];
        for _ in 0..count {
            self.panes.push(Pane { start: read_i64(rest), rank: read_u32(&rest[8..]) });
            let (state, next) = rest[20..].split_at(read_i64(&rest[12..]) as usize);
            self.states.push(state);
            rest = next;
        }
        rest
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.below);
        out.extend((self.panes.len() as u32).to_le_bytes());
        for (pane, state) in self.panes.iter().zip(self.states.iter()) {
            out.extend(pane.start.to_le_bytes());
            out.extend(pane.rank.to_le_bytes());
            out.extend((state.len() as u64).to_le_bytes());
            out.extend_from_slice(state);
        }
    }

    fn push(&mut self, pane: Pane, state: &[u8], storage: &mut Storage) -> Result<()> {
        if self.states.byte_count() + self.panes.len() * size_of::<Pane>() > MAX_STACK_BYTES {
            let mut bytes = Vec::new();
            self.write(&mut bytes);
            self.clear();
            self.below = overflow::store(storage.overflow, storage.group, &bytes)?;
        }
        self.panes.push(pane);
        self.states.push(state);
        Ok(())
    }

    fn pop(&mut self, storage: &mut Storage) -> Result<()> {
        self.panes.pop();
        self.states.pop();
        if self.panes.is_empty() && self.below != NO_REFERENCE {
            let below = overflow::read(storage.overflow, storage.group, &self.below, Access::Take)?;
            self.read(&below);
        }
        Ok(())
    }
}

/// The queue of one key at a time. Its older stack is empty only if all of it is, once it has been moved on.
pub struct Queue<'a> {
    merger: &'a Merger,
    /// The start of the window that closes next, unless the queue is empty.
    pub next_start: i64,
    /// The oldest pane is on top.
    older: Stack,
    /// The newest pane is on top.
    newer: Stack,
    /// The merge of all of `newer`, unless that is empty.
    newer_merged: ByteList,
    scratch: ByteList,
}

impl<'a> Queue<'a> {
    pub fn new(merger: &'a Merger) -> Self {
        Self {
            merger,
            next_start: 0,
            older: Stack::default(),
            newer: Stack::default(),
            newer_merged: ByteList::default(),
            scratch: ByteList::default(),
        }
    }

    /// Replaces it by the queue in the `value` of an entry. An empty value is an empty queue.
    pub fn read(&mut self, value: &[u8]) {
        self.newer_merged.clear();
        if value.is_empty() {
            self.older.clear();
            self.newer.clear();
            return;
        }
        self.next_start = read_i64(value);
        let merged = self.newer.read(self.older.read(&value[8..]));
        if !self.newer.panes.is_empty() {
            self.newer_merged.push(merged);
        }
    }

    /// Replaces `out` by the value of its entry.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.clear();
        out.extend(self.next_start.to_le_bytes());
        self.older.write(out);
        self.newer.write(out);
        out.extend_from_slice(self.newer_merged.last());
    }

    /// The oldest pane, unless it is empty.
    pub fn oldest(&self) -> Option<Pane> {
        self.older.panes.last().copied()
    }

    /// Adds a pane that is later than all others. Its `state` has all its pieces in it, and no credit.
    pub fn push(&mut self, pane: Pane, state: &[u8], storage: &mut Storage) -> Result<()> {
        if self.older.panes.is_empty() {
            return self.older.push(pane, state, storage);
        }
        self.newer.push(pane, state, storage)?;
        if self.newer_merged.is_empty() {
            self.newer_merged.push(self.merger.initial());
        }
        self.merger.merge_into_last(&mut self.newer_merged, state);
        self.merger.compact_last_if_due(&mut self.newer_merged)
    }

    /// Adds a pane that is earlier than all others, whose `state` is merged with those of the older stack already.
    pub fn push_merged_front(&mut self, pane: Pane, state: &[u8], storage: &mut Storage) -> Result<()> {
        self.older.push(pane, state, storage)
    }

    /// Adds to `out` the merge of all its panes. It must not be empty.
    pub fn merge_all(&self, out: &mut ByteList) {
        out.push(self.older.states.last());
        if !self.newer_merged.is_empty() {
            self.merger.merge_into_last(out, self.newer_merged.last());
        }
    }

    /// Drops the panes that are before `next_start`.
    pub fn move_on(&mut self, next_start: i64, storage: &mut Storage) -> Result<()> {
        self.next_start = next_start;
        while self.oldest().is_some_and(|pane| pane.start < next_start) {
            self.older.pop(storage)?;
        }
        if !self.older.panes.is_empty() {
            return Ok(());
        }
        self.newer_merged.clear();
        while let Some(&pane) = self.newer.panes.last() {
            if pane.start >= next_start {
                self.scratch.clear();
                self.scratch.push(self.newer.states.last());
                if !self.older.panes.is_empty() {
                    self.merger.merge_into_last(&mut self.scratch, self.older.states.last());
                    self.merger.compact_last_if_due(&mut self.scratch)?;
                }
                self.older.push(pane, self.scratch.last(), storage)?;
            }
            self.newer.pop(storage)?;
        }
        Ok(())
    }
}
