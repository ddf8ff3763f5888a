//! A row of totals below the rows of a file: one with a plain label, all of whose numbers are sums of their columns.
//!
//! Only the last rows of each block are looked at. If one of those may be a total, the file is read again to tell.

use std::collections::HashSet;
use std::io::Read;

use datafusion::arrow::array::StringViewArray;
use parking_lot::Mutex;
use weir_decode::{BadRecord, Decoded, Fault, Layout, Locale, Span, Syntax, spelled_number};

use super::record::{CsvRecord, record_of};
use crate::Result;
use crate::formats::explain::excerpt;
use crate::formats::lines::cell_kinds::{is_number, totals_label};
use crate::formats::{Block, Decoder, Part};

/// How many rows of totals and notes a file may end in.
const MAX_FOOTER_ROWS: usize = 5;

/// How many rows of a block that start like a subtotal are looked at.
const MAX_SUSPECTS: usize = 100;

/// Pairs of an input and a hint that its ordinary rows have too, so that the hint does not mark its totals.
pub type OrdinaryLabels = Mutex<HashSet<(String, TotalsHint)>>;

/// How a row starts, if it might be the total of those above it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TotalsHint {
    /// With this plain label, such as `Total`.
    Label(String),
    /// With such a label and more words. `Total sales` is a total, but `Total Wine` is a name.
    Phrase,
    /// With an empty cell, in a row that has nothing else but numbers.
    Gap,
}

impl TotalsHint {
    fn of<'a>(mut cells: impl Iterator<Item = &'a str> + Clone) -> Option<Self> {
        let (index, first) = cells.clone().enumerate().find(|(_, cell)| !cell.is_empty())?;
        if first.starts_with(char::is_alphabetic) {
            let is_plain = totals_label(first)?;
            return Some(if is_plain { Self::Label(first.trim().to_owned()) } else { Self::Phrase });
        }
        (index > 0 && cells.all(|cell| cell.is_empty() || is_number(cell))).then_some(Self::Gap)
    }

    fn of_record(record: &CsvRecord) -> Option<Self> {
        Self::of(record.cells.iter().map(String::as_str))
    }

    pub fn is_label(&self) -> bool {
        matches!(self, Self::Label(_))
    }
}

pub fn row_of(columns: &[StringViewArray], row: usize) -> impl Iterator<Item = &str> + Clone {
    columns.iter().map(move |column| column.value(row))
}

/// Whether `record` is a line such as `Source: the ledger`, and no row of a table with `width` columns.
fn is_note(record: &CsvRecord, width: usize) -> bool {
    record.filled() == 1 && (record.cells.len() < width || record.cells[0].contains(": "))
}

fn is_labelled_total(line: &[u8], syntax: Syntax) -> bool {
    record_of(line, syntax).is_some_and(|record| {
        TotalsHint::of_record(&record).is_some_and(|hint| hint.is_label())
            && record.cells.iter().any(|cell| is_number(cell))
    })
}

/// The records at the end of a block that may be a total and the notes below it.
pub struct Footer {
    pub hint: TotalsHint,
    pub first: CsvRecord,
    pub spans: Vec<Span>,
}

impl Footer {
    /// Where the table `has_totals` by its option, several labelled rows may make up the footer.
    pub fn find(bytes: &[u8], decoded: &Decoded, syntax: Syntax, width: usize, has_totals: bool) -> Option<Self> {
        let mut last: Vec<Span> = decoded.rows.iter().rev().take(MAX_FOOTER_ROWS).copied().collect();
        last.extend(decoded.bad.iter().rev().take(MAX_FOOTER_ROWS).map(|bad| bad.span));
        last.sort_by_key(|span| span.start);
        let mut footer = None;
        for index in (0..last.len()).rev().take(MAX_FOOTER_ROWS) {
            let record = record_of(last[index].of(bytes), syntax);
            let Some(first) = record.filter(|record| !is_note(record, width)) else { continue };
            match TotalsHint::of_record(&first) {
                Some(hint) if footer.is_none() || (has_totals && hint.is_label()) => {
                    footer = Some(Self { hint, first, spans: last[index..].to_vec() });
                }
                _ => break,
            }
        }
        footer
    }
}

/// The sum of each column's numbers, in each locale.
#[derive(Default)]
pub struct Sums(Vec<[f64; 2]>);

/// The number that `cell` is in each locale.
fn readings(cell: &str) -> [Option<f64>; 2] {
    [Locale::American, Locale::European].map(|locale| spelled_number(cell.trim().as_bytes(), locale))
}

impl Sums {
    pub fn add<'a>(&mut self, row: impl Iterator<Item = &'a str>) {
        for (column, cell) in row.enumerate() {
            self.0.resize(self.0.len().max(column + 1), [0.0; 2]);
            if cell.trim_end().ends_with(|last: char| last.is_ascii_digit()) {
                for (sum, value) in self.0[column].iter_mut().zip(readings(cell)) {
                    *sum += value.unwrap_or(0.0);
                }
            }
        }
    }

    /// Whether all the numbers of `row` are these sums, and not all of them are zero.
    pub fn match_row(&self, row: &CsvRecord) -> bool {
        let numbers = || row.cells.iter().zip(&self.0).filter(|(cell, _)| is_number(cell));
        let is_sum = |(cell, sums): (&String, &[f64; 2])| {
            readings(cell).into_iter().zip(sums).any(|(value, &sum)| value.is_some_and(|it| is_near(cell, it, sum)))
        };
        numbers().all(is_sum) && numbers().any(|(_, sums)| *sums != [0.0; 2])
    }
}

/// Whether `value`, written as `cell`, is `sum` but for the rounding of what was added.
fn is_near(cell: &str, value: f64, sum: f64) -> bool {
    let decimals = cell.rsplit_once(['.', ',']).map(|(_, fraction)| fraction.len() as i32);
    // A few roundings in the last digit, but never more than a thousandth of the sum.
    let slack = decimals.map_or(0.5, |decimals| 2.5 * 0.1_f64.powi(decimals));
    (value - sum).abs() <= slack.min(0.001 * sum.abs()) + 1e-12 * sum.abs()
}

impl Decoder {
    /// Takes a row of totals out of `block`, or on a stream makes it bad. Warns of a row that may be one, and stays.
    pub(super) fn handle_totals(
        &self,
        bytes: &[u8],
        layout: &Layout,
        block: &mut Block,
        part: Part,
        is_start: bool,
    ) -> Result<()> {
        if !self.format.may_guess() || self.format.totals == Some(false) || part.is_own || self.stored.len() < 2 {
            return Ok(());
        }
        let has_totals = self.format.totals == Some(true);
        if let Some(footer) = Footer::find(bytes, &block.decoded, layout.syntax, layout.width, has_totals)
            && self.is_total(&footer, part.input, bytes, is_start)
        {
            let decoded = &mut block.decoded;
            decoded.bad.retain(|bad| !footer.spans.contains(&bad.span));
            decoded.bad.extend(footer.spans.iter().map(|&span| BadRecord { span, fault: Fault::Totals }));
            decoded.drop_bad_rows()?;
            // What a stream's last row is depends on when it is looked at, so that is kept among the rejects.
            if has_totals || !self.format.is_stream {
                decoded.bad.retain(|bad| bad.fault != Fault::Totals);
                decoded.skipped += footer.spans.len();
                let row_text = excerpt(footer.spans[0].of(bytes));
                block.notices.push(format!("{}: left out the totals at its end: {row_text}", part.input));
            }
        }
        if is_start || self.format.notation.is_guessed {
            self.warn_of_subtotals(bytes, &block.decoded.rows, layout.syntax, part.input);
        }
        Ok(())
    }

    /// Whether the `footer` of a block of `bytes` is the total of the input `name`.
    fn is_total(&self, footer: &Footer, name: &str, bytes: &[u8], is_start: bool) -> bool {
        let key = (name.to_owned(), footer.hint.clone());
        if self.ordinary_labels.lock().contains(&key) {
            return false;
        }
        if self.is_own(name) {
            self.ordinary_labels.lock().insert(key);
            return false;
        }
        let has_totals = self.format.totals == Some(true);
        let line = footer.spans[0].of(bytes);
        let sums = match self.reopen(name) {
            Some(text) => self.sums_above(&footer.hint, text),
            None if has_totals => return footer.hint.is_label(),
            // A socket or pipe cannot be read again, so its rows are known only while they are all in one block.
            None if is_start => self.sums_above(&footer.hint, &bytes[..footer.spans[0].end as usize]),
            None => None,
        };
        let adds_up = sums.as_ref().is_some_and(|sums| sums.match_row(&footer.first));
        if (has_totals && sums.is_some()) || (adds_up && footer.hint.is_label()) {
            return true;
        }
        if adds_up || (footer.hint.is_label() && footer.first.cells.iter().any(|cell| is_number(cell))) {
            self.warn_of_total(name, line);
        }
        if sums.is_none() && !has_totals {
            self.ordinary_labels.lock().insert(key);
        }
        false
    }

    /// The sums of the rows of `text` above one with this `hint`. `None` unless it is the last row.
    fn sums_above(&self, hint: &TotalsHint, text: impl Read) -> Option<Sums> {
        let has_totals = self.format.totals == Some(true);
        let mut sums = Sums::default();
        let mut is_below = false;
        self.scan_as_text(text, |preamble, bytes, columns, decoded| {
            for (row, span) in decoded.rows.iter().enumerate() {
                if is_below {
                    let belongs = |record: CsvRecord| {
                        is_note(&record, columns.len()) || (has_totals && TotalsHint::of_record(&record).is_some())
                    };
                    is_below = record_of(span.of(bytes), preamble.syntax).is_none_or(belongs);
                    if !is_below && !has_totals {
                        return false;
                    }
                } else if TotalsHint::of(row_of(columns, row).map(str::trim)).as_ref() == Some(hint) {
                    is_below = true;
                } else if !has_totals {
                    sums.add(row_of(columns, row));
                }
            }
            true
        })?;
        is_below.then_some(sums)
    }

    /// Warns of a row among `rows` that is labelled as a total or a subtotal.
    fn warn_of_subtotals(&self, bytes: &[u8], rows: &[Span], syntax: Syntax, name: &str) {
        if self.warning.get().is_some() {
            return;
        }
        let starts_like_total = |line: &&[u8]| {
            let text = line.iter().position(|&byte| byte != syntax.delimiter && byte != syntax.quote).unwrap_or(0);
            let start = line[text..].first_chunk::<4>().map(|start| start.map(|byte| byte | 0x20));
            matches!(start.as_ref(), Some(b"tota" | b"subt"))
        };
        let mut suspects = rows.iter().map(|row| row.of(bytes)).filter(starts_like_total).take(MAX_SUSPECTS);
        if let Some(line) = suspects.find(|line| is_labelled_total(line, syntax))
            && !self.is_own(name)
        {
            self.warn_of_total(name, line);
        }
    }

    fn is_own(&self, name: &str) -> bool {
        self.format.totals.is_none() && self.texts.as_ref().is_some_and(|texts| texts.is_own(name))
    }

    /// Whether `line`, the last of a file, is labelled as its totals.
    pub fn is_totals_line(&self, line: &[u8]) -> bool {
        self.format.may_guess() && self.format.totals != Some(false) && is_labelled_total(line, self.format.syntax)
    }

    fn warn_of_total(&self, name: &str, row: &[u8]) {
        self.warn_once(|| {
            let row = excerpt(row);
            format!("{name}: this row may be a total, and is read as data; filter it out, or set `totals`: {row}")
        });
    }
}
