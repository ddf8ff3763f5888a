//! The memory of a segment's records: one buffer, cut into slots of a few sizes.
//!
//! A record is changed in place for as long as its length needs a slot of the same size. A slot that is freed is used
//! again for that size, so an address always points at the start of a slot.

use std::ops::Range;

use weir_core::{Error, Result};

use super::record::{FREE, Record, RecordMut};

/// Where a record is, in units of [`ALIGNMENT`].
pub type Address = u32;

const ALIGNMENT: usize = 8;
const NO_SLOT: Address = Address::MAX;

/// Slots up to this size differ by [`ALIGNMENT`]. Larger ones come in four sizes for each doubling.
const MAX_EXACT_BYTES: usize = 128;

/// The size of the slot for a record of this `length`.
#[inline]
pub fn slot_size(length: usize) -> usize {
    if length <= MAX_EXACT_BYTES {
        return length.next_multiple_of(ALIGNMENT);
    }
    let step_mask = (1 << ((length - 1).ilog2() - 2)) - 1;
    (length + step_mask) & !step_mask
}

/// Numbers the sizes of slots.
#[inline]
fn size_class(size: usize) -> usize {
    if size <= MAX_EXACT_BYTES {
        return size / ALIGNMENT;
    }
    let log = (size - 1).ilog2();
    let doublings = (log - MAX_EXACT_BYTES.ilog2()) as usize;
    MAX_EXACT_BYTES / ALIGNMENT + 4 * doublings + (size >> (log - 2)) - 4
}

#[derive(Default)]
pub struct Arena {
    bytes: Vec<u8>,
    /// For each size class, the first of a linked list of free slots.
    free_slots: Vec<Address>,
    free_bytes: usize,
}

impl Arena {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), ..Self::default() }
    }

    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    pub fn used_bytes(&self) -> usize {
        self.bytes.len() - self.free_bytes
    }

    #[inline]
    pub fn get(&self, address: Address) -> Record<'_> {
        Record(&self.bytes[address as usize * ALIGNMENT..])
    }

    #[inline]
    pub fn get_mut(&mut self, address: Address) -> RecordMut<'_> {
        RecordMut(&mut self.bytes[address as usize * ALIGNMENT..])
    }

    /// A byte at `address`. To read it brings the record into the processor's cache.
    #[inline]
    pub fn touch(&self, address: Address) -> u8 {
        self.bytes.get(address as usize * ALIGNMENT).copied().unwrap_or(0)
    }

    /// A slot for a record of this `length`, which the caller must then write.
    #[inline]
    pub fn allocate(&mut self, length: usize) -> Result<Address> {
        let size = slot_size(length);
        if let Some(first) = self.free_slots.get_mut(size_class(size))
            && *first != NO_SLOT
        {
            let address = *first;
            *first = Record(&self.bytes[address as usize * ALIGNMENT..]).hash();
            self.free_bytes -= size;
            return Ok(address);
        }
        let start = self.bytes.len();
        if self.bytes.capacity() - start < size {
            self.grow(size)?;
        }
        self.bytes.resize(start + size, 0);
        Ok((start / ALIGNMENT) as Address)
    }

    #[cold]
    fn grow(&mut self, size: usize) -> Result<()> {
        let additional = size.max(self.bytes.len() / 2);
        if (self.bytes.len() + additional) / ALIGNMENT >= NO_SLOT as usize {
            return Err(Error::in_data("one key has more than 20 GB of state in memory")
                .with_help("lower --memory-limit, so that the state is spilled sooner"));
        }
        self.bytes.reserve_exact(additional);
        Ok(())
    }

    /// Copies the bytes `range` of one slot to `offset` in another.
    #[inline]
    pub fn copy(&mut self, from: Address, range: Range<usize>, to: Address, offset: usize) {
        let start = from as usize * ALIGNMENT;
        self.bytes.copy_within(start + range.start..start + range.end, to as usize * ALIGNMENT + offset);
    }

    /// The slot keeps the lengths of its record, which give its size.
    #[inline]
    pub fn free(&mut self, address: Address) {
        let size = slot_size(self.get(address).length());
        let class = size_class(size);
        if self.free_slots.len() <= class {
            self.free_slots.resize(class + 1, NO_SLOT);
        }
        let next = std::mem::replace(&mut self.free_slots[class], address);
        let mut record = self.get_mut(address);
        record.set(FREE);
        record.set_hash(next);
        self.free_bytes += size;
    }

    /// The records that are not free, with their addresses.
    pub fn records(&self) -> impl Iterator<Item = (Address, Record<'_>)> {
        let mut offset = 0;
        let slots = std::iter::from_fn(move || {
            let record = Record(self.bytes.get(offset..).filter(|rest| !rest.is_empty())?);
            let address = (offset / ALIGNMENT) as Address;
            offset += slot_size(record.length());
            Some((address, record))
        });
        slots.filter(|(_, record)| !record.has(FREE))
    }
}
