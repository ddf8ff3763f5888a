//! Each message gives one row, or one bad row. The decoder sees only lines, so that is made sure of here.

use super::Work;
use crate::Result;
use crate::connectors::source::{Chunk, Framing};
use crate::ingest::block_reader::BlockContext;
use crate::ingest::chunk_decoder::{ChunkDecoder, Decoded, bad_row, unreadable};

/// Amends what was `decoded` of a `chunk` of messages with this `framing`.
pub fn account_for<W: Work>(
    decoder: &ChunkDecoder<W>,
    framing: &Framing,
    chunk: &Chunk,
    context: &BlockContext,
    mut decoded: Decoded<W::Output>,
) -> Result<Decoded<W::Output>> {
    let input = &context.input;
    let count = decoded.read.spans.len() + decoded.read.bad.len() + decoded.read.skipped as usize;
    if framing.is_one_message && count > 1 {
        let lines = decoded.read.lines;
        let reason = "it has a line break that is not within a quoted cell, so it would be several rows";
        let help = "send one row in each record, and quote a cell that has a line break";
        let bad = chunk.with_bytes(|bytes| bad_row(input, 0, reason, bytes.trim_ascii_end(), help));
        decoded = decoder.nothing(context)?;
        decoded.read.lines = lines;
        decoded.read.bad.push(bad.map_err(|error| unreadable(input, error))?);
    }
    let empty = framing.empty.iter().map(|it| bad_row(input, it.line, &it.reason, b"", "send a row in each record"));
    decoded.read.bad.extend(empty);
    Ok(decoded)
}
