//! `LIMIT`, and the operators that keep a whole result.

use std::sync::Arc;

use arrow::array::RecordBatch;
use weir_core::Changes;
use weir_core::state::StateWriter;
use weir_operators::{Limit, LoadedTable, Materialize, Operator, ReloadedTable};

use crate::harness::{Case, Driver, Event, INT, Row, TEXT, schema, sorted, to_batch, to_rows};

fn to_row(event: &Event) -> Row {
    vec![event.key, Some(event.value % 5)]
}

fn batch_of(rows: impl IntoIterator<Item = Row>) -> RecordBatch {
    to_batch(&schema(&[TEXT, INT]), rows)
}

fn numbered(values: &[i64]) -> Vec<Row> {
    values.iter().map(|&value| vec![None, Some(value)]).collect()
}

#[test]
fn a_limit_passes_the_rows_after_its_offset() {
    for (skip, fetch) in [(0, 1), (7, 30), (20, usize::MAX)] {
        let case = Case {
            name: &format!("{fetch} after {skip}"),
            input_count: 1,
            has_updating_inputs: false,
            has_updating_result: false,
            new_operator: &|| Box::new(Limit { skip, fetch }),
            to_input: &|events| batch_of(events.iter().map(to_row)),
            reference: &|inputs, _| inputs[0].iter().skip(skip).take(fetch).map(to_row).collect(),
        };
        case.check();
    }
}

#[test]
fn a_limit_goes_on_from_format_1() {
    for (to_skip, to_fetch, passed) in [(1, 3, &[2, 3, 4][..]), (0, 2, &[1, 2]), (0, 0, &[])] {
        let new_operator = || Box::new(Limit { skip: 2, fetch: 3 }) as Box<dyn Operator>;
        let mut driver = Driver::new(&new_operator, 0);
        let mut saved = StateWriter::default();
        saved.count(to_skip);
        saved.count(to_fetch);
        driver.migrate(saved);
        assert_eq!(driver.task.is_done(), to_fetch == 0);
        let changes = driver.process(vec![Changes::inserts(vec![batch_of(numbered(&[1, 2, 3, 4, 5]))])]);
        assert_eq!(to_rows(&changes.inserted), numbered(passed));
        assert!(driver.task.is_done());
    }
}

#[test]
fn a_materialized_result_has_each_copy_of_a_row() {
    let case = Case {
        name: "materialize",
        input_count: 1,
        has_updating_inputs: true,
        has_updating_result: true,
        new_operator: &|| Box::new(Materialize::new(&schema(&[TEXT, INT])).unwrap()),
        to_input: &|events| batch_of(events.iter().map(to_row)),
        reference: &|inputs, _| inputs[0].iter().map(to_row).collect(),
    };
    case.check();
}

#[test]
fn a_reloaded_table_gives_its_difference_once_in_each_run() {
    let table = LoadedTable::default();
    let new_operator = || Box::new(ReloadedTable::new(Arc::clone(&table), &schema(&[TEXT, INT])).unwrap()) as _;
    let mut driver = Driver::new(&new_operator, 1);
    let mut saved = StateWriter::default();
    saved.batch(&batch_of(numbered(&[1, 2, 2, 3])));
    driver.migrate(saved);
    assert!(driver.process(Vec::new()).is_empty());

    table.set(batch_of(numbered(&[2, 3, 3, 4]))).unwrap();
    let changes = driver.process(Vec::new());
    assert_eq!(sorted(to_rows(&changes.deleted)), numbered(&[1, 2]));
    assert_eq!(sorted(to_rows(&changes.inserted)), numbered(&[3, 4]));
    assert!(driver.process(Vec::new()).is_empty());
    driver.restart();
    assert!(driver.process(Vec::new()).is_empty());
}
