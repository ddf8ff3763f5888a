//! Jobs whose statements, tables or files have changed between two runs.

use std::fs;

use crate::objects::mock::MockS3;
use crate::support::{Folder, Process};

const TABLES: &str = "CREATE STREAM s (k STRING) WITH (location = 's.csv');
    CREATE STREAM other (k STRING) WITH (location = 'other.csv');
    CREATE TABLE o (k STRING, n BIGINT) WITH (location = 'o/');";

/// Drains the `statements`, and gives the rows of `o`.
#[track_caller]
fn drained(folder: &Folder, statements: &str) -> Vec<String> {
    folder.job(&format!("{TABLES} {statements}; SELECT * FROM o"), &["--drain", "--state", "state"]).exits(0).rows()
}

#[test]
fn statements_that_differ_only_in_a_filter_keep_their_own_state() {
    let folder = Folder::new();
    let count = |test| format!("INSERT INTO o SELECT k, count(*) FROM s WHERE k {test} GROUP BY k");
    drained(folder.write("s.csv", "a\nb\n"), &[count("< 'b'"), count(">= 'b'")].join(";"));
    folder.append("s.csv", "b\n");
    assert_eq!(drained(&folder, &[count(">= 'b'"), count("< 'b'")].join(";")), ["a,1", "b,2"]);
    let edited = format!("{TABLES} {}; {}", count("> 'a'"), count("<= 'a'"));
    folder.job(&edited, &["--drain", "--state", "state"]).fails_with(&["one of them at a time"]);
}

#[test]
fn a_row_is_retracted_as_it_was_given() {
    let folder = Folder::new();
    let counts = "(SELECT k, count(*) n FROM s GROUP BY k)";
    let sql = format!(
        "INSERT INTO o SELECT name, n FROM {counts} JOIN 'names.csv' USING (k);
         INSERT INTO o SELECT * FROM (SELECT 'at', unix_micros(now()) + n AS m FROM {counts}) ORDER BY m LIMIT 3"
    );
    drained(folder.write("s.csv", "a\n").write("names.csv", "k,name,rank\na,old,1\n"), &sql);
    folder.write("names.csv", "k,name,rank\na,new,1\n").append("s.csv", "a\n");
    drained(&folder, &sql);
    let rows = drained(&folder, &sql);
    assert_eq!((rows.len(), rows[1].as_str()), (2, "new,2"), "{rows:?}");
}

#[test]
fn a_stream_that_was_left_out_for_a_run_goes_on_where_it_was() {
    let folder = Folder::new();
    let first = "INSERT INTO o SELECT k, 1 FROM s";
    let both = format!("{first}; INSERT INTO o SELECT k, 2 FROM other");
    drained(folder.write("s.csv", "a\n").write("other.csv", "b\n"), &both);
    drained(&folder, first);
    folder.append("other.csv", "c\n");
    assert_eq!(drained(&folder, &both), ["a,1", "b,2", "c,2"]);
}

#[test]
fn what_a_checkpoint_could_not_follow_is_refused() {
    let folder = Folder::new();
    let state = ["--drain", "--state", "state"];
    let count = "INSERT INTO o SELECT k, count(*) FROM s GROUP BY k";
    drained(folder.write("s.csv", "a\n").write("other.csv", "b\n"), count);
    folder.job(&format!("SET TIME ZONE 'Asia/Tokyo'; {TABLES} {count}"), &state).fails_with(&["time zone"]);
    let twin = "CREATE SCHEMA b; CREATE STREAM b.s (k STRING) WITH (location = 'other.csv'); INSERT INTO o SELECT k, 0 FROM b.s";
    folder.job(&format!("{TABLES} {count}; {twin}"), &state).fails_with(&["two streams are called `s`"]);
}

#[test]
fn rejects_go_once_to_a_file_that_can_be_written() {
    let folder = Folder::new();
    let sql = "CREATE STREAM s (n INT) WITH (location = 's.csv'); COPY (SELECT n, sum(6 DIV (n - 1)) OVER (PARTITION BY n) FROM s) TO 'o.csv'";
    folder.write("s.csv", "1\n1.5\n2\n").write("file", "");
    folder.job(sql, &["--drain", "--rejects", "file/bad"]).fails_with(&["--rejects"]);
    folder.job(sql, &["--drain", "--rejects", "bad"]).exits(0);
    assert_eq!((folder.json("bad").len(), folder.read("o.csv").lines().last()), (2, Some("2,6")));
    fs::remove_file(folder.path("bad")).unwrap();
    folder.job(sql, &["--drain", "--rejects", "bad"]).exits(0);
    assert_eq!(folder.read("bad"), "");
}

#[test]
fn starting_over_spares_a_file_that_someone_has_replaced() {
    let folder = Folder::new();
    let sql = format!("{TABLES} COPY (SELECT * FROM s) TO 'o.csv'; SELECT * FROM 'o.csv'");
    folder.write("s.csv", "a\n").job(&sql, &["--drain"]).exits(0);
    folder.write("o.csv", "my own notes\n").job(&sql, &["--drain", "--fresh"]).fails_with(&["weir did not write it"]);
    assert_eq!(folder.read("o.csv"), "my own notes\n");
}

#[test]
fn a_last_line_in_another_encoding_is_read_once() {
    let folder = Folder::new();
    let sql = "CREATE STREAM w (k STRING) WITH (location = 'w.csv', encoding = 'windows-1252'); INSERT INTO o SELECT k, 1 FROM w";
    assert_eq!(drained(folder.write("w.csv", b"\xe9\nb"), sql), ["b,1", "é,1"]);
    folder.append("w.csv", "c\nd\n");
    assert_eq!(drained(&folder, sql), ["bc,1", "d,1", "é,1"]);
}

#[test]
fn an_edit_that_changes_what_an_operator_holds_is_refused_until_it_is_undone() {
    let counts = "(SELECT k, count(*) n FROM s GROUP BY k)";
    let ranked = "(SELECT k, bigint(rank() OVER (PARTITION BY window_end ORDER BY k)) n FROM TUMBLE(s, _arrived, INTERVAL '1' DAY))";
    let edits = [
        (format!("SELECT k, n FROM {counts} ? JOIN 'names.csv' USING (k)"), ["INNER", "LEFT"]),
        ("SELECT k, size FROM (SELECT DISTINCT k FROM s) ? JOIN 'names.csv' USING (k)".to_owned(), ["INNER", "LEFT"]),
        (format!("SELECT k, n FROM {counts} WHERE k ? (SELECT k FROM 'names.csv')"), ["IN", "NOT IN"]),
        (format!("SELECT k, n FROM {ranked} WHERE n BETWEEN 1 AND ?"), ["1", "2"]),
        ("SELECT k, count(*) FROM s GROUP BY k HAVING k <> ?".to_owned(), ["'a'", "'b'"]),
        (format!("SELECT * FROM {counts} WHERE k <> ?"), ["'a'", "'b'"]),
        ("SELECT k, count(*) FROM s ? JOIN 'names.csv' USING (k) GROUP BY k".to_owned(), ["INNER", "LEFT"]),
    ];
    for (query, [before, after]) in edits {
        let folder = Folder::new();
        let insert = |word| format!("INSERT INTO o {}", query.replace('?', word));
        let rows = drained(folder.write("s.csv", "a\nb\n").write("names.csv", "k,size\na,1\n"), &insert(before));
        let edited = format!("{TABLES} {}", insert(after));
        folder.job(&edited, &["--drain", "--state", "state"]).fails_with(&["has changed since its checkpoint"]);
        assert_eq!(drained(&folder, &insert(before)), rows);
    }
}

#[test]
fn sides_that_look_alike_are_not_given_each_others_state() {
    let totals = ["(SELECT count(*) n FROM s WHERE k = 'a') a", "(SELECT count(*) n FROM s WHERE k = 'b') b"];
    let streams = ["(SELECT count(*) n FROM s) a", "(SELECT count(*) n FROM other) b"];
    let groups =
        ["SELECT k, count(*) FROM s WHERE k < 'b' GROUP BY k", "SELECT k, count(*) FROM s WHERE k > 'a' GROUP BY k"];
    let edits = [
        ("SELECT 'sum', ? FROM ", " CROSS JOIN ", totals),
        ("SELECT 'sum', ? FROM ", " CROSS JOIN ", streams),
        ("", " UNION ALL ", groups),
    ];
    for (start, operator, [a, b]) in edits {
        let folder = Folder::new();
        let insert =
            |sum, sides: [&str; 2]| format!("INSERT INTO o {}{}", start.replace('?', sum), sides.join(operator));
        let before = insert("a.n + b.n", [a, b]);
        let rows = drained(folder.write("s.csv", "a\nb\nb\n").write("other.csv", "c\n"), &before);
        let swapped = format!("{TABLES} {}", insert("b.n + a.n", [b, a]));
        folder.job(&swapped, &["--drain", "--state", "state"]).fails_with(&["has changed since its checkpoint"]);
        assert_eq!(drained(&folder, &before), rows);
    }
}

#[test]
fn a_filter_of_one_side_can_be_edited() {
    let folder = Folder::new();
    let insert = |first| {
        let side = |k| format!("SELECT 'n', count(*) FROM s WHERE k = '{k}'");
        format!("INSERT INTO o {} UNION ALL {}", side(first), side("b"))
    };
    assert_eq!(drained(folder.write("s.csv", "a\nb\nb\nb\n"), &insert("a")), ["n,1", "n,3"]);
    folder.append("s.csv", "a\nc\nb\n");
    assert_eq!(drained(&folder, &insert("c")), ["n,2", "n,4"]);
}

#[test]
fn the_rows_of_a_removed_statement_stay_in_a_directory_that_others_write() {
    let folder = Folder::new();
    let table = "CREATE TABLE d (k STRING, n BIGINT) WITH (location = 'd/', format = 'csv');";
    let counts = "INSERT INTO d SELECT k, count(*) FROM s GROUP BY k;";
    let lengths = "INSERT INTO d SELECT 'length', max(length(k)) FROM s;";
    let run = |statements: &[&str]| {
        let sql = format!("{TABLES} {table} {} SELECT * FROM d ORDER BY k", statements.concat());
        folder.job(&sql, &["--drain", "--state", "state"]).exits(0).rows()
    };
    folder.write("s.csv", "a\n");
    assert_eq!(run(&[counts, lengths]), ["a,1", "length,1"]);
    for (row, length) in [("bb\n", "length,2"), ("ccc\n", "length,3")] {
        folder.append("s.csv", row);
        assert_eq!(run(&[lengths]), ["a,1", length]);
    }
}

#[test]
fn an_edited_table_is_seen_on_either_side_of_any_join() {
    let counts = "(SELECT k, count(*) n FROM s GROUP BY k)";
    let cases = [
        ("SELECT k, size FROM 'names.csv' LEFT JOIN s USING (k)".to_owned(), &["b,3", "c,4"][..]),
        ("SELECT k, size FROM s FULL JOIN 'names.csv' USING (k)".to_owned(), &["a,", "a,", "b,3", "c,4"]),
        (format!("SELECT * FROM {counts} WHERE k NOT IN (SELECT k FROM 'names.csv')"), &["a,2"]),
        // These rows are final, so the one that was given stays.
        ("SELECT k, size FROM 'names.csv' WHERE k IN (SELECT k FROM s)".to_owned(), &["a,1", "b,3"]),
    ];
    for (query, rows) in cases {
        let folder = Folder::new();
        let insert = format!("INSERT INTO o {query}");
        drained(folder.write("s.csv", "a\nb\n").write("names.csv", "k,size\na,1\nd,2\n"), &insert);
        folder.write("names.csv", "k,size\nb,3\nc,4\n").append("s.csv", "a\n");
        assert_eq!(drained(&folder, &insert), rows, "{query}");
        assert_eq!(drained(&folder, &insert), rows, "{query}");
    }
}

#[test]
fn a_key_with_the_clock_in_it_is_retracted_as_it_was_given() {
    let counts = "(SELECT k, count(*) n FROM s GROUP BY k)";
    let queries = [
        format!("SELECT * FROM {counts} ORDER BY unix_micros(now()) + n LIMIT 9"),
        format!("SELECT max(k), max(n) FROM {counts} GROUP BY unix_micros(now()) + n"),
        format!("SELECT x.k, n FROM {counts} x JOIN 'start.csv' y ON unix_micros(now()) + n > y.micros"),
    ];
    for query in queries {
        let folder = Folder::new();
        let insert = format!("INSERT INTO o {query}");
        drained(folder.write("s.csv", "a\n").write("start.csv", "micros,other\n1,2\n"), &insert);
        folder.append("s.csv", "a\n");
        assert_eq!(drained(&folder, &insert), ["a,2"], "{query}");
    }
}

/// `tests/stored/format-1-plans` was left by the first release, which kept other state for these queries.
#[test]
fn a_statement_that_is_planned_otherwise_today_goes_on_from_format_1() {
    let folder = Folder::stored("format-1-plans");
    for (row, changes) in
        [("b\n", ["delete,b,", "insert,b,b", "insert,b,1"]), ("c\n", ["delete,c,1", "insert,c,2", "_op,k,n"])]
    {
        let mut command = folder.write("more", row).command(&["run", "job.sql", "--state", "state"]);
        command.stdin(fs::File::open(folder.path("more")).unwrap());
        let job = Process::start(command).exits(0);
        assert!(changes.iter().all(|change| job.stdout().lines().any(|line| line == *change)), "{}", job.stdout());
        assert_eq!(job.stderr().matches("as weir 0.1.0 planned it").count(), 2);
    }
}

/// `tests/stored/format-1-operators` was left by the first release, as a snapshot with state and a log after it.
#[test]
fn every_operator_and_aggregate_function_goes_on_from_format_1() {
    let run = |folder: &Folder, options: &[&str]| {
        let everything = "SELECT * FROM rows UNION ALL SELECT * FROM results UNION ALL SELECT k, string(n) FROM
            (SELECT k, n FROM parted UNION ALL SELECT * FROM object_rows UNION ALL SELECT * FROM object_totals)";
        folder.start(&[&["run", "tables.sql", "job.sql", "-e", everything], options].concat()).exits(0).rows()
    };
    let s3 = MockS3::start();
    let mut folder = Folder::stored("format-1-operators");
    folder.variables = s3.folder.variables.clone();
    for path in glob::glob(&folder.path("bucket/**/*").to_string_lossy()).unwrap().map(Result::unwrap) {
        if let Ok(content) = fs::read(&path) {
            s3.put(&path.strip_prefix(folder.path("bucket")).unwrap().to_string_lossy(), content);
        }
    }
    // The first run migrates, and the second reads what that wrote.
    let more = folder.read("more.csv");
    let mut streamed = Vec::new();
    for half in [&more[..more.len() / 2], &more[more.len() / 2..]] {
        folder.append("in.csv", half);
        streamed = run(&folder, &["--drain", "--state", "state"]);
    }

    let batch = MockS3::start().folder;
    for name in ["tables.sql", "job.sql", "in.csv"] {
        batch.write(name, folder.read(name));
    }
    let want = run(&batch, &["--batch"]);
    let lacking =
        |all: &[String], some: &[String]| Vec::from_iter(all.iter().filter(|row| !some.contains(row)).cloned());
    assert!(streamed == want, "missing: {:#?}\nextra: {:#?}", lacking(&want, &streamed), lacking(&streamed, &want));
}

#[test]
fn a_run_that_is_refused_overwrites_no_table() {
    let folder = Folder::new();
    let other = "CREATE TABLE p (k STRING) WITH (location = 'p/');";
    let aggregate = |call| format!("INSERT INTO o SELECT k, {call} FROM s GROUP BY k");
    drained(folder.write("s.csv", "a\n"), &format!("{other} INSERT INTO p VALUES ('old'); {}", aggregate("count(*)")));
    let edited = format!("{TABLES} {other} INSERT OVERWRITE TABLE p SELECT k FROM s; {}", aggregate("sum(2)"));
    folder.job(&edited, &["--drain", "--state", "state"]).fails_with(&["has changed since its checkpoint"]);
    assert_eq!(folder.job(&format!("{other} SELECT * FROM p"), &[]).exits(0).rows(), ["old"]);
}

/// `tests/stored/format-1-conditions` was left by the first release, which had the join's conditions in another order.
#[test]
fn a_join_on_days_in_a_zone_with_clock_changes_goes_on_from_format_1() {
    let folder = Folder::stored("format-1-conditions");
    for (row, pairs) in [("2025-05-01 09:00:00,2\n", &["2,1"][..]), ("2025-05-01 10:00:00,3\n", &["3,1", "3,2"])] {
        let mut command = folder.write("more", row).command(&["run", "job.sql", "--state", "state"]);
        command.stdin(fs::File::open(folder.path("more")).unwrap());
        assert_eq!(Process::start(command).exits(0).rows(), pairs);
    }
}

/// `tests/stored/format-1-null-keys` was left by the first release, which made one key of both conditions.
#[test]
fn a_join_on_keys_that_may_be_null_goes_on_from_format_1() {
    let folder = Folder::stored("format-1-null-keys");
    for (row, pairs) in [(",1,20\n", &["10,20"][..]), (",1,30\n", &["10,30", "20,30"])] {
        let mut command = folder.write("more", row).command(&["run", "job.sql", "--state", "state"]);
        command.stdin(fs::File::open(folder.path("more")).unwrap());
        let job = Process::start(command).exits(0);
        assert_eq!(job.rows(), pairs);
        assert!(job.stderr().contains("as weir 0.1.0 planned it"));
    }
}

/// `tests/stored/format-1-functions` was left by the first release, which bound these functions in another way.
#[test]
fn keys_made_by_replace_and_substring_index_resume_from_format_1() {
    let folder = Folder::stored("format-1-functions");
    let mut command = folder.write("more", "a-b.org\n").command(&["run", "job.sql", "--state", "state"]);
    command.stdin(fs::File::open(folder.path("more")).unwrap());
    assert_eq!(
        Process::start(command).exits(0).stdout(),
        "_op,name,domain,n\ndelete,a_b.org,org,1\ninsert,a_b.org,org,2\n"
    );
}

/// Gives the statements of a checkpoint other fingerprints, as if another version had expanded their functions.
fn change_fingerprints(folder: &Folder) {
    const KEY: &[u8] = br#""fingerprint":["#;
    let mut bytes = fs::read(folder.path("state/checkpoint")).unwrap();
    let mut start = bytes.iter().position(|&byte| byte == b'\n').unwrap() + 1;
    while start < bytes.len() {
        let length = u64::from_le_bytes(bytes[start..][..8].try_into().unwrap()) as usize;
        let (checksum, body) = bytes[start + 8..][..4 + length].split_at_mut(4);
        let digits = body.windows(KEY.len()).position(|window| window == KEY).unwrap() + KEY.len();
        body[digits + 10] ^= 1;
        checksum.copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        start += 12 + length;
    }
    folder.write("state/checkpoint", bytes);
}

#[test]
fn an_unedited_statement_goes_on_though_its_expressions_are_expanded_otherwise() {
    let statements = "CREATE STREAM c (k STRING, loud AS upper(k)) WITH (location = 's.csv');
        CREATE VIEW v AS SELECT concat(loud, '!') k FROM c;
        INSERT INTO o SELECT k, sum(bit_length(k)) FROM v GROUP BY k";
    let folder = Folder::new();
    drained(folder.write("s.csv", "a\n"), statements);
    change_fingerprints(&folder);
    for (before, after) in [("upper", "lower"), ("'!'", "'?'"), ("bit_length", "length")] {
        let edited = format!("{TABLES} {}", statements.replace(before, after));
        folder.job(&edited, &["--drain", "--state", "state"]).fails_with(&["has changed since its checkpoint"]);
    }
    folder.append("s.csv", "a\n");
    assert_eq!(drained(&folder, statements), ["A!,32"]);
}
