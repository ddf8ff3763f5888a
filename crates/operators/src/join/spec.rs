//! What a join matches and emits, whether its other side is a stream or a table.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, new_null_array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::SchemaRef;
use weir_core::Result;
use weir_core::batch::batch_of;
use weir_core::row_codec::RowCodec;

use crate::{Steps, TimeColumn};

/// What a row of one side adds to the result by itself, apart from any pairs. That depends on whether it has a match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnmatchedRows {
    /// Nothing, as on either side of an inner join.
    Nothing,
    /// If it has no match, the row with NULLs for the other side.
    Outer,
    /// If it has a match, the row.
    Semi,
    /// If it has no match, the row.
    Anti,
    /// The row, with a column that says whether it has a match.
    Mark,
}

/// One input of a join.
#[derive(Clone, Debug)]
pub struct JoinSide {
    /// The side's own columns, then its keys, and then any column of `expiry`.
    pub input: SchemaRef,
    /// How many own columns it has.
    pub width: usize,
    /// What its rows add to the result by themselves.
    pub unmatched: UnmatchedRows,
    /// For an interval join: the column with the latest time of the other side that each row can match, and the other
    /// side's frontier. A row is freed once that has passed its time.
    pub expiry: Option<TimeColumn>,
}

/// What a join computes.
#[derive(Clone, Debug)]
pub struct JoinSpec {
    /// The left and the right input.
    pub sides: [JoinSide; 2],
    /// How many columns of each side must equal those of the other.
    pub key_count: usize,
    /// Whether a NULL key equals another, as with `IS NOT DISTINCT FROM`.
    pub nulls_match: bool,
    /// The own columns of the left side, and then those of the right.
    pub pair: SchemaRef,
    /// What a `pair` with equal keys must also pass, to be a match.
    pub condition: Steps,
    /// The columns of the result.
    pub output: SchemaRef,
}

impl JoinSpec {
    fn key_columns(&self, side: usize) -> std::ops::Range<usize> {
        let width = self.sides[side].width;
        width..width + self.key_count
    }

    pub(super) fn key_codec(&self, side: usize) -> Result<RowCodec> {
        RowCodec::for_keys(&self.sides[side].input, self.key_columns(side))
    }

    /// A mask that is null for the rows of `batch` that match nothing because of a NULL key.
    pub(super) fn null_keys(&self, side: usize, batch: &RecordBatch) -> Option<NullBuffer> {
        if self.nulls_match {
            return None;
        }
        let mut nulls = None;
        for key in &batch.columns()[self.key_columns(side)] {
            nulls = NullBuffer::union(nulls.as_ref(), key.logical_nulls().as_ref());
        }
        nulls
    }

    /// `batch` without its keys and its expiry.
    pub(super) fn own_columns(&self, side: usize, batch: &RecordBatch) -> Result<RecordBatch> {
        Ok(batch.project(&Vec::from_iter(0..self.sides[side].width))?)
    }

    /// Puts the `own` rows of a `side` beside as many rows of the `other`.
    pub(super) fn pairs(&self, side: usize, own: &RecordBatch, other: &RecordBatch) -> Result<RecordBatch> {
        let columns = if side == 0 { [own.columns(), other.columns()] } else { [other.columns(), own.columns()] };
        batch_of(&self.pair, columns.concat(), own.num_rows())
    }

    /// Whether the pairs that match are in the result. They are not for semi, anti and mark joins.
    pub fn emits_pairs(&self) -> bool {
        self.sides.iter().all(|side| matches!(side.unmatched, UnmatchedRows::Nothing | UnmatchedRows::Outer))
    }

    /// Whether rows of a `side` are ever in the result by themselves.
    pub(super) fn emits_single_rows(&self, side: usize) -> bool {
        self.sides[side].unmatched != UnmatchedRows::Nothing
    }

    /// Whether the rows of a `side` that have no match are in the result.
    pub(super) fn emits_unmatched_rows(&self, side: usize) -> bool {
        matches!(self.sides[side].unmatched, UnmatchedRows::Outer | UnmatchedRows::Anti | UnmatchedRows::Mark)
    }

    /// What `rows` of a `side` add to the result by themselves. Either all of them have a match or none has.
    pub(super) fn single_rows(&self, side: usize, rows: &RecordBatch, is_matched: bool) -> Result<RecordBatch> {
        let mut columns = rows.columns().to_vec();
        let row_count = rows.num_rows();
        match self.sides[side].unmatched {
            UnmatchedRows::Outer if !is_matched => {
                let other = &self.sides[1 - side];
                let other_fields = other.input.fields()[..other.width].iter();
                let nulls = other_fields.map(|field| new_null_array(field.data_type(), row_count));
                let index = if side == 0 { columns.len() } else { 0 };
                columns.splice(index..index, nulls);
            }
            UnmatchedRows::Mark => columns.push(Arc::new(BooleanArray::from(vec![is_matched; row_count]))),
            UnmatchedRows::Semi if is_matched => {}
            UnmatchedRows::Anti if !is_matched => {}
            _ => return Ok(RecordBatch::new_empty(self.output.clone())),
        }
        batch_of(&self.output, columns, row_count)
    }
}
