//! Groups that collect their values, and are large enough to be compacted, to overflow and to have pages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Int64Type, SchemaRef};
use datafusion_functions_aggregate::array_agg::array_agg_udaf;
use datafusion_functions_aggregate::count::count_udaf;
use datafusion_functions_aggregate::sum::sum_udaf;
use datafusion_physical_expr::aggregate::AggregateExprBuilder;
use fastrand::Rng;
use weir_core::types::UTC;
use weir_core::window::Window;
use weir_operators::{AggregateCall, Aggregation, Operator};

use super::{event, insert_at, new_aggregate, new_hops, new_sessions};
use crate::harness::{Driver, ENDED, Event, INT, TIME, call, column, event_time, schema, to_batch, to_rows};

/// The start, the key and the end of a group.
type Group = [i64; 3];

/// `count(DISTINCT value)`, `sum(value)` and `array_agg(value)`, by a time, a key and the time again.
pub struct Collections {
    input: SchemaRef,
    pub aggregation: Arc<Aggregation>,
}

impl Collections {
    pub fn new() -> Self {
        let input = schema(&[TIME, INT, TIME, INT]);
        let builder = AggregateExprBuilder::new(count_udaf(), vec![column(3)]).schema(input.clone()).alias("call");
        let function = Arc::new(builder.distinct().build().unwrap());
        let distinct = AggregateCall { function, arguments: 3..4, filter: None };
        let calls = vec![distinct, call(sum_udaf(), &input, 3), call(array_agg_udaf(), &input, 3)];
        let output = schema(&[TIME, INT, TIME, INT, INT, DataType::new_list(INT, true)]);
        Self { input, aggregation: Arc::new(Aggregation::new(3, calls, output).unwrap()) }
    }

    pub fn partial(&self, events: &[Event]) -> RecordBatch {
        let rows = events.iter().map(|event| vec![Some(event.time), event.key, Some(event.time), Some(event.value)]);
        self.aggregation.pre_aggregate(&to_batch(&self.input, rows)).unwrap()
    }
}

/// The groups in `batches` with their lists, against which this checks their counts and sums.
pub fn lists_of(batches: &[RecordBatch]) -> Vec<(Group, Vec<i64>)> {
    let mut groups = Vec::new();
    for batch in batches {
        let rows = to_rows(&[batch.project(&[0, 1, 2, 3, 4]).unwrap()]);
        for (row, list) in rows.iter().zip(batch.column(5).as_list::<i32>().iter()) {
            let values = list.unwrap().as_primitive::<Int64Type>().values().to_vec();
            assert_eq!(row[3], Some(BTreeSet::from_iter(&values).len() as i64));
            assert_eq!(row[4], Some(values.iter().sum()));
            groups.push(([0, 1, 2].map(|column| row[column].unwrap()), values));
        }
    }
    groups
}

/// A stream in which key 0 has most of the rows.
struct Stream {
    rows_per_batch: usize,
    /// How far the watermark may move in a micro-batch, and how far a row may be ahead of it.
    max_step: i64,
    max_lead: i64,
    /// Times are multiples of this.
    grain: i64,
}

impl Stream {
    /// Compares the operator's result in the end with the `reference`, and their lists in order if those `are_ordered`.
    fn check(
        &self,
        new_operator: &dyn Fn(&Arc<Aggregation>) -> Box<dyn Operator>,
        are_ordered: bool,
        reference: impl Fn(&[Event]) -> BTreeMap<Group, Vec<i64>>,
    ) {
        const MICRO_BATCHES: usize = 20;
        let collections = Collections::new();
        let new_operator = || new_operator(&collections.aggregation);
        for seed in 0..6 {
            let mut rng = Rng::with_seed(seed);
            let mut driver = Driver::new(&new_operator, seed);
            let mut events = Vec::new();
            let mut result = BTreeMap::new();
            let mut watermark: i64 = 0;
            for index in 1..=MICRO_BATCHES {
                let first = events.len();
                for _ in 0..rng.usize(..=self.rows_per_batch) {
                    let time = (watermark + self.grain - 1 + rng.i64(0..self.max_lead)) / self.grain * self.grain;
                    events.push(event(time, rng.i64(-12..4).max(0), rng.i64(0..[20, 5000][seed as usize / 3])));
                }
                watermark = if index == MICRO_BATCHES { ENDED } else { watermark + rng.i64(0..=self.max_step) };
                driver.may_defer = watermark != ENDED && rng.bool();
                let changes = insert_at(&mut driver, collections.partial(&events[first..]), watermark);
                for (group, values) in lists_of(&changes.deleted) {
                    assert_eq!(result.remove(&group), Some(values), "seed {seed}");
                }
                for (group, values) in lists_of(&changes.inserted) {
                    assert_eq!(result.insert(group, values), None, "seed {seed}");
                }
                if !driver.may_defer && watermark != ENDED {
                    driver.disturb();
                }
            }
            let mut expected = reference(&events);
            if !are_ordered {
                for values in result.values_mut().chain(expected.values_mut()) {
                    values.sort();
                }
            }
            assert!(result == expected, "seed {seed}");
        }
    }
}

fn collect(values: impl Iterator<Item = (Group, i64)>) -> BTreeMap<Group, Vec<i64>> {
    let mut groups: BTreeMap<Group, Vec<i64>> = BTreeMap::new();
    for (group, value) in values {
        groups.entry(group).or_default().push(value);
    }
    groups
}

#[test]
fn groups_keep_their_values_in_order() {
    let stream = Stream { rows_per_batch: 600, max_step: 30, max_lead: 50, grain: 100 };
    let by_keys = |events: &[Event]| collect(events.iter().map(|it| ([it.time, it.key.unwrap(), it.time], it.value)));
    for is_updating in [false, true] {
        for closing in [None, Some(event_time(0))] {
            stream.check(&|aggregation| new_aggregate(aggregation, closing.clone(), is_updating), true, by_keys);
        }
    }
}

#[test]
fn hopping_windows_with_many_or_large_panes() {
    for (slide, size, rows_per_batch) in [(2, 120, 30), (30, 90, 300)] {
        let window = Window::new(slide, size, &UTC.into());
        let by_window = |events: &[Event]| {
            let mut events = events.to_vec();
            events.sort_by_key(|event| event.time);
            let windows_of = |event: Event| {
                window.starts(event.time).map(move |start| ([start, event.key.unwrap(), start + size], event.value))
            };
            collect(events.into_iter().flat_map(windows_of))
        };
        let stream = Stream { rows_per_batch, max_step: 20, max_lead: 20, grain: slide };
        stream.check(&|aggregation| new_hops(aggregation, &window), true, by_window);
    }
}

#[test]
fn large_sessions_and_many_open_ones() {
    for (gap, max_lead) in [(10, 400), (4, 6000)] {
        let by_session = |events: &[Event]| {
            let mut events = events.to_vec();
            events.sort_by_key(|event| (event.key, event.time));
            let sessions = events.chunk_by(|a, b| a.key == b.key && b.time - a.time < gap);
            collect(sessions.flat_map(|session| {
                let group = [session[0].time, session[0].key.unwrap(), session[session.len() - 1].time + gap];
                session.iter().map(move |event| (group, event.value))
            }))
        };
        let stream = Stream { rows_per_batch: 250, max_step: 100, max_lead, grain: 1 };
        for is_updating in [false, true] {
            stream.check(&|aggregation| new_sessions(aggregation, gap, is_updating), false, by_session);
        }
    }
}

#[test]
fn a_checkpoint_does_not_write_a_huge_group_again() {
    let collections = Collections::new();
    let window = Window::new(5, 10, &UTC.into());
    let aggregation = &collections.aggregation;
    let new_operators: [&dyn Fn() -> Box<dyn Operator>; 3] =
        [&|| new_aggregate(aggregation, None, false), &|| new_hops(aggregation, &window), &|| {
            new_sessions(aggregation, 5, false)
        }];
    for new_operator in new_operators {
        let mut driver = Driver::new(new_operator, 0);
        let events: Vec<Event> = (0..50_000).map(|value| event(0, 0, value)).collect();
        insert_at(&mut driver, collections.partial(&events), 0);
        let mut known_runs = BTreeSet::new();
        let mut checkpoint_bytes = |driver: &mut Driver| -> u64 {
            driver.checkpoint().runs().filter(|run| known_runs.insert(run.id())).map(|run| run.size()).sum()
        };
        assert!(checkpoint_bytes(&mut driver) > 500_000);
        for value in 0..20 {
            insert_at(&mut driver, collections.partial(&[event(0, 0, value)]), 0);
            assert!(checkpoint_bytes(&mut driver) < 10_000);
        }
        driver.restart();
        let groups = lists_of(&insert_at(&mut driver, collections.partial(&[]), ENDED).inserted);
        assert_eq!(groups[0].1, Vec::from_iter((0..50_000).chain(0..20)));
    }
}
