//! One suite for every connector.
//!
//! A connector has a [fixture](fixtures) and a line below, which names its guarantees. Each guarantee stands for some
//! cases, and needs the fixture to have the traits that those ask for. What is not named is not generated.

mod fixtures;
mod harness;
mod secrets;
mod sink;
mod source;

/// The cases of one guarantee, as tests with these attributes.
macro_rules! guarantee {
    (reads_streams, $($rest:tt)*) => {
        cases!($($rest)*, source: a_bad_record_costs_only_itself, a_source_loses_nothing_to_a_pause);
    };
    (resumes_reading, $($rest:tt)*) => { cases!($($rest)*, source: a_killed_job_reads_each_record_once); };
    (reads_bytes, $($rest:tt)*) => { cases!($($rest)*, source: half_a_record_waits_for_the_rest); };
    (waits_for_source, $($rest:tt)*) => { cases!($($rest)*, source: a_slow_server_is_waited_for); };
    (refuses_another_source, $($rest:tt)*) => { cases!($($rest)*, source: another_source_at_the_address_is_refused); };
    (rereads_another_source, $($rest:tt)*) => { cases!($($rest)*, source: another_source_at_the_address_is_read_whole); };
    (writes_batches, $($rest:tt)*) => { cases!($($rest)*, sink: bounded_writes_add_up); };
    (has_atomic_tables, $($rest:tt)*) => {
        cases!($($rest)*, sink: a_bounded_write_is_whole_or_nothing_and_reads_back);
    };
    (writes_streams, $($rest:tt)*) => {
        cases!($($rest)*, sink: a_killed_job_writes_each_row, a_paused_job_shows_only_whole_writes);
    };
    (refuses_rows, $($rest:tt)*) => {
        cases!($($rest)*, sink: a_refused_row_is_a_reject_once, a_refused_row_stops_a_strict_job_before_the_commit);
    };
    (waits_for_sink, $($rest:tt)*) => { cases!($($rest)*, sink: a_slow_destination_holds_up_only_the_commit); };
    (refuses_another_sink, $($rest:tt)*) => {
        cases!($($rest)*, sink: another_destination_at_the_address_is_refused);
    };
    (rolls_back, $($rest:tt)*) => { cases!($($rest)*, sink: starting_over_rolls_the_job_back); };
    (hides_source_secret, $($rest:tt)*) => { cases!($($rest)*, secrets: a_source_shows_no_secret); };
    (hides_sink_secret, $($rest:tt)*) => { cases!($($rest)*, secrets: a_sink_shows_no_secret); };
}

macro_rules! cases {
    ($fixture:ident, $attributes:tt, $module:ident: $($case:ident),+) => {
        $(case!($fixture, $attributes, $module, $case);)+
    };
}

macro_rules! case {
    ($fixture:ident, [$(#[$attribute:meta])*], $module:ident, $case:ident) => {
        #[test]
        $(#[$attribute])*
        fn $case() {
            use crate::conformance::fixtures::$fixture;
            crate::conformance::$module::$case(<$fixture as crate::conformance::harness::Fixture>::new());
        }
    };
}

/// A module of tests for each fixture. The attributes in brackets go on each of its tests.
macro_rules! conformance {
    ($($name:ident: $fixture:ident $attributes:tt has $($guarantee:ident),+;)+) => {
        $(mod $name { $(guarantee!($guarantee, $fixture, $attributes);)+ })+
    };
}

conformance! {
    file_source: TailedFile [] has reads_streams, resumes_reading, reads_bytes, rereads_another_source;
    directory_source: WatchedDirectory [] has reads_streams, resumes_reading, rereads_another_source;
    file_sink: FileTable [] has writes_batches, has_atomic_tables, writes_streams, refuses_rows, waits_for_sink,
        refuses_another_sink, rolls_back;
    directory_sink: DirectoryTable [] has writes_batches, has_atomic_tables, writes_streams, refuses_rows,
        waits_for_sink, refuses_another_sink, rolls_back;
    stdin: StandardInput [] has reads_streams, resumes_reading, reads_bytes;
    tcp: TcpClient [] has reads_streams, resumes_reading, reads_bytes;
    tcp_listen: TcpServer [] has reads_streams, resumes_reading, reads_bytes;
    http: WebFile [] has reads_streams, resumes_reading, reads_bytes, waits_for_source, rereads_another_source,
        hides_source_secret;
    mock_s3: MockBucket [] has reads_streams, resumes_reading, waits_for_source, rereads_another_source,
        hides_source_secret, writes_batches, has_atomic_tables, writes_streams, refuses_rows, waits_for_sink,
        refuses_another_sink, rolls_back, hides_sink_secret;
    mock_gcs: MockGcsBucket [] has reads_streams, resumes_reading, waits_for_source, rereads_another_source,
        hides_source_secret, writes_batches, has_atomic_tables, writes_streams, refuses_rows, waits_for_sink,
        refuses_another_sink, rolls_back, hides_sink_secret;
    sqlite: SqliteTable [] has writes_batches, has_atomic_tables, writes_streams, refuses_rows, waits_for_sink,
        refuses_another_sink, rolls_back;
    postgres: PostgresTable [#[ignore = "needs PostgreSQL"]] has writes_batches, has_atomic_tables, writes_streams,
        refuses_rows, waits_for_sink, refuses_another_sink, rolls_back, hides_sink_secret;
    example: Spool [] has reads_streams, resumes_reading, refuses_another_source, writes_streams,
        refuses_another_sink, rolls_back;
}

mod objects {
    conformance! {
        s3: S3Bucket [#[ignore = "needs S3"]] has writes_batches, has_atomic_tables, writes_streams,
            rolls_back, hides_sink_secret;
        azure: AzureContainer [#[ignore = "needs Azure"]] has writes_batches, has_atomic_tables, writes_streams,
            rolls_back, hides_sink_secret;
    }
}

#[cfg(feature = "kafka")]
conformance! {
    kafka: Topics [] has reads_streams, resumes_reading, waits_for_source, refuses_another_source,
        hides_source_secret, writes_batches, writes_streams, refuses_rows, waits_for_sink, hides_sink_secret;
}
