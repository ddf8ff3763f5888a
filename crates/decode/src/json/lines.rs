//! JSON Lines to cells.

use std::collections::HashSet;

use arrow_schema::Fields;

use super::key_cache::{KeyCache, Next};
use super::nested::{NestedBuilder, NestedColumn};
use super::syntax::{MAX_DEPTH, depth, value_end};
use crate::{BadRecord, Decoded, Fault, MAX_RECORD_BYTES, Span};

/// The whole lines at the start of a block.
#[derive(Debug, Default)]
pub struct JsonCells {
    /// The rows and bad records, with no columns yet.
    pub decoded: Decoded,
    /// For each wanted key, each row's value. It is empty for `null` or a missing key.
    pub cells: Vec<Vec<Span>>,
    /// For each wanted key of a nested type, its column, if all of its values fit that as they stand.
    pub nested: Vec<Option<NestedColumn>>,
    /// For each wanted key, whether any record has it.
    pub seen: Vec<bool>,
    /// The first key that is not among the known ones, if those were given.
    pub unknown_key: Option<String>,
}

/// The keys that are looked for, and those that have been met.
struct Keys<'a> {
    wanted: &'a Fields,
    known: Option<&'a HashSet<String>>,
    seen: Vec<bool>,
    unknown_key: Option<String>,
}

struct Scanner<'a> {
    keys: Keys<'a>,
    key_cache: KeyCache,
    /// The value of each wanted key in the current record.
    row: Vec<Span>,
    /// For each wanted key of a nested type, the parts of its values.
    builders: Vec<Option<NestedBuilder<'a>>>,
}

/// Finds the values of the `wanted` keys, which are in lower case, in each line of `block`.
pub fn scan_json(block: &[u8], wanted: &Fields, known: Option<&HashSet<String>>) -> JsonCells {
    let mut decoded = Decoded::default();
    let mut cells = vec![Vec::new(); wanted.len()];
    let builds_nested =
        wanted.iter().any(|field| field.data_type().is_nested()) && simdutf8::basic::from_utf8(block).is_ok();
    let types = wanted.iter().map(|field| Some(field.data_type()).filter(|it| builds_nested && it.is_nested()));
    let mut scanner = Scanner {
        keys: Keys { wanted, known, seen: vec![false; wanted.len()], unknown_key: None },
        key_cache: KeyCache::default(),
        row: vec![Span::default(); wanted.len()],
        builders: types.map(|data_type| Some(NestedBuilder::new(block, data_type?, MAX_DEPTH - 1))).collect(),
    };
    while let Some((end, next)) = crate::line_at(block, decoded.consumed) {
        let start = std::mem::replace(&mut decoded.consumed, next);
        decoded.lines += 1;
        let span = Span::new(start, start + block[start..end].trim_ascii_end().len());
        if span.start == span.end {
            continue;
        }
        let row = decoded.rows.len();
        match scanner.record(&block[..span.end as usize], start, row) {
            Ok(()) => {
                for (cells, cell) in cells.iter_mut().zip(&scanner.row) {
                    cells.push(*cell);
                }
                if builds_nested {
                    for (builder, cell) in scanner.builders.iter_mut().zip(&scanner.row) {
                        if let Some(builder) = builder {
                            builder.end_row(row, cell.end == 0);
                        }
                    }
                }
                decoded.rows.push(span);
            }
            Err(fault) => {
                for builder in scanner.builders.iter_mut().flatten() {
                    builder.truncate(row);
                }
                decoded.bad.push(BadRecord { span, fault });
            }
        }
    }
    let nested =
        scanner.builders.into_iter().map(|builder| builder?.finish().ok().filter(|it| it.misfits.is_empty())).collect();
    JsonCells { decoded, cells, nested, seen: scanner.keys.seen, unknown_key: scanner.keys.unknown_key }
}

impl Scanner<'_> {
    /// Reads the object from `start` to the end of `text`, as this `row`.
    fn record(&mut self, text: &[u8], start: usize, row: usize) -> Result<(), Fault> {
        if text.len() - start > MAX_RECORD_BYTES {
            return Err(Fault::TooLong);
        }
        let broken = |at: usize| Fault::Malformed(format!("it is not a JSON object: see character {}", at - start + 1));
        self.row.fill(Span::default());
        let mut at = start;
        for position in 0.. {
            let (value, column) = match self.key_cache.next(position, text, at, |key| self.keys.column_of(key)) {
                Next::Value(value, column) => (value, column),
                Next::End(end) if end == text.len() => break,
                Next::End(at) | Next::Broken(at) => return Err(broken(at)),
            };
            let is_nested = matches!(text.get(value), Some(b'[' | b'{'));
            let end = match column {
                Some(column) if is_nested && let Some(builder) = &mut self.builders[column] => {
                    builder.read(row, text, value)
                }
                _ => value_end(text, value, MAX_DEPTH - 1),
            };
            at = end.ok_or_else(|| {
                if is_nested && depth(&text[value..]) >= MAX_DEPTH {
                    Fault::Malformed(format!("its JSON is nested more than {MAX_DEPTH} deep"))
                } else {
                    broken(value)
                }
            })?;
            if let Some(column) = column {
                let own = if text[value] == b'n' { Span::default() } else { Span::new(value, at) };
                let before = std::mem::replace(&mut self.row[column], own);
                if before.end > 0 && before.of(text) != own.of(text) {
                    let key = self.keys.wanted[column].name();
                    return Err(Fault::Malformed(format!("it has two values for the key `{key}`")));
                }
            }
        }
        Ok(())
    }
}

impl Keys<'_> {
    /// The wanted column that `key` names, in any case. It notes that the key was met.
    fn column_of(&mut self, key: &[u8]) -> Option<usize> {
        let lower = || String::from_utf8_lossy(key).to_lowercase();
        let mut names = self.wanted.iter().map(|field| field.name());
        let column = if key.is_ascii() {
            names.position(|name| name.as_bytes().eq_ignore_ascii_case(key))
        } else {
            let key = lower();
            names.position(|name| *name == key)
        };
        match (column, self.known) {
            (Some(column), _) => self.seen[column] = true,
            (None, Some(known)) if self.unknown_key.is_none() => {
                self.unknown_key = Some(lower()).filter(|key| !known.contains(key))
            }
            _ => {}
        }
        column
    }
}
