//! Ends an unfinished record of a stream without waiting for more of its input.

use std::task::Context;

use weir_decode::count_lines;

use super::unfinished::MAX_UNFINISHED_BYTES;
use super::{Intake, QueuedItem, Received, Work, input_of, whole_lines};
use crate::Result;
use crate::connectors::source::{Chunk, InputId};
use crate::ingest::block_reader::BlockRows;
use crate::ingest::chunk_decoder::bad_row;
use crate::ingest::output::IntakeItem;
use crate::observe::excerpt_of;

/// How much of a chunk that is full of bad rows is decoded at a time. Its rejects take hundreds of times that.
const SLICE_BYTES: usize = 32 << 10;

/// Why a record is not left to wait.
#[derive(Clone, Copy)]
pub enum Release {
    /// It ends in a CR, which may be all the line end that it gets.
    AtReturn,
    /// It has held whole lines back for seconds, as a quote that is never closed does.
    Overdue,
    /// It is the longest of those that take too much memory together.
    Excess,
    /// It is no one record, but what is left of a chunk that is read in slices.
    Remainder,
}

impl<W: Work> Intake<W> {
    /// Notes what the input `id` has left unfinished after a chunk, and queues a release if one is due at once.
    pub(super) fn watch_unfinished(&mut self, id: InputId, has_advanced: bool, has_new_bytes: bool, arrived: i64) {
        let (Some(unfinished), Some(input)) = (&mut self.unfinished, self.inputs.get(&id)) else { return };
        unfinished.note(id, &input.carry, has_advanced || input.carry.is_empty());
        if has_new_bytes && input.carry.ends_with(b"\r") {
            self.pending.push_front(QueuedItem::Release(id, Release::AtReturn, arrived));
        }
        // The half line of a file is no sender's doing, and is whole as soon as its writer goes on.
        if !self.can_replay && unfinished.excess().is_some() {
            self.pending.push_front(QueuedItem::Release(id, Release::Excess, arrived));
        }
    }

    pub(super) fn queue_overdue(&mut self, cx: &mut Context) {
        let Some(unfinished) = &mut self.unfinished else { return };
        for id in unfinished.poll_overdue(cx) {
            // A chunk that is on its way may finish the record. If it does not, the record is watched again.
            if !self.pending.iter().any(|it| matches!(it, QueuedItem::Chunk(received, _) if received.input == id)) {
                let arrived = self.stamp();
                self.pending.push_back(QueuedItem::Release(id, Release::Overdue, arrived));
            }
        }
    }

    /// The rows that a release gives, or `None` if the record is to wait after all.
    pub(super) fn release(
        &mut self,
        id: InputId,
        release: Release,
        arrived: i64,
    ) -> Result<Option<IntakeItem<W::Output>>> {
        match release {
            Release::Excess => self.drop_longest(arrived),
            Release::Remainder => {
                let Some(input) = self.inputs.get_mut(&id) else { return Ok(None) };
                let remainder = std::mem::take(&mut input.carry);
                let received = self.synthetic_chunk(id, Vec::new(), arrived)?;
                self.read_slice(received, remainder).map(Some)
            }
            Release::AtReturn => self.read_held_lines(id, false, arrived),
            Release::Overdue => self.read_held_lines(id, true, arrived),
        }
    }

    /// Reads the first lines of `bytes`, which start at a record, and queues the others.
    ///
    /// Those wait as the input's unfinished record, so a checkpoint between two slices has them.
    pub(super) fn read_slice(&mut self, mut received: Received, bytes: Vec<u8>) -> Result<IntakeItem<W::Output>> {
        if bytes.len() > SLICE_BYTES {
            let (slice, remainder) = bytes.split_at(whole_lines(&bytes[..SLICE_BYTES]));
            received.chunk = Chunk::Bytes(slice.to_vec().into());
            let mut decoded = self.decode_in_turn(&received)?;
            if decoded.read.lines > 0 {
                decoded.read.rest.extend_from_slice(remainder);
                let next = QueuedItem::Release(received.input, Release::Remainder, received.context.arrived);
                let item = self.deliver(received, decoded)?;
                self.pending.push_front(next);
                return Ok(item);
            }
        }
        received.chunk = Chunk::Bytes(bytes.into());
        let decoded = self.decode_in_turn(&received)?;
        self.deliver(received, decoded)
    }

    /// Reads the whole lines of an unfinished record. If it `is_overdue`, no quote in them may stay open.
    fn read_held_lines(
        &mut self,
        id: InputId,
        is_overdue: bool,
        arrived: i64,
    ) -> Result<Option<IntakeItem<W::Output>>> {
        let Some(input) = self.inputs.get(&id) else { return Ok(None) };
        let (lines, half_line) = input.carry.split_at(whole_lines(&input.carry));
        if lines.is_empty() || (is_overdue && !input.is_caught_up) {
            return Ok(None);
        }
        let ends_in_return = lines.ends_with(b"\r");
        let half_line = half_line.to_vec();
        let mut lines = lines.to_vec();
        if ends_in_return {
            lines.push(b'\n');
        }
        // Lines that are like no row wait too, since they may be titles above a header.
        let awaits_header = input.layout.is_none() && !self.reader.decoder.ends_in_open_quote(&lines);
        let mut received = self.synthetic_chunk(id, lines, arrived)?;
        received.context.last = is_overdue;
        let mut decoded = self.decode_in_turn(&received)?;
        let read = &mut decoded.read;
        // A buffered writer may pause anywhere, even in a cell of several lines. Then only rows below the quote show
        // that it is a stray one.
        let may_be_buffered = !awaits_header && (self.can_replay || !half_line.is_empty());
        let is_convincing = !is_overdue || !read.spans.is_empty() || (!may_be_buffered && !read.bad.is_empty());
        if !read.rest.is_empty() || !is_convincing {
            return Ok(None);
        }
        // A header may still follow a greeting.
        let has_shown_nothing = read.spans.is_empty() && read.bad.first().is_some_and(|bad| bad.reject.line == Some(0));
        if is_overdue && has_shown_nothing {
            read.layout = received.context.layout.clone();
        }
        input_of(&mut self.inputs, id)?.follows_return = ends_in_return && half_line.is_empty();
        read.rest = half_line;
        self.deliver(received, decoded).map(Some)
    }

    fn drop_longest(&mut self, arrived: i64) -> Result<Option<IntakeItem<W::Output>>> {
        let Some(id) = self.unfinished.as_ref().and_then(|unfinished| unfinished.excess()) else { return Ok(None) };
        let received = self.synthetic_chunk(id, Vec::new(), arrived)?;
        let mut decoded = self.decoder.nothing(&received.context)?;
        decoded.read.rest = std::mem::take(&mut input_of(&mut self.inputs, id)?.carry);
        let limit = MAX_UNFINISHED_BYTES >> 20;
        let reason = format!("it is the longest of the senders' unfinished lines, which together passed {limit} MiB");
        self.drop_unfinished(id, &mut decoded.read, &reason, "check that the senders end their lines")?;
        self.deliver(received, decoded).map(Some)
    }

    /// Makes a bad row of the unfinished record that `read` ends with, and has the rest of its line skipped.
    pub(super) fn drop_unfinished(
        &mut self,
        id: InputId,
        read: &mut BlockRows,
        reason: &str,
        help: &'static str,
    ) -> Result<()> {
        let input = input_of(&mut self.inputs, id)?;
        let record = std::mem::take(&mut read.rest);
        read.bad.push(bad_row(&input.name, read.lines, reason, excerpt_of(&record), help));
        read.lines += count_lines(&record) as u64;
        read.layout.get_or_insert_with(|| self.reader.decoder.usual_layout());
        input.skipping = whole_lines(&record) < record.len();
        input.follows_return = record.ends_with(b"\r");
        Ok(())
    }
}
