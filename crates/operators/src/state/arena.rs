//! The memory of a segment's records: blocks that never move, cut into slots of a few sizes.
//!
//! A record is changed in place for as long as its length needs a slot of the same size. A slot that is freed is used
//! again for that size, so an address always points at the start of a slot.

use std::ops::Range;

use weir_core::{Error, Result, short_bytes};

use super::record::{FREE, Record, RecordMut};

/// Where a record is: the number of its block, and then its offset there in units of [`ALIGNMENT`].
pub type Address = u32;

const ALIGNMENT: usize = 8;
const NO_SLOT: Address = Address::MAX;

/// Each block is as large as all those before it, up to this size. So a small table wastes little.
const MAX_BLOCK_BYTES: usize = 32 << 10;
const OFFSET_BITS: u32 = (MAX_BLOCK_BYTES / ALIGNMENT).ilog2();
const MAX_BLOCKS: usize = (NO_SLOT >> OFFSET_BITS) as usize;

/// A larger slot is a block of its own.
const MAX_SHARED_SLOT_BYTES: usize = MAX_BLOCK_BYTES / 8;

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

/// The index of the block that has `address`, and the offset in that.
#[inline(always)]
fn locate(address: Address) -> (usize, usize) {
    ((address >> OFFSET_BITS) as usize, (address as usize * ALIGNMENT) % MAX_BLOCK_BYTES)
}

struct Block {
    bytes: Box<[u8]>,
    /// Where its slots end.
    end: usize,
}

#[derive(Default)]
pub struct Arena {
    blocks: Vec<Block>,
    /// The index of the block that new slots are cut from.
    open_block: usize,
    /// For each size class, the first of a linked list of free slots.
    free_slots: Vec<Address>,
    capacity: usize,
    used_bytes: usize,
}

impl Arena {
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    #[inline(always)]
    pub fn get(&self, address: Address) -> Record<'_> {
        let (block, offset) = locate(address);
        Record(&self.blocks[block].bytes[offset..])
    }

    #[inline(always)]
    pub fn get_mut(&mut self, address: Address) -> RecordMut<'_> {
        let (block, offset) = locate(address);
        RecordMut(&mut self.blocks[block].bytes[offset..])
    }

    /// Asks the processor for the start of any slot at `address`.
    #[inline(always)]
    pub fn prefetch(&self, address: Address) {
        /// Most records have ended by here. They may have crossed into a second cache line.
        const LATER_BYTE: usize = 39;
        let (block, offset) = locate(address);
        if let Some(bytes) = self.blocks.get(block).and_then(|block| block.bytes.get(offset..=offset + LATER_BYTE)) {
            short_bytes::prefetch(&bytes[0]);
            short_bytes::prefetch(&bytes[LATER_BYTE]);
        }
    }

    /// A slot for a record of this `length`, which the caller must then write.
    #[inline]
    pub fn allocate(&mut self, length: usize) -> Result<Address> {
        let size = slot_size(length);
        self.used_bytes += size;
        let class = size_class(size);
        if let Some(&address) = self.free_slots.get(class).filter(|&&first| first != NO_SLOT) {
            self.free_slots[class] = self.get(address).hash();
            self.prefetch(self.free_slots[class]);
            return Ok(address);
        }
        let mut index = self.open_block;
        let has_room = |block: &Block| block.end + size <= block.bytes.len();
        if !self.blocks.get(index).is_some_and(has_room) {
            index = self.add_block(size)?;
        }
        let block = &mut self.blocks[index];
        block.end += size;
        if let Some(next) = block.bytes.get(block.end + size) {
            short_bytes::prefetch(next);
        }
        Ok(((index << OFFSET_BITS) | ((block.end - size) / ALIGNMENT)) as Address)
    }

    /// Adds a block that has room for a slot of this `size`, and gives its index.
    #[cold]
    fn add_block(&mut self, size: usize) -> Result<usize> {
        let index = self.blocks.len();
        if index == MAX_BLOCKS {
            return Err(Error::in_data("one key has more than 4 GB of state in memory")
                .with_help("lower --memory-limit, so that the state is spilled sooner"));
        }
        let mut block_bytes = size;
        if size <= MAX_SHARED_SLOT_BYTES {
            block_bytes = self.capacity.clamp(size, MAX_BLOCK_BYTES);
            self.open_block = index;
        }
        self.capacity += block_bytes;
        self.blocks.push(Block { bytes: vec![0; block_bytes].into(), end: 0 });
        Ok(index)
    }

    /// Copies the bytes `range` of one slot to `offset` in another.
    #[inline]
    pub fn copy(&mut self, from: Address, range: Range<usize>, to: Address, offset: usize) {
        let (from_block, from_offset) = locate(from);
        let (to_block, to_offset) = locate(to);
        let source = from_offset + range.start..from_offset + range.end;
        if let Ok([from, to]) = self.blocks.get_disjoint_mut([from_block, to_block]) {
            short_bytes::copy(&from.bytes[source], &mut to.bytes[to_offset + offset..]);
        } else {
            self.blocks[from_block].bytes.copy_within(source, to_offset + offset);
        }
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
        self.used_bytes -= size;
    }

    /// The records that are not free, with their addresses.
    pub fn records(&self) -> impl Iterator<Item = (Address, Record<'_>)> {
        let slots = self.blocks.iter().enumerate().flat_map(|(index, block)| {
            let mut offset = 0;
            std::iter::from_fn(move || {
                let record = Record(block.bytes.get(offset..block.end).filter(|rest| !rest.is_empty())?);
                let address = ((index << OFFSET_BITS) | (offset / ALIGNMENT)) as Address;
                offset += slot_size(record.length());
                Some((address, record))
            })
        });
        slots.filter(|(_, record)| !record.has(FREE))
    }
}
