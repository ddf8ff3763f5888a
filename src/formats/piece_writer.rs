//! A file whose pieces, such as row groups, are encoded on every core and written in order.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use weir_core::batch::{compact_sparse_text, own_bytes};

use super::FileWriter;

/// A piece of long rows ends when they take about this much memory.
const MAX_PIECE_BYTES: usize = 48 << 20;

/// How many pieces may be under way for each of the runtime's threads, before the writer waits.
const PIECES_PER_THREAD: usize = 2;

/// The part of writing such a file that depends on its format.
pub trait PieceEncoder: Send + Sync + 'static {
    /// Some rows, encoded and compressed.
    type Piece: Send + 'static;
    /// The file, with whatever the format keeps until it writes its footer.
    type Output: Send;

    /// The most rows of a piece.
    const MAX_ROWS: usize;

    /// Runs on any core, for several pieces at once, so a piece must not depend on those before it.
    fn encode(&self, batches: &[RecordBatch]) -> io::Result<Self::Piece>;

    /// Is called for the pieces in the order of their rows.
    fn append(output: &mut Self::Output, piece: Self::Piece) -> io::Result<()>;

    fn finish(output: Self::Output) -> io::Result<File>;
}

pub struct PieceWriter<E: PieceEncoder> {
    encoder: Arc<E>,
    output: E::Output,
    buffer: Buffer,
    /// The pieces that are being encoded, oldest first.
    in_flight: VecDeque<AbortOnDropHandle<io::Result<E::Piece>>>,
}

/// The rows of the next piece.
#[derive(Default)]
struct Buffer {
    batches: Vec<RecordBatch>,
    rows: usize,
    /// About how much memory they take.
    bytes: usize,
}

impl<E: PieceEncoder> PieceWriter<E> {
    pub fn new(encoder: E, output: E::Output) -> Self {
        Self { encoder: Arc::new(encoder), output, buffer: Buffer::default(), in_flight: VecDeque::new() }
    }

    /// Has the buffered rows encoded on the runtime's threads, or on this one if there is no runtime.
    fn start_piece(&mut self) -> io::Result<()> {
        let Ok(runtime) = Handle::try_current() else { return self.flush() };
        let batches = std::mem::take(&mut self.buffer).batches;
        let encoder = self.encoder.clone();
        let task = runtime.spawn(async move { encoder.encode(&batches) });
        self.in_flight.push_back(AbortOnDropHandle::new(task));
        self.append_encoded(PIECES_PER_THREAD * runtime.metrics().num_workers())
    }

    /// Appends the pieces that are done, and waits until at most `max_in_flight` are left.
    fn append_encoded(&mut self, max_in_flight: usize) -> io::Result<()> {
        loop {
            let must_wait = self.in_flight.len() > max_in_flight;
            let Some(task) = self.in_flight.pop_front_if(|task| must_wait || task.is_finished()) else { return Ok(()) };
            let piece = futures::executor::block_on(task)??;
            E::append(&mut self.output, piece)?;
        }
    }
}

impl<E: PieceEncoder> FileWriter for PieceWriter<E> {
    fn write(&mut self, batch: &RecordBatch) -> io::Result<()> {
        let batch = compact_sparse_text(batch).map_err(io::Error::other)?;
        let row_bytes = own_bytes(&batch) / batch.num_rows().max(1);
        let mut start = 0;
        while start < batch.num_rows() {
            let count = (batch.num_rows() - start).min(E::MAX_ROWS - self.buffer.rows);
            self.buffer.batches.push(batch.slice(start, count));
            self.buffer.rows += count;
            self.buffer.bytes += count * row_bytes;
            start += count;
            if self.buffer.rows == E::MAX_ROWS || self.buffer.bytes >= MAX_PIECE_BYTES {
                self.start_piece()?;
            }
        }
        Ok(())
    }

    fn buffered_bytes(&self) -> usize {
        self.buffer.bytes
    }

    fn flush(&mut self) -> io::Result<()> {
        let buffer = std::mem::take(&mut self.buffer);
        if buffer.rows == 0 {
            return self.append_encoded(0);
        }
        // This thread encodes the last piece while the others finish theirs.
        let last = self.encoder.encode(&buffer.batches)?;
        self.append_encoded(0)?;
        E::append(&mut self.output, last)
    }

    fn finish(mut self: Box<Self>) -> io::Result<File> {
        self.flush()?;
        E::finish(self.output)
    }
}
