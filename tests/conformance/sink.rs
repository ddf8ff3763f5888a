//! What a sink must do. Each streaming job writes the numbers of the file `in.csv`, and prints them.

use std::io::Write;
use std::ops::Range;

use nix::sys::signal::Signal;

use super::harness::*;
use crate::support::Process;

const ROWS_PER_RUN: u64 = 100;

fn declare(sink: &impl Sink) -> String {
    format!("CREATE TABLE t (n BIGINT, text STRING) WITH ({});", sink.sink_options())
}

/// A job whose stream has these more `options`, and whose rows have the expression `text`.
fn writing(sink: &impl Sink, options: &str, text: &str) -> String {
    format!(
        "{} CREATE STREAM s (n BIGINT) WITH (location = 'in.csv'{options});
         INSERT INTO t SELECT n, {text} FROM s; SELECT n FROM s",
        declare(sink)
    )
}

pub fn copying(sink: &impl Sink) -> String {
    writing(sink, "", "'x'")
}

fn run(sink: &impl Sink, flags: &[&str]) -> Process {
    start(sink, &copying(sink), flags)
}

pub fn feed(sink: &impl Sink, numbers: Range<u64>) {
    let mut input = std::fs::File::options().create(true).append(true).open(sink.folder().path("in.csv")).unwrap();
    input.write_all(lines(numbers).as_bytes()).unwrap();
}

fn stored(sink: &impl Sink) -> Vec<u64> {
    let mut numbers = sink.stored();
    numbers.sort();
    numbers
}

fn run_bounded(sink: &impl Sink, statements: &str) -> Process {
    Process::start(sink.command(&(declare(sink) + statements), &[]))
}

pub fn bounded_writes_add_up(sink: impl Sink) {
    run_bounded(&sink, "INSERT INTO t VALUES (1, 'a'), (2, NULL); INSERT INTO t (n) VALUES (3)").exits(0);
    assert_eq!(stored(&sink), [1, 2, 3]);
}

pub fn a_bounded_write_is_whole_or_nothing_and_reads_back(sink: impl Sink) {
    let failing = "SELECT id, string(1 DIV (20000 - id)) FROM range(30000)";
    run_bounded(&sink, &format!("INSERT OVERWRITE t VALUES (1, 'a,b'); INSERT INTO t {failing}"))
        .fails_with(&["division by zero"]);
    run_bounded(&sink, &format!("INSERT OVERWRITE t {failing}")).fails_with(&["division by zero"]);
    assert_eq!(run_bounded(&sink, "SELECT n, length(text) FROM t").exits(0).rows(), ["1,3"]);
}

pub fn a_killed_job_writes_each_row<S: Sink>(sink: S) {
    let mut fed = 0;
    for delay in kill_delays() {
        feed(&sink, fed..fed + ROWS_PER_RUN);
        fed += ROWS_PER_RUN;
        let job = run(&sink, &[]);
        await_printed(&job, fed - 1);
        std::thread::sleep(delay);
    }
    run(&sink, &["--drain"]).exits(0);
    let mut numbers = stored(&sink);
    if !S::IS_EXACTLY_ONCE {
        numbers.dedup();
    }
    assert_eq!(numbers, Vec::from_iter(0..fed));
}

/// The job is paused just as it starts a write.
pub fn a_paused_job_shows_only_whole_writes(sink: impl Sink) {
    feed(&sink, 0..ROWS_PER_RUN);
    let job = run(&sink, &[]);
    await_printed(&job, ROWS_PER_RUN - 1);
    let mut job = job.signal(Signal::SIGSTOP);
    feed(&sink, ROWS_PER_RUN..2 * ROWS_PER_RUN);
    assert_keeps_running(&mut job);
    let meanwhile = stored(&sink);
    assert_eq!(meanwhile, Vec::from_iter(0..meanwhile.len() as u64));
    let job = job.signal(Signal::SIGCONT);
    await_printed(&job, 2 * ROWS_PER_RUN - 1);
    job.signal(Signal::SIGTERM).exits(0);
    assert_eq!(stored(&sink), Vec::from_iter(0..2 * ROWS_PER_RUN));
}

pub fn a_refused_row_is_a_reject_once(mut sink: impl RefusesRows) {
    let text = format!("if(n = 1, {}, 'x')", sink.refused_text());
    for (numbers, expected) in [(0..3, vec![0, 2]), (3..4, vec![0, 2, 3])] {
        feed(&sink, numbers);
        start(&sink, &writing(&sink, "", &text), &["--drain"]).exits(0);
        assert_eq!(stored(&sink), expected);
        assert_eq!(rejects(sink.folder()).len(), 1);
    }
}

pub fn a_refused_row_stops_a_strict_job_before_the_commit(mut sink: impl RefusesRows) {
    let text = format!("if(n = 1, {}, 'x')", sink.refused_text());
    let strict = ", on_bad_row = 'fail'";
    feed(&sink, 0..3);
    start(&sink, &writing(&sink, strict, &text), &["--drain"]).fails_with(&["on_bad_row"]);
    assert!(stored(&sink).is_empty());
    start(&sink, &writing(&sink, strict, "'x'"), &["--drain"]).exits(0);
    assert_eq!(stored(&sink), [0, 1, 2]);
}

pub fn a_slow_destination_holds_up_only_the_commit(sink: impl Sink + Stallable) {
    feed(&sink, 0..1);
    run(&sink, &["--drain"]).exits(0);
    feed(&sink, 1..2);
    let job = run(&sink, &[]);
    await_printed(&job, 1);
    let job = sink.stalled(|| {
        feed(&sink, 2..3);
        await_printed(&job, 2);
        // A job that is stopped commits what it has.
        let mut job = job.signal(Signal::SIGTERM);
        assert_keeps_running(&mut job);
        job
    });
    job.exits(0);
    assert_eq!(stored(&sink), [0, 1, 2]);
}

pub fn another_destination_at_the_address_is_refused(mut sink: impl Sink + Replaceable) {
    // With two writes, the loss cannot be taken for a first write that is still to be committed.
    for numbers in [0..1, 1..2] {
        feed(&sink, numbers);
        run(&sink, &["--drain"]).exits(0);
    }
    sink.replace();
    feed(&sink, 2..3);
    run(&sink, &["--drain"]).fails_with(&["no longer holds", "--fresh"]);
    assert!(stored(&sink).is_empty());
}

pub fn starting_over_rolls_the_job_back(sink: impl Sink) {
    feed(&sink, 0..2);
    run(&sink, &["--drain"]).exits(0);
    sink.folder().write("in.csv", lines(5..7));
    run(&sink, &["--drain", "--fresh"]).exits(0);
    assert_eq!(stored(&sink), [5, 6]);
}
