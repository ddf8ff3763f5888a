//! A row that was set aside, and its line of JSON in the rejects file.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use weir_decode::MAX_RECORD_BYTES;

use crate::formats::write_json_text;

/// The most bytes of a record past the size limit that are kept with its reject.
const MAX_EXCERPT_BYTES: usize = 4096;

/// The most characters of a reason or a row that the dashboard shows.
const MAX_PREVIEW_CHARS: usize = 200;

/// Rejects share buffers of at least this size.
const MIN_BUFFER_BYTES: usize = 16 << 10;

/// What follows the line number in a reject's JSON.
const REASON_KEY: &[u8] = br#","reason":"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RejectKind {
    Late,
    Bad,
    /// A result row, and not an input row, on which an expression failed.
    Result,
}

impl RejectKind {
    /// What users see it called.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Late => "late",
            Self::Bad | Self::Result => "bad",
        }
    }
}

/// A row that was set aside.
///
/// Its JSON is made on the core that decodes its chunk. The line number is known only once the chunks before it have
/// been counted, so that is left out of the JSON until it is written.
#[derive(Clone, Debug)]
pub struct Reject {
    pub kind: RejectKind,
    pub source: Arc<str>,
    /// The line of the input, from 1. A result row has none.
    pub line: Option<u64>,
    /// For a late row, the watermark delay that would have kept it.
    pub delay_needed: Option<Duration>,
    /// Whether it is a last line with no line end, which the next run reads again.
    pub is_provisional: bool,
    json: Bytes,
    /// Where in `json` the line number goes.
    line_offset: usize,
}

impl Reject {
    /// Reads a line of the rejects file.
    #[cfg(feature = "cluster")]
    pub fn parse(line: &[u8]) -> Option<Self> {
        let json: serde_json::Value = serde_json::from_slice(line).ok()?;
        let number_end = memchr::memmem::find(line, REASON_KEY)?;
        let number_start = memchr::memrchr(b':', &line[..number_end])? + 1;
        Some(Self {
            kind: if json["kind"] == "late" { RejectKind::Late } else { RejectKind::Bad },
            source: json["source"].as_str()?.into(),
            line: json["line"].as_u64(),
            delay_needed: None,
            is_provisional: false,
            json: [&line[..number_start], &line[number_end..]].concat().into(),
            line_offset: number_start,
        })
    }

    /// Its JSON, with long text cut short.
    pub(super) fn preview(&self) -> serde_json::Value {
        let mut line = Vec::new();
        self.write_line(&mut line);
        let json: serde_json::Value = serde_json::from_slice(&line).unwrap_or_default();
        let short = |key: &str| format!("{:.MAX_PREVIEW_CHARS$}", json[key].as_str().unwrap_or_default());
        serde_json::json!({
            "kind": json["kind"],
            "source": self.source,
            "line": self.line,
            "reason": short("reason"),
            "raw": short("raw"),
        })
    }

    pub fn reason(&self) -> String {
        let rest = self.json[self.line_offset..].strip_prefix(REASON_KEY).unwrap_or_default();
        serde_json::Deserializer::from_slice(rest).into_iter().flatten().next().unwrap_or_default()
    }

    fn write_line(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.json[..self.line_offset]);
        match self.line {
            Some(line) => out.extend_from_slice(itoa::Buffer::new().format(line).as_bytes()),
            None => out.extend_from_slice(b"null"),
        }
        out.extend_from_slice(&self.json[self.line_offset..]);
    }
}

/// The lines that the rejects file gets for `rejects`.
pub(super) fn lines_of(rejects: &[Reject]) -> Vec<u8> {
    const LINE_NUMBER_BYTES: usize = 10;
    let mut lines = Vec::with_capacity(rejects.iter().map(|reject| reject.json.len() + LINE_NUMBER_BYTES).sum());
    for reject in rejects {
        reject.write_line(&mut lines);
    }
    lines
}

/// What is kept of a record that is too large to keep.
pub fn excerpt_of(record: &[u8]) -> &[u8] {
    &record[..record.len().min(MAX_EXCERPT_BYTES)]
}

/// Makes the rejects of one input. They share their memory, since a damaged file has millions.
pub struct RejectMaker {
    source: Arc<str>,
    scratch: Vec<u8>,
    buffer: BytesMut,
}

impl RejectMaker {
    pub fn new(source: &str) -> Self {
        Self { source: source.into(), scratch: Vec::new(), buffer: BytesMut::new() }
    }

    /// A reject for the row whose bytes in the input were `raw`.
    pub fn make(&mut self, kind: RejectKind, line: Option<u64>, reason: &str, raw: &[u8]) -> Reject {
        let raw = if raw.len() > MAX_RECORD_BYTES { excerpt_of(raw) } else { raw };
        let json = &mut self.scratch;
        json.clear();
        json.extend_from_slice(br#"{"kind":""#);
        json.extend_from_slice(kind.name().as_bytes());
        json.extend_from_slice(br#"","source":"#);
        write_json_text(&self.source, json);
        json.extend_from_slice(br#","line":"#);
        let line_offset = json.len();
        json.extend_from_slice(REASON_KEY);
        write_json_text(reason, json);
        json.extend_from_slice(br#","raw":"#);
        match str::from_utf8(raw) {
            Ok(text) => write_json_text(text, json),
            Err(_) => {
                write_json_text(&String::from_utf8_lossy(raw), json);
                json.extend_from_slice(br#","raw_hex":"#);
                write_json_text(&raw.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), json);
            }
        }
        json.extend_from_slice(b"}\n");

        if self.buffer.capacity() < json.len() {
            self.buffer = BytesMut::with_capacity(json.len().max(MIN_BUFFER_BYTES));
        }
        self.buffer.extend_from_slice(json);
        Reject {
            kind,
            source: self.source.clone(),
            line,
            delay_needed: None,
            is_provisional: false,
            json: self.buffer.split().freeze(),
            line_offset,
        }
    }
}
