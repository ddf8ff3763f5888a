//! Tables and streams in a store, as other programs leave them.

use super::mock::MockS3;
use crate::support::*;

fn parquet(query: &str) -> Vec<u8> {
    let folder = Folder::new();
    folder.job(&format!("COPY ({query}) TO 'a.parquet'"), &[]).exits(0);
    std::fs::read(folder.path("a.parquet")).unwrap()
}

#[test]
fn markers_of_folders_are_no_files() {
    let s3 = MockS3::start();
    s3.put("t/y=1/m=2/a.parquet", parquet("SELECT 7 AS n"));
    for marker in ["t/", "t/y=1/", "t/y=1/m=2", "t/y=1/m=3/", "t/y=1/m=4", "t/y=1_$folder$"] {
        s3.put(marker, "");
    }
    s3.put("t/y=2/", "placeholder");
    assert_eq!(s3.rows("SELECT * FROM 's3://b/t'"), ["7,1,2"]);
    let table = "CREATE TABLE t (n INT) PARTITIONED BY (y INT, m INT) WITH (location = 's3://b/t/');";
    assert_eq!(s3.rows(&format!("{table} INSERT OVERWRITE t VALUES (8, 1, 3); SELECT n FROM t")), ["7", "8"]);
}

#[test]
fn a_key_that_cannot_be_asked_for_fails_only_its_own_readers() {
    let s3 = MockS3::start();
    s3.put("t/a.csv", "n\n1\n");
    s3.put("t/x//b.csv", "n\n2\n");
    assert_eq!(s3.rows("SELECT n FROM 's3://b/t/*.csv'"), ["1"]);
    s3.folder.job("SELECT n FROM 's3://b/t/'", &[]).fails_with(&["t/x//b.csv", "rename it"]);
}

#[test]
fn the_logs_of_other_engines_are_minded() {
    let s3 = MockS3::start();
    for (log, name) in [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg"), (".hoodie/a", "Hudi")]
    {
        s3.put(&format!("{name}/{log}"), "{}");
        s3.put(&format!("{name}/data/k=1/a.csv"), "n\n1\n");
        for inside in ["", "data/k=1/", "data/*/*.csv"] {
            s3.folder.job(&format!("SELECT * FROM 's3://b/{name}/{inside}'"), &[]).fails_with(&[name, "table, which"]);
        }
        s3.folder.job(&format!("COPY (SELECT 1 AS n) TO 's3://b/{name}/data/k=2/'"), &[]).fails_with(&["cannot write"]);
    }
    s3.put("sink/_spark_metadata/0", "v1\n{\"path\":\"s3a://old/sink/a.csv\",\"action\":\"add\"}");
    s3.put("sink/a.csv", "n\n1\n");
    s3.put("sink/b.csv", "n\n2\n");
    assert_eq!(s3.rows("SELECT n FROM 's3://b/sink/'"), ["1"]);
}

/// Runs a job once more, and gives the count and the sum of all that it has read, and whether it warned.
#[track_caller]
fn drain(s3: &MockS3, options: &str) -> (String, bool) {
    let sql = format!(
        "CREATE STREAM s (id INT, n INT) WITH (location = 's3://b/in/' {options});
         CREATE TABLE o WITH (location = 'o/') AS SELECT * FROM s; SELECT count(*), sum(n) FROM o"
    );
    let job = s3.folder.job(&sql, &["--drain"]).exits(0);
    (job.rows().concat(), job.stderr().contains("warning"))
}

/// 300 rows, whose `n` is 1 but for the one in the middle.
fn rows(middle: u32) -> String {
    (0..300).fold("id,n\n".to_owned(), |text, id| text + &format!("{id},{}\n", if id == 150 { middle } else { 1 }))
}

#[test]
fn a_new_version_is_judged_by_its_content() {
    let in_parquet = |middle| parquet(&format!("SELECT id, if(id = 150, {middle}, 1) AS n FROM range(300)"));
    for (key, old, new) in
        [("in/a.csv", rows(2).into(), rows(3).into()), ("in/a.parquet", in_parquet(2), in_parquet(3))]
    {
        let s3 = MockS3::start();
        s3.put(key, old.clone());
        s3.put(&format!("{key}._COPYING_"), old);
        assert_eq!(drain(&s3, ""), ("300,301".into(), false));
        s3.retag();
        assert_eq!(drain(&s3, ""), ("300,301".into(), false));
        s3.put(key, new);
        assert_eq!(drain(&s3, ""), ("600,603".into(), true));
    }
}

#[test]
fn what_was_skipped_stays_skipped_when_it_grows() {
    let s3 = MockS3::start();
    let latest = ", start = 'latest', format = 'csv'";
    let packed = |text: &str| zstd::bulk::compress(text.as_bytes(), 0).unwrap();
    s3.put("in/a.csv", "n,id\n1,1\n2");
    s3.put("in/b.csv.zst", packed(&rows(1)));
    s3.put("in/c.csv", rows(1));
    assert_eq!(drain(&s3, latest), ("0,".into(), false));
    s3.retag();
    s3.put("in/a.csv", "n,id\n1,1\n20,2\n");
    s3.put("in/b.csv.zst", [packed(&rows(1)), packed("300,100\n")].concat());
    assert_eq!(drain(&s3, latest), ("2,120".into(), false));
    s3.put("in/c.csv", rows(1).replace("299,1", "299,2") + "300,1\n");
    assert_eq!(drain(&s3, latest), ("303,422".into(), true));
}

#[test]
fn an_object_that_goes_on_in_its_last_line_is_not_cut_there() {
    let s3 = MockS3::start();
    s3.put("in/a.csv", "id,n\n1,1\n");
    drain(&s3, "");
    s3.put("in/a.csv", "id,n\n1,1\n2,2");
    assert_eq!(drain(&s3, ""), ("2,3".into(), false));
    s3.put("in/a.csv", "id,n\n1,1\n2,20\n");
    assert_eq!(drain(&s3, ""), ("2,21".into(), false));

    // One that has never grown is taken to be whole. If it was not, that is said, and the whole line is read.
    s3.put("in/b.csv", "id,n\n3,3");
    assert_eq!(drain(&s3, ""), ("3,24".into(), false));
    s3.put("in/b.csv", "id,n\n3,300\n");
    assert_eq!(drain(&s3, ""), ("4,324".into(), true));
}

#[test]
fn a_damaged_object_ends_no_stream() {
    let s3 = MockS3::start();
    let options = ", format = 'parquet'";
    s3.put("in/a.parquet", "PAR1, and no more");
    s3.put("in/b.parquet", parquet("SELECT 1 AS id, 1 AS n"));
    assert_eq!(drain(&s3, options), ("1,1".into(), true));
    assert_eq!(drain(&s3, options), ("1,1".into(), false));
    s3.put("in/a.parquet", parquet("SELECT 2 AS id, 2 AS n"));
    assert_eq!(drain(&s3, options), ("2,3".into(), false));
}
