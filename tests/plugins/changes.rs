//! A source that deletes rows. Its scan gives the rows that are left, so batch mode is the oracle.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use weir::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use weir::connectors::*;
use weir::{Mode, Options, Result, Session};

use crate::support::{Folder, Process, Row, answer, eventually};

const STREAM: &str = "CREATE STREAM s (id BIGINT, k STRING, n BIGINT) WITH (location = 'ledger://');
    CREATE TEMPORARY VIEW names AS SELECT * FROM VALUES ('a', 'ash'), ('b', 'beech') v(k, name);";

const QUERIES: [&str; 13] = [
    "SELECT * FROM s",
    "SELECT k, n + 1 FROM s WHERE n % 2 = 0",
    "SELECT count(*) FROM s",
    "SELECT k, count(*), sum(n), max(n), count(DISTINCT n) FROM s GROUP BY k",
    "SELECT DISTINCT k FROM s WHERE n < 3",
    "SELECT id, name FROM s LEFT JOIN names USING (k)",
    "SELECT a.id, b.k FROM s a LEFT JOIN s b ON a.n = b.id",
    "SELECT id FROM s WHERE id NOT IN (SELECT n FROM s)",
    "SELECT id, k, n FROM s ORDER BY n DESC, id, k LIMIT 3",
    "SELECT k, n FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY n) r FROM s) WHERE r <= 2",
    "SELECT n FROM s UNION ALL SELECT explode(array(id, n)) FROM s",
    "SELECT window_start, sum(n) FROM TUMBLE((SELECT n, timestamp(id) ts FROM s), ts, INTERVAL '5' SECOND) GROUP BY 1",
    "SELECT window_start, sum(n) FROM HOP((SELECT n, timestamp(id) ts FROM s), ts, INTERVAL '2' SECOND,
     INTERVAL '4' SECOND) GROUP BY 1",
];

/// The source pauses after this many entries, so that they fall into several micro-batches.
const ENTRIES_PER_BURST: usize = 7;

type Record = (i64, &'static str, i64);

/// What one send deletes and inserts.
#[derive(Clone, Default)]
struct Entry {
    deleted: Vec<Record>,
    inserted: Vec<Record>,
}

/// `ledger://`, whose position is the number of entries that it has sent.
#[derive(Clone)]
struct Ledger {
    entries: Vec<Entry>,
    payload: Payload,
    prints_commits: bool,
}

impl Ledger {
    fn of(entries: Vec<Entry>) -> Self {
        Self { entries, payload: Payload::Changes, prints_commits: false }
    }

    /// Inserts, deletes and updates of a few rows, some of them equal. A longer ledger starts as a shorter one does.
    fn random(length: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut rows: Vec<Record> = Vec::new();
        let mut entries = Vec::new();
        for _ in 0..length {
            let mut entry = Entry::default();
            for _ in 0..random.usize(..3) {
                entry.inserted.push((random.i64(0..12), ["a", "b", "c"][random.usize(..3)], random.i64(0..8)));
            }
            rows.extend(&entry.inserted);
            while random.usize(..40) < rows.len() {
                entry.deleted.push(rows.swap_remove(random.usize(..rows.len())));
            }
            entries.push(entry);
        }
        Self::of(entries)
    }
}

fn batch(records: &[Record]) -> RecordBatch {
    let id: ArrayRef = Arc::new(Int64Array::from_iter_values(records.iter().map(|record| record.0)));
    let k: ArrayRef = Arc::new(StringArray::from_iter_values(records.iter().map(|record| record.1)));
    let n: ArrayRef = Arc::new(Int64Array::from_iter_values(records.iter().map(|record| record.2)));
    RecordBatch::try_from_iter([("id", id), ("k", k), ("n", n)]).unwrap()
}

impl Connector for Ledger {
    fn schemes(&self) -> &[&str] {
        &["ledger"]
    }

    fn table(&self, _: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        Ok(Arc::new(self.clone()))
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the ledger")
    }
}

#[async_trait]
impl ExternalTable for Ledger {
    fn capabilities(&self) -> Capabilities {
        Capabilities { payload: self.payload, takes_start: true, ..Capabilities::TOPIC }
    }

    fn scan(&self, _: &ScanRequest) -> Result<Box<dyn TableScan>> {
        Ok(Box::new(self.clone()))
    }

    async fn stream(&self, mut context: SourceContext) -> Result<()> {
        let mut partition = context.open_partitions(&["log"]).await?.remove(0);
        let start: usize = partition.start_position()?.unwrap_or(0);
        for index in start..self.entries.len() {
            let Entry { deleted, inserted } = &self.entries[index];
            let changes = Changes { deleted: vec![batch(deleted)], inserted: vec![batch(inserted)] };
            partition.send_changes(changes, &(index + 1)).await?;
            if (index + 1).is_multiple_of(ENTRIES_PER_BURST) {
                tokio::time::sleep(Duration::from_millis(3)).await;
            }
        }
        partition.caught_up().await?;
        if context.follows() {
            std::future::pending::<()>().await;
        }
        Ok(())
    }

    fn committed(&self, positions: &[(String, Position)]) -> Result<()> {
        if self.prints_commits {
            println!("\ncommitted {}", positions[0].1.get::<usize>()?);
        }
        Ok(())
    }
}

#[async_trait]
impl TableScan for Ledger {
    async fn run(&self, mut context: SourceContext) -> Result<()> {
        let mut rows: Vec<Record> = Vec::new();
        for entry in &self.entries {
            rows.extend(&entry.inserted);
            for deleted in &entry.deleted {
                let index = rows.iter().position(|row| row == deleted).unwrap();
                rows.remove(index);
            }
        }
        let mut partition = context.open_partitions(&["rows"]).await?.remove(0);
        partition.send_rows(batch(&rows), &()).await
    }
}

fn options(ledger: &Ledger, mode: Mode, folder: &Path) -> Options {
    let mut options = Options { mode, rejects: Some(folder.join("rejects")), ..Options::default() };
    options.connectors.register(ledger.clone()).unwrap();
    options
}

/// The last query's rows, sorted. It fails if a row is deleted before it has been inserted.
async fn rows(options: Options, sql: &str) -> Result<Vec<Row>> {
    let mut rows = answer(&Session::new(options)?, sql).await?.unwrap_or_default();
    rows.sort();
    Ok(rows)
}

#[tokio::test(flavor = "multi_thread")]
async fn queries_on_changes_equal_batch_mode() {
    let folder = Folder::new();
    let ledger = Ledger::random(120);
    for query in QUERIES {
        let sql = format!("{STREAM} {query}");
        let expected = rows(options(&ledger, Mode::Batch, &folder.path("")), &sql).await.expect(query);
        assert!(!expected.is_empty(), "{query}");
        // With a long trigger, most rows come and go within one micro-batch.
        for trigger in [None, Some(Duration::from_millis(50))] {
            let options = Options { trigger, ..options(&ledger, Mode::Drain, &folder.path("")) };
            assert_eq!(rows(options, &sql).await.expect(query), expected, "{query}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_row_is_set_aside_with_its_delete() {
    let folder = Folder::new();
    let ledger = Ledger::of(vec![
        Entry { deleted: vec![], inserted: vec![(1, "a", 0), (2, "a", 2), (3, "a", 3)] },
        Entry { deleted: vec![(1, "a", 0), (2, "a", 2)], inserted: vec![(4, "a", 0), (5, "a", 6)] },
    ]);
    let sql = format!("{STREAM} SELECT id, 6 DIV n FROM s");
    assert_eq!(rows(options(&ledger, Mode::Drain, &folder.path("")), &sql).await.unwrap(), [["3", "2"], ["5", "1"]]);
    assert_eq!(folder.json("rejects").len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_cannot_be_retracted_is_refused() {
    let folder = Folder::new();
    let refusal = async |ledger: &Ledger, columns: &str, more: &str, query: &str| {
        let sql = format!("CREATE STREAM s (id BIGINT{columns}) WITH (location = 'ledger://'{more}); {query}");
        rows(options(ledger, Mode::Drain, &folder.path("")), &sql).await.unwrap_err().message().to_owned()
    };
    let ledger = Ledger::random(50);
    let by_session = "SELECT count(*) FROM SESSION(s, ts, INTERVAL '1' SECOND) GROUP BY window_start";
    let by_arrival = "SELECT count(*) FROM TUMBLE(s, _arrived, INTERVAL '1' SECOND) GROUP BY window_start";
    for (columns, more, query, words) in [
        (", ts AS timestamp(id), WATERMARK FOR ts AS ts", "", "SELECT * FROM s", "no watermark"),
        (", ts AS timestamp(id)", "", by_session, "SESSION cannot be put on `s`"),
        ("", "", by_arrival, "`_arrived` of its insert"),
        (", luck AS rand()", "", "SELECT * FROM s", "`luck` of its insert"),
        ("", ", start = 'latest'", "SELECT * FROM s", "from its start"),
        ("", "", "SELECT * FROM s EMIT FINAL", "EMIT FINAL"),
    ] {
        let message = refusal(&ledger, columns, more, query).await;
        assert!(message.contains(words), "{query}: {message}");
    }
    let undeclared = Ledger { payload: Payload::Rows, ..ledger };
    let message = refusal(&undeclared, "", "", "SELECT * FROM s").await;
    assert!(message.contains("has sent deletes"), "{message}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edit_after_which_deletes_would_not_match_is_refused() {
    let folder = Folder::new();
    let path = folder.path("job");
    let run = async |length: usize, queries: &[&str]| {
        let mut sql = STREAM.to_owned();
        for (index, query) in queries.iter().enumerate() {
            sql += &format!("{} INSERT INTO t{index} {query};", declare_table(index, &path));
        }
        let options =
            Options { state: Some(path.join("state")), ..options(&Ledger::random(length), Mode::Drain, &path) };
        Session::new(options).unwrap().execute(&*sql).await.map_err(|error| error.to_string())
    };
    let sums = "SELECT id, sum(n) FROM s WHERE n > 1 GROUP BY id";
    run(100, &[sums]).await.unwrap();

    let edited = run(200, &["SELECT id, sum(n) FROM s WHERE n > 2 GROUP BY id"]).await.unwrap_err();
    assert!(edited.contains("has changed since its checkpoint"), "{edited}");
    let unfiltered = run(200, &["SELECT id, sum(n) FROM s GROUP BY id"]).await.unwrap_err();
    assert!(unfiltered.contains("has changed since its checkpoint"), "{unfiltered}");
    let added = run(200, &[sums, "SELECT id, n FROM s"]).await.unwrap_err();
    assert!(added.contains("has missed rows that the stream s may delete"), "{added}");
    run(200, &["SELECT id, sum(n) AS total FROM s AS renamed WHERE n > 1 GROUP BY id"]).await.unwrap();
}

/// The queries of the job that is killed, each of which fills a table of two numbers.
const WRITTEN: [&str; 4] = [
    "SELECT id, n FROM s WHERE n > 1",
    "SELECT id, sum(n) FROM s GROUP BY id",
    "SELECT a.id, b.n FROM s a JOIN s b ON a.n = b.id",
    "SELECT id, n FROM s ORDER BY n DESC, id LIMIT 3",
];

fn declare_table(index: usize, folder: &Path) -> String {
    format!("CREATE TABLE t{index} (a BIGINT, b BIGINT) WITH (location = '{}/t{index}/');", folder.display())
}

async fn run_job(ledger: &Ledger, mode: Mode, folder: &Path) {
    let mut sql = STREAM.to_owned();
    for index in 0..WRITTEN.len() {
        sql += &declare_table(index, folder);
    }
    for (index, query) in WRITTEN.iter().enumerate() {
        sql += &format!("INSERT INTO t{index} {query};");
    }
    let options = Options {
        state: Some(folder.join("state")),
        checkpoint_interval: Duration::from_millis(10),
        ..options(ledger, mode, folder)
    };
    Session::new(options).unwrap().execute(&*sql).await.unwrap();
}

/// The job runs in this test binary, which is started again with the variable set, so that it can be killed.
#[tokio::test(flavor = "multi_thread")]
async fn deletes_survive_kills() {
    const FOLDER: &str = "WEIR_TEST_LEDGER_FOLDER";
    const LENGTH: &str = "WEIR_TEST_LEDGER_LENGTH";
    const ENTRIES_PER_RUN: usize = 300;
    const KILLS: usize = 4;
    if let Some(folder) = env::var_os(FOLDER) {
        let ledger = Ledger { prints_commits: true, ..Ledger::random(env::var(LENGTH).unwrap().parse().unwrap()) };
        return run_job(&ledger, Mode::Follow, folder.as_ref()).await;
    }

    let folder = Folder::new();
    let path = folder.path("job");
    for run in 1..=KILLS {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--nocapture", "--exact", "plugins::changes::deletes_survive_kills"]);
        command.env(FOLDER, &path).env(LENGTH, (run * ENTRIES_PER_RUN).to_string());
        let job = Process::start(command);
        // It is killed once it has committed some of this run's entries, most likely with more under way.
        let is_new = |line: &str| {
            let position = line.strip_prefix("committed ").and_then(|number| number.parse::<usize>().ok());
            position > Some((run - 1) * ENTRIES_PER_RUN)
        };
        eventually(|| job.stdout().lines().any(is_new).then_some(()), || job.stdout() + &job.stderr());
    }
    let ledger = Ledger::random((KILLS + 1) * ENTRIES_PER_RUN);
    run_job(&ledger, Mode::Drain, &path).await;

    for (index, query) in WRITTEN.iter().enumerate() {
        let expected = rows(options(&ledger, Mode::Batch, &path), &format!("{STREAM} {query}")).await.unwrap();
        let stored = format!("{} SELECT * FROM t{index}", declare_table(index, &path));
        assert!(!expected.is_empty(), "{query}");
        assert_eq!(rows(options(&ledger, Mode::Batch, &path), &stored).await.unwrap(), expected, "{query}");
    }
}
