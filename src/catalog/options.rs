//! The `WITH` options of a table or stream.

use std::path::PathBuf;

use encoding_rs::Encoding;
use weir_decode::Locale;

use super::dialect;
use crate::connectors::{Capabilities, Connectors, Declared, Location, Payload, TableSpec};
use crate::formats::{
    Compression, DELIMITED_OPTIONS, Family, FormatOptions, INFERS_TYPES, JSON_KEY, Remark, WrittenOptions,
    extension_of, registry,
};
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

/// Extensions of archives and kinds of compression that weir does not know, whatever their format.
const OTHER_CONTAINERS: [&str; 7] = ["zip", "7z", "tar", "lz4", "lzo", "snappy", "br"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnBadRow {
    Fail,
    Reject,
}

/// What looking at a table's input has shown. The layout that it found is in the table's format.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inferred {
    /// Whether the columns were inferred from a part of the input only.
    pub is_sampled: bool,
    /// What is worth knowing of the inferred columns, by their names.
    pub remarks: Vec<(String, Remark)>,
}

/// The `WITH` options of a table or stream, checked.
#[derive(Clone, Debug, PartialEq)]
pub struct TableOptions {
    /// The connector's part: the URL and its own options.
    pub location: Location,
    /// The options as they were written, but for the location and any secret.
    pub written: Vec<(String, String)>,
    pub is_stream: bool,
    pub format: FormatOptions,
    /// Whether neither an option nor an extension names the format, so that the content may.
    pub is_format_open: bool,
    pub inferred: Inferred,
    pub on_bad_row: OnBadRow,
    /// In microseconds.
    pub idle_timeout: Option<i64>,
    /// Whether it has `start = 'latest'`.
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

impl TableOptions {
    pub fn parse(given: &[(String, String)], is_stream: bool, context: &ParseContext) -> Result<Self> {
        let options = dialect::translate(given)?;
        let written = WrittenOptions(&options);
        let location = locate(&options, is_stream, context)?;
        check_stream_options(&written, is_stream, &location)?;
        check_extension(&written, &location)?;
        let on_bad_row = written.choice("on_bad_row", &[("fail", OnBadRow::Fail), ("reject", OnBadRow::Reject)])?;

        let capabilities = location.capabilities();
        let path = location.to_string();
        let names: Vec<_> = registry::FORMATS.iter().map(|&format| (format.name(), format)).collect();
        let by_first_file =
            || registry::by_path(&context.first_file(&location)?).filter(|format| !format.family().is_document());
        let named = written.choice("format", &names)?.or_else(|| registry::by_path(&path)).or_else(by_first_file);
        let kind = match named {
            // A database has no format. One that is given a document's is refused when it is used.
            Some(kind) if !capabilities.payload.is_rows() || kind.family().is_document() => kind,
            _ => registry::CSV,
        };
        let mut format = FormatOptions::parse(kind, &written, is_stream)?;
        if format.is_exact && format.is_delimited() {
            let in_own_dialect = dialect::in_own_dialect(given);
            format.own_dialect =
                FormatOptions::parse(kind, &WrittenOptions(&in_own_dialect), is_stream).ok().map(Box::new);
        }
        let is_format_open = named.is_none() && DELIMITED_OPTIONS.iter().all(|name| written.text(name).is_none());
        format.detects_json = is_format_open && !capabilities.payload.is_rows();
        fit_to_source(&mut format, capabilities)?;
        format.encoding = encoding(&written, capabilities)?;
        let compressions = [("none", Compression::None), ("gzip", Compression::Gzip), ("zstd", Compression::Zstd)];
        format.compression = written.choice("compression", &compressions)?.unwrap_or(Compression::of(&path));
        let from_end = written.choice("start", &[("earliest", false), ("latest", true)])?.unwrap_or(false);
        if from_end && capabilities.is_updating() {
            return Err(Error::new(format!("{location} deletes rows, so it must be read from its start"))
                .with_help("leave out `start`")
                .at_word("start"));
        }
        Ok(Self {
            format,
            is_format_open,
            inferred: Inferred::default(),
            written: given.iter().filter(|(name, _)| name != "location" && !is_secret(name)).cloned().collect(),
            location,
            is_stream,
            on_bad_row: on_bad_row.unwrap_or(if is_stream { OnBadRow::Reject } else { OnBadRow::Fail }),
            idle_timeout: idle_timeout(&written)?,
            from_end,
        })
    }

    pub fn check_readable(&self) -> Result<()> {
        match self.format.kind.family() {
            Family::Lines(_) | Family::Binary(_) => Ok(()),
            Family::Document { read_help } => {
                Err(Error::new(format!("weir can write {}, but not read it", self.location)).with_help(read_help))
            }
        }
    }
}

/// Checks the names of the `options`, and has the location's connector make its table.
fn locate(options: &[(String, String)], is_stream: bool, context: &ParseContext) -> Result<Location> {
    let connectors = &context.connectors;
    let mut of_connector = Vec::new();
    for (name, value) in options {
        if connectors.has_option(name) {
            of_connector.push((name.clone(), value.clone()));
        } else if !NAMES.contains(&name.as_str()) && name != INFERS_TYPES && !name.starts_with(JSON_KEY) {
            return Err(Error::unknown("option", name, NAMES));
        }
    }
    let written = WrittenOptions(options);
    let Some(url) = written.text("location") else {
        return Err(Error::new("there is no location").with_help("add WITH (location = 'a path, or tcp://host:port')"));
    };
    connectors.open(&TableSpec {
        url,
        options: &of_connector,
        declared: Some(if is_stream { Declared::Stream } else { Declared::Table }),
        directory: context.directory.as_deref(),
    })
}

fn check_stream_options(written: &WrittenOptions, is_stream: bool, location: &Location) -> Result<()> {
    for name in ["idle_timeout", "start"] {
        if !is_stream && written.text(name).is_some() {
            let error = Error::new(format!("`{name}` is an option of streams"));
            return Err(error.with_help("write CREATE STREAM").at_word(name));
        }
    }
    let capabilities = location.capabilities();
    if written.text("start").is_none() || capabilities.takes_start {
        return Ok(());
    }
    let error = if capabilities.can_replay {
        Error::new(format!("`start` is no option of {location}"))
    } else {
        Error::new("`start` is an option of files and topics: a socket always starts where it is")
    };
    Err(error.at_word("start"))
}

/// Refuses a file whose extension shows that weir would misread it.
fn check_extension(written: &WrittenOptions, location: &Location) -> Result<()> {
    let Some(extension) = extension_of(&location.to_string()) else { return Ok(()) };
    let is_unsupported = match written.text("format") {
        None if registry::is_unsupported(&extension) => true,
        Some(name) if registry::by_name(name).is_some_and(|format| format.family().binary().is_some()) => false,
        _ => OTHER_CONTAINERS.contains(&extension.as_str()) && location.is_local(),
    };
    if is_unsupported {
        return Err(Error::new(format!("weir neither reads nor writes .{extension} files"))
            .with_help("use CSV, JSON Lines or Parquet, plain or as .gz or .zst"));
    }
    Ok(())
}

/// Adjusts `format` to what the source sends, and refuses what that rules out.
fn fit_to_source(format: &mut FormatOptions, capabilities: Capabilities) -> Result<()> {
    if format.record_delimiter.is_some() && capabilities.is_unbounded {
        return Err(Error::new("the records of a feed end in line ends").at_word("record_delimiter"));
    }
    match capabilities.payload {
        Payload::Bytes | Payload::Rows | Payload::Changes => {}
        Payload::CsvRows => {
            // Nothing about this CSV needs to be guessed.
            format.is_exact = true;
            format.header = Some(false);
            format.totals = Some(false);
            format.detects_delimiter = false;
            format.notation.decimal = Some(Locale::American);
        }
        Payload::Messages => {
            if format.is_binary() {
                return Err(Error::new("the records of a topic are text").with_help("set `format` to csv or json"));
            }
            if format.skip > 0 {
                return Err(Error::new("a topic has no first lines to skip").at_word("skip"));
            }
            format.is_of_messages = true;
            format.totals = Some(false);
        }
    }
    Ok(())
}

/// The option `encoding`. `None` stands for UTF-8.
fn encoding(written: &WrittenOptions, capabilities: Capabilities) -> Result<Option<&'static Encoding>> {
    let Some(name) = written.text("encoding") else { return Ok(None) };
    let Some(encoding) = Encoding::for_label(name.as_bytes()) else {
        let examples = ["utf-8", "utf-16le", "utf-16be", "windows-1252", "iso-8859-2", "shift_jis"];
        return Err(Error::unknown("encoding", name, examples));
    };
    if encoding == encoding_rs::UTF_8 {
        return Ok(None);
    }
    if capabilities.is_unbounded {
        return Err(Error::new("a feed must carry UTF-8").at_word(name));
    }
    Ok(Some(encoding))
}

/// The option `idle_timeout`, in microseconds.
fn idle_timeout(written: &WrittenOptions) -> Result<Option<i64>> {
    let Some(text) = written.text("idle_timeout") else { return Ok(None) };
    let time = humantime::parse_duration(text).map_err(|error| {
        Error::new(format!("`{text}` is no duration: {error}")).with_help("write it like '10s'").at_word(text)
    })?;
    Ok(Some(i64::try_from(time.as_micros()).unwrap_or(i64::MAX)))
}
