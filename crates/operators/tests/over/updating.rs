//! Window functions whose results change.

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion_physical_expr::PhysicalSortExpr;
use fastrand::Rng;
use weir_core::Changes;
use weir_core::state::StateWriter;
use weir_operators::{Operator, Ranking, Time, UpdatingOver, UpdatingOverSpec};

use super::{AGGREGATES, Call, Frame, Function, KEY, ORDER, SCALE, VALUE, input_schema, to_input, to_row, with_values};
use crate::harness::{
    Case, Driver, Event, INT, Row, TEXT, TIME, column, event_time, schema, sorted, to_batch, to_rows,
};
use crate::top_n::{RANKINGS, sort_key};

const ASCENDING: SortOptions = SortOptions { descending: false, nulls_first: true };
const DESCENDING: SortOptions = SortOptions { descending: true, nulls_first: false };
const LEAD: Call = Call(Function::Shift(-1, false), Frame::DEFAULT);

fn new_spec(calls: &[Call], order_type: DataType, options: SortOptions, is_input_updating: bool) -> UpdatingOverSpec {
    let input = input_schema(order_type.clone());
    let results = calls.iter().map(|call| call.result_type());
    let types: Vec<_> = [TEXT, order_type, INT, DataType::Float64].into_iter().chain(results).collect();
    UpdatingOverSpec {
        calls: calls.iter().map(|call| call.lower(&input)).collect(),
        input,
        output: schema(&types),
        computed_keys: Vec::new(),
        partition: vec![KEY],
        order: vec![PhysicalSortExpr::new(column(ORDER), options)],
        is_input_updating,
        closing: None,
    }
}

fn new_operator(spec: &UpdatingOverSpec) -> Box<dyn Operator> {
    Box::new(UpdatingOver::new(spec.clone()).unwrap())
}

/// The reference, for `rows` in the order of their arrival.
fn result_of(spec: &UpdatingOverSpec, calls: &[Call], mut rows: Vec<Row>) -> Vec<Row> {
    if spec.is_input_updating {
        rows.sort();
    }
    for row in &mut rows {
        row.push(row[VALUE].map(|value| (value as f64 * SCALE) as i64));
    }
    with_values(calls, rows, |row| sort_key(row[ORDER], spec.order[0].options))
}

/// In no order, with few values to sort by, of which some are NULL.
fn shuffled(event: &Event) -> Row {
    let mut row = to_row(event);
    row[ORDER] = Some((event.time * 7).rem_euclid(41) - 20).filter(|&order| order != 13);
    row
}

fn with_case(spec: &UpdatingOverSpec, calls: &[Call], to_row: fn(&Event) -> Row, check: fn(&Case)) {
    check(&Case {
        name: &format!("{calls:?} {:?}, updating: {}", spec.order[0].options, spec.is_input_updating),
        input_count: 1,
        has_updating_inputs: spec.is_input_updating,
        has_updating_result: true,
        new_operator: &|| new_operator(spec),
        to_input: &|events| to_input(&spec.input, events.iter().map(to_row)),
        reference: &|inputs, _| result_of(spec, calls, inputs[0].iter().map(to_row).collect()),
    });
}

/// Checks rows that come nearly in order, and an updating input in no order.
fn check(calls: &[Call]) {
    with_case(&new_spec(calls, TIME, ASCENDING, false), calls, to_row, |case| case.check());
    with_case(&new_spec(calls, INT, DESCENDING, true), calls, shuffled, |case| case.check());
}

fn over(frame: Frame, functions: &[Function]) -> Vec<Call> {
    functions.iter().map(|&function| Call(function, frame)).collect()
}

// Calls load the rows that any of them needs, so each reach is checked alone.

#[test]
fn shifts() {
    for (offset, ignores_nulls) in [(-1, false), (3, false), (0, true), (-2, true), (1, true)] {
        check(&[Call(Function::Shift(offset, ignores_nulls), Frame::DEFAULT)]);
    }
}

#[test]
fn ranks() {
    check(&over(Frame::DEFAULT, &RANKINGS.map(Function::Rank)));
}

#[test]
fn bounded_frames() {
    let functions = [&AGGREGATES[..], &[Function::Nth(2, true), Function::Nth(-2, false)]].concat();
    for (start, end) in [(-2, 1), (-4, -2), (1, 3), (0, 0)] {
        check(&over(Frame::rows(Some(start), Some(end)), &functions));
        check(&over(Frame::range(Some(start), Some(end)), &functions));
    }
}

#[test]
fn running_totals() {
    let folds = AGGREGATES.iter().filter(|it| !matches!(it, Function::CountDistinct | Function::FilteredXor));
    let folds: Vec<_> = folds.copied().collect();
    for end in [0, -2, 2] {
        check(&over(Frame::rows(None, Some(end)), &folds));
        check(&over(Frame::range(None, Some(end)), &folds));
    }
}

#[test]
fn unbounded_frames() {
    check(&over(Frame::DEFAULT, &[Function::CountDistinct, Function::FilteredXor, Function::Nth(3, true)]));
    check(&over(Frame::rows(None, None), &AGGREGATES));
    check(&over(Frame::range(Some(1), None), &[Function::Sum, Function::Last(true)]));
}

#[test]
fn ranges_of_other_types() {
    let calls = [Call(Function::Sum, Frame::range(Some(-3), Some(2)))];
    for order_type in [DataType::Float64, DataType::Int8, DataType::Decimal128(20, 2)] {
        for options in [ASCENDING.nulls_last(), DESCENDING.nulls_first()] {
            with_case(&new_spec(&calls, order_type.clone(), options, true), &calls, shuffled, |case| case.check());
        }
    }
}

#[test]
fn several_reaches_in_large_partitions() {
    let mut calls = vec![
        LEAD,
        Call(Function::Shift(2, true), Frame::DEFAULT),
        Call(Function::Shift(-1, true), Frame::DEFAULT),
        Call(Function::Max, Frame::rows(Some(-20), Some(3))),
    ];
    with_case(&new_spec(&calls, INT, ASCENDING, true), &calls, shuffled, |case| case.check_large());
    calls.push(Call(Function::Average, Frame::range(Some(-1), Some(1))));
    calls.push(Call(Function::Rank(Ranking::Rank), Frame::DEFAULT));
    with_case(&new_spec(&calls, TIME, ASCENDING, false), &calls, to_row, |case| case.check_large());
}

fn row(order: i64, value: i64) -> Row {
    vec![Some(1), Some(order), Some(value)]
}

fn apply(driver: &mut Driver, spec: &UpdatingOverSpec, deleted: Vec<Row>, inserted: Vec<Row>) -> [Vec<Row>; 2] {
    let input =
        Changes { deleted: vec![to_input(&spec.input, deleted)], inserted: vec![to_input(&spec.input, inserted)] };
    let changes = driver.process(vec![input]);
    [sorted(to_rows(&changes.deleted)), sorted(to_rows(&changes.inserted))]
}

#[test]
fn one_more_row_writes_and_emits_only_what_it_changes() {
    const ROWS: i64 = 20_000;
    let moving = Call(Function::Sum, Frame::range(Some(-4), Some(4)));
    let running = Call(Function::Sum, Frame::DEFAULT);
    for (call, order, changed) in [(LEAD, ROWS + 1, 1), (moving, ROWS + 1, 4), (running, 2 * ROWS - 7, 3)] {
        let spec = new_spec(&[call], INT, ASCENDING, false);
        let new_operator = || new_operator(&spec);
        let mut driver = Driver::new(&new_operator, 0);
        apply(&mut driver, &spec, Vec::new(), (0..ROWS).map(|index| row(2 * index, 1)).collect());
        driver.restart();
        let [deleted, inserted] = apply(&mut driver, &spec, Vec::new(), vec![row(order, 2)]);
        assert_eq!((deleted.len(), inserted.len()), (changed, changed + 1), "{call:?}");
        assert!(driver.task.dirty_bytes() < 20_000, "{call:?}");
    }
}

/// Most rows come at the end, where summaries stand for the middle of their frames. Some come or go anywhere.
#[test]
fn wide_frames() {
    let by_rows = Frame::rows(Some(-400), Some(-150));
    let by_range = Frame::range(Some(-250), Some(2));
    let all_calls = [
        over(by_rows, &[Function::Sum, Function::First(false)]),
        over(by_range, &[Function::Count, Function::Last(true)]),
        vec![Call(Function::Count, by_rows), LEAD, Call(Function::Sum, by_range), Call(Function::Sum, Frame::DEFAULT)],
    ];
    for (seed, calls) in all_calls.iter().enumerate() {
        let spec = new_spec(calls, INT, ASCENDING, true);
        let new_operator = || new_operator(&spec);
        let mut driver = Driver::new(&new_operator, seed as u64);
        let mut rng = Rng::with_seed(seed as u64);
        let mut rows: Vec<Row> = Vec::new();
        let mut result: Vec<Row> = Vec::new();
        for step in 0..120 {
            let distance = [4, 4, 4, 100, 500][rng.usize(..5)];
            let mut recent = rows.len().saturating_sub(2 * distance)..rows.len();
            let deleted = Vec::from_iter(rng.choice(&mut recent).map(|index| rows.remove(index)));
            let mut orders = vec![5 * step - rng.i64(0..distance as i64)];
            orders.extend((0..rng.usize(..20)).map(|_| 5 * step + rng.i64(0..3)));
            let inserted: Vec<Row> = orders.into_iter().map(|order| row(order, rng.i64(0..3))).collect();
            rows.extend(inserted.clone());
            let [deleted, inserted] = apply(&mut driver, &spec, deleted, inserted);
            for row in deleted {
                result.remove(result.binary_search(&row).unwrap());
            }
            result = sorted([result, inserted].concat());
            if step % 20 == 19 {
                assert_eq!(result, sorted(result_of(&spec, calls, rows.clone())), "{calls:?}, step {step}");
                driver.disturb();
            }
        }
    }
}

#[test]
fn equal_rows_do_not_trade_their_results() {
    let calls = [Call(Function::Rank(Ranking::RowNumber), Frame::DEFAULT)];
    let spec = new_spec(&calls, INT, ASCENDING, true);
    let new_operator = || new_operator(&spec);
    let mut driver = Driver::new(&new_operator, 0);
    let [_, inserted] = apply(&mut driver, &spec, Vec::new(), vec![row(1, 1); 2]);
    assert_eq!(apply(&mut driver, &spec, vec![row(1, 1)], Vec::new()), [inserted[1..].to_vec(), Vec::new()]);
}

#[test]
fn a_closed_partition_is_freed() {
    let spec = new_spec(&[LEAD], TIME, ASCENDING, false);
    let spec = UpdatingOverSpec { partition: vec![ORDER], closing: Some(event_time(ORDER)), ..spec };
    let new_operator = || new_operator(&spec);
    let mut driver = Driver::new(&new_operator, 0);
    apply(&mut driver, &spec, Vec::new(), (0..1000).map(|index| row(index % 2, index)).collect());
    let changes = driver.process_at(vec![Changes::default()], Time::new(vec![2], 0, false));
    assert!(Changes::merged(changes).is_empty());
    assert_eq!(driver.checkpoint().runs().count(), 0);
}

#[test]
fn format_1_may_have_peers_in_another_order() {
    let calls = [LEAD, Call(Function::Sum, Frame::rows(None, Some(0)))];
    let spec = new_spec(&calls, INT, ASCENDING, true);
    let old_rows = vec![row(1, 7), row(1, 5), row(2, 6), row(3, 9)];
    let old_result =
        result_of(&UpdatingOverSpec { is_input_updating: false, ..spec.clone() }, &calls, old_rows.clone());
    let inputs = to_input(&spec.input, old_rows.clone());
    let results = to_batch(&spec.output, old_result.clone());
    let columns = [inputs.columns(), &results.columns()[inputs.num_columns()..]].concat();

    let mut saved = StateWriter::default();
    for number in [1, 1, i64::MAX, 4, 4] {
        saved.number(number);
    }
    saved.batch(&inputs.project(&[KEY]).unwrap().slice(0, 1));
    saved.batch(&inputs);
    saved.batch(&RecordBatch::try_new(spec.output.clone(), columns).unwrap());
    let new_operator = || new_operator(&spec);
    let mut driver = Driver::new(&new_operator, 0);
    driver.migrate(saved);
    driver.restart();

    let mut rows = old_rows;
    let mut result = old_result;
    for new_row in [row(4, 1), row(5, 2)] {
        rows.push(new_row.clone());
        let [deleted, inserted] = apply(&mut driver, &spec, Vec::new(), vec![new_row]);
        assert!(deleted.iter().all(|row| result.contains(row)));
        result.retain(|row| !deleted.contains(row));
        result.extend(inserted);
        assert_eq!(sorted(result.clone()), sorted(result_of(&spec, &calls, rows.clone())));
    }
}
