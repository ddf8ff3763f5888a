//! Blocks of JSON Lines to columns.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use weir_decode::{Cells, ColumnLocale, JsonCells, Layout, Quoting, Syntax, count_lines, line_at, scan_json};

use super::Json;
use crate::Result;
use crate::formats::decoder::flat_type;
use crate::formats::lines::ValueVisitor;
use crate::formats::lines::blocks::{REREAD_BLOCK_BYTES, after_skipped_lines, in_blocks};
use crate::formats::{Block, Decoder, Format, Part};

impl Decoder {
    /// Whether an input of a table whose format was not named is JSON. Its first line decides, and a layout with no
    /// delimiter then stands for that decision.
    pub(in crate::formats) fn turns_out_to_be_json(&self, bytes: &[u8], layout: Option<&Arc<Layout>>) -> bool {
        if !self.format.detects_json {
            return false;
        }
        if let Some(layout) = layout {
            return layout.syntax == Syntax::LINES;
        }
        let start = after_skipped_lines(bytes, self.format.skip).unwrap_or(bytes.len());
        let text = bytes[start..].trim_ascii_start();
        let Some((end, _)) = line_at(text, 0) else { return false };
        let line = &text[..end];
        if !Json.recognises(text) || !line.trim_ascii_end().ends_with(b"}") {
            return false;
        }
        // A single text column that no key names holds the lines as they are.
        self.stored.len() > 1 || scan_json(&[line, b"\n"].concat(), &self.stored, None).seen.contains(&true)
    }

    pub(in crate::formats) fn decode_json(
        &self,
        bytes: &[u8],
        layout: Option<&Arc<Layout>>,
        part: Part,
    ) -> Result<Block> {
        if let Some(layout) = layout {
            return self.decode_json_lines(bytes, layout.clone());
        }
        let layout = Arc::new(Layout { syntax: Syntax::LINES, ..(*self.usual_layout()).clone() });
        let start = match after_skipped_lines(bytes, self.format.skip) {
            Some(start) => start,
            None if part.is_last => bytes.len(),
            None => return Ok(Block { layout: None, ..self.decode_json_lines(b"", layout)? }),
        };
        let mut block = self.decode_json_lines(&bytes[start..], layout)?;
        let skipped = count_lines(&bytes[..start]);
        block.decoded.shift(start, skipped);
        block.decoded.skipped += skipped;
        Ok(block)
    }

    fn decode_json_lines(&self, bytes: &[u8], layout: Arc<Layout>) -> Result<Block> {
        self.has_json.store(true, Relaxed);
        let quoting = Some(Quoting::json(bytes));
        let mut schema_drift = None;
        let decoded =
            self.decode_by_locale(&vec![ColumnLocale::Presumed; self.wanted.len()], b',', |column_locales| {
                let JsonCells { mut decoded, cells, nested, seen, mut unknown_key } =
                    scan_json(bytes, &self.wanted_keys, self.known_names.as_ref());
                for (column, nested) in nested.into_iter().enumerate() {
                    if let Some(nested) = nested {
                        if self.format.notation.is_guessed {
                            unknown_key = unknown_key.or(nested.unknown_key);
                        }
                        decoded.columns.push(nested.array);
                        continue;
                    }
                    let mut cells = Cells::new(bytes, &cells[column], quoting);
                    cells.column_locale = column_locales[column];
                    decoded.push_column(&cells, &flat_type(self.wanted[column].data_type()), &self.format.notation)?;
                }
                decoded.drop_bad_rows()?;
                for (flag, is_seen) in self.seen.iter().zip(seen) {
                    if is_seen {
                        flag.store(true, Relaxed);
                    }
                }
                schema_drift = unknown_key.map(|key| format!("it has a key `{key}`"));
                Ok(decoded)
            })?;
        Ok(Block { decoded, layout: Some(layout), notices: Vec::new(), schema_drift })
    }

    pub(super) fn visit_json_values(&self, text: impl Read, columns: &[usize], visit: &mut ValueVisitor) {
        let keys = columns.iter().map(|&column| self.format.json_field(&self.stored[column])).collect();
        // A file that cannot be read shows nothing. Its error is reported when its rows are read.
        let _ = in_blocks(text, REREAD_BLOCK_BYTES, |block, _| {
            let start = after_skipped_lines(block, 0)?;
            let block = &block[start..];
            let found = scan_json(block, &keys, None);
            let cells = Cells::new(block, &[], Some(Quoting::json(block)));
            for (&column, spans) in columns.iter().zip(&found.cells) {
                if !visit(column, &mut spans.iter().map(|&span| cells.content(span).into_owned())) {
                    return None;
                }
            }
            Some(start + found.decoded.consumed)
        });
    }
}
