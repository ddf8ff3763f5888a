//! What a change costs in a job's directory, and that its files hold the current rows whichever way they are cut.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fastrand::Rng;

use crate::support::*;

const STREAM: &str = "CREATE STREAM s (k INT, p INT, n INT, pad STRING) WITH (location = 'in.csv', header = false);";

/// Rows are this long, so that a few of them make a result of several shards.
const PAD_BYTES: usize = 2000;

/// Sums for a table `o` that has these `options`. A key whose sum is 0 has no row.
fn sums(options: &str) -> String {
    format!(
        "{STREAM} CREATE TABLE o (k INT, n BIGINT, pad STRING, p INT) {options};
         INSERT INTO o SELECT k, sum(n), pad, p FROM s GROUP BY k, p, pad HAVING sum(n) <> 0;"
    )
}

/// Input that adds `n` to each of `keys`. A key is in the partition of its last digit.
fn lines(keys: impl IntoIterator<Item = u32>, n: i32) -> String {
    let line = |key: u32| {
        let mut letters = Rng::with_seed(key.into());
        let pad: String = std::iter::repeat_with(|| letters.alphanumeric()).take(PAD_BYTES).collect();
        format!("{key},{},{n},{pad}\n", key % 10)
    };
    keys.into_iter().map(line).collect()
}

#[derive(PartialEq)]
struct Version {
    inode: u64,
    modified: SystemTime,
    size: u64,
}

/// The data files of `o`, as they are now.
struct Files(BTreeMap<PathBuf, Version>);

impl Files {
    fn of(folder: &Folder) -> Self {
        let paths = glob::glob(&folder.path("o/**/weir-*").to_string_lossy()).unwrap().flatten();
        let with_version = |path: PathBuf| {
            let file = path.metadata().unwrap();
            (path, Version { inode: file.ino(), modified: file.modified().unwrap(), size: file.len() })
        };
        Self(paths.map(with_version).collect())
    }

    fn size(&self) -> u64 {
        self.0.values().map(|version| version.size).sum()
    }
}

/// Runs `sql` on `more` input, and gives the files that it wrote.
#[track_caller]
fn written_for(folder: &Folder, sql: &str, more: &str) -> Files {
    let before = Files::of(folder);
    folder.append("in.csv", more);
    folder.job(sql, &["--drain"]).exits(0);
    let mut after = Files::of(folder);
    after.0.retain(|path, version| before.0.get(path) != Some(version));
    after
}

/// Fails unless the files of `o` have the rows that batch mode gives for `sql`.
#[track_caller]
fn assert_current(folder: &Folder, sql: &str) {
    let select = "SELECT k, p, n, length(pad) FROM o";
    let table = sql.split(';').nth(1).unwrap();
    let batch = Folder::new();
    let want = batch.write("in.csv", folder.read("in.csv")).job(&format!("{sql} {select}"), &["--batch"]);
    assert_eq!(folder.job(&format!("{table}; {select}"), &[]).exits(0).rows(), want.exits(0).rows());
}

#[test]
fn a_changed_row_costs_one_small_file() {
    for format in ["csv", "parquet"] {
        let folder = Folder::new();
        folder.write("in.csv", "");
        let sql = sums(&format!("WITH (location = 'o/', format = '{format}')"));
        let whole = written_for(&folder, &sql, &lines(0..1000, 1)).size();
        // The first change splits its shard.
        written_for(&folder, &sql, &lines([7], 1));
        let written = written_for(&folder, &sql, &lines([7], 1));
        assert!(written.0.len() == 1 && written.size() < whole / 8, "{} of {whole} bytes", written.size());
        assert_current(&folder, &sql);
    }
}

#[test]
fn the_last_file_goes_with_the_last_row() {
    let folder = Folder::new();
    folder.write("in.csv", "");
    let sql = sums("WITH (location = 'o/', format = 'json')");
    written_for(&folder, &sql, &lines(0..800, 1));
    written_for(&folder, &sql, &lines([7], -1));
    written_for(&folder, &sql, &lines(0..800, 1));
    assert_current(&folder, &sql);
    written_for(&folder, &sql, &(lines(0..800, -2) + &lines([7], 1)));
    assert!(Files::of(&folder).0.is_empty());
    assert_eq!(written_for(&folder, &sql, &lines([3], 1)).0.len(), 1);
}

#[test]
fn a_change_leaves_the_other_partitions_alone() {
    let folder = Folder::new();
    folder.write("in.csv", "");
    let sql = sums("PARTITIONED BY (p) WITH (location = 'o/', format = 'parquet')");
    written_for(&folder, &sql, &lines(0..100, 1));
    let written = written_for(&folder, &sql, &lines([13, 23], 1));
    assert!(written.0.keys().map(|path| path.parent().unwrap()).eq([folder.path("o/p=3")]));
    written_for(&folder, &sql, &lines((4..100).step_by(10), -1));
    assert!(!folder.path("o/p=4").exists());
    assert_current(&folder, &sql);
}

#[test]
fn a_lost_shard_or_another_format_has_all_files_written_again() {
    let folder = Folder::new();
    folder.write("in.csv", "");
    let sql = sums("PARTITIONED BY (p) WITH (location = 'o/', format = 'csv')");
    let files = written_for(&folder, &sql, &lines(0..20, 1));
    fs::remove_file(files.0.keys().next().unwrap()).unwrap();
    assert!(folder.job(&sql, &["--drain"]).exits(0).stderr().contains("all written again"));
    assert_current(&folder, &sql);
    for options in ["'csv', delimiter = '|'", "'json'"] {
        let edited = sql.replace("'csv'", options);
        assert_eq!(written_for(&folder, &edited, "").0.len(), 10);
        assert_current(&folder, &edited);
    }
}

/// Each run ends inside a line, so its last rows are provisional.
#[test]
fn statements_share_a_table_through_splits_and_open_rows() {
    for partitions in ["", "PARTITIONED BY (p)"] {
        let sql = sums(&format!("{partitions} WITH (location = 'o/', format = 'csv')"))
            + "INSERT INTO o SELECT -1, count(*), '', p FROM s GROUP BY p;
               INSERT INTO o SELECT -2, k, pad, p FROM s WHERE n = 2;";
        let folder = Folder::new();
        folder.write("in.csv", "");
        let mut rng = Rng::with_seed(1);
        let mut rest = String::new();
        for (count, keys) in [(200, 900), (900, 9000), (2, 900), (1, 900), (300, 900)] {
            let mut text = rest + &lines((0..count).map(|_| rng.u32(..keys)), 1) + &lines([count], 2);
            rest = text.split_off(text.len() - PAD_BYTES / 2);
            written_for(&folder, &sql, &text);
            assert_current(&folder, &sql);
        }
    }
}

#[test]
fn a_query_sees_one_commit_of_a_running_job() {
    let folder = Folder::new();
    let sql = sums("WITH (location = 'o/', format = 'csv')");
    let job = folder.write("in.csv", lines(0..1000, 1)).job(&sql, &[]);
    let read = || {
        let table = sql.split(';').nth(1).unwrap();
        folder.job(&format!("{table}; SELECT count(*), sum(n) FROM o"), &[]).exits(0).rows().concat()
    };
    eventually(|| (folder.path("o").exists() && read() == "1000,1000").then_some(()), || job.stderr());
    folder.append("in.csv", &lines(0..1000, 1));
    let is_done = || {
        let found = read();
        assert!(found.starts_with("1000,"), "{found}");
        (found == "1000,2000").then_some(())
    };
    eventually(is_done, || job.stderr());
}

#[test]
fn final_rows_for_many_partitions_do_not_copy_them_all() {
    let folder = Folder::new();
    folder.write("in.csv", "");
    let sql = format!(
        "{STREAM} CREATE TABLE o (k INT, n BIGINT, pad STRING, p INT) PARTITIONED BY (p)
         WITH (location = 'o/', format = 'parquet'); INSERT INTO o SELECT k, n, pad, k % 130 FROM s;"
    );
    let short_lines: String = (0..130).map(|key| format!("{key},0,1,x\n")).collect();
    let whole = written_for(&folder, &sql, &lines(0..2600, 1)).size();
    for _ in 0..2 {
        // A part that is finished is only renamed.
        let before = Files::of(&folder);
        let mut written = written_for(&folder, &sql, &short_lines);
        written.0.retain(|_, version| before.0.values().all(|old| old != version));
        assert!(written.size() < whole / 8, "{} of {whole} bytes", written.size());
    }
    assert!(Files::of(&folder).0.len() <= 3 * 130);
    assert_current(&folder, &sql);
}

#[test]
fn the_one_file_of_format_1_makes_way_for_shards() {
    let folder = Folder::copy_of(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/format-1-results"));
    let sql = folder.read("job.sql");
    let run = |more: &str| {
        let mut command = folder.write("more", more).command(&["run", "job.sql", "--state", "state"]);
        command.stdin(fs::File::open(folder.path("more")).unwrap());
        Process::start(command).exits(0);
        let table = sql.split(';').nth(1).unwrap();
        folder.job(&format!("{table}; SELECT count(*), sum(n) FROM o"), &[]).exits(0).rows()
    };
    assert_eq!(run(&lines(10..1000, 1)), ["992,992"]);
    assert_eq!(run("1,1,5,x\n"), ["992,997"]);
    assert!(Files::of(&folder).0.len() > 1);
}
