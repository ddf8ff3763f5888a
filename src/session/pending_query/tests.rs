//! What is made from a streaming plan: pipelines, ids and fingerprints.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, TimestampMicrosecondArray};
use datafusion::arrow::compute::concat_batches;
use futures::TryStreamExt;

use super::PendingQuery;
use crate::batch::Bounded;
use crate::operators::{Round, Time};
use crate::planner::{Fingerprint, StreamingPlan, mark_event_times, nullable};
use crate::sql::Statement;
use crate::stream::{Pipeline, tree};
use crate::types::{SECOND, UTC};
use crate::{Options, Script, Session, cell_text};

const STREAM: &str = "CREATE STREAM s (ts TIMESTAMP, k BIGINT, WATERMARK FOR ts AS ts) WITH (location = 'unread.csv')";

async fn session() -> Session {
    let session = Session::new(Options::default()).unwrap();
    session.execute(STREAM).await.unwrap();
    session
}

async fn plan(session: &Session, sql: &str) -> Arc<StreamingPlan> {
    let (statement, origin) = Script::from(sql).parse(&HashMap::new()).unwrap().remove(0);
    let Statement::Query(query, emit) = statement else { panic!("{sql} is no query") };
    let (logical, _) = session.planning(&origin, |resolver| resolver.planner().query(query)).await.unwrap();
    PendingQuery::new(mark_event_times(logical).unwrap(), emit, &origin, session).unwrap().pipeline(true).unwrap().plan
}

/// Builds a pipeline, and loads its tables.
async fn build(session: &Session, plan: &Arc<StreamingPlan>) -> Pipeline {
    let pipeline = Pipeline::build(plan.clone(), &session.state()).unwrap();
    for (query, loaded) in &pipeline.tables {
        let rows = Bounded::plan(query.clone(), &session.state(), &session.context).await.unwrap().start().unwrap();
        let batches: Vec<_> = rows.try_collect().await.unwrap();
        let rows = concat_batches(&nullable(query.schema().as_arrow()), &batches).unwrap();
        loaded.set(rows).expect("no other pipeline has loaded it");
    }
    pipeline
}

/// Runs a micro-batch with the one row (`second`, `key`), whose time is also the watermark. Gives the changes as text.
fn feed(session: &Session, pipeline: &mut Pipeline, second: i64, key: i64) -> Vec<String> {
    let ts: ArrayRef = Arc::new(TimestampMicrosecondArray::from(vec![second * SECOND]).with_timezone(UTC));
    let k: ArrayRef = Arc::new(Int64Array::from(vec![key]));
    let row = RecordBatch::try_from_iter([("ts", ts), ("k", k)]).unwrap();
    let mut inputs = Vec::new();
    for branch in &pipeline.branches {
        let rows = branch.steps.apply(&row.project(&branch.columns).unwrap()).unwrap().counted();
        inputs.push(weir_core::Changes::inserts(vec![rows]));
    }
    let mut time = Time::new(vec![second * SECOND; inputs.len()], 0, false);
    let resources = session.context.resources(Arc::default());
    let mut round = Round { resources: &resources, time: &mut time, may_defer: false, failed: Vec::new() };
    let tree::RoundOutput { changes, is_complete } =
        tree::run_round(&mut pipeline.root, &mut inputs, &mut round).unwrap();
    assert!(is_complete);

    let mut lines = Vec::new();
    for (sign, batches) in [("-", &changes.deleted), ("+", &changes.inserted)] {
        for batch in batches {
            let columns: Vec<_> = batch.columns().iter().map(|column| cell_text(column).unwrap()).collect();
            lines.extend(
                (0..batch.num_rows())
                    .map(|row| format!("{sign}{:?}", columns.iter().map(|it| &it[row]).collect::<Vec<_>>())),
            );
        }
    }
    lines.sort();
    lines
}

/// Between them, these have every kind of node.
const QUERIES: [&str; 9] = [
    "SELECT k, count(DISTINCT ts) + 1 FROM s WHERE k > 0 GROUP BY k",
    "SELECT k, count(*) FROM TUMBLE(s, ts, INTERVAL '10' SECOND) GROUP BY window_start, k",
    "SELECT k, count(*) FROM HOP(s, ts, INTERVAL '10' SECOND, INTERVAL '20' SECOND) GROUP BY window_start, k",
    "SELECT window_end, k FROM SESSION(s, ts, INTERVAL '5' SECOND) GROUP BY window_end, k ORDER BY window_end",
    "SELECT a.ts, b.ts FROM s a JOIN s b ON a.k = b.k JOIN VALUES (1), (2) t(k) ON a.k = t.k",
    "SELECT t.k, s.ts FROM VALUES (1L), (2L) t(k) LEFT JOIN s ON t.k = s.k",
    "SELECT max(n) FROM (SELECT k, count(*) n FROM s GROUP BY k ORDER BY n DESC, k LIMIT 2)",
    "SELECT k, lag(ts) OVER (PARTITION BY k ORDER BY ts) FROM s LIMIT 3",
    "SELECT explode(array(k, 7L)) FROM s UNION ALL SELECT 8L",
];

#[tokio::test]
async fn pipelines_of_one_plan_are_independent() {
    let session = session().await;
    let rows = [(1, 1), (2, 2), (3, 1), (30, 1), (60, 2), (90, 1)];
    for sql in QUERIES {
        let shared = plan(&session, sql).await;
        let mut watched = build(&session, &shared).await;
        let mut other = build(&session, &shared).await;
        let mut alone = build(&session, &plan(&session, sql).await).await;
        let mut count = 0;
        for (second, key) in rows {
            // The other is far ahead in time, so a frontier that they shared would close every window.
            feed(&session, &mut other, second + 1000, key);
            feed(&session, &mut other, second + 1000, 2);
            let changes = feed(&session, &mut watched, second, key);
            assert_eq!(changes, feed(&session, &mut alone, second, key), "{sql}");
            count += changes.len();
        }
        assert!(count > 0, "{sql}");
        let metrics = |pipeline: &Pipeline| serde_json::to_string(&pipeline.metrics()).unwrap();
        assert_eq!(metrics(&watched), metrics(&alone), "{sql}");
        assert_ne!(metrics(&watched), metrics(&other), "{sql}");
    }
}

#[tokio::test]
async fn a_new_filter_leaves_the_ids_and_keys_of_operators_as_they_were() {
    let session = session().await;
    for filter in ["", "WHERE k > 0"] {
        let sql =
            format!("SELECT a.k, count(*) FROM (SELECT * FROM s {filter}) a JOIN s b ON a.ts = b.ts GROUP BY a.k");
        let plan = plan(&session, &sql).await;
        let mut operators = Vec::new();
        for node in plan.nodes() {
            operators.extend(node.operator_spec().map(|spec| (node.id.0, spec.kind().name, spec.key_columns(0))));
        }
        assert_eq!(operators, [(0, "join", vec![2]), (1, "changing aggregate", vec![0])]);
    }
}

async fn digests(session: &Session, sql: &str) -> Vec<u64> {
    Fingerprint::of(&*plan(session, sql).await).unwrap().digests()
}

/// Checkpoints hold these digests. If one changes, a job with such a query can no longer resume.
#[tokio::test]
async fn fingerprints_stay_as_they_are_stored() {
    let stored: [u32; QUERIES.len()] = [
        0x512f_9837,
        0x213c_453f,
        0x1414_f6c7,
        0x5a40_aeb5,
        0x63bd_1bc4,
        0xbc68_bfac,
        0x46d5_d0e4,
        0x6e76_e608,
        0x33d4_eb09,
    ];
    let session = session().await;
    for (sql, checksum) in QUERIES.into_iter().zip(stored) {
        let bytes: Vec<u8> = digests(&session, sql).await.into_iter().flat_map(u64::to_le_bytes).collect();
        assert_eq!(crc32fast::hash(&bytes), checksum, "{sql}");
    }
}

#[tokio::test]
async fn a_fingerprint_changes_with_what_the_state_depends_on() {
    let session = session().await;
    let counts = "(SELECT k, count(*) n FROM s GROUP BY k)";
    let tumble = "TUMBLE(s, ts, INTERVAL '1' DAY)";
    let harmless = [
        ("SELECT k AS ?, sum(k) FROM s GROUP BY k".to_owned(), ["a", "b"]),
        ("SELECT sum(k) FROM s WHERE k > ?".to_owned(), ["1", "2"]),
        ("SELECT k + ? FROM s".to_owned(), ["1", "2"]),
        (format!("SELECT sum(k) * ? FROM {tumble} GROUP BY window_start HAVING sum(k) > ?"), ["2", "3"]),
    ];
    let refused = [
        ("SELECT sum(?) FROM s".to_owned(), ["k - (k - 1)", "(k - k) - 1"]),
        ("SELECT count(? k) FROM s".to_owned(), ["", "DISTINCT"]),
        ("SELECT count(k) FILTER (WHERE k IN (1, 2, 3, 4, ?)) FROM s".to_owned(), ["5", "6"]),
        ("SELECT count(*) FROM s GROUP BY array_contains(array(1L, ?), k)".to_owned(), ["2L", "3L"]),
        ("SELECT count(*) FROM s GROUP BY string(k) LIKE ?".to_owned(), ["'1%2'", "'1%3'"]),
        ("SELECT count(*) FROM s GROUP BY ts + INTERVAL '1' ?".to_owned(), ["HOUR", "MINUTE"]),
        ("SELECT sum(k) OVER (ORDER BY ts ROWS ? PRECEDING) FROM s".to_owned(), ["1", "2"]),
        ("SELECT k FROM s ORDER BY k ? LIMIT 3".to_owned(), ["ASC", "DESC"]),
        ("SELECT k FROM s ? 3".to_owned(), ["LIMIT", "OFFSET"]),
        ("SELECT count(*) FROM SESSION(s, ts, INTERVAL '?' SECOND) GROUP BY window_end".to_owned(), ["1", "2"]),
        (format!("SELECT * FROM {counts} WHERE n > ?"), ["1", "2"]),
        ("SELECT t.k FROM VALUES (1L) t(k) LEFT JOIN s ON t.k = s.k WHERE coalesce(s.k, 0) < ?".to_owned(), ["1", "2"]),
    ];
    for (edits, is_same) in [(&harmless[..], true), (&refused[..], false)] {
        for (sql, [before, after]) in edits {
            let before = digests(&session, &sql.replace('?', before)).await;
            assert_eq!(before == digests(&session, &sql.replace('?', after)).await, is_same, "{sql}");
        }
    }
}

#[tokio::test]
async fn a_column_that_is_used_often_at_many_levels_has_a_short_definition() {
    let mut sql = "SELECT k FROM s".to_owned();
    for _ in 0..24 {
        sql = format!("SELECT CASE WHEN k > 1 THEN k + 1 ELSE k END AS k FROM ({sql})");
    }
    let session = session().await;
    let fingerprint = Fingerprint::of(&*plan(&session, &format!("SELECT max(k) FROM ({sql})")).await).unwrap();
    assert!(format!("{fingerprint:?}").len() < 5000);
}
