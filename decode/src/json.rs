//! JSON Lines to cells. Values that the job does not read are stepped over, not built.
//!
//! Records mostly repeat the keys of the one before, so the bytes from one value to the next are
//! first compared with what stood there last time.

use std::borrow::Cow;
use std::collections::HashSet;

use jiter::Jiter;

use crate::{BadRecord, Decoded, Fault, Quoting, RECORD_LIMIT, Span};

/// How deeply arrays and objects may nest.
pub const DEPTH_LIMIT: usize = 128;

/// The whole lines at the start of a block.
#[derive(Debug, Default)]
pub struct JsonCells {
    /// The rows and bad records, with no columns yet.
    pub decoded: Decoded,
    /// For each wanted key, each row's value. It is empty for `null` or a missing key.
    pub cells: Vec<Vec<Span>>,
    /// For each wanted key, whether any record has it.
    pub seen: Vec<bool>,
    /// A key that is none of those that are known, if any were given.
    pub stranger: Option<String>,
}

/// What leads up to a value, such as `,"name":`, and the wanted key that it is.
#[derive(Default)]
struct Member {
    lead: Vec<u8>,
    /// The first 16 bytes of that, and a mask of those that it has.
    start: (u128, u128),
    column: Option<usize>,
}

impl Member {
    #[inline(always)]
    fn leads(&self, text: &[u8]) -> bool {
        match text.first_chunk() {
            Some(first) if self.lead.len() <= 16 => u128::from_le_bytes(*first) & self.start.1 == self.start.0,
            _ => text.starts_with(&self.lead),
        }
    }
}

struct Scanner<'a> {
    keys: &'a [String],
    known: Option<&'a HashSet<String>>,
    stranger: Option<String>,
    members: Vec<Member>,
    row: Vec<Span>,
    seen: Vec<bool>,
}

/// Finds the values of `keys`, which are in lower case, in each line of `block`.
pub fn scan_json(block: &[u8], keys: &[String], known: Option<&HashSet<String>>) -> JsonCells {
    let mut found = JsonCells { cells: vec![Vec::new(); keys.len()], ..JsonCells::default() };
    let mut scanner = Scanner {
        keys,
        known,
        stranger: None,
        members: Vec::new(),
        row: vec![Span::default(); keys.len()],
        seen: vec![false; keys.len()],
    };
    while let Some((end, next)) = crate::line_at(block, found.decoded.consumed) {
        let start = std::mem::replace(&mut found.decoded.consumed, next);
        found.decoded.lines += 1;
        let span = Span::new(start, start + block[start..end].trim_ascii_end().len());
        if span.start == span.end {
            continue;
        }
        match scanner.record(&block[..span.end as usize], start) {
            Ok(()) => {
                found.cells.iter_mut().zip(&scanner.row).for_each(|(cells, cell)| cells.push(*cell));
                found.decoded.rows.push(span);
            }
            Err(fault) => found.decoded.bad.push(BadRecord { span, fault }),
        }
    }
    (found.seen, found.stranger) = (scanner.seen, scanner.stranger);
    found
}

impl Scanner<'_> {
    /// Reads the object from `start` to the end of `text`.
    fn record(&mut self, text: &[u8], start: usize) -> Result<(), Fault> {
        if text.len() - start > RECORD_LIMIT {
            return Err(Fault::TooLong);
        }
        let broken = |at: usize| Fault::Malformed(format!("it is not a JSON object: see character {}", at - start + 1));
        self.row.fill(Span::default());
        let mut at = start;
        for place in 0.. {
            if !self.members.get(place).is_some_and(|member| member.leads(&text[at..])) {
                let next = skip_space(text, at);
                match &text[next..] {
                    b"}" if place > 0 => break,
                    [b'{', rest @ ..] if place == 0 && rest.trim_ascii() == b"}" => break,
                    _ => self.learn(place, &text[at..]).ok_or_else(|| broken(next))?,
                }
            }
            let member = &self.members[place];
            let value = skip_space(text, at + member.lead.len());
            at = value_end(text, value, DEPTH_LIMIT - 1).ok_or_else(|| match text.get(value) {
                Some(b'[' | b'{') if depth(&text[value..]) >= DEPTH_LIMIT => {
                    Fault::Malformed(format!("its JSON is nested more than {DEPTH_LIMIT} deep"))
                }
                _ => broken(value),
            })?;
            if let Some(column) = member.column {
                let own = if text[value] == b'n' { Span::default() } else { Span::new(value, at) };
                let before = std::mem::replace(&mut self.row[column], own);
                if before.end > 0 && before.of(text) != own.of(text) {
                    return Err(Fault::Malformed(format!("it has two values for the key `{}`", self.keys[column])));
                }
            }
        }
        Ok(())
    }

    /// Reads the lead at the start of `text`, and expects it at this `place` from now on.
    #[inline(never)]
    fn learn(&mut self, place: usize, text: &[u8]) -> Option<()> {
        let opener = skip_space(text, 0);
        let start = skip_space(text, opener + 1);
        if *text.get(opener)? != if place == 0 { b'{' } else { b',' } || *text.get(start)? != b'"' {
            return None;
        }
        let end = string_end(text, start)?;
        let colon = Some(skip_space(text, end)).filter(|&at| text.get(at) == Some(&b':'))?;
        let key = &text[start + 1..end - 1];
        let column = match key.is_ascii() && !key.contains(&b'\\') {
            true => self.keys.iter().position(|wanted| wanted.as_bytes().eq_ignore_ascii_case(key)),
            false => {
                let key = String::from_utf8_lossy(&unescape(&text[start..end])).to_lowercase();
                self.keys.iter().position(|wanted| *wanted == key)
            }
        };
        if let Some(known) = self.known.filter(|_| column.is_none() && self.stranger.is_none()) {
            let key = String::from_utf8_lossy(&unescape(&text[start..end])).to_lowercase();
            self.stranger = (!known.contains(&key)).then_some(key);
        }
        column.into_iter().for_each(|column| self.seen[column] = true);
        self.members.resize_with(self.members.len().max(place + 1), Member::default);
        let member = &mut self.members[place];
        member.lead.clear();
        member.lead.extend_from_slice(&text[..=colon]);
        let start = member.lead.iter().take(16).rev();
        member.start = start.fold((0, 0), |(bytes, mask), &byte| (bytes << 8 | u128::from(byte), mask << 8 | 0xff));
        member.column = column;
        Some(())
    }
}

#[inline(always)]
fn skip_space(text: &[u8], mut at: usize) -> usize {
    while let Some(b' ' | b'\t' | b'\r' | b'\n') = text.get(at) {
        at += 1;
    }
    at
}

#[inline(always)]
pub(crate) fn value_end(text: &[u8], start: usize, levels: usize) -> Option<usize> {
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
pub(crate) fn each_member(
    text: &[u8],
    start: usize,
    mut read: impl FnMut(Span, usize) -> Option<usize>,
) -> Option<usize> {
    let closer = if text[start] == b'{' { b'}' } else { b']' };
    let mut at = skip_space(text, start + 1);
    if *text.get(at)? == closer {
        return Some(at + 1);
    }
    loop {
        let mut key = Span::default();
        if closer == b'}' {
            key = Span::new(at, (*text.get(at)? == b'"').then(|| string_end(text, at))??);
            at = skip_space(text, key.end as usize);
            at = skip_space(text, (*text.get(at)? == b':').then_some(at + 1)?);
        }
        at = skip_space(text, read(key, at)?);
        match *text.get(at)? {
            b',' => at = skip_space(text, at + 1),
            other => return (other == closer).then_some(at + 1),
        }
    }
}

fn depth(text: &[u8]) -> usize {
    let (mut at, mut depth, mut deepest) = (0, 0_usize, 0);
    while let Some(byte) = text.get(at) {
        match byte {
            b'"' => at = string_end(text, at).unwrap_or(text.len()) - 1,
            b'[' | b'{' => (depth, deepest) = (depth + 1, deepest.max(depth + 1)),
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
fn string_end(text: &[u8], start: usize) -> Option<usize> {
    const ONES: u128 = u128::MAX / 255;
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
fn unescape(quoted: &[u8]) -> Cow<'_, [u8]> {
    let text = Jiter::new(quoted).next_str().map(|text| text.as_bytes().to_vec());
    Cow::Owned(text.unwrap_or_else(|_| [quoted, b"\xff"].concat()))
}

impl Quoting {
    /// JSON's quoting, for the cells of `block`.
    pub fn json(block: &[u8]) -> Self {
        Self { escape: memchr::memchr(b'\\', block).map(|_| b'\\'), unescape }
    }
}
