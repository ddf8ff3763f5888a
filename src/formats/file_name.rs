//! What the name of a file says about its content.

use std::path::Path;

use super::Compression;

/// How many hexadecimal digits identify the writer in the name of a file that weir wrote.
const WRITER_ID_DIGITS: usize = 22;

/// The extension of `path` in lower case, apart from that of its compression: `csv` for `a.CSV.gz`.
pub fn extension_of(path: &str) -> Option<String> {
    let path = path.to_lowercase();
    let uncompressed = path.strip_suffix(Compression::of(&path).extension())?;
    let (_, extension) = uncompressed.rsplit_once('.')?;
    Some(extension.to_owned())
}

/// Whether `path` has the name of a file that weir wrote into a directory.
pub fn is_own_part(path: &Path) -> bool {
    let id = path.file_name().and_then(|name| name.to_str()?.strip_prefix("weir-")?.split_once('-'));
    id.is_some_and(|(id, _)| id.len() == WRITER_ID_DIGITS && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
