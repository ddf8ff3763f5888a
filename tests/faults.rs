//! The third promise: whichever step of a commit fails, and whatever was not synced is lost, the next run is right.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use fastrand::Rng;

use crate::support::{Folder, Process};

const STREAM: &str = "CREATE STREAM s (t BIGINT, k STRING, n INT, ts AS timestamp(t), WATERMARK FOR ts AS ts) WITH (location = 'in.csv');";

/// Each kind of sink, as columns and options, with a query. Between them the queries use every kind of operator.
const JOBS: &[(&str, &str)] = &[
    (
        "(w BIGINT, n BIGINT, k STRING) PARTITIONED BY (k) WITH (location = 'out/', format = 'parquet')",
        "SELECT bigint(window_end), sum(n), k FROM HOP(s, ts, INTERVAL '10' SECOND, INTERVAL '20' SECOND) GROUP BY 1, 3
         UNION ALL SELECT bigint(window_end), max(n), k FROM SESSION(s, ts, INTERVAL '5' SECOND) GROUP BY window_end, k",
    ),
    (
        "(t BIGINT, n BIGINT) WITH (location = 'out.csv')",
        "SELECT t, n - lag(n) OVER (PARTITION BY k ORDER BY ts) FROM s UNION ALL (SELECT t, n FROM s LIMIT 30)",
    ),
    (
        "(k BIGINT, n BIGINT) WITH (location = 'out/', format = 'json', compression = 'gzip')",
        "SELECT n % 2, count(*) FROM (SELECT k, count(DISTINCT n) n FROM s GROUP BY k ORDER BY n, k LIMIT 2) GROUP BY 1",
    ),
    (
        "(k STRING, n BIGINT, PRIMARY KEY (k)) WITH (location = 'sqlite://out.db', table = 'out')",
        "SELECT a.k, count(*) FROM s a JOIN s b ON a.n = b.n GROUP BY a.k",
    ),
    (
        "(w BIGINT, share DOUBLE) WITH (location = 'sqlite://out.db', table = 'out')",
        "SELECT bigint(window_start), n / sum(n) OVER (PARTITION BY window_start) FROM
         (SELECT window_start, k, sum(n + 1) n FROM TUMBLE(s, ts, INTERVAL '15' SECOND) GROUP BY 1, 2)",
    ),
    // The keys are so wide that every run of state has a file, and that they exceed the memory limit.
    (
        "(k BIGINT, n BIGINT) WITH (location = 'out/')",
        "SELECT crc32(wide), sum(n) FROM (SELECT repeat(concat(k, t % 4), 40000) wide, n FROM s) GROUP BY wide",
    ),
];

/// How many runs of state there are when a merge starts.
const MERGED_RUNS: usize = 4;

/// How often a job has run before the run that fails, and the ways in which that fails.
type Trial = (usize, &'static [&'static str]);

const ALL_WAYS: &[&str] = &["power cut", "kill", "full disk"];

/// A job that has run before has more to get wrong, and a first run has other things.
const TRIALS: &[Trial] = &[(1, ALL_WAYS), (0, &["power cut"])];

/// Puts at `path` what the disk has of the directory with this inode.
fn after_power_cut(disk: &Folder, inode: &str, path: &Path) {
    fs::create_dir_all(path).unwrap();
    for line in disk.read(inode).lines() {
        match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["d", inode, name] => after_power_cut(disk, inode, &path.join(name)),
            [_, inode, name] => fs::write(path.join(name), fs::read(disk.path(inode)).unwrap_or_default()).unwrap(),
            _ => panic!("{line}"),
        }
    }
}

/// `faults.c`, compiled.
struct Shim(Folder);

impl Shim {
    fn build() -> Self {
        let folder = Folder::new();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults.c");
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", source, "-ldl", "-o"]).arg(folder.path("faults.so"));
        assert!(compiler.status().unwrap().success());
        Self(folder)
    }

    /// Runs weir in `folder`, and fails one `step` in this `way`. Gives what is left, and whether the run failed.
    fn run(&self, folder: Folder, arguments: &[&str], step: usize, way: &str) -> (Folder, bool) {
        let disk = Folder::new();
        let mut command = folder.command(arguments);
        command.env("LD_PRELOAD", self.0.path("faults.so")).env("FAULT_DISK", disk.path(""));
        command.env("FAULT_AT", step.to_string()).env("FAULT_ERRNO", if way == "full disk" { "28" } else { "0" });
        let run = command.output().unwrap();
        let said = String::from_utf8_lossy(&run.stderr);
        assert!(run.status.code() != Some(1) || said.contains("cannot "), "step {step}: {said}");
        if way != "power cut" {
            return (folder, !run.status.success());
        }
        let left = Folder::new();
        after_power_cut(&disk, &folder.path("").metadata().unwrap().ino().to_string(), &left.path(""));
        (left, !run.status.success())
    }
}

fn fail_each_step(job: usize, trials: &[Trial], options: &[&str]) {
    let (table, query) = JOBS[job];
    let mut rng = Rng::with_seed(job as u64);
    let shim = Shim::build();
    let row = |t: u32| {
        format!(
            "{},{},{}\n",
            3 * t,
            ["ash", "elm"][rng.usize(..2)],
            if t % 7 == 3 { "x".into() } else { rng.u8(..6).to_string() }
        )
    };
    let text: String = (0..24).map(row).collect();
    // The cuts fall inside lines.
    let pieces = [&text[..text.len() / 3], &text[text.len() / 3..2 * text.len() / 3], &text[2 * text.len() / 3..]];
    let sql = format!("{STREAM} CREATE TABLE out {table}; INSERT INTO out {query}; SELECT * FROM out");
    let arguments = [&["run", "-e", &sql, "--drain", "--rejects", "rejects"], options].concat();
    let outcome = |folder: &Folder, job: Process| (job.exits(0).rows(), folder.read("rejects"));
    let batch = Folder::new();
    let want = outcome(&batch, batch.write("in.csv", &text).job(&sql, &["--batch", "--rejects", "rejects"]));
    assert!(!want.0.is_empty() && !want.1.is_empty());

    for &(runs_before, ways) in trials {
        let before = Folder::new();
        for run in 1..=runs_before {
            before.write("in.csv", &pieces[0][..pieces[0].len() * run / runs_before]);
            before.start(&arguments).exits(0);
        }
        if runs_before == 0 {
            before.write("in.csv", pieces[0]);
        }
        if runs_before == MERGED_RUNS {
            assert_eq!(before.path(".weir/out/state").read_dir().unwrap().count(), MERGED_RUNS);
        }
        before.append("in.csv", pieces[1]);
        for step in 1.. {
            let mut has_failed = false;
            for &way in ways {
                let (folder, was_stopped) = shim.run(before.copy(), &arguments, step, way);
                has_failed |= was_stopped;
                folder.append("in.csv", pieces[2]);
                assert_eq!(
                    outcome(&folder, folder.start(&arguments)),
                    want,
                    "{way} at step {step} after {runs_before} runs"
                );
            }
            if !has_failed {
                assert!(step > 5, "only {step} steps were seen");
                break;
            }
        }
    }
}

#[test]
fn partitioned_parquet() {
    fail_each_step(0, TRIALS, &[]);
}

#[test]
fn one_text_file() {
    fail_each_step(1, TRIALS, &[]);
}

#[test]
fn a_replaced_part() {
    fail_each_step(2, TRIALS, &[]);
}

#[test]
fn sqlite_by_key() {
    fail_each_step(3, TRIALS, &[]);
}

#[test]
fn sqlite_with_no_key() {
    fail_each_step(4, TRIALS, &[]);
}

#[test]
fn state_that_spills_and_merges() {
    fail_each_step(5, &[(MERGED_RUNS, ALL_WAYS)], &["--memory-limit", "500KB"]);
}

/// The steps take turns among the ways to fail, since this job has many.
#[test]
fn a_migration_from_format_1() {
    let shim = Shim::build();
    let before = Folder::stored("format-1");
    before.append("in.csv", &before.read("more.csv"));
    let arguments = ["run", "tables.sql", "job.sql", "--drain", "--state", "state"];
    let everything = ["windows", "changing", "totals", "piped"].map(|table| format!("SELECT * FROM {table}"));
    let outcome = |folder: Folder| {
        folder.start(&[&arguments[..], &["-e", &everything.join(" UNION ALL ")]].concat()).exits(0).rows()
    };
    let want = outcome(before.copy());
    for (step, way) in (1..).zip(ALL_WAYS.iter().cycle()) {
        let (folder, has_failed) = shim.run(before.copy(), &arguments, step, way);
        assert_eq!(outcome(folder), want, "{way} at step {step}");
        if !has_failed && *way != "full disk" {
            assert!(step > 10, "only {step} steps were seen");
            break;
        }
    }
}
