//! Where the catalog is kept: in `catalog.json` of a warehouse directory, or in memory.
//!
//! A change locks the directory, reads the file afresh and replaces it in one step. So processes
//! that share a warehouse never lose each other's changes, and a reader needs no lock. In an
//! object store, a conditional write does the work of the lock.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use object_store::PutMode;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::DEFAULT_SCHEMA;
use super::roles::Role;
use crate::connectors::object_store::address_of;
use crate::connectors::remote::Store;
use crate::disk::{lock_directory, none_if_missing, replace_private_file};
use crate::{Error, Result};

const VERSION: u32 = 1;
const FILE: &str = "catalog.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WarehouseContents {
    version: u32,
    pub schemas: BTreeMap<String, Schema>,
    #[serde(default)]
    pub roles: BTreeMap<String, Role>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Schema {
    pub location: Option<PathBuf>,
    pub objects: BTreeMap<String, Entry>,
}

/// What is stored of a table, stream or view.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Its `CREATE` statement. `${env:…}` stays as it was written, since it may be a secret.
    pub sql: String,
    /// The directory that its relative paths start at.
    pub directory: PathBuf,
    /// The schema that its unqualified names are in.
    pub schema: String,
    /// For `CREATE TABLE AS`, the query's columns as SQL.
    pub columns: Option<String>,
    /// Whether its DDL chooses its dialect. What weir's first release stored is in weir's own, whatever it says.
    #[serde(default)]
    pub has_dialect: bool,
}

#[derive(Debug)]
pub struct Warehouse {
    directory: Option<PathBuf>,
    /// The contents, until there is a file of them.
    memory: WarehouseContents,
    scratch: Option<TempDir>,
}

impl Warehouse {
    pub fn open(directory: Option<PathBuf>, trial: bool) -> Result<Self> {
        let schemas = [(DEFAULT_SCHEMA.to_owned(), Schema::default())].into();
        let memory = WarehouseContents { version: VERSION, schemas, roles: BTreeMap::new() };
        let mut warehouse = Self { directory, memory, scratch: None };
        warehouse.memory = warehouse.read()?;
        if trial {
            warehouse.directory = None;
        }
        Ok(warehouse)
    }

    pub fn is_stored(&self) -> bool {
        self.directory.is_some()
    }

    fn store(&self) -> Result<Option<Store>> {
        let Some(directory) = &self.directory else { return Ok(None) };
        address_of(directory)?.map(|address| address.store()).transpose()
    }

    pub fn read(&self) -> Result<WarehouseContents> {
        self.read_version().map(|(contents, _)| contents)
    }

    /// Also gives how to write the object, if it is one, so that no change in between is lost.
    fn read_version(&self) -> Result<(WarehouseContents, PutMode)> {
        let Some(path) = self.directory.as_ref().map(|directory| directory.join(FILE)) else {
            return Ok((self.memory.clone(), PutMode::Create));
        };
        let found = match self.store()? {
            Some(store) => {
                store.get(FILE).map(|it| it.map(|(bytes, version)| (bytes.into(), PutMode::Update(version))))
            }
            None => none_if_missing(fs::read(&path).map(|bytes| (bytes, PutMode::Create))),
        };
        let Some((bytes, mode)) = found.map_err(|error| Error::io(format_args!("read {}", path.display()), error))?
        else {
            return Ok((self.memory.clone(), PutMode::Create));
        };
        let damaged = |error| {
            Error::in_data(format!("{} is damaged: {error}", path.display())).with_help("restore it from a backup")
        };
        let json: serde_json::Value = serde_json::from_slice(&bytes).map_err(damaged)?;
        match json["version"].as_u64() {
            Some(version) if version > VERSION.into() => Err(Error::in_data(format!(
                "{} has format {version}, and this weir knows only {VERSION}",
                path.display()
            ))
            .with_help("upgrade weir")),
            _ => Ok((serde_json::from_value(json).map_err(damaged)?, mode)),
        }
    }

    pub fn update(&mut self, change: impl FnOnce(&mut WarehouseContents) -> Result<()>) -> Result<()> {
        let Some(directory) = &self.directory else { return change(&mut self.memory) };
        let failed = |error| Error::io(format_args!("write the warehouse {}", directory.display()), error);
        let store = self.store()?;
        let _lock = if store.is_none() {
            fs::create_dir_all(directory).map_err(failed)?;
            Some(lock_directory(directory).map_err(failed)?)
        } else {
            None
        };
        let (mut contents, mode) = self.read_version()?;
        change(&mut contents)?;
        let json = serde_json::to_vec_pretty(&contents).map_err(|error| failed(error.into()))?;
        let written = match store {
            Some(store) => store.put(FILE, json, mode),
            None => replace_private_file(&directory.join(FILE), &json),
        };
        match written {
            Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle => {
                Err(Error::in_data("another process has just changed the warehouse")
                    .with_help("run the statement again"))
            }
            written => written.map_err(failed),
        }
    }

    /// The directory of the managed tables.
    pub fn root(&mut self) -> Result<PathBuf> {
        self.directory.clone().map_or_else(|| self.scratch().map(Path::to_owned), Ok)
    }

    pub fn scratch_in_use(&self) -> Option<&Path> {
        self.scratch.as_ref().map(TempDir::path)
    }

    /// A directory that lasts for the session.
    pub fn scratch(&mut self) -> Result<&Path> {
        let scratch = self.scratch.take().map_or_else(|| TempDir::with_prefix("weir-"), Ok);
        Ok(self.scratch.insert(scratch.map_err(|error| Error::io("make a temporary directory", error))?).path())
    }
}
