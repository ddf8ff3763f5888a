//! JSON that is one array, or objects of several lines each, as an object to a line.

use std::io::{self, BufRead, Read};

/// Whether JSON is anything but an object to a line. `None` until its `start` shows that.
pub fn is_document(start: &[u8]) -> Option<bool> {
    let (&first, rest) =
        start[start.iter().take_while(|byte| !byte.is_ascii()).count()..].trim_ascii_start().split_first()?;
    let second = rest.iter().position(|byte| !byte.is_ascii_whitespace())?;
    Some(match (first, rest[second]) {
        (b'[', b'{' | b']') => true,
        (b'{', b'"') => rest[..second].contains(&b'\n'),
        _ => false,
    })
}

/// Puts each object of a JSON document on a line, which is the line it started on where that is free.
pub struct Lines<R> {
    document: R,
    ready: io::Cursor<Vec<u8>>,
    depth: usize,
    is_in_array: bool,
    is_in_string: bool,
    is_escaped: bool,
    /// Whether a line has been begun, and how many line ends the document is ahead by.
    is_begun: bool,
    owed_lines: i64,
}

impl<R: BufRead> Lines<R> {
    pub fn new(document: R) -> Self {
        Self {
            document,
            ready: io::Cursor::default(),
            depth: 0,
            is_in_array: false,
            is_in_string: false,
            is_escaped: false,
            is_begun: false,
            owed_lines: 0,
        }
    }

    fn take(&mut self, byte: u8, out: &mut Vec<u8>) {
        let is_line_end = byte == b'\n' || byte == b'\r';
        self.owed_lines += i64::from(byte == b'\n');
        match byte {
            // No string holds a line end, so one that has lost its closing quote ends there.
            _ if self.is_in_string => {
                self.is_in_string = !is_line_end && (self.is_escaped || byte != b'"');
                self.is_escaped = !self.is_escaped && byte == b'\\';
            }
            b'[' if self.depth == 0 && !self.is_in_array => return self.is_in_array = true,
            b']' | b',' if self.depth == 0 => {
                self.is_in_array &= byte == b',';
                return self.end_line(out);
            }
            _ if !self.is_begun && (byte.is_ascii_whitespace() || !byte.is_ascii()) => return,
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
        if !std::mem::replace(&mut self.is_begun, true) && self.owed_lines > 0 {
            out.resize(out.len() + std::mem::take(&mut self.owed_lines) as usize, b'\n');
        }
        out.push(if is_line_end { b' ' } else { byte });
        if byte == b'}' && self.depth == 0 && !self.is_in_string {
            self.end_line(out);
        }
    }

    fn end_line(&mut self, out: &mut Vec<u8>) {
        if std::mem::take(&mut self.is_begun) {
            out.push(b'\n');
            self.owed_lines -= 1;
        }
    }
}

impl<R: BufRead> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.ready.fill_buf()?.is_empty() {
            let (bytes, mut out) = (self.document.fill_buf()?.to_vec(), Vec::with_capacity(64 << 10));
            if bytes.is_empty() {
                return if self.is_in_array { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(0) };
            }
            bytes.iter().for_each(|&byte| self.take(byte, &mut out));
            self.document.consume(bytes.len());
            self.ready = io::Cursor::new(out);
        }
        self.ready.read(buffer)
    }
}
