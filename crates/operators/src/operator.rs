//! The trait that every operator implements.

use arrow::array::RecordBatch;
use weir_core::state::{StateReader, StateWriter};
use weir_core::{Changes, Result};

use crate::Time;

/// What an operator may use during a micro-batch.
pub struct Context<'a> {
    /// How far time has come.
    pub time: &'a mut Time,
    /// The rows on which an expression failed. They are left out of the result, and the job reports them.
    pub failed: Vec<FailedRow>,
}

/// A row on which an expression failed.
pub struct FailedRow {
    /// A batch of that one row.
    pub row: RecordBatch,
    /// The error's message.
    pub cause: String,
}

/// A part of a streaming query that runs once in each micro-batch.
///
/// # What an operator may rely on
///
/// - Its inputs have run before it in the same micro-batch, and come in the order of the plan: for a join, left and
///   right.
/// - A deleted row equals a row that an earlier micro-batch inserted, and that has not been deleted since. An operator
///   that takes only append-only inputs is given no deletes.
/// - No row is inserted or deleted below the frontier that its column had in an earlier micro-batch.
/// - No micro-batch follows the one in which [`Time::ended`] is set, or one that failed.
///
/// # What an operator must promise
///
/// - **It is deterministic.** The rows that it emits, and its state, follow from the changes and the [`Time`] that it
///   was given. Only the order of the rows within a micro-batch is free. Recovery depends on this: it restores a
///   snapshot, and replays the inputs that the write-ahead log holds.
/// - **It retracts only what it emitted** in an earlier micro-batch, with the same value in every column.
/// - **Its result does not depend on where the input is cut** into micro-batches.
/// - **[`save`](Self::save) and [`restore`](Self::restore) lose nothing.** A new operator that restores what another
///   saved goes on as that one would. Saving, like the other methods that read, leaves what it goes on to emit
///   unchanged.
/// - **Its stored layout is fixed.** Users' checkpoints hold it, so another layout needs another version in the plan.
pub trait Operator: Send {
    /// Takes the changes to each input, and gives the changes to the result.
    ///
    /// It is called even if no input has changed, since time may have moved on.
    fn process(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes>;

    /// Whether it will emit nothing more, whatever its input.
    fn is_done(&self) -> bool {
        false
    }

    /// About how many bytes its state takes. This may walk all of the state.
    fn state_size(&self) -> usize {
        0
    }

    /// Writes all its state. It is called only between micro-batches.
    fn save(&mut self, _out: &mut StateWriter) -> Result<()> {
        Ok(())
    }

    /// Reads the state that [`Self::save`] wrote. It is called at most once, before the first micro-batch.
    fn restore(&mut self, _saved: &mut StateReader) -> Result<()> {
        Ok(())
    }

    /// Early results: rows that it holds back until they are final, as they stand now.
    ///
    /// `open_input` has the early results of its inputs. These rows promise nothing, and an operator may leave some
    /// out.
    fn open_rows(&mut self, _open_input: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        Ok(Vec::new())
    }

    /// Whether its state holds its whole result, so that a reader of that need not keep a copy.
    fn is_materialized(&self) -> bool {
        false
    }

    /// All the rows that it has emitted and not retracted. It is called only if [`Self::is_materialized`].
    fn materialized_result(&self) -> Result<Vec<RecordBatch>> {
        Ok(Vec::new())
    }
}
