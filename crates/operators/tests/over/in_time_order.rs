//! Window functions that look back, in the order of event time.

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use datafusion_common::ScalarValue;
use weir_core::Changes;
use weir_core::state::StateWriter;
use weir_operators::{Operator, OverAggregate, OverFunction, OverSpec, Time};

use super::{AGGREGATES, Call, Frame, Function, KEY, ORDER, VALUE, input_schema, to_input, to_row, with_values};
use crate::harness::{Case, Driver, INT, Row, TEXT, TIME, event_time, schema, sorted, to_rows};
use crate::top_n::{RANKINGS, sort_key};

fn new_spec(calls: &[Call]) -> OverSpec {
    let input = input_schema(TIME);
    let types: Vec<_> = [TEXT, TIME, INT].into_iter().chain(calls.iter().map(|call| call.result_type())).collect();
    OverSpec {
        calls: calls.iter().map(|call| call.lower(&input)).collect(),
        input,
        output: schema(&types),
        partition: vec![KEY],
        order: vec![(ORDER, SortOptions::default())],
        time: event_time(ORDER),
        output_time: Some(ORDER),
    }
}

fn time_of(row: &Row) -> i64 {
    row[ORDER].unwrap()
}

fn with_case(spec: &OverSpec, calls: &[Call], sort_key: fn(&Row) -> i64, check: fn(&Case)) {
    check(&Case {
        name: &format!("{calls:?}"),
        input_count: 1,
        has_updating_inputs: false,
        has_updating_result: false,
        new_operator: &|| Box::new(OverAggregate::new(spec.clone()).unwrap()),
        to_input: &|events| to_input(&spec.input, events.iter().map(to_row)),
        reference: &|inputs, watermark| {
            with_values(calls, inputs[0].iter().filter(|it| it.time < watermark).map(to_row).collect(), sort_key)
        },
    });
}

fn check(calls: &[Call]) {
    with_case(&new_spec(calls), calls, time_of, |case| case.check());
}

fn ranks_and_lags() -> Vec<Call> {
    let lags = [(0, false), (1, false), (3, false), (2, true)].map(|(rows, ignores)| Function::Shift(rows, ignores));
    RANKINGS.map(Function::Rank).into_iter().chain(lags).map(|function| Call(function, Frame::DEFAULT)).collect()
}

#[test]
fn ranks_and_lags_follow_the_order() {
    check(&ranks_and_lags());
}

#[test]
fn later_sort_keys_break_ties() {
    let mut calls = ranks_and_lags();
    calls.push(Call(Function::Sum, Frame::DEFAULT));
    let mut spec = new_spec(&calls);
    spec.order.push((VALUE, SortOptions::default().desc().nulls_last()));
    let by_both =
        |row: &Row| 100 * time_of(row) + sort_key(row[VALUE], SortOptions::default().desc().nulls_last()).min(1);
    with_case(&spec, &calls, by_both, |case| case.check());
}

#[test]
fn running_totals() {
    for frame in [Frame::rows(None, Some(0)), Frame::DEFAULT] {
        check(&AGGREGATES.map(|function| Call(function, frame)));
    }
}

#[test]
fn moving_frames() {
    let nths = [Function::Nth(1, false), Function::Nth(2, true), Function::Nth(-2, false)];
    for (start, end) in [(0, 0), (-3, 0), (-6, -2)] {
        for frame in [Frame::rows(Some(start), Some(end)), Frame::range(Some(start), Some(end))] {
            check(&AGGREGATES.iter().chain(&nths).map(|&function| Call(function, frame)).collect::<Vec<_>>());
        }
    }
}

#[test]
fn frames_of_many_blocks() {
    let calls = [
        Call(Function::Shift(150, false), Frame::DEFAULT),
        Call(Function::Max, Frame::rows(Some(-70), Some(0))),
        Call(Function::Sum, Frame::range(Some(-25), Some(-8))),
        Call(Function::Nth(40, false), Frame::range(Some(-30), Some(0))),
    ];
    with_case(&new_spec(&calls), &calls, time_of, |case| case.check_large());
}

fn insert_at(driver: &mut Driver, rows: &[Row], watermark: i64) -> Vec<Row> {
    let input = Changes::inserts(vec![to_input(&input_schema(TIME), rows.to_vec())]);
    to_rows(&Changes::merged(driver.process_at(vec![input], Time::new(vec![watermark], 0, false))).inserted)
}

/// The totals of this frame's blocks fill blocks too.
#[test]
fn a_frame_of_thousands_of_rows() {
    const FRAME: i64 = 3000;
    let spec = new_spec(&[Call(Function::Sum, Frame::rows(Some(1 - FRAME), Some(0)))]);
    let new_operator = || Box::new(OverAggregate::new(spec.clone()).unwrap()) as Box<dyn Operator>;
    let mut driver = Driver::new(&new_operator, 0);
    for first in (0..3 * FRAME).step_by(500) {
        let rows: Vec<Row> = (first..first + 500).map(|time| vec![None, Some(time), Some(time)]).collect();
        for row in insert_at(&mut driver, &rows, first + 500) {
            let start = (time_of(&row) + 1 - FRAME).max(0);
            assert_eq!(row[3], Some((start + time_of(&row)) * (time_of(&row) - start + 1) / 2));
        }
        driver.disturb();
    }
}

#[test]
fn a_range_frame_frees_the_keys_that_it_cannot_reach() {
    let frame = Frame::range(Some(-100), Some(0));
    let spec = new_spec(&[Call(Function::Sum, frame), Call(Function::FilteredXor, frame)]);
    let new_operator = || Box::new(OverAggregate::new(spec.clone()).unwrap()) as Box<dyn Operator>;
    let mut driver = Driver::new(&new_operator, 0);
    let rows: Vec<Row> = (0..1000).map(|id| vec![Some(id % 2), Some(id / 10), Some(id)]).collect();
    insert_at(&mut driver, &rows, 100);
    insert_at(&mut driver, &[], 200);
    assert_eq!(driver.checkpoint().runs().count(), 0);
}

/// What format 1 has of a running `call` that has had `rows`.
fn running_state(call: Call, rows: &[Row]) -> RecordBatch {
    let input = to_input(&input_schema(TIME), rows.to_vec());
    let lowered = call.lower(input.schema_ref());
    let values: Vec<ScalarValue> = match lowered.function {
        OverFunction::Aggregate(function) => {
            let is_taken = |row: &Row| lowered.filter.is_none() || row[VALUE] > Some(super::FILTER_BOUND);
            let taken = to_input(input.schema_ref(), rows.iter().filter(|row| is_taken(row)).cloned());
            let argument = lowered.arguments[0].evaluate(&taken).unwrap().into_array(taken.num_rows()).unwrap();
            let mut accumulator = function.create_accumulator().unwrap();
            accumulator.update_batch(&[argument]).unwrap();
            accumulator.state().unwrap()
        }
        _ => {
            let peer_groups = rows.chunk_by(|a, b| time_of(a) == time_of(b)).count();
            vec![(rows.len() as u64).into(), (peer_groups as u64).into()]
        }
    };
    RecordBatch::try_from_iter_with_nullable(values.iter().map(|value| ("", value.to_array().unwrap(), true))).unwrap()
}

#[test]
fn format_1_has_waiting_rows_recent_rows_and_accumulators() {
    let running: Vec<Call> =
        RANKINGS.map(Function::Rank).into_iter().chain(AGGREGATES).map(|it| Call(it, Frame::DEFAULT)).collect();
    let mut calls = running.clone();
    calls.insert(1, Call(Function::Shift(2, false), Frame::DEFAULT));
    calls.push(Call(Function::Sum, Frame::range(Some(-4), Some(0))));
    calls.push(Call(Function::FilteredXor, Frame::rows(Some(-2), Some(0))));
    let spec = new_spec(&calls);
    let row = |key: i64, time: i64, value: Option<i64>| vec![Some(key), Some(time), value];
    let partitions = [
        vec![row(1, 0, None), row(1, 1, Some(13)), row(1, 7, Some(3)), row(1, 7, Some(13)), row(1, 9, Some(25))],
        vec![row(2, 8, None)],
    ];
    let recent = [&partitions[0][2..], &partitions[1][..]];
    let waiting = [row(1, 12, Some(17)), row(2, 11, Some(5))];

    let mut saved = StateWriter::default();
    saved.batches(&[to_input(&spec.input, waiting.to_vec())]);
    saved.count(partitions.len());
    for rows in recent {
        saved.number(i64::MAX);
        saved.count(rows.len());
        rows.iter().for_each(|row| saved.number(time_of(row)));
    }
    saved.batch(&to_input(&spec.input, partitions.iter().map(|rows| rows[0].clone())).project(&[KEY]).unwrap());
    saved.batch(&to_input(&spec.input, recent.concat()));
    for rows in &partitions {
        running.iter().for_each(|&call| saved.batch(&running_state(call, rows)));
    }

    let new_operator = || Box::new(OverAggregate::new(spec.clone()).unwrap()) as Box<dyn Operator>;
    let mut driver = Driver::new(&new_operator, 0);
    driver.migrate(saved);
    driver.restart();
    let new_rows = [row(1, 10, Some(3)), row(1, 12, Some(11)), row(2, 13, Some(29))];
    let all_rows = [&partitions.concat()[..], &waiting, &new_rows].concat();
    let mut expected = with_values(&calls, all_rows, time_of);
    expected.retain(|row| time_of(row) >= 10);
    assert_eq!(sorted(insert_at(&mut driver, &new_rows, 20)), sorted(expected));
}
