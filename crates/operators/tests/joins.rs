//! Joins on equal keys and on times that are at most [`MAX_DISTANCE`] apart, against nested loops.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion_expr::Operator::{And, LtEq, Plus};
use datafusion_physical_expr::PhysicalExprRef;
use datafusion_physical_expr::expressions::{BinaryExpr, lit};
use fastrand::Rng;
use weir_operators::UnmatchedRows::{Anti, Mark, Nothing, Outer, Semi};
use weir_operators::{
    Frontier, Join, JoinSide, JoinSpec, LoadedTable, LookupJoin, Operator, ReloadedTable, Step, Steps, TimeColumn,
    UnmatchedRows,
};

use crate::harness::{Case, Event, INT, Row, TEXT, TIME, column, process, save, schema, to_batch, to_rows};

const MAX_DISTANCE: i64 = 3;

/// A type of join, as what the rows of each side add by themselves.
type JoinType = [UnmatchedRows; 2];

const INNER: JoinType = [Nothing, Nothing];
const LEFT_TYPES: [JoinType; 4] = [[Outer, Nothing], [Semi, Nothing], [Anti, Nothing], [Mark, Nothing]];
const OTHER_TYPES: [JoinType; 4] = [INNER, [Outer, Outer], [Nothing, Outer], [Nothing, Anti]];

/// A side's own columns, which are time and value, and then its key and its expiry.
fn input_schema() -> SchemaRef {
    schema(&[INT, INT, TEXT, TIME])
}

fn own_columns(event: &Event) -> Row {
    vec![Some(event.time), Some(event.value)]
}

fn to_input(events: &[Event]) -> RecordBatch {
    let to_row = |event: &Event| [own_columns(event), vec![event.key, Some(event.time + MAX_DISTANCE)]].concat();
    to_batch(&input_schema(), events.iter().map(to_row))
}

fn has_pairs(join_type: JoinType) -> bool {
    join_type.iter().all(|side| [Nothing, Outer].contains(side))
}

fn spec(join_type: JoinType, rows_expire: bool) -> JoinSpec {
    let at_most_after = |a: usize, b: usize| -> PhysicalExprRef {
        let latest = Arc::new(BinaryExpr::new(column(b), Plus, lit(MAX_DISTANCE)));
        Arc::new(BinaryExpr::new(column(a), LtEq, latest))
    };
    let is_near = Arc::new(BinaryExpr::new(at_most_after(0, 2), And, at_most_after(2, 0)));
    let side = |side: usize| JoinSide {
        input: input_schema(),
        width: 2,
        unmatched: join_type[side],
        expiry: rows_expire.then(|| TimeColumn { column: 3, frontier: Frontier::Event(1 - side) }),
    };
    let pair = schema(&[INT, INT, INT, INT]);
    let output = if has_pairs(join_type) {
        pair.clone()
    } else if join_type.contains(&Mark) {
        schema(&[INT, INT, DataType::Boolean])
    } else {
        schema(&[INT, INT])
    };
    let condition = Steps(vec![Step::Filter(is_near)]);
    JoinSpec { sides: [side(0), side(1)], key_count: 1, nulls_match: false, pair, condition, output }
}

/// The reference. An event with no match counts only if it `is_due`.
fn nested_loops(join_type: JoinType, inputs: [&[Event]; 2], is_due: impl Fn(&Event) -> bool) -> Vec<Row> {
    let is_match = |a: &Event, b: &Event| a.key.is_some() && a.key == b.key && (a.time - b.time).abs() <= MAX_DISTANCE;
    let mut rows = Vec::new();
    for side in 0..2 {
        for event in inputs[side] {
            let own = own_columns(event);
            let matches: Vec<_> = inputs[1 - side].iter().filter(|other| is_match(event, other)).collect();
            if side == 0 && has_pairs(join_type) {
                rows.extend(matches.iter().map(|other| [own.clone(), own_columns(other)].concat()));
            }
            let is_matched = !matches.is_empty();
            match join_type[side] {
                _ if !is_matched && !is_due(event) => {}
                Outer if !is_matched && side == 0 => rows.push([own, vec![None; 2]].concat()),
                Outer if !is_matched => rows.push([vec![None; 2], own].concat()),
                Semi if is_matched => rows.push(own),
                Anti if !is_matched => rows.push(own),
                Mark => rows.push([own, vec![Some(is_matched.into())]].concat()),
                _ => {}
            }
        }
    }
    rows
}

#[test]
fn joins_of_updating_inputs() {
    for join_type in [LEFT_TYPES, OTHER_TYPES].concat() {
        let case = Case {
            name: &format!("{join_type:?}"),
            input_count: 2,
            has_updating_inputs: true,
            has_updating_result: true,
            new_operator: &|| Box::new(Join::new(spec(join_type, false), false, true).unwrap()),
            to_input: &to_input,
            reference: &|inputs, _| nested_loops(join_type, [&inputs[0], &inputs[1]], |_| true),
        };
        case.check();
    }
}

#[test]
fn interval_joins_emit_unmatched_rows_when_they_expire() {
    for join_type in [LEFT_TYPES, OTHER_TYPES].concat() {
        let case = Case {
            name: &format!("{join_type:?}"),
            input_count: 2,
            has_updating_inputs: false,
            has_updating_result: false,
            new_operator: &|| Box::new(Join::new(spec(join_type, true), true, false).unwrap()),
            to_input: &to_input,
            reference: &|inputs, watermark| {
                nested_loops(join_type, [&inputs[0], &inputs[1]], |event| event.time + MAX_DISTANCE < watermark)
            },
        };
        case.check();
    }
}

fn loaded(rows: RecordBatch) -> LoadedTable {
    Arc::new(rows.into())
}

#[test]
fn lookup_joins() {
    let mut rng = Rng::with_seed(1);
    let table: Vec<Event> = (-20..60).step_by(2).map(|time| Event::random(&mut rng, time)).collect();
    for join_type in LEFT_TYPES.into_iter().chain([INNER]) {
        let case = Case {
            name: &format!("{join_type:?}"),
            input_count: 1,
            has_updating_inputs: true,
            has_updating_result: true,
            new_operator: &|| {
                let join = LookupJoin::new(spec(join_type, false), 0, false, loaded(to_input(&table))).unwrap();
                Box::new(Steps(vec![Step::Lookup(Arc::new(join))]))
            },
            to_input: &to_input,
            reference: &|inputs, _| nested_loops(join_type, [&inputs[0], &table], |_| true),
        };
        case.check();
    }
}

#[test]
fn a_reloaded_table_emits_only_what_differs_from_the_last_run() {
    let schema = schema(&[INT]);
    let rows = |values: &[i64]| values.iter().map(|&value| vec![Some(value)]).collect::<Vec<Row>>();
    let run = |values: &[i64]| ReloadedTable::new(loaded(to_batch(&schema, rows(values))), &schema).unwrap();

    let mut first = run(&[1, 2, 2]);
    assert_eq!(to_rows(&process(&mut first, Vec::new()).inserted), rows(&[1, 2, 2]));
    assert!(process(&mut first, Vec::new()).is_empty());

    let mut second = run(&[1, 2, 3]);
    second.restore(&mut save(&mut first)).unwrap();
    let changes = process(&mut second, Vec::new());
    assert_eq!(to_rows(&changes.deleted), rows(&[2]));
    assert_eq!(to_rows(&changes.inserted), rows(&[3]));
}
