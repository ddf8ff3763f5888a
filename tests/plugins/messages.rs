//! A message is one record, in a stream and in batch mode alike.

use std::fmt;
use std::sync::Arc;

use weir::connectors::*;
use weir::{Mode, Options, Result, Session};

use crate::support::{Folder, answer};

/// `queue://`, which sends its messages so many at a time.
#[derive(Clone)]
struct Queue {
    messages: Vec<&'static str>,
    per_send: usize,
}

impl Connector for Queue {
    fn schemes(&self) -> &[&str] {
        &["queue"]
    }

    fn table(&self, _: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        Ok(Arc::new(self.clone()))
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the queue")
    }
}

#[async_trait]
impl ExternalTable for Queue {
    fn capabilities(&self) -> Capabilities {
        Capabilities::TOPIC
    }

    async fn stream(&self, mut context: SourceContext) -> Result<()> {
        let mut partition = context.open_partitions(&["only"]).await?.remove(0);
        let start: usize = partition.start_position()?.unwrap_or(0);
        let numbered: Vec<(&str, usize)> = self.messages.iter().copied().zip(1..).skip(start).collect();
        for messages in numbered.chunks(self.per_send) {
            partition.send_messages(messages).await?;
        }
        partition.caught_up().await
    }
}

/// The rows of a stream that is declared with these `columns` and `more` options, sorted.
async fn read(queue: Queue, mut options: Options, columns: &str, more: &str) -> Vec<String> {
    options.connectors.register(queue).unwrap();
    let sql = format!("CREATE STREAM s {columns} WITH (location = 'queue://'{more}); SELECT * FROM s");
    let rows = answer(&Session::new(options).unwrap(), &sql).await.unwrap().unwrap();
    let mut rows: Vec<String> = rows.iter().map(|row| row.join("|")).collect();
    rows.sort();
    rows
}

/// Checks the `rows` of some `messages`, and which are `bad`, counted from 1. Mode and chunks must not matter.
async fn check(columns: &str, more: &str, messages: &[&'static str], rows: &[&str], bad: &[u64]) {
    for mode in [Mode::Drain, Mode::Batch] {
        for per_send in [1, 2, messages.len()] {
            let folder = Folder::new();
            let options = Options { mode, rejects: Some(folder.path("rejects")), ..Options::default() };
            let queue = Queue { messages: messages.to_vec(), per_send };
            assert_eq!(read(queue, options, columns, more).await, rows, "{mode:?}, {per_send} at a time");
            let numbers: Vec<_> = folder.json("rejects").iter().map(|it| it["line"].as_u64().unwrap()).collect();
            assert_eq!(numbers, bad, "{mode:?}, {per_send} at a time");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_json_value_may_span_lines() {
    let messages = [
        "{\r\n  \"n\": 1,\n  \"v\": \"a\\\"\"\n}\n",
        "",
        "{\"n\": 2}\n{\"n\": 3}",
        "{\"n\": 4, \"v\": \"torn\ntext\"}",
        "{\"n\": 5, \"v\": \"e\"}",
        "{\"n\":",
        "6}",
    ];
    for more in [", format = 'json'", ""] {
        check("(n INT, v STRING)", more, &messages, &["1|a\"", "5|e"], &[2, 3, 4, 6, 7]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn columns_are_inferred_from_json_of_several_lines() {
    check("", "", &["{\n\"n\": 1\n}", "{\"n\": 2}", "{\n\"n\": 3\n}"], &["1", "2", "3"], &[]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_csv_message_runs_into_another() {
    let messages = ["v,n", "a,1\r\n", "\"open,2", "shut\",x", " ", "", "b,3\nforged,4", "\"two\nlines\",5", "c,6"];
    check("(n INT, v STRING)", "", &messages, &["1|a", "5|two\nlines", "6|c"], &[3, 4, 5, 6, 7]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_of_text_is_one_value() {
    let messages = ["one\ntwo\n", "", "three"];
    check("(value STRING)", ", format = 'text'", &messages, &["one\ntwo", "three"], &[2]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_later_run_knows_what_the_first_message_showed() {
    for messages in [["v,n", "a,1", "b,2"], ["", "{\n\"n\": 1, \"v\": \"a\"\n}", "{\"n\": 2, \"v\": \"b\"}"]] {
        let folder = Folder::new();
        for (count, row) in [(2, "1|a"), (3, "2|b")] {
            let options = Options { mode: Mode::Drain, state: Some(folder.path("state")), ..Options::default() };
            let queue = Queue { messages: messages[..count].to_vec(), per_send: 1 };
            assert_eq!(read(queue, options, "(n INT, v STRING)", "").await, [row]);
        }
    }
}
