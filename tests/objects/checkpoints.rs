//! Jobs that keep their checkpoint in a store. Each folder stands for a machine.

use std::io::Write;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::signal::Signal;

use super::mock::{Answer, MockS3};
use crate::support::*;

const STATE: &str = "s3://b/job";
const DRAIN: [&str; 3] = ["--drain", "--state", STATE];
const TABLE: &str = "CREATE TABLE totals (k BIGINT, n BIGINT) WITH (location = 's3://b/totals/', format = 'csv');";

/// Its keys are so wide that a few make a run that is an object of its own.
fn job() -> String {
    format!(
        "CREATE STREAM s (k INT) WITH (location = 's3://b/in/', format = 'csv'); {TABLE}
         INSERT INTO totals SELECT bigint(left(wide, 1)), count(*) FROM (SELECT repeat(string(k), 200000) wide FROM s)
         GROUP BY wide"
    )
}

fn another_machine(s3: &MockS3) -> Folder {
    let mut folder = Folder::new();
    folder.variables = s3.folder.variables.clone();
    folder
}

#[track_caller]
fn totals(s3: &MockS3) -> Vec<String> {
    s3.rows(&format!("{TABLE} SELECT * FROM totals"))
}

fn objects_under(s3: &MockS3, prefix: &str) -> Vec<Vec<u8>> {
    s3.objects().into_iter().filter(|(key, _)| key.starts_with(prefix)).map(|(_, content)| content).collect()
}

fn reject_count(s3: &MockS3) -> usize {
    objects_under(s3, "job/rejects/").concat().iter().filter(|&&byte| byte == b'\n').count()
}

#[test]
fn a_job_moves_between_machines_with_its_state_and_rejects() {
    let s3 = MockS3::start();
    let machines = [another_machine(&s3), another_machine(&s3)];
    for round in 0..4 {
        s3.put(&format!("in/{round}.csv"), format!("1\n{}\n1.5\n", round + 2));
        machines[round % 2].job(&job(), &DRAIN).exits(0);
    }
    assert_eq!(totals(&s3), ["1,4", "2,1", "3,1", "4,1", "5,1"]);
    assert_eq!(reject_count(&s3), 4);
    assert!(!objects_under(&s3, "job/state/").is_empty());
}

#[test]
fn starting_over_removes_the_old_state_and_rejects() {
    let s3 = MockS3::start();
    s3.put("in/a.csv", "1\n1.5\n");
    s3.folder.job(&job(), &DRAIN).exits(0);
    s3.folder.job(&job(), &["--drain", "--state", "other", "--fresh"]).fails_with(&["is written by the job", STATE]);

    s3.remove_under("job/state/");
    s3.folder.job(&job(), &DRAIN).fails_with(&["lacks state/", "--fresh"]);
    s3.put("job/state/00000007.run", "left by a run that was killed");
    s3.put("in/a.csv", "2\n");
    another_machine(&s3).job(&job(), &[&DRAIN[..], &["--fresh"]].concat()).exits(0);
    assert_eq!(totals(&s3), ["2,1"]);
    assert_eq!((objects_under(&s3, "job/state/").len(), reject_count(&s3)), (1, 0));
}

#[test]
fn whichever_write_fails_the_next_machine_goes_on() {
    for takes_effect in [false, true] {
        for failing in 1.. {
            let s3 = MockS3::start();
            s3.put("in/a.csv", "1\n2\n");
            s3.folder.job(&job(), &DRAIN).exits(0);
            s3.put("in/b.csv", "2\n3\n1.5\n");
            let writes = Arc::new(AtomicUsize::new(0));
            let counted = writes.clone();
            // As if the machine died: nothing gets through after the one write.
            s3.bend(move |request, objects| {
                let is_write = !["GET", "HEAD"].contains(&&*request.method);
                let count = counted.fetch_add(usize::from(is_write), Ordering::Relaxed) + usize::from(is_write);
                if count == failing && takes_effect && request.method == "PUT" && !request.is_copy() {
                    objects.insert(request.key().to_owned(), request.body.clone());
                }
                (count >= failing).then(|| Answer::new(403, ""))
            });
            s3.folder.job(&job(), &DRAIN).child.wait().unwrap();
            s3.bend(|_, _| None);

            s3.put("in/c.csv", "1\n3\n");
            another_machine(&s3).job(&job(), &DRAIN).exits(0);
            assert_eq!(totals(&s3), ["1,2", "2,2", "3,2"], "at write {failing}");
            assert_eq!(reject_count(&s3), 1, "at write {failing}");
            if writes.load(Ordering::Relaxed) < failing {
                assert!(failing > 5, "only {failing} writes were seen");
                break;
            }
        }
    }
}

#[test]
fn a_run_that_is_taken_over_commits_nothing_more() {
    let s3 = MockS3::start();
    let sql = format!(
        "CREATE STREAM s (k BIGINT) WITH (location = 'in.csv'); {TABLE}
         INSERT INTO totals SELECT k, count(*) FROM s GROUP BY k"
    );
    let old = s3.folder.write("in.csv", "1\n").job(&sql, &["--state", STATE]);
    eventually(|| (!objects_under(&s3, "totals/weir-").is_empty()).then_some(()), || old.stderr());
    s3.folder.job(&sql, &DRAIN).fails_with(&["another run is using", STATE]);

    another_machine(&s3).write("in.csv", "").job(&sql, &DRAIN).exits(0);
    s3.folder.append("in.csv", "1\n");
    old.fails_with(&["another run has taken over", STATE]);
    assert_eq!(totals(&s3), ["1,1"]);
}

#[test]
fn a_takeover_in_the_middle_of_a_commit_fails_that_commit() {
    let s3 = MockS3::start();
    s3.put("in/a.csv", "1\n");
    s3.folder.job(&job(), &DRAIN).exits(0);
    s3.put("in/b.csv", "1\n");
    s3.bend(|request, objects| {
        if request.method == "PUT" && request.key().starts_with("job/state/") {
            let checkpoint = objects.get_mut("job/checkpoint")?;
            checkpoint[r#"{"owner":""#.len()] = b'x';
        }
        None
    });
    s3.folder.job(&job(), &DRAIN).fails_with(&["another run has taken over"]);
    assert_eq!(totals(&s3), ["1,1"]);
    s3.bend(|_, _| None);
    s3.folder.job(&job(), &DRAIN).exits(0);
    assert_eq!(totals(&s3), ["1,2"]);
}

#[test]
fn a_log_is_replayed_only_after_the_checkpoint_that_it_follows() {
    let s3 = MockS3::start();
    let feed = TcpListener::bind("127.0.0.1:0").unwrap();
    // The columns are inferred on the first machine. The sum would be of doubles if they were inferred again.
    let sql = format!(
        "CREATE STREAM s WITH (format = 'json', location = 'tcp://{}'); SELECT sum(n) FROM s EMIT CHANGES",
        feed.local_addr().unwrap()
    );
    let drain = |machine: &Folder, rows: &str| {
        let job = machine.job(&sql, &DRAIN);
        feed.accept().unwrap().0.write_all(rows.as_bytes()).unwrap();
        job.exits(0)
    };
    let kill_before_commit = |rows: &str, sum: &str| {
        let mut job = s3.folder.job(&sql, &["--state", STATE]);
        let mut peer = feed.accept().unwrap().0;
        s3.bend(|request, _| (request.method == "PUT").then(|| Answer::new(503, "")));
        peer.write_all(rows.as_bytes()).unwrap();
        eventually(|| job.stdout().contains(sum).then_some(()), || job.stderr());
        job = job.signal(Signal::SIGKILL);
        job.child.wait().unwrap();
        s3.bend(|_, _| None);
    };
    drain(&s3.folder, "{\"n\":1}\n");
    kill_before_commit("{\"n\":2}\n", "insert,3");
    assert!(drain(&s3.folder, "{\"n\":4}\n").stdout().ends_with("insert,7\n"));

    kill_before_commit("{\"n\":8}\n", "insert,15");
    let moved = drain(&another_machine(&s3), "{\"n\":16}\n{\"n\":0.5}\n");
    assert!(moved.stdout().ends_with("insert,23\n") && moved.stderr().contains("last ran elsewhere"));
    assert!(drain(&s3.folder, "{\"n\":32}\n").stdout().ends_with("insert,55\n"));
}

#[test]
fn no_secret_is_kept_in_a_checkpoint_or_its_cache() {
    let mut s3 = MockS3::start();
    s3.folder.variables.push(("AWS_SECRET_ACCESS_KEY", "open-sesame".into()));
    s3.put("in/a.csv", "1\n1.5\n");
    let mut texts = vec![s3.folder.job(&job(), &DRAIN).exits(0).stderr()];
    texts.push(s3.folder.job(&job(), &["--state", "s3://key:open-sesame@b/job"]).exits(1).stderr());
    texts.extend(s3.objects().into_iter().map(|(key, content)| key + &String::from_utf8_lossy(&content)));
    assert_hidden("open-sesame", &s3.folder.path(""), &texts);
}
