//! A statement gives the same rows whatever else is in its job.

use std::fs::File;

use crate::support::{Folder, Process};

/// Each statement writes a file of its own. Gives the rows of each, without the header.
fn results(folder: &Folder, stream: &str, queries: &[&str]) -> Vec<String> {
    let copy = |(number, query)| format!("COPY ({query}) TO '{number}.csv';");
    let sql = stream.to_owned() + &queries.iter().enumerate().map(copy).collect::<String>();
    folder.job(&sql, &["--drain", "--summary", "summary"]).exits(0);
    let rows = |number| folder.read(&format!("{number}.csv")).lines().skip(1).collect::<Vec<_>>().join(" ");
    (0..queries.len()).map(rows).collect()
}

#[test]
fn a_value_that_is_bad_for_one_query_costs_no_other_its_row() {
    let queries = [
        "SELECT id FROM s",
        "SELECT id, size FROM s",
        "SELECT id, half FROM s",
        "SELECT sum(id) FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) GROUP BY window_start",
    ];
    let inputs = [
        ("in.csv", "id,size,t\n1,2,1\n2,big,2\n4,0,\n8,1\n16,big,70\n32,1,3\n"),
        (
            "in.json",
            r#"{"id":1,"size":2,"t":1} {"id":2,"size":"big","t":2} {"id":4,"size":0} {"id":8, {"id":16,"size":"big","t":70} {"id":32,"size":1,"t":3} "#,
        ),
    ];
    for (name, text) in inputs {
        let folder = Folder::new();
        let stream = format!(
            "CREATE STREAM s (id INT, size INT, t BIGINT, half AS 4 DIV size, ts AS timestamp(t), WATERMARK FOR ts AS ts)
             WITH (location = '{name}');"
        );
        folder.write(name, text.replace(' ', "\n"));
        assert_eq!(results(&folder, &stream, &queries), ["1 2 4 16 32", "1,2 4,0 32,1", "1,2 32,4", "3 16"]);
        let summary = &folder.json("summary")[0];
        assert_eq!([&summary["rows_read"], &summary["rows_bad"], &summary["rows_late"]], [6, 4, 1]);
    }
}

#[test]
fn a_late_row_is_left_out_of_the_whole_of_its_query() {
    let folder = Folder::new();
    let stream = "CREATE STREAM s (t BIGINT, ts AS timestamp(t), WATERMARK FOR ts AS ts) WITH (location = 'in.csv');";
    let both = "SELECT a.t FROM s a JOIN (SELECT count(*) n FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) GROUP BY window_end HAVING min(t) < 60) ON n = 1 ORDER BY 1 LIMIT 9";
    folder.write("in.csv", "1\n70\n2\n");
    let rows = results(&folder, stream, &[both, "SELECT t FROM s"]);
    assert!(["1 70", "70 1"].contains(&rows[0].as_str()), "{rows:?}");
    assert_eq!(rows[1], "1 70 2");
}

fn piped(folder: &Folder, input: &str, sql: &str) -> Process {
    let mut command = folder.write("input", input).command(&["run", "-e", sql, "--summary", "summary"]);
    command.stdin(File::open(folder.path("input")).unwrap());
    Process::start(command)
}

#[test]
fn statements_in_two_time_zones_each_get_every_row_of_a_pipe() {
    let folder = Folder::new();
    let sql = "CREATE STREAM s (ts TIMESTAMP, n INT) WITH (location = '-');
        COPY (SELECT sum(n), bigint(max(ts)) FROM s) TO 'utc.csv';
        SET TIME ZONE 'Asia/Tokyo';
        COPY (SELECT sum(n), bigint(max(ts)) FROM s) TO 'tokyo.csv'";
    piped(&folder, &"1970-01-02 00:00:00,1\n".repeat(50_000), sql).exits(0);
    assert_eq!(folder.read("utc.csv").lines().last(), Some("50000,86400"));
    assert_eq!(folder.read("tokyo.csv").lines().last(), Some("50000,54000"));
    assert_eq!(folder.json("summary")[0]["rows_read"], 50_000);
}

#[test]
fn two_streams_cannot_share_a_pipe() {
    let sql = "CREATE STREAM a (n INT) WITH (location = '-'); CREATE STREAM b (n INT) WITH (location = '-');
        SELECT sum(n) FROM a; SELECT sum(n) FROM b";
    piped(&Folder::new(), "1\n", sql).fails_with(&["`a` and `b` both read", "declare one stream"]);
    Folder::new().start(&["check", "-e", sql]).fails_with(&["`a` and `b` both read"]);
}

#[test]
fn standard_input_is_not_read_a_second_time_as_if_it_were_empty() {
    let stream = "CREATE STREAM s (n INT) WITH (location = '-');";
    for statements in
        ["SELECT sum(n) FROM s; SELECT * FROM 'input'; SELECT max(n) FROM s", "SELECT sum(n) FROM s; SELECT * FROM '-'"]
    {
        piped(&Folder::new(), "1\n2\n", &format!("{stream} {statements}")).fails_with(&["read only once"]);
    }
}

#[test]
fn a_row_that_only_a_neighbour_can_use_makes_no_row_late() {
    let stream =
        "CREATE STREAM s (n INT, t BIGINT, ts AS timestamp(t), WATERMARK FOR ts AS ts) WITH (location = 'in.csv');";
    let sums = "SELECT sum(n) FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) GROUP BY window_start";
    for queries in [&[sums][..], &[sums, "SELECT t FROM s"]] {
        let folder = Folder::new();
        folder.write("in.csv", "1,1\nmany,200\n2,2\n4,300\n");
        assert_eq!(results(&folder, stream, queries)[0], "3 4");
    }
}

#[test]
fn a_result_that_fails_ends_the_job_only_when_that_is_asked_for() {
    let sql = |policy| {
        format!(
            "CREATE STREAM s (n INT) WITH (location = '-', on_bad_row = '{policy}'); SELECT 1 DIV (sum(n) - 3) FROM s"
        )
    };
    let folder = Folder::new();
    piped(&folder, "1\n2\n", &sql("fail")).fails_with(&["bad result", "by zero"]);
    piped(&folder, "1\n2\n", &sql("reject")).exits(0);
    assert_eq!(folder.json("summary")[0]["results_bad"], 1);
}
