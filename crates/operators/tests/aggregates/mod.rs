//! The aggregates. Here each has a sum and a count, which are kept in place.

mod collections;
mod format_1;
mod functions;
mod retracting;
mod statistics;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion_functions_aggregate::count::count_udaf;
use datafusion_functions_aggregate::sum::sum_udaf;
use fastrand::Rng;
use weir_core::Changes;
use weir_core::types::UTC;
use weir_core::window::{Edge, Window};
use weir_operators::{
    Aggregation, DistinctColumn, DistinctFilter, FinalAggregate, Frontier, HopAggregate, Operator, SessionAggregate,
    SessionSpec, Time, TimeColumn, UpdatingAggregate,
};

use crate::harness::{Case, Driver, ENDED, Event, INT, Row, TEXT, TIME, call, schema, to_batch, to_rows};

pub const WINDOW_SIZE: i64 = 10;

pub fn window_start(time: i64) -> i64 {
    time - time.rem_euclid(WINDOW_SIZE)
}

/// The first column, as one that holds [`window_start`].
pub fn window_column() -> TimeColumn {
    let window = Window::new(WINDOW_SIZE, WINDOW_SIZE, &UTC.into());
    TimeColumn { column: 0, frontier: Frontier::Window(Box::new(Frontier::Event(0)), window, Edge::Start) }
}

/// `sum(value)` and `count(value)` by some keys.
struct SumAndCount {
    input: SchemaRef,
    aggregation: Arc<Aggregation>,
}

impl SumAndCount {
    fn by(keys: &[DataType]) -> Self {
        let input = schema(&[keys, &[INT]].concat());
        let output = schema(&[keys, &[INT, INT]].concat());
        let calls = vec![call(sum_udaf(), &input, keys.len()), call(count_udaf(), &input, keys.len())];
        Self { input, aggregation: Arc::new(Aggregation::new(keys.len(), calls, output).unwrap()) }
    }

    fn partial(&self, events: &[Event], keys_of: impl Fn(&Event) -> Row) -> RecordBatch {
        let rows = events.iter().map(|event| [keys_of(event), vec![Some(event.value)]].concat());
        self.aggregation.pre_aggregate(&to_batch(&self.input, rows)).unwrap()
    }
}

/// The reference: a row for each distinct key, with the sum and the count of its values.
fn sum_and_count(keyed_values: impl IntoIterator<Item = (Row, i64)>) -> Vec<Row> {
    let mut groups: BTreeMap<Row, Vec<i64>> = BTreeMap::new();
    for (key, value) in keyed_values {
        groups.entry(key).or_default().push(value);
    }
    let to_row =
        |(key, values): (Row, Vec<i64>)| [key, vec![Some(values.iter().sum()), Some(values.len() as i64)]].concat();
    groups.into_iter().map(to_row).collect()
}

fn new_aggregate(aggregation: &Arc<Aggregation>, closing: Option<TimeColumn>, is_updating: bool) -> Box<dyn Operator> {
    if is_updating {
        Box::new(UpdatingAggregate::new(aggregation.clone(), closing).unwrap())
    } else {
        Box::new(FinalAggregate::new(aggregation.clone(), closing).unwrap())
    }
}

#[test]
fn tumbling_windows() {
    let sums = SumAndCount::by(&[TIME, TEXT]);
    let keys_of = |event: &Event| vec![Some(window_start(event.time)), event.key];
    for is_updating in [false, true] {
        let case = Case {
            name: &format!("updating: {is_updating}"),
            input_count: 1,
            has_updating_inputs: false,
            has_updating_result: is_updating,
            new_operator: &|| new_aggregate(&sums.aggregation, Some(window_column()), is_updating),
            to_input: &|events| sums.partial(events, keys_of),
            reference: &|inputs, watermark| {
                let is_shown = |event: &&Event| is_updating || window_start(event.time) + WINDOW_SIZE <= watermark;
                sum_and_count(inputs[0].iter().filter(is_shown).map(|event| (keys_of(event), event.value)))
            },
        };
        case.check();
    }
}

#[test]
fn groups_with_no_windows() {
    for key_count in [0, 1] {
        let sums = SumAndCount::by(&vec![INT; key_count]);
        let keys_of = |event: &Event| vec![event.key; key_count];
        for is_updating in [false, true] {
            let case = Case {
                name: &format!("{key_count} keys, updating: {is_updating}"),
                input_count: 1,
                has_updating_inputs: false,
                has_updating_result: is_updating,
                new_operator: &|| new_aggregate(&sums.aggregation, None, is_updating),
                to_input: &|events| sums.partial(events, keys_of),
                reference: &|inputs, watermark| {
                    if !is_updating && watermark != ENDED {
                        Vec::new()
                    } else if key_count == 0 && inputs[0].is_empty() {
                        vec![vec![None, Some(0)]]
                    } else {
                        sum_and_count(inputs[0].iter().map(|event| (keys_of(event), event.value)))
                    }
                },
            };
            case.check();
        }
    }
}

fn both_edges() -> Vec<(usize, Edge)> {
    vec![(0, Edge::Start), (2, Edge::End)]
}

fn new_hops(aggregation: &Arc<Aggregation>, window: &Window) -> Box<dyn Operator> {
    Box::new(HopAggregate::new(aggregation.clone(), both_edges(), window.clone(), Some(Frontier::Event(0))).unwrap())
}

fn new_sessions(aggregation: &Arc<Aggregation>, gap: i64, is_updating: bool) -> Box<dyn Operator> {
    let spec = SessionSpec { id: 0, gap, is_updating, tracks_starts: true };
    Box::new(SessionAggregate::new(aggregation.clone(), both_edges(), Some(Frontier::Event(0)), spec).unwrap())
}

/// Runs a micro-batch that inserts `batch`. The input ends if the `watermark` is [`ENDED`].
fn insert_at(driver: &mut Driver, batch: RecordBatch, watermark: i64) -> Changes {
    let time = Time::new(vec![watermark], i64::MIN, watermark == ENDED);
    Changes::merged(driver.process_at(vec![Changes::inserts(vec![batch])], time))
}

#[test]
fn hopping_windows() {
    let sums = SumAndCount::by(&[TIME, TEXT, TIME]);
    for (slide, size) in [(5, 10), (8, 12), (3, 30)] {
        let window = Window::new(slide, size, &UTC.into());
        let panes = window.panes().unwrap();
        let case = Case {
            name: &window.to_string(),
            input_count: 1,
            has_updating_inputs: false,
            has_updating_result: false,
            new_operator: &|| new_hops(&sums.aggregation, &window),
            to_input: &|events| {
                sums.partial(events, |event| {
                    let pane = Some(panes.around(event.time).0);
                    vec![pane, event.key, pane]
                })
            },
            reference: &|inputs, watermark| {
                let mut keyed_values = Vec::new();
                for event in &inputs[0] {
                    for start in event.time - size + 1..=event.time {
                        if start % slide == 0 && start + size <= watermark {
                            keyed_values.push((vec![Some(start), event.key, Some(start + size)], event.value));
                        }
                    }
                }
                sum_and_count(keyed_values)
            },
        };
        case.check();
    }
}

#[test]
fn session_windows() {
    const GAP: i64 = 4;
    let sums = SumAndCount::by(&[TIME, TEXT, TIME]);
    for is_updating in [false, true] {
        let case = Case {
            name: &format!("updating: {is_updating}"),
            input_count: 1,
            has_updating_inputs: false,
            has_updating_result: is_updating,
            new_operator: &|| new_sessions(&sums.aggregation, GAP, is_updating),
            to_input: &|events| sums.partial(events, |event| vec![Some(event.time), event.key, Some(event.time)]),
            reference: &|inputs, watermark| {
                let mut events = inputs[0].clone();
                events.sort_by_key(|event| (event.key, event.time));
                let mut keyed_values = Vec::new();
                for session in events.chunk_by(|a, b| a.key == b.key && b.time - a.time < GAP) {
                    let end = session[session.len() - 1].time + GAP;
                    if is_updating || end <= watermark {
                        let keys = vec![Some(session[0].time), session[0].key, Some(end)];
                        keyed_values.extend(session.iter().map(|event| (keys.clone(), event.value)));
                    }
                }
                sum_and_count(keyed_values)
            },
        };
        case.check();
    }
}

#[test]
fn each_distinct_value_passes_each_filter_once() {
    let input = schema(&[TIME, TEXT, INT, DataType::Boolean, DataType::Boolean]);
    let pair_of = |event: &Event| vec![Some(window_start(event.time)), event.key, Some(event.value % 4)];
    let filters_of = |event: &Event| [true, event.value > 20];
    let flags = |filters: [bool; 2]| filters.map(|passes| Some(i64::from(passes))).to_vec();
    for keeps_order in [false, true] {
        let case = Case {
            name: &format!("keeps order: {keeps_order}"),
            input_count: 1,
            has_updating_inputs: false,
            has_updating_result: false,
            new_operator: &|| {
                let columns = vec![DistinctColumn { value: 2, filters: vec![3, 4] }];
                Box::new(DistinctFilter::new(&input, 2, columns, Some(window_column()), keeps_order).unwrap())
            },
            to_input: &|events| to_batch(&input, events.iter().map(|it| [pair_of(it), flags(filters_of(it))].concat())),
            reference: &|inputs, _| {
                let mut seen = BTreeSet::new();
                let mark = |event: &Event| {
                    let marks = [0, 1].map(|filter| filters_of(event)[filter] && seen.insert((pair_of(event), filter)));
                    [pair_of(event), flags(marks)].concat()
                };
                inputs[0].iter().map(mark).collect()
            },
        };
        case.check();
    }
}

fn event(time: i64, key: i64, value: i64) -> Event {
    Event { time, key: Some(key), value }
}

#[test]
fn small_results_are_by_window_and_then_as_first_seen() {
    let sums = SumAndCount::by(&[TIME, INT]);
    let keys_of = |event: &Event| vec![Some(window_start(event.time)), event.key];
    for watermark in [20, ENDED] {
        let new_operator = || new_aggregate(&sums.aggregation, Some(window_column()), false);
        let mut driver = Driver::new(&new_operator, 0);
        insert_at(&mut driver, sums.partial(&[event(11, 7, 1), event(1, 9, 1), event(2, 3, 1)], keys_of), 0);
        driver.restart();
        let later = sums.partial(&[event(3, 5, 1), event(4, 9, 1), event(12, 1, 1)], keys_of);
        let rows = to_rows(&insert_at(&mut driver, later, watermark).inserted);
        let keys: Vec<_> = rows.iter().map(|row| (row[0].unwrap(), row[1].unwrap())).collect();
        assert_eq!(keys, [(0, 9), (0, 3), (0, 5), (10, 7), (10, 1)]);
    }
}

#[test]
fn large_results_are_in_the_order_of_their_windows() {
    let sums = SumAndCount::by(&[TIME, INT, TIME]);
    let window = Window::new(1, 3, &UTC.into());
    let mut rng = Rng::with_seed(0);
    let events: Vec<Event> = (0..30_000).map(|key| event(rng.i64(0..500), key, 1)).collect();
    let new_operators: [&dyn Fn() -> Box<dyn Operator>; 2] =
        [&|| new_hops(&sums.aggregation, &window), &|| new_sessions(&sums.aggregation, 5, false)];
    for (new_operator, row_count) in new_operators.into_iter().zip([90_000, 30_000]) {
        for seed in [0, 1] {
            let partial = sums.partial(&events, |event| vec![Some(event.time), event.key, Some(event.time)]);
            let rows = to_rows(&insert_at(&mut Driver::new(new_operator, seed), partial, 1000).inserted);
            assert_eq!(rows.len(), row_count);
            assert!(rows.is_sorted_by_key(|row| row[2]));
        }
    }
}

#[test]
fn null_times_make_a_window_that_closes_at_the_end() {
    let sums = SumAndCount::by(&[TIME, INT, TIME]);
    let window = Window::new(5, 10, &UTC.into());
    let new_operators: [&dyn Fn() -> Box<dyn Operator>; 2] =
        [&|| new_hops(&sums.aggregation, &window), &|| new_sessions(&sums.aggregation, 5, false)];
    let keys_of = |event: &Event| {
        let time = (event.time >= 0).then_some(event.time);
        vec![time, event.key, time]
    };
    for new_operator in new_operators {
        let mut driver = Driver::new(new_operator, 0);
        let closed = insert_at(&mut driver, sums.partial(&[event(-1, 1, 2), event(0, 1, 40)], keys_of), 100);
        assert!(to_rows(&closed.inserted).iter().all(|row| row[3] == Some(40)));
        let last = insert_at(&mut driver, sums.partial(&[event(100, 1, 40), event(-1, 1, 3)], keys_of), ENDED);
        assert_eq!(to_rows(&last.inserted).pop(), Some(vec![None, Some(1), None, Some(5), Some(2)]));
    }
}

#[test]
fn the_frontier_of_starts_is_the_first_open_session() {
    const GAP: i64 = 6;
    let sums = SumAndCount::by(&[TIME, TEXT, TIME]);
    let frontier = Frontier::Session { id: 0, edge: Edge::Start, gap: GAP };
    for seed in 0..12 {
        let new_operator = || new_sessions(&sums.aggregation, GAP, seed >= 6);
        let mut driver = Driver::new(&new_operator, seed);
        let mut rng = Rng::with_seed(seed);
        let mut events = Vec::new();
        let mut watermark = 0;
        for _ in 0..30 {
            let new: Vec<Event> = (0..rng.usize(..6)).map(|_| Event::random(&mut rng, watermark)).collect();
            watermark += rng.i64(0..8);
            let partial = sums.partial(&new, |event| vec![Some(event.time), event.key, Some(event.time)]);
            insert_at(&mut driver, partial, watermark);
            events.extend(new);
            events.sort_by_key(|event| (event.key, event.time));
            let sessions = events.chunk_by(|a, b| a.key == b.key && b.time - a.time < GAP);
            let open = sessions.filter(|session| session[session.len() - 1].time + GAP > watermark);
            let expected = open.map(|session| session[0].time).fold(watermark, i64::min);
            assert_eq!(frontier.at(&driver.time), expected, "seed {seed}");
            driver.disturb();
        }
    }
}

#[test]
fn open_rows_are_what_the_next_window_would_give() {
    let sums = SumAndCount::by(&[TIME, INT, TIME]);
    let window = Window::new(5, 15, &UTC.into());
    let events = [event(0, 1, 1), event(5, 1, 2), event(10, 1, 4), event(10, 2, 8), event(15, 2, 16)];
    let partial = sums.partial(&events, |event| vec![Some(event.time), event.key, Some(event.time)]);
    let open_rows = |new_operator: &dyn Fn() -> Box<dyn Operator>| {
        let mut driver = Driver::new(new_operator, 0);
        insert_at(&mut driver, partial.clone(), 10);
        let rows = to_rows(&driver.open_rows());
        Vec::from_iter(rows.iter().map(|row| [0, 1, 2, 3].map(|column| row[column].unwrap())))
    };
    assert_eq!(open_rows(&|| new_hops(&sums.aggregation, &window)), [[0, 1, 15, 7], [0, 2, 15, 8]]);
    assert_eq!(open_rows(&|| new_sessions(&sums.aggregation, 6, false)), [[0, 1, 16, 7], [10, 2, 21, 24]]);
    assert_eq!(
        open_rows(&|| new_aggregate(&sums.aggregation, Some(window_column()), false)),
        [[10, 1, 10, 4], [10, 2, 10, 8], [15, 2, 15, 16]]
    );
}
