//! The unused rows that a spreadsheet may export below a table, as bare delimiters.
//!
//! A program writes a row of NULLs in just that way. So such rows are left out only if they are all at the end of a
//! file that is otherwise as a spreadsheet saves it. If a block ends in one, the file is read again to tell.

use std::collections::HashMap;
use std::io::Read;

use parking_lot::Mutex;
use weir_decode::{Layout, Span};

use crate::formats::{Block, Decoder, Part};

/// For each input that has been looked through, whether it ends in unused rows.
pub type UnusedRowVerdicts = Mutex<HashMap<String, bool>>;

impl Decoder {
    /// Takes the unused rows of a sheet out of `block`, which was decoded from `bytes`.
    pub(super) fn drop_unused_rows(
        &self,
        bytes: &[u8],
        layout: &Layout,
        block: &mut Block,
        part: Part,
        is_start: bool,
    ) {
        if !self.format.may_guess() || part.is_own || layout.width < 2 {
            return;
        }
        let decoded = &mut block.decoded;
        let is_blank = |&byte: &u8| byte == layout.syntax.delimiter || byte == b' ';
        let is_bare = |row: &Span| row.of(bytes).iter().all(is_blank);
        let used = decoded.rows.iter().rposition(|row| !is_bare(row)).map_or(0, |last| last + 1);
        let Some(first) = decoded.rows.get(used) else { return };
        let has_returns =
            bytes[..first.start as usize].ends_with(b"\r\n") || bytes[first.end as usize..].starts_with(b"\r\n");
        // A last line with no line end comes as a block of its own.
        let may_have_returns = has_returns || (part.is_last && first.start == 0);
        if !may_have_returns || !self.has_unused_rows(part.input, is_start.then_some(bytes)) {
            return;
        }
        decoded.skipped += decoded.rows.len() - used;
        decoded.rows.truncate(used);
        for column in &mut decoded.columns {
            *column = column.slice(0, used);
        }
        if used > 0 {
            block.notices.push(format!("{}: left out the rows of bare delimiters at its end", part.input));
        }
    }

    /// Whether the input `name` ends in unused rows. A socket or pipe cannot be read again, so its `start` must tell.
    fn has_unused_rows(&self, name: &str, start: Option<&[u8]>) -> bool {
        let known = self.unused_rows.lock().get(name).copied();
        if let Some(verdict) = known {
            return verdict;
        }
        let verdict = match self.reopen(name) {
            Some(text) => self.ends_in_unused_rows(text),
            None => return start.is_some_and(|text| self.ends_in_unused_rows(text)),
        };
        // A stream's file may yet gain rows below them.
        if !verdict || !self.format.is_stream {
            self.unused_rows.lock().insert(name.to_owned(), verdict);
        }
        verdict
    }

    fn ends_in_unused_rows(&self, text: impl Read) -> bool {
        let mut count = 0;
        let mut verdict = false;
        let scanned = self.scan_as_text(text, |preamble, bytes, _, decoded| {
            verdict = false;
            let Some(min_rows) = preamble.min_unused_rows else { return false };
            let last_records = decoded.rows.last().into_iter().chain(decoded.bad.last().map(|bad| &bad.span));
            let used_end = last_records.map(|span| span.end as usize).max();
            let lines = bytes[used_end.unwrap_or(0)..decoded.consumed].split(|&byte| byte == b'\n');
            let at_end = lines.filter(|line| line.contains(&preamble.syntax.delimiter)).count();
            let are_among_rows = decoded.skipped > at_end || (count > 0 && used_end.is_some());
            count += at_end;
            verdict = !are_among_rows && count >= min_rows;
            !are_among_rows
        });
        verdict && scanned.is_some()
    }
}
