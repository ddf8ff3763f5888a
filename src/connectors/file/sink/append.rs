//! `INSERT INTO` a table that is one file: whether rows can be added to what the file holds.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use weir_decode::{ColumnLocale, Layout, Locale};

use super::layout::FileLayout;
use super::schema::{self, conflict_with_file};
use crate::connectors::sink::write_failure;
use crate::connectors::source::FileEntry;
use crate::formats::Decoder;
use crate::formats::{Coding, Compression};
use crate::{Error, Result};

/// How much of a file's start, and of its end, is looked at.
const START_BYTES: u64 = 1 << 20;
const END_BYTES: u64 = 64 << 10;

/// Copies the file at `path` into `staged`, so that rows of this `layout` can follow. Returns the file's size.
pub fn copy_for_appending(path: &Path, layout: &FileLayout, staged: &mut File) -> Result<u64> {
    let failed = |error| write_failure(path.display(), error);
    let end = end_of_text(path, layout).map_err(failed)?;
    check_appendable(path, layout, &end)?;
    let size = io::copy(&mut File::open(path).map_err(failed)?, staged).map_err(failed)?;
    if end.last().is_some_and(|&last| last != b'\n') {
        let line_end = layout.format.compression.compress(b"\n".to_vec()).map_err(failed)?;
        staged.write_all(&line_end).map_err(failed)?;
    }
    Ok(size)
}

/// Fails unless the file at `path`, whose text ends in `end`, would read back with the new rows.
fn check_appendable(path: &Path, layout: &FileLayout, end: &[u8]) -> Result<()> {
    let name = path.to_string_lossy();
    let failed = |error| write_failure(&name, error);
    let refusal = |cause: &str| {
        Err(Error::new(format!("rows cannot be added to {name}: {cause}")).with_help("make the location a directory"))
    };
    if let Some(binary) = layout.format.binary() {
        return refusal(&format!("a {} file cannot grow", binary.title()));
    }
    if layout.format.is_document() {
        return Err(Error::new(format!("rows cannot be added to {name}")).with_help("write INSERT OVERWRITE"));
    }
    let mut start = Vec::new();
    let text = File::open(path).and_then(|file| Coding::default().open(file, &name)).map_err(failed)?;
    text.take(START_BYTES).read_to_end(&mut start).map_err(failed)?;
    let mut byte_order_mark = [0; 2];
    File::open(path).and_then(|mut file| file.read(&mut byte_order_mark)).map_err(failed)?;

    let columns: Vec<_> = (0..layout.stored.len()).collect();
    let decoder = Decoder::new(&layout.format, &layout.stored, &columns, false, None);
    let found = decoder.layout_of(&start, &name)?;
    if !Coding::default().is_plain(&byte_order_mark) {
        return refusal("it is not UTF-8");
    }
    if !(Coding { encoding: None, ..layout.format.coding() }).is_plain(&start) {
        return refusal("it is not an object to a line");
    }
    let last_line = end.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    if decoder.is_totals_line(last_line) && !super::has_written(path) {
        return refusal("it ends in totals, which would then be taken for a row");
    }
    if let Some(found) = found {
        let usual = decoder.usual_layout();
        let has_decimal_commas =
            |layout: &Layout| layout.column_locales.contains(&ColumnLocale::Known(Locale::European));
        if found.syntax != usual.syntax || has_decimal_commas(&found) != has_decimal_commas(&usual) {
            return refusal("it has another `delimiter` or `decimal` than the table");
        }
        if found.width != usual.width || found.cells != usual.cells {
            return refusal("its header has other columns, or another order");
        }
    }
    let entry = FileEntry::new(path.to_owned(), &path.metadata().map_err(failed)?);
    match conflict_with_file(layout, &entry, false) {
        Some(cause) => Err(failed(schema::refusal(&name, &cause))),
        None => Ok(()),
    }
}

/// The last lines of the file at `path`.
fn end_of_text(path: &Path, layout: &FileLayout) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let mut end = Vec::new();
    if layout.format.compression == Compression::None || layout.format.is_binary() {
        file.seek(io::SeekFrom::Start(file.metadata()?.len().saturating_sub(END_BYTES)))?;
        file.read_to_end(&mut end)?;
        return Ok(end);
    }
    let mut text = Coding::default().open(file, &path.to_string_lossy())?;
    while text.by_ref().take(END_BYTES).read_to_end(&mut end)? > 0 {
        end.drain(..end.len().saturating_sub(END_BYTES as usize));
    }
    Ok(end)
}
