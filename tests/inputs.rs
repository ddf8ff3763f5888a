//! Headers, bad rows and inference, from outside.

mod engines;
mod options;
mod printing;
mod round_trip;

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
        b"\nN,extra, K \r\n1,x,oak\r\n\r\n2.0,y,yew\r\n,,\r\n,,\r\n",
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
    let rejects = folder.json(&job.await_notice("are kept in "));
    let summary = &folder.json("summary.json")[0];
    assert_eq!(rejects.iter().map(|row| row["line"].as_u64().unwrap()).collect::<Vec<_>>(), [2, 3, 4, 6, 7, 8, 9]);
    assert_eq!(
        [&rejects[1]["raw"], &rejects[1]["reason"], &rejects[4]["raw_hex"]],
        ["yew,0", "division by zero", "ff2c31"]
    );
    assert_eq!([&summary["rows_read"], &summary["rows_accepted"], &summary["rows_bad"]], [10, 3, 7]);
}

#[test]
fn a_bad_record_of_several_lines_is_kept_whole() {
    let folder = Folder::new();
    folder.write("in.csv", "k,n\n\"oak\nfir,7\nash\",many\nyew,2\n");
    let job = folder.job(&format!("{STREAM} SELECT * FROM t"), &["--drain", "--rejects", "rejects"]).exits(0);
    assert_eq!(job.rows(), ["yew,2"]);
    assert_eq!(folder.json("rejects")[0]["raw"], "\"oak\nfir,7\nash\",many");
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
        .write("in.csv", "oak 1\n")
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
    assert_eq!(job.rows(), [",,", "7,2,", "oak,1,"]);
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
        let bytes = std::fs::read(folder.path(name)).unwrap();
        let cut = name.replace("all", "cut");
        folder
            .write(&cut, &bytes[..bytes.len() - 200])
            .job(&format!("SELECT count(*) FROM '{cut}'"), &[])
            .fails_with(&[&cut]);
    }
}

const TRIPS: &str = "CREATE TABLE t (city STRING, day DATE, price DOUBLE, n INT) WITH (location = 'in');";

#[test]
fn layouts_and_spellings_give_the_clean_answer_declared_or_inferred() {
    let saved = [
        "city,day,price,n\nBonn,2025-03-14,1034.25,1200\nUlm,2025-04-02,12.5,3\n",
        "Trips;;;\r\n;;;\r\nCity;Day;Price;N\r\nBonn;14.03.2025;1.034,25;1.200\r\nUlm;02.04.2025;12,50;3\r\n;;;\r\n",
        "sep=|\ncity|day|price|n|\nBonn|3/14/2025|1,034.25|1,200|\nUlm|4/2/2025|+1.25e1|3|\n",
        "Exported on:,2025-05-01\nRows:,2\n\ncity, day, price, n\nBonn , \"Mar 14, 2025\", 1034.25, 1200\nUlm, 2 Apr 2025, 12.5, 3\n",
        "city\tday\tprice\tn\n\t\tEUR\tpcs\nBonn\t14/03/2025\t1034.25\t1200\nUlm\t2/4/2025\t12.5\t3\nTotal\t\t1046.75\t1203\nSource: a log\n",
        "Trip,,Money,\ncity,day,price,n\nBonn,2025/03/14,1034.25,1200\nUlm,2025/04/02,12.5,3",
        r#"[{"city":"Bonn","day":"14/03/2025","price":1034.25,"n":1200},{"city":"Ulm","day":"2/4/2025","price":12.5,"n":3}]"#,
        "{\n \"city\": \"Bonn\", \"day\": \"2025-03-14\",\n \"price\": 1034.25, \"n\": 1200\n}\n{\n \"city\": \"Ulm\", \"day\": \"2025-04-02\", \"price\": 12.5, \"n\": 3\n}",
    ];
    for content in saved {
        let folder = Folder::new();
        let described = folder.write("in", content).job("DESCRIBE 'in'", &["--format", "jsonl"]).exits(0).stdout();
        let pasted = serde_json::from_str::<serde_json::Value>(&described).unwrap()["statement"]
            .as_str()
            .unwrap()
            .replace("TABLE in", "TABLE t");
        for start in [TRIPS, &TRIPS.replace("TABLE", "STREAM"), "CREATE TABLE t WITH (location = 'in');", &pasted] {
            let rows = folder.job(&format!("{start} SELECT city, day, price, n FROM t"), &["--drain"]).exits(0).rows();
            assert_eq!(rows, ["Bonn,2025-03-14,1034.25,1200", "Ulm,2025-04-02,12.5,3"], "{start} {content}");
        }
    }
}

#[test]
fn what_is_ambiguous_names_the_option_that_decides_it() {
    let cases = [
        ("day,n\n01/02/2025,1\n03/04/2025,2\n", "max(day)", "date_format = 'dd/MM/yyyy'", "2025-04-03"),
        ("k;n\noak;1.250\nyew;7\n", "sum(n)", "decimal = ','", "1257"),
        ("day,n\n01.02.2025,1\n03.04.2025,2\n", "max(day)", "date_format = 'dd.MM.yyyy'", "2025-04-03"),
    ];
    for (content, value, option, answer) in cases {
        let folder = Folder::new();
        let name = option.split(' ').next().unwrap();
        folder
            .write("in.csv", content)
            .job(&format!("SELECT {value} FROM 'in.csv'"), &[])
            .fails_with(&["in.csv:", name]);
        let sql = format!("CREATE TABLE t WITH (location = 'in.csv', {option}); SELECT {value} FROM t");
        assert_eq!(folder.job(&sql, &[]).exits(0).rows(), [answer]);
    }
}

#[test]
fn the_order_of_day_and_month_is_decided_by_a_later_file() {
    let folder = Folder::new();
    folder
        .write("in/a.csv", "day\n".to_owned() + &"01/02/2025\n".repeat(100_000))
        .write("in/b.csv", "day\n13/02/2025\n");
    let sql = "CREATE TABLE t (day DATE) WITH (location = 'in/'); SELECT DISTINCT month(day) FROM t";
    assert_eq!(folder.job(sql, &[]).exits(0).rows(), ["2"]);
}

#[test]
fn a_first_row_of_text_that_the_other_files_lack_is_no_header() {
    let folder = Folder::new();
    folder.write("in/part-0.csv", "oak,tall\nyew,old\n").write("in/part-1.csv", "ash,grey\nelm,rare\n");
    assert_eq!(folder.job("SELECT count(_c0) FROM 'in/'", &[]).exits(0).rows(), ["4"]);
}

#[test]
fn a_last_row_that_only_resembles_totals_is_data() {
    for content in ["k,n\noak,1\nyew,2\n,3\n", "k,n\nShell,1\nBP,1\nTotal,4\n"] {
        let job = Folder::new().write("in.csv", content).job("SELECT sum(n) FROM 'in.csv'", &[]).exits(0);
        assert!(job.rows() == ["6"] && job.stderr().contains("may be a total"), "{}", job.stderr());
    }
}

#[test]
fn a_subtotal_far_down_gets_a_warning_and_the_option_leaves_any_total_out() {
    let folder = Folder::new();
    let rows = "oak,1\n".repeat(100_000);
    folder.write("in.csv", format!("k,n\n{rows}Subtotal,100000\n{rows}Total,5\nAverage,1\n"));
    assert!(folder.job("SELECT sum(n) FROM 'in.csv'", &[]).exits(0).stderr().contains("may be a total"));
    let stated = "CREATE TABLE t WITH (location = 'in.csv', totals = true); SELECT sum(n) FROM t";
    assert_eq!(folder.job(stated, &[]).exits(0).rows(), ["300000"]);
}

#[test]
fn bare_delimiters_far_down_are_rows_unless_all_are_at_the_end() {
    let rows = "oak,1\r\n".repeat(100_000);
    let bare = ",\r\n".repeat(200_000);
    for (body, count) in [(format!("{rows}{bare}yew,2\r\n"), "300001"), (format!("{rows}{bare}"), "100000")] {
        let folder = Folder::new();
        folder.write("in.csv", format!("k,n\r\n{body}"));
        for definition in [TABLE, STREAM] {
            let job = folder.job(&format!("{definition} SELECT count(*) FROM t"), &["--drain"]).exits(0);
            assert_eq!(job.rows(), [count], "{definition}");
        }
    }
}

#[test]
fn a_dirty_cell_never_makes_numbers_compare_as_text() {
    let folder = Folder::new();
    folder.write("in.csv", "k,n\noak,9\nyew,about 7\nash,10\n");
    assert_eq!(folder.job("SELECT * FROM 'in.csv'", &[]).exits(0).rows().len(), 3);
    for sql in ["SELECT max(n) FROM 'in.csv'", "SELECT k FROM (SELECT k, n AS m FROM 'in.csv') ORDER BY m"] {
        folder.job(sql, &[]).fails_with(&["about 7", "try_cast"]);
    }
    assert_eq!(folder.job("SELECT max(try_cast(n AS INT)) FROM 'in.csv'", &[]).exits(0).rows(), ["10"]);
    let stream = "CREATE STREAM t WITH (location = 'in.csv'); SELECT max(n) FROM t";
    assert_eq!(folder.job(stream, &["--drain"]).exits(0).rows(), ["10"]);
}

#[test]
fn what_comes_past_the_sample_is_not_lost_on_rows_that_were_printed() {
    let folder = Folder::new();
    let padding = "x".repeat(200);
    folder.write("in.csv", format!("code,late,pad\n{}042,9,\n1,10,\n", format!("1,,{padding}\n").repeat(15_000)));
    assert_eq!(folder.job("SELECT code FROM 'in.csv'", &[]).exits(0).rows()[0], "042");
    assert_eq!(folder.job("SELECT max(late) FROM 'in.csv'", &[]).exits(0).rows(), ["10"]);
    folder.write("in.json", format!("{{\"pad\":\"{padding}\"}}\n").repeat(15_000) + r#"{"late":5}"#);
    assert_eq!(folder.job("SELECT sum(late) FROM 'in.json'", &[]).exits(0).rows(), ["5"]);
    assert!(folder.job("SELECT * FROM 'in.json'", &[]).exits(0).stdout().starts_with("pad,late\n"));
}

#[test]
fn a_json_array_that_is_cut_off_is_an_error() {
    Folder::new()
        .write("in.json", r#"[{"n":1},{"n":2}"#)
        .job("SELECT sum(n) FROM 'in.json'", &[])
        .fails_with(&["cut off"]);
}

#[test]
fn rows_are_not_mistaken_for_notes_units_or_totals_nor_those_for_rows() {
    let cases = [
        ("name,size\nshirt,M\nshoe,42\nboot,43\n", "count(*)", "3"),
        ("item,stock,sold\nPen,10,0\nInk,20,1\nTotal Care,77,1\n", "count(*)", "3"),
        ("item,n\na,1\nb,2\nAll,3\n", "sum(n)", "3"),
        ("# made by a tool, version 2\nname,n\nAnn,1\nBob,2\n", "sum(n)", "3"),
        ("name,id,n\nAnn,1,10\nBob,2,20\nSuma,3,70\n", "sum(n)", "100"),
        ("id,n\n1,5\n2,6\nTotal,99\n", "count(id)", "3"),
        ("id,n\n1,5\n2,6\nTotal,11\n", "sum(id)", "3"),
        ("k,n\na,1\nb,2\nTotal,3\nc,\n", "count(k)", "4"),
        ("grade,size\nA,M\nB,42\nC,43\n", "count(*)", "3"),
        ("time,temp\ns,°C\n1,20\n2,22\n", "sum(temp)", "42"),
        ("tags\na|b|c\nd|e|f\ng|h|i\n", "count(tags)", "3"),
        (",name\n0,Ann\n1,Bob\n", "count(name)", "2"),
        ("k,n\na,1\n,\nb,2\n,\n", "count(*)", "4"),
        ("k,n\r\na,1\r\n,\r\nb,2\r\n", "count(*)", "3"),
        ("k,n\r\na,1\r\n,\r\n", "count(*)", "2"),
        ("\u{feff}k,n\na,1\n,\n", "count(*)", "2"),
        ("\u{feff}k,n\r\na,1\r\n,\r\nb,2\r\n,\r\n", "count(*)", "4"),
        ("\u{feff}k,n\r\na,1\r\n,\r\n", "count(*)", "1"),
        ("k,n\r\na,1\r\nb,2\r\nTotal,3\r\n,\r\n,", "count(*)", "2"),
        ("#,name\n1,Ann\n2,Bob\n", "sum(`#`)", "3"),
        ("n\n1\n\n2\n", "count(*)", "3"),
        ("n,k\n1, a\n2,b \n", "sum(length(k))", "4"),
        ("n, k\n1, a\n2, b \n3,\"c\"\n", "sum(length(k))", "3"),
        ("day;n\n01.02.2025;1\n", "month(day)", "2"),
        ("day,n\n01.02.2025,1\n01.13.2025,2\n", "max(month(day))", "1"),
        ("country,2020,2021\nDE,1.5,2.5\nFR,3.5,4.5\n", "sum(`2020`)", "5.0"),
        ("Ann,1\nBob,2\n\nCy,x\nDi,4\n", "count(_c1)", "4"),
        ("weight,tags\n1.250,\"1,2\"\n2.500,\"3,4\"\n", "sum(weight), typeof(first(tags))", "3.75,string"),
        ("price\n1,5\n2,75\n", "sum(price)", "4.25"),
        ("2025-01-01;hello, world\n2025-01-02;bye, now\n", "max(_c0)", "2025-01-02"),
    ];
    for (content, values, answer) in cases {
        let job = Folder::new().write("in.csv", content).job(&format!("SELECT {values} FROM 'in.csv'"), &[]).exits(0);
        assert_eq!(job.rows(), [answer], "{content}");
    }
    let subtotal =
        Folder::new().write("in.csv", "k,n\na,1\nSubtotal,1\nb,2\n").job("SELECT sum(n) FROM 'in.csv'", &[]).exits(0);
    assert!(subtotal.stderr().contains("may be a total"));
    for (content, value) in
        [("k,n\na,9\nb,10\nc,-\nd,-\ne,-\n", "max(nullif(n, '-'))"), ("k,n\na,1.250\nb,1.500\nc,\"2,5\"\n", "max(n)")]
    {
        Folder::new()
            .write("in.csv", content)
            .job(&format!("SELECT {value} FROM 'in.csv'"), &[])
            .fails_with(&["ordered as text"]);
    }
}
