//! What was decided about a location, as the statement that declares the same.

use weir_decode::Locale;

use crate::catalog::{ColumnKind, Table};
use crate::formats::Remark;
use crate::types::{sql_identifier, sql_name, sql_string};

/// The `CREATE` of a `table` that was given by its `location` alone.
pub fn declaration(table: &Table, location: &str) -> String {
    let (options, format) = (&table.options, &table.options.format);
    let column = |&place: &usize| {
        let column = &table.columns[place];
        let remark = options.inferred.remarks.iter().find(|(name, _)| name == column.field.name());
        let comment = remark.map(|(_, remark)| format!(" COMMENT {}", sql_string(&comment(remark))));
        format!(
            "{} {}{}",
            sql_identifier(&column.spelling),
            sql_name(column.field.data_type()),
            comment.unwrap_or_default()
        )
    };
    let (stored, partitions): (Vec<_>, Vec<_>) =
        table.written_columns().into_iter().partition(|&place| table.columns[place].kind != ColumnKind::Partition);
    let list = |places: &[usize]| places.iter().map(column).collect::<Vec<_>>().join(", ");
    let partitioned =
        if partitions.is_empty() { String::new() } else { format!(" PARTITIONED BY ({})", list(&partitions)) };

    let mut written =
        vec![format!("location = {}", sql_string(location)), format!("format = '{}'", options.format.name())];
    if format.kind.default_syntax().quoted {
        let delimiter = char::from(format.syntax.delimiter);
        // Files that differ in their delimiters are each to be judged.
        written.extend(
            (!options.location.is_several()).then(|| format!("delimiter = {}", sql_string(&delimiter.to_string()))),
        );
        written.extend(
            (format.header == Some(false) || !options.location.is_several())
                .then(|| format!("header = {}", format.header != Some(false))),
        );
        if let Some(escape) = format.syntax.escape {
            written.push(format!("escape = {}", sql_string(&char::from(escape).to_string())));
        }
        written.extend(format.has_optional_columns.then(|| "optional_columns = true".to_owned()));
        written.extend((format.notation.decimal == Some(Locale::European)).then(|| "decimal = ','".to_owned()));
    }
    let file = location
        .split(['*', '?'])
        .next()
        .unwrap_or_default()
        .rsplit('/')
        .find(|part| !part.is_empty())
        .unwrap_or_default();
    let name: String = file
        .split('.')
        .next()
        .unwrap_or_default()
        .chars()
        .map(|it| if it.is_ascii_alphanumeric() { it } else { '_' })
        .collect();
    let name = if name.starts_with(char::is_alphabetic) { name.to_lowercase() } else { format!("t{name}") };
    let kind = if options.is_stream { "STREAM" } else { "TABLE" };
    format!("CREATE {kind} {name} ({}){partitioned} WITH ({});", list(&stored), written.join(", "))
}

fn comment(remark: &Remark) -> String {
    match remark {
        Remark::Mixed(word) => format!("text for the sake of values such as {word}"),
        Remark::Lookalike(word) => format!("text such as {word}"),
        Remark::OwnOrder(kind) => format!("the text of a {kind}"),
        Remark::DateOrder(Some(Locale::European)) => "day first".to_owned(),
        Remark::DateOrder(Some(Locale::American)) => "month first".to_owned(),
        Remark::DateOrder(None) => "no value shows whether the day or the month is first".to_owned(),
    }
}
