//! Sockets, standard input and tailed files, from outside.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::{Folder, Process};

fn totals(location: &str) -> String {
    format!("CREATE STREAM s (k STRING, n INT) WITH (location = '{location}'); SELECT k, sum(n) FROM s GROUP BY k")
}

fn feed() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let location = format!("tcp://{}", listener.local_addr().unwrap());
    (listener, location)
}

#[test]
fn a_feed_is_waited_for_and_reconnected_to() {
    let folder = Folder::new();
    let (listener, location) = feed();
    let address = listener.local_addr().unwrap();
    drop(listener);
    let job = folder.job(&totals(&location), &["--summary", "summary.json", "--rejects", "rejects"]);
    job.await_notice("waiting for tcp://");
    let listener = TcpListener::bind(address).unwrap();

    let mut peer = listener.accept().unwrap().0;
    peer.write_all(b"k,n\noak,1\nyew,2").unwrap();
    job.await_rows(&["oak,1"]);
    peer.write_all(b"0\noak,3").unwrap();
    job.await_rows(&["oak,1", "yew,20"]);
    drop(peer);
    listener.accept().unwrap().0.write_all(b"n,k\r\n4,oak\r\n").unwrap();
    job.await_rows(&["oak,5", "yew,20"]);

    job.signal(Signal::SIGTERM).exits(0);
    let summary = &folder.json("summary.json")[0];
    let cut = &folder.json("rejects")[0];
    assert_eq!([&summary["rows_read"], &summary["rows_accepted"], &summary["rows_bad"]], [4, 3, 1]);
    assert_eq!((&cut["raw"], &cut["line"]), (&"oak,3".into(), &4.into()));
}

#[test]
fn a_listener_takes_several_senders_at_once() {
    let job = Folder::new();
    let job = job.job(&totals("tcp-listen://127.0.0.1:0"), &[]);
    let address = job.await_notice("listening on ");
    let mut one = TcpStream::connect(&address).unwrap();
    let mut two = TcpStream::connect(&address).unwrap();
    one.write_all(b"oak,1").unwrap();
    two.write_all(b"yew,2\n").unwrap();
    job.await_rows(&["yew,2"]);
    one.write_all(b"1\n").unwrap();
    job.await_rows(&["oak,11", "yew,2"]);
}

#[test]
fn an_undeclared_socket_has_columns_by_position() {
    for (query, want) in
        [("_c0, avg(_c2) FROM '{}' GROUP BY 1", "oak,2.0"), ("* FROM '{}' WHERE _c1 = 'b'", "oak,b,2.5")]
    {
        let folder = Folder::new();
        let (listener, location) = feed();
        let job = folder.job(&format!("SELECT {}", query.replace("{}", &location)), &["--drain"]);
        listener.accept().unwrap().0.write_all(b"oak,a,1.5\noak,b,2.5").unwrap();
        assert_eq!(job.exits(0).rows(), [want]);
    }
}

#[test]
fn several_queries_share_one_connection() {
    let folder = Folder::new();
    let (listener, location) = feed();
    let job = folder.job(
        &(totals(&location) + "; SELECT max(n) FROM s"),
        &["--drain", "--format", "jsonl", "--summary", "summary.json"],
    );
    listener.accept().unwrap().0.write_all(b"oak,1\noak,2\n").unwrap();
    let printed = job.exits(0).stdout();
    assert!(printed.contains(r#"{"k":"oak","sum(n)":3}"#) && printed.contains(r#"{"max(n)":2}"#), "{printed}");
    assert_eq!(folder.json("summary.json")[0]["rows_read"], 2);
}

#[test]
fn a_stalled_reader_stalls_the_feed_and_a_closed_one_ends_the_job() {
    let folder = Folder::new();
    let (listener, location) = feed();
    let sql = format!("CREATE STREAM s (k STRING) WITH (location = '{location}'); SELECT * FROM s");
    let mut job = folder.command(&["run", "-e", &sql]).stdout(Stdio::piped()).spawn().unwrap();
    let mut peer = listener.accept().unwrap().0;
    let block = format!("{}\n", "x".repeat(1023)).repeat(1024);
    peer.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    let megabytes = (0..1000).take_while(|_| peer.write_all(block.as_bytes()).is_ok()).count();
    assert!(megabytes < 150, "it took {megabytes} MB with nowhere to put them");
    job.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    assert!(job.wait().unwrap().success());
}

#[test]
fn standard_input_is_a_stream_or_a_table() {
    for sql in [totals("-"), "SELECT a._c0, sum(b._c1) FROM '-' a JOIN '-' b USING (_c1) GROUP BY 1".into()] {
        let folder = Folder::new();
        let mut command = folder.write("in", "oak,1\noak,2").command(&["run", "-e", &sql]);
        command.stdin(fs::File::open(folder.path("in")).unwrap());
        assert_eq!(Process::start(command).exits(0).rows(), ["oak,3"]);
    }
}

#[test]
fn a_file_is_tailed_through_rotation() {
    let folder = Folder::new();
    let job = folder.write("in.csv", "oak,1\noak,2").job(&totals("in.csv"), &[]);
    job.await_rows(&["oak,1"]);
    folder.append("in.csv", "0\n");
    job.await_rows(&["oak,21"]);
    fs::rename(folder.path("in.csv"), folder.path("in.csv.1")).unwrap();
    folder.write("in.csv", "oak,100\n").append("in.csv.1", "yew,5\n");
    job.await_rows(&["oak,121", "yew,5"]);
    folder.write("in.csv", "yew,1\n");
    job.await_rows(&["oak,121", "yew,6"]);
}

#[test]
fn a_directory_or_glob_is_watched() {
    for location in ["in/", "in/*.csv"] {
        let folder = Folder::new();
        folder
            .write("in/a.csv", "k,n\noak,1\n")
            .write("in/_b.csv", "oak,1000\n")
            .write("in/c.csv.part", "n,k\n2,oak\n");
        let job = folder.job(&totals(location), &[]);
        job.await_rows(&["oak,1"]);
        fs::rename(folder.path("in/a.csv"), folder.path("in/z.csv")).unwrap();
        fs::rename(folder.path("in/c.csv.part"), folder.path("in/c.csv")).unwrap();
        folder.append("in/z.csv", "oak,4\n");
        job.await_rows(&["oak,7"]);
    }
}

#[test]
fn starting_at_the_latest_row_still_knows_the_header() {
    let folder = Folder::new();
    let job = folder.write("in.csv", "n,k\n1,oak\n2,y").job(&totals("in.csv', start = 'latest"), &[]);
    job.await_notice("from its end");
    folder.append("in.csv", "ew\n4,oak\n");
    job.await_rows(&["oak,4", "yew,2"]);
}

#[test]
fn a_watched_directory_takes_compressed_files_and_parquet() {
    for name in ["a.csv.gz", "a.jsonl.zst", "a.parquet"] {
        let folder = Folder::new();
        let copy = |name: &str| folder.job(&format!("COPY (SELECT 'oak' k, 3 n) TO 'in/{name}'"), &[]).exits(0);
        copy(name);
        let job = folder.job(&totals("in/"), &[]);
        job.await_rows(&["oak,3"]);
        copy(&format!("b{name}"));
        job.await_rows(&["oak,6"]);
    }
}

#[test]
fn a_tailed_file_that_is_compressed_goes_on_where_it_was() {
    let folder = Folder::new();
    let job = folder.write("in/a.csv", "k,n\noak,1\n").job(&totals("in/"), &[]);
    job.await_rows(&["oak,1"]);
    folder.append("in/a.csv", "yew,2\n");
    folder.job("COPY (SELECT * FROM 'in/a.csv') TO 'in/a.csv.gz'", &[]).exits(0);
    fs::remove_file(folder.path("in/a.csv")).unwrap();
    folder.write("in/b.csv", "fir,4\n");
    job.await_rows(&["fir,4", "oak,1", "yew,2"]);
}

#[test]
fn a_signal_before_the_end_of_work_that_has_one_is_a_failure() {
    let folder = Folder::new();
    let (listener, location) = feed();
    let job = folder.job(&(totals(&location) + " EMIT CHANGES"), &["--drain"]);
    let mut peer = listener.accept().unwrap().0;
    peer.write_all(b"oak,1\n").unwrap();
    job.await_rows(&["oak,1"]);
    job.signal(Signal::SIGINT).exits(130);
}
