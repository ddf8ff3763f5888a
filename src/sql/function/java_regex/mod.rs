//! Java's regular expressions, in the terms of the `regex` crate.

mod translate;

use std::ops::Range;

use regex::{Captures, Regex};
use regex_syntax::ast;
use translate::{OtherMeanings, Translation, translate_escapes};

use crate::{Error, Result};

/// What ends a line in Java.
const LINE_BREAKS: [char; 5] = ['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}'];

/// Starts the name of a group that holds the line break which a `$` stands before.
const BREAK_GROUP: &str = "__final_break_";

pub struct JavaRegex {
    written: String,
    /// For a text that does not end in a line break.
    plain: Variant,
    before_break: BeforeBreak,
    /// Whether it has a `^` for the start of any line. To Java, no line starts at the end of the text.
    has_line_start: bool,
}

/// Java's `$` also matches before a line break that ends the text. The `regex` crate cannot look ahead, so for such
/// a text `$` takes the break in, and the match is cut back afterwards.
enum BeforeBreak {
    NoDollar,
    Taken(Variant),
    /// More of the pattern follows a `$`.
    Unsupported,
}

struct Variant {
    regex: Regex,
    /// The number in `regex` of each group that was written.
    groups: Vec<usize>,
    break_groups: Vec<usize>,
}

/// One match, with its groups.
pub struct Match<'r, 't> {
    captures: Captures<'t>,
    text: &'t str,
    groups: &'r [usize],
    pub range: Range<usize>,
}

impl<'t> Match<'_, 't> {
    /// Empty if the group took no part in the match.
    pub fn group(&self, index: usize) -> &'t str {
        let end = self.range.end;
        self.captures.get(self.groups[index]).map_or("", |it| &self.text[it.start().min(end)..it.end().min(end)])
    }
}

/// A part of what `regexp_replace` puts in place of a match.
pub enum Replacement {
    Text(String),
    Group(usize),
}

impl JavaRegex {
    pub fn new(written: &str) -> Result<Self> {
        let has = |form| Error::new(format!("the regular expression '{written}' has {form}"));
        if let Ok(tree) = ast::parse::Parser::new().parse(written) {
            ast::visit(&tree, OtherMeanings).map_err(has)?;
        }
        let pattern = translate_escapes(written);
        let tree = ast::parse::Parser::new().parse(&pattern).map_err(|error| unusable(written, error))?;
        let plain = Translation::of(&pattern, &tree, false);
        let before_break = match (plain.dollars, plain.has_inner_dollar) {
            (0, _) => BeforeBreak::NoDollar,
            (_, true) => BeforeBreak::Unsupported,
            (_, false) => BeforeBreak::Taken(Variant::new(&Translation::of(&pattern, &tree, true).text(), written)?),
        };
        let has_line_start = plain.has_line_start;
        Ok(Self {
            written: written.to_owned(),
            plain: Variant::new(&plain.text(), written)?,
            before_break,
            has_line_start,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.written.is_empty()
    }

    fn variant(&self, text: &str) -> Result<&Variant> {
        match &self.before_break {
            BeforeBreak::Taken(variant) if text.ends_with(LINE_BREAKS) => Ok(variant),
            BeforeBreak::Unsupported if text.ends_with(LINE_BREAKS) => Err(Error::new(format!(
                "the text ends in a line break, and more follows the `$` in '{}'",
                self.written
            ))
            .with_help("write \\z for the very end of the text")),
            _ => Ok(&self.plain),
        }
    }

    pub fn is_match(&self, text: &str) -> Result<bool> {
        if self.has_line_start {
            return Ok(self.ranges(text)?.next().is_some());
        }
        Ok(self.variant(text)?.regex.is_match(text))
    }

    /// Where each match is. This is quicker than [`Self::matches`].
    pub fn ranges(&self, text: &str) -> Result<impl Iterator<Item = Range<usize>>> {
        let variant = self.variant(text)?;
        let find = move |at| {
            if variant.break_groups.is_empty() {
                variant.regex.find_at(text, at).map(|found| found.range())
            } else {
                variant.match_at(text, at).map(|found| found.range)
            }
        };
        Ok(self.each(text, find, Range::clone))
    }

    pub fn matches<'r, 't>(&'r self, text: &'t str) -> Result<impl Iterator<Item = Match<'r, 't>>> {
        let variant = self.variant(text)?;
        Ok(self.each(text, move |at| variant.match_at(text, at), |found| found.range.clone()))
    }

    /// As in Java, an empty match may come right after another match.
    fn each<T>(
        &self,
        text: &str,
        find: impl Fn(usize) -> Option<T>,
        range_of: fn(&T) -> Range<usize>,
    ) -> impl Iterator<Item = T> {
        let mut next_start = Some(0);
        std::iter::from_fn(move || {
            let found = find(next_start.take()?)?;
            let range = range_of(&found);
            let is_past_last_line = range.start == text.len() && (text.is_empty() || text.ends_with(LINE_BREAKS));
            if self.has_line_start && is_past_last_line {
                return None;
            }
            next_start = if range.is_empty() {
                text[range.end..].chars().next().map(|next| range.end + next.len_utf8())
            } else {
                Some(range.end)
            };
            Some(found)
        })
    }

    /// `number` as an index, if there is such a group.
    pub fn group_index(&self, number: i32) -> Result<usize> {
        match usize::try_from(number) {
            Ok(index) if index < self.plain.groups.len() => Ok(index),
            _ => Err(Error::new(format!("the regular expression has no group {number}"))
                .with_help("group 0 is the whole match")),
        }
    }

    /// Reads Java's `$1`, `${name}` and `\$`.
    pub fn replacement(&self, written: &str) -> Result<Vec<Replacement>> {
        let mut parts = Vec::new();
        let mut rest = written;
        while let Some(at) = rest.find(['\\', '$']) {
            parts.push(Replacement::Text(rest[..at].to_owned()));
            let (mark, after) = rest[at..].split_at(1);
            let (part, length) = match after.chars().next() {
                Some(escaped) if mark == "\\" => (Replacement::Text(escaped.into()), escaped.len_utf8()),
                Some('0'..='9') => self.numbered_group(after)?,
                Some('{') if let Some((name, _)) = after[1..].split_once('}') => {
                    let index = self.plain.regex.capture_names().position(|it| it == Some(name));
                    let index =
                        index.ok_or_else(|| Error::new(format!("the regular expression has no group {name}")))?;
                    (Replacement::Group(index), name.len() + 2)
                }
                _ => {
                    return Err(Error::new(format!(
                        "`{mark}` in the replacement '{written}' needs a backslash before it"
                    )));
                }
            };
            parts.push(part);
            rest = &after[length..];
        }
        parts.push(Replacement::Text(rest.to_owned()));
        Ok(parts)
    }

    /// The group that the longest run of leading digits names, and how many those are.
    fn numbered_group(&self, digits: &str) -> Result<(Replacement, usize)> {
        let mut index = self.group_index(i32::from(digits.as_bytes()[0] - b'0'))?;
        let mut length = 1;
        for digit in digits.bytes().skip(1).take_while(u8::is_ascii_digit) {
            let longer = index * 10 + usize::from(digit - b'0');
            if longer >= self.plain.groups.len() {
                break;
            }
            index = longer;
            length += 1;
        }
        Ok((Replacement::Group(index), length))
    }
}

fn unusable(written: &str, cause: impl ToString) -> Error {
    let cause = cause.to_string();
    let cause = cause.rsplit("error: ").next().unwrap_or_default();
    Error::new(format!("the regular expression '{written}' cannot be used: {cause}"))
}

impl Variant {
    fn new(pattern: &str, written: &str) -> Result<Self> {
        let regex = Regex::new(pattern).map_err(|error| unusable(written, error))?;
        let mut groups = Vec::new();
        let mut break_groups = Vec::new();
        for (index, name) in regex.capture_names().enumerate() {
            if name.is_some_and(|name| name.starts_with(BREAK_GROUP)) {
                break_groups.push(index);
            } else {
                groups.push(index);
            }
        }
        Ok(Self { regex, groups, break_groups })
    }

    fn match_at<'t>(&self, text: &'t str, at: usize) -> Option<Match<'_, 't>> {
        let captures = self.regex.captures_at(text, at)?;
        let mut range = captures.get_match().range();
        if let Some(taken) = self.break_groups.iter().find_map(|&group| captures.get(group)) {
            range.end = taken.start();
        }
        Some(Match { captures, text, groups: &self.groups, range })
    }
}
