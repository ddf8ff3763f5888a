//! PostgreSQL as a source and a sink.

use std::process::Command;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use crate::support::*;

/// Held for writing while the server is restarted.
static SERVER: RwLock<()> = RwLock::new(());

/// A table of its own on the test server.
pub struct Database {
    pub folder: Folder,
    pub url: String,
    pub table: String,
    up: Option<RwLockReadGuard<'static, ()>>,
}

impl Database {
    pub fn new() -> Self {
        let up = Some(SERVER.read().unwrap_or_else(PoisonError::into_inner));
        Self { folder: Folder::new(), url: server_variable("WEIR_TEST_POSTGRES"), table: unique(), up }
    }

    /// The `CREATE` of the table as `t`.
    pub fn declare(&self, columns: &str) -> String {
        format!("CREATE TABLE t {columns} WITH (location = '{}', table = '{}');", self.url, self.table)
    }

    /// The answer of PostgreSQL's own client, with `@` for the table.
    #[track_caller]
    pub fn psql(&self, sql: &str) -> String {
        let output = Command::new("psql").args([&self.url, "-XAtqc", &sql.replace('@', &self.table)]).output().unwrap();
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned()
    }

    #[track_caller]
    fn rows(&self, columns: &str, sql: &str) -> Vec<String> {
        self.folder.job(&(self.declare(columns) + sql), &["--drain"]).exits(0).rows()
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn values_of_each_type_come_back_as_they_went() {
    let database = Database::new();
    let columns = "(Id INT, s STRING, d DOUBLE, m DECIMAL(9,2), b BOOLEAN, day DATE, at TIMESTAMP, l ARRAY<INT>)";
    let values = r#"VALUES (1, ' a,"b"\n', 1.234, 1.25, true, '2025-03-14', '2025-03-14 10:00:00.000006', array(1, NULL)),
        (NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL), (3, '', double('NaN'), -1, false, NULL, NULL, array()), (4, '\\N', 0, 0, NULL, NULL, NULL, NULL)"#;
    let compare = format!("CREATE TABLE u {columns}; INSERT INTO u {values}; INSERT INTO t {values};
        SELECT count(*), count(DISTINCT to_json(struct(id, s, d, m, b, string(day), string(at), l))) FROM (SELECT * FROM t UNION ALL SELECT * FROM u)");
    assert_eq!(database.rows(columns, &compare), ["8,4"]);
    assert_eq!(database.psql("SELECT pg_typeof(at), l FROM @ WHERE id = 1"), "timestamp with time zone|[1, null]");
    assert_eq!(
        database.rows("", "SELECT typeof(m), typeof(at), count(*) FROM t GROUP BY 1, 2"),
        [r#""decimal(9,2)",timestamp,4"#]
    );
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_table_joins_a_file_and_is_asked_only_for_what_is_needed() {
    let database = Database::new();
    database.psql(
        r#"CREATE TABLE @ AS SELECT n AS "N", 'o''' || n AS name, ARRAY[n] AS list FROM generate_series(1, 100000) n"#,
    );
    database.folder.write("in.csv", "n,x\n7,a\n8,b\n99999,c\n");
    let query = "SELECT x, name FROM t JOIN 'in.csv' f ON t.n = f.n WHERE t.n < 100 AND name <> 'o\\'8'";
    assert_eq!(database.rows("", query), ["a,o'7"]);
    let plan = database.rows("", &format!("EXPLAIN {query}")).concat();
    assert!(plan.contains(r#"""N"" < 100"#) && plan.contains("'o''8'") && !plan.contains("list"), "{plan}");
    database
        .folder
        .job(&(database.declare("") + "INSERT OVERWRITE t SELECT * FROM t"), &[])
        .fails_with(&["weir did not make"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_bounded_write_upserts_and_is_whole_or_nothing() {
    let database = Database::new();
    let columns = "(k STRING PRIMARY KEY, n INT)";
    database.rows(columns, "INSERT INTO t VALUES ('oak', 1), ('yew', 2), ('oak', 3); INSERT INTO t VALUES ('yew', 4)");
    let failing =
        database.declare(columns) + "INSERT OVERWRITE t SELECT string(id), 1 DIV (90000 - id) FROM range(100000)";
    database.folder.job(&failing, &[]).fails_with(&["division by zero"]);
    assert_eq!(database.psql("SELECT * FROM @ ORDER BY k"), "oak|3\nyew|4");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_stream_upserts_deletes_and_replaces_its_open_rows() {
    for (columns, query, first, second) in [
        (
            "(k STRING PRIMARY KEY, n INT)",
            "k, sum(n) FROM s GROUP BY k HAVING sum(n) < 10",
            "oak|1\nyew|2",
            "ash|3\noak|2",
        ),
        ("(k STRING, n INT)", "k, n FROM s", "oak|1\nyew|2", "ash|3\noak|1\noak|1\nyew|25"),
    ] {
        let database = Database::new();
        let sql = format!("CREATE STREAM s (k STRING, n INT) WITH (location = 'in.csv'); INSERT INTO t SELECT {query}");
        database.folder.write("in.csv", "oak,1\nyew,2");
        database.rows(columns, &sql);
        assert_eq!(database.psql("SELECT * FROM @ ORDER BY 1"), first);
        database.folder.append("in.csv", "5\noak,1\nash,3\n");
        for arguments in [&["--drain"][..], &["--drain", "--fresh"]] {
            database.folder.job(&(database.declare(columns) + &sql), arguments).exits(0);
            assert_eq!(database.psql("SELECT * FROM @ ORDER BY 1"), second);
        }
        database.psql("DROP TABLE @");
        database
            .folder
            .job(&(database.declare(columns) + &sql), &["--drain"])
            .fails_with(&["no longer holds", "--fresh"]);
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn tls_checks_as_much_as_it_is_asked_to_and_no_password_shows() {
    let mut database = Database::new();
    let certificate = server_variable("WEIR_TEST_POSTGRES_CERTIFICATE");
    let url = database.url.clone();
    let sql = "INSERT INTO t VALUES (1); SELECT count(*) > 0 FROM t";
    let password = url.split([':', '@']).nth(2).unwrap().to_owned();
    let cases = [
        (url.clone() + "?sslmode=require", true),
        (format!("{url}?sslmode=verify-ca&sslrootcert={certificate}"), true),
        (format!("{}?sslmode=verify-full&sslrootcert={certificate}", url.replace("127.0.0.1", "localhost")), true),
        (format!("{url}?sslmode=verify-full&sslrootcert={certificate}"), false),
        (url.clone() + "?sslmode=verify-ca", false),
        (url.clone() + "?sslrootcert=system", false),
        (url.clone() + "?sslrootcert=system&sslmode=require", false),
        (url.replace("weir:", "nobody:"), false),
    ];
    for (url, connects) in cases {
        database.url = url;
        let job = database
            .folder
            .job(&(database.declare("(n INT)") + sql + "; SHOW CREATE TABLE t"), &[])
            .exits(i32::from(!connects));
        assert_hidden(&password, &database.folder.path(""), &[job.stdout(), job.stderr()]);
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_job_goes_on_through_restarts_of_the_server() {
    let mut database = Database::new();
    let restart = server_variable("WEIR_TEST_POSTGRES_RESTART");
    database.up = None;
    let _alone = SERVER.write();
    let sql = database.declare("(n BIGINT)")
        + "CREATE STREAM s (n BIGINT) WITH (location = 'in.csv'); INSERT INTO t SELECT n FROM s";
    let job = database.folder.write("in.csv", "").job(&sql, &[]);
    let mut moments = fastrand::Rng::with_seed(1);
    let restarts: u64 = std::env::var("WEIR_TEST_KILLS").map_or(2, |it| it.parse().unwrap());
    for round in 0..restarts {
        database.folder.append("in.csv", &(0..20_000).map(|n| format!("{}\n", 20_000 * round + n)).collect::<String>());
        std::thread::sleep(std::time::Duration::from_millis(moments.u64(..900)));
        assert!(Command::new("sh").args(["-c", &restart]).status().unwrap().success());
    }
    let count = || database.psql("SELECT count(*), count(DISTINCT n) FROM @");
    let want = format!("{0}|{0}", 20_000 * restarts);
    eventually(|| (count() == want).then_some(()), || count() + &job.stderr());
    let job = job.signal(nix::sys::signal::Signal::SIGTERM).exits(0);
    assert_eq!(count(), want);
    assert_hidden(database.url.split([':', '@']).nth(2).unwrap(), &database.folder.path(".weir"), &[job.stderr()]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_trusted_certificates_in_the_home_directory_are_used() {
    let mut database = Database::new();
    database.url += "?sslmode=require";
    database.folder.variables.push(("HOME", database.folder.path("").display().to_string()));
    let sql = database.declare("(n INT)") + "INSERT INTO t VALUES (1)";
    database
        .folder
        .write(".postgresql/root.crt", std::fs::read(server_variable("WEIR_TEST_POSTGRES_CERTIFICATE")).unwrap());
    database.folder.job(&sql, &[]).exits(0);
    let mut other = Command::new("openssl");
    other.args("req -x509 -newkey rsa:2048 -nodes -keyout key -out .postgresql/root.crt -subj /CN=other".split(' '));
    assert!(other.current_dir(database.folder.path("")).output().unwrap().status.success());
    database.folder.job(&sql, &[]).fails_with(&["certificate"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn variables_give_what_the_url_leaves_out() {
    let mut database = Database::new();
    let url = url::Url::parse(&database.url).unwrap();
    let sql = "INSERT INTO t VALUES (1); SELECT count(*) FROM t";
    assert_eq!(database.rows("(n INT)", sql), ["1"]);
    database.folder.variables = vec![
        ("PGHOST", url.host_str().unwrap().to_owned()),
        ("PGPORT", url.port().unwrap().to_string()),
        ("PGDATABASE", url.path()[1..].to_owned()),
        ("PGUSER", url.username().to_owned()),
        ("PGPASSWORD", url.password().unwrap().to_owned()),
    ];
    for (url, count) in [("postgres://", "2"), ("postgres://127.0.0.1", "3")] {
        database.url = url.to_owned();
        assert_eq!(database.rows("(n INT)", sql), [count]);
    }
    database.folder.variables.push(("PGSERVICE", "elsewhere".to_owned()));
    database.folder.job(&(database.declare("(n INT)") + sql), &[]).fails_with(&["PGSERVICE"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn types_that_weir_lacks_keep_their_order_and_their_equality() {
    let database = Database::new();
    database.psql(
        "CREATE DOMAIN @_small AS numeric(4, 1); CREATE DOMAIN @_smaller AS @_small CHECK (VALUE < 500);
         CREATE TABLE @ (size @_smaller, code char(5), fee money, wait interval, sizes @_small[], codes char(4)[]);
         INSERT INTO @ VALUES (8.5, 'ab', 20, '30 hours', '{7, 30}', '{x}'), (30, 'abcde', 1100, '1 day', NULL, NULL)",
    );
    let query = "SELECT max(size), count_if(code = 'ab'), max(fee), int(max(wait)), max(array_max(sizes)),
        max(length(codes[0])), count(codes) FROM t";
    assert_eq!(database.rows("", query), ["30.0,1,1100.00,108000,30.0,1,1"]);
    assert_eq!(database.rows("", "SELECT code FROM t WHERE size < 9 AND code < 'abc'"), ["ab"]);
    assert_eq!(database.rows("(wait STRING)", "SELECT * FROM t"), ["1 day", "30:00:00"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_type_with_an_order_of_its_own_is_not_ordered_as_text() {
    let database = Database::new();
    database.psql(
        "CREATE TYPE @_size AS ENUM ('small', 'large'); CREATE TABLE @ (size @_size, host inet, at time);
         INSERT INTO @ VALUES ('small', '9.0.0.1', '9:00'), ('large', '10.0.0.1', '10:00')",
    );
    for query in ["SELECT max(size) FROM t", "SELECT at FROM t ORDER BY host"] {
        Folder::new().job(&(database.declare("") + query), &[]).fails_with(&["not that of its text", "STRING"]);
    }
    assert_eq!(database.rows("", "SELECT max(at), count_if(size = 'small') FROM t"), ["10:00:00,1"]);
    assert_eq!(database.rows("(size STRING)", "SELECT max(size) FROM t"), ["small"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn columns_that_an_insert_leaves_out_are_left_to_the_database() {
    let database = Database::new();
    database.psql(
        "CREATE TABLE @ (k int PRIMARY KEY, n int, tag text DEFAULT 'fresh'); INSERT INTO @ VALUES (1, 0, 'old')",
    );
    let columns = "(k INT PRIMARY KEY, n INT, tag STRING)";
    database.rows(columns, "INSERT INTO t (n, k) VALUES (5, 1), (6, 2)");
    assert_eq!(database.psql("SELECT * FROM @ ORDER BY k"), "1|5|old\n2|6|fresh");
    database.folder.write("in.csv", "1\n3\n");
    database.rows(columns, "CREATE STREAM s (k INT) WITH (location = 'in.csv'); INSERT INTO t (k) SELECT k FROM s");
    assert_eq!(database.psql("SELECT * FROM @ ORDER BY k"), "1|5|old\n2|6|fresh\n3||fresh");
    let by_other_key = database.declare("(n INT, tag STRING PRIMARY KEY)") + "INSERT INTO t VALUES (9, 'fresh')";
    Folder::new().job(&by_other_key, &[]).fails_with(&["lacks the declared PRIMARY KEY"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn overwrites_at_the_same_time_leave_the_rows_of_one() {
    let database = Database::new();
    let overwrite = |n: u32| {
        let sql = database.declare("(n INT)") + &format!("INSERT OVERWRITE t SELECT {n} FROM range(100000)");
        database.folder.job(&sql, &[])
    };
    for job in [1, 2, 3].map(overwrite) {
        job.exits(0);
    }
    assert_eq!(database.psql("SELECT count(*), count(DISTINCT n) FROM @"), "100000|1");
}

const WORDS: &str = "CREATE STREAM s (k STRING, n INT) WITH (location = 'in.jsonl');";

fn json_lines(rows: &[(&str, i32)]) -> String {
    rows.iter().map(|(k, n)| format!("{}\n", serde_json::json!({ "k": k, "n": n }))).collect()
}

#[test]
#[ignore = "needs PostgreSQL"]
fn rows_that_the_server_refuses_are_rejects_once() {
    let database = Database::new();
    database.psql(
        "CREATE TABLE @_known (n int PRIMARY KEY); INSERT INTO @_known SELECT generate_series(-5, 20);
         CREATE TABLE @ (k varchar(4) UNIQUE, n int CHECK (n > 0) REFERENCES @_known DEFERRABLE INITIALLY DEFERRED);
         CREATE FUNCTION @_veto() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN ASSERT NEW.n <> 13; RETURN NEW; END';
         CREATE TRIGGER veto BEFORE INSERT ON @ FOR EACH ROW EXECUTE FUNCTION @_veto()",
    );
    let sql = database.declare("(k STRING, n INT)") + WORDS + "INSERT INTO t SELECT * FROM s";
    let arguments = ["--drain", "--rejects", "bad", "--summary", "summary"];
    let rows = [("oak", 1), ("a\0b", 2), ("willow", 3), ("oak", 4), ("elm", -1), ("fir", 99), ("box", 13), ("yew", 5)];
    // The last line has no end, so each run writes it again.
    database.folder.write("in.jsonl", json_lines(&rows) + r#"{"k": "chestnut", "n": 6}"#);
    for refused_in_run in [7, 1] {
        database.folder.job(&sql, &arguments).exits(0);
        assert_eq!(database.psql("SELECT * FROM @ ORDER BY n"), "oak|1\nyew|5");
        assert_eq!(database.folder.json("summary")[0]["results_bad"], refused_in_run);
        assert_eq!(database.folder.json("bad").len(), 7);
    }
    assert_eq!(database.folder.json("bad")[1]["raw"], "willow,3");
    database.folder.job(&sql, &["--drain", "--fresh"]).exits(0);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_changing_row_is_absent_for_as_long_as_it_is_refused() {
    let database = Database::new();
    database.psql("CREATE TABLE @ (k varchar(4) PRIMARY KEY, n int CHECK (n < 10))");
    let sql = WORDS.to_owned() + "INSERT INTO t SELECT k, sum(n) FROM s GROUP BY k";
    database.folder.write("in.jsonl", "");
    for (rows, stored) in [
        ([("oak", 6), ("willow", 1), ("yew", 1)], "oak|6\nyew|1"),
        ([("oak", 6), ("willow", 1), ("yew", 1)], "yew|2"),
        ([("oak", -4), ("\0", 1), ("yew", 1)], "oak|8\nyew|3"),
    ] {
        database.folder.append("in.jsonl", &json_lines(&rows));
        database.rows("(k STRING PRIMARY KEY, n INT)", &sql);
        assert_eq!(database.psql("SELECT * FROM @ ORDER BY k"), stored);
    }
    assert_eq!(database.folder.json(".weir/t/rejects.jsonl").len(), 4);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_table_that_loses_its_rows_stops_the_job_and_its_next_run() {
    for (damage, is_lost) in [
        ("DELETE FROM @", true),
        ("TRUNCATE @; INSERT INTO @ TABLE @_copy", true),
        ("DROP TABLE @; ALTER TABLE @_copy RENAME TO @", true),
        ("DELETE FROM @ WHERE n = 1", false),
        ("ALTER TABLE @ ALTER n TYPE bigint", false),
    ] {
        let database = Database::new();
        let sql = database.declare("(k STRING, n INT)") + WORDS + "INSERT INTO t SELECT * FROM s";
        let job = database.folder.write("in.jsonl", "").job(&sql, &[]);
        let await_stored = |n: i32| {
            let is_stored = || database.psql("SELECT max(n) FROM @") == n.to_string();
            eventually(|| is_stored().then_some(()), || job.stderr());
        };
        for (n, then) in [(1, "CREATE TABLE @_copy AS TABLE @"), (2, damage)] {
            database.folder.append("in.jsonl", &json_lines(&[("oak", n)]));
            await_stored(n);
            database.psql(then);
        }
        database.folder.append("in.jsonl", &json_lines(&[("oak", 3)]));
        if !is_lost {
            await_stored(3);
            continue;
        }
        job.fails_with(&["no longer holds"]);
        database.folder.job(&sql, &["--drain"]).fails_with(&["no longer holds"]);
        assert_eq!(database.psql("SELECT count(*) FROM @ WHERE n = 3"), "0");
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn starting_over_spares_a_row_that_took_the_place_of_one_of_the_job() {
    for columns in ["(k STRING, n INT)", "(k STRING PRIMARY KEY, n INT)"] {
        let database = Database::new();
        let sql = database.declare(columns) + WORDS + "INSERT INTO t SELECT * FROM s";
        database.folder.write("in.jsonl", json_lines(&[("oak", 1), ("yew", 2)])).job(&sql, &["--drain"]).exits(0);
        database.psql("DELETE FROM @ WHERE n = 1; INSERT INTO @ VALUES ('elm', 1)");
        database.folder.job(&sql, &["--drain", "--fresh"]).fails_with(&["did not write"]);
        assert_eq!(database.psql("SELECT k FROM @ ORDER BY k"), "elm\nyew");
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn an_added_column_is_added_to_an_own_table_and_refused_for_another() {
    for is_own in [true, false] {
        let database = Database::new();
        if !is_own {
            database.psql("CREATE TABLE @ (k text)");
        }
        let narrow = database.declare("(k STRING)") + WORDS + "INSERT INTO t SELECT k FROM s";
        let wide = database.declare("(k STRING, n INT)") + WORDS + "INSERT INTO t SELECT k, n FROM s";
        let open_line = r#"{"k": "yew", "n": 2}"#;
        database.folder.write("in.jsonl", json_lines(&[("oak", 1)]) + open_line).job(&narrow, &["--drain"]).exits(0);
        database.folder.append("in.jsonl", "\n");
        if is_own {
            database.folder.job(&wide, &["--drain"]).exits(0);
            assert_eq!(database.psql("SELECT * FROM @ ORDER BY k"), "oak|\nyew|2");
        } else {
            database.folder.job(&wide, &["--drain"]).fails_with(&["has no column `n`"]);
            database.folder.job(&narrow, &["--drain"]).exits(0);
            assert_eq!(database.psql("SELECT * FROM @ ORDER BY k"), "oak\nyew");
        }
    }
}
