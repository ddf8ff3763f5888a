//! The file of late and bad rows, and the warnings about them.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use weir_decode::MAX_RECORD_BYTES;

use super::rotation::{rotate, rotated_name};
use crate::formats::write_json_text;
use crate::types::readable_seconds;
use crate::{Error, Result};

/// The most bytes of a record past the size limit that are kept with its reject.
const OVERSIZED_EXCERPT: usize = 4096;

const REASON: &[u8] = br#","reason":"#;

/// How many rows of each kind get a warning of their own.
const WARNED_SINGLY: u64 = 3;

/// How many of the newest are kept at hand.
const LATEST: usize = 20;

/// How often the others are summed up.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RejectKind {
    Late,
    Bad,
    /// A result row, and not an input row, on which an expression failed.
    Result,
}

/// A row that was set aside.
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
    /// Its line in the file, before and after the number of its line, which is known last.
    json: (Bytes, usize),
}

impl Reject {
    /// From a line of the rejects file.
    #[cfg(feature = "cluster")]
    pub fn parse(line: &[u8]) -> Option<Self> {
        let json: serde_json::Value = serde_json::from_slice(line).ok()?;
        let rest = memchr::memmem::find(line, REASON)?;
        let gap = memchr::memrchr(b':', &line[..rest])? + 1;
        let (kind, source) =
            (if json["kind"] == "late" { RejectKind::Late } else { RejectKind::Bad }, json["source"].as_str()?.into());
        Some(Self {
            kind,
            source,
            line: json["line"].as_u64(),
            delay_needed: None,
            is_provisional: false,
            json: ([&line[..gap], &line[rest..]].concat().into(), gap),
        })
    }

    pub fn excerpt(&self) -> serde_json::Value {
        let (before, after) = self.json.0.split_at(self.json.1);
        let json: serde_json::Value = serde_json::from_slice(&[before, b"0", after].concat()).unwrap_or_default();
        let short = |key: &str| format!("{:.200}", json[key].as_str().unwrap_or_default());
        serde_json::json!({
            "kind": json["kind"], "source": self.source, "line": self.line, "reason": short("reason"), "raw": short("raw"),
        })
    }

    pub fn reason(&self) -> String {
        let rest = self.json.0[self.json.1..].strip_prefix(REASON).unwrap_or_default();
        serde_json::Deserializer::from_slice(rest).into_iter().flatten().next().unwrap_or_default()
    }
}

/// What is kept of a record that is too large to keep.
pub fn excerpt_of(record: &[u8]) -> &[u8] {
    &record[..record.len().min(OVERSIZED_EXCERPT)]
}

/// Makes the rejects of one input. They share their memory, since a damaged file has millions.
pub struct RejectMaker {
    source: Arc<str>,
    json: Vec<u8>,
    shared: BytesMut,
}

impl RejectMaker {
    pub fn new(source: &str) -> Self {
        Self { source: source.into(), json: Vec::new(), shared: BytesMut::new() }
    }

    pub fn make(&mut self, kind: RejectKind, line: Option<u64>, reason: &str, raw: &[u8]) -> Reject {
        let (json, raw) = (&mut self.json, if raw.len() > MAX_RECORD_BYTES { excerpt_of(raw) } else { raw });
        json.clear();
        [r#"{"kind":""#, kind_name(kind), r#"","source":"#]
            .iter()
            .for_each(|part| json.extend_from_slice(part.as_bytes()));
        write_json_text(&self.source, json);
        json.extend_from_slice(br#","line":"#);
        let gap = json.len();
        json.extend_from_slice(REASON);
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
        if self.shared.capacity() < json.len() {
            self.shared = BytesMut::with_capacity(json.len().max(16 << 10));
        }
        self.shared.extend_from_slice(json);
        Reject {
            kind,
            source: self.source.clone(),
            line,
            delay_needed: None,
            is_provisional: false,
            json: (self.shared.split().freeze(), gap),
        }
    }
}

#[derive(Debug)]
pub struct RejectsFile {
    path: PathBuf,
    file: Option<File>,
    is_named: bool,
    /// Lines that wait for a checkpoint, while a job has one.
    pub held: Option<Vec<u8>>,
    pub latest: VecDeque<Reject>,
    /// Late rows, then all others.
    counts: [u64; 2],
    unreported: bool,
    delay_needed: Duration,
    last_warning: Instant,
}

impl RejectsFile {
    pub fn new(path: Option<PathBuf>) -> Self {
        let started = chrono::Utc::now().format("%Y%m%dT%H%M%SZ");
        Self {
            is_named: path.is_some(),
            held: None,
            path: path.unwrap_or_else(|| format!(".weir/rejects-{started}-{}.jsonl", std::process::id()).into()),
            file: None,
            latest: VecDeque::new(),
            counts: [0; 2],
            unreported: false,
            delay_needed: Duration::ZERO,
            last_warning: Instant::now(),
        }
    }

    pub fn path_in_use(&self) -> Option<PathBuf> {
        (self.counts != [0; 2]).then(|| self.path.clone())
    }

    /// Holds lines back from now on. They are for `default`, unless there is a file already.
    pub fn hold(&mut self, default: Option<PathBuf>) {
        self.held = Some(Vec::new());
        if let Some(default) = default.filter(|_| !self.is_named && self.counts == [0; 2]) {
            self.path = default;
        }
    }

    pub fn take_held(&mut self) -> (PathBuf, Vec<u8>) {
        (self.path.clone(), self.held.as_mut().map(std::mem::take).unwrap_or_default())
    }

    pub fn append(&mut self, rejects: &[Reject]) -> Result<()> {
        self.write(rejects).map_err(|error| {
            Error::io(format_args!("keep late and bad rows in {}", self.path.display()), error)
                .with_help("name a file that can be written with --rejects")
        })?;
        self.note(rejects);
        Ok(())
    }

    /// Counts rejects that are written or held, and warns of them.
    fn note(&mut self, rejects: &[Reject]) {
        let first = self.counts == [0; 2];
        self.latest.extend(rejects[rejects.len().saturating_sub(LATEST)..].iter().cloned());
        self.latest.drain(..self.latest.len().saturating_sub(LATEST));
        for reject in rejects {
            let count = &mut self.counts[usize::from(reject.kind != RejectKind::Late)];
            *count += 1;
            self.delay_needed = self.delay_needed.max(reject.delay_needed.unwrap_or_default());
            if *count > WARNED_SINGLY {
                self.unreported = true;
            } else if let Some(line) = reject.line {
                tracing::warn!("{} row at {}:{line}: {}", kind_name(reject.kind), reject.source, reject.reason());
            } else {
                tracing::warn!("bad row in the result of {}: {}", reject.source, reject.reason());
            }
        }
        if first {
            tracing::warn!("late and bad rows are kept in {}", self.path.display());
        }
        if self.last_warning.elapsed() >= WARNING_INTERVAL {
            self.warn_of_the_rest();
        }
    }

    pub fn warn_of_the_rest(&mut self) {
        if std::mem::take(&mut self.unreported) {
            let [late, bad] = self.counts;
            let advice = match self.delay_needed.as_secs() {
                0 => String::new(),
                seconds => {
                    format!("; a watermark delay of {} would have kept the late ones", readable_seconds(seconds))
                }
            };
            tracing::warn!("{late} late and {bad} bad rows so far, kept in {}{advice}", self.path.display());
            self.last_warning = Instant::now();
        }
    }

    fn write(&mut self, rejects: &[Reject]) -> io::Result<()> {
        let mut lines = lines_of(rejects);
        if let Some(held) = &mut self.held {
            held.append(&mut lines);
            return Ok(());
        }
        if let Some(rotated) = rotated_name(&self.path) {
            rotate(&self.path, &rotated)?;
            self.file = None;
        }
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                self.path.parent().map(fs::create_dir_all).transpose()?;
                self.file.insert(File::options().append(true).create(true).open(&self.path)?)
            }
        };
        file.write_all(&lines)
    }
}

impl super::Observer {
    /// Counts and warns of result rows that were set aside, and gives their lines for the caller to keep.
    pub fn reject_results_apart(&self, rejects: &[Reject]) -> Vec<u8> {
        if !rejects.is_empty() {
            self.results_bad.add(rejects.len() as u64);
            self.rejects.lock().note(rejects);
        }
        lines_of(rejects)
    }
}

fn lines_of(rejects: &[Reject]) -> Vec<u8> {
    let mut lines = Vec::with_capacity(rejects.iter().map(|reject| reject.json.0.len() + 10).sum());
    for Reject { line, json: (json, gap), .. } in rejects {
        lines.extend_from_slice(&json[..*gap]);
        let mut number = itoa::Buffer::new();
        lines.extend_from_slice(line.map_or("null", |line| number.format(line)).as_bytes());
        lines.extend_from_slice(&json[*gap..]);
    }
    lines
}

fn kind_name(kind: RejectKind) -> &'static str {
    if kind == RejectKind::Late { "late" } else { "bad" }
}
