//! Writes whose rows go through the checkpoint, for destinations that have nowhere to stage them.
//!
//! The rows are decided before a database or a topic sees them. It may then refuse some: for a constraint, a trigger,
//! or a value that it cannot hold. Those are left out of the commit and become rejects.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch, StringArray};
use datafusion::arrow::compute::{cast, filter_record_batch};
use datafusion::arrow::datatypes::DataType;
use weir_core::Changes;
use weir_core::state::{StateReader, StateWriter};

use super::{RefusedRow, SinkWrite};
use crate::Result;
use crate::formats::{cell_text, row_text};

/// The kind of a [`Prepared`](super::Prepared) whose data is from [`LoggedRows::encode`].
pub const PREPARED_ROWS: &str = "rows";

/// Reasons are cut to this length, since a server's may quote the whole row.
const MAX_REASON_CHARS: usize = 300;

/// The reason for each refused row, by the row's number in its write. The delete of a row that could never be written
/// has no reason, since there is nothing to delete and nothing to report.
pub type Refusals = BTreeMap<usize, Option<String>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Delete,
    Insert,
}

/// Rows to delete or to insert, each with its number in the write.
#[derive(Clone)]
pub struct NumberedRows {
    pub operation: Operation,
    pub batch: RecordBatch,
    pub numbers: Vec<usize>,
}

/// The rows of one write. In both parts, deletes come before inserts.
pub struct LoggedRows {
    /// The changes that are final.
    pub closed: Vec<NumberedRows>,
    /// The [open rows](SinkWrite::open), which the next write undoes.
    pub open: Vec<NumberedRows>,
}

impl NumberedRows {
    pub fn len(&self) -> usize {
        self.numbers.len()
    }

    /// The rows for which `is_kept` has `true`.
    pub fn filter(&self, is_kept: Vec<bool>) -> Result<Self> {
        let kept = self.numbers.iter().zip(&is_kept).filter(|(_, is_kept)| **is_kept);
        let numbers = kept.map(|(number, _)| *number).collect();
        let batch = filter_record_batch(&self.batch, &BooleanArray::from(is_kept))?;
        Ok(Self { operation: self.operation, batch, numbers })
    }

    pub fn without(&self, refusals: &Refusals) -> Result<Self> {
        if refusals.is_empty() {
            return Ok(self.clone());
        }
        self.filter(self.numbers.iter().map(|number| !refusals.contains_key(number)).collect())
    }

    /// Adds the row at `index` to `refusals`.
    pub fn refuse(&self, index: usize, reason: &str, refusals: &mut Refusals) {
        let prefix = if self.operation == Operation::Delete { "the row cannot be deleted: " } else { "" };
        refusals.insert(self.numbers[index], Some(format!("{prefix}{reason:.MAX_REASON_CHARS$}")));
    }

    /// Adds the row at `index` to `refusals`, for a value that the destination cannot hold. A delete is refused in
    /// silence, since its insert was refused too.
    pub fn refuse_value(&self, index: usize, reason: &str, refusals: &mut Refusals) {
        match self.operation {
            Operation::Delete => _ = refusals.insert(self.numbers[index], None),
            Operation::Insert => self.refuse(index, reason, refusals),
        }
    }

    /// The rows that `encode` fails on, when they are tried one by one.
    pub fn unencodable<T>(&self, encode: impl Fn(&RecordBatch) -> Result<T>) -> Refusals {
        let mut refusals = Refusals::new();
        for index in 0..self.len() {
            if let Err(error) = encode(&self.batch.slice(index, 1)) {
                self.refuse_value(index, error.message(), &mut refusals);
            }
        }
        refusals
    }
}

impl LoggedRows {
    /// The bytes that the checkpoint keeps of `write`.
    pub fn encode(write: SinkWrite) -> Result<Vec<u8>> {
        let mut writer = StateWriter::default();
        writer.changes(&write.changes.into_changes()?);
        writer.changes(&write.open.unwrap_or_default().into_changes()?);
        writer.into_bytes()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut reader = StateReader::new(bytes)?;
        let mut numbers = 0..;
        let mut number_rows = |changes: Changes| {
            let mut part = Vec::new();
            for (operation, batches) in [(Operation::Delete, changes.deleted), (Operation::Insert, changes.inserted)] {
                for batch in batches {
                    let numbers = numbers.by_ref().take(batch.num_rows()).collect();
                    part.push(NumberedRows { operation, batch, numbers });
                }
            }
            part
        };
        let closed = number_rows(reader.changes()?);
        let open = number_rows(reader.changes()?);
        Ok(Self { closed, open })
    }

    pub fn iter(&self) -> impl Iterator<Item = &NumberedRows> {
        self.closed.iter().chain(&self.open)
    }

    pub fn is_empty(&self) -> bool {
        self.closed.is_empty() && self.open.is_empty()
    }

    /// The rows that `refusals` has a reason for.
    pub fn refused_rows(&self, refusals: &Refusals) -> Result<Vec<RefusedRow>> {
        let mut refused = Vec::new();
        if refusals.is_empty() {
            return Ok(refused);
        }
        for (part, is_open) in [(&self.closed, false), (&self.open, true)] {
            for rows in part {
                for (index, number) in rows.numbers.iter().enumerate() {
                    if let Some(Some(reason)) = refusals.get(number) {
                        let text = text_of(&rows.batch, index)?;
                        refused.push(RefusedRow { text, reason: reason.clone(), is_open });
                    }
                }
            }
        }
        Ok(refused)
    }
}

/// A row as CSV. A time that is too far away to be written down is shown as its number.
fn text_of(batch: &RecordBatch, row: usize) -> Result<Vec<u8>> {
    let printable = |(index, column): (usize, &ArrayRef)| {
        let mut value = column.slice(row, 1);
        if cell_text(&value).is_err() {
            value = cast(&value, &DataType::Int64).unwrap_or_else(|_| Arc::new(StringArray::from(vec!["?"])));
        }
        (index.to_string(), value)
    };
    row_text(&RecordBatch::try_from_iter(batch.columns().iter().enumerate().map(printable))?, 0)
}
