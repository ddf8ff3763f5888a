//! What `weir check` says of a streaming statement: its plan, and how large its state was at the last checkpoint.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::time::Duration;

use super::pending_query::PendingQuery;
use crate::Result;
use crate::checkpoint::LastCheckpoint;
use crate::planner::{ExplainNode, size_text};

/// Describes a `query` whose rows go to `sink`. Its job would keep a checkpoint in `directory`.
pub fn describe(query: &PendingQuery, sink: &str, directory: Option<&Path>) -> Result<String> {
    let mut plan = query.pipeline(query.write.is_some())?.plan;
    let mut sizes = BTreeMap::new();
    let mut checkpoint_line = None;
    // A checkpoint that cannot be read is no fault of the statement, which may be about to replace it.
    let read = |directory| LastCheckpoint::read(directory).inspect_err(|error| tracing::warn!("{error}")).ok()?;
    if let Some(directory) = directory
        && let Some(mut last) = read(directory)
        && let Ok(prepared) = query.prepare(true, &last.statements)
        && let Some(index) = prepared.query.find_among(&last.statements)
    {
        plan = prepared.query.pipeline.plan;
        sizes = last.states.get_mut(index).map(|state| std::mem::take(&mut state.sizes)).unwrap_or_default();
        checkpoint_line = Some(describe_checkpoint(&last, directory));
    }

    let rows = if plan.is_updating { "each change" } else { "each row once" };
    let title = format!("{}: {sink}, {rows}", query.origin.label());
    let outline = ExplainNode::new(title, vec![plan.root.explain_with(&sizes)]);
    let mut text = outline.render();
    if !plan.operators().is_empty() {
        text += "state: in memory, and on disk once that passes --memory-limit\n";
    }
    text.extend(checkpoint_line);
    for state in outline.unbounded() {
        let _ = writeln!(text, "warning: {state}, and nothing frees it before the input ends");
    }
    Ok(text)
}

fn describe_checkpoint(last: &LastCheckpoint, directory: &Path) -> String {
    let at = chrono::DateTime::from_timestamp_micros(last.cost.at).unwrap_or_default().format("%Y-%m-%dT%H:%M:%SZ");
    let duration = humantime::format_duration(Duration::from_millis(last.cost.micros.div_ceil(1000)));
    let size = size_text(last.total_bytes);
    format!("checkpoint: {size} in {}; the last was at {at}, and took {duration}\n", directory.display())
}
