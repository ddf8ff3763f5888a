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
    let started = Instant::now();
    let now = chrono::Utc::now().timestamp_millis();
    let text = played("1000000000000\n1000000003000\n", &["--speed", "10", "--time-column", "0", "--restamp"]);
    let times: Vec<i64> = text.lines().map(|line| line.parse().unwrap()).collect();
    assert!(times[0] >= now && (299..=301).contains(&(times[1] - times[0])), "{times:?}");
    played("a\nb\nc\n", &["--rate", "10"]);
    assert!(started.elapsed() >= Duration::from_millis(500));
}

#[test]
fn each_client_gets_the_whole_file_and_then_it_exits() {
    let folder = Folder::new();
    let content = "a fairly long row of text,1\n".repeat(500_000);
    let replay = folder.write("in", &content).start(&["replay", "in", "--rate", "max", "--listen", "127.0.0.1:0"]);
    let address = replay.await_notice("listening on ");
    drop(TcpStream::connect(&address).unwrap());
    let clients = [(); 2].map(|()| TcpStream::connect(&address).unwrap());
    for client in &clients {
        assert!(client.peek(&mut [0]).unwrap() > 0);
    }
    assert!(clients.map(receive).iter().all(|text| *text == content));
    replay.exits(0);
}

#[test]
fn it_sends_to_a_receiver_or_appends_to_a_file() {
    let folder = Folder::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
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

/// What is sent of `files`, at full speed.
fn joined(files: &[&[u8]], arguments: &[&str]) -> String {
    let folder = Folder::new();
    let names = &["a", "b", "c"][..files.len()];
    for (name, content) in names.iter().zip(files) {
        folder.write(name, content);
    }
    folder.start(&[&["replay", "--to", "-", "--rate", "max"], names, arguments].concat()).exits(0).stdout()
}

#[test]
fn files_of_other_layouts_become_one_feed() {
    let files: [&[u8]; 3] = [b"k,n\na,1\n", b"N;note;K\r\n2;x,y;\"b;\"\r\n3;short\r\n", b"\xEF\xBB\xBFn\n4\n"];
    assert_eq!(joined(&files, &["--header"]), "k,n,note\na,1,\n\"b;\",2,\"x,y\"\n\"3;short\"\n,4,\n");
    assert_eq!(joined(&[b"k,n\na,1\n", b"n,k\n2,b\n"], &[]), "k,n\na,1\nb,2\n");
    assert_eq!(joined(&[b"a,b\nc,d\n", b"b,a\nd,c\n"], &[]), "a,b\nc,d\nb,a\nd,c\n");
    assert_eq!(joined(&[b"a,1\n", b"", b"b\t2\n"], &[]), "a,1\nb,2\n");
    let by_position = ["--header", "--time-column", "0", "--loop", "--limit", "3"];
    assert_eq!(joined(&[b"t,k\n10,a\n", b"k,t\nb,20\n"], &by_position), "t,k\n10,a\n20,b\n30,a\n");
    let folder = Folder::new();
    folder.write("a", "k\n1\n").write("b", "{\"k\": 2}\n");
    folder.start(&["replay", "a", "b", "--to", "-"]).fails_with(&["cannot be one feed"]);
}

#[test]
fn stored_forms_are_sent_as_text_or_refused() {
    let folder = Folder::new();
    let rows = "(SELECT * FROM VALUES (1, 'a,b'), (2, NULL) v(n, k))";
    let copies = ["t.parquet", "t.csv.gz", "t.csv.zst"].map(|name| format!("COPY {rows} TO '{name}';"));
    folder.job(&copies.concat(), &[]).exits(0);
    for name in ["t.parquet", "t.csv.gz", "t.csv.zst"] {
        assert_eq!(joined(&[&std::fs::read(folder.path(name)).unwrap()], &[]), "n,k\n1,\"a,b\"\n2,\n", "{name}");
    }
    let parquet = std::fs::read(folder.path("t.parquet")).unwrap();
    assert_eq!(joined(&[&parquet, &parquet], &["--limit", "3"]), "n,k\n1,\"a,b\"\n2,\n1,\"a,b\"\n");
    assert_eq!(joined(&[b"\xFF\xFEa\0,\x001\0\n\0"], &[]), "a,1\n");
    assert_eq!(joined(&[b"[{\"n\":1},\n{\"n\":2}]"], &[]).trim_end(), "{\"n\":1}\n{\"n\":2}");
    assert_eq!(joined(&[b"ORCL,1\n"], &[]), "ORCL,1\n");
    let mut packed = Vec::new();
    bzip2::read::BzEncoder::new(&b"a,1\n"[..], Default::default()).read_to_end(&mut packed).unwrap();
    assert_eq!(joined(&[&packed], &[]), "a,1\n");
    folder.write("t", b"PK\x03\x04\x14\0").start(&["replay", "t", "--to", "-"]).fails_with(&["zip archive"]);
}

#[test]
fn times_in_other_spellings_follow_on_in_those() {
    for times in [
        ["20240229235958", "20240229235959", "20240301000000"],
        ["20240229235959250", "20240229235959750", "20240301000000250"],
        ["202412312358", "202412312359", "202501010000"],
        ["20240228", "20240229", "20240301"],
        ["20240229T235958Z", "20240229T235959Z", "20240301T000000Z"],
        ["2024/02/29 23:59:58.5", "2024/02/29 23:59:59.5", "2024/03/01 00:00:00.5"],
        ["02/29/2024 11:59:58 AM", "02/29/2024 11:59:59 AM", "02/29/2024 12:00:00 PM"],
        ["11/03/2024 10:00", "12/03/2024 10:00", "13/03/2024 10:00"],
        ["03/11/24", "03/12/24", "03/13/24"],
        ["28.02.2024 10:00", "29.02.2024 10:00", "01.03.2024 10:00"],
        ["29/Feb/2024:23:59:58 +0530", "29/Feb/2024:23:59:59 +0530", "01/Mar/2024:00:00:00 +0530"],
        ["09:59:59.000", "09:59:59.500", "10:00:00.000"],
    ] {
        let content = format!("{},a\n{},b\n", times[0], times[1]);
        let sent = joined(&[content.as_bytes()], &["--time-column", "0", "--loop", "--limit", "3"]);
        assert_eq!(sent, format!("{content}{},a\n", times[2]));
    }
}

#[test]
fn a_stray_time_sets_neither_the_pace_nor_the_length_of_a_lap() {
    let times = ["1700000000", "1700000001", "1700000002", "1700000003"];
    for stray in ["4000000000", "0"] {
        for position in 0..=times.len() {
            let mut rows = times.to_vec();
            rows.insert(position, stray);
            let content = rows.join("\n") + "\n";
            let sent = played(&content, &["--speed", "1000", "--time-column", "0", "--loop", "--limit", "10"]);
            assert!(sent.starts_with(&content) && sent.contains("\n1700000004\n"), "{sent}");
        }
    }
    let hours_ahead = "100\n101\n20000\n102\n103\n";
    assert_eq!(played(hours_ahead, &["--speed", "100", "--time-column", "0"]), hours_ahead);
}

#[test]
fn a_real_gap_is_waited_for_and_announced() {
    let folder = Folder::new();
    let replay = folder.write("in", "100\n101\n90000\n90001\n90002\n");
    let replay = replay.start(&["replay", "in", "--to", "-", "--speed", "100", "--time-column", "0"]);
    assert!(replay.await_notice("waiting 899 s").contains("90000"));
    crate::support::eventually(|| (replay.stdout() == "100\n101\n").then_some(()), || replay.stdout());
}

#[test]
fn the_first_rows_may_lack_their_time() {
    let folder = Folder::new();
    let replay = ["replay", "in", "--to", "-", "--speed", "1000", "--time-column", "1"];
    let text = "a,\nb,\nc,\nd,1700000000\ne,1700000001\n";
    assert_eq!(folder.write("in", text).start(&replay).exits(0).stdout(), text);
    folder.write("in", "a,\nb,\nc,\n").start(&replay).fails_with(&["holds no time in any row"]);
}
