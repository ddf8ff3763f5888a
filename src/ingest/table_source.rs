//! How a table's inputs are read.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;

use crate::catalog::TableOptions;
use crate::connectors::Location;
use crate::connectors::file::sink;
use crate::connectors::source::{Chunk, FileEntry, ReadOptions};
use crate::formats::Coding;
use crate::formats::InputTexts;
use crate::formats::binary::BinaryFormat;

/// How to read the `columns` of a table with these `options`.
pub fn read_options(options: &TableOptions, columns: Vec<String>, follow: bool) -> ReadOptions {
    let syntax = options.format.syntax;
    let pieces_of = |binary: &'static dyn BinaryFormat| {
        move |entry: &FileEntry| -> io::Result<Vec<Chunk>> {
            let pieces = binary.pieces(entry, &columns)?;
            Ok(pieces.into_iter().map(|piece| Chunk::Rows(piece.read, piece.stored_bytes)).collect())
        }
    };
    ReadOptions {
        follow,
        is_once: !follow,
        from_end: options.from_end,
        wants_heads: false,
        find_record_end: Arc::new(move |bytes| syntax.likely_record_end(bytes)),
        coding: options.format.coding(),
        pieces: options.format.binary().map(|binary| Arc::new(pieces_of(binary)) as _),
    }
}

/// The files of a table, or for a stream those that its location has when it is asked.
#[derive(Debug)]
pub struct TableTexts {
    pub files: Option<Vec<FileEntry>>,
    pub location: Location,
    pub coding: Coding,
}

impl TableTexts {
    fn files(&self) -> Cow<'_, [FileEntry]> {
        match (&self.files, &self.location) {
            (Some(files), _) => files.into(),
            (_, location) if location.has_files() => location.present_files().unwrap_or_default().into(),
            _ => Cow::default(),
        }
    }
}

impl InputTexts for TableTexts {
    fn names(&self) -> Vec<Arc<str>> {
        self.files().iter().map(|file| file.name.clone()).collect()
    }

    fn is_own(&self, name: &str) -> bool {
        self.files().iter().any(|file| *file.name == *name && file.object.is_none() && sink::has_written(&file.path))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn io::Read>> {
        self.files().iter().find(|file| *file.name == *name).ok_or(io::ErrorKind::NotFound)?.text(self.coding)
    }
}
