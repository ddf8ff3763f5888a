//! The columns of an input that declares none.

use std::io::Read;

use datafusion::arrow::datatypes::{DataType, Field};
use tokio::runtime::Handle;

use super::feed_columns::is_live_feed;
use super::resolve::Resolver;
use crate::catalog::{OnBadRow, TableOptions};
use crate::connectors::file::partition::{partition_value, partitions_in};
use crate::connectors::source::FileEntry;
use crate::connectors::{Location, OWN_ORDER_KEY};
use crate::formats::binary::{BinaryFormat, column_type, merge_fields};
use crate::formats::{Inference, InferredSchema, Remark, START_BYTES, registry};
use crate::types::timestamp;
use crate::{Error, Mode, Result};

/// How much text the columns are judged by, and over at most how many files that is spread.
const SAMPLE_BYTES: usize = 2 << 20;
const SAMPLE_FILES: usize = 32;

fn text_column(name: impl Into<String>) -> Field {
    Field::new(name, DataType::Utf8View, true)
}

impl Resolver<'_> {
    /// The stored columns of the table `name`, and those that partition directories add. What is learnt of the format
    /// goes into `options`.
    pub fn discover(&self, name: &str, options: &mut TableOptions) -> Result<(Vec<Field>, Vec<Field>)> {
        options.check_readable()?;
        let settings = self.session.options();
        // In batch mode a feed is copied to files first, and those are judged.
        let reads_first_rows = is_live_feed(options) && (settings.mode != Mode::Batch || settings.check_only);
        let stored = if options.location.capabilities().payload.is_rows() {
            self.own_columns(options)?
        } else if let Some(column) = options.format.only_column() {
            vec![text_column(column)]
        } else if reads_first_rows {
            self.feed_columns(name, options)?
        } else {
            return self.file_columns(options);
        };
        Ok((stored, Vec::new()))
    }

    /// The columns of a table that knows its own, as that of a database does.
    fn own_columns(&self, options: &mut TableOptions) -> Result<Vec<Field>> {
        let fields = options.location.columns(&self.zone())?;
        for field in &fields {
            if let Some(own_type) = field.metadata().get(OWN_ORDER_KEY) {
                options.inferred.remarks.push((field.name().to_lowercase(), Remark::OwnOrder(own_type.clone())));
            }
        }
        Ok(fields)
    }

    /// The stored columns of a table's files, and those that their partition directories add.
    fn file_columns(&self, options: &mut TableOptions) -> Result<(Vec<Field>, Vec<Field>)> {
        let files = Handle::current().block_on(self.session.context.inputs.files(options, false))?;
        recognise(options, &files);
        let stored = match options.format.binary() {
            Some(binary) => self.binary_columns(binary, &files, options.is_stream)?,
            None => self.infer(options, &files)?,
        };
        if stored.is_empty() {
            return Err(Error::new(format!("{} has no rows to tell its columns by", options.location))
                .with_help("declare its columns, or check its format"));
        }
        let mut partitions = partition_columns(&options.location, &files);
        partitions.retain(|it| stored.iter().all(|field| !field.name().eq_ignore_ascii_case(it.name())));
        Ok((stored, partitions))
    }

    /// The columns of all the files, so that one which was added later is not lost.
    fn binary_columns(&self, format: &dyn BinaryFormat, files: &[FileEntry], is_stream: bool) -> Result<Vec<Field>> {
        let zone = self.zone();
        let mut merged = datafusion::arrow::datatypes::Fields::empty();
        for entry in files {
            let schema = format.schema(entry).map_err(|error| entry.unreadable(error))?;
            merged = merge_fields(&merged, schema.fields(), &zone)?;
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
            let files = Handle::current().block_on(self.session.context.inputs.files(options, true));
            recognise(options, &files.unwrap_or_default());
        }
    }

    fn infer(&self, options: &mut TableOptions, files: &[FileEntry]) -> Result<Vec<Field>> {
        let mut inference = Inference::new(options.format.clone());
        let in_full = self.session.context.inputs.needs_full_inference(&options.location);
        let sampled = files.iter().step_by(if in_full { 1 } else { files.len().div_ceil(SAMPLE_FILES).max(1) });
        let share = if in_full { usize::MAX } else { SAMPLE_BYTES / sampled.len().max(1) };
        let mut is_whole = sampled.len() == files.len();
        for entry in sampled {
            let text = entry.text(options.format.coding()).map_err(|error| entry.unreadable(error))?;
            is_whole &= inference.read(&entry.name, text, share)?;
        }
        let InferredSchema { fields, format, remarks } =
            inference.finish(&self.zone(), options.on_bad_row == OnBadRow::Reject);
        options.format = format;
        options.inferred.remarks = remarks;
        options.inferred.is_sampled = !in_full && !is_whole;
        Ok(fields)
    }
}

fn recognise(options: &mut TableOptions, files: &[FileEntry]) {
    let Some(first) = files.first() else { return };
    if !std::mem::take(&mut options.is_format_open) {
        return;
    }
    let mut start = Vec::new();
    // A file that cannot be read is reported by the scan.
    let _ = first.text(options.format.coding()).and_then(|text| text.take(START_BYTES as u64).read_to_end(&mut start));
    if let Some(kind) = registry::by_content(&start) {
        options.format.set_kind(kind);
    }
}

/// Whether `text` is a number that a double gives back digit for digit, as `2.5` is and the version `1.10` is not.
fn is_exact_double(text: &str) -> bool {
    let Ok(number) = text.parse::<f64>() else { return false };
    let is_kept = number.to_string() == text || format!("{number:.1}") == text;
    is_kept && number.is_finite() && text.len() <= weir_decode::EXACT_DIGITS
}

/// The columns that the `name=value` directories below `root` give every file.
fn partition_columns(root: &Location, files: &[FileEntry]) -> Vec<Field> {
    let Some(first) = files.first() else { return Vec::new() };
    let root = root.to_string();
    let fixed = match root.split_once(['*', '?']) {
        Some((before, _)) => before.rsplit_once('/').map_or(before, |(directory, _)| directory),
        None => root.as_str(),
    };
    let below = first.name.strip_prefix(fixed);
    let column = |(name, _): (String, _)| {
        let values: Vec<_> =
            files.iter().map(|file| partition_value(&file.name, &name.to_lowercase())).collect::<Option<_>>()?;
        let all = |fits: fn(&String) -> bool| values.iter().flatten().all(fits);
        let data_type = if all(|value| value.parse::<i64>().is_ok_and(|number| number.to_string() == *value)) {
            DataType::Int64
        } else if all(|value| is_exact_double(value)) {
            DataType::Float64
        } else if all(|value| value.len() == 10 && weir_decode::parse_date(value.as_bytes(), None).is_some()) {
            DataType::Date32
        } else {
            DataType::Utf8View
        };
        Some(Field::new(name, data_type, true))
    };
    partitions_in(below.unwrap_or_default()).filter_map(column).collect()
}
