//! The first rows of a socket, pipe or topic, looked at before its job starts. The job still gets them all.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};
use weir_decode::{MAX_RECORD_BYTES, count_lines};

use crate::connectors::Location;
use crate::connectors::source::{InputId, Source};
use crate::formats::FormatOptions;
use crate::{Error, Result};

const MAX_SAMPLE_BYTES: usize = 2 << 20;

/// How long rows are gathered after the first, by a job that follows and by one that has an end.
const FOLLOWING_TIME: Duration = Duration::from_millis(500);
const DRAINING_TIME: Duration = Duration::from_secs(5);

/// How long a job that follows waits for a second line, since the first may be a header or half a row.
const SECOND_LINE_TIME: Duration = Duration::from_secs(2);

/// How long it waits for the first line before it says so.
const SILENT_TIME: Duration = Duration::from_secs(2);

pub struct Sample {
    /// The whole lines of one input after another.
    pub text: Vec<u8>,
    /// Whether the feed has ended, so that this is all of it.
    pub is_whole: bool,
    /// Whether no more can be added to it.
    pub is_final: bool,
}

pub struct Sampler {
    pub source: Source,
    format: FormatOptions,
    texts: BTreeMap<InputId, Vec<u8>>,
    bytes: usize,
    lines: usize,
    has_ended: bool,
}

impl Sampler {
    pub fn new(source: Source, format: FormatOptions) -> Self {
        Self { source, format, texts: BTreeMap::new(), bytes: 0, lines: 0, has_ended: false }
    }

    /// Waits for one more line, and takes what comes soon after it.
    pub async fn gather(&mut self, location: &Location, follow: bool) -> Result<()> {
        let known = self.lines;
        match timeout(SILENT_TIME, self.await_lines(known + 1)).await {
            Ok(done) => done?,
            Err(_) => {
                tracing::info!(
                    "waiting for a row from {location}, to tell its columns by; declare them to start at once"
                );
                self.await_lines(known + 1).await?;
            }
        }
        let started = Instant::now();
        while !self.has_ended && self.bytes < MAX_SAMPLE_BYTES {
            let time = if !follow {
                DRAINING_TIME
            } else if self.lines == 1 {
                SECOND_LINE_TIME
            } else {
                FOLLOWING_TIME
            };
            match timeout_at(started + time, self.take_chunk()).await {
                Ok(taken) => taken?,
                Err(_) => break,
            }
        }
        Ok(())
    }

    pub fn sample(&self) -> Sample {
        let mut text = Vec::new();
        for bytes in self.texts.values() {
            let whole_lines = memchr::memrchr2(b'\n', b'\r', bytes).map_or(0, |at| at + 1);
            text.extend_from_slice(if self.has_ended { bytes } else { &bytes[..whole_lines] });
            if text.last().is_some_and(|&last| last != b'\n') {
                text.push(b'\n');
            }
        }
        Sample { text, is_whole: self.has_ended, is_final: self.is_final() }
    }

    fn is_final(&self) -> bool {
        self.has_ended || self.bytes > MAX_RECORD_BYTES
    }

    async fn await_lines(&mut self, lines: usize) -> Result<()> {
        while self.lines < lines && !self.is_final() {
            self.take_chunk().await?;
        }
        Ok(())
    }

    async fn take_chunk(&mut self) -> Result<()> {
        let Some((input, chunk)) = self.source.peek().await? else {
            self.has_ended = true;
            return Ok(());
        };
        self.bytes += chunk.len();
        let taken = chunk.with_lines(&self.format, |bytes| {
            self.lines += count_lines(bytes);
            self.texts.entry(input).or_default().extend_from_slice(bytes);
        });
        taken.map_err(|error| Error::io("read the feed", error))
    }
}
