//! Followed files that are damaged, replaced, or rotated in awkward ways.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, symlink};
use std::process::{Command, Stdio};

use crate::support::{Folder, Process, eventually};

fn select(location: &str) -> String {
    format!("CREATE STREAM s (k STRING, n BIGINT) WITH (location = '{location}'); SELECT * FROM s")
}

/// One run of a job with a checkpoint, which prints the rows that are new.
#[track_caller]
fn catch_up(folder: &Folder, location: &str) -> Process {
    folder.job(&select(location), &["--drain", "--state", "state", "--summary", "summary"]).exits(0)
}

fn numbered(rows: std::ops::Range<usize>) -> String {
    rows.map(|n| format!("row,{n}\n")).collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packed.write_all(text.as_bytes()).unwrap();
    packed.finish().unwrap()
}

#[test]
fn one_file_that_cannot_be_read_spoils_no_other() {
    let folder = Folder::new();
    let mut damaged = gzip("elm,2\n");
    damaged[10..16].fill(0xff);
    folder.write("in/a.csv", "n,tree\n1,2\n").write("in/b.csv.gz", damaged).write("in/c.csv", "ash,1\n");
    for mode in [&["--batch"][..], &["--drain"], &["--drain", "--state", "state"]] {
        let job = folder.job(&select("in/"), &[mode, &["--summary", "summary"]].concat());
        assert_eq!(job.exits(0).rows(), ["ash,1"]);
        assert_eq!(folder.json("summary")[0]["rows_bad"], 3, "{mode:?}");
    }
    folder.append("in/a.csv", "3,4\n");
    folder.append("in/c.csv", "fir,5\n");
    assert_eq!(catch_up(&folder, "in/").rows(), ["fir,5"]);
    assert_eq!(folder.json("summary")[0]["rows_bad"], 1);
    folder.write("in/a.csv", "n,k\n1,oak\n");
    assert_eq!(catch_up(&folder, "in/").rows(), ["oak,1"]);
}

#[test]
fn the_wrong_header_of_the_only_file_is_a_mistake_to_mend() {
    let folder = Folder::new();
    folder.write("in.csv", "n,tree\n1,ash\n").job(&select("in.csv"), &["--state", "state"]).fails_with(&["header"]);
}

#[test]
fn pipes_loops_and_links_in_a_directory_add_nothing() {
    let folder = Folder::new();
    folder.write("in/a.csv", "ash,1\n");
    assert!(Command::new("mkfifo").arg(folder.path("in/pipe.csv")).status().unwrap().success());
    for (target, link) in [("a.csv", "in/current.csv"), ("loop.csv", "in/loop.csv"), (".", "in/again")] {
        symlink(target, folder.path(link)).unwrap();
    }
    for location in ["in/", "in/*.csv"] {
        for mode in [&["--batch"][..], &["--drain"], &["--drain", "--state", "state", "--fresh"]] {
            assert_eq!(folder.job(&select(location), mode).exits(0).rows(), ["ash,1"], "{location} {mode:?}");
        }
    }
}

#[test]
fn a_run_that_finds_only_half_a_line_or_one_bad_row_succeeds() {
    let folder = Folder::new();
    catch_up(folder.write("in.csv", "as"), "in.csv");
    for more in ["h,1\nel", "", "m\n"] {
        folder.append("in.csv", more);
        catch_up(&folder, "in.csv");
    }
    assert_eq!(folder.json("state/rejects.jsonl").len(), 1);
    folder.append("in.csv", &"elm\n".repeat(10));
    folder.job(&select("in.csv"), &["--drain", "--state", "state"]).fails_with(&["all 10 rows"]);
}

#[test]
fn a_file_that_is_truncated_while_the_job_is_behind_goes_on_in_its_copy() {
    const ROWS: usize = 150_000;
    let padded = |rows: std::ops::Range<usize>| rows.map(|n| format!("{:x<100},{n}\n", "")).collect::<String>();
    // The original may have grown past the job's position again.
    for later in [1, ROWS] {
        let folder = Folder::new();
        let mut command =
            folder.write("in.csv", padded(0..ROWS)).command(&["run", "--threads", "1", "-e", &select("in.csv")]);
        let mut job = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(job.stdout.take().unwrap()).lines().skip(1).peekable();
        lines.peek();
        fs::copy(folder.path("in.csv"), folder.path("in.csv.1")).unwrap();
        folder.write("in.csv", padded(ROWS..ROWS + later));
        let number = |line: std::io::Result<String>| line.unwrap().split_once(',').unwrap().1.parse().unwrap();
        let mut numbers: Vec<usize> = lines.take(ROWS + later).map(number).collect();
        job.kill().unwrap();
        job.wait().unwrap();
        numbers.sort();
        assert!(numbers.into_iter().eq(0..ROWS + later));
    }
}

#[test]
fn the_hole_that_a_writer_leaves_after_a_truncation_is_no_text() {
    let folder = Folder::new();
    let log = fs::File::create(folder.path("in.csv")).unwrap();
    for (generation, hole) in [0, 10, 1 << 20].into_iter().enumerate() {
        log.write_all_at(format!("row,{generation}\n").as_bytes(), hole).unwrap();
        assert_eq!(catch_up(&folder, "in.csv").rows(), [format!("row,{generation}")]);
        assert_eq!(folder.job(&select("in.csv"), &["--batch"]).exits(0).rows(), [format!("row,{generation}")]);
        fs::copy(folder.path("in.csv"), folder.path(&format!("in.csv.{generation}"))).unwrap();
        log.set_len(0).unwrap();
    }
}

#[test]
fn a_file_with_the_same_size_and_ends_is_another_file() {
    let export = |middle: u8| format!("{}middle,{middle}\n{}", numbered(0..200), numbered(200..400));
    for is_renamed in [true, false] {
        let folder = Folder::new();
        let deliver = |text: &str| {
            folder.write(if is_renamed { "new" } else { "in/a.csv" }, text);
            if is_renamed {
                fs::rename(folder.path("new"), folder.path("in/a.csv")).unwrap();
            }
        };
        assert_eq!(catch_up(folder.write("in/a.csv", export(1)), "in/").rows().len(), 401);
        deliver(&export(2));
        assert_eq!(catch_up(&folder, "in/").rows().len(), 401);
        deliver(&(export(2) + "more,1\n"));
        assert_eq!(catch_up(&folder, "in/").rows(), ["more,1"]);

        let job = folder.job(&(select("in/") + " WHERE k = 'middle'"), &[]);
        job.await_rows(&["middle,2"]);
        deliver(&(export(3) + "more,1\n"));
        job.await_rows(&["middle,2", "middle,3"]);
    }
}

#[test]
fn a_parquet_file_of_the_same_size_is_another_file() {
    let folder = Folder::new();
    for n in [1, 2] {
        folder.job(&format!("COPY (SELECT 'ash' k, {n}L n) TO 'in/a.parquet'"), &[]).exits(0);
        assert_eq!(catch_up(&folder, "in/").rows(), [format!("ash,{n}")]);
    }
}

#[test]
fn a_rotation_into_another_directory_is_followed() {
    for (location, archive) in [("logs/a.log", "logs/old"), ("logs/a.log", "archive"), ("logs/", "logs/old")] {
        for way in ["rename", "copy", "compress"] {
            let folder = Folder::new();
            // Another program's log of the same name is none of its business.
            catch_up(folder.write("logs/a.log", numbered(0..100)), location);
            folder.write("other/a.log.1", "other,1\n");
            for round in 1..=2 {
                folder.append("logs/a.log", &format!("before,{round}\n"));
                let rotated = format!("{archive}/a.log.{round}");
                let text = folder.read("logs/a.log");
                match way {
                    "compress" => folder.write(&format!("{rotated}.gz"), gzip(&text)),
                    _ => folder.write(&rotated, text),
                };
                match way {
                    "rename" => fs::rename(folder.path("logs/a.log"), folder.path(&rotated)).unwrap(),
                    "compress" => fs::remove_file(folder.path("logs/a.log")).unwrap(),
                    _ => {}
                }
                folder.write("logs/a.log", numbered(1000 * round..1000 * round + 100));
                let rows = catch_up(&folder, location).rows();
                assert_eq!((rows.len(), &rows[0]), (101, &format!("before,{round}")), "{location} {archive} {way}");
            }
            assert!(catch_up(&folder, location).rows().is_empty());
        }
    }
}

#[test]
fn a_rotation_that_cannot_be_found_is_told_of() {
    let folder = Folder::new();
    catch_up(folder.write("in/a.log", "ash,1\n").write("in/b.log", "elm,2\n"), "in/");
    fs::rename(folder.path("in/a.log"), folder.path("elsewhere")).unwrap();
    fs::remove_file(folder.path("in/b.log")).unwrap();
    let run = catch_up(folder.write("in/a.log", "fir,3\n"), "in/");
    assert_eq!(run.rows(), ["fir,3"]);
    assert!(run.stderr().contains("in/a.log is another file now") && run.stderr().contains("in/b.log went"));
    assert!(!catch_up(&folder, "in/").stderr().contains("warning"));
}

#[test]
fn a_rotation_that_was_packed_with_xz_is_followed() {
    let folder = Folder::new();
    catch_up(folder.write("a.log", "ash,1\n"), "a.log");
    let packed = liblzma::encode_all(&b"ash,1\nelm,2\n"[..], 1).unwrap();
    fs::remove_file(folder.path("a.log")).unwrap();
    folder.write("a.log.1.xz", packed).write("a.log", "fir,3\n");
    assert_eq!(catch_up(&folder, "a.log").rows(), ["elm,2", "fir,3"]);
}

#[test]
fn a_job_tells_of_the_files_that_its_table_has_lost() {
    let folder = Folder::new();
    let sql = "CREATE STREAM s (k STRING, n INT) WITH (location = 'in.csv');
        CREATE TABLE o (n INT, k STRING) PARTITIONED BY (k) WITH (location = 'o/'); INSERT INTO o SELECT n, k FROM s";
    let run = || folder.job(sql, &["--drain"]).exits(0).stderr();
    folder.write("in.csv", "ash,1\nelm,2\nfir,3");
    run();
    assert!(!run().contains("lacks"));
    fs::remove_dir_all(folder.path("o/k=ash")).unwrap();
    assert!(run().contains("lacks 1 of the 2 files"));
}

#[test]
fn a_kill_in_a_flood_of_bad_rows_loses_and_doubles_nothing() {
    let folder = Folder::new();
    let sql = "CREATE STREAM s (k STRING, n INT) WITH (location = 'in.csv'); COPY (SELECT n FROM s) TO 'o.csv'";
    folder.write("in.csv", (0..150).map(|n| format!("row,{n}\n{}", "?\n".repeat(1000))).collect::<String>());
    let job = folder.job(sql, &["--rejects", "rejects"]);
    eventually(|| (!folder.read("rejects").is_empty()).then_some(()), || job.stderr());
    drop(job);
    folder.job(sql, &["--drain", "--rejects", "rejects"]).exits(0);
    assert!(folder.read("o.csv").lines().skip(1).eq((0..150).map(|n| n.to_string())));
    assert_eq!(folder.read("rejects").lines().count(), 150_000);
}
