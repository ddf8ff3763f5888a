//! Reads a statement's state in a checkpoint of format 1: a snapshot of its operators, and a log of their inputs since.

use weir_core::Changes;
use weir_core::state::StateReader;

use super::Pipeline;
use super::tree::{no_time, operators};
use crate::Result;
use crate::operators::{Resources, Round, Time, rerun_after_log};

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
    let former_query = |index: usize| pipeline.format_1_queries.get(&index).filter(|_| !logs.is_empty());

    let mut saved = StateReader::new(snapshot)?;
    let mut tables_were_given = saved.count()? > 0;
    for (index, operator) in operators.iter_mut().enumerate() {
        let Some(query) = former_query(index) else {
            operator.task.migrate(&mut saved, &time, resources)?;
            continue;
        };
        let mut log = Vec::new();
        read_logs(logs, stored_count, |_, mut inputs| {
            log.append(&mut inputs[index]);
            Ok(())
        })?;
        operator.task.migrate(&mut rerun_after_log(&mut saved, log, query)?, &time, resources)?;
    }
    read_logs(logs, stored_count, |mut time, inputs| {
        let mut round = Round { resources, time: &mut time, may_defer: false, failed: Vec::new() };
        for (index, (operator, inputs)) in operators.iter_mut().zip(inputs).enumerate() {
            if former_query(index).is_none() {
                operator.task.process(inputs, &mut round)?;
            }
        }
        tables_were_given = true;
        Ok(())
    })?;
    Ok(tables_were_given)
}

/// Calls `visit` with the time of each micro-batch in `logs`, and the inputs that it had for each operator.
fn read_logs(
    logs: &[Vec<u8>],
    operator_count: usize,
    mut visit: impl FnMut(Time, Vec<Vec<Changes>>) -> Result<()>,
) -> Result<()> {
    for log in logs {
        let mut saved = StateReader::new(log)?;
        for _ in 0..saved.count()? {
            let arrival = saved.number()?;
            let time = Time::new(saved.list(StateReader::number)?, arrival, false);
            visit(time, (0..operator_count).map(|_| saved.list(StateReader::changes)).collect::<Result<_>>()?)?;
        }
    }
    Ok(())
}
