//! Watermarks, late rows, and when windows are printed.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use nix::sys::signal::Signal;

use crate::support::{Folder, eventually};

/// Sums `n` by the minute, over rows of seconds and `n` at `location`.
fn minutes(location: &str, window: &str) -> String {
    format!(
        "CREATE STREAM s (t BIGINT, n INT, ts AS timestamp(t), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND) WITH (location = '{location}');
         SELECT bigint(window_start), sum(n) FROM {window} WHERE n > 0 GROUP BY window_start"
    )
}

const TUMBLE: &str = "TUMBLE(s, ts, INTERVAL '1' MINUTE)";

#[test]
fn a_window_is_printed_once_the_watermark_reaches_its_end() {
    let folder = Folder::new();
    let job = folder.write("in.csv", "-30,1\n10,2\n64,4\n").job(&minutes("in.csv", TUMBLE), &[]);
    job.await_rows(&["-60,1"]);
    // A row that WHERE drops still moves time.
    folder.append("in.csv", "59,8\n65,0\n");
    job.await_rows(&["-60,1", "0,10"]);
}

#[test]
fn a_late_row_is_kept_with_the_delay_that_it_needed() {
    let cases = [
        (TUMBLE, &["0,1", "60,2"][..], "31 s"),
        ("HOP(s, ts, INTERVAL '1' MINUTE, INTERVAL '2' MINUTE)", &["-60,1", "0,3", "60,2"], "31 s"),
        ("SESSION(s, ts, INTERVAL '30' SECOND)", &["10,1", "90,2"], "70 s"),
    ];
    for (window, rows, delay) in cases {
        let folder = Folder::new();
        let job = folder
            .write("in.csv", "10,1\n90,2\n20,4\n21,0\n,8\n")
            .job(&minutes("in.csv", window), &["--drain", "--rejects", "rejects"]);
        let job = job.exits(0);
        let rejects = folder.json("rejects");
        assert_eq!(job.rows(), rows);
        assert_eq!(
            rejects.iter().map(|row| [&row["kind"], &row["raw"]]).collect::<Vec<_>>(),
            [["late", "20,4"], ["bad", ",8"]]
        );
        assert!(job.stderr().contains(delay), "{}", job.stderr());
    }
}

#[test]
fn a_stray_time_counts_and_moves_nothing() {
    let folder = Folder::new();
    folder.write("in.csv", "90000,1\n10,2\n50000,4\n20,8\n99999999999,16\n99999999999,32\n30,64\n");
    let job = folder.job(&minutes("in.csv", TUMBLE), &["--drain"]).exits(0);
    assert_eq!(job.rows(), ["0,74", "49980,4", "90000,1", "99999999960,48"]);
}

#[test]
fn an_unread_file_holds_time_back() {
    let folder = Folder::new();
    folder.write("in/a.csv", "600,1\n900,2\n").write("in/b.csv", "0,4\n601,8\n");
    assert_eq!(folder.job(&minutes("in/", TUMBLE), &["--drain"]).exits(0).rows(), ["0,4", "600,9", "900,2"]);
}

#[test]
fn an_idle_timeout_lets_time_run_on() {
    let folder = Folder::new();
    let job = folder.write("in.csv", "58,1\n64,2\n").job(&minutes("in.csv', idle_timeout = '100ms", TUMBLE), &[]);
    job.await_rows(&["0,1"]);
}

#[test]
fn windows_on_arrival_close_by_the_clock() {
    let folder = Folder::new();
    let sql = "CREATE STREAM s (n INT) WITH (location = 'in.csv');
        SELECT sum(n) FROM TUMBLE(s, _arrived, INTERVAL '100' MILLISECOND) GROUP BY window_start";
    for trigger in [&[][..], &["--trigger", "150ms"]] {
        folder.write("in.csv", "1\n2\n").job(sql, trigger).await_rows(&["3"]);
    }
}

#[test]
fn the_first_row_of_each_key_is_final_once_time_has_passed_it() {
    let folder = Folder::new();
    let sql = "CREATE STREAM s (t BIGINT, k STRING, ts AS timestamp(t), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND) WITH (location = 'in.csv');
        SELECT k, t FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY ts) r FROM s) WHERE r = 1 EMIT FINAL";
    let job = folder.write("in.csv", "12,oak\n10,oak\n18,yew\n20,oak\n").job(sql, &[]);
    assert_eq!(job.await_rows(&["oak,10"]).stdout(), "k,t\noak,10\n");
}

#[test]
fn what_cannot_stream_is_refused_before_any_input() {
    let stream = "CREATE STREAM s (ts TIMESTAMP, n INT) WITH (location = 'tcp://127.0.0.1:1'); CREATE TABLE t (n INT);";
    let cases = [
        ("SELECT * FROM s ORDER BY n", ["ORDER BY", "LIMIT"]),
        ("SELECT sum(n) FROM s EMIT FINAL", ["EMIT FINAL", "EMIT CHANGES"]),
        ("SELECT * FROM SESSION(s, ts, INTERVAL '1' MINUTE)", ["SESSION", "GROUP BY"]),
        ("SELECT n FROM s; SELECT * FROM t", ["never", "--drain"]),
    ];
    for (query, words) in cases {
        Folder::new().job(&format!("{stream} {query}"), &[]).fails_with(&words);
    }
}

#[test]
fn check_says_what_is_kept_and_warns_where_nothing_frees_it() {
    let check = |sql: &str| Folder::new().start(&["check", "-e", sql]).exits(0).stdout();
    let bounded = check(&minutes("in.csv", TUMBLE));
    assert!(
        bounded.contains("freed as each window closes")
            && bounded.contains("from in.csv")
            && !bounded.contains("warning"),
        "{bounded}"
    );
    let unbounded = check(&(minutes("in.csv", TUMBLE) + "; SELECT a.n FROM s a JOIN s b ON a.n = b.n"));
    assert!(unbounded.contains("warning") && unbounded.contains("no bound on time"), "{unbounded}");
}

#[test]
fn a_hop_that_nothing_closes_gives_its_changes() {
    let sql = "CREATE STREAM s (t BIGINT, ts AS timestamp(t)) WITH (location = 'in.csv');
        SELECT count(*) FROM HOP((SELECT * FROM s WHERE t > 0), ts, INTERVAL '1' SECOND, INTERVAL '3' SECOND) GROUP BY window_end";
    Folder::new().write("in.csv", "7\n").job(sql, &[]).await_rows(&["1", "1", "1"]);
}

#[test]
fn a_connection_for_each_row_closes_windows() {
    let folder = Folder::new();
    let job = folder.job(&minutes("tcp-listen://127.0.0.1:0", TUMBLE), &[]);
    let address = job.await_notice("listening on ");
    for row in ["10,1\n", "70,2\n", "130,4\n"] {
        let mut sender = TcpStream::connect(&address).unwrap();
        sender.write_all(row.as_bytes()).unwrap();
        sender.shutdown(Shutdown::Write).unwrap();
        // weir closes its side once it has read to the end.
        sender.read_to_end(&mut Vec::new()).unwrap();
    }
    job.await_rows(&["0,1", "60,2"]);
}

#[test]
fn senders_that_connect_while_the_job_is_paused_make_each_other_no_row_late() {
    let folder = Folder::new();
    let job = folder.job(&minutes("tcp-listen://127.0.0.1:0", TUMBLE), &[]);
    let address = job.await_notice("listening on ");
    let job = job.signal(Signal::SIGSTOP);
    // The first to be read has the latest rows.
    for start in [120, 60, 0].into_iter().flat_map(|start| [start; 50]) {
        write!(TcpStream::connect(&address).unwrap(), "{start},1\n{},0\n", start + 10).unwrap();
    }
    let job = job.signal(Signal::SIGCONT);
    let mut last = TcpStream::connect(&address).unwrap();
    last.write_all(b"300,0\n301,0\n").unwrap();
    job.await_rows(&["0,50", "120,50", "60,50"]);
}

#[test]
fn the_senders_of_the_last_run_are_waited_for() {
    let folder = Folder::new();
    let sql = minutes("tcp-listen://127.0.0.1:0", TUMBLE);
    let connect = |address: &str, rows: &str| {
        let mut sender = TcpStream::connect(address).unwrap();
        sender.write_all(rows.as_bytes()).unwrap();
        sender
    };
    let job = folder.job(&sql, &["--state", "state"]);
    let address = job.await_notice("listening on ");
    let mut senders = [connect(&address, ""), connect(&address, ",0\n")];
    // Senders are accepted in order, so both are known once the second's row is rejected.
    job.await_notice("bad row");
    for sender in senders.iter_mut() {
        sender.write_all(b"1,1\n70,0\n").unwrap();
    }
    job.await_rows(&["0,2"]);
    job.signal(Signal::SIGTERM).exits(0);

    let job = folder.job(&sql, &["--state", "state"]);
    let address = job.await_notice("listening on ");
    let mut first = connect(&address, "71,1\n200,0\n");
    first.shutdown(Shutdown::Write).unwrap();
    first.read_to_end(&mut Vec::new()).unwrap();
    let _second = connect(&address, "72,2\n200,0\n");
    job.await_rows(&["60,3"]);
}

#[test]
fn a_quiet_stream_holds_back_no_other_and_its_own_query_goes_on() {
    let folder = Folder::new();
    let stream = |name, more| {
        format!(
            "CREATE STREAM {name} (t BIGINT, ts AS timestamp(t), WATERMARK FOR ts AS ts) WITH (location = '{name}.csv'{more});"
        )
    };
    let count = |input| {
        format!(
            "SELECT bigint(window_start), count(*) FROM TUMBLE({input}, ts, INTERVAL '1' HOUR) GROUP BY window_start"
        )
    };
    let sql = format!(
        "{}{} COPY ({}) TO 'both.csv'; COPY ({}) TO 'alone.csv'",
        stream("busy", ""),
        stream("quiet", ", idle_timeout = '100ms'"),
        count("(SELECT ts FROM busy UNION ALL SELECT ts FROM quiet)"),
        count("quiet"),
    );
    let job = folder.write("busy.csv", "1\n2\n3601\n").write("quiet.csv", "").job(&sql, &[]);
    eventually(|| folder.read("both.csv").ends_with("\n0,2\n").then_some(()), || job.stderr());
    job.signal(Signal::SIGTERM).exits(0);

    // The window was given, so after a restart too a row for it is late. The other query has had no such row yet.
    folder.append("quiet.csv", "5\n");
    folder.job(&sql, &["--drain", "--summary", "summary"]).exits(0);
    assert_eq!(folder.json("summary")[0]["rows_late"], 1);
    assert!(folder.read("both.csv").ends_with("\n0,2\n3600,1\n"), "{}", folder.read("both.csv"));
    assert!(folder.read("alone.csv").ends_with("\n0,1\n"), "{}", folder.read("alone.csv"));
}

#[test]
fn a_query_says_what_it_waits_for() {
    let folder = Folder::new();
    folder.write("in/ahead.csv", "600,1\n700,1\n").write("in/behind.csv", "0,1\n1,1\n");
    let on_time =
        "CREATE STREAM one (t BIGINT, n INT, ts AS timestamp(t), WATERMARK FOR ts AS ts) WITH (location = 'in/behind.csv');
        SELECT count(*) FROM TUMBLE(one, ts, INTERVAL '1' DAY) GROUP BY window_start;";
    let job = folder.job(&format!("{on_time} {}", minutes("in/", TUMBLE)), &[]);
    job.await_notice("is waiting for in/behind.csv, which holds back the watermark of `s`");
    assert_eq!(job.await_notice("the watermark of `one` to pass its rows; it is at "), "1970-01-01T00:00:01Z");
}

#[test]
fn a_frame_of_one_day_reaches_back_over_a_clock_change() {
    let folder = Folder::new();
    let sql = "SET TIME ZONE 'America/New_York';
        CREATE STREAM s (ts TIMESTAMP, n INT, WATERMARK FOR ts AS ts) WITH (location = 'in.csv');
        COPY (SELECT sum(n) OVER (ORDER BY ts RANGE INTERVAL '1' DAY PRECEDING) AS total FROM s) TO 'out.csv'";
    folder.write("in.csv", "");
    for row in ["01 09:00,1", "02 08:10,2", "02 08:20,4", "02 08:30,8", "02 09:10,16"] {
        folder.append("in.csv", &format!("2025-11-{}\n", row.replace(',', ":00,")));
        folder.job(sql, &["--drain"]).exits(0);
    }
    assert_eq!(folder.read("out.csv"), "total\n1\n3\n7\n15\n30\n");
}

#[test]
fn a_session_of_nulls_has_null_aggregates_beside_one_that_grows() {
    let folder = Folder::new();
    let sql = "CREATE STREAM s (t BIGINT, k STRING, n INT, ts AS timestamp(t), WATERMARK FOR ts AS ts) WITH (location = 'in.csv');
        COPY (SELECT k, sum(n) a, max(n) b, bit_or(n) c FROM SESSION(s, ts, INTERVAL '1' MINUTE) GROUP BY window_end, k) TO 'out.csv';
        SELECT * FROM 'out.csv'";
    folder.write("in.csv", "1,oak,3\n").job(sql, &["--drain"]).exits(0);
    folder.append("in.csv", "2,yew,\n3,oak,4\n");
    assert_eq!(folder.job(sql, &["--drain"]).exits(0).rows(), ["oak,7,4,7", "yew,,,"]);
}
