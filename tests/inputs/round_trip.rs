//! Seeded tables of awkward text read back cell for cell, whoever wrote them and however they are read.

use fastrand::Rng;
use weir::{Mode, Options, Session};

use crate::support::{Folder, Row, answer};

const SEEDS: u64 = 60;

/// Pieces of text that a reader might take for something else.
const PIECES: &[&str] = &[
    "oak",
    "Suma",
    "Total",
    "All",
    "Subtotal",
    "Report 2025",
    "Source: ",
    "Rows:",
    "# ",
    "kg",
    "M",
    "°C",
    " ",
    "  ",
    "\"",
    "\\",
    "'",
    ",",
    ";",
    "|",
    "\t",
    "\n",
    "\r\n",
    "{",
    "sep=;",
    "é",
    "NA",
    "-",
    "1,5 x",
    "12 kg",
];

const NAMES: &[&str] = &["name", "Total", "Sales report", "a;b", "x|y", "unit", "# of items", "note:", "Qty, net"];

/// `None` is NULL.
struct Table {
    names: Vec<&'static str>,
    is_number: Vec<bool>,
    rows: Vec<Vec<Option<String>>>,
}

fn text(rng: &mut Rng) -> String {
    (0..rng.usize(1..4)).map(|_| PIECES[rng.usize(..PIECES.len())]).collect()
}

impl Table {
    fn generate(rng: &mut Rng) -> Self {
        let mut names = NAMES.to_vec();
        rng.shuffle(&mut names);
        names.truncate(rng.usize(1..5));
        // A lone name with a delimiter in it is as much two names.
        if names.len() == 1 {
            names[0] = "name";
        }
        let is_number: Vec<bool> = (0..names.len()).map(|column| column > 0 && rng.bool()).collect();
        let mut rows: Vec<Vec<Option<String>>> = Vec::new();
        for _ in 0..rng.usize(2..12) {
            let null_share = [0, 0, 2, 7][rng.usize(..4)];
            let mut cell = |&is_number: &bool| match (rng.u8(..8) < null_share, is_number) {
                (true, _) => None,
                (false, true) => Some(rng.i64(1..5).to_string()),
                (false, false) => Some(text(rng)),
            };
            rows.push(is_number.iter().map(&mut cell).collect());
        }
        // A last row that is labelled as a total, in which every number but one is a sum.
        let mut last = vec![Some(["Total", "Suma", "Total sales"][rng.usize(..3)].to_owned())];
        let mut error = 1;
        for column in 1..names.len() {
            let sum: i64 = rows.iter().filter_map(|row| row[column].as_ref()?.parse::<i64>().ok()).sum();
            let cell = if is_number[column] { (sum + std::mem::take(&mut error)).to_string() } else { "x".to_owned() };
            last.push(Some(cell));
        }
        rows.push(last);
        Self { names, is_number, rows }
    }

    fn csv(&self, delimiter: u8, has_header: bool, quotes_all: bool) -> Vec<u8> {
        let style = if quotes_all { csv::QuoteStyle::Always } else { csv::QuoteStyle::Necessary };
        let mut writer = csv::WriterBuilder::new().delimiter(delimiter).quote_style(style).from_writer(Vec::new());
        if has_header {
            writer.write_record(&self.names).unwrap();
        }
        for row in &self.rows {
            writer.write_record(row.iter().map(|cell| cell.as_deref().unwrap_or_default())).unwrap();
        }
        writer.into_inner().unwrap()
    }

    fn columns(&self) -> String {
        let column = |(name, &is_number)| format!("`{name}` {}", if is_number { "BIGINT" } else { "STRING" });
        self.names.iter().zip(&self.is_number).map(column).collect::<Vec<_>>().join(", ")
    }

    /// The rows as the tests see them, where the writer has quoted empty cells or has not.
    fn expected(&self, is_empty_quoted: bool) -> Vec<Row> {
        let cell = |(cell, &is_number): (&Option<String>, &bool)| match cell {
            Some(text) => text.clone(),
            None if is_empty_quoted && !is_number => String::new(),
            None => "NULL".to_owned(),
        };
        let mut rows: Vec<Row> =
            self.rows.iter().map(|row| row.iter().zip(&self.is_number).map(cell).collect()).collect();
        rows.sort();
        rows
    }
}

async fn assert_reads(folder: &Folder, mode: Mode, sql: &str, want: &[Row], case: &str) {
    let session = Session::new(Options { mode, rejects: Some(folder.path("rejects")), ..Options::default() }).unwrap();
    let rows = answer(&session, &format!("{sql}; SELECT * FROM t")).await;
    let mut rows = rows.unwrap_or_else(|error| panic!("{error}\n{sql}\n{case}")).unwrap();
    rows.sort();
    assert_eq!(rows, want, "{sql}\n{case}");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_the_csv_crate_writes_reads_back() {
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let table = Table::generate(&mut rng);
        let (name, delimiter) = [("in.csv", b','), ("in.csv", b','), ("in.tsv", b'\t')][rng.usize(..3)];
        let has_header = rng.u8(..4) > 0;
        let quotes_all = rng.u8(..4) == 0;
        let bytes = table.csv(delimiter, has_header, quotes_all);
        let case = format!("seed {seed}: {:?}", String::from_utf8_lossy(&bytes));
        let folder = Folder::new();
        let with = format!("WITH (location = '{}')", folder.write(name, bytes).path(name).display());

        let want = table.expected(quotes_all || table.names.len() == 1);
        // With no header, nothing tells a first row of text from one.
        let declarations = [format!("({})", table.columns()), String::new()];
        for columns in &declarations[..if has_header { 2 } else { 1 }] {
            assert_reads(&folder, Mode::Batch, &format!("CREATE TABLE t {columns} {with}"), &want, &case).await;
            assert_reads(&folder, Mode::Drain, &format!("CREATE STREAM t {columns} {with}"), &want, &case).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_weir_writes_reads_back() {
    let layouts = [
        "WITH (location = '@/out.csv')",
        "WITH (location = '@/out/', format = 'tsv', header = false)",
        "WITH (location = '@/out.csv', quote = '\\'', comment = '#', skip = 2)",
        "WITH (location = '@/out.csv', escape = '\\\\', delimiter = ';')",
        "WITH (location = '@/out.csv', quote = '', escape = '\\\\', header = true)",
        "WITH (location = '@/out.txt', delimiter = 'whitespace')",
        "USING csv OPTIONS (path '@/out/')",
        "USING csv OPTIONS (path '@/out/', header 'true', sep '|')",
    ];
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let table = Table::generate(&mut rng);
        let folder = Folder::new();
        let object = |row: &Vec<Option<String>>| {
            let members = table.names.iter().zip(row).map(|(name, cell)| (name.to_string(), cell.clone().into()));
            serde_json::Value::Object(members.collect()).to_string() + "\n"
        };
        let lines: String = table.rows.iter().map(object).collect();
        let source = folder.write("in.jsonl", &lines).path("in.jsonl");
        let layout = layouts[seed as usize % layouts.len()].replace('@', &folder.path("").to_string_lossy());
        let sql = format!(
            "CREATE TABLE s ({columns}) WITH (location = '{}'); CREATE TABLE t ({columns}) {layout};
            INSERT INTO t SELECT * FROM s",
            source.display(),
            columns = table.columns()
        );
        assert_reads(&folder, Mode::Batch, &sql, &table.expected(false), &format!("seed {seed}: {lines}")).await;
    }
}
