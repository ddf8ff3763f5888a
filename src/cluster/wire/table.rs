//! A table and its files as they are sent to an executor.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::execution::SessionState;
use serde::{Deserialize, Serialize};
use weir_decode::Locale;

use super::Batches;
use crate::catalog::{Table, TableOptions};
use crate::connectors::Location;
use crate::connectors::source::FileEntry;
use crate::formats::registry;
use crate::sql::{Planner, Resolved, Statement, TableName, Tables, Written};
use crate::{Error, Result, Script};

#[derive(Debug, Serialize, Deserialize)]
pub struct SentTable {
    name: String,
    options: Written,
    is_stream: bool,
    /// The stored columns, and then the partition columns.
    columns: Batches,
    partitions: Vec<String>,
    /// The statement that declared it, which has its computed columns and its watermark.
    sql: Option<String>,
    inferred: SentLayout,
    files: Vec<SentFile>,
}

#[derive(Debug, Serialize, Deserialize)]
struct SentFile {
    name: String,
    path: PathBuf,
    size: u64,
}

/// What the client has learnt from the files themselves.
#[derive(Debug, Serialize, Deserialize)]
struct SentLayout {
    format: String,
    delimiter: u8,
    escape: Option<u8>,
    header: Option<bool>,
    has_optional_columns: bool,
    has_decimal_commas: bool,
    is_guessed: bool,
    is_lenient: bool,
    is_sampled: bool,
    blank_columns: Vec<usize>,
}

/// The catalog of an executor.
struct NoTables;

impl Tables for NoTables {
    fn resolve(&self, _: &TableName) -> Result<Resolved> {
        Err(Error::new("a computed column cannot read a table"))
    }

    fn current_schema(&self) -> &str {
        "default"
    }
}

impl SentTable {
    pub fn of(table: &Table, files: &[FileEntry]) -> Result<Self> {
        let location = &table.options.location;
        let Some(executor_options) = location.file_set().and_then(|files| files.executor_options()) else {
            return Err(Error::new(format!("executors cannot read {location}")));
        };
        let mut options = table.options.written.clone();
        options.extend(executor_options);
        options.push(("location".into(), location.to_string()));

        let columns: Vec<_> = table.written_columns().into_iter().map(|index| &table.columns[index]).collect();
        let fields: Vec<_> =
            columns.iter().map(|it| Field::new(&it.spelling, it.field.data_type().clone(), true)).collect();
        Ok(Self {
            name: table.name.clone(),
            options,
            is_stream: table.options.is_stream,
            columns: Batches::empty(Schema::new(fields).into()),
            partitions: columns[table.stored.len()..].iter().map(|column| column.field.name().clone()).collect(),
            sql: table.sql.clone(),
            inferred: SentLayout::of(&table.options),
            files: files.iter().map(SentFile::of).collect(),
        })
    }

    /// The table again, and its files. This blocks.
    pub fn receive(&self, state: &SessionState) -> Result<(Arc<Table>, Vec<FileEntry>)> {
        let mut options = TableOptions::parse(&self.options, self.is_stream, &Default::default())?;
        self.inferred.apply_to(&mut options)?;
        let files = self.find_files(&options.location).map_err(|error| {
            if options.location.is_local() {
                return error;
            }
            Error::in_data(format!("on an executor: {}", error.message()))
                .with_help("no key is sent to executors: give each its own, in its variables")
        })?;

        let planner = Planner::new(state, &NoTables);
        let fields: Vec<Field> = self.columns.schema.fields().iter().map(|field| (**field).clone()).collect();
        let mut table = Table::new(&self.name, options, &fields, &self.partitions, planner.zone())?;
        if let Some(sql) = self.sql.as_deref()
            && let Some((Statement::Create(create), _)) = Script::from(sql).parse(&HashMap::new())?.pop()
        {
            table = table.complete(&create, &planner)?;
        }
        Ok((table.into(), files))
    }

    fn find_files(&self, location: &Location) -> Result<Vec<FileEntry>> {
        let objects = if location.is_local() { Vec::new() } else { location.present_files()? };
        self.files.iter().map(|file| file.find(&objects)).collect()
    }
}

impl SentFile {
    fn of(entry: &FileEntry) -> Self {
        let path = std::path::absolute(&entry.path).unwrap_or_default();
        Self { name: entry.name.to_string(), path, size: entry.size }
    }

    /// The file as far as the client saw it: among `objects`, which are sorted by name, or else on the disk.
    fn find(&self, objects: &[FileEntry]) -> Result<FileEntry> {
        let mut entry = match (objects.binary_search_by(|object| (*object.name).cmp(&self.name)), self.path.metadata())
        {
            (Ok(index), _) if objects[index].size == self.size => objects[index].clone(),
            // A file may have grown since.
            (Err(_), Ok(metadata)) if metadata.len() >= self.size => FileEntry::new(self.path.clone(), &metadata),
            _ => {
                return Err(Error::in_data(format!("an executor cannot find {} as the client saw it", self.name))
                    .with_help("keep the files in an object store, or at the same path on every machine"));
            }
        };
        entry.name = self.name.as_str().into();
        entry.size = self.size;
        Ok(entry)
    }
}

impl SentLayout {
    fn of(options: &TableOptions) -> Self {
        let format = &options.format;
        Self {
            format: format.name().to_owned(),
            delimiter: format.syntax.delimiter,
            escape: format.syntax.escape,
            header: format.header,
            has_optional_columns: format.has_optional_columns,
            has_decimal_commas: format.notation.decimal == Some(Locale::European),
            is_guessed: format.notation.is_guessed,
            is_lenient: format.notation.is_lenient,
            is_sampled: options.inferred.is_sampled,
            blank_columns: format.blank_columns.clone(),
        }
    }

    fn apply_to(&self, options: &mut TableOptions) -> Result<()> {
        if options.format.name() != self.format {
            let unknown = || Error::new(format!("this executor does not have the format `{}`", self.format));
            options.format.set_kind(registry::by_name(&self.format).ok_or_else(unknown)?);
        }
        options.inferred.is_sampled = self.is_sampled;
        let format = &mut options.format;
        format.syntax.delimiter = self.delimiter;
        format.syntax.escape = self.escape;
        format.header = self.header;
        format.has_optional_columns = self.has_optional_columns;
        format.notation.is_guessed = self.is_guessed;
        format.notation.is_lenient = self.is_lenient;
        format.blank_columns = self.blank_columns.clone();
        if self.has_decimal_commas {
            format.notation.decimal = Some(Locale::European);
        }
        Ok(())
    }
}
