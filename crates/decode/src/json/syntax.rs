//! Where JSON values end. Those that the job does not read are stepped over, not built.

use std::borrow::Cow;

use jiter::Jiter;

use crate::{Quoting, Span};

/// How deeply arrays and objects may nest.
pub const MAX_DEPTH: usize = 128;

#[inline(always)]
pub fn skip_space(text: &[u8], mut at: usize) -> usize {
    while let Some(b' ' | b'\t' | b'\r' | b'\n') = text.get(at) {
        at += 1;
    }
    at
}

/// Just past the value at `start`, which may nest `levels` deep. `None` if it is not JSON, or nests deeper.
#[inline(always)]
pub fn value_end(text: &[u8], start: usize, levels: usize) -> Option<usize> {
    let word = |word: &[u8]| text[start..].starts_with(word).then_some(start + word.len());
    match *text.get(start)? {
        b'"' => string_end(text, start),
        b'-' | b'0'..=b'9' => number_end(text, start).or_else(|| word(b"-Infinity")),
        b'n' => word(b"null"),
        b't' => word(b"true"),
        b'f' => word(b"false"),
        _ => other_value_end(text, start, levels),
    }
}

#[inline(never)]
fn other_value_end(text: &[u8], start: usize, levels: usize) -> Option<usize> {
    let word = |word: &[u8]| text[start..].starts_with(word).then_some(start + word.len());
    match text[start] {
        b'[' | b'{' if levels > 0 => each_member(text, start, |_, at| value_end(text, at, levels - 1)),
        _ => word(b"NaN").or_else(|| word(b"Infinity")),
    }
}

/// The end of the object or array at `start`. `read` is given the key and the start of each value, and gives its end.
#[inline(always)]
pub fn each_member(text: &[u8], start: usize, mut read: impl FnMut(Span, usize) -> Option<usize>) -> Option<usize> {
    let closer = if text[start] == b'{' { b'}' } else { b']' };
    let mut at = skip_space(text, start + 1);
    if *text.get(at)? == closer {
        return Some(at + 1);
    }
    loop {
        let mut key = Span::default();
        if closer == b'}' {
            if *text.get(at)? != b'"' {
                return None;
            }
            key = Span::new(at, string_end(text, at)?);
            at = skip_space(text, key.end as usize);
            if *text.get(at)? != b':' {
                return None;
            }
            at = skip_space(text, at + 1);
        }
        at = skip_space(text, read(key, at)?);
        match *text.get(at)? {
            b',' => at = skip_space(text, at + 1),
            other => return (other == closer).then_some(at + 1),
        }
    }
}

/// How deeply the brackets of `text` nest, whether or not it is valid.
pub fn depth(text: &[u8]) -> usize {
    let mut at = 0;
    let mut depth = 0_usize;
    let mut deepest = 0;
    while let Some(byte) = text.get(at) {
        match byte {
            b'"' => at = string_end(text, at).unwrap_or(text.len()) - 1,
            b'[' | b'{' => {
                depth += 1;
                deepest = deepest.max(depth);
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        at += 1;
    }
    deepest
}

#[inline(always)]
fn number_end(text: &[u8], start: usize) -> Option<usize> {
    let digits = |from: usize| {
        let count = text.get(from..)?.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(from + count)
    };
    let mut at = digits(start + usize::from(text[start] == b'-'))?;
    if text.get(at) == Some(&b'.') {
        at = digits(at + 1)?;
    }
    if let Some(b'e' | b'E') = text.get(at) {
        at = digits(at + 1 + usize::from(matches!(text.get(at + 1), Some(b'+' | b'-'))))?;
    }
    Some(at)
}

/// Just past the quote that closes the string at `start`.
#[inline(always)]
pub fn string_end(text: &[u8], start: usize) -> Option<usize> {
    const ONES: u128 = u128::MAX / 255;
    // The lowest bit that is set is in the first byte of `word` that equals `byte`.
    let has = |word: u128, byte: u8| {
        let others = word ^ (ONES * u128::from(byte));
        others.wrapping_sub(ONES) & !others & (ONES << 7)
    };
    let mut at = start + 1;
    loop {
        let rest = text.get(at..)?;
        at += match rest.first_chunk().map(|bytes| u128::from_le_bytes(*bytes)) {
            Some(word) => (has(word, b'"') | has(word, b'\\')).trailing_zeros() as usize / 8,
            None => rest.iter().position(|byte| matches!(byte, b'"' | b'\\'))?,
        };
        match text.get(at)? {
            b'"' => return Some(at + 1),
            b'\\' => at += 2,
            _ => {}
        }
    }
}

/// The text of a JSON string. A broken escape gives bytes that are not UTF-8, which fit no column.
pub fn unescape(quoted: &[u8]) -> Cow<'_, [u8]> {
    let text = Jiter::new(quoted).next_str().map(|text| text.as_bytes().to_vec());
    Cow::Owned(text.unwrap_or_else(|_| [quoted, b"\xff"].concat()))
}

impl Quoting {
    /// JSON's quoting, for the cells of `block`.
    pub fn json(block: &[u8]) -> Self {
        Self { escape: memchr::memchr(b'\\', block).map(|_| b'\\'), unescape }
    }
}
