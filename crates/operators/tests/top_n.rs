//! Top-N and deduplication.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Float64Type};
use weir_core::Changes;
use weir_core::state::StateWriter;
use weir_core::types::UTC;
use weir_core::window::{Edge, Window};
use weir_operators::{Frontier, Operator, Ranking, Time, TimeColumn, TopN, TopNSpec};

use crate::harness::{Case, Driver, Event, INT, RANK, Row, TEXT, TIME, event_time, schema, sorted, to_batch, to_rows};

pub const RANKINGS: [Ranking; 3] = [Ranking::RowNumber, Ranking::Rank, Ranking::DenseRank];

/// A row has a key, a value to sort by, and a value that tells ties apart. Copies of the first two follow it.
const WIDTH: usize = 3;

const WINDOW_SIZE: i64 = 10;

/// The ranks of some `sorted` items, by the definitions in SQL's standard.
pub fn ranks_of<T: Ord>(ranking: Ranking, sorted: &[T]) -> Vec<u64> {
    let mut distinct = BTreeSet::new();
    let mut ranks = Vec::new();
    for (index, item) in sorted.iter().enumerate() {
        distinct.insert(item);
        let rank = match ranking {
            Ranking::RowNumber => index + 1,
            Ranking::Rank => sorted.partition_point(|other| other < item) + 1,
            Ranking::DenseRank => distinct.len(),
        };
        ranks.push(rank as u64);
    }
    ranks
}

/// What sorts as `value` does under `options`.
pub fn sort_key(value: Option<i64>, options: SortOptions) -> i64 {
    match value {
        Some(value) if options.descending => -value,
        Some(value) => value,
        None if options.nulls_first => i64::MIN,
        None => i64::MAX,
    }
}

/// The reference, for `rows` in the order of their arrival.
fn top_rows(spec: &TopNSpec, mut rows: Vec<Row>) -> Vec<Row> {
    let options = spec.order[0].1;
    if spec.is_input_updating {
        rows.sort();
    } else if options.descending {
        rows.reverse();
    }
    let key_of = |row: &Row| if spec.partition.is_empty() { None } else { row[0] };
    rows.sort_by_key(|row| (key_of(row), sort_key(row[1], options)));
    let mut result = Vec::new();
    for partition in rows.chunk_by(|a, b| key_of(a) == key_of(b)) {
        let sort_keys: Vec<i64> = partition.iter().map(|row| sort_key(row[1], options)).collect();
        for (row, rank) in partition.iter().zip(ranks_of(spec.ranking, &sort_keys)) {
            if spec.ranks.contains(&rank) {
                result.push(row.iter().copied().chain(spec.shows_rank.then_some(Some(rank as i64))).collect());
            }
        }
    }
    result
}

/// With an append-only input and an updating result, in descending order.
fn new_spec(types: [DataType; WIDTH], ranking: Ranking, ranks: RangeInclusive<u64>) -> TopNSpec {
    TopNSpec {
        input: schema(&[&types[..], &types[..2]].concat()),
        copied_columns: vec![(3, 0), (4, 1)],
        output: schema(&[&types[..], &[RANK]].concat()),
        shows_rank: true,
        partition: vec![3],
        order: vec![(4, SortOptions::default().desc())],
        ranking,
        ranks,
        is_input_updating: false,
        is_final: false,
        closing: None,
    }
}

/// As for `ORDER BY` with `LIMIT`.
fn without_rank(spec: TopNSpec) -> TopNSpec {
    TopNSpec { output: Arc::new(spec.output.project(&[0, 1, 2]).unwrap()), shows_rank: false, ..spec }
}

/// With a final result, in the order of time.
fn earliest_rows(ranking: Ranking, ranks: RangeInclusive<u64>) -> TopNSpec {
    TopNSpec {
        order: vec![(4, SortOptions::default())],
        is_final: true,
        closing: Some(event_time(4)),
        ..new_spec([TEXT, TIME, TEXT], ranking, ranks)
    }
}

fn input_of(spec: &TopNSpec, rows: impl IntoIterator<Item = Row>) -> RecordBatch {
    to_batch(&spec.input, rows.into_iter().map(|row| [&row[..], &row[..2]].concat()))
}

fn new_operator(spec: &TopNSpec) -> Box<dyn Operator> {
    Box::new(TopN::new(spec.clone()).unwrap())
}

/// With a final result, an event counts once the watermark is past its `final_time`.
fn check(spec: &TopNSpec, to_row: fn(&Event) -> Row, final_time: fn(&Event) -> i64) {
    let case = Case {
        name: &format!("{:?} {:?} {:?}, updating: {}", spec.ranking, spec.ranks, spec.order, spec.is_input_updating),
        input_count: 1,
        has_updating_inputs: spec.is_input_updating,
        has_updating_result: !spec.is_final,
        new_operator: &|| new_operator(spec),
        to_input: &|events| input_of(spec, events.iter().map(to_row)),
        reference: &|inputs, watermark| {
            let counted = inputs[0].iter().filter(|event| !spec.is_final || final_time(event) < watermark);
            top_rows(spec, counted.map(to_row).collect())
        },
    };
    if *spec.ranks.end() >= 100 { case.check_large() } else { case.check() }
}

fn check_unclosed(spec: &TopNSpec, to_row: fn(&Event) -> Row) {
    check(spec, to_row, |_| i64::MAX - 1);
}

fn by_value(event: &Event) -> Row {
    vec![event.key, (event.value % 7 != 0).then_some(event.value), Some(event.time)]
}

fn with_many_ties(event: &Event) -> Row {
    vec![event.key, Some(event.value % 4), (event.time % 3 != 0).then_some(event.time % 3)]
}

#[test]
fn an_append_only_input_gives_the_top_rows() {
    for ranking in RANKINGS {
        check_unclosed(&new_spec([TEXT, INT, INT], ranking, 1..=1), by_value);
        check_unclosed(&new_spec([INT, INT, TEXT], ranking, 2..=4), with_many_ties);
        let order = vec![(4, SortOptions::default().nulls_last())];
        check_unclosed(&TopNSpec { order, ..new_spec([TEXT, INT, TEXT], ranking, 3..=33) }, by_value);
        check_unclosed(&new_spec([TEXT, INT, INT], ranking, 1..=200), by_value);
    }
}

#[test]
fn an_updating_input_gives_the_top_rows() {
    for ranking in RANKINGS {
        let updating = |ranks| TopNSpec { is_input_updating: true, ..new_spec([TEXT, INT, INT], ranking, ranks) };
        check_unclosed(&updating(1..=1), by_value);
        check_unclosed(&updating(2..=4), with_many_ties);
        check_unclosed(&updating(5..=100), by_value);
    }
}

#[test]
fn a_limit_with_an_offset_gives_the_rows_between() {
    for is_input_updating in [false, true] {
        for ranks in [1..=1, 3..=7, 20..=40, 150..=400, 9..=u64::MAX] {
            let spec = without_rank(new_spec([TEXT, INT, INT], Ranking::RowNumber, ranks));
            let spec = TopNSpec { partition: Vec::new(), is_input_updating, ..spec };
            check_unclosed(&spec, with_many_ties);
            check_unclosed(&TopNSpec { order: vec![(4, SortOptions::default())], ..spec }, by_value);
        }
    }
}

#[test]
fn a_final_result_with_no_closing_column_waits_for_the_end() {
    for ranking in RANKINGS {
        check_unclosed(&TopNSpec { is_final: true, ..new_spec([TEXT, INT, TEXT], ranking, 1..=3) }, by_value);
    }
}

#[test]
fn the_earliest_rows_are_emitted_once_the_watermark_has_passed_them() {
    for ranking in RANKINGS {
        for ranks in [1..=1, 3..=20, 2..=150] {
            let by_time = |event: &Event| vec![event.key, Some(event.time), Some(event.value)];
            check(&earliest_rows(ranking, ranks), by_time, |event| event.time);
        }
    }
}

fn window_start(event: &Event) -> i64 {
    event.time - event.time.rem_euclid(WINDOW_SIZE)
}

fn by_window(ranking: Ranking, ranks: RangeInclusive<u64>, is_final: bool) -> TopNSpec {
    let window = Window::new(WINDOW_SIZE, WINDOW_SIZE, &UTC.into());
    let frontier = Frontier::Window(Box::new(Frontier::Event(0)), window, Edge::Start);
    TopNSpec {
        is_final,
        closing: Some(TimeColumn { column: 3, frontier }),
        ..new_spec([TIME, INT, TEXT], ranking, ranks)
    }
}

#[test]
fn windows_have_their_own_top_rows() {
    let to_row = |event: &Event| vec![Some(window_start(event)), Some(event.value % 9), event.key];
    let last_time = |event: &Event| window_start(event) + WINDOW_SIZE - 1;
    for ranking in RANKINGS {
        for is_final in [false, true] {
            check(&by_window(ranking, 1..=3, is_final), to_row, last_time);
            check(&by_window(ranking, 1..=100, is_final), to_row, last_time);
        }
    }
}

fn rows(values: &[&[i64]]) -> Vec<Row> {
    values.iter().map(|row| row.iter().copied().map(Some).collect()).collect()
}

fn insert_at(driver: &mut Driver, batch: RecordBatch, watermark: i64) -> Changes {
    Changes::merged(driver.process_at(vec![Changes::inserts(vec![batch])], Time::new(vec![watermark], 0, false)))
}

#[test]
fn a_row_changes_only_the_rows_that_it_moves() {
    for (ranking, moved) in [(Ranking::RowNumber, 500), (Ranking::Rank, 500), (Ranking::DenseRank, 0)] {
        let order = vec![(4, SortOptions::default())];
        let spec = TopNSpec { order, ..new_spec([INT, INT, INT], ranking, 1..=5000) };
        let new_operator = || new_operator(&spec);
        let mut driver = Driver::new(&new_operator, 0);
        insert_at(&mut driver, input_of(&spec, (0..1000).map(|id| vec![None, Some(id % 2), Some(id)])), 0);
        let changes = insert_at(&mut driver, input_of(&spec, [vec![None, Some(0), Some(1000)]]), 0);
        assert_eq!((to_rows(&changes.deleted).len(), to_rows(&changes.inserted).len()), (moved, moved + 1));
    }
}

#[test]
fn open_rows_are_those_that_the_end_would_give() {
    for ranking in RANKINGS {
        let spec = earliest_rows(ranking, 1..=2);
        let new_operator = || new_operator(&spec);
        let mut driver = Driver::new(&new_operator, 0);
        let changes =
            insert_at(&mut driver, input_of(&spec, rows(&[&[1, 7, 0], &[1, 3, 0], &[1, 9, 0], &[2, 6, 0]])), 5);
        assert_eq!(to_rows(&changes.inserted), rows(&[&[1, 3, 0, 1]]));
        let open = rows(&[&[2, 6, 0, 1], &[1, 7, 0, 2]]);
        assert_eq!(to_rows(&driver.open_rows()), open);
        assert_eq!(to_rows(&insert_at(&mut driver, input_of(&spec, []), 10).inserted), open);
    }
}

/// The planner normalises the floats that are sorted on, and the rows keep their own.
#[test]
fn both_zeros_are_one_key_and_nan_is_the_greatest() {
    let bits = |values: &[f64]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
    let doubles = |values: [f64; 4]| Arc::new(Float64Array::from(values.to_vec())) as ArrayRef;
    for is_input_updating in [false, true] {
        let spec = new_spec([const { DataType::Float64 }; WIDTH], Ranking::RowNumber, 1..=3);
        let spec = TopNSpec { copied_columns: vec![(3, 0)], is_input_updating, ..spec };
        let keys = doubles([0.0, -0.0, 0.0, -0.0]);
        let values = doubles([f64::INFINITY, f64::NAN, -1.0, -0.0]);
        let normalized = doubles([f64::INFINITY, f64::NAN, -1.0, 0.0]);
        let columns = vec![keys.clone(), values.clone(), values, keys, normalized];
        let new_operator = || new_operator(&spec);
        let batch = RecordBatch::try_new(spec.input.clone(), columns).unwrap();
        let result = insert_at(&mut Driver::new(&new_operator, 0), batch, 0).inserted.remove(0);
        let column = |index: usize| bits(result.column(index).as_primitive::<Float64Type>().values());
        assert_eq!(column(0), bits(&[-0.0, 0.0, -0.0]));
        assert_eq!(column(1), bits(&[f64::NAN, f64::INFINITY, -0.0]));
    }
}

/// Format 1 of one partition, whose `stored` rows are in order, each with its copies.
fn format_1(spec: &TopNSpec, emitted_count: usize, stored: &[([i64; WIDTH], i64)]) -> StateWriter {
    let mut saved = StateWriter::default();
    saved.number(100);
    saved.count(1);
    saved.number(i64::MAX);
    saved.count(emitted_count);
    saved.count(stored.len());
    for (arrival, (row, copies)) in stored.iter().enumerate() {
        saved.count(arrival);
        saved.number(*copies);
        saved.number(if spec.closing.is_some() { row[1] } else { i64::MAX });
    }
    let batch = input_of(spec, stored.iter().map(|(row, _)| row.map(Some).to_vec()));
    saved.batch(&batch.project(&spec.partition).unwrap().slice(0, 1));
    saved.batch(&batch.project(&[4]).unwrap());
    saved.batch(&batch.project(&[0, 1, 2]).unwrap());
    saved
}

/// Checks that an operator goes on from `saved` as one does that has had the rows `before` at the watermark 5.
fn check_migration(spec: &TopNSpec, saved: StateWriter, before: Vec<Row>, after: Vec<Row>) {
    let new_operator = || new_operator(spec);
    let mut migrated = Driver::new(&new_operator, 0);
    migrated.migrate(saved);
    migrated.restart();
    let mut plain = Driver::new(&new_operator, 0);
    insert_at(&mut plain, input_of(spec, before), 5);
    let [actual, expected] = [migrated, plain].map(|mut driver| {
        let changes = insert_at(&mut driver, input_of(spec, after.clone()), 20);
        [sorted(to_rows(&changes.deleted)), sorted(to_rows(&changes.inserted))]
    });
    assert_eq!(actual, expected, "{:?} {:?}", spec.ranking, spec.ranks);
    assert!(!actual[1].is_empty());
}

#[test]
fn format_1_keeps_ties_copies_and_emitted_rows() {
    for ranking in RANKINGS {
        for last_rank in [4, 40] {
            let spec = new_spec([TEXT, INT, TEXT], ranking, 1..=last_rank);
            let saved = format_1(&spec, 0, &[([1, 9, 2], 1), ([1, 9, 3], 1), ([1, 9, 1], 1), ([1, 4, 0], 1)]);
            let before = rows(&[&[1, 9, 1], &[1, 4, 0], &[1, 9, 3], &[1, 9, 2]]);
            check_migration(&spec, saved, before, rows(&[&[1, 9, 5], &[1, 10, 0]]));

            let spec = TopNSpec { is_input_updating: true, ..spec };
            let saved = format_1(&spec, 0, &[([1, 9, 1], 2), ([1, 9, 3], 1), ([1, 4, 0], 3)]);
            let before = rows(&[&[1, 4, 0], &[1, 9, 3], &[1, 4, 0], &[1, 9, 1], &[1, 9, 1], &[1, 4, 0]]);
            check_migration(&spec, saved, before, rows(&[&[1, 9, 2], &[1, 10, 0]]));

            let spec = earliest_rows(ranking, 1..=last_rank);
            let saved = format_1(&spec, 2, &[([1, 3, 2], 1), ([1, 3, 1], 1), ([1, 7, 0], 1)]);
            check_migration(&spec, saved, rows(&[&[1, 3, 2], &[1, 7, 0], &[1, 3, 1]]), rows(&[&[1, 7, 1], &[1, 8, 1]]));
        }
    }
    let spec = without_rank(earliest_rows(Ranking::RowNumber, 2..=4));
    let saved = format_1(&spec, 1, &[([1, 2, 0], 1), ([1, 3, 0], 1), ([1, 7, 0], 1)]);
    check_migration(&spec, saved, rows(&[&[1, 2, 0], &[1, 3, 0], &[1, 7, 0]]), rows(&[&[1, 6, 1], &[1, 8, 1]]));
}
