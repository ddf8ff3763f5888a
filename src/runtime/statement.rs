//! The state of one streaming statement, to a checkpoint and back.
//!
//! Between snapshots, a checkpoint holds what went into the operators, so that it costs what changed.

use super::tree::{Lap, operators};
use crate::checkpoint::{START_OVER, StatementRecord};
use crate::operator::{Context, Saved, Saving, Time};
use crate::plan::Node;
use crate::sink::Destination;
use crate::{Error, Result};

pub fn record(root: &mut Node, meaning: &[String], destination: Option<Destination>) -> StatementRecord {
    StatementRecord {
        destination,
        meaning: meaning.iter().map(|line| crc32fast::hash(line.as_bytes())).collect(),
        operators: operators(root).iter().filter_map(|operator| operator.state_name()).map(str::to_owned).collect(),
    }
}

/// The error for a statement that was `old`, and is `new` now.
pub fn refuse_edit(old: &StatementRecord, new: &StatementRecord, meaning: &[String], label: &str) -> Error {
    let line = meaning.iter().zip(&new.meaning).find(|(_, sum)| !old.meaning.contains(sum));
    let cause = match line {
        Some((line, _)) => format!("it holds no state for `{line:.300}`"),
        None => {
            format!("it holds the state of [{}], and not of [{}]", old.operators.join(", "), new.operators.join(", "))
        }
    };
    Error::in_data(format!("the statement at {label} has changed since its checkpoint: {cause}"))
        .with_help(format!("undo the edit; or {START_OVER}"))
}

pub fn snapshot(root: &mut Node) -> Result<Saving> {
    let mut out = Saving::default();
    out.count(super::tree::tables(root).iter().filter(|rows| rows.is_none()).count());
    operators(root).into_iter().try_for_each(|operator| operator.save(&mut out))?;
    Ok(out)
}

pub fn save_laps(laps: &[Lap]) -> Saving {
    let mut out = Saving::default();
    out.count(laps.len());
    for Lap { time, inputs, .. } in laps {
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
    let mut saved = Saved::new(snapshot)?;
    let mut has_taken_tables = saved.count()? > 0;
    let mut operators = operators(root);
    operators.iter_mut().try_for_each(|operator| operator.restore(&mut saved))?;
    for laps in later {
        let mut saved = Saved::new(laps)?;
        for _ in 0..saved.count()? {
            let time = Time { arrival: saved.number()?, watermarks: saved.list(Saved::number)?, ended: false };
            for operator in &mut operators {
                operator.step(saved.list(Saved::changes)?, &mut Context { time: &time, failed: Vec::new() })?;
            }
            has_taken_tables = true;
        }
    }
    super::tree::tables(root).into_iter().filter(|_| has_taken_tables).for_each(|rows| *rows = None);
    Ok(())
}
