//! The `WITH` options of a table or stream.

use std::path::PathBuf;

use weir_decode::{Convention, Syntax};

use super::dialect::{self, INFERS_TYPES, JSON_KEY};
use super::format_options::{DELIMITED_OPTIONS, FORMATS, format, own_dialect};
use crate::connectors::source::{Coding, Compression};
use crate::connectors::{Connectors, Declared, Location, Payload, TableSpec};
use crate::formats::{Format, Kind, Remark};
use crate::secret::is_secret;
use crate::{Error, Result};

const NAMES: [&str; 25] = [
    "location",
    "format",
    "header",
    "delimiter",
    "quote",
    "escape",
    "comment",
    "skip",
    "record_delimiter",
    "dialect",
    "null",
    "encoding",
    "date_format",
    "timestamp_format",
    "decimal",
    "ragged",
    "optional_columns",
    "totals",
    "item_delimiter",
    "key_delimiter",
    "compression",
    "table",
    "on_bad_row",
    "idle_timeout",
    "start",
];

/// Extensions of files that must not be taken for CSV.
const OTHER_FORMATS: [&str; 4] = ["xls", "ods", "orc", "avro"];

/// Extensions of archives and kinds of compression that weir does not know, whatever their format.
const OTHER_CONTAINERS: [&str; 7] = ["zip", "7z", "tar", "lz4", "lzo", "snappy", "br"];

/// A file for people, which weir writes whole and does not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Document {
    Workbook,
    Page,
}

const DOCUMENTS: [(&str, Document); 2] = [("xlsx", Document::Workbook), ("html", Document::Page)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnBadRow {
    Fail,
    Reject,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TableOptions {
    pub location: Location,
    /// The options as they were written, but for the location and any secret.
    pub written: Vec<(String, String)>,
    pub is_stream: bool,
    /// Whether the columns were inferred from a part of the input only.
    pub is_sampled: bool,
    pub format: Format,
    pub document: Option<Document>,
    /// Whether neither an option nor an extension names the format, so that the content may.
    pub is_format_open: bool,
    /// What is worth knowing of its inferred columns, by their names.
    pub remarks: Vec<(String, Remark)>,
    pub encoding: Option<&'static encoding_rs::Encoding>,
    /// How the files that are written into a directory are compressed.
    pub compression: Compression,
    pub on_bad_row: OnBadRow,
    /// In microseconds.
    pub idle_timeout: Option<i64>,
    pub from_end: bool,
}

/// What a declaration is read in the light of. By default it has the built-in connectors, and looks at no file.
#[derive(Default)]
pub struct ParseContext {
    pub connectors: Connectors,
    /// Where relative paths start, if that is not the working directory.
    pub directory: Option<PathBuf>,
    /// Whether a directory or a glob with no extension may get its format from the name of its first file.
    pub may_list_files: bool,
}

impl ParseContext {
    fn first_file(&self, location: &Location) -> Option<String> {
        if !self.may_list_files || !location.is_several() {
            return None;
        }
        Some(location.present_files().ok()?.first()?.name.to_string())
    }
}

/// Options as they were written.
pub(super) struct Written<'a>(pub &'a [(String, String)]);

impl Written<'_> {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let choose = |value: &str| {
            let chosen = choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(value));
            let unknown = || Error::unknown(&format!("`{name}`"), value, choices.iter().map(|(choice, _)| choice));
            chosen.map(|&(_, meaning)| meaning).ok_or_else(unknown)
        };
        self.text(name).map(choose).transpose()
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.choice(name, &[("true", true), ("false", false)])
    }
}

impl TableOptions {
    pub fn parse(options: &[(String, String)], is_stream: bool, context: &ParseContext) -> Result<Self> {
        let given = options;
        let options = &dialect::translate(given)?;
        let connectors = &context.connectors;
        let is_known = |name: &str| NAMES.contains(&name) || name == INFERS_TYPES || name.starts_with(JSON_KEY);
        if let Some((name, _)) = options.iter().find(|(name, _)| !is_known(name) && !connectors.has_option(name)) {
            return Err(Error::unknown("option", name, NAMES));
        }
        let written = Written(options);
        let text = written.text("location").ok_or_else(|| {
            Error::new("there is no location").with_help("add WITH (location = 'a path, or tcp://host:port')")
        })?;
        let of_connector: Vec<_> = options.iter().filter(|(name, _)| connectors.has_option(name)).cloned().collect();
        let location = connectors.open(&TableSpec {
            url: text,
            options: &of_connector,
            declared: Some(if is_stream { Declared::Stream } else { Declared::Table }),
            directory: context.directory.as_deref(),
        })?;
        let capabilities = location.capabilities();
        let text = &location.to_string();
        let encoding = written.text("encoding").map(|name| match encoding_rs::Encoding::for_label(name.as_bytes()) {
            Some(encoding) if encoding != encoding_rs::UTF_8 && capabilities.is_unbounded => {
                Err(Error::new("a feed must carry UTF-8").at_word(name))
            }
            Some(encoding) => Ok(encoding),
            None => Err(Error::unknown(
                "encoding",
                name,
                ["utf-8", "utf-16le", "utf-16be", "windows-1252", "iso-8859-2", "shift_jis"],
            )),
        });
        let compressions = [("none", Compression::None), ("gzip", Compression::Gzip), ("zstd", Compression::Zstd)];
        if let Some(name) = ["idle_timeout", "start"].iter().find(|name| !is_stream && written.text(name).is_some()) {
            return Err(Error::new(format!("`{name}` is an option of streams"))
                .with_help("write CREATE STREAM")
                .at_word(name));
        }
        if written.text("start").is_some() && !capabilities.takes_start {
            return Err(Error::new("`start` is an option of files and topics: a socket always starts where it is")
                .at_word("start"));
        }
        let idle_timeout = written.text("idle_timeout").map(|text| {
            humantime::parse_duration(text).map_err(|error| {
                Error::new(format!("`{text}` is no duration: {error}")).with_help("write it like '10s'").at_word(text)
            })
        });
        let is_unknown = |extension: &String| match written.text("format") {
            None if OTHER_FORMATS.contains(&extension.as_str()) => true,
            Some(format) if format.eq_ignore_ascii_case("parquet") => false,
            _ => OTHER_CONTAINERS.contains(&extension.as_str()) && location.is_local(),
        };
        if let Some(other) = extension_of(text).filter(is_unknown) {
            return Err(Error::new(format!("weir neither reads nor writes .{other} files"))
                .with_help("use CSV, JSON Lines or Parquet, plain or as .gz or .zst"));
        }
        let on_bad_row = written.choice("on_bad_row", &[("fail", OnBadRow::Fail), ("reject", OnBadRow::Reject)])?;
        let said = written.text("format").map(str::to_lowercase).or_else(|| extension_of(text));
        let document = DOCUMENTS.iter().find(|(name, _)| said.as_deref() == Some(name)).map(|(_, document)| *document);
        let names = FORMATS.iter().enumerate().map(|(place, (name, ..))| (*name, place));
        let names: Vec<_> = names.chain(DOCUMENTS.map(|(name, _)| (name, 0))).collect();
        let named = written
            .choice("format", &names)?
            .or_else(|| format_of(text).or_else(|| format_of(&context.first_file(&location)?)));
        let mut format = format(&written, named.filter(|_| !capabilities.payload.is_rows()).unwrap_or(0), is_stream)?;
        format.own_dialect = own_dialect(&format, given, named.unwrap_or(0), is_stream);
        let is_format_open = named.is_none() && DELIMITED_OPTIONS.iter().all(|name| written.text(name).is_none());
        format.detects_json = is_format_open && !capabilities.payload.is_rows();
        if format.record_delimiter.is_some() && capabilities.is_unbounded {
            return Err(Error::new("the records of a feed end in line ends").at_word("record_delimiter"));
        }
        if capabilities.payload == Payload::CsvRows {
            // Its rows come as CSV that needs no judging.
            format.is_exact = true;
            (format.header, format.totals, format.detects_delimiter) = (Some(false), Some(false), false);
            format.notation.decimal = Some(Convention::American);
        }
        if capabilities.payload == Payload::Messages {
            if format.kind == Kind::Parquet {
                return Err(Error::new("the records of a topic are text").with_help("set `format` to csv or json"));
            }
            if format.skip > 0 {
                return Err(Error::new("a topic has no first lines to skip").at_word("skip"));
            }
            (format.is_of_messages, format.totals) = (true, Some(false));
        }
        Ok(Self {
            format,
            document,
            is_format_open,
            remarks: Vec::new(),
            written: given.iter().filter(|(name, _)| name != "location" && !is_secret(name)).cloned().collect(),
            encoding: encoding.transpose()?.filter(|&encoding| encoding != encoding_rs::UTF_8),
            compression: written.choice("compression", &compressions)?.unwrap_or(Compression::of(text)),
            location,
            is_stream,
            is_sampled: false,
            on_bad_row: on_bad_row.unwrap_or(if is_stream { OnBadRow::Reject } else { OnBadRow::Fail }),
            idle_timeout: idle_timeout.transpose()?.map(|time| time.as_micros().min(i64::MAX as u128) as i64),
            from_end: written.choice("start", &[("earliest", false), ("latest", true)])?.unwrap_or(false),
        })
    }
}

/// The extension of a file's name, in lower case, apart from that of its compression.
fn extension_of(path: &str) -> Option<String> {
    let path = path.to_lowercase();
    Some(path.strip_suffix(Compression::of(&path).extension())?.rsplit_once('.')?.1.to_owned())
}

/// The place in [`FORMATS`] of the format that a file's name stands for.
fn format_of(path: &str) -> Option<usize> {
    let extension = extension_of(path)?;
    FORMATS.iter().position(|(.., extensions)| extensions.contains(&&*extension))
}

impl TableOptions {
    pub fn check_readable(&self) -> Result<()> {
        let way_out = match self.document {
            None => return Ok(()),
            Some(Document::Workbook) => "save the sheet as CSV",
            Some(Document::Page) => "to read its lines, declare a table WITH (format = 'text')",
        };
        Err(Error::new(format!("weir can write {}, but not read it", self.location)).with_help(way_out))
    }

    pub fn coding(&self) -> Coding {
        Coding {
            encoding: self.encoding,
            is_json: self.format.kind == Kind::Json,
            record_delimiter: self.format.record_delimiter,
        }
    }

    pub fn format_name(&self) -> &'static str {
        FORMATS.iter().find(|(_, kind, ..)| *kind == self.format.kind).map_or("csv", |(name, ..)| name)
    }

    /// Takes on the `kind` that the content of an input has shown.
    pub fn set_kind(&mut self, kind: Kind) {
        (self.format.kind, self.format.syntax, self.format.header) = (kind, Syntax::LINES, Some(false));
    }

    /// The extension of the files that are written into a directory.
    pub fn extension(&self) -> String {
        let is_own = |&&(_, kind, delimiter, _): &&(&str, Kind, u8, &[&str])| {
            kind == self.format.kind && delimiter == self.format.syntax.delimiter
        };
        let usual = if self.format.kind == Kind::Quoted { "csv" } else { "txt" };
        let extension = FORMATS.iter().find(is_own).and_then(|(.., extensions)| extensions.first()).unwrap_or(&usual);
        let compression = if self.format.kind == Kind::Parquet { "" } else { self.compression.extension() };
        format!("{}{extension}{compression}", self.format.dialect_mark())
    }
}
