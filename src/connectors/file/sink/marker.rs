//! How a directory bears the [`CommitMarker`] of the job that writes it.
//!
//! The marker is all in the names of empty files, since those are what every other reader passes over: polars fails on a
//! hidden file that has bytes. `mark-JOB-WRITES-SIZE-CRC` is the marker itself, and the names `path-CRC-NN-…` spell the
//! directory of the checkpoint. A new marker is made before the old one is removed, and the latest counts.
//!
//! Earlier releases kept it as JSON in a file `mark`. That is still read, and is removed by the next write.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::Deserialize;

use super::directory::TableDirectory;
use crate::connectors::sink::CommitMarker;

const JSON_FILE: &str = "mark";

/// How many bytes of the checkpoint's path one name holds.
const PATH_PIECE_BYTES: usize = 120;

#[derive(Deserialize)]
pub struct StoredMarker {
    #[serde(flatten)]
    pub marker: CommitMarker,
    /// The size of a table that is one file.
    pub size: Option<u64>,
}

/// Whether a file in the job directory is a part of the marker.
pub fn is_marker(name: &str) -> bool {
    name == JSON_FILE || name.starts_with("mark-") || name.starts_with("path-")
}

/// The marker among the `names` of the files in `job_directory`.
pub fn read(table: TableDirectory, job_directory: &Path, names: &[String]) -> io::Result<Option<StoredMarker>> {
    let mut markers: Vec<_> = names.iter().filter_map(|name| parse(name, names)).collect();
    if names.iter().any(|name| name == JSON_FILE)
        && let Some(file) = table.open(&job_directory.join(JSON_FILE))?
    {
        markers.push(serde_json::from_reader(io::BufReader::new(file))?);
    }
    Ok(markers.into_iter().max_by_key(|stored| (stored.marker.job.clone(), stored.marker.writes)))
}

pub fn find(table: TableDirectory, job_directory: &Path) -> io::Result<Option<StoredMarker>> {
    read(table, job_directory, &table.names_in(job_directory)?)
}

fn parse(name: &str, names: &[String]) -> Option<StoredMarker> {
    let mut fields = name.strip_prefix("mark-")?.rsplitn(4, '-');
    let prefix = format!("path-{}-", fields.next()?);
    let size = fields.next()?.parse().ok();
    let writes = fields.next()?.parse().ok()?;
    let job = fields.next()?.to_owned();
    let mut pieces: Vec<_> = names.iter().filter_map(|name| name.strip_prefix(&prefix)?.split_once('-')).collect();
    pieces.sort_unstable();
    let path = pieces.iter().flat_map(|(_, piece)| URL_SAFE_NO_PAD.decode(piece).unwrap_or_default()).collect();
    Some(StoredMarker { marker: CommitMarker { job, checkpoint: OsString::from_vec(path).into(), writes }, size })
}

/// Puts `stored` in the place of whatever marker is among the `present` names of `job_directory`.
pub fn write(
    table: TableDirectory,
    job_directory: &Path,
    present: Vec<String>,
    stored: &StoredMarker,
) -> io::Result<()> {
    let CommitMarker { job, checkpoint, writes } = &stored.marker;
    let path = checkpoint.as_os_str().as_bytes();
    let crc = crc32fast::hash(path);
    let piece =
        |(number, bytes): (usize, &[u8])| format!("path-{crc:08x}-{number:02}-{}", URL_SAFE_NO_PAD.encode(bytes));
    let mut names: Vec<_> = path.chunks(PATH_PIECE_BYTES).enumerate().map(piece).collect();
    let size = stored.size.map_or("x".to_owned(), |size| size.to_string());
    names.push(format!("mark-{job}-{writes}-{size}-{crc:08x}"));

    let missing: Vec<_> = names.iter().filter(|name| !present.contains(name)).cloned().collect();
    table.create_empty(job_directory, &missing)?;
    table.remove(job_directory, present.into_iter().filter(|name| is_marker(name) && !names.contains(name)))
}
