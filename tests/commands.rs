//! The commands, their output formats, and the ready jobs.

use std::fs;
use std::path::Path;

use crate::support::{Folder, Process};

fn project(path: &str) -> String {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path).to_string_lossy().into_owned()
}

#[test]
fn a_mistake_deep_in_nested_calls_is_found_at_once() {
    let sql = format!("SELECT {}x,", "CAST(".repeat(60));
    Folder::new().job(&sql, &[]).fails_with(&["expected AS"]);
}

#[test]
fn each_format_keeps_text_as_text() {
    let sql = r#"SELECT 'a,"b"\n\u001b[2J' AS Odd, '' e, NULL n, 1.50 d, double('NaN') f, TIMESTAMP '2025-05-01 08:00:00.25' t"#;
    let printed = |format| Folder::new().job(sql, &["--format", format]).exits(0).stdout();
    assert_eq!(printed("csv"), "Odd,e,n,d,f,t\n\"a,\"\"b\"\"\n\x1b[2J\",\"\",,1.50,NaN,2025-05-01T08:00:00.250Z\n");
    assert!(printed("tsv").starts_with("Odd\te\tn\td\tf\tt\n"));
    assert_eq!(
        printed("jsonl").trim(),
        r#"{"Odd":"a,\"b\"\n\u001b[2J","e":"","n":null,"d":1.50,"f":"NaN","t":"2025-05-01T08:00:00.250Z"}"#
    );
    assert!(
        printed("table").contains(r#"a,"b"\n\u{1b}[2J     NULL  1.50  NaN  2025-05-01T08:00:00.250Z"#),
        "{}",
        printed("table")
    );
}

#[test]
fn an_error_points_at_its_place_in_the_file() {
    let folder = Folder::new();
    let cases = [
        ("SELECT ${n},\n  nmae FROM t", ["job.sql:3:3", "did you mean `name`"]),
        ("SELECT uper(name) FROM t", ["job.sql:2:8", "did you mean `upper`"]),
        ("SELECT name FROM t WHERE )", ["job.sql:2:26", "expected"]),
        ("CREATE TABLE u (n INT) WITH (location = 'x', delimeter = ';')", ["job.sql:2:46", "did you mean `delimiter`"]),
        ("SELECT \"name\" FROM t", ["`name` for the column", "'name' for the string"]),
        ("SELECT ${missing} -- ${other}", ["job.sql:2:8", "--set missing="]),
    ];
    for (sql, words) in cases {
        folder.write("job.sql", format!("CREATE TABLE t (name STRING);\n{sql}"));
        folder.start(&["run", "job.sql", "--set", "n=1 +\n 1"]).fails_with(&words);
    }
    folder.start(&["run", "--drain", "--batch"]).exits(2);
}

#[test]
fn with_no_job_statements_come_from_standard_input() {
    let folder = Folder::new();
    let mut command = folder.write("in", "SELECT 1 + 1;").command(&["run"]);
    command.stdin(fs::File::open(folder.path("in")).unwrap());
    assert_eq!(Process::start(command).exits(0).rows(), ["2"]);
    assert!(folder.start(&["completions", "bash"]).exits(0).stdout().contains("--memory-limit"));
}

#[test]
fn the_demos_need_nothing() {
    for (kind, word) in [("taxi", "VTS"), ("sensors", "humidity")] {
        let folder = Folder::new();
        let demo = folder.start(&["demo", kind, "--rate", "5000"]);
        crate::support::eventually(|| demo.stdout().contains(word).then_some(()), || demo.stderr());
    }
}

#[test]
fn bench_checks_and_reports_a_job_of_the_users() {
    let arguments =
        ["bench", &project("configs/sensors.sql"), "--input", &project("configs/samples/sensors.csv"), "--json"];
    let report: serde_json::Value = serde_json::from_str(&Folder::new().start(&arguments).exits(0).stdout()).unwrap();
    assert_eq!((&report[0]["rows"], &report[0]["checked"]), (&1200.into(), &"batch mode".into()));
    assert!(
        report[0]["socket"]["rows_per_second"].as_f64() > Some(0.0)
            && report[0]["latency"]["ms"]["p99"].as_f64() > Some(0.0)
    );
}

/// Each job runs twice, as people will, and prints what `tests/expected/` has.
#[test]
fn the_ready_jobs_run_on_their_samples() {
    for job in glob::glob(&project("configs/*.sql")).unwrap().map(Result::unwrap) {
        let folder = Folder::new();
        let name = job.file_stem().unwrap().to_str().unwrap();
        std::os::unix::fs::symlink(project("configs"), folder.path("configs")).unwrap();
        // The jobs on a feed get its rows from the file that `weir replay` would play.
        let sample = format!("configs/samples/{}.csv", if name == "taxi" { name } else { "sensors" });
        let sql = fs::read_to_string(&job).unwrap().replace("tcp://127.0.0.1:7777", &sample);
        for _ in 0..2 {
            let printed =
                folder.write("job.sql", &sql).start(&["run", "job.sql", "--drain", "--threads", "1"]).exits(0).stdout();
            let timeless =
                |line: &str| if name == "taxi" { line.split_once(',').unwrap().1.to_owned() } else { line.to_owned() };
            let mut lines: Vec<_> = printed.lines().map(|line| timeless(line) + "\n").collect();
            lines.sort();
            let expected = project(&format!("tests/expected/{name}.txt"));
            if std::env::var_os("WEIR_TEST_UPDATE").is_some() {
                fs::write(&expected, lines.concat()).unwrap();
            }
            assert_eq!(lines.concat(), fs::read_to_string(expected).unwrap(), "{name}");
        }
    }
}

#[test]
fn the_reference_lists_every_function() {
    let reference = fs::read_to_string(project("docs/functions.md")).unwrap();
    let functions = Folder::new().job("SHOW FUNCTIONS", &[]).exits(0).rows();
    let missing: Vec<_> =
        functions.iter().filter(|name| !reference.to_lowercase().contains(&format!("`{name}"))).collect();
    assert!(functions.len() > 200 && missing.is_empty(), "{missing:?}");
}
