//! One block of bytes to the rows that a job reads, on any core.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::ScalarValue;
use weir_decode::{Layout, Span, count_lines};

use crate::Result;
use crate::catalog::ColumnKind;
use crate::format::Decoder;
use crate::observe::{Reject, RejectKind};
use crate::operator::batch_of;
use crate::plan::ScanPlan;

/// The most bytes of a record past the size limit that are kept with its reject.
const OVERSIZED_EXCERPT: usize = 4096;

/// A bad record of a block.
#[derive(Debug)]
pub struct BadRow {
    /// Its `line` counts from the start of the block, at 0.
    pub reject: Reject,
    pub way_out: &'static str,
}

/// The whole records of a block, read.
#[derive(Debug)]
pub struct Read {
    pub batch: RecordBatch,
    /// Where in the block each row lies.
    pub spans: Vec<Span>,
    pub bad: Vec<BadRow>,
    pub lines: u64,
    /// The unfinished record at the end.
    pub rest: Vec<u8>,
    pub layout: Option<Arc<Layout>>,
    pub notice: Option<String>,
}

/// Reads blocks of one table.
#[derive(Debug)]
pub struct Reader {
    pub plan: ScanPlan,
    pub decoder: Decoder,
}

/// What is known of a block beside its bytes.
#[derive(Clone, Debug)]
pub struct Setting {
    pub input: Arc<str>,
    /// `None` at the start of the input.
    pub layout: Option<Arc<Layout>>,
    pub arrived: i64,
    pub last: bool,
}

impl Reader {
    pub fn new(plan: ScanPlan, live: bool) -> Self {
        let table = &plan.table;
        let stored = |&column: &usize| match table.columns[column].kind {
            ColumnKind::Stored(place) => Some(place),
            _ => None,
        };
        let wanted: Vec<usize> = plan.sources.iter().filter_map(stored).collect();
        Self { decoder: Decoder::new(&table.options.format, &table.stored, &wanted, live), plan }
    }

    pub fn read(&self, bytes: &[u8], setting: &Setting) -> Result<Read> {
        let block = self.decoder.decode(bytes, setting.layout.as_ref(), setting.last, &setting.input)?;
        let mut decoded = block.decoded;
        let sources = self.with_constants(std::mem::take(&mut decoded.columns), decoded.rows.len(), setting)?;
        let (batch, failures) = self.plan.steps.apply(&sources)?;

        let mut bad: Vec<_> = decoded.bad.iter().map(|bad| (bad.span, self.decoder.explain(&bad.fault))).collect();
        let mut spans = decoded.rows;
        if !failures.is_empty() {
            bad.extend(failures.iter().map(|failure| (spans[failure.row], (failure.cause.clone(), "mend the row"))));
            bad.sort_by_key(|(span, _)| span.start);
            let (mut failed, mut rows) = (failures.iter().map(|failure| failure.row).peekable(), 0..);
            spans.retain(|_| rows.next().is_some_and(|row| failed.next_if_eq(&row).is_none()));
        }
        let mut lines = LineCounter::new(bytes);
        let bad_row = |(span, (reason, way_out)): (Span, _)| BadRow {
            reject: reject(RejectKind::Bad, &setting.input, lines.line_of(span), reason, span.of(bytes)),
            way_out,
        };
        Ok(Read {
            batch,
            spans,
            bad: bad.into_iter().map(bad_row).collect(),
            lines: decoded.lines as u64,
            rest: bytes[decoded.consumed..].to_vec(),
            layout: block.layout,
            notice: block.notice,
        })
    }

    /// The decoded columns, with those that are the same for the whole block in their places.
    fn with_constants(&self, decoded: Vec<ArrayRef>, rows: usize, setting: &Setting) -> Result<RecordBatch> {
        let mut decoded = decoded.into_iter();
        let mut columns = Vec::new();
        for &source in &self.plan.sources {
            let column = &self.plan.table.columns[source];
            let value = match column.kind {
                ColumnKind::File => ScalarValue::from(&*setting.input),
                ColumnKind::Arrived => ScalarValue::Int64(Some(setting.arrived)),
                ColumnKind::Stored(_) | ColumnKind::Computed(_) => {
                    columns.extend(decoded.next());
                    continue;
                }
            };
            columns.push(value.cast_to(column.field.data_type())?.to_array_of_size(rows)?);
        }
        batch_of(&self.plan.source_schema, columns, rows)
    }
}

pub fn reject(kind: RejectKind, input: &Arc<str>, line: u64, reason: String, raw: &[u8]) -> Reject {
    let raw = if raw.len() > weir_decode::RECORD_LIMIT { &raw[..OVERSIZED_EXCERPT] } else { raw };
    Reject { kind, source: input.clone(), line: Some(line), reason, raw: raw.to_vec(), delay_needed: None }
}

/// Finds the lines of a block's records, from 0, when asked in input order.
pub struct LineCounter<'a> {
    bytes: &'a [u8],
    counted: usize,
    lines: u64,
}

impl<'a> LineCounter<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, counted: 0, lines: 0 }
    }

    pub fn line_of(&mut self, span: Span) -> u64 {
        self.lines += count_lines(&self.bytes[self.counted..span.start as usize]) as u64;
        self.counted = span.start as usize;
        self.lines
    }
}
