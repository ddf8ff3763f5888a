//! The keys of the objects at one place.
//!
//! Objects mostly repeat the keys of the one before, so the bytes from one value to the next are
//! first compared with what stood there last time.

use std::borrow::Cow;

use super::syntax::{skip_space, string_end, unescape};

#[derive(Default)]
pub struct Members(Vec<Member>);

/// What leads up to a value, such as `,"name":`, and the wanted column that it is.
#[derive(Default)]
struct Member {
    lead: Vec<u8>,
    /// The first 16 bytes of that, and a mask of those that it has.
    start: (u128, u128),
    column: Option<usize>,
}

pub enum Next {
    /// A value starts here, of this column if it is wanted.
    Value(usize, Option<usize>),
    /// The object ends just before here.
    End(usize),
    /// No JSON goes on as it does here.
    Broken(usize),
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

impl Members {
    /// What comes `at` the start of an object, or the end of its value number `place`, from 1.
    #[inline(always)]
    pub fn next(
        &mut self,
        place: usize,
        text: &[u8],
        at: usize,
        column_of: impl FnOnce(&[u8]) -> Option<usize>,
    ) -> Next {
        if let Some(member) = self.0.get(place).filter(|member| member.leads(&text[at..])) {
            return Next::Value(skip_space(text, at + member.lead.len()), member.column);
        }
        let next = skip_space(text, at);
        match text.get(next) {
            Some(b'}') if place > 0 => Next::End(next + 1),
            _ => self.learn(place, text, at, column_of).unwrap_or(Next::Broken(next)),
        }
    }

    /// Reads the lead `at` this `place`, and expects it there from now on.
    #[inline(never)]
    fn learn(
        &mut self,
        place: usize,
        text: &[u8],
        at: usize,
        column_of: impl FnOnce(&[u8]) -> Option<usize>,
    ) -> Option<Next> {
        let opener = skip_space(text, at);
        let start = skip_space(text, opener + 1);
        match (place, *text.get(opener)?, *text.get(start)?) {
            (0, b'{', b'}') => return Some(Next::End(start + 1)),
            (0, b'{', b'"') | (1.., b',', b'"') => {}
            _ => return None,
        }
        let end = string_end(text, start)?;
        let colon = Some(skip_space(text, end)).filter(|&at| text.get(at) == Some(&b':'))?;
        let key = &text[start + 1..end - 1];
        let key = if key.contains(&b'\\') { unescape(&text[start..end]) } else { Cow::Borrowed(key) };
        self.0.resize_with(self.0.len().max(place + 1), Member::default);
        let member = &mut self.0[place];
        member.lead.clear();
        member.lead.extend_from_slice(&text[at..=colon]);
        let start = member.lead.iter().take(16).rev();
        member.start = start.fold((0, 0), |(bytes, mask), &byte| (bytes << 8 | u128::from(byte), mask << 8 | 0xff));
        member.column = column_of(&key);
        Some(Next::Value(skip_space(text, colon + 1), member.column))
    }
}
