//! The files that a path, a directory or a glob stands for.

use std::io;
use std::path::{Component, Path, PathBuf};

use super::FileEntry;
use crate::disk::unless_absent;
use crate::{Error, Result};

/// The files of `pattern` that exist now, by name.
pub fn list_present(pattern: &str) -> Result<Vec<FileEntry>> {
    let mut files = Vec::new();
    let unreadable = |error| Error::io(format_args!("list {pattern}"), error);
    if is_glob(pattern) {
        let matches =
            glob::glob(pattern).map_err(|error| Error::new(format!("`{pattern}`: {error}")).at_word(pattern))?;
        // Matches come without a leading `./`.
        let root: PathBuf = fixed_part(pattern).components().filter(|part| *part != Component::CurDir).collect();
        for path in matches {
            let path = path.map_err(|error| unreadable(error.into()))?;
            let matched = path.strip_prefix(&root).unwrap_or(&path);
            if !matched.iter().any(|part| is_left_out(&part.to_string_lossy())) {
                walk(path, &mut files).map_err(unreadable)?;
            }
        }
    } else {
        walk(pattern.into(), &mut files).map_err(unreadable)?;
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    files.dedup_by(|a, b| a.path == b.path);
    Ok(files)
}

pub fn is_glob(pattern: &str) -> bool {
    pattern.contains(['*', '?', '[']) && !Path::new(pattern).exists()
}

/// The leading directories of `pattern` that have no wildcard.
pub fn fixed_part(pattern: &str) -> PathBuf {
    Path::new(pattern).iter().take_while(|part| !part.to_string_lossy().contains(['*', '?', '['])).collect()
}

/// Whether a name marks a file that is hidden, or still being written.
pub fn is_left_out(name: &str) -> bool {
    (name.starts_with(['.', '_']) && name != "." && name != "..") || name.ends_with(".tmp") || name.ends_with(".part")
}

fn walk(path: PathBuf, files: &mut Vec<FileEntry>) -> io::Result<()> {
    let Some(metadata) = unless_absent(path.metadata())? else { return Ok(()) };
    if !metadata.is_dir() {
        files.push(FileEntry::new(path, &metadata));
        return Ok(());
    }
    for entry in path.read_dir()? {
        let entry = entry?;
        if !is_left_out(&entry.file_name().to_string_lossy()) {
            walk(entry.path(), files)?;
        }
    }
    Ok(())
}

/// Ends the name of a file whose rows a job may still replace.
pub const REPLACEABLE: &str = "-open";

/// Whether `path` has the name of a file that weir wrote into a directory.
pub fn is_own_part(path: &Path) -> bool {
    let id = path.file_name().and_then(|name| name.to_str()?.strip_prefix("weir-")?.split_once('-'));
    id.is_some_and(|(id, _)| id.len() == 22 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Whether it is such a file, which a stream must leave alone.
pub fn is_replaceable_part(path: &Path) -> bool {
    is_own_part(path) && path.file_prefix().is_some_and(|name| name.to_string_lossy().ends_with(REPLACEABLE))
}
