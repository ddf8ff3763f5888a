//! The files that a path, a directory or a glob stands for.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::sink::lake;
use super::sink::lake::{SPARK_LOG, TableFormat};
use crate::connectors::source::FileEntry;
use crate::disk::none_if_missing;
use crate::formats::is_own_part;
use crate::{Error, Result};

/// The ends of the names that files have while they are written. Hadoop adds the last two, the very last for a folder.
const UNFINISHED: [&str; 4] = [".tmp", ".part", "._COPYING_", "_$folder$"];

/// The files of `pattern` that hold its rows now, by name.
pub fn list_present(pattern: &str) -> Result<Vec<FileEntry>> {
    let mut files = list_visible(pattern)?;
    let root = match Path::new(pattern) {
        _ if is_glob(pattern) => root_of_matches(pattern),
        directory if directory.is_dir() => directory.to_owned(),
        _ => return Ok(files),
    };
    for table in lake::in_directory(&root, &files) {
        if table.format != TableFormat::SparkStream {
            return Err(table.refusal("read"));
        }
        let log = Path::new(&table.directory).join(SPARK_LOG);
        let failed = |error| Error::io(format_args!("read {}", log.display()), error);
        let entries = log.read_dir().map_err(failed)?.flatten();
        let names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
        let committed = lake::committed_by_spark(names.iter().map(String::as_str), |name| fs::read(log.join(name)));
        lake::keep_committed(&mut files, &table.directory, &committed.map_err(failed)?);
    }
    Ok(files)
}

/// The files of `pattern` that are not hidden, by name, whatever a log says of them.
pub fn list_visible(pattern: &str) -> Result<Vec<FileEntry>> {
    let unreadable = |error| Error::io(format_args!("list {pattern}"), error);
    let mut walk = Walk::default();
    if is_glob(pattern) {
        let matches =
            glob::glob(pattern).map_err(|error| Error::new(format!("`{pattern}`: {error}")).at_word(pattern))?;
        let root = root_of_matches(pattern);
        for path in matches {
            let path = path.map_err(|error| unreadable(error.into()))?;
            let matched = path.strip_prefix(&root).unwrap_or(&path).to_string_lossy();
            let is_hidden = is_left_out(&matched) && (is_left_out(&format!("{matched}/")) || !path.is_dir());
            if !is_hidden {
                let is_link = path.is_symlink();
                walk.meet(path, is_link).map_err(unreadable)?;
            }
        }
    } else {
        match none_if_missing(fs::metadata(pattern)).map_err(unreadable)? {
            Some(metadata) if metadata.is_dir() => walk.add(pattern.into(), &metadata).map_err(unreadable)?,
            // Named by itself, a pipe or a device is read too.
            metadata => return Ok(metadata.iter().map(|it| FileEntry::new(pattern.into(), it)).collect()),
        }
    }
    walk.finish().map_err(unreadable)
}

pub fn is_glob(pattern: &str) -> bool {
    pattern.contains(['*', '?', '[']) && !Path::new(pattern).exists()
}

/// The leading directories of `pattern` that have no wildcard.
pub fn fixed_part(pattern: &str) -> PathBuf {
    Path::new(pattern).iter().take_while(|part| !part.to_string_lossy().contains(['*', '?', '['])).collect()
}

/// The [`fixed_part`] of `pattern` as the matching paths spell it, which is without a leading `./`.
fn root_of_matches(pattern: &str) -> PathBuf {
    fixed_part(pattern).components().filter(|part| *part != Component::CurDir).collect()
}

/// Whether the file at `path`, from the directory that is listed, is hidden or still being written.
pub fn is_left_out(path: &str) -> bool {
    let (directories, name) = path.rsplit_once('/').unwrap_or(("", path));
    has_hidden_name(name) || directories.split('/').any(|it| has_hidden_name(it) && !is_partition(it))
}

fn has_hidden_name(name: &str) -> bool {
    let is_hidden = name.starts_with(['.', '_']) && name != "." && name != "..";
    is_hidden || UNFINISHED.iter().any(|ending| name.ends_with(ending))
}

/// A partition's column may start with `_`, and its value may end in anything.
fn is_partition(directory: &str) -> bool {
    directory.contains('=') && !directory.starts_with('.') && !directory.starts_with("_weir-")
}

/// Gathers regular files, each once however many names it has.
#[derive(Default)]
struct Walk {
    files: Vec<FileEntry>,
    /// The device and the inode of each directory that was entered.
    entered: HashSet<(u64, u64)>,
    /// Symbolic links are followed last, so that a file or a directory goes by its own name where it can.
    links: Vec<PathBuf>,
}

impl Walk {
    fn meet(&mut self, path: PathBuf, is_link: bool) -> io::Result<()> {
        if is_link {
            self.links.push(path);
            return Ok(());
        }
        match path.metadata() {
            Err(error) if error.raw_os_error() == Some(nix::libc::ELOOP) => Ok(()),
            found => none_if_missing(found)?.map_or(Ok(()), |metadata| self.add(path, &metadata)),
        }
    }

    fn add(&mut self, path: PathBuf, metadata: &Metadata) -> io::Result<()> {
        if metadata.is_file() {
            self.files.push(FileEntry::new(path, metadata));
        } else if metadata.is_dir() && self.entered.insert((metadata.dev(), metadata.ino())) {
            for entry in none_if_missing(path.read_dir())?.into_iter().flatten() {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                if !has_hidden_name(&name) || (is_partition(&name) && entry.path().is_dir()) {
                    self.meet(entry.path(), entry.file_type().is_ok_and(|it| it.is_symlink()))?;
                }
            }
        }
        Ok(())
    }

    fn finish(mut self) -> io::Result<Vec<FileEntry>> {
        self.files.sort_by(|a, b| a.path.cmp(&b.path));
        while !self.links.is_empty() {
            let mut links = std::mem::take(&mut self.links);
            links.sort();
            links.into_iter().try_for_each(|link| self.meet(link, false))?;
        }
        let mut seen = HashSet::new();
        self.files.retain(|file| seen.insert(file.identity));
        self.files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(self.files)
    }
}

/// Ends the name of a file whose rows a job may still replace.
pub const REPLACEABLE: &str = "-open";

/// Whether `path` is a file that weir wrote and may replace, which a stream must leave alone.
pub fn is_replaceable_part(path: &Path) -> bool {
    is_own_part(path) && path.file_prefix().is_some_and(|name| name.to_string_lossy().ends_with(REPLACEABLE))
}
