//! One layout for all that is played. A receiver sees one feed, so it cannot know where a file with other columns or
//! another delimiter begins: the rows of such a file are rearranged.

use std::borrow::Cow;
use std::io;
use std::path::Path;

use weir_decode::{Index, Syntax, parse_float};

use crate::pattern::{DayOrder, DayOrderEvidence};
use crate::records::{Records, without_mark};
use crate::stamp::TimeColumn;
use crate::{Replay, unreadable};

/// The first two records of a file.
pub struct FileStart {
    syntax: Syntax,
    /// With its line end.
    first: Vec<u8>,
    cells: Vec<Vec<u8>>,
    /// Whether the first record has only words, and the second a number.
    looks_like_header: bool,
    /// Whether the file's format always gives it a header.
    has_header: bool,
}

impl FileStart {
    /// `None` if the file has no record.
    pub fn of(records: &Records) -> Option<Self> {
        let (first, second) = records.first_two()?;
        let cells = contents(without_mark(first), records.syntax);
        let is_word = |cell: &Vec<u8>| cell.first().is_none_or(|byte| !byte.is_ascii_digit() && *byte != b'-');
        let has_number = contents(second, records.syntax).iter().any(|cell| parse_float::<f64>(cell).is_some());
        let looks_like_header = records.syntax != Syntax::LINES && cells.iter().all(is_word) && has_number;
        Some(Self {
            syntax: records.syntax,
            first: first.to_vec(),
            cells,
            looks_like_header,
            has_header: records.has_header,
        })
    }
}

/// What is sent, whichever file it comes from.
#[derive(Clone, Debug)]
pub struct Feed {
    pub syntax: Syntax,
    /// The header that is sent first, with its line end. It is empty if there is none.
    pub header: Vec<u8>,
    /// The names in that header. With none, the cells of the first row.
    columns: Vec<Vec<u8>>,
    /// Whether every file has a header, and not only those whose format gives them one.
    all_have_headers: bool,
    /// `None` if the times do not tell, or need not.
    pub day_order: Option<DayOrder>,
}

impl Feed {
    /// The layout of the first file, with the columns that later ones add. `None` if the first rows come from a pipe,
    /// which can be read only once, or if there are none.
    pub fn survey(replay: &Replay) -> io::Result<Option<Self>> {
        let mut starts = Vec::new();
        for path in &replay.files {
            if is_pipe(path) && starts.is_empty() {
                return Ok(None);
            }
            if !is_pipe(path) {
                let records = Records::open(replay, path).map_err(|error| unreadable(path, error))?;
                starts.extend(FileStart::of(&records));
            }
        }
        let Some(mut feed) = Self::of(replay, &starts) else { return Ok(None) };
        feed.day_order = feed.find_day_order(replay)?;
        Ok(Some(feed))
    }

    /// The feed of files that have these `starts`.
    pub fn of(replay: &Replay, starts: &[FileStart]) -> Option<Self> {
        let first = starts.first()?;
        let syntax = first.syntax;
        let names_time = replay.time_column.as_deref().is_some_and(|name| TimeColumn::needs_header(name, syntax));
        // Without `--header`, headers are lines like any other, unless that would put values in the wrong columns.
        let headers_differ = starts.iter().all(|start| start.has_header || start.looks_like_header)
            && starts.iter().any(|start| start.cells != first.cells || start.has_header)
            && starts.iter().all(|start| start.cells.iter().any(|name| first.cells.contains(name)));
        let all_have_headers = replay.header || names_time || headers_differ;
        let mut feed =
            Self { syntax, header: Vec::new(), columns: first.cells.clone(), all_have_headers, day_order: None };
        if !feed.has_header(first) {
            return Some(feed);
        }
        feed.header = first.first.clone();
        if syntax == Syntax::LINES {
            return Some(feed);
        }
        for start in starts.iter().filter(|start| all_have_headers || start.has_header) {
            let known = positions(&start.cells, &feed.columns);
            let added = start.cells.iter().zip(known).filter(|(_, position)| position.is_none());
            feed.columns.extend(added.map(|(name, _)| name.clone()));
        }
        if feed.columns.len() > first.cells.len() {
            feed.header.clear();
            write_record(feed.columns.iter().map(|name| Cow::Owned(quoted(name, syntax))), syntax, &mut feed.header);
        }
        Some(feed)
    }

    pub fn has_header(&self, file: &FileStart) -> bool {
        self.all_have_headers || file.has_header
    }

    /// The position of the time column, or its key.
    pub fn time_column(&self, name: &str) -> io::Result<TimeColumn> {
        TimeColumn::new(name, self.syntax, without_mark(&self.header), self.day_order)
    }

    /// How the rows of `file` become rows of the feed. `None` if they are that already.
    pub fn rearrangement(&self, file: &FileStart) -> io::Result<Option<Rearrangement>> {
        match (self.syntax == Syntax::LINES, file.syntax == Syntax::LINES) {
            (true, true) => return Ok(None),
            (false, false) => {}
            _ => return Err(io::Error::other("JSON and delimited text cannot be one feed; play them apart")),
        }
        let in_order: Vec<_> = (0..file.cells.len()).map(Some).collect();
        let sources = if self.has_header(file) && !self.header.is_empty() {
            if let Some(new) = positions(&file.cells, &self.columns).iter().position(Option::is_none) {
                let name = String::from_utf8_lossy(&file.cells[new]);
                return Err(io::Error::other(format!(
                    "its column `{name}` is not in the header that was sent; play files in place of pipes"
                )));
            }
            positions(&self.columns, &file.cells)
        } else if self.has_header(file) {
            return Err(io::Error::other("it has named columns, and the first file has none; give --header"));
        } else if file.cells.len() == self.columns.len() && file.cells.len() > 1 {
            in_order.clone()
        } else {
            return Ok(None);
        };
        if sources == in_order && file.syntax == self.syntax {
            return Ok(None);
        }
        Ok(Some(Rearrangement {
            from: file.syntax,
            to: self.syntax,
            width: file.cells.len(),
            sources,
            index: Index::default(),
            row: Vec::new(),
        }))
    }

    /// Reads on until the times show whether `01/02/2025` is in January or February.
    fn find_day_order(&self, replay: &Replay) -> io::Result<Option<DayOrder>> {
        let Some(name) = &replay.time_column else { return Ok(None) };
        let mut evidence = DayOrderEvidence::default();
        for path in replay.files.iter().filter(|path| !is_pipe(path)) {
            let is_done =
                self.weigh_times(replay, path, name, &mut evidence).map_err(|error| unreadable(path, error))?;
            if is_done {
                break;
            }
        }
        Ok(evidence.order())
    }

    /// Gives whether `evidence` needs no more.
    fn weigh_times(
        &self,
        replay: &Replay,
        path: &Path,
        name: &str,
        evidence: &mut DayOrderEvidence,
    ) -> io::Result<bool> {
        let mut records = Records::open(replay, path)?;
        let Some(start) = FileStart::of(&records) else { return Ok(false) };
        let mut column = self.time_column(name)?;
        let mut rearrangement = self.rearrangement(&start)?;
        while let Some((block, ends)) = records.next_block()? {
            for (&start, &end) in [0].iter().chain(ends).zip(ends) {
                let record = without_mark(&block[start..end]);
                let record = rearrangement.as_mut().map_or(record, |it| it.apply(record));
                if evidence.weigh(column.locate(record).map_or(&[][..], |range| &record[range])) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

/// Puts the cells of one file's rows in the feed's order, with its delimiter.
pub struct Rearrangement {
    from: Syntax,
    to: Syntax,
    /// How many cells the file's rows have.
    width: usize,
    /// For each column of the feed, the file's. A cell that the file lacks is left empty.
    sources: Vec<Option<usize>>,
    index: Index,
    row: Vec<u8>,
}

impl Rearrangement {
    /// A record of the wrong width becomes one quoted cell, so that no receiver takes it for a good row.
    pub fn apply<'a>(&'a mut self, record: &'a [u8]) -> &'a [u8] {
        if record.trim_ascii().is_empty() {
            return record;
        }
        let cells = cells(&mut self.index, record, self.from);
        self.row.clear();
        if cells.len() != self.width {
            self.row = in_quotes(record.trim_ascii_end());
            self.row.push(b'\n');
            return &self.row;
        }
        let cell = |source: &Option<usize>| match source.map_or(&[][..], |source| cells[source]) {
            bare if !bare.starts_with(b"\"") && bare.contains(&self.to.delimiter) => Cow::Owned(in_quotes(bare)),
            written => Cow::Borrowed(written),
        };
        write_record(self.sources.iter().map(cell), self.to, &mut self.row);
        &self.row
    }
}

pub fn is_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir())
}

/// Where each of `names` is among `others`, in any case. A name that repeats matches its repeats in turn.
fn positions(names: &[Vec<u8>], others: &[Vec<u8>]) -> Vec<Option<usize>> {
    let lower = |name: &Vec<u8>| String::from_utf8_lossy(name).to_lowercase();
    let mut free: Vec<_> = others.iter().map(|name| Some(lower(name))).collect();
    let take = |name: String| {
        let position = free.iter().position(|other| other.as_ref() == Some(&name))?;
        free[position] = None;
        Some(position)
    };
    names.iter().map(lower).map(take).collect()
}

/// The cells of `record` as they are written. There are none if a quote is left open.
fn cells<'a>(index: &mut Index, record: &'a [u8], syntax: Syntax) -> Vec<&'a [u8]> {
    index.build(record, syntax);
    if index.record_ends().len() == 0 {
        return Vec::new();
    }
    index.cells(record, 0).map(|cell| cell.of(record)).collect()
}

/// The cells of `record`, without padding or quotes.
fn contents(record: &[u8], syntax: Syntax) -> Vec<Vec<u8>> {
    let content = |cell: &[u8]| match cell.trim_ascii() {
        [b'"', inner @ .., b'"'] => String::from_utf8_lossy(inner).replace("\"\"", "\"").into_bytes(),
        bare => bare.to_vec(),
    };
    cells(&mut Index::default(), record, syntax).into_iter().map(content).collect()
}

fn quoted(text: &[u8], syntax: Syntax) -> Vec<u8> {
    let is_special = |byte: &u8| *byte == syntax.delimiter || b"\"\r\n".contains(byte);
    if text.iter().any(is_special) { in_quotes(text) } else { text.to_vec() }
}

fn in_quotes(text: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = text.split(|&byte| byte == b'"').collect();
    [&b"\""[..], &parts.join(&b"\"\""[..]), b"\""].concat()
}

fn write_record<'a>(cells: impl Iterator<Item = Cow<'a, [u8]>>, syntax: Syntax, out: &mut Vec<u8>) {
    for (position, cell) in cells.enumerate() {
        if position > 0 {
            out.push(syntax.delimiter);
        }
        out.extend_from_slice(&cell);
    }
    out.push(b'\n');
}
