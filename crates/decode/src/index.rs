//! The structural index: where the cells and records of a block end.
//!
//! A *stop* is a delimiter or a line end outside quotes, and a *break* is a line end. Each *step* compares 512 bytes
//! into bit masks. A prefix XOR of the quote mask tells which bytes are inside quotes, and the stops that remain are
//! stored as positions.

use std::sync::LazyLock;

use fearless_simd::{Level, dispatch, prelude::*, u8x64};

use crate::bits::{self, Bits, LaneOutput, STEP};
use crate::{Span, Syntax};

/// The widest instructions of this machine; or with `WEIR_SIMD=avx2`, none wider than those.
pub(crate) static LEVEL: LazyLock<Level> = LazyLock::new(|| match Level::new() {
    #[cfg(target_arch = "x86_64")]
    widest if std::env::var_os("WEIR_SIMD").is_some_and(|it| it == "avx2") => {
        widest.as_avx2().map_or(widest, Level::Avx2)
    }
    widest => widest,
});

/// The structure of one block. Reusing an index reuses its memory.
#[derive(Debug, Default)]
pub struct Index {
    /// The position of each stop. The first is `u32::MAX`, which stands for -1, so that every cell follows a stop.
    pub(crate) stops: Vec<u32>,
    /// How many of `stops` are in use. The rest is room to write ahead.
    pub(crate) stop_count: usize,
    /// For each whole record, which of `stops` is its line end.
    pub(crate) ends: Vec<u32>,
    /// How many of `ends` are in use.
    pub(crate) record_count: usize,
    /// The position of each byte that wrongly follows a closing quote.
    pub(crate) after_quote: Vec<u32>,
    /// How many line ends are inside quotes.
    pub(crate) quoted_breaks: usize,
    /// Whether any quoted cell has `""` in it.
    pub(crate) doubled_quotes: bool,
    /// Whether spaces stand between a quoted cell and a separator.
    pub(crate) padded_quotes: bool,
    /// Whether the whole block is ASCII.
    pub(crate) ascii: bool,
    /// Whether it was built a byte at a time, so that cells may have escapes, and lines may be comments.
    pub(crate) is_bytewise: bool,
}

impl Index {
    /// Indexes `block`, which starts at a record, with the widest instructions of this machine.
    pub fn build(&mut self, block: &[u8], syntax: Syntax) {
        self.build_with(*LEVEL, block, syntax);
    }

    pub(crate) fn build_with(&mut self, level: Level, block: &[u8], syntax: Syntax) {
        self.is_bytewise = !syntax.is_plain_in(block);
        if self.is_bytewise {
            self.scan_bytewise(block, syntax);
        } else {
            dispatch!(level, simd => self.scan(simd, block, syntax));
        }
    }

    /// For each whole record, the position just past its line end.
    pub fn record_ends(&self) -> impl ExactSizeIterator<Item = usize> {
        self.ends().iter().map(|&end| self.stops[end as usize] as usize + 1)
    }

    /// The cells of a record of `block`, with their quotes.
    pub fn cells(&self, block: &[u8], record: usize) -> impl ExactSizeIterator<Item = Span> {
        let cells = self.cells_as_written(block, record);
        cells.map(|cell| if self.padded_quotes { cell.trimmed(block) } else { cell })
    }

    /// The cells of a record of `block`, with their quotes and any spaces around those.
    pub fn cells_as_written(&self, block: &[u8], record: usize) -> impl ExactSizeIterator<Item = Span> {
        let first = record.checked_sub(1).map_or(0, |before| self.ends[before]);
        let stops = &self.stops[first as usize..=self.ends[record] as usize];
        stops.windows(2).map(|pair| between(block, pair[0], pair[1]))
    }

    pub(crate) fn ends(&self) -> &[u32] {
        &self.ends[..self.record_count]
    }

    #[inline(always)]
    fn scan<S: Simd>(&mut self, simd: S, block: &[u8], syntax: Syntax) {
        self.after_quote.clear();
        let mut quotes = Quotes::new(simd);
        let mut high_bits = u8x64::splat(simd, 0);
        let mut stop_count = 1;
        let mut record_count = 0;
        let mut last_stops = Bits::splat(simd, u64::MAX);
        // A CR that ends the block may yet be followed by LF, so it ends nothing.
        let (whole, rest) = block.strip_suffix(b"\r").unwrap_or(block).as_chunks::<STEP>();
        // The last step is filled up with a byte that has no meaning.
        let mut padded = [if syntax.delimiter == b'a' { b'b' } else { b'a' }; STEP];
        padded[..rest.len()].copy_from_slice(rest);

        let mut masks = [[[0; 8]; 4]; 2];
        for next in 0..=whole.len() + 1 {
            // Masks are made a step ahead: a wide load of narrow stores would have to wait for them.
            for (lane, bytes) in whole.get(next).unwrap_or(&padded).as_chunks().0.iter().enumerate() {
                let bytes = u8x64::load_array_ref(simd, bytes);
                high_bits |= bytes;
                for (mask, byte) in masks[next % 2].iter_mut().zip([b'\n', b'\r', b'"', syntax.delimiter]) {
                    mask[lane] = bytes.simd_eq(byte).to_bitmask();
                }
            }
            let Some(step) = next.checked_sub(1) else { continue };
            let base = step * STEP;
            let [feeds, returns, marks, delimiters] = masks[step % 2].map(|mask| Bits::load_array(simd, mask));
            let next_feed = Bits::splat(simd, (block.get(base + STEP) == Some(&b'\n')).into());
            let mut breaks = feeds | returns & !bits::before(feeds, next_feed);
            let mut stops = delimiters | breaks;
            // Sticky, so that the branch is predictable in files with quotes and in files without.
            quotes.seen |= syntax.quoted && bits::any(marks);
            if quotes.seen {
                let may_open = bits::after(last_stops, stops);
                let (inside, after_closing) =
                    quotes.step(marks, may_open, |at| follows_padding(block, base + at, syntax));
                let junk = after_closing & !(stops | returns | marks);
                if bits::any(junk | breaks & inside) {
                    quotes.padded |= note_junk(&mut self.after_quote, junk.to_array(), block, base, syntax);
                    quotes.breaks += (breaks & inside).count_ones().reduce_sum() as usize;
                }
                quotes.doubled |= after_closing & marks;
                stops &= !inside;
                breaks &= !inside;
            }
            last_stops = stops;

            let stop_slots = step_slots(&mut self.stops, stop_count);
            let end_slots = step_slots(&mut self.ends, record_count);
            let mut new_stops = 0;
            let mut new_ends = 0;
            for (lane, (stops, breaks)) in stops.to_array().into_iter().zip(breaks.to_array()).enumerate() {
                bits::store(
                    simd,
                    LaneOutput {
                        slots: lane_slots(stop_slots, new_stops),
                        bits: stops,
                        base: (base + 64 * lane) as u32,
                    },
                    LaneOutput {
                        slots: lane_slots(end_slots, new_ends),
                        bits: breaks,
                        base: (stop_count + new_stops) as u32,
                    },
                );
                new_stops += stops.count_ones() as usize;
                new_ends += breaks.count_ones() as usize;
            }
            stop_count += new_stops;
            record_count += new_ends;
        }
        self.stops[0] = u32::MAX;
        self.stop_count = stop_count;
        self.record_count = record_count;
        self.quoted_breaks = quotes.breaks;
        self.doubled_quotes = bits::any(quotes.doubled);
        self.padded_quotes = quotes.padded;
        self.ascii = high_bits.simd_gt(127).to_bitmask() == 0;
    }
}

/// The text between two stops, less the CR of a CRLF.
#[inline]
pub(crate) fn between(block: &[u8], before: u32, end: u32) -> Span {
    let start = before.wrapping_add(1).min(end);
    let has_return = start < end && block[end as usize - 1] == b'\r';
    Span { start, end: end - u32::from(has_return) }
}

/// What one step tells the next about quotes.
struct Quotes<S: Simd> {
    /// Whether the block has had any quote so far.
    seen: bool,
    /// All ones if the last step ended inside a quoted cell.
    inside: u64,
    /// The closing quotes of the last step.
    closing: Bits<S>,
    /// Has a bit set once a quote has followed a closing one.
    doubled: Bits<S>,
    /// Whether spaces have stood between a quoted cell and a stop.
    padded: bool,
    /// How many line ends have been inside quotes.
    breaks: usize,
}

impl<S: Simd> Quotes<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        let none = Bits::splat(simd, 0);
        Self { seen: false, inside: 0, closing: none, doubled: none, padded: false, breaks: 0 }
    }

    /// Takes the quotes (`marks`) of a step and the bytes at which a cell starts. Returns the masks of the bytes inside
    /// quotes, and of those just after a closing quote.
    #[inline(always)]
    fn step(
        &mut self,
        mut marks: Bits<S>,
        mut may_open: Bits<S>,
        follows_padding: impl Fn(usize) -> bool,
    ) -> (Bits<S>, Bits<S>) {
        loop {
            let inside = bits::prefix_xor(marks) ^ self.inside;
            let closing = marks & !inside;
            let after_closing = bits::after(self.closing, closing);
            match bits::first(marks & inside & !(after_closing | may_open)) {
                None => {
                    self.closing = closing;
                    self.inside = (inside[7] >> 63).wrapping_neg();
                    return (inside, after_closing);
                }
                Some(at) if follows_padding(at) => {
                    may_open |= bits::only(marks.simd, at);
                    self.padded = true;
                }
                // A quote in the middle of a cell is plain text.
                Some(at) => marks ^= bits::only(marks.simd, at),
            }
        }
    }
}

/// Whether the first of `bytes` that is no space ends a cell, or there is none.
fn is_padding<'a>(mut bytes: impl Iterator<Item = &'a u8>, syntax: Syntax) -> bool {
    bytes.find(|&&byte| byte != b' ').is_none_or(|byte| [syntax.delimiter, b'\n', b'\r'].contains(byte))
}

#[cold]
fn follows_padding(block: &[u8], at: usize, syntax: Syntax) -> bool {
    is_padding(block[..at].iter().rev(), syntax)
}

/// Adds the `junk` bytes, which follow closing quotes, to `positions`. Returns whether any was only padding.
#[cold]
fn note_junk(positions: &mut Vec<u32>, junk: [u64; 8], block: &[u8], base: usize, syntax: Syntax) -> bool {
    let mut is_padded = false;
    for (lane, mut bits) in junk.into_iter().enumerate() {
        while let at = base + 64 * lane + bits.trailing_zeros() as usize
            && bits != 0
            && block.get(at).is_some_and(|&byte| byte != b'\r')
        {
            if is_padding(block[at..].iter(), syntax) {
                is_padded = true;
            } else {
                positions.push(at as u32);
            }
            bits &= bits - 1;
        }
    }
    is_padded
}

/// The slots from `at` that one step may write to.
#[inline(always)]
fn step_slots(slots: &mut Vec<u32>, at: usize) -> &mut [u32] {
    if slots.len() < at + STEP {
        slots.resize(2 * (at + STEP), 0);
    }
    &mut slots[at..at + STEP]
}

/// The slots from `at` that one lane of 64 bytes may write to.
#[inline(always)]
fn lane_slots(slots: &mut [u32], at: usize) -> &mut [u32; 64] {
    slots[at..].first_chunk_mut().expect("a lane has no more stops than bytes")
}
