//! A Bloom filter in which all the bits of a hash are in one word, so that a test reads memory once.

use bytes::{Buf, BufMut};

/// This gives about two false positives in a hundred.
const BITS_PER_HASH: usize = 10;

pub struct BloomFilter(Vec<u64>);

impl BloomFilter {
    pub fn of(hashes: &[u32]) -> Self {
        let mut filter = Self(vec![0; hashes.len() * BITS_PER_HASH / 64 + 1]);
        for &hash in hashes {
            let word = filter.word(hash);
            filter.0[word] |= bits(hash);
        }
        filter
    }

    pub fn parse(bytes: &[u8]) -> Self {
        Self(bytes.chunks_exact(size_of::<u64>()).map(|mut word| word.get_u64_le()).collect())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(size_of_val(self.0.as_slice()));
        for &word in &self.0 {
            bytes.put_u64_le(word);
        }
        bytes
    }

    /// The words follow the order of the hashes, so sorted lookups read the filter from front to back.
    #[inline]
    fn word(&self, hash: u32) -> usize {
        (hash as usize * self.0.len()) >> u32::BITS
    }

    #[inline]
    pub fn may_contain(&self, hash: u32) -> bool {
        self.0[self.word(hash)] & bits(hash) == bits(hash)
    }
}

/// Five bits of a word, chosen by a multiplication with the bits of the golden ratio.
#[inline]
fn bits(hash: u32) -> u64 {
    let mixed = u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0..5).fold(0, |bits, index| bits | 1 << (mixed >> (34 + 6 * index) & 63))
}
