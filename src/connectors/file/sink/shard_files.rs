//! Which files the shards of a directory's results have, and how one shard is written.
//!
//! A changed slice does not say which partitions have changed. Each file of a partitioned table therefore has a
//! **digest** of its path and its rows, and is left alone while that stays the same.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use datafusion::arrow::array::RecordBatch;
use weir_core::row_codec::RowCodec;
use xxhash_rust::xxh3::xxh3_64;

use super::directory::key;
use super::partitioned_rows::PartitionedRows;
use super::results::is_result_file;
use super::stager::{StagedFile, Stager};
use crate::Result;
use crate::connectors::sink::ResultView;

/// The digest of a file whose rows are not known.
const UNKNOWN: u64 = 0;

/// The partitions in which a shard has a file, each with the file's digest.
pub type ShardFiles = BTreeMap<String, u64>;

#[derive(Debug, Default)]
pub struct FileIndex {
    /// The files of each shard, by their name.
    pub shards: BTreeMap<String, ShardFiles>,
}

impl FileIndex {
    /// The results' files that the table has, but for those that are `left_out`.
    pub fn list(stager: &Stager, left_out: &[PathBuf]) -> io::Result<Self> {
        let left_out: BTreeSet<_> = left_out.iter().collect();
        let mut index = Self::default();
        for path in stager.table.files_of(stager.job)? {
            if is_result_file(&path, stager.job) && !left_out.contains(&path) {
                let name = key(path.file_name().unwrap_or_default().as_ref());
                let partition = key(path.parent().unwrap_or(Path::new("")));
                index.shards.entry(name).or_default().insert(partition, UNKNOWN);
            }
        }
        Ok(index)
    }

    pub fn file_count(&self) -> usize {
        self.shards.values().map(BTreeMap::len).sum()
    }

    /// In how many partitions a shard has files, at the most.
    pub fn max_partitions(&self) -> usize {
        self.shards.values().map(BTreeMap::len).max().unwrap_or(0)
    }

    pub fn any_file(&self) -> Option<PathBuf> {
        self.shards.iter().find_map(|(name, files)| paths_of(name, files).next())
    }

    /// The digests of all files, in their order and in base 64.
    pub fn digests(&self) -> String {
        let digests = self.shards.values().flat_map(BTreeMap::values);
        STANDARD_NO_PAD.encode(digests.flat_map(|digest| digest.to_le_bytes()).collect::<Vec<u8>>())
    }

    /// The reverse of [`Self::digests`]. One that goes to the wrong file does no harm, since it is of another path.
    pub fn set_digests(&mut self, text: &str) {
        let bytes = STANDARD_NO_PAD.decode(text).unwrap_or_default();
        for (digest, bytes) in self.shards.values_mut().flat_map(BTreeMap::values_mut).zip(bytes.as_chunks().0) {
            *digest = u64::from_le_bytes(*bytes);
        }
    }
}

/// The paths of the `files` of the shard that has this `name`.
pub fn paths_of<'a>(name: &'a str, files: &'a ShardFiles) -> impl Iterator<Item = PathBuf> + 'a {
    files.keys().map(move |partition| Path::new(partition).join(name))
}

/// A shard that is to be written.
pub struct ShardTask<'a> {
    pub view: &'a (dyn ResultView + 'static),
    pub slices: Range<u32>,
    pub name: String,
    pub old_files: ShardFiles,
}

/// One of the files that a shard has after a write.
pub struct ShardFile {
    pub partition: String,
    pub digest: u64,
    /// `None` if the old file has the same rows, and stays.
    pub staged: Option<StagedFile>,
}

impl ShardTask<'_> {
    pub fn write(&self, stager: &Stager) -> io::Result<Vec<ShardFile>> {
        let layout = stager.layout;
        let rows = self.view.batches_in(self.slices.clone());
        if layout.partitions.is_empty() {
            let mut rows = rows.map(|batch| layout.stored_columns(&batch?)).peekable();
            if rows.peek().is_none() {
                return Ok(Vec::new());
            }
            let staged = Some(stager.write(None, rows)?);
            return Ok(vec![ShardFile { partition: String::new(), digest: UNKNOWN, staged }]);
        }
        let rows = PartitionedRows::sort(layout, rows, stager.new_buffer()).map_err(io::Error::other)?;
        let codec = RowCodec::new(&layout.schema).map_err(io::Error::other)?;
        stager.for_each(rows.partitions(), |partition| {
            let digest = self.digest(partition, rows.rows(partition), &codec).map_err(io::Error::other)?;
            let is_unchanged = digest != UNKNOWN && self.old_files.get(partition) == Some(&digest);
            let staged = if is_unchanged { None } else { Some(stager.write(None, rows.rows(partition))?) };
            Ok(ShardFile { partition: partition.to_owned(), digest, staged })
        })
    }

    /// It does not depend on the order of the `rows`.
    fn digest(
        &self,
        partition: &str,
        rows: impl Iterator<Item = Result<RecordBatch>>,
        codec: &RowCodec,
    ) -> Result<u64> {
        let mut digest = xxh3_64(format!("{partition}/{}", self.name).as_bytes());
        for batch in rows {
            for row in codec.encode(&batch?)?.iter() {
                digest = digest.wrapping_add(xxh3_64(row));
            }
        }
        Ok(digest)
    }
}
