//! Several statements in one message are one transaction in PostgreSQL: if one fails, none applies.
//!
//! weir cannot take a change back. So a message in which anything follows a change is first rehearsed on a copy of the
//! catalog, and is refused whole if it fails there, or if what follows could fail for what is in the rows.

use pgwire::error::{PgWireError, PgWireResult};

use super::client::{Client, apply_setting};
use super::command::Command;
use super::failure;
use super::request::{Kind, Request};
use crate::session::Access;
use crate::sql::{ObjectKind, Statement};

fn cannot_follow(request: &Request) -> PgWireError {
    let message = format!(
        "nothing was run: {} follows a change in this message, and weir could not take that change back",
        request.tag()
    );
    failure("0A000", message).hint("send these statements one at a time").into()
}

/// Whether it reads or writes rows, so that only running it shows whether it fails.
fn touches_rows(statement: &Statement) -> bool {
    match statement {
        Statement::Query(..) | Statement::Insert(_) | Statement::Explain { .. } => true,
        Statement::Create(create) => create.kind == ObjectKind::Table && create.query.is_some() && !create.materialized,
        _ => false,
    }
}

impl Client {
    /// Fails if running `requests` in turn might leave only some of their changes.
    pub async fn rehearse(&self, requests: &[Request]) -> PgWireResult<()> {
        let Some((_, before_last)) = requests.split_last() else { return Ok(()) };
        let is_change = |request: &Request| {
            request.kind == Kind::Weir && self.parse(request, &[]).is_ok_and(|(statement, _)| statement.has_effects())
        };
        if self.access != Access::Admin || !before_last.iter().any(is_change) {
            return Ok(());
        }
        let trial = self.session.trial()?;
        let mut transaction = self.transaction.lock().clone();
        let mut removed = Vec::new();
        let mut has_changed = false;
        for request in requests {
            match &request.kind {
                Kind::Catalog | Kind::Command(Command::Begin(_) | Command::End { commits: false, .. })
                    if has_changed =>
                {
                    return Err(cannot_follow(request));
                }
                Kind::Catalog => {}
                Kind::Command(command) => {
                    transaction.run(command)?;
                    self.follow_search_path(&trial, &transaction)?;
                    // What has been committed stays in PostgreSQL too.
                    has_changed &= !matches!(command, Command::End { .. });
                }
                Kind::Weir => {
                    let (statement, script) = self.admit(request, &[], &trial, &transaction)?;
                    if has_changed && touches_rows(&statement) {
                        return Err(cannot_follow(request));
                    }
                    has_changed |= statement.has_effects();
                    let names = self.port.views.removed_by(&statement, &trial)?;
                    if !apply_setting(&statement, &trial, &mut transaction)? {
                        trial.execute(script).await?;
                    }
                    if !names.is_empty() {
                        removed.extend(names);
                        self.port.views.check_others(&trial, &removed).await?;
                    }
                }
            }
        }
        Ok(())
    }
}
