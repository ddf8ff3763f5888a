//! The columns of JSON Lines that declares none.

use serde_json::Value;

use crate::formats::FormatOptions;
use crate::formats::lines::blocks::after_skipped_lines;
use crate::formats::lines::column_stats::{NamedStats, stats_of};
use crate::formats::lines::inference::{Sample, Sampler};
use crate::formats::lines::signatures::Refusal;

pub struct JsonSampler {
    format: FormatOptions,
    columns: NamedStats,
}

impl JsonSampler {
    pub fn new(format: FormatOptions) -> Self {
        Self { format, columns: NamedStats::new() }
    }
}

impl Sampler for JsonSampler {
    fn read(&mut self, block: &[u8], is_first: bool, _is_last: bool) -> Result<usize, Refusal> {
        let start = if is_first { after_skipped_lines(block, self.format.skip) } else { Some(0) };
        let Some(start) = start else { return Ok(0) };
        let text = &block[start..];
        let whole_lines = memchr::memrchr2(b'\n', b'\r', text).map_or(0, |end| end + 1);
        for line in text[..whole_lines].split(|byte| b"\r\n".contains(byte)) {
            // Any other line will be a bad row.
            let Ok(Value::Object(object)) = serde_json::from_slice(line) else { continue };
            for (key, value) in &object {
                stats_of(&mut self.columns, key).add_json(value, &self.format.notation);
            }
        }
        Ok(start + whole_lines)
    }

    fn end_input(&mut self, _name: &str) {}

    fn finish(self: Box<Self>) -> Sample {
        Sample { columns: self.columns, format: self.format, may_have_decimal_commas: false }
    }
}
