//! Holds what a job gave against batch mode, and its rejects and counts against its data.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::data::{Data, Flaws};
use super::job::{Edit, Job};
use super::query::Query;
use super::run::{Runner, in_batch_mode, older_binary};

/// How many rows of a difference are shown.
const MAX_SHOWN_ROWS: usize = 8;

/// Why a job was not found to give the right answer.
pub enum Problem {
    /// Streaming refuses it, with a way out.
    Refused(String),
    /// Batch mode gives an error, so there is nothing to compare with.
    NoBatchAnswer(String),
    /// The older binary gets it wrong by itself, so it says nothing about an upgrade.
    WrongBefore,
    /// weir ended with an error.
    Failed { headline: String, errors: String, is_crash: bool },
    /// weir did something wrong. Shrinking keeps the `kind` the same.
    Fault { kind: String, detail: String },
}

impl Problem {
    pub fn fault(kind: &str, detail: impl Into<String>) -> Self {
        Self::Fault { kind: kind.into(), detail: detail.into() }
    }

    /// The kind and the detail of a problem that fails the test.
    pub fn as_failure(&self) -> Option<(&str, &str)> {
        match self {
            Self::Refused(_) | Self::NoBatchAnswer(_) | Self::WrongBefore => None,
            Self::Failed { headline, errors, .. } => Some((headline.as_str(), errors.as_str())),
            Self::Fault { kind, detail } => Some((kind.as_str(), detail.as_str())),
        }
    }
}

/// Rows in no order, each with the number of times that it is there.
#[derive(Default)]
pub struct Rows(BTreeMap<String, i64>);

impl Rows {
    /// The rows of a `query` among lines of JSON, with any changes applied.
    pub fn parse(text: &str, query: &Query) -> Result<Self, Problem> {
        let mut printed: BTreeMap<String, Vec<Value>> = BTreeMap::new();
        for line in text.lines() {
            let record: Value = serde_json::from_str(line).map_err(|_| Problem::fault("a line is not JSON", line))?;
            if record.get(&query.columns[0].sql).is_none() {
                continue;
            }
            let cells: Value = query.columns.iter().map(|column| record[&column.sql].clone()).collect();
            let copies = printed.entry(cells.to_string()).or_default();
            if record["_op"] != "delete" {
                copies.push(cells);
            } else if copies.pop().is_none() {
                return Err(Problem::fault("it deletes a row that it has not inserted", line));
            }
        }
        let mut rows = Self::default();
        for cells in printed.values().flatten() {
            let cells: Vec<String> = cells.as_array().unwrap().iter().map(plain).collect();
            *rows.0.entry(cells.join(", ")).or_default() += 1;
        }
        Ok(rows)
    }

    fn add(mut self, other: Self, times: i64) -> Self {
        for (row, count) in other.0 {
            *self.0.entry(row).or_default() += times * count;
        }
        self.0.retain(|_, count| *count != 0);
        self
    }

    fn must_equal(self, want: Self, kind: &str) -> Result<(), Problem> {
        let difference = self.add(want, -1).0;
        if difference.is_empty() {
            return Ok(());
        }
        let describe = |(row, count): (&String, &i64)| {
            format!("{} {}: {row}\n", count.abs(), if *count > 0 { "too many" } else { "missing" })
        };
        Err(Problem::fault(kind, difference.iter().take(MAX_SHOWN_ROWS).map(describe).collect::<String>()))
    }
}

/// A cell in one spelling. SQL leaves open which of 0.0 and -0.0 stands for both, and adding 0.0 makes them one.
fn plain(cell: &Value) -> String {
    cell.as_f64().map_or_else(|| cell.to_string(), |number| (number + 0.0).to_string())
}

/// What a job that gave the right answer has put to the test.
pub type Coverage = BTreeSet<&'static str>;

pub fn check(job: &Job) -> Result<Coverage, Problem> {
    let runs = job.runs.len();
    if older_binary().is_none() || runs == 1 {
        return check_runs(job, 0);
    }
    match check_runs(job, runs - 1) {
        Ok(mut coverage) => {
            coverage.insert("an upgrade");
            Ok(coverage)
        }
        Err(problem @ Problem::NoBatchAnswer(_)) => Err(problem),
        Err(_) if check_runs(job, usize::MAX).is_err() => Err(Problem::WrongBefore),
        Err(Problem::Refused(why)) => Err(Problem::fault("it refuses a job that the older binary runs", why)),
        Err(problem) => Err(problem),
    }
}

fn check_runs(job: &Job, older_runs: usize) -> Result<Coverage, Problem> {
    // First, so that a query that cannot be answered at all is not blamed on streaming.
    let mut wanted = Vec::new();
    for statement in &job.statements {
        wanted.push(in_batch_mode(statement, &job.data)?);
    }
    let mut coverage = Coverage::new();
    let mut runner = Runner::new(job);
    runner.older_runs = older_runs;
    let (last, earlier) = job.runs.split_last().unwrap();
    runner.run_all(earlier)?;
    match &job.edit {
        None => runner.run(last)?,
        Some(Edit::Table { rows, is_result_final }) => {
            coverage.insert("an edited table");
            wanted[0] = edit_table(&mut runner, rows, *is_result_final)?;
        }
        Some(Edit::Query(query)) => match edit_query(&mut runner, query)? {
            Some(rows) => {
                coverage.insert("an edited query that went on");
                wanted[0] = rows;
            }
            None => drop(coverage.insert("an edited query that was refused")),
        },
    }

    let accepted = check_rejects(&runner, &mut coverage)?;
    if job.flaws == Flaws::All {
        wanted[0] = in_batch_mode(&job.statements[0], &accepted)?;
    }
    let marks = [
        ("an answer with rows", !wanted[0].0.is_empty()),
        ("a restart", job.runs.len() > 1),
        ("a neighbour", job.statements.len() > 1),
    ];
    coverage.extend(marks.into_iter().filter(|(_, applies)| *applies).map(|(mark, _)| mark));
    let kinds = ["the answer differs from batch mode", "the neighbour's answer differs from batch mode"];
    for ((statement, want), kind) in runner.job.statements.iter().zip(wanted).zip(kinds) {
        runner.result(statement)?.must_equal(want, kind)?;
    }
    Ok(coverage)
}

/// Makes the last run with other rows in the table, and gives the answer that is then right.
fn edit_table(runner: &mut Runner, rows: &[String], is_result_final: bool) -> Result<Rows, Problem> {
    let job = runner.job.clone();
    let statement = &job.statements[0];
    let (before, mut after) = runner.split_data();
    after.table = rows.to_vec();
    runner.job.data.table = rows.to_vec();
    runner.run(job.runs.last().unwrap())?;
    if is_result_final {
        return Ok(in_batch_mode(statement, &before)?.add(in_batch_mode(statement, &after)?, 1));
    }
    in_batch_mode(statement, &runner.job.data)
}

/// Makes the last run with another query, and gives the answer that is then right. If weir refuses the edit, it is
/// undone for one more run, and the right answer is still that of the first query.
fn edit_query(runner: &mut Runner, query: &Query) -> Result<Option<Rows>, Problem> {
    let original = runner.job.clone();
    let mut edited = original.clone();
    edited.statements[0].query = query.clone();
    let (last, earlier) = original.runs.split_last().unwrap();
    let written = runner.sink_files();
    runner.job = edited.clone();
    let final_rows = runner.final_rows()?;
    match runner.run(last) {
        Ok(()) => {}
        Err(Problem::Refused(_) | Problem::Failed { is_crash: false, .. }) => {
            if runner.sink_files() != written {
                return Err(Problem::fault("it refused an edit, and yet wrote to a sink", ""));
            }
            runner.job = original.clone();
            let mut again = last.clone();
            again.pieces.clear();
            return runner.run(&again).map(|()| None);
        }
        Err(problem) => return Err(problem),
    }
    // The rows that were final stay, in place of those that the new query would have made final by then.
    let mut from_scratch = Runner::new(&edited);
    from_scratch.run_all(earlier)?;
    let whole = in_batch_mode(&edited.statements[0], &edited.data)?;
    Ok(Some(whole.add(from_scratch.final_rows()?, -1).add(final_rows, 1)))
}

/// Checks that every reject has a cause and is counted, and gives the rows that the first statement must have used.
fn check_rejects(runner: &Runner, coverage: &mut Coverage) -> Result<Data, Problem> {
    let job = &runner.job;
    let mut rejected = BTreeSet::new();
    for reject in runner.rejects() {
        let line = format!("{}\n", reject["raw"].as_str().unwrap_or_default());
        let row = job.data.streams.iter().flatten().find(|row| row.line == line);
        let is_late = reject["kind"] == "late";
        let has_cause = row.is_some_and(|row| {
            if is_late { row.is_behind } else { row.is_malformed || row.lacks_a_time || row.has_bad_note }
        });
        if !has_cause || job.flaws == Flaws::None {
            return Err(Problem::fault("it rejects a good row", reject.to_string()));
        }
        if !rejected.insert(line) {
            return Err(Problem::fault("it rejects a row twice", reject.to_string()));
        }
        coverage.insert(if is_late { "late rows" } else { "bad rows" });
    }
    for summary in &runner.summaries {
        let count = |key: &str| summary[key].as_u64().unwrap() as usize;
        let set_aside = count("rows_late") + count("rows_bad");
        let sent: usize = job.data.streams.iter().map(Vec::len).sum();
        // A job on sockets has one run, which reads all of both streams, and the table once for each use of it.
        let reads_table = job.statements.iter().any(|statement| statement.query.reads("p"));
        let has_read_all = count("rows_read") == sent || (reads_table && count("rows_read") > sent);
        let is_complete = !job.uses_sockets || (has_read_all && set_aside == rejected.len());
        if count("rows_read") != count("rows_accepted") + set_aside || !is_complete {
            return Err(Problem::fault("its counts do not add up", summary.to_string()));
        }
    }
    // A bad note keeps a row only from the neighbour, which reads that column.
    Ok(job.data.filtered(|_, row| row.has_bad_note || !rejected.contains(&row.line)))
}
