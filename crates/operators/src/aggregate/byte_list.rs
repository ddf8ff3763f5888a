//! Many byte strings in one allocation.

use weir_core::short_bytes;

/// A list of byte strings, of which the last may grow.
#[derive(Clone, Default)]
pub struct ByteList {
    bytes: Vec<u8>,
    starts: Vec<usize>,
}

impl ByteList {
    pub fn with_capacity(count: usize, byte_count: usize) -> Self {
        Self { bytes: Vec::with_capacity(byte_count), starts: Vec::with_capacity(count) }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.starts.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.starts.is_empty()
    }

    /// The length of all its strings together.
    #[inline]
    pub fn byte_count(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn get(&self, index: usize) -> &[u8] {
        let end = self.starts.get(index + 1).copied().unwrap_or(self.bytes.len());
        &self.bytes[self.starts[index]..end]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        (0..self.len()).map(|index| self.get(index))
    }

    /// The last string, which is empty if there is none.
    #[inline]
    pub fn last(&self) -> &[u8] {
        &self.bytes[self.last_start()..]
    }

    #[inline]
    pub fn last_mut(&mut self) -> &mut [u8] {
        let start = self.last_start();
        &mut self.bytes[start..]
    }

    #[inline]
    fn last_start(&self) -> usize {
        self.starts.last().copied().unwrap_or(0)
    }

    #[inline]
    pub fn push(&mut self, string: &[u8]) {
        self.starts.push(self.bytes.len());
        short_bytes::append(string, &mut self.bytes);
    }

    /// Appends `more` to the last string.
    #[inline]
    pub fn extend_last(&mut self, more: &[u8]) {
        short_bytes::append(more, &mut self.bytes);
    }

    /// Removes the last string.
    #[inline]
    pub fn pop(&mut self) {
        self.bytes.truncate(self.last_start());
        self.starts.pop();
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.starts.clear();
    }
}

/// The first `N` of `bytes`.
#[inline]
pub fn first_bytes<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut array = [0; N];
    array.copy_from_slice(&bytes[..N]);
    array
}

/// The little-endian number that `bytes` start with.
#[inline]
pub fn read_i64(bytes: &[u8]) -> i64 {
    i64::from_le_bytes(first_bytes(bytes))
}

/// The little-endian number that `bytes` start with.
#[inline]
pub fn read_u32(bytes: &[u8]) -> u32 {
    u32::from_le_bytes(first_bytes(bytes))
}
