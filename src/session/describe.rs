//! `DESCRIBE`: the columns of a query or a table, or the declaration that says what was inferred of a location.

use datafusion::arrow::array::RecordBatch;
use weir_decode::Locale;

use super::resolve::Resolver;
use super::text_table;
use crate::Result;
use crate::catalog::{ColumnKind, Table};
use crate::formats::Remark;
use crate::secret::hide_secrets;
use crate::sql::{Subject, TableName, Tables};
use crate::types::{sql_identifier, sql_name, sql_string};

impl Resolver<'_> {
    pub fn describe(&self, subject: Subject) -> Result<RecordBatch> {
        let (schema, names) = match subject {
            Subject::Query(query) => {
                let (plan, names) = self.planner().query(query)?;
                (plan.schema().inner().clone(), names)
            }
            Subject::Table(name) => match TableName::of(&name)? {
                TableName::Location(text) => return self.describe_location(&text),
                name => {
                    let table = self.with_all_columns().resolve(&name)?;
                    (table.source.schema(), table.spellings)
                }
            },
        };
        let types = schema.fields().iter().map(|field| sql_name(field.data_type()).to_lowercase());
        text_table(["col_name", "data_type"], names.into_iter().zip(types).map(Into::into))
    }

    fn describe_location(&self, text: &str) -> Result<RecordBatch> {
        let location = self.locate(text)?;
        // The declaration must fit all of the input, and not only a sample.
        self.session.context.inputs.outgrew_sample(&location);
        let options = vec![("location".into(), text.to_owned())];
        let table = self.with_all_columns().anonymous(&options, location.capabilities().is_unbounded, None)?;
        text_table(["statement"], [[declaration(&table, &hide_secrets(text))]])
    }

    /// This resolver, as for a statement that has a `*`.
    fn with_all_columns(&self) -> Self {
        Self { mentions: ["*".to_owned()].into(), ..self.clone() }
    }
}

/// The `CREATE` of a `table` that was given by its `location` alone.
fn declaration(table: &Table, location: &str) -> String {
    let mut stored = Vec::new();
    let mut partitions = Vec::new();
    for index in table.written_columns() {
        let column = &table.columns[index];
        let mut text = format!("{} {}", sql_identifier(&column.spelling), sql_name(column.field.data_type()));
        let remarks = &table.options.inferred.remarks;
        if let Some((_, remark)) = remarks.iter().find(|(name, _)| name == column.field.name()) {
            text += &format!(" COMMENT {}", sql_string(&comment(remark)));
        }
        if column.kind == ColumnKind::Partition {
            partitions.push(text);
        } else {
            stored.push(text);
        }
    }
    let kind = if table.options.is_stream { "STREAM" } else { "TABLE" };
    let mut statement = format!("CREATE {kind} {} ({})", name_for(location), stored.join(", "));
    if !partitions.is_empty() {
        statement += &format!(" PARTITIONED BY ({})", partitions.join(", "));
    }
    format!("{statement} WITH ({});", declared_options(table, location).join(", "))
}

fn declared_options(table: &Table, location: &str) -> Vec<String> {
    let format = &table.options.format;
    let mut options = vec![format!("location = {}", sql_string(location)), format!("format = '{}'", format.name())];
    if !format.kind.default_syntax().quoted {
        return options;
    }
    // Several files may differ in their delimiters and headers, so those stay open for each.
    let is_one_file = !table.options.location.is_several();
    if is_one_file {
        options.push(format!("delimiter = {}", sql_string(&char::from(format.syntax.delimiter).to_string())));
    }
    let has_header = format.header != Some(false);
    if is_one_file || !has_header {
        options.push(format!("header = {has_header}"));
    }
    if let Some(escape) = format.syntax.escape {
        options.push(format!("escape = {}", sql_string(&char::from(escape).to_string())));
    }
    if format.has_optional_columns {
        options.push("optional_columns = true".to_owned());
    }
    if format.notation.decimal == Some(Locale::European) {
        options.push("decimal = ','".to_owned());
    }
    options
}

/// A table's name, made of the last file or folder that `location` names before any wildcard.
fn name_for(location: &str) -> String {
    let path = location.split(['*', '?']).next().unwrap_or_default();
    let file = path.rsplit('/').find(|part| !part.is_empty()).unwrap_or_default();
    let stem = file.split('.').next().unwrap_or_default();
    let name = stem.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    if name.starts_with(char::is_alphabetic) { name.to_lowercase() } else { format!("t{name}") }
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
