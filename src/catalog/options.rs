//! The `WITH` options of a table or stream.

use weir_decode::{Notation, Syntax, Width};

use crate::format::Format;
use crate::source::Location;
use crate::{Error, Result};

const NAMES: [&str; 9] =
    ["location", "format", "header", "delimiter", "null", "ragged", "on_bad_row", "idle_timeout", "start"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnBadRow {
    Fail,
    Reject,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TableOptions {
    pub location: Location,
    pub format: Format,
    pub on_bad_row: OnBadRow,
    /// In microseconds.
    pub idle_timeout: Option<i64>,
    pub from_end: bool,
}

/// Options as they were written.
struct Written<'a>(&'a [(String, String)]);

impl Written<'_> {
    fn text(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let choose = |value: &str| {
            let chosen = choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(value));
            let unknown = || Error::unknown(&format!("`{name}`"), value, choices.iter().map(|(choice, _)| choice));
            chosen.map(|&(_, meaning)| meaning).ok_or_else(unknown)
        };
        self.text(name).map(choose).transpose()
    }

    fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.choice(name, &[("true", true), ("false", false)])
    }
}

impl TableOptions {
    pub fn parse(options: &[(String, String)], is_stream: bool) -> Result<Self> {
        if let Some((name, _)) = options.iter().find(|(name, _)| !NAMES.contains(&name.as_str())) {
            return Err(Error::unknown("option", name, NAMES));
        }
        let written = Written(options);
        let text = written.text("location").ok_or_else(|| {
            Error::new("there is no location").with_help("add WITH (location = 'a path, or tcp://host:port')")
        })?;
        let location = Location::parse(text)?;
        if location.is_socket() && !is_stream {
            return Err(Error::new("a socket cannot be a table").with_help("write CREATE STREAM").at_word(text));
        }
        if let Some(name) = ["idle_timeout", "start"].iter().find(|name| !is_stream && written.text(name).is_some()) {
            return Err(Error::new(format!("`{name}` is an option of streams"))
                .with_help("write CREATE STREAM")
                .at_word(name));
        }
        let idle_timeout = written.text("idle_timeout").map(|text| {
            humantime::parse_duration(text).map_err(|error| {
                Error::new(format!("`{text}` is no duration: {error}")).with_help("write it like '10s'").at_word(text)
            })
        });
        let on_bad_row = written.choice("on_bad_row", &[("fail", OnBadRow::Fail), ("reject", OnBadRow::Reject)])?;
        Ok(Self {
            format: format(&written, text)?,
            location,
            on_bad_row: on_bad_row.unwrap_or(if is_stream { OnBadRow::Reject } else { OnBadRow::Fail }),
            idle_timeout: idle_timeout.transpose()?.map(|time| time.as_micros().min(i64::MAX as u128) as i64),
            from_end: written.choice("start", &[("earliest", false), ("latest", true)])?.unwrap_or(false),
        })
    }
}

fn format(written: &Written, location: &str) -> Result<Format> {
    let by_extension = if location.to_lowercase().ends_with(".tsv") { b'\t' } else { b',' };
    let delimiter = match written.text("delimiter").map(str::as_bytes) {
        None => written.choice("format", &[("csv", b','), ("tsv", b'\t')])?.unwrap_or(by_extension),
        Some(&[byte]) if !b"\"\r\n".contains(&byte) => byte,
        Some(_) => {
            return Err(Error::new("a delimiter is one ASCII character, and no quote or line end").at_word("delimiter"));
        }
    };
    Ok(Format {
        syntax: Syntax { delimiter, quoted: true },
        header: written.flag("header")?,
        width: if written.flag("ragged")? == Some(true) { Width::Ragged } else { Width::Exact },
        notation: Notation { null: written.text("null").map(str::to_owned), ..Notation::default() },
    })
}
