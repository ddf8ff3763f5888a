//! State as checkpoints of format 1 have it.

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use weir_core::state::StateWriter;
use weir_core::types::UTC;
use weir_core::window::Window;
use weir_operators::{DistinctColumn, DistinctFilter, Operator};

use super::collections::{Collections, lists_of};
use super::{SumAndCount, event, insert_at, new_aggregate, new_hops, new_sessions, window_column};
use crate::harness::{Driver, ENDED, INT, Row, TIME, schema, to_batch, to_rows};

fn row(values: &[i64]) -> Row {
    values.iter().copied().map(Some).collect()
}

#[test]
fn final_groups() {
    let collections = Collections::new();
    let mut saved = StateWriter::default();
    saved.batches(&[collections.partial(&[event(0, 1, 5), event(0, 1, 6)]), collections.partial(&[event(10, 1, 7)])]);
    let new_operator = || new_aggregate(&collections.aggregation, Some(window_column()), false);
    let mut driver = Driver::new(&new_operator, 0);
    driver.migrate(saved);
    driver.restart();
    let closed = insert_at(&mut driver, collections.partial(&[event(0, 1, 5)]), 10);
    assert_eq!(lists_of(&closed.inserted), [([0, 1, 0], vec![5, 6, 5])]);
    let closed = insert_at(&mut driver, collections.partial(&[]), 20);
    assert_eq!(lists_of(&closed.inserted), [([10, 1, 10], vec![7])]);
}

#[test]
fn updating_groups_retract_the_saved_results() {
    let collections = Collections::new();
    let new_operator = || new_aggregate(&collections.aggregation, None, true);
    // The saved list is in another order than the state would give now.
    let emitted = collections.partial(&[event(0, 1, 6), event(0, 1, 5)]);
    let results = insert_at(&mut Driver::new(&new_operator, 0), emitted, 0).inserted;
    let mut saved = StateWriter::default();
    saved.count(1);
    saved.batches(&[]);
    saved.batch(&collections.partial(&[event(0, 1, 5), event(0, 1, 6)]));
    saved.batch(&results[0]);

    let mut driver = Driver::new(&new_operator, 0);
    driver.migrate(saved);
    assert_eq!(lists_of(&driver.materialized_result()), [([0, 1, 0], vec![6, 5])]);
    let changes = insert_at(&mut driver, collections.partial(&[event(0, 1, 7)]), 0);
    assert_eq!(lists_of(&changes.deleted), [([0, 1, 0], vec![6, 5])]);
    assert_eq!(lists_of(&changes.inserted), [([0, 1, 0], vec![5, 6, 7])]);
}

#[test]
fn the_result_of_no_rows_is_retracted_only_if_it_was_emitted() {
    let sums = SumAndCount::by(&[]);
    let new_operator = || new_aggregate(&sums.aggregation, None, true);
    for has_started in [false, true] {
        let emitted = Vec::from_iter(has_started.then(|| to_batch(&sums.aggregation.output, [vec![None, Some(0)]])));
        let mut saved = StateWriter::default();
        saved.count(has_started.into());
        saved.batches(&emitted);
        saved.batch(&RecordBatch::new_empty(sums.aggregation.partial.clone()));
        saved.batch(&RecordBatch::new_empty(sums.aggregation.output.clone()));
        let mut driver = Driver::new(&new_operator, 0);
        driver.migrate(saved);
        let changes = insert_at(&mut driver, sums.partial(&[event(0, 0, 4)], |_| Vec::new()), 0);
        assert_eq!(to_rows(&changes.deleted), to_rows(&emitted));
        assert_eq!(to_rows(&changes.inserted), [row(&[4, 1])]);
    }
}

#[test]
fn distinct_pairs() {
    let input = schema(&[TIME, INT, INT, DataType::Boolean, DataType::Boolean, DataType::Boolean]);
    let columns = [DistinctColumn { value: 1, filters: vec![3, 4] }, DistinctColumn { value: 2, filters: vec![5] }];
    for column_count in [1, 2] {
        let new_operator = || -> Box<dyn Operator> {
            let columns = columns[..column_count].to_vec();
            Box::new(DistinctFilter::new(&input, 1, columns, Some(window_column()), false).unwrap())
        };
        let mut saved = StateWriter::default();
        saved.count(1);
        saved.number(10);
        saved.count(column_count);
        for (value, bits) in [(7, 0b10), (8, 0b1)].into_iter().take(column_count) {
            saved.batch(&to_batch(&schema(&[TIME, INT]), [row(&[10, value])]));
            saved.count(1);
            saved.number(bits);
        }
        let mut driver = Driver::new(&new_operator, 0);
        driver.migrate(saved);
        let rows = to_batch(&input, [row(&[10, 7, 8, 1, 1, 1]), row(&[10, 8, 7, 1, 1, 1])]);
        let third_filter = i64::from(column_count == 1);
        let expected = [row(&[10, 7, 8, 1, 0, third_filter]), row(&[10, 8, 7, 1, 1, 1])];
        assert_eq!(to_rows(&insert_at(&mut driver, rows, 0).inserted), expected);
    }
}

#[test]
fn the_queue_of_hopping_windows() {
    let collections = Collections::new();
    let pane = |values: &[(i64, i64)]| {
        let events = Vec::from_iter(values.iter().map(|&(key, value)| event(0, key, value)));
        collections.partial(&events).project(&[1, 3, 4, 5]).unwrap()
    };
    // The window from 0 to 4 has closed. Key 1 has the start of each pane as a value, and key 2 has just one.
    let mut saved = StateWriter::default();
    saved.number(1);
    saved.count(1);
    saved.number(4);
    saved.batches(&[pane(&[(1, 4)])]);
    saved.count(3);
    for start in [2, 1, 0] {
        saved.number(start);
        saved.batch(&pane(&Vec::from_iter((start..=2).map(|value| (1, value)))));
    }
    saved.count(1);
    saved.number(3);
    saved.batch(&pane(&[(1, 3), (2, 9)]));
    saved.batches(&[pane(&[(1, 3), (2, 9)])]);

    let new_operator = || new_hops(&collections.aggregation, &Window::new(1, 4, &UTC.into()));
    let mut driver = Driver::new(&new_operator, 0);
    driver.migrate(saved);
    let mut groups = lists_of(&insert_at(&mut driver, collections.partial(&[]), 100).inserted);
    groups.sort();
    let mut expected = Vec::from_iter((1..=4).map(|start| ([start, 1, start + 4], Vec::from_iter(start..=4))));
    expected.extend((1..=3).map(|start| ([start, 2, start + 4], vec![9])));
    expected.sort();
    assert_eq!(groups, expected);
}

#[test]
fn open_sessions() {
    let sums = SumAndCount::by(&[TIME, INT, TIME]);
    let sessions = [row(&[0, 1, 5, 10, 1]), row(&[8, 1, 13, 20, 2]), row(&[1, 2, 6, 40, 1])];
    for is_updating in [false, true] {
        let mut saved = StateWriter::default();
        for number in [2, 4, 2, 0, 5, 8, 13, 5, 1, 1, 6] {
            saved.number(number);
        }
        saved.batch(&to_batch(&schema(&[INT]), [row(&[1]), row(&[2])]));
        saved.batch(&to_batch(&sums.aggregation.partial, sessions.clone()));
        saved.batch(&to_batch(&sums.aggregation.output, sessions.iter().filter(|_| is_updating).cloned()));
        let new_operator = || new_sessions(&sums.aggregation, 5, is_updating);
        let mut driver = Driver::new(&new_operator, 0);
        driver.migrate(saved);

        let bridge = sums.partial(&[event(4, 1, 3)], |event| vec![Some(event.time), event.key, Some(event.time)]);
        let changes = insert_at(&mut driver, bridge, ENDED);
        let merged = row(&[0, 1, 13, 33, 4]);
        if is_updating {
            assert_eq!(to_rows(&changes.deleted), sessions[..2]);
            assert_eq!(to_rows(&changes.inserted), [merged]);
        } else {
            assert_eq!(to_rows(&changes.inserted), [sessions[2].clone(), merged]);
        }
    }
}
