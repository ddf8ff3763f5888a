//! The structural index: where the cells and records of a block end.
//!
//! Each step compares 64 bytes into bit masks. A prefix XOR of the quote mask tells which bytes
//! are inside quotes, and the separators that remain are stored as positions.

use std::sync::LazyLock;

use fearless_simd::{Level, dispatch, prelude::*, u8x64};

use crate::Span;

/// The widest instructions of this machine; or with `WEIR_SIMD=avx2`, none wider than those.
pub(crate) static LEVEL: LazyLock<Level> = LazyLock::new(|| match Level::new() {
    #[cfg(target_arch = "x86_64")]
    widest if std::env::var_os("WEIR_SIMD").is_some_and(|it| it == "avx2") => {
        widest.as_avx2().map_or(widest, Level::Avx2)
    }
    widest => widest,
});

/// The bytes that give delimited text its structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syntax {
    /// Separates cells.
    pub delimiter: u8,
    /// Whether `"` at the start of a cell opens a quoted cell.
    pub quoted: bool,
}

impl Syntax {
    /// Comma-separated values.
    pub const CSV: Self = Self { delimiter: b',', quoted: true };

    /// The delimiters that a file may be found to have.
    pub const DELIMITERS: [u8; 4] = *b",;\t|";

    /// Plain lines, each one cell.
    pub const LINES: Self = Self { delimiter: b'\n', quoted: false };

    /// A guess at the last place where a record ends in `window`, which may start anywhere.
    ///
    /// The nearest quote that can only open, or only close, tells which line ends are quoted.
    pub fn likely_record_end(self, window: &[u8]) -> Option<usize> {
        let last = memchr::memrchr(b'\n', window)? + 1;
        if !self.quoted {
            return Some(last);
        }
        let plain = |at: usize| {
            ![self.delimiter, b'"', b'\n', b'\r'].contains(&window[at]) && !Self::DELIMITERS.contains(&window[at])
        };
        let near = last.saturating_sub(4096);
        let quotes = memchr::memrchr_iter(b'"', &window[near..last]).map(|at| near + at);
        let telling = quotes.enumerate().find(|&(_, at)| at > 0 && plain(at - 1) != plain(at + 1));
        let Some((later_quotes, at)) = telling else { return Some(last) };
        let mut inside = plain(at + 1) != (later_quotes % 2 == 1);
        for at in memchr::memrchr2_iter(b'"', b'\n', &window[..last]) {
            match window[at] {
                b'"' => inside = !inside,
                _ if !inside => return Some(at + 1),
                _ => {}
            }
        }
        Some(last)
    }
}

/// The structure of one block. Reusing an index reuses its memory.
#[derive(Debug, Default)]
pub struct Index {
    /// The position of each unquoted separator and line end, after one that stands for -1.
    pub(crate) stops: Vec<u32>,
    pub(crate) stop_count: usize,
    /// For each whole record, which of `stops` is its line end.
    ends: Vec<u32>,
    record_count: usize,
    /// The position of each byte that wrongly follows a closing quote.
    pub(crate) after_quote: Vec<u32>,
    pub(crate) quoted_breaks: usize,
    pub(crate) doubled_quotes: bool,
    /// Whether spaces stand between a quoted cell and a separator.
    pub(crate) padded_quotes: bool,
    pub(crate) ascii: bool,
}

impl Index {
    /// Indexes `block`, which starts at a record, with the widest instructions of this machine.
    pub fn build(&mut self, block: &[u8], syntax: Syntax) {
        self.build_with(*LEVEL, block, syntax);
    }

    pub(crate) fn build_with(&mut self, level: Level, block: &[u8], syntax: Syntax) {
        dispatch!(level, simd => self.scan(simd, block, syntax));
    }

    /// For each whole record, the position just past its line end.
    pub fn record_ends(&self) -> impl ExactSizeIterator<Item = usize> {
        self.ends().iter().map(|&end| self.stops[end as usize] as usize + 1)
    }

    /// The cells of a record of `block`, with their quotes.
    pub fn cells(&self, block: &[u8], record: usize) -> impl ExactSizeIterator<Item = Span> {
        let first = record.checked_sub(1).map_or(0, |before| self.ends[before]);
        let stops = &self.stops[first as usize..=self.ends[record] as usize];
        let cells = stops.windows(2).map(|pair| between(block, pair[0], pair[1]));
        cells.map(|cell| if self.padded_quotes { cell.trimmed(block) } else { cell })
    }

    pub(crate) fn ends(&self) -> &[u32] {
        &self.ends[..self.record_count]
    }

    #[inline(always)]
    fn scan<S: Simd>(&mut self, simd: S, block: &[u8], syntax: Syntax) {
        self.after_quote.clear();
        let mut quotes = Quotes::default();
        let mut high_bits = u8x64::splat(simd, 0);
        let (mut stop_count, mut record_count) = (1, 0);
        let (whole, rest) = block.as_chunks::<64>();
        let mut padded = [0; 64];
        padded[..rest.len()].copy_from_slice(rest);

        for step in 0..=whole.len() {
            let base = step * 64;
            let (bytes, valid) = match whole.get(step) {
                Some(bytes) => (bytes, u64::MAX),
                None => (&padded, (1 << rest.len()) - 1),
            };
            let bytes = u8x64::from_slice(simd, bytes);
            high_bits |= bytes;
            let mut breaks = bytes.simd_eq(b'\n').to_bitmask();
            let returns = bytes.simd_eq(b'\r').to_bitmask();
            if returns != 0 {
                // A CR that ends the block may yet be followed by LF, so it ends nothing.
                let feed_next = block.get(base + 64).is_none_or(|&next| next == b'\n');
                breaks |= returns & !((breaks | !valid) >> 1 | u64::from(feed_next) << 63);
            }
            let mut stops = (bytes.simd_eq(syntax.delimiter).to_bitmask() & valid) | breaks;
            let marks = if syntax.quoted { bytes.simd_eq(b'"').to_bitmask() } else { 0 };
            // Sticky, so that the branch is predictable in files with quotes and in files without.
            quotes.seen |= marks;
            if quotes.seen != 0 {
                let (inside, after_closing) = quotes.step(marks, stops, |at| follows_padding(block, base + at, syntax));
                let junk = after_closing & !(stops | returns | marks) & valid;
                if junk != 0 {
                    quotes.padded |= note_junk(&mut self.after_quote, junk, (block, base), syntax);
                }
                quotes.doubled |= after_closing & marks;
                quotes.breaks += (breaks & inside).count_ones() as usize;
                stops &= !inside;
                breaks &= !inside;
            }
            quotes.may_open = stops >> 63 | quotes.closed;

            store_ends(room(&mut self.ends, record_count), breaks, stops, stop_count as u32);
            store_stops(simd, room(&mut self.stops, stop_count), stops, base as u32);
            record_count += breaks.count_ones() as usize;
            stop_count += stops.count_ones() as usize;
        }
        self.stops[0] = u32::MAX;
        (self.stop_count, self.record_count) = (stop_count, record_count);
        self.quoted_breaks = quotes.breaks;
        (self.doubled_quotes, self.padded_quotes) = (quotes.doubled != 0, quotes.padded);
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
struct Quotes {
    seen: u64,
    /// All ones inside a quoted cell.
    inside: u64,
    /// 1 if a quote in the next byte would open a cell, or be the second of a pair.
    may_open: u64,
    /// 1 if the last byte was a closing quote.
    closed: u64,
    doubled: u64,
    padded: bool,
    breaks: usize,
}

impl Default for Quotes {
    fn default() -> Self {
        Self { seen: 0, inside: 0, may_open: 1, closed: 0, doubled: 0, padded: false, breaks: 0 }
    }
}

impl Quotes {
    /// The masks of the bytes inside quotes, and of those just after a closing quote.
    #[inline(always)]
    fn step(&mut self, mut marks: u64, stops: u64, follows_padding: impl Fn(usize) -> bool) -> (u64, u64) {
        let mut may_open = self.may_open;
        let mut inside = [1, 2, 4, 8, 16, 32].iter().fold(marks, |bits, by| bits ^ bits << by) ^ self.inside;
        loop {
            let closing = marks & !inside;
            let in_mid_cell = marks & inside & !((stops | closing) << 1 | may_open);
            if in_mid_cell == 0 {
                let after_closing = closing << 1 | self.closed;
                self.closed = closing >> 63;
                self.inside = ((inside as i64) >> 63) as u64;
                return (inside, after_closing);
            }
            let first = in_mid_cell & in_mid_cell.wrapping_neg();
            if follows_padding(first.trailing_zeros() as usize) {
                (may_open, self.padded) = (may_open | first, true);
                continue;
            }
            // Such a quote is plain text, so undo what it did to the bytes that follow.
            marks ^= first;
            inside ^= first.wrapping_neg();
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

/// Notes the bytes after closing quotes, and says whether any was only padding.
#[cold]
fn note_junk(positions: &mut Vec<u32>, mut bits: u64, (block, base): (&[u8], usize), syntax: Syntax) -> bool {
    let mut is_padded = false;
    while bits != 0 {
        let at = base + bits.trailing_zeros() as usize;
        match is_padding(block[at..].iter(), syntax) {
            true => is_padded = true,
            false => positions.push(at as u32),
        }
        bits &= bits - 1;
    }
    is_padded
}

/// The 64 slots from `at`. Writing past the real count is cheaper than a branch on it.
#[inline(always)]
fn room(slots: &mut Vec<u32>, at: usize) -> &mut [u32] {
    if slots.len() < at + 64 {
        slots.resize(2 * (at + 64), 0);
    }
    &mut slots[at..at + 64]
}

#[inline(always)]
fn store_ends(slots: &mut [u32], mut breaks: u64, stops: u64, stops_before: u32) {
    for pair in slots.as_chunks_mut::<2>().0 {
        for slot in pair {
            let below = breaks.wrapping_sub(1) & !breaks;
            *slot = stops_before + (stops & below).count_ones();
            breaks &= breaks.wrapping_sub(1);
        }
        if breaks == 0 {
            return;
        }
    }
}

#[inline(always)]
fn store_stops<S: Simd>(simd: S, slots: &mut [u32], mut stops: u64, base: u32) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512()
        && stops.count_ones() <= 16
    {
        return compress_stops(avx512, &mut slots[..16], stops, base);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = simd;
    for group in slots.as_chunks_mut::<8>().0 {
        for slot in group {
            *slot = base + stops.trailing_zeros();
            stops &= stops.wrapping_sub(1);
        }
        if stops == 0 {
            return;
        }
    }
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn compress_stops(avx512: Avx512, slots: &mut [u32], stops: u64, base: u32) {
        use core::arch::x86_64::{_mm512_castsi512_si128, _mm512_cvtepu8_epi32, _mm512_maskz_compress_epi8};
        let lanes = u8x64::from_fn(avx512, |lane| lane as u8);
        let packed = _mm512_castsi512_si128(_mm512_maskz_compress_epi8(stops, lanes.into()));
        let offsets: fearless_simd::u32x16<_> = _mm512_cvtepu8_epi32(packed).simd_into(avx512);
        (offsets + base).store_slice(slots);
    }
);
