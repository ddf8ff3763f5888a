//! The trait that every format implements, and the one that its files are written through.

use std::fs::File;
use std::{fmt, io};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use weir_decode::Syntax;

use super::FormatOptions;
use super::binary::BinaryFormat;
use super::lines::LineFormat;
use crate::disk::BackgroundSyncFile;

/// A way to store rows as bytes.
///
/// # Invariants
///
/// - A format has no state, and does no I/O but on the files and readers that it is handed.
/// - What it writes under some options, it reads back as the same rows under those options. A value for which that
///   would not hold is an error when it is written.
/// - No input makes it panic. Each record becomes a row, a bad record or a counted omission, or else the read fails.
/// - Its methods are called once for a table, a file or a chunk. Loops over rows belong inside them.
pub trait Format: Send + Sync {
    /// What the option `format` calls it, in lower case. Warehouses store this, so it must never change.
    fn name(&self) -> &'static str;

    /// The name of the format that this one is, if it differs only in its defaults, as TSV does from CSV.
    /// Checkpoints store this, so it must never change.
    fn canonical_name(&self) -> &'static str {
        self.name()
    }

    /// The file extensions that stand for it, in lower case and with no dot.
    fn extensions(&self) -> &'static [&'static str];

    /// The extension of the files that are written with these options. Checkpoints store this too.
    fn written_extension(&self, _options: &FormatOptions) -> &'static str {
        self.extensions().first().copied().unwrap_or("txt")
    }

    /// Whether the start of an input shows that it is in this format. It is asked only where neither an option nor an
    /// extension names a format, and must not claim what may be CSV, or what another format claims.
    fn recognises(&self, _start: &[u8]) -> bool {
        false
    }

    /// The options that it takes, of those that only some formats take.
    fn options(&self) -> &'static [&'static str] {
        &[]
    }

    /// How its text is cut into records and cells, where no option says otherwise.
    fn default_syntax(&self) -> Syntax {
        Syntax::LINES
    }

    /// Whether the data always names its columns. They then match a table's by name, and one that is missing is NULL.
    fn names_columns(&self) -> bool;

    /// How it is read.
    fn family(&self) -> Family;

    /// Starts to write rows to `file`, at its current position.
    fn writer(&self, file: BackgroundSyncFile, spec: &WriteSpec) -> io::Result<Box<dyn FileWriter>>;
}

/// A format of the [registry](super::registry).
pub type FormatRef = &'static dyn Format;

impl PartialEq for dyn Format {
    fn eq(&self, other: &Self) -> bool {
        self.canonical_name() == other.canonical_name()
    }
}

impl fmt::Debug for dyn Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How a format is read, which also decides what connectors can do with its files.
#[derive(Clone, Copy)]
pub enum Family {
    /// Text with a record to a line. Sockets and topics can carry it, and its files can be tailed and appended to.
    Lines(&'static LineFormat),
    /// Files that hold their own schema and compression. One can be read only when it is complete, and cannot grow.
    Binary(&'static dyn BinaryFormat),
    /// A single file for people, which is written whole and never read.
    Document {
        /// What to tell a user who tries to read one.
        read_help: &'static str,
    },
}

impl Family {
    /// The reader of a binary format's files. `None` in the other families.
    pub fn binary(self) -> Option<&'static dyn BinaryFormat> {
        match self {
            Self::Binary(format) => Some(format),
            Self::Lines(_) | Self::Document { .. } => None,
        }
    }

    pub fn is_document(self) -> bool {
        matches!(self, Self::Document { .. })
    }
}

/// What a file is to be written with.
pub struct WriteSpec<'a> {
    pub options: &'a FormatOptions,
    pub schema: &'a SchemaRef,
    /// The table's location, after which a document is titled.
    pub location: &'a str,
    /// Whether the file is empty so far. Only a file of lines may be otherwise.
    pub is_new: bool,
}

/// Writes batches to one file, in order. Its methods block. After an error the file is to be discarded.
pub trait FileWriter: Send {
    /// Adds the rows of `batch`, which has the schema of the [`WriteSpec`]. They may stay in memory for now.
    fn write(&mut self, batch: &RecordBatch) -> io::Result<()>;

    /// About how much memory [`Self::flush`] would free.
    fn buffered_bytes(&self) -> usize {
        0
    }

    /// Moves the buffered rows to the file. That need not leave the file readable.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Completes the file and gives it back, positioned at its end. The caller syncs it.
    fn finish(self: Box<Self>) -> io::Result<File>;
}
