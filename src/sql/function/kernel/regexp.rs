//! Functions of regular expressions, with Java's rules for groups, replacements and splits.

use datafusion::arrow::array::{ArrayRef, AsArray};
use regex::{Captures, Regex};

use super::{Args, Entry, Returns};
use crate::sql::function::java_regex::java_regex;
use crate::{Error, Result};

pub const KERNELS: &[Entry] = &[
    ("entry_part", Returns::Texts, |args| {
        let (entries, mut regex, part) = (args.list(0), args.prepared(1, cached), args.native::<i32>(2));
        args.map(|row| {
            let (entries, regex) = (entries(row), regex(row)?);
            let part = |entry: Option<&str>| regex.splitn(entry?, 2).nth(part(row) as usize).map(str::to_owned);
            Ok(Some(entries.as_string_view().iter().map(part).collect::<Vec<_>>()))
        })
    }),
    ("regexp_extract", Returns::Text, |args| {
        let (text, mut regex, index) = (args.text(0), args.prepared(1, cached), args.native::<i32>(2));
        args.map(|row| regex(row)?.captures(text(row)).map_or(Ok(""), |found| group(&found, index(row))).map(Some))
    }),
    ("regexp_extract_all", Returns::Texts, |args| {
        let (text, mut regex, index) = (args.text(0), args.prepared(1, cached), args.native::<i32>(2));
        args.map(|row| {
            matches(&*regex(row)?, text(row))
                .map(|found| group(&found, index(row)).map(Some))
                .collect::<Result<Vec<_>>>()
                .map(Some)
        })
    }),
    ("regexp_instr", Returns::Int, |args| {
        let (text, mut regex) = (args.text(0), args.prepared(1, cached));
        args.map(|row| {
            Ok(Some(
                regex(row)?.find(text(row)).map_or(0, |found| text(row)[..found.start()].chars().count() as i32 + 1),
            ))
        })
    }),
    ("regexp_like", Returns::Boolean, |args| {
        let (text, mut regex) = (args.text(0), args.prepared(1, cached));
        args.map(|row| Ok(Some(regex(row)?.is_match(text(row)))))
    }),
    ("regexp_replace", Returns::Text, |args| {
        let (text, mut regex, written) = (args.text(0), args.prepared(1, cached), args.text(2));
        let mut last: Option<(&str, usize, String)> = None;
        args.map(|row| {
            let (regex, mut out, mut done) = (regex(row)?, String::new(), 0);
            for found in matches(&regex, text(row)) {
                let (java, groups) = (written(row), found.len());
                let (.., replacement) = match &mut last {
                    Some(last) if (last.0, last.1) == (java, groups) => last,
                    last => last.insert((java, groups, replacement(java, groups)?)),
                };
                out += &text(row)[std::mem::replace(&mut done, found.get_match().end())..found.get_match().start()];
                found.expand(replacement, &mut out);
            }
            Ok(Some(out + &text(row)[done..]))
        })
    }),
    ("split", Returns::Texts, split),
];

/// Compiling costs more than matching a chunk, so each thread keeps the patterns that it has met.
fn cached(pattern: &str) -> Result<std::rc::Rc<Regex>> {
    thread_local!(static COMPILED: std::cell::RefCell<hashbrown::HashMap<String, std::rc::Rc<Regex>>> = Default::default());
    COMPILED.with_borrow_mut(|compiled| {
        if !compiled.contains_key(pattern) {
            if compiled.len() >= 64 {
                compiled.clear();
            }
            compiled.insert(pattern.to_owned(), java_regex(pattern)?.into());
        }
        Ok(compiled[pattern].clone())
    })
}

/// As in Java, an empty match may come right after another match.
fn matches<'t>(regex: &Regex, text: &'t str) -> impl Iterator<Item = Captures<'t>> {
    let after = move |found: &Captures| {
        if found.get_match().is_empty() {
            text.ceil_char_boundary(found.get_match().end() + 1).max(found.get_match().end() + 1)
        } else {
            found.get_match().end()
        }
    };
    std::iter::successors(regex.captures(text), move |last| {
        Some(after(last)).filter(|&at| at <= text.len()).and_then(|at| regex.captures_at(text, at))
    })
}

fn group<'t>(found: &Captures<'t>, index: i32) -> Result<&'t str> {
    match usize::try_from(index) {
        Ok(index) if index < found.len() => Ok(found.get(index).map_or("", |group| group.as_str())),
        _ => {
            Err(Error::new(format!("the regular expression has no group {index}"))
                .with_help("group 0 is the whole match"))
        }
    }
}

/// Java's `$1` and `\$`, as the `regex` crate spells them.
fn replacement(java: &str, groups: usize) -> Result<String> {
    let (mut out, mut letters) = (String::new(), java.chars().peekable());
    while let Some(letter) = letters.next() {
        match (
            letter,
            letters.next_if(|next| letter == '\\' || (letter == '$' && (next.is_ascii_digit() || *next == '{'))),
        ) {
            ('\\', Some('$')) => out += "$$",
            ('\\', Some(escaped)) => out.push(escaped),
            ('$', Some('{')) => out += "${",
            ('$', Some(digit)) => {
                let longer = |number: usize, digit: char| {
                    Some(number * 10 + digit.to_digit(10)? as usize).filter(|&it| it < groups)
                };
                let mut number = longer(0, digit)
                    .ok_or_else(|| Error::new(format!("the regular expression has no group {digit}")))?;
                while let Some(more) = letters.peek().and_then(|&digit| longer(number, digit)) {
                    (number, _) = (more, letters.next());
                }
                out += &format!("${{{number}}}");
            }
            ('\\' | '$', None) => {
                return Err(Error::new(format!("`{letter}` in the replacement '{java}' needs a backslash before it")));
            }
            _ => out.push(letter),
        }
    }
    Ok(out)
}

fn split(args: &Args) -> Result<ArrayRef> {
    let (text, mut regex, limit) = (args.text(0), args.prepared(1, cached), args.native::<i32>(2));
    args.map(|row| {
        let (text, regex) = (text(row), regex(row)?);
        let cuts = regex
            .find_iter(text)
            .filter(|cut| cut.end() > 0 && !(regex.as_str().is_empty() && cut.end() == text.len()));
        let (mut parts, mut start) = (Vec::new(), 0);
        for cut in cuts.take(if limit(row) > 0 { limit(row) as usize - 1 } else { usize::MAX }) {
            parts.push(Some(&text[start..cut.start()]));
            start = cut.end();
        }
        parts.push(Some(&text[start..]));
        Ok(Some(parts))
    })
}
