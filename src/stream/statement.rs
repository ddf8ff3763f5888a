//! The state of one streaming statement, to a checkpoint and back, and which stored statement it goes on from.

use datafusion::execution::SessionState;

use super::migration::migrate;
use super::tree::{Node, operators, tables};
use super::{Pipeline, Query};
use crate::checkpoint::{Recovered, RecoveredState, START_OVER, StatementRecord, StatementState};
use crate::operators::{FrozenState, OperatorSnapshot, Resources, StateSize};
use crate::planner::{Change, Fingerprint, NodeId, Selections, StreamingPlan, format_1};
use crate::types::{UTC, sql_name};
use crate::{Error, Result};

/// What a checkpoint knows a statement by. A statement with no checkpoint has the default.
#[derive(Default)]
pub struct StatementIdentity {
    fingerprint: Fingerprint,
    as_written: u64,
    selections: Selections,
    /// Empty, unless the checkpoint was written by weir 0.1.0.
    format_1_fingerprint: Fingerprint,
    sql_hash: u32,
    zone: String,
}

impl StatementIdentity {
    /// The identity of the statement `sql`, which was planned with `state` and is to follow the `stored` ones.
    ///
    /// `definitions` is all that a user wrote and its plan depends on: its own text, and its views, streams and tables.
    pub fn new(
        plan: &StreamingPlan,
        sql: &str,
        definitions: &str,
        state: &SessionState,
        stored: &[StatementRecord],
    ) -> Result<Self> {
        let mut format_1_fingerprint = Fingerprint::default();
        if stored.iter().any(|record| record.fingerprint.is_none()) {
            let checksums: Vec<u64> = stored.iter().flat_map(|record| record.format_1_fingerprint.clone()).collect();
            format_1_fingerprint = format_1::fingerprint(plan, state, &checksums)?;
        }
        let without_layout = sql.split_whitespace().collect::<Vec<_>>().join(" ");
        let fingerprint = Fingerprint::of(plan)?;
        // A sink's types are in no definition that the statement reads, and its rows are cast to them.
        let types: Vec<_> = plan.logical.schema().fields().iter().map(|field| sql_name(field.data_type())).collect();
        Ok(Self {
            as_written: fingerprint.digest_as_written(&format!("{definitions}\n{}", types.join(", "))),
            fingerprint,
            selections: Selections::of(&plan.logical)?,
            format_1_fingerprint,
            sql_hash: crc32fast::hash(without_layout.as_bytes()),
            zone: state.config_options().execution.time_zone.as_deref().unwrap_or(UTC).to_owned(),
        })
    }
}

impl Query {
    /// Whether it could go on from the state of one of the `stored` statements.
    pub fn can_resume(&self, stored: &[StatementRecord]) -> bool {
        let own = record(self);
        stored.iter().any(|stored| stored.has_state_like(&own))
    }

    /// The index of the one among the `stored` statements that keeps the same state, if that can be told without sinks.
    pub fn find_among(&self, stored: &[StatementRecord]) -> Option<usize> {
        let own = record(self);
        let alike: Vec<usize> = (0..stored.len()).filter(|&index| stored[index].has_state_like(&own)).collect();
        match alike[..] {
            [only] => Some(only),
            _ => alike.into_iter().find(|&index| stored[index].sql_hash == own.sql_hash),
        }
    }
}

pub fn record(query: &Query) -> StatementRecord {
    let identity = &query.identity;
    let operators: Vec<String> = query.pipeline.plan.operators().iter().map(|it| it.kind().name.to_owned()).collect();
    StatementRecord {
        id: 0,
        destination: query.sink.as_ref().map(|sink| sink.id.clone()),
        fingerprint: Some(identity.fingerprint.digests()),
        as_written: Some(identity.as_written),
        selections: identity.selections.clone(),
        format_1_fingerprint: identity.format_1_fingerprint.digests(),
        sql_hash: Some(identity.sql_hash),
        zone: (!operators.is_empty()).then(|| identity.zone.clone()),
        operators,
    }
}

/// For each of the `new` statements, the index of the `old` one that it goes on from, if any.
pub fn pair(new: &[StatementRecord], old: &[StatementRecord], queries: &[Query]) -> Result<Vec<Option<usize>>> {
    let mut pairs = vec![None; new.len()];
    let unpaired_like = |record: &StatementRecord, pairs: &[Option<usize>]| -> Vec<usize> {
        (0..old.len()).filter(|&index| old[index].is_like(record) && !pairs.contains(&Some(index))).collect()
    };
    // Statements that differ only in a filter have one fingerprint, so those whose text is unchanged are paired first.
    for (index, record) in new.iter().enumerate() {
        pairs[index] = unpaired_like(record, &pairs).into_iter().find(|&it| old[it].sql_hash == record.sql_hash);
    }
    for (index, record) in new.iter().enumerate() {
        if pairs[index].is_some() {
            continue;
        }
        let candidates = unpaired_like(record, &pairs);
        let rivals = new.iter().zip(&pairs).filter(|(other, pair)| pair.is_none() && other.is_like(record)).count();
        if candidates.len() * rivals > 1 && !record.operators.is_empty() {
            let label = &queries[index].label;
            return Err(Error::in_data(format!("the statement at {label} is one of several alike that have changed, so its state cannot be told from theirs"))
                .with_help(format!("change one of them at a time; or {START_OVER}")));
        }
        pairs[index] = candidates.first().copied();
    }
    Ok(pairs)
}

/// Fails if an edit of the statement that was `old` may have swapped two of its branches, whose state looks alike.
pub fn check_branches_stay(old: &StatementRecord, new: &StatementRecord, query: &Query) -> Result<()> {
    if old.as_written == new.as_written || !new.selections.has_moved_from(&old.selections) {
        return Ok(());
    }
    Err(Error::in_data(format!(
        "the statement at {} has changed since its checkpoint: a filter or an input has moved from one side of a \
         join or a UNION to another, so each side would go on from the other's state",
        query.label
    ))
    .with_help(format!("put the sides back in their order; or {START_OVER}")))
}

/// The error for a statement that was `old`, and is `new` now.
pub fn refuse_edit(old: &StatementRecord, new: &StatementRecord, query: &Query) -> Error {
    let label = &query.label;
    if old.fingerprint.is_none() && old.sql_hash == new.sql_hash && old.zone == new.zone {
        return Error::in_data(format!(
            "the statement at {label} cannot go on from the state that weir 0.1.0 kept: its text is the same, so either \
             a stream, table or view that it reads was edited, or this version computes it in another way"
        ))
        .with_help(format!("undo any such edit; or see the changelog, and {START_OVER}"));
    }
    let change = match &old.fingerprint {
        Some(stored) => query.identity.fingerprint.change_from(stored),
        None => query.identity.format_1_fingerprint.change_from(&old.format_1_fingerprint),
    };
    let cause = match (change, &old.zone) {
        (Some(Change::OrderOrLimit), _) => "its ORDER BY or its LIMIT is another".to_owned(),
        (Some(Change::Definition(text)), _) => format!("it holds no state for `{text}`"),
        (_, Some(zone)) if new.zone.as_ref().is_some_and(|new_zone| new_zone != zone) => {
            format!("its state is of the time zone {zone}")
        }
        _ => format!("it keeps other state than {}", old.operators.join(" and ")),
    };
    Error::in_data(format!("the statement at {label} has changed since its checkpoint: {cause}"))
        .with_help(format!("undo the edit; or {START_OVER}"))
}

/// The state of a statement as it stood between two micro-batches.
pub struct FrozenStatement {
    tables_were_given: bool,
    operators: Vec<(NodeId, FrozenState)>,
    /// What each of those had in memory.
    memory_bytes: Vec<u64>,
}

/// Copies what has changed in the state under `root`.
pub fn freeze(root: &mut Node, resources: &Resources) -> Result<FrozenStatement> {
    let tables_were_given = tables(root).iter().any(|table| table.is_none());
    let memory_bytes = operators(root).iter().map(|operator| operator.task.memory_bytes() as u64).collect();
    let operators = operators(root).into_iter().map(|operator| Ok((operator.id, operator.task.freeze(resources)?)));
    Ok(FrozenStatement { tables_were_given, operators: operators.collect::<Result<_>>()?, memory_bytes })
}

impl FrozenStatement {
    /// Writes what had changed. Gives what a checkpoint's record is to have, and the state of each operator.
    pub fn write(self, resources: &Resources) -> Result<(StatementState, Vec<OperatorSnapshot>)> {
        let mut state = StatementState { tables_were_given: self.tables_were_given, ..StatementState::default() };
        let mut snapshots = Vec::new();
        for ((id, frozen), memory_bytes) in self.operators.into_iter().zip(self.memory_bytes) {
            let snapshot = frozen.write(resources)?;
            state.operators.insert(id.0, snapshot.stored());
            let disk_bytes = snapshot.runs().map(|run| run.size()).sum();
            state.sizes.insert(id.0, StateSize { memory_bytes, disk_bytes });
            snapshots.push(snapshot);
        }
        Ok((state, snapshots))
    }
}

/// Gives a new `pipeline` the `state` of one of the statements that were `recovered`.
pub fn restore(
    pipeline: &mut Pipeline,
    state: &RecoveredState,
    recovered: &Recovered,
    resources: &Resources,
) -> Result<()> {
    let tables_were_given = match state {
        RecoveredState::Format1(parts) => migrate(pipeline, parts, resources)?,
        RecoveredState::Format2(state) => {
            for operator in operators(&mut pipeline.root) {
                let stored = state.operators.get(&operator.id.0);
                let stored = stored.ok_or_else(|| Error::in_data("it has no state for one of its operators"))?;
                operator.task.restore(stored, |id| recovered.run(id), resources)?;
            }
            state.tables_were_given
        }
    };
    if tables_were_given {
        for table in tables(&mut pipeline.root) {
            *table = None;
        }
    }
    Ok(())
}
