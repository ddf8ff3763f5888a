//! The old values of the entries that have changed, from which an operator makes its retractions.

use std::ops::Range;

use weir_core::short_bytes;

use super::record::Record;
use super::table::EntryId;

#[derive(Clone, Copy)]
pub(super) struct LoggedEntry {
    pub hash: u32,
    pub sequence: u32,
    pub key_length: u32,
    /// `None` for an entry that is new.
    pub old_length: Option<u32>,
}

/// The entries of one segment that have changed, each once.
#[derive(Default)]
pub(super) struct ChangeLog {
    pub entries: Vec<LoggedEntry>,
    /// The key and then the old value of each.
    pub bytes: Vec<u8>,
}

impl ChangeLog {
    /// Notes a `record` that is about to change, or that `is_new`.
    #[inline]
    pub fn push(&mut self, record: Record, is_new: bool, sequence: u32) {
        let key = record.key();
        short_bytes::append(key, &mut self.bytes);
        let mut old_length = None;
        if !is_new {
            short_bytes::append(record.value(), &mut self.bytes);
            old_length = Some(record.value().len() as u32);
        }
        self.entries.push(LoggedEntry { hash: record.hash(), sequence, key_length: key.len() as u32, old_length });
    }

    pub fn memory_bytes(&self) -> usize {
        self.entries.capacity() * size_of::<LoggedEntry>() + self.bytes.capacity()
    }
}

/// An entry whose value differs from what it was.
pub struct EntryChange<'a> {
    /// Its key.
    pub key: &'a [u8],
    /// The value that it had. `None` if it is new.
    pub old_value: Option<&'a [u8]>,
    /// Where it is now. `None` if it has been removed.
    pub entry: Option<EntryId>,
}

pub(super) struct ChangeSpan {
    pub key: Range<usize>,
    /// The old value follows the key.
    pub old_length: Option<u32>,
    pub entry: Option<EntryId>,
    pub sequence: u32,
}

/// What [`StateTable::take_changes`](super::StateTable::take_changes) gives.
#[derive(Default)]
pub struct EntryChanges {
    pub(super) spans: Vec<ChangeSpan>,
    pub(super) bytes: Vec<u8>,
}

impl EntryChanges {
    /// Whether no entry has changed.
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// Each entry that has changed, once.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = EntryChange<'_>> + Clone {
        self.spans.iter().map(|span| EntryChange {
            key: &self.bytes[span.key.clone()],
            old_value: span.old_length.map(|length| &self.bytes[span.key.end..][..length as usize]),
            entry: span.entry,
        })
    }
}
