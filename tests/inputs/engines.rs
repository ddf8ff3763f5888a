//! Tables in Hive's, Spark's and Trino's DDL, read and written as those engines do.

use crate::support::Folder;

const HIVE: &str = "ROW FORMAT DELIMITED FIELDS TERMINATED BY ',' LOCATION 't'";
const OPEN_CSV: &str = "ROW FORMAT SERDE 'org.apache.hadoop.hive.serde2.OpenCSVSerde' LOCATION 't'";
const SPARK: &str = "USING csv OPTIONS (path 't/')";

/// The rows of the table `t`, each as its cells in JSON.
fn rows(folder: &Folder, definition: &str) -> String {
    let job = folder.job(&format!("CREATE TABLE t {definition}; SELECT * FROM t"), &["--format", "jsonl"]).exits(0);
    let cells = |line: &str| {
        let row: serde_json::Map<_, _> = serde_json::from_str(line).unwrap();
        row.values().map(|value| value.to_string()).collect::<Vec<_>>().join(",")
    };
    job.stdout().lines().map(cells).collect::<Vec<_>>().join(" ")
}

fn read(definition: &str, content: &str) -> String {
    rows(Folder::new().write("t/part", content), definition)
}

#[test]
fn every_line_is_a_row_and_cells_go_by_position() {
    let content = "b,a\nx,\n\"\",\\N\n\n p , q \nshort\n1,2,3\nTotal,2\n";
    let end = r#"" p "," q " "short",null "1","2" "Total","2""#;
    let cases = [
        (HIVE, r#""b","a" "x","" "\"\"",null "",null"#),
        (OPEN_CSV, r#""b","a" "x","" "","N" null,null"#),
        (SPARK, r#""b","a" "x",null null,"\\N""#),
    ];
    for (clauses, start) in cases {
        assert_eq!(read(&format!("(a STRING, b STRING) {clauses}"), content), format!("{start} {end}"), "{clauses}");
    }
}

#[test]
fn a_value_that_does_not_fit_is_null_unless_bad_rows_are_asked_for() {
    let columns = "(i INT, m DECIMAL(4, 1), b BOOLEAN, d DATE)";
    let content = "2.9,0.25,yes,14/03/2025\n7,1000,TRUE,2025-03-14\n";
    let second = r#"7,null,true,"2025-03-14""#;
    assert_eq!(read(&format!("{columns} {HIVE}"), content), format!("2,0.3,null,null {second}"));
    assert_eq!(read(&format!("{columns} {SPARK}"), content), format!("null,0.3,null,null {second}"));

    let folder = Folder::new();
    let sql = format!("CREATE TABLE t {columns} {SPARK}; SELECT i FROM t");
    assert!(folder.write("t/part", content).job(&sql, &[]).exits(0).stderr().contains("`2.9` does not fit"));
    folder.job(&sql.replace("path", "mode 'FAILFAST', path"), &[]).fails_with(&["t/part:1", "`2.9`"]);
}

#[test]
fn a_first_line_of_words_is_a_row_unless_it_names_a_column_of_values() {
    let definition = format!("(k STRING, n INT, low INT) {HIVE}");
    assert_eq!(read(&definition, "oak,none,slow\nyew,1,2\n"), r#""oak",null,null "yew",1,2"#);
    assert_eq!(read(&definition, "tree,count,price_low\nyew,1,2\n"), r#""yew",1,2"#);
}

#[test]
fn properties_are_honoured() {
    let lazy = "ROW FORMAT SERDE 'org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe' LOCATION 't'";
    let json = "ROW FORMAT SERDE 'org.openx.data.jsonserde.JsonSerDe' LOCATION 't'";
    let cases = [
        (lazy, "'serialization.format' = '59'", "oak;1\n"),
        (lazy, "'field.delim' = ':', 'serialization.format' = '1', 'owner' = 'me'", "oak:1\n"),
        (HIVE, "'skip.header.line.count' = '2'", "\nfir,7\noak,1\n"),
        (HIVE, "'textinputformat.record.delimiter' = '~'", "oak,1~"),
        (OPEN_CSV, "'quoteChar' = '/', 'separatorChar' = ';', 'escapeChar' = '^'", "/o^ak/;/1/\n"),
        (json, "'mapping.k' = 'Tree Name'", "{\"k\":\"fir\",\"tree name\":\"oak\",\"n\":1}\n"),
    ];
    for (clauses, properties, content) in cases {
        let definition = format!("(k STRING, n INT) {clauses} TBLPROPERTIES ({properties})");
        assert_eq!(read(&definition, content), r#""oak",1"#, "{definition}");
        let written = format!("{definition}; INSERT INTO t VALUES ('yew', 2)");
        assert_eq!(rows(&Folder::new(), &written), r#""yew",2"#, "{definition}");
    }
    let trino = "(k VARCHAR) WITH (format = 'CSV', external_location = 't', skip_header_line_count = 1)";
    assert_eq!(read(trino, "k\nk\n"), r#""k""#);
    let by_tilde = format!("(k STRING) {HIVE} TBLPROPERTIES ('textinputformat.record.delimiter' = '~')");
    assert_eq!(read(&by_tilde, "two\nlines~one"), r#""two\nlines" "one""#);
}

#[test]
fn properties_that_cannot_be_honoured_are_refused() {
    for name in ["serialization.last.column.takes.rest", "dots.in.keys", "transactional", "serialization.novel"] {
        let sql = format!("CREATE TABLE t (k STRING) {HIVE} TBLPROPERTIES ('{name}' = 'true')");
        Folder::new().job(&sql, &[]).fails_with(&["cannot follow", name]);
    }
    let sql =
        "CREATE TABLE t (k STRING) ROW FORMAT SERDE 'JsonSerDe' WITH SERDEPROPERTIES ('novel' = '1') LOCATION 't'";
    Folder::new().job(sql, &[]).fails_with(&["cannot follow", "novel"]);
}

#[test]
fn spark_infers_types_only_if_asked_to() {
    assert_eq!(read(SPARK, "k,7\n"), r#""k","7""#);
    assert_eq!(read(&SPARK.replace("path", "header 'true', inferSchema 'true', path"), "k,n\noak,7\n"), r#""oak",7"#);
}

#[test]
fn files_are_written_as_each_engine_reads_them() {
    let texts = r#"VALUES ('a\\b', '"c\\"'), ('', NULL)"#;
    let typed = "VALUES (TIMESTAMP '2030-01-02 03:04:05.5', X'00ff', array())";
    let cases = [
        (format!("(a STRING, b STRING) {SPARK}"), texts, "a\\b,\"\\\"c\\\\\\\"\"\n\"\",\n"),
        (format!("(a STRING, b STRING) {OPEN_CSV}"), texts, "\"a\\\\b\",\"\\\"c\\\\\\\"\"\n\"\",\n"),
        (format!("(a STRING, b STRING) {HIVE}"), texts, "a\\b,\"c\\\"\n,\\N\n"),
        (format!("(t TIMESTAMP, x BINARY, l ARRAY<INT>) {HIVE}"), typed, "2030-01-02 03:04:05.500,AP8=,\n"),
    ];
    for (definition, values, bytes) in cases {
        let folder = Folder::new();
        folder.job(&format!("CREATE TABLE t {definition}; INSERT INTO t {values}"), &[]).exits(0);
        let file = glob::glob(&folder.path("t/weir-*").to_string_lossy()).unwrap().next().unwrap().unwrap();
        assert_eq!(std::fs::read_to_string(file).unwrap(), bytes, "{definition}");
    }
    let columns = "(x BINARY, l ARRAY<INT>)";
    let sql = format!("CREATE TABLE t {columns} {HIVE}; SELECT hex(x), size(l) FROM t");
    assert_eq!(Folder::new().write("t/part", "AP8=,\n").job(&sql, &[]).exits(0).rows(), ["00FF,0"]);
}

#[test]
fn a_table_that_the_first_release_stored_keeps_its_reading() {
    let folder = Folder::new();
    let sql = format!("CREATE TABLE t (k STRING, n INT) {SPARK} TBLPROPERTIES ('serialization.novel' = '1')");
    let entry = serde_json::json!({"sql": sql, "directory": folder.path(""), "schema": "default", "columns": null});
    let schemas = serde_json::json!({"default": {"location": null, "objects": {"t": entry}}});
    folder.write("house/catalog.json", serde_json::json!({"version": 1, "schemas": schemas}).to_string());
    folder.write("t/part.csv", "n;k\n1;oak\n");
    assert_eq!(folder.job("SELECT * FROM t", &["--warehouse", "house"]).exits(0).rows(), ["oak,1"]);
}

#[test]
fn files_that_weir_wrote_in_its_own_dialect_keep_their_values() {
    let folder = Folder::new();
    folder.write("t/weir-0123456789abcdef012345-00000.csv", "a,b\n\"x\"\"y\",\"p\\\\q,\"\n,\\N\n");
    let definition = format!("(a STRING, b STRING) {SPARK}");
    assert_eq!(rows(&folder, &definition), r#""x\"y","p\\\\q," null,null"#);
    let count = "SELECT count(*), count_if(a = 'x\"y') FROM t";
    let added = folder.job(&format!("CREATE TABLE t {definition}; INSERT INTO t VALUES ('x\"y', ''); {count}"), &[]);
    assert_eq!(added.exits(0).rows(), ["3,2"]);
}
