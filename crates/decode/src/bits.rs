//! Masks with a bit for each byte of a step, and the positions of those bits.

use fearless_simd::{prelude::*, u64x8};

/// How many bytes one mask covers.
pub const STEP: usize = 512;

/// The first byte is the lowest bit of the first lane.
pub type Bits<S> = u64x8<S>;

#[inline(always)]
pub fn any<S: Simd>(bits: Bits<S>) -> bool {
    bits.simd_ne(0).any_true()
}

/// `bits` moved on by one byte. The first byte gets the last bit of the step `before`.
#[inline(always)]
pub fn after<S: Simd>(before: Bits<S>, bits: Bits<S>) -> Bits<S> {
    bits << 1 | before.slide::<7>(bits) >> 63
}

/// `bits` moved back by one byte. The last byte gets the first bit of the `next` step.
#[inline(always)]
pub fn before<S: Simd>(bits: Bits<S>, next: Bits<S>) -> Bits<S> {
    bits >> 1 | bits.slide::<1>(next) << 63
}

/// The bytes up to which, themselves included, an odd number of `bits` are set.
#[inline(always)]
pub fn prefix_xor<S: Simd>(mut bits: Bits<S>) -> Bits<S> {
    for by in [1, 2, 4, 8, 16, 32] {
        bits ^= bits << by;
    }
    let zero = Bits::splat(bits.simd, 0);
    let mut earlier_lanes = zero.slide::<7>(zero - (bits >> 63));
    earlier_lanes ^= zero.slide::<7>(earlier_lanes);
    earlier_lanes ^= zero.slide::<6>(earlier_lanes);
    earlier_lanes ^= zero.slide::<4>(earlier_lanes);
    bits ^ earlier_lanes
}

/// The mask of the one byte at `position`.
#[inline(always)]
pub fn only<S: Simd>(simd: S, position: usize) -> Bits<S> {
    let is_own_lane = Bits::load_array(simd, [0, 1, 2, 3, 4, 5, 6, 7]).simd_eq(position as u64 / 64);
    is_own_lane.select(Bits::splat(simd, 1 << (position % 64)), Bits::splat(simd, 0))
}

/// The position of the first byte whose bit is set.
#[inline(always)]
pub fn first<S: Simd>(bits: Bits<S>) -> Option<usize> {
    let lane = bits.simd_ne(0).to_bitmask().trailing_zeros() as usize;
    Some(64 * lane + bits.as_slice().get(lane)?.trailing_zeros() as usize)
}

/// Some `bits` of one lane, for each of which a number is to be stored in `slots`, counting from `base`.
pub struct LaneOutput<'a> {
    pub slots: &'a mut [u32; 64],
    pub bits: u64,
    pub base: u32,
}

/// Stores the position of each of the `stops`, and for each of the `ends`, which are among them, its rank among the
/// stops. Writing past the real count is cheaper than a branch on it.
#[inline(always)]
pub fn store<S: Simd>(simd: S, stops: LaneOutput, ends: LaneOutput) {
    let LaneOutput { slots: stop_slots, bits: mut stops, base } = stops;
    let LaneOutput { slots: end_slots, bits: mut breaks, base: stops_before } = ends;
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        compress(avx512, stop_slots, stops, base);
        return compress(avx512, end_slots, ranks(avx512, breaks, stops), stops_before);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = simd;
    for pair in end_slots.as_chunks_mut::<2>().0 {
        for slot in pair {
            let below = breaks.wrapping_sub(1) & !breaks;
            *slot = stops_before + (stops & below).count_ones();
            breaks &= breaks.wrapping_sub(1);
        }
        if breaks == 0 {
            break;
        }
    }
    for group in stop_slots.as_chunks_mut::<8>().0 {
        for slot in group {
            *slot = base + stops.trailing_zeros();
            stops &= stops.wrapping_sub(1);
        }
        if stops == 0 {
            break;
        }
    }
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn ranks(_avx512: Avx512, some: u64, all: u64) -> u64 {
        core::arch::x86_64::_pext_u64(some, all)
    }
);

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn compress(avx512: Avx512, slots: &mut [u32; 64], bits: u64, base: u32) {
        use core::arch::x86_64::*;
        let lanes = fearless_simd::u8x64::from_fn(avx512, |lane| lane as u8);
        let mut packed = _mm512_maskz_compress_epi8(bits, lanes.into());
        for (number, group) in slots.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let offsets: fearless_simd::u32x16<_> =
                _mm512_cvtepu8_epi32(_mm512_castsi512_si128(packed)).simd_into(avx512);
            (offsets + base).store_slice(group);
            if bits.count_ones() as usize <= 16 * (number + 1) {
                break;
            }
            packed = _mm512_alignr_epi32::<4>(packed, packed);
        }
    }
);
