//! `CREATE` and `DROP`.

use std::path::{Path, PathBuf};

use datafusion::arrow::datatypes::{DataType, Field, Fields};
use datafusion::sql::sqlparser::ast::ObjectName;

use super::feed_columns::is_live_feed;
use super::resolve::Resolver;
use super::write::Write;
use crate::catalog::{DEFAULT_SCHEMA, Definition, Entry};
use crate::connectors::object_store::remove_table_files;
use crate::connectors::sink::Replace;
use crate::disk::real_path;
use crate::planner::reads_a_stream;
use crate::sql::{ColumnDefinition, Create, ObjectKind, Origin, TableName, parse_schema};
use crate::types::sql_name;
use crate::{Error, ErrorKind, Mode, Result};

/// A definition that has been checked, and is yet to be stored.
pub struct PendingDefinition {
    definition: Definition,
    replaces: Option<Definition>,
    /// The rows of `CREATE TABLE AS`.
    pub write: Option<Write>,
}

/// Whether the rows of `definition` exist nowhere else, so that dropping it loses them.
fn holds_own_rows(definition: &Definition) -> bool {
    definition.is_managed() && !definition.create.materialized
}

impl Resolver<'_> {
    /// Checks `create`. `None` if there is nothing to do.
    pub fn prepare(&self, create: Create, origin: &Origin) -> Result<Option<PendingDefinition>> {
        let (schema, name) = self.qualify(&create.name)?;
        let directory = std::env::current_dir().map_err(|error| Error::io("find the working directory", error))?;
        let entry =
            Entry { sql: origin.text(), directory, schema: self.schema.clone(), columns: None, has_dialect: true };
        let replaces = self.session.catalog.lock().find(&schema, &name, create.temporary)?;
        let replaces = replaces.filter(|old| old.create.temporary == create.temporary);
        if create.or_replace && create.kind != ObjectKind::Table && replaces.as_ref().is_some_and(holds_own_rows) {
            return Err(Error::new(format!("`{name}` is a table, whose rows would be lost"))
                .with_help("choose another name, or DROP TABLE first")
                .at_word(&name));
        }
        if !create.or_replace
            && let Some(old) = &replaces
        {
            let bare = |it: &Create| Create {
                name: create.name.clone(),
                if_not_exists: false,
                or_replace: false,
                ..it.clone()
            };
            let is_same = bare(&old.create) == bare(&create);
            if !is_same && !create.if_not_exists {
                return Err(Error::new(format!("`{name}` exists already, with another definition"))
                    .with_help("write CREATE OR REPLACE, or drop it first")
                    .at_word(&name));
            }
            if !is_same || !self.is_filled_by_a_stream(&create) {
                return Ok(None);
            }
        }
        let mut definition = Definition { schema, name, create, origin: origin.clone(), entry, lack: None };
        self.session.catalog.lock().check_storable(&definition)?;
        let mut write = None;
        match (definition.create.kind, definition.create.query.clone()) {
            (ObjectKind::View, _) => drop(self.view(&definition)?),
            // Its first rows are waited for by the first statement that reads it.
            (ObjectKind::Stream, None)
                if definition.create.columns.is_empty() && is_live_feed(&self.options(&definition)?) => {}
            (_, None) => drop(self.table(&definition)?),
            (_, Some(query)) => {
                let (plan, names) = self.planner().query(query)?;
                if definition.create.materialized && !reads_a_stream(&plan)? {
                    return Err(Error::new("a materialized view follows a stream, and this query reads none")
                        .with_help(
                            "write CREATE VIEW for rows that are always current, or CREATE TABLE AS for a copy",
                        ));
                }
                let is_partition = |column: &ColumnDefinition| definition.create.partitioned_by.contains(column.name());
                if !definition.create.columns.iter().all(is_partition) {
                    return Err(Error::new("CREATE TABLE AS takes its columns from the query")
                        .with_help("leave the list of columns out"));
                }
                let types = plan
                    .schema()
                    .fields()
                    .iter()
                    .map(|field| if field.data_type().is_null() { &DataType::Utf8View } else { field.data_type() });
                let fields: Fields = names
                    .iter()
                    .zip(types)
                    .map(|(name, data_type)| Field::new(name, data_type.clone(), true))
                    .collect();
                if let Some(field) =
                    fields.iter().find(|it| parse_schema(&sql_name(it.data_type()), &self.zone()).is_err())
                {
                    let name = field.name();
                    let data_type = sql_name(field.data_type());
                    return Err(Error::new(format!("`{name}` is {data_type}, which a table cannot hold"))
                        .with_help("cast it")
                        .at_word(name));
                }
                definition.entry.columns = Some(sql_name(&DataType::Struct(fields)));
                let table = self.table(&definition)?;
                let targets: Vec<_> = names.iter().filter_map(|name| table.position(&name.to_lowercase())).collect();
                let whole = self.write(table, plan, &targets, Vec::new(), Replace::Under(String::new()))?;
                write = Some(Write { emit: definition.create.emit, ..whole });
            }
        }
        Ok(Some(PendingDefinition { definition, replaces, write }))
    }

    /// Whether `create` is also a streaming statement, which has to run again.
    fn is_filled_by_a_stream(&self, create: &Create) -> bool {
        if create.kind != ObjectKind::Table || self.session.context.options.mode == Mode::Batch {
            return false;
        }
        let Some(query) = create.query.clone() else { return false };
        self.planner().query(query).and_then(|(plan, _)| reads_a_stream(&plan)).unwrap_or(false)
    }

    /// Stores a definition, after any rows of it have been written.
    pub fn store(&self, PendingDefinition { definition, replaces, .. }: PendingDefinition) -> Result<()> {
        // A new managed table is empty, whatever an old one of its name left there.
        let has_rows = definition.is_managed() && definition.create.query.is_some();
        let mut emptied = Vec::new();
        if !has_rows {
            for table in replaces.iter().chain([&definition]) {
                emptied.extend(self.own_directory(table)?);
            }
        }
        // The files of the old table stay if the new one has its location among them.
        if !definition.is_managed() && definition.create.kind != ObjectKind::View {
            let adopted = real_path(self.options(&definition)?.location.to_string().as_ref());
            emptied.retain(|directory| !adopted.starts_with(real_path(directory)));
        }
        let empty = || emptied.iter().try_for_each(|directory| remove_table_files(directory));
        self.session.catalog.lock().put(&definition, replaces.as_ref(), empty)
    }

    /// The directory whose rows go when `definition` does.
    fn own_directory(&self, definition: &Definition) -> Result<Option<PathBuf>> {
        self.session.context.inputs.forget(&definition.name);
        let is_removed = definition.is_managed() && !self.session.context.options.check_only;
        let directory = is_removed.then(|| self.session.catalog.lock().managed_directory(definition)).transpose()?;
        Ok(directory.filter(|it| {
            !self.session.script.resumed_sinks.lock().iter().any(|sink| Path::new(&sink.to_string()) == it)
        }))
    }

    pub fn drop_object(&self, name: &ObjectName, if_exists: bool, is_table: bool) -> Result<()> {
        match self.definition(&TableName::of(name)?) {
            Err(error) if if_exists && matches!(error.kind(), ErrorKind::UnknownTable | ErrorKind::UnknownName) => {
                Ok(())
            }
            Ok(it) if !is_table && holds_own_rows(&it) => {
                Err(Error::new(format!("`{}` is a table", it.name)).with_help("write DROP TABLE").at_word(&it.name))
            }
            Ok(it) if is_table && it.create.kind == ObjectKind::View && !it.create.temporary => {
                Err(Error::new(format!("`{}` is a view", it.name)).with_help("write DROP VIEW").at_word(&it.name))
            }
            found => self.remove(&found?),
        }
    }

    fn remove(&self, definition: &Definition) -> Result<()> {
        self.session.catalog.lock().remove(definition)?;
        self.own_directory(definition)?.map_or(Ok(()), |directory| remove_table_files(&directory))
    }

    pub fn drop_schema(&self, schema: &str, if_exists: bool, cascade: bool) -> Result<()> {
        let found = self.session.catalog.lock().definitions(schema);
        let objects: Vec<_> = match found {
            Err(_) if if_exists => return Ok(()),
            _ if schema == DEFAULT_SCHEMA => return Err(Error::new("the default schema cannot be dropped")),
            found => found?.into_iter().filter(|it| !it.create.temporary).collect(),
        };
        if !cascade && let Some(first) = objects.first() {
            return Err(Error::new(format!("the schema `{schema}` still has `{}`", first.name))
                .with_help("add CASCADE to drop all that it has"));
        }
        objects.iter().try_for_each(|definition| self.remove(definition))?;
        self.session.catalog.lock().remove_schema(schema)
    }
}
