//! Output that holds each row until it is due.

use std::io::{self, Write};
use std::time::{Duration, Instant};

const BUFFER_BYTES: usize = 256 << 10;

/// Rows are due at a time from the start, never from the row before, so that nothing drifts.
pub struct Paced<'a, W> {
    out: &'a mut W,
    pub buffer: Vec<u8>,
    start: Instant,
    /// Seconds since the start, when the clock was last read.
    elapsed: f64,
}

impl<'a, W: Write> Paced<'a, W> {
    pub fn new(out: &'a mut W) -> Self {
        Self { out, buffer: Vec::new(), start: Instant::now(), elapsed: 0.0 }
    }

    /// Returns once `seconds` have passed since the start. What was due earlier is sent first.
    #[inline]
    pub fn wait_until(&mut self, seconds: f64) -> io::Result<()> {
        if seconds > self.elapsed {
            self.elapsed = self.start.elapsed().as_secs_f64();
        }
        if seconds > self.elapsed || self.buffer.len() >= BUFFER_BYTES {
            self.flush()?;
            let due = Duration::try_from_secs_f64(seconds).unwrap_or_default();
            std::thread::sleep(due.saturating_sub(self.start.elapsed()));
        }
        Ok(())
    }

    /// Sends `bytes` at once, after what is buffered.
    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.flush()?;
        self.out.write_all(bytes)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.write_all(&self.buffer)?;
        self.buffer.clear();
        self.out.flush()
    }
}
