//! Object stores and web servers. The tests in this file need real stores; those of its modules have mocks.

mod checkpoints;
mod commits;
pub mod mock;
mod reading;
mod secrets;
mod web;

use crate::support::*;

/// A fresh prefix on the test server, and a folder whose jobs have the keys to it in their environment.
struct Bucket {
    folder: Folder,
    url: String,
}

impl Bucket {
    fn on_s3(bucket: &str) -> Self {
        let mut folder = Folder::new();
        folder.variables.push(("AWS_ENDPOINT_URL", server_variable("WEIR_TEST_S3")));
        if bucket == "private" {
            folder.variables.push(("AWS_ACCESS_KEY_ID", server_variable("WEIR_TEST_S3_KEY")));
            folder.variables.push(("AWS_SECRET_ACCESS_KEY", server_variable("WEIR_TEST_S3_SECRET")));
        }
        Self { folder, url: format!("s3://{bucket}/{}", unique()) }
    }

    fn on_azure(root: &str) -> Self {
        let mut folder = Folder::new();
        folder.variables.push(("AZURE_STORAGE_CONNECTION_STRING", server_variable("WEIR_TEST_AZURE")));
        Self { folder, url: format!("{root}/{}", unique()) }
    }

    fn job(&self, sql: &str, arguments: &[&str]) -> Process {
        self.folder.job(&sql.replace('@', &self.url), arguments)
    }

    #[track_caller]
    fn rows(&self, sql: &str) -> Vec<String> {
        self.job(sql, &[]).exits(0).rows()
    }

    /// Writes an object of the public bucket as another program would.
    fn put(&self, key: &str, content: &str) {
        let url = format!("{}/{}/{key}", self.folder.variables[0].1, &self.url["s3://".len()..]);
        let request = reqwest::Client::new().put(url).body(content.to_owned());
        tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(async { request.send().await.unwrap().error_for_status().unwrap() });
    }
}

#[test]
#[ignore = "needs S3 and Azure"]
fn what_is_written_to_a_store_reads_back() {
    let azure =
        ["az://private", "abfss://private@weir.dfs.core.windows.net", "wasb://private@weir.blob.core.windows.net"];
    for bucket in azure.map(Bucket::on_azure).into_iter().chain([Bucket::on_s3("private")]) {
        for name in ["a.csv", "a.json.gz", "a.parquet"] {
            let copy = format!("COPY (SELECT id, repeat('x', 9) AS pad FROM range(1000)) TO '@/{name}';");
            assert_eq!(
                bucket.rows(&format!("{copy} {copy} SELECT count(*), sum(id) FROM '@/{name}'")),
                ["1000,499500"]
            );
        }
        let table = "CREATE TABLE t (n INT) PARTITIONED BY (k STRING) WITH (location = '@/t/');";
        bucket.rows(&format!(
            "{table} INSERT INTO t VALUES (1, 'oak'), (2, 'a b/c'); INSERT OVERWRITE t VALUES (3, 'oak'), (4, 'yew')"
        ));
        assert_eq!(bucket.rows("SELECT k, n FROM '@/t'"), ["a b/c,2", "oak,3", "yew,4"]);
        assert_eq!(bucket.rows("SELECT n FROM '@/t/k=o*/*.csv'"), ["3"]);
        bucket.job("SELECT * FROM '@/absent.csv'", &[]).fails_with(&["no file matches", "absent.csv"]);
    }
}

#[test]
#[ignore = "needs S3"]
fn a_large_object_goes_up_in_parts_and_comes_down_in_ranges() {
    let bucket = Bucket::on_s3("private");
    let copy = "COPY (SELECT id, repeat('x\\n', 200) AS pad FROM range(60000)) TO '@/large.csv';";
    assert_eq!(
        bucket.rows(&format!("{copy} SELECT sum(id), sum(length(pad)) FROM '@/large.csv'")),
        ["1799970000,24000000"]
    );
}

#[test]
#[ignore = "needs S3"]
fn objects_of_others_are_read_anonymously_and_never_replaced() {
    let bucket = Bucket::on_s3("public");
    bucket.put("in/a.csv", "n\n1\n");
    bucket.put("in/_hidden.csv", "n\n5\n");
    bucket.job("COPY (SELECT 2 AS n) TO '@/in/a.csv'", &[]).fails_with(&["weir did not write it"]);
    bucket.job("COPY (SELECT 2 AS n) TO '@/in/'", &[]).fails_with(&["a.csv", "weir did not write it"]);
    assert_eq!(bucket.rows("SELECT n FROM '@/in/'"), ["1"]);
    bucket.job("SELECT * FROM 's3://private/ready'", &[]).fails_with(&["credentials"]);

    // Google's store speaks the same protocol to anonymous readers.
    let url = bucket.url.replace("s3:", "gs:");
    let endpoint = &bucket.folder.variables[0].1;
    let google =
        format!("CREATE TABLE t WITH (location = '{url}/in/', 'gcs.base_url' = '{endpoint}'); SELECT n FROM t");
    assert_eq!(bucket.rows(&google), ["1"]);
}

#[test]
#[ignore = "needs S3"]
fn a_prefix_is_watched_for_new_and_longer_objects() {
    let bucket = Bucket::on_s3("public");
    bucket.put("in/a.csv", "n\n1\n");
    let sql = "CREATE STREAM s (n INT) WITH (location = '@/in/'); SELECT sum(n) FROM s";
    let state = ["--state", "state"];
    let job = bucket.job(sql, &state);
    job.await_rows(&["1"]);
    bucket.put("in/a.csv", "n\n1\n2\n");
    bucket.put("in/b.csv", "n\n4");
    job.await_rows(&["7"]);
    job.signal(nix::sys::signal::Signal::SIGTERM).exits(0);
    bucket.put("in/c.csv", "n\n8\n");
    assert!(bucket.job(sql, &["--state", "state", "--drain"]).exits(0).stdout().ends_with("delete,7\ninsert,15\n"));
}

#[test]
#[ignore = "needs S3"]
fn a_warehouse_in_a_store_keeps_its_tables_and_no_secret() {
    let bucket = Bucket::on_s3("private");
    let job = |sql| bucket.job(sql, &["--warehouse", &bucket.url]);
    job("CREATE TABLE t AS SELECT 1 AS n; INSERT INTO t VALUES (2)").exits(0);
    assert_eq!(job("SELECT sum(n) FROM t").exits(0).rows(), ["3"]);
    assert_eq!(job("DROP TABLE t; CREATE TABLE t (n INT); SELECT count(*) FROM t").exits(0).rows(), ["0"]);
    let refusal = job("CREATE TABLE u (n INT) WITH (location = '@/u.csv', 's3.secret_access_key' = 'open-sesame')")
        .exits(1)
        .stderr();
    assert!(refusal.contains("${env:NAME}") && !refusal.contains("open-sesame"), "{refusal}");
}

#[test]
#[ignore = "needs S3"]
fn a_job_that_is_killed_writes_each_row_to_a_store_once() {
    let Bucket { mut folder, url } = Bucket::on_s3("private");
    let options: Vec<_> =
        ["endpoint", "access_key_id", "secret_access_key"].iter().zip(std::mem::take(&mut folder.variables)).collect();
    let access: String = options.iter().map(|(name, (_, value))| format!(", 's3.{name}' = '{value}'")).collect();
    let tables = format!(
        "CREATE TABLE rows (n BIGINT) WITH (location = '{url}/rows/'{access});
         CREATE TABLE totals (k BIGINT, n BIGINT) WITH (location = '{url}/totals/', format = 'parquet'{access});"
    );
    let sql = format!(
        "CREATE STREAM s (n BIGINT) WITH (location = 'in/'); {tables}
         INSERT INTO rows SELECT n FROM s; INSERT INTO totals SELECT n % 3, count(*) FROM s GROUP BY 1"
    );
    let feed = |round: u64| {
        _ = folder
            .write(&format!("in/{round}.csv"), (0..3000).map(|n| format!("{}\n", 3000 * round + n)).collect::<String>())
    };
    let rows = 3000 * kill_repeatedly(&folder, &sql, feed);
    let check = format!("{tables} SELECT count(*), count(DISTINCT n), (SELECT sum(n) FROM totals) FROM rows");
    for arguments in [&["run", "job.sql", "--drain"][..], &["run", "job.sql", "--drain", "--fresh"]] {
        let said = folder.start(arguments).exits(0).stderr();
        assert_eq!(folder.job(&check, &[]).exits(0).rows(), [format!("{rows},{rows},{rows}")]);
        let plan = folder.start(&["check", "job.sql"]).exits(0).stdout();
        for (_, (_, key)) in &options[1..] {
            assert_hidden(key, &folder.path(".weir"), &[said.clone(), plan.clone()]);
        }
    }
}

#[test]
#[ignore = "needs S3"]
fn writers_of_one_object_never_lose_each_others_rows() {
    let Bucket { folder, url } = Bucket::on_s3("private");
    let table = format!("CREATE TABLE t (n INT) WITH (location = '{url}/t.csv');");
    let mut jobs: Vec<_> = (0..6).map(|n| folder.job(&format!("{table} INSERT INTO t VALUES ({n})"), &[])).collect();
    let added = jobs.iter_mut().map(|job| job.child.wait().unwrap()).filter(|status| status.success()).count();
    assert_eq!(folder.job(&format!("{table} SELECT count(*) FROM t"), &[]).exits(0).rows(), [added.to_string()]);
}

#[test]
#[ignore = "needs S3"]
fn a_table_with_no_rows_can_be_read() {
    let Bucket { folder, url } = Bucket::on_s3("private");
    let sql = format!(
        "CREATE TABLE t (n INT) WITH (location = '{url}/t/'); INSERT INTO t SELECT 1 WHERE false; SELECT count(*) FROM t"
    );
    assert_eq!(folder.job(&sql, &[]).exits(0).rows(), ["0"]);
}

#[test]
#[ignore = "needs S3 and Azure"]
fn a_job_that_is_killed_goes_on_from_a_checkpoint_in_a_store() {
    for Bucket { folder, url } in [Bucket::on_s3("private"), Bucket::on_azure("az://private")] {
        // The last run of state is large enough to go up in parts.
        let sql = format!(
            "CREATE STREAM s (n BIGINT) WITH (location = 'in.csv');
             CREATE TABLE totals (k STRING, n BIGINT) WITH (location = '{url}/totals/');
             INSERT INTO totals SELECT left(wide, 3), count(*) FROM (SELECT repeat(string(n), 70000) wide FROM s) GROUP BY wide"
        );
        let state = format!("{url}/job");
        let mut moments = fastrand::Rng::with_seed(1);
        folder.write("in.csv", "");
        for round in 0..8 {
            folder.append("in.csv", "100\n101\n");
            let job = folder.job(&sql, &["--drain", "--state", &state]);
            std::thread::sleep(std::time::Duration::from_millis(moments.u64(20..400)));
            drop(job);
            if round % 2 == 0 {
                let _ = std::fs::remove_dir_all(folder.path(".weir"));
            }
        }
        for _ in 0..2 {
            folder.append("in.csv", &(100..200).map(|n| format!("{n}\n")).collect::<String>());
            folder.job(&sql, &["--drain", "--state", &state]).exits(0);
            std::fs::remove_dir_all(folder.path(".weir")).unwrap();
        }
        let check = format!("SELECT count(*), sum(n), max(n) FROM '{url}/totals/'");
        assert_eq!(folder.job(&check, &[]).exits(0).rows(), ["100,216,10"]);
    }
}
