//! Copies of the items of sorted maps, back to back in one buffer.

use weir_core::short_bytes;

#[derive(Clone, Copy)]
struct Span {
    /// The index of the item's join key.
    join_key: u32,
    start: usize,
    value_start: usize,
    end: usize,
}

/// Items that have been read from a side's maps, or are about to be written to them.
#[derive(Default)]
pub(super) struct Items {
    bytes: Vec<u8>,
    spans: Vec<Span>,
}

impl Items {
    #[inline]
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    #[inline]
    pub fn byte_count(&self) -> usize {
        self.bytes.len()
    }

    /// Adds an item, given the parts of its key and of its value.
    #[inline(always)]
    pub fn push(&mut self, join_key: u32, key: &[&[u8]], value: &[&[u8]]) {
        let start = self.bytes.len();
        key.iter().for_each(|part| short_bytes::append(part, &mut self.bytes));
        let value_start = self.bytes.len();
        value.iter().for_each(|part| short_bytes::append(part, &mut self.bytes));
        self.spans.push(Span { join_key, start, value_start, end: self.bytes.len() });
    }

    #[inline]
    pub fn join_key(&self, index: usize) -> u32 {
        self.spans[index].join_key
    }

    #[inline]
    pub fn key(&self, index: usize) -> &[u8] {
        let span = self.spans[index];
        &self.bytes[span.start..span.value_start]
    }

    #[inline]
    pub fn value(&self, index: usize) -> &[u8] {
        let span = self.spans[index];
        &self.bytes[span.value_start..span.end]
    }

    /// Keeps the first `length` items.
    pub fn truncate(&mut self, length: usize) {
        self.spans.truncate(length);
        self.bytes.truncate(self.spans.last().map_or(0, |span| span.end));
    }
}
