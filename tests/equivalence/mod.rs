//! The first promise: a query gives one answer, streamed in any pieces or in batch mode.
//!
//! A seed decides some `data`, a nested `query` and a `job`: the cuts, restarts, neighbours and edits with which the
//! query is streamed. The job is `run` on the binary, and `compare` holds it against batch mode. Batch mode in turn
//! is held against DuckDB, by `scripts/duckdb_check.py`, on the queries of `export`.

mod aggregate;
mod choices;
mod compare;
mod data;
mod export;
mod expression;
mod job;
mod over;
mod query;
mod run;
mod shrink;
mod source;
mod sql;
mod templates;

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::sync::Mutex;

use choices::Recipe;
use compare::{Coverage, Problem};
use job::Job;
#[cfg(feature = "cluster")]
pub use templates::assert_equal_in_batch;

const DEFAULT_SEEDS: Range<u64> = 0..100;

/// The most jobs in a hundred that may be refused, or have no answer in batch mode.
const MAX_UNCHECKED_PERCENT: usize = 5;

/// `WEIR_TEST_SEEDS` is one seed, or a range such as `0..3000`.
fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("WEIR_TEST_SEEDS") else { return DEFAULT_SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("WEIR_TEST_SEEDS is a number, or a range such as 0..3000");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

/// Checks the job of each seed, on all cores.
fn check_all(seeds: Range<u64>) -> BTreeMap<u64, Result<Coverage, Problem>> {
    let seeds = Mutex::new(seeds);
    let next_seed = || seeds.lock().unwrap().next();
    let outcomes = Mutex::new(BTreeMap::new());
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    let outcome = compare::check(&Job::generate(&Recipe::new(seed)));
                    outcomes.lock().unwrap().insert(seed, outcome);
                }
            });
        }
    });
    outcomes.into_inner().unwrap()
}

/// Says how many jobs came to each end, and for those that were not right, which.
fn report(outcomes: &BTreeMap<u64, Result<Coverage, Problem>>) -> String {
    let mut covered: BTreeMap<&str, usize> = BTreeMap::new();
    let mut problems: BTreeMap<String, Vec<u64>> = BTreeMap::new();
    for (seed, outcome) in outcomes {
        let label = match outcome {
            Ok(coverage) => {
                for mark in coverage {
                    *covered.entry(*mark).or_default() += 1;
                }
                continue;
            }
            Err(Problem::Refused(why)) => format!("refused, {why}"),
            Err(Problem::WrongBefore) => "wrong on the older binary alone too".into(),
            Err(Problem::NoBatchAnswer(why)) => format!("no answer in batch mode, {why}"),
            Err(Problem::Failed { headline: kind, .. } | Problem::Fault { kind, .. }) => format!("FAILED, {kind}"),
        };
        problems.entry(label).or_default().push(*seed);
    }
    let right = outcomes.values().filter(|outcome| outcome.is_ok()).count();
    let mut text = format!("{right} of {} jobs gave the answer of batch mode\n", outcomes.len());
    for (mark, count) in covered {
        text += &format!("{count:6} of them with {mark}\n");
    }
    for (label, seeds) in problems {
        let percent = 100.0 * seeds.len() as f64 / outcomes.len() as f64;
        text += &format!("{:6} ({percent:.1}%) {label}: seeds {:?}\n", seeds.len(), &seeds[..seeds.len().min(20)]);
    }
    text
}

#[test]
fn generated_jobs_equal_batch() {
    let outcomes = check_all(seeds());
    println!("{}", report(&outcomes));
    let problems: Vec<_> =
        outcomes.iter().filter_map(|(seed, outcome)| Some((*seed, outcome.as_ref().err()?))).collect();
    for (seed, problem) in &problems {
        if let Some((kind, detail)) = problem.as_failure() {
            panic!("{}", shrink::reproduction(*seed, kind, detail));
        }
    }
    let unchecked = problems.iter().filter(|(_, problem)| !matches!(problem, Problem::WrongBefore)).count();
    assert!(100 * unchecked <= MAX_UNCHECKED_PERCENT * outcomes.len(), "{unchecked} jobs could not be checked");
}

/// Answers a list of recipes on standard input with their cases, as one line of JSON.
#[test]
#[ignore = "needs scripts/duckdb_check.py"]
fn export_queries() {
    let recipes: Vec<Recipe> = serde_json::from_reader(std::io::stdin()).expect("a list of recipes on standard input");
    let cases: Vec<_> = recipes.iter().map(export::case).collect();
    // Straight to standard output, which the harness does not hide.
    writeln!(std::io::stdout(), "\n{}", serde_json::to_string(&cases).unwrap()).unwrap();
}
