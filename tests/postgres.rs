//! PostgreSQL as a source and a sink.

use std::process::Command;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use crate::support::*;

/// Held for writing while the server is restarted.
static SERVER: RwLock<()> = RwLock::new(());

/// A table of its own on the test server.
pub struct Database {
    pub folder: Folder,
    url: String,
    table: String,
    up: Option<RwLockReadGuard<'static, ()>>,
}

impl Database {
    pub fn new() -> Option<Self> {
        let up = Some(SERVER.read().unwrap_or_else(PoisonError::into_inner));
        Some(Self { folder: Folder::new(), url: server("WEIR_TEST_POSTGRES")?, table: unique(), up })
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
fn values_of_each_type_come_back_as_they_went() {
    let Some(database) = Database::new() else { return };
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
fn a_table_joins_a_file_and_is_asked_only_for_what_is_needed() {
    let Some(database) = Database::new() else { return };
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
fn a_bounded_write_upserts_and_is_whole_or_nothing() {
    let Some(database) = Database::new() else { return };
    let columns = "(k STRING PRIMARY KEY, n INT)";
    database.rows(columns, "INSERT INTO t VALUES ('oak', 1), ('yew', 2), ('oak', 3); INSERT INTO t VALUES ('yew', 4)");
    let failing =
        database.declare(columns) + "INSERT OVERWRITE t SELECT string(id), 1 DIV (90000 - id) FROM range(100000)";
    database.folder.job(&failing, &[]).fails_with(&["division by zero"]);
    assert_eq!(database.psql("SELECT * FROM @ ORDER BY k"), "oak|3\nyew|4");
}

#[test]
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
        let Some(database) = Database::new() else { return };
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
fn tls_checks_as_much_as_it_is_asked_to_and_no_password_shows() {
    let Some((mut database, certificate)) = Database::new().zip(server("WEIR_TEST_POSTGRES_CERTIFICATE")) else {
        return;
    };
    let (url, sql) = (database.url.clone(), "INSERT INTO t VALUES (1); SELECT count(*) > 0 FROM t");
    let password = url.split([':', '@']).nth(2).unwrap().to_owned();
    let cases = [
        (url.clone() + "?sslmode=require", true),
        (format!("{url}?sslmode=verify-ca&sslrootcert={certificate}"), true),
        (format!("{}?sslmode=verify-full&sslrootcert={certificate}", url.replace("127.0.0.1", "localhost")), true),
        (format!("{url}?sslmode=verify-full&sslrootcert={certificate}"), false),
        (url.clone() + "?sslmode=verify-ca", false),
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
fn a_job_goes_on_through_restarts_of_the_server() {
    let Some((mut database, restart)) = Database::new().zip(server("WEIR_TEST_POSTGRES_RESTART")) else { return };
    database.up = None;
    let _alone = SERVER.write();
    let sql = database.declare("(n BIGINT)")
        + "CREATE STREAM s (n BIGINT) WITH (location = 'in.csv'); INSERT INTO t SELECT n FROM s";
    let (job, mut moments) = (database.folder.write("in.csv", "").job(&sql, &[]), fastrand::Rng::with_seed(1));
    let restarts: u64 = std::env::var("WEIR_TEST_KILLS").map_or(2, |it| it.parse().unwrap());
    for round in 0..restarts {
        database.folder.append("in.csv", &(0..20_000).map(|n| format!("{}\n", 20_000 * round + n)).collect::<String>());
        std::thread::sleep(std::time::Duration::from_millis(moments.u64(..900)));
        assert!(Command::new("sh").args(["-c", &restart]).status().unwrap().success());
    }
    let (count, want) =
        (|| database.psql("SELECT count(*), count(DISTINCT n) FROM @"), format!("{0}|{0}", 20_000 * restarts));
    eventually(|| (count() == want).then_some(()), || count() + &job.stderr());
    let job = job.signal(nix::sys::signal::Signal::SIGTERM).exits(0);
    assert_eq!(count(), want);
    assert_hidden(database.url.split([':', '@']).nth(2).unwrap(), &database.folder.path(".weir"), &[job.stderr()]);
}
