//! What a join matches and emits, whether its other side is a stream or a table.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use arrow::buffer::NullBuffer;
use arrow::compute::take_arrays;
use arrow::datatypes::SchemaRef;
use weir_core::Result;
use weir_core::batch::batch_of;
use weir_core::row_codec::RowCodec;

use super::Band;
use crate::{FailedRow, Steps, TimeColumn};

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
    /// Which of its rows a row of the other side may match. If there is an `expiry`, the band is on that column.
    pub band: Option<Band>,
    /// Whether its rows may be deleted.
    pub is_updating: bool,
}

/// What a pair of rows with equal keys must also pass, to be a match.
#[derive(Clone, Debug)]
pub struct JoinCondition {
    /// The columns of [`JoinSpec::pair`] that it reads.
    pub columns: Vec<usize>,
    /// The schema of those columns.
    pub schema: SchemaRef,
    /// A filter of batches with that schema.
    pub filter: Steps,
}

/// Pairs of rows, as indices into a batch of one side and a batch of the other.
#[derive(Default)]
pub(super) struct Pairs {
    pub own: Vec<u32>,
    pub other: Vec<u32>,
}

impl Pairs {
    #[inline]
    pub fn len(&self) -> usize {
        self.own.len()
    }

    #[inline]
    pub fn push(&mut self, own: u32, other: u32) {
        self.own.push(own);
        self.other.push(other);
    }

    fn select(&self, indices: impl Iterator<Item = usize>) -> Self {
        let (own, other) = indices.map(|index| (self.own[index], self.other[index])).unzip();
        Self { own, other }
    }
}

/// The batches that [`Pairs`] point into. Each starts with its side's own columns.
#[derive(Clone, Copy)]
pub(super) struct PairSource<'a> {
    /// The side that `own` is of.
    pub side: usize,
    pub own: &'a RecordBatch,
    pub other: &'a RecordBatch,
}

impl<'a> PairSource<'a> {
    /// The batch of one `side`, and the rows of it that are in `pairs`.
    fn of_side<'p>(self, side: usize, pairs: &'p Pairs) -> (&'a RecordBatch, &'p [u32]) {
        if side == self.side { (self.own, &pairs.own) } else { (self.other, &pairs.other) }
    }
}

/// These `rows` of `columns`. Rows that follow each other are not copied.
fn gather(columns: &[ArrayRef], rows: &[u32]) -> Result<Vec<ArrayRef>> {
    if let Some(&first) = rows.first()
        && rows.iter().zip(first..).all(|(&row, next)| row == next)
    {
        return Ok(columns.iter().map(|column| column.slice(first as usize, rows.len())).collect());
    }
    Ok(take_arrays(columns, &UInt32Array::from(rows.to_vec()), None)?)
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
    /// With none, all pairs with equal keys match.
    pub condition: Option<JoinCondition>,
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

    /// The rows that `pairs` make, under a `schema` with the types of [`Self::pair`].
    pub(super) fn pair_rows(&self, schema: &SchemaRef, source: PairSource, pairs: &Pairs) -> Result<RecordBatch> {
        let mut columns = Vec::with_capacity(schema.fields().len());
        for side in 0..2 {
            let (batch, rows) = source.of_side(side, pairs);
            columns.extend(gather(&batch.columns()[..self.sides[side].width], rows)?);
        }
        batch_of(schema, columns, pairs.len())
    }

    /// Keeps the `pairs` that pass the condition, and gives those on which it fails.
    pub(super) fn retain_matches(&self, source: PairSource, pairs: &mut Pairs) -> Result<Vec<FailedRow>> {
        let Some(condition) = &self.condition else { return Ok(Vec::new()) };
        let left_width = self.sides[0].width;
        let mut columns = Vec::with_capacity(condition.columns.len());
        for &column in &condition.columns {
            let side = usize::from(column >= left_width);
            let (batch, rows) = source.of_side(side, pairs);
            columns.extend(gather(std::slice::from_ref(batch.column(column - side * left_width)), rows)?);
        }
        let selection = condition.filter.select(&batch_of(&condition.schema, columns, pairs.len())?)?;

        let mut failed = Vec::new();
        for failure in selection.failures {
            let row = self.pair_rows(&self.pair, source, &pairs.select(std::iter::once(failure.row)))?;
            failed.push(FailedRow { row, cause: failure.cause });
        }
        if selection.origins.len() < pairs.len() {
            *pairs = pairs.select(selection.origins.iter().map(|&pair| pair as usize));
        }
        Ok(failed)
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

    /// Whether a row of a `side` is in the result by itself, given whether it has a match.
    pub(super) fn emits_single_row(&self, side: usize, is_matched: bool) -> bool {
        if is_matched {
            return matches!(self.sides[side].unmatched, UnmatchedRows::Semi | UnmatchedRows::Mark);
        }
        self.emits_unmatched_rows(side)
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
