//! Bytes to Arrow and back. Formats know nothing of where the bytes come from.

mod adapt;
mod binary;
mod convention;
mod delimited;
mod engine;
mod fault;
mod head;
mod infer;
mod json;
mod nested;
pub mod parquet;
mod print;
mod quoting;
mod record;
mod sniff;
mod tally;
mod totals;
mod unused_rows;
mod words;
mod write;

use std::collections::HashSet;
use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use adapt::from_text;
use datafusion::arrow::datatypes::{DataType, FieldRef, Fields};
pub use infer::{Inference, Inferred, Remark};
pub use print::{cell_text, check_times, write_json_text};
pub use sniff::{first_row_shape, kind_by_content};
use weir_decode::{BadRecord, Blanks, CsvDecoder, Decoded, Dialect, Fault, Layout, Notation, Span, Syntax, Width};
pub use write::{TextFormat, TextWriter, row_text};

use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Kind {
    /// CSV and TSV.
    Quoted,
    /// Hive's text: no quotes, and `\N` for NULL.
    Hive,
    /// Each line is one value.
    Text,
    Json,
    Parquet,
}

/// How the bytes of a table or stream are laid out.
#[derive(Clone, Debug, PartialEq)]
pub struct Format {
    pub kind: Kind,
    pub syntax: Syntax,
    /// Whether each input may have another delimiter than that of `syntax`.
    pub detects_delimiter: bool,
    /// Whether each input starts with a header. `None` judges by its first rows.
    pub header: Option<bool>,
    /// Whether each record is a message, so that only the columns' own names make one a header.
    pub is_of_messages: bool,
    /// Whether a column that a header lacks is NULL.
    pub has_optional_columns: bool,
    /// Whether a last row that looks like totals is that. `None` adds the rows up to tell.
    pub totals: Option<bool>,
    pub width: Width,
    pub notation: Notation,
    /// In Hive's text, what separates the items of a collection, and a map's keys from its values.
    pub separators: [u8; 2],
    /// The stored columns that were inferred to be text for want of any value.
    pub blank_columns: Vec<usize>,
    /// How many lines at the start of each input are left out unread.
    pub skip: usize,
    /// What ends a record in place of a line end. The two have changed places in the text that is decoded.
    pub record_delimiter: Option<u8>,
    /// Whether a program wrote the input just as the table says, so that it has no titles, padding or totals.
    pub is_exact: bool,
    pub is_stream: bool,
    /// Whether an input may turn out to be JSON, since nothing has named its format.
    pub detects_json: bool,
    /// Whether columns that are not declared get the types of their values, or are all text.
    pub infers_types: bool,
    /// The columns of JSON whose keys have other names, each with that key.
    pub json_keys: Vec<(String, String)>,
    /// In another engine's dialect, how to read the files that weir wrote in its own.
    pub own_dialect: Option<Box<Format>>,
}

impl Format {
    /// Whether an input may be as people save them, with titles, units or totals.
    fn may_guess(&self) -> bool {
        self.syntax.quoted && !self.is_exact
    }

    fn blanks(&self) -> Blanks {
        match self.notation.dialect {
            Dialect::Weir | Dialect::Spark => Blanks::WithCells,
            Dialect::Hive | Dialect::OpenCsv | Dialect::SparkText => Blanks::All,
        }
    }

    /// The key that holds the column `name` in JSON.
    fn json_key<'a>(&'a self, name: &'a str) -> &'a str {
        self.json_keys
            .iter()
            .find(|(column, _)| column.eq_ignore_ascii_case(name))
            .map_or(name, |(_, key)| key.as_str())
    }

    /// `field` under the name of its key, in lower case.
    fn json_field(&self, field: &FieldRef) -> FieldRef {
        Arc::new(field.as_ref().clone().with_name(self.json_key(field.name()).to_lowercase()))
    }
}

/// The inputs of a table as text, for the questions that a block cannot answer alone.
pub trait Texts: std::fmt::Debug + Send + Sync {
    fn names(&self) -> Vec<Arc<str>>;

    /// Whether weir wrote the input as it is now.
    fn is_own(&self, _name: &str) -> bool {
        false
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Read>>;
}

/// What a block is a part of.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    pub input: &'a str,
    /// Whether weir wrote the input, so that nothing in it is to be guessed at.
    pub is_own: bool,
    /// Whether no more of the input follows. The block then ends in a line end.
    pub is_last: bool,
}

impl<'a> Part<'a> {
    pub fn start(input: &'a str) -> Self {
        Self { input, is_own: false, is_last: false }
    }
}

/// Turns blocks of one table's bytes into the columns that a job reads.
#[derive(Debug)]
pub struct Decoder {
    format: Format,
    csv: CsvDecoder,
    stored: Fields,
    /// The places of the wanted columns among those.
    columns: Vec<usize>,
    wanted: Fields,
    /// The same, named as their keys in JSON are.
    wanted_keys: Fields,
    /// Whether some input has turned out to be JSON.
    has_json: AtomicBool,
    /// For each wanted column, whether some record has had it.
    seen: Vec<AtomicBool>,
    settled: Vec<convention::Settled>,
    /// The names of the columns, if they were inferred and are all wanted, so that one more would be missed.
    known: Option<HashSet<String>>,
    ordinary: totals::Ordinary,
    unused_rows: unused_rows::Verdicts,
    /// The warning that the user has had of a row that may be a total, or of a value that was read as NULL.
    pub doubted: std::sync::OnceLock<String>,
    texts: Option<Arc<dyn Texts>>,
    own_dialect: Option<Box<Decoder>>,
}

/// The whole records at the start of a block.
#[derive(Debug, Default)]
pub struct Block {
    pub decoded: Decoded,
    /// The layout of the input from here on. `None` until its start has shown it.
    pub layout: Option<Arc<Layout>>,
    /// What the user should be told, once the block is known to be right.
    pub notices: Vec<String>,
    /// What it has that the inferred columns do not provide for, though no row is bad for it.
    pub surprise: Option<String>,
}

/// The type that the kernel decodes a column as. A nested one is text at first.
fn flat(data_type: &DataType) -> DataType {
    if data_type.is_nested() { DataType::Utf8View } else { data_type.clone() }
}

impl Decoder {
    /// A decoder of the `columns` among those `stored`. See [`CsvDecoder`] for `live`.
    pub fn new(format: &Format, stored: &Fields, columns: &[usize], live: bool, texts: Option<Arc<dyn Texts>>) -> Self {
        let wanted: Fields = columns.iter().map(|&column| stored[column].clone()).collect();
        let types = wanted.iter().map(|field| flat(field.data_type())).collect();
        let wants_all = format.notation.is_guessed && columns.len() == stored.len();
        Self {
            format: format.clone(),
            csv: CsvDecoder::new(types, format.notation.clone(), live),
            stored: stored.clone(),
            columns: columns.to_vec(),
            seen: wanted.iter().map(|_| AtomicBool::new(false)).collect(),
            settled: wanted.iter().map(|_| Default::default()).collect(),
            known: wants_all.then(|| stored.iter().map(|field| field.name().clone()).collect()),
            ordinary: Default::default(),
            unused_rows: Default::default(),
            doubted: Default::default(),
            wanted_keys: wanted.iter().map(|field| format.json_field(field)).collect(),
            has_json: AtomicBool::new(false),
            own_dialect: format
                .own_dialect
                .as_ref()
                .map(|own| Box::new(Self::new(own, stored, columns, live, texts.clone()))),
            wanted,
            texts,
        }
    }

    /// Decodes `bytes`, which start at a record; with no `layout`, at the start of the input.
    pub fn decode(&self, bytes: &[u8], layout: Option<&Arc<Layout>>, part: Part) -> Result<Block> {
        if let Some(own) = &self.own_dialect
            && engine::is_in_own_dialect(part.input)
        {
            return own.decode(bytes, layout, part);
        }
        let binary = match layout {
            Some(layout) => layout.binary,
            // One message says nothing of those after it.
            None if self.format.is_of_messages => None,
            None => binary::cause(part.input, bytes),
        };
        let mut block = match binary {
            Some(cause) => self.refuse(bytes, cause)?,
            None if self.is_json(bytes, layout) => self.json(bytes, layout, part)?,
            None => self.delimited(bytes, layout, part)?,
        };
        self.restore_line_ends(&mut block.decoded);
        let surprise = nested::parse_columns(&mut block.decoded, &self.wanted, &self.format)?;
        self.finish_as_engine(&mut block.decoded, part.input)?;
        block.surprise = block.surprise.or(surprise).or_else(|| self.first_value(&block.decoded));
        Ok(block)
    }

    /// The layout of the input `name`, as if `start` were all of it.
    pub fn layout_of(&self, start: &[u8], name: &str) -> Result<Option<Arc<Layout>>> {
        let lines = &start[..memchr::memrchr2(b'\n', b'\r', start).map_or(0, |end| end + 1)];
        let quiet =
            Self::new(&Format { totals: Some(false), ..self.format.clone() }, &self.stored, &self.columns, false, None);
        Ok(quiet.decode(&[lines, b"\n"].concat(), None, Part { is_last: true, ..Part::start(name) })?.layout)
    }

    /// Whether whole `lines` end inside a quoted cell.
    pub fn ends_in_open_quote(&self, lines: &[u8]) -> bool {
        let mut index = weir_decode::Index::default();
        index.build(lines, self.format.syntax);
        index.record_ends().last() != Some(lines.len())
    }

    /// Makes one bad record of `bytes`, which are no text for this `cause`.
    fn refuse(&self, bytes: &[u8], cause: &'static str) -> Result<Block> {
        let layout = Layout { binary: Some(cause), ..(*self.usual_layout()).clone() };
        let mut decoded = self.csv.decode(b"", &layout, false)?;
        decoded.consumed = bytes.len();
        if !bytes.is_empty() {
            decoded.bad.push(BadRecord { span: Span::new(0, bytes.len()), fault: Fault::Malformed(cause.to_owned()) });
        }
        Ok(Block { decoded, layout: Some(Arc::new(layout)), ..Block::default() })
    }

    fn warn_once(&self, warning: impl FnOnce() -> String) {
        self.doubted.get_or_init(|| {
            let warning = warning();
            tracing::warn!("{warning}");
            warning
        });
    }

    fn first_value(&self, decoded: &Decoded) -> Option<String> {
        let mut columns = self.columns.iter().zip(&decoded.columns);
        let filled = columns
            .find(|(column, values)| self.format.blank_columns.contains(column) && values.null_count() < values.len());
        filled.map(|(&column, _)| format!("it has a value for `{}`", self.stored[column].name()))
    }

    /// The wanted columns that no record has had, each with the flag that says so.
    pub fn unseen_columns(&self) -> impl Iterator<Item = (&String, &AtomicBool)> {
        let is_by_name = matches!(self.format.kind, Kind::Json | Kind::Parquet) || self.has_json.load(Relaxed);
        self.wanted
            .iter()
            .map(|field| field.name())
            .zip(&self.seen)
            .filter(move |(_, seen)| is_by_name && !seen.load(Relaxed))
    }

    /// Warns, once, of each wanted column that no record of `table` has had.
    pub fn warn_of_missing_columns(&self, table: &str) {
        self.unseen_columns()
            .filter(|(_, seen)| !seen.swap(true, Relaxed))
            .for_each(|(name, _)| warn_of_missing_column(table, name));
    }
}

pub fn warn_of_missing_column(table: &str, column: &str) {
    tracing::warn!("no record of {table} has `{column}`, so that column is NULL; check its spelling");
}
