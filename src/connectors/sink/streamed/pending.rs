//! The rows of a streaming job's write to a database or a topic, and those of them that the server refuses.
//!
//! Rows are committed to the checkpoint before the server sees them. It may then refuse some: for a constraint, a
//! trigger, or a value that it cannot hold. Those are left out of the write and become rejects.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch, StringArray};
use datafusion::arrow::compute::{cast, filter_record_batch};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, SortField};

use crate::Result;
use crate::connectors::sink::shape::Shape;
use crate::formats::{cell_text, row_text};
use crate::operators::{Changes, StateReader};

/// A server's reason may quote the whole row.
const MAX_REASON_CHARS: usize = 300;

/// The reason for each refused row, by its number. The delete of a row that could never be written has none, since
/// there is nothing to delete and nothing to report.
pub type Refusals = BTreeMap<usize, Option<String>>;

/// A refused row, ready for the rejects file.
pub struct RefusedRow {
    pub text: Vec<u8>,
    pub reason: String,
    /// Whether it is a row of an open window, which the next run writes again.
    pub is_open: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Delete,
    Insert,
}

/// Rows that go or come, each with its number in the write.
#[derive(Clone)]
pub struct NumberedRows {
    pub operation: Operation,
    pub batch: RecordBatch,
    pub numbers: Vec<usize>,
}

/// In both parts, deletes come before inserts.
pub struct PendingWrite {
    pub closed: Vec<NumberedRows>,
    /// What the end of a `--drain` gives, and the next write takes back.
    pub open: Vec<NumberedRows>,
}

impl NumberedRows {
    fn keep(&self, is_kept: &[bool]) -> Result<Self> {
        let numbers = self.numbers.iter().zip(is_kept).filter(|(_, is_kept)| **is_kept).map(|(number, _)| *number);
        let batch = filter_record_batch(&self.batch, &BooleanArray::from(is_kept.to_vec()))?;
        Ok(Self { operation: self.operation, batch, numbers: numbers.collect() })
    }

    pub fn without(&self, refusals: &Refusals) -> Result<Self> {
        if refusals.is_empty() {
            return Ok(self.clone());
        }
        self.keep(&self.numbers.iter().map(|number| !refusals.contains_key(number)).collect::<Vec<_>>())
    }

    /// The refusal of the row at `index` for its values, which is silent for a delete.
    pub fn refusal_of_value(&self, index: usize, reason: &str) -> (usize, Option<String>) {
        match self.operation {
            Operation::Delete => (self.numbers[index], None),
            Operation::Insert => self.refusal(index, reason),
        }
    }

    pub fn refusal(&self, index: usize, reason: &str) -> (usize, Option<String>) {
        let prefix = if self.operation == Operation::Delete { "the row cannot be deleted: " } else { "" };
        (self.numbers[index], Some(format!("{prefix}{reason:.MAX_REASON_CHARS$}")))
    }

    /// The rows that `encode` fails on, tried one by one.
    pub fn unencodable<T>(&self, encode: impl Fn(&RecordBatch) -> Result<T>) -> Refusals {
        let refusal = |index: usize| {
            let error = encode(&self.batch.slice(index, 1)).err()?;
            Some(self.refusal_of_value(index, error.message()))
        };
        (0..self.numbers.len()).filter_map(refusal).collect()
    }
}

impl PendingWrite {
    /// From what [`super::Output`] saved. No bytes are no rows.
    pub fn read(bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() {
            return Ok(Self { closed: Vec::new(), open: Vec::new() });
        }
        let mut saved = StateReader::new(bytes)?;
        let mut numbers = 0..;
        let mut numbered = |changes: Changes| {
            let deleted = changes.deleted.into_iter().map(|batch| (Operation::Delete, batch));
            let inserted = changes.inserted.into_iter().map(|batch| (Operation::Insert, batch));
            let rows = deleted.chain(inserted).map(|(operation, batch)| NumberedRows {
                operation,
                numbers: numbers.by_ref().take(batch.num_rows()).collect(),
                batch,
            });
            rows.collect::<Vec<_>>()
        };
        let closed = numbered(saved.changes()?);
        let open = numbered(saved.changes()?);
        Ok(Self { closed, open })
    }

    pub fn all(&self) -> impl Iterator<Item = &NumberedRows> {
        self.closed.iter().chain(&self.open)
    }

    /// What a table of this `shape` is to get, less the `refusals`: inserts have the columns that are given, and deletes
    /// those of the key.
    pub fn for_table(&self, shape: &Shape, refusals: &Refusals) -> Result<Self> {
        Ok(Self { closed: for_table(&self.closed, shape, refusals)?, open: for_table(&self.open, shape, refusals)? })
    }

    /// The rows with these `refusals` in the write that was saved as `bytes`.
    pub fn refused_rows(bytes: &[u8], refusals: &Refusals) -> Result<Vec<RefusedRow>> {
        let mut refused = Vec::new();
        if refusals.is_empty() {
            return Ok(refused);
        }
        let write = Self::read(bytes)?;
        for (part, is_open) in [(&write.closed, false), (&write.open, true)] {
            for rows in part {
                for (index, number) in rows.numbers.iter().enumerate() {
                    if let Some(Some(reason)) = refusals.get(number) {
                        refused.push(RefusedRow {
                            text: text_of(&rows.batch, index)?,
                            reason: reason.clone(),
                            is_open,
                        });
                    }
                }
            }
        }
        Ok(refused)
    }
}

fn for_table(part: &[NumberedRows], shape: &Shape, refusals: &Refusals) -> Result<Vec<NumberedRows>> {
    let accepted = part.iter().map(|rows| rows.without(refusals)).collect::<Result<Vec<_>>>()?;
    let (mut deletes, mut inserts): (Vec<_>, Vec<_>) =
        accepted.into_iter().partition(|rows| rows.operation == Operation::Delete);
    for rows in &mut deletes {
        rows.batch = rows.batch.project(&shape.key)?;
    }
    // A row that is replaced keeps its other columns, so only keys that go for good are deleted.
    if let Some(first) = deletes.first().filter(|_| !shape.key.is_empty()) {
        let fields = first.batch.columns().iter().map(|column| SortField::new(column.data_type().clone()));
        let converter = RowConverter::new(fields.collect())?;
        let keys_of = |rows: &NumberedRows| converter.convert_columns(rows.batch.project(&shape.key)?.columns());
        let inserted_keys = inserts.iter().map(keys_of).collect::<Result<Vec<_>, _>>()?;
        let staying: HashSet<_> = inserted_keys.iter().flat_map(|keys| keys.iter()).collect();
        for rows in &mut deletes {
            let keys = converter.convert_columns(rows.batch.columns())?;
            *rows = rows.keep(&keys.iter().map(|key| !staying.contains(&key)).collect::<Vec<_>>())?;
        }
    }
    for rows in &mut inserts {
        rows.batch = rows.batch.project(&shape.given_places())?;
    }
    Ok(deletes.into_iter().chain(inserts).filter(|rows| !rows.numbers.is_empty()).collect())
}

/// A row as CSV. A time too far away to be written down is shown as its number.
fn text_of(batch: &RecordBatch, row: usize) -> Result<Vec<u8>> {
    let printable = |(place, column): (usize, &ArrayRef)| {
        let mut value = column.slice(row, 1);
        if cell_text(&value).is_err() {
            value = cast(&value, &DataType::Int64).unwrap_or_else(|_| Arc::new(StringArray::from(vec!["?"])));
        }
        (place.to_string(), value)
    };
    row_text(&RecordBatch::try_from_iter(batch.columns().iter().enumerate().map(printable))?, 0)
}
