//! `value NOT IN (query)`, where both sides change.
//!
//! It is an anti join, of whose rows SQL's rules for NULL show all, some or none. Those rules look at the right side as
//! a whole, so it is not partitioned.
//!
//! It has the tables of a [`Join`], and one more with a single entry, whose key is empty:
//!
//! ```text
//! the right side's rows: i64 | its NULLs: i64 | which rows are shown: u8
//! ```
//!
//! Numbers are little-endian.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch, new_null_array};
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion_physical_expr::PhysicalExprRef;
use datafusion_physical_expr::expressions::{Column, is_not_null};
use weir_core::batch::keep_rows;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{ChangeKind, Changes, Error, Result};

use super::items::Items;
use super::{Join, JoinSide, JoinSpec, PAIRS_PER_BLOCK, UnmatchedRows};
use crate::state::{Key, StateTable, TableSpec};
use crate::{Context, FailedRow, Operator, Step, Steps};

const LEFT: usize = 0;
const RIGHT: usize = 1;

/// One input of a [`NotIn`].
#[derive(Clone, Debug)]
pub struct NotInSide {
    /// Its columns.
    pub input: SchemaRef,
    /// The value that is compared.
    pub value: PhysicalExprRef,
    /// Whether its rows may be deleted.
    pub is_updating: bool,
}

/// Which of the left rows that have no match are in the result.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shown {
    /// The right side has no rows.
    All = 0,
    /// The right side has rows, and a NULL might equal any of them.
    NotNull = 1,
    /// The right side has a NULL, which might equal any value.
    Nothing = 2,
}

/// What is known of the right side as a whole.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Summary {
    rows: i64,
    nulls: i64,
    shown: Shown,
}

impl Summary {
    const EMPTY: Self = Self { rows: 0, nulls: 0, shown: Shown::All };

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (rows, bytes) = bytes.split_first_chunk()?;
        let (nulls, bytes) = bytes.split_first_chunk()?;
        let shown = *[Shown::All, Shown::NotNull, Shown::Nothing].get(usize::from(*bytes.first()?))?;
        Some(Self { rows: i64::from_le_bytes(*rows), nulls: i64::from_le_bytes(*nulls), shown })
    }

    fn to_bytes(self) -> Vec<u8> {
        [&self.rows.to_le_bytes()[..], &self.nulls.to_le_bytes(), &[self.shown as u8]].concat()
    }
}

/// Keeps the left rows whose value is surely not among those of the right side. Its result is updating.
pub struct NotIn {
    /// It gets no NULL from the right side, and so keeps the left side's NULLs as rows with no match.
    join: Join,
    /// For each side, adds the value after its columns.
    add_value: [Steps; 2],
    /// Keeps the left rows whose value is not NULL.
    drop_nulls: Steps,
    null_key: Vec<u8>,
}

impl NotIn {
    /// The values of both `sides` have the same type.
    pub fn new(sides: [NotInSide; 2]) -> Result<Self> {
        let [left, right] = sides;
        let (left_side, add_left_value) = keyed_side(&left, UnmatchedRows::Anti)?;
        let (right_side, add_right_value) = keyed_side(&right, UnmatchedRows::Nothing)?;
        let pair: Vec<_> = left.input.fields().iter().chain(right.input.fields()).cloned().collect();
        let spec = JoinSpec {
            sides: [left_side, right_side],
            key_count: 1,
            nulls_match: true,
            pair: Arc::new(Schema::new(pair)),
            condition: None,
            output: left.input.clone(),
        };
        let join = Join::new(spec, false, true)?;
        let null = new_null_array(&left.value.data_type(&left.input)?, 1);
        Ok(Self {
            null_key: join.sides[LEFT].key_codec.encode_columns(&[null], 1)?.row(0).to_vec(),
            join,
            add_value: [add_left_value, add_right_value],
            drop_nulls: Steps(vec![Step::Filter(is_not_null(left.value)?)]),
        })
    }

    /// The `input` of one `side`, with a column for its values.
    fn with_values(&self, side: usize, input: Changes, context: &mut Context) -> Result<Changes> {
        let mut changes = Changes { deleted: self.add_value[side].apply_again(&input.deleted)?, inserted: Vec::new() };
        for batch in input.inserted {
            let applied = self.add_value[side].apply(&batch)?;
            for failure in applied.failures {
                context.failed.push(FailedRow { row: batch.slice(failure.row, 1), cause: failure.cause });
            }
            changes.inserted.push(applied.rows);
        }
        Ok(changes)
    }

    /// The changes that it takes to show the stored left rows as `new` says, and no longer as `old` does.
    fn show(&self, old: Shown, new: Shown, table: &mut StateTable) -> Result<Changes> {
        let mut entries = Vec::new();
        if old.max(new) == Shown::Nothing {
            entries = table.all()?;
            entries.retain(|&entry| table.key(entry) != self.null_key);
        }
        if old.min(new) == Shown::All {
            entries.extend(table.find(Key::new(&self.null_key))?);
        }
        let kind = if new < old { ChangeKind::Insert } else { ChangeKind::Delete };
        let left = &self.join.sides[LEFT];
        let mut changes = Changes::default();
        for entries in entries.chunks(PAIRS_PER_BLOCK) {
            let mut items = Items::default();
            for &entry in entries {
                left.read_unmatched(table, entry, &mut items)?;
            }
            changes.push(kind, self.join.spec.single_rows(LEFT, &left.decode(&items)?, false)?);
        }
        Ok(changes)
    }

    fn shown_rows(&self, changes: Changes, shown: Shown) -> Result<Changes> {
        Ok(match shown {
            Shown::All => changes,
            Shown::NotNull => Changes {
                deleted: self.drop_nulls.apply_again(&changes.deleted)?,
                inserted: self.drop_nulls.apply_again(&changes.inserted)?,
            },
            Shown::Nothing => Changes::default(),
        })
    }
}

/// The side of the anti join, and the step that adds its key.
fn keyed_side(side: &NotInSide, unmatched: UnmatchedRows) -> Result<(JoinSide, Steps)> {
    let mut fields = side.input.fields().to_vec();
    let width = fields.len();
    let mut columns: Vec<PhysicalExprRef> = Vec::new();
    for (index, field) in fields.iter().enumerate() {
        columns.push(Arc::new(Column::new(field.name(), index)));
    }
    columns.push(side.value.clone());
    fields.push(Arc::new(Field::new("value", side.value.data_type(&side.input)?, true)));
    let input = Arc::new(Schema::new(fields));
    let add_value = Steps(vec![Step::Project(columns, input.clone())]);
    Ok((JoinSide { input, width, unmatched, expiry: None, band: None, is_updating: side.is_updating }, add_value))
}

/// By how many rows `changes` make their result grow.
fn growth(changes: &Changes) -> i64 {
    let row_count = |batches: &[RecordBatch]| batches.iter().map(|batch| batch.num_rows() as i64).sum::<i64>();
    row_count(&changes.inserted) - row_count(&changes.deleted)
}

fn drop_null_values(changes: &mut Changes, column: usize) -> Result<()> {
    for batch in changes.deleted.iter_mut().chain(&mut changes.inserted) {
        if let Some(nulls) = batch.column(column).logical_nulls() {
            *batch = keep_rows(batch, &nulls)?;
        }
    }
    Ok(())
}

impl Operator for NotIn {
    fn tables(&self) -> Vec<TableSpec> {
        let mut tables = self.join.tables();
        tables.push(TableSpec::default());
        tables
    }

    fn partition_key(&self, _input: usize) -> Option<&RowCodec> {
        None
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let (Ok([left, right]), [join_state @ .., summaries]) = (<[Changes; 2]>::try_from(inputs), state) else {
            return Err(Error::internal("NOT IN lacks an input or a table"));
        };
        let left = self.with_values(LEFT, left, context)?;
        let mut right = self.with_values(RIGHT, right, context)?;
        let mut entry = summaries.entry(Key::new(&[]), &Summary::EMPTY.to_bytes())?;
        let old = Summary::from_bytes(summaries.value(entry)).ok_or_else(|| Error::internal("NOT IN has bad state"))?;
        // A NULL that cannot be deleted leaves the result empty for good.
        if old.shown == Shown::Nothing && !self.join.sides[RIGHT].is_updating {
            return Ok(Changes::default());
        }

        let mut new = old;
        let added_rows = growth(&right);
        drop_null_values(&mut right, self.join.spec.sides[RIGHT].width)?;
        new.rows += added_rows;
        new.nulls += added_rows - growth(&right);
        new.shown = match new {
            Summary { rows: 0, .. } => Shown::All,
            Summary { nulls: 0, .. } => Shown::NotNull,
            _ => Shown::Nothing,
        };
        let mut reshown = Changes::default();
        if new.shown != old.shown {
            reshown = self.show(old.shown, new.shown, &mut join_state[LEFT])?;
        }
        let changes = self.shown_rows(self.join.process(vec![left, right], join_state, context)?, new.shown)?;

        if let Some(unprocessed) = &mut context.unprocessed {
            // The next call counts these rows again.
            new.rows -= growth(&unprocessed[RIGHT]);
            for (side, changes) in unprocessed.iter_mut().enumerate() {
                for batch in changes.deleted.iter_mut().chain(&mut changes.inserted) {
                    *batch = self.join.spec.own_columns(side, batch)?;
                }
            }
        }
        if new != old {
            summaries.set_value(&mut entry, &new.to_bytes())?;
        }
        if reshown.inserted.is_empty() {
            return Ok(Changes::merged([reshown, changes]));
        }
        Changes::merged([reshown, changes]).consolidated()
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], context: &mut Context) -> Result<()> {
        self.migrate_format_1(saved, state, context)
    }
}
