//! How a table's inputs are read.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;

use crate::catalog::TableOptions;
use crate::connectors::Location;
use crate::connectors::sink;
use crate::connectors::source::{Chunk, Coding, FileEntry, Reading};
use crate::formats::parquet::{ParquetFile, Piece};
use crate::formats::{Kind, Texts};

/// How to read the `columns` of a table with these `options`.
pub fn reading(options: &TableOptions, columns: Vec<String>, follow: bool) -> Reading {
    let (syntax, wanted) = (options.format.syntax, Arc::new(columns));
    let pieces = move |entry: &FileEntry| {
        let (file, fetch) = (entry.open_in_parts()?, |file: &_, ranges: &_| entry.fetch(file, ranges));
        let file = ParquetFile::open(file, &fetch).map_err(io::Error::other)?;
        file.fetch_columns(&wanted, &fetch)?;
        let chunk = |piece: Piece| {
            let (file, wanted) = (file.clone(), wanted.clone());
            Chunk::Rows(Arc::new(move || file.read(piece, &wanted).map_err(io::Error::other)), piece.bytes.max(1))
        };
        Ok(file.pieces().into_iter().map(chunk).collect())
    };
    Reading {
        follow,
        is_once: !follow,
        from_end: options.from_end,
        cut: Arc::new(move |bytes| syntax.likely_record_end(bytes)),
        syntax,
        coding: options.coding(),
        pieces: (options.format.kind == Kind::Parquet).then(|| Arc::new(pieces) as _),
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

impl Texts for TableTexts {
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
