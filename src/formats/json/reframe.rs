//! JSON that is one array, or objects of several lines each, as an object to a line.

use std::io::{self, BufRead, BufReader, Read};

use crate::formats::lines::coding::Reframer;

const BUFFER_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub struct JsonReframer;

impl Reframer for JsonReframer {
    fn is_needed(&self, start: &[u8]) -> Option<bool> {
        let byte_order_mark = start.iter().take_while(|byte| !byte.is_ascii()).count();
        let (&first, rest) = start[byte_order_mark..].trim_ascii_start().split_first()?;
        let second = rest.iter().position(|byte| !byte.is_ascii_whitespace())?;
        Some(match (first, rest[second]) {
            (b'[', b'{' | b']') => true,
            (b'{', b'"') => rest[..second].contains(&b'\n'),
            _ => false,
        })
    }

    fn reframe(&self, text: Box<dyn Read>) -> Box<dyn Read> {
        Box::new(ObjectLines {
            document: BufReader::with_capacity(BUFFER_BYTES, text),
            state: State::default(),
            ready: io::Cursor::default(),
        })
    }

    fn flatten(&self, record: &mut [u8]) {
        let mut is_in_string = false;
        let mut is_escaped = false;
        for byte in record {
            match *byte {
                b'"' if !is_escaped => is_in_string = !is_in_string,
                b'\r' | b'\n' if !is_in_string => *byte = b' ',
                _ => {}
            }
            is_escaped = is_in_string && !is_escaped && *byte == b'\\';
        }
    }
}

/// Puts each object of a JSON document on a line, which is the line that it started on where that is free.
struct ObjectLines {
    document: BufReader<Box<dyn Read>>,
    state: State,
    /// Output that has not been read yet.
    ready: io::Cursor<Vec<u8>>,
}

/// Where in the document the next byte is.
#[derive(Default)]
struct State {
    /// How many objects and arrays are open, apart from the document's own array.
    depth: usize,
    is_in_array: bool,
    is_in_string: bool,
    is_escaped: bool,
    /// Whether the current line of the output has any text.
    is_line_open: bool,
    /// How many more line ends the document has had than the output.
    lines_behind: i64,
}

impl State {
    fn take(&mut self, byte: u8, out: &mut Vec<u8>) {
        let is_line_end = byte == b'\n' || byte == b'\r';
        self.lines_behind += i64::from(byte == b'\n');
        match byte {
            // No string holds a line end, so one that has lost its closing quote ends there.
            _ if self.is_in_string => {
                self.is_in_string = !is_line_end && (self.is_escaped || byte != b'"');
                self.is_escaped = !self.is_escaped && byte == b'\\';
            }
            b'[' if self.depth == 0 && !self.is_in_array => {
                self.is_in_array = true;
                return;
            }
            b']' | b',' if self.depth == 0 => {
                self.is_in_array &= byte == b',';
                self.end_line(out);
                return;
            }
            _ if !self.is_line_open && (byte.is_ascii_whitespace() || !byte.is_ascii()) => return,
            b'"' => self.is_in_string = true,
            b'[' | b'{' => {
                if self.depth == 0 {
                    self.end_line(out);
                }
                self.depth += 1;
            }
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        if !self.is_line_open && self.lines_behind > 0 {
            out.resize(out.len() + self.lines_behind as usize, b'\n');
            self.lines_behind = 0;
        }
        self.is_line_open = true;
        out.push(if is_line_end { b' ' } else { byte });
        if byte == b'}' && self.depth == 0 && !self.is_in_string {
            self.end_line(out);
        }
    }

    fn end_line(&mut self, out: &mut Vec<u8>) {
        if self.is_line_open {
            self.is_line_open = false;
            out.push(b'\n');
            self.lines_behind -= 1;
        }
    }
}

impl Read for ObjectLines {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.ready.fill_buf()?.is_empty() {
            let bytes = self.document.fill_buf()?;
            if bytes.is_empty() {
                return if self.state.is_in_array { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(0) };
            }
            let mut out = Vec::with_capacity(BUFFER_BYTES);
            for &byte in bytes {
                self.state.take(byte, &mut out);
            }
            let used = bytes.len();
            self.document.consume(used);
            self.ready = io::Cursor::new(out);
        }
        self.ready.read(buffer)
    }
}
