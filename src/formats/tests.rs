//! The invariants of [`Format`](super::Format), checked for every format of the registry.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Seek};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray};
use datafusion::arrow::compute::concat_batches;
use weir_decode::Decoded;

use super::registry::{self, FORMATS};
use super::{Compression, Decoder, Family, FormatOptions, FormatRef, Part, START_BYTES, WrittenOptions};
use crate::disk::BackgroundSyncFile;

/// Enough for several pieces in every format.
const ROWS: i64 = 140_000;

fn default_options(format: FormatRef) -> FormatOptions {
    FormatOptions::parse(format, &WrittenOptions(&[]), false).unwrap()
}

/// Text and numbers with some NULLs, as far as the format has room for them.
fn sample(options: &FormatOptions, rows: i64) -> RecordBatch {
    let text = (0..rows).map(|row| Some(format!("say \"é\", {row}")));
    let numbers = (0..rows).map(|row| (row % 7 != 3).then_some(row - 5));
    let mut columns: Vec<(&str, ArrayRef, bool)> = vec![("value", Arc::new(text.collect::<StringViewArray>()), true)];
    if options.only_column().is_none() {
        columns.push(("n", Arc::new(numbers.collect::<Int64Array>()), true));
    }
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

fn write(options: &FormatOptions, rows: &RecordBatch) -> File {
    let file = BackgroundSyncFile::new(tempfile::tempfile().unwrap(), false);
    let mut writer = options.writer(file, rows.schema_ref(), "sample", true).unwrap();
    let half = rows.num_rows() / 2;
    writer.write(&rows.slice(0, half)).unwrap();
    writer.write(&rows.slice(half, rows.num_rows() - half)).unwrap();
    let mut file = writer.finish().unwrap();
    assert_eq!(file.stream_position().unwrap(), file.metadata().unwrap().len(), "{:?}", options.kind);
    file.rewind().unwrap();
    file
}

/// What a decoder makes of `file`, which has the columns of `like`. `None` if the format is written only.
fn read(options: &FormatOptions, file: File, like: &RecordBatch) -> Option<Vec<Decoded>> {
    let fields = like.schema_ref().fields();
    let columns: Vec<_> = (0..fields.len()).collect();
    let decoder = Decoder::new(options, fields, &columns, false, None);
    match options.kind.family() {
        Family::Lines(_) => {
            let name = format!("sample.{}", options.written_extension());
            let mut text = Vec::new();
            options.coding().open(file, &name).unwrap().read_to_end(&mut text).unwrap();
            let middle = text.len() / 2;
            let first = decoder.decode(&text[..middle], None, Part::start(&name)).unwrap();
            let last = Part { is_last: true, ..Part::start(&name) };
            let second = decoder.decode(&text[first.decoded.consumed..], first.layout.as_ref(), last).unwrap();
            Some(vec![first.decoded, second.decoded])
        }
        Family::Binary(binary) => {
            assert!(binary.is_format_of(&file).unwrap());
            let names: Vec<_> = fields.iter().map(|field| field.name().clone()).collect();
            let pieces = binary.pieces(&file, &names).unwrap();
            Some(pieces.iter().map(|piece| decoder.adapt(&(piece.read)().unwrap()).unwrap()).collect())
        }
        Family::Document { .. } => None,
    }
}

#[test]
fn each_name_and_extension_leads_to_one_format() {
    let mut extensions = HashSet::new();
    for format in FORMATS {
        assert_eq!(registry::by_name(&format.name().to_uppercase()).unwrap().name(), format.name());
        assert_eq!(registry::by_name(format.canonical_name()), Some(*format));
        for extension in format.extensions() {
            assert!(extensions.insert(extension), "two formats have .{extension}");
            assert_eq!(registry::by_path(&format!("a.{extension}.gz")).unwrap().name(), format.name());
        }
    }
}

#[test]
fn every_format_reads_back_what_it_writes() {
    for &format in FORMATS.iter().filter(|format| !format.family().is_document()) {
        for (compression, rows) in [(Compression::None, ROWS), (Compression::Zstd, 100)] {
            let options = FormatOptions { compression, ..default_options(format) };
            let rows = sample(&options, rows);
            let mut batches = Vec::new();
            for decoded in read(&options, write(&options, &rows), &rows).unwrap() {
                assert_eq!(decoded.bad, [], "{format:?}");
                batches.push(RecordBatch::try_new(rows.schema(), decoded.columns).unwrap());
            }
            assert!(concat_batches(rows.schema_ref(), &batches).unwrap() == rows, "{format:?} with {compression:?}");
        }
    }
}

#[test]
fn no_format_claims_the_files_of_another() {
    for &format in FORMATS {
        let options = default_options(format);
        let mut start = Vec::new();
        write(&options, &sample(&options, 10)).take(START_BYTES as u64).read_to_end(&mut start).unwrap();
        for &other in FORMATS.iter().filter(|other| other.recognises(&start)) {
            assert_eq!(other, format);
        }
        if let Some(binary) = options.binary() {
            let (signature, _) = binary.signature();
            assert!(start.starts_with(signature), "{format:?}");
        }
    }
}

#[test]
fn a_binary_file_that_is_cut_off_gives_no_pieces() {
    for &format in FORMATS {
        let options = default_options(format);
        let Some(binary) = options.binary() else { continue };
        let file = write(&options, &sample(&options, 10));
        file.set_len(file.metadata().unwrap().len() - 1).unwrap();
        assert!(binary.pieces(&file, &["value".to_owned()]).is_err(), "{format:?}");
    }
}
