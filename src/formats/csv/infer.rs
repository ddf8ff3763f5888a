//! The columns of delimited text that declares none, and whether its first row names them.

use datafusion::arrow::array::{Array, StringViewArray};
use weir_decode::{Locale, Syntax, Width};

use super::record::{CsvRecord, text_columns};
use super::sniff::{Sniffed, sniff_start};
use super::totals::{Footer, Sums, row_of};
use crate::formats::json::Json;
use crate::formats::lines::cell_kinds::{are_units, is_number, is_placeholder, is_value, is_word, usable_names};
use crate::formats::lines::column_stats::{ColumnStats, NamedStats, stats_of};
use crate::formats::lines::inference::{Sample, Sampler};
use crate::formats::lines::locale::unanimous;
use crate::formats::lines::signatures::Refusal;
use crate::formats::{Format, FormatOptions};

/// How many repeats of the header are looked for in one block.
const MAX_HEADER_REPEATS: usize = 1000;

/// How many blocks of a file are kept, before their numbers are added up in case it ends in totals.
const MAX_KEPT_BLOCKS: usize = 16;

pub struct DelimitedSampler {
    format: FormatOptions,
    /// The file that is being sampled, once its first row has been found.
    current: Option<FileInProgress>,
    /// Columns by name, from files with a header.
    named: NamedStats,
    /// Columns by position, from files with none.
    unnamed: Vec<ColumnStats>,
    files: Vec<SampledFile>,
    /// The first row of the first file, if it was taken for a header with nothing but text below it.
    doubtful_header: Option<CsvRecord>,
}

/// What is kept of a file that has been sampled.
struct SampledFile {
    syntax: Syntax,
    /// How many names its header has, if it has one.
    header_width: Option<usize>,
}

/// A delimited file, as far as it has been read.
struct FileInProgress {
    syntax: Syntax,
    first: CsvRecord,
    /// The row below that, which may be one of units.
    second: Option<CsvRecord>,
    columns: Vec<ColumnStats>,
    /// Whether a value of the first row stands below it too.
    first_row_recurs: bool,
    /// The rows that are not in `sums` yet. Most files end in no label, so that they never need to be.
    unsummed: Vec<Vec<StringViewArray>>,
    sums: Sums,
    /// Its last row, which is not counted in `columns` yet, if that is labelled as a total.
    labelled: Option<CsvRecord>,
}

impl FileInProgress {
    fn add_up(&mut self) {
        for columns in self.unsummed.drain(..) {
            let rows = columns.first().map_or(0, |column| column.len());
            for row in 0..rows {
                self.sums.add(row_of(&columns, row));
            }
        }
    }
}

impl DelimitedSampler {
    pub fn new(format: FormatOptions) -> Self {
        Self { format, current: None, named: vec![], unnamed: vec![], files: vec![], doubtful_header: None }
    }

    fn read_delimited(&self, file: &mut Option<FileInProgress>, bytes: &[u8], is_last: bool) -> Result<usize, Refusal> {
        let mut start = 0;
        if file.is_none() {
            let Sniffed { syntax, records } = sniff_start(bytes, &self.format, is_last);
            let mut rows = records.into_iter();
            let Some(first) = rows.next() else { return Ok(0) };
            check_is_delimited(bytes, &first)?;
            let second = rows.next().filter(|row| row.cells.len() >= first.filled());
            start = second.as_ref().unwrap_or(&first).end;
            let columns = vec![ColumnStats::new(syntax.delimiter); first.cells.len()];
            *file = Some(FileInProgress {
                syntax,
                first,
                second,
                columns,
                first_row_recurs: false,
                unsummed: Vec::new(),
                sums: Sums::default(),
                labelled: None,
            });
        }
        let Some(file) = file else { return Ok(0) };
        let rule = if self.format.width.allows_fewer() { Width::Any } else { Width::AtLeast };
        let (columns, decoded) = text_columns(&bytes[start..], file.syntax, file.columns.len(), rule, is_last);
        let mut rows = decoded.rows.len();
        if self.format.may_guess() && self.format.totals != Some(false) && columns.len() > 1 {
            let has_totals = self.format.totals == Some(true);
            if is_last
                && let Some(footer) = Footer::find(&bytes[start..], &decoded, file.syntax, columns.len(), has_totals)
                && (has_totals || footer.hint.is_label())
            {
                rows = decoded.rows.partition_point(|row| row.start < footer.spans[0].start);
                file.labelled = (!has_totals).then_some(footer.first);
            }
            file.unsummed.push(columns.iter().map(|column| column.slice(0, rows)).collect());
            if file.unsummed.len() > MAX_KEPT_BLOCKS || file.labelled.is_some() {
                file.add_up();
            }
        }
        // A header that stands again further down, as after `cat`, is a bad row and no reason for text.
        let is_repeat = |&row: &usize| {
            columns.len() > 1
                && row_of(&columns, row).eq(&file.first.cells)
                && !file.first.cells.iter().any(|it| is_value(it, &self.format.notation))
        };
        let repeats: Vec<usize> = (0..rows).filter(is_repeat).take(MAX_HEADER_REPEATS).collect();
        for ((cells, stats), name) in columns.iter().zip(&mut file.columns).zip(&file.first.cells) {
            for (row, cell) in cells.iter().take(rows).enumerate() {
                let Some(cell) = cell else { continue };
                if repeats.contains(&row) {
                    continue;
                }
                if stats.is_surely_text() && file.first_row_recurs {
                    break;
                }
                file.first_row_recurs |= cell == name;
                if !stats.is_surely_text() {
                    stats.add_cell(cell, &self.format.notation);
                }
            }
        }
        Ok(start + decoded.consumed)
    }

    /// Decides whether the first row of `file` was a header, and the second one of units.
    fn end_file(&mut self, name: &str, file: FileInProgress) {
        let FileInProgress { syntax, first, second, mut columns, mut first_row_recurs, mut sums, labelled, .. } = file;
        let notation = &self.format.notation;
        let add = |columns: &mut [ColumnStats], row: &CsvRecord| {
            for (stats, cell) in columns.iter_mut().zip(&row.cells) {
                stats.add_cell(cell, notation);
            }
        };
        let is_units = |row: &CsvRecord| {
            are_units(row.cells.iter().zip(&columns).map(|(cell, it)| (&**cell, it.is_typed())), notation)
        };
        let units = second.as_ref().filter(|row| self.format.may_guess() && is_units(row));
        if let Some(second) = &second
            && units.is_none()
        {
            first_row_recurs |=
                first.cells.iter().zip(&second.cells).any(|(name, cell)| !name.is_empty() && name == cell);
            add(&mut columns, second);
        }
        let is_header = self.format.header.unwrap_or_else(|| {
            !self.format.is_exact && self.is_header(name, &first, second.as_ref(), &columns, first_row_recurs)
        });
        if let Some(labelled) = labelled {
            for row in second.iter().chain((!is_header).then_some(&first)) {
                sums.add(row.cells.iter().map(String::as_str));
            }
            if !sums.match_row(&labelled) {
                add(&mut columns, &labelled);
            }
        }
        if !is_header {
            add(&mut columns, &first);
            if let Some(units) = units {
                add(&mut columns, units);
            }
        }
        // A separator at the end of each line is no column.
        while columns.len() > 1
            && columns.last().is_some_and(|it| it.is_blank() && it.missing == 0)
            && is_header
            && !self.format.is_exact
            && first.cells[columns.len() - 1].is_empty()
        {
            columns.pop();
        }
        let of_columns = columns.iter().filter(|it| it.is_typed()).filter_map(|it| it.number_votes.winner());
        let locale = notation.decimal.or(unanimous(of_columns));
        let has_points = syntax.delimiter == b','
            && notation.decimal.is_none()
            && columns.iter().any(|it| it.is_typed() && it.number_votes.winner() == Some(Locale::American));
        for stats in &mut columns {
            stats.apply_locale(locale, has_points);
        }
        let is_doubtful =
            self.files.is_empty() && self.format.header.is_none() && !columns.iter().any(ColumnStats::is_typed);
        self.files.push(SampledFile { syntax, header_width: is_header.then_some(columns.len()) });
        if is_header {
            for (name, stats) in usable_names(&first.cells).iter().zip(columns) {
                stats_of(&mut self.named, name).merge(stats);
            }
            if is_doubtful {
                self.doubtful_header = Some(first);
            }
        } else {
            self.unnamed.resize(self.unnamed.len().max(columns.len()), ColumnStats::default());
            for (known, stats) in self.unnamed.iter_mut().zip(columns) {
                known.merge(stats);
            }
        }
    }

    /// Whether the `first` row of a file is a header, by the `columns` below it and whether a cell of it `recurs` there.
    fn is_header(
        &self,
        file: &str,
        first: &CsvRecord,
        second: Option<&CsvRecord>,
        columns: &[ColumnStats],
        recurs: bool,
    ) -> bool {
        let notation = &self.format.notation;
        let typed: Vec<_> = first.cells.iter().zip(columns).filter(|(_, stats)| stats.is_typed()).collect();
        let is_name = |(cell, stats): &&(&String, &ColumnStats)| {
            if is_word(cell, notation) {
                !is_placeholder(cell) && !["true", "false"].contains(&&*cell.to_lowercase())
            } else {
                is_symbol_name(cell) || (stats.is_numbers() && is_value(cell, notation) && !is_number(cell))
            }
        };
        let names = typed.iter().filter(is_name).count();
        if !typed.is_empty() {
            // One word among several values is a dirty cell.
            let values = typed.iter().filter(|(cell, _)| is_value(cell, notation)).count();
            return names > 1
                || (names == 1 && values < 2)
                || (!recurs && are_periods(first, second))
                || is_header_of_pandas(first, second, columns);
        }
        if is_header_of_pandas(first, second, columns) {
            return true;
        }
        if !self.named.is_empty() {
            return first.cells.iter().any(|name| self.named.iter().any(|(known, _)| known.eq_ignore_ascii_case(name)));
        }
        let is_words =
            first.cells.iter().zip(columns).all(|(cell, it)| {
                is_word(cell, notation) || is_symbol_name(cell) || (cell.is_empty() && it.is_blank())
            });
        let style = |cell: &String| {
            (cell.starts_with(char::is_uppercase), cell.contains(|it: char| it == '_' || it.is_numeric()))
        };
        let stands_out = second.is_none_or(|second| first.cells.iter().map(style).ne(second.cells.iter().map(style)));
        let is_header = is_words && !recurs;
        if is_words && (recurs || !stands_out) && self.files.is_empty() {
            let taken = if is_header { "a header" } else { "data" };
            tracing::info!(
                "{file}: its first row, `{}`, was taken for {taken}; `header` settles that",
                first.cells.join(", ")
            );
        }
        is_header
    }

    /// Makes a row of a doubtful header that no other file has, as in the parts that Spark writes.
    fn review_header(&mut self) {
        let is_alone = self.files.len() > 1 && self.files[1..].iter().all(|file| file.header_width.is_none());
        let Some(first) = self.doubtful_header.take() else { return };
        if !is_alone || self.unnamed.len() != self.named.len() {
            return;
        }
        for ((known, (_, stats)), cell) in self.unnamed.iter_mut().zip(self.named.drain(..)).zip(&first.cells) {
            known.merge(stats);
            known.add_cell(cell, &self.format.notation);
        }
    }
}

impl Sampler for DelimitedSampler {
    fn read(&mut self, block: &[u8], _is_first: bool, is_last: bool) -> Result<usize, Refusal> {
        let mut file = self.current.take();
        let used = self.read_delimited(&mut file, block, is_last)?;
        self.current = file;
        Ok(used)
    }

    fn end_input(&mut self, name: &str) {
        if let Some(file) = self.current.take() {
            self.end_file(name, file);
        }
    }

    fn finish(mut self: Box<Self>) -> Sample {
        self.review_header();
        let format = &mut self.format;
        format.syntax = self.files.first().map_or(format.syntax, |file| file.syntax);
        format.syntax.escape = self.files.iter().find_map(|file| file.syntax.escape).or(format.syntax.escape);
        format.has_optional_columns |=
            self.files.iter().any(|file| file.header_width.is_some_and(|width| width < self.named.len()));
        if self.named.is_empty() {
            format.header = Some(false);
        }
        for (index, stats) in self.unnamed.into_iter().enumerate() {
            match self.named.get_mut(index) {
                Some((_, known)) => known.merge(stats),
                None => self.named.push((format!("_c{index}"), stats)),
            }
        }
        let may_have_decimal_commas =
            format.kind.default_syntax().quoted && self.files.iter().all(|file| file.syntax.delimiter != b',');
        Sample { columns: self.named, format: self.format, may_have_decimal_commas }
    }
}

/// Whether `cell` is one of the signs that columns are named by, in place of a word.
fn is_symbol_name(cell: &str) -> bool {
    matches!(cell, "#" | "%")
}

/// Whether the `first` row has years in a run, as in `country,2024,2025`, and the `second` has other numbers.
fn are_periods(first: &CsvRecord, second: Option<&CsvRecord>) -> bool {
    let years = |row: &CsvRecord| {
        row.cells
            .iter()
            .filter_map(|cell| cell.parse().ok())
            .filter(|it| (1800..2200).contains(it))
            .collect::<Vec<i32>>()
    };
    let own = years(first);
    let numbers = first.cells.iter().filter(|cell| is_number(cell)).count();
    let is_run = |step| own.windows(2).all(|pair| pair[1] == pair[0] + step);
    own.len() >= 2
        && own.len() == numbers
        && (is_run(1) || is_run(-1))
        && second.is_some_and(|row| years(row).len() < own.len())
}

/// Whether the `first` row is what pandas writes by default: no name above its index, or the numbers of its columns.
fn is_header_of_pandas(first: &CsvRecord, second: Option<&CsvRecord>, columns: &[ColumnStats]) -> bool {
    let has_index = first.cells.len() > 1 && first.cells[0].is_empty() && second.is_some_and(|row| row.cells[0] == "0");
    let names = &first.cells;
    if has_index {
        return names[1..].iter().all(|name| !name.is_empty());
    }
    let are_numbered = names.iter().enumerate().all(|(index, name)| *name == index.to_string());
    are_numbered && names.len() > 1 && columns.iter().any(|stats| stats.first_word.is_some() && !stats.is_typed())
}

fn check_is_delimited(bytes: &[u8], first: &CsvRecord) -> Result<(), Refusal> {
    if Json.recognises(&bytes[first.start..]) {
        return Err(Refusal { cause: "it is JSON, and not delimited text", help: "set `format = 'json'`" });
    }
    if str::from_utf8(&bytes[first.start..first.end]).is_err() {
        return Err(Refusal {
            cause: "it is not UTF-8",
            help: "name its encoding, such as with `encoding = 'windows-1252'`",
        });
    }
    Ok(())
}
