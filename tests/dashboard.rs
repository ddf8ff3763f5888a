//! The dashboard's answers over HTTP. `tests/clients/` looks at the page in a browser.

use std::io::{Read, Write};
use std::net::TcpStream;

use base64::Engine;
use serde_json::{Value, json};

use crate::support::*;

struct Site(String);

impl Site {
    fn of(process: &Process) -> Self {
        Self(process.await_notice("the dashboard is at http://").trim_end_matches('/').replace("0.0.0.0", "127.0.0.1"))
    }

    fn get(&self, path: &str, headers: &str) -> (u16, String) {
        let mut socket = TcpStream::connect(&self.0).unwrap();
        let mut answer = String::new();
        let host = if headers.contains("Host") { String::new() } else { format!("Host: {}\r\n", self.0) };
        write!(socket, "GET {path} HTTP/1.0\r\n{host}{headers}\r\n\r\n").unwrap();
        socket.read_to_string(&mut answer).unwrap();
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    #[track_caller]
    fn await_json(&self, path: &str, pointer: &str, want: Value) -> Value {
        let ask = || serde_json::from_str::<Value>(&self.get(path, "").1).unwrap_or_default();
        eventually(
            || Some(ask()).filter(|it| it.pointer(pointer) == Some(&want)),
            || format!("for {want} in {}", ask()),
        )
    }
}

fn login(user: &str, password: &str) -> String {
    format!("Authorization: Basic {}", base64::prelude::BASE64_STANDARD.encode(format!("{user}:{password}")))
}

const STREAM: &str =
    "CREATE STREAM s (t BIGINT, k STRING, n INT, ts AS timestamp(t), WATERMARK FOR ts AS ts) WITH (location = 'in/');";

#[test]
fn it_shows_results_steps_time_and_rejects() {
    let folder = Folder::new();
    folder.write("in/a.csv", "1,oak,1\n2,yew,2\n3,elm,-1\n61,oak,4\n5,oak,8\n62,oak,x\n");
    let sql = "SELECT window_start, k, sum(n) AS n FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) WHERE n > 0 GROUP BY 1, 2;
               SELECT k, count(*) AS trees FROM s GROUP BY k";
    let job =
        folder.write("job.sql", format!("{STREAM}{sql}")).start(&["run", "--ui", "0", "--no-ui-token", "job.sql"]);
    let site = Site::of(&job);
    let windows = site.await_json("/queries/1", "/open", json!([true, false, false]));
    assert_eq!((&windows["cells"][2], &windows["charts"][0]["kind"]), (&json!(["4", "1", "2"]), &json!("lines")));
    site.await_json("/queries/2", "/charts/0/series/0/y", json!([4.0, 1.0, 1.0]));
    site.await_json("/queries/2?key=YE", "/cells/0", json!(["yew"]));
    assert_eq!(site.get("/queries/2/rows.csv?key=oak", "").1, "k,trees\noak,4\n");

    let status = site.await_json(
        "/status",
        "/jobs/0/1/streams/0",
        json!({"name": "s", "watermark": 61_000_000, "slowest_input": "in/a.csv"}),
    );
    let kinds: Vec<_> = status["jobs"][0][1]["rejects"].as_array().unwrap().iter().map(|it| &it["kind"]).collect();
    assert_eq!(kinds, ["bad", "late"]);
    let steps = std::iter::successors(Some(&status["queries"][0][1]["pipeline"]), |step| step["inputs"].get(0));
    assert_eq!(steps.map(|step| &step["rows"]).collect::<Vec<_>>(), [2, 3, 4]);

    let metrics = site.get("/metrics", "").1;
    for line in
        ["weir_rows_read_total 6", "weir_rows_late_total 1", "weir_batch_latency_seconds_bucket{", "stream=\"s\"} 61\n"]
    {
        assert!(metrics.contains(line), "{line} in {metrics}");
    }
}

#[test]
fn it_shows_the_sizes_of_state_and_of_the_checkpoint() {
    let folder = Folder::new();
    folder.write("in/a.csv", "1,oak,1\n2,yew,2\n");
    let sql = format!("{STREAM} CREATE TABLE o WITH (location = 'o/') AS SELECT k, count(*) AS n FROM s GROUP BY k");
    let job = folder.job(&sql, &["--ui", "0", "--no-ui-token"]);
    let site = Site::of(&job);
    let gauges = [
        "weir_state_bytes",
        "weir_state_disk_bytes",
        "weir_checkpoint_size_bytes",
        "weir_checkpoint_written_bytes",
        "weir_checkpoint_duration_seconds",
        "weir_memory_reserved_bytes",
    ];
    for gauge in gauges {
        let is_set = |line: &str| line.starts_with(gauge) && !line.ends_with(" 0");
        eventually(|| site.get("/metrics", "").1.lines().any(is_set).then_some(()), || site.get("/metrics", "").1);
    }
    let status: Value = serde_json::from_str(&site.get("/status", "").1).unwrap();
    assert!(status["jobs"][0][1]["checkpoint"]["total_bytes"].as_u64() > Some(0), "{status}");

    let is_shown = |text: &String| text.contains("checkpoint: ") && !text.contains("and 0 B on disk");
    let check = || folder.start(&["check", "-e", &sql]).exits(0).stdout();
    let text = eventually(|| Some(check()).filter(is_shown), check);
    assert!(text.contains("B in memory and ") && text.contains(", and took "), "{text}");
}

#[test]
fn it_answers_no_other_site() {
    let folder = Folder::new();
    let job = folder.write("in/a.csv", "").job(&format!("{STREAM} SELECT * FROM s"), &["--ui", "0", "--no-ui-token"]);
    let site = Site::of(&job);
    for (headers, code) in [
        ("Host: localhost:1", 200),
        ("Host: rebound.example", 403),
        ("Origin: http://other.example", 403),
        ("Origin: null", 403),
    ] {
        assert_eq!(site.get("/status", headers).0, code, "{headers}");
    }
    folder.job("SELECT 1", &["--ui", "0.0.0.0:0"]).fails_with(&["needs a login", "WEIR_ADMIN_PASSWORD"]);
}

#[test]
fn under_serve_it_needs_a_login_and_a_role_sees_only_its_tables() {
    let folder = crate::serve::folder();
    let server = crate::serve::Server::start(&folder, &["job.sql", "-e", "CREATE TABLE copy AS SELECT * FROM trips"]);
    let site = Site::of(&server.process);
    let admin = login("admin", "admin-word");
    let analyst = login("analyst", "analyst-word");
    for (path, headers, code) in [
        ("/healthz", "", 200),
        ("/", "", 401),
        ("/metrics", "", 401),
        ("/queries/1", &login("analyst", "wrong"), 401),
        ("/queries/1", &analyst, 200),
        ("/queries/2", &analyst, 404),
        ("/queries/2/rows.csv", &analyst, 404),
        ("/metrics", &analyst, 403),
        ("/queries/2", &admin, 200),
        ("/metrics", &admin, 200),
    ] {
        assert_eq!(site.get(path, headers).0, code, "{path} {headers}");
    }
    let status = site.get("/status", &analyst).1;
    assert!(status.contains("summary") && !status.contains("trips") && !status.contains("copy"), "{status}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_that_is_idle_spills_for_another() {
    let folder = crate::serve::folder();
    folder.write("keys.csv", (0..30_000).map(|key| format!("{key}\n")).collect::<String>());
    let server = crate::serve::Server::start(&folder, &["--memory-limit", "4MB"]);
    let site = Site::of(&server.process);
    let gauge = |name: &str| {
        let metrics = site.get("/metrics", &login("admin", "admin-word")).1;
        metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok()).unwrap_or(f64::NAN)
    };
    let admin = server.client("admin").await;
    crate::serve::rows(&admin, "CREATE STREAM keys (k BIGINT) WITH (location = 'keys.csv')").await;
    for view in ["a", "b", "c"] {
        let create = format!("CREATE MATERIALIZED VIEW {view} AS SELECT k, count(*) AS n FROM keys GROUP BY k");
        crate::serve::rows(&admin, &create).await;
        crate::serve::await_rows(&admin, &format!("SELECT sum(n) FROM {view}"), &["30000"]);
    }
    let state = || ["a", "b", "c"].map(|view| gauge(&format!("weir_state_bytes{{query=\"{view}\"}}")));
    let is_shared = |state: &[f64; 3]| state.iter().sum::<f64>() <= 2e6 && state[0] <= 1e6;
    eventually(|| Some(state()).filter(is_shared), || format!("{:?}", state()));
}

#[test]
fn on_loopback_it_needs_the_token_in_its_address() {
    let folder = Folder::new();
    let job = folder.write("in/a.csv", "1,oak,1\n").job(&format!("{STREAM} SELECT k FROM s"), &["--ui", "0"]);
    let printed = job.await_notice("the dashboard is at http://");
    let (address, token) = printed.split_once("/?token=").unwrap();
    let site = Site(address.to_owned());
    site.await_json(&format!("/queries/1?key=o&token={token}"), "/cells/0", json!(["oak"]));
    for path in ["/", "/status", "/queries/1", "/queries/1/rows.csv"] {
        assert_eq!(site.get(path, "").0, 403, "{path}");
        assert_eq!(site.get(&format!("{path}?token={}", &token[1..]), "").0, 403, "{path}");
        assert_eq!(site.get(path, &format!("Authorization: Bearer {token}")).0, 200, "{path}");
    }
    let idle: Vec<_> = (0..140).map(|_| TcpStream::connect(address).unwrap()).collect();
    assert_eq!([site.get("/healthz", "").0, site.get("/metrics", "").0], [200, 200]);
    idle[0].set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
    assert_eq!((&idle[0]).read(&mut [0]).unwrap(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_role_sees_no_rows_that_its_table_no_longer_has() {
    let folder = crate::serve::folder();
    let tables = ["dropped", "replaced", "emptied", "revoked", "elsewhere", "kept"];
    let fill = |name: &str| format!("CREATE TABLE {name} AS SELECT * FROM trips; GRANT SELECT ON {name} TO analyst;");
    let job = format!("{} SELECT count(*) AS drained FROM kept", tables.map(fill).concat());
    let server = crate::serve::Server::start(&folder, &["job.sql", "--drain", "-e", &job]);
    eventually(|| server.process.stdout().contains("drained").then_some(()), || server.process.stderr());
    let site = Site::of(&server.process);
    let shown = || {
        let status = site.get("/status", &login("analyst", "analyst-word")).1;
        tables.into_iter().filter(|name| status.contains(name)).collect::<Vec<_>>()
    };
    assert_eq!(shown(), tables);
    let again =
        |name: &str| format!("DROP TABLE {name}; CREATE TABLE {name} (n INT); GRANT SELECT ON {name} TO analyst");
    let admin = server.client("admin").await;
    for sql in [
        again("dropped").as_str(),
        "CREATE OR REPLACE TABLE replaced AS SELECT 1 AS n",
        "TRUNCATE emptied",
        "REVOKE SELECT ON revoked FROM analyst",
    ] {
        crate::serve::rows(&admin, sql).await;
    }
    folder.job(&again("elsewhere"), &["--warehouse", ".weir/warehouse"]).exits(0);
    assert_eq!(shown(), ["kept"]);
    assert_eq!(site.get("/queries/2/rows.csv", &login("analyst", "analyst-word")).0, 404);
    assert_eq!(site.get("/status", &login("analyst", "guess")).0, 401);
    server.process.await_notice("a login to the dashboard as \"analyst\"");
}

#[test]
fn logs_are_json_on_request() {
    let folder = Folder::new();
    let job = folder
        .write("in/a.csv", "1,a,1\n2,b,x\n")
        .job(&format!("{STREAM} SELECT n FROM s; SELECT absent"), &["--batch", "--log-format", "json"]);
    let lines: Vec<Value> = job.exits(1).stderr().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((&lines[0]["level"], &lines[lines.len() - 1]["level"]), (&json!("WARN"), &json!("ERROR")));
}
