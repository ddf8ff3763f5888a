//! The options that describe unusual text, and inputs that are no text.

use std::io::Write;
use std::process::Stdio;

use crate::support::{Folder, Process, eventually};

/// Runs `sql` until it has read all of `input` from a pipe.
fn piped(folder: &Folder, sql: &str, input: &[u8]) -> Process {
    let mut command =
        folder.command(&["run", "-e", sql, "--drain", "--summary", "summary.json", "--rejects", "rejects"]);
    command.stdin(Stdio::piped());
    let mut job = Process::start(command);
    job.child.stdin.take().unwrap().write_all(input).unwrap();
    job
}

#[test]
fn each_option_gives_the_same_rows_from_a_file_and_a_pipe() {
    let cases = [
        ("skip = 3", "fir,7\n\"\n\nk,n\noak tree,1\nyew,2\n"),
        ("comment = '#'", "# it's \"open\nk,n\noak tree,1\n#fir,7\nyew,2\n# end"),
        ("quote = '\\''", "k,n\n'oak tree','1'\nyew,2\n"),
        ("quote = '', escape = '^'", "k,n\noak^ tree,1\nyew,2\n"),
        ("delimiter = 'whitespace', comment = '%'", "  k \t n\n  % none\n\"oak tree\"   1  \r\n\nyew\t2\n"),
    ];
    for (options, content) in cases {
        let folder = Folder::new();
        folder.write("in.txt", content);
        for start in ["TABLE t", "STREAM t", "TABLE t (k STRING, n INT)"] {
            let sql = format!("CREATE {start} WITH (location = 'in.txt', {options}); SELECT k, n FROM t");
            assert_eq!(folder.job(&sql, &["--drain"]).exits(0).rows(), ["oak tree,1", "yew,2"], "{sql}");
        }
        let sql = format!("CREATE STREAM t (k STRING, n INT) WITH (location = '-', {options}); SELECT * FROM t");
        assert_eq!(piped(&folder, &sql, content.as_bytes()).exits(0).rows(), ["oak tree,1", "yew,2"], "{sql}");
    }
}

#[test]
fn whatever_is_left_out_is_counted_once() {
    let folder = Folder::new();
    folder.write("in.csv", "junk\nTrees\n\nk,n\n,kg\n# a comment\noak,1\nyew,2\n,\nTotal,3\n");
    let sql = "CREATE TABLE t (k STRING, n INT) WITH (location = 'in.csv', skip = 1, comment = '#');
        SELECT count(*) FROM t a JOIN t b ON a.n = b.n";
    assert_eq!(folder.job(sql, &["--summary", "summary.json"]).exits(0).rows(), ["2"]);
    let summary = &folder.json("summary.json")[0];
    assert_eq!([&summary["rows_read"], &summary["rows_skipped"]], [2, 6]);
}

#[test]
fn skipped_lines_stay_skipped_when_a_stream_goes_on() {
    let folder = Folder::new();
    folder.write("in.csv", "fir,7\nn;k\n1;oak\n").write(
        "job.sql",
        "CREATE STREAM s (k STRING, n INT) WITH (location = 'in.csv', skip = 1);
        CREATE TABLE t (k STRING, n INT) WITH (location = 'out/', format = 'json'); INSERT INTO t SELECT * FROM s",
    );
    folder.start(&["run", "job.sql", "--drain"]).exits(0);
    folder.append("in.csv", "2;yew\n");
    folder.start(&["run", "job.sql", "--drain"]).exits(0);
    assert_eq!(folder.job("SELECT * FROM 'out/'", &[]).exits(0).rows(), ["oak,1", "yew,2"]);
}

#[test]
fn a_followed_file_with_no_line_like_a_row_is_not_awaited_in_silence() {
    let folder = Folder::new();
    let sql = "CREATE STREAM s (n INT) WITH (location = 'in.csv'); SELECT * FROM s";
    let job = folder.write("in.csv", "0,1\n1,1\n").job(sql, &["--rejects", "rejects"]);
    eventually(|| (folder.read("rejects").matches("2 cells").count() == 2).then_some(()), || job.stderr());
    folder.append("in.csv", "n\n7\n");
    job.await_rows(&["7"]);
}

#[test]
fn options_that_contradict_each_other_are_refused() {
    let cases = [
        ("quote = ','", "different"),
        ("comment = '//'", "one ASCII character"),
        ("skip = 'some'", "number of lines"),
        ("format = 'json', escape = '^'", "means nothing"),
    ];
    for (options, cause) in cases {
        Folder::new()
            .job(&format!("CREATE TABLE t (n INT) WITH (location = 'in', {options})"), &[])
            .fails_with(&[cause]);
    }
}

#[test]
fn backslashes_before_quotes_are_noticed_where_nothing_else_fits() {
    let folder = Folder::new();
    folder.write("in.csv", "n,size\n1,\"5\\\" by 7\\\"\"\n");
    assert_eq!(folder.job("SELECT length(size) FROM 'in.csv'", &[]).exits(0).rows(), ["8"]);
    assert!(folder.job("DESCRIBE 'in.csv'", &[]).exits(0).stdout().contains(r"escape = '\\'"));
}

#[test]
fn json_on_a_declared_pipe_needs_no_format() {
    let folder = Folder::new();
    let sql = "CREATE STREAM t (k STRING, n INT) WITH (location = '-'); SELECT * FROM t";
    assert_eq!(piped(&folder, sql, b"{\"n\":1,\"k\":\"oak\"}\n{\"k\":\"yew\"}\n").exits(0).rows(), ["oak,1", "yew,"]);
}

#[test]
fn a_total_on_a_stream_is_a_bad_row_that_is_kept() {
    let content = "k,id,n\noak,1,10\nyew,2,20\nTotal,3,30\n";
    for location in ["in.csv", "-"] {
        let folder = Folder::new();
        let sql =
            format!("CREATE STREAM t (k STRING, id INT, n INT) WITH (location = '{location}'); SELECT sum(n) FROM t");
        let input = if location == "-" { content } else { "" };
        assert_eq!(piped(folder.write("in.csv", content), &sql, input.as_bytes()).exits(0).rows(), ["30"]);
        assert_eq!(folder.json("summary.json")[0]["rows_bad"], 1);
        assert_eq!(folder.json("rejects")[0]["raw"], "Total,3,30");
    }
}

#[test]
fn compressed_text_is_read_by_its_ending() {
    let text = b"k,n\noak,1\nyew,2\n";
    let mut bzip2 = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    let mut xz = liblzma::write::XzEncoder::new(Vec::new(), 1);
    let mut deflate = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    for encoder in [&mut bzip2 as &mut dyn Write, &mut xz, &mut deflate] {
        encoder.write_all(text).unwrap();
    }
    let files = [("bz2", bzip2.finish()), ("xz", xz.finish()), ("deflate", deflate.finish())];
    for (ending, bytes) in files {
        let bytes = bytes.unwrap();
        let folder = Folder::new();
        folder.write(&format!("whole.csv.{ending}"), &bytes).write("unnamed", &bytes);
        folder.write(&format!("cut.csv.{ending}"), &bytes[..bytes.len() - 6]);
        assert_eq!(folder.job(&format!("SELECT sum(n) FROM 'whole.csv.{ending}'"), &[]).exits(0).rows(), ["3"]);
        folder.job(&format!("SELECT sum(n) FROM 'cut.csv.{ending}'"), &[]).fails_with(&["cut.csv"]);
        let lines = "CREATE TABLE t WITH (location = 'unnamed', format = 'text'); SELECT count(*) FROM t";
        folder.job(lines, &[]).fails_with(&["compressed", ending]);
    }
}

#[test]
fn binary_bytes_are_never_rows() {
    let mut rng = fastrand::Rng::with_seed(1);
    let noise: Vec<u8> = (0..4000).map(|_| rng.u8(..)).collect();
    let files: [(&str, &[u8], &str); 4] = [
        ("in/part.snappy", b"\0\0\0\x06\0\0\0\x08\x06\x14oak,1\n", "Snappy"),
        ("in/part", b"\x04\x22\x4d\x18\x60\x40\x82oak,1\n", "LZ4"),
        ("in/part", b"PK\x03\x04\x14\0oak,1\n", "zip"),
        ("in/part", &noise, "binary"),
    ];
    for (name, bytes, cause) in files {
        let folder = Folder::new();
        folder.write(name, bytes).write("in/text", "one line\n");
        let sql = "CREATE TABLE t WITH (location = 'in/', format = 'text'); SELECT count(*) FROM t";
        folder.job(sql, &[]).fails_with(&[name, cause]);
        let stream = folder.job(&sql.replace("TABLE", "STREAM"), &["--drain", "--rejects", "rejects"]).exits(0);
        assert_eq!(stream.rows(), ["1"]);
        assert!(folder.read("rejects").contains(cause));
    }
}
