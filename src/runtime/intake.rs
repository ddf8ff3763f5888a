//! A source's chunks to rows: guessed in parallel, confirmed in order.
//!
//! A core works on a chunk as if it started at a record, under the layout last seen. The chunks
//! before it decide whether that was so. The rare chunk for which it was not is done again.

use std::collections::{HashMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use tokio_util::task::AbortOnDropHandle;
use weir_decode::{Fault, Layout, RECORD_LIMIT};

use super::input::{Input, InputState};
use super::reading::{BadRow, Read, Reader, Setting};
use super::rows::{Item, Rows};
use crate::observe::{RejectKind, RejectMaker};
use crate::source::{Backlog, Chunk, Ending, Event, InputId, Marks, Position, Source};
use crate::{Error, Result, types};

/// What is done with a chunk's rows while they are still in the cache.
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

type Guess<T> = Result<(Read, T)>;

enum Pending<T> {
    Event(Event, i64),
    Chunk { input: InputId, chunk: Chunk, received: Instant, setting: Setting, guess: AbortOnDropHandle<Guess<T>> },
}

pub struct Intake<W: Work> {
    source: Option<Source>,
    pub reader: Arc<Reader>,
    work: Arc<W>,
    inputs: HashMap<InputId, Input>,
    pending: VecDeque<Pending<W::Output>>,
    /// How many events may be pending.
    depth: usize,
    last_layout: Arc<Layout>,
    rows: u64,
    /// The newest `_arrived`, and whether it moves with the clock.
    arrived: (i64, bool),
    /// Logged events of an earlier run, which come before those of the source.
    backlog: VecDeque<(Event, i64)>,
    /// Whether it keeps what a checkpoint needs.
    is_durable: bool,
    /// How many events have been delivered, in this run and those before.
    pub events: u64,
    /// Whether notices are left to another reading of the same input.
    pub is_quiet: bool,
    /// The notices that it has kept quiet about.
    pub unsaid: Vec<String>,
}

impl<W: Work> Intake<W> {
    /// With `arrived`, that is every row's `_arrived`.
    pub fn new(source: Source, reader: Arc<Reader>, work: Arc<W>, threads: usize, arrived: Option<i64>) -> Self {
        Self {
            source: Some(source),
            last_layout: reader.decoder.usual_layout(),
            reader,
            work,
            inputs: HashMap::new(),
            pending: VecDeque::new(),
            depth: 6 * threads,
            rows: 0,
            arrived: (arrived.unwrap_or(i64::MIN), arrived.is_none()),
            backlog: VecDeque::new(),
            is_durable: false,
            events: 0,
            is_quiet: false,
            unsaid: Vec::new(),
        }
    }

    /// Goes on after a checkpoint of these `inputs`, which covers `events` events and every row that `arrived` earlier.
    pub fn restore(
        &mut self,
        inputs: Vec<(InputId, InputState)>,
        events: u64,
        arrived: i64,
        backlog: Backlog,
    ) -> Result<()> {
        for (id, state) in inputs {
            self.inputs.insert(id, Input::restored(state, &self.reader.decoder)?);
        }
        (self.is_durable, self.events, self.arrived.0, self.backlog) = (true, events, arrived, backlog.into());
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
        let arrived = self.stamp();
        let unfinished = self.inputs.iter().filter(|(_, input)| !input.carry.is_empty());
        self.pending.extend(unfinished.map(|(&id, _)| Pending::Event(Event::Ended(id, Ending::Complete), arrived)));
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
            Some(Pending::Chunk { setting, .. }) => setting.arrived,
            Some(Pending::Event(_, arrived)) => *arrived,
            None => self.stamp(),
        }
    }

    fn stamp(&mut self) -> i64 {
        if self.arrived.1 {
            self.arrived.0 = self.arrived.0.max(self.backlog.front().map_or_else(types::now, |(_, arrived)| *arrived));
        }
        self.arrived.0
    }

    pub fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<Result<Item<W::Output>>>> {
        while self.pending.len() < self.depth && !self.backlog.is_empty() {
            let arrived = self.stamp();
            self.backlog.pop_front().into_iter().for_each(|(event, _)| self.dispatch(event, arrived));
        }
        while self.pending.len() < self.depth
            && let Some(Poll::Ready(event)) = self.source.as_mut().map(|source| source.poll_next(cx))
        {
            match event {
                Some(event) => {
                    let arrived = self.stamp();
                    self.dispatch(event?, arrived);
                }
                None => self.close(),
            }
        }
        let guess = match self.pending.front_mut() {
            Some(Pending::Chunk { guess, .. }) => Some(ready!(Pin::new(guess).poll(cx))?),
            Some(Pending::Event(..)) => None,
            None if self.source.is_some() => return Poll::Pending,
            None => {
                self.warn_of_missing_columns(1);
                return Poll::Ready(None);
            }
        };
        Poll::Ready(self.pending.pop_front().map(|pending| match pending {
            Pending::Chunk { input, chunk, received, setting, .. } => {
                self.events += 1;
                self.confirm(input, chunk, received, setting, guess)
            }
            // Rows come of an event only if it is to be passed again.
            Pending::Event(event, arrived) => {
                self.pass(event, arrived).inspect(|item| self.events += u64::from(!matches!(item, Item::Rows(_))))
            }
        }))
    }

    /// Warns of columns that no record has had, if at least `enough` rows have been read to tell.
    fn warn_of_missing_columns(&self, enough: u64) {
        if self.rows >= enough && !self.is_quiet {
            self.reader.decoder.warn_of_missing_columns(&self.reader.plan.table.name);
        }
    }

    fn dispatch(&mut self, event: Event, arrived: i64) {
        if let Event::Opened(id, name) = &event {
            self.inputs.insert(*id, Input::new(name.clone()));
        }
        let Event::Data(id, chunk, received) = event else {
            return self.pending.push_back(Pending::Event(event, arrived));
        };
        let Some(input) = self.inputs.get_mut(&id) else { return };
        let layout = input.started.then(|| input.layout.as_ref().unwrap_or(&self.last_layout).clone());
        input.started = true;
        let setting = Setting { input: input.name.clone(), layout, arrived, last: false };
        let guess = tokio::spawn({
            let (reader, work, chunk, setting) =
                (self.reader.clone(), self.work.clone(), chunk.clone(), setting.clone());
            async move { process(&reader, &*work, &chunk, &setting) }
        });
        self.pending.push_back(Pending::Chunk {
            input: id,
            chunk,
            received,
            setting,
            guess: AbortOnDropHandle::new(guess),
        });
    }

    fn pass(&mut self, event: Event, arrived: i64) -> Result<Item<W::Output>> {
        match event {
            Event::Opened(id, _) => Ok(Item::Opened(id)),
            Event::Behind(id, entry) => {
                if let Some(input) = self.inputs.get_mut(&id).filter(|_| self.is_durable) {
                    let marks = input.position.take().map_or_else(Marks::default, |position| position.marks);
                    input.position = Some(Position { entry: *entry, is_read: false, marks });
                }
                Ok(Item::Behind(id))
            }
            Event::Skipped(id, start, marks) => {
                if let Some(input) = self.inputs.get_mut(&id) {
                    let layout = start.with_bytes(|bytes| {
                        let layout = self.reader.decoder.layout_of(bytes, &input.name)?;
                        layout.iter().for_each(|layout| input.keep_start(bytes, layout, &self.reader.decoder));
                        Ok::<_, Error>(layout)
                    });
                    input.layout = layout.map_err(|error| Error::io(format_args!("read {}", input.name), error))??;
                    input.position.iter_mut().for_each(|position| position.marks = marks.clone());
                }
                Ok(Item::Behind(id))
            }
            Event::CaughtUp(id) | Event::Data(id, ..) => {
                if let Some(position) = self.inputs.get_mut(&id).and_then(|input| input.position.as_mut()) {
                    position.is_read = true;
                }
                self.warn_of_missing_columns(100);
                Ok(Item::CaughtUp(id))
            }
            Event::Ended(id, ending) => match self.inputs.get_mut(&id).filter(|input| !input.carry.is_empty()) {
                Some(input) => {
                    let setting = Setting { input: input.name.clone(), layout: None, arrived, last: true };
                    let whole = ending != Ending::Cut;
                    // Whole lines of an open record are still read. Half a line is no row.
                    let lines = memchr::memrchr2(b'\n', b'\r', &input.carry).map_or(0, |at| at + 1);
                    let cut = input.carry.split_off(if whole { input.carry.len() } else { lines });
                    let line_end = if input.carry.last().is_none_or(|&last| last == b'\n') { "" } else { "\n" };
                    let mut item = self.confirm(id, Chunk::Bytes(line_end.into()), Instant::now(), setting, None)?;
                    if let (Item::Rows(rows), Some(input)) = (&mut item, self.inputs.get_mut(&id))
                        && !cut.trim_ascii().is_empty()
                    {
                        let reason = "the input was cut off in the middle of it";
                        let reject =
                            RejectMaker::new(&input.name).make(RejectKind::Bad, Some(input.line), reason, &cut);
                        rows.bad.push(BadRow { reject, way_out: "send whole lines", is_misfit: false });
                    }
                    self.pending.push_front(Pending::Event(Event::Ended(id, ending), arrived));
                    Ok(item)
                }
                None if ending == Ending::ForNow => self.pass(Event::CaughtUp(id), arrived),
                None => {
                    self.inputs.remove(&id);
                    Ok(Item::Ended(id))
                }
            },
        }
    }

    fn confirm(
        &mut self,
        id: InputId,
        mut chunk: Chunk,
        received: Instant,
        mut setting: Setting,
        guess: Option<Guess<W::Output>>,
    ) -> Result<Item<W::Output>> {
        let input =
            self.inputs.get_mut(&id).ok_or_else(|| Error::in_data("internal error: bytes of an unknown input"))?;
        let bytes = if setting.last { 0 } else { chunk.len() as u64 };
        if let Some(position) = input.position.as_mut().filter(|_| !setting.last) {
            position.marks.extend(chunk.marks().map_err(|error| position.entry.unreadable(error))?);
        }
        if let Chunk::Records(_, next) = chunk {
            input.offset = Some(next);
        }
        let (mut read, output) = match guess {
            Some(guess) if matches!(chunk, Chunk::Rows(..)) => guess?,
            Some(guess) if input.carry.is_empty() && !input.skipping && setting.layout == input.layout => guess?,
            _ => {
                let joined = chunk.with_bytes(|bytes| input.join(bytes));
                chunk =
                    Chunk::Bytes(joined.map_err(|error| Error::io(format_args!("read {}", input.name), error))?.into());
                setting.layout = input.layout.clone();
                process(&self.reader, &*self.work, &chunk, &setting)?
            }
        };
        if read.rest.len() > RECORD_LIMIT {
            let mut reason = String::new();
            let way_out = self.reader.decoder.explain(&Fault::TooLong, &mut reason);
            read.bad.push(BadRow {
                reject: RejectMaker::new(&input.name).make(RejectKind::Bad, Some(read.lines), &reason, &read.rest),
                way_out,
                is_misfit: false,
            });
            (read.rest, input.skipping) = (Vec::new(), true);
            read.layout.get_or_insert_with(|| self.reader.decoder.usual_layout());
        }
        match self.is_quiet {
            true => self.unsaid.append(&mut read.notices),
            false => read.notices.iter().for_each(|notice| tracing::info!("{notice}")),
        }
        if let Some(layout) = &read.layout {
            self.last_layout = layout.clone();
        }
        if let Some(layout) = read.layout.as_ref().filter(|_| self.is_durable && input.layout.is_none()) {
            // Rows with types of their own have no bytes, and need none.
            let _ = chunk.with_bytes(|bytes| input.keep_start(bytes, layout, &self.reader.decoder));
        }
        let first_line = input.line;
        read.bad.iter_mut().for_each(|bad| bad.reject.line = bad.reject.line.map(|line| first_line + line));
        self.rows += read.spans.len() as u64;
        input.count += (read.spans.len() + read.bad.len()) as u64;
        (input.carry, input.layout, input.line) = (read.rest, read.layout, first_line + read.lines);
        let Read { batch, spans, bad, bad_values, surprise, .. } = read;
        let (name, count) = (setting.input.clone(), input.count);
        Ok(Item::Rows(Box::new(Rows {
            input: id,
            name,
            batch,
            output,
            bad,
            bad_values,
            surprise,
            bytes,
            count,
            received,
            chunk,
            setting,
            spans,
            first_line,
        })))
    }
}

fn process<W: Work>(reader: &Reader, work: &W, chunk: &Chunk, setting: &Setting) -> Guess<W::Output> {
    let read = chunk.with_content(|content| reader.read(content, setting));
    let read = read.map_err(|error| Error::io(format_args!("read {}", setting.input), error))??;
    let output = work.apply(&read.batch)?;
    Ok((read, output))
}
