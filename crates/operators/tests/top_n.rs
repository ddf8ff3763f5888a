//! Top-N and deduplication.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use arrow::compute::SortOptions;
use weir_operators::{Ranking, TopN, TopNSpec};

use crate::harness::{Case, Event, INT, RANK, Row, TEXT, TIME, event_time, schema, to_batch};

pub const RANKINGS: [Ranking; 3] = [Ranking::RowNumber, Ranking::Rank, Ranking::DenseRank];

/// The rank of the item at `index` among `sorted` ones, by the definitions in SQL's standard.
pub fn rank_of(ranking: Ranking, sorted: &[i64], index: usize) -> u64 {
    let before = sorted[..index].iter().filter(|&&other| other != sorted[index]);
    let count = match ranking {
        Ranking::RowNumber => index,
        Ranking::Rank => before.count(),
        Ranking::DenseRank => before.collect::<BTreeSet<_>>().len(),
    };
    count as u64 + 1
}

/// The reference: rows of key, sort value and rank. Rows that tie are equal, so it does not matter which leads.
fn top_rows(spec: &TopNSpec, rows: impl Iterator<Item = (Option<i64>, i64)>) -> Vec<Row> {
    let mut partitions: BTreeMap<Option<i64>, Vec<i64>> = BTreeMap::new();
    for (key, value) in rows {
        partitions.entry(key).or_default().push(value);
    }
    let mut result = Vec::new();
    for (key, mut values) in partitions {
        values.sort();
        if spec.order[0].1.descending {
            values.reverse();
        }
        for (index, &value) in values.iter().enumerate() {
            let rank = rank_of(spec.ranking, &values, index);
            if spec.ranks.contains(&rank) {
                result.push(vec![key, Some(value), Some(rank as i64)]);
            }
        }
    }
    result
}

fn greatest_values(ranking: Ranking, ranks: RangeInclusive<u64>, is_input_updating: bool) -> TopNSpec {
    TopNSpec {
        input: schema(&[TEXT, INT]),
        output: schema(&[TEXT, INT, RANK]),
        shows_rank: true,
        partition: vec![0],
        order: vec![(1, SortOptions::default().desc())],
        ranking,
        ranks,
        is_input_updating,
        is_final: false,
        closing: None,
    }
}

#[test]
fn an_updating_result_always_has_the_top_rows() {
    for ranking in RANKINGS {
        for (ranks, is_input_updating) in [(1..=1, false), (2..=4, false), (1..=36, false), (2..=4, true)] {
            let spec = greatest_values(ranking, ranks, is_input_updating);
            let case = Case {
                name: &format!("{ranking:?} {:?}, updating input: {is_input_updating}", spec.ranks),
                input_count: 1,
                has_updating_inputs: is_input_updating,
                has_updating_result: true,
                new_operator: &|| Box::new(TopN::new(spec.clone()).unwrap()),
                to_input: &|events| to_batch(&spec.input, events.iter().map(|it| vec![it.key, Some(it.value)])),
                reference: &|inputs, _| top_rows(&spec, inputs[0].iter().map(|event| (event.key, event.value))),
            };
            case.check();
        }
    }
}

#[test]
fn the_earliest_rows_are_emitted_once_the_watermark_has_passed_them() {
    for ranking in RANKINGS {
        let spec = TopNSpec {
            input: schema(&[TEXT, TIME]),
            output: schema(&[TEXT, TIME, RANK]),
            order: vec![(1, SortOptions::default())],
            is_final: true,
            closing: Some(event_time(1)),
            ..greatest_values(ranking, 1..=5, false)
        };
        let case = Case {
            name: &format!("{ranking:?}"),
            input_count: 1,
            has_updating_inputs: false,
            has_updating_result: false,
            new_operator: &|| Box::new(TopN::new(spec.clone()).unwrap()),
            to_input: &|events| to_batch(&spec.input, events.iter().map(|it| vec![it.key, Some(it.time)])),
            reference: &|inputs, watermark| {
                let is_final = |event: &&Event| event.time < watermark;
                top_rows(&spec, inputs[0].iter().filter(is_final).map(|event| (event.key, event.time)))
            },
        };
        case.check();
    }
}
