//! A table's rows as its files hold them: the stored columns, by partition directory.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};

use crate::catalog::{Table, TableOptions, partition_directory};
use crate::format::{Kind, cell_text};
use crate::operator::{batch_of, take_rows};
use crate::source::Compression;
use crate::{Error, Result};

pub struct Split {
    /// The stored columns, under their declared names.
    pub schema: SchemaRef,
    pub partitions: Vec<String>,
    pub is_directory: bool,
    pub options: TableOptions,
}

impl Split {
    pub fn new(table: &Table) -> Result<Self> {
        let columns: Vec<_> = table.written_columns().into_iter().map(|column| &table.columns[column]).collect();
        let (stored, partitions) = columns.split_at(table.stored.len());
        let fields = stored.iter().map(|it| Field::new(&it.spelling, it.field.data_type().clone(), true));
        let (is_directory, mut options) =
            (table.options.location.is_directory() || !partitions.is_empty(), table.options.clone());
        if options.encoding.is_some() {
            return Err(Error::new("weir writes UTF-8 only").with_help("write to a table with no `encoding`"));
        }
        if options.location.has_files() && !is_directory && options.format.kind != Kind::Parquet {
            options.compression = Compression::of(&options.location.to_string());
        }
        Ok(Self {
            schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())),
            partitions: partitions.iter().map(|column| column.spelling.clone()).collect(),
            is_directory,
            options,
        })
    }

    /// The rows of `batch` for each directory. With no partitions there is one, whose name is empty.
    pub fn rows(&self, batch: &RecordBatch) -> Result<Vec<(String, RecordBatch)>> {
        let (stored, partitions) = batch.columns().split_at(self.schema.fields().len());
        let rows = batch_of(&self.schema, stored.to_vec(), batch.num_rows())?;
        if partitions.is_empty() {
            return Ok(vec![(String::new(), rows)]);
        }
        let values = partitions.iter().map(|column| cell_text(column)).collect::<Result<Vec<_>>>()?;
        let mut groups: BTreeMap<Vec<Option<&str>>, Vec<u32>> = BTreeMap::new();
        for row in 0..batch.num_rows() {
            groups.entry(values.iter().map(|column| column[row].as_deref()).collect()).or_default().push(row as u32);
        }
        let part = |(values, members): (Vec<Option<&str>>, Vec<u32>)| {
            let directories: Vec<_> =
                self.partitions.iter().zip(values).map(|(column, value)| partition_directory(column, value)).collect();
            Ok((directories.join("/"), take_rows(&rows, members)?))
        };
        groups.into_iter().map(part).collect()
    }
}
