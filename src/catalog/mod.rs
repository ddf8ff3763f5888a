//! The schemas, tables, streams and views that a session knows. Nothing here runs a query.

mod dialect;
mod options;
mod password;
mod relation;
mod roles;
mod table;
mod warehouse;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

pub use dialect::in_own_dialect;
pub use options::{OnBadRow, ParseContext, TableOptions};
pub use password::Verifier;
pub use relation::Relation;
pub use roles::{ADMIN, Role};
pub use table::{Column, ColumnKind, Table};
pub use warehouse::Entry;
use warehouse::{Schema, Warehouse, WarehouseContents};

use crate::connectors::file::partition;
use crate::secret::hide_secrets;
use crate::sql::{Create, ObjectKind, Origin, Script, Statement, TableName};
use crate::{Error, ErrorKind, Result};

pub const DEFAULT_SCHEMA: &str = "default";

/// A table, stream or view, as it was created.
#[derive(Clone, Debug)]
pub struct Definition {
    pub schema: String,
    pub name: String,
    pub create: Create,
    pub origin: Origin,
    pub entry: Entry,
    /// Why it cannot be used, though it can be listed and dropped: a variable in it has no value.
    pub lack: Option<Error>,
}

impl Definition {
    fn parse(schema: &str, name: &str, entry: &Entry) -> Result<Self> {
        let script = Script::new(name, &entry.sql);
        let none = HashMap::new();
        let (mut statements, lack) = match script.parse(&none) {
            Ok(statements) => (statements, None),
            Err(error) => (script.without_variables().parse(&none).map_err(|_| error.clone())?, Some(error)),
        };
        match statements.pop() {
            Some((Statement::Create(create), origin)) => Ok(Self {
                schema: schema.into(),
                name: name.into(),
                create: *create,
                origin,
                entry: entry.clone(),
                lack,
            }),
            _ => Err(Error::in_data(format!("the stored definition of `{name}` is damaged"))
                .with_help("drop it, and create it again")),
        }
    }

    /// Fails if a variable in it has no value.
    pub fn check_usable(&self) -> Result<()> {
        match &self.lack {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Whether weir chose where its rows are, and so removes them with it.
    pub fn is_managed(&self) -> bool {
        self.create.kind == ObjectKind::Table && self.create.options.iter().all(|(name, _)| name != "location")
    }
}

#[derive(Debug)]
pub struct Catalog {
    warehouse: Warehouse,
    /// These last for the session, and hide others of their name unless that is given with its schema.
    temporary: BTreeMap<String, Entry>,
    current: String,
    /// Where else a name with no schema is looked for, in order: the rest of a client's `search_path`.
    pub later_schemas: Vec<String>,
}

impl Catalog {
    /// With `trial`, it starts with the warehouse's contents, and keeps its changes in memory.
    pub fn open(warehouse: Option<PathBuf>, trial: bool) -> Result<Self> {
        Ok(Self {
            warehouse: Warehouse::open(warehouse, trial)?,
            temporary: BTreeMap::new(),
            current: DEFAULT_SCHEMA.into(),
            later_schemas: Vec::new(),
        })
    }

    pub fn current_schema(&self) -> &str {
        &self.current
    }

    /// The schema and the name that `name` stands for, where `current` is the schema in use.
    pub fn qualify(name: &TableName, current: &str) -> Result<(String, String)> {
        match name {
            TableName::Named(schema, name) => Ok((schema.as_deref().unwrap_or(current).to_owned(), name.clone())),
            TableName::Location(path) => {
                Err(Error::new(format!("a name is needed here, and '{path}' is a location")).at_word(path))
            }
        }
    }

    /// `name`, with its schema if it has none and only one of the later schemas has such an object.
    pub fn search(&self, name: &TableName) -> Result<TableName> {
        let TableName::Named(None, table) = name else { return Ok(name.clone()) };
        if self.later_schemas.is_empty() || self.find(&self.current, table, true)?.is_some() {
            return Ok(name.clone());
        }
        for schema in &self.later_schemas {
            if self.find(schema, table, false)?.is_some() {
                return Ok(TableName::Named(Some(schema.clone()), table.clone()));
            }
        }
        Ok(name.clone())
    }

    /// What is stored under a name, or with `or_temporary`, first what lasts for the session.
    pub fn find(&self, schema: &str, name: &str, or_temporary: bool) -> Result<Option<Definition>> {
        let contents = self.warehouse.read()?;
        let stored = schema_in(&contents, schema)?.objects.get(name);
        let entry = if or_temporary { self.temporary.get(name).or(stored) } else { stored };
        entry.map(|entry| Definition::parse(schema, name, entry)).transpose()
    }

    /// What `name` stands for, where `current` is the schema in use.
    pub fn get(&self, name: &TableName, current: &str) -> Result<Definition> {
        let is_bare = matches!(name, TableName::Named(None, _));
        let (schema, name) = Self::qualify(name, current)?;
        match self.find(&schema, &name, is_bare)? {
            Some(found) => Ok(found),
            None if self.temporary.contains_key(&name) => {
                Err(Error::new(format!("unknown table `{schema}.{name}`: a temporary one is in no schema"))
                    .with_kind(ErrorKind::UnknownTable)
                    .with_help("write its name alone")
                    .at_word(&name))
            }
            None => {
                Err(Error::unknown("table, stream or view", &name, self.names(&schema)?)
                    .with_kind(ErrorKind::UnknownTable))
            }
        }
    }

    pub fn names(&self, schema: &str) -> Result<Vec<String>> {
        let contents = self.warehouse.read()?;
        Ok(schema_in(&contents, schema)?.objects.keys().chain(self.temporary.keys()).cloned().collect())
    }

    pub fn definitions(&self, schema: &str) -> Result<Vec<Definition>> {
        let contents = self.warehouse.read()?;
        let entries = schema_in(&contents, schema)?.objects.iter().chain(&self.temporary);
        entries.map(|(name, entry)| Definition::parse(schema, name, entry)).collect()
    }

    pub fn all_definitions(&self) -> Result<Vec<Definition>> {
        Ok(self.schemas()?.iter().map(|schema| self.definitions(schema)).collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn schemas(&self) -> Result<Vec<String>> {
        Ok(self.warehouse.read()?.schemas.into_keys().collect())
    }

    pub fn check_storable(&self, Definition { name, entry, create, .. }: &Definition) -> Result<()> {
        if self.warehouse.is_stored() && !create.temporary && hide_secrets(&entry.sql) != entry.sql {
            return Err(Error::new(format!(
                "the definition of `{name}` holds a password or key, which the warehouse would keep"
            ))
            .with_help("write ${env:NAME} in its place, or CREATE TEMPORARY")
            .at_word(name));
        }
        Ok(())
    }

    /// Stores `definition`, unless another process has changed what was `expected` under its name.
    ///
    /// `prepare` runs first, while no other can, and not at all if another has just stored the same.
    pub fn put(
        &mut self,
        definition: &Definition,
        expected: Option<&Definition>,
        prepare: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Definition { schema, name, entry, .. } = definition;
        if definition.create.temporary {
            self.temporary.insert(name.clone(), entry.clone());
            return prepare();
        }
        self.warehouse.update(|contents| {
            schema_in(contents, schema)?;
            let objects = &mut contents.schemas.entry(schema.clone()).or_default().objects;
            match objects.insert(name.clone(), entry.clone()) {
                Some(other) if expected.is_some_and(|expected| expected.entry == other) => prepare(),
                Some(other) if other == *entry => Ok(()),
                Some(_) => Err(Error::new(format!("another process has just created `{name}`")).at_word(name)),
                None => prepare(),
            }
        })
    }

    pub fn remove(&mut self, Definition { schema, name, create, .. }: &Definition) -> Result<()> {
        if create.temporary {
            self.temporary.remove(name);
            return Ok(());
        }
        self.warehouse.update(|contents| {
            if let Some(schema) = contents.schemas.get_mut(schema) {
                schema.objects.remove(name);
            }
            let object = (schema.clone(), name.clone());
            for role in contents.roles.values_mut() {
                role.grants.remove(&object);
            }
            Ok(())
        })
    }

    pub fn create_schema(&mut self, name: &str, location: Option<String>, if_not_exists: bool) -> Result<()> {
        if self.warehouse.is_stored() && location.as_ref().is_some_and(|it| hide_secrets(it) != *it) {
            return Err(Error::new(format!(
                "the location of `{name}` holds a password or key, which the warehouse would keep"
            ))
            .with_help("give credentials in the store's own variables"));
        }
        let absolute = |path: String| if path.contains("://") { Ok(path.into()) } else { std::path::absolute(path) };
        let location = location.map(absolute).transpose().map_err(|error| Error::io("find the location", error))?;
        self.warehouse.update(|contents| {
            let stored = contents
                .schemas
                .entry(name.to_owned())
                .or_insert(Schema { location: location.clone(), ..Schema::default() });
            if if_not_exists || stored.location == location {
                return Ok(());
            }
            Err(Error::new(format!("the schema `{name}` exists already, with another location")).at_word(name))
        })
    }

    pub fn remove_schema(&mut self, name: &str) -> Result<()> {
        if self.current == name {
            self.current = DEFAULT_SCHEMA.into();
        }
        self.warehouse.update(|contents| {
            contents.schemas.remove(name);
            Ok(())
        })
    }

    pub fn use_schema(&mut self, name: &str) -> Result<()> {
        schema_in(&self.warehouse.read()?, name)?;
        self.current = name.to_owned();
        Ok(())
    }

    /// Where a managed table keeps its files.
    pub fn managed_directory(&mut self, definition: &Definition) -> Result<PathBuf> {
        let schema = partition::escape(&definition.schema);
        let name = partition::escape(&definition.name);
        Ok(match schema_in(&self.warehouse.read()?, &definition.schema)?.location.clone() {
            _ if definition.create.temporary => self.warehouse.scratch()?.join(format!("{name}.temporary")),
            Some(location) => location.join(name),
            None => self.warehouse.root()?.join(format!("{schema}.db")).join(name),
        })
    }

    /// The directory of the tables that last only for the session, if there are any.
    pub fn scratch(&self) -> Option<PathBuf> {
        self.warehouse.scratch_in_use().map(PathBuf::from)
    }
}

fn schema_in<'a>(contents: &'a WarehouseContents, name: &str) -> Result<&'a Schema> {
    contents.schemas.get(name).ok_or_else(|| Error::unknown("schema", name, contents.schemas.keys()))
}
