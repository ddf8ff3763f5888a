//! Directories whose rows are not simply those of their files, because a log says which files count.
//!
//! The log of Spark's streaming sink is honoured. Delta, Iceberg and Hudi tables are refused.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::Path;

use crate::Error;
use crate::connectors::remote::{Object, Store};
use crate::connectors::source::FileEntry;

pub const SPARK_LOG: &str = "_spark_metadata";

/// The directories that a lake table has beside its data.
const LAKE_LOGS: [&str; 3] = ["_delta_log", ".hoodie", "metadata"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TableFormat {
    Delta,
    Iceberg,
    Hudi,
    SparkStream,
}

/// A directory that has such a log.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LoggedTable {
    pub directory: String,
    pub format: TableFormat,
}

impl TableFormat {
    /// The format that a `file` in a directory called `log` stands for.
    fn of(log: &str, file: &str) -> Option<Self> {
        let is_numbered = file.trim_start_matches('v').starts_with(|first: char| first.is_ascii_digit());
        match log {
            "_delta_log" => Some(Self::Delta),
            ".hoodie" => Some(Self::Hudi),
            "metadata" if is_numbered && file.contains(".metadata.json") => Some(Self::Iceberg),
            SPARK_LOG => Some(Self::SparkStream),
            _ => None,
        }
    }
}

impl LoggedTable {
    /// The error for an attempt to `read` or `write` it.
    pub fn refusal(&self, action: &str) -> Error {
        let (kind, help) = match self.format {
            TableFormat::Delta => ("a Delta table", "use a plain directory of Parquet files, or name a single file"),
            TableFormat::Iceberg => {
                ("an Iceberg table", "use a plain directory of Parquet files, or name a single file")
            }
            TableFormat::Hudi => ("a Hudi table", "use a plain directory of Parquet files, or name a single file"),
            TableFormat::SparkStream => ("the sink of a Spark stream", "write to another directory"),
        };
        let directory = &self.directory;
        Error::in_data(format!("{directory} is {kind}, which weir cannot {action}: its log says which files count"))
            .with_help(help)
    }
}

/// Whether a directory of this name may be a part of a table that starts above it.
fn may_be_inside_table(name: &str) -> bool {
    name == "data" || name.contains('=')
}

/// The logged tables that `root` is a part of, or that hold any of the `files` below it.
pub fn in_directory(root: &Path, files: &[FileEntry]) -> BTreeSet<LoggedTable> {
    let mut directories = BTreeSet::from([root]);
    let depth = root.components().count();
    for file in files {
        for directory in file.path.ancestors().skip(1).take_while(|it| it.components().count() > depth) {
            if !directories.insert(directory) {
                break;
            }
        }
    }
    let mut tables = BTreeSet::new();
    let mut look_in = |directory: &Path, logs: &[&str]| {
        for log in logs {
            let mut entries = directory.join(log).read_dir().into_iter().flatten().flatten();
            if let Some(format) = entries.find_map(|entry| TableFormat::of(log, &entry.file_name().to_string_lossy())) {
                let directory = if directory.as_os_str().is_empty() { Path::new(".") } else { directory };
                tables.insert(LoggedTable { directory: directory.display().to_string(), format });
            }
        }
    };
    for directory in directories {
        look_in(directory, &LAKE_LOGS);
        look_in(directory, &[SPARK_LOG]);
    }
    let full = crate::disk::real_path(&Path::new(".").join(root));
    let inner =
        full.ancestors().take_while(|it| may_be_inside_table(&it.file_name().unwrap_or_default().to_string_lossy()));
    for outer in inner.filter_map(Path::parent) {
        look_in(outer, &LAKE_LOGS);
    }
    // Hudi's partitions need not be called `column=value`, but each says that it is one.
    if root.join(".hoodie_partition_metadata").exists() {
        tables.insert(LoggedTable { directory: root.display().to_string(), format: TableFormat::Hudi });
    }
    tables
}

/// The logged tables among the objects that were `listed` in `store`.
pub fn in_listing(store: &Store, listed: &[Object]) -> BTreeSet<LoggedTable> {
    let mut tables = BTreeSet::new();
    for object in listed {
        let parts: Vec<&str> = store.key_of(object).split('/').collect();
        let mut add = |depth: usize, format| {
            let directory = format!("{store}/{}", parts[..depth].join("/")).trim_end_matches('/').to_owned();
            tables.insert(LoggedTable { directory, format });
        };
        for (depth, pair) in parts.windows(2).enumerate() {
            if let Some(format) = TableFormat::of(pair[0], pair[1]) {
                add(depth, format);
            }
        }
        if parts == [".hoodie_partition_metadata"] {
            add(0, TableFormat::Hudi);
        }
    }
    tables
}

/// The lake table that `store` is a partition of, if it is.
pub fn above(store: &Store) -> io::Result<Option<LoggedTable>> {
    let mut key = store.key.as_str();
    loop {
        let (outer, name) = key.rsplit_once('/').unwrap_or(("", key));
        if !may_be_inside_table(name) {
            return Ok(None);
        }
        let place = store.at(outer);
        for log in LAKE_LOGS {
            let listed = match place.list_first(log) {
                // A reader may be allowed its own prefix alone.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(None),
                listed => listed?,
            };
            if let Some(table) = in_listing(&place, &listed).pop_first() {
                return Ok(Some(table));
            }
        }
        key = outer;
    }
}

/// The names of the files that Spark has committed, by the files of its log, which `read` gives by their `names`.
pub fn committed_by_spark<'a>(
    names: impl Iterator<Item = &'a str>,
    read: impl Fn(&str) -> io::Result<Vec<u8>>,
) -> io::Result<HashSet<String>> {
    // `N` has the files of batch N, and `N.compact` those of all batches up to N.
    let mut batches: Vec<(u64, &str)> =
        names.filter_map(|name| Some((name.trim_end_matches(".compact").parse().ok()?, name))).collect();
    batches.sort_unstable();
    let first = batches.iter().rposition(|(_, name)| name.ends_with(".compact")).unwrap_or(0);
    let mut committed = HashSet::new();
    for (_, name) in &batches[first..] {
        let text = String::from_utf8_lossy(&read(name)?).into_owned();
        let mut lines = text.lines();
        let damaged = || io::Error::other(format!("{SPARK_LOG}/{name} is damaged, or of an unknown version"));
        if lines.next() != Some("v1") {
            return Err(damaged());
        }
        for line in lines.filter(|line| !line.is_empty()) {
            let entry: serde_json::Value = serde_json::from_str(line).map_err(|_| damaged())?;
            // The paths are absolute, and the directory may have moved. The names are unique.
            let file = entry["path"].as_str().and_then(|path| path.rsplit('/').next()).ok_or_else(damaged)?;
            let file = percent_encoding::percent_decode_str(file).decode_utf8_lossy().into_owned();
            if entry["action"] == "delete" {
                committed.remove(&file);
            } else {
                committed.insert(file);
            }
        }
    }
    Ok(committed)
}

/// Drops the `files` under `directory` whose names are not among the `committed`.
pub fn keep_committed(files: &mut Vec<FileEntry>, directory: &str, committed: &HashSet<String>) {
    files.retain(|file| {
        let is_inside = file.path.starts_with(directory) || (directory == "." && file.path.is_relative());
        !is_inside || committed.contains(file.name.rsplit('/').next().unwrap_or_default())
    });
}
