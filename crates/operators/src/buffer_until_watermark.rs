//! The fallback for an append-only result: rows wait until they are final, and a batch query then runs on them.
//!
//! Its one table is that of [`WaitingRows`].

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use weir_core::batch::{take_rows, times};
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Result};

use crate::state::{StateTable, TableSpec};
use crate::waiting_rows::WaitingRows;
use crate::{BatchQuery, Context, Operator, TimeColumn};

/// Buffers append-only inputs. It runs its query on the rows of windows as they close, and on all the rest at the end.
pub struct BufferUntilWatermark {
    query: BatchQuery,
    waiting: WaitingRows,
    /// The result's copy of the closing column, if that is a key.
    order_column: Option<usize>,
}

impl BufferUntilWatermark {
    /// `query` must not relate rows that differ in the `closing` column or in `keys`, since they may reach it in
    /// different runs. Each key is a column of the one input, and the column of the result that repeats it.
    pub fn new(
        query: BatchQuery,
        closing: Option<TimeColumn>,
        inputs: &[SchemaRef],
        keys: &[(usize, usize)],
    ) -> Result<Self> {
        let closing_column = closing.as_ref().map(|closing| closing.column);
        let order_column = keys.iter().find(|&&(input, _)| Some(input) == closing_column).map(|&(_, output)| output);
        // Without that column, the results of several calls could not be merged in the order of time.
        let may_split = closing.is_none() || order_column.is_some();
        let key_columns: Vec<usize> = keys.iter().filter(|_| may_split).map(|&(input, _)| input).collect();
        Ok(Self { query, waiting: WaitingRows::new(inputs, &key_columns, closing)?, order_column })
    }
}

/// `batches` in the order of a `column` of times. Rows that tie keep their order.
fn sorted_by_time(batches: Vec<RecordBatch>, column: usize) -> Result<Vec<RecordBatch>> {
    let mut all_times = Vec::new();
    for batch in &batches {
        all_times.extend_from_slice(&times(batch, column));
    }
    if all_times.is_sorted() {
        return Ok(batches);
    }
    let mut rows = Vec::from_iter(0..all_times.len() as u32);
    rows.sort_by_key(|&row| all_times[row as usize]);
    Ok(vec![take_rows(&concat_batches(batches[0].schema_ref(), &batches)?, rows)?])
}

impl Operator for BufferUntilWatermark {
    fn tables(&self) -> Vec<TableSpec> {
        vec![self.waiting.table()]
    }

    fn partition_key(&self, _input: usize) -> Option<&RowCodec> {
        self.waiting.key_codec()
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let inputs = inputs.into_iter().map(|input| input.inserted);
        let final_rows = self.waiting.advance(inputs, &mut state[0], context.first_sequence)?;
        // An aggregate with no keys has a result even for no rows.
        let runs_on_no_rows = context.time.ended && self.waiting.key_codec().is_none();
        if !runs_on_no_rows && final_rows.iter().all(Vec::is_empty) {
            return Ok(Changes::default());
        }
        let result = (self.query)(final_rows)?;
        match self.order_column {
            Some(column) => Ok(Changes::inserts(sorted_by_time(result, column)?)),
            None => Ok(Changes::inserts(result)),
        }
    }

    fn order_column(&self) -> Option<usize> {
        self.order_column
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], context: &mut Context) -> Result<()> {
        self.waiting.migrate(saved, &mut state[0], context)
    }

    fn open_rows(&self, open_input: Vec<RecordBatch>, state: &mut [StateTable]) -> Result<Vec<RecordBatch>> {
        self.waiting.preview(&self.query, open_input, &mut state[0])
    }
}
