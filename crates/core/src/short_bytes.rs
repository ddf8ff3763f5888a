//! Kernels for byte strings that are mostly short, for which a call to the C library costs more than the work.
//!
//! Each handles a string by two pieces of a fixed size, one at either end, which may overlap.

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

/// Appends `source` to `out`.
#[inline(always)]
pub fn append(source: &[u8], out: &mut Vec<u8>) {
    const SHORT: usize = 32;
    let start = out.len();
    if source.len() > SHORT || out.capacity() - start < SHORT {
        return out.extend_from_slice(source);
    }
    out.extend_from_slice(&[0; SHORT]);
    copy(source, &mut out[start..]);
    out.truncate(start + source.len());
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

/// Asks the processor to bring `value` into its cache, and does not wait for that.
#[inline(always)]
#[allow(unsafe_code)]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction, and it neither faults nor changes memory.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the same holds of this instruction on every 64-bit Arm processor.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) std::ptr::from_ref(value), options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = value;
}

/// [Prefetches](prefetch) both ends of each of some scattered `strings`, so that their cache misses overlap.
#[inline(always)]
pub fn prefetch_all<'a>(strings: impl Iterator<Item = &'a [u8]>) {
    for string in strings {
        if let [first, .., last] = string {
            prefetch(first);
            prefetch(last);
        }
    }
}
