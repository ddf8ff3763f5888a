//! Sources that a program registers: what they can send, and what they hear.

mod changes;
mod messages;

use std::fmt;
use std::sync::{Arc, Mutex};

use weir::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use weir::arrow::datatypes::{DataType, Field};
use weir::connectors::*;
use weir::{Mode, Options, Result, Session};

use crate::support::{Folder, answer};

/// `numbers://rows`, `numbers://messages` and `numbers://bytes` give the numbers below `count`.
#[derive(Clone, Default)]
struct Numbers {
    count: i64,
    payload: Payload,
    committed: Arc<Mutex<Vec<(String, i64)>>>,
}

impl Connector for Numbers {
    fn schemes(&self) -> &[&str] {
        &["numbers"]
    }

    fn options(&self) -> &[&str] {
        &["numbers."]
    }

    fn secret_options(&self) -> &[&str] {
        &["numbers.pin"]
    }

    fn table(&self, spec: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        let payload = match spec.after_scheme() {
            "rows" => Payload::Rows,
            "messages" => Payload::Messages,
            _ => Payload::Bytes,
        };
        Ok(Arc::new(Self { payload, ..self.clone() }))
    }
}

impl fmt::Display for Numbers {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "numbers as {:?}", self.payload)
    }
}

#[async_trait]
impl ExternalTable for Numbers {
    fn capabilities(&self) -> Capabilities {
        let can_replay = self.payload != Payload::Bytes;
        Capabilities { payload: self.payload, can_replay, takes_start: can_replay, ..Capabilities::default() }
    }

    fn columns(&self, _: &Arc<str>) -> Result<Vec<Field>> {
        Ok(vec![Field::new("n", DataType::Int64, true)])
    }

    fn scan(&self, _: &ScanRequest) -> Result<Box<dyn TableScan>> {
        Ok(Box::new(self.clone()))
    }

    async fn stream(&self, mut context: SourceContext) -> Result<()> {
        if self.payload == Payload::Bytes {
            let connection = context.open_connection("line").await?;
            let lines: Vec<_> = (0..self.count).map(|n| n.to_string()).collect();
            for piece in lines.join("\n").as_bytes().chunks(3) {
                connection.send(piece.to_vec()).await?;
            }
            return connection.close().await;
        }
        let mut partition = context.open_partitions(&["only"]).await?.remove(0);
        let numbers = partition.start_position()?.unwrap_or(0)..self.count;
        if context.starts_at_end() {
            partition.skip_to(&self.count).await?;
        } else if self.payload == Payload::Rows {
            let column: ArrayRef = Arc::new(Int64Array::from_iter_values(numbers));
            partition.send_rows(RecordBatch::try_from_iter([("n", column)]).unwrap(), &self.count).await?;
        } else {
            let message = |n: i64| match n {
                20 => String::new(),
                21 => "21\n21".to_owned(),
                n => n.to_string(),
            };
            let messages: Vec<_> = numbers.map(|n| (message(n), n + 1)).collect();
            partition.send_messages(&messages).await?;
        }
        partition.caught_up().await
    }

    fn committed(&self, positions: &[(String, Position)]) -> Result<()> {
        for (name, position) in positions {
            self.committed.lock().unwrap().push((name.clone(), position.get()?));
        }
        Ok(())
    }
}

#[async_trait]
impl TableScan for Numbers {
    async fn run(&self, context: SourceContext) -> Result<()> {
        self.stream(context).await
    }
}

fn session(numbers: &Numbers, mode: Mode, folder: &Folder) -> Session {
    let mut options = Options { mode, rejects: Some(folder.path("rejects")), ..Options::default() };
    if mode == Mode::Drain {
        options.state = Some(folder.path("state"));
    }
    options.connectors.register(numbers.clone()).unwrap();
    Session::new(options).unwrap()
}

async fn value(session: &Session, sql: &str) -> String {
    answer(session, sql).await.unwrap().unwrap().remove(0).join(",")
}

/// Drains the stream that has these `options` into a directory, and gives the count and the sum of all that is there.
async fn drain(numbers: &Numbers, options: &str, folder: &Folder) -> String {
    let table = format!("CREATE TABLE copy (n BIGINT) WITH (location = '{}/');", folder.path("copy").display());
    let job = format!("{table} CREATE STREAM s (n BIGINT) WITH ({options}); INSERT INTO copy SELECT n FROM s");
    session(numbers, Mode::Drain, folder).execute(&*job).await.unwrap();
    value(&session(numbers, Mode::Batch, folder), &format!("{table} SELECT count(*), sum(n) FROM copy")).await
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_go_on_from_their_positions_and_hear_of_commits() {
    for location in ["location = 'numbers://rows'", "location = 'numbers://messages'"] {
        let folder = Folder::new();
        let mut numbers = Numbers { count: 4, ..Numbers::default() };
        assert_eq!(drain(&numbers, location, &folder).await, "4,6");
        numbers.count = 10;
        assert_eq!(drain(&numbers, location, &folder).await, "10,45");
        assert_eq!(numbers.committed.lock().unwrap().last(), Some(&("only".to_owned(), 10)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_can_start_at_its_end() {
    let folder = Folder::new();
    let options = "location = 'numbers://messages', start = 'latest'";
    let mut numbers = Numbers { count: 4, ..Numbers::default() };
    let job = format!("CREATE STREAM s (n BIGINT) WITH ({options}); SELECT n FROM s");
    assert_eq!(answer(&session(&numbers, Mode::Drain, &folder), &job).await.unwrap().unwrap().len(), 0);
    numbers.count = 5;
    assert_eq!(value(&session(&numbers, Mode::Drain, &folder), &job).await, "4");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_message_is_one_row_or_one_bad_row() {
    let folder = Folder::new();
    let numbers = Numbers { count: 23, ..Numbers::default() };
    assert_eq!(drain(&numbers, "location = 'numbers://messages'", &folder).await, "21,212");
    assert_eq!(folder.read("rejects").lines().count(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_may_cut_its_lines_anywhere() {
    let numbers = Numbers { count: 100, ..Numbers::default() };
    assert_eq!(drain(&numbers, "location = 'numbers://bytes'", &Folder::new()).await, "100,4950");
}

#[tokio::test(flavor = "multi_thread")]
async fn every_payload_can_be_read_in_batch_mode() {
    let folder = Folder::new();
    let session = session(&Numbers { count: 10, ..Numbers::default() }, Mode::Batch, &folder);
    assert_eq!(value(&session, "SELECT sum(n) FROM 'numbers://rows'").await, "45");
    for payload in ["messages", "bytes"] {
        let stream = format!("CREATE STREAM {payload}_in (n BIGINT) WITH (location = 'numbers://{payload}')");
        assert_eq!(value(&session, &format!("{stream}; SELECT sum(n) FROM {payload}_in")).await, "45");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn schemes_and_options_are_those_of_the_registered_connectors() {
    let folder = Folder::new();
    let session = session(&Numbers::default(), Mode::Batch, &folder);
    let unknown = session.execute("SELECT * FROM 'mqtt://localhost/a'").await.unwrap_err();
    assert_eq!(unknown.message(), "weir cannot reach `mqtt://` locations");
    assert!(unknown.help().unwrap().ends_with("postgres:// or numbers://"), "{unknown}");

    let of_another = "CREATE TABLE t (n INT) WITH (location = 'a.csv', 'numbers.pin' = '8264', 'numbers.jwt' = '5173')";
    let misplaced = session.execute(of_another).await.unwrap_err();
    assert_eq!(misplaced.message(), "`numbers.pin` is no option of a.csv");
    for text in [misplaced.to_string(), weir::hide_secrets(of_another).into_owned()] {
        assert!(!text.contains("8264") && !text.contains("5173"), "{text}");
    }

    let mut connectors = Connectors::default();
    connectors.register(Numbers::default()).unwrap();
    assert!(connectors.register(Numbers::default()).is_err());
}
