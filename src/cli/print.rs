//! Prints one query's rows, on a thread of its own, since a write may block.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use clap::ValueEnum;
use futures::{FutureExt, TryStreamExt, stream};
use indicatif::HumanCount;
use tokio::runtime::Handle;
use weir::arrow::array::RecordBatch;
use weir::{Error, ResultKind, Rows, TextFormat, TextWriter, Update};

use super::screen::{FRAME, Screen};
use super::sorted_result::SortedResult;
use super::table::{Columns, Row, clip, rows_of};

/// How many rows of a bounded result decide the widths of its columns.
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

/// Why printing ended early.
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
            Format::Table if self.rows.kind() == ResultKind::Changing && self.screen.is_live() => self.updating_table(),
            Format::Table => self.append_only_table(),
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
        let writer = Arc::new(TextWriter::new(format, self.rows.schema().clone()));
        let mut header = Vec::new();
        writer.header(&mut header);
        let runtime = self.runtime;
        let pieces_in_flight = 2 * runtime.metrics().num_workers();
        let format = |piece: RecordBatch| {
            let writer = writer.clone();
            runtime.spawn(async move {
                let mut text = Vec::new();
                writer.rows(&piece, &mut text).map(|()| text)
            })
        };
        let pieces = |batch: RecordBatch| {
            let starts = (0..batch.num_rows()).step_by(PIECE_ROWS);
            stream::iter(starts.map(move |start| Ok(batch.slice(start, PIECE_ROWS.min(batch.num_rows() - start)))))
        };
        let texts = (&mut self.rows).map_ok(pieces).try_flatten().map_err(|_: Error| Stop::Query);
        let mut texts = pin!(
            texts
                .map_ok(|piece| format(piece).map(|text| Ok(text.map_err(Error::from)??)))
                .try_buffered(pieces_in_flight)
        );
        while let Some(text) = runtime.block_on(texts.try_next())? {
            // The header waits for the first rows, so that a query that fails at once prints nothing.
            if header.is_empty() {
                self.screen.print(&text)?;
            } else {
                self.screen.print(&[std::mem::take(&mut header), text].concat())?;
            }
        }
        Ok(self.screen.print(&header)?)
    }

    /// Final rows scroll by, and open ones are redrawn below them.
    fn append_only_table(&mut self) -> Result<(), Stop> {
        let is_bounded = self.rows.kind() == ResultKind::Bounded;
        let min_rows = if is_bounded { SAMPLE_ROWS } else { 1 };
        let mut columns = Columns::new(self.rows.schema().fields(), !is_bounded);
        let mut unprinted = Vec::new();
        let mut has_header = false;
        loop {
            let update = self.next(None).inspect_err(|_| self.hide_live_table())?;
            for batch in update.iter().flat_map(|update| &update.batches) {
                unprinted.extend(rows_of(batch.columns())?);
            }
            if update.is_none() {
                self.hide_live_table();
            }
            if update.is_none() || unprinted.len() >= min_rows {
                columns.fit(&unprinted);
                let gap = if self.number > 0 { "\n" } else { "" };
                let header = if has_header { String::new() } else { gap.to_owned() + &columns.header() };
                self.screen.print((header + &columns.lines(&unprinted, "")).as_bytes())?;
                unprinted.clear();
                has_header = true;
            }
            let Some(update) = update else { return Ok(()) };
            let Some(open) = update.open else { continue };
            let max_rows = self.screen.table_size().rows;
            let mut visible = Vec::new();
            for batch in &open {
                let count = batch.num_rows().min(max_rows - visible.len());
                visible.extend(rows_of(batch.slice(0, count).columns())?);
            }
            columns.fit(&visible);
            let header = if has_header { String::new() } else { columns.header() };
            let total = open.iter().map(RecordBatch::num_rows).sum();
            self.show_live_table(header + &columns.lines(&visible, "  open"), total, &visible);
        }
    }

    /// The whole result is redrawn in place, and printed in full at the end.
    fn updating_table(&mut self) -> Result<(), Stop> {
        let fields = self.rows.schema().fields()[1..].to_vec();
        let mut result = SortedResult::new(&fields, self.rows.order())?;
        let mut columns = Columns::new(&fields, false);
        let mut draw = |rows: &[Row]| {
            columns.fit(rows);
            columns.header() + &columns.lines(rows, "")
        };
        let mut next_redraw = None;
        while let Some(update) = self.next(next_redraw).inspect_err(|_| self.hide_live_table())? {
            for batch in &update.batches {
                result.apply(batch)?;
                next_redraw.get_or_insert_with(|| Instant::now() + FRAME / 2);
            }
            if next_redraw.take_if(|at| *at <= Instant::now()).is_some() {
                let visible = result.first_rows(self.screen.table_size().rows)?;
                self.show_live_table(draw(&visible), result.row_count(), &visible);
            }
        }
        self.hide_live_table();
        Ok(self.screen.print(draw(&result.first_rows(usize::MAX)?).as_bytes())?)
    }

    fn show_live_table(&self, mut text: String, total: usize, visible: &[Row]) {
        if total > visible.len() {
            text += &format!("… and {} more\n", HumanCount((total - visible.len()) as u64));
        }
        self.screen.show_table(self.number, Some(clip(&text, self.screen.table_size().width)));
    }

    fn hide_live_table(&self) {
        self.screen.show_table(self.number, None);
    }
}
