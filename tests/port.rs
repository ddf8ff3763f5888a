//! The settings and the limits of the PostgreSQL port. `tests/clients/test_postgres.py` has its values.

use std::io::{Read, Write};
use std::net::TcpStream;

use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, NoTls};

use crate::serve::{Server, await_rows, folder, refusal, rows};
use crate::support::*;

const TABLES: &str = "CREATE SCHEMA shop; CREATE TABLE t AS SELECT 1 AS n; CREATE TABLE shop.t AS SELECT 2 AS n";
const ENDLESS: &str = "WITH m AS (SELECT explode(sequence(1, 5000)) AS n)
                       SELECT max(a.n % b.n) FROM m a, m b, m c WHERE c.n + a.n > b.n";

fn start(folder: &Folder, arguments: &[&str]) -> Server {
    Server::start(folder, &[&["-e", TABLES, "-e", "CREATE ROLE analyst PASSWORD 'analyst-word'"], arguments].concat())
}

async fn with_options(server: &Server, options: &str) -> Result<Client, tokio_postgres::Error> {
    let mut config: tokio_postgres::Config = format!("postgres://admin:admin-word@{}/any", server.address).parse()?;
    let (client, connection) = config.options(options).connect(NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

#[tokio::test(flavor = "multi_thread")]
async fn settings_are_undone_as_in_postgresql() {
    let folder = folder();
    let server = start(&folder, &[]);
    for (messages, want) in [
        (&["SET search_path TO \"$user\", absent, shop"][..], "2"),
        (&["CREATE SCHEMA empty", "SET search_path TO empty, shop, public"], "2"),
        (&["SET search_path TO shop", "RESET search_path"], "1"),
        (&["SET search_path TO shop", "SET search_path TO DEFAULT"], "1"),
        (&["USE shop", "RESET ALL"], "1"),
        (&["SET SCHEMA 'shop'", "DISCARD ALL"], "1"),
        (&["CREATE TEMPORARY VIEW t AS SELECT 3 AS n", "DISCARD ALL"], "1"),
        (&["BEGIN", "SET LOCAL search_path TO shop"], "2"),
        (&["BEGIN", "SET LOCAL search_path TO shop", "COMMIT"], "1"),
        (&["BEGIN", "SET search_path TO shop", "COMMIT"], "2"),
        (&["BEGIN", "SET search_path TO shop", "ROLLBACK"], "1"),
        (&["BEGIN", "SET search_path TO shop", "SELECT absent", "COMMIT"], "1"),
        (&["BEGIN; SET search_path TO shop; SAVEPOINT s; USE public", "SELECT absent", "ROLLBACK TO s"], "2"),
        (&["SET search_path TO shop; SELECT absent"], "1"),
        (&["SET search_path TO shop", "SET search_path TO absent"], "2"),
    ] {
        let admin = server.client("admin").await;
        for message in messages {
            let fails = message.ends_with("absent");
            assert_eq!(admin.simple_query(message).await.is_err(), fails, "{message}");
        }
        assert_eq!(rows(&admin, "SELECT n FROM t").await, [want], "{messages:?}");
    }
    let admin = with_options(&server, "-c search_path=shop --timezone=asia/tokyo").await.unwrap();
    let ask = "SELECT n, hour(TIMESTAMP '2024-01-01 00:00:00Z') FROM t; SELECT current_schema(); SHOW TIME ZONE";
    assert_eq!(rows(&admin, ask).await, ["2,9", "shop", "Asia/Tokyo"]);
    assert_eq!(
        rows(&admin, &format!("SET TIME ZONE -3.5; USE public; {ask}")).await,
        ["1,20", "public", "<-03:30>+03:30"]
    );
    assert_eq!(rows(&admin, &format!("SET timezone = 'GMT-02:00'; {ask}")).await[0], "1,2");
    assert_eq!(rows(&admin, &format!("RESET ALL; {ask}")).await, ["2,9", "shop", "Asia/Tokyo"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_setting_that_cannot_be_applied_is_refused() {
    let folder = folder();
    let server = start(&folder, &[]);
    let admin = server.client("admin").await;
    for sql in [
        "SET client_encoding = 'LATIN1'",
        "SET DateStyle TO German",
        "SET standard_conforming_strings = off",
        "SET TIME ZONE 'Nowhere/Else'",
        "SET server_version = '9'",
        "SET no_such_thing = 1",
        "BEGIN ISOLATION LEVEL SERIALIZABLE",
    ] {
        refusal(&admin, sql).await;
    }
    for options in ["-c search_path=absent", "-c no_such_thing=1"] {
        assert!(with_options(&server, options).await.is_err_and(|error| error.as_db_error().is_some()), "{options}");
    }
    assert!(refusal(&server.client("analyst").await, "SET search_path TO shop").await.contains("3F000"));
    for sql in ["SET default_transaction_read_only = on", "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY"] {
        rows(&admin, sql).await;
        assert!(refusal(&admin, "DROP TABLE t").await.contains("25006"));
        rows(&admin, "RESET ALL").await;
    }
    rows(&admin, "DROP TABLE t").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_applies_whole_or_not_at_all() {
    let folder = folder();
    let server = start(&folder, &[]);
    let admin = server.client("admin").await;
    for sql in [
        "INSERT INTO t VALUES (5); SELECT 1 / 0",
        "INSERT INTO t VALUES (5); INSERT INTO t VALUES ('five')",
        "INSERT INTO t VALUES (5); ROLLBACK",
        "DROP TABLE t; GRANT SELECT ON absent TO analyst",
        "DROP TABLE t; SET search_path TO absent",
        "DROP TABLE t; SELEC",
        "CREATE OR REPLACE TABLE t AS SELECT 5 AS n; SELECT 1 / (n - 5) FROM t",
        "CREATE TABLE IF NOT EXISTS t (n INT); SELECT 1 / (n - 1) FROM t",
    ] {
        refusal(&admin, sql).await;
        assert_eq!(rows(&admin, "SELECT n FROM t").await, ["1"], "{sql}");
    }
    rows(&admin, "CREATE SCHEMA more; USE more; CREATE VIEW v AS SELECT 7; GRANT SELECT ON v TO analyst").await;
    assert_eq!(rows(&server.client("analyst").await, "SELECT * FROM more.v").await, ["7"]);
    assert_eq!(admin.execute("INSERT INTO shop.t SELECT explode(sequence(1, 3))", &[]).await.unwrap(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_message_has_created_is_dropped_if_it_fails() {
    let folder = folder();
    let server = start(&folder, &[]);
    let admin = server.client("admin").await;
    let making = "DROP TABLE IF EXISTS u; CREATE SCHEMA more; CREATE TABLE more.u (n INT); INSERT INTO more.u VALUES (1);
                  INSERT INTO more.u VALUES (2); CREATE VIEW w AS SELECT * FROM more.u; CREATE TEMPORARY TABLE x (n INT)";
    let error = refusal(&admin, &format!("{making}; SELECT 1 / (n - 2) FROM w")).await;
    assert!(error.contains("division by zero") && !error.contains("stay applied"), "{error}");
    for sql in ["USE more", "SELECT * FROM w", "SELECT * FROM x"] {
        assert!(refusal(&admin, sql).await.contains("unknown"), "{sql}");
    }
    assert_eq!(rows(&admin, &format!("{making}; SELECT sum(n) FROM w")).await, ["3"]);

    refusal(&admin, "CREATE TABLE kept AS SELECT 0 AS n; COMMIT; SELECT 1 / n FROM kept").await;
    assert_eq!(rows(&admin, "SELECT n FROM kept").await, ["0"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_view_is_not_taken_for_current() {
    let folder = folder();
    let stream = "CREATE STREAM s (n INT) WITH (location = 'n.csv', on_bad_row = 'fail')";
    let server = start(folder.write("n.csv", "1\n"), &["-e", stream]);
    let admin = server.client("admin").await;
    rows(&admin, "CREATE MATERIALIZED VIEW m AS SELECT sum(n) AS n FROM s").await;
    rows(&admin, "CREATE VIEW over_m AS SELECT * FROM m; GRANT SELECT ON m TO analyst").await;
    await_rows(&admin, "SELECT * FROM m", &["1"]);
    folder.append("n.csv", "secret\n");
    server.process.await_notice("the view m has stopped");
    assert!(refusal(&admin, "SELECT * FROM over_m").await.contains("secret"));
    let said = refusal(&server.client("analyst").await, "SELECT * FROM m").await;
    assert!(said.contains("out of date") && !said.contains("secret"), "{said}");
    folder.write("n.csv", "1\n2\n");
    rows(&admin, "CREATE OR REPLACE MATERIALIZED VIEW m AS SELECT sum(n) AS n FROM s").await;
    await_rows(&admin, "SELECT * FROM over_m", &["3"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_statement_has_a_time_that_a_role_cannot_raise() {
    let folder = folder();
    let server = start(&folder, &["--role-timeout", "1s"]);
    let analyst = server.client("analyst").await;
    assert!(refusal(&analyst, &format!("SET statement_timeout = 0; {ENDLESS}")).await.contains("statement timeout"));
    let admin = server.client("admin").await;
    assert_eq!(rows(&admin, "SHOW statement_timeout").await, ["0"]);
    rows(&admin, "SET statement_timeout = '0.5s'").await;
    assert_eq!(admin.query(ENDLESS, &[]).await.unwrap_err().code(), Some(&SqlState::QUERY_CANCELED));
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_connections_lock_nobody_out_and_large_messages_are_refused() {
    let folder = folder();
    let server = start(&folder, &[]);
    let mut idle: Vec<_> = (0..140).map(|_| TcpStream::connect(&server.address).unwrap()).collect();
    let analyst = server.client("analyst").await;
    idle[0].set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);

    let mut early = TcpStream::connect(&server.address).unwrap();
    early.write_all(&[0, 1, 0, 0, 0, 3, 0, 0]).unwrap();
    let mut answer = Vec::new();
    early.read_to_end(&mut answer).unwrap();
    assert!(!answer.starts_with(b"R"));

    let long = "x".repeat(2 << 20);
    let repeated = analyst.prepare_typed(&format!("SELECT {}", ["$1"; 20].join(" || ")), &[Type::TEXT]).await.unwrap();
    assert!(format!("{:?}", analyst.query(&repeated, &[&long]).await.unwrap_err()).contains("32 MiB"));
    assert!(refusal(&analyst, &long.repeat(9)).await.contains("over the limit"));

    assert!(server.log_in("analyst", "guess-word").await.is_err());
    assert!(server.process.await_notice("a login to the PostgreSQL port as \"analyst\"").contains("127.0.0.1"));
    assert!(!server.process.stderr().contains("guess-word"));
}

#[tokio::test(flavor = "multi_thread")]
async fn admin_gets_in_when_the_roles_have_every_other_connection() {
    let folder = folder();
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "ulimit -n 96 && exec \"$@\"", "sh"]).arg(binary()).current_dir(folder.path(""));
    command.args(["serve", "--postgres", "0", "--ui", "0", "-e", "CREATE ROLE analyst PASSWORD 'analyst-word'"]);
    command.envs(folder.variables.clone());
    let process = Process::start(command);
    let server = Server { address: process.await_notice("clients can connect to "), process };
    let mut clients = Vec::new();
    let error = loop {
        match server.log_in("analyst", "analyst-word").await {
            Ok(client) => clients.push(client),
            Err(error) => break error,
        }
    };
    assert_eq!((error.code(), clients.len()), (Some(&SqlState::TOO_MANY_CONNECTIONS), 9));
    assert_eq!(rows(&server.client("admin").await, "SELECT 1").await, ["1"]);
}
