//! The rows of the streams `a` and `b`, which have the same columns, and of the table `p`.

use chrono::{DateTime, SecondsFormat, Utc};

use super::choices::Choices;
use super::sql::{Expr, Type, either};

pub const STREAMS: [&str; 2] = ["a", "b"];

/// No generated query reads `note`: it is there for the statements beside one.
const STREAM_COLUMNS: &str =
    "id INT, ts TIMESTAMP, k STRING, g INT, v INT, d DOUBLE, m DECIMAL(8, 2), u TIMESTAMP, f BOOLEAN, note INT";
const TABLE_COLUMNS: &str = "k STRING, g INT, v INT, d DOUBLE, tag STRING";

pub const MAX_STREAM_ROWS: usize = 48;
pub const MAX_TABLE_ROWS: usize = 10;

/// How many ticks the watermark is behind. Only the rows that are meant to be late are further out of order.
const DELAY_TICKS: usize = 4;

/// Zones, each with a moment at which its clocks change, if they do.
const ZONES: &[(&str, &str)] = &[
    ("UTC", "2024-02-29T00:00:00Z"),
    ("Asia/Kathmandu", "2024-12-31T18:15:00Z"),
    ("Europe/Berlin", "2024-10-27T01:00:00Z"),
    ("Europe/Berlin", "2024-03-31T01:00:00Z"),
    ("America/New_York", "2023-11-05T06:00:00Z"),
    // By half an hour.
    ("Australia/Lord_Howe", "2024-04-06T15:00:00Z"),
    // At midnight, so that the day starts at one o'clock.
    ("America/Sao_Paulo", "2017-10-15T03:00:00Z"),
];

const TEXTS: &[&str] =
    &["ash", "ash", "birch", "birch", "Ash", "\"elm,\nwych\"", "\"\"", "épicéa", "a name of more than twelve bytes"];

/// Quarters, so that sums are exact in any order.
const DOUBLES: &[&str] = &["0.0", "-0.0", "0.25", "1.5", "1.5", "-2.75", "8.0", "100.5"];
const NOT_FINITE: &[&str] = &["NaN", "Infinity", "-Infinity"];

pub fn stream_columns() -> Vec<Expr> {
    vec![
        Expr { is_unique: true, ..Expr::column("id", Type::Integer) },
        Expr { is_event_time: true, ..Expr::column("ts", Type::Time) },
        Expr::column("k", Type::Text),
        Expr::column("g", Type::Integer),
        Expr::column("v", Type::Integer),
        Expr::column("d", Type::Double),
        Expr::column("m", Type::Decimal),
        Expr::column("u", Type::Time),
        Expr::column("f", Type::Boolean),
    ]
}

pub fn table_columns() -> Vec<Expr> {
    vec![
        Expr::column("k", Type::Text),
        Expr::column("g", Type::Integer),
        Expr::column("v", Type::Integer),
        Expr::column("d", Type::Double),
        Expr::column("tag", Type::Text),
    ]
}

/// What may be wrong with the rows of a stream.
#[derive(Clone, Copy, PartialEq)]
pub enum Flaws {
    None,
    NullTimes,
    /// Also late rows, malformed ones, and words in the column `note`.
    All,
}

#[derive(Clone, Default)]
pub struct Row {
    pub id: usize,
    /// A record of CSV, with its line end.
    pub line: String,
    /// Whether it may be behind the watermark.
    pub is_behind: bool,
    pub lacks_a_time: bool,
    pub has_bad_note: bool,
    pub is_malformed: bool,
}

#[derive(Clone)]
pub struct Data {
    pub zone: &'static str,
    /// The seconds in a tick, which is the unit of all steps in time, windows and intervals.
    pub tick: usize,
    /// When the zone's clocks change, which is about the middle of the data.
    pub middle: DateTime<Utc>,
    pub streams: [Vec<Row>; 2],
    pub table: Vec<String>,
}

impl Data {
    pub fn generate(choices: &Choices, flaws: Flaws) -> Self {
        let (zone, change) = choices.pick(ZONES);
        let tick = choices.pick(&[1, 60, 1800, 1800]);
        let middle: DateTime<Utc> = change.parse().unwrap();
        let start = middle.timestamp() - 40 * tick as i64;
        let cells = Cells::new(choices);
        let streams = STREAMS.map(|name| cells.stream(name, start, tick, flaws));
        Self { zone, tick, middle, streams, table: cells.table() }
    }

    /// The same, with only the rows that pass the test, which is also given their stream's number.
    pub fn filtered(&self, test: impl Fn(usize, &Row) -> bool) -> Self {
        let mut data = self.clone();
        for (stream, rows) in data.streams.iter_mut().enumerate() {
            rows.retain(|row| test(stream, row));
        }
        data
    }

    pub fn stream_text(&self, stream: usize) -> String {
        self.streams[stream].iter().map(|row| row.line.as_str()).collect()
    }

    /// The name and the content of each file.
    pub fn files(&self) -> [(&'static str, String); 3] {
        [("a.csv", self.stream_text(0)), ("b.csv", self.stream_text(1)), ("p.csv", self.table.concat())]
    }

    /// Declares `a` and `b` as streams from these locations.
    pub fn declare_streams(&self, locations: &[String; 2]) -> String {
        let watermark = format!("WATERMARK FOR ts AS ts - INTERVAL '{}' SECOND", DELAY_TICKS * self.tick);
        let mut sql = format!("SET TIME ZONE '{}';\n", self.zone);
        for (name, location) in STREAMS.iter().zip(locations) {
            let options = format!("location = '{location}', header = false");
            sql += &format!("CREATE STREAM {name} ({STREAM_COLUMNS}, {watermark}) WITH ({options});\n");
        }
        sql + &declare_table("p", TABLE_COLUMNS)
    }

    /// Declares all three as tables. Parquet has statistics, so it gets other plans than CSV does.
    pub fn declare_tables(&self, as_parquet: bool) -> String {
        let declare = if as_parquet { declare_parquet_table } else { declare_table };
        let tables = [("a", STREAM_COLUMNS), ("b", STREAM_COLUMNS), ("p", TABLE_COLUMNS)];
        format!("SET TIME ZONE '{}';\n{}", self.zone, tables.map(|(name, columns)| declare(name, columns)).concat())
    }
}

fn declare_table(name: &str, columns: &str) -> String {
    let reading = "HEADER false, AUTO_DETECT false, ALLOW_QUOTED_NULLS false";
    either(
        format!("CREATE TABLE {name} ({columns}) WITH (location = '{name}.csv', header = false);\n"),
        format!(
            "CREATE OR REPLACE TABLE {name} ({}); COPY {name} FROM '{name}.csv' ({reading});\n",
            columns.replace("TIMESTAMP", "TIMESTAMPTZ")
        ),
    )
}

fn declare_parquet_table(name: &str, columns: &str) -> String {
    let copy = format!("COPY {name} TO '{name}.parquet';\n");
    let replace = format!("CREATE OR REPLACE TABLE {name} ({columns}) WITH (location = '{name}.parquet');\n");
    declare_table(name, columns) + &either(copy + &replace, "")
}

/// Makes cells, with the shares of odd values that one set of data has.
pub struct Cells<'a> {
    choices: &'a Choices,
    null_percent: usize,
    not_finite_percent: usize,
}

impl<'a> Cells<'a> {
    pub fn new(choices: &'a Choices) -> Self {
        Self {
            choices,
            null_percent: choices.pick(&[0, 10, 10, 20, 40]),
            not_finite_percent: choices.pick(&[0, 5, 25]),
        }
    }

    fn or_null(&self, cell: impl ToString) -> String {
        if self.choices.percent(self.null_percent) { String::new() } else { cell.to_string() }
    }

    /// The cells `k`, `g`, `v` and `d`.
    fn shared(&self) -> String {
        let doubles = if self.choices.percent(self.not_finite_percent) { NOT_FINITE } else { DOUBLES };
        let cells = [
            self.or_null(self.choices.pick(TEXTS)),
            self.or_null(self.choices.below(5)),
            self.or_null(self.choices.below(24) as i64 - 4),
            self.or_null(self.choices.pick(doubles)),
        ];
        cells.join(",")
    }

    pub fn table(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let mut line = String::new();
        for _ in 0..MAX_TABLE_ROWS - self.choices.below(MAX_TABLE_ROWS / 2) {
            if line.is_empty() || self.choices.percent(85) {
                line = format!("{},{}\n", self.shared(), self.or_null(self.choices.pick(TEXTS)));
            }
            if self.choices.keeps_row() {
                lines.push(line.clone());
            }
        }
        lines
    }

    fn stream(&self, name: &str, start: i64, tick: usize, flaws: Flaws) -> Vec<Row> {
        let choices = self.choices;
        let time = |ticks: usize| {
            let time = DateTime::from_timestamp(start + (ticks * tick) as i64, 0).unwrap();
            time.to_rfc3339_opts(SecondsFormat::Secs, true)
        };
        let mut rows = Vec::new();
        let mut now = 0;
        let mut values = String::new();
        for id in 1..=MAX_STREAM_ROWS - choices.below(MAX_STREAM_ROWS / 2) {
            now += if choices.percent(6) { choices.below(30) } else { choices.below(4) };
            if values.is_empty() || choices.percent(85) {
                values =
                    format!("{},{}", self.shared(), self.or_null(choices.pick(&["0.00", "1.10", "-3.33", "19.99"])));
            }
            let mut row = Row { id, ..Row::default() };
            let mut ts = time(now + choices.below(DELAY_TICKS));
            let mut u = self.or_null(time(choices.below(90)));
            let mut note = choices.below(9).to_string();
            match choices.below(100) {
                0..6 if flaws != Flaws::None => ts.clear(),
                6..22 if flaws == Flaws::All => {
                    row.is_behind = true;
                    ts = time(now.saturating_sub(1 + choices.below(24)));
                }
                22..26 if flaws == Flaws::All => {
                    row.has_bad_note = true;
                    note = "plenty".into();
                    // So that the note is the only cause for which the row can be rejected.
                    u = ts.clone();
                }
                26..29 if flaws == Flaws::All && id > 3 => row.is_malformed = true,
                _ => {}
            }
            row.lacks_a_time = ts.is_empty() || u.is_empty();
            row.line = format!("{id},{ts},{values},{u},{},{note}\n", self.or_null(choices.percent(60)));
            if row.is_malformed {
                row.line = format!("{id},{ts},cut short in {name}\n");
            }
            if choices.keeps_row() {
                rows.push(row);
            }
        }
        rows
    }
}
