//! A streaming job's changes to a SQLite table, row by row.

use super::connection::{SqliteError, is_of_a_row};
use super::rows::RowWriter;
use super::target::SqliteTarget;
use super::{checksum, foreign_keys, undo};
use crate::connectors::database::{CommitRecord, Shape, TableWriter, Tally};
use crate::connectors::sink::logged_rows::{LoggedRows, NumberedRows, Operation, Refusals};
use crate::{Error, Result};

/// It goes on past a refused row, so that one attempt finds as many of them as it can.
pub struct SqliteWriter<'a> {
    target: &'a SqliteTarget,
    shape: &'a Shape,
    rows: RowWriter<'a>,
    refusals: Refusals,
    /// Whether foreign keys are to be checked for each row, from the next change on.
    needs_foreign_key_triggers: bool,
}

impl<'a> SqliteWriter<'a> {
    pub fn new(target: &'a SqliteTarget, shape: &'a Shape, checks_foreign_keys: bool) -> Result<Self> {
        target.create_if_absent(shape)?;
        target.add_missing_columns(shape)?;
        let rows = RowWriter::new(target, shape).map_err(target.failed())?;
        Ok(Self { target, shape, rows, refusals: Refusals::new(), needs_foreign_key_triggers: checks_foreign_keys })
    }

    /// Notes the refusal of a row, and fails on any other error.
    fn refuse(&mut self, rows: &NumberedRows, row: usize, error: rusqlite::Error) -> Result<()> {
        if !is_of_a_row(&error) {
            return Err(self.target.failed()(error));
        }
        rows.refuse(row, &error.to_string(), &mut self.refusals);
        Ok(())
    }

    /// Refuses those of `rows` that have no text, which `error` says there are, and returns the others.
    fn refuse_unencodable(&mut self, rows: &NumberedRows, error: Error) -> Result<NumberedRows> {
        let unencodable = rows.unencodable(|row| self.rows.cells(row));
        if unencodable.is_empty() {
            return Err(error);
        }
        let rest = rows.without(&unencodable);
        self.refusals.extend(unencodable);
        rest
    }

    fn upsert(&mut self, rows: &NumberedRows) -> Result<Tally> {
        let cells = match self.rows.cells(&rows.batch) {
            Ok(cells) => cells,
            Err(error) => {
                let rest = self.refuse_unencodable(rows, error)?;
                return self.upsert(&rest);
            }
        };
        let key = self.rows.key.clone();
        let keys = self.rows.key_cells(&rows.batch.project(&key)?)?;
        let mut tally = Tally::default();
        for row in 0..rows.len() {
            match self.rows.upsert(&cells, &keys, row) {
                Ok(true) => {
                    let summed =
                        cells.row(row).enumerate().filter(|(column, _)| key.is_empty() || key.contains(column));
                    tally += Tally { rows: 1, sum: checksum::of_cells(summed.map(|(_, value)| value)) };
                }
                Ok(false) => {}
                Err(error) => self.refuse(rows, row, error)?,
            }
            if !self.target.is_in_transaction() {
                break;
            }
        }
        Ok(tally)
    }

    fn delete(&mut self, rows: &NumberedRows) -> Result<Tally> {
        let keys = match self.rows.key_cells(&rows.batch) {
            Ok(keys) => keys,
            Err(error) => {
                let rest = self.refuse_unencodable(rows, error)?;
                return self.delete(&rest);
            }
        };
        let mut tally = Tally::default();
        for row in 0..rows.len() {
            match self.rows.delete(&keys, row) {
                Ok(deleted) => {
                    for key in deleted {
                        tally += Tally { rows: 1, sum: checksum::of_cells(key.iter()) }.negated();
                    }
                }
                Err(error) => self.refuse(rows, row, error)?,
            }
            if !self.target.is_in_transaction() {
                break;
            }
        }
        Ok(tally)
    }
}

impl TableWriter for SqliteWriter<'_> {
    type Failure = SqliteError;

    fn check_key(&self) -> Result<(), SqliteError> {
        Ok(self.target.check_key(self.shape)?)
    }

    /// SQLite has no privileges but those of its file, and the transaction has begun.
    fn check_privileges(&self) -> Result<(), SqliteError> {
        Ok(())
    }

    fn change(&mut self, part: &[NumberedRows]) -> Result<Tally, SqliteError> {
        if std::mem::take(&mut self.needs_foreign_key_triggers) {
            foreign_keys::check_at_once(&self.target.database, &self.target.table).map_err(self.target.failed())?;
        }
        let mut tally = Tally::default();
        for rows in part {
            tally += match rows.operation {
                Operation::Delete => self.delete(rows)?,
                Operation::Insert => self.upsert(rows)?,
            };
            // A constraint or a trigger with `ROLLBACK` in it ends the whole transaction.
            if !self.target.is_in_transaction() {
                break;
            }
        }
        if !self.refusals.is_empty() {
            return Err(SqliteError::Refused(std::mem::take(&mut self.refusals)));
        }
        Ok(tally)
    }

    fn save_undo(&self, open: &[NumberedRows]) -> Result<(), SqliteError> {
        Ok(undo::save(self.target, self.shape, &self.rows, open)?)
    }

    fn undo(&self) -> Result<i64, SqliteError> {
        Ok(undo::apply(self.target)?)
    }

    fn summed_columns(&self) -> Vec<String> {
        checksum::summed_columns(self.shape)
    }

    /// The checksum lasts through an edit that adds columns, since NULL adds nothing to it. Other edits end it.
    fn update_progress(&self, progress: &mut CommitRecord, _: &LoggedRows, _: i64) -> Result<(), SqliteError> {
        let Some(checksum) = &mut progress.checksum else { return Ok(()) };
        let columns = self.summed_columns();
        let has_only_gained = self.shape.key.is_empty() && checksum.columns.iter().all(|old| columns.contains(old));
        if has_only_gained {
            checksum.columns = columns;
        } else if checksum.columns != columns {
            progress.checksum = None;
        }
        Ok(())
    }
}
