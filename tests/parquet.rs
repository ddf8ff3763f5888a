//! Parquet files as other programs write them.

use std::fs::File;
use std::sync::Arc;

use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::data_type::{FixedLenByteArrayType, Int32Type, Int96, Int96Type};
use datafusion::parquet::file::metadata::KeyValue;
use datafusion::parquet::file::properties::WriterProperties;
use datafusion::parquet::file::writer::SerializedFileWriter;
use datafusion::parquet::schema::parser::parse_message_type;
use weir::arrow::array::{ArrayRef, Int64Array, RecordBatch, TimestampMicrosecondArray, TimestampNanosecondArray};

use crate::support::Folder;

fn rows(folder: &Folder, sql: &str) -> Vec<String> {
    folder.job(sql, &["--batch"]).exits(0).rows()
}

fn write(folder: &Folder, columns: Vec<(&str, ArrayRef)>, properties: WriterProperties) {
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let file = File::create(folder.path("t.parquet")).unwrap();
    let mut writer = ArrowWriter::try_new(file, batch.schema(), Some(properties)).unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
}

/// Writes one row: a date, and an INT96 in a struct at noon of that day.
fn write_day(folder: &Folder, day: i32, keys: &[(&str, &str)]) {
    const JULIAN_DAY_OF_1970: i32 = 2_440_588;
    const NOON: u64 = 12 * 3600 * 1_000_000_000;
    let schema = "message m { required int32 day (DATE); required group s { required int96 at; } }";
    let keys = keys.iter().map(|(key, value)| KeyValue::new(key.to_string(), value.to_string())).collect();
    let properties = WriterProperties::builder().set_key_value_metadata(Some(keys)).build();
    let file = File::create(folder.path("t.parquet")).unwrap();
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut writer = SerializedFileWriter::new(file, schema, properties.into()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<Int32Type>().write_batch(&[day], None, None).unwrap();
    column.close().unwrap();
    let time = Int96::from(vec![NOON as u32, (NOON >> 32) as u32, (day + JULIAN_DAY_OF_1970) as u32]);
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<Int96Type>().write_batch(&[time], None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    writer.close().unwrap();
}

#[test]
fn an_interval_never_loses_its_months() {
    let folder = Folder::new();
    let write_interval = |months: u32| {
        let schema = parse_message_type("message m { required fixed_len_byte_array(12) span (INTERVAL); }").unwrap();
        let file = File::create(folder.path("t.parquet")).unwrap();
        let mut writer = SerializedFileWriter::new(file, Arc::new(schema), Default::default()).unwrap();
        let mut group = writer.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        let value = [months, 2, 0].map(u32::to_le_bytes).concat();
        column.typed::<FixedLenByteArrayType>().write_batch(&[value.into()], None, None).unwrap();
        column.close().unwrap();
        group.close().unwrap();
        writer.close().unwrap();
    };
    write_interval(0);
    assert_eq!(rows(&folder, "SELECT span FROM 't.parquet'"), ["2 days"]);
    write_interval(1);
    folder.job("SELECT span FROM 't.parquet'", &[]).fails_with(&["`span`", "months"]);
    assert_eq!(rows(&folder, "SELECT count(*) FROM 't.parquet'"), ["1"]);
}

#[test]
fn struct_fields_match_by_name_at_any_depth() {
    let folder = Folder::new();
    let copy = |name: &str, point: &str| {
        format!("COPY (SELECT {point} AS p, array({point}) AS l, map('k', {point}) AS m) TO 'd/{name}.parquet';")
    };
    rows(&folder, &(copy("a", "named_struct('x', 1, 'y', 2)") + &copy("b", "named_struct('z', 7, 'X', 30L)")));
    let query = "SELECT p.x, p.y, l[0].x, l[0].z, m['k'].x FROM";
    assert_eq!(rows(&folder, &format!("{query} 'd/'")), ["1,2,1,,1", "30,,30,7,30"]);
    let point = "STRUCT<z: INT, y: INT, x: INT>";
    let table = format!("CREATE TABLE t (p {point}, l ARRAY<{point}>, m MAP<STRING, {point}>) WITH (location = 'd/');");
    assert_eq!(rows(&folder, &format!("{table} {query} t")), ["1,2,1,,1", "30,,30,7,30"]);
}

#[test]
fn a_nested_value_that_does_not_fit_makes_its_row_bad() {
    let folder = Folder::new();
    let values =
        "VALUES (1, 1D, 1L, 1L), (2, 1.5D, 1L, 1L), (3, 1D, 9999999999L, 1L), (4, 1D, 1L, 9999999999L) v(id, a, b, c)";
    let columns = "id, array(named_struct('a', a)) AS l, map(b, c) AS m";
    rows(&folder, &format!("COPY (SELECT {columns} FROM {values}) TO 't.parquet'"));
    let sql = "CREATE TABLE t (id INT, l ARRAY<STRUCT<a: INT>>, m MAP<INT, INT>)
               WITH (location = 't.parquet', on_bad_row = 'reject'); SELECT id, l[0].a, m[1] FROM t";
    assert_eq!(folder.job(sql, &["--rejects", "bad.jsonl"]).exits(0).rows(), ["1,1,1"]);
    assert_eq!(folder.json("bad.jsonl").len(), 3);
}

#[test]
fn old_dates_keep_the_day_that_their_writer_saw() {
    const VERSION: &str = "org.apache.spark.version";
    let folder = Folder::new();
    let legacy = [(VERSION, "3.5.1"), ("org.apache.spark.legacyDateTime", ""), ("org.apache.spark.legacyINT96", "")];
    for (day, keys, want) in [
        (2_932_896, &[][..], "9999-12-31,9999-12-31T12:00:00Z"),
        (-719_162, &[(VERSION, "3.5.1")], "0001-01-01,0001-01-01T12:00:00Z"),
        (-719_164, &legacy, "0001-01-01,0001-01-01T12:00:00Z"),
        (-141_428, &[(VERSION, "2.4.8")], "1582-10-04,1582-10-04T12:00:00Z"),
        (-141_427, &[(VERSION, "2.4.8")], "1582-10-15,1582-10-15T12:00:00Z"),
        (-141_428, &[(VERSION, "3.0.3")], "1582-10-14,1582-10-04T12:00:00Z"),
        (-141_428, &[("writer.date.proleptic", "false")], "1582-10-04,1582-10-14T12:00:00Z"),
        // 21:00 in Tokyo, whose clocks were then 9:18:59 ahead.
        (
            -141_428,
            &[(VERSION, "2.4.8"), ("org.apache.spark.timeZone", "Asia/Tokyo")],
            "1582-10-04,1582-10-04T11:41:01Z",
        ),
    ] {
        write_day(&folder, day, keys);
        assert_eq!(rows(&folder, "SELECT day, s.at FROM 't.parquet'"), [want], "{keys:?}");
    }
}

#[test]
fn a_time_with_no_zone_reads_the_same_in_every_zone() {
    let folder = Folder::new();
    let micros = |text: &str| text.parse::<chrono::NaiveDateTime>().unwrap().and_utc().timestamp_micros();
    // New York's clocks showed the second twice.
    let times = TimestampMicrosecondArray::from(vec![micros("2024-06-01T01:15:00"), micros("2024-11-03T01:30:00")]);
    write(&folder, vec![("at", Arc::new(times))], WriterProperties::default());
    let in_new_york = |sql: &str| rows(&folder, &format!("SET TIME ZONE 'America/New_York'; {sql}"));
    let shown = ["2024-06-01T01:15:00", "2024-11-03T01:30:00"];
    assert_eq!(in_new_york("SELECT * FROM 't.parquet'"), shown);
    assert_eq!(in_new_york("COPY (SELECT * FROM 't.parquet') TO 'u.parquet'; SELECT * FROM 'u.parquet'"), shown);
    let instants = ["2024-06-01T01:15:00-04:00", "2024-11-03T01:30:00-04:00"];
    assert_eq!(in_new_york("CREATE TABLE t (at TIMESTAMP) WITH (location = 't.parquet'); SELECT * FROM t"), instants);
    let stream = "CREATE STREAM s (WATERMARK FOR at AS at) WITH (location = 't.parquet'); SELECT * FROM s";
    assert_eq!(in_new_york(stream), instants);
}

#[test]
fn nanoseconds_are_rounded_down_with_a_warning_or_kept_as_text() {
    let folder = Folder::new();
    write(&folder, vec![("at", Arc::new(TimestampNanosecondArray::from(vec![-1, 1001])))], WriterProperties::default());
    let job = folder.job("SELECT * FROM 't.parquet'", &[]).exits(0);
    assert_eq!(job.rows(), ["1969-12-31T23:59:59.999999", "1970-01-01T00:00:00.000001"]);
    assert!(job.stderr().contains("fractions of a microsecond"));
    let sql = "CREATE TABLE t (at STRING) WITH (location = 't.parquet'); SELECT max(at) FROM t";
    assert_eq!(rows(&folder, sql), ["1970-01-01T00:00:00.000001001"]);
}

#[test]
fn names_that_differ_only_in_case_are_not_taken_for_each_other() {
    let folder = Folder::new();
    let column = |value: i64| Arc::new(Int64Array::from(vec![value])) as ArrayRef;
    write(&folder, vec![("key", column(1)), ("Key", column(2)), ("n", column(3))], WriterProperties::default());
    folder.job("SELECT * FROM 't.parquet'", &[]).fails_with(&["`key`", "`Key`"]);
    assert_eq!(rows(&folder, "SELECT n FROM 't.parquet'"), ["3"]);
}

/// Where `part` first is in `bytes`.
fn position(bytes: &[u8], part: &[u8]) -> usize {
    bytes.windows(part.len()).position(|window| window == part).unwrap()
}

fn plain_numbers(folder: &Folder) -> Vec<u8> {
    let properties = WriterProperties::builder().set_dictionary_enabled(false).build();
    write(folder, vec![("n", Arc::new(Int64Array::from(vec![11, 12, 13])))], properties);
    std::fs::read(folder.path("t.parquet")).unwrap()
}

#[test]
fn the_row_groups_count_where_the_footer_says_fewer() {
    let folder = Folder::new();
    let mut bytes = plain_numbers(&folder);
    // In Thrift: the file's count of rows, which is 3, and then a list of one row group.
    let count = position(&bytes, &[0x16, 6, 0x19, 0x1c]) + 1;
    for rows_said in [0, 1] {
        bytes[count] = 2 * rows_said;
        assert_eq!(rows(folder.write("t.parquet", &bytes), "SELECT count(*), sum(n) FROM 't.parquet'"), ["3,36"]);
    }
}

#[test]
fn a_page_that_fails_its_checksum_is_an_error() {
    let folder = Folder::new();
    let mut bytes = plain_numbers(&folder);
    let page: Vec<u8> = [11_i64, 12, 13].iter().flat_map(|number| number.to_le_bytes()).collect();
    // The library writes no checksums. So one goes into the page's header, after its type and its two sizes, and the
    // size of its column in the footer grows by as much.
    let mut zigzag = (i64::from(crc32fast::hash(&page).cast_signed()) << 1).unsigned_abs();
    zigzag -= u64::from(crc32fast::hash(&page).cast_signed() < 0);
    let mut field = vec![0x15];
    for shift in [0, 7, 14, 21] {
        field.push((zigzag >> shift) as u8 | 0x80);
    }
    field.extend([(zigzag >> 28) as u8, 0x1c]);
    let size = 2 * (position(&bytes, &page) + page.len() - 4) as u8;
    let sizes = position(&bytes, &[0x16, size, 0x16, size]);
    bytes[sizes + 3] += 2 * (field.len() as u8 - 1);
    assert_eq!(bytes[10], 0x2c);
    bytes.splice(10..11, field);
    assert_eq!(rows(folder.write("t.parquet", &bytes), "SELECT sum(n) FROM 't.parquet'"), ["36"]);
    let value = position(&bytes, &page);
    bytes[value + 2] ^= 4;
    folder.write("t.parquet", &bytes).job("SELECT sum(n) FROM 't.parquet'", &[]).fails_with(&["checksum"]);
}
