//! One stream of a job, read once for all the branches on it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use datafusion::execution::context::ExecutionProps;

use super::Shared;
use super::intake::{Intake, Work};
use super::opening::reading;
use super::reading::Reader;
use super::rows::{Item, Rows, failure};
use crate::catalog::{OnBadRow, Table};
use crate::checkpoint::{Checkpoint, InputRecord, StreamRecord};
use crate::observe::{RejectKind, StreamFigures};
use crate::operator::{Applied, Failure, StreamClock, take_rows, times, without_rows};
use crate::plan::{Branch, ScanPlan};
use crate::source::{self, InputId, Known, Location, Reading, Source};
use crate::types::{self, SECOND};
use crate::{Error, Mode, Result};

/// The branches on a stream, each with the places of its columns among those read.
pub struct Branches(Vec<(Branch, Vec<usize>)>);

impl Work for Branches {
    type Output = Vec<Applied>;

    fn apply(&self, batch: &RecordBatch) -> Result<Self::Output> {
        self.0.iter().map(|(branch, columns)| branch.steps.apply(&batch.project(columns)?)).collect()
    }
}

/// A row that came too late, and the watermark delay that would have kept it.
struct Late {
    row: usize,
    delay_needed: Duration,
}

pub struct Feed {
    pub intake: Intake<Branches>,
    pub table: Arc<Table>,
    pub ended: bool,
    /// Whether it ended because its input did, so that no row can ever follow.
    pub is_exhausted: bool,
    /// What each branch has given since the last micro-batch.
    pub outputs: Vec<Vec<RecordBatch>>,
    branches: Arc<Branches>,
    /// The stream's clock and the place of its event time, where a branch relies on it.
    clock: Option<(StreamClock<InputId>, usize)>,
    /// The inputs that have been announced and have not ended, and those that changed since the last commit.
    inputs: BTreeSet<InputId>,
    changed: BTreeSet<InputId>,
    next_input: u64,
    has_caught_up: bool,
    is_durable: bool,
    was_surprised: bool,
}

/// Where a stream starts.
pub enum Start<'a> {
    Afresh,
    /// Where it was at a checkpoint, or where a cluster left it.
    After(StreamRecord, Option<&'a mut Checkpoint>),
    /// At its end, which a cluster has read it to.
    #[cfg(feature = "cluster")]
    AtEnd,
    /// On an executor, in one of these files, which is to have this ending.
    #[cfg(feature = "cluster")]
    Piece(StreamRecord, source::FileEntry, Vec<source::FileEntry>, Option<source::Ending>),
}

impl Feed {
    pub fn start(
        table: Arc<Table>,
        branches: Vec<Branch>,
        props: &ExecutionProps,
        start: Start,
        shared: &Shared,
    ) -> Result<Self> {
        let watermark = table.watermark.filter(|_| branches.iter().any(|branch| !branch.lateness.is_empty()));
        let mut event_times: Vec<usize> = branches.iter().flat_map(|branch| branch.event_times.clone()).collect();
        event_times.extend(watermark.map(|watermark| watermark.column));
        let used = branches.iter().flat_map(|branch| &branch.columns).chain(&event_times).copied();
        let columns: Vec<usize> = used.collect::<BTreeSet<_>>().into_iter().collect();
        let place = |column: &usize| columns.partition_point(|other| other < column);

        let options = &table.options;
        let follow = shared.options.mode == Mode::Follow;
        let mut live = true;
        if let Location::Files(pattern) = &options.location
            && !follow
            && matches!(start, Start::Afresh)
        {
            if options.from_end {
                return Err(Error::new("with `start = 'latest'` there is nothing to drain")
                    .with_help("leave out that option, or --drain"));
            }
            shared.observer.expect_bytes(options.location.files()?.iter().map(|file| file.size).sum());
            live = source::is_pipe(pattern);
        }
        let files = match &start {
            #[cfg(feature = "cluster")]
            Start::Piece(_, _, files, ending) => {
                live = *ending != Some(source::Ending::Complete);
                Some(files.clone())
            }
            _ => None,
        };
        let reader = Reader::new(ScanPlan::new(&table, &columns, &event_times, props)?, live, files);
        let placed = |branch: Branch| {
            let places = branch.columns.iter().map(place).collect();
            (branch, places)
        };
        let branches = Arc::new(Branches(branches.into_iter().map(placed).collect()));
        let reading = reading(options, reader.stored_names(), follow);
        let (source, backlog, was) = match start {
            Start::Afresh => (shared.inputs.open(options, reading)?, Vec::new(), None),
            Start::After(mut stream, checkpoint) => {
                let (source, backlog) = resume(&table, &mut stream, checkpoint, reading, shared)?;
                (source, backlog, Some(stream))
            }
            #[cfg(feature = "cluster")]
            Start::AtEnd => (Source::files(Vec::new(), reading), Vec::new(), None),
            #[cfg(feature = "cluster")]
            Start::Piece(stream, entry, _, ending) => {
                (Source::piece(entry.clone(), 0..entry.size, ending, reading), Vec::new(), Some(stream))
            }
        };
        let mut feed = Self {
            intake: Intake::new(source, Arc::new(reader), branches.clone(), shared.options.threads.get(), None),
            ended: false,
            is_exhausted: false,
            outputs: vec![Vec::new(); branches.0.len()],
            branches,
            clock: watermark.map(|it| (StreamClock::new(it.delay, options.idle_timeout), place(&it.column))),
            inputs: BTreeSet::new(),
            changed: BTreeSet::new(),
            next_input: 0,
            has_caught_up: false,
            is_durable: false,
            was_surprised: false,
            table,
        };
        was.map(|stream| feed.restore(stream, backlog)).transpose().map(|_| feed)
    }

    fn restore(&mut self, stream: StreamRecord, backlog: source::Backlog) -> Result<()> {
        let known: Vec<_> = stream.inputs.into_iter().filter_map(|(id, input)| Some((id, input?))).collect();
        self.inputs.extend(known.iter().map(|(id, _)| *id));
        (self.next_input, self.has_caught_up, self.is_durable) = (stream.next_input, stream.has_caught_up, true);
        let clocks = known.iter().map(|(id, input)| (*id, input.clock.clone()));
        self.clock.iter_mut().for_each(|(clock, _)| clock.restore(stream.clock, clocks.clone(), types::now()));
        self.intake.restore(
            known.into_iter().map(|(id, it)| (id, it.state)).collect(),
            stream.events,
            stream.arrived,
            backlog,
        )
    }

    /// Takes what a cluster made of the files that it starts after.
    pub fn adopt(&mut self, outputs: Vec<Vec<RecordBatch>>) {
        (self.outputs, self.changed) = (outputs, self.inputs.clone());
        self.clock.iter_mut().for_each(|(clock, _)| clock.advance(types::now()));
    }

    /// Where it stands: with every input if that is to be `whole`, else with those that changed.
    pub fn record(&mut self, whole: bool) -> StreamRecord {
        let (changed, clock) = (std::mem::take(&mut self.changed), self.clock.as_ref().map(|(clock, _)| clock));
        let input = |&id: &InputId| {
            let state = self.intake.input(id).filter(|_| self.inputs.contains(&id));
            (id, state.map(|state| InputRecord { state, clock: clock.and_then(|clock| clock.input(&id)) }))
        };
        let inputs = if whole { &self.inputs } else { &changed }.iter().map(input).collect();
        let (name, events, arrived) = (self.table.name.clone(), self.intake.events, self.intake.arrival_watermark());
        StreamRecord {
            name,
            events,
            arrived,
            next_input: self.next_input,
            has_caught_up: self.has_caught_up,
            clock: clock.map(StreamClock::state),
            inputs,
        }
    }

    /// How far its event time has come, if a branch relies on that.
    pub fn progress(&self) -> Option<i64> {
        self.clock.as_ref().map(|(clock, _)| clock.watermark())
    }

    /// Whether the wall clock alone may move its watermark on.
    pub fn follows_clock(&self) -> bool {
        self.table.options.idle_timeout.is_some()
            || self.clock.as_ref().is_some_and(|(clock, _)| clock.awaits_quiet(types::now()))
    }

    pub fn figures(&self, now: i64) -> StreamFigures {
        let slowest = self.clock.as_ref().and_then(|(clock, _)| clock.slowest(now));
        StreamFigures {
            name: self.table.name.clone(),
            watermark: self.progress().filter(|&watermark| watermark > i64::MIN),
            slowest_input: slowest.and_then(|(&input, _)| self.intake.name_of(input)),
        }
    }

    /// The watermark as of `now` on the wall clock.
    pub fn watermark(&mut self, now: i64) -> i64 {
        let Some((clock, _)) = &mut self.clock else { return i64::MIN };
        if self.is_exhausted {
            return i64::MAX;
        }
        if self.intake.is_idle() {
            clock.tick(now);
        }
        clock.watermark()
    }

    /// Takes the next item of the intake. For rows, gives when they were received and their size in memory.
    pub fn absorb(
        &mut self,
        item: Item<<Branches as Work>::Output>,
        shared: &Shared,
    ) -> Result<Option<(Instant, usize)>> {
        if self.is_durable {
            self.note(&item);
        }
        let clock = self.clock.as_mut().map(|(clock, _)| clock);
        match (item, clock) {
            (Item::Rows(rows), _) => return self.absorb_rows(*rows, shared).map(Some),
            (Item::Opened(input), Some(clock)) => clock.open(input),
            (Item::Behind(input), Some(clock)) => clock.fell_behind(&input),
            (Item::CaughtUp(input), Some(clock)) => clock.caught_up(&input, types::now()),
            (Item::Ended(input), Some(clock)) => clock.end(&input, types::now()),
            (_, None) => {}
        }
        Ok(None)
    }

    fn note(&mut self, item: &Item<<Branches as Work>::Output>) {
        let input = match item {
            Item::Rows(rows) => rows.input,
            Item::Opened(input) | Item::Behind(input) | Item::CaughtUp(input) | Item::Ended(input) => *input,
        };
        match item {
            _ if input == InputId::ALL => return self.has_caught_up = true,
            Item::Opened(_) => drop(self.inputs.insert(input)),
            Item::Ended(_) => drop(self.inputs.remove(&input)),
            _ => {}
        }
        self.changed.insert(input);
        self.next_input = self.next_input.max(input.0 + 1);
    }

    fn absorb_rows(&mut self, mut rows: Rows<<Branches as Work>::Output>, shared: &Shared) -> Result<(Instant, usize)> {
        let (policy, observer) = (self.table.options.on_bad_row, &shared.observer);
        let mut rejects = rows.take_bad(policy, observer)?;
        if let Some(surprise) = rows.surprise.as_ref().filter(|_| !std::mem::replace(&mut self.was_surprised, true)) {
            tracing::warn!(
                "{}: {surprise}, unlike the rows that its columns were inferred from; declare them",
                rows.name
            );
        }
        let behind = match &mut self.clock {
            Some((clock, column)) => clock.observe(&rows.input, &times(&rows.batch, *column), types::now()),
            None => Vec::new(),
        };
        // A row counts once, whichever branches set it aside. Bad outranks late.
        let mut aside: BTreeMap<usize, Result<Duration, String>> = BTreeMap::new();
        let mut size = 0;
        for (place, mut applied) in std::mem::take(&mut rows.output).into_iter().enumerate() {
            let (branch, columns) = &self.branches.0[place];
            let failures = std::mem::take(&mut applied.failures);
            let late = self.late_rows(place, &rows.batch, &behind, &failures)?;
            if !late.is_empty() {
                let on_time = without_rows(&rows.batch.project(columns)?, late.iter().map(|late| late.row))?;
                applied = branch.steps.apply(&on_time)?;
            }
            for Late { row, delay_needed } in late {
                aside.entry(row).or_insert(Ok(delay_needed));
            }
            aside.extend(failures.into_iter().map(|failure| (failure.row, Err(failure.cause))));
            let output = applied.counted();
            size += output.get_array_memory_size();
            self.outputs[place].push(output);
        }
        let describe = |(&row, why): (&usize, &Result<Duration, String>)| match why {
            Ok(delay) => {
                let reason =
                    format!("time had moved past it; a watermark delay of {} s would have kept it", delay.as_secs());
                (row, RejectKind::Late, reason)
            }
            Err(cause) => (row, RejectKind::Bad, cause.clone()),
        };
        for (mut reject, why) in rows.rejects(aside.iter().map(describe).collect())?.into_iter().zip(aside.values()) {
            if why.is_err() && policy == OnBadRow::Fail {
                return Err(failure(&reject, "guard the expression, such as with try_cast or try_divide", observer));
            }
            reject.delay_needed = why.as_ref().ok().copied();
            rejects.push(reject);
        }
        rejects.sort_by_key(|reject| reject.line);
        observer.read((rows.batch.num_rows() + rejects.len() - aside.len()) as u64, rows.bytes);
        observer.reject(&rejects)?;
        Ok((rows.received, size))
    }

    /// The rows among those `behind` the watermark that a branch would use, and no longer can.
    fn late_rows(
        &self,
        place: usize,
        batch: &RecordBatch,
        behind: &[(usize, i64)],
        failures: &[Failure],
    ) -> Result<Vec<Late>> {
        let (branch, columns) = &self.branches.0[place];
        let Some((clock, column)) = self.clock.as_ref().filter(|_| !behind.is_empty()) else { return Ok(Vec::new()) };
        let times = times(batch, *column);
        let late = |&(row, watermark): &(usize, i64)| {
            let deadline = branch.lateness.iter().map(|rule| rule.deadline(times[row])).min()?;
            let seconds = watermark.saturating_sub(deadline).saturating_add(clock.delay()) / SECOND + 1;
            (deadline <= watermark && failures.binary_search_by_key(&row, |failure| failure.row).is_err())
                .then(|| Late { row, delay_needed: Duration::from_secs(seconds as u64) })
        };
        let mut late: Vec<Late> = behind.iter().filter_map(late).collect();
        if !late.is_empty() {
            let rows: Vec<u32> = late.iter().map(|late| late.row as u32).collect();
            let (_, used, _) = branch.steps.select(&take_rows(&batch.project(columns)?, rows)?)?;
            let mut places = 0..;
            late.retain(|_| places.next().is_some_and(|place| used.binary_search(&place).is_ok()));
        }
        Ok(late)
    }
}

/// The source of `table` from where its `stream` was, and the logged events that come first.
fn resume(
    table: &Table,
    stream: &mut StreamRecord,
    checkpoint: Option<&mut Checkpoint>,
    reading: Reading,
    shared: &Shared,
) -> Result<(Source, source::Backlog)> {
    let position = |input: &Option<InputRecord>| input.as_ref()?.state.position.clone();
    match &table.options.location {
        location if location.has_files() || matches!(location, Location::Kafka(_)) => {
            stream.inputs.retain(|_, input| position(input).is_some() || (input.is_some() && location.is_feed()));
            let known = Known {
                files: stream.inputs.iter().filter_map(|(&id, input)| Some((id, position(input)?))).collect(),
                partitions: stream
                    .inputs
                    .iter()
                    .filter_map(|(&id, input)| Some((id, input.as_ref()?.state.offset)))
                    .collect(),
                next_input: stream.next_input,
            };
            if !reading.follow && !stream.has_caught_up && location.has_files() {
                let files = if reading.from_end { location.present_files() } else { location.files() }?;
                shared.observer.expect_bytes(files.iter().map(|file| file.size).sum());
            }
            let reading = Reading { from_end: reading.from_end && !stream.has_caught_up, ..reading };
            Ok((Source::resume(location, known, reading), Vec::new()))
        }
        _ => {
            let checkpoint =
                checkpoint.ok_or_else(|| Error::in_data("internal error: a feed goes on only from a checkpoint"))?;
            let (log, backlog) = checkpoint.log(&stream.name, stream.events)?;
            let mut open: BTreeSet<_> =
                stream.inputs.iter().filter_map(|(&id, input)| input.as_ref().map(|_| id)).collect();
            let mut first_input = stream.next_input;
            for (event, _) in &backlog {
                match event {
                    source::Event::Opened(input, _) => {
                        (_, first_input) = (open.insert(*input), first_input.max(input.0 + 1))
                    }
                    source::Event::Ended(input, _) => drop(open.remove(input)),
                    _ => {}
                }
            }
            let (source, next) =
                (shared.inputs.open(&table.options, reading.clone())?, stream.events + backlog.len() as u64);
            Ok((source.logged(log, next, (open.into_iter().collect(), first_input), reading), backlog))
        }
    }
}
