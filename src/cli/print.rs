//! Prints one query's rows, on a thread of its own, since a write may block.

use std::collections::BTreeMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use clap::ValueEnum;
use futures::{FutureExt, TryStreamExt, stream};
use indicatif::HumanCount;
use tokio::runtime::Handle;
use weir::arrow::array::{AsArray, RecordBatch};
use weir::arrow::row::{OwnedRow, RowConverter, SortField};
use weir::{Error, ResultKind, Rows, TextFormat, TextWriter, Update};

use super::screen::{FRAME, Screen};
use super::table::{Columns, Row, clip, rows_of};

/// How many rows of a bounded result settle the widths of its columns.
const SAMPLE_ROWS: usize = 2000;

/// How many rows one core turns into text at a time.
const PIECE_ROWS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Tsv,
    Jsonl,
}

pub enum Stop {
    /// The query failed. Its script reports that.
    Query,
    Output(io::Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Output(error)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Output(io::Error::other(error))
    }
}

pub struct Printer<'a> {
    pub rows: Rows,
    pub screen: &'a Screen,
    pub runtime: &'a Handle,
    /// Which of the script's queries this is.
    pub number: usize,
}

impl Printer<'_> {
    pub fn print(mut self, format: Format) -> Result<(), Stop> {
        match format {
            Format::Csv => self.text(TextFormat::Delimited(b',')),
            Format::Tsv => self.text(TextFormat::Delimited(b'\t')),
            Format::Jsonl => self.text(TextFormat::JsonLines),
            Format::Table if self.rows.kind() == ResultKind::Changing && self.screen.is_live() => self.changing_table(),
            Format::Table => self.growing_table(),
        }
    }

    /// The next update. With a `deadline`, an empty one once that has passed.
    fn next(&mut self, deadline: Option<Instant>) -> Result<Option<Update>, Stop> {
        let next = self.runtime.block_on(async {
            match deadline {
                Some(at) => tokio::time::timeout_at(at.into(), self.rows.next_update())
                    .await
                    .unwrap_or(Some(Ok(Update::default()))),
                None => self.rows.next_update().await,
            }
        });
        next.transpose().map_err(|_| Stop::Query)
    }

    fn text(&mut self, format: TextFormat) -> Result<(), Stop> {
        let (writer, mut header) = (Arc::new(TextWriter::new(format, self.rows.schema().clone())), Vec::new());
        writer.header(&mut header);
        let (runtime, depth) = (self.runtime, 2 * self.runtime.metrics().num_workers());
        let format = |piece: RecordBatch| {
            let writer = writer.clone();
            runtime.spawn(async move {
                let mut text = Vec::with_capacity(64 * piece.num_rows());
                writer.rows(&piece, &mut text).map(|()| text)
            })
        };
        let pieces = |batch: RecordBatch| {
            let starts = (0..batch.num_rows()).step_by(PIECE_ROWS);
            stream::iter(starts.map(move |start| Ok(batch.slice(start, PIECE_ROWS.min(batch.num_rows() - start)))))
        };
        let texts = (&mut self.rows).map_ok(pieces).try_flatten().map_err(|_: Error| Stop::Query);
        let mut texts =
            pin!(texts.map_ok(|piece| format(piece).map(|text| Ok(text.map_err(Error::from)??))).try_buffered(depth));
        while let Some(text) = runtime.block_on(texts.try_next())? {
            // The header waits for the first rows, so that a query that fails at once prints nothing.
            self.screen.print(&if header.is_empty() { text } else { [std::mem::take(&mut header), text].concat() })?;
        }
        Ok(self.screen.print(&header)?)
    }

    /// Final rows scroll by, and open ones are redrawn below them.
    fn growing_table(&mut self) -> Result<(), Stop> {
        let is_bounded = self.rows.kind() == ResultKind::Bounded;
        let mut columns = Columns::new(self.rows.schema().fields(), !is_bounded);
        let (mut waiting, mut begun) = (Vec::new(), false);
        loop {
            let update = self.next(None).inspect_err(|_| self.screen.show_table(self.number, None))?;
            for batch in update.iter().flat_map(|update| &update.batches) {
                waiting.extend(rows_of(batch.columns())?);
            }
            if update.is_none() {
                self.screen.show_table(self.number, None);
            }
            if update.is_none() || waiting.len() >= if is_bounded { SAMPLE_ROWS } else { 1 } {
                columns.fit(&waiting);
                let gap = if self.number > 0 { "\n" } else { "" };
                let header = if begun { String::new() } else { gap.to_owned() + &columns.header() };
                self.screen.print((header + &columns.lines(&waiting, "")).as_bytes())?;
                (waiting, begun) = (Vec::new(), true);
            }
            let Some(update) = update else { return Ok(()) };
            if let Some(open) = update.open {
                let (total, mut shown) = (open.iter().map(RecordBatch::num_rows).sum(), Vec::new());
                for batch in &open {
                    let room = self.screen.room().1.saturating_sub(3 + shown.len());
                    shown.extend(rows_of(batch.slice(0, room.min(batch.num_rows())).columns())?);
                }
                columns.fit(&shown);
                let header = if begun { String::new() } else { columns.header() };
                self.show(header + &columns.lines(&shown, "  open"), total, &shown);
            }
        }
    }

    /// The whole result is redrawn in place, and printed in full at the end.
    fn changing_table(&mut self) -> Result<(), Stop> {
        let fields = self.rows.schema().fields()[1..].to_vec();
        // Rows are kept as bytes that sort by the query's order, and then by every column.
        let leading = self.rows.order().len();
        let order: Vec<_> = self
            .rows
            .order()
            .iter()
            .copied()
            .chain((0..fields.len()).map(|column| (column, Default::default())))
            .collect();
        let sort_fields = order
            .iter()
            .map(|&(column, options)| SortField::new_with_options(fields[column].data_type().clone(), options));
        let converter = RowConverter::new(sort_fields.collect()).map_err(Error::from)?;
        let mut result: BTreeMap<OwnedRow, usize> = BTreeMap::new();
        let mut columns = Columns::new(&fields, false);
        let mut draw = |result: &BTreeMap<OwnedRow, usize>, most: usize| {
            let rows = result.iter().flat_map(|(row, &count)| std::iter::repeat_n(row.row(), count)).take(most);
            let rows = rows_of(&converter.convert_rows(rows)?[leading..])?;
            columns.fit(&rows);
            Ok::<_, Error>((columns.header() + &columns.lines(&rows, ""), rows))
        };
        let (mut total, mut redraw) = (0, None);
        while let Some(update) = self.next(redraw).inspect_err(|_| self.screen.show_table(self.number, None))? {
            for batch in &update.batches {
                let sorted_on: Vec<_> = order.iter().map(|(column, _)| batch.column(column + 1).clone()).collect();
                let rows = converter.convert_columns(&sorted_on).map_err(Error::from)?;
                for (row, operation) in rows.iter().zip(batch.column(0).as_string_view()) {
                    let count = result.entry(row.owned()).or_default();
                    let change = if operation == Some("insert") { 1 } else { -1 };
                    (*count, total) =
                        (count.saturating_add_signed(change), usize::saturating_add_signed(total, change));
                    if *count == 0 {
                        result.remove(&row.owned());
                    }
                }
                redraw.get_or_insert_with(|| Instant::now() + FRAME / 2);
            }
            if redraw.take_if(|at| *at <= Instant::now()).is_some() {
                let (text, shown) = draw(&result, self.screen.room().1 - 3)?;
                self.show(text, total, &shown);
            }
        }
        self.screen.show_table(self.number, None);
        Ok(self.screen.print(draw(&result, usize::MAX)?.0.as_bytes())?)
    }

    fn show(&self, mut text: String, total: usize, shown: &[Row]) {
        if total > shown.len() {
            text += &format!("… and {} more\n", HumanCount((total - shown.len()) as u64));
        }
        self.screen.show_table(self.number, Some(clip(&text, self.screen.room().0)));
    }
}
