//! Counts a connection's prepared statements and portals, which the library keeps without limit.

use std::collections::HashMap;

use pgwire::api::DEFAULT_NAME;
use pgwire::api::store::PortalStore;
use pgwire::error::PgWireResult;
use pgwire::messages::PgWireFrontendMessage;
use pgwire::messages::extendedquery::TARGET_TYPE_BYTE_STATEMENT;

use super::failure;
use super::limits::{MAX_PORTALS, MAX_PREPARED_BYTES};

/// About what keeping a statement or a portal takes, beside the bytes of its message.
const OVERHEAD_BYTES: usize = 512;

#[derive(Default)]
pub struct Prepared {
    statements: Sizes,
    portals: Sizes,
}

#[derive(Default)]
struct Sizes {
    by_name: HashMap<String, usize>,
    total: usize,
    /// The names that have been closed, and are still in the library's store.
    closed: Vec<String>,
}

impl Sizes {
    fn insert(&mut self, name: &str, bytes: usize) {
        self.total += bytes;
        self.by_name.insert(name.to_owned(), bytes);
    }

    fn forget(&mut self, name: &str) {
        self.total -= self.by_name.remove(name).unwrap_or(0);
    }

    fn close_all(&mut self) {
        self.closed.extend(self.by_name.drain().map(|(name, _)| name));
        self.total = 0;
    }
}

impl Prepared {
    /// Takes note of a `message` of this many `bytes`, unless it would have the connection keep too much.
    pub fn admit(&mut self, message: &PgWireFrontendMessage, bytes: usize) -> PgWireResult<()> {
        let named = |name: &Option<String>| name.clone().unwrap_or_else(|| DEFAULT_NAME.to_owned());
        match message {
            PgWireFrontendMessage::Parse(parse) => {
                let name = named(&parse.name);
                self.statements.forget(&name);
                self.check_room(bytes)?;
                self.statements.insert(&name, bytes + OVERHEAD_BYTES);
            }
            PgWireFrontendMessage::Bind(bind) => {
                let name = named(&bind.portal_name);
                self.portals.forget(&name);
                if self.portals.by_name.len() >= MAX_PORTALS {
                    let message = format!("a connection may have {MAX_PORTALS} portals open");
                    return Err(failure("54000", message).hint("close some, or end the transaction").into());
                }
                // A portal keeps its statement, even once that is closed.
                let bytes = bytes + self.statements.by_name.get(&named(&bind.statement_name)).unwrap_or(&0);
                self.check_room(bytes)?;
                self.portals.insert(&name, bytes + OVERHEAD_BYTES);
            }
            PgWireFrontendMessage::Close(close) if close.target_type == TARGET_TYPE_BYTE_STATEMENT => {
                self.statements.forget(&named(&close.name));
            }
            PgWireFrontendMessage::Close(close) => self.portals.forget(&named(&close.name)),
            _ => {}
        }
        Ok(())
    }

    fn check_room(&self, bytes: usize) -> PgWireResult<()> {
        if self.statements.total + self.portals.total + bytes <= MAX_PREPARED_BYTES {
            return Ok(());
        }
        let message = format!("a connection's prepared statements may take {} MiB", MAX_PREPARED_BYTES >> 20);
        Err(failure("54000", message).hint("close some, or run DEALLOCATE ALL").into())
    }

    /// Closes one prepared statement, or all that have a name.
    pub fn deallocate(&mut self, name: Option<&str>) {
        let is_meant = |own: &&String| name.map_or(*own != DEFAULT_NAME, |name| *own == name);
        for name in self.statements.by_name.keys().filter(is_meant).cloned().collect::<Vec<_>>() {
            self.statements.forget(&name);
            self.statements.closed.push(name);
        }
    }

    pub fn close_portals(&mut self) {
        self.portals.close_all();
    }

    pub fn remove_closed(&mut self, store: &impl PortalStore) {
        self.statements.closed.drain(..).for_each(|name| store.rm_statement(&name));
        self.portals.closed.drain(..).for_each(|name| store.rm_portal(&name));
    }
}
