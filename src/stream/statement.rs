//! The state of one streaming statement, to a checkpoint and back.
//!
//! Between snapshots, a checkpoint holds what went into the operators, so that it costs what changed.

use super::Query;
use super::tree::{BatchLogEntry, operators};
use crate::checkpoint::{START_OVER, StatementRecord};
use crate::operators::{Context, StateReader, StateWriter, Time};
use crate::planner::Node;
use crate::{Error, Result};

pub fn record(query: &mut Query) -> StatementRecord {
    let root = &mut query.pipeline.root;
    let meaning = &query.meaning;
    StatementRecord {
        destination: query.sink.as_ref().map(|(_, destination)| destination.clone()),
        wording: Some(query.wording),
        zone: (meaning.len() > 1).then(|| query.zone.clone()),
        meaning: checksums(meaning),
        settings: Some(checksums(&query.pipeline.state_settings)),
        operators: operators(root).iter().filter_map(|operator| operator.state_name()).map(str::to_owned).collect(),
    }
}

fn checksums(lines: &[String]) -> Vec<u32> {
    lines.iter().map(|line| crc32fast::hash(line.as_bytes())).collect()
}

impl Query {
    /// Whether it could go on from the state of one of the `stored` statements.
    pub fn can_resume(&mut self, stored: &[StatementRecord]) -> bool {
        let own = record(self);
        stored.iter().any(|stored| stored.has_state_like(&own))
    }
}

/// For each of the `new` statements, which of the `old` ones it goes on from.
pub fn pair(new: &[StatementRecord], old: &[StatementRecord], queries: &[Query]) -> Result<Vec<Option<usize>>> {
    let mut pairs = vec![None; new.len()];
    for (place, record) in new.iter().enumerate() {
        let is_unedited = |old: &StatementRecord| old.is_like(record) && old.wording == record.wording;
        pairs[place] = (0..old.len()).find(|&it| is_unedited(&old[it]) && !pairs.contains(&Some(it)));
    }
    for (place, record) in new.iter().enumerate() {
        if pairs[place].is_some() {
            continue;
        }
        let alike: Vec<_> =
            (0..old.len()).filter(|&it| old[it].is_like(record) && !pairs.contains(&Some(it))).collect();
        let rivals = new.iter().zip(&pairs).filter(|(other, pair)| pair.is_none() && other.is_like(record)).count();
        pairs[place] = alike.first().copied();
        if alike.len() * rivals > 1 && !record.operators.is_empty() && old[alike[0]].wording.is_some() {
            let label = &queries[place].label;
            return Err(Error::in_data(format!("the statement at {label} is one of several alike that have changed, so its state cannot be told from theirs"))
                .with_help(format!("change one of them at a time; or {START_OVER}")));
        }
    }
    Ok(pairs)
}

/// The error for a statement that was `old`, and is `new` now.
pub fn refuse_edit(old: &StatementRecord, new: &StatementRecord, query: &Query) -> Error {
    let label = &query.label;
    if old.wording.is_none() && old.meaning == new.meaning {
        return Error::in_data(format!(
            "the checkpoint of the statement at {label} lacks what it takes to replace its rows"
        ))
        .with_help(START_OVER);
    }
    // Only the first release stored no settings.
    if old.settings.is_none() && old.wording == new.wording && old.zone == new.zone {
        return Error::in_data(format!(
            "the statement at {label} cannot go on from the state that weir 0.1.0 kept: its text is the same, so either \
             a stream, table or view that it reads was edited, or this version computes it in another way"
        ))
        .with_help(format!("undo any such edit; or see the changelog, and {START_OVER}"));
    }
    let new_line = |lines: &[String], stored: &[u32]| {
        let mut lines = lines.iter().zip(checksums(lines));
        lines.find(|(_, sum)| !stored.contains(sum)).map(|(line, _)| line.clone())
    };
    let line = new_line(&query.meaning, &old.meaning)
        .or_else(|| new_line(&query.pipeline.state_settings, old.settings.as_ref()?));
    let cause = match &line {
        Some(line) if line.starts_with("order ") => "its ORDER BY or its LIMIT is another".to_owned(),
        Some(line) => format!("it holds no state for `{:.300}`", without_inner_calls(line)),
        None if let Some(zone) = old.zone.as_ref().filter(|_| old.zone != new.zone) => {
            format!("its state is of the time zone {zone}")
        }
        None => format!("it keeps other state than {}", old.operators.join(" and ")),
    };
    Error::in_data(format!("the statement at {label} has changed since its checkpoint: {cause}"))
        .with_help(format!("undo the edit; or {START_OVER}"))
}

/// `line` less the calls that only keep a sum from overflowing.
fn without_inner_calls(line: &str) -> String {
    let calls = regex::Regex::new(r"\b(?:widen|narrow_sum)\(((?:[^()]|\([^()]*\))*)\)").expect("the pattern is valid");
    calls.replace_all(&calls.replace_all(line, "$1"), "$1").into_owned()
}

pub fn snapshot(root: &mut Node) -> Result<StateWriter> {
    let mut out = StateWriter::default();
    out.count(super::tree::tables(root).iter().filter(|rows| rows.is_none()).count());
    operators(root).into_iter().try_for_each(|operator| operator.save(&mut out))?;
    Ok(out)
}

pub fn save_laps(laps: &[BatchLogEntry]) -> StateWriter {
    let mut out = StateWriter::default();
    out.count(laps.len());
    for BatchLogEntry { time, inputs, .. } in laps {
        out.number(time.arrival);
        out.count(time.watermarks.len());
        time.watermarks.iter().for_each(|&watermark| out.number(watermark));
        for inputs in inputs {
            out.count(inputs.len());
            inputs.iter().for_each(|changes| out.changes(changes));
        }
    }
    out
}

/// Takes on a snapshot, and then steps through the micro-batches since. What they give was given before.
pub fn restore(root: &mut Node, states: &[Vec<u8>]) -> Result<()> {
    let Some((snapshot, later)) = states.split_first() else { return Ok(()) };
    let mut saved = StateReader::new(snapshot)?;
    let mut has_taken_tables = saved.count()? > 0;
    let mut operators = operators(root);
    operators.iter_mut().try_for_each(|operator| operator.restore(&mut saved))?;
    for laps in later {
        let mut saved = StateReader::new(laps)?;
        for _ in 0..saved.count()? {
            let time = Time { arrival: saved.number()?, watermarks: saved.list(StateReader::number)?, ended: false };
            for operator in &mut operators {
                operator.step(saved.list(StateReader::changes)?, &mut Context { time: &time, failed: Vec::new() })?;
            }
            has_taken_tables = true;
        }
    }
    super::tree::tables(root).into_iter().filter(|_| has_taken_tables).for_each(|rows| *rows = None);
    Ok(())
}
