//! The columns of a socket, pipe or topic that declares none.
//!
//! They are inferred from its first rows, as a file's are. Those rows cannot be read again, so the columns are inferred
//! once for a whole script, and kept beside its checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use parking_lot::Mutex;
use regex::Regex;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use tokio::runtime::Handle;
use weir_decode::{Locale, Width, count_lines, line_at};

use super::Access;
use super::resolve::Resolver;
use crate::catalog::{OnBadRow, TableOptions};
use crate::connectors::Location;
use crate::disk::{none_if_missing, replace_file};
use crate::formats::{Inference, InferredSchema, Remark, first_row_shape, registry};
use crate::ingest::Sample;
use crate::sql::parse_schema;
use crate::types::sql_name;
use crate::{Error, Mode, Result};

/// In a checkpoint's directory, the columns of each such stream, by its name.
const FILE: &str = "columns.json";

/// How many columns of text can be named where no rows are looked at.
const MAX_TEXT_COLUMNS: usize = 512;

/// Fewer rows than this do not show that a quantity never has a fraction.
const MIN_CONVINCING_ROWS: usize = 1000;

/// How many of the lines after a feed's first are asked whether that one is short.
const COMPARED_LINES: usize = 20;

/// What the first rows of a feed showed.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Columns {
    /// As the SQL type of a struct.
    fields: String,
    /// The name of the format, if its records name their columns.
    #[serde(default, alias = "is_json", deserialize_with = "stored_format")]
    format: Option<String>,
    delimiter: u8,
    escape: Option<u8>,
    header: Option<bool>,
    has_decimal_commas: bool,
    blank_columns: Vec<usize>,
    #[serde(skip)]
    remarks: Vec<(String, Remark)>,
}

/// Reads the name of a format, or the flag that 0.1.0 stored in its place.
fn stored_format<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(match Value::deserialize(deserializer)? {
        Value::String(name) => Some(name),
        Value::Bool(true) => Some("json".to_owned()),
        _ => None,
    })
}

/// What one script knows of its undeclared feeds.
#[derive(Debug, Default)]
pub struct FeedColumns(Mutex<Known>);

#[derive(Debug, Default)]
struct Known {
    /// The text of the script.
    script: String,
    by_stream: BTreeMap<String, Columns>,
    /// Where the columns that this run inferred are from.
    locations: BTreeMap<String, Location>,
    /// The streams that a checkpoint has read with no columns kept for them.
    read_as_text: BTreeSet<String>,
    warned: BTreeSet<String>,
}

impl FeedColumns {
    pub fn set_script(&self, script: String) {
        self.0.lock().script = script;
    }

    /// Takes on the columns that the checkpoint in `directory` read its `streams` with.
    pub fn restore(&self, directory: &Path, streams: impl Iterator<Item = String>) -> Result<()> {
        let path = directory.join(FILE);
        let read = || -> io::Result<BTreeMap<String, Columns>> {
            let bytes = none_if_missing(std::fs::read(&path))?;
            Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?.unwrap_or_default())
        };
        let mut saved = read().map_err(|error| Error::io(format_args!("read {}", path.display()), error))?;
        let mut known = self.0.lock();
        for stream in streams {
            match saved.remove(&stream) {
                Some(columns) => {
                    known.by_stream.insert(stream, columns);
                }
                None => {
                    known.read_as_text.insert(stream);
                }
            }
        }
        Ok(())
    }

    /// Keeps the columns in the `directory` of a checkpoint, before its first commit.
    pub fn save(&self, directory: &Path) -> Result<()> {
        let path = directory.join(FILE);
        let known = self.0.lock();
        let write = || -> io::Result<()> {
            if known.by_stream.is_empty() && !path.exists() {
                return Ok(());
            }
            replace_file(&path, &serde_json::to_vec_pretty(&known.by_stream)?)
        };
        write().map_err(|error| Error::io(format_args!("write {}", path.display()), error))
    }

    fn get(&self, stream: &str, location: &Location) -> Option<Columns> {
        let known = self.0.lock();
        let is_redefined = known.locations.get(stream).is_some_and(|it| it != location);
        if is_redefined { None } else { known.by_stream.get(stream).cloned() }
    }

    fn insert(&self, stream: &str, location: &Location, columns: Columns) {
        let mut known = self.0.lock();
        known.by_stream.insert(stream.to_owned(), columns);
        known.locations.insert(stream.to_owned(), location.clone());
    }

    /// Whether the state in the checkpoint is of text columns, which must then stay so. It warns of that once.
    fn was_read_as_text(&self, stream: &str) -> bool {
        let mut known = self.0.lock();
        let was_read_as_text = known.read_as_text.contains(stream);
        if was_read_as_text && known.warned.insert(stream.to_owned()) {
            tracing::warn!("the columns of `{stream}` stay text, and compare as text, as its checkpoint has them");
        }
        was_read_as_text
    }

    fn script_has(&self, pattern: &str) -> bool {
        Regex::new(pattern).is_ok_and(|pattern| pattern.is_match(&self.0.lock().script))
    }

    /// Whether the script adds up, compares or calculates with the column `name`.
    fn is_quantity(&self, name: &str) -> bool {
        let column = format!(r"(\w+\.)?\b{}\b", regex::escape(name));
        let aggregate = r"\b(sum|avg|mean|min|max|median|percentile\w*|std\w*|var\w*)\s*\(\s*";
        self.script_has(&format!(r"(?i){aggregate}{column}|{column}\s*[-+*/<>]|[-+*/<>]=?\s*{column}"))
    }
}

/// Whether `options` are of a stream that has no files, so that its columns must be told from its first rows.
pub fn is_live_feed(options: &TableOptions) -> bool {
    options.is_stream && !options.location.has_files()
}

impl Resolver<'_> {
    /// The columns of the feed `stream`. What is learnt of the format goes into `options`.
    pub fn feed_columns(&self, stream: &str, options: &mut TableOptions) -> Result<Vec<Field>> {
        let known = &self.session.script.feed_columns;
        if let Some(columns) = known.get(stream, &options.location) {
            return columns.apply(options, &self.zone());
        }
        let is_positional = known.script_has(r"(?i)\b_c\d+\b") || self.mentions.iter().any(|it| is_position(it));
        // To look at a feed is to take its rows, which neither a client nor a check does without need.
        let is_client = self.session.access != Access::Owner;
        let is_unseen = is_client || (self.session.context.options.check_only && is_positional);
        if !options.format.kind.names_columns() && (is_unseen || known.was_read_as_text(stream)) {
            return self.text_columns(options, self.mentions.contains("*") && !is_client);
        }
        if is_client || options.format.is_binary() {
            return Err(Error::new(format!("the columns of {} must be declared", options.location))
                .with_help("write CREATE STREAM s (name TYPE, …) WITH (…)"));
        }
        let columns = self.infer_columns(options, is_positional)?;
        known.insert(stream, &options.location, columns.clone());
        columns.apply(options, &self.zone())
    }

    /// Columns of text with no header: as many as the first row has if they are all wanted, and else any number.
    fn text_columns(&self, options: &mut TableOptions, are_all_wanted: bool) -> Result<Vec<Field>> {
        let mut width = MAX_TEXT_COLUMNS;
        if are_all_wanted {
            width = 1;
            if let Some((syntax, cells)) = first_row_shape(&self.sample(options, false)?.text, &options.format) {
                options.format.syntax = syntax;
                width = cells;
            }
        } else {
            options.format.width = Width::AtLeast;
        }
        options.format.header.get_or_insert(false);
        Ok((0..width).map(|index| Field::new(format!("_c{index}"), DataType::Utf8View, true)).collect())
    }

    fn sample(&self, options: &TableOptions, needs_more: bool) -> Result<Sample> {
        let context = &self.session.context;
        let follow = context.options.mode == Mode::Follow && !context.options.check_only;
        Handle::current().block_on(self.session.until_stopped(context.inputs.sample(options, follow, needs_more)))
    }

    /// With `is_positional`, the columns are named by their places even if there is a header.
    fn infer_columns(&self, options: &TableOptions, is_positional: bool) -> Result<Columns> {
        let mut sample = self.sample(options, false)?;
        let InferredSchema { mut fields, format, mut remarks } = loop {
            let inferred = self.infer_from(&sample.text, options)?;
            let is_only_header = inferred.format.header != Some(false)
                && inferred.format.blank_columns.len() == inferred.fields.len()
                && (!is_positional || options.format.header == Some(true));
            if sample.is_final || !(inferred.fields.is_empty() || is_only_header) {
                break inferred;
            }
            sample = self.sample(options, true)?;
        };
        if fields.is_empty() {
            return Err(Error::new(format!("{} has no rows to tell its columns by", options.location))
                .with_help("declare its columns, or check its format"));
        }
        let names_columns = format.kind.names_columns();
        let is_convincing = sample.is_whole || count_lines(&sample.text) >= MIN_CONVINCING_ROWS;
        for (index, field) in fields.iter_mut().enumerate() {
            if is_positional && !names_columns {
                let name = format!("_c{index}");
                for (remarked, _) in remarks.iter_mut().filter(|(it, _)| *it == field.name().to_lowercase()) {
                    remarked.clone_from(&name);
                }
                field.set_name(name);
            }
            let may_have_fractions = !is_convincing && self.session.script.feed_columns.is_quantity(field.name());
            if *field.data_type() == DataType::Int64 && may_have_fractions {
                field.set_data_type(DataType::Float64);
            }
        }
        Ok(Columns {
            fields: sql_name(&DataType::Struct(fields.into())),
            format: names_columns.then(|| format.kind.name().to_owned()),
            delimiter: format.syntax.delimiter,
            header: format.header,
            escape: format.syntax.escape,
            has_decimal_commas: format.notation.decimal == Some(Locale::European),
            blank_columns: format.blank_columns,
            remarks,
        })
    }

    /// A feed may be joined in the middle of a line, so the first line is left out if the others show more without it.
    fn infer_from(&self, text: &[u8], options: &TableOptions) -> Result<InferredSchema> {
        let rest = &text[line_at(text, 0).map_or(text.len(), |(_, next)| next)..];
        let mut options = options.clone();
        if options.is_format_open
            && let Some(kind) = registry::of_lines(text).or_else(|| registry::of_lines(rest))
        {
            options.format.set_kind(kind);
        }
        if options.format.is_of_messages {
            options.format.header.get_or_insert(false);
        }
        let infer = |text: &[u8]| {
            let mut inference = Inference::new(options.format.clone());
            inference.read(&options.location.to_string(), text, usize::MAX)?;
            Ok::<_, Error>(inference.finish(&self.zone(), options.on_bad_row == OnBadRow::Reject))
        };
        let width = |text: &[u8]| first_row_shape(text, &options.format).map_or(0, |(_, width)| width);
        let later_starts = std::iter::successors(Some(0), |&start| Some(line_at(rest, start)?.1));
        let later_widths: Vec<_> = later_starts.take(COMPARED_LINES).map(|start| width(&rest[start..])).collect();
        let first_width = width(text);
        let wider = later_widths.iter().filter(|&&width| width > first_width).count();
        let alike = later_widths.iter().filter(|&&width| width == first_width).count();
        let is_first_line_short = !options.format.kind.names_columns() && wider > alike;
        let of_all = infer(text);
        if !is_first_line_short && of_all.is_ok() {
            return of_all;
        }
        match (of_all, infer(rest)) {
            (Ok(of_all), Ok(of_rest)) if of_rest.fields.len() >= of_all.fields.len() => Ok(of_rest),
            (Err(_), Ok(of_rest)) if !of_rest.fields.is_empty() => Ok(of_rest),
            (of_all, _) => of_all,
        }
    }
}

impl Columns {
    /// Has `options` read the feed as its first rows were read, and gives its columns.
    fn apply(self, options: &mut TableOptions, zone: &Arc<str>) -> Result<Vec<Field>> {
        let damaged = || Error::in_data(format!("the {FILE} of the checkpoint is damaged"));
        if let Some(name) = &self.format {
            options.format.set_kind(registry::by_name(name).ok_or_else(damaged)?);
        }
        let format = &mut options.format;
        if format.detects_delimiter {
            format.syntax.delimiter = self.delimiter;
        }
        format.header = format.header.or(self.header);
        format.notation.is_guessed = true;
        if self.has_decimal_commas {
            format.notation.decimal.get_or_insert(Locale::European);
        }
        format.syntax.escape = self.escape;
        format.blank_columns = self.blank_columns;
        options.inferred.remarks = self.remarks;
        match parse_schema(&self.fields, zone)? {
            DataType::Struct(fields) => Ok(fields.iter().map(|field| field.as_ref().clone()).collect()),
            _ => Err(damaged()),
        }
    }
}

/// Whether `name` is one of `_c0`, `_c1`, ….
fn is_position(name: &str) -> bool {
    name.strip_prefix("_c").is_some_and(|number| number.parse::<usize>().is_ok())
}
