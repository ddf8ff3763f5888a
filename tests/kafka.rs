//! Kafka, on librdkafka's mock cluster.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::Headers;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use rdkafka::types::RDKafkaRespErr::{
    RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE, RD_KAFKA_RESP_ERR_NO_ERROR, RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART,
};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::support::*;

pub struct Brokers {
    pub cluster: MockCluster<'static, DefaultProducerContext>,
    producer: BaseProducer,
    /// With a topic's name after it.
    pub url: String,
}

impl Brokers {
    /// With the topic `in`, of two partitions, and `out`, of one.
    fn new() -> Self {
        Self::with_partitions(2)
    }

    pub fn with_partitions(count: i32) -> Self {
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("in", count, 1).unwrap();
        cluster.create_topic("out", 1, 1).unwrap();
        let producer = ClientConfig::new().set("bootstrap.servers", cluster.bootstrap_servers()).create().unwrap();
        Self { url: format!("kafka://{}/", cluster.bootstrap_servers()), cluster, producer }
    }

    /// An empty value goes as a tombstone.
    pub fn send(&self, partition: i32, values: impl IntoIterator<Item = impl AsRef<str>>) {
        for value in values {
            let record = BaseRecord::<str, str>::to("in").partition(partition).key("k").timestamp(1);
            self.producer
                .send(if value.as_ref().is_empty() { record } else { record.payload(value.as_ref()) })
                .unwrap();
        }
        self.producer.flush(Duration::from_secs(30)).unwrap();
    }

    /// The key, the value and the first header of each record of `out`.
    pub fn received(&self) -> Vec<[String; 3]> {
        let mut config = ClientConfig::new();
        let config = config.set("bootstrap.servers", self.cluster.bootstrap_servers()).set("group.id", "test");
        let config = config.set("fetch.wait.max.ms", "10");
        let consumer: BaseConsumer = config.set("enable.partition.eof", "true").create().unwrap();
        let mut start = TopicPartitionList::new();
        start.add_partition_offset("out", 0, Offset::Beginning).unwrap();
        consumer.assign(&start).unwrap();
        let text = |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or_default()).into_owned();
        consumer
            .iter()
            .map_while(Result::ok)
            .map(|it| [it.key(), it.payload(), it.headers().and_then(|all| all.get(0).value)].map(text))
            .collect()
    }

    fn stream(&self, columns: &str, options: &str) -> String {
        format!("CREATE STREAM s ({columns}) WITH (location = '{}in'{options});", self.url)
    }
}

#[test]
fn a_topic_is_read_once_across_runs_whatever_its_records_look_like() {
    let brokers = Brokers::new();
    let folder = Folder::new();
    let sql = brokers.stream("n INT", ", format = 'json'")
        + "CREATE TABLE t (n INT) WITH (location = 'out/'); INSERT INTO t SELECT n FROM s; SELECT n FROM t";
    brokers.send(0, ["{\n\"n\": 1\n}\n", "", "broken", r#"{"n":2}"#]);
    assert_eq!(folder.job(&sql, &["--drain"]).exits(0).rows(), ["1", "2"]);
    brokers.send(1, [r#"{"n":3}"#, ""]);
    assert_eq!(folder.job(&sql, &["--drain"]).exits(0).rows(), ["1", "2", "3"]);
    let count = brokers.stream("n INT", ", format = 'json', on_bad_row = 'reject'") + "SELECT sum(n) FROM s";
    assert_eq!(folder.job(&count, &["--batch"]).exits(0).rows(), ["6"]);
}

#[test]
fn each_partition_has_a_watermark_of_its_own() {
    let brokers = Brokers::new();
    let folder = Folder::new();
    let time = |minute: u32| format!("2025-05-01 08:{minute:02}:00");
    brokers.send(0, [0, 30, 31].map(time));
    brokers.send(1, [1, 2].map(time));
    let sql = brokers.stream("at TIMESTAMP, WATERMARK FOR at AS at", "")
        + "SELECT minute(window_start), count(*) FROM TUMBLE(s, at, INTERVAL '10' MINUTE) GROUP BY window_start";
    let job = folder.job(&sql, &[]);
    brokers.send(1, [3, 10].map(time));
    job.await_rows(&["0,4"]);
    assert!(!job.stderr().contains("late"), "{}", job.stderr());
}

#[test]
fn a_job_may_start_at_the_end_of_a_topic() {
    let brokers = Brokers::new();
    let folder = Folder::new();
    let sql = brokers.stream("n INT", ", start = 'latest'") + "SELECT n FROM s";
    brokers.send(0, ["1"]);
    assert!(folder.job(&sql, &["--drain", "--state", "state"]).exits(0).rows().is_empty());
    brokers.send(0, ["2"]);
    assert_eq!(folder.job(&sql, &["--drain", "--state", "state"]).exits(0).rows(), ["2"]);
}

#[test]
fn partitions_that_come_later_are_read_from_their_start() {
    let before = Brokers::with_partitions(1);
    let after = Brokers::with_partitions(2);
    let folder = Folder::new();
    let sql = |brokers: &Brokers| brokers.stream("n INT", ", start = 'latest'") + "SELECT n FROM s";
    before.send(0, ["1"]);
    folder.job(&sql(&before), &["--drain", "--state", "state"]).exits(0);
    // The mock cannot add a partition, so another stands for the topic as it has become.
    after.send(0, ["1", "2"]);
    after.send(1, ["3"]);
    assert_eq!(folder.job(&sql(&after), &["--drain", "--state", "state"]).exits(0).rows(), ["2", "3"]);

    after.cluster.topic_error("in", RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART).unwrap();
    let job = folder.job(&sql(&after), &[]);
    job.await_notice("waiting for the topic");
    after.cluster.topic_error("in", RD_KAFKA_RESP_ERR_NO_ERROR).unwrap();
    job.await_rows(&["1", "2", "3"]);
}

#[test]
fn an_offset_that_retention_has_removed_stops_the_job() {
    let brokers = Brokers::new();
    let folder = Folder::new();
    let state = ["--drain", "--state", "state"];
    let sql = |options| brokers.stream("text STRING", options) + "SELECT length(text) FROM s";
    brokers.send(0, ["a"]);
    folder.job(&sql(""), &state).exits(0);
    // The mock keeps 5 MiB of a partition.
    (0..16).for_each(|_| brokers.send(0, ["x".repeat(500_000)]));
    folder.job(&sql(""), &state).fails_with(&["offset 1 of partition 0", "kafka.auto.offset.reset"]);
    assert!(!folder.job(&sql(", 'kafka.auto.offset.reset' = 'earliest'"), &state).exits(0).rows().is_empty());
    folder.job(&sql(", 'kafka.no.such' = 'x'"), &state).fails_with(&["kafka.no.such"]);
}

#[test]
fn changes_go_to_a_topic_with_a_key_and_a_sequence_that_a_repeat_keeps() {
    let brokers = Brokers::new();
    let folder = Folder::new();
    let sql = format!(
        "CREATE STREAM s (k STRING, n INT) WITH (location = 'in.csv');
         CREATE TABLE t (k STRING PRIMARY KEY, n INT) WITH (location = '{}out'); INSERT INTO t SELECT k, sum(n) FROM s GROUP BY k",
        brokers.url
    );
    folder.write("in.csv", "oak,1\n").job(&sql, &["--drain", "--state", "state"]).exits(0);
    let marks: Vec<_> = glob::glob(&folder.path("state/topic-*").to_string_lossy()).unwrap().flatten().collect();
    let mut mark: serde_json::Value = serde_json::from_slice(&std::fs::read(&marks[0]).unwrap()).unwrap();
    folder.append("in.csv", "oak,2\n");
    folder.job(&sql, &["--drain", "--state", "state"]).exits(0);
    let records = brokers.received();
    let shown: Vec<_> = records.iter().map(|[key, value, _]| format!("{key} {value}")).collect();
    assert_eq!(shown, ["oak insert,oak,1", "oak delete,oak,1", "oak insert,oak,3"]);

    // As if it had been killed between sending its last write and noting that.
    mark["writes"] = (records[2][2].split('/').nth(1).unwrap().parse::<u64>().unwrap() - 1).into();
    std::fs::write(&marks[0], mark.to_string()).unwrap();
    folder.job(&sql, &["--drain", "--state", "state"]).exits(0);
    assert_eq!(brokers.received()[3..], records[1..]);
}

#[test]
fn replay_sends_each_record_as_one_message() {
    let brokers = Brokers::new();
    let folder = Folder::new();
    folder
        .write("in.csv", "a,\"two\nlines\"\r\n\nb,2")
        .start(&["replay", "in.csv", "--rate", "max", "--to", &(brokers.url.clone() + "out")])
        .exits(0);
    assert_eq!(brokers.received().iter().map(|[_, value, _]| value).collect::<Vec<_>>(), ["a,\"two\nlines\"", "b,2"]);
}

#[test]
fn a_damaged_record_costs_itself_alone() {
    let brokers = Brokers::new();
    let folder = Folder::new();
    brokers.send(0, ["oops,a", "1,\"open", "2,b", "3,5\" disk", "5\",\"open", "4,\"two\nlines\""]);
    let sql =
        format!("CREATE STREAM s (n INT, v STRING) WITH (location = '{}in'); SELECT n, length(v) FROM s", brokers.url);
    assert_eq!(folder.job(&sql, &["--drain", "--rejects", "bad"]).exits(0).rows(), ["2,1", "3,7", "4,9"]);
    assert_eq!(folder.json("bad").len(), 3);
}

#[test]
fn a_binary_first_record_does_not_spoil_its_partition() {
    let brokers = Brokers::new();
    let folder = Folder::new();
    brokers.send(0, ["PK\u{3}\u{4}packed", "oak,1", "yew,2"]);
    let sql = brokers.stream("k STRING, n INT", "") + "SELECT * FROM s";
    assert_eq!(folder.job(&sql, &["--drain", "--rejects", "rejects"]).exits(0).rows(), ["oak,1", "yew,2"]);
    assert_eq!(folder.json("rejects").len(), 1);
}

#[test]
fn every_record_is_one_row_or_one_bad_row() {
    let brokers = Brokers::new();
    let folder = Folder::new();
    brokers.send(0, ["1,a\r\n", "2,b\n3,forged", "", " ", "4,\"x\n5,forged\n\"y", "6,c\r7,forged", "8,d"]);
    let sql = brokers.stream("n INT, v STRING", "") + "SELECT * FROM s";
    assert_eq!(
        folder.job(&sql, &["--drain", "--rejects", "bad", "--summary", "summary"]).exits(0).rows(),
        ["1,a", "8,d"]
    );
    let summary = &folder.json("summary")[0];
    assert_eq!([&summary["rows_read"], &summary["rows_bad"]], [7, 5]);
    assert!(folder.read("bad").contains("offset 2 is a tombstone"), "{}", folder.read("bad"));
}

#[test]
fn a_backlog_is_not_late_however_long_its_partitions_were_quiet() {
    let brokers = Brokers::with_partitions(3);
    let folder = Folder::new();
    let sql = brokers
        .stream("second BIGINT, at AS timestamp(second), WATERMARK FOR at AS at", ", idle_timeout = '1ms'")
        + "CREATE TABLE t (n BIGINT) WITH (location = 'out/');
           INSERT INTO t SELECT count(*) FROM TUMBLE(s, at, INTERVAL '10' SECOND) GROUP BY window_start;
           SELECT sum(n) FROM t";
    // The second run starts long after the first as far as the timeout goes, and its rows are well ahead of the clock.
    for (start, total) in [(0, "300"), (1000, "600")] {
        (0..3).for_each(|partition| brokers.send(partition, (start..start + 100).map(|second| second.to_string())));
        assert_eq!(folder.job(&sql, &["--drain"]).exits(0).rows(), [total]);
    }
}

#[test]
fn offsets_are_not_applied_to_another_log() {
    let folder = Folder::new();
    let state = ["--drain", "--state", "state"];
    let sql = |brokers: &Brokers, options| brokers.stream("n INT", options) + "SELECT n FROM s";
    let first = Brokers::new();
    first.send(0, ["1", "2"]);
    folder.job(&sql(&first, ""), &state).exits(0);
    folder.job(&sql(&first, "").replace("/in'", "/out'"), &state).fails_with(&["has read the topic `in`"]);

    let second = Brokers::new();
    for value in ["5", "6", "7"] {
        second.send(0, [value]);
        folder.job(&sql(&second, ""), &state).fails_with(&["offsets are not those of", "kafka.auto.offset.reset"]);
    }
    first.send(1, ["3"]);
    assert_eq!(folder.job(&sql(&first, ""), &state).exits(0).rows(), ["3"]);
    let resetting = sql(&second, ", 'kafka.auto.offset.reset' = 'earliest'");
    assert_eq!(folder.job(&resetting, &state).exits(0).rows(), ["5", "6", "7"]);
    second.send(0, ["8"]);
    assert_eq!(folder.job(&sql(&second, ""), &state).exits(0).rows(), ["8"]);
}

#[test]
fn a_following_job_goes_on_after_its_connection_is_cut() {
    let brokers = Brokers::new();
    let folder = Folder::new();
    brokers.send(0, ["1"]);
    let job = folder.job(&(brokers.stream("n INT", "") + "SELECT n FROM s"), &[]);
    job.await_rows(&["1"]);
    brokers.cluster.request_errors(RDKafkaApiKey::Fetch, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR__TRANSPORT]);
    brokers.send(0, ["2"]);
    brokers.send(1, ["3"]);
    job.await_rows(&["1", "2", "3"]);
}

#[test]
fn a_row_that_a_topic_refuses_is_a_reject_and_costs_no_other() {
    let brokers = Brokers::new();
    let folder = Folder::new();
    let sql = format!(
        "CREATE STREAM s (n INT) WITH (location = 'in.csv');
         CREATE TABLE t (text STRING) WITH (location = '{}out'); INSERT INTO t SELECT repeat('x', n) FROM s",
        brokers.url
    );
    let arguments = ["--drain", "--rejects", "bad"];
    folder.write("in.csv", "1\n1000001\n2\n").job(&sql, &arguments).exits(0);
    // The broker refuses a batch, and then takes its records one by one.
    brokers.cluster.request_errors(RDKafkaApiKey::Produce, &[RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE]);
    folder.append("in.csv", "3\n4\n");
    folder.job(&sql, &arguments).exits(0);
    let mut lengths: Vec<_> = brokers.received().iter().map(|[_, value, _]| value.len()).collect();
    lengths.sort();
    assert_eq!(lengths, [1, 2, 3, 4]);
    assert_eq!(folder.json("bad").len(), 1);
}

#[test]
fn a_declared_quote_swallows_no_other_record() {
    let brokers = Brokers::new();
    let folder = Folder::new();
    brokers.send(0, ["1,|open", "2,shut|", "3,|a,b|"]);
    let sql = brokers.stream("n INT, v STRING", ", quote = '|', delimiter = ','") + "SELECT n FROM s";
    assert_eq!(folder.job(&sql, &["--drain"]).exits(0).rows(), ["2", "3"]);
}
