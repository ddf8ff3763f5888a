//! Files on web servers that give every answer that HTTP allows.

use std::io::Write;
use std::sync::Arc;

use parking_lot::Mutex;

use super::mock::{Answer, serve};
use crate::support::*;

#[test]
fn a_file_reads_the_same_however_the_server_cuts_it() {
    let folder = Folder::new();
    for name in ["a.csv", "a.parquet"] {
        folder.job(&format!("COPY (SELECT id, md5(string(id)) AS pad FROM range(20000)) TO '{name}'"), &[]).exits(0);
        let content = std::fs::read(folder.path(name)).unwrap();
        let mut requests = 0;
        let url = serve(move |request| {
            requests += 1;
            let short = Answer::of_file(request, &content, 70_000);
            match request.path.split('/').nth(1).unwrap() {
                "ranges" => Answer::of_file(request, &content, usize::MAX),
                "whole" => Answer::new(200, content.clone()),
                "short" => short,
                "unsized" => short.replacing("content-range", |it| format!("{}/*", it.split_once('/').unwrap().0)),
                "balanced" => short.replacing("etag", |_| format!("\"{requests}\"")),
                "busy" if requests % 3 == 0 => Answer::new(503, "").with("retry-after", 0),
                "busy" => Answer::of_file(request, &content, usize::MAX),
                "packed" => {
                    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                    packer.write_all(&content).unwrap();
                    Answer::of_file(request, &packer.finish().unwrap(), usize::MAX).with("content-encoding", "gzip")
                }
                "mislabelled" => short.with("content-type", "text/html"),
                _ => Answer::new(404, ""),
            }
        });
        for way in ["ranges", "whole", "short", "unsized", "balanced", "busy", "packed", "mislabelled"] {
            let sql = format!("SELECT sum(id), sum(length(pad)) FROM '{url}/{way}/{name}?sig=abc'");
            assert_eq!(folder.job(&sql, &[]).exits(0).rows(), ["199990000,640000"], "{way} {name}");
        }
        let error = folder.job(&format!("SELECT * FROM '{url}/absent.csv?sig=open-sesame'"), &[]).exits(1).stderr();
        assert!(error.contains("no file matches") && !error.contains("open-sesame"), "{error}");
    }
}

#[test]
fn an_answer_that_is_not_the_file_is_an_error() {
    let url = serve(|request| match request.path.as_str() {
        "/private.csv" => Answer::new(302, "").with("location", "/enter"),
        "/enter" => {
            Answer::new(200, "\n<html><form>\nWho are you?\n</form></html>\n").with("content-type", "text/html")
        }
        "/later.csv" => Answer::new(202, ""),
        "/brotli.csv" => Answer::new(200, "n\n1\n").with("content-encoding", "br"),
        _ => Answer::new(206, "n").with("content-range", "bytes 0-0/4").with("etag", "\"a\""),
    });
    for (name, cause) in [("private", "web page"), ("later", "202"), ("brotli", "`br`"), ("stuck", "another range")] {
        let sql = format!("CREATE TABLE t (n STRING) WITH (location = '{url}/{name}.csv'); SELECT count(*) FROM t");
        Folder::new().job(&sql, &[]).fails_with(&[cause]);
    }
}

#[test]
fn the_host_of_a_redirect_gets_no_secret() {
    let seen = Arc::new(Mutex::new(String::new()));
    let log = seen.clone();
    let other = serve(move |request| {
        *log.lock() += &format!("{:?}", request.headers);
        Answer::new(200, "n\n1\n")
    });
    let url = serve(move |_| Answer::new(307, "").with("location", format!("{other}/b.csv")));
    let sql = format!("SELECT n FROM '{}/a.csv?token=open-sesame'", url.replace("//", "//me:pw@"));
    assert_eq!(Folder::new().job(&sql, &[]).exits(0).rows(), ["1"]);
    let seen = seen.lock();
    assert!(seen.contains("user-agent") && !seen.contains("sesame") && !seen.contains("authorization"), "{seen}");
}

#[test]
fn half_a_line_of_a_growing_file_waits_for_the_rest() {
    let content = Arc::new(Mutex::new("k,n\nash,10\nelm,2".to_owned()));
    let served = content.clone();
    let url = serve(move |request| Answer::of_file(request, served.lock().as_bytes(), usize::MAX));
    let stream = format!("CREATE STREAM s (k STRING, n INT) WITH (location = '{url}/log.csv');");
    let folder = Folder::new();
    let following = folder.job(&format!("{stream} SELECT * FROM s"), &[]);
    let cron = format!("{stream} CREATE TABLE o WITH (location = 'o/') AS SELECT * FROM s; SELECT * FROM o");
    assert_eq!(folder.job(&cron, &["--drain"]).exits(0).rows(), ["ash,10", "elm,2"]);
    following.await_rows(&["ash,10"]);
    content.lock().push_str("0\nyew,30\n");
    following.await_rows(&["ash,10", "elm,20", "yew,30"]);
    assert_eq!(folder.job(&cron, &["--drain"]).exits(0).rows(), ["ash,10", "elm,20", "yew,30"]);
}
