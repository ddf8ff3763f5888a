//! Work that is larger than `--memory-limit` goes to disk, and gives the answer that it gives in memory.

use crate::support::*;

const STREAM: &str =
    "CREATE STREAM s (t BIGINT, k BIGINT, ts AS timestamp(t), WATERMARK FOR ts AS ts - INTERVAL '1' DAY)
    WITH (location = 'in.csv');";

fn folder_with(row_count: usize) -> Folder {
    let folder = Folder::new();
    folder.write("in.csv", (0..row_count).map(|row| format!("{},{row}\n", row * 7919 % 600)).collect::<String>());
    folder
}

fn printed(folder: &Folder, query: &str, arguments: &[&str]) -> String {
    folder.job(&format!("{STREAM} {query}"), arguments).exits(0).stdout()
}

#[test]
fn state_past_the_limit_spills() {
    let folder = folder_with(100_000);
    let query = "SELECT n, count(*) AS keys FROM (SELECT k % 50000, count(*) AS n FROM s GROUP BY 1) GROUP BY n";
    assert_eq!(printed(&folder, query, &["--drain", "--memory-limit", "2MB"]), "n,keys\n2,50000\n");
}

#[test]
fn spilled_rows_leave_in_the_order_of_their_times() {
    let folder = folder_with(60_000);
    for query in [
        "SELECT t, k, ts FROM s ORDER BY ts",
        "SELECT unix_seconds(window_start), k, count(*) FROM TUMBLE(s, ts, INTERVAL '10' SECOND) GROUP BY window_start, k",
    ] {
        let text = printed(&folder, query, &["--drain", "--memory-limit", "4MB"]);
        let times: Vec<u32> = text.lines().skip(1).map(|row| row.split(',').next().unwrap().parse().unwrap()).collect();
        assert!(times.len() == 60_000 && times.is_sorted(), "{query}");
    }
}

#[test]
fn spilled_rows_go_through_a_query_of_the_whole_input_in_pieces() {
    let folder = folder_with(60_000);
    for query in
        ["SELECT k, t FROM s ORDER BY t DESC, k", "SELECT k, ntile(7) OVER (ORDER BY k) AS part FROM s ORDER BY k"]
    {
        let streamed = printed(&folder, query, &["--drain", "--memory-limit", "4MB"]);
        assert!(streamed == printed(&folder, query, &["--batch"]), "{query}");
    }
}

#[test]
fn an_outer_join_gives_the_spilled_rows_of_a_hot_key_in_pieces() {
    let query =
        "SELECT count(*) AS n, sum(a.k) AS total FROM s a LEFT JOIN (SELECT * FROM s WHERE k < 0) b ON a.t % 2 = b.t";
    let text = printed(&folder_with(60_000), query, &["--drain", "--memory-limit", "2MB"]);
    assert_eq!(text, "n,total\n60000,1799970000\n");
}

#[test]
fn sorts_and_ranks_of_rows_that_have_grown_go_to_disk() {
    let folder = folder_with(10_000);
    let wide = "(SELECT t, k, repeat(lpad(string(k * 7919 % 10007), 5, '0'), 200) AS text FROM s)";
    for query in [
        format!("SELECT text FROM {wide} ORDER BY text"),
        format!(
            "SELECT sum(k * place), max(text) FROM
                (SELECT *, rank() OVER (PARTITION BY t % 2 ORDER BY text DESC) AS place FROM {wide})"
        ),
    ] {
        let within = |limit| printed(&folder, &query, &["--batch", "--memory-limit", limit]);
        assert!(within("16MB") == within("1GB"), "{query}");
    }
}

#[test]
fn a_backlog_of_files_closes_its_windows_in_any_order() {
    const FILES: usize = 12;
    let padding = "x".repeat(8000);
    let sql = "CREATE STREAM s (t BIGINT, padding STRING, ts AS timestamp(t), WATERMARK FOR ts AS ts) WITH (location = 'in/');
        SELECT unix_seconds(window_start), count(*) FROM TUMBLE(s, ts, INTERVAL '100' SECOND) GROUP BY window_start";
    let mut closed: Vec<String> = (0..FILES - 1).map(|file| format!("{},100", 100 * file)).collect();
    closed.sort();
    for step in [1, 5] {
        let folder = Folder::new();
        for file in 0..FILES {
            let rows: String = (100 * file..100 * (file + 1)).map(|time| format!("{time},{padding}\n")).collect();
            folder.write(&format!("in/{:02}.csv", file * step % FILES), rows);
        }
        folder.job(sql, &[]).await_rows(&closed.iter().map(String::as_str).collect::<Vec<_>>());
    }
}
