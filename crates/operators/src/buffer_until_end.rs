//! The fallback for a result that needs all the rows of its input at once, as a sort does.
//!
//! Its one table is that of [`WaitingRows`]. If those are many, they go through the query in pieces when the input ends,
//! and the query spills for itself. That is all within the last micro-batch, whose state no checkpoint has.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use parking_lot::Mutex;
use weir_core::batch::own_bytes;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Result};

use crate::state::{StateTable, TableSpec};
use crate::waiting_rows::WaitingRows;
use crate::{BatchQuery, Context, Operator};

/// One run of a batch query, which takes its one input and gives its result in pieces.
pub trait QueryRun: Send {
    /// Gives it more rows, and gives the results that it has had meanwhile.
    fn push(&mut self, rows: RecordBatch) -> Result<Vec<RecordBatch>>;

    /// Ends its input, and gives its next results.
    fn pull(&mut self) -> Result<Option<RecordBatch>>;
}

/// Starts a [`QueryRun`].
pub type StartQuery = Box<dyn Fn() -> Result<Box<dyn QueryRun>> + Send + Sync>;

#[derive(Default)]
enum Phase {
    #[default]
    Waiting,
    Pushing(Box<dyn QueryRun>),
    Pulling(Box<dyn QueryRun>),
}

/// Buffers an append-only input, and runs its query on all of that once it has ended.
pub struct BufferUntilEnd {
    query: BatchQuery,
    start: StartQuery,
    waiting: WaitingRows,
    phase: Mutex<Phase>,
}

impl BufferUntilEnd {
    /// `query` and `start` are two ways to run the same query.
    pub fn new(query: BatchQuery, start: StartQuery, input: &SchemaRef) -> Result<Self> {
        Ok(Self { query, start, waiting: WaitingRows::until_end(input)?, phase: Mutex::default() })
    }
}

impl Operator for BufferUntilEnd {
    fn tables(&self) -> Vec<TableSpec> {
        vec![self.waiting.table()]
    }

    fn partition_key(&self, _input: usize) -> Option<&RowCodec> {
        None
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let mut phase = self.phase.lock();
        let mut released = Vec::new();
        if !matches!(*phase, Phase::Pulling(_)) {
            let inputs = inputs.into_iter().map(|input| input.inserted);
            released = self.waiting.advance(inputs, &mut state[0], context.first_sequence)?.concat();
        }
        let mut run = match std::mem::take(&mut *phase) {
            Phase::Waiting if context.time.ended => return Ok(Changes::inserts((self.query)(vec![released])?)),
            Phase::Waiting if released.is_empty() => return Ok(Changes::default()),
            Phase::Waiting => (self.start)()?,
            Phase::Pushing(run) | Phase::Pulling(run) => run,
        };

        let mut results = Vec::new();
        for rows in released {
            results.extend(run.push(rows)?);
        }
        if !context.time.ended {
            *phase = Phase::Pushing(run);
            return Ok(Changes::inserts(results));
        }
        let mut result_bytes = 0;
        while let Some(rows) = run.pull()? {
            result_bytes += own_bytes(&rows);
            results.push(rows);
            if result_bytes >= context.max_output_bytes {
                context.unprocessed = Some(vec![Changes::default()]);
                *phase = Phase::Pulling(run);
                break;
            }
        }
        Ok(Changes::inserts(results))
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], context: &mut Context) -> Result<()> {
        self.waiting.migrate(saved, &mut state[0], context)
    }

    fn open_rows(&self, open_input: Vec<RecordBatch>, state: &mut [StateTable]) -> Result<Vec<RecordBatch>> {
        self.waiting.preview(&self.query, open_input, &mut state[0])
    }
}
