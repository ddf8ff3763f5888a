//! The limit on the rejects on disk: a full file is renamed, and only the newest renamed files stay.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::disk::{none_if_missing, parent};

/// At this size the file is renamed, with the time added to its name.
const MAX_FILE_BYTES: u64 = 64 << 20;

const MAX_ROTATED_FILES: usize = 3;

const TIME_FORMAT: &str = "%Y%m%dT%H%M%S%6f";

/// The name that the rejects file at `path` is to get, if it is full. A link, such as `/dev/stderr`, is never renamed.
pub fn rotated_name(path: &Path) -> Option<PathBuf> {
    let is_full = path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() >= MAX_FILE_BYTES);
    is_full.then(|| path.with_added_extension(chrono::Utc::now().format(TIME_FORMAT).to_string()))
}

/// Renames the rejects file at `path` to `rotated`, and removes the oldest of those that were renamed before.
pub fn rotate(path: &Path, rotated: &Path) -> io::Result<()> {
    none_if_missing(fs::rename(path, rotated))?;
    let is_rotation = |other: &PathBuf| {
        let time = other.extension().and_then(|it| it.to_str()).unwrap_or_default();
        other.file_stem() == path.file_name() && chrono::NaiveDateTime::parse_from_str(time, TIME_FORMAT).is_ok()
    };
    let mut rotations: Vec<_> = parent(path).read_dir()?.flatten().map(|it| it.path()).filter(is_rotation).collect();
    rotations.sort();
    for oldest in &rotations[..rotations.len().saturating_sub(MAX_ROTATED_FILES)] {
        none_if_missing(fs::remove_file(oldest))?;
        tracing::warn!("removed {}, since only {MAX_ROTATED_FILES} full files of rejects are kept", oldest.display());
    }
    Ok(())
}
