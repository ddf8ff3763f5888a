//! The formats that weir has, and how a name, an extension or a file's content leads to one.

use super::binary::BinaryFormat;
use super::{Family, FormatRef, csv, extension_of, html, json, parquet, text, xlsx};

/// The format of an input about which nothing is known.
pub const CSV: FormatRef = &csv::Csv::COMMAS;

/// Every format, in the order in which messages list them.
pub const FORMATS: &[FormatRef] = &[
    CSV,
    &csv::Csv::TABS,
    &json::Json,
    &parquet::Parquet,
    &text::Text,
    &csv::HiveText,
    &xlsx::Xlsx,
    &html::Html,
    // A new format goes here.
];

/// Extensions of files that must not be taken for CSV, even if no format has them.
const NON_TEXT_EXTENSIONS: [&str; 4] = ["xls", "ods", "orc", "avro"];

/// The format that is called `name`, in any case.
pub fn by_name(name: &str) -> Option<FormatRef> {
    FORMATS.iter().copied().find(|format| format.name().eq_ignore_ascii_case(name))
}

/// The format that the extension of `path` stands for.
pub fn by_path(path: &str) -> Option<FormatRef> {
    by_extension(&extension_of(path)?)
}

fn by_extension(extension: &str) -> Option<FormatRef> {
    FORMATS.iter().copied().find(|format| format.extensions().contains(&extension))
}

/// The format that the `start` of an input shows. Delimited text shows none.
pub fn by_content(start: &[u8]) -> Option<FormatRef> {
    FORMATS.iter().copied().find(|format| format.recognises(start))
}

/// The format of lines that the `start` of a feed shows. A feed can have no other kind.
pub fn of_lines(start: &[u8]) -> Option<FormatRef> {
    by_content(start).filter(|format| matches!(format.family(), Family::Lines(_)))
}

/// Whether `extension` is that of a well-known format which weir lacks.
pub fn is_unsupported(extension: &str) -> bool {
    NON_TEXT_EXTENSIONS.contains(&extension) && by_extension(extension).is_none()
}

/// Whether `name` is an option that some formats take, and others refuse.
pub fn is_format_option(name: &str) -> bool {
    FORMATS.iter().any(|format| format.options().contains(&name))
}

pub(super) fn binary_formats() -> impl Iterator<Item = &'static dyn BinaryFormat> {
    FORMATS.iter().filter_map(|format| format.family().binary())
}
