//! Writes to a store that fails, or whose answers mislead.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::mock::{Answer, MockS3, serve};
use crate::support::*;

const TABLE: &str = "CREATE TABLE t (n INT) PARTITIONED BY (k INT) WITH (location = 's3://b/t/', format = 'csv');";

fn with_two_partitions() -> MockS3 {
    let s3 = MockS3::start();
    s3.rows(&format!("{TABLE} INSERT INTO t VALUES (1, 1), (2, 2)"));
    s3
}

fn overwrite() -> String {
    format!("{TABLE} INSERT OVERWRITE t VALUES (3, 1), (4, 2)")
}

#[test]
fn a_copy_that_the_store_does_not_make_loses_nothing() {
    // One that is too large for it, and one that fails after its status was sent.
    for (status, mut refusals) in [(400, 100), (200, 2)] {
        let s3 = with_two_partitions();
        s3.bend(move |request, _| {
            refusals -= i32::from(request.is_copy());
            (request.is_copy() && refusals >= 0).then(|| Answer::new(status, "<Error><Code>No</Code></Error>"))
        });
        s3.rows(&overwrite());
        assert_eq!(s3.objects().into_values().collect::<Vec<_>>(), [b"n\n3\n", b"n\n4\n"]);
    }
}

#[test]
fn a_commit_that_is_half_carried_out_reads_whole() {
    let s3 = with_two_partitions();
    s3.bend(|request, _| (request.method == "PUT" && request.key().contains("k=2")).then(|| Answer::new(403, "")));
    assert!(s3.folder.job(&overwrite(), &[]).exits(0).stderr().contains("is committed"));

    s3.bend(|request, _| (!["GET", "HEAD"].contains(&&*request.method)).then(|| Answer::new(403, "")));
    for location in ["t/", "t", "t/k=*/*.csv"] {
        assert_eq!(s3.rows(&format!("SELECT n, k FROM 's3://b/{location}'")), ["3,1", "4,2"]);
    }
    let lists_journals = |prefix: &String| prefix.contains("_weir-commits");
    s3.bend(move |request, _| request.query.get("prefix").is_some_and(lists_journals).then(|| Answer::new(400, "")));
    assert_eq!(s3.rows("SELECT n FROM 's3://b/t/'"), ["3", "4"]);
    s3.folder.job(&overwrite(), &[]).fails_with(&["400"]);

    s3.bend(|_, _| None);
    assert_eq!(s3.rows("SELECT n FROM 's3://b/t/'"), ["3", "4"]);
    assert_eq!(s3.objects().len(), 2);
}

#[test]
fn a_write_whose_answer_is_lost_counts_once() {
    let s3 = MockS3::start();
    s3.put("a.csv", "n\n1\n");
    let mut is_first = true;
    s3.bend(move |request, objects| {
        (request.method == "PUT" && std::mem::take(&mut is_first)).then(|| {
            objects.insert(request.key().to_owned(), request.body.clone());
            Answer::new(500, "")
        })
    });
    let insert = "CREATE TABLE t (n INT) WITH (location = 's3://b/a.csv'); INSERT INTO t VALUES (2)";
    s3.rows(insert);
    assert_eq!(s3.objects()["a.csv"], b"n\n1\n2\n");

    // The same row from another writer is not this one's.
    s3.bend(|request, objects| {
        if request.method == "PUT" {
            objects.insert(request.key().to_owned(), request.body.clone());
        }
        None
    });
    s3.folder.job(insert, &[]).fails_with(&["changed while"]);
}

#[test]
fn an_upload_in_parts_has_a_condition_too() {
    let s3 = MockS3::start();
    s3.put("a.csv", format!("text\n{}", format!("{}\n", "y".repeat(4000)).repeat(4300)));
    s3.bend(|request, objects| match (request.method.as_str(), request.query.contains_key("uploadId")) {
        ("POST", false) => Some(Answer::new(200, "<Result><UploadId>u</UploadId></Result>")),
        // Another writer comes just before the last request.
        ("POST", true) if request.headers.contains_key("if-match") => Some(Answer::new(412, "")),
        ("POST", true) => Some(Answer::new(200, "<Result><ETag>e</ETag></Result>")),
        ("DELETE", true) => {
            objects.insert("aborted".into(), Vec::new());
            Some(Answer::new(204, ""))
        }
        (_, true) => Some(Answer::new(200, "").with("etag", "e")),
        _ => None,
    });
    let insert = "CREATE TABLE t (text STRING) WITH (location = 's3://b/a.csv'); INSERT INTO t VALUES ('z')";
    s3.folder.job(insert, &[]).fails_with(&["changed while"]);
    assert!(s3.objects().contains_key("aborted"));
}

#[test]
fn a_copy_that_azure_finishes_later_is_waited_for() {
    let polls = Arc::new(Mutex::new(BTreeMap::<String, u32>::new()));
    let early_removals = Arc::new(Mutex::new(0));
    let counted = polls.clone();
    let early = early_removals.clone();
    let url = serve(move |request| match request.method.as_str() {
        "GET" => Answer::new(200, "<EnumerationResults><Blobs/></EnumerationResults>"),
        "PUT" if request.headers.contains_key("x-ms-copy-source") => {
            counted.lock().insert(request.path.clone(), 0);
            Answer::new(202, "").with("x-ms-copy-status", "pending")
        }
        "PUT" => Answer::new(201, "").with("etag", "e"),
        "HEAD" => {
            let mut counted = counted.lock();
            let count = counted.get_mut(&request.path).unwrap();
            *count += 1;
            let status = if *count < 3 { "pending" } else { "success" };
            Answer::of_file(request, b"n\n1\n", 4).with("x-ms-copy-status", status)
        }
        _ => {
            *early.lock() += counted.lock().values().filter(|&&count| count < 3).count();
            let part =
                "Content-Type: application/http\r\nContent-ID: 0\r\n\r\nHTTP/1.1 202 Accepted\r\nx-ms-version: 1\r\n";
            Answer::new(202, format!("--end\r\n{part}\r\n--end--\r\n"))
                .with("content-type", "multipart/mixed; boundary=end")
        }
    });
    let mut folder = Folder::new();
    let connection = format!("BlobEndpoint={url}/north;SharedAccessSignature=sig=s");
    folder.variables.push(("AZURE_STORAGE_CONNECTION_STRING", connection));
    let sql = format!("{} INSERT INTO t VALUES (1, 1), (2, 2)", TABLE.replace("s3:", "az:"));
    assert_eq!(folder.job(&sql, &[]).exits(0).stderr(), "");
    assert_eq!(polls.lock().values().collect::<Vec<_>>(), [&3, &3]);
    assert_eq!(*early_removals.lock(), 0);
}

#[test]
fn a_job_minds_its_prefix_as_it_does_a_directory() {
    let s3 = MockS3::start();
    let job = |columns: &str, picked: &str| {
        let prefix = "p".repeat(200) + "/";
        format!(
            "CREATE STREAM s (n INT, k STRING) WITH (location = 'in.csv', header = false);
             CREATE TABLE o ({columns}) PARTITIONED BY (k STRING) WITH (location = 's3://b/{}', format = 'csv');
             INSERT INTO o SELECT {picked}, k FROM s;",
            prefix.repeat(4)
        )
    };
    let sql = job("n INT", "n");
    // It would fit in a name, and does not in a key.
    s3.folder.write("in.csv", format!("1,oak\n2,{}\n", "w".repeat(200)));
    assert!(s3.folder.job(&sql, &["--drain"]).exits(0).stderr().contains("too long"));
    s3.folder.append("in.csv", "3,oak\n");
    s3.folder.job(&job("n INT, m INT", "n, n"), &["--drain"]).fails_with(&["(n)", "(n, m)"]);
    assert_eq!(s3.folder.job(&format!("{sql} SELECT n FROM o"), &["--drain"]).exits(0).rows(), ["1", "3"]);
    assert!(s3.objects().iter().all(|(key, content)| key.ends_with(".csv") || content.is_empty()));

    let running = s3.folder.job(&sql, &[]);
    s3.folder.append("in.csv", "4,oak\n");
    let is_marked = || s3.objects().keys().any(|key| key.contains("/mark-") && key.contains("-4-x-"));
    eventually(|| is_marked().then_some(()), || format!("{:?}", s3.objects().keys()));
    s3.remove_under("");
    s3.folder.append("in.csv", "5,oak\n");
    running.fails_with(&["no longer holds"]);
    s3.folder.job(&sql, &["--drain"]).fails_with(&["no longer holds"]);
    assert!(s3.objects().is_empty());
}
