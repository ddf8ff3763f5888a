//! The `WITH` options of a table or stream.

use std::path::PathBuf;

use weir_decode::Locale;

use super::dialect;
use crate::connectors::{Connectors, Declared, Location, Payload, TableSpec};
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

#[derive(Clone, Debug, PartialEq)]
pub struct TableOptions {
    pub location: Location,
    /// The options as they were written, but for the location and any secret.
    pub written: Vec<(String, String)>,
    pub is_stream: bool,
    /// Whether the columns were inferred from a part of the input only.
    pub is_sampled: bool,
    pub format: FormatOptions,
    /// Whether neither an option nor an extension names the format, so that the content may.
    pub is_format_open: bool,
    /// What is worth knowing of its inferred columns, by their names.
    pub remarks: Vec<(String, Remark)>,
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

impl TableOptions {
    pub fn parse(options: &[(String, String)], is_stream: bool, context: &ParseContext) -> Result<Self> {
        let given = options;
        let options = &dialect::translate(given)?;
        let connectors = &context.connectors;
        let is_known = |name: &str| NAMES.contains(&name) || name == INFERS_TYPES || name.starts_with(JSON_KEY);
        if let Some((name, _)) = options.iter().find(|(name, _)| !is_known(name) && !connectors.has_option(name)) {
            return Err(Error::unknown("option", name, NAMES));
        }
        let written = WrittenOptions(options);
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
            None if registry::is_unsupported(extension) => true,
            Some(name) if registry::by_name(name).is_some_and(|format| format.family().binary().is_some()) => false,
            _ => OTHER_CONTAINERS.contains(&extension.as_str()) && location.is_local(),
        };
        if let Some(other) = extension_of(text).filter(is_unknown) {
            return Err(Error::new(format!("weir neither reads nor writes .{other} files"))
                .with_help("use CSV, JSON Lines or Parquet, plain or as .gz or .zst"));
        }
        let on_bad_row = written.choice("on_bad_row", &[("fail", OnBadRow::Fail), ("reject", OnBadRow::Reject)])?;
        let names: Vec<_> = registry::FORMATS.iter().map(|&format| (format.name(), format)).collect();
        let by_first_file =
            || registry::by_path(&context.first_file(&location)?).filter(|format| !format.family().is_document());
        let named = written.choice("format", &names)?.or_else(|| registry::by_path(text)).or_else(by_first_file);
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
        if format.record_delimiter.is_some() && capabilities.is_unbounded {
            return Err(Error::new("the records of a feed end in line ends").at_word("record_delimiter"));
        }
        if capabilities.payload == Payload::CsvRows {
            // Its rows come as CSV that needs no judging.
            format.is_exact = true;
            (format.header, format.totals, format.detects_delimiter) = (Some(false), Some(false), false);
            format.notation.decimal = Some(Locale::American);
        }
        if capabilities.payload == Payload::Messages {
            if format.is_binary() {
                return Err(Error::new("the records of a topic are text").with_help("set `format` to csv or json"));
            }
            if format.skip > 0 {
                return Err(Error::new("a topic has no first lines to skip").at_word("skip"));
            }
            (format.is_of_messages, format.totals) = (true, Some(false));
        }
        format.encoding = encoding.transpose()?.filter(|&encoding| encoding != encoding_rs::UTF_8);
        format.compression = written.choice("compression", &compressions)?.unwrap_or(Compression::of(text));
        Ok(Self {
            format,
            is_format_open,
            remarks: Vec::new(),
            written: given.iter().filter(|(name, _)| name != "location" && !is_secret(name)).cloned().collect(),
            location,
            is_stream,
            is_sampled: false,
            on_bad_row: on_bad_row.unwrap_or(if is_stream { OnBadRow::Reject } else { OnBadRow::Fail }),
            idle_timeout: idle_timeout.transpose()?.map(|time| time.as_micros().min(i64::MAX as u128) as i64),
            from_end: written.choice("start", &[("earliest", false), ("latest", true)])?.unwrap_or(false),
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
