//! Kernels for byte strings that are mostly short, for which a call to the C library costs more than the work.
//!
//! Each handles a string by two pieces of a fixed size, one at either end, which may overlap.

use std::hint::black_box;

/// Copies `source` to the start of `out`, and gives its length.
#[inline(always)]
pub fn copy(source: &[u8], out: &mut [u8]) -> usize {
    #[inline(always)]
    fn copy_ends<const N: usize>(source: &[u8], out: &mut [u8]) {
        let tail = source.len() - N;
        out[..N].copy_from_slice(&source[..N]);
        out[tail..tail + N].copy_from_slice(&source[tail..]);
    }

    let length = source.len();
    let out = &mut out[..length];
    match length {
        0 => {}
        1 => out[0] = source[0],
        2..4 => copy_ends::<2>(source, out),
        4..8 => copy_ends::<4>(source, out),
        8..=16 => copy_ends::<8>(source, out),
        17..=32 => copy_ends::<16>(source, out),
        _ => out.copy_from_slice(source),
    }
    length
}

/// Whether two strings have the same bytes.
#[inline(always)]
pub fn equal(left: &[u8], right: &[u8]) -> bool {
    #[inline(always)]
    fn equal_ends<const N: usize>(left: &[u8], right: &[u8]) -> bool {
        (left.first_chunk::<N>() == right.first_chunk()) & (left.last_chunk::<N>() == right.last_chunk())
    }

    if left.len() != right.len() {
        return false;
    }
    match left.len() {
        4..8 => equal_ends::<4>(left, right),
        8..=16 => equal_ends::<8>(left, right),
        17..=32 => equal_ends::<16>(left, right),
        _ => left == right,
    }
}

/// Writes `function` of each byte of `source` to the start of `out`.
#[inline(always)]
pub fn map(source: &[u8], out: &mut [u8], function: impl Fn(u8) -> u8) {
    const WIDTH: usize = 16;
    let out = &mut out[..source.len()];
    let (Some(last), Some(last_out)) = (source.last_chunk::<WIDTH>(), out.last_chunk_mut()) else {
        for (slot, &byte) in out.iter_mut().zip(source) {
            *slot = function(byte);
        }
        return;
    };
    *last_out = last.map(&function);
    for (slots, bytes) in out.as_chunks_mut::<WIDTH>().0.iter_mut().zip(source.as_chunks().0) {
        *slots = bytes.map(&function);
    }
}

/// Brings scattered `strings` into the processor's cache. No read waits for another, as those of a copying loop do.
#[inline(always)]
pub fn prefetch<'a>(strings: impl Iterator<Item = &'a [u8]>) {
    let mut sum = 0;
    for string in strings {
        if let [first, .., last] = string {
            sum ^= first ^ last;
        }
    }
    black_box(sum);
}
