//! A chunk whose turn it is: its guess is accepted or done again, and its input moves on.

use std::time::Instant;

use weir_decode::MAX_RECORD_BYTES;

use super::{Intake, Received, Work, input_of, whole_lines};
use crate::connectors::source::{Chunk, Ending, InputId};
use crate::ingest::block_reader::{BlockContext, BlockRows};
use crate::ingest::chunk_decoder::{Decoded, bad_row, unreadable};
use crate::ingest::input_state::Input;
use crate::ingest::output::{ChunkRows, IntakeItem};
use crate::{Error, Result};

impl<W: Work> Intake<W> {
    /// Reads what an input has left unfinished at its end. If it was cut off, half a line is no row.
    pub(super) fn read_last_record(
        &mut self,
        id: InputId,
        ending: Ending,
        arrived: i64,
    ) -> Result<IntakeItem<W::Output>> {
        let mut record = std::mem::take(&mut input_of(&mut self.inputs, id)?.carry);
        let whole = if ending == Ending::CutOff { whole_lines(&record) } else { record.len() };
        let half_line = record.split_off(whole);
        if record.last().is_some_and(|&last| last != b'\n') {
            record.push(b'\n');
        }
        let mut received = self.synthetic_chunk(id, record, arrived)?;
        received.context.last = true;
        let mut decoded = self.decode_in_turn(&received)?;
        if !half_line.trim_ascii().is_empty() {
            let reason = "the input was cut off in the middle of it";
            let name = &received.context.input;
            decoded.read.bad.push(bad_row(name, decoded.read.lines, reason, &half_line, "send whole lines"));
        }
        self.deliver(received, decoded)
    }

    /// A chunk of `bytes` that the input `id` gave earlier.
    pub(super) fn synthetic_chunk(&mut self, id: InputId, bytes: Vec<u8>, arrived: i64) -> Result<Received> {
        let input = input_of(&mut self.inputs, id)?;
        let context = BlockContext { input: input.name.clone(), layout: input.layout.clone(), arrived, last: false };
        Ok(Received {
            input: id,
            chunk: Chunk::Bytes(bytes.into()),
            position: None,
            context,
            at: Instant::now(),
            bytes: 0,
        })
    }

    /// Gives the rows of a chunk whose turn it is: those of the `guess`, if that was right.
    pub(super) fn confirm(
        &mut self,
        mut received: Received,
        guess: Option<Decoded<W::Output>>,
    ) -> Result<IntakeItem<W::Output>> {
        if received.chunk.delete_count() > 0 && !self.takes_deletes {
            let location = &self.reader.plan.table.options.location;
            return Err(Error::new(format!(
                "the connector of {location} has sent deletes where only rows can be read"
            ))
            .with_help("only the stream of a table whose payload is `Changes` may send them, and no scan"));
        }
        let input = input_of(&mut self.inputs, received.input)?;
        if let Some(position) = &mut input.position {
            position.fingerprint.add(&received.chunk).map_err(|error| position.entry.unreadable(error))?;
        }
        if let Chunk::Messages(_, framing) = &received.chunk
            && let Some(name) = &framing.restarted_as
        {
            *input = Input::new(name.clone());
        }
        if let Some(position) = received.position.take() {
            input.source_position = position;
        }
        let is_text = received.chunk.is_text();
        let is_guessed_rightly = !is_text || input.confirms(received.context.layout.as_ref());
        let was_given_up = guess.is_none();
        let decoded = match guess {
            Some(guess) if is_guessed_rightly => guess,
            _ if !is_text => self.decode_in_turn(&received)?,
            _ if matches!(received.chunk, Chunk::Messages(..)) => {
                received.context.layout = input.layout.clone();
                self.decode_in_turn(&received)?
            }
            _ => {
                let skips_hole = self.reader.plan.table.options.format.syntax.delimiter != 0;
                let join = |bytes: &[u8]| (input.is_only_extended_by(bytes), input.join(bytes, skips_hole));
                let joined = received.chunk.with_bytes(join);
                let (is_unfinished, joined) = joined.map_err(|error| unreadable(&input.name, error))?;
                received.context.layout = input.layout.clone();
                if is_unfinished && joined.len() <= MAX_RECORD_BYTES {
                    let mut decoded = self.decoder.nothing(&received.context)?;
                    decoded.read.rest = joined;
                    decoded
                } else if was_given_up {
                    return self.read_slice(received, joined);
                } else {
                    received.chunk = Chunk::Bytes(joined.into());
                    self.decode_in_turn(&received)?
                }
            }
        };
        self.deliver(received, decoded)
    }

    /// Decodes a chunk that is known to begin at a record.
    pub(super) fn decode_in_turn(&mut self, received: &Received) -> Result<Decoded<W::Output>> {
        let Received { input: id, chunk, context, .. } = received;
        if let Some(reason) = &input_of(&mut self.inputs, *id)?.refusal {
            return self.decoder.refuse(chunk, context, reason);
        }
        let error = match self.decoder.decode(chunk, context)? {
            Ok(decoded) => return Ok(decoded),
            Err(error) if self.goes_on_without(*id) => error,
            Err(error) => return Err(error),
        };
        // Without its header, no later line of the input can be read either.
        if context.layout.is_none() && chunk.is_text() {
            input_of(&mut self.inputs, *id)?.refusal = Some(error.message().to_owned());
        }
        self.decoder.refuse(chunk, context, error.message())
    }

    /// Moves the input on past a chunk, and gives its rows.
    pub(super) fn deliver(&mut self, received: Received, decoded: Decoded<W::Output>) -> Result<IntakeItem<W::Output>> {
        let Received { input: id, chunk, context, at, bytes, .. } = received;
        let Decoded { mut read, output } = decoded;
        if read.rest.len() > MAX_RECORD_BYTES {
            let mut reason = String::new();
            let help = self.reader.decoder.explain(&weir_decode::Fault::TooLong, &mut reason);
            self.drop_unfinished(id, &mut read, &reason, help)?;
        }
        if self.is_quiet {
            self.held_notices.append(&mut read.notices);
        }
        for notice in &read.notices {
            tracing::info!("{notice}");
        }
        let input = input_of(&mut self.inputs, id)?;
        if let Some(layout) = &read.layout {
            self.last_layout = layout.clone();
            if self.has_checkpoint && input.layout.is_none() && chunk.is_text() {
                let start = read.start.as_deref();
                let kept =
                    chunk.with_bytes(|bytes| input.keep_start(start.unwrap_or(bytes), layout, &self.reader.decoder));
                kept.map_err(|error| unreadable(&input.name, error))?;
            }
        }
        let first_line = input.line;
        for bad in &mut read.bad {
            bad.reject.line = bad.reject.line.map(|line| first_line + line);
            bad.reject.is_provisional = self.is_finishing;
        }
        let BlockRows { batch, spans, bad, bad_values, schema_drift, rest, layout, lines, skipped, .. } = read;
        self.rows += spans.len() as u64;
        input.count += (spans.len() + bad.len()) as u64;
        input.carry = rest;
        input.layout = layout;
        input.line += lines;
        let count = input.count;
        self.watch_unfinished(id, lines > 0, bytes > 0, context.arrived);
        Ok(IntakeItem::Rows(Box::new(ChunkRows {
            input: id,
            name: context.input.clone(),
            batch,
            output,
            bad,
            bad_values,
            skipped,
            schema_drift,
            bytes,
            count,
            received: at,
            chunk,
            context,
            spans,
            first_line,
        })))
    }
}
