//! Who may log in, and what each may read.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Catalog;
use super::password::Verifier;
use crate::{Error, Result};

/// The login that may do anything. Its password is never stored.
pub const ADMIN: &str = "admin";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Role {
    pub verifier: Verifier,
    /// The schema and the name of each table or view that it may read.
    pub grants: BTreeSet<(String, String)>,
}

fn known<'a>(roles: &'a mut BTreeMap<String, Role>, name: &str) -> Result<&'a mut Role> {
    let unknown = Error::unknown("role", name, roles.keys());
    roles.get_mut(name).ok_or(unknown)
}

fn verifier(password: &str) -> Result<Verifier> {
    if password.is_empty() {
        Err(Error::new("a password cannot be empty").at_word("password"))
    } else {
        Verifier::new(password)
    }
}

impl Catalog {
    pub fn roles(&self) -> Result<BTreeMap<String, Role>> {
        Ok(self.warehouse.read()?.roles)
    }

    /// The same statement may run again, as it does when a job is restarted.
    pub fn create_role(&mut self, name: &str, password: &str, if_not_exists: bool) -> Result<()> {
        if name == ADMIN {
            return Err(Error::new("`admin` is built in")
                .with_help("give it a password with WEIR_ADMIN_PASSWORD")
                .at_word(name));
        }
        let new = Role { verifier: verifier(password)?, grants: BTreeSet::new() };
        self.warehouse.update(|contents| {
            let stored = &contents.roles.entry(name.to_owned()).or_insert(new.clone()).verifier;
            if if_not_exists || *stored == new.verifier || stored.accepts(password) {
                return Ok(());
            }
            Err(Error::new(format!("the role `{name}` exists already, with another password"))
                .with_help("first change that with ALTER ROLE, from a client or with `weir run --warehouse`")
                .at_word(name))
        })
    }

    pub fn set_password(&mut self, name: &str, password: &str) -> Result<()> {
        let verifier = verifier(password)?;
        self.warehouse.update(|contents| {
            known(&mut contents.roles, name)?.verifier = verifier;
            Ok(())
        })
    }

    pub fn drop_role(&mut self, name: &str, if_exists: bool) -> Result<()> {
        self.warehouse.update(|contents| match contents.roles.remove(name) {
            None if !if_exists => known(&mut contents.roles, name).map(drop),
            _ => Ok(()),
        })
    }

    pub fn set_grants(&mut self, roles: &[String], objects: &[(String, String)], is_granted: bool) -> Result<()> {
        self.warehouse.update(|contents| {
            roles.iter().try_for_each(|name| known(&mut contents.roles, name).map(drop))?;
            for (_, role) in contents.roles.iter_mut().filter(|(name, _)| roles.contains(name)) {
                role.grants.retain(|object| !objects.contains(object));
                if is_granted {
                    role.grants.extend(objects.iter().cloned());
                }
            }
            Ok(())
        })
    }
}
