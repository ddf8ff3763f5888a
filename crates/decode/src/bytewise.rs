//! Indexes a block a byte at a time, where it has more than doubled quotes: escapes, comments, another quote
//! character, or runs of whitespace between cells. Plain CSV never comes here.

use crate::{Index, Syntax};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    LineStart,
    CellStart,
    Unquoted,
    Quoted,
    AfterQuote,
    /// In whitespace after a cell, which began at this position. It separates cells only if another follows.
    Gap(usize),
    Comment,
}

impl Index {
    /// Builds the same index as the SIMD scan does, for any `syntax`.
    pub(crate) fn scan_bytewise(&mut self, block: &[u8], syntax: Syntax) {
        self.stops.clear();
        self.stops.push(u32::MAX);
        self.ends.clear();
        self.after_quote.clear();
        self.quoted_breaks = 0;
        self.doubled_quotes = false;
        self.padded_quotes = false;
        self.ascii = block.is_ascii();

        let mut state = State::LineStart;
        let mut at = 0;
        while at < block.len() {
            let byte = block[at];
            let next = block.get(at + 1).copied();
            // A CR that ends the block may yet be followed by LF, so it ends nothing.
            let is_line_end = byte == b'\n' || (byte == b'\r' && next.is_some_and(|next| next != b'\n'));
            if syntax.is_escape_pair(byte, next, state == State::Quoted) && state != State::Comment {
                if state != State::Quoted {
                    self.end_gap(state);
                    state = State::Unquoted;
                }
                at += 1;
            } else if state == State::Quoted {
                self.quoted_breaks += usize::from(is_line_end);
                if byte == syntax.quote {
                    state = State::AfterQuote;
                }
            } else if is_line_end {
                self.ends.push(self.stops.len() as u32);
                self.stops.push(at as u32);
                state = State::LineStart;
            } else if state != State::Comment && byte != b'\r' {
                state = self.step_outside_quotes(state, byte, at, syntax);
            }
            at += 1;
        }
        self.stop_count = self.stops.len();
        self.record_count = self.ends.len();
    }

    fn step_outside_quotes(&mut self, state: State, byte: u8, at: usize, syntax: Syntax) -> State {
        if state == State::LineStart && syntax.comment == Some(byte) {
            return State::Comment;
        }
        if syntax.splits_at_whitespace && (byte == b' ' || byte == b'\t') {
            return match state {
                State::Unquoted | State::AfterQuote => State::Gap(at),
                other => other,
            };
        }
        if byte == syntax.delimiter {
            self.stops.push(at as u32);
            return State::CellStart;
        }
        self.end_gap(state);
        match state {
            State::Unquoted => State::Unquoted,
            State::AfterQuote if byte == b' ' => State::AfterQuote,
            State::AfterQuote => {
                self.after_quote.push(at as u32);
                State::Unquoted
            }
            _ if syntax.quoted && byte == syntax.quote => State::Quoted,
            _ if byte == b' ' => State::CellStart,
            _ => State::Unquoted,
        }
    }

    /// A cell starts, so whitespace before it has turned out to be a delimiter.
    fn end_gap(&mut self, state: State) {
        if let State::Gap(start) = state {
            self.stops.push(start as u32);
        }
    }
}
