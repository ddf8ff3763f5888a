//! The aggregates, each with a sum and a count.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion_functions_aggregate::count::count_udaf;
use datafusion_functions_aggregate::sum::sum_udaf;
use weir_core::types::UTC;
use weir_core::window::{Edge, Window};
use weir_operators::{
    Aggregation, DistinctColumn, DistinctFilter, FinalAggregate, Frontier, HopAggregate, Operator, SessionAggregate,
    SessionSpec, TimeColumn, UpdatingAggregate,
};

use crate::harness::{Case, ENDED, Event, INT, Row, TEXT, TIME, call, schema, to_batch};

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

fn new_aggregate(sums: &SumAndCount, closing: Option<TimeColumn>, is_updating: bool) -> Box<dyn Operator> {
    if is_updating {
        Box::new(UpdatingAggregate::new(sums.aggregation.clone(), closing).unwrap())
    } else {
        Box::new(FinalAggregate::new(sums.aggregation.clone(), closing).unwrap())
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
            new_operator: &|| new_aggregate(&sums, Some(window_column()), is_updating),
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
                new_operator: &|| new_aggregate(&sums, None, is_updating),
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
            new_operator: &|| {
                let frontier = Some(Frontier::Event(0));
                Box::new(HopAggregate::new(sums.aggregation.clone(), both_edges(), window.clone(), frontier).unwrap())
            },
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
            new_operator: &|| {
                let aggregation = sums.aggregation.clone();
                let frontier = Some(Frontier::Event(0));
                Box::new(
                    SessionAggregate::new(
                        aggregation,
                        both_edges(),
                        frontier,
                        SessionSpec { id: 0, gap: GAP, is_updating, tracks_starts: true },
                    )
                    .unwrap(),
                )
            },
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
    let case = Case {
        name: "two filters",
        input_count: 1,
        has_updating_inputs: false,
        has_updating_result: false,
        new_operator: &|| {
            let columns = vec![DistinctColumn { value: 2, filters: vec![3, 4] }];
            Box::new(DistinctFilter::new(&input, 2, columns, Some(window_column()), false).unwrap())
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
