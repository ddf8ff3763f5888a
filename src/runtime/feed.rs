//! One stream of a job, read once for all the branches on it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use datafusion::execution::context::ExecutionProps;

use super::Shared;
use super::inputs::reading;
use super::intake::{Intake, Item, Rows, Work, failure};
use super::reading::Reader;
use crate::catalog::{OnBadRow, Table};
use crate::observe::RejectKind;
use crate::operator::{Failure, StreamClock, take_rows, times, without_rows};
use crate::plan::{Branch, ScanPlan};
use crate::source::{self, InputId, Location};
use crate::types::{self, SECOND};
use crate::{Error, Mode, Result};

/// The branches on a stream, each with the places of its columns among those read.
pub struct Branches(Vec<(Branch, Vec<usize>)>);

impl Work for Branches {
    type Output = Vec<(RecordBatch, Vec<Failure>)>;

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
}

impl Feed {
    pub fn start(table: Arc<Table>, branches: Vec<Branch>, props: &ExecutionProps, shared: &Shared) -> Result<Self> {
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
        {
            if options.from_end {
                return Err(Error::new("with `start = 'latest'` there is nothing to drain")
                    .with_help("leave out that option, or --drain"));
            }
            shared.observer.expect_bytes(source::list(pattern)?.iter().map(|file| file.size).sum());
            live = source::is_pipe(pattern);
        }
        let reader = Reader::new(ScanPlan::new(&table, &columns, &event_times, props)?, live);
        let placed = |branch: Branch| {
            let places = branch.columns.iter().map(place).collect();
            (branch, places)
        };
        let branches = Arc::new(Branches(branches.into_iter().map(placed).collect()));
        let source = shared.inputs.open(options, reading(options, reader.stored_names(), follow))?;
        Ok(Self {
            intake: Intake::new(source, Arc::new(reader), branches.clone(), shared.options.threads.get(), None),
            ended: false,
            is_exhausted: false,
            outputs: vec![Vec::new(); branches.0.len()],
            branches,
            clock: watermark.map(|it| (StreamClock::new(it.delay, options.idle_timeout), place(&it.column))),
            table,
        })
    }

    /// How far its event time has come, if a branch relies on that.
    pub fn progress(&self) -> Option<i64> {
        self.clock.as_ref().map(|(clock, _)| clock.watermark())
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
        let clock = self.clock.as_mut().map(|(clock, _)| clock);
        match (item, clock) {
            (Item::Rows(rows), _) => return self.absorb_rows(*rows, shared).map(Some),
            (Item::Opened(input), Some(clock)) => clock.open(input),
            (Item::CaughtUp(input), Some(clock)) => clock.caught_up(&input, types::now()),
            (Item::Ended(input), Some(clock)) => clock.end(&input, types::now()),
            (_, None) => {}
        }
        Ok(None)
    }

    fn absorb_rows(&mut self, mut rows: Rows<<Branches as Work>::Output>, shared: &Shared) -> Result<(Instant, usize)> {
        let (policy, observer) = (self.table.options.on_bad_row, &shared.observer);
        let mut rejects = rows.take_bad(policy, observer)?;
        let behind = match &mut self.clock {
            Some((clock, column)) => clock.observe(&rows.input, &times(&rows.batch, *column), types::now()),
            None => Vec::new(),
        };
        // A row counts once, whichever branches set it aside. Bad outranks late.
        let mut aside: BTreeMap<usize, Result<Duration, String>> = BTreeMap::new();
        let mut size = 0;
        for (place, (mut output, failures)) in std::mem::take(&mut rows.output).into_iter().enumerate() {
            let (branch, columns) = &self.branches.0[place];
            let late = self.late_rows(place, &rows.batch, &behind, &failures)?;
            if !late.is_empty() {
                let on_time = without_rows(&rows.batch.project(columns)?, late.iter().map(|late| late.row))?;
                output = branch.steps.apply(&on_time)?.0;
            }
            for Late { row, delay_needed } in late {
                aside.entry(row).or_insert(Ok(delay_needed));
            }
            aside.extend(failures.into_iter().map(|failure| (failure.row, Err(failure.cause))));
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
