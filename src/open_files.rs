//! The process's limit of open files, and how it is shared out, so that connections cannot starve a commit.
//!
//! Senders may take half of it, and clients a quarter. The rest is for inputs, sinks and the checkpoint.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// The most senders that are read at once, over all listeners.
const MAX_SENDERS: usize = 10_000;

/// What is assumed if the system does not say.
const USUAL_LIMIT: usize = 1024;

/// Raises the soft limit of open files to the hard limit. A program that takes many connections calls this first.
pub fn raise_open_file_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // If the system refuses, the shares below are those of the lower limit.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

fn limit() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(USUAL_LIMIT, |(soft, _)| usize::try_from(soft).unwrap_or(usize::MAX))
}

/// How many senders may be connected to `tcp-listen://` streams at once.
pub fn max_senders() -> usize {
    MAX_SENDERS.min(limit() / 2)
}

/// How many files of one table a query may hold open before it reads them.
pub fn max_pinned_files() -> usize {
    limit() / 8
}

/// How many clients may be connected to the PostgreSQL port and the dashboard at once.
pub fn max_clients() -> usize {
    limit() / 4
}
