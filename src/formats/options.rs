//! A format with the options that one table or stream gives it.

use std::io;
use std::sync::Arc;

use datafusion::arrow::datatypes::{FieldRef, SchemaRef};
use weir_decode::{Blanks, Dialect, Notation, Syntax, Width};

use super::binary::BinaryFormat;
use super::lines::LineFormat;
use super::{Coding, Compression, Family, FileWriter, FormatRef, WriteSpec, text};
use crate::disk::BackgroundSyncFile;

/// How the bytes of a table or stream are laid out: as its options say, and as inference has found.
#[derive(Clone, Debug, PartialEq)]
pub struct FormatOptions {
    pub kind: FormatRef,
    /// The encoding of the inputs, where that is not UTF-8 and no byte-order mark says so.
    pub encoding: Option<&'static encoding_rs::Encoding>,
    /// How the files that are written are compressed. Those that are read say so by their names.
    pub compression: Compression,
    pub syntax: Syntax,
    /// Whether each input may have another delimiter than that of `syntax`.
    pub detects_delimiter: bool,
    /// Whether each input starts with a header. With `None`, its first rows decide.
    pub header: Option<bool>,
    /// Whether each record is a message of a topic. A record is then a header only if it has the columns' own names.
    pub is_of_messages: bool,
    /// Whether a column that a header lacks is NULL, and no error.
    pub has_optional_columns: bool,
    /// Whether a last row that looks like totals is left out. With `None`, the rows are added up to tell.
    pub totals: Option<bool>,
    pub width: Width,
    pub notation: Notation,
    /// In Hive's text, the byte between the items of a collection, and the byte between a map's key and its value.
    pub separators: [u8; 2],
    /// The stored columns that were inferred to be text because the sample had no value for them.
    pub blank_columns: Vec<usize>,
    /// How many lines at the start of each input are left out unread.
    pub skip: usize,
    /// The byte that ends a record, if that is no line end. The decoder sees it and the line feed swapped.
    pub record_delimiter: Option<u8>,
    /// Whether a program wrote the input just as the table says, so that it has no titles, padding or totals.
    pub is_exact: bool,
    pub is_stream: bool,
    /// Whether an input may turn out to be JSON, since nothing has named its format.
    pub detects_json: bool,
    /// Whether columns that are not declared get the types of their values. If not, they are all text.
    pub infers_types: bool,
    /// The columns whose JSON keys have other names, each with that key.
    pub json_keys: Vec<(String, String)>,
    /// For a table in another engine's dialect, how to read the files that weir wrote into it in its own.
    pub own_dialect: Option<Box<FormatOptions>>,
}

impl FormatOptions {
    /// The name of the format, as checkpoints store it.
    pub fn name(&self) -> &'static str {
        self.kind.canonical_name()
    }

    /// Switches to the format that the content of an input has shown.
    pub fn set_kind(&mut self, kind: FormatRef) {
        self.kind = kind;
        self.syntax = kind.default_syntax();
        self.header = Some(false);
    }

    /// The reader of the table's files, if the format is a binary one.
    pub fn binary(&self) -> Option<&'static dyn BinaryFormat> {
        self.kind.family().binary()
    }

    pub fn is_binary(&self) -> bool {
        self.binary().is_some()
    }

    /// Whether a record is cells between delimiters.
    pub fn is_delimited(&self) -> bool {
        self.kind.options().contains(&"delimiter")
    }

    pub fn is_document(&self) -> bool {
        self.kind.family().is_document()
    }

    /// How bytes are read as lines. A pipe or a socket gives bytes in any format, and those of a format that has no
    /// lines are read as plain text, so that the bad record says what they are.
    pub(super) fn lines(&self) -> &'static LineFormat {
        match self.kind.family() {
            Family::Lines(lines) => lines,
            Family::Binary(_) | Family::Document { .. } => &text::LINES,
        }
    }

    /// The name of the one column, in a format that cannot have more.
    pub fn only_column(&self) -> Option<&'static str> {
        match self.kind.family() {
            Family::Lines(lines) => lines.only_column,
            Family::Binary(_) | Family::Document { .. } => None,
        }
    }

    /// Whether the files that are written start with the names of the columns.
    pub fn writes_header(&self) -> bool {
        self.header.unwrap_or(self.lines().writes_header)
    }

    /// Whether some text cannot be written, because nothing would set it apart from a delimiter or a line end.
    pub fn has_unquoted_cells(&self) -> bool {
        match self.kind.family() {
            Family::Lines(_) => !self.kind.names_columns() && (!self.syntax.quoted || self.record_delimiter.is_some()),
            Family::Binary(_) | Family::Document { .. } => false,
        }
    }

    /// How stored bytes become lines of UTF-8.
    pub fn coding(&self) -> Coding {
        Coding { encoding: self.encoding, reframer: self.lines().reframer, record_delimiter: self.record_delimiter }
    }

    /// Puts a space in place of each line break in `record` that is mere whitespace.
    pub fn flatten_record(&self, record: &mut [u8]) {
        let coding = if self.detects_json { Coding::by_content(record) } else { Coding::default() };
        if let Some(reframer) = self.lines().reframer.or(coding.reframer) {
            reframer.flatten(record);
        }
    }

    /// All that follows the first dot in the name of a file that is written into a directory.
    pub fn written_extension(&self) -> String {
        // A binary format compresses inside the file.
        let compression = if self.is_binary() { "" } else { self.compression.extension() };
        format!("{}{}{compression}", self.dialect_mark(), self.kind.written_extension(self))
    }

    /// Starts to write rows to `file`. See [`WriteSpec`] for the arguments.
    pub fn writer(
        &self,
        file: BackgroundSyncFile,
        schema: &SchemaRef,
        location: &str,
        is_new: bool,
    ) -> io::Result<Box<dyn FileWriter>> {
        self.kind.writer(file, &WriteSpec { options: self, schema, location, is_new })
    }

    /// Whether an input may be as people save them, with titles, units or totals.
    pub(super) fn may_guess(&self) -> bool {
        self.syntax.quoted && !self.is_exact
    }

    /// Which blank records are rows, unless an input shows otherwise.
    pub(super) fn blanks(&self) -> Blanks {
        match self.notation.dialect {
            Dialect::Weir | Dialect::Spark => Blanks::WithCells,
            Dialect::Hive | Dialect::OpenCsv | Dialect::SparkText => Blanks::All,
        }
    }

    /// The key that holds the column `name` in JSON.
    pub(super) fn json_key<'a>(&'a self, name: &'a str) -> &'a str {
        let mapping = self.json_keys.iter().find(|(column, _)| column.eq_ignore_ascii_case(name));
        mapping.map_or(name, |(_, key)| key.as_str())
    }

    /// `field` under the name of its JSON key, in lower case.
    pub(super) fn json_field(&self, field: &FieldRef) -> FieldRef {
        let key = self.json_key(field.name()).to_lowercase();
        Arc::new(field.as_ref().clone().with_name(key))
    }
}
