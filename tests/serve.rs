//! `weir serve`, through a PostgreSQL client. `tests/clients/` has psql, psycopg and JDBC.

use nix::sys::signal::Signal;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::support::*;

pub const JOB: &str = "
    CREATE STREAM trips (vendor STRING, riders INT) WITH (location = 'in/');
    CREATE MATERIALIZED VIEW summary AS SELECT vendor, sum(riders) AS riders FROM trips GROUP BY vendor;
    CREATE TABLE staff (name STRING, pay INT, is_public BOOLEAN) WITH (location = 'staff.csv');
    CREATE VIEW known AS SELECT name FROM staff WHERE is_public;
    CREATE SCHEMA vault; CREATE TABLE vault.summary AS SELECT 'hidden' AS word;
    CREATE ROLE analyst PASSWORD '${env:ANALYST}';
    GRANT SELECT ON summary, known TO analyst;";

pub fn folder() -> Folder {
    let mut folder = Folder::new();
    folder.variables = vec![("WEIR_ADMIN_PASSWORD", "admin-word".into()), ("ANALYST", "analyst-word".into())];
    folder
        .write("job.sql", JOB)
        .write("in/1.csv", "CMT,1\nVTS,2\nCMT,3\n")
        .write("staff.csv", "open,1,true\nhidden,2,false\n");
    folder
}

pub struct Server {
    pub process: Process,
    pub address: String,
}

impl Server {
    pub fn start(folder: &Folder, arguments: &[&str]) -> Self {
        let process = folder.start(&[&["serve", "--postgres", "0", "--ui", "0"], arguments].concat());
        Self { address: process.await_notice("clients can connect to "), process }
    }

    pub async fn log_in(&self, user: &str, password: &str) -> Result<Client, tokio_postgres::Error> {
        let (client, connection) =
            tokio_postgres::connect(&format!("postgres://{user}:{password}@{}/any", self.address), NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    pub async fn client(&self, user: &str) -> Client {
        self.log_in(user, &format!("{user}-word")).await.unwrap()
    }
}

pub async fn rows(client: &Client, sql: &str) -> Vec<String> {
    let text = |message| match message {
        SimpleQueryMessage::Row(row) => {
            Some((0..row.len()).map(|it| row.get(it).unwrap_or("NULL")).collect::<Vec<_>>().join(","))
        }
        _ => None,
    };
    client
        .simple_query(sql)
        .await
        .unwrap_or_else(|error| panic!("{sql}: {error:?}"))
        .into_iter()
        .filter_map(text)
        .collect()
}

pub async fn refusal(client: &Client, sql: &str) -> String {
    let error = client.simple_query(sql).await.expect_err(sql);
    format!("{:?}", error.as_db_error().expect(sql))
}

#[track_caller]
pub fn await_rows(client: &Client, sql: &str, want: &[&str]) {
    let ask = || tokio::task::block_in_place(|| futures::executor::block_on(rows(client, sql)));
    eventually(|| (ask() == want).then_some(()), || format!("for {want:?}, with {:?}", ask()));
}

#[tokio::test(flavor = "multi_thread")]
async fn nobody_gets_in_without_the_password() {
    let mut folder = folder();
    folder.variables.remove(0);
    let server = Server::start(&folder, &["job.sql"]);
    for (user, password) in
        [("analyst", "wrong"), ("analyst", ""), ("nobody", "analyst-word"), ("admin", "admin-word"), ("admin", "")]
    {
        assert!(server.log_in(user, password).await.is_err(), "{user} {password}");
    }
    assert_eq!(rows(&server.client("analyst").await, "SELECT 1").await, ["1"]);
    assert_hidden("analyst-word", &folder.path(""), &[server.process.stderr()]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_role_reads_what_it_is_granted_by_no_other_route() {
    let folder = folder();
    let server = Server::start(&folder, &["job.sql"]);
    let analyst = server.client("analyst").await;
    let admin = server.client("admin").await;
    await_rows(&analyst, "SELECT * FROM public.\"summary\" ORDER BY 1", &["CMT,4", "VTS,2"]);
    for sql in [
        "SELECT * FROM staff",
        "SELECT * FROM absent",
        "SELECT * FROM vault.summary",
        "SELECT * FROM trips",
        "SELECT (SELECT max(pay) FROM staff)",
        "SELECT * FROM summary JOIN staff ON true",
        "SELECT vendor FROM summary WHERE EXISTS (SELECT 1 FROM staff) ",
        "SELECT vendor FROM summary UNION SELECT name FROM staff",
        "WITH summary AS (SELECT * FROM staff) SELECT * FROM summary",
        "SELECT * FROM TUMBLE(trips, _arrived, INTERVAL '1' SECOND)",
        "SELECT * FROM 'staff.csv'",
        "SELECT * FROM '.weir/warehouse/catalog.json'",
        "SELECT * FROM 'tcp://127.0.0.1:1'",
        "DESCRIBE staff",
        "DESCRIBE 'staff.csv'",
        "DESCRIBE SELECT * FROM staff",
        "EXPLAIN SELECT * FROM summary",
        "SHOW CREATE VIEW known",
        "SHOW PARTITIONS staff",
        "SHOW TABLES IN vault",
        "SHOW GRANTS",
        "USE vault",
        "COPY summary TO 'out.csv'",
        "INSERT INTO summary VALUES ('x', 1)",
        "LOAD DATA INPATH 'staff.csv' INTO TABLE summary",
        "TRUNCATE summary",
        "CREATE TEMPORARY VIEW mine AS SELECT 1",
        "CREATE TEMPORARY TABLE mine WITH (location = 'staff.csv')",
        "CREATE MATERIALIZED VIEW mine AS SELECT * FROM trips",
        "CREATE SCHEMA mine",
        "DROP TABLE summary",
        "CREATE ROLE other PASSWORD 'x'",
        "ALTER ROLE analyst PASSWORD 'x'",
        "GRANT SELECT ON staff TO analyst",
    ] {
        let said = refusal(&analyst, sql).await;
        assert!(said.contains("42501") && !said.contains("did you mean"), "{sql}: {said}");
    }
    for sql in [
        "SELECT _file FROM summary",
        "SELECT pay FROM known",
        "SELECT * FROM \"staff.csv\"",
        "SET ROLE admin",
        "SELECT * FROM pg_catalog.pg_class, staff",
        "SELECT * FROM pg_catalog.pg_class, summary",
        "SELECT * FROM pg_catalog.pg_class, 'staff.csv'",
        "SELECT relname INTO mine FROM pg_catalog.pg_class",
    ] {
        refusal(&analyst, sql).await;
    }
    assert_eq!(rows(&analyst, "SELECT '${env:WEIR_ADMIN_PASSWORD}'").await, ["${env:WEIR_ADMIN_PASSWORD}"]);
    assert_eq!(rows(&analyst, "SHOW TABLES").await, ["default,known,view", "default,summary,table"]);
    let listed =
        "SELECT table_name FROM information_schema.tables WHERE table_schema IN ('public', 'vault') ORDER BY 1";
    assert_eq!(rows(&analyst, listed).await, ["known", "summary"]);
    let probe = "SELECT name FROM known WHERE if(name = 'open', true, raise_error(name) IS NULL)";
    assert_eq!(rows(&analyst, probe).await, ["open"]);

    folder.append("staff.csv", "hidden,much,false\n");
    rows(&admin, "CREATE OR REPLACE VIEW known AS SELECT name FROM staff WHERE pay = 1").await;
    let said = refusal(&analyst, "SELECT * FROM known").await;
    assert!(!said.contains("much") && !said.contains("staff"), "{said}");
    rows(&admin, "REVOKE SELECT ON summary FROM analyst; DROP VIEW known; CREATE VIEW known AS SELECT * FROM staff")
        .await;
    for table in ["summary", "known"] {
        assert!(refusal(&analyst, &format!("SELECT * FROM {table}")).await.contains("42501"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_that_a_client_creates_follows_its_stream_through_a_restart() {
    let folder = folder();
    let server = Server::start(&folder, &["job.sql"]);
    let admin = server.client("admin").await;
    assert!(refusal(&admin, "SELECT * FROM trips").await.contains("MATERIALIZED VIEW"));
    assert!(refusal(&admin, "DROP MATERIALIZED VIEW summary").await.contains("server's job"));
    for sql in ["TRUNCATE summary", "COPY summary TO STDOUT"] {
        refusal(&admin, sql).await;
    }
    rows(&admin, "CREATE MATERIALIZED VIEW total AS SELECT sum(riders) AS n FROM trips").await;
    await_rows(&admin, "SELECT * FROM total", &["6"]);
    server.process.signal(Signal::SIGTERM).exits(0);

    let server = Server::start(folder.write("in/2.csv", "CMT,10\n"), &["job.sql"]);
    let admin = server.client("admin").await;
    await_rows(&admin, "SELECT n, riders FROM total, summary WHERE vendor = 'CMT'", &["16,14"]);
    refusal(&admin, "CREATE OR REPLACE MATERIALIZED VIEW total AS SELECT absent FROM trips").await;
    refusal(&admin, "CREATE OR REPLACE VIEW total AS SELECT absent FROM trips").await;
    assert!(refusal(&admin, "DROP STREAM trips").await.contains("`total` needs this"));
    folder.write("in/3.csv", "CMT,0\nVTS,4\n");
    await_rows(&admin, "SELECT n AS version FROM total", &["20"]);
    rows(&admin, "SET SESSION TIME ZONE 'Asia/Tokyo'").await;
    assert_eq!(rows(&admin, "SELECT current_timezone() AS version, 7 / 2").await, ["Asia/Tokyo,3.5"]);
    rows(&admin, "CREATE OR REPLACE MATERIALIZED VIEW total AS SELECT count(*) AS trips FROM trips").await;
    await_rows(&admin, "SELECT trips FROM total", &["6"]);
    rows(&admin, "DROP MATERIALIZED VIEW total; CREATE MATERIALIZED VIEW total AS SELECT max(riders) FROM trips").await;
    await_rows(&admin, "SELECT * FROM total", &["10"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_heavy_query_holds_no_stream_back_and_can_be_cancelled() {
    let folder = folder();
    let server = Server::start(&folder, &["job.sql"]);
    let busy = server.client("analyst").await;
    let analyst = server.client("analyst").await;
    let cancel = busy.cancel_token();
    let many = "(SELECT explode(sequence(1, 5000)) AS n)";
    let heavy = tokio::spawn(async move {
        let error = busy
            .query(&format!("SELECT max(a.n % b.n) FROM {many} a, {many} b, {many} c WHERE c.n + a.n > b.n"), &[])
            .await
            .unwrap_err();
        (error.code().cloned(), rows(&busy, "SELECT 1").await)
    });
    folder.write("in/2.csv", "DDS,7\n");
    await_rows(&analyst, "SELECT riders FROM summary WHERE vendor = 'DDS'", &["7"]);
    cancel.cancel_query(NoTls).await.unwrap();
    assert_eq!(heavy.await.unwrap(), (Some(SqlState::QUERY_CANCELED), vec!["1".to_owned()]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parameter_is_a_value_and_a_transaction_only_reads() {
    let folder = folder();
    let server = Server::start(&folder, &["job.sql"]);
    let admin = server.client("admin").await;
    let odd = "it's \\ ${env:ANALYST} $1; --";
    assert_eq!(admin.query_one("SELECT $1", &[&odd]).await.unwrap().get::<_, &str>(0), odd);
    assert_eq!(rows(&admin, "SELECT r'a\\b', array(1, 2), NULL; SELECT 2").await, ["a\\b,[1,2],NULL", "2"]);
    assert!(refusal(&admin, "BEGIN; DROP VIEW known").await.contains("autocommit"));
    assert_eq!(rows(&admin, "ROLLBACK; SELECT * FROM known").await, ["open"]);
}
