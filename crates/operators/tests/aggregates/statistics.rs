//! Percentiles and modes, exact and from sketches, against sorted values.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, SchemaRef};
use fastrand::Rng;
use weir_core::Changes;
use weir_core::state::StateWriter;
use weir_operators::{
    Aggregation, FinalAggregate, Operator, QuantileAggregate, RetractingAggregate, Statistic, Statistics, Time,
    UpdatingAggregate,
};

use super::retracting::{aggregation_of, named_call, spec_of};
use super::window_column;
use crate::harness::{Driver, Row, TIME, schema, to_batch, to_rows};

const WANTED: [Statistic; 6] = [
    Statistic::Interpolated(0.5),
    Statistic::Interpolated(0.99),
    Statistic::Discrete(0.0),
    Statistic::Discrete(0.3),
    Statistic::Discrete(1.0),
    Statistic::Mode,
];

fn input() -> SchemaRef {
    schema(&[TIME, DataType::Float64])
}

/// By the first column: some statistics of the second, and its count.
fn aggregation(wanted: &[Statistic], accuracy: Option<usize>) -> Aggregation {
    let calls = ["array_agg", "count"].map(|name| named_call(name, &input(), 1..2));
    let mut aggregation = aggregation_of(&input(), 1, calls.to_vec());
    let DataType::List(item) = aggregation.output.field(1).data_type().clone() else { unreachable!() };
    aggregation.statistics[0] = Some(Arc::new(Statistics::new(item, wanted.to_vec(), accuracy).unwrap()));
    aggregation
}

fn batch(rows: &[(i64, i64)]) -> RecordBatch {
    to_batch(&input(), rows.iter().map(|&(key, value)| vec![Some(key), Some(value)]))
}

/// For each key, its statistics and then its count.
type Results = BTreeMap<i64, Vec<f64>>;

fn results_in(batches: &[RecordBatch]) -> Results {
    let mut results = Results::new();
    for batch in batches {
        let rows: Vec<Row> = to_rows(&[batch.project(&[0, 2]).unwrap()]);
        for (row, list) in rows.into_iter().zip(batch.column(1).as_list::<i32>().iter()) {
            let list = cast(&list.unwrap(), &DataType::Float64).unwrap();
            let values = list.as_primitive::<Float64Type>().values();
            results.insert(row[0].unwrap(), [&values[..], &[row[1].unwrap() as f64]].concat());
        }
    }
    results
}

fn apply(changes: Vec<Changes>, results: &mut Results) {
    for changes in changes {
        for (key, old) in results_in(&changes.deleted) {
            assert_eq!(results.remove(&key), Some(old));
        }
        for (key, new) in results_in(&changes.inserted) {
            assert_eq!(results.insert(key, new), None);
        }
    }
}

fn reference(rows: &[(i64, i64)]) -> Results {
    let mut rows = rows.to_vec();
    rows.sort_unstable();
    let mut results = Results::new();
    for group in rows.chunk_by(|a, b| a.0 == b.0) {
        let value = |position: f64| group[position as usize].1 as f64;
        let statistic = |statistic: Statistic| match statistic {
            Statistic::Mode => group.chunk_by(|a, b| a == b).rev().max_by_key(|run| run.len()).unwrap()[0].1 as f64,
            _ => {
                let position = statistic.position(group.len());
                Statistic::interpolate(position, value(position.floor()), value(position.ceil()))
            }
        };
        results.insert(group[0].0, [&WANTED.map(statistic)[..], &[group.len() as f64]].concat());
    }
    results
}

#[test]
fn exact_statistics_follow_inserts_and_deletes() {
    for seed in 0..12 {
        let has_deletes = seed % 4 < 2;
        let partials = Arc::new(aggregation(&WANTED, None));
        let new_operator = || -> Box<dyn Operator> {
            if has_deletes {
                Box::new(RetractingAggregate::new(spec_of(&input(), aggregation(&WANTED, None), None)).unwrap())
            } else {
                Box::new(QuantileAggregate::new(partials.clone(), None).unwrap())
            }
        };
        let mut rng = Rng::with_seed(seed);
        let mut driver = Driver::new(&new_operator, seed);
        let spread = [5, 300, 100_000][rng.usize(..3)];
        let mut rows = Vec::new();
        let mut results = Results::new();
        for step in 0..25 {
            let mut changes = Changes::default();
            if has_deletes {
                rng.shuffle(&mut rows);
                let kept = [rows.len().saturating_sub(1), rows.len() * 9 / 10, rows.len() / 20][rng.usize(..3)];
                changes.deleted.push(batch(&rows.split_off(kept)));
            }
            let count = [0, 1, 3, 40, 900][rng.usize(..5)];
            let new: Vec<_> = (0..count).map(|_| (rng.i64(0..40) / 38, rng.i64(-spread..spread) + step)).collect();
            changes.inserted.push(if has_deletes {
                batch(&new)
            } else {
                partials.pre_aggregate(&batch(&new)).unwrap()
            });
            rows.extend(new);
            driver.may_defer = rng.u8(..4) == 0;
            apply(driver.process_at(vec![changes], driver.time.clone()), &mut results);
            if !driver.may_defer {
                assert_eq!(results, reference(&rows), "seed {seed}, step {step}");
                driver.disturb();
            }
        }
    }
}

#[test]
fn one_more_value_reads_and_writes_little_of_a_large_group() {
    let aggregation = Arc::new(aggregation(&WANTED, None));
    let new_operator = || -> Box<dyn Operator> { Box::new(QuantileAggregate::new(aggregation.clone(), None).unwrap()) };
    let insert = |rows: &[(i64, i64)]| vec![Changes::inserts(vec![aggregation.pre_aggregate(&batch(rows)).unwrap()])];
    let mut driver = Driver::new(&new_operator, 0);
    driver.process(insert(&Vec::from_iter((0..50_000).map(|value| (0, value)))));
    let all_bytes = driver.task.memory_bytes();
    driver.restart();
    driver.process(insert(&[(0, 17)]));
    assert!(driver.task.memory_bytes() < all_bytes / 10);
    assert!(driver.task.dirty_bytes() < 30_000);
}

#[test]
fn a_sketch_is_small_and_within_its_accuracy() {
    const ACCURACY: usize = 50;
    const COUNT: i64 = 12_000;
    let shares = [0.0, 0.01, 0.25, 0.5, 0.77, 0.99, 1.0];
    let aggregation = Arc::new(aggregation(&shares.map(Statistic::Discrete), Some(ACCURACY)));
    let orders: [fn(i64) -> i64; 5] =
        [|i| i, |i| -i, |i| i * 7919 % COUNT, |i| if i % 2 == 0 { i } else { 2 * COUNT - i }, |i| (i % 3) * i / 4];
    for (seed, order) in (0..).zip(orders) {
        for is_final in [false, true] {
            let new_operator = || -> Box<dyn Operator> {
                if is_final {
                    Box::new(FinalAggregate::new(aggregation.clone(), Some(window_column())).unwrap())
                } else {
                    Box::new(QuantileAggregate::new(aggregation.clone(), Some(window_column())).unwrap())
                }
            };
            let mut driver = Driver::new(&new_operator, seed);
            let mut results = Results::new();
            // The second group is too small to be compressed.
            let rows: Vec<_> = (0..COUNT).map(|i| (if i % 200 == 0 { 10 } else { 0 }, order(i))).collect();
            for rows in rows.chunks(300) {
                let changes = Changes::inserts(vec![aggregation.pre_aggregate(&batch(rows)).unwrap()]);
                apply(driver.process_at(vec![changes], driver.time.clone()), &mut results);
                if seed == 0 {
                    assert!(driver.task.memory_bytes() < 400_000, "{} bytes", driver.task.memory_bytes());
                } else {
                    driver.disturb();
                }
            }
            apply(driver.process_at(vec![Changes::default()], Time::new(vec![99], i64::MIN, false)), &mut results);

            for (key, results) in results {
                let values: Vec<f64> = rows.iter().filter(|row| row.0 == key).map(|row| row.1 as f64).collect();
                for (share, result) in shares.into_iter().zip(results) {
                    let is_exact = key == 10 || share == 0.0 || share == 1.0;
                    let error = if is_exact { 0 } else { values.len() / ACCURACY };
                    let wanted = Statistic::Discrete(share).position(values.len()) as usize;
                    let lesser = values.iter().filter(|&&value| value < result).count();
                    let end = values.iter().filter(|&&value| value <= result).count();
                    assert!(lesser <= wanted + error && wanted < end && lesser < end, "seed {seed}, share {share}");
                }
            }
        }
    }
}

#[test]
fn format_1_has_whole_lists() {
    let mut whole = aggregation(&WANTED, None);
    whole.statistics[0] = None;
    let whole = Arc::new(whole);
    let former = || -> Box<dyn Operator> { Box::new(UpdatingAggregate::new(whole.clone(), None).unwrap()) };
    let rows = [(1, 4), (2, 9), (1, 1), (1, 3), (1, 3)];
    let partial = whole.pre_aggregate(&batch(&rows[..4])).unwrap();
    let mut saved = StateWriter::default();
    saved.count(1);
    saved.batches(&[]);
    saved.batch(&partial);
    saved.batch(&Driver::new(&former, 0).process(vec![Changes::inserts(vec![partial])]).inserted[0]);

    let aggregation = Arc::new(aggregation(&WANTED, None));
    let new_operator = || -> Box<dyn Operator> { Box::new(QuantileAggregate::new(aggregation.clone(), None).unwrap()) };
    let mut driver = Driver::new(&new_operator, 0);
    driver.migrate(saved);
    let mut results = results_in(&driver.materialized_result());
    assert_eq!(results, reference(&rows[..4]));
    let changes = driver.process(vec![Changes::inserts(vec![whole.pre_aggregate(&batch(&rows[4..])).unwrap()])]);
    apply(vec![changes], &mut results);
    assert_eq!(results, reference(&rows));
}
