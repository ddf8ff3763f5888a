//! Window functions by key, in the order of time.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion_common::ScalarValue;
use datafusion_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};
use datafusion_functions_aggregate::sum::sum_udaf;
use datafusion_physical_expr::PhysicalSortExpr;
use datafusion_physical_expr::window::SlidingAggregateWindowExpr;
use weir_operators::{HistoryLimit, OverAggregate, OverCall, RunningCall};

use crate::harness::{Case, Event, INT, RANK, TEXT, TIME, call, column, event_time, schema, to_batch};
use crate::top_n::{RANKINGS, rank_of};

/// Key, time and value, and then the time again as a number.
fn input_schema() -> SchemaRef {
    schema(&[TEXT, TIME, INT, INT])
}

/// Checks one function. `reference` gives its value for the row at an index of a partition.
///
/// Rows that tie are in the order of their arrival.
fn check(
    name: &str,
    call: OverCall,
    limit: HistoryLimit,
    result: DataType,
    reference: impl Fn(&[Event], usize) -> i64,
) {
    let output = schema(&[TEXT, TIME, INT, result]);
    let case = Case {
        name,
        input_count: 1,
        has_updating_inputs: false,
        has_updating_result: false,
        new_operator: &|| {
            let schemas = [input_schema(), output.clone()];
            let order = [(1, SortOptions::default())];
            Box::new(OverAggregate::new(schemas, &[0], &order, vec![call.clone()], limit, event_time(1)).unwrap())
        },
        to_input: &|events| {
            let to_row = |event: &Event| vec![event.key, Some(event.time), Some(event.value), Some(event.time)];
            to_batch(&input_schema(), events.iter().map(to_row))
        },
        reference: &|inputs, watermark| {
            let mut events: Vec<Event> = inputs[0].iter().copied().filter(|event| event.time < watermark).collect();
            events.sort_by_key(|event| (event.key, event.time));
            let mut rows = Vec::new();
            for partition in events.chunk_by(|a, b| a.key == b.key) {
                for (index, event) in partition.iter().enumerate() {
                    rows.push(vec![event.key, Some(event.time), Some(event.value), Some(reference(partition, index))]);
                }
            }
            rows
        },
    };
    case.check();
}

fn sum<'a>(events: impl IntoIterator<Item = &'a Event>) -> i64 {
    events.into_iter().map(|event| event.value).sum()
}

#[test]
fn ranks() {
    for ranking in RANKINGS {
        let call = OverCall::Running(RunningCall::Rank(ranking));
        check(&format!("{ranking:?}"), call, HistoryLimit::default(), RANK, |partition, index| {
            let times: Vec<i64> = partition.iter().map(|event| event.time).collect();
            rank_of(ranking, &times, index) as i64
        });
    }
}

#[test]
fn running_totals() {
    let total = |includes_peers| {
        OverCall::Running(RunningCall::Aggregate { call: call(sum_udaf(), &input_schema(), 2), includes_peers })
    };
    check("ROWS", total(false), HistoryLimit::default(), INT, |partition, index| sum(&partition[..=index]));
    check("RANGE", total(true), HistoryLimit::default(), INT, |partition, index| {
        sum(partition.iter().filter(|event| event.time <= partition[index].time))
    });
}

fn moving_sum(units: WindowFrameUnits, preceding: ScalarValue) -> OverCall {
    let frame = WindowFrame::new_bounds(units, WindowFrameBound::Preceding(preceding), WindowFrameBound::CurrentRow);
    let function = call(sum_udaf(), &input_schema(), 2).function;
    let order = [PhysicalSortExpr::new_default(column(3))];
    OverCall::Framed(Arc::new(SlidingAggregateWindowExpr::new(function, &[], &order, Arc::new(frame), None)))
}

#[test]
fn moving_frames() {
    let by_rows = moving_sum(WindowFrameUnits::Rows, 2_u64.into());
    check("ROWS", by_rows, HistoryLimit { rows: 2, micros: None }, INT, |partition, index| {
        sum(&partition[index.saturating_sub(2)..=index])
    });
    let by_time = moving_sum(WindowFrameUnits::Range, 6_i64.into());
    check("RANGE", by_time, HistoryLimit { rows: 0, micros: Some(6) }, INT, |partition, index| {
        let time = partition[index].time;
        sum(partition.iter().filter(|event| (time - 6..=time).contains(&event.time)))
    });
}
