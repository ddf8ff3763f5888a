//! Moves time on in steps, where more timers are due at once than a round has room for.
//!
//! That happens after a backlog, and at the end of the input. To cut such work by key group is not enough for an
//! operator with no key or a hot one, and would mix up the order of its windows. A step is the same to an operator as a
//! micro-batch with a lower watermark, so its results do not change.

use weir_core::Result;
use weir_core::types::DAY;

use crate::frontier::END_OF_TIME;
use crate::state::TableStore;
use crate::{Frontier, Time};

/// Each step costs a look at every key group, so there are no more than about this many for each table.
const MAX_STEPS: u64 = 4096;

/// No frontier is further than this from its watermark.
const MAX_FRONTIER_OFFSET: i64 = 100 * 365 * DAY;

/// The [caps](Time::capped) of the steps before `time`, the last first. Each frees about `step_bytes` of a table.
pub fn plan_steps(tables: &mut [TableStore], time: &Time, step_bytes: u64) -> Result<Vec<i64>> {
    let mut caps = Vec::new();
    for table in tables {
        let Some(frontier) = table.frontier().cloned() else { continue };
        if table.memory_bytes() as u64 + table.stored_bytes() <= step_bytes {
            continue;
        }
        let mut due = table.sample_due(frontier.at(time))?;
        due.sort_unstable_by_key(|due| due.time);
        let step_bytes = step_bytes.max(due.iter().map(|due| due.bytes).sum::<u64>() / MAX_STEPS);
        let mut bytes_in_step = 0;
        for same_time in due.chunk_by(|a, b| a.time == b.time) {
            let bytes: u64 = same_time.iter().map(|due| due.bytes).sum();
            if bytes_in_step > 0 && bytes_in_step + bytes > step_bytes {
                caps.push(cap_for(&frontier, same_time[0].time, time));
                bytes_in_step = 0;
            }
            bytes_in_step += bytes;
        }
    }
    caps.sort_unstable_by(|a, b| b.cmp(a));
    caps.dedup();
    Ok(caps)
}

/// The highest cap on `time` at which `frontier` has not passed `value`.
fn cap_for(frontier: &Frontier, value: i64, time: &Time) -> i64 {
    let mut low = value.saturating_sub(MAX_FRONTIER_OFFSET);
    let mut high = value.saturating_add(MAX_FRONTIER_OFFSET).min(END_OF_TIME - 1);
    while high - low > 1 {
        let middle = low.midpoint(high);
        if frontier.at(&time.capped(middle)) <= value {
            low = middle;
        } else {
            high = middle;
        }
    }
    low
}
