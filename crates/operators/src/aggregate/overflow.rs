//! Bytes that have been moved out of an entry, so that a checkpoint need not write them each time that it changes.
//!
//! They are kept in an **overflow table**, in the key group of that entry, cut into pages that never change.
//!
//! | Key | Value |
//! |---|---|
//! | A page's number: `i64` | Its bytes |
//! | Empty | The number of the key group's next page: `i64` |
//!
//! A **reference** is the number of the first page and that of the one after the last. Numbers are little-endian.

use weir_core::{Error, Result};

use super::byte_list::read_i64;
use crate::state::{Key, KeyGroup, StateTable};

const MAX_PAGE_BYTES: usize = 60 << 10;

pub const REFERENCE_BYTES: usize = 16;

/// What becomes of stored bytes when they are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Take,
    Keep,
}

/// Stores `bytes`, and gives a reference to them.
pub fn store(overflow: &mut StateTable, group: KeyGroup, bytes: &[u8]) -> Result<[u8; REFERENCE_BYTES]> {
    let counter = overflow.entry(Key::in_group(group, &[]), &0_i64.to_le_bytes())?;
    let first = read_i64(overflow.value(counter));
    let end = first + bytes.len().div_ceil(MAX_PAGE_BYTES) as i64;
    overflow.value_mut(counter).copy_from_slice(&end.to_le_bytes());
    for (number, page) in (first..end).zip(bytes.chunks(MAX_PAGE_BYTES)) {
        overflow.entry(Key::in_group(group, &number.to_le_bytes()), page)?;
    }
    let mut reference = [0; REFERENCE_BYTES];
    reference[..8].copy_from_slice(&first.to_le_bytes());
    reference[8..].copy_from_slice(&end.to_le_bytes());
    Ok(reference)
}

/// The bytes that `reference` refers to.
pub fn read(overflow: &mut StateTable, group: KeyGroup, reference: &[u8], access: Access) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for number in read_i64(reference)..read_i64(&reference[8..]) {
        let page = overflow.find(Key::in_group(group, &number.to_le_bytes()))?;
        let page = page.ok_or_else(|| Error::internal("a page of an aggregate's state is missing"))?;
        bytes.extend_from_slice(overflow.value(page));
        if access == Access::Take {
            overflow.remove(page)?;
        }
    }
    Ok(bytes)
}
