//! The fallback for an append-only result: rows wait until they are final, and a batch query then runs on them.

use arrow::array::RecordBatch;
use weir_core::state::{StateReader, StateWriter};
use weir_core::{Changes, Result};

use crate::state::RowBuffer;
use crate::{BatchQuery, Context, Operator, TimeColumn};

/// Buffers append-only inputs. It runs its query on the rows of windows as they close, and on all the rest at the end.
pub struct BufferUntilWatermark {
    query: BatchQuery,
    closing: Option<TimeColumn>,
    /// One for each input.
    buffers: Vec<RowBuffer>,
}

impl BufferUntilWatermark {
    /// `query` must not relate rows that differ in the `closing` column, since they may reach it in different runs.
    pub fn new(query: BatchQuery, closing: Option<TimeColumn>, input_count: usize) -> Self {
        let time_column = closing.as_ref().map(|closing| closing.column);
        let buffers = (0..input_count).map(|_| RowBuffer::new(time_column)).collect();
        Self { query, closing, buffers }
    }
}

impl Operator for BufferUntilWatermark {
    fn process(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let frontier = context.time.frontier_of(self.closing.as_ref());
        let mut final_rows = Vec::new();
        for (buffer, input) in self.buffers.iter_mut().zip(inputs) {
            for batch in input.inserted {
                buffer.push(batch)?;
            }
            final_rows.push(buffer.release(frontier)?);
        }
        // At the end the query runs even on no rows, for which an aggregate has a result.
        if !context.time.ended && final_rows.iter().all(Vec::is_empty) {
            return Ok(Changes::default());
        }
        Ok(Changes::inserts((self.query)(final_rows)?))
    }

    fn state_size(&self) -> usize {
        self.buffers.iter().map(RowBuffer::size).sum()
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        for buffer in &self.buffers {
            buffer.save(out);
        }
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        for buffer in &mut self.buffers {
            buffer.restore(saved)?;
        }
        Ok(())
    }

    fn open_rows(&mut self, open_input: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let [buffer] = &self.buffers[..] else { return Ok(Vec::new()) };
        let rows = buffer.batches().cloned().chain(open_input).collect();
        // Rows that are not final may fail an expression that their final form passes.
        Ok((self.query)(vec![rows]).unwrap_or_default())
    }
}
