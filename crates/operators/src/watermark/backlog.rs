//! Lets the watermark move through a large backlog of files as it would through one file.
//!
//! - An unread file holds the watermark at its first times. That makes no row late: once those are read, the file's own
//!   watermark is at least as high, and its other rows are judged by that.
//! - A file that has been read is quiet at once, if another of the backlog takes up where it ends.

use std::hash::Hash;

use weir_core::batch::NULL_TIME;

use super::WatermarkTracker;
use super::input::{InputProgress, LONG_AGO, MaxEventTime, NO_TIME};

/// The start of a file that has no rows, and that nobody writes to. It holds nothing back.
const NEVER: i64 = i64::MAX;

/// What is known of a file of a backlog, before it is read.
#[derive(Clone, Copy, Debug)]
pub struct FilePreview<'a> {
    /// The times of its first rows, as they will be observed. There are none if it has been read before.
    pub times: &'a [i64],
    /// Whether it has no other rows.
    pub is_whole: bool,
    /// When it was last written to, on the wall clock. `None` if that is so long ago that its writer is quiet.
    pub written_at: Option<i64>,
}

/// What the tracker keeps of a [`FilePreview`], until the file has been read.
#[derive(Clone, Copy, Debug)]
pub(super) struct BacklogFile {
    /// No row of it is earlier, unless that is behind the file's own watermark. [`NO_TIME`] if that is not known.
    pub start: i64,
    written_at: Option<i64>,
}

impl FilePreview<'_> {
    /// The earliest time up to the first that is confirmed. Times after `horizon` may be stray, and so show nothing.
    fn start(&self, horizon: i64) -> i64 {
        let mut progress = MaxEventTime::default();
        let mut earliest = NEVER;
        for &time in self.times.iter().filter(|&&time| time != NULL_TIME) {
            if time > horizon {
                return NO_TIME;
            }
            earliest = earliest.min(time);
            progress.push(time);
            if progress.newest > NO_TIME {
                return earliest;
            }
        }
        let is_new_writer = earliest == NEVER && self.written_at.is_some();
        if self.is_whole && !is_new_writer { earliest } else { NO_TIME }
    }
}

impl<K: Clone + Ord + Hash> WatermarkTracker<K> {
    /// Notes that an `input`, which is behind, is one of a large backlog of files.
    pub fn preview(&mut self, input: &K, preview: FilePreview, now: i64) {
        let Some(mut input_state) = self.remove(input) else { return };
        let start = preview.start(Self::horizon(NO_TIME, now));
        if start > NO_TIME && start < NEVER {
            let written_at = self.backlog_starts.entry(start).or_default();
            *written_at = preview.written_at.max(*written_at);
        }
        input_state.backlog = Some(BacklogFile { start, written_at: preview.written_at });
        self.insert(input.clone(), input_state);
    }

    /// Makes a file of a backlog quiet, now that it has been read, if no more is to be expected of it.
    pub(super) fn let_go_if_succeeded(&mut self, input_state: &mut InputProgress) {
        let Some(file) = input_state.backlog.take() else { return };
        let end = input_state.progress.unconfirmed();
        let is_over = if end == NO_TIME {
            file.start == NEVER
        } else {
            let earliest_next = end.saturating_sub(self.delay).max(file.start.saturating_add(1));
            // A file that was written to after the next one has a writer of its own, which is only slow.
            let next = self.backlog_starts.range(earliest_next..).next();
            next.is_some_and(|(_, &next_written_at)| file.written_at <= next_written_at)
        };
        if is_over {
            input_state.quiet_since = Some(LONG_AGO);
        }
    }
}
