//! Jobs that are stopped, killed, edited and run again.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;

use nix::sys::signal::Signal;

use crate::support::{Folder, Process, eventually};

const SINKS: [&str; 4] = [
    ", PRIMARY KEY (k)) WITH (location = 'sqlite://out.db', table = 'out'",
    ") WITH (location = 'out/'",
    ") WITH (location = 'out/', format = 'parquet'",
    ") WITH (location = 'out.jsonl.gz'",
];
const TOTALS: &str = "SELECT k, sum(n) FROM s GROUP BY k";

struct Job {
    folder: Folder,
    stream: String,
    table: String,
}

impl Job {
    fn new(options: &str, sink: &str) -> Self {
        let stream = format!("CREATE STREAM s (k STRING, n BIGINT) WITH (format = 'csv', location = {options});");
        Self { folder: Folder::new(), stream, table: format!("CREATE TABLE out (k STRING, n BIGINT{sink});") }
    }

    fn start(&self, query: &str, arguments: &[&str]) -> Process {
        let sql = format!("{}\n{}\nINSERT INTO out {query}", self.stream, self.table);
        self.folder.write("job.sql", sql).start(&[&["run", "job.sql"], arguments].concat())
    }

    fn stored(&self) -> Vec<String> {
        let mut reader = self.folder.job(&format!("{} SELECT * FROM out", self.table), &[]);
        reader.child.wait().unwrap();
        reader.rows()
    }

    #[track_caller]
    fn drains_to(&self, query: &str, want: &[&str]) {
        self.start(query, &["--drain"]).exits(0);
        assert_eq!(self.stored(), want);
    }

    #[track_caller]
    fn awaits(&self, want: &[&str]) {
        eventually(|| (self.stored() == want).then_some(()), || format!("for {want:?}, with {:?}", self.stored()));
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.folder.path(from), self.folder.path(to)).unwrap();
    }

    fn compress(&self, name: &str) {
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        packed.write_all(self.folder.read(name).as_bytes()).unwrap();
        self.folder.write(&format!("{name}.gz"), packed.finish().unwrap());
        fs::remove_file(self.folder.path(name)).unwrap();
    }
}

#[test]
fn a_last_line_with_no_end_is_replaced_by_the_next_run() {
    for sink in SINKS {
        let job = Job::new("'in.csv'", sink);
        job.folder.write("in.csv", "n,k\n1,oak\n2,oak");
        job.drains_to("SELECT k, n FROM s", if sink == SINKS[0] { &["oak,2"] } else { &["oak,1", "oak,2"] });
        job.folder.append("in.csv", "s\n");
        job.drains_to("SELECT k, n FROM s", &["oak,1", "oaks,2"]);
        job.drains_to("SELECT k, n FROM s", &["oak,1", "oaks,2"]);
    }
}

#[test]
fn rotation_while_the_job_is_down() {
    for location in ["'in/a.log'", "'in/'", "'in/a.log*'"] {
        let job = Job::new(location, SINKS[0]);
        job.folder.write("in/a.log", "k,n\noak,1\n");
        job.drains_to(TOTALS, &["oak,1"]);

        job.folder.append("in/a.log", "oak,2\n");
        job.rename("in/a.log", "in/a.log.2");
        job.compress("in/a.log.2");
        let later = std::time::SystemTime::now() + std::time::Duration::from_secs(1);
        job.folder.write("in/a.log.1", "k,n\noak,4\n").write("in/a.log", "k,n\noak,8\n");
        fs::File::open(job.folder.path("in/a.log.1")).unwrap().set_modified(later).unwrap();
        job.drains_to(TOTALS, &["oak,15"]);

        job.folder.append("in/a.log", "oak,16\n");
        fs::copy(job.folder.path("in/a.log"), job.folder.path("in/a.log-20250501")).unwrap();
        job.folder.write("in/a.log", "k,n\noak,32\noak,64\n");
        job.drains_to(TOTALS, &["oak,127"]);
        job.drains_to(TOTALS, &["oak,127"]);
    }
}

/// Random appends and rotations of every kind, with a run now and then. Each row has a number of its own.
#[test]
fn random_rotations_lose_and_double_nothing() {
    for seed in 0..std::env::var("WEIR_TEST_ROUNDS").map_or(12, |rounds| rounds.parse().unwrap()) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let job = Job::new(["'in/a.log'", "'in/'", "'in/*.log'"][seed as usize % 3], SINKS[1]);
        let header = ["", "k,n\n"][rng.usize(..2)];
        let mut steps = Vec::new();
        let mut want = Vec::new();
        job.folder.write("in/a.log", header);
        job.drains_to("SELECT * FROM s", &[]);
        let mut add = |name: &str, rng: &mut fastrand::Rng| {
            for _ in 0..[1, 2, 90][rng.usize(..3)] {
                want.push(format!("row,{}", want.len()));
                job.folder.append(name, &format!("{}\n", want[want.len() - 1]));
            }
        };
        for step in 0..25 {
            // Files are put in order by their times, which the system keeps to a few milliseconds.
            let now = || job.folder.write("clock", "tick").path("clock").metadata().unwrap().modified().unwrap();
            let then = now();
            eventually(|| (now() > then).then_some(()), String::new);
            let rotated = format!("in/a.log.{step}");
            let kind = rng.u8(..8);
            steps.push(kind);
            match kind {
                0..3 => add("in/a.log", &mut rng),
                3..5 => drop(job.start("SELECT * FROM s", &["--drain"]).exits(0)),
                5 => drop(fs::copy(job.folder.path("in/a.log"), job.folder.path(&rotated)).unwrap()),
                _ => job.rename("in/a.log", &rotated),
            }
            if kind >= 5 {
                job.folder.write("in/a.log", header);
                (kind == 7).then(|| add(&rotated, &mut rng));
                rng.bool().then(|| job.compress(&rotated));
            }
        }
        job.start("SELECT * FROM s", &["--drain"]).exits(0);
        want.sort();
        let got = job.stored();
        assert!(got == want, "seed {seed}, steps {steps:?}: {} rows for {}", got.len(), want.len());
    }
}

#[test]
fn a_directory_that_was_away_is_not_read_again() {
    let job = Job::new("'in/'", SINKS[0]);
    job.folder.write("in/a.csv", "oak,1\n");
    for (from, to) in [("in", "away"), ("away", "in"), ("in/a.csv", "in/b.csv")] {
        job.drains_to(TOTALS, &["oak,1"]);
        job.rename(from, to);
    }
    job.drains_to(TOTALS, &["oak,1"]);
}

#[test]
fn copy_and_truncate_within_a_watched_directory() {
    let job = Job::new("'in/'", SINKS[0]);
    job.folder.write("in/a.log", "oak,1\n");
    let _running = job.start(TOTALS, &[]);
    job.awaits(&["oak,1"]);
    job.folder.write("in/a.log.1", "oak,1\n").append("in/a.log", "oak,2\n");
    job.awaits(&["oak,3"]);
    job.folder.write("in/a.log", "oak,4\n");
    job.awaits(&["oak,7"]);
}

#[test]
fn a_new_file_with_an_old_name_or_header_is_read_whole() {
    let job = Job::new("'in/'", SINKS[0]);
    job.folder.write("in/a.csv", "k,n\noak,1\n");
    job.drains_to(TOTALS, &["oak,1"]);
    fs::remove_file(job.folder.path("in/a.csv")).unwrap();
    job.folder.write("in/a.csv", "k,n\noak,2\nyew,3\n").write("in/b.csv", "k,n\noak,1\n");
    fs::File::open(job.folder.path("in/b.csv")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    job.drains_to(TOTALS, &["oak,4", "yew,3"]);
}

#[test]
fn starting_at_the_latest_row_holds_only_for_the_first_run() {
    let job = Job::new("'in.csv', start = 'latest'", SINKS[0]);
    job.folder.write("in.csv", "n,k\n1,oak\n");
    job.drains_to(TOTALS, &[]);
    job.folder.append("in.csv", "2,oak\n");
    job.drains_to(TOTALS, &["oak,2"]);
}

#[test]
fn what_a_socket_gave_outlives_a_kill_and_a_stop() {
    let feed = TcpListener::bind("127.0.0.1:0").unwrap();
    let job = Job::new(&format!("'tcp://{}'", feed.local_addr().unwrap()), SINKS[0]);
    let query = format!("{TOTALS}; SELECT k, n FROM s");
    for (signal, row) in [(Signal::SIGKILL, "oak,1"), (Signal::SIGTERM, "oak,2"), (Signal::SIGKILL, "oak,4")] {
        let mut running = job.start(&query, &[]);
        let mut peer = feed.accept().unwrap().0;
        writeln!(peer, "{row}").unwrap();
        eventually(|| running.stdout().contains(row).then_some(()), || running.stderr());
        running = running.signal(signal);
        running.child.wait().unwrap();
    }
    let last = job.start(&query, &["--drain"]);
    feed.accept().unwrap().0.write_all(b"oak,8").unwrap();
    last.exits(0);
    assert_eq!(job.stored(), ["oak,15"]);
    assert!(job.folder.path(".weir/job/log/s").read_dir().unwrap().count() <= 2);
}

#[test]
fn a_job_can_follow_the_files_of_another() {
    let job = Job::new("'in.csv'", SINKS[1]);
    job.folder.write("in.csv", "oak,1\noak,2");
    job.drains_to("SELECT k, n FROM s", &["oak,1", "oak,2"]);
    let next = job.folder.job(&format!("CREATE STREAM s (k STRING, n INT) WITH (location = 'out/'); {TOTALS}"), &[]);
    next.await_rows(&["oak,1"]);
    job.folder.append("in.csv", "0\n");
    job.drains_to("SELECT k, n FROM s", &["oak,1", "oak,20"]);
    next.await_rows(&["oak,21"]);
    assert_eq!(job.folder.path("out").read_dir().unwrap().count(), 2, "one file, and the job's own directory");
}

#[test]
fn edits_that_keep_the_meaning_keep_the_state() {
    let job = Job::new("'in.csv'", SINKS[0]);
    job.folder.write("in.csv", "n,other,k\n1,0,oak\n");
    job.drains_to("SELECT 'all', sum(n) FROM s", &["all,1"]);
    job.folder.append("in.csv", "2,0,oak\n4,0,yew\n");
    let edited = "select 'all' AS k, SUM(t.m) total FROM (SELECT n m FROM s WHERE k <> 'yew') t; SELECT max(n) FROM s";
    job.drains_to(edited, &["all,3"]);
    job.start("SELECT 'all', max(n) FROM s", &["--drain"]).fails_with(&["max(s.n)", "--fresh"]);
    job.start("SELECT 'all', sum(n) * 2 FROM s", &["--drain"]).fails_with(&["has changed"]);
    job.start("SELECT 'all', max(n) FROM s", &["--drain", "--fresh"]).exits(0);
    assert_eq!(job.stored(), ["all,4"]);
}

#[test]
fn another_window_is_another_state() {
    let job = Job::new("'in.csv'", SINKS[1]);
    let query =
        |size| format!("SELECT k, sum(n) FROM TUMBLE(s, _arrived, INTERVAL '{size}' DAY) GROUP BY window_start, k");
    job.folder.write("in.csv", "oak,1\n");
    job.drains_to(&query(100), &["oak,1"]);
    job.start(&query(200), &["--drain"]).fails_with(&["has changed"]);
}

#[test]
fn a_sink_and_its_checkpoint_go_together() {
    for (sink, written) in SINKS.into_iter().zip(["out.db", "out", "out", "out.jsonl.gz"]) {
        let job = Job::new("'in.csv'", sink);
        job.folder.write("in.csv", "oak,1\n");
        job.drains_to(TOTALS, &["oak,1"]);
        job.start(TOTALS, &["--drain", "--state", "other", "--fresh"]).fails_with(&["is written by the job"]);

        let early = fs::read(job.folder.path(".weir/job/checkpoint")).unwrap();
        job.folder.append("in.csv", "oak,2\n");
        job.drains_to(TOTALS, &["oak,3"]);
        let late = fs::read(job.folder.path(".weir/job/checkpoint")).unwrap();
        for (bytes, words) in
            [(&early[..], "later rows"), (&late[..late.len() - 1], "later rows"), (&late[..60], "damaged")]
        {
            job.folder.write(".weir/job/checkpoint", bytes);
            job.start(TOTALS, &["--drain"]).fails_with(&[words, "--fresh"]);
        }
        job.folder.write(".weir/job/checkpoint", [&late[..], b"half of a record"].concat());
        job.drains_to(TOTALS, &["oak,3"]);

        job.rename(written, "moved");
        job.start(TOTALS, &["--drain"]).fails_with(&["no longer holds", "--fresh"]);
        job.rename("moved", written);
        fs::remove_dir_all(job.folder.path(".weir")).unwrap();
        job.start(TOTALS, &["--drain"]).fails_with(&["knows nothing of", "--fresh"]);
        job.start(TOTALS, &["--drain", "--fresh"]).exits(0);
        assert_eq!(job.stored(), ["oak,3"]);
    }
}

#[test]
fn starting_over_spares_the_rows_of_others() {
    for (sink, is_told_apart) in [(SINKS[0], false), (SINKS[1], true)] {
        let job = Job::new("'in.csv'", sink);
        job.folder
            .write("in.csv", "oak,1\n")
            .job(&format!("{} INSERT INTO out VALUES ('yew', 9)", job.table), &[])
            .exits(0);
        job.drains_to(TOTALS, &["oak,1", "yew,9"]);
        job.start(TOTALS, &["--drain", "--fresh"]).exits(i32::from(!is_told_apart));
        assert_eq!(job.stored(), ["oak,1", "yew,9"]);
    }
}

#[test]
fn a_second_run_is_locked_out_and_bad_sinks_are_refused() {
    let job = Job::new("'in.csv'", SINKS[0]);
    job.folder.write("in.csv", "oak,1\n");
    let running = job.start(TOTALS, &[]);
    job.awaits(&["oak,1"]);
    job.start(TOTALS, &["--drain"]).fails_with(&["another run"]);
    running.signal(Signal::SIGTERM).exits(0);
    job.start(TOTALS, &["--state", "in.csv/state"]).fails_with(&["cannot keep a checkpoint", "--state"]);
    Job::new("'in.csv'", ") WITH (location = 'sqlite://out.db', table = 'out'")
        .start(TOTALS, &[])
        .fails_with(&["PRIMARY KEY"]);
    Job::new("'in.csv'", ") WITH (location = 'out.parquet'").start(TOTALS, &[]).fails_with(&["directory"]);
}

#[test]
fn statements_that_would_refill_a_sink_are_skipped_on_resume() {
    let folder = Folder::new();
    let sql = "CREATE STREAM s (k STRING, n BIGINT) WITH (location = 'in.csv');
        DROP TABLE IF EXISTS rows; CREATE TABLE rows (k STRING, n BIGINT);
        INSERT OVERWRITE rows VALUES ('seed', 0); INSERT INTO rows SELECT * FROM s;
        CREATE TABLE totals AS SELECT k, sum(n) n FROM s GROUP BY k;
        SELECT * FROM rows UNION ALL SELECT upper(k), n FROM totals";
    let run =
        |input: &str| folder.write("in.csv", input).job(sql, &["--drain", "--warehouse", "house"]).exits(0).rows();
    assert_eq!(run("oak,1\n"), ["OAK,1", "oak,1", "seed,0"]);
    assert_eq!(run("oak,1\noak,2\n"), ["OAK,3", "oak,1", "oak,2", "seed,0"]);
    // Without a warehouse, tables and checkpoint last for the run.
    assert_eq!(folder.job(sql, &["--drain", "--fresh"]).exits(0).rows(), ["OAK,3", "oak,1", "oak,2", "seed,0"]);
}

#[test]
fn a_large_single_file_grows_in_place() {
    let job = Job::new("'in.csv'", ") WITH (location = 'out.csv'");
    let rows = format!("{},1\n", "k".repeat(1000)).repeat(1100);
    for (more, end) in [(&rows[..], ""), ("oak,2", "oak,2\n"), ("0\n", "oak,20\n")] {
        job.folder.write("in.csv", job.folder.read("in.csv") + more);
        job.start("SELECT * FROM s", &["--drain"]).exits(0);
        assert!(job.folder.read("out.csv") == format!("k,n\n{rows}{end}"));
    }
}

/// `tests/stored/format-1` was left by a job that was killed, and must never be made again.
#[test]
fn what_format_1_stored_still_opens() {
    let folder = Folder::stored("format-1");
    let sql = folder.read("job.sql");
    let everything = "SELECT * FROM windows UNION ALL SELECT * FROM changing UNION ALL SELECT * FROM totals UNION ALL SELECT * FROM piped";
    let read = |folder: &Folder| folder.job(&format!("{}{everything}", folder.read("tables.sql")), &[]).exits(0).rows();
    folder.append("in.csv", &folder.read("more.csv"));
    folder.start(&["run", "tables.sql", "job.sql", "--drain", "--state", "state", "--summary", "summary"]).exits(0);
    assert_eq!(folder.json("summary")[0]["rows_read"], folder.read("more.csv").lines().count() + 2);

    let batch = Folder::new();
    batch.write("in.csv", folder.read("in.csv")).write("tables.sql", folder.read("tables.sql"));
    batch.write("piped.csv", "oak,1\noak,2\n").write("job.sql", sql.replace("'-'", "'piped.csv'"));
    batch.start(&["run", "tables.sql", "job.sql", "--batch"]).exits(0);
    assert_eq!(read(&folder), read(&batch));
    assert_eq!(folder.job("SELECT * FROM shop.large", &["--warehouse", "house"]).exits(0).rows(), ["2,yew,2025-05-02"]);
}

/// `WEIR_TEST_CHECKPOINTS` asks for more commits.
#[tokio::test(flavor = "multi_thread")]
async fn disk_use_is_flat_over_many_checkpoints() {
    let count = std::env::var("WEIR_TEST_CHECKPOINTS").map_or(1000, |count| count.parse().unwrap());
    let folder = Folder::new();
    let feed = TcpListener::bind("127.0.0.1:0").unwrap();
    let options = weir::Options {
        state: Some(folder.path("state")),
        checkpoint_interval: Default::default(),
        ..Default::default()
    };
    let sql =
        format!("CREATE STREAM s (k INT, n INT) WITH (location = 'tcp://{}'); {TOTALS}", feed.local_addr().unwrap());
    let mut rows = weir::Session::new(options).unwrap().query(sql.as_str()).await.unwrap();
    let mut peer = tokio::task::spawn_blocking(move || feed.accept().unwrap().0).await.unwrap();
    let size = |path: &Path| path.metadata().map_or(0, |it| it.len());
    for row in 0..count {
        let before = size(&folder.path("state/checkpoint"));
        peer.write_all(format!("{},1\n", row % 100).as_bytes()).unwrap();
        while rows.next_update().await.unwrap().unwrap().batches.is_empty() {}
        let deadline = std::time::Instant::now() + std::time::Duration::from_secs(30);
        while size(&folder.path("state/checkpoint")) == before {
            assert!(std::time::Instant::now() < deadline, "no commit came");
            // The job waits while its updates are not read.
            let _ = futures::FutureExt::now_or_never(rows.next_update());
            std::thread::yield_now();
        }
        let segments = folder.path("state/log/s").read_dir().unwrap().count();
        assert!(size(&folder.path("state/checkpoint")) < 300_000 && segments < 10, "at commit {row}");
    }
}

#[test]
fn a_benchmark_leaves_the_tables_of_a_job_alone() {
    let job = Job::new("'in.csv'", SINKS[0]);
    job.folder.write("in.csv", "oak,1\n").write("other.csv", "yew,2\n".repeat(100));
    job.drains_to(TOTALS, &["oak,1"]);
    job.folder.start(&["bench", "job.sql", "--input", "other.csv"]).exits(0);
    job.drains_to(TOTALS, &["oak,1"]);
}

#[test]
fn a_full_file_of_rejects_is_rotated() {
    let job = Job::new("'in.csv'", SINKS[0]);
    job.folder.write("in.csv", "oak,1\noak,x\n").write("rejects", "");
    fs::File::options().write(true).open(job.folder.path("rejects")).unwrap().set_len(64 << 20).unwrap();
    for _ in 0..2 {
        job.start(TOTALS, &["--drain", "--rejects", "rejects"]).exits(0);
        assert_eq!(job.folder.json("rejects").len(), 1);
    }
    assert_eq!(glob::glob(job.folder.path("rejects.2*").to_str().unwrap()).unwrap().count(), 1);
}

#[test]
fn starting_over_does_not_seed_a_table_twice() {
    let folder = Folder::new();
    folder.write("in/data.csv", "1\n2\n").write("in/data-2.csv", "1\n");
    let sql = "CREATE STREAM s (n INT) WITH (location = 'in/'); CREATE TABLE t (n INT) WITH (location = 'out/');
               INSERT INTO t VALUES (7); INSERT INTO t VALUES (8); INSERT INTO t SELECT n FROM s; SELECT n FROM t";
    for arguments in [&["--drain"][..], &["--drain", "--fresh"], &["--drain"]] {
        assert_eq!(folder.job(sql, arguments).exits(0).rows(), ["1", "1", "2", "7", "8"]);
    }
}

#[test]
fn starting_over_with_a_mistake_takes_nothing_back() {
    let folder = Folder::new();
    let tables = "CREATE STREAM s (n INT) WITH (location = 'in.csv'); CREATE TABLE t (n INT) WITH (location = 'out/');";
    folder.write("in.csv", "1\n").job(&format!("{tables} INSERT INTO t SELECT n FROM s"), &["--drain"]).exits(0);
    folder
        .job(&format!("{tables} INSERT INTO t SELECT m FROM s"), &["--drain", "--fresh"])
        .fails_with(&["unknown column"]);
    assert_eq!(folder.job(&format!("{tables} SELECT n FROM t"), &[]).exits(0).rows(), ["1"]);
}
