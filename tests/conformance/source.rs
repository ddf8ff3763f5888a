//! What a source must do. Each job copies its stream into the directory `copy/`, and prints it.

use nix::sys::signal::Signal;

use super::harness::*;
use crate::support::Process;

const ROWS_PER_RUN: u64 = 100;

pub fn copying(source: &impl Source) -> String {
    format!(
        "CREATE STREAM s (n BIGINT) WITH ({});
         CREATE TABLE t (n BIGINT) WITH (location = 'copy/');
         INSERT INTO t SELECT n FROM s; SELECT n FROM s",
        source.source_options()
    )
}

fn follow(source: &mut impl Source) -> Process {
    let mut job = start(source, &copying(source), &[]);
    source.connect(&mut job);
    job
}

fn drain(source: &impl Source) -> Process {
    start(source, &copying(source), &["--drain"])
}

fn copied(source: &impl Source) -> Vec<u64> {
    numbers_in_directory(source.folder(), "copy")
}

pub fn a_bad_record_costs_only_itself(mut source: impl Source) {
    let job = follow(&mut source);
    source.send("1\noops\n2\n");
    await_printed(&job, 2);
    source.stop(job);
    assert_eq!(copied(&source), [1, 2]);
    assert_eq!(rejects(source.folder()), ["oops"]);
}

pub fn a_source_loses_nothing_to_a_pause(mut source: impl Source) {
    let job = follow(&mut source);
    source.send("1\n");
    await_printed(&job, 1);
    let mut job = job.signal(Signal::SIGSTOP);
    source.send("2\n");
    assert_keeps_running(&mut job);
    source.send("3\n");
    let job = job.signal(Signal::SIGCONT);
    await_printed(&job, 2);
    await_printed(&job, 3);
    source.stop(job);
    assert_eq!(copied(&source), [1, 2, 3]);
}

/// The first run is stopped in good order, so that the killed ones surely have a position to resume from.
pub fn a_killed_job_reads_each_record_once(mut source: impl Source) {
    let mut sent = 0;
    let endings = [None].into_iter().chain(kill_delays().into_iter().map(Some)).chain([None]);
    for kill_delay in endings {
        let job = follow(&mut source);
        source.send(&lines(sent..sent + ROWS_PER_RUN));
        sent += ROWS_PER_RUN;
        await_printed(&job, sent - 1);
        match kill_delay {
            Some(delay) => {
                std::thread::sleep(delay);
                drop(job);
            }
            None => source.stop(job),
        }
    }
    assert_eq!(copied(&source), Vec::from_iter(0..sent));
}

pub fn half_a_record_waits_for_the_rest(mut source: impl Source) {
    let mut job = follow(&mut source);
    source.send("1\n2");
    await_printed(&job, 1);
    assert_keeps_running(&mut job);
    source.send("3\n");
    await_printed(&job, 23);
    source.stop(job);
    assert_eq!(copied(&source), [1, 23]);
}

pub fn a_slow_server_is_waited_for(mut source: impl Source + Stallable) {
    source.send("1\n2\n");
    let job = source.stalled(|| {
        let mut job = drain(&source);
        // The job has come as far as its source once it has made its checkpoint's directory.
        crate::support::eventually(|| source.folder().path("state").exists().then_some(()), || job.stderr());
        assert_keeps_running(&mut job);
        job
    });
    job.exits(0);
    assert_eq!(copied(&source), [1, 2]);
}

/// Reads the source, and then fills another at its address with more rows, so that the old position is within it.
fn read_and_replace(source: &mut (impl Source + Replaceable)) {
    source.send("1\n2\n");
    drain(source).exits(0);
    source.replace();
    source.send("5\n6\n7\n");
}

pub fn another_source_at_the_address_is_refused(mut source: impl Source + Replaceable) {
    read_and_replace(&mut source);
    drain(&source).fails_with(&["not"]);
    assert_eq!(copied(&source), [1, 2]);
}

pub fn another_source_at_the_address_is_read_whole(mut source: impl Source + Replaceable) {
    read_and_replace(&mut source);
    drain(&source).exits(0);
    assert_eq!(copied(&source), [1, 2, 5, 6, 7]);
}
