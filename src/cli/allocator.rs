//! Sets the allocator up for a memory limit.

use std::ffi::c_long;

use mimalloc::sys::{mi_option_arena_purge_min_size, mi_option_purge_delay};

/// By default the allocator keeps about 100 MB beside what is in use, which makes it fast. Under a limit below this,
/// that is too large a part.
const MAX_TIGHT_LIMIT: u64 = 1 << 30;

/// Under a tight limit, how soon free memory goes back to the system, and in how small pieces.
const TIGHT_PURGE_MILLISECONDS: c_long = 10;
const TIGHT_PURGE_KIB: c_long = 64;

pub fn fit_to(memory_limit: u64) {
    if memory_limit >= MAX_TIGHT_LIMIT {
        return;
    }
    mimalloc::option_set(mi_option_purge_delay, TIGHT_PURGE_MILLISECONDS);
    mimalloc::option_set(mi_option_arena_purge_min_size, TIGHT_PURGE_KIB);
    // All 2 MiB of a huge page are resident, however little of it is used. Where this fails, only memory is lost.
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_thp_disable(true);
}
