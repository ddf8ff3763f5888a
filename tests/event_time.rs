//! Watermarks, late rows, and when windows are printed.

use crate::support::Folder;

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
        let (job, rejects) = (job.exits(0), folder.json("rejects"));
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
fn state_that_outgrows_the_memory_limit_is_named() {
    let folder = Folder::new();
    let sql = "CREATE STREAM s (n INT) WITH (location = 'in.csv'); SELECT n, count(*) FROM s GROUP BY n";
    folder.write("in.csv", (0..400_000).map(|n| format!("{n}\n")).collect::<String>());
    folder.job(sql, &["--memory-limit", "16MB"]).fails_with(&["aggregate by s.n", "--memory-limit"]);
}
