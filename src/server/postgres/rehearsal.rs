//! Several statements in one message are one transaction in PostgreSQL: if one fails, none applies.
//!
//! weir can roll back only the creation of an object, by dropping it. So a message in which anything follows a change
//! is first rehearsed on a copy of the catalog. It is refused whole if it fails there, or if a change that cannot be
//! rolled back is followed by a statement that could fail for what is in the rows.

use std::ops::Range;

use datafusion::sql::sqlparser::ast::ObjectName;
use pgwire::error::{PgWireError, PgWireResult};

use super::client::{Client, apply_setting};
use super::command::Command;
use super::failure;
use super::request::{Kind, Request};
use crate::catalog::Definition;
use crate::session::Access;
use crate::sql::{ObjectKind, Statement, TableName, Target};
use crate::types::sql_identifier;
use crate::{Script, Session};

/// How to roll back the changes of a message, if one of its statements fails.
#[derive(Default)]
pub struct Undo {
    /// A `DROP` for each object that the message creates, in order.
    drops: Vec<String>,
    /// For each statement, the range of `drops` that rolls back the changes before it. Empty if they cannot be.
    before: Vec<Range<usize>>,
}

/// What a statement changes.
enum Change {
    /// Nothing, or only the rows of a table that the message itself has created.
    Harmless,
    /// A new object. The text is the SQL that drops it again.
    Creation(String),
    /// Anything else, which cannot be rolled back.
    Lasting,
}

fn cannot_follow(request: &Request) -> PgWireError {
    let message =
        format!("nothing was run: {} follows a change in this message that weir could not roll back", request.tag());
    failure("0A000", message).hint("send these statements one at a time").into()
}

/// Whether `statement` reads or writes rows, so that only running it shows whether it fails.
fn touches_rows(statement: &Statement) -> bool {
    match statement {
        Statement::Query(..) | Statement::Insert(_) | Statement::Explain { .. } => true,
        Statement::Create(create) => create.kind == ObjectKind::Table && create.query.is_some() && !create.materialized,
        _ => false,
    }
}

/// What `name` stands for in `session`, if anything.
fn find(name: &ObjectName, session: &Session) -> Option<Definition> {
    let catalog = session.catalog();
    let name = catalog.search(&TableName::of(name).ok()?).ok()?;
    catalog.get(&name, catalog.current_schema()).ok()
}

fn drop_statement(object: &Definition) -> String {
    let kind = if object.create.kind == ObjectKind::View { "VIEW" } else { "TABLE" };
    let schema = if object.create.temporary { String::new() } else { format!("{}.", sql_identifier(&object.schema)) };
    format!("DROP {kind} IF EXISTS {schema}{}", sql_identifier(&object.name))
}

/// Tries `statement` out in the session `trial`. `drops` are those of the objects that are new so far.
async fn try_out(statement: &Statement, script: Script, trial: &Session, drops: &[String]) -> PgWireResult<Change> {
    let is_new = |object: &Definition| drops.contains(&drop_statement(object));
    let harmless_if = |is_harmless: bool| if is_harmless { Change::Harmless } else { Change::Lasting };
    let change = match statement {
        Statement::Create(create) if create.materialized => Change::Lasting,
        Statement::Create(create) => {
            let old = find(&create.name, trial);
            trial.execute(script).await?;
            let Some(made) = find(&create.name, trial) else { return Ok(Change::Lasting) };
            return Ok(match old {
                Some(old) => harmless_if(!create.or_replace && old.entry == made.entry),
                // Rows that it writes elsewhere would outlast a DROP.
                None if touches_rows(statement) && !made.is_managed() => Change::Lasting,
                None => Change::Creation(drop_statement(&made)),
            });
        }
        Statement::CreateSchema { name, .. } => {
            let name = name.value.to_lowercase();
            if trial.catalog().schemas()?.contains(&name) {
                Change::Harmless
            } else {
                Change::Creation(format!("DROP SCHEMA IF EXISTS {}", sql_identifier(&name)))
            }
        }
        Statement::Insert(insert) if let Target::Table(name) = &insert.target => {
            harmless_if(find(name, trial).is_some_and(|table| table.is_managed() && is_new(&table)))
        }
        Statement::Drop { names, .. } => harmless_if(names.iter().all(|name| find(name, trial).is_none())),
        other => harmless_if(!other.has_effects()),
    };
    trial.execute(script).await?;
    Ok(change)
}

impl Client {
    /// Fails if running `requests` in turn might leave only some of their changes.
    pub async fn rehearse(&self, requests: &[Request]) -> PgWireResult<Undo> {
        let mut undo = Undo::default();
        let Some((_, before_last)) = requests.split_last() else { return Ok(undo) };
        let is_change = |request: &Request| {
            request.kind == Kind::Weir && self.parse(request, &[]).is_ok_and(|(statement, _)| statement.has_effects())
        };
        if self.access != Access::Admin || !before_last.iter().any(is_change) {
            return Ok(undo);
        }
        let trial = self.session.trial()?;
        let mut transaction = self.transaction.lock().clone();
        let mut removed = Vec::new();
        let mut has_lasting_change = false;
        // How many of the drops are of objects that have been committed.
        let mut committed = 0;
        for request in requests {
            let uncommitted = committed..undo.drops.len();
            let has_changed = has_lasting_change || !uncommitted.is_empty();
            undo.before.push(if has_lasting_change { 0..0 } else { uncommitted });
            match &request.kind {
                Kind::Command(Command::Begin(_) | Command::End { commits: false, .. }) if has_changed => {
                    return Err(cannot_follow(request));
                }
                Kind::Catalog if has_lasting_change => return Err(cannot_follow(request)),
                Kind::Catalog => {}
                Kind::Command(command) => {
                    transaction.run(command)?;
                    self.follow_search_path(&trial, &transaction)?;
                    // What has been committed stays in PostgreSQL too.
                    if matches!(command, Command::End { .. }) {
                        has_lasting_change = false;
                        committed = undo.drops.len();
                    }
                }
                Kind::Weir => {
                    let (statement, script) = self.admit(request, &[], &trial, &transaction)?;
                    if has_lasting_change && touches_rows(&statement) {
                        return Err(cannot_follow(request));
                    }
                    let names = self.port.views.removed_by(&statement, &trial)?;
                    if !apply_setting(&statement, &trial, &mut transaction)? {
                        match try_out(&statement, script, &trial, &undo.drops[committed..]).await? {
                            Change::Harmless => {}
                            Change::Creation(drop) => undo.drops.push(drop),
                            Change::Lasting => has_lasting_change = true,
                        }
                    }
                    if !names.is_empty() {
                        removed.extend(names);
                        self.port.views.check_others(&trial, &removed).await?;
                    }
                }
            }
        }
        Ok(undo)
    }

    /// Rolls back the changes before the statement at `index`, which has failed. Returns whether it has done so.
    pub async fn roll_back(&self, undo: &Undo, index: usize) -> bool {
        let drops = &undo.drops[undo.before.get(index).cloned().unwrap_or_default()];
        for sql in drops.iter().rev() {
            if self.session.without_caches().execute(Script::from(sql.clone()).without_variables()).await.is_err() {
                return false;
            }
        }
        !drops.is_empty()
    }
}
