//! How a table's rows lie in its files: the stored columns, by partition directory.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Fields, Schema, SchemaRef};
use weir_core::batch::{batch_of, take_rows};
use weir_core::row_codec::RowCodec;
use weir_operators::state::{DistinctKeys, RowsByKey};

use super::directory::{MAX_NAME_BYTES, TableDirectory, TableFile, key};
use super::ownership::not_own;
use super::schema::{conflict_with_files, refusal};
use crate::connectors::file::partition::{partition_directory, partitions_in};
use crate::connectors::sink::{Replace, SinkTable};
use crate::disk::BackgroundSyncFile;
use crate::formats::{Compression, FileWriter, FormatOptions, cell_text, check_times, from_text, is_own_part};
use crate::types::{UTC, timestamp};
use crate::{Error, Result};

/// The longest name that weir gives a file, with the `/` before it.
const MAX_FILE_NAME_BYTES: usize = 64;

/// No number, date or time takes more in a directory's name, and nor does NULL.
const MAX_PLAIN_VALUE_BYTES: usize = 64;

#[derive(Debug)]
pub struct FileLayout {
    /// The stored columns, under their declared names.
    pub schema: SchemaRef,
    /// The stored columns under their names in lower case, as readers take them.
    pub stored: Fields,
    pub partitions: Fields,
    pub is_directory: bool,
    pub format: FormatOptions,
    location: String,
    /// How long the path of a partition may be, from the table's directory.
    max_partition_bytes: usize,
}

impl FileLayout {
    /// The layout of `table` at `location`, where a path from the table's directory has up to `max_path_bytes`.
    ///
    /// A table with partitions is a directory even if its location does not name one.
    pub fn new(location: &str, names_directory: bool, max_path_bytes: usize, table: &SinkTable) -> Result<Self> {
        let partitions = table.partition_columns();
        let is_directory = names_directory || !partitions.is_empty();
        let mut format = table.format.clone();
        if format.encoding.is_some() {
            return Err(Error::new("weir writes UTF-8 only").with_help("write to a table with no `encoding`"));
        }
        if !is_directory && !format.is_binary() {
            format.compression = Compression::of(location);
        }
        Ok(Self {
            schema: Arc::new(Schema::new(&table.schema.fields()[..table.stored.len()])),
            stored: table.stored.clone(),
            partitions,
            is_directory,
            format,
            location: location.to_owned(),
            max_partition_bytes: max_path_bytes.saturating_sub(MAX_FILE_NAME_BYTES),
        })
    }

    pub fn on_disk(path: &str, table: &SinkTable) -> Result<Self> {
        let names_directory = path.ends_with('/') || Path::new(path).is_dir();
        let max_path_bytes = TableDirectory::Disk(&std::path::absolute(path).unwrap_or_default()).max_path_bytes();
        Self::new(path, names_directory, max_path_bytes, table)
    }

    /// Encodes rows into `file`, after a header if the format has one and the file `is_new`.
    pub fn writer(&self, file: BackgroundSyncFile, is_new: bool) -> io::Result<Box<dyn FileWriter>> {
        self.format.writer(file, &self.schema, &self.location, is_new)
    }

    /// `batch` without its partition columns, if it has them.
    pub fn stored_columns(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        batch_of(&self.schema, batch.columns()[..self.schema.fields().len()].to_vec(), batch.num_rows())
    }

    /// The rows of `batch` for each directory. With no partitions there is one, whose name is empty.
    pub fn partition(&self, batch: &RecordBatch) -> Result<Vec<(String, RecordBatch)>> {
        let rows = self.stored_columns(batch)?;
        if self.partitions.is_empty() {
            return Ok(vec![(String::new(), rows)]);
        }
        let keys = batch.project(&Vec::from_iter(rows.num_columns()..batch.num_columns()))?;
        let encoded = RowCodec::new(keys.schema_ref())?.encode(&keys)?;
        let distinct = DistinctKeys::of_rows(&encoded);
        let distinct_keys = take_rows(&keys, distinct.first_rows.clone())?;
        let texts = distinct_keys.columns().iter().map(partition_texts).collect::<Result<Vec<_>>>()?;

        // Several keys may have one directory, as NULL and the empty text do.
        let mut numbers = BTreeMap::new();
        let mut number_of_key = Vec::new();
        for key in 0..distinct_keys.num_rows() {
            let values: Vec<_> = texts.iter().map(|column| column[key].as_deref()).collect();
            let next = numbers.len() as u32;
            number_of_key.push(*numbers.entry(values).or_insert(next));
        }
        let number_of_row: Vec<_> = distinct.key_of_row.iter().map(|&key| number_of_key[key as usize]).collect();
        let members = RowsByKey::new(&number_of_row, numbers.len());
        let mut partitions = Vec::new();
        for (values, number) in numbers {
            partitions.push((self.directory(&values)?, take_rows(&rows, members.of(number as usize).to_vec())?));
        }
        Ok(partitions)
    }

    fn directory(&self, values: &[Option<&str>]) -> Result<String> {
        let too_long =
            |cause: String| Error::in_data(cause).with_help("partition by something shorter, such as a hash");
        let mut names = Vec::new();
        for (column, &value) in self.partitions.iter().zip(values) {
            let name = partition_directory(column.name(), value);
            if name.len() > MAX_NAME_BYTES {
                return Err(too_long(format!(
                    "the value of the partition column `{}` is too long: its directory's name would have {} bytes, \
                     and the limit is {MAX_NAME_BYTES}",
                    column.name(),
                    name.len()
                )));
            }
            names.push(name);
        }
        let path = names.join("/");
        if path.len() > self.max_partition_bytes {
            return Err(too_long(format!(
                "the partition values are too long: their path would have {} bytes, and this location has room for {}",
                path.len(),
                self.max_partition_bytes
            )));
        }
        Ok(path)
    }

    /// Fails if a row of `batch` has partition values that no directory can be named for.
    pub fn check_partitions(&self, batch: &RecordBatch) -> Result<()> {
        let mut path_bytes = 0;
        let mut surely_fits = true;
        for (field, column) in self.partitions.iter().zip(&batch.columns()[self.stored.len()..]) {
            check_times(column.as_ref())?;
            // An escape takes three bytes.
            let value_bytes = match column.as_string_view_opt() {
                Some(texts) => 3 * texts.lengths().max().unwrap_or(0) as usize,
                None if column.data_type().is_primitive() => 0,
                None => MAX_NAME_BYTES,
            };
            let name_bytes = 3 * field.name().len() + 1 + value_bytes.max(MAX_PLAIN_VALUE_BYTES);
            path_bytes += name_bytes + 1;
            surely_fits &= name_bytes <= MAX_NAME_BYTES && path_bytes <= self.max_partition_bytes;
        }
        if !surely_fits {
            self.partition(batch)?;
        }
        Ok(())
    }

    /// The partition that `directory` stands for, as weir would spell it: `month=5` for `Month=05`.
    fn partition_of(&self, directory: &Path) -> PathBuf {
        let path = format!("{}/", key(directory));
        let respell = |(name, value): (String, Option<String>)| {
            let Some(field) = self.partitions.iter().find(|field| field.name().to_lowercase() == name.to_lowercase())
            else {
                return partition_directory(&name, value.as_deref());
            };
            let typed = match from_text([value.as_deref()].into_iter(), field.data_type(), &Default::default()) {
                Ok((array, misfits)) if misfits.is_empty() => {
                    partition_texts(&array).ok().and_then(|mut texts| texts.pop())
                }
                _ => None,
            };
            partition_directory(field.name(), typed.unwrap_or(value).as_deref())
        };
        partitions_in(&path).map(respell).collect()
    }

    /// Which of the `files` of `table` a write removes, if it puts files into the `written` directories.
    ///
    /// It fails if one of those is not weir's, or if the new rows do not go with the files that stay. What stays of a
    /// dynamic overwrite is known only at its end, so that is checked only once there are `written` directories.
    pub fn replaced_files(
        &self,
        table: TableDirectory,
        files: &[TableFile],
        replace: &Replace,
        written: &[&Path],
    ) -> io::Result<Vec<PathBuf>> {
        let scopes: Vec<PathBuf> = match replace {
            Replace::Nothing => Vec::new(),
            Replace::Under(directory) => vec![self.partition_of(directory.as_ref())],
            Replace::Written if written.is_empty() => return Ok(Vec::new()),
            Replace::Written => written.iter().map(PathBuf::from).collect(),
        };
        let mut is_in_scope = BTreeMap::new();
        let mut removed = Vec::new();
        let mut staying = Vec::new();
        for file in files {
            let directory = file.name.parent().unwrap_or(Path::new(""));
            let is_replaced = || {
                let partition = self.partition_of(directory);
                scopes.iter().any(|scope| partition.starts_with(scope))
            };
            if scopes.is_empty() || !*is_in_scope.entry(directory).or_insert_with(is_replaced) {
                staying.push(file);
            } else if is_own_part(&file.name) {
                removed.push(file.name.clone());
            } else {
                return Err(io::Error::other(not_own(&file.entry.path)));
            }
        }
        match conflict_with_files(self, &staying) {
            Some(cause) => Err(refusal(table, &cause)),
            None => Ok(removed),
        }
    }
}

/// The values of a partition column as text. An instant is in UTC, so that it has one directory in every session.
fn partition_texts(column: &ArrayRef) -> Result<Vec<Option<String>>> {
    let mut texts = match column.data_type() {
        DataType::Timestamp(_, Some(_)) => cell_text(&cast(column, &timestamp(&UTC.into()))?)?,
        _ => cell_text(column)?,
    };
    // As in Hive and Spark, which cannot read a directory with no value.
    for text in &mut texts {
        text.take_if(|text| text.is_empty());
    }
    Ok(texts)
}
