//! A secret among a connector's options reaches no output and no checkpoint.

use super::harness::*;
use super::{sink, source};
use crate::support::assert_hidden;

/// Runs, checks and describes `sql`, in which the `object` has the secret.
fn assert_job_hides_secret(fixture: &impl HasSecret, sql: &str, object: &str) {
    let secret = fixture.secret();
    assert!(sql.contains(&secret));
    let declaration = sql.split(");").next().unwrap();
    let jobs = [
        start(fixture, sql, &["--drain"]),
        fixture.folder().start(&["check", "-e", sql]),
        fixture.folder().job(&format!("{declaration}); SHOW CREATE TABLE {object}"), &[]),
    ];
    let outputs: Vec<_> = jobs.into_iter().map(|job| job.exits(0)).map(|job| job.stdout() + &job.stderr()).collect();
    assert!(fixture.folder().path("state/checkpoint").exists());
    assert_hidden(&secret, &fixture.folder().path(""), &outputs);
}

pub fn a_source_shows_no_secret(mut fixture: impl Source + HasSecret) {
    // A reject names the place that it is from.
    fixture.send("1\noops\n2\n");
    assert_job_hides_secret(&fixture, &source::copying(&fixture), "s");
    assert_eq!(rejects(fixture.folder()), ["oops"]);
}

pub fn a_sink_shows_no_secret(fixture: impl Sink + HasSecret) {
    sink::feed(&fixture, 0..1);
    assert_job_hides_secret(&fixture, &sink::copying(&fixture), "t");
    assert_eq!(fixture.stored(), [0]);
}
