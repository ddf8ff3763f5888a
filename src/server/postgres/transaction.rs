//! A connection's settings, and how its transactions undo them.
//!
//! weir's tables have no transactions, but settings do, as in PostgreSQL. Outside `BEGIN` and `COMMIT`, the statements
//! of one message, or those up to a Sync, are an *implicit* transaction.

use std::time::Duration;

use pgwire::error::PgWireResult;
use pgwire::messages::response::TransactionStatus;

use super::command::{Assignment, Command};
use super::failure;
use super::limits::MAX_SAVEPOINTS;
use super::settings::{self, Setting, Values, parse_time, time_text};

#[derive(Clone, Default)]
struct ChangedSettings {
    /// The values of `SET`, which stay once they are committed.
    session: Values,
    /// The values of `SET LOCAL`, which end with the transaction.
    local: Values,
}

#[derive(Clone)]
pub struct Transaction {
    pub status: TransactionStatus,
    /// The values at the login, to which `RESET` returns.
    initial: Values,
    committed: Values,
    current: ChangedSettings,
    savepoints: Vec<(String, ChangedSettings)>,
    /// The role's time limit, which `statement_timeout` can lower and not raise.
    max_statement_time: Option<Duration>,
}

impl Transaction {
    pub fn new(initial: Values, max_statement_time: Option<Duration>) -> Self {
        Self {
            status: TransactionStatus::Idle,
            initial,
            committed: Values::new(),
            current: ChangedSettings::default(),
            savepoints: Vec::new(),
            max_statement_time,
        }
    }

    fn assigned(&self, name: &str) -> Option<&str> {
        [&self.current.local, &self.current.session, &self.initial].iter().find_map(|it| it.get(name)).map(|it| &**it)
    }

    /// The value that is in force.
    pub fn get(&self, name: &str) -> String {
        match (name, self.assigned(name)) {
            (settings::STATEMENT_TIMEOUT, _) => time_text(self.statement_time().unwrap_or_default()),
            (_, Some(value)) => value.to_owned(),
            (settings::READ_ONLY, None) => self.get(settings::DEFAULT_READ_ONLY),
            (settings::ISOLATION, None) => self.get(settings::DEFAULT_ISOLATION),
            (_, None) => Setting::find(name).map_or("", |setting| setting.default).to_owned(),
        }
    }

    /// The duration that the setting `name` holds. `None` if it sets no limit.
    pub fn time(&self, name: &str) -> Option<Duration> {
        self.assigned(name).and_then(parse_time).filter(|time| !time.is_zero())
    }

    pub fn statement_time(&self) -> Option<Duration> {
        self.time(settings::STATEMENT_TIMEOUT).into_iter().chain(self.max_statement_time).min()
    }

    pub fn assign(&mut self, (name, value): Assignment, is_local: bool) {
        let is_local = is_local || [settings::READ_ONLY, settings::ISOLATION].contains(&name);
        let initial = self.initial.get(name).cloned().or_else(|| Some(Setting::find(name)?.default.to_owned()));
        let value = value.or(initial).unwrap_or_default();
        if is_local {
            self.current.local.insert(name, value);
        } else {
            self.current.local.remove(name);
            self.current.session.insert(name, value);
        }
    }

    pub fn check_not_failed(&self) -> PgWireResult<()> {
        if self.status != TransactionStatus::Error {
            return Ok(());
        }
        Err(failure("25P02", "current transaction is aborted, commands ignored until end of transaction block").into())
    }

    /// Fails unless a statement may change a table now.
    pub fn check_writable(&self) -> PgWireResult<()> {
        if self.get(settings::READ_ONLY) == "on" {
            return Err(failure("25006", "nothing can be changed in a read-only transaction")
                .hint("SET default_transaction_read_only = off")
                .into());
        }
        if self.status != TransactionStatus::Idle {
            return Err(failure("0A000", "weir has no transactions, so this could not be rolled back")
                .hint("turn autocommit on")
                .into());
        }
        Ok(())
    }

    /// Does the part of `command` that concerns the settings and the transaction.
    pub fn run(&mut self, command: &Command) -> PgWireResult<()> {
        if !matches!(command, Command::End { .. } | Command::RollbackTo(_)) {
            self.check_not_failed()?;
        }
        match command {
            Command::Begin(modes) => {
                self.status = TransactionStatus::Transaction;
                for mode in modes {
                    self.assign(mode.clone(), true);
                }
            }
            &Command::End { commits, chains } => {
                self.end(commits && self.status != TransactionStatus::Error);
                if chains {
                    self.status = TransactionStatus::Transaction;
                }
            }
            Command::Savepoint(_) if self.status == TransactionStatus::Idle => {
                return Err(failure("25P01", "SAVEPOINT can only be used in transaction blocks").into());
            }
            Command::Savepoint(name) => {
                // Some drivers set one before each statement, and release none.
                if self.savepoints.len() == MAX_SAVEPOINTS {
                    self.savepoints.remove(0);
                }
                self.savepoints.push((format!("{name:.63}"), self.current.clone()));
            }
            Command::Release(name) => self.savepoints.truncate(self.savepoint(name)?),
            Command::RollbackTo(name) => {
                let position = self.savepoint(name)?;
                self.savepoints.truncate(position + 1);
                self.current = self.savepoints[position].1.clone();
                self.status = TransactionStatus::Transaction;
            }
            Command::Set { assignments, is_local } => {
                for assignment in assignments {
                    self.assign(assignment.clone(), *is_local);
                }
            }
            Command::DiscardAll if self.status != TransactionStatus::Idle => {
                return Err(failure("25001", "DISCARD ALL cannot run inside a transaction block").into());
            }
            Command::ResetAll | Command::DiscardAll => {
                self.current.session.clear();
                self.current.local.retain(|name, _| [settings::READ_ONLY, settings::ISOLATION].contains(name));
            }
            Command::Show(_) | Command::DiscardTemporary | Command::Deallocate(_) | Command::Needless => {}
        }
        Ok(())
    }

    fn savepoint(&self, name: &str) -> PgWireResult<usize> {
        let name = format!("{name:.63}");
        let position = self.savepoints.iter().rposition(|(own, _)| *own == name);
        position.ok_or_else(|| failure("3B001", format!("savepoint \"{name}\" does not exist")).into())
    }

    fn end(&mut self, commits: bool) {
        if commits {
            self.committed = self.current.session.clone();
        }
        self.current = ChangedSettings { session: self.committed.clone(), local: Values::new() };
        self.savepoints.clear();
        self.status = TransactionStatus::Idle;
    }

    /// Commits an implicit transaction, at the end of a message or at a Sync.
    pub fn commit_if_implicit(&mut self) {
        if self.status == TransactionStatus::Idle {
            self.end(true);
        }
    }

    /// After an error, rolls an implicit transaction back, or marks an explicit one as failed.
    pub fn fail(&mut self) {
        if self.status == TransactionStatus::Idle {
            self.end(false);
        } else {
            self.status = TransactionStatus::Error;
        }
    }
}
