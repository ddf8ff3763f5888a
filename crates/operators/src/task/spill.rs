//! Chooses which of a job's state goes to disk, and how much. Nothing here may be called on one of the workers.

use weir_core::Result;
use weir_core::memory::MemoryBudget;

use super::{Resources, Task};

/// A job does not spill state that is less than one part in this many of its share. Others then have the memory.
const MIN_SPILLED_SHARE: usize = 8;

/// What each job may have of the reservable memory, once there is too little for all.
fn fair_share(memory: &MemoryBudget) -> usize {
    memory.reservable() / memory.job_count()
}

/// How much must be freed, for half of the reservable memory to be free.
fn excess(memory: &MemoryBudget) -> usize {
    memory.reserved().saturating_sub(memory.reservable() / 2)
}

fn memory_bytes(tasks: &[&mut Task]) -> usize {
    tasks.iter().map(|task| task.memory_bytes()).sum()
}

/// If the budget is exceeded, spills the state of a job's `tasks` until half of the reservable memory is free.
pub fn spill_if_over_budget(tasks: &mut [&mut Task], resources: &Resources) -> Result<()> {
    let memory = &resources.memory;
    if memory.is_exceeded() { spill_largest(tasks, excess(memory), resources) } else { Ok(()) }
}

/// Spills if the `tasks` have more than their job's share. Then a job that is idle does not keep a busy one on disk.
pub fn spill_past_fair_share(tasks: &mut [&mut Task], resources: &Resources) -> Result<()> {
    let state_bytes = memory_bytes(tasks);
    let share = fair_share(&resources.memory);
    if state_bytes <= share {
        return Ok(());
    }
    spill_largest(tasks, excess(&resources.memory).min(state_bytes - share / 2), resources)
}

fn spill_largest(tasks: &mut [&mut Task], mut wanted_bytes: usize, resources: &Resources) -> Result<()> {
    tasks.sort_by_key(|task| std::cmp::Reverse(task.memory_bytes()));
    let mut state_bytes = memory_bytes(tasks);
    for task in tasks {
        if wanted_bytes == 0 || state_bytes <= fair_share(&resources.memory) / MIN_SPILLED_SHARE {
            break;
        }
        let bytes_before = task.memory_bytes();
        task.spill(wanted_bytes, resources)?;
        wanted_bytes = wanted_bytes.saturating_sub(bytes_before.saturating_sub(task.memory_bytes()));
        state_bytes -= bytes_before;
    }
    Ok(())
}
