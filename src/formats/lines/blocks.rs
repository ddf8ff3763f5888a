//! Reading text from its start, a block at a time.

use std::io::{self, Read};

use weir_decode::{MAX_RECORD_BYTES, line_at};

/// How much is read at once when a file is read a second time, to answer a question that one block has raised.
pub const REREAD_BLOCK_BYTES: usize = 128 << 10;

/// Where text goes on after its byte-order mark and `skip` lines. `None` until it has that many.
pub fn after_skipped_lines(bytes: &[u8], skip: usize) -> Option<usize> {
    let after_mark = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut start = bytes.len() - after_mark.len();
    for _ in 0..skip {
        let (_, next) = line_at(bytes, start)?;
        start = next;
    }
    Some(start)
}

/// Hands `take` blocks of `text` of about `size` bytes, and whether each is the last, which ends in a line end.
/// `take` returns how many bytes it used, or `None` to stop.
///
/// Returns whether the end of the text was reached.
pub fn in_blocks(
    mut text: impl Read,
    size: usize,
    mut take: impl FnMut(&[u8], bool) -> Option<usize>,
) -> io::Result<bool> {
    let mut block = Vec::new();
    while block.len() <= MAX_RECORD_BYTES {
        let wanted = size.max(block.len());
        block.reserve(wanted + 1);
        let is_last = text.by_ref().take(wanted as u64).read_to_end(&mut block)? < wanted;
        if is_last {
            block.push(b'\n');
        }
        match take(&block, is_last) {
            Some(used) if !is_last => drop(block.drain(..used)),
            _ => return Ok(is_last),
        }
    }
    Ok(false)
}
