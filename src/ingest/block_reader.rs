//! One block of bytes to the rows that a job reads, on any core.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, StringViewArray};
use datafusion::common::ScalarValue;
use weir_core::batch::batch_of;
use weir_decode::{BadRecord, Fault, Layout, Span, count_lines};

use super::messages;
use super::table_source::TableTexts;
use crate::catalog::{ColumnKind, Table};
use crate::connectors::file::partition::partition_value;
use crate::connectors::source::{Content, FileEntry};
use crate::formats::{Block, Decoder, Part, from_text, is_own_part, row_text};
use crate::observe::{Reject, RejectKind, RejectMaker};
use crate::planner::ScanPlan;
use crate::{Error, Result};

/// A bad record of a block.
#[derive(Debug)]
pub struct BadRow {
    /// Its `line` counts from the start of the block, at 0.
    pub reject: Reject,
    pub help: &'static str,
    /// Whether it is only that a value does not fit its column.
    pub is_misfit: bool,
}

/// A record that is bad only for one of its values, and so is a row to a query that reads other columns.
#[derive(Debug)]
pub struct BadValue {
    pub span: Span,
    /// The value's index among the stored columns that are read. `None` if it is computed, or must not be NULL.
    pub column: Option<usize>,
}

/// The whole records of a block, read.
#[derive(Debug)]
pub struct BlockRows {
    pub batch: RecordBatch,
    /// Where in the block each row lies.
    pub spans: Vec<Span>,
    pub bad: Vec<BadRow>,
    pub bad_values: Vec<BadValue>,
    pub lines: u64,
    /// How many records were left out as no rows: titles, units, comments and totals.
    pub skipped: u64,
    /// The unfinished record at the end.
    pub rest: Vec<u8>,
    pub layout: Option<Arc<Layout>>,
    /// The text that has shown the `layout` for the first time, if that is not the block itself.
    pub start: Option<Vec<u8>>,
    pub notices: Vec<String>,
    pub schema_drift: Option<String>,
}

/// Reads blocks of one table.
#[derive(Debug)]
pub struct BlockReader {
    pub plan: ScanPlan,
    pub decoder: Decoder,
}

/// What is known of a block beside its bytes.
#[derive(Clone, Debug)]
pub struct BlockContext {
    pub input: Arc<str>,
    /// `None` at the start of the input.
    pub layout: Option<Arc<Layout>>,
    /// The `_arrived` of its rows.
    pub arrived: i64,
    /// Whether no record runs on past its end.
    pub last: bool,
}

impl BlockReader {
    /// A reader of a table with these `files`, or of a stream.
    pub fn new(plan: ScanPlan, live: bool, files: Option<Vec<FileEntry>>) -> Self {
        let table = &plan.table;
        let stored = |&column: &usize| match table.columns[column].kind {
            ColumnKind::Stored(index) => Some(index),
            _ => None,
        };
        let wanted: Vec<usize> = plan.sources.iter().filter_map(stored).collect();
        let texts =
            TableTexts { files, location: table.options.location.clone(), coding: table.options.format.coding() };
        Self { decoder: Decoder::new(&table.options.format, &table.stored, &wanted, live, Some(Arc::new(texts))), plan }
    }

    /// The names of the stored columns that are read.
    pub fn stored_names(&self) -> Vec<String> {
        let columns = self.plan.sources.iter().map(|&column| &self.plan.table.columns[column]);
        columns
            .filter(|column| matches!(column.kind, ColumnKind::Stored(_)))
            .map(|column| column.field.name().clone())
            .collect()
    }

    pub fn read(&self, content: Content, context: &BlockContext) -> Result<BlockRows> {
        self.read_within(content, context, usize::MAX)
    }

    /// Reads a block, but gives up before it has described more than `max_bad_rows`.
    pub fn read_within(&self, content: Content, context: &BlockContext, max_bad_rows: usize) -> Result<BlockRows> {
        let mut start = None;
        let (block, bytes) = match content {
            Content::Bytes(bytes) => {
                let part = Part {
                    input: &context.input,
                    is_own: is_own_part(context.input.as_ref().as_ref()),
                    is_last: context.last,
                };
                (self.decoder.decode(bytes, context.layout.as_ref(), part)?, bytes)
            }
            Content::Messages(bytes, framing) => {
                let decoded = messages::decode(&self.decoder, &self.plan.table, bytes, framing, context)?;
                start = decoded.start;
                (decoded.block, bytes)
            }
            Content::Rows(batch) => {
                let decoded = self
                    .decoder
                    .adapt(batch)
                    .map_err(|error| Error::io(format_args!("read {}", context.input), error.message()))?;
                (Block { decoded, layout: Some(self.decoder.usual_layout()), ..Block::default() }, &[][..])
            }
        };
        let mut decoded = block.decoded;
        let sources = self.with_constants(std::mem::take(&mut decoded.columns), decoded.rows.len(), context)?;
        let crate::operators::Applied { rows: batch, failures, .. } = self.plan.steps.apply(&sources)?;

        let mut spans = decoded.rows;
        let mut bad = decoded.bad;
        if bad.len() + failures.len() > max_bad_rows {
            return Err(Error::in_data(format!("{} has more than {max_bad_rows} bad rows in a block", context.input)));
        }
        let misfits = bad.iter().filter_map(|bad| match bad.fault {
            Fault::Misfit { column, .. } => Some(BadValue { span: bad.span, column: Some(column) }),
            _ => None,
        });
        let failed = failures.iter().map(|failure| BadValue { span: spans[failure.row], column: None });
        let bad_values = misfits.chain(failed).collect();
        if !failures.is_empty() {
            bad.extend(
                failures.iter().map(|it| BadRecord { span: spans[it.row], fault: Fault::Malformed(it.cause.clone()) }),
            );
            bad.sort_by_key(|bad| bad.span.start);
            let mut failed = failures.iter().map(|failure| failure.row).peekable();
            let mut rows = 0..;
            spans.retain(|_| rows.next().is_some_and(|row| failed.next_if_eq(&row).is_none()));
        }
        let mut locator = Locator::new(content, &context.input, 0);
        let mut reason = String::new();
        let bad_row = |BadRecord { span, fault }| {
            reason.clear();
            let help = self.decoder.explain(&fault, &mut reason);
            let is_misfit = matches!(fault, Fault::Misfit { .. });
            Ok(BadRow { reject: locator.reject(span, RejectKind::Bad, &reason)?, help, is_misfit })
        };
        let mut bad: Vec<BadRow> = bad.into_iter().map(bad_row).collect::<Result<_>>()?;
        if let Content::Messages(_, framing) = content {
            bad.extend(messages::empty_rows(framing, &context.input));
            bad.sort_by_key(|bad| bad.reject.line);
        }
        Ok(BlockRows {
            batch,
            spans,
            bad,
            bad_values,
            lines: decoded.lines as u64,
            skipped: decoded.skipped as u64,
            rest: bytes.get(decoded.consumed..).unwrap_or_default().to_vec(),
            layout: block.layout,
            start,
            notices: block.notices,
            schema_drift: block.schema_drift,
        })
    }

    /// The decoded columns, with those that are the same for the whole block in their places.
    fn with_constants(&self, decoded: Vec<ArrayRef>, rows: usize, context: &BlockContext) -> Result<RecordBatch> {
        let mut decoded = decoded.into_iter();
        let mut columns = Vec::new();
        for &source in &self.plan.sources {
            match constant(&self.plan.table, source, &context.input, context.arrived)? {
                Some(value) => columns.push(value.to_array_of_size(rows)?),
                None if self.plan.table.padded_columns.contains(&source) => {
                    columns.extend(decoded.next().map(unpadded))
                }
                None => columns.extend(decoded.next()),
            }
        }
        batch_of(&self.plan.source_schema, columns, rows)
    }
}

/// A column of text without the spaces at the ends of its values.
fn unpadded(column: ArrayRef) -> ArrayRef {
    let Some(texts) = column.as_string_view_opt() else { return column };
    let trimmed: StringViewArray = texts.iter().map(|text| Some(text?.trim_end_matches(' '))).collect();
    Arc::new(trimmed)
}

/// The value of a column that is the same for a whole block of `input`.
pub fn constant(table: &Table, column: usize, input: &str, arrived: i64) -> Result<Option<ScalarValue>> {
    let field = &table.columns[column].field;
    let kind = &table.columns[column].kind;
    Ok(Some(match kind {
        ColumnKind::File => ScalarValue::Utf8View(Some(input.to_owned())),
        ColumnKind::Arrived => ScalarValue::Int64(Some(arrived)).cast_to(field.data_type())?,
        ColumnKind::Partition => {
            let misplaced = || {
                Error::in_data(format!("{input} is in no directory that gives `{}` a value of its type", field.name()))
            };
            let text = partition_value(input, field.name()).ok_or_else(misplaced)?;
            match from_text([text.as_deref()].into_iter(), field.data_type(), &Default::default())? {
                (value, misfits) if misfits.is_empty() => ScalarValue::try_from_array(&value, 0)?,
                _ => return Err(misplaced()),
            }
        }
        ColumnKind::Stored(_) | ColumnKind::Computed(_) => return Ok(None),
    }))
}

/// Finds the line and the text of a block's records, when asked in input order.
pub struct Locator<'a> {
    content: Content<'a>,
    maker: RejectMaker,
    counted: usize,
    line: u64,
}

impl<'a> Locator<'a> {
    pub fn new(content: Content<'a>, input: &str, first_line: u64) -> Self {
        Self { content, maker: RejectMaker::new(input), counted: 0, line: first_line }
    }

    pub fn reject(&mut self, span: Span, kind: RejectKind, reason: &str) -> Result<Reject> {
        let start = span.start as usize;
        Ok(match self.content {
            Content::Bytes(bytes) => {
                self.line += count_lines(&bytes[std::mem::replace(&mut self.counted, start)..start]) as u64;
                self.maker.make(kind, Some(self.line), reason, span.of(bytes))
            }
            Content::Messages(bytes, framing) => {
                self.maker.make(kind, Some(self.line + framing.index_at(start) as u64), reason, span.of(bytes))
            }
            Content::Rows(batch) => {
                self.maker.make(kind, Some(self.line + start as u64), reason, &row_text(batch, start)?)
            }
        })
    }
}
