//! What a join pairs and gives, whether its other side is a stream or a table.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::SchemaRef;

use super::{Steps, TimeColumn};
use weir_core::Result;
use weir_core::batch::batch_of;
use weir_core::row_codec::RowCodec;

/// How many pairs are built at once, to be tested against the condition.
pub const PAIR_BLOCK: usize = 8192;

/// What a side's row gives by itself, by whether it has a match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnmatchedRows {
    Nothing,
    /// With NULLs for the other side, if it has none.
    Outer,
    Semi,
    Anti,
    /// With a column that says which.
    Mark,
}

#[derive(Clone, Debug)]
pub struct Side {
    /// Its own columns, then its keys, then any time at which a row expires.
    pub input: SchemaRef,
    pub width: usize,
    pub alone: UnmatchedRows,
    /// That time, and the promise about the other side that must pass it.
    pub expiry: Option<TimeColumn>,
}

#[derive(Clone, Debug)]
pub struct JoinSpec {
    pub sides: [Side; 2],
    pub key_count: usize,
    pub nulls_match: bool,
    /// Both sides' columns, and the rest of the condition over them.
    pub pair: SchemaRef,
    pub condition: Steps,
    pub output: SchemaRef,
}

impl JoinSpec {
    pub fn key_codec(&self, side: usize) -> Result<RowCodec> {
        RowCodec::of_keys(&self.sides[side].input, (0..self.key_count).map(|key| self.sides[side].width + key))
    }

    /// The rows of `batch` that have a NULL key, and so match nothing.
    pub fn null_keys(&self, side: usize, batch: &RecordBatch) -> Option<NullBuffer> {
        let keys = batch.columns()[self.sides[side].width..][..self.key_count].iter().filter(|_| !self.nulls_match);
        keys.fold(None, |nulls, key| NullBuffer::union(nulls.as_ref(), key.logical_nulls().as_ref()))
    }

    pub fn own_columns(&self, side: usize, batch: &RecordBatch) -> Result<RecordBatch> {
        Ok(batch.project(&(0..self.sides[side].width).collect::<Vec<_>>())?)
    }

    /// The rows of a `side` beside those of the other.
    pub fn pairs(&self, side: usize, own: &RecordBatch, other: &RecordBatch) -> Result<RecordBatch> {
        let (left, right) = if side == 0 { (own, other) } else { (other, own) };
        batch_of(&self.pair, [left.columns(), right.columns()].concat(), own.num_rows())
    }

    pub fn gives_pairs(&self) -> bool {
        self.sides.iter().all(|side| matches!(side.alone, UnmatchedRows::Nothing | UnmatchedRows::Outer))
    }

    /// What `rows` of a `side` give by themselves, when they are all `matched` or all not.
    pub fn alone(&self, side: usize, rows: &RecordBatch, matched: bool) -> Result<RecordBatch> {
        let (mut columns, count): (Vec<ArrayRef>, _) = (rows.columns().to_vec(), rows.num_rows());
        match (self.sides[side].alone, matched) {
            (UnmatchedRows::Outer, false) => {
                let other = &self.sides[1 - side];
                let nulls =
                    other.input.fields()[..other.width].iter().map(|field| new_null_array(field.data_type(), count));
                let at = if side == 0 { columns.len() } else { 0 };
                columns.splice(at..at, nulls);
            }
            (UnmatchedRows::Mark, _) => columns.push(Arc::new(BooleanArray::from(vec![matched; count]))),
            (UnmatchedRows::Semi, true) | (UnmatchedRows::Anti, false) => {}
            _ => return Ok(RecordBatch::new_empty(self.output.clone())),
        }
        batch_of(&self.output, columns, count)
    }
}
