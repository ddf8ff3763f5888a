//! A segment's hash index, with open addressing and linear probing.
//!
//! A slot has the hash beside the address, so a probe reads no record that it does not want, and growing reads none.

use std::hint::select_unpredictable;

use weir_core::short_bytes;

use super::arena::Address;

const MIN_SLOTS: usize = 8;
const GUESSED_SLOTS: usize = 3;

#[derive(Clone, Copy)]
struct IndexSlot {
    hash: u32,
    address: Address,
}

impl IndexSlot {
    const EMPTY: Self = Self { hash: 0, address: Address::MAX };

    #[inline]
    fn is_empty(self) -> bool {
        self.address == Address::MAX
    }
}

#[derive(Default)]
pub struct HashIndex {
    /// None, or a power of two of which at most two thirds are taken.
    slots: Vec<IndexSlot>,
    count: usize,
}

impl HashIndex {
    pub fn with_capacity(count: usize) -> Self {
        Self { slots: vec![IndexSlot::EMPTY; (count * 3 / 2 + 1).next_power_of_two().max(MIN_SLOTS)], count: 0 }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.slots.as_slice())
    }

    #[inline]
    fn mask(&self) -> usize {
        self.slots.len().wrapping_sub(1)
    }

    /// Asks the processor for the first slot that a probe for `hash` reads.
    #[inline(always)]
    pub fn prefetch(&self, hash: u32) {
        if let Some(slot) = self.slots.get(hash as usize & self.mask()) {
            short_bytes::prefetch(slot);
        }
    }

    /// The address that a probe for `hash` finds in its first few slots, or else zero. It takes no branch that would be
    /// hard to predict.
    #[inline(always)]
    pub fn guess(&self, hash: u32) -> Address {
        let first = hash as usize & self.mask();
        let Some(slots) = self.slots.get(first..first + GUESSED_SLOTS) else { return 0 };
        slots.iter().fold(0, |found, slot| select_unpredictable(slot.hash == hash, slot.address, found))
    }

    /// The position of the first slot with this `hash` whose address `is_match`.
    #[inline(always)]
    fn position(&self, hash: u32, mut is_match: impl FnMut(Address) -> bool) -> Option<usize> {
        let mask = self.mask();
        let mut position = hash as usize & mask;
        loop {
            let slot = *self.slots.get(position)?;
            if slot.is_empty() {
                return None;
            }
            if slot.hash == hash && is_match(slot.address) {
                return Some(position);
            }
            position = (position + 1) & mask;
        }
    }

    #[inline(always)]
    pub fn find(&self, hash: u32, is_match: impl FnMut(Address) -> bool) -> Option<Address> {
        self.position(hash, is_match).map(|position| self.slots[position].address)
    }

    #[inline]
    pub fn insert(&mut self, hash: u32, address: Address) {
        if 3 * (self.count + 1) > 2 * self.slots.len() {
            self.grow();
        }
        self.put(IndexSlot { hash, address });
    }

    #[inline]
    fn put(&mut self, slot: IndexSlot) {
        let mask = self.mask();
        let mut position = slot.hash as usize & mask;
        while !self.slots[position].is_empty() {
            position = (position + 1) & mask;
        }
        self.slots[position] = slot;
        self.count += 1;
    }

    #[cold]
    fn grow(&mut self) {
        let old = std::mem::replace(self, Self::with_capacity(self.slots.len()));
        for slot in old.slots.into_iter().filter(|slot| !slot.is_empty()) {
            self.put(slot);
        }
    }

    /// Notes that a record has moved.
    #[inline]
    pub fn redirect(&mut self, hash: u32, old: Address, new: Address) {
        if let Some(position) = self.position(hash, |address| address == old) {
            self.slots[position].address = new;
        }
    }

    /// Removes a slot, and moves later ones up so that no probe meets a gap.
    #[inline]
    pub fn remove(&mut self, hash: u32, address: Address) {
        let Some(mut gap) = self.position(hash, |other| other == address) else { return };
        let mask = self.mask();
        let mut position = (gap + 1) & mask;
        while !self.slots[position].is_empty() {
            let slot = self.slots[position];
            let distance_from_home = position.wrapping_sub(slot.hash as usize) & mask;
            if distance_from_home >= position.wrapping_sub(gap) & mask {
                self.slots[gap] = slot;
                gap = position;
            }
            position = (position + 1) & mask;
        }
        self.slots[gap] = IndexSlot::EMPTY;
        self.count -= 1;
    }
}
