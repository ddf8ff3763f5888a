//! Decodes messages, so that each gives one row or one bad row.
//!
//! Most messages are one line, and a run of those goes to the decoder as one block. A message with a line break or an
//! open quote could run into its neighbours there, so it is decoded alone.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, StringViewArray};
use weir_decode::{BadRecord, Decoded, Fault, Index, Span, Syntax};

use super::block_reader::{BadRow, BlockContext};
use super::chunk_decoder::bad_row;
use crate::Result;
use crate::catalog::Table;
use crate::connectors::source::Framing;
use crate::connectors::source::messages::has_line_break;
use crate::formats::{Block, Decoder, Part};

const SEVERAL_ROWS: &str = "it has a line break outside a quoted cell, or inside a JSON string";

/// The messages of one chunk, decoded.
pub struct DecodedMessages {
    /// Its lines are the messages. It has no entry for the empty ones.
    pub block: Block,
    /// The text that showed the layout of the input, if that was not known before.
    pub start: Option<Vec<u8>>,
}

/// Decodes the messages that `framing` finds in `bytes`.
pub fn decode(
    decoder: &Decoder,
    table: &Table,
    bytes: &[u8],
    framing: &Framing,
    context: &BlockContext,
) -> Result<DecodedMessages> {
    let format = &table.options.format;
    let text = framing.flattened(bytes, format);
    let syntax = context.layout.as_ref().map_or(format.syntax, |layout| layout.syntax);
    let mut reader = Reader {
        decoder,
        table,
        text: &text,
        input: &context.input,
        whole: Block { layout: context.layout.clone(), ..Block::default() },
        start: None,
        parts: Vec::new(),
        several_rows: Vec::new(),
    };
    let mut run_start = 0;
    for message in irregular_messages(&text, framing, syntax) {
        reader.add_run(run_start..message.start)?;
        run_start = message.end;
        reader.add_alone(message)?;
    }
    reader.add_run(run_start..text.len())?;
    reader.finish(framing.count())
}

/// A bad row for each tombstone and each blank message.
pub fn empty_rows(framing: &Framing, input: &str) -> Vec<BadRow> {
    let help = "send a row in each record";
    framing.empty.iter().map(|empty| bad_row(input, empty.index as u64, &empty.reason, b"", help)).collect()
}

/// The messages in `text` that are not just one record when it is read as lines.
fn irregular_messages(text: &[u8], framing: &Framing, syntax: Syntax) -> Vec<Range<usize>> {
    let has_line_breaks = framing.has_line_breaks(text);
    let has_quoting = has_quote(text, syntax) || has_escape(text, syntax);
    if !has_line_breaks && !has_quoting {
        return Vec::new();
    }
    let mut index = Index::default();
    let mut irregular = Vec::new();
    for range in framing.ranges().filter(|range| !range.is_empty()) {
        let line = &text[range.clone()];
        let is_several_lines = has_line_breaks && has_line_break(&line[..line.len() - 1]);
        if is_several_lines || (has_quoting && may_run_on(line, syntax, &mut index)) {
            irregular.push(range);
        }
    }
    irregular
}

fn has_quote(text: &[u8], syntax: Syntax) -> bool {
    syntax.quoted && memchr::memchr(syntax.quote, text).is_some()
}

fn has_escape(text: &[u8], syntax: Syntax) -> bool {
    syntax.escape.is_some_and(|escape| memchr::memchr(escape, text).is_some())
}

/// Whether an open quote or an escape may join the next line to this `line`. `index` is scratch space.
fn may_run_on(line: &[u8], syntax: Syntax, index: &mut Index) -> bool {
    let is_quoted = has_quote(line, syntax);
    if !is_quoted && !has_escape(line, syntax) {
        return false;
    }
    index.build(line, syntax);
    // Quotes are counted too, since the delimiter may turn out to be another.
    index.record_ends().last() != Some(line.len())
        || (is_quoted && memchr::memchr_iter(syntax.quote, line).count() % 2 == 1)
}

/// Decodes the parts of a chunk's `text` in order, and puts them together.
struct Reader<'a> {
    decoder: &'a Decoder,
    table: &'a Table,
    text: &'a [u8],
    input: &'a str,
    /// The result so far, but for its records.
    whole: Block,
    start: Option<Vec<u8>>,
    parts: Vec<Decoded>,
    /// The messages that would have been more than one row.
    several_rows: Vec<BadRecord>,
}

impl Reader<'_> {
    /// Adds messages that are a line each.
    fn add_run(&mut self, run: Range<usize>) -> Result<()> {
        if run.is_empty() {
            return Ok(());
        }
        // No line may be left to wait for more, as a header in a file does.
        let is_last = self.whole.layout.is_none();
        let mut block = self.decode_lines(run.clone(), is_last)?;
        if block.decoded.consumed < run.len() {
            block = self.decode_lines(run.clone(), true)?;
        }
        self.add(block, run);
        Ok(())
    }

    fn add_alone(&mut self, message: Range<usize>) -> Result<()> {
        let span = Span::new(message.start, message.end - 1);
        if self.table.options.format.only_column().is_some()
            && let Ok(value) = str::from_utf8(span.of(self.text))
        {
            return self.add_value(value, span);
        }
        let block = self.decode_lines(message.clone(), true)?;
        if block.decoded.rows.len() + block.decoded.bad.len() + block.decoded.skipped > 1 {
            self.several_rows.push(BadRecord { span, fault: Fault::Malformed(SEVERAL_ROWS.to_owned()) });
        } else {
            self.add(block, message);
        }
        Ok(())
    }

    /// Adds a message of a format that has only one column. All of it is that column's `value`.
    fn add_value(&mut self, value: &str, span: Span) -> Result<()> {
        let column: ArrayRef = Arc::new(StringViewArray::from(vec![value]));
        let row = RecordBatch::try_from_iter([(self.table.stored[0].name(), column)])?;
        let mut decoded = self.decoder.adapt(&row)?;
        decoded.rows.fill(span);
        for bad in &mut decoded.bad {
            bad.span = span;
        }
        self.parts.push(decoded);
        Ok(())
    }

    fn decode_lines(&self, range: Range<usize>, is_last: bool) -> Result<Block> {
        let layout = self.whole.layout.as_ref();
        self.decoder.decode(&self.text[range], layout, Part { is_last, ..Part::start(self.input) })
    }

    /// Adds the `block` that was decoded from this `range`.
    fn add(&mut self, block: Block, range: Range<usize>) {
        let Block { mut decoded, layout, notices, schema_drift } = block;
        decoded.shift(range.start, 0);
        self.parts.push(decoded);
        if self.whole.layout.is_none() && layout.is_some() {
            self.start = Some(self.text[range].to_vec());
        }
        self.whole.layout = layout;
        self.whole.notices.extend(notices);
        if self.whole.schema_drift.is_none() {
            self.whole.schema_drift = schema_drift;
        }
    }

    fn finish(mut self, message_count: usize) -> Result<DecodedMessages> {
        if self.parts.is_empty() {
            // Columns are needed even where there are no rows.
            let nothing = self.decoder.decode(b"", Some(&self.decoder.usual_layout()), Part::start(self.input))?;
            self.parts.push(nothing.decoded);
        }
        let mut decoded = Decoded::join(self.parts)?;
        decoded.bad.append(&mut self.several_rows);
        decoded.bad.sort_by_key(|bad| bad.span.start);
        decoded.consumed = self.text.len();
        decoded.lines = message_count;
        Ok(DecodedMessages { block: Block { decoded, ..self.whole }, start: self.start })
    }
}
