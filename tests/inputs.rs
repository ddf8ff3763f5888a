//! Headers, bad rows and inference, from outside.

use crate::support::Folder;

const TABLE: &str = "CREATE TABLE t (k STRING, n INT) WITH (location = 'in.csv');";
const STREAM: &str = "CREATE STREAM t (k STRING, n INT) WITH (location = 'in.csv');";

#[test]
fn a_file_as_people_save_it_gives_the_clean_answer() {
    let utf16: Vec<u8> = "\u{feff}k,n\r\noak,1\r\nyew,2\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved: [&[u8]; 8] = [
        b"oak,1\nyew,2",
        b"\xEF\xBB\xBFk,n\r\noak,1\r\nyew,2\r\n",
        b"oak,1\ryew,2\r",
        b"\nN,extra, K \n1,x,oak\n\n,,\n2.0,y,yew\n",
        b"tree,count\noak,+1,\n\"yew\", 2 ,\n",
        b"\"k\",\"n\"\n\"oak\",\"1\"\n\"yew\",\"2\"\n",
        b"oak,1e0\n  \nyew,2\n\n",
        &utf16,
    ];
    for content in saved {
        let rows = Folder::new().write("in.csv", content).job(&format!("{TABLE} SELECT * FROM t"), &[]).exits(0).rows();
        assert_eq!(rows, ["oak,1", "yew,2"], "{}", String::from_utf8_lossy(content));
    }
}

#[test]
fn a_header_that_puts_a_declared_name_elsewhere_is_refused() {
    let folder = Folder::new();
    let sql = "CREATE TABLE t (low INT, high INT, vol INT) WITH (location = 'in.csv'); SELECT * FROM t";
    folder.write("in.csv", "high,low,volume\n9,1,5\n").job(sql, &[]).fails_with(&[
        "in.csv",
        "high,low,volume",
        "`vol`",
    ]);
}

#[test]
fn a_bad_row_fails_a_table_with_its_place() {
    let folder = Folder::new();
    folder.write("in.csv", "\"two\nlines\",1\n".repeat(60_000) + "yew,2.75\n");
    folder.job(&format!("{TABLE} SELECT sum(n) FROM t"), &[]).fails_with(&[
        "in.csv:120001",
        "`2.75`",
        "`n`",
        "on_bad_row",
    ]);
    // A value that the job does not read is not looked at.
    assert_eq!(folder.job(&format!("{TABLE} SELECT count(k) FROM t"), &[]).exits(0).rows(), ["60001"]);
}

#[test]
fn a_stream_sets_each_bad_row_aside_and_goes_on() {
    let folder = Folder::new();
    let content =
        [&b"oak,1\nshort\nyew,0\n\"open,2\nash,4\nelm,x\n\xff,1\n"[..], &vec![b'x'; 20 << 20], b",1\nfir,2,9\nbox,2"]
            .concat();
    let sql = format!("{STREAM} SELECT max(k), sum(8 / n) FROM t");
    let job = folder.write("in.csv", content).job(&sql, &["--drain", "--summary", "summary.json"]).exits(0);
    assert_eq!(job.rows(), ["oak,14.0"]);
    let (rejects, summary) = (folder.json(&job.await_notice("are kept in ")), &folder.json("summary.json")[0]);
    assert_eq!(rejects.iter().map(|row| row["line"].as_u64().unwrap()).collect::<Vec<_>>(), [2, 3, 4, 6, 7, 8, 9]);
    assert_eq!(
        [&rejects[1]["raw"], &rejects[1]["reason"], &rejects[4]["raw_hex"]],
        ["yew,0", "division by zero", "ff2c31"]
    );
    assert_eq!([&summary["rows_read"], &summary["rows_accepted"], &summary["rows_bad"]], [10, 3, 7]);
}

#[test]
fn a_result_row_that_fails_costs_that_row_alone() {
    let folder = Folder::new();
    let sql = format!("{STREAM} SELECT k, 6 / sum(n) FROM t GROUP BY k");
    let job = folder.write("in.csv", "oak,3\nyew,0\n").job(&sql, &["--rejects", "rejects"]);
    job.await_rows(&["oak,2.0"]);
    folder.append("in.csv", "yew,2\noak,-3\n");
    job.await_rows(&["yew,3.0"]);
    assert_eq!(folder.json("rejects").len(), 2);
}

#[test]
fn a_run_that_accepts_no_row_fails() {
    Folder::new()
        .write("in.csv", "oak;1\n")
        .job(&format!("{STREAM} SELECT * FROM t"), &["--drain"])
        .fails_with(&["all 1 rows"]);
}

#[test]
fn a_table_that_is_read_twice_counts_once() {
    let folder = Folder::new();
    let sql = TABLE.replace("')", "', on_bad_row = 'reject')") + "SELECT count(*) FROM t a JOIN t b ON a.n = b.n";
    folder.write("in.csv", "oak,1\nshort\nyew,2\n").job(&sql, &["--summary", "summary.json"]).exits(0);
    let summary = &folder.json("summary.json")[0];
    assert_eq!([&summary["rows_read"], &summary["rows_bad"]], [3, 1]);
}

#[test]
fn json_keys_match_in_any_case_and_order() {
    let folder = Folder::new();
    let deep = format!("{{\"x\":{}{}}}", "[".repeat(500), "]".repeat(500));
    let lines =
        [r#"{"k":"o\u0061k","n":1}"#, r#" { "N" : 2.0 , "x":[{"}":"\""}], "K":7 }"#, r#"{"n":3x}"#, "{}", &deep, "[1]"];
    let sql = "CREATE STREAM t (k STRING, n INT, m INT) WITH (location = 'in.jsonl'); SELECT * FROM t";
    let job = folder.write("in.jsonl", lines.join("\n")).job(sql, &["--drain", "--rejects", "rejects"]).exits(0);
    assert_eq!(job.rows(), [",,\\N", "7,2,", "oak,1,"]);
    assert!(job.stderr().contains("no record of t has `m`") && folder.read("rejects").contains("128 deep"));
    assert_eq!(folder.json("rejects").len(), 3);
}

#[test]
fn inferred_columns_widen_for_a_value_past_the_sample() {
    let folder = Folder::new();
    folder.write("in.csv", format!("code;n\n{}042;2.5\n", "007;2\n".repeat(500_000)));
    let job = folder.job("SELECT max(code), max(n), count(*) FROM 'in.csv'", &["--summary", "summary.json"]);
    assert_eq!(job.exits(0).rows(), ["042,2.5,500001"]);
    assert_eq!(folder.json("summary.json")[0]["rows_read"], 500_001);
}

#[test]
fn a_compressed_file_that_is_cut_off_is_an_error() {
    let folder = Folder::new();
    for name in ["all.csv.gz", "all.csv.zst"] {
        folder.job(&format!("COPY (SELECT id, md5(string(id)) FROM range(5000)) TO '{name}'"), &[]).exits(0);
        let (bytes, cut) = (std::fs::read(folder.path(name)).unwrap(), name.replace("all", "cut"));
        folder
            .write(&cut, &bytes[..bytes.len() - 200])
            .job(&format!("SELECT count(*) FROM '{cut}'"), &[])
            .fails_with(&[&cut]);
    }
}
