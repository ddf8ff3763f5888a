//! A query for each streaming operator, filled in at random, so that every run of the tests reaches them all.

use std::fmt::Write as _;
use std::io::Write as _;
use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use fastrand::Rng;
use weir::{Mode, Options, Session};

use crate::support::{Folder, Row, answer};

/// `{name}` is one of that name's [`CHOICES`], and the same one throughout a query.
const QUERIES: &[&str] = &[
    "SELECT id, v * 2, upper(k) FROM {events}",
    "SELECT {key}, {aggregate}, {other} FROM {events} GROUP BY 1",
    "SELECT {aggregate}, {other} FROM {events}",
    "SELECT DISTINCT {key}, g FROM {events}",
    "SELECT {key}, count(*) n FROM {events} GROUP BY 1 HAVING n % 3 > 0",
    "SELECT k, g % 2, grouping(k), {aggregate} FROM {events} GROUP BY ROLLUP (k, g % 2)",
    "SELECT n % 4, count(*), max(m) FROM (SELECT g, count(*) n, min(v) m FROM {events} GROUP BY g) GROUP BY 1",
    "SELECT g, sum(v) s FROM {events} GROUP BY g ORDER BY s DESC, g LIMIT {n}",
    "SELECT id FROM {events} ORDER BY v, id LIMIT {n} OFFSET {n}",
    "SELECT g, {rank} OVER (ORDER BY n DESC{tie}), sum(n) OVER () FROM (SELECT g, g id, count(*) n FROM {events} GROUP BY g)",
    "SELECT window_start, window_end, {key}, {aggregate} FROM {window} GROUP BY 1, 2, 3",
    "SELECT window_end, {aggregate}, {other} FROM {window} WHERE {filter} GROUP BY window_end HAVING second(window_end) > 9",
    "SELECT window_start, region, count(*) FROM {window} w LEFT JOIN places p ON w.k = p.k GROUP BY window_start, region",
    "SELECT window_start, max(n), sum(n) FROM TUMBLE((SELECT {edge} t, k, count(*) n FROM {window} GROUP BY {edge}, k), t, INTERVAL '2' MINUTE) GROUP BY 1",
    "SELECT * FROM (SELECT *, {rank} OVER (PARTITION BY window_start ORDER BY n DESC{tie}) r FROM
       (SELECT window_start, g id, count(*) n FROM {window} GROUP BY window_start, g)) WHERE r <= {n}",
    "SELECT window_start, k, n / sum(n) OVER (PARTITION BY window_start) FROM (SELECT window_start, k, count(*) n FROM {window} GROUP BY 1, 2)",
    "SELECT id, r FROM (SELECT *, {rank} OVER (PARTITION BY {key} ORDER BY v DESC{tie}) r FROM {events}) WHERE r <= {n}",
    "SELECT g, id FROM (SELECT *, row_number() OVER (PARTITION BY g ORDER BY ts {direction}, id) r FROM {events}) WHERE r = 1",
    "SELECT id, {framed}, {running} FROM {events} WINDOW w AS (PARTITION BY {key} ORDER BY ts, id)",
    "SELECT id, {aggregate} OVER (PARTITION BY {key} ORDER BY ts RANGE BETWEEN INTERVAL '20' SECOND PRECEDING AND CURRENT ROW) FROM {events}",
    "SELECT id, sum(v) OVER (PARTITION BY k ORDER BY ts), rank() OVER (PARTITION BY k ORDER BY ts) FROM {events}",
    "SELECT id, lead(v) OVER (PARTITION BY g ORDER BY ts, id) FROM {events}",
    "SELECT window_start, sum(v) FROM TUMBLE((SELECT ts, v FROM {events} UNION ALL SELECT ts, w FROM b), ts, INTERVAL '30' SECOND) GROUP BY 1",
    "SELECT g FROM {events} {set} SELECT g + 3 FROM b WHERE w > 40",
    "SELECT id, region FROM {events} {join} JOIN places p ON a.k = p.k AND v > p.least",
    "SELECT id FROM {events} WHERE k {in} (SELECT k FROM places WHERE least {in} (5, 30))",
    "SELECT a.id, b.id FROM {events} {join} JOIN b ON a.g = b.g AND b.ts BETWEEN a.ts - INTERVAL '3' SECOND AND a.ts + INTERVAL '15' SECOND AND w < v",
    "SELECT a.id, w FROM {events} {join} JOIN b ON a.id = b.id + 7",
    "SELECT a.id, b.id FROM {events} {join} JOIN b ON a.g = b.g AND {band}",
    "SELECT id FROM {events} WHERE {exists} (SELECT 1 FROM b WHERE {band})",
    "SELECT id FROM {events} WHERE {exists} (SELECT 1 FROM b WHERE a.g = b.g AND b.ts >= a.ts AND b.ts < a.ts + INTERVAL '30' SECOND)",
    "SELECT id FROM {events} WHERE v {in} (SELECT w FROM b WHERE g = 1)",
    "SELECT window_start, count(*) FROM TUMBLE((SELECT a.ts FROM a JOIN b ON a.g = b.g AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '40' SECOND), ts, INTERVAL '20' SECOND) GROUP BY 1",
    "SELECT x.window_start, y.window_start, n, m FROM (SELECT window_start, g, count(*) n FROM TUMBLE(a, ts, INTERVAL '1' MINUTE) GROUP BY 1, 2) x {join} JOIN
       (SELECT window_start, g, sum(w) m FROM TUMBLE(b, ts, INTERVAL '1' MINUTE) GROUP BY 1, 2) y ON x.window_start = y.window_start AND x.g = y.g",
    "SELECT x.g, n, m FROM (SELECT g, count(*) n FROM {events} GROUP BY g) x {join} JOIN (SELECT g, max(w) m FROM b GROUP BY g) y ON x.g = y.g AND n < m",
    "SELECT id FROM {events} WHERE v = (SELECT max(w) - 1 FROM b)",
    "SELECT letter, count(*) FROM {events} LATERAL VIEW explode(split(k, '')) e AS letter GROUP BY letter",
];

const CHOICES: &[(&str, &[&str])] = &[
    ("events", &["a", "(SELECT * FROM a WHERE {filter}) a"]),
    ("filter", &["v > 20", "k <> 'ash' OR v IS NULL", "g % 3 <> 0 AND 60 / (g % 3) > v"]),
    ("key", &["k", "g", "v % 3", "concat(k, ' and a longer tail')"]),
    ("aggregate", &["count(*)", "sum(v)", "min(v)", "max(k)", "avg(v)", "count(v)"]),
    (
        "other",
        &[
            "count(DISTINCT v)",
            "median(v)",
            "approx_percentile(v, 0.3)",
            "collect_set(g)",
            "max_by(v, id)",
            "sum(v) FILTER (WHERE g > 4)",
            "round(stddev(v), 5)",
        ],
    ),
    (
        "window",
        &[
            "TUMBLE(a, ts, INTERVAL '25' SECOND)",
            "HOP(a, ts, INTERVAL '10' SECOND, INTERVAL '50' SECOND)",
            "HOP(a, ts, INTERVAL '14' SECOND, INTERVAL '35' SECOND)",
            "SESSION(a, ts, INTERVAL '6' SECOND)",
        ],
    ),
    ("edge", &["window_start", "window_end"]),
    ("rank", &["rank()", "dense_rank()"]),
    ("tie", &["", ", id"]),
    ("direction", &["ASC", "DESC"]),
    (
        "framed",
        &["lag(v) OVER w", "lag(v, 3, -1) OVER w", "max(v) OVER (PARTITION BY {key} ORDER BY ts, id ROWS 4 PRECEDING)"],
    ),
    ("running", &["row_number() OVER w", "sum(v) OVER w", "last(v, true) OVER w", "avg(v) OVER w"]),
    ("set", &["UNION", "UNION ALL", "EXCEPT", "INTERSECT"]),
    ("join", &["INNER", "LEFT", "RIGHT", "FULL"]),
    (
        "band",
        &[
            "b.ts > a.ts - INTERVAL '2' SECOND AND b.ts <= a.ts",
            "a.ts + INTERVAL '1' SECOND < b.ts - INTERVAL '1' SECOND AND b.ts < a.ts + INTERVAL '9' SECOND",
            "b.ts >= a.ts + INTERVAL '1' DAY - INTERVAL '23' HOUR - INTERVAL '59' MINUTE AND w = v + 1",
            "w BETWEEN v - 1 AND v + 2",
            "b.id > a.id AND b.id - 3 < a.id",
            "w < v AND b.g >= a.g",
        ],
    ),
    ("in", &["IN", "NOT IN"]),
    ("exists", &["EXISTS", "NOT EXISTS"]),
    ("n", &["1", "2", "5"]),
];

fn fill(query: &str, rng: &mut Rng) -> String {
    let mut query = query.to_owned();
    while let Some((name, choices)) = CHOICES.iter().find(|(name, _)| query.contains(&format!("{{{name}}}"))) {
        query = query.replace(&format!("{{{name}}}"), choices[rng.usize(..choices.len())]);
    }
    query
}

/// Rows up to 8 s out of order, which a watermark 10 s behind keeps.
fn rows(rng: &mut Rng) -> Vec<String> {
    let mut time = 0;
    let row = |id| {
        time += if rng.u8(..30) == 0 { rng.u32(..200) } else { rng.u32(..4) };
        let key = ["ash", "birch", "cedar", "\"elm,\nwych\"", ""][rng.usize(..5)];
        let value = rng.u32(..66);
        format!(
            "{id},{},{key},{},{}\n",
            time + rng.u32(..8),
            rng.u32(..9),
            if value < 60 { value.to_string() } else { String::new() }
        )
    };
    (0..200).map(row).collect()
}

/// Serves `rows` to one client, cut at random places. It lets the job catch up after each piece,
/// so that the cuts are where micro-batches end.
fn serve(rows: &[String], mut rng: Rng, session: Session) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let text = rows.concat();
    let address = format!("tcp://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut peer = listener.accept()?.0;
        let mut rest = text.as_bytes();
        let most = 200 << rng.u32(..5);
        peer.set_nodelay(true)?;
        while !rest.is_empty() {
            let piece = rest.split_off(..rng.usize(1..most).min(rest.len())).unwrap();
            let batches = session.summary().batches;
            let sent = Instant::now();
            peer.write_all(piece)?;
            while session.summary().batches == batches && sent.elapsed() < Duration::from_millis(20) {
                std::thread::yield_now();
            }
        }
        std::io::Result::Ok(())
    });
    address
}

fn declarations(folder: &Folder, [a, b]: [String; 2]) -> String {
    let mut sql = format!(
        "CREATE TABLE places (k STRING, region STRING, least INT) WITH (location = '{}');",
        folder.path("places.csv").display()
    );
    for (name, value, location) in [("a", "v", a), ("b", "w", b)] {
        let time = "ts AS timestamp(t), WATERMARK FOR ts AS ts - INTERVAL '10' SECOND";
        write!(sql, "CREATE STREAM {name} (id INT, t BIGINT, k STRING, g INT, {value} INT, {time}) WITH (location = '{location}');").unwrap();
    }
    sql
}

async fn sorted(session: &Session, sql: &str, case: &str) -> Vec<Row> {
    let mut rows = answer(session, sql).await.unwrap_or_else(|error| panic!("{case}: {error}")).unwrap();
    rows.sort();
    rows
}

fn seeds() -> std::ops::Range<usize> {
    0..std::env::var("WEIR_TEST_ROUNDS").map_or(4, |rounds| rounds.parse().unwrap()) * QUERIES.len()
}

const PLACES: &str = "ash,north,5\nbirch,south,30\nbirch,east,45\nfir,west,30\n";

/// Holds the batch answers of sessions with these `options` against those of a plain one.
#[cfg(feature = "cluster")]
pub async fn assert_equal_in_batch(options: Options) {
    for seed in seeds().take(seeds().len() / 2) {
        let mut rng = Rng::with_seed(seed as u64);
        let folder = Folder::new();
        let query = fill(QUERIES[seed % QUERIES.len()], &mut rng);
        for name in ["a/1.csv", "a/2.csv", "b/1.csv"].iter().skip(rng.usize(..2)) {
            folder.write(name, rows(&mut rng).concat());
        }
        folder.write("places.csv", PLACES);
        // Files repeat their ids, which break the ties of many queries.
        let declared = declarations(&folder, ["a", "b"].map(|name| folder.path(name).display().to_string()));
        let declared = declared.replacen("id INT", "own INT, id AS own + 1000 * int(right(_file, 5) = '2.csv')", 1);
        let sql = declared + &query;
        let case = format!("seed {seed}: {query}");
        let threads = NonZeroUsize::new(rng.usize(1..5)).unwrap();
        let [plain, other] = [Options::default(), Options { threads, ..options.clone() }]
            .map(|options| Session::new(Options { mode: Mode::Batch, ..options }).unwrap());
        assert_eq!(sorted(&other, &sql, &case).await, sorted(&plain, &sql, &case).await, "{case}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn streamed_equals_batch() {
    for seed in seeds() {
        let mut rng = Rng::with_seed(seed as u64);
        let folder = Folder::new();
        let query = fill(QUERIES[seed % QUERIES.len()], &mut rng);
        let inputs = [rows(&mut rng), rows(&mut rng)];
        folder.write("a.csv", inputs[0].concat()).write("b.csv", inputs[1].concat());
        folder.write("places.csv", PLACES);
        let files = ["a.csv", "b.csv"].map(|name| folder.path(name).display().to_string());
        let batch = Session::new(Options { mode: Mode::Batch, ..Options::default() }).unwrap();
        let want =
            sorted(&batch, &(declarations(&folder, files) + &query), &format!("seed {seed} in batch mode: {query}"))
                .await;

        for emit in ["", " EMIT CHANGES"] {
            let threads = NonZeroUsize::new(rng.usize(1..5)).unwrap();
            let session = Session::new(Options {
                mode: Mode::Drain,
                threads,
                rejects: Some(folder.path("rejects")),
                ..Options::default()
            })
            .unwrap();
            let feeds = inputs.each_ref().map(|rows| serve(rows, rng.fork(), session.clone()));
            let case = format!("seed {seed}: {query}{emit}");
            let got = sorted(&session, &format!("{}{query}{emit}", declarations(&folder, feeds)), &case).await;
            assert_eq!(folder.read("rejects"), "", "{case}");
            let only_in = |one: &[Row], other: &[Row]| {
                one.iter().filter(|row| !other.contains(row)).take(4).cloned().collect::<Vec<_>>()
            };
            assert!(
                got == want,
                "{case}\n{} rows for {}; extra {:?}; missing {:?}",
                got.len(),
                want.len(),
                only_in(&got, &want),
                only_in(&want, &got)
            );
        }
    }
}

/// The files grow by pieces that end anywhere, and each is drained by a new session from the checkpoint of the last.
#[tokio::test(flavor = "multi_thread")]
async fn resumed_equals_batch() {
    for seed in seeds() {
        let mut rng = Rng::with_seed(seed as u64);
        let folder = Folder::new();
        let query = fill(QUERIES[seed % QUERIES.len()], &mut rng);
        let inputs = [rows(&mut rng).concat(), rows(&mut rng).concat()];
        folder.write("a.csv", &inputs[0]).write("b.csv", &inputs[1]).write("places.csv", PLACES);
        let declared = declarations(&folder, ["a.csv", "b.csv"].map(|name| folder.path(name).display().to_string()));
        let batch = Session::new(Options { mode: Mode::Batch, ..Options::default() }).unwrap();
        let width = batch.query(format!("{declared}{query}").as_str()).await.unwrap().schema().fields().len();
        let columns: Vec<_> = (0..width).map(|column| format!("c{column} STRING")).collect();
        let format = ["json", "parquet"][rng.usize(..2)];
        let emit = ["", " EMIT CHANGES"][rng.usize(..2)];
        let job = |table: &str, other: &str| {
            let options = format!("location = '{}/', format = '{format}'", folder.path(table).display());
            format!(
                "{declared} CREATE TABLE {table} ({}) WITH ({options}); INSERT INTO {table} {query}{emit}; {other} SELECT * FROM {table}",
                columns.join(", ")
            )
        };
        let case = format!("seed {seed}: {query}{emit}");
        let want = sorted(&batch, &job("want", ""), &case).await;
        let mut got = Vec::new();

        for fifth in 1..=5 {
            for (name, text) in ["a.csv", "b.csv"].iter().zip(&inputs) {
                folder.write(
                    name,
                    &text[..if fifth == 5 { text.len() } else { text.len() * fifth / 5 - rng.usize(..300) }],
                );
            }
            let threads = NonZeroUsize::new(rng.usize(1..5)).unwrap();
            let state = Some(folder.path("state"));
            let session = Session::new(Options { mode: Mode::Drain, threads, state, ..Options::default() }).unwrap();
            // A statement that comes or goes calls for a snapshot.
            let other = ["", "SELECT id FROM a WHERE id < 0;"][rng.usize(..2)];
            got = sorted(&session, &job("got", other), &case).await;
        }
        assert_eq!(folder.read("state/rejects.jsonl"), "", "{case}");
        assert!(
            got == want,
            "{case}\n{} rows for {}: {:?}",
            got.len(),
            want.len(),
            got.iter().zip(&want).find(|(a, b)| a != b)
        );
    }
}
