//! Functions of regular expressions, with Java's rules for groups, replacements and splits.

use std::cell::RefCell;
use std::rc::Rc;

use datafusion::arrow::array::{ArrayRef, AsArray};

use super::{Args, Entry, Returns};
use crate::Result;
use crate::sql::function::java_regex::{JavaRegex, Replacement};

/// The most compiled patterns that a thread keeps.
const MAX_CACHED: usize = 64;

/// What an item of an array of texts takes beside its own bytes.
const ITEM_BYTES: usize = 32;

pub const KERNELS: &[Entry] = &[
    ("entry_part", Returns::Texts, entry_part),
    ("regexp_extract", Returns::Text, |args| {
        let text = args.text(0);
        let mut regex = args.prepared(1, cached);
        let index = args.native::<i32>(2);
        args.map(|row| {
            let regex = regex(row)?;
            let Some(found) = regex.matches(text(row))?.next() else { return Ok(Some("")) };
            Ok(Some(found.group(regex.group_index(index(row))?)))
        })
    }),
    ("regexp_extract_all", Returns::Texts, |args| {
        let text = args.text(0);
        let mut regex = args.prepared(1, cached);
        let index = args.native::<i32>(2);
        args.map(|row| {
            let regex = regex(row)?;
            let mut groups = Vec::new();
            for found in regex.matches(text(row))? {
                args.allowance.spend(ITEM_BYTES, "`regexp_extract_all`")?;
                groups.push(Some(found.group(regex.group_index(index(row))?)));
            }
            Ok(Some(groups))
        })
    }),
    ("regexp_instr", Returns::Int, |args| {
        let text = args.text(0);
        let mut regex = args.prepared(1, cached);
        args.map(|row| {
            let found = regex(row)?.ranges(text(row))?.next();
            Ok(Some(found.map_or(0, |found| text(row)[..found.start].chars().count() as i32 + 1)))
        })
    }),
    ("regexp_like", Returns::Boolean, |args| {
        let text = args.text(0);
        let mut regex = args.prepared(1, cached);
        args.map(|row| regex(row)?.is_match(text(row)).map(Some))
    }),
    ("regexp_replace", Returns::Text, regexp_replace),
    ("split", Returns::Texts, split),
];

/// Compiling costs more than matching a chunk, so each thread keeps the patterns that it has met.
fn cached(pattern: &str) -> Result<Rc<JavaRegex>> {
    thread_local!(static COMPILED: RefCell<hashbrown::HashMap<String, Rc<JavaRegex>>> = Default::default());
    COMPILED.with_borrow_mut(|compiled| {
        if !compiled.contains_key(pattern) {
            if compiled.len() >= MAX_CACHED {
                compiled.clear();
            }
            compiled.insert(pattern.to_owned(), JavaRegex::new(pattern)?.into());
        }
        Ok(compiled[pattern].clone())
    })
}

/// What comes before the first match in each text of an array, or what comes after it.
fn entry_part(args: &Args) -> Result<ArrayRef> {
    let entries = args.list(0);
    let mut regex = args.prepared(1, cached);
    let part = args.native::<i32>(2);
    args.map(|row| {
        let regex = regex(row)?;
        let entries = entries(row);
        let mut parts = Vec::new();
        for entry in entries.as_string_view().iter().flatten() {
            let text = match regex.ranges(entry)?.next() {
                Some(cut) if part(row) == 0 => Some(&entry[..cut.start]),
                Some(cut) => Some(&entry[cut.end..]),
                None => (part(row) == 0).then_some(entry),
            };
            parts.push(text.map(str::to_owned));
        }
        Ok(Some(parts))
    })
}

fn regexp_replace(args: &Args) -> Result<ArrayRef> {
    let text = args.text(0);
    let mut regex = args.prepared(1, cached);
    let pattern = args.text(1);
    let replacement = args.text(2);
    // The pattern and the replacement of the last match, and the parts of that replacement.
    let mut last: Option<([&str; 2], Vec<Replacement>)> = None;
    args.map(|row| {
        let regex = regex(row)?;
        let text = text(row);
        let written = [pattern(row), replacement(row)];
        let mut out = String::new();
        let mut done = 0;
        for found in regex.matches(text)? {
            let (_, parts) = match &mut last {
                Some(last) if last.0 == written => last,
                last => last.insert((written, regex.replacement(written[1])?)),
            };
            out += &text[done..found.range.start];
            done = found.range.end;
            for part in parts.iter() {
                let part = match part {
                    Replacement::Text(text) => text.as_str(),
                    Replacement::Group(index) => found.group(*index),
                };
                args.allowance.spend(part.len(), "`regexp_replace`")?;
                out += part;
            }
        }
        Ok(Some(out + &text[done..]))
    })
}

fn split(args: &Args) -> Result<ArrayRef> {
    let text = args.text(0);
    let mut regex = args.prepared(1, cached);
    let limit = args.native::<i32>(2);
    args.map(|row| {
        let text = text(row);
        let regex = regex(row)?;
        let cuts = regex.ranges(text)?.filter(|cut| cut.end > 0 && !(regex.is_empty() && cut.end == text.len()));
        let mut parts = Vec::new();
        let mut start = 0;
        for cut in cuts.take(if limit(row) > 0 { limit(row) as usize - 1 } else { usize::MAX }) {
            args.allowance.spend(ITEM_BYTES, "`split`")?;
            parts.push(Some(&text[start..cut.start]));
            start = cut.end;
        }
        parts.push(Some(&text[start..]));
        Ok(Some(parts))
    })
}
