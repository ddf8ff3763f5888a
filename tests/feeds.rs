//! Senders and pipes that declare nothing, hold lines back, or misbehave.

use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::support::{Folder, Process, binary, eventually};

const LISTEN: &str = "tcp-listen://127.0.0.1:0";

fn stream(location: &str) -> String {
    format!("CREATE STREAM s (k STRING, n INT) WITH (location = '{location}');")
}

/// Connects to a job that listens, and sends it `text`.
fn send(job: &Process, text: impl AsRef<[u8]>) -> TcpStream {
    let mut sender = TcpStream::connect(job.await_notice("listening on ")).unwrap();
    sender.write_all(text.as_ref()).unwrap();
    sender
}

fn piped(folder: &Folder, sql: &str, arguments: &[&str]) -> Process {
    let mut command = folder.command(&[&["run", "-e", sql], arguments].concat());
    command.stdin(Stdio::piped());
    Process::start(command)
}

fn pipe_in(job: &mut Process, text: &str) {
    job.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
}

#[test]
fn an_undeclared_feed_answers_as_a_file_does() {
    let cases = [
        ("elm,8\nelm,70\nash,600\n", "SELECT _c0, max(_c1), sum(_c1) FROM s GROUP BY 1"),
        ("8,70\n70,8\n1.5,2\n", "SELECT * FROM s WHERE _c0 < _c1"),
        ("tree;day\nelm;2024-03-09\nash;2024-11-02", "SELECT tree, day + 1 FROM s"),
        ("{\"tree\":\"elm\",\"n\":8}\n{\"tree\":\"ash\",\"n\":70}\n", "SELECT max(n), min(tree) FROM s"),
    ];
    for (text, query) in cases {
        let folder = Folder::new();
        let sql = |location: &str| format!("CREATE STREAM s WITH (location = '{location}'); {query}");
        let want = folder.write("rows", text).job(&sql("rows"), &["--batch"]).exits(0).rows();
        for mode in ["--drain", "--batch"] {
            let job = folder.job(&sql(LISTEN), &[mode]);
            send(&job, text);
            assert_eq!(job.exits(0).rows(), want, "{query} {mode}");
        }
        let mut job = piped(&folder, &sql("-"), &[]);
        pipe_in(&mut job, text);
        job.child.stdin = None;
        assert_eq!(job.exits(0).rows(), want, "{query} on standard input");

        assert!(Command::new("mkfifo").arg(folder.path("pipe")).status().unwrap().success());
        let job = folder.job(&sql("pipe"), &[]);
        folder.write("pipe", text);
        assert_eq!(job.exits(0).rows(), want, "{query} on a named pipe");
    }
}

#[test]
fn a_few_whole_numbers_do_not_rule_out_a_fraction() {
    let folder = Folder::new();
    let job = folder.job(&format!("SELECT _c0, max(_c1) FROM '{LISTEN}' GROUP BY 1"), &[]);
    let mut sender = send(&job, "1,8\n1,70\n");
    job.await_rows(&["1,70.0"]);
    sender.write_all(b"1,600.5\n").unwrap();
    job.await_rows(&["1,600.5"]);
}

#[test]
fn a_feed_that_is_joined_in_mid_line_costs_that_line() {
    for half in ["5,2\n", "\",4.5,2\n", "2\n"] {
        let folder = Folder::new();
        let job = folder.job(&format!("SELECT * FROM '{LISTEN}'"), &["--drain", "--summary", "summary"]);
        send(&job, format!("{half}elm,1.5,3\nash,2.5,4\n"));
        assert_eq!(job.exits(0).rows(), ["ash,2.5,4", "elm,1.5,3"], "{half}");
        assert_eq!(folder.json("summary")[0]["rows_bad"], 1);
    }
}

#[test]
fn inferred_columns_last_as_long_as_the_checkpoint() {
    let folder = Folder::new();
    let sql = format!("SELECT _c0, max(_c1) FROM '{LISTEN}' GROUP BY 1");
    let run = |text: &str, more: &[&str]| {
        let job = folder.job(&sql, &[&["--drain", "--state", "state"], more].concat());
        send(&job, text);
        job.exits(0).stdout().lines().last().unwrap().to_owned()
    };
    assert_eq!(run("elm,8.5\nelm,9\n", &[]), "insert,elm,9.0");
    assert_eq!(run("elm,70\n", &[]), "insert,elm,70.0");
    assert_eq!(run("elm,70\nelm,8\n", &["--fresh"]), "insert,elm,70");
}

#[test]
fn a_checkpoint_from_before_inference_keeps_its_text_columns() {
    let folder = Folder::new();
    let run = |text: &str| {
        let sql = "CREATE STREAM s WITH (location = '-'); SELECT _c0, max(_c1) FROM s GROUP BY 1";
        let mut job = piped(&folder, sql, &["--state", "state"]);
        pipe_in(&mut job, text);
        job.child.stdin = None;
        job.exits(0)
    };
    run("elm,a\nelm,b\n");
    fs::remove_file(folder.path("state/columns.json")).unwrap();
    let resumed = run("elm,1\nash,2\n");
    assert!(resumed.stderr().contains("stay text"));
    assert_eq!(resumed.rows(), ["ash,2"]);
}

#[test]
fn a_line_is_a_row_at_its_return() {
    let folder = Folder::new();
    let job = folder.job(&(stream(LISTEN) + "SELECT * FROM s"), &[]);
    let mut sender = send(&job, "elm,1\r");
    job.await_rows(&["elm,1"]);
    sender.write_all(b"\nfir,2\n\"oak\r").unwrap();
    job.await_rows(&["elm,1", "fir,2"]);
    sender.write_all(b"\",3\rash\r").unwrap();
    assert!(job.await_notice("bad row at").contains(":5: "));
    eventually(|| job.stdout().contains("\"oak\r\",3").then_some(()), || job.stdout());

    let job = folder.write("in.csv", "elm,1\r").job(&(stream("in.csv") + "SELECT * FROM s"), &[]);
    job.await_rows(&["elm,1"]);
}

#[test]
fn a_short_first_line_of_a_pipe_is_not_held_back() {
    let folder = Folder::new();
    let mut job = piped(&folder, "CREATE STREAM s (n INT) WITH (location = '-'); SELECT * FROM s", &[]);
    pipe_in(&mut job, "7\n");
    job.await_rows(&["7"]);
}

#[test]
fn an_open_quote_holds_no_line_back_for_long() {
    let text = "ash,1\n\"elm,2\nfir,3\n";
    let folder = Folder::new();
    let start = |location: &str| folder.job(&(stream(location) + "SELECT * FROM s"), &[]);
    folder.write("stray.csv", text).write("slow.csv", "ash,1\n\"elm\n");
    let slow = start("slow.csv");
    let file = start("stray.csv");
    let socket = start(LISTEN);
    let first = start(LISTEN);
    slow.await_rows(&["ash,1"]);
    let mut pipe = piped(&folder, &(stream("-") + "SELECT * FROM s"), &[]);
    pipe_in(&mut pipe, text);
    let _senders = [send(&socket, text), send(&first, "\"elm,2\nash,1\nfir,3\n")];
    for job in [&file, &socket, &pipe, &first] {
        job.await_rows(&["ash,1", "fir,3"]).await_notice("nothing closes it");
    }
    // With no row below the quote, the writer of a file may only be slow.
    folder.append("slow.csv", "tree\",2\n");
    eventually(|| slow.stdout().contains("\"elm\ntree\",2").then_some(()), || slow.stderr());
}

#[test]
fn a_sender_with_a_wrong_header_spoils_only_its_own_rows() {
    let folder = Folder::new();
    let sql = stream(LISTEN) + "SELECT * FROM s";
    let job = folder.job(&sql, &["--state", "state"]);
    let mut wrong = send(&job, "n,tree\n1,2\n");
    job.await_notice("bad row at");
    wrong.write_all(b"3,4\n").unwrap();
    send(&job, "k,n,n\nelm,5,6\n");
    send(&job, "ash,7\n");
    job.await_rows(&["ash,7"]);
    let rejects = || folder.read("state/rejects.jsonl");
    eventually(|| (rejects().lines().count() == 5).then_some(()), rejects);
    job.signal(Signal::SIGKILL).child.wait().unwrap();

    let job = folder.job(&sql, &["--state", "state"]);
    send(&job, "fir,8\n");
    eventually(|| job.stdout().contains("fir,8").then_some(()), || job.stderr());
}

#[test]
fn a_log_that_ended_a_job_is_replayed_past_the_wrong_header() {
    let folder = Folder::new();
    let sql = |policy: &str| stream(&format!("{LISTEN}', on_bad_row = '{policy}")) + "SELECT * FROM s";
    let job = folder.job(&sql("fail"), &["--state", "state"]);
    send(&job, "n,tree\n1,2\n");
    job.fails_with(&["header"]);
    let job = folder.job(&sql("reject"), &["--state", "state", "--drain", "--summary", "summary"]);
    send(&job, "ash,7\n");
    assert_eq!(job.exits(0).rows(), ["ash,7"]);
    assert_eq!(folder.json("summary")[0]["rows_bad"], 2);
}

#[test]
fn senders_past_the_limit_wait_and_lose_nothing() {
    let folder = Folder::new();
    let sql = stream(LISTEN) + "SELECT count(*) FROM s";
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -Sn 40; ulimit -Hn 120; exec \"$@\"", "sh"]).arg(binary());
    command.args(["run", "-e", &sql, "--state", "state"]).current_dir(folder.path(""));
    let job = Process::start(command);
    let senders: Vec<_> = (0..150).map(|_| send(&job, "ash,1\n")).collect();
    job.await_rows(&["60"]).await_notice("60 senders are connected");
    drop(senders);
    job.await_rows(&["150"]);
}

#[test]
fn the_longest_half_lines_give_way() {
    let folder = Folder::new();
    let job = folder.job(&(stream(LISTEN) + "SELECT length(k), n FROM s"), &["--summary", "summary"]);
    let mut senders = [12, 5, 5].map(|megabytes| send(&job, "x".repeat(megabytes << 20)));
    job.await_notice("unfinished lines");
    for sender in &mut senders {
        sender.write_all(b",1\nash,2\n").unwrap();
    }
    job.await_rows(&["3,2", "3,2", "3,2", "5242880,1", "5242880,1"]);
    job.signal(Signal::SIGTERM).exits(0);
    assert_eq!(folder.json("summary")[0]["rows_bad"], 1);
}

#[test]
fn one_sender_that_is_reset_does_not_end_a_drain() {
    let folder = Folder::new();
    let job = folder.job(&(stream(LISTEN) + "SELECT * FROM s"), &["--drain"]);
    let steady = send(&job, "ash,1\n");
    let abrupt = send(&job, "elm,2\n");
    job.await_rows(&["ash,1", "elm,2"]);
    socket2::SockRef::from(&abrupt).set_linger(Some(std::time::Duration::ZERO)).unwrap();
    drop(abrupt);
    job.await_notice("lost tcp://");
    drop(steady);
    job.exits(0);
}

#[test]
fn a_flood_of_bad_rows_is_counted_exactly() {
    let feed = TcpListener::bind("127.0.0.1:0").unwrap();
    let text = format!("ash,1\n{}elm,2\n", "?\n".repeat(50_000));
    let folder = Folder::new();
    folder.write("in.csv", &text);
    for location in ["in.csv".to_owned(), format!("tcp://{}", feed.local_addr().unwrap())] {
        let arguments = ["--drain", "--summary", "summary", "--rejects", "rejects"];
        let job = folder.write("rejects", "").job(&(stream(&location) + "SELECT * FROM s"), &arguments);
        if location != "in.csv" {
            feed.accept().unwrap().0.write_all(text.as_bytes()).unwrap();
        }
        assert_eq!(job.exits(0).rows(), ["ash,1", "elm,2"]);
        assert_eq!(folder.json("summary")[0]["rows_bad"], 50_000);
        assert_eq!(folder.read("rejects").lines().count(), 50_000);
    }
}

#[test]
fn only_the_newest_files_of_rejects_stay() {
    for state in [&[][..], &["--state", "state"]] {
        let folder = Folder::new();
        let older = |day: u8| format!("rejects.2001010{day}T000000000000");
        for day in 1..=3 {
            folder.write(&older(day), "");
        }
        folder.write("rejects.notes", "mine").write("in.csv", "ash,1\nelm,?\n");
        fs::File::create(folder.path("rejects")).unwrap().set_len(64 << 20).unwrap();
        let arguments = [&["--drain", "--rejects", "rejects"], state].concat();
        folder.job(&(stream("in.csv") + "SELECT * FROM s"), &arguments).exits(0).await_notice("removed ");
        assert_eq!(folder.json("rejects").len(), 1);
        assert_eq!([1, 2, 3].map(|day| folder.path(&older(day)).exists()), [false, true, true]);
        assert_eq!(folder.read("rejects.notes"), "mine");
    }
}

#[test]
fn one_wide_row_does_not_make_the_first_a_fragment() {
    let folder = Folder::new();
    let job = folder.job(&format!("SELECT * FROM '{LISTEN}'"), &["--drain"]);
    send(&job, "a,1\nb,2,3\nc,4\nd,5\ne,6\n");
    assert_eq!(job.exits(0).rows(), ["a,1", "c,4", "d,5", "e,6"]);
}

#[test]
fn a_sender_that_ends_no_line_is_named() {
    let folder = Folder::new();
    let job = folder.job(&format!("{} SELECT * FROM s", stream(LISTEN)), &[]);
    let mut sender = send(&job, "elm,1");
    job.await_notice(&format!("waiting for tcp://{} to end its first line", sender.local_addr().unwrap()));
    sender.write_all(b"\n").unwrap();
    job.await_rows(&["elm,1"]);
}
