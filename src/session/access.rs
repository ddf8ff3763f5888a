//! What a client of `weir serve` may do. Every table passes through [`Resolver::check_readable`], by any route.

use std::collections::BTreeSet;

use super::Session;
use super::resolve::Resolver;
use crate::catalog::{Catalog, DEFAULT_SCHEMA};
use crate::error::Pointer;
use crate::sql::{ObjectKind, RoleChange, Show, Statement, Subject, TableName};
use crate::{Error, ErrorKind, Result};

/// Who runs a session's statements.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Access {
    /// Whoever started the process.
    #[default]
    Owner,
    /// A client, who may do anything but wait for a stream.
    Admin,
    Role(String),
}

fn denied(what: impl std::fmt::Display) -> Error {
    Error::new(format!("permission denied: {what}")).with_kind(ErrorKind::PermissionDenied)
}

impl Session {
    /// What its role may read now. `None` for everything.
    pub(crate) fn grants(&self) -> Result<Option<BTreeSet<(String, String)>>> {
        let Access::Role(name) = &self.access else { return Ok(None) };
        let role = self.catalog.lock().roles()?.remove(name).ok_or_else(|| denied("this role has been dropped"))?;
        Ok(Some(role.grants))
    }

    pub(crate) fn check_allowed(&self, statement: &Statement) -> Result<()> {
        let Some(grants) = self.grants()? else { return Ok(()) };
        let may_see = |schema: String| schema == DEFAULT_SCHEMA || grants.iter().any(|(own, _)| *own == schema);
        let is_allowed = match statement {
            Statement::Describe(Subject::Table(name)) => matches!(TableName::of(name)?, TableName::Named(..)),
            Statement::Use(schema) | Statement::Show(Show::Objects(_, Some(schema), _)) => {
                may_see(schema.value.to_lowercase())
            }
            Statement::Query(..)
            | Statement::Describe(Subject::Query(_))
            | Statement::Show(Show::Schemas | Show::Objects(..) | Show::Functions(_))
            | Statement::SetTimeZone(_)
            | Statement::Needless => true,
            _ => false,
        };
        if is_allowed { Ok(()) } else { Err(denied("a role can only query the tables that it is granted")) }
    }

    /// `error` as its client may hear it. One about stored data may name files, or quote rows that a view hides.
    pub(crate) fn redact_for_role(&self, error: Error) -> Error {
        match (&self.access, error.pointer()) {
            (Access::Role(name), Pointer::Data) if !error.is_interrupted() => {
                tracing::warn!("a query of the role {name} failed: {error}");
                Error::new("a table could not be read").with_help("the server's log has the cause")
            }
            _ => error,
        }
    }
}

impl Resolver<'_> {
    /// Whether a role has written the name that is being resolved. A view reads its own tables as its owner.
    pub fn is_restricted(&self) -> bool {
        matches!(self.session.access, Access::Role(_)) && self.views.is_empty()
    }

    pub fn check_readable(&self, name: &TableName) -> Result<()> {
        self.check_granted(name)?;
        self.check_current(name)
    }

    /// Fails if `name` is a materialized view that has stopped, so that no client takes its rows for current.
    fn check_current(&self, name: &TableName) -> Result<()> {
        let Ok(view) = Catalog::qualify(name, &self.schema) else { return Ok(()) };
        let Some(cause) = self.session.view_failures.lock().get(&view).cloned() else { return Ok(()) };
        if self.session.access == Access::Owner || !self.definition(name)?.create.materialized {
            return Ok(());
        }
        let stopped = format!("the materialized view `{}` has stopped, so its rows are out of date", view.1);
        Err(match self.session.access {
            Access::Role(_) => Error::new(stopped).with_help("the server's log has the cause"),
            _ => Error::new(format!("{stopped}: {cause}"))
                .with_help("mend the cause and restart the server, or start over with CREATE OR REPLACE"),
        })
    }

    /// The answer is the same for a table that does not exist.
    fn check_granted(&self, name: &TableName) -> Result<()> {
        match name {
            _ if !self.is_restricted() => Ok(()),
            TableName::Location(_) => Err(denied("a role cannot name a file or an address")),
            TableName::Named(_, table) => {
                let object = Catalog::qualify(name, &self.schema)?;
                let grants = self.session.grants()?;
                if grants.is_some_and(|grants| grants.contains(&object)) {
                    return Ok(());
                }
                Err(denied(format_args!("`{table}` is not granted to this role")).at_word(table))
            }
        }
    }

    pub fn change_role(&self, change: RoleChange) -> Result<()> {
        let catalog = || self.session.catalog.lock();
        match change {
            RoleChange::Create { name, password, if_not_exists } => {
                catalog().create_role(&name, &password, if_not_exists)
            }
            RoleChange::Password { name, password } => catalog().set_password(&name, &password),
            RoleChange::Drop { name, if_exists } => catalog().drop_role(&name, if_exists),
            RoleChange::Grant { objects, roles, is_granted } => {
                let object = |name| match self.definition(&TableName::of(name)?)? {
                    it if it.create.temporary || it.create.kind == ObjectKind::Stream => {
                        Err(Error::new(format!("`{}` is a stream or temporary, so no client can read it", it.name))
                            .with_help("grant a table, a view or a materialized view")
                            .at_word(&it.name))
                    }
                    it => Ok((it.schema, it.name)),
                };
                let objects = objects.iter().map(object).collect::<Result<Vec<_>>>()?;
                catalog().set_grants(&roles, &objects, is_granted)
            }
        }
    }
}
