//! Long and deep statements. Each is answered promptly, or refused by a stated limit, and none overflows a stack.

use crate::support::{Folder, Process};

/// Runs `sql` on a table `t` and on a stream `t`, which have the rows `v` = 1 and `v` = 2.
fn runs(sql: &str) -> [Process; 2] {
    ["TABLE", "STREAM"].map(|kind| {
        let folder = Folder::new();
        folder
            .write("t.csv", "v\n1\n2\n")
            .write("job.sql", format!("CREATE {kind} t (v BIGINT) WITH (location = 't.csv');\n{sql}"));
        let mut process = folder.start(&["run", "--drain", "job.sql"]);
        process.child.wait().unwrap();
        process
    })
}

#[track_caller]
fn assert_rows(sql: &str, want: &[&str]) {
    for process in runs(sql) {
        assert_eq!(process.exits(0).rows(), want, "{sql:.200}");
    }
}

#[track_caller]
fn assert_refused(sql: &str, words: &str) {
    let folder = Folder::new();
    folder.write("job.sql", format!("CREATE VIEW t AS SELECT 1 AS v;\n{sql}"));
    folder.start(&["run", "--log-format", "json", "job.sql"]).fails_with(&[words]);
}

fn joined(count: usize, separator: &str, part: impl Fn(usize) -> String) -> String {
    (0..count).map(part).collect::<Vec<_>>().join(separator)
}

/// `count` common tables, of which each has `step` as its query, with `before` for the name of the one before.
fn chain(count: usize, step: &str) -> String {
    let steps = joined(count, ", ", |at| format!("s{} AS ({})", at + 1, step.replace("before", &format!("s{at}"))));
    format!("WITH s0 AS (SELECT v FROM t), {steps} SELECT * FROM s{count}")
}

#[test]
fn long_lists_and_chains_are_answered() {
    assert_rows(&format!("SELECT {} AS x FROM t", joined(200, " + ", |_| "v".into())), &["200", "400"]);
    assert_rows(&format!("SELECT sum({}) AS x FROM t", joined(100, " - ", |_| "v * 0.5D".into())), &["-147.0"]);
    assert_rows(&format!("SELECT v FROM t WHERE {}", joined(1000, " OR ", |at| format!("v * 2 = {}", at + 3))), &["2"]);
    assert_rows(&format!("SELECT length({}) AS x FROM t WHERE v = 1", joined(600, " || ", |_| "v".into())), &["600"]);
    assert_rows(
        &format!("SELECT v FROM t WHERE {}", joined(2000, " AND ", |at| format!("v * 2 <> {}", at + 3))),
        &["1"],
    );
    let union = joined(600, " UNION ALL ", |at| format!("SELECT {at} AS n"));
    assert_rows(&format!("SELECT count(*) AS x FROM ({union}) JOIN t ON n < v"), &["3"]);
}

#[test]
fn a_filter_after_a_chain_of_common_tables_stays_small() {
    let query = chain(24, "SELECT CASE WHEN v > 1 THEN v + 1 ELSE v END AS v FROM before");
    assert_rows(&format!("{query} WHERE v > 1"), &["26"]);
    let query = chain(24, "SELECT coalesce(nullif(v, 1), 0) AS v FROM before");
    assert_rows(&format!("{query} WHERE v < 1"), &["0"]);
    let query = chain(20, "SELECT CASE WHEN v > 1 THEN v + 1 ELSE v END AS v FROM before GROUP BY 1");
    assert_rows(&format!("{query} WHERE v > 1"), &["22"]);
}

/// `count` copies of `outer`, each with the next in place of its `inner`, and `core` in the last.
fn nested(count: usize, outer: &str, core: &str) -> String {
    (0..count).fold(core.to_owned(), |inner, _| outer.replace("inner", &inner))
}

#[test]
fn calls_that_need_an_argument_twice_do_not_double_at_each_level() {
    let rows_of = |count, outer: &str| format!("SELECT {} AS x FROM t", nested(count, outer, "v"));
    assert_rows(&rows_of(30, "replace(inner, '2', '3')"), &["1", "3"]);
    assert_rows(&rows_of(9, "coalesce(nullif(inner, 2), 7)"), &["1", "7"]);
    assert_rows(&rows_of(8, "pmod(inner, 2)"), &["0", "1"]);
    assert_rows(&rows_of(17, "CASE inner WHEN 1 THEN 2 WHEN 2 THEN 3 ELSE 3 END"), &["3", "3"]);
    let joins = joined(16, "", |at| format!(" FULL JOIN (SELECT {at}L AS v) u{at} USING (v)"));
    assert_rows(&format!("SELECT sum(v) AS x FROM t{joins}"), &["120"]);
}

#[test]
fn deep_statements_are_refused() {
    for link in [" + v", " DIV v", " IS NULL", "::INT", " = true", " BETWEEN 1 AND 2"] {
        assert_refused(&format!("SELECT v{} FROM t", link.repeat(30_000)), "nested too deeply");
    }
    assert_refused(&format!("SELECT v{} + FROM", " + v".repeat(100_000)), "nested too deeply");
    assert_refused(&format!("SELECT 1{}", " EXCEPT SELECT 1".repeat(20_000)), "nested too deeply");
    assert_refused(&format!("SELECT {}1", "(".repeat(20_000)), "nested too deeply");
    assert_refused(&format!("SELECT {}'1' DAY", "INTERVAL ".repeat(20_000)), "nested too deeply");
    assert_refused(&format!("CREATE TABLE u (a {}INT)", "ARRAY<".repeat(20_000)), "nested too deeply");
    assert_refused(&format!("SELECT from_json('1', '{}INT')", "ARRAY<".repeat(20_000)), "nested too deeply");
    assert_refused(&format!("SELECT 1 FROM t{}", joined(2000, "", |at| format!(", t t{at}"))), "nested too deeply");
    assert_refused(
        &format!("SELECT 1 FROM t WHERE {}", joined(9000, " AND ", |at| format!("v <> {at}"))),
        "conditions",
    );
    assert_refused(&format!("SELECT 1 FROM t WHERE true{}", " AND v IN (SELECT 1)".repeat(600)), "nested too deeply");
    assert_refused(&format!("SELECT count(v{}) FROM t", ", v".repeat(20_000)), "at most 500 arguments");
    let views = joined(101, "", |at| format!("CREATE VIEW t{} AS SELECT * FROM t{at};", at + 1));
    assert_refused(&format!("CREATE VIEW t0 AS SELECT 1 AS v; {views}"), "nested too deeply");
    assert_refused(&chain(2000, "SELECT v FROM before"), "nested too deeply");
    assert_refused(&chain(40, "SELECT array(v) AS v FROM before"), "nested too deeply");
}

#[test]
fn short_statements_that_stand_for_huge_ones_are_refused() {
    assert_refused(&chain(40, "SELECT v FROM before UNION ALL SELECT v FROM before"), "written out");
    assert_refused(&chain(30, "SELECT struct(v AS a, v AS b) AS v FROM before"), "written out");
    assert_refused(&format!("SELECT {}", nested(30, "(SELECT inner)", "1")), "nested too deeply");
    let doublings = joined(40, ", ", |at| format!("x{at} AND x{at} AS x{}", at + 1));
    assert_refused(&format!("SELECT v > 0 AS x0, {doublings} FROM t"), "written out");
}

#[test]
fn an_aggregate_keeps_no_more_than_its_functions_need() {
    let stream = "CREATE STREAM s (k INT, v DOUBLE) WITH (location = '-')";
    let totals = "(SELECT k, sum(v) AS v FROM s GROUP BY k)";
    for (query, expected) in [
        (format!("SELECT sum(v), stddev(v), count_if(v > 1) FROM {totals}"), "keeps one row;"),
        (
            format!("SELECT max(v), count(DISTINCT k), median(v) FROM {totals}"),
            "each value of each key, with its count",
        ),
        (format!("SELECT collect_list(v) FROM {totals}"), "rerun at each change"),
        ("SELECT k FROM s GROUP BY k HAVING approx_percentile(v, 0.5) > 1".to_owned(), "keeps a sketch"),
        ("SELECT approx_percentile(v, 0.5), median(v) FROM s".to_owned(), "keeps the values"),
    ] {
        let plan = Folder::new().start(&["check", "-e", &format!("{stream}; {query} EMIT CHANGES")]).exits(0).stdout();
        assert!(plan.contains(expected) && !plan.contains("pick("), "{plan}");
    }
}
