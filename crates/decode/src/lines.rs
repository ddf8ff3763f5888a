//! Lines, which end in LF, CRLF or a lone CR.

/// The number of line ends in `bytes`.
pub fn count_lines(bytes: &[u8]) -> usize {
    let lone_returns = memchr::memchr_iter(b'\r', bytes).filter(|&at| bytes.get(at + 1) != Some(&b'\n'));
    memchr::memchr_iter(b'\n', bytes).count() + lone_returns.count()
}

/// Where the line at `start` ends, and where the next begins. `None` until that is certain.
pub fn line_at(bytes: &[u8], start: usize) -> Option<(usize, usize)> {
    let end = start + memchr::memchr2(b'\n', b'\r', &bytes[start..])?;
    let crlf = bytes[end] == b'\r' && *bytes.get(end + 1)? == b'\n';
    Some((end, end + 1 + usize::from(crlf)))
}
