//! The aggregate of updating rows, against DataFusion's accumulators on the rows that are left.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Float64Type, SchemaRef};
use datafusion_expr::AggregateUDF;
use datafusion_functions_aggregate::all_default_aggregate_functions;
use datafusion_physical_expr::PhysicalSortExpr;
use datafusion_physical_expr::aggregate::AggregateExprBuilder;
use fastrand::Rng;
use weir_core::Changes;
use weir_core::state::{StateReader, StateWriter};
use weir_operators::{
    AggregateCall, Aggregation, BatchQuery, Operator, RetractingAggregate, RetractingSpec, Time, TimeColumn,
    rerun_after_log,
};

use super::{window_column, window_start};
use crate::harness::{Case, Driver, Event, INT, Row, TEXT, TIME, column, schema, to_batch, to_rows};

const DOUBLE: DataType = DataType::Float64;
const BOOLEAN: DataType = DataType::Boolean;

pub fn function(name: &str) -> Arc<AggregateUDF> {
    all_default_aggregate_functions().into_iter().find(|function| function.name() == name).unwrap()
}

/// A call of the function `name`, which may start with `distinct `. The second argument of `first_value` is its order.
pub fn named_call(name: &str, input: &SchemaRef, arguments: std::ops::Range<usize>) -> AggregateCall {
    let plain_name = name.trim_start_matches("distinct ");
    let mut columns: Vec<_> = arguments.clone().map(column).collect();
    let sorted = if name.ends_with("_value") { columns.split_off(1) } else { Vec::new() };
    let order = sorted.into_iter().map(|by| PhysicalSortExpr::new(by, !SortOptions::default())).collect();
    let builder = AggregateExprBuilder::new(function(plain_name), columns).schema(input.clone()).alias(name);
    let function = builder.with_distinct(plain_name != name).order_by(order).build().unwrap();
    AggregateCall { function: Arc::new(function), arguments, filter: None }
}

pub fn aggregation_of(input: &SchemaRef, key_count: usize, calls: Vec<AggregateCall>) -> Aggregation {
    let keys = input.fields()[..key_count].iter().map(|field| field.data_type().clone());
    let types: Vec<_> = keys.chain(calls.iter().map(|call| call.function.field().data_type().clone())).collect();
    Aggregation::new(key_count, calls, schema(&types)).unwrap()
}

pub fn spec_of(input: &SchemaRef, aggregation: Aggregation, closing: Option<TimeColumn>) -> RetractingSpec {
    let columns = (0..input.fields().len()).map(column).collect();
    RetractingSpec { columns, schema: input.clone(), aggregation: Arc::new(aggregation), closing }
}

fn operator(spec: &RetractingSpec) -> Box<dyn Operator> {
    Box::new(RetractingAggregate::new(spec.clone()).unwrap())
}

/// What DataFusion makes of the rows of `batch`.
fn result_of(call: &AggregateCall, batch: &RecordBatch) -> ArrayRef {
    let batch = match call.filter {
        Some(filter) => arrow::compute::filter_record_batch(batch, batch.column(filter).as_boolean()).unwrap(),
        None => batch.clone(),
    };
    let mut accumulator = call.function.create_accumulator().unwrap();
    accumulator.update_batch(&batch.columns()[call.arguments.clone()]).unwrap();
    accumulator.evaluate().unwrap().to_array().unwrap()
}

fn reference(spec: &RetractingSpec, rows: impl Iterator<Item = Row>) -> Vec<Row> {
    let key_count = spec.aggregation.key_count();
    let mut groups: BTreeMap<Row, Vec<Row>> = (key_count == 0).then(Default::default).into_iter().collect();
    for row in rows {
        groups.entry(row[..key_count].to_vec()).or_default().push(row);
    }
    let mut result = Vec::new();
    for (mut row, rows) in groups {
        let batch = to_batch(&spec.schema, rows);
        for call in &spec.aggregation.calls {
            row.extend(cast(&result_of(call, &batch), &INT).unwrap().as_any().downcast_ref::<Int64Array>().unwrap());
        }
        result.push(row);
    }
    result
}

#[test]
fn each_function_equals_its_batch_form() {
    let calls: [(DataType, &[&str]); 6] = [
        (INT, &["count", "sum", "min", "max", "distinct count", "distinct sum"]),
        (DataType::Decimal128(20, 0), &["sum", "distinct sum", "max"]),
        (DataType::Decimal256(50, 0), &["sum"]),
        (DOUBLE, &["sum", "avg", "distinct avg", "distinct sum"]),
        (TEXT, &["min", "max", "distinct count", "first_value", "last_value"]),
        (BOOLEAN, &["bool_and", "bool_or", "min", "max", "distinct count"]),
    ];
    for (index, (value_type, names)) in calls.into_iter().enumerate() {
        let key_count = [1, 0][index % 2];
        let input = schema(&[&[TEXT][..key_count], &[value_type.clone(), INT, BOOLEAN]].concat());
        let mut calls = Vec::new();
        for name in names {
            let call = named_call(name, &input, key_count..key_count + 1 + usize::from(name.ends_with("_value")));
            calls.extend([AggregateCall { filter: Some(key_count + 2), ..call.clone() }, call]);
        }
        let spec = spec_of(&input, aggregation_of(&input, key_count, calls), None);
        let row_of = |event: &Event| {
            let value = (event.value % 7 > 0).then_some(event.value - 20);
            let filter = (event.time % 5 != 0).then_some(event.time & 1);
            [&[event.key][..key_count], &[value, Some(event.value * 7 % 30), filter]].concat()
        };
        let case = Case {
            name: &format!("{value_type}"),
            input_count: 1,
            has_updating_inputs: true,
            has_updating_result: true,
            new_operator: &|| operator(&spec),
            to_input: &|events| to_batch(&input, events.iter().map(row_of)),
            reference: &|inputs, _| reference(&spec, inputs[0].iter().map(row_of)),
        };
        case.check();
    }
}

#[test]
fn distinct_rows_stay_until_their_last_copy_goes() {
    let input = schema(&[INT, INT]);
    let spec = spec_of(&input, aggregation_of(&input, 2, Vec::new()), None);
    let row_of = |event: &Event| vec![event.key, Some(event.value % 8)];
    let case = Case {
        name: "distinct",
        input_count: 1,
        has_updating_inputs: true,
        has_updating_result: true,
        new_operator: &|| operator(&spec),
        to_input: &|events| to_batch(&input, events.iter().map(row_of)),
        reference: &|inputs, _| reference(&spec, inputs[0].iter().map(row_of)),
    };
    case.check();
}

#[test]
fn closed_windows_are_freed() {
    let input = schema(&[TIME, INT]);
    let calls = ["sum", "max", "distinct sum"].map(|name| named_call(name, &input, 1..2));
    let spec = spec_of(&input, aggregation_of(&input, 1, calls.to_vec()), Some(window_column()));
    let row_of = |event: &Event| vec![Some(window_start(event.time)), Some(event.value)];
    let new_operator = || operator(&spec);
    let case = Case {
        name: "windows",
        input_count: 1,
        has_updating_inputs: false,
        has_updating_result: true,
        new_operator: &new_operator,
        to_input: &|events| to_batch(&input, events.iter().map(row_of)),
        reference: &|inputs, _| reference(&spec, inputs[0].iter().map(row_of)),
    };
    case.check();

    let mut driver = Driver::new(&new_operator, 0);
    driver.process(vec![Changes::inserts(vec![to_batch(&input, (0..5000).map(|value| vec![Some(0), Some(value)]))])]);
    driver.process_at(vec![Changes::default()], Time::new(vec![100], i64::MIN, false));
    assert_eq!(driver.checkpoint().runs().count(), 0);
}

const OF_PAIRS: [&str; 10] = [
    "covar_samp",
    "covar_pop",
    "regr_slope",
    "regr_intercept",
    "regr_r2",
    "regr_avgx",
    "regr_avgy",
    "regr_sxx",
    "regr_sxy",
    "regr_syy",
];

/// All the functions of doubles, with no keys.
fn of_doubles() -> RetractingSpec {
    let input = schema(&[DOUBLE, DOUBLE]);
    let of_values = ["sum", "avg", "var", "var_pop", "stddev", "stddev_pop"].map(|name| named_call(name, &input, 0..1));
    let calls = of_values.into_iter().chain(OF_PAIRS.map(|name| named_call(name, &input, 0..2))).collect();
    spec_of(&input, aggregation_of(&input, 0, calls), None)
}

fn pairs(spec: &RetractingSpec, pairs: &[[f64; 2]]) -> Vec<RecordBatch> {
    let column = |index: usize| Arc::new(Float64Array::from_iter_values(pairs.iter().map(|it| it[index]))) as ArrayRef;
    vec![RecordBatch::try_new(spec.schema.clone(), vec![column(0), column(1)]).unwrap()]
}

fn doubles_in(row: &[ArrayRef]) -> Vec<Option<f64>> {
    row.iter().flat_map(|column| column.as_primitive::<Float64Type>()).collect()
}

#[test]
fn a_retracted_double_leaves_no_trace() {
    let spec = of_doubles();
    let new_operator = || operator(&spec);
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let scale = [1.0, 1e-60, 1e60][rng.usize(..3)];
        let count = [0, 1, 2, 50][rng.usize(..4)];
        let kept: Vec<_> = (0..count).map(|_| [(rng.f64() - 0.5) * scale, (rng.f64() + 3.0) * scale]).collect();
        let mut odd = vec![f64::NAN, f64::INFINITY, f64::NEG_INFINITY, f64::MAX, f64::MAX, f64::MIN, 5e-324, -0.0];
        odd.extend((0..20).map(|_| f64::from_bits(rng.u64(..))));
        let passing: Vec<_> = odd.iter().map(|&x| [x, odd[rng.usize(..odd.len())]]).collect();

        let mut driver = Driver::new(&new_operator, seed);
        driver.process(vec![Changes::inserts([pairs(&spec, &passing), pairs(&spec, &kept)].concat())]);
        driver.disturb();
        for pair in passing {
            driver.process(vec![Changes { deleted: pairs(&spec, &[pair]), inserted: Vec::new() }]);
        }
        let mut results = driver.materialized_result();
        results.retain(|batch| batch.num_rows() > 0);
        let fresh = Driver::new(&new_operator, 0).process(vec![Changes::inserts(pairs(&spec, &kept))]).inserted;
        assert_eq!(results, fresh, "seed {seed}");

        for (call, found) in spec.aggregation.calls.iter().zip(doubles_in(results[0].columns())) {
            let expected = doubles_in(&[result_of(call, &pairs(&spec, &kept)[0])])[0];
            let is_close = found.zip(expected).is_some_and(|(a, b)| (a - b).abs() <= 1e-9 * b.abs());
            assert!(is_close || found == expected, "seed {seed}, {}: {found:?}, {expected:?}", call.function.name());
        }
    }
}

#[test]
fn a_sum_of_doubles_is_rounded_once() {
    let spec = of_doubles();
    let new_operator = || operator(&spec);
    let half_step = f64::EPSILON / 2.0;
    let cases: [(&[f64], f64); 9] = [
        (&[1e100, 1.0, -1e100], 1.0),
        (&[0.1; 10], 1.0),
        (&[1.0, half_step], 1.0),
        (&[-1.0, -half_step, -1e-300], -1.0 - f64::EPSILON),
        (&[5e-324, 5e-324], 1e-323),
        (&[f64::MAX, f64::MAX, f64::MIN], f64::MAX),
        (&[f64::MAX, f64::MAX], f64::INFINITY),
        (&[f64::NEG_INFINITY, 1.0], f64::NEG_INFINITY),
        (&[f64::NEG_INFINITY, f64::INFINITY], f64::NAN),
    ];
    for (values, expected) in cases {
        let rows: Vec<_> = values.iter().map(|&value| [value, 0.0]).collect();
        let changes = Driver::new(&new_operator, 0).process(vec![Changes::inserts(pairs(&spec, &rows))]);
        assert_eq!(
            doubles_in(changes.inserted[0].columns())[0].map(f64::to_bits),
            Some(expected.to_bits()),
            "{values:?}"
        );
    }
}

#[test]
fn format_1_retracts_the_result_that_was_emitted() {
    let input = schema(&[INT, INT]);
    let calls = ["sum", "max"].map(|name| named_call(name, &input, 1..2));
    let spec = spec_of(&input, aggregation_of(&input, 1, calls.to_vec()), None);
    let new_operator = || operator(&spec);
    let rows = |rows: &[[i64; 2]]| vec![to_batch(&input, rows.iter().map(|row| row.map(Some).to_vec()))];
    // These are not the true sums, as those of doubles may not be.
    let emitted = |sum: i64| to_batch(&schema(&[INT; 3]), [vec![Some(1), Some(sum), Some(6)]]);
    for has_log in [false, true] {
        let mut state = StateWriter::default();
        state.count(1);
        state.count(0);
        state.batch(&to_batch(&schema(&[INT]), []));
        state.batch(&rows(&[[1, 5], [1, 6], [1, 2]])[0]);
        state.batch(&emitted(14));
        let mut saved = StateReader::new(&state.into_bytes().unwrap()).unwrap();
        if has_log {
            let expected = to_rows(&rows(&[[1, 5], [1, 6], [1, 2]]));
            let query: BatchQuery = Box::new(move |inputs| {
                assert_eq!(to_rows(&inputs[0]), expected);
                Ok(vec![emitted(15)])
            });
            let log = vec![Changes { deleted: rows(&[[1, 2]]), inserted: rows(&[[1, 2]]) }];
            saved = rerun_after_log(&mut saved, log, &query).unwrap();
        }
        let mut driver = Driver::new(&new_operator, 0);
        driver.task.migrate(&mut saved, &driver.time, &driver.resources).unwrap();
        driver.restart();
        let changes = driver.process(vec![Changes { deleted: rows(&[[1, 6]]), inserted: Vec::new() }]);
        assert_eq!(to_rows(&changes.deleted), to_rows(&[emitted(14 + i64::from(has_log))]));
        assert_eq!(to_rows(&changes.inserted), [[Some(1), Some(7), Some(5)]]);
    }
}
