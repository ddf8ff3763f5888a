//! An aggregate over sessions: runs of a key's rows with less than a gap between each and the next.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use hashbrown::HashMap;

use super::bound::SessionFrontiers;
use super::keyed::{Bytes, Keyed, OVERHEAD};
use super::{Aggregation, Changes, Context, Edge, Frontier, Operator, StateReader, StateWriter, take_rows, times};
use weir_core::Result;
use weir_core::row_codec::RowCodec;

struct Session {
    start: i64,
    end: i64,
    /// Its partial row, with its edges.
    partial: Bytes,
    /// The result that was last reported for it, where changes are.
    result: Bytes,
}

pub struct SessionAggregate {
    /// Of its keys, `edges` hold a row's time at first, and its session's edges in the end.
    aggregation: Arc<Aggregation>,
    edges: Vec<(usize, Edge)>,
    gap: i64,
    /// On the rows' own time.
    bound: Option<Frontier>,
    reports_changes: bool,
    keys: RowCodec,
    partials: RowCodec,
    results: RowCodec,
    /// Each key's open sessions, in order.
    sessions: Keyed<Vec<Session>>,
    /// How many open sessions start at each time.
    starts: BTreeMap<i64, usize>,
    /// The number by which a [`Frontier::Session`] refers to it.
    id: usize,
}

/// The sessions that some new rows make, with the old ones that they swallow.
#[derive(Default)]
struct Merging {
    /// Each one's edges, and one of its new rows.
    spans: Vec<(i64, i64)>,
    firsts: Vec<u32>,
    /// Which one each new row is in.
    of_rows: Vec<usize>,
    swallowed: Vec<(usize, Session)>,
}

impl SessionAggregate {
    pub fn new(
        id: usize,
        aggregation: Arc<Aggregation>,
        edges: Vec<(usize, Edge)>,
        gap: i64,
        bound: Option<Frontier>,
        reports_changes: bool,
    ) -> Result<Self> {
        let others = (0..aggregation.key_count()).filter(|key| edges.iter().all(|(edge, _)| edge != key));
        Ok(Self {
            keys: RowCodec::of_keys(&aggregation.partial, others)?,
            partials: RowCodec::new(&aggregation.partial)?,
            results: RowCodec::new(&aggregation.output)?,
            aggregation,
            edges,
            gap,
            bound,
            reports_changes,
            sessions: Keyed::default(),
            starts: BTreeMap::new(),
            id,
        })
    }

    fn merge_spans(&mut self, key: &[u8], rows: &[u32], times: &[i64], merging: &mut Merging) {
        let first = merging.spans.len();
        for &row in rows {
            let time = times[row as usize];
            if !merging.spans[first..].last().is_some_and(|&(start, end)| time < end || time == start) {
                merging.spans.push((time, time));
                merging.firsts.push(row);
            }
            let group = merging.spans.len() - 1;
            let span = &mut merging.spans[group];
            span.1 = span.1.max(time.saturating_add(self.gap));
            merging.of_rows[row as usize] = group;
            let Some(open) = self.sessions.get_mut(key).filter(|open| !open.is_empty()) else { continue };
            let from = open.partition_point(|old| old.end <= span.0 && old.start != span.0);
            let count = open[from..].iter().take_while(|old| old.start < span.1 || old.start == span.0).count();
            for old in open.drain(from..from + count) {
                *span = (span.0.min(old.start), span.1.max(old.end));
                merging.swallowed.push((group, old));
            }
        }
    }

    fn update(&mut self, news: &RecordBatch) -> Result<Changes> {
        let (keys, times) = (self.keys.encode(news)?, times(news, self.edges[0].0));
        let mut members: HashMap<&[u8], Vec<u32>> = HashMap::new();
        keys.iter().enumerate().for_each(|(row, key)| members.entry(key).or_default().push(row as u32));
        let mut merging = Merging { of_rows: vec![0; news.num_rows()], ..Merging::default() };
        for (key, rows) in &mut members {
            rows.sort_by_key(|&row| times[row as usize]);
            self.merge_spans(key, rows, &times, &mut merging);
        }
        let Merging { spans, firsts, of_rows, swallowed } = merging;
        let old = self.partials.decode(swallowed.iter().map(|(_, old)| old.partial.as_ref()))?;
        let parts = concat_batches(&self.aggregation.partial, [&old, news])?;
        let targets: Vec<usize> = swallowed.iter().map(|(group, _)| *group).chain(of_rows).collect();
        let merged = self.aggregation.merge_by(&take_rows(news, firsts.clone())?, &parts, &targets)?;
        let merged = self.aggregation.set_edges(&merged, &self.edges, &spans)?;

        let mut changes = Changes::default();
        if self.reports_changes {
            changes.deleted.push(self.results.decode(swallowed.iter().map(|(_, old)| old.result.as_ref()))?);
            changes.inserted.push(self.aggregation.evaluate(&merged)?);
        }
        swallowed.iter().for_each(|(_, old)| forget(&mut self.starts, old.start));
        let (partials, results) =
            (self.partials.encode(&merged)?, changes.inserted.first().map(|it| self.results.encode(it)).transpose()?);
        for (group, (&(start, end), first)) in spans.iter().zip(firsts).enumerate() {
            let open = self.sessions.entry(keys.row(first as usize), end.saturating_sub(1));
            let result = results.as_ref().map(|results| results.row(group).into()).unwrap_or_default();
            open.insert(
                open.partition_point(|other| other.start < start),
                Session { start, end, partial: partials.row(group).into(), result },
            );
            *self.starts.entry(start).or_default() += 1;
        }
        Ok(changes)
    }

    fn evaluate<'a>(&self, sessions: impl Iterator<Item = &'a Session>) -> Result<RecordBatch> {
        self.aggregation.evaluate(&self.partials.decode(sessions.map(|session| session.partial.as_ref()))?)
    }
}

fn forget(starts: &mut BTreeMap<i64, usize>, start: i64) {
    match starts.get_mut(&start) {
        Some(count @ 2..) => *count -= 1,
        _ => drop(starts.remove(&start)),
    }
}

impl Operator for SessionAggregate {
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let news = concat_batches(&self.aggregation.partial, &Changes::all_inserted(inputs).collect::<Vec<_>>())?;
        let mut changes = if news.num_rows() > 0 { self.update(&news)? } else { Changes::default() };
        let (frontier, mut closed) = (Frontier::frontier(self.bound.as_ref(), context.time), Vec::new());
        self.sessions.expire(frontier, |open| {
            closed.extend(open.drain(..open.partition_point(|session| session.end <= frontier)));
            open.first().map(|session| session.end - 1)
        });
        closed.iter().for_each(|session| forget(&mut self.starts, session.start));
        let start = self.starts.first_key_value().map_or(frontier, |(&start, _)| start.min(frontier));
        context.time.sessions.insert(self.id, SessionFrontiers { start, end: frontier });
        if !self.reports_changes {
            closed.sort_by_key(|session| session.end);
            changes.push(true, self.evaluate(closed.iter())?);
        }
        Ok(changes)
    }

    fn size(&self) -> usize {
        self.sessions
            .size(|open| open.iter().map(|session| session.partial.len() + session.result.len() + 3 * OVERHEAD).sum())
    }

    fn open_rows(&mut self, _: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        Ok(vec![self.evaluate(self.sessions.values().flatten())?])
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("sessions")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        self.sessions.save(&self.keys, out, |open, out| {
            out.count(open.len());
            open.iter().flat_map(|session| [session.start, session.end]).for_each(|edge| out.number(edge));
        })?;
        let all = || self.sessions.values().flatten();
        out.rows(&self.partials, all().map(|session| session.partial.as_ref()))?;
        out.rows(&self.results, all().filter(|_| self.reports_changes).map(|session| session.result.as_ref()))
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        let (keys, mut partials, mut results) =
            (saved.rows(&self.keys)?, saved.rows(&self.partials)?, saved.rows(&self.results)?);
        let mut session = |saved: &mut StateReader| {
            let (start, end) = (saved.number()?, saved.number()?);
            *self.starts.entry(start).or_default() += 1;
            let result = if self.reports_changes { results.next()?.into() } else { Bytes::default() };
            Ok(Session { start, end, partial: partials.next()?.into(), result })
        };
        self.sessions.restore(keys, saved, |saved| saved.list(&mut session))
    }
}
