//! What the aggregates share in reading checkpoints of format 1.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use weir_core::batch::batch_of;
use weir_core::state::StateReader;
use weir_core::{Error, Result};

use super::Aggregation;

/// Fails unless the saved state `is_as_expected`.
pub fn expect(is_as_expected: bool) -> Result<()> {
    if is_as_expected { Ok(()) } else { Err(Error::in_data("its state does not have the shape that the query needs")) }
}

/// A saved `batch` with the `schema` that it must have.
pub fn checked(batch: RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    batch_of(schema, batch.columns().to_vec(), batch.num_rows())
}

/// What an aggregate with an updating result saved.
pub struct UpdatingState {
    /// Whether it has run. If it has no keys, it has then emitted a row, even if `partial` is empty.
    pub has_started: bool,
    /// A row for each group.
    pub partial: RecordBatch,
    /// The row that was last emitted for each.
    pub results: RecordBatch,
}

pub fn read_updating(saved: &mut StateReader, aggregation: &Aggregation) -> Result<UpdatingState> {
    let has_started = saved.count()? > 0;
    // The result of no rows, if that is what it last emitted.
    saved.batches()?;
    let partial = checked(saved.batch()?, &aggregation.partial)?;
    let results = checked(saved.batch()?, &aggregation.output)?;
    expect(partial.num_rows() == results.num_rows())?;
    Ok(UpdatingState { has_started, partial, results })
}
