//! Each way in which states are merged, against DataFusion's accumulator on all of a group's values.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{cast, take};
use arrow::datatypes::DataType;
use datafusion_common::ScalarValue;
use datafusion_expr::AggregateUDF;
use datafusion_functions_aggregate::{approx_distinct, average, bit_and_or_xor, bool_and_or, count, min_max, sum};
use datafusion_physical_expr::aggregate::AggregateExprBuilder;
use fastrand::Rng;
use weir_core::Changes;
use weir_operators::{AggregateCall, Aggregation};

use super::{insert_at, new_aggregate};
use crate::harness::{Driver, ENDED, INT, TEXT, column, schema};

const BOOLEAN: DataType = DataType::Boolean;
const DOUBLE: DataType = DataType::Float64;

/// One call with a filter, by one key.
fn aggregation(function: &Arc<AggregateUDF>, is_distinct: bool, argument: &DataType) -> Arc<Aggregation> {
    let input = schema(&[INT, argument.clone(), BOOLEAN]);
    let builder = AggregateExprBuilder::new(function.clone(), vec![column(1)]).schema(input).alias("call");
    let function = Arc::new(builder.with_distinct(is_distinct).build().unwrap());
    let output = schema(&[INT, function.field().data_type().clone()]);
    Arc::new(Aggregation::new(1, vec![AggregateCall { function, arguments: 1..2, filter: Some(2) }], output).unwrap())
}

fn batch(keys: Vec<i64>, values: ArrayRef, filter: BooleanArray) -> RecordBatch {
    let types = [INT, values.data_type().clone(), BOOLEAN];
    RecordBatch::try_new(schema(&types), vec![Arc::new(Int64Array::from(keys)), values, Arc::new(filter)]).unwrap()
}

/// Applies `changes` to a `result` that has the value of each key.
fn apply(result: &mut BTreeMap<String, ScalarValue>, changes: &Changes) {
    let rows = |batches: &[RecordBatch]| {
        let cell = |batch: &RecordBatch, column, row| ScalarValue::try_from_array(batch.column(column), row).unwrap();
        let mut rows = Vec::new();
        for batch in batches {
            rows.extend((0..batch.num_rows()).map(|row| (cell(batch, 0, row).to_string(), cell(batch, 1, row))));
        }
        rows
    };
    for (key, value) in rows(&changes.deleted) {
        assert_eq!(result.remove(&key), Some(value));
    }
    for (key, value) in rows(&changes.inserted) {
        assert_eq!(result.insert(key, value), None);
    }
}

fn check(function: Arc<AggregateUDF>, is_distinct: bool, argument: DataType) {
    const BATCH_ROWS: usize = 2100;
    let aggregation = aggregation(&function, is_distinct, &argument);
    let mut rng = Rng::with_seed(0);
    // The keys of the middle batch do not repeat, so it is not pre-aggregated.
    let mut keys: Vec<i64> = (0..3 * BATCH_ROWS).map(|_| rng.i64(0..300)).collect();
    keys.splice(BATCH_ROWS..2 * BATCH_ROWS, 0..BATCH_ROWS as i64);
    let numbers: Int64Array = keys.iter().map(|_| (rng.u8(..5) > 0).then(|| rng.i64(-3..3) * rng.i64(0..42))).collect();
    let values = cast(&cast(&numbers, &DataType::Int32).unwrap(), &argument).unwrap();
    let passes: Vec<Option<bool>> =
        keys.iter().map(|_| [None, Some(false), Some(true)][rng.usize(..8).min(2)]).collect();
    let input = batch(keys.clone(), values.clone(), passes.iter().collect());

    let mut rows_of_key: BTreeMap<String, Vec<u32>> = BTreeMap::new();
    for (row, key) in keys.iter().enumerate() {
        rows_of_key.entry(key.to_string()).or_default().extend((passes[row] == Some(true)).then_some(row as u32));
    }
    let evaluate = |(key, rows): (String, Vec<u32>)| {
        let mut accumulator = aggregation.calls[0].function.create_accumulator().unwrap();
        accumulator.update_batch(&[take(&values, &UInt32Array::from(rows), None).unwrap()]).unwrap();
        (key, accumulator.evaluate().unwrap())
    };
    let expected: BTreeMap<_, _> = rows_of_key.into_iter().map(evaluate).collect();

    for is_updating in [false, true] {
        let new_operator = || new_aggregate(&aggregation, None, is_updating);
        let mut driver = Driver::new(&new_operator, 0);
        let mut result = BTreeMap::new();
        for (index, watermark) in [0, 0, ENDED].into_iter().enumerate() {
            let partial = aggregation.pre_aggregate(&input.slice(index * BATCH_ROWS, BATCH_ROWS)).unwrap();
            assert_eq!(partial.num_rows() > 300, index == 1);
            apply(&mut result, &insert_at(&mut driver, partial, watermark));
        }
        for (key, value) in &expected {
            assert_eq!(result.get(key), Some(value), "{} of {argument}, key {key}", function.name());
        }
        assert_eq!(result.len(), expected.len());
    }
}

#[test]
fn functions_that_are_kept_in_place() {
    check(count::count_udaf(), false, TEXT);
    check(average::avg_udaf(), false, DOUBLE);
    for argument in [INT, DOUBLE, DataType::Decimal128(38, 2), DataType::Decimal256(76, 2)] {
        check(sum::sum_udaf(), false, argument);
    }
    let wide = [DataType::Decimal128(20, 3), DataType::Decimal256(50, 20)];
    for argument in [DataType::Int8, DataType::Int16, DataType::Date32, INT, BOOLEAN].into_iter().chain(wide) {
        check(min_max::min_udaf(), false, argument.clone());
        check(min_max::max_udaf(), false, argument);
    }
    check(bool_and_or::bool_and_udaf(), false, BOOLEAN);
    check(bool_and_or::bool_or_udaf(), false, BOOLEAN);
    for function in [bit_and_or_xor::bit_and_udaf(), bit_and_or_xor::bit_or_udaf(), bit_and_or_xor::bit_xor_udaf()] {
        check(function, false, DataType::Int32);
    }
}

#[test]
fn functions_that_are_kept_as_pieces() {
    check(min_max::max_udaf(), false, TEXT);
    check(approx_distinct::approx_distinct_udaf(), false, INT);
    for argument in [INT, TEXT, DataType::Utf8, BOOLEAN, DOUBLE, DataType::Int8] {
        check(count::count_udaf(), true, argument);
    }
    check(sum::sum_udaf(), true, DataType::Decimal128(38, 0));
    check(average::avg_udaf(), true, DOUBLE);
}

#[test]
fn unusual_floats_are_summed_as_datafusion_does() {
    let groups: [(&[f64], f64); 4] =
        [(&[-0.0, -0.0], 0.0), (&[1.0, f64::NAN], f64::NAN), (&[f64::MAX, f64::MAX], f64::INFINITY), (&[-0.0], 0.0)];
    for function in [sum::sum_udaf(), average::avg_udaf()] {
        let aggregation = aggregation(&function, false, &DOUBLE);
        let new_operator = || new_aggregate(&aggregation, None, true);
        for (values, expected) in groups {
            let mut driver = Driver::new(&new_operator, 0);
            let mut result = BTreeMap::new();
            for &value in values {
                // So many keys are not pre-aggregated.
                let values = Arc::new(Float64Array::from_value(value, 3000));
                let input = batch((0..3000).collect(), values, vec![true; 3000].into());
                apply(&mut result, &insert_at(&mut driver, aggregation.pre_aggregate(&input).unwrap(), 0));
            }
            assert_eq!(result["0"], ScalarValue::from(expected));
        }
    }
}

#[test]
fn a_result_that_stays_the_same_is_not_emitted_again() {
    for (function, is_distinct) in [(average::avg_udaf(), false), (count::count_udaf(), true)] {
        let aggregation = aggregation(&function, is_distinct, &DOUBLE);
        let new_operator = || new_aggregate(&aggregation, None, true);
        let mut driver = Driver::new(&new_operator, 0);
        let mut insert = |values: Vec<f64>| {
            let input = batch(vec![1, 2], Arc::new(Float64Array::from(values)), vec![true; 2].into());
            insert_at(&mut driver, aggregation.pre_aggregate(&input).unwrap(), 0).row_count()
        };
        assert_eq!([insert(vec![1.0, 1.0]), insert(vec![1.0, 1.0]), insert(vec![1.0, 4.0])], [2, 0, 2]);
    }
}

#[test]
fn a_chunk_is_pre_aggregated_if_its_keys_repeat_in_any_pattern() {
    const ROWS: i64 = 20_000;
    let aggregation = aggregation(&count::count_udaf(), false, &INT);
    let partial_rows = |key_of: &dyn Fn(i64) -> i64| {
        let values = Arc::new(Int64Array::from_value(1, ROWS as usize));
        let input = batch((0..ROWS).map(key_of).collect(), values, vec![true; ROWS as usize].into());
        aggregation.pre_aggregate(&input).unwrap().num_rows()
    };
    assert_eq!(partial_rows(&|row| row % 2500), 2500);
    assert_eq!(partial_rows(&|row| row / 10), 2000);
    assert_eq!(partial_rows(&|row| row % 2 * row), 10_001);
    assert_eq!(partial_rows(&|row| row.max(100)), 20_000);
}
