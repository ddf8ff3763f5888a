//! SQLite as a source and a sink, beside other programs that use the database.

use rusqlite::Connection;
use rusqlite::types::Value;

use crate::support::*;

const STREAM: &str = "CREATE STREAM s (k STRING, n INT) WITH (location = 'in.csv', header = false);";

fn declare(columns: &str) -> String {
    format!("CREATE TABLE t {columns} WITH (location = 'sqlite://d.db', table = 't');")
}

fn copying(columns: &str) -> String {
    declare(columns) + STREAM + "INSERT INTO t SELECT * FROM s"
}

fn execute(folder: &Folder, sql: &str) {
    Connection::open(folder.path("d.db")).unwrap().execute_batch(sql).unwrap();
}

/// SQLite's own answer, with `|` between cells and a space between rows.
fn ask(folder: &Folder, sql: &str) -> String {
    let database = Connection::open(folder.path("d.db")).unwrap();
    let Ok(mut statement) = database.prepare(sql) else { return String::new() };
    let width = statement.column_count();
    let cell = |value| match value {
        Value::Integer(number) => number.to_string(),
        Value::Text(text) => text,
        other => format!("{other:?}"),
    };
    let line =
        |row: &rusqlite::Row| Ok((0..width).map(|place| cell(row.get_unwrap(place))).collect::<Vec<_>>().join("|"));
    statement.query_map([], line).unwrap().map(Result::unwrap).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn rows(folder: &Folder, sql: &str) -> Vec<String> {
    folder.job(sql, &["--drain"]).exits(0).rows()
}

#[test]
fn rows_that_the_database_refuses_are_rejects_once() {
    let folder = Folder::new();
    execute(
        &folder,
        "CREATE TABLE known (n INTEGER PRIMARY KEY); INSERT INTO known VALUES (-1), (1), (2), (13), (14);
         CREATE TABLE t (k TEXT UNIQUE ON CONFLICT ROLLBACK, n INT CHECK (n > 0) REFERENCES known DEFERRABLE INITIALLY DEFERRED);
         CREATE TRIGGER veto AFTER INSERT ON t WHEN NEW.n = 13 BEGIN SELECT RAISE(FAIL, 'unlucky'); END",
    );
    // The last line has no end, so each run writes it again.
    folder.write("in.csv", "oak,1\noak,2\nelm,-1\nbox,13\nfir,99\nyew,14\nash,-1");
    for refused_in_run in [5, 1] {
        folder.job(&copying("(k STRING, n INT)"), &["--drain", "--rejects", "bad", "--summary", "summary"]).exits(0);
        assert_eq!(ask(&folder, "SELECT * FROM t"), "oak|1 yew|14");
        assert_eq!(folder.json("summary")[0]["results_bad"], refused_in_run);
        let raw: Vec<_> = folder.json("bad").iter().map(|reject| reject["raw"].clone()).collect();
        assert_eq!(raw, ["oak,2", "elm,-1", "box,13", "fir,99", "ash,-1"]);
    }
    folder.job(&copying("(k STRING, n INT)"), &["--drain", "--fresh"]).exits(0);
}

#[test]
fn a_kill_before_a_refusal_is_in_the_checkpoint_loses_and_repeats_nothing() {
    let folder = Folder::new();
    execute(&folder, "CREATE TABLE t (k TEXT, n INT CHECK (n > 0))");
    let sql = copying("(k STRING, n INT)");
    rows(folder.write("in.csv", "oak,1\nelm,0\n"), &sql);
    // Without its last record, the checkpoint is as it was when the table had just taken the write.
    let checkpoint = std::fs::read(folder.path(".weir/t/checkpoint")).unwrap();
    folder.write(".weir/t/checkpoint", &checkpoint[..checkpoint.len() - 1]).write(".weir/t/rejects.jsonl", "");
    for _ in 0..2 {
        rows(&folder, &sql);
        assert_eq!(ask(&folder, "SELECT * FROM t"), "oak|1");
        assert_eq!(folder.json(".weir/t/rejects.jsonl").len(), 1);
    }
}

#[test]
fn a_rejected_result_shows_its_values() {
    let folder = Folder::new();
    let sql =
        declare("(k STRING PRIMARY KEY, n DOUBLE)") + STREAM + "INSERT INTO t SELECT k, max(n / 4) FROM s GROUP BY k";
    folder.write("in.csv", "oak,1\n,10\n").job(&sql, &["--drain", "--rejects", "bad"]).exits(0);
    assert_eq!(folder.json("bad")[0]["raw"], ",2.5");
}

#[test]
fn a_database_that_loses_rows_stops_the_job_and_its_next_run() {
    let damages: [fn(&Folder); 3] = [
        |folder| std::fs::remove_file(folder.path("d.db")).unwrap(),
        |folder| std::fs::rename(folder.path("copy.db"), folder.path("d.db")).unwrap(),
        |folder| execute(folder, "DELETE FROM t"),
    ];
    for damage in damages {
        let folder = Folder::new();
        let sql = copying("(k STRING, n INT)");
        rows(folder.write("in.csv", "oak,1\n"), &sql);
        std::fs::copy(folder.path("d.db"), folder.path("copy.db")).unwrap();
        folder.append("in.csv", "elm,2\n");
        let job = folder.job(&sql, &[]);
        eventually(|| (ask(&folder, "SELECT count(*) FROM t") == "2").then_some(()), || job.stderr());
        damage(&folder);
        folder.append("in.csv", "yew,3\n");
        job.fails_with(&["no longer holds"]);
        folder.job(&sql, &["--drain"]).fails_with(&["no longer holds"]);
        folder.job(&sql, &["--drain", "--fresh"]).exits(0);
        assert_eq!(ask(&folder, "SELECT sum(n) FROM t"), "6");
    }
}

#[test]
fn starting_over_spares_a_row_that_took_the_place_of_one_of_the_job() {
    for columns in ["(k STRING, n INT)", "(k STRING PRIMARY KEY, n INT)"] {
        let folder = Folder::new();
        rows(folder.write("in.csv", "oak,1\nyew,2\n"), &copying(columns));
        execute(&folder, "DELETE FROM t WHERE n = 1; INSERT INTO t VALUES ('elm', 1)");
        folder.job(&copying(columns), &["--drain", "--fresh"]).fails_with(&["did not write"]);
        assert_eq!(ask(&folder, "SELECT k FROM t ORDER BY k"), "elm yew");
    }
}

#[test]
fn an_added_column_is_added_to_an_own_table_and_refused_for_another() {
    let narrow = declare("(k STRING)") + STREAM + "INSERT INTO t SELECT k FROM s";
    let wide = copying("(k STRING, n INT)");
    let own = Folder::new();
    rows(own.write("in.csv", "oak,1\nyew,2"), &narrow);
    own.append("in.csv", "\n");
    rows(&own, &wide);
    assert_eq!(ask(&own, "SELECT * FROM t"), "oak|Null yew|2");
    own.job(&wide, &["--drain", "--fresh"]).exits(0);

    let other = Folder::new();
    execute(&other, "CREATE TABLE t (k TEXT)");
    rows(other.write("in.csv", "oak,1\n"), &narrow);
    other.append("in.csv", "yew,2\n");
    other.job(&wide, &["--drain"]).fails_with(&["has no column `n`"]);
    rows(&other, &narrow);
    assert_eq!(ask(&other, "SELECT * FROM t"), "oak yew");
}

#[test]
fn columns_that_an_insert_leaves_out_are_left_to_the_database() {
    let folder = Folder::new();
    execute(
        &folder,
        "CREATE TABLE t (k TEXT PRIMARY KEY, tag TEXT DEFAULT 'fresh', n INT); INSERT INTO t VALUES ('oak', 'old', 0)",
    );
    let table = declare("(k STRING PRIMARY KEY, tag STRING, n INT)");
    rows(&folder, &(table.clone() + "INSERT INTO t (n, k) VALUES (1, 'oak'), (2, 'yew')"));
    rows(folder.write("in.csv", "oak,3\nelm,4"), &(table + STREAM + "INSERT INTO t (k, n) SELECT * FROM s"));
    assert_eq!(ask(&folder, "SELECT * FROM t ORDER BY n"), "yew|fresh|2 oak|old|3 elm|fresh|4");
}

#[test]
fn times_are_written_as_sqlite_compares_them_and_found_however_they_were_written() {
    let folder = Folder::new();
    let table = declare("(at TIMESTAMP PRIMARY KEY, n INT)");
    let upsert = |zone: &str, n: u32| {
        let values =
            format!("('2031-07-04 09:00:00Z', {n}), ('2031-07-04 09:00:00.25Z', {n}), ('2031-07-04 11:00:00Z', {n})");
        rows(&folder, &format!("SET TIME ZONE '{zone}'; {table} INSERT INTO t VALUES {values}"));
    };
    upsert("Asia/Tokyo", 1);
    upsert("UTC", 2);
    let earlier = "SELECT count(*), max(at), min(n) FROM t WHERE at < datetime('2031-07-04 10:00')";
    assert_eq!(ask(&folder, earlier), "2|2031-07-04 09:00:00.250|2");

    execute(
        &folder,
        "DELETE FROM t; INSERT INTO t VALUES ('2031-07-04T09:00:00Z', 0), ('2031-07-04T18:00:00.250+09:00', 0)",
    );
    upsert("America/Lima", 3);
    assert_eq!(ask(&folder, "SELECT count(*), min(n), sum(at GLOB '*T*') FROM t"), "3|3|3");

    execute(&folder, "DELETE FROM t; INSERT INTO t VALUES ('2031-07-04T09:00:00.250', 0)");
    rows(
        &folder,
        &(declare("(at TIMESTAMP_NTZ PRIMARY KEY, n INT)") + "INSERT INTO t VALUES ('2031-07-04 09:00:00.25', 4)"),
    );
    assert_eq!(ask(&folder, "SELECT * FROM t"), "2031-07-04T09:00:00.250|4");
}

#[test]
fn values_are_read_as_sqlite_means_them() {
    let folder = Folder::new();
    execute(
        &folder,
        "CREATE TABLE times (at DATETIME);
         INSERT INTO times VALUES (datetime(86400 * 400, 'unixepoch')), (86400 * 400), (julianday('1971-02-05')),
             ('1971-02-05'), ('1971-02-05 00:00'), ('1971-02-05T03:00:00+03:00');
         CREATE TABLE numbers (whole NUMERIC, mixed DECIMAL, untyped);
         INSERT INTO numbers VALUES (36028797018963969, 36028797018963969, 7), (1, 0.5, 12);
         CREATE VIEW halves AS SELECT untyped / 2.0 * 2 AS n FROM numbers",
    );
    let read = |table: &str, query: &str| {
        rows(&folder, &format!("SET TIME ZONE 'Asia/Tokyo'; {} {query}", declare("").replace("'t'", table)))
    };
    assert_eq!(read("'times'", "SELECT unix_seconds(at), count(*) FROM t GROUP BY 1"), ["34560000,6"]);
    let largest = "SELECT max(whole), bigint(max(mixed)), max(untyped) FROM t";
    assert_eq!(read("'numbers'", largest), ["36028797018963969,36028797018963969,12"]);
    assert_eq!(read("'halves'", "SELECT max(n) FROM t"), ["12.0"]);
    rows(&folder, &(declare("(n DECIMAL(30, 2))") + "INSERT INTO t VALUES (7), (12)"));
    assert_eq!(read("'t'", "SELECT max(n) FROM t"), ["12.00"]);
}
