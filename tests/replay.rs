//! `weir replay`. Its rates are measured in `benches/`, so here nothing has an upper limit on time.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use crate::support::Folder;

fn played(content: &str, arguments: &[&str]) -> String {
    Folder::new().write("in", content).start(&[&["replay", "in", "--to", "-"], arguments].concat()).exits(0).stdout()
}

fn receive(mut peer: TcpStream) -> String {
    let mut text = String::new();
    peer.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn records_go_byte_for_byte() {
    let max = ["--rate", "max"];
    assert_eq!(played("a,\"1\n2\"\r\n\nb,3\" \nc,\"open\nd,4", &max), "a,\"1\n2\"\r\n\nb,3\" \nc,\"open\nd,4\n");
    assert_eq!(played("a,\"1\n2\"\nb,3\nc,4\n", &[&max[..], &["--limit", "2"]].concat()), "a,\"1\n2\"\nb,3\n");
    assert_eq!(played("k\na\nb\n", &[&max[..], &["--header", "--loop", "--limit", "3"]].concat()), "k\na\nb\na\n");
}

#[test]
fn each_laps_times_follow_on_in_their_own_style() {
    let laps = |content, column| played(content, &["--rate", "max", "--loop", "--limit", "3", "--time-column", column]);
    let text = "k,at\na,\"2025-05-01T08:00:00.50+02:00\"\nb,\"2025-05-01T08:00:10.50+02:00\"\n";
    assert_eq!(laps(text, "AT"), format!("{text}a,\"2025-05-01T08:00:20.50+02:00\"\n"));
    assert_eq!(laps("1746086400000\n1746086400250\n", "0"), "1746086400000\n1746086400250\n1746086400500\n");
    assert_eq!(
        laps("{\"t\": 1746086400}\n{\"t\": 1746086403}\n", "t"),
        "{\"t\": 1746086400}\n{\"t\": 1746086403}\n{\"t\": 1746086406}\n"
    );
}

#[test]
fn rows_wait_for_their_turn_and_can_be_moved_to_now() {
    let (started, now) = (Instant::now(), chrono::Utc::now().timestamp_millis());
    let text = played("1000000000000\n1000000003000\n", &["--speed", "10", "--time-column", "0", "--restamp"]);
    let times: Vec<i64> = text.lines().map(|line| line.parse().unwrap()).collect();
    assert!(times[0] >= now && (299..=301).contains(&(times[1] - times[0])), "{times:?}");
    played("a\nb\nc\n", &["--rate", "10"]);
    assert!(started.elapsed() >= Duration::from_millis(500));
}

#[test]
fn each_client_gets_the_whole_file_and_then_it_exits() {
    let (folder, content) = (Folder::new(), "a fairly long row of text,1\n".repeat(500_000));
    let replay = folder.write("in", &content).start(&["replay", "in", "--rate", "max", "--listen", "127.0.0.1:0"]);
    let address = replay.await_notice("listening on ");
    drop(TcpStream::connect(&address).unwrap());
    let clients = [(); 2].map(|()| TcpStream::connect(&address).unwrap());
    clients.iter().for_each(|client| assert!(client.peek(&mut [0]).unwrap() > 0));
    assert!(clients.map(receive).iter().all(|text| *text == content));
    replay.exits(0);
}

#[test]
fn it_sends_to_a_receiver_or_appends_to_a_file() {
    let (folder, listener) = (Folder::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let target = format!("tcp://{}", listener.local_addr().unwrap());
    let replay = folder.write("in", "a\n").write("out", "old\n").start(&["replay", "in", "--to", &target]);
    assert_eq!(receive(listener.accept().unwrap().0), "a\n");
    replay.exits(0);
    folder.start(&["replay", "in", "--to", "out"]).exits(0);
    assert_eq!(folder.read("out"), "old\na\n");
    folder.start(&["replay", "in", "--to", "./in"]).fails_with(&["being played"]);
    folder
        .write("in", "a,1\nb,2\n")
        .start(&["replay", "in", "--speed", "1", "--time-column", "0"])
        .fails_with(&["holds no time"]);
}
