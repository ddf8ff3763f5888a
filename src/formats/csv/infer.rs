//! The columns of delimited text that declares none, and whether its first row names them.

use datafusion::arrow::array::{Array, StringViewArray};
use weir_decode::{Locale, Syntax, Width};

use super::record::{Record, text_columns};
use super::sniff;
use super::totals::{Footer, Sums, row_of};
use crate::formats::json::Json;
use crate::formats::lines::cell_kinds::{are_units, is_number, is_placeholder, is_value, is_word, usable_names};
use crate::formats::lines::column_stats::{Members, Tally, member};
use crate::formats::lines::inference::{Sample, Sampler};
use crate::formats::lines::signatures::Refusal;
use crate::formats::{Format, FormatOptions};

/// How many blocks of a file are kept, before their numbers are added up in case it ends in totals.
const MAX_KEPT_BLOCKS: usize = 16;

pub struct DelimitedSampler {
    format: FormatOptions,
    /// The file that is being sampled, once its first row has been found.
    current: Option<File>,
    /// Columns by name, from files with a header.
    named: Members,
    /// Columns by position, from files with none.
    unnamed: Vec<Tally>,
    /// The syntax of each file, and how many names its header has.
    files: Vec<(Syntax, Option<usize>)>,
    /// The first row of the first file, if it was taken for a header with nothing but text below it.
    doubtful_header: Option<Record>,
}

/// A delimited file, as far as it has been read.
struct File {
    syntax: Syntax,
    first: Record,
    /// The row below that, which may be one of units.
    second: Option<Record>,
    columns: Vec<Tally>,
    /// Whether a value of the first row stands below it too.
    first_row_recurs: bool,
    /// The rows that are not in `sums` yet. Most files end in no label, so that they never need to be.
    unsummed: Vec<Vec<StringViewArray>>,
    sums: Sums,
    /// Its last row, which is in no tally yet, if that is labelled as a total.
    labelled: Option<Record>,
}

impl File {
    fn add_up(&mut self) {
        for columns in self.unsummed.drain(..) {
            let rows = columns.first().map_or(0, |column| column.len());
            (0..rows).for_each(|row| self.sums.add(row_of(&columns, row)));
        }
    }
}

impl DelimitedSampler {
    pub fn new(format: FormatOptions) -> Self {
        Self { format, current: None, named: vec![], unnamed: vec![], files: vec![], doubtful_header: None }
    }

    fn read_delimited(&self, file: &mut Option<File>, bytes: &[u8], last: bool) -> Result<usize, Refusal> {
        let mut start = 0;
        if file.is_none() {
            let (syntax, mut found, header) = sniff::top(bytes, &self.format, last);
            let mut rows = found.drain(header.min(found.len())..);
            let Some(first) = rows.next() else { return Ok(0) };
            check_is_delimited(bytes, &first)?;
            let second = rows.next().filter(|row| row.cells.len() >= first.filled());
            start = second.as_ref().unwrap_or(&first).end;
            let columns = vec![Tally::new(syntax.delimiter); first.cells.len()];
            *file = Some(File {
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
        let (columns, decoded) = text_columns(&bytes[start..], file.syntax, file.columns.len(), rule, last);
        let mut rows = decoded.rows.len();
        if self.format.may_guess() && self.format.totals != Some(false) && columns.len() > 1 {
            let has_totals = self.format.totals == Some(true);
            if last
                && let Some(footer) = Footer::find(&bytes[start..], &decoded, file.syntax, columns.len(), has_totals)
                && (has_totals || footer.sign.is_label())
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
        let repeats: Vec<usize> = (0..rows).filter(is_repeat).take(1000).collect();
        for ((cells, tally), name) in columns.iter().zip(&mut file.columns).zip(&file.first.cells) {
            for cell in cells
                .iter()
                .take(rows)
                .enumerate()
                .filter(|(row, _)| !repeats.contains(row))
                .filter_map(|(_, cell)| cell)
            {
                if tally.is_surely_text() && file.first_row_recurs {
                    break;
                }
                file.first_row_recurs |= cell == name;
                if !tally.is_surely_text() {
                    tally.add_cell(cell, &self.format.notation);
                }
            }
        }
        Ok(start + decoded.consumed)
    }

    /// Decides whether the first row of `file` was a header, and the second one of units.
    fn end_file(&mut self, name: &str, file: File) {
        let File { syntax, first, second, mut columns, mut first_row_recurs, mut sums, labelled, .. } = file;
        let notation = &self.format.notation;
        let add = |columns: &mut [Tally], row: &Record| {
            columns.iter_mut().zip(&row.cells).for_each(|(it, cell)| it.add_cell(cell, notation))
        };
        let is_units = |row: &Record| {
            are_units(row.cells.iter().zip(&columns).map(|(cell, it)| (&**cell, it.is_typed())), notation)
        };
        let units = second.as_ref().filter(|row| self.format.may_guess() && is_units(row));
        if let Some(second) = second.as_ref().filter(|_| units.is_none()) {
            first_row_recurs |=
                first.cells.iter().zip(&second.cells).any(|(name, cell)| !name.is_empty() && name == cell);
            add(&mut columns, second);
        }
        let is_header = self.format.header.unwrap_or_else(|| {
            !self.format.is_exact && self.is_header(name, (&first, second.as_ref()), &columns, first_row_recurs)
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
            [&first].into_iter().chain(units).for_each(|row| add(&mut columns, row));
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
        let mut locales = columns.iter().filter(|it| it.is_typed()).filter_map(|it| it.number_votes.winner());
        let locale = notation.decimal.or(locales.next().filter(|&one| locales.all(|other| other == one)));
        let has_points = syntax.delimiter == b','
            && notation.decimal.is_none()
            && columns.iter().any(|it| it.is_typed() && it.number_votes.winner() == Some(Locale::American));
        columns.iter_mut().for_each(|tally| tally.settle(locale, has_points));
        let is_doubtful = self.files.is_empty() && self.format.header.is_none() && !columns.iter().any(Tally::is_typed);
        self.files.push((syntax, is_header.then_some(columns.len())));
        if is_header {
            usable_names(&first.cells)
                .iter()
                .zip(columns)
                .for_each(|(name, tally)| member(&mut self.named, name).merge(tally));
            if is_doubtful {
                self.doubtful_header = Some(first);
            }
        } else {
            self.unnamed.resize(self.unnamed.len().max(columns.len()), Tally::default());
            self.unnamed.iter_mut().zip(columns).for_each(|(known, tally)| known.merge(tally));
        }
    }

    /// Judges the `first` row of a file by the `columns` below it.
    fn is_header(
        &self,
        file: &str,
        (first, second): (&Record, Option<&Record>),
        columns: &[Tally],
        recurs: bool,
    ) -> bool {
        let notation = &self.format.notation;
        let typed: Vec<_> = first.cells.iter().zip(columns).filter(|(_, tally)| tally.is_typed()).collect();
        let is_name = |(cell, tally): &&(&String, &Tally)| match is_word(cell, notation) {
            true => !is_placeholder(cell) && !["true", "false"].contains(&&*cell.to_lowercase()),
            false => is_symbol_name(cell) || (tally.is_numbers() && is_value(cell, notation) && !is_number(cell)),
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
        let is_alone = self.files.len() > 1 && self.files[1..].iter().all(|(_, names)| names.is_none());
        let Some(first) = self.doubtful_header.take() else { return };
        if !is_alone || self.unnamed.len() != self.named.len() {
            return;
        }
        for ((known, (_, tally)), cell) in self.unnamed.iter_mut().zip(self.named.drain(..)).zip(&first.cells) {
            known.merge(tally);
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
        format.syntax = self.files.first().map_or(format.syntax, |(syntax, _)| *syntax);
        format.syntax.escape = self.files.iter().find_map(|(syntax, _)| syntax.escape).or(format.syntax.escape);
        format.has_optional_columns |=
            self.files.iter().any(|(_, names)| names.is_some_and(|it| it < self.named.len()));
        if self.named.is_empty() {
            format.header = Some(false);
        }
        for (place, tally) in self.unnamed.into_iter().enumerate() {
            match self.named.get_mut(place) {
                Some((_, known)) => known.merge(tally),
                None => self.named.push((format!("_c{place}"), tally)),
            }
        }
        let may_have_decimal_commas =
            format.kind.default_syntax().quoted && self.files.iter().all(|(syntax, _)| syntax.delimiter != b',');
        Sample { columns: self.named, format: self.format, may_have_decimal_commas }
    }
}

/// Whether `cell` is one of the signs that columns are named by, in place of a word.
fn is_symbol_name(cell: &str) -> bool {
    matches!(cell, "#" | "%")
}

/// Whether the `first` row has years in a run, as in `country,2024,2025`, and the `second` has other numbers.
fn are_periods(first: &Record, second: Option<&Record>) -> bool {
    let years = |row: &Record| {
        row.cells
            .iter()
            .filter_map(|cell| cell.parse().ok())
            .filter(|it| (1800..2200).contains(it))
            .collect::<Vec<i32>>()
    };
    let (own, numbers) = (years(first), first.cells.iter().filter(|cell| is_number(cell)).count());
    let is_run = |step| own.windows(2).all(|pair| pair[1] == pair[0] + step);
    own.len() >= 2
        && own.len() == numbers
        && (is_run(1) || is_run(-1))
        && second.is_some_and(|row| years(row).len() < own.len())
}

/// Whether the `first` row is what pandas writes by default: no name above its index, or the numbers of its columns.
fn is_header_of_pandas(first: &Record, second: Option<&Record>, columns: &[Tally]) -> bool {
    let has_index = first.cells.len() > 1 && first.cells[0].is_empty() && second.is_some_and(|row| row.cells[0] == "0");
    let names = &first.cells;
    if has_index {
        return names[1..].iter().all(|name| !name.is_empty());
    }
    let are_numbered = names.iter().enumerate().all(|(place, name)| *name == place.to_string());
    are_numbered && names.len() > 1 && columns.iter().any(|tally| tally.first_word.is_some() && !tally.is_typed())
}

fn check_is_delimited(bytes: &[u8], first: &Record) -> Result<(), Refusal> {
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
