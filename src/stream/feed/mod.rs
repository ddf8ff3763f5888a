//! One stream of a job, read once for all the branches on it.

mod query_input;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use datafusion::execution::context::ExecutionProps;
use weir_core::Changes;
use weir_core::batch::{size_of_batches, times};

use self::query_input::{Behind, ColumnSubset, DecodedChunk, Decoding, QueryInput, QueryInputs, Rejection, columns_of};
use crate::catalog::{OnBadRow, Table};
use crate::checkpoint::{Checkpoint, InputRecord, StreamRecord};
use crate::connectors::Location;
use crate::connectors::source;
use crate::connectors::source::{InputId, ReadOptions, Source, StreamStart};
use crate::context::RuntimeContext;
use crate::ingest::block_reader::BlockReader;
use crate::ingest::intake::{Intake, Work};
use crate::ingest::output::{HeadRows, IntakeItem, failure};
use crate::ingest::table_source::read_options;
use crate::observe::{RejectKind, StreamMetrics};
use crate::operators::{FilePreview, InputKind, MAX_WATERMARK, NO_WATERMARK, WatermarkTracker};
use crate::planner::ScanPlan;
use crate::stream::Branch;
use crate::types;
use crate::{Error, Mode, Result};

/// About how much memory a reject takes while it waits for a commit.
const BYTES_PER_REJECT: usize = 200;

/// The way out for a row on which an expression fails.
pub const GUARD_IT: &str = "mend the row, or guard the expression, such as with try_cast or try_divide";

/// What the intake of a stream gives.
pub type FeedItem = IntakeItem<<QueryInputs as Work>::Output>;

/// The watermark of a stream, and the column that it follows.
struct EventTime {
    clock: WatermarkTracker<InputId>,
    /// The columns that all queries which wait on the watermark read. A row that is bad in one of these is of no use
    /// to any of them, and its time does not count.
    columns: ColumnSubset,
    /// The index of the watermark's column among those.
    index: usize,
}

pub struct Feed {
    pub intake: Intake<QueryInputs>,
    pub table: Arc<Table>,
    pub ended: bool,
    /// Whether it ended because its input did, so that no row can ever follow.
    pub is_exhausted: bool,
    /// What each branch has inserted since the last micro-batch.
    pub outputs: Vec<Vec<RecordBatch>>,
    /// What each branch has deleted since then. Only an updating table deletes rows.
    deletes: Vec<Vec<RecordBatch>>,
    queries: Arc<QueryInputs>,
    /// `None` unless a branch relies on the watermark.
    event_time: Option<EventTime>,
    /// The inputs that have been announced and have not ended, and those that changed since the last commit.
    inputs: BTreeSet<InputId>,
    changed: BTreeSet<InputId>,
    next_input: u64,
    has_caught_up: bool,
    has_checkpoint: bool,
    has_warned_of_drift: bool,
}

/// Where a stream starts.
pub enum Start<'a> {
    Afresh,
    /// Where it was at a checkpoint, or where a cluster left it.
    After(StreamRecord, Option<&'a mut Checkpoint>),
    /// At its end, which a cluster has read it to.
    AtEnd,
    /// On an executor, in one of these files, which is to have this ending.
    Piece(StreamRecord, source::FileEntry, Vec<source::FileEntry>, Option<source::Ending>),
}

impl Feed {
    pub fn start(
        table: Arc<Table>,
        branches: Vec<Branch>,
        props: &ExecutionProps,
        start: Start,
        context: &RuntimeContext,
    ) -> Result<Self> {
        let columns: Vec<usize> = branches.iter().flat_map(columns_of).collect::<BTreeSet<_>>().into_iter().collect();
        let options = &table.options;
        let follow = context.options.mode == Mode::Follow;
        let mut live = true;
        if options.location.is_local() && !follow && matches!(start, Start::Afresh) {
            if options.from_end {
                return Err(Error::new("with `start = 'latest'` there is nothing to drain")
                    .with_help("leave out that option, or --drain"));
            }
            context.observer.expect_bytes(options.location.files()?.iter().map(|file| file.size).sum());
            live = options.location.capabilities().is_live();
        }
        let files = match &start {
            Start::Piece(_, _, files, ending) => {
                live = *ending != Some(source::Ending::Complete);
                Some(files.clone())
            }
            _ => None,
        };
        let new_reader = |plan| BlockReader::new(plan, live, files.clone());
        let reader = new_reader(ScanPlan::new(&table, &columns, &[], props)?);
        let decoding = Decoding { reader: &reader, columns: &columns, new_reader: &new_reader, props };
        let by_query = branches.chunk_by(|one, other| one.query == other.query && one.table == other.table);
        let queries = by_query.clone().map(|branches| QueryInput::new(branches, &decoding)).collect::<Result<_>>()?;
        let queries = Arc::new(QueryInputs(queries));
        let mut event_time = None;
        let with_watermark =
            by_query.filter(|branches| branches.iter().any(|branch| branch.watermark_column().is_some()));
        let read_by_each = with_watermark.map(|branches| branches.iter().flat_map(columns_of).collect::<BTreeSet<_>>());
        if let Some(watermark) = table.watermark
            && let Some(read_by_all) = read_by_each.reduce(|one, other| &one & &other)
        {
            event_time = Some(EventTime {
                clock: WatermarkTracker::new(
                    input_kind(&options.location),
                    watermark.delay,
                    options.idle_timeout,
                    types::now(),
                ),
                index: read_by_all.range(..watermark.column).count(),
                columns: ColumnSubset::new(&table, &Vec::from_iter(read_by_all), &decoding)?,
            });
        }
        let wants_heads = event_time.is_some();
        let read_options = ReadOptions { wants_heads, ..read_options(options, reader.stored_names(), follow) };
        let (source, backlog, was) = match start {
            Start::Afresh => (context.inputs.open(options, read_options)?, Vec::new(), None),
            Start::After(mut stream, checkpoint) => {
                let (source, backlog) = resume(&table, &mut stream, checkpoint, read_options, context)?;
                (source, backlog, Some(stream))
            }
            Start::AtEnd => (Source::files(Vec::new(), read_options), Vec::new(), None),
            Start::Piece(stream, entry, _, ending) => {
                (Source::piece(entry.clone(), 0..entry.size, ending, read_options), Vec::new(), Some(stream))
            }
        };
        let mut feed = Self {
            intake: Intake::new(source, Arc::new(reader), queries.clone(), context.intake_depth(0), None),
            ended: false,
            is_exhausted: false,
            outputs: vec![Vec::new(); branches.len()],
            deletes: vec![Vec::new(); branches.len()],
            queries,
            event_time,
            inputs: BTreeSet::new(),
            changed: BTreeSet::new(),
            next_input: 0,
            has_caught_up: false,
            has_checkpoint: false,
            has_warned_of_drift: false,
            table,
        };
        if let Some(stream) = was {
            feed.restore(stream, backlog)?;
        }
        Ok(feed)
    }

    fn restore(&mut self, stream: StreamRecord, backlog: source::LoggedEvents) -> Result<()> {
        let known: Vec<_> = stream.inputs.into_iter().filter_map(|(id, input)| Some((id, input?))).collect();
        self.inputs.extend(known.iter().map(|(id, _)| *id));
        self.next_input = stream.next_input;
        self.has_caught_up = stream.has_caught_up;
        self.has_checkpoint = true;
        let clocks = known.iter().map(|(id, input)| (*id, input.clock.clone()));
        let has_senders = input_kind(&self.table.options.location) == InputKind::Senders;
        if let Some(clock) = self.clock_mut() {
            clock.restore(stream.clock, clocks);
            if has_senders {
                clock.await_senders(connections_to_come(known.len(), &backlog));
            }
        }
        self.intake.restore(
            known.into_iter().map(|(id, it)| (id, it.state)).collect(),
            stream.events,
            stream.arrived,
            backlog,
        )
    }

    /// Takes what a cluster made of the files that it starts after.
    pub fn adopt(&mut self, outputs: Vec<Vec<RecordBatch>>) {
        self.outputs = outputs;
        self.changed = self.inputs.clone();
        if let Some(clock) = self.clock_mut() {
            clock.advance();
        }
    }

    /// Takes what the branch with this index has given since the last micro-batch.
    ///
    /// Operators apply deletes first. So a row that was inserted and then deleted in that time is left out of both.
    pub fn take_changes(&mut self, branch: usize) -> Result<Changes> {
        let deleted = std::mem::take(&mut self.deletes[branch]);
        let inserted = std::mem::take(&mut self.outputs[branch]);
        Changes { deleted, inserted }.consolidated()
    }

    /// What a checkpoint stores of the stream: every input if it is to be `whole`, and else those that changed.
    pub fn record(&mut self, whole: bool) -> StreamRecord {
        let changed = std::mem::take(&mut self.changed);
        let arrived = self.intake.arrival_watermark();
        let clock = self.clock();
        let input = |&id: &InputId| {
            let state = if self.inputs.contains(&id) { self.intake.input(id) } else { None };
            (id, state.map(|state| InputRecord { state, clock: clock.and_then(|clock| clock.input(&id)) }))
        };
        let inputs = if whole { &self.inputs } else { &changed }.iter().map(input).collect();
        StreamRecord {
            name: self.table.name.clone(),
            events: self.intake.events,
            arrived,
            next_input: self.next_input,
            has_caught_up: self.has_caught_up,
            clock: clock.map(WatermarkTracker::state),
            inputs,
        }
    }

    /// The tracker of the stream's watermark, if a branch relies on that.
    pub fn clock(&self) -> Option<&WatermarkTracker<InputId>> {
        self.event_time.as_ref().map(|time| &time.clock)
    }

    pub fn clock_mut(&mut self) -> Option<&mut WatermarkTracker<InputId>> {
        self.event_time.as_mut().map(|time| &mut time.clock)
    }

    /// The stream's watermark, if a branch relies on that.
    pub fn progress(&self) -> Option<i64> {
        self.clock().map(WatermarkTracker::watermark)
    }

    pub fn metrics(&self) -> StreamMetrics {
        let slowest = self.clock().and_then(WatermarkTracker::slowest);
        StreamMetrics {
            name: self.table.name.clone(),
            watermark: self.progress().filter(|&watermark| watermark > NO_WATERMARK),
            slowest_input: slowest.and_then(|(&input, _)| self.intake.name_of(input)),
        }
    }

    /// The watermark for `branch`.
    pub fn watermark(&self, branch: &Branch) -> i64 {
        match self.clock() {
            None => NO_WATERMARK,
            Some(_) if self.is_exhausted => MAX_WATERMARK,
            Some(clock) => clock.watermark().max(clock.floor(&branch.awaited_streams)),
        }
    }

    /// To be called when the intake has just been polled. Says whether the watermark moved with the wall clock.
    pub fn tick(&mut self) -> bool {
        let before = self.progress();
        if self.intake.is_idle()
            && let Some(clock) = self.clock_mut()
        {
            clock.tick(types::now());
        }
        self.progress() > before
    }

    /// Takes the next item of the intake. For rows, gives when they were received and their size in memory.
    pub fn absorb(&mut self, item: FeedItem, context: &RuntimeContext) -> Result<Option<(Instant, usize)>> {
        if self.has_checkpoint {
            self.note(&item);
        }
        if let Some(clock) = self.clock_mut() {
            clock.note_event(types::now());
        }
        match (item, self.clock_mut()) {
            (IntakeItem::Rows(chunk), _) => return self.absorb_rows(*chunk, context).map(Some),
            (IntakeItem::Previewed(input, head), _) => self.preview(input, &head)?,
            (IntakeItem::Opened(input), Some(clock)) => clock.open(input),
            (IntakeItem::Behind(input), Some(clock)) => clock.fell_behind(&input),
            (IntakeItem::CaughtUp(input), Some(clock)) => clock.caught_up(&input),
            (IntakeItem::Ended(input), Some(clock)) => clock.end(&input),
            (_, None) => {}
        }
        Ok(None)
    }

    /// Keeps track of the inputs that the next checkpoint must store.
    fn note(&mut self, item: &FeedItem) {
        let input = match item {
            IntakeItem::Rows(rows) => rows.input,
            IntakeItem::Previewed(..) => return,
            IntakeItem::Opened(input)
            | IntakeItem::Behind(input)
            | IntakeItem::CaughtUp(input)
            | IntakeItem::Ended(input) => *input,
        };
        if input == InputId::ALL {
            self.has_caught_up = true;
            return;
        }
        if matches!(item, IntakeItem::Opened(_)) {
            self.inputs.insert(input);
        } else if matches!(item, IntakeItem::Ended(_)) {
            self.inputs.remove(&input);
        }
        self.changed.insert(input);
        self.next_input = self.next_input.max(input.0 + 1);
    }

    /// Tells the watermark where a file of a backlog starts.
    fn preview(&mut self, input: InputId, head: &HeadRows) -> Result<()> {
        let Some(EventTime { clock, columns, index }) = &mut self.event_time else { return Ok(()) };
        let batch = columns.of_head(head)?;
        let times = batch.as_ref().map(|batch| times(batch, *index)).unwrap_or_default();
        let is_whole = head.is_whole && batch.is_some();
        clock.preview(&input, FilePreview { times: &times, is_whole, written_at: head.written_at }, types::now());
        Ok(())
    }

    /// Moves the watermark on with the times in `chunk`, and gives the rows that were behind it.
    fn observe_times(&mut self, chunk: &DecodedChunk) -> Result<Vec<Behind>> {
        let Some(EventTime { clock, columns, index }) = &mut self.event_time else { return Ok(Vec::new()) };
        let own = columns.decode_again(chunk)?;
        let (batch, spans) = match &own {
            Some(own) => (own.batch.clone(), &own.spans),
            None => (columns.of_shared(chunk)?, &chunk.spans),
        };
        let behind = clock.observe(&chunk.input, &times(&batch, *index), types::now());
        Ok(behind.into_iter().map(|(row, watermark)| Behind { start: spans[row].start, watermark }).collect())
    }

    fn absorb_rows(&mut self, mut chunk: DecodedChunk, context: &RuntimeContext) -> Result<(Instant, usize)> {
        let policy = self.table.options.on_bad_row;
        let observer = &context.observer;
        let mut rejects = chunk.take_bad(policy, observer)?;
        if let Some(schema_drift) = &chunk.schema_drift
            && !std::mem::replace(&mut self.has_warned_of_drift, true)
        {
            tracing::warn!(
                "{}: {schema_drift}, unlike the rows that its columns were inferred from; declare them",
                chunk.name
            );
        }
        let behind = self.observe_times(&chunk)?;
        let clock = self.event_time.as_ref().map(|time| (&time.clock, &behind[..]));
        let mut rejections = BTreeMap::new();
        let mut outputs = self.outputs.iter_mut().zip(&mut self.deletes);
        let mut size = 0;
        for (query, applied) in self.queries.0.iter().zip(std::mem::take(&mut chunk.output)) {
            let taken = query.take(&chunk, applied, clock, &mut rejections)?;
            for (changes, (inserts, deletes)) in taken.into_iter().zip(&mut outputs) {
                size += size_of_batches(changes.batches());
                inserts.extend(changes.inserted);
                deletes.extend(changes.deleted);
            }
        }
        self.intake.depth = context.intake_depth(size);
        let rows_read = chunk.batch.num_rows() + rejects.len();

        let describe = |(&row, rejection): (&usize, &Rejection)| match rejection {
            Rejection::Late(delay) => {
                let delay = types::readable_seconds(delay.as_secs());
                (
                    row,
                    RejectKind::Late,
                    format!("time had moved past it; a watermark delay of {delay} would have kept it"),
                )
            }
            Rejection::Bad(cause) => (row, RejectKind::Bad, cause.clone()),
        };
        let described = chunk.rejects(rejections.iter().map(describe).collect())?;
        for (mut reject, rejection) in described.into_iter().zip(rejections.values()) {
            match rejection {
                Rejection::Late(delay) => reject.delay_needed = Some(*delay),
                Rejection::Bad(_) if policy == OnBadRow::Fail => return Err(failure(&reject, GUARD_IT, observer)),
                Rejection::Bad(_) => {}
            }
            rejects.push(reject);
        }
        rejects.sort_by_key(|reject| reject.line);
        observer.read(rows_read as u64, chunk.bytes);
        observer.reject(&rejects)?;
        Ok((chunk.received, size + BYTES_PER_REJECT * rejects.len()))
    }
}

/// How many connections a resumed job is to see: those that its `backlog` replays, and one for each that was left open.
fn connections_to_come(open_at_checkpoint: usize, backlog: &source::LoggedEvents) -> usize {
    let opened = backlog.iter().filter(|(event, _)| matches!(event, source::Event::Opened(..))).count();
    let ended = backlog.iter().filter(|(event, _)| matches!(event, source::Event::Ended(..))).count();
    opened + (open_at_checkpoint + opened).saturating_sub(ended)
}

fn input_kind(location: &Location) -> InputKind {
    if location.has_files() {
        InputKind::Files
    } else if location.capabilities().can_replay {
        InputKind::Partitions
    } else {
        InputKind::Senders
    }
}

/// The source of `table` from where its `stream` was, and the logged events that come first.
fn resume(
    table: &Table,
    stream: &mut StreamRecord,
    checkpoint: Option<&mut Checkpoint>,
    read_options: ReadOptions,
    context: &RuntimeContext,
) -> Result<(Source, source::LoggedEvents)> {
    let location = &table.options.location;
    if !location.capabilities().can_replay {
        let checkpoint = checkpoint.ok_or_else(|| Error::internal("a feed goes on only from a checkpoint"))?;
        return resume_from_log(table, stream, checkpoint, read_options, context);
    }
    let has_files = location.has_files();
    // A file that has no position yet is found again as a new one.
    stream.inputs.retain(|_, input| input.as_ref().is_some_and(|input| !has_files || input.state.position.is_some()));
    let inputs = stream.inputs.iter().filter_map(|(&id, input)| Some((id, input.as_ref()?.state.for_source())));
    let start = StreamStart { inputs: inputs.collect(), next_input: stream.next_input };
    if has_files && !read_options.follow && !stream.has_caught_up {
        let files = if read_options.from_end { location.present_files() } else { location.files() }?;
        context.observer.expect_bytes(files.iter().map(|file| file.size).sum());
    }
    if let Some(checkpoint) = checkpoint {
        checkpoint.listen(&stream.name, Arc::new(location.clone()));
    }
    let read_options = ReadOptions { from_end: read_options.from_end && !stream.has_caught_up, ..read_options };
    Ok((location.resume(start, read_options), Vec::new()))
}

/// Starts anew a source that cannot replay. Also gives the events in its write-ahead log, which come first.
fn resume_from_log(
    table: &Table,
    stream: &StreamRecord,
    checkpoint: &mut Checkpoint,
    read_options: ReadOptions,
    context: &RuntimeContext,
) -> Result<(Source, source::LoggedEvents)> {
    let (log, backlog) = checkpoint.log(&stream.name, stream.events)?;
    let mut open: BTreeSet<_> = stream.inputs.iter().filter(|(_, input)| input.is_some()).map(|(&id, _)| id).collect();
    let mut first_input = stream.next_input;
    for (event, _) in &backlog {
        if let source::Event::Opened(input, _) = event {
            open.insert(*input);
            first_input = first_input.max(input.0 + 1);
        } else if let source::Event::Ended(input, _) = event {
            open.remove(input);
        }
    }
    let source = context.inputs.open(&table.options, read_options.clone())?;
    let next_event = stream.events + backlog.len() as u64;
    let end = source::LogEnd { next_event, open_inputs: open, next_input: first_input };
    Ok((source.logged(log, end, read_options), backlog))
}
