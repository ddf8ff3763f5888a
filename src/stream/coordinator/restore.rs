//! Matches a job's statements with those of its checkpoint, and gives them their state.

use crate::checkpoint::{CheckpointLocation, Recovered, RecoveredState, START_OVER, StatementRecord};
use crate::operators::Resources;
use crate::stream::{Query, statement};
use crate::{Error, Result};

pub struct Restored {
    /// The record of each query.
    pub records: Vec<StatementRecord>,
    /// The indices of the queries that the checkpoint has no state for.
    pub added: Vec<usize>,
    /// Whether the checkpoint has just these records, in this order and in today's format.
    pub is_as_stored: bool,
}

/// Gives each of the `queries` its state among those that were `recovered` from the checkpoint `here`.
///
/// It fails if a statement has been edited so that its state is of no use.
pub fn restore(
    queries: &mut [Query],
    recovered: &Recovered,
    here: &CheckpointLocation,
    resources: &Resources,
) -> Result<Restored> {
    let (stored, states): (Vec<_>, Vec<_>) =
        recovered.statements.iter().map(|(record, state)| (record.clone(), state)).unzip();
    let mut records: Vec<_> = queries.iter().map(statement::record).collect();
    let pairs = statement::pair(&records, &stored, queries)?;

    let mut added = Vec::new();
    for (index, query) in queries.iter_mut().enumerate() {
        let Some(old) = pairs[index] else {
            added.push(index);
            records[index].id = resources.runs.next_id();
            continue;
        };
        statement::check_branches_stay(&stored[old], &records[index], query)?;
        records[index].id = match states[old] {
            RecoveredState::Format1(_) => resources.runs.next_id(),
            RecoveredState::Format2(_) => stored[old].id,
        };
        statement::restore(&mut query.pipeline, states[old], recovered, resources).map_err(|error| {
            Error::in_data(format!("the statement at {} cannot go on from {here}: {error}", query.label))
                .with_help(START_OVER)
        })?;
    }

    let removed = (0..stored.len()).filter(|&old| !pairs.contains(&Some(old)));
    let removed: Vec<_> = removed.map(|old| &stored[old]).collect();
    for &index in &added {
        // One statement that is gone and another that is new, with the same destination, are an edit.
        if let Some(old) = removed.iter().find(|old| old.destination == records[index].destination) {
            return Err(statement::refuse_edit(old, &records[index], &queries[index]));
        }
    }
    if !stored.is_empty() {
        if removed.len() == stored.len() {
            return Err(Error::in_data(format!("the checkpoint in {here} is of other statements than these"))
                .with_help(format!("give this job its own --state; or {START_OVER}")));
        }
        for &index in &added {
            check_misses_no_inserts(&queries[index], recovered)?;
            let label = &queries[index].label;
            tracing::warn!("the statement at {label} is new: it gets the rows that the job has not read yet");
        }
    }
    for old in &removed {
        let sink = old.destination.as_ref().map_or("standard output".to_owned(), ToString::to_string);
        tracing::warn!("a statement that wrote to {sink} is gone from the job, and its state with it");
    }
    let is_migrated = states.iter().any(|state| matches!(state, RecoveredState::Format1(_)));
    Ok(Restored { is_as_stored: records == stored && !is_migrated, records, added })
}

/// Refuses a new `query` on a stream that deletes rows and has been read. It would get deletes without their inserts.
fn check_misses_no_inserts(query: &Query, recovered: &Recovered) -> Result<()> {
    let was_read = |name: &str| recovered.streams.iter().any(|stream| stream.name == name);
    let mut streams = query.pipeline.plan.sources.iter().map(|source| &source.table);
    let Some(stream) = streams.find(|stream| stream.is_updating() && was_read(&stream.name)) else {
        return Ok(());
    };
    Err(Error::in_data(format!(
        "the statement at {} is new, and has missed rows that the stream {} may delete",
        query.label, stream.name
    ))
    .with_help(format!("declare the stream again under another name for this statement; or {START_OVER}")))
}
