//! The warehouse, and what writes do to files, from outside.

mod directories;
mod results;

use std::fs;

use crate::support::Folder;

const WAREHOUSE: [&str; 2] = ["--warehouse", "house"];

fn names(folder: &Folder, directory: &str) -> Vec<String> {
    let entries = fs::read_dir(folder.path(directory)).into_iter().flatten();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_warehouse_keeps_tables_for_runs_from_anywhere() {
    let folder = Folder::new();
    let create = "CREATE TABLE raw (n INT) WITH (location = 'in.csv'); CREATE TABLE kept AS SELECT n * 2 m FROM raw;
        CREATE VIEW both AS SELECT * FROM raw, kept";
    folder.write("in.csv", "1\n").job(create, &WAREHOUSE).exits(0);
    folder.write("in.csv", "5\n").job(create, &WAREHOUSE).exits(0);
    let elsewhere = Folder::new();
    assert_eq!(
        elsewhere.job("SELECT * FROM both", &["--warehouse", folder.path("house").to_str().unwrap()]).exits(0).rows(),
        ["5,2"]
    );
    folder.job("CREATE TABLE raw (n BIGINT)", &WAREHOUSE).fails_with(&["exists already", "OR REPLACE"]);
    folder.start(&["check", "-e", "DROP TABLE kept", "--warehouse", "house"]).exits(0);
    assert_eq!(names(&folder, "house/default.db/kept").len(), 1);
    folder.job("DROP TABLE kept; DROP TABLE raw", &WAREHOUSE).exits(0);
    assert_eq!((names(&folder, "house/default.db").len(), folder.read("in.csv")), (0, "5\n".into()));
}

#[test]
fn processes_that_share_a_warehouse_lose_nothing() {
    let folder = Folder::new();
    let script = |n| {
        format!(
            "CREATE TABLE IF NOT EXISTS log (n INT); CREATE TABLE own{n} AS SELECT {n} n; INSERT INTO log VALUES ({n})"
        )
    };
    let jobs: Vec<_> = (0..8).map(|n| folder.job(&script(n), &WAREHOUSE)).collect();
    for job in jobs {
        job.exits(0);
    }
    assert_eq!(folder.job("SHOW TABLES", &WAREHOUSE).exits(0).rows().len(), 9);
    assert_eq!(folder.job("SELECT sum(n) FROM log", &WAREHOUSE).exits(0).rows(), ["28"]);
}

#[test]
fn a_warehouse_of_a_later_format_is_refused() {
    Folder::new()
        .write("house/catalog.json", r#"{"version": 99}"#)
        .job("SHOW TABLES", &WAREHOUSE)
        .fails_with(&["format 99", "upgrade"]);
}

#[test]
fn values_from_the_environment_stay_out_of_the_catalog_and_of_errors() {
    let folder = Folder::new();
    let run = |sql: &str| {
        folder.command(&["run", "-e", sql, "--warehouse", "house"]).env("HIDDEN", "swordfish").output().unwrap()
    };
    assert!(run("CREATE VIEW v AS SELECT length('${env:HIDDEN}') n").status.success());
    assert_eq!(run("SELECT * FROM v").stdout, b"n\n9\n");
    let error = String::from_utf8(run("SELECT '${env:HIDDEN}', nothing").stderr).unwrap();
    assert!(error.contains("${env:HIDDEN}") && !(error + &folder.read("house/catalog.json")).contains("swordfish"));
}

#[test]
fn only_weirs_own_files_are_replaced() {
    let folder = Folder::new();
    folder.write("theirs/a.csv", "1\n").write("theirs.csv", "n\n1");
    let table = |location: &str| format!("CREATE TABLE t (n INT) WITH (location = '{location}');");
    folder
        .job(&(table("theirs/") + "INSERT OVERWRITE t VALUES (2)"), &[])
        .fails_with(&["theirs/a.csv", "did not write"]);
    folder.job(&(table("theirs.csv") + "INSERT INTO t VALUES (2)"), &[]).exits(0);
    folder.job("COPY (SELECT 3 n) TO 'theirs.csv'", &[]).fails_with(&["did not write"]);
    assert_eq!((names(&folder, "theirs"), folder.read("theirs.csv")), (vec!["a.csv".into()], "n\n1\n2\n".into()));

    folder.job("COPY (SELECT 3 n) TO 'own.csv'; COPY (SELECT 4 n) TO 'own.csv'", &[]).exits(0);
    folder.append("own.csv", "5\n");
    folder.job("COPY (SELECT 6 n) TO 'own.csv'", &[]).fails_with(&["did not write"]);
    assert_eq!(folder.read("own.csv"), "n\n4\n5\n");
    folder
        .job("CREATE STREAM s (n INT) WITH (location = 'theirs/'); COPY (SELECT 1) TO 'theirs/b.csv'", &[])
        .fails_with(&["stream `s`"]);
}

#[test]
fn a_write_that_fails_changes_nothing() {
    for target in ["'out/'", "'out.jsonl'", "'sqlite://out.db', table = 't'"] {
        let folder = Folder::new();
        let tables = format!(
            "CREATE TABLE s (n INT) WITH (location = 'in.csv'); CREATE TABLE t (n INT) WITH (location = {target});"
        );
        let overwrite = format!("{tables} INSERT OVERWRITE t SELECT * FROM s");
        folder.write("in.csv", "1\n").job(&overwrite, &[]).exits(0);
        folder.write("in.csv", "22222\n".repeat(100_000) + "2.5\n").job(&overwrite, &[]).fails_with(&["`2.5`"]);
        assert_eq!(folder.job(&format!("{tables} SELECT * FROM t"), &[]).exits(0).rows(), ["1"]);
        assert!(names(&folder, "out").iter().chain(&names(&folder, "")).all(|name| !name.contains("staging")));
    }
}

#[test]
fn a_commit_that_was_cut_short_is_finished_by_the_next_reader() {
    let folder = Folder::new();
    let name = |n| format!("weir-{n:022}-00000.csv");
    let journal = serde_json::json!({ "renames": [["_weir-staging-x/0", name(2)], ["_weir-staging-x/1", name(3)]], "removals": [name(1)] });
    folder.write(&format!("out/{}", name(1)), "n\n1\n").write(&format!("out/{}", name(2)), "n\n2\n");
    folder.write("out/_weir-staging-x/1", "n\n3\n").write("out/_weir-commit.json", journal.to_string());
    assert_eq!(folder.job("SELECT * FROM 'out/'", &[]).exits(0).rows(), ["2", "3"]);
}

#[test]
fn sorts_aggregates_and_joins_spill() {
    let folder = Folder::new();
    folder.write("in.csv", (0..400_000_u64).map(|n| format!("{n},{:0>90}\n", n * 7919 % 400_000)).collect::<String>());
    let cases = [
        ("COPY (SELECT * FROM t ORDER BY k) TO 'sorted.csv'; SELECT n FROM 'sorted.csv' LIMIT 1 OFFSET 7919", "1"),
        ("SELECT count(*), sum(n) FROM (SELECT k, max(n) n FROM t GROUP BY k)", "400000,79999800000"),
        ("SELECT count(*), sum(a.n - b.n) FROM t a JOIN t b ON a.k = b.k", "400000,0"),
    ];
    for (query, want) in cases {
        let sql = format!("CREATE TABLE t (n BIGINT, k STRING) WITH (location = 'in.csv'); {query}");
        assert_eq!(folder.job(&sql, &["--memory-limit", "32MB", "--threads", "2"]).exits(0).rows(), [want]);
    }
}

#[test]
fn many_interleaved_partitions_get_few_files() {
    let folder = Folder::new();
    let sql = "CREATE TABLE t (n BIGINT) PARTITIONED BY (k BIGINT) WITH (location = 'out/');
        INSERT INTO t SELECT id, id % 300 FROM range(60000); SELECT count(*), sum(n), count(DISTINCT _file) FROM t";
    assert_eq!(folder.job(sql, &[]).exits(0).rows(), ["60000,1799970000,300"]);
}

#[test]
fn long_rows_all_reach_one_parquet_file() {
    let folder = Folder::new();
    let rows = "SELECT n, concat(n, repeat('x', 40000)) AS text FROM (SELECT explode(sequence(1, 1500)) AS n)";
    let sql = format!(
        "COPY ({rows} UNION ALL {rows} UNION ALL {rows}) TO 'a.parquet'; SELECT count(*), sum(n) FROM 'a.parquet'"
    );
    assert_eq!(folder.job(&sql, &[]).exits(0).rows(), ["4500,3377250"]);
}

#[test]
fn a_large_sort_equals_a_plain_one() {
    let folder = Folder::new();
    let mut rng = fastrand::Rng::with_seed(3);
    let text =
        |n: u32| ["", "a", "a long start that all of these share "][n as usize % 3].to_owned() + &(n / 3).to_string();
    let mut rows: Vec<_> =
        (0..90_000).map(|id| (text(rng.u32(..300)), std::cmp::Reverse(rng.i32(-40..40)), id)).collect();
    let lines = |rows: &[(String, std::cmp::Reverse<i32>, i32)]| {
        rows.iter().map(|(k, n, id)| format!("{k},{},{id}\n", n.0)).collect::<String>()
    };
    folder.write("in.csv", lines(&rows));
    rows.sort();
    let sql = "CREATE TABLE t (k STRING, n INT, id INT) WITH (location = 'in.csv');
               COPY (SELECT * FROM t ORDER BY k, n DESC, id) TO 'out.csv.gz'; SELECT * FROM 'out.csv.gz'";
    assert!(folder.job(sql, &["--threads", "3"]).exits(0).stdout() == format!("k,n,id\n{}", lines(&rows)));
}

#[test]
fn rows_are_added_only_to_a_file_that_then_reads_back() {
    let folder = Folder::new();
    let add = |name: &str| {
        let table = format!("CREATE TABLE t (k STRING, n INT) WITH (location = '{name}', null = 'NA');");
        folder.job(&(table + "INSERT INTO t VALUES ('NA', 2), (NULL, 3); SELECT nvl(k, '-'), n FROM t"), &[])
    };
    folder.write("a.csv.zst", zstd::bulk::compress(b"k,n\na,1", 0).unwrap());
    assert_eq!(add("a.csv.zst").exits(0).rows(), ["-,3", "NA,2", "a,1"]);
    folder
        .write("wide.csv", b"\xff\xfea\0,\x001\0")
        .write("a.json", r#"[{"n":1}]"#)
        .write("sums.csv", "k,n\na,1\nTotal,1\n");
    for (name, cause) in [("wide.csv", "not UTF-8"), ("a.json", "an object to a line"), ("sums.csv", "ends in totals")]
    {
        add(name).fails_with(&[cause]);
    }
    let own = "COPY (SELECT * FROM VALUES ('a', 1), ('b', 2), ('Total', 3) t(k, n)) TO 'own.csv'; SELECT sum(n) FROM 'own.csv'";
    assert_eq!(folder.job(own, &[]).exits(0).rows(), ["6"]);
}

#[test]
fn a_warehouse_outlives_a_missing_variable_and_shows_no_password() {
    let mut folder = Folder::new();
    let stored = ["--warehouse", "w"];
    folder.variables.push(("SECRET", "ab'hunter2'".into()));
    for sql in [
        "CREATE ROLE r IDENTIFIED BY 'hunter2'",
        "CREATE ROLE r PASSWORD '${env:SECRET}'",
        "CREATE SCHEMA s LOCATION 's3://u:hunter2@b/x'",
    ] {
        assert!(!folder.job(sql, &stored).exits(1).stderr().contains("hunter2"), "{sql}");
    }
    folder.variables = vec![("PLACE", "s.csv".into())];
    folder
        .job("CREATE STREAM s (n INT) WITH (location = '${env:PLACE}'); CREATE TABLE t AS SELECT 1 AS n", &stored)
        .exits(0);
    folder.variables.clear();
    folder.job("SELECT * FROM s", &stored).fails_with(&["PLACE"]);
    let adopt = "CREATE OR REPLACE TABLE t (n INT) WITH (location = 'w/default.db/t/')";
    let sql = format!("INSERT INTO t VALUES (2); DROP STREAM s; {adopt}; SELECT sum(n) FROM t");
    assert_eq!(folder.job(&sql, &stored).exits(0).rows(), ["3"]);
}
