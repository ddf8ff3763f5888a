//! Directories as other engines lay them out, and what a job's own directory must survive.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::support::*;

/// The paths of all the files below `directory`, hidden or not.
fn files(folder: &Folder, directory: &str) -> Vec<String> {
    let root = folder.path(directory);
    let all = glob::glob(&root.join("**/*").to_string_lossy()).unwrap().flatten().filter(|path| path.is_file());
    all.map(|path| path.strip_prefix(&root).unwrap().display().to_string()).collect()
}

#[track_caller]
fn rows(folder: &Folder, sql: &str) -> Vec<String> {
    folder.job(sql, &[]).exits(0).rows()
}

#[test]
fn lake_tables_are_refused_by_name() {
    let folder = Folder::new();
    for (log, name) in
        [("_delta_log/0.json", "Delta"), ("metadata/00-a.metadata.json", "Iceberg"), (".hoodie/a", "Hudi")]
    {
        folder.write(&format!("{name}/t/{log}"), "{}").write(&format!("{name}/t/data/k=1/a.csv"), "n\n1\n");
        for location in ["", "t", "t/data/k=1/", "t/data/*/*.csv", "*/data/k=1/*.csv"] {
            folder.job(&format!("SELECT * FROM '{name}/{location}'"), &[]).fails_with(&[name, "table, which"]);
        }
        let stream = format!("CREATE STREAM s (n INT) WITH (location = '{name}/t/data/k=1/a.csv');");
        for (location, mode) in [("t/", "--batch"), ("t/data/k=2/", "--batch"), ("t/data/k=2/", "--drain")] {
            let table = format!("CREATE TABLE o (n INT) WITH (location = '{name}/{location}', format = 'csv');");
            let sql = format!("{stream} {table} INSERT INTO o SELECT n FROM s");
            folder.job(&sql, &[mode]).fails_with(&[name, "cannot write"]);
        }
        assert_eq!(files(&folder, name).len(), 2);
        assert_eq!(rows(&folder, &format!("SELECT n FROM '{name}/t/data/k=1/a.csv'")), ["1"]);
    }
}

#[test]
fn only_what_a_spark_stream_committed_is_read() {
    let folder = Folder::new();
    let entry = |name: &str| format!("\n{{\"path\":\"file:///elsewhere/{name}.csv\",\"action\":\"add\"}}");
    folder.write("t/_spark_metadata/8", format!("v1{}", entry("dropped")));
    folder.write("t/_spark_metadata/9.compact", format!("v1{}", entry("a%201")));
    folder.write("t/_spark_metadata/10", format!("v1{}", entry("b")));
    for (n, name) in ["a 1", "b", "dropped", "failed"].iter().enumerate() {
        folder.write(&format!("t/{name}.csv"), format!("n\n{n}\n"));
    }
    assert_eq!(rows(&folder, "SELECT n FROM 't'"), ["0", "1"]);
    let stream = "CREATE STREAM s (n INT) WITH (location = './t/*.csv'); SELECT n FROM s";
    assert_eq!(folder.job(stream, &["--drain"]).exits(0).rows(), ["0", "1"]);
    folder.job("CREATE TABLE t WITH (location = 't/'); INSERT INTO t VALUES (5)", &[]).fails_with(&["Spark"]);
}

#[test]
fn partitions_of_fractions_are_numbers_unless_digits_would_be_lost() {
    let folder = Folder::new();
    for directory in ["rates/k=9.5", "rates/k=10.0", "versions/k=1.1", "versions/k=1.10"] {
        folder.write(&format!("{directory}/a.csv"), "n\n1\n");
    }
    assert_eq!(rows(&folder, "SELECT max(k) FROM 'rates/'"), ["10.0"]);
    assert_eq!(rows(&folder, "SELECT k FROM 'versions/'"), ["1.1", "1.10"]);
}

#[test]
fn a_partition_is_never_hidden_by_its_name() {
    let folder = Folder::new();
    for name in ["_k=a.tmp/1.csv", "_k=b.part/2.csv", "_k=c/3.csv.tmp", "_k=c/_4=4.csv", "_temporary/_k=d/5.csv"] {
        folder.write(&format!("t/{name}"), "n\n1\n");
    }
    for location in ["t/", "t/*", "t/*/*"] {
        assert_eq!(rows(&folder, &format!("SELECT _k FROM '{location}'")), ["a.tmp", "b.part"]);
    }
}

#[test]
fn an_overwrite_finds_a_partition_by_its_value() {
    let cases = [
        ("INT", "5", "K=05"),
        ("DECIMAL(4, 2)", "1.5", "k=1.5"),
        ("TIMESTAMP", "TIMESTAMP '2030-07-01 06:00:00Z'", "k=2030-07-01T08%3A00%3A00+02%3A00"),
        ("STRING", "''", "k="),
        ("STRING", "'a.tmp'", "k=a.tmp"),
    ];
    for (kind, value, directory) in cases {
        for insert in [format!("PARTITION (k = {value}) VALUES (2)"), format!("VALUES (2, {value})")] {
            let folder = Folder::new();
            let sql = format!(
                "SET TIME ZONE 'Asia/Tokyo'; CREATE TABLE t (n INT) PARTITIONED BY (k {kind}) WITH (location = 't/');
                 INSERT OVERWRITE t {insert}; SELECT n FROM t"
            );
            let foreign = format!("t/{directory}/theirs.csv");
            folder.write(&foreign, "n\n1\n").job(&sql, &[]).fails_with(&["theirs.csv", "did not write"]);
            fs::rename(folder.path(&foreign), folder.path(&format!("t/{directory}/weir-{:022}-0.csv", 1))).unwrap();
            assert_eq!(rows(&folder, &sql), ["2"], "{directory}");
        }
    }
}

#[test]
fn partitions_are_named_as_spark_can_read_them() {
    let folder = Folder::new();
    let sql = "SET TIME ZONE 'Asia/Tokyo';
        CREATE TABLE t (n INT) PARTITIONED BY (k STRING, at TIMESTAMP) WITH (location = 't/');
        INSERT INTO t SELECT n, k, TIMESTAMP '2030-07-01 09:00:00'
        FROM VALUES (1, ''), (2, NULL), (3, '__HIVE_DEFAULT_PARTITION__'), (4, concat('../', char(0))) AS v(n, k);
        SELECT n, length(k), hour(at) FROM t";
    assert_eq!(rows(&folder, sql), ["1,,9", "2,,9", "3,26,9", "4,4,9"]);
    assert!(files(&folder, "t").iter().all(|name| !name.contains("=/") && name.contains("T00%3A00")));
}

const STREAM: &str = "CREATE STREAM s (n INT, k STRING) WITH (location = 'in.csv', header = false);";

#[test]
fn a_row_that_the_files_cannot_hold_is_a_reject() {
    let partitioned = "(n BIGINT) PARTITIONED BY (k STRING) WITH (location = 'o/', format = 'parquet')";
    let cases = [
        (partitioned, "SELECT n, k FROM s", "x".repeat(254)),
        (partitioned, "SELECT sum(n), k FROM s GROUP BY k", "/".repeat(90)),
        ("(n INT, k STRING) WITH (location = 'o/', format = 'hive', delimiter = '|')", "SELECT * FROM s", "a|b".into()),
    ];
    for (table, query, value) in cases {
        let folder = Folder::new();
        let sql = format!("{STREAM} CREATE TABLE o {table}; INSERT INTO o {query}; SELECT n FROM o");
        let run = || folder.job(&sql, &["--drain", "--rejects", "rejects"]).exits(0).rows();
        folder.write("in.csv", format!("1,oak\n2,{value}\n3,{}\n", "é".repeat(126)));
        assert_eq!(run(), ["1", "3"]);
        folder.append("in.csv", "4,yew\n");
        assert_eq!(run(), ["1", "3", "4"]);
        let rejects = folder.json("rejects");
        assert!(rejects.len() == 1 && rejects[0]["raw"].as_str().unwrap().contains(&value), "{rejects:?}");

        folder.job(&sql.replace("'o/'", "'batch/'"), &["--batch"]).fails_with(&["`k`"]);
        assert!(files(&folder, "batch").is_empty());
    }
}

#[test]
fn a_stored_commit_with_too_long_a_name_is_got_past() {
    let folder = Folder::new();
    let name = |value: &str, number| format!("k={value}/weir-{:022}-{number}.csv", 1);
    let renames = [["_weir-staging-x/0".into(), name(&"x".repeat(300), 0)], ["_weir-staging-x/1".into(), name("a", 1)]];
    folder.write("t/_weir-commit.json", serde_json::json!({ "renames": renames, "removals": [] }).to_string());
    folder.write("t/_weir-staging-x/0", "n\n1\n").write("t/_weir-staging-x/1", "n\n2\n");
    let job = folder.job("SELECT * FROM 't/'", &[]).exits(0);
    assert!(job.rows() == ["2,a"] && job.stderr().contains("_weir-unplaced"), "{}", job.stderr());
    assert_eq!(rows(&folder, "SELECT n FROM 't/_weir-unplaced/'"), ["1"]);
}

#[test]
fn a_job_stops_when_its_files_are_lost() {
    type Loss = fn(&Folder);
    let losses: [(&str, Loss); 4] = [
        ("o/", |folder| fs::remove_dir_all(folder.path("o")).unwrap()),
        ("o/", |folder| {
            let data = files(folder, "o").into_iter().filter(|name| name.ends_with(".csv"));
            data.for_each(|name| fs::remove_file(folder.path("o").join(name)).unwrap());
        }),
        ("o/", |folder| {
            fs::remove_dir_all(folder.path("o")).unwrap();
            fs::rename(folder.path("backup"), folder.path("o")).unwrap();
        }),
        ("o/a.csv", |folder| fs::remove_file(folder.path("o/a.csv")).unwrap()),
    ];
    for (location, lose) in losses {
        let folder = Folder::new();
        let sql = format!("{STREAM} CREATE TABLE o WITH (location = '{location}', format = 'csv') AS SELECT * FROM s");
        folder.write("in.csv", "1,oak\n").job(&sql, &["--drain"]).exits(0);
        for name in files(&folder, "o") {
            folder.write(&format!("backup/{name}"), folder.read(&format!("o/{name}")));
        }
        folder.append("in.csv", "2,elm\n");
        let running = folder.job(&sql, &[]);
        let has_row = || {
            files(&folder, "o")
                .iter()
                .any(|name| name.ends_with(".csv") && folder.read(&format!("o/{name}")).contains("elm"))
        };
        eventually(|| has_row().then_some(()), || running.stderr());
        // A commit holds this until its mark is written.
        let lock = fs::File::open(folder.path("o")).unwrap();
        lock.lock().unwrap();
        lose(&folder);
        drop(lock);

        let left = files(&folder, "o");
        folder.append("in.csv", "3,yew\n");
        running.fails_with(&["no longer holds", "--fresh"]);
        folder.job(&sql, &["--drain"]).fails_with(&["no longer holds"]);
        assert_eq!(files(&folder, "o"), left);
    }
}

#[test]
fn an_edit_of_the_columns_goes_on_or_can_be_undone() {
    // The columns and options, the select list, and the formats in which the job goes on.
    let edits = [
        ("(n INT, k STRING, m INT) WITH (", "n, k, n", "json parquet"),
        ("(n INT) WITH (", "n", "json parquet"),
        ("(k STRING, n INT) WITH (", "k, n", "json parquet"),
        ("(n BIGINT, k STRING) WITH (", "n, k", "csv json parquet"),
        ("(n INT, k STRING) WITH (compression = 'gzip', ", "n, k", "csv json parquet"),
        ("(n INT, k INT) WITH (", "n, n", ""),
        ("(n INT) PARTITIONED BY (k STRING) WITH (", "n, k", ""),
    ];
    for format in ["csv", "json", "parquet"] {
        let job = |table: &str, picked: &str| {
            format!(
                "{STREAM} CREATE TABLE o {table} location = 'o/', format = '{format}');
                 INSERT INTO o SELECT {picked} FROM s; SELECT n FROM o"
            )
        };
        let first = job("(n INT, k STRING) WITH (", "n, k");
        for (table, picked, formats) in edits {
            let folder = Folder::new();
            folder.write("in.csv", "1,oak\n").job(&first, &["--drain"]).exits(0);
            folder.append("in.csv", "2,elm\n");
            let mut run = folder.job(&job(table, picked), &["--drain"]);
            if !formats.contains(format) {
                run.fails_with(&["rows cannot be added"]);
                run = folder.job(&first, &["--drain"]);
            }
            assert_eq!(run.exits(0).rows(), ["1", "2"], "{format} {table}");
        }
    }
}

#[test]
fn a_column_that_comes_back_keeps_its_type() {
    let folder = Folder::new();
    let job = |columns: &str, picked: &str| {
        let table = format!("CREATE TABLE o ({columns}) WITH (location = 'o/', format = 'json');");
        format!("{STREAM} {table} INSERT INTO o SELECT {picked} FROM s")
    };
    folder.write("in.csv", "1,oak\n").job(&job("n INT, k STRING", "n, k"), &["--drain"]).exits(0);
    folder.append("in.csv", "2,elm\n");
    folder.job(&job("n INT", "n"), &["--drain"]).exits(0);
    // A following job does not wait for a row to say so.
    folder.job(&job("n INT, k INT", "n, n"), &[]).fails_with(&["`k` is STRING"]);
    folder.job(&job("n INT, k STRING", "n, k"), &["--drain"]).exits(0);
}

#[test]
fn an_insert_must_go_with_the_files_that_stay() {
    let folder = Folder::new();
    folder.write("theirs/a.csv", "n,k,m\n1,oak,1\n").write("bare.csv", "1,oak\n");
    rows(
        &folder,
        "COPY (SELECT 1 AS n, 'oak' AS k) TO 'csv/'; COPY (SELECT 1 AS n, 'oak' AS k) TO 'pq/' WITH (format = 'parquet')",
    );
    for (table, values) in [
        ("(n INT, k STRING) WITH (location = 'theirs/')", "2, 'elm'"),
        ("(n INT, k STRING, m INT) WITH (location = 'bare.csv', header = false)", "2, 'elm', 2"),
        ("(n INT, j STRING) WITH (location = 'csv/')", "2, 'elm'"),
        ("(n INT, k STRING) WITH (location = 'csv/', format = 'parquet')", "2, 'elm'"),
        ("(n INT, k STRING) WITH (location = 'pq/', format = 'json')", "2, 'elm'"),
        ("(n INT, k DATE) WITH (location = 'pq/')", "2, DATE '2030-01-01'"),
        ("(n INT) PARTITIONED BY (k STRING) WITH (location = 'pq/')", "2, 'elm'"),
    ] {
        let sql = format!("CREATE TABLE t {table}; INSERT INTO t VALUES ({values})");
        folder.job(&sql, &[]).fails_with(&["rows cannot be added"]);
    }
    let table = "CREATE TABLE t (n DATE) WITH (location = 'pq/');";
    assert_eq!(
        rows(&folder, &format!("{table} INSERT OVERWRITE t VALUES (DATE '2030-01-01'); SELECT * FROM t")),
        ["2030-01-01"]
    );
}

/// polars reads every file that has bytes, hidden or not.
#[test]
fn a_sink_has_no_bytes_but_its_rows_and_an_old_mark_makes_way() {
    let folder = Folder::copy_of(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/format-1"));
    let run = |state: &str| folder.start(&["run", "tables.sql", "job.sql", "--drain", "--state", state]);
    run("stranger").fails_with(&["rows of a streaming job"]);
    assert!(!folder.read("windows/_weir-job/mark").is_empty());
    run("state").exits(0);
    for name in files(&folder, "windows") {
        assert_eq!(folder.read(&format!("windows/{name}")).is_empty(), name.starts_with("_weir-job/"), "{name}");
    }
    run("state").exits(0);
    run("stranger").fails_with(&["is written by the job", "state"]);
}

#[test]
fn a_named_file_is_known_by_a_note_with_no_bytes() {
    let folder = Folder::new();
    let old = folder.write("o/old.csv", "n\n1\n").path("o/old.csv").metadata().unwrap();
    let notes = serde_json::json!({ "old.csv": [[old.len(), old.mtime(), old.mtime_nsec()]] });
    folder.write("o/.weir-written", notes.to_string());
    for name in ["new", "old", "new", "new", "old"] {
        rows(&folder, &format!("COPY (SELECT 2 AS n) TO 'o/{name}.csv'"));
    }
    let all = files(&folder, "o");
    assert!(all.len() <= 6 && all.iter().all(|it| it.ends_with(".csv") || folder.read(&format!("o/{it}")).is_empty()));
}
