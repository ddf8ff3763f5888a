//! A cache of the keys that the objects at one level of a document have, in order.
//!
//! Objects mostly repeat the keys of the one before, so the bytes from one value to the next are
//! first compared with what stood there last time.

use std::borrow::Cow;

use super::syntax::{skip_space, string_end, unescape};

#[derive(Default)]
pub struct KeyCache(Vec<CachedKey>);

/// What leads up to a value, such as `,"name":`, and the wanted column that it is.
#[derive(Default)]
struct CachedKey {
    prefix: Vec<u8>,
    /// The first 16 bytes of the prefix, to be compared in one step.
    head: u128,
    /// The bytes of `head` that the prefix fills.
    head_mask: u128,
    column: Option<usize>,
}

/// What follows in an object.
pub enum Next {
    /// A value starts here, of this column if it is wanted.
    Value(usize, Option<usize>),
    /// The object ends just before here.
    End(usize),
    /// The text is not JSON here.
    Broken(usize),
}

impl CachedKey {
    /// Whether `text` starts with the prefix.
    #[inline(always)]
    fn starts(&self, text: &[u8]) -> bool {
        match text.first_chunk() {
            Some(first) if self.prefix.len() <= 16 => u128::from_le_bytes(*first) & self.head_mask == self.head,
            _ => text.starts_with(&self.prefix),
        }
    }
}

impl KeyCache {
    /// What follows in an object that has had `position` values, where `at` is its start or the end of the last.
    #[inline(always)]
    pub fn next(
        &mut self,
        position: usize,
        text: &[u8],
        at: usize,
        column_of: impl FnOnce(&[u8]) -> Option<usize>,
    ) -> Next {
        if let Some(cached) = self.0.get(position).filter(|cached| cached.starts(&text[at..])) {
            return Next::Value(skip_space(text, at + cached.prefix.len()), cached.column);
        }
        let next = skip_space(text, at);
        match text.get(next) {
            Some(b'}') if position > 0 => Next::End(next + 1),
            _ => self.learn(position, text, at, column_of).unwrap_or(Next::Broken(next)),
        }
    }

    /// Reads the prefix `at` this `position`, and expects it there from now on.
    #[inline(never)]
    fn learn(
        &mut self,
        position: usize,
        text: &[u8],
        at: usize,
        column_of: impl FnOnce(&[u8]) -> Option<usize>,
    ) -> Option<Next> {
        let opener = skip_space(text, at);
        let start = skip_space(text, opener + 1);
        match (position, *text.get(opener)?, *text.get(start)?) {
            (0, b'{', b'}') => return Some(Next::End(start + 1)),
            (0, b'{', b'"') | (1.., b',', b'"') => {}
            _ => return None,
        }
        let end = string_end(text, start)?;
        let colon = skip_space(text, end);
        if text.get(colon) != Some(&b':') {
            return None;
        }
        let key = &text[start + 1..end - 1];
        let key = if key.contains(&b'\\') { unescape(&text[start..end]) } else { Cow::Borrowed(key) };
        self.0.resize_with(self.0.len().max(position + 1), CachedKey::default);
        let cached = &mut self.0[position];
        cached.prefix.clear();
        cached.prefix.extend_from_slice(&text[at..=colon]);
        cached.head = 0;
        cached.head_mask = 0;
        for &byte in cached.prefix.iter().take(16).rev() {
            cached.head = cached.head << 8 | u128::from(byte);
            cached.head_mask = cached.head_mask << 8 | 0xff;
        }
        cached.column = column_of(&key);
        Some(Next::Value(skip_space(text, colon + 1), cached.column))
    }
}
