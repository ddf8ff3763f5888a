//! Totals below the rows of a file.
//!
//! Only the last rows of each block are looked at. If one of those may be a total, the file is read again to tell.

use std::collections::HashSet;

use datafusion::arrow::array::StringViewArray;
use parking_lot::Mutex;
use weir_decode::{BadRecord, Convention, Fault, Span, spelled_number};

use super::fault::excerpt;
use super::head::needs_value;
use super::record::records;
use super::words::{is_number, totals_label};
use super::{Block, Decoder, Part};
use crate::Result;

/// How many rows of totals and notes a file may end in.
pub const FOOTER_ROWS: usize = 5;

/// How many values a row with no label must add up before that is more than chance.
const CONVINCING_VALUES: usize = 6;

/// The inputs whose last rows have proved to be data.
pub type Ordinary = Mutex<HashSet<String>>;

/// How a row differs from those above it, if it might be their total.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// It starts with a word such as `Total`, in this cell.
    Label(usize),
    /// It starts with more words, as `Total sales` does, and `Total Wine`.
    Phrase,
    /// It starts with an empty cell, and has nothing but numbers.
    Gap,
}

pub fn sign<'a>(cells: impl Iterator<Item = &'a str> + Clone) -> Option<Sign> {
    let (place, first) = cells.clone().enumerate().find(|(_, cell)| !cell.is_empty())?;
    match place {
        _ if first.starts_with(char::is_alphabetic)
            && let Some(is_alone) = totals_label(first) =>
        {
            Some(if is_alone { Sign::Label(place) } else { Sign::Phrase })
        }
        1.. if cells.into_iter().all(|cell| cell.is_empty() || is_number(cell)) => Some(Sign::Gap),
        _ => None,
    }
}

fn is_labelled_total(line: &[u8], syntax: weir_decode::Syntax) -> bool {
    let cells = records(&[line, b"\n"].concat(), 0, syntax, 1).pop().map(|it| it.cells).unwrap_or_default();
    matches!(sign(cells.iter().map(String::as_str)), Some(Sign::Label(_))) && cells.iter().any(|cell| is_number(cell))
}

pub fn row_of(columns: &[StringViewArray], row: usize) -> impl Iterator<Item = &str> + Clone {
    columns.iter().map(move |column| column.value(row))
}

/// The rows at the end of a file, from the first that may be a total.
struct Footer {
    sign: Sign,
    lines: Vec<Vec<u8>>,
    /// How many values the numbers of its first row are the sums of.
    added: usize,
    /// Whether every number of that row is such a sum.
    is_all_sums: bool,
    /// Whether that row has a gap, or its label where a number or date belongs.
    is_unlike_rows: bool,
}

impl Decoder {
    /// Takes a row of totals out of `block`, or makes it bad, or says that it stays.
    pub(super) fn mind_footer(&self, bytes: &[u8], block: &mut Block, part: Part) -> Result<()> {
        let is_looked_for = self.format.syntax.quoted && self.format.totals != Some(false) && !part.is_own;
        let Some(layout) = block.layout.as_ref().filter(|_| is_looked_for && self.stored.len() > 1) else {
            return Ok(());
        };
        let decoded = &mut block.decoded;
        let mut last: Vec<Span> = decoded.rows.iter().rev().take(FOOTER_ROWS).copied().collect();
        last.extend(decoded.bad.iter().rev().take(FOOTER_ROWS).map(|bad| bad.span));
        last.sort_by_key(|span| std::cmp::Reverse(span.start));
        let mut suspect = None;
        for (place, span) in last.iter().enumerate().take(FOOTER_ROWS) {
            let Some(row) = records(&[span.of(bytes), b"\n"].concat(), 0, layout.syntax, 1).pop() else { break };
            match sign(row.cells.iter().map(String::as_str)) {
                Some(sign) => suspect = Some((place, sign)),
                None if row.filled() > 1 => break,
                None => {}
            }
        }
        let Some((first, sign)) = suspect.filter(|_| !self.ordinary.lock().contains(part.input)) else { return Ok(()) };

        if self.is_own(part) {
            self.ordinary.lock().insert(part.input.to_owned());
            return Ok(());
        }
        // What cannot be read again is taken at the option's word.
        let lines = || last[..=first].iter().map(|span| span.of(bytes).to_vec()).collect();
        let is_stated = self.format.totals == Some(true) && matches!(sign, Sign::Label(_));
        let footer = self.footer(part.input).or_else(|| {
            is_stated.then(|| Footer { sign, lines: lines(), added: 0, is_all_sums: false, is_unlike_rows: false })
        });
        let is_in = |footer: &Footer, span: &&Span| footer.lines.iter().any(|line| line == span.of(bytes));
        let spans: Vec<Span> = footer
            .iter()
            .flat_map(|it| last[..=first].iter().rev().skip_while(|span| !is_in(it, span)))
            .copied()
            .collect();
        let (name, shown) = (part.input, excerpt(spans.first().unwrap_or(&last[first]).of(bytes)));
        let is_totals = |footer: &Footer| match footer.sign {
            _ if self.format.totals == Some(true) => true,
            Sign::Label(_) => footer.added > 0,
            Sign::Phrase if footer.is_unlike_rows => footer.added > 0,
            Sign::Phrase | Sign::Gap => footer.is_all_sums && footer.added >= CONVINCING_VALUES,
        };
        match footer.filter(|_| !spans.is_empty()) {
            Some(footer) if is_totals(&footer) || (footer.is_unlike_rows && matches!(footer.sign, Sign::Label(_))) => {
                decoded.bad.retain(|bad| !spans.contains(&bad.span));
                decoded.bad.extend(spans.iter().map(|&span| BadRecord { span, fault: Fault::Totals }));
                decoded.drop_bad_rows()?;
                if is_totals(&footer) {
                    decoded.bad.retain(|bad| bad.fault != Fault::Totals);
                    block.notices.push(format!("{name}: left out the totals at its end: {shown}"));
                }
            }
            footer => {
                let is_doubtful = matches!(sign, Sign::Label(_)) || footer.is_some_and(|footer| footer.is_all_sums);
                self.ordinary.lock().insert(name.to_owned());
                if is_doubtful {
                    self.warn_of_total(name, last[first].of(bytes));
                }
            }
        }
        Ok(())
    }

    /// Warns of a row that is labelled as a total, and that other rows follow, at the start of an input.
    pub(super) fn mind_subtotals(&self, bytes: &[u8], block: &Block, part: Part) {
        let (Some(layout), rows) = (&block.layout, &block.decoded.rows) else { return };
        if !layout.syntax.quoted || self.format.totals == Some(false) || part.is_own || self.stored.len() < 2 {
            return;
        }
        let row_at = |at: usize| {
            rows[..rows.len().saturating_sub(1)]
                .get(rows.partition_point(|row| row.end as usize <= at))
                .filter(|row| row.start as usize <= at)
        };
        let found = memchr::memmem::find_iter(bytes, "otal")
            .chain(memchr::memmem::find_iter(bytes, "OTAL"))
            .take(100)
            .filter_map(row_at)
            .find(|row| is_labelled_total(row.of(bytes), layout.syntax))
            .filter(|_| !self.is_own(part));
        found.into_iter().for_each(|row| self.warn_of_total(part.input, row.of(bytes)));
    }

    fn is_own(&self, part: Part) -> bool {
        self.format.totals.is_none() && self.texts.as_ref().is_some_and(|texts| texts.is_own(part.input))
    }

    /// Whether `line`, the last of a file, is labelled as its totals.
    pub fn is_totals_line(&self, line: &[u8]) -> bool {
        self.format.syntax.quoted && self.format.totals != Some(false) && is_labelled_total(line, self.format.syntax)
    }

    fn warn_of_total(&self, name: &str, row: &[u8]) {
        self.doubted.get_or_init(|| {
            let warning = format!(
                "{name}: this row may be a total, and is read as data; filter it out, or set `totals`: {}",
                excerpt(row)
            );
            tracing::warn!("{warning}");
            warning
        });
    }

    /// `None` if the input cannot be read again, or has rows like totals among its others.
    fn footer(&self, name: &str) -> Option<Footer> {
        // Of each column in each convention: the sum so far, and how many values it has.
        let (mut sums, mut footer) = (Vec::<[(f64, usize); 2]>::new(), None::<Footer>);
        let numbers =
            |cell: &str| [Convention::American, Convention::European].map(|it| spelled_number(cell.as_bytes(), it));
        let mut is_ordinary = false;
        let reached_end = self.survey(name, |head, bytes, columns, decoded| {
            sums.resize(columns.len(), Default::default());
            for (row, span) in decoded.rows.iter().enumerate() {
                let cells = row_of(columns, row);
                match (&mut footer, sign(cells.clone())) {
                    (Some(footer), sign) => {
                        footer.lines.push(span.of(bytes).to_vec());
                        is_ordinary = footer.lines.len() > FOOTER_ROWS
                            || sign.is_none() && cells.filter(|it| !it.is_empty()).count() > 1;
                    }
                    (None, Some(sign)) => {
                        let added = |(cell, sums): (&str, &[(f64, usize); 2])| {
                            let mut readings = numbers(cell).into_iter().zip(sums);
                            readings
                                .find(|(value, (sum, _))| value.is_some_and(|it| is_sum(cell, it, *sum)))
                                .map_or(0, |it| it.1.1)
                        };
                        let added: Vec<usize> =
                            cells.clone().zip(&sums).filter(|(cell, _)| is_number(cell)).map(added).collect();
                        let is_typed = |place| {
                            (0..self.stored.len())
                                .any(|it| head.place(it) == Some(place) && needs_value(self.stored[it].data_type()))
                        };
                        footer = Some(Footer {
                            sign,
                            lines: vec![span.of(bytes).to_vec()],
                            added: added.iter().sum(),
                            is_all_sums: !added.is_empty() && added.iter().all(|&values| values > 1),
                            is_unlike_rows: matches!(sign, Sign::Label(place) if is_typed(place))
                                || cells.zip(&sums).any(|(cell, [(_, values), _])| {
                                    cell.is_empty() && *values == 0 && !added.is_empty()
                                }),
                        });
                    }
                    (None, None) => {
                        for (value, (sum, values)) in cells.flat_map(numbers).zip(sums.as_flattened_mut()) {
                            (*sum, *values) = (*sum + value.unwrap_or(0.0), *values + usize::from(value.is_some()));
                        }
                    }
                }
                if is_ordinary {
                    return false;
                }
            }
            true
        })?;
        footer.filter(|_| reached_end && !is_ordinary)
    }
}

/// Whether `value`, written as `cell`, is `sum` but for the rounding of what was added.
fn is_sum(cell: &str, value: f64, sum: f64) -> bool {
    let places = cell.rsplit_once(['.', ',']).map(|(_, fraction)| fraction.len() as i32);
    let slack = places.map_or(0.5, |places| 2.5 * 0.1_f64.powi(places));
    value != 0.0 && (value - sum).abs() <= slack.min(0.01 * sum.abs()) + 1e-9 * sum.abs()
}
