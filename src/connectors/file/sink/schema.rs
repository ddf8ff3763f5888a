//! Whether a table's rows can join the files that its location has, so that all of them read back as one table.
//!
//! JSON and Parquet name the columns in each file, so those may come and go. Delimited text must keep its columns.
//! In every format a type may only widen, and the partitions stay as they are.

use std::io::{self, Read};

use datafusion::arrow::datatypes::{DataType, Fields};
use serde::{Deserialize, Serialize};
use weir_decode::{Locale, Width};

use super::directory::{TableFile, key};
use super::layout::FileLayout;
use crate::Error;
use crate::connectors::file::partition::partitions_in;
use crate::connectors::source::FileEntry;
use crate::formats::binary::{BinaryFormat, column_type};
use crate::formats::{Decoder, Part, TextWriter, is_own_part, registry};
use crate::types::{UTC, sql_name};

/// How much of a text file is tried.
const SAMPLE_BYTES: u64 = 256 << 10;

/// What a job's files are written with, as its checkpoint keeps it. Columns are a name and a type in SQL.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileSchema {
    columns: Vec<(String, String)>,
    partitions: Vec<(String, String)>,
    /// The options that the files must also be read with, each with its value.
    options: Vec<(String, String)>,
    extension: String,
    /// The columns that only older files have. If one comes back, its type must still go with those.
    #[serde(default)]
    dropped: Vec<(String, String)>,
}

fn in_sql(fields: &Fields) -> Vec<(String, String)> {
    fields.iter().map(|field| (field.name().to_lowercase(), sql_name(field.data_type()))).collect()
}

fn names(columns: &[(String, String)]) -> String {
    columns.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ")
}

impl FileSchema {
    pub fn of(layout: &FileLayout) -> Self {
        let format = &layout.format;
        let notation = &format.notation;
        let mut options = vec![("format", layout.format.name().to_owned())];
        if !format.is_binary() {
            options.extend([
                ("delimiter", format.syntax.delimiter.to_string()),
                ("quote", format!("{:?}", format.syntax.quoted.then_some(format.syntax.quote))),
                ("escape", format!("{:?}", format.syntax.escape)),
                ("skip", format.skip.to_string()),
                ("record_delimiter", format!("{:?}", format.record_delimiter)),
                ("null", notation.null.clone().unwrap_or_default()),
                ("date_format", notation.date_format.clone().unwrap_or_default()),
                ("timestamp_format", notation.timestamp_format.clone().unwrap_or_default()),
                ("decimal", (notation.decimal == Some(Locale::European)).to_string()),
                ("header", layout.format.writes_header().to_string()),
            ]);
        }
        Self {
            columns: in_sql(layout.schema.fields()),
            partitions: in_sql(&layout.partitions),
            options: options.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
            extension: layout.format.written_extension(),
            dropped: Vec::new(),
        }
    }

    /// The schema of this `layout`, for a job whose files so far were written with this one.
    pub fn followed_by(&self, layout: &FileLayout) -> Self {
        let mut next = Self::of(layout);
        let known = self.dropped.iter().chain(&self.columns);
        next.dropped = known.filter(|(name, _)| next.columns.iter().all(|(kept, _)| kept != name)).cloned().collect();
        next
    }

    /// Why the rows of this `layout` cannot join files that were written with this, if they cannot.
    pub fn conflict(&self, layout: &FileLayout) -> Option<String> {
        let new = Self::of(layout);
        let has_changed = |(name, value): &&(String, String)| {
            self.options.iter().any(|(old_name, old_value)| old_name == name && old_value != value)
        };
        if let Some((name, _)) = new.options.iter().find(has_changed) {
            return Some(format!("its files were written with another `{name}`"));
        }
        if names(&self.partitions) != names(&new.partitions) {
            return Some(other_partitions("its files are", &names(&self.partitions), layout));
        }
        if !allows_other_columns(layout) && names(&self.columns) != names(&new.columns) {
            let old = names(&self.columns);
            return Some(format!("its files have the columns ({old}), and the table has ({})", names(&new.columns)));
        }
        type_conflict(&[&self.columns[..], &self.dropped].concat(), &new.columns)
            .or_else(|| type_conflict(&self.partitions, &new.partitions))
    }
}

fn allows_other_columns(layout: &FileLayout) -> bool {
    let format = &layout.format;
    let is_by_header = format.has_optional_columns && layout.format.writes_header() && layout.is_directory;
    format.kind.names_columns() || is_by_header
}

fn other_partitions(subject: &str, found: &str, layout: &FileLayout) -> String {
    let describe = |names: &str| match names {
        "" => "not partitioned".to_owned(),
        _ => format!("partitioned by ({names})"),
    };
    format!("{subject} {}, and the table is {}", describe(found), describe(&names(&in_sql(&layout.partitions))))
}

fn type_conflict(old: &[(String, String)], new: &[(String, String)]) -> Option<String> {
    new.iter().find_map(|(name, new_type)| {
        let (_, old_type) = old.iter().find(|(own, _)| own == name)?;
        let conflict = format!("`{name}` is {old_type} in its files, and {new_type} in the table");
        (!holds_all_of(new_type, old_type)).then_some(conflict)
    })
}

/// Whether the SQL type `new` holds each value of `old` as it is.
fn holds_all_of(new: &str, old: &str) -> bool {
    let widens = |order: &[&str]| {
        let rank = |name: &str| order.iter().position(|it| *it == name);
        rank(old).zip(rank(new)).is_some_and(|(old, new)| old <= new)
    };
    // The digits before the point, and those after it.
    let decimal = |name: &str| {
        let (precision, scale) = name.strip_prefix("DECIMAL(")?.strip_suffix(')')?.split_once(',')?;
        let scale: i32 = scale.parse().ok()?;
        Some((precision.parse::<i32>().ok()? - scale, scale))
    };
    new.eq_ignore_ascii_case(old)
        || (old.starts_with("TIMESTAMP") && new.starts_with("TIMESTAMP"))
        || widens(&["TINYINT", "SMALLINT", "INT", "BIGINT"])
        || widens(&["TINYINT", "SMALLINT", "INT", "DOUBLE"])
        || widens(&["FLOAT", "DOUBLE"])
        || decimal(old).zip(decimal(new)).is_some_and(|(old, new)| old.0 <= new.0 && old.1 <= new.1)
}

/// The error for rows that cannot be added to `table`.
pub fn refusal(table: impl std::fmt::Display, cause: &str) -> io::Error {
    let error = Error::in_data(format!("rows cannot be added to {table}: {cause}"));
    io::Error::other(error.with_help("declare the table as its files were written, or give it a new location"))
}

/// Why the rows of this `layout` cannot join these `files`, if they cannot. The first, the last and weir's newest are tried.
pub fn conflict_with_files(layout: &FileLayout, files: &[&TableFile]) -> Option<String> {
    let files: Vec<&TableFile> = files.iter().copied().filter(|file| file.entry.size > 0).collect();
    let own = files.iter().filter(|file| is_own_part(&file.name));
    let newest = own.max_by_key(|file| (file.entry.modified, file.name.file_name()));
    let mut sample: Vec<_> = [files.first(), newest, files.last()].into_iter().flatten().collect();
    sample.dedup_by(|a, b| a.name == b.name);
    sample.into_iter().find_map(|file| {
        let name = key(&file.name);
        let found: Vec<_> = partitions_in(&name).map(|(column, _)| column.to_lowercase()).collect();
        if found.join(", ") != names(&in_sql(&layout.partitions)) {
            return Some(other_partitions(&format!("{name} is"), &found.join(", "), layout));
        }
        conflict_with_file(layout, &file.entry, is_own_part(&file.name))
    })
}

/// Why rows of this `layout` cannot join one file, which `is_own` if weir wrote it.
///
/// A file that cannot be read proves nothing: a writer may not be allowed to, or it has just gone.
pub fn conflict_with_file(layout: &FileLayout, entry: &FileEntry, is_own: bool) -> Option<String> {
    match layout.format.binary() {
        Some(binary) => binary_conflict(binary, layout, entry).ok()?,
        None => text_conflict(layout, entry, is_own).ok()?,
    }
}

fn binary_conflict(format: &dyn BinaryFormat, layout: &FileLayout, entry: &FileEntry) -> io::Result<Option<String>> {
    if !format.is_format_of(entry)? {
        return Ok(Some(format!("{} is not {}", entry.name, format.title())));
    }
    let zone = UTC.into();
    // Both sides are taken as a reader would find them.
    let as_read = |fields: &Fields| -> Vec<_> {
        let typed = fields.iter().filter(|field| *field.data_type() != DataType::Null);
        typed.map(|field| (field.name().to_lowercase(), sql_name(&column_type(field.data_type(), &zone)))).collect()
    };
    let old = as_read(format.schema(entry)?.fields());
    let new = as_read(layout.schema.fields());
    if !old.iter().any(|(name, _)| layout.schema.fields().iter().any(|it| it.name().to_lowercase() == *name)) {
        return Ok(Some(format!(
            "{} has the columns ({}), and the table has ({})",
            entry.name,
            names(&old),
            names(&new)
        )));
    }
    Ok(type_conflict(&old, &new))
}

fn text_conflict(layout: &FileLayout, entry: &FileEntry, is_own: bool) -> io::Result<Option<String>> {
    let format = &layout.format;
    let name = &*entry.name;
    let mut start = Vec::new();
    entry.text(layout.format.coding())?.take(SAMPLE_BYTES).read_to_end(&mut start)?;
    if let Some(found) = registry::by_path(name)
        && let Some(binary) = found.family().binary()
        && found.recognises(&start)
    {
        return Ok(Some(format!("{name} is {}, and the table is not", binary.title())));
    }
    let is_last = (start.len() as u64) < SAMPLE_BYTES;
    if is_last && !start.ends_with(b"\n") {
        start.push(b'\n');
    }
    let first_line = start.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let other_columns = || {
        let first_line = String::from_utf8_lossy(first_line);
        let columns = names(&in_sql(layout.schema.fields()));
        Some(format!("{name} starts with `{first_line:.200}`, and the table has the columns ({columns})"))
    };
    if is_own && layout.format.writes_header() && !allows_other_columns(layout) {
        let header = TextWriter::for_table(format, layout.schema.clone()).start_of_file();
        let plain = |text: &[u8]| String::from_utf8_lossy(text).to_lowercase().replace('"', "");
        if !plain(&start).starts_with(&plain(&header)) {
            return Ok(other_columns());
        }
    }

    let columns: Vec<_> = (0..layout.stored.len()).collect();
    let decoder = Decoder::new(format, &layout.stored, &columns, false, None);
    let block = match decoder.decode(&start, None, Part { is_last, ..Part::start(name) }) {
        Ok(block) => block,
        Err(error) => return Ok(Some(error.message().to_owned())),
    };
    let is_wider = block.layout.is_some_and(|found| found.width > decoder.usual_layout().width);
    let has_no_fitting_row = block.decoded.rows.is_empty() && !block.decoded.bad.is_empty();
    let is_unlike_own_rows = is_own && block.decoded.tolerated.is_some();
    if has_no_fitting_row
        || is_unlike_own_rows
        || (is_wider && format.width == Width::Exact && !allows_other_columns(layout))
    {
        return Ok(other_columns());
    }
    Ok(None)
}
