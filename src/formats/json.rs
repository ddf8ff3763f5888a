//! JSON Lines: an object to a line, whose keys are the columns.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use weir_decode::{Cells, Habit, Layout, Quoting, Syntax, count_lines, line_at, scan_json};

use super::record::after_preamble;
use super::{Block, Decoder, Kind, Part, flat, kind_by_content};
use crate::Result;

impl Decoder {
    /// Whether the input is JSON. Where the table's format is not, a layout with no delimiter says so.
    pub(super) fn is_json(&self, bytes: &[u8], layout: Option<&Arc<Layout>>) -> bool {
        if self.format.kind == Kind::Json {
            return true;
        }
        if !self.format.detects_json {
            return false;
        }
        if let Some(layout) = layout {
            return layout.syntax == Syntax::LINES;
        }
        let text = bytes[after_preamble(bytes, self.format.skip).unwrap_or(bytes.len())..].trim_ascii_start();
        let Some((end, _)) = line_at(text, 0).filter(|_| kind_by_content(text) == Some(Kind::Json)) else {
            return false;
        };
        // One text column that no key names holds the lines as they are.
        let has_declared_key = || scan_json(&[&text[..end], b"\n"].concat(), &self.stored, None).seen.contains(&true);
        text[..end].trim_ascii_end().ends_with(b"}") && (self.stored.len() > 1 || has_declared_key())
    }

    pub(super) fn json(&self, bytes: &[u8], layout: Option<&Arc<Layout>>, part: Part) -> Result<Block> {
        if let Some(layout) = layout {
            return self.json_lines(bytes, layout.clone());
        }
        let layout = Arc::new(Layout { syntax: Syntax::LINES, ..(*self.usual_layout()).clone() });
        let start = match after_preamble(bytes, self.format.skip) {
            Some(start) => start,
            None if part.is_last => bytes.len(),
            None => return Ok(Block { layout: None, ..self.json_lines(b"", layout)? }),
        };
        let mut block = self.json_lines(&bytes[start..], layout)?;
        let skipped = count_lines(&bytes[..start]);
        block.decoded.shift(start, skipped);
        block.decoded.skipped += skipped;
        Ok(block)
    }

    fn json_lines(&self, bytes: &[u8], layout: Arc<Layout>) -> Result<Block> {
        self.has_json.store(true, Relaxed);
        let quoting = Some(Quoting::json(bytes));
        let mut surprise = None;
        let decoded = self.by_convention(&vec![Habit::Presumed; self.wanted.len()], b',', |habits| {
            let weir_decode::JsonCells { mut decoded, cells, nested, seen, mut stranger } =
                scan_json(bytes, &self.wanted_keys, self.known.as_ref());
            for (((spans, nested), field), &habit) in cells.iter().zip(nested).zip(&self.wanted).zip(habits) {
                if let Some(nested) = nested {
                    stranger = stranger.or(nested.stranger.filter(|_| self.format.notation.is_guessed));
                    decoded.columns.push(nested.array);
                    continue;
                }
                let mut cells = Cells::new(bytes, spans, quoting);
                cells.habit = habit;
                decoded.push_column(&cells, &flat(field.data_type()), &self.format.notation)?;
            }
            decoded.drop_bad_rows()?;
            self.seen.iter().zip(seen).filter(|(_, seen)| *seen).for_each(|(flag, _)| flag.store(true, Relaxed));
            surprise = stranger.map(|key| format!("it has a key `{key}`"));
            Ok(decoded)
        })?;
        Ok(Block { decoded, layout: Some(layout), notices: Vec::new(), surprise })
    }
}
