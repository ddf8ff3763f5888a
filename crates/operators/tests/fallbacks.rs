//! The operators that keep plain rows: those that run a batch query, and `Materialize` and `Limit`.

use std::collections::BTreeMap;

use fastrand::Rng;
use weir_core::Changes;
use weir_operators::{BatchQuery, BufferUntilWatermark, Limit, Materialize, Operator, Recompute, Time};

use crate::aggregates::{WINDOW_SIZE, window_column, window_start};
use crate::harness::{Case, Driver, Event, INT, Row, TIME, event_time, schema, to_batch, to_rows};

/// For each value of the first column, the median of the second.
fn medians(rows: impl IntoIterator<Item = Row>) -> Vec<Row> {
    let mut groups: BTreeMap<Option<i64>, Vec<Option<i64>>> = BTreeMap::new();
    for row in rows {
        groups.entry(row[0]).or_default().push(row[1]);
    }
    let mut result = Vec::new();
    for (key, mut values) in groups {
        values.sort();
        result.push(vec![key, values[values.len() / 2]]);
    }
    result
}

/// [`medians`] of the union of all inputs.
fn median_query() -> BatchQuery {
    Box::new(|inputs| Ok(vec![to_batch(&schema(&[TIME, INT]), medians(to_rows(&inputs.concat())))]))
}

fn by_window(event: &Event) -> Row {
    vec![Some(window_start(event.time)), Some(event.value)]
}

#[test]
fn recompute_emits_the_difference() {
    let rows = schema(&[TIME, INT]);
    // Deletes of old rows would break the promise of a closing column.
    for (has_updating_inputs, closing) in [(true, None), (false, Some(window_column()))] {
        let case = Case {
            name: &format!("updating inputs: {has_updating_inputs}"),
            input_count: 2,
            has_updating_inputs,
            has_updating_result: true,
            new_operator: &|| {
                Box::new(Recompute::new(median_query(), closing.clone(), &vec![(rows.clone(), vec![0]); 3]).unwrap())
            },
            to_input: &|events| to_batch(&rows, events.iter().map(by_window)),
            reference: &|inputs, _| medians(inputs.iter().flatten().map(by_window)),
        };
        case.check();
    }
}

#[test]
fn recompute_with_no_partitions_has_a_result_for_no_rows() {
    let rows = schema(&[INT]);
    let count = || -> BatchQuery {
        Box::new(|inputs| Ok(vec![to_batch(&schema(&[INT]), [vec![Some(to_rows(&inputs[0]).len() as i64)]])]))
    };
    let case = Case {
        name: "a count",
        input_count: 1,
        has_updating_inputs: true,
        has_updating_result: true,
        new_operator: &|| Box::new(Recompute::new(count(), None, &vec![(rows.clone(), Vec::new()); 2]).unwrap()),
        to_input: &|events| to_batch(&rows, events.iter().map(|event| vec![event.key])),
        reference: &|inputs, _| vec![vec![Some(inputs[0].len() as i64)]],
    };
    case.check();
}

#[test]
fn a_buffer_runs_its_query_on_whole_windows() {
    let rows = schema(&[TIME, INT]);
    for (input_count, keys) in [(2, Vec::new()), (1, vec![(0, 0)])] {
        let inputs = vec![rows.clone(); input_count];
        let case = Case {
            name: &format!("{input_count} inputs"),
            input_count,
            has_updating_inputs: false,
            has_updating_result: false,
            new_operator: &|| {
                Box::new(BufferUntilWatermark::new(median_query(), Some(window_column()), &inputs, &keys).unwrap())
            },
            to_input: &|events| to_batch(&rows, events.iter().map(by_window)),
            reference: &|inputs, watermark| {
                let is_final = |event: &&Event| window_start(event.time) + WINDOW_SIZE <= watermark;
                medians(inputs.iter().flatten().filter(is_final).map(by_window))
            },
        };
        case.check();
    }
}

#[test]
fn a_buffer_releases_rows_in_the_order_of_their_arrival() {
    let rows = schema(&[TIME, INT]);
    let new_operator = || -> Box<dyn Operator> {
        let as_they_are: BatchQuery = Box::new(|inputs| Ok(inputs.concat()));
        Box::new(BufferUntilWatermark::new(as_they_are, Some(event_time(0)), std::slice::from_ref(&rows), &[]).unwrap())
    };
    for seed in 0..6 {
        let mut rng = Rng::with_seed(seed);
        let mut driver = Driver::new(&new_operator, seed);
        let mut waiting: Vec<Row> = Vec::new();
        for now in 0..20 {
            let new: Vec<Row> = (0..rng.i64(0..400)).map(|id| vec![Some(now + rng.i64(-1..6)), Some(id)]).collect();
            waiting.extend(new.iter().cloned());
            let inputs = vec![Changes::inserts(vec![to_batch(&rows, new)])];
            let released = Changes::merged(driver.process_at(inputs, Time::new(vec![now], i64::MIN, false)));
            let expected: Vec<Row> = waiting.extract_if(.., |row| row[0] < Some(now)).collect();
            assert_eq!(to_rows(&released.inserted), expected, "seed {seed} at {now}");
            driver.disturb();
        }
    }
}

#[test]
fn materialize_holds_every_copy_of_a_row() {
    let rows = schema(&[INT]);
    let case = Case {
        name: "keys",
        input_count: 1,
        has_updating_inputs: true,
        has_updating_result: true,
        new_operator: &|| Box::new(Materialize::new(&rows).unwrap()),
        to_input: &|events| to_batch(&rows, events.iter().map(|event| vec![event.key])),
        reference: &|inputs, _| inputs[0].iter().map(|event| vec![event.key]).collect(),
    };
    case.check();
}

#[test]
fn a_limit_counts_across_micro_batches() {
    let case = Case {
        name: "OFFSET 7 LIMIT 30",
        input_count: 1,
        has_updating_inputs: false,
        has_updating_result: false,
        new_operator: &|| Box::new(Limit { skip: 7, fetch: 30 }),
        to_input: &|events| to_batch(&schema(&[TIME, INT]), events.iter().map(by_window)),
        reference: &|inputs, _| inputs[0].iter().skip(7).take(30).map(by_window).collect(),
    };
    case.check();
}
