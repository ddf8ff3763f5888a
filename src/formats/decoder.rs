//! The decoder of one table: blocks of its input to the columns that a job reads.

use std::collections::HashSet;
use std::io::{self, Read};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::datatypes::{DataType, Fields};
use weir_decode::{BadRecord, CsvDecoder, Decoded, Fault, Index, Layout, Span};

use super::FormatOptions;
use super::csv::{OrdinaryLabels, UnusedRowVerdicts};
use super::lines::locale::LearntLocale;
use super::lines::{dialect, nested, signatures};
use crate::Result;

/// Lets a decoder read the inputs of its table again, for the questions that one block cannot answer.
pub trait InputTexts: std::fmt::Debug + Send + Sync {
    /// The names of the inputs that the table has now.
    fn names(&self) -> Vec<Arc<str>>;

    /// Whether weir wrote the input as it is now.
    fn is_own(&self, _name: &str) -> bool {
        false
    }

    /// The lines of the input `name`, from its start.
    fn open(&self, name: &str) -> io::Result<Box<dyn Read>>;
}

/// The input that a block is a part of, and where in it the block lies.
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
    pub(super) format: FormatOptions,
    pub(super) csv: CsvDecoder,
    /// All columns that the table's files hold.
    pub(super) stored: Fields,
    /// The indexes of the wanted columns among the stored ones.
    pub(super) columns: Vec<usize>,
    pub(super) wanted: Fields,
    /// The wanted columns, named as their JSON keys are.
    pub(super) wanted_keys: Fields,
    /// Whether some input has turned out to be JSON.
    pub(super) has_json: AtomicBool,
    /// For each wanted column, whether some record has had it.
    pub(super) seen: Vec<AtomicBool>,
    /// For each wanted column, what has been learnt of its locale.
    pub(super) learnt_locales: Vec<LearntLocale>,
    /// The names of the columns, if they were inferred and are all wanted, so that one more would be missed.
    pub(super) known_names: Option<HashSet<String>>,
    pub(super) ordinary_labels: OrdinaryLabels,
    pub(super) unused_rows: UnusedRowVerdicts,
    /// The one warning that the user has had: of a row that may be a total, or of a value that was read as NULL.
    pub warning: OnceLock<String>,
    pub(super) texts: Option<Arc<dyn InputTexts>>,
    /// The decoder of the files that weir wrote in its own dialect, if the table has another.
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
    /// What the block has that the inferred columns lack, such as a new key, though that makes no row bad.
    pub schema_drift: Option<String>,
}

/// The type that the kernel decodes a column as. A nested one is text at first.
pub(super) fn flat_type(data_type: &DataType) -> DataType {
    if data_type.is_nested() { DataType::Utf8View } else { data_type.clone() }
}

impl Decoder {
    /// A decoder of the `columns` among those `stored`. See [`CsvDecoder`] for `live`.
    pub fn new(
        format: &FormatOptions,
        stored: &Fields,
        columns: &[usize],
        live: bool,
        texts: Option<Arc<dyn InputTexts>>,
    ) -> Self {
        let wanted: Fields = columns.iter().map(|&column| stored[column].clone()).collect();
        let types = wanted.iter().map(|field| flat_type(field.data_type())).collect();
        let wants_all = format.notation.is_guessed && columns.len() == stored.len();
        Self {
            format: format.clone(),
            csv: CsvDecoder::new(types, format.notation.clone(), live),
            stored: stored.clone(),
            columns: columns.to_vec(),
            seen: wanted.iter().map(|_| AtomicBool::new(false)).collect(),
            learnt_locales: wanted.iter().map(|_| Default::default()).collect(),
            known_names: wants_all.then(|| stored.iter().map(|field| field.name().clone()).collect()),
            ordinary_labels: Default::default(),
            unused_rows: Default::default(),
            warning: Default::default(),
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
            && dialect::is_in_own_dialect(part.input)
        {
            return own.decode(bytes, layout, part);
        }
        let binary = match layout {
            Some(layout) => layout.binary,
            // One message says nothing of those after it.
            None if self.format.is_of_messages => None,
            None => signatures::refusal(part.input, bytes).map(|refusal| refusal.cause),
        };
        let mut block = match binary {
            Some(cause) => self.refuse(bytes, cause)?,
            None => self.format.lines().codec.decode(self, bytes, layout, part)?,
        };
        self.restore_line_ends(&mut block.decoded);
        let schema_drift = nested::parse_columns(&mut block.decoded, &self.wanted, &self.format)?;
        self.apply_dialect(&mut block.decoded, part.input)?;
        block.schema_drift = block.schema_drift.or(schema_drift).or_else(|| self.value_in_blank_column(&block.decoded));
        Ok(block)
    }

    /// The layout of the input `name`, as if `start` were all of it.
    pub fn layout_of(&self, start: &[u8], name: &str) -> Result<Option<Arc<Layout>>> {
        let end = memchr::memrchr2(b'\n', b'\r', start).map_or(0, |end| end + 1);
        let lines = [&start[..end], b"\n"].concat();
        // The last of these lines need not be the input's last, so it must not be warned of as a total.
        let format = FormatOptions { totals: Some(false), ..self.format.clone() };
        let decoder = Self::new(&format, &self.stored, &self.columns, false, None);
        let block = decoder.decode(&lines, None, Part { is_last: true, ..Part::start(name) })?;
        Ok(block.layout)
    }

    /// Whether whole `lines` end inside a quoted cell.
    pub fn ends_in_open_quote(&self, lines: &[u8]) -> bool {
        let mut index = Index::default();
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

    /// The text of the input `name`, if it can be read again.
    pub(super) fn reopen(&self, name: &str) -> Option<Box<dyn Read>> {
        self.texts.as_ref()?.open(name).ok()
    }

    pub(super) fn warn_once(&self, warning: impl FnOnce() -> String) {
        self.warning.get_or_init(|| {
            let warning = warning();
            tracing::warn!("{warning}");
            warning
        });
    }

    /// Tells of a value in a column whose type could not be inferred, because the sample had none.
    fn value_in_blank_column(&self, decoded: &Decoded) -> Option<String> {
        for (&column, values) in self.columns.iter().zip(&decoded.columns) {
            if self.format.blank_columns.contains(&column) && values.null_count() < values.len() {
                return Some(format!("it has a value for `{}`", self.stored[column].name()));
            }
        }
        None
    }

    /// The wanted columns that no record has had, each with the flag that says so.
    pub fn unseen_columns(&self) -> impl Iterator<Item = (&String, &AtomicBool)> {
        let is_by_name = self.format.kind.names_columns() || self.has_json.load(Relaxed);
        self.wanted
            .iter()
            .map(|field| field.name())
            .zip(&self.seen)
            .filter(move |(_, seen)| is_by_name && !seen.load(Relaxed))
    }

    /// Warns, once, of each wanted column that no record of `table` has had.
    pub fn warn_of_missing_columns(&self, table: &str) {
        for (name, seen) in self.unseen_columns() {
            if !seen.swap(true, Relaxed) {
                warn_of_missing_column(table, name);
            }
        }
    }
}

pub fn warn_of_missing_column(table: &str, column: &str) {
    tracing::warn!("no record of {table} has `{column}`, so that column is NULL; check its spelling");
}
