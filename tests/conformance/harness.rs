//! What a fixture gives the cases, and how they run a job.

use std::ops::Range;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::{Folder, Process, eventually};

/// How long a case watches for something that must not happen.
const QUIET_TIME: Duration = Duration::from_millis(150);

/// A new and empty resource of one connector, and a folder for the jobs that use it.
pub trait Fixture {
    fn new() -> Self;

    fn folder(&self) -> &Folder;

    /// The command that runs `sql`, with these `flags` of `weir run`.
    fn command(&self, sql: &str, flags: &[&str]) -> Command {
        self.folder().command(&[&["run", "-e", sql], flags].concat())
    }
}

/// A resource that can be read as a stream of CSV.
pub trait Source: Fixture {
    /// What goes between the brackets of the stream's `WITH`.
    fn source_options(&self) -> String;

    /// Becomes the peer of a `job` that has just been started.
    fn connect(&mut self, _job: &mut Process) {}

    /// Adds a record for each line of `text`. Only a source that `reads_bytes` is sent half a line.
    fn send(&mut self, text: &str);

    /// Ends a `job` in good order.
    fn stop(&mut self, job: Process) {
        job.signal(Signal::SIGTERM).exits(0);
    }
}

/// A resource that can be written as a table `(n BIGINT, text STRING)`.
pub trait Sink: Fixture {
    /// If not, it is at least once.
    const IS_EXACTLY_ONCE: bool = true;

    /// What goes between the brackets of the table's `WITH`.
    fn sink_options(&self) -> String;

    /// The `n` of each row that a reader sees now, in any order.
    fn stored(&self) -> Vec<u64>;
}

pub trait RefusesRows: Sink {
    /// Sets the table up to refuse some `text`, and returns a SQL expression for that.
    fn refused_text(&mut self) -> &'static str;
}

pub trait Replaceable: Fixture {
    /// Puts another resource, which is empty, at the same address.
    fn replace(&mut self);
}

pub trait Stallable: Fixture {
    /// Runs `meanwhile` while the resource answers nobody.
    fn stalled<T>(&self, meanwhile: impl FnOnce() -> T) -> T;
}

pub trait HasSecret: Fixture {
    /// The secret that is among its options.
    fn secret(&self) -> String;
}

/// Starts `sql` with its checkpoint in `state/`.
pub fn start(fixture: &impl Fixture, sql: &str, flags: &[&str]) -> Process {
    let mut command = fixture.command(sql, &[&["--state", "state"], flags].concat());
    command.stdin(Stdio::piped());
    Process::start(command)
}

pub fn lines(numbers: Range<u64>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}

/// The numbers that start the lines of `text`.
pub fn numbers_in(text: &str) -> Vec<u64> {
    text.lines().filter_map(|line| line.split([',', '|']).next()?.parse().ok()).collect()
}

/// The numbers in the files that are not hidden in the directory `name`, sorted.
pub fn numbers_in_directory(folder: &Folder, name: &str) -> Vec<u64> {
    let mut numbers = Vec::new();
    for entry in folder.path(name).read_dir().into_iter().flatten().flatten() {
        if !entry.file_name().to_string_lossy().starts_with(['_', '.']) {
            numbers.extend(numbers_in(&std::fs::read_to_string(entry.path()).unwrap_or_default()));
        }
    }
    numbers.sort();
    numbers
}

#[track_caller]
pub fn await_printed(job: &Process, number: u64) {
    let is_printed = || numbers_in(&job.stdout()).contains(&number).then_some(());
    eventually(is_printed, || format!("for the row {number}\n{}", job.stderr()));
}

/// Gives `job` the time to do what it must not, and checks that it has not ended.
#[track_caller]
pub fn assert_keeps_running(job: &mut Process) {
    std::thread::sleep(QUIET_TIME);
    assert!(job.child.try_wait().unwrap().is_none(), "it has ended: {}", job.stderr());
}

pub fn rejects(folder: &Folder) -> Vec<String> {
    folder.json("state/rejects.jsonl").iter().map(|reject| reject["raw"].as_str().unwrap().to_owned()).collect()
}

/// For each run that is to be killed, how long it gets after its rows have come. `WEIR_TEST_KILLS` says how many.
///
/// A run takes its first checkpoint at once, so these fall before, in and after that.
pub fn kill_delays() -> Vec<Duration> {
    let kills: usize = std::env::var("WEIR_TEST_KILLS").map_or(3, |kills| kills.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    (0..kills).map(|kill| Duration::from_micros(random.u64(..4_000 << (2 * (kill % 3))))).collect()
}
