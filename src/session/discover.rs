//! The columns of an input that declares none.

use std::io::Read;

use datafusion::arrow::datatypes::{DataType, Field};
use tokio::runtime::Handle;

use super::feed_columns::is_live_feed;
use super::resolve::Resolver;
use crate::catalog::{OnBadRow, TableOptions, partition_value, partitions_in};
use crate::format::parquet::{ParquetFile, column_type, merge_fields};
use crate::format::{Inference, Inferred, Kind, Remark, kind_by_content};
use crate::plan::postgres_type;
use crate::source::{FileEntry, Location, START_BYTES, sqlite_columns};
use crate::types::{UTC, timestamp};
use crate::{Error, Mode, Result};

/// How much text the columns are judged by, and over at most how many files that is spread.
const SAMPLE_BYTES: usize = 2 << 20;
const SAMPLE_FILES: usize = 32;

fn text_column(name: impl Into<String>) -> Field {
    Field::new(name, DataType::Utf8View, true)
}

impl Resolver<'_> {
    /// The stored columns of the table `name`, and those that partition directories add. What is learnt of the format goes into `options`.
    pub fn discover(&self, name: &str, options: &mut TableOptions) -> Result<(Vec<Field>, Vec<Field>)> {
        options.check_readable()?;
        let shared = &self.session.shared;
        let stored = match (&options.location, options.format.kind) {
            (Location::Sqlite { path, table }, _) => sqlite_columns(path, table, &self.zone())?,
            (Location::Postgres(database), _) => {
                let columns = database.stored_columns()?;
                for (name, kind) in columns.iter().filter(|(_, kind)| has_own_order(kind)) {
                    options.remarks.push((name.to_lowercase(), Remark::OwnOrder(kind.clone())));
                }
                columns.iter().map(|(name, kind)| Field::new(name, postgres_type(kind, &self.zone()).0, true)).collect()
            }
            (_, Kind::Text) => vec![text_column("value")],
            // In batch mode a feed is copied to files first, and those are judged.
            _ if is_live_feed(options) && (shared.options.mode != Mode::Batch || shared.options.check_only) => {
                self.feed_columns(name, options)?
            }
            (location, _) => {
                let (root, files) =
                    (location.clone(), Handle::current().block_on(shared.inputs.files(options, false))?);
                recognise(options, &files);
                let stored = if options.format.kind == Kind::Parquet {
                    self.parquet_columns(&files, options.is_stream)?
                } else {
                    self.infer(options, &files)?
                };
                if stored.is_empty() {
                    return Err(Error::new(format!("{root} has no rows to tell its columns by"))
                        .with_help("declare its columns, or check its format"));
                }
                let partitions = partition_columns(&root, &files).into_iter();
                let partitions = partitions
                    .filter(|it| stored.iter().all(|field| !field.name().eq_ignore_ascii_case(it.name())))
                    .collect();
                return Ok((stored, partitions));
            }
        };
        Ok((stored, Vec::new()))
    }

    /// The columns of all the files, so that one which was added later is not lost.
    fn parquet_columns(&self, files: &[FileEntry], is_stream: bool) -> Result<Vec<Field>> {
        let zone = self.zone();
        let mut merged = datafusion::arrow::datatypes::Fields::empty();
        for entry in files {
            let file = entry
                .open_in_parts()
                .and_then(|file| Ok(ParquetFile::open(file, &|file: &_, ranges: &_| entry.fetch(file, ranges))?))
                .map_err(|error| entry.unreadable(error))?;
            merged = merge_fields(&merged, file.schema().fields(), &zone)?;
        }
        let mut names = std::collections::HashSet::new();
        // Names that differ only in case are one column here, and reading that one is an error.
        let distinct = merged.iter().filter(|field| names.insert(field.name().to_lowercase()));
        let column = |field: &std::sync::Arc<Field>| match field.data_type() {
            // A watermark needs instants.
            DataType::Timestamp(..) if is_stream => Field::new(field.name(), timestamp(&zone), true),
            stored => Field::new(field.name(), column_type(stored, &zone), true),
        };
        Ok(distinct.map(column).collect())
    }

    /// Lets the content of the first file name the format, where nothing else has.
    pub fn recognise(&self, options: &mut TableOptions) {
        if options.is_format_open && options.location.has_files() {
            let files = Handle::current().block_on(self.session.shared.inputs.files(options, true));
            recognise(options, &files.unwrap_or_default());
        }
    }

    fn infer(&self, options: &mut TableOptions, files: &[FileEntry]) -> Result<Vec<Field>> {
        let mut inference = Inference::new(options.format.clone());
        let in_full = self.session.shared.inputs.needs_full_inference(&options.location);
        let sampled = files.iter().step_by(if in_full { 1 } else { files.len().div_ceil(SAMPLE_FILES).max(1) });
        let share = if in_full { usize::MAX } else { SAMPLE_BYTES / sampled.len().max(1) };
        let mut is_whole = sampled.len() == files.len();
        for entry in sampled {
            let text = entry.text(options.coding()).map_err(|error| entry.unreadable(error))?;
            is_whole &= inference.read(&entry.name, text, share)?;
        }
        let Inferred { fields, format, remarks } =
            inference.finish(&self.zone(), options.on_bad_row == OnBadRow::Reject);
        (options.format, options.remarks, options.is_sampled) = (format, remarks, !in_full && !is_whole);
        Ok(fields)
    }
}

/// Whether PostgreSQL's type `name` is read as text that has another order than its values, as an enum or `inet` is.
fn has_own_order(name: &str) -> bool {
    const LIKE_TEXT: &str = "text character bpchar citext name \"char\" uuid bytea bit macaddr macaddr8 json jsonb xml";
    let base = name.split(['(', ' ']).next().unwrap_or_default();
    let is_time_of_day = base == "time" && name.ends_with("without time zone");
    postgres_type(name, &UTC.into()).0.is_string() && !is_time_of_day && !LIKE_TEXT.split(' ').any(|it| it == base)
}

fn recognise(options: &mut TableOptions, files: &[FileEntry]) {
    let mut start = Vec::new();
    if let Some(first) = files.first().filter(|_| std::mem::take(&mut options.is_format_open)) {
        let _ = first.text(options.coding()).and_then(|text| text.take(START_BYTES as u64).read_to_end(&mut start));
    }
    kind_by_content(&start).into_iter().for_each(|kind| options.set_kind(kind));
}

/// Whether `text` is a number that a double gives back digit for digit, as `2.5` is and the version `1.10` is not.
fn is_exact_double(text: &str) -> bool {
    let Ok(number) = text.parse::<f64>() else { return false };
    let is_kept = number.to_string() == text || format!("{number:.1}") == text;
    is_kept && number.is_finite() && text.len() <= weir_decode::EXACT_DIGITS
}

/// The columns that the `name=value` directories below `root` give every file.
fn partition_columns(root: &Location, files: &[FileEntry]) -> Vec<Field> {
    let (root, Some(first)) = (root.to_string(), files.first()) else { return Vec::new() };
    let fixed = root.split(['*', '?']).next().unwrap_or_default();
    let below =
        first.name.strip_prefix(fixed.rsplit_once('/').filter(|_| fixed.len() < root.len()).map_or(fixed, |it| it.0));
    let column = |(name, _): (String, _)| {
        let values: Vec<_> =
            files.iter().map(|file| partition_value(&file.name, &name.to_lowercase())).collect::<Option<_>>()?;
        let all = |fits: fn(&String) -> bool| values.iter().flatten().all(fits);
        Some(Field::new(
            name,
            match () {
                () if all(|value| value.parse::<i64>().is_ok_and(|number| number.to_string() == *value)) => {
                    DataType::Int64
                }
                () if all(|value| is_exact_double(value)) => DataType::Float64,
                () if all(|value| value.len() == 10 && weir_decode::parse_date(value.as_bytes(), None).is_some()) => {
                    DataType::Date32
                }
                () => DataType::Utf8View,
            },
            true,
        ))
    };
    partitions_in(below.unwrap_or_default()).filter_map(column).collect()
}
