//! A scheduler and two executors, whose answers must be the local ones.

use weir::{Mode, Options};

use crate::support::*;

struct Cluster {
    folder: Folder,
    address: String,
    executors: Vec<Process>,
    scheduler: Process,
    _elsewhere: Folder,
}

impl Cluster {
    fn new() -> Self {
        // They run elsewhere than the client does, so relative paths mean nothing to them.
        let elsewhere = Folder::new();
        let scheduler = elsewhere.start(&["cluster", "scheduler", "--listen", "127.0.0.1:0"]);
        let address = scheduler.await_notice("listening on ");
        let executor = |_| elsewhere.start(&["cluster", "executor", "--threads", "1", "--scheduler", &address]);
        let executors = (0..2).map(executor).collect();
        Self { folder: Folder::new(), executors, address, scheduler, _elsewhere: elsewhere }
    }

    fn job(&self, sql: &str, arguments: &[&str]) -> Process {
        self.folder.job(sql, &[&["--cluster", &self.address, "--threads", "3"], arguments].concat())
    }

    /// Runs `sql` there and here, and compares rows, counts and rejects.
    #[track_caller]
    fn agrees(&self, sql: &str, arguments: &[&str]) {
        let outcome = |name: &str, job: Process| {
            let job = job.exits(0);
            let summary = &self.folder.json(&format!("{name}.json"))[0];
            assert!(!job.stderr().contains("not on the cluster"), "{sql}: {}", job.stderr());
            let mut rejects: Vec<_> = self.folder.read(name).lines().map(str::to_owned).collect();
            rejects.sort();
            let _ = std::fs::remove_file(self.folder.path(name));
            (
                job.rows(),
                ["rows_read", "rows_late", "rows_bad", "rows_skipped"].map(|count| summary[count].clone()),
                rejects,
            )
        };
        let there =
            outcome("there", self.job(sql, &[arguments, &["--summary", "there.json", "--rejects", "there"]].concat()));
        assert!(!there.0.is_empty(), "{sql}");
        assert_eq!(
            there,
            outcome(
                "here",
                self.folder.job(sql, &[arguments, &["--summary", "here.json", "--rejects", "here"]].concat())
            ),
            "{sql}"
        );
    }
}

#[test]
fn the_sql_tests_pass_on_a_cluster() {
    let cluster = Cluster::new();
    let options =
        Options { cluster: Some(cluster.address.clone()), threads: 3.try_into().unwrap(), ..Options::default() };
    crate::slt::run_all("streams", Options { mode: Mode::Batch, ..options });
}

#[tokio::test(flavor = "multi_thread")]
async fn random_queries_give_the_local_answers() {
    let cluster = Cluster::new();
    crate::equivalence::assert_equal_in_batch(Options { cluster: Some(cluster.address.clone()), ..Options::default() })
        .await;
}

#[test]
fn small_joins_unions_and_subqueries_give_the_local_answers() {
    let cluster = Cluster::new();
    cluster
        .folder
        .write("u.csv", "id,name\n1,a\n2,b\n3,c\n4,d\n5,e\n6,f\n7,g\n")
        .write("f.csv", "k\n1\n2\n3\n4\n5\n6\n7\n");
    for sql in [
        "SELECT count(*) FROM 'u.csv' JOIN 'f.csv' ON id = k",
        "SELECT id FROM 'u.csv' JOIN 'f.csv' ON id = k ORDER BY id LIMIT 5",
        "SELECT id FROM 'u.csv' UNION ALL SELECT * FROM VALUES (1), (2)",
    ] {
        cluster.agrees(sql, &[]);
    }
    assert_eq!(cluster.job("SELECT id FROM 'u.csv' UNION ALL SELECT 1", &[]).exits(0).rows().len(), 8);
    cluster.folder.write("sums.csv", "k,n\na,1\nb,2\nTotal,3\n");
    assert!(cluster.job("SELECT sum(n) FROM 'sums.csv'", &[]).exits(0).stderr().contains("left out the totals"));
    cluster
        .job("SELECT date_format(now(), id || 'b') FROM 'u.csv'", &[])
        .fails_with(&["pattern", "help: patterns are"]);
    cluster.agrees("CREATE TABLE t (name STRING, hit AS name || '?token=t' LIKE 'a?token=t') WITH (location = 'u.csv'); SELECT name FROM t WHERE hit", &[]);
    cluster.job("SELECT id FROM 'u.csv' LIMIT 1", &[]).exits(0).await_notice("its LIMIT");
    cluster.folder.write("a.jsonl", "{\"n\":1}");
    cluster
        .job("CREATE TABLE t (m INT) WITH (location = 'a.jsonl'); SELECT m FROM t", &[])
        .exits(0)
        .await_notice("no record of t has `m`");
    cluster.job("SELECT id, (SELECT k FROM 'f.csv') FROM 'u.csv'", &[]).fails_with(&["more than one row"]);
}

#[test]
fn a_format_means_the_same_on_an_executor() {
    let cluster = Cluster::new();
    cluster.folder.write("odd.csv", "made today\nk,n\n#elm,5\n/oak,^/old/,1\n");
    let options = "WITH (location = 'odd.csv', skip = 1, comment = '#', quote = '/', escape = '^')";
    for definition in ["TABLE t", "TABLE t (k STRING, n INT)", "STREAM t (k STRING, n INT)"] {
        cluster.agrees(&format!("CREATE {definition} {options}; SELECT k, sum(n) FROM t GROUP BY k"), &["--drain"]);
    }
    // The fraction is past the sample, and must widen its column.
    cluster.folder.write("wide/a.csv", format!("{}b,2.5\n", format!("{},1\n", "a".repeat(200)).repeat(12_000)));
    cluster.agrees("CREATE TABLE t USING csv OPTIONS (path 'wide/', inferSchema 'true'); SELECT sum(_c1) FROM t", &[]);
}

const COLUMNS: &str = "(id INT, k STRING, n DECIMAL(9,2), at AS timestamp_seconds(id)";

/// Rows with a header, some bad, and some an hour behind.
fn rows(ids: std::ops::Range<u32>, note: &str) -> String {
    let row = |id: u32| match id % 9000 {
        7 => "x,oak,1\n".to_owned(),
        8000 => format!("{},late,1\n", id - 3600),
        _ => format!("{id},\"{}{note}\",{}.25\n", ["oak", "yew", "ash"][id as usize % 3], id % 100),
    };
    ids.map(row).fold("id,k,n\n".to_owned(), |all, row| all + &row)
}

#[test]
fn bounded_queries_give_the_local_answers() {
    let cluster = Cluster::new();
    cluster.folder.write("in.csv", rows(0..90_000, "")).write("names.csv", "k;name\noak;Eiche\nelm;Ulme\n");
    let table = format!("CREATE TABLE t {COLUMNS}) WITH (location = 'in.csv', on_bad_row = 'reject');");
    for query in [
        "SELECT k, sum(n), round(avg(id * 2)), count(DISTINCT id % 7), max(date_format(at, 'dd HH')), percentile(n, 0.5) FROM t GROUP BY k",
        "SELECT name, count(id) FROM t FULL JOIN 'names.csv' USING (k) GROUP BY name",
        "SELECT name, count(id) FROM 'names.csv' a LEFT JOIN t ON a.k = t.k GROUP BY name",
        "SELECT window_start, count(*) FROM HOP(t, at, INTERVAL '4' HOUR, INTERVAL '8' HOUR) GROUP BY window_start",
        "SELECT k, id FROM (SELECT k, id, rank() OVER (PARTITION BY k ORDER BY id DESC) AS place FROM t) WHERE place < 3",
        "SELECT id, upper(k), _file FROM t WHERE id % 20000 = 1 AND id > (SELECT min(id) FROM t)",
    ] {
        cluster.agrees(&(table.clone() + query), &[]);
    }
    cluster.job(&(table.replace("reject", "fail") + "SELECT max(id) FROM t"), &[]).fails_with(&[
        "in.csv:9:",
        "`x`",
        "on_bad_row",
    ]);
    cluster.job(&(table + "SELECT sum(1 DIV (id - 5)) FROM t"), &[]).fails_with(&["error: division by zero"]);
}

#[test]
fn a_file_that_cannot_be_divided_or_outgrows_its_sample_is_still_right() {
    let cluster = Cluster::new();
    cluster
        .folder
        .write("in.csv", format!("n,note\n{}2.5,x\n", format!("1,\"{}\"\n", "3,a\n".repeat(5000)).repeat(150)));
    assert_eq!(cluster.job("SELECT sum(n), count(note) FROM 'in.csv'", &[]).exits(0).rows(), ["152.5,151"]);
}

#[test]
fn a_backlog_is_added_up_there_and_the_job_goes_on_here() {
    let cluster = Cluster::new();
    cluster.folder.write("in/a.csv", rows(0..20_000, "")).write("in/b.csv", rows(15_000..40_000, ""));
    let stream = format!("CREATE STREAM s {COLUMNS}, WATERMARK FOR at AS at) WITH (location = 'in/');");
    let query =
        "SELECT window_start, k, sum(n) FROM TUMBLE(s, at, INTERVAL '30' MINUTE) WHERE k <> 'yew' GROUP BY 1, 2";
    cluster.agrees(&(stream.clone() + query), &["--drain"]);

    let insert = stream
        + "CREATE TABLE t (n BIGINT) WITH (location = 'out/'); INSERT INTO t SELECT count(k) FROM s; SELECT n FROM t";
    assert_eq!(cluster.job(&insert, &["--drain"]).exits(0).rows(), ["45000"]);
    cluster.folder.append("in/a.csv", "1,oak,1\n");
    assert_eq!(cluster.job(&insert, &["--drain"]).exits(0).rows(), ["45001"]);
}

#[test]
fn an_executors_error_reads_as_the_local_one() {
    let cluster = Cluster::new();
    cluster.folder.write("in.csv", "id,k\n1,transport error\n2,transport error\n");
    let first_line = |job: Process| {
        let stderr = job.exits(1).stderr();
        stderr.lines().find(|line| line.contains("error: ")).map(str::to_owned).expect(&stderr)
    };
    for sql in
        ["SELECT sum(CAST(k AS INT)) FROM 'in.csv'", "SELECT k, sum(9223372036854775807 + id) FROM 'in.csv' GROUP BY k"]
    {
        assert_eq!(first_line(cluster.job(sql, &[])), first_line(cluster.folder.job(sql, &[])));
    }
}

#[test]
fn a_scheduler_that_is_killed_fails_the_statement() {
    let mut cluster = Cluster::new();
    // With no executor, the job waits at the scheduler.
    cluster.executors.clear();
    cluster.folder.write("in.csv", "id\n1\n");
    let job = cluster.job("SELECT sum(id) FROM 'in.csv'", &[]);
    job.await_notice("no executor has finished a task yet");
    drop(cluster.scheduler);
    job.fails_with(&["the connection to the cluster was lost"]);
}

#[test]
fn an_executor_that_is_killed_costs_time_and_not_the_answer() {
    let mut cluster = Cluster::new();
    cluster.folder.write("in.csv", rows(0..400_000, " and more"));
    let sql = format!(
        "CREATE TABLE t {COLUMNS}) WITH (location = 'in.csv', on_bad_row = 'reject'); SELECT count(*), count(DISTINCT sha2(string(id), 256)) FROM t"
    );
    let job = cluster.job(&sql, &[]);
    let victim = cluster.executors[0].child.id();
    let ticks = |stat: String| stat.split(' ').nth(13).unwrap().parse::<u32>().unwrap();
    eventually(
        || (ticks(std::fs::read_to_string(format!("/proc/{victim}/stat")).unwrap()) > 30).then_some(()),
        || "for it to work".into(),
    );
    drop(cluster.executors.remove(0));
    assert_eq!(job.exits(0).rows(), cluster.folder.job(&sql, &[]).exits(0).rows());
}
