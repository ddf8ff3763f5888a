//! Reads a statement's state in a checkpoint of format 1: a snapshot of its operators, and a log of their inputs since.

use weir_core::state::StateReader;

use super::Pipeline;
use super::tree::{no_time, operators};
use crate::Result;
use crate::operators::{Resources, Round, Time};

/// Restores the snapshot that `parts` start with, and replays the logs after it. Gives whether the statement's tables
/// had given their rows.
///
/// What the operators give meanwhile is dropped, since it was given before the checkpoint. Format 1 has the state of
/// every operator of the plan. The pipeline may lack the last, if that would only copy the result.
pub fn migrate(pipeline: &mut Pipeline, parts: &[Vec<u8>], resources: &Resources) -> Result<bool> {
    let Some((snapshot, logs)) = parts.split_first() else { return Ok(false) };
    let stored_count = pipeline.plan.operators().len();
    let time = no_time(pipeline.plan.sources.len());
    let mut operators = operators(&mut pipeline.root);

    let mut saved = StateReader::new(snapshot)?;
    let mut tables_were_given = saved.count()? > 0;
    for operator in &mut operators {
        operator.task.migrate(&mut saved, &time, resources)?;
    }
    for log in logs {
        let mut saved = StateReader::new(log)?;
        for _ in 0..saved.count()? {
            let arrival = saved.number()?;
            let watermarks = saved.list(StateReader::number)?;
            let mut time = Time::new(watermarks, arrival, false);
            let mut round = Round { resources, time: &mut time, may_defer: false, failed: Vec::new() };
            for index in 0..stored_count {
                let inputs = saved.list(StateReader::changes)?;
                if let Some(operator) = operators.get_mut(index) {
                    operator.task.process(inputs, &mut round)?;
                }
            }
            tables_were_given = true;
        }
    }
    Ok(tables_were_given)
}
