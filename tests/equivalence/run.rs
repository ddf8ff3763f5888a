//! Runs a job on the binary, as a user would, and gathers what it gives.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;

use super::compare::{Problem, Rows};
use super::data::{Data, STREAMS};
use super::job::{Ending, Job, Piece, Run, Statement, WHOLE, file_locations};
use super::sql::{Dialect, spell};
use crate::support::{Folder, Process};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Prints the id of each row. Once that is seen, the row's micro-batch is over, and the next piece starts another.
const ECHOES: &str = "SELECT id AS echo_a FROM a;\nSELECT id AS echo_b FROM b;\n";

/// An older release, which makes all runs of a job but the last if `WEIR_TEST_OLDER` names it.
pub fn older_binary() -> Option<PathBuf> {
    std::env::var_os("WEIR_TEST_OLDER").map(PathBuf::from)
}

/// A job under way, in a folder of its own.
pub struct Runner {
    pub job: Job,
    folder: Folder,
    /// How many bytes of each stream have been delivered.
    sent: [usize; 2],
    printed: String,
    /// The summary of each run that has written one.
    pub summaries: Vec<Value>,
    /// How many of the next runs the [`older_binary`] makes.
    pub older_runs: usize,
}

impl Runner {
    pub fn new(job: &Job) -> Self {
        let folder = Folder::new();
        folder.write("a.csv", "").write("b.csv", "");
        Self { job: job.clone(), folder, sent: [0; 2], printed: String::new(), summaries: Vec::new(), older_runs: 0 }
    }

    pub fn run_all(&mut self, runs: &[Run]) -> Result<(), Problem> {
        runs.iter().try_for_each(|run| self.run(run))
    }

    pub fn run(&mut self, run: &Run) -> Result<(), Problem> {
        self.folder.write("p.csv", self.job.data.table.concat()).write("summary.json", "");
        let mut process = if self.job.uses_sockets { self.feed_sockets(run)? } else { self.feed_files(run)? };
        self.older_runs = self.older_runs.saturating_sub(1);
        match run.ending {
            Ending::Drain => {}
            Ending::Stop => process = process.signal(Signal::SIGTERM),
            Ending::Kill => process = process.signal(Signal::SIGKILL),
        }
        let code = exit_code(&mut process)?;
        let summary = self.folder.json("summary.json").pop();
        // A run fails by design if it rejects all that it reads, and a signal may come before weir listens for one.
        let rejected_all = summary.as_ref().is_some_and(|it| it["rows_read"] != 0 && it["rows_accepted"] == 0);
        let was_cut_short = run.ending != Ending::Drain && matches!(code, None | Some(143));
        if code != Some(0) && !rejected_all && !was_cut_short {
            return Err(self.failure(&process));
        }
        self.summaries.extend(summary);
        self.printed += &process.stdout();
        Ok(())
    }

    fn start(&self, run: &Run, script: &str) -> Process {
        let threads = run.threads.to_string();
        let mut arguments = vec!["run", "job.sql", "--format", "jsonl", "--threads", threads.as_str()];
        arguments.extend(["--rejects", "rejects.jsonl", "--summary", "summary.json"]);
        if run.ending == Ending::Drain {
            arguments.push("--drain");
        }
        if !self.job.uses_sockets {
            arguments.extend(["--state", "state"]);
        }
        self.folder.write("job.sql", script);
        match older_binary() {
            Some(older) if self.older_runs > 0 => {
                let mut command = Command::new(older);
                command.args(&arguments).current_dir(self.folder.path("")).stdin(Stdio::null());
                Process::start(command)
            }
            _ => self.folder.start(&arguments),
        }
    }

    fn feed_files(&mut self, run: &Run) -> Result<Process, Problem> {
        let locations = file_locations();
        let script = self.job.script(&locations);
        let mut files = locations.map(|name| File::options().append(true).open(self.folder.path(&name)).unwrap());
        if run.ending == Ending::Drain {
            for piece in &run.pieces {
                self.send(*piece, &mut files[piece.stream]);
            }
            return Ok(self.start(run, &script));
        }
        let mut process = self.start(run, &(script + ECHOES));
        for piece in &run.pieces {
            self.send_and_await(*piece, &mut files[piece.stream], &mut process)?;
        }
        Ok(process)
    }

    fn feed_sockets(&mut self, run: &Run) -> Result<Process, Problem> {
        let listeners = STREAMS.map(|_| TcpListener::bind("127.0.0.1:0").unwrap());
        let locations = listeners.each_ref().map(|listener| format!("tcp://{}", listener.local_addr().unwrap()));
        let mut process = self.start(run, &(self.job.script(&locations) + ECHOES));
        let mut peers = Vec::new();
        for listener in &listeners {
            listener.set_nonblocking(true).unwrap();
            let (peer, _) = self.await_while_running(&mut process, |_| listener.accept().ok())?;
            peer.set_nonblocking(false).unwrap();
            peer.set_nodelay(true).unwrap();
            peers.push(peer);
        }
        for piece in &run.pieces {
            self.send_and_await(*piece, &mut peers[piece.stream], &mut process)?;
        }
        Ok(process)
    }

    /// Delivers a piece, and gives the id of the last row that it completes and that is sure to be echoed.
    fn send(&mut self, piece: Piece, target: &mut impl Write) -> Option<usize> {
        let text = self.job.data.stream_text(piece.stream);
        let start = self.sent[piece.stream];
        let mut end = text.len() * piece.end / WHOLE;
        let mut echoed = None;
        let mut row_end = 0;
        for row in &self.job.data.streams[piece.stream] {
            if row_end + row.line.len() > end {
                break;
            }
            row_end += row.line.len();
            if row_end > start && !row.is_malformed && !row.lacks_a_time && !row.has_bad_note {
                echoed = Some(row.id);
            }
        }
        // Each row must come wholly before an edit, or wholly after it.
        if self.job.edit.is_some() {
            end = row_end;
        }
        // If weir has closed the socket, its exit code and its error will say why.
        let _ = target.write_all(&text.as_bytes()[start..end]);
        self.sent[piece.stream] = end;
        echoed
    }

    fn send_and_await(&mut self, piece: Piece, target: &mut impl Write, process: &mut Process) -> Result<(), Problem> {
        let Some(id) = self.send(piece, target) else { return Ok(()) };
        let echo = format!("{{\"echo_{}\":{id}}}", STREAMS[piece.stream]);
        self.await_while_running(process, |process| process.stdout().contains(&echo).then_some(()))
    }

    fn await_while_running<T>(
        &self,
        process: &mut Process,
        check: impl Fn(&Process) -> Option<T>,
    ) -> Result<T, Problem> {
        let found = poll(|| match check(process) {
            Some(found) => Some(Some(found)),
            None => process.child.try_wait().unwrap().map(|_| None),
        });
        found.ok_or_else(|| Problem::fault("it hangs", process.stderr()))?.ok_or_else(|| self.failure(process))
    }

    /// Tells a refusal, which `weir check` makes too and which names a way out, from a fault.
    fn failure(&self, process: &Process) -> Problem {
        let errors = process.stderr();
        let mut arguments = vec!["check", "job.sql"];
        if self.job.uses_sockets {
            arguments.push("--drain");
        }
        let is_refused = exit_code(&mut self.folder.start(&arguments)).is_ok_and(|code| code == Some(1));
        if is_refused && errors.contains("help:") && !is_crash(&errors) {
            return Problem::Refused(headline(&errors));
        }
        Problem::Failed { headline: headline(&errors), is_crash: is_crash(&errors), errors }
    }

    /// The data that has been delivered so far, and the rest.
    pub fn split_data(&self) -> (Data, Data) {
        let delivered = [0, 1].map(|stream| self.job.data.stream_text(stream)[..self.sent[stream]].to_owned());
        let before = self
            .job
            .data
            .filtered(|stream, row| format!("\n{}", delivered[stream]).contains(&format!("\n{}", row.line)));
        let after = self.job.data.filtered(|stream, row| before.streams[stream].iter().all(|old| old.id != row.id));
        (before, after)
    }

    pub fn rejects(&self) -> Vec<Value> {
        self.folder.json("rejects.jsonl")
    }

    /// The content of each data file in the sinks.
    pub fn sink_files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let paths = glob::glob(&self.folder.path("out_*/weir-*").to_string_lossy()).unwrap().map(Result::unwrap);
        paths.map(|path| (path.clone(), std::fs::read(path).unwrap())).collect()
    }

    /// The rows in the first statement's sink of JSON that no later run may replace.
    pub fn final_rows(&self) -> Result<Rows, Problem> {
        let statement = &self.job.statements[0];
        let mut text = String::new();
        for (path, content) in self.sink_files() {
            let name = path.file_name().unwrap().to_string_lossy();
            if path.starts_with(self.folder.path(&statement.directory())) && !name.contains("-open") {
                text += &String::from_utf8_lossy(&content);
            }
        }
        Rows::parse(&text, &statement.query)
    }

    /// What a statement has printed or written.
    pub fn result(&self, statement: &Statement) -> Result<Rows, Problem> {
        let Some(format) = statement.sink else { return Rows::parse(&self.printed, &statement.query) };
        let directory = statement.directory();
        let sql =
            format!("SET TIME ZONE '{}'; {} SELECT * FROM {directory}", statement.zone, statement.declare_sink(format));
        answer(&self.folder, &sql, statement)
    }
}

/// What batch mode gives for a statement's query.
pub fn in_batch_mode(statement: &Statement, data: &Data) -> Result<Rows, Problem> {
    let folder = Folder::new();
    for (name, text) in data.files() {
        folder.write(name, text);
    }
    let streams = data.declare_streams(&file_locations());
    let sql = format!("{streams}SET TIME ZONE '{}';\n{}{}", statement.zone, statement.query.views, statement.query.sql);
    match answer(&folder, &sql, statement) {
        Err(Problem::Failed { headline, is_crash: false, .. }) => Err(Problem::NoBatchAnswer(headline)),
        other => other,
    }
}

fn answer(folder: &Folder, sql: &str, statement: &Statement) -> Result<Rows, Problem> {
    let mut process = folder.job(&spell(sql, Dialect::Weir), &["--batch", "--format", "jsonl"]);
    if exit_code(&mut process)? != Some(0) {
        let errors = process.stderr();
        return Err(Problem::Failed { headline: headline(&errors), is_crash: is_crash(&errors), errors });
    }
    Rows::parse(&process.stdout(), &statement.query)
}

/// Waits until `check` gives something. Unlike `support::eventually`, it leaves the caller to report a time-out.
fn poll<T>(mut check: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + TIMEOUT;
    while Instant::now() < deadline {
        if let Some(found) = check() {
            return Some(found);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    None
}

fn exit_code(process: &mut Process) -> Result<Option<i32>, Problem> {
    let status = poll(|| process.child.try_wait().unwrap());
    status.map(|status| status.code()).ok_or_else(|| Problem::fault("it hangs", process.stderr()))
}

fn is_crash(errors: &str) -> bool {
    let errors = errors.to_lowercase();
    !errors.contains("error:") || errors.contains("panicked") || errors.contains("internal error")
}

/// The start of an error, by which those of one kind are counted together.
fn headline(errors: &str) -> String {
    let line = errors.lines().find(|line| line.starts_with("error:") || line.contains("panicked"));
    line.unwrap_or("no error").chars().filter(|character| !character.is_ascii_digit()).take(60).collect()
}
