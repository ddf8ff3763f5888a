//! A source's chunks to rows: guessed in parallel, confirmed in order.
//!
//! A core works on a chunk as if it started at a record, under the layout last seen. The chunks
//! before it decide whether that was so. The rare chunk for which it was not is done again.
//!
//! A stream goes on past one input that cannot be read: its lines become bad rows.

use std::collections::{HashMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use tokio_util::task::AbortOnDropHandle;
use weir_decode::Layout;

use super::block_reader::{BlockContext, BlockReader};
use super::chunk_decoder::{ChunkDecoder, Decoded, unreadable, unreadable_part};
use super::input_state::{Input, InputState};
use super::output::{HeadRows, IntakeItem};
use crate::catalog::OnBadRow;
use crate::connectors::source::{
    Chunk, Ending, Event, FileFingerprint, FilePosition, InputFailure, InputId, LoggedEvents, Position, Source,
};
use crate::{Error, Result, types};

mod confirm;
mod release;
mod unfinished;

use self::release::Release;
use self::unfinished::Unfinished;

/// How many rows a stream reads before it warns of columns that none of them had.
const MIN_ROWS_FOR_WARNING: u64 = 100;

/// What is done with a chunk's rows while they are still in the cache.
///
/// It runs on any core and out of order, and its output may be thrown away. So it must keep no state.
pub trait Work: Send + Sync + 'static {
    type Output: Send + Unpin + 'static;

    fn apply(&self, batch: &RecordBatch) -> Result<Self::Output>;
}

impl Work for () {
    type Output = ();

    fn apply(&self, _: &RecordBatch) -> Result<()> {
        Ok(())
    }
}

enum QueuedItem<T> {
    /// An event that has no data, and its time of arrival.
    Event(Event, i64),
    Chunk(Received, AbortOnDropHandle<Option<Decoded<T>>>),
    Preview(InputId, AbortOnDropHandle<HeadRows>, i64),
    Release(InputId, Release, i64),
}

/// A chunk of an input, and what it is decoded with.
struct Received {
    input: InputId,
    chunk: Chunk,
    /// The position after it, if its input is a partition.
    position: Option<Position>,
    context: BlockContext,
    at: Instant,
    /// How many bytes the source gave for it.
    bytes: u64,
}

pub struct Intake<W: Work> {
    source: Option<Source>,
    pub reader: Arc<BlockReader>,
    decoder: Arc<ChunkDecoder<W>>,
    /// Whether the inputs can be read again.
    can_replay: bool,
    /// Whether the source may send deletes, as that of an updating stream may.
    takes_deletes: bool,
    /// Watches the unfinished records of a stream. `None` in batch mode.
    unfinished: Option<Unfinished>,
    /// Whether last lines with no line end now count as rows. A later run reads those again.
    is_finishing: bool,
    inputs: HashMap<InputId, Input>,
    pending: VecDeque<QueuedItem<W::Output>>,
    /// How many events may be pending. Beyond that the source waits, which is the backpressure.
    pub depth: usize,
    last_layout: Arc<Layout>,
    rows: u64,
    /// The newest `_arrived`.
    arrived: i64,
    /// Whether `_arrived` moves with the wall clock. In batch mode it is fixed.
    follows_clock: bool,
    /// Logged events of an earlier run, which come before those of the source.
    backlog: VecDeque<(Event, i64)>,
    /// Whether the job has a checkpoint, for which the positions of inputs must be kept.
    has_checkpoint: bool,
    /// How many events have been delivered, in this run and those before.
    pub events: u64,
    /// Whether notices are left to another reading of the same input.
    pub is_quiet: bool,
    /// The notices that were held back for that reason.
    pub held_notices: Vec<String>,
}

impl<W: Work> Intake<W> {
    /// With `arrived`, that is every row's `_arrived`.
    pub fn new(source: Source, reader: Arc<BlockReader>, work: Arc<W>, depth: usize, arrived: Option<i64>) -> Self {
        let capabilities = reader.plan.table.options.location.capabilities();
        Self {
            source: Some(source),
            last_layout: reader.decoder.usual_layout(),
            decoder: Arc::new(ChunkDecoder { reader: reader.clone(), work }),
            can_replay: capabilities.can_replay,
            takes_deletes: capabilities.is_updating() && arrived.is_none(),
            unfinished: arrived.is_none().then(Unfinished::default),
            is_finishing: false,
            reader,
            inputs: HashMap::new(),
            pending: VecDeque::new(),
            depth,
            rows: 0,
            arrived: arrived.unwrap_or(i64::MIN),
            follows_clock: arrived.is_none(),
            backlog: VecDeque::new(),
            has_checkpoint: false,
            events: 0,
            is_quiet: false,
            held_notices: Vec::new(),
        }
    }

    /// Goes on after a checkpoint of these `inputs`, which covers `events` events and every row that `arrived` earlier.
    pub fn restore(
        &mut self,
        inputs: Vec<(InputId, InputState)>,
        events: u64,
        arrived: i64,
        backlog: LoggedEvents,
    ) -> Result<()> {
        for (id, state) in inputs {
            let input = Input::restored(state, &self.reader.decoder)?;
            if let Some(unfinished) = &mut self.unfinished {
                unfinished.note(id, &input.carry, true);
            }
            if !input.carry.is_empty() && !input.source_position.is_empty() {
                // Only 0.1.0 left messages unfinished. They are whole, and no later one goes on with them.
                self.pending.push_back(QueuedItem::Event(Event::Ended(id, Ending::ForNow), arrived));
            } else if whole_lines(&input.carry) > 0 {
                self.pending.push_back(QueuedItem::Release(id, Release::Remainder, arrived));
            }
            self.inputs.insert(id, input);
        }
        self.has_checkpoint = true;
        self.events = events;
        self.arrived = arrived;
        self.backlog = backlog.into();
        Ok(())
    }

    pub fn name_of(&self, id: InputId) -> Option<Arc<str>> {
        self.inputs.get(&id).map(|input| input.name.clone())
    }

    pub fn input(&self, id: InputId) -> Option<InputState> {
        self.inputs.get(&id).map(Input::state)
    }

    /// Takes each last line that has no line end for a row.
    pub fn finish_lines(&mut self) {
        self.is_finishing = true;
        let arrived = self.stamp();
        let unfinished = self.inputs.iter().filter(|(_, input)| !input.carry.is_empty());
        self.pending.extend(unfinished.map(|(&id, _)| QueuedItem::Event(Event::Ended(id, Ending::Complete), arrived)));
    }

    /// Takes nothing more from the source. What was taken is still delivered.
    pub fn close(&mut self) {
        self.source = None;
        self.backlog.clear();
    }

    /// Whether everything that was received has been delivered.
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.backlog.is_empty()
    }

    /// No row that is yet to be delivered has an earlier `_arrived` than this.
    pub fn arrival_watermark(&mut self) -> i64 {
        match self.pending.front() {
            Some(QueuedItem::Chunk(received, _)) => received.context.arrived,
            Some(
                QueuedItem::Event(_, arrived) | QueuedItem::Preview(_, _, arrived) | QueuedItem::Release(_, _, arrived),
            ) => *arrived,
            None => self.stamp(),
        }
    }

    /// The `_arrived` of the next event: its logged time, or else the present. It never goes back.
    fn stamp(&mut self) -> i64 {
        if self.follows_clock {
            let time = self.backlog.front().map_or_else(types::now, |(_, arrived)| *arrived);
            self.arrived = self.arrived.max(time);
        }
        self.arrived
    }

    pub fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<Result<IntakeItem<W::Output>>>> {
        loop {
            self.fill(cx)?;
            let guess = match self.pending.front_mut() {
                Some(QueuedItem::Chunk(_, guess)) => ready!(Pin::new(guess).poll(cx))?,
                Some(QueuedItem::Preview(id, rows, _)) => {
                    let item = IntakeItem::Previewed(*id, Box::new(ready!(Pin::new(rows).poll(cx))?));
                    self.pending.pop_front();
                    return Poll::Ready(Some(Ok(item)));
                }
                _ => None,
            };
            let item = match self.pending.pop_front() {
                Some(QueuedItem::Chunk(received, _)) => {
                    self.events += 1;
                    self.confirm(received, guess)?
                }
                Some(QueuedItem::Event(event, arrived)) => {
                    let item = self.pass(event, arrived)?;
                    // Rows come of a logged event only if it is to be passed again.
                    self.events += u64::from(!matches!(item, IntakeItem::Rows(_)));
                    item
                }
                Some(QueuedItem::Release(id, release, arrived)) => match self.release(id, release, arrived)? {
                    Some(item) => item,
                    None => continue,
                },
                Some(QueuedItem::Preview(..)) => continue,
                None if self.source.is_some() => return Poll::Pending,
                None => {
                    self.warn_of_missing_columns(1);
                    return Poll::Ready(None);
                }
            };
            return Poll::Ready(Some(Ok(item)));
        }
    }

    /// Takes what the backlog and then the source have, as far as there is room.
    fn fill(&mut self, cx: &mut Context) -> Result<()> {
        while self.pending.len() < self.depth {
            if !self.backlog.is_empty() {
                let arrived = self.stamp();
                if let Some((event, _)) = self.backlog.pop_front() {
                    self.dispatch(event, arrived);
                }
                continue;
            }
            let Some(source) = &mut self.source else { break };
            match source.poll_next(cx) {
                Poll::Ready(Some(event)) => {
                    let arrived = self.stamp();
                    self.dispatch(event?, arrived);
                }
                Poll::Ready(None) => self.close(),
                Poll::Pending => {
                    self.queue_overdue(cx);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Warns of columns that no record has had, if at least `enough` rows have been read to tell.
    fn warn_of_missing_columns(&self, enough: u64) {
        if self.rows >= enough && !self.is_quiet {
            self.reader.decoder.warn_of_missing_columns(&self.reader.plan.table.name);
        }
    }

    /// Queues an event. A chunk is handed to a core at once.
    fn dispatch(&mut self, event: Event, arrived: i64) {
        if let Event::Opened(id, name) = &event {
            self.inputs.insert(*id, Input::new(name.clone()));
        }
        if let Event::Previewed(id, head) = event {
            let Some(input) = self.name_of(id) else { return };
            let context = BlockContext { input, layout: None, arrived, last: false };
            let decoder = self.decoder.clone();
            let rows = tokio::spawn(async move { decoder.preview(&head, &context) });
            return self.pending.push_back(QueuedItem::Preview(id, AbortOnDropHandle::new(rows), arrived));
        }
        let Event::Data(id, chunk, position, received) = event else {
            return self.pending.push_back(QueuedItem::Event(event, arrived));
        };
        let Some(input) = self.inputs.get_mut(&id) else { return };
        let layout = input.started.then(|| input.layout.as_ref().unwrap_or(&self.last_layout).clone());
        input.started = true;
        let context = BlockContext { input: input.name.clone(), layout, arrived, last: false };
        let guess = tokio::spawn({
            let decoder = self.decoder.clone();
            let chunk = chunk.clone();
            let context = context.clone();
            async move { decoder.guess(&chunk, &context) }
        });
        let received = Received { input: id, bytes: chunk.len() as u64, chunk, position, context, at: received };
        self.pending.push_back(QueuedItem::Chunk(received, AbortOnDropHandle::new(guess)));
    }

    /// Handles an event that has no data, now that it is its turn.
    fn pass(&mut self, event: Event, arrived: i64) -> Result<IntakeItem<W::Output>> {
        match event {
            Event::Opened(id, _) => Ok(IntakeItem::Opened(id)),
            Event::Behind(id, entry) => {
                if let Some(input) = self.inputs.get_mut(&id) {
                    input.is_caught_up = false;
                    if self.has_checkpoint {
                        let fingerprint = input
                            .position
                            .take()
                            .map_or_else(FileFingerprint::default, |position| position.fingerprint);
                        input.position = Some(FilePosition { entry: *entry, is_read: false, fingerprint });
                    }
                }
                Ok(IntakeItem::Behind(id))
            }
            Event::Lagging(id) | Event::Previewed(id, _) => Ok(IntakeItem::Behind(id)),
            Event::Checksummed(id, checksum) => {
                if let Some(position) = self.inputs.get_mut(&id).and_then(|input| input.position.as_mut()) {
                    position.fingerprint.checksum = checksum;
                }
                Ok(IntakeItem::Behind(id))
            }
            Event::Skipped(id, start, fingerprint) => {
                self.skip(id, &start, fingerprint).map(|()| IntakeItem::Behind(id))
            }
            Event::Failed(id, failure, error) => self.fail(id, failure, error, arrived),
            Event::CaughtUp(id) | Event::Data(id, ..) => {
                if let Some(input) = self.inputs.get_mut(&id) {
                    input.is_caught_up = true;
                    if let Some(position) = &mut input.position {
                        position.is_read = true;
                    }
                }
                self.warn_of_missing_columns(MIN_ROWS_FOR_WARNING);
                Ok(IntakeItem::CaughtUp(id))
            }
            Event::Ended(id, ending) if self.inputs.get(&id).is_some_and(|input| !input.carry.is_empty()) => {
                self.pending.push_front(QueuedItem::Event(Event::Ended(id, ending), arrived));
                self.read_last_record(id, ending, arrived)
            }
            Event::Ended(id, Ending::ForNow) => self.pass(Event::CaughtUp(id), arrived),
            Event::Ended(id, _) => {
                self.inputs.remove(&id);
                Ok(IntakeItem::Ended(id))
            }
        }
    }

    /// Whether the work goes on when the input `id` cannot be read.
    ///
    /// Not if it is the one file that a stream was declared for: the declaration is then more likely at fault, and the
    /// rows are still there once that is mended.
    fn goes_on_without(&self, id: InputId) -> bool {
        let options = &self.reader.plan.table.options;
        let is_only_file = id == InputId(0) && options.location.is_one_file();
        options.is_stream && options.on_bad_row == OnBadRow::Reject && !is_only_file
    }

    /// Learns the layout of an input from its `start`, whose rows are passed over.
    fn skip(&mut self, id: InputId, start: &Chunk, fingerprint: FileFingerprint) -> Result<()> {
        let may_refuse = self.goes_on_without(id);
        let Some(input) = self.inputs.get_mut(&id) else { return Ok(()) };
        let start = start.with_bytes(<[u8]>::to_vec).map_err(|error| unreadable(&input.name, error))?;
        match self.reader.decoder.layout_of(&start, &input.name) {
            Ok(layout) => {
                if let Some(layout) = &layout {
                    input.keep_start(&start, layout, &self.reader.decoder);
                }
                input.layout = layout;
            }
            Err(error) if may_refuse => input.refusal = Some(error.message().to_owned()),
            Err(error) => return Err(error),
        }
        if let Some(position) = &mut input.position {
            position.fingerprint = fingerprint;
        }
        Ok(())
    }

    fn fail(
        &mut self,
        id: InputId,
        failure: InputFailure,
        error: Error,
        arrived: i64,
    ) -> Result<IntakeItem<W::Output>> {
        if failure != InputFailure::Lost && !self.goes_on_without(id) {
            return Err(error);
        }
        if failure == InputFailure::Unavailable {
            tracing::warn!("{}; it is read once it can be", error.message());
            // It holds back no other input, and its position still says that it has more.
            return Ok(IntakeItem::CaughtUp(id));
        }
        let received = self.synthetic_chunk(id, Vec::new(), arrived)?;
        let mut decoded = self.decoder.nothing(&received.context)?;
        decoded.read.rest = std::mem::take(&mut input_of(&mut self.inputs, id)?.carry);
        decoded.read.bad.push(unreadable_part(&received.context.input, error.message()));
        self.deliver(received, decoded)
    }
}

fn input_of(inputs: &mut HashMap<InputId, Input>, id: InputId) -> Result<&mut Input> {
    inputs.get_mut(&id).ok_or_else(|| Error::internal("bytes of an unknown input"))
}

/// How many of `bytes` are whole lines.
fn whole_lines(bytes: &[u8]) -> usize {
    memchr::memrchr2(b'\n', b'\r', bytes).map_or(0, |at| at + 1)
}
