//! The directory of a table, on a disk or in an object store: the few things that both are asked for.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use object_store::PutMode;

use super::lake::{self, LoggedTable};
use crate::connectors::file::listing::is_left_out;
use crate::connectors::file::listing::list_visible;
use crate::connectors::remote::Store;
use crate::connectors::source::FileEntry;
use crate::disk::{none_if_missing, sync_directory};
use crate::formats::is_own_part;

/// The longest name of a file or a directory. Stores that keep their objects on a disk have this limit too.
pub const MAX_NAME_BYTES: usize = 255;

const MAX_PATH_BYTES: usize = if cfg!(target_os = "linux") { 4095 } else { 1023 };
const MAX_KEY_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub enum TableDirectory<'a> {
    Disk(&'a Path),
    Store(&'a Store),
}

/// A file of a table.
pub struct TableFile {
    /// Its path from the table's directory.
    pub name: PathBuf,
    pub entry: FileEntry,
}

/// A path from the table's directory, as the key of an object.
pub fn key(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

impl std::fmt::Display for TableDirectory<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Disk(root) => write!(f, "{}", root.display()),
            Self::Store(store) => write!(f, "{store}/"),
        }
    }
}

impl TableDirectory<'_> {
    /// The files that are not hidden, by name.
    pub fn files(self) -> io::Result<Vec<TableFile>> {
        let (files, _) = self.list()?;
        Ok(files)
    }

    /// The files, for a writer. It fails where another program keeps a log that says which files count.
    pub fn files_to_add_to(self) -> io::Result<Vec<TableFile>> {
        let (files, mut logged) = self.list()?;
        if let (None, Self::Store(store)) = (&logged, self) {
            logged = lake::above(store)?;
        }
        match logged {
            Some(table) => Err(io::Error::other(table.refusal("write"))),
            None => Ok(files),
        }
    }

    /// The files, and the first table among them that has such a log.
    fn list(self) -> io::Result<(Vec<TableFile>, Option<LoggedTable>)> {
        let mut files = Vec::new();
        let logged = match self {
            Self::Disk(root) => {
                let listed = if root.is_dir() {
                    list_visible(&root.to_string_lossy()).map_err(io::Error::other)?
                } else {
                    Vec::new()
                };
                let logged = lake::in_directory(root, &listed).pop_first();
                for entry in listed {
                    let name = entry.path.strip_prefix(root).unwrap_or(&entry.path).to_owned();
                    files.push(TableFile { name, entry });
                }
                logged
            }
            Self::Store(store) => {
                let listed = store.list("")?;
                let logged = lake::in_listing(store, &listed).pop_first();
                for object in listed {
                    let name = PathBuf::from(store.key_of(&object));
                    // Someone else's empty object may stand for a folder.
                    if !is_left_out(&key(&name)) && (object.size > 0 || is_own_part(&name)) {
                        files.push(TableFile { name, entry: FileEntry::of_object(object) });
                    }
                }
                files.sort_by(|a, b| a.name.cmp(&b.name));
                logged
            }
        };
        Ok((files, logged))
    }

    /// The files that `job` wrote.
    pub fn files_of(self, job: &str) -> io::Result<Vec<PathBuf>> {
        let names = self.files()?.into_iter().map(|file| file.name);
        Ok(names.filter(|name| name.file_name().is_some_and(|name| name.to_string_lossy().starts_with(job))).collect())
    }

    /// The names of what `directory` holds, hidden or not.
    pub fn names_in(self, directory: &Path) -> io::Result<Vec<String>> {
        match self {
            Self::Disk(root) => {
                let entries = none_if_missing(root.join(directory).read_dir())?.into_iter().flatten();
                entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
            }
            Self::Store(store) => {
                let prefix = format!("{}/", key(directory));
                let listed = store.list(&prefix)?;
                Ok(listed
                    .iter()
                    .filter_map(|object| store.key_of(object).strip_prefix(&prefix))
                    .map(str::to_owned)
                    .collect())
            }
        }
    }

    /// The size of a file. `None` if there is no such file.
    pub fn size(self, name: &Path) -> io::Result<Option<u64>> {
        match self {
            Self::Disk(root) => Ok(none_if_missing(root.join(name).metadata())?.map(|metadata| metadata.len())),
            Self::Store(store) => Ok(store.find(&key(name))?.map(|object| object.size)),
        }
    }

    pub fn open(self, name: &Path) -> io::Result<Option<File>> {
        match self {
            Self::Disk(root) => none_if_missing(File::open(root.join(name))),
            Self::Store(store) => store.download(&key(name)),
        }
    }

    /// Makes empty files with these `names` in `directory`, durably.
    pub fn create_empty(self, directory: &Path, names: &[String]) -> io::Result<()> {
        for name in names {
            match self {
                Self::Disk(root) => _ = File::create(root.join(directory).join(name))?,
                Self::Store(store) => store.put(&key(&directory.join(name)), Vec::new(), PutMode::Overwrite)?,
            }
        }
        if let Self::Disk(root) = self
            && !names.is_empty()
        {
            sync_directory(&root.join(directory))?;
        }
        Ok(())
    }

    /// Removes the files with these `names` from `directory`, if they are there.
    pub fn remove(self, directory: &Path, names: impl IntoIterator<Item = String>) -> io::Result<()> {
        let mut paths = names.into_iter().map(|name| directory.join(name));
        match self {
            Self::Disk(root) => paths.try_for_each(|path| none_if_missing(fs::remove_file(root.join(path))).map(drop)),
            Self::Store(store) => store.remove(paths.map(|path| key(&path))),
        }
    }

    /// About how many bytes can be written for what one more file costs. An object takes three requests to commit.
    pub fn file_cost_bytes(self) -> u64 {
        match self {
            Self::Disk(_) => 64 << 10,
            Self::Store(_) => 1 << 20,
        }
    }

    /// How long a path from here may be.
    pub fn max_path_bytes(self) -> usize {
        match self {
            Self::Disk(root) => MAX_PATH_BYTES.saturating_sub(root.as_os_str().len() + 1),
            Self::Store(store) => max_key_bytes_below(&store.key),
        }
    }

    /// Whether a file can have this `name`.
    pub fn can_hold(self, name: &Path) -> bool {
        name.as_os_str().len() <= self.max_path_bytes() && name.iter().all(|part| part.len() <= MAX_NAME_BYTES)
    }
}

/// How long the key of an object may be, after `prefix` and a `/`.
pub fn max_key_bytes_below(prefix: &str) -> usize {
    MAX_KEY_BYTES.saturating_sub(prefix.len() + 1)
}
