//! `SHOW` and `DESCRIBE`, whose answers are small tables of text.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, StringViewArray};
use tokio::runtime::Handle;

use super::describe::declaration;
use super::resolve::Resolver;
use crate::catalog::{ColumnKind, Role};
use crate::connectors::file::partition::{partition_directory, partition_value};
use crate::secret::hide_secrets;
use crate::sql::{Show, Subject, TableName, Tables, function_names};
use crate::types::sql_name;
use crate::{Error, Result};

/// A table of text with these column `names`.
pub fn text_table<const N: usize>(
    names: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<RecordBatch> {
    let rows: Vec<_> = rows.into_iter().collect();
    let column =
        |place: usize| Arc::new(StringViewArray::from_iter_values(rows.iter().map(|row| &row[place]))) as ArrayRef;
    Ok(RecordBatch::try_from_iter((0..N).map(|place| (names[place], column(place))))?)
}

/// Whether `name` matches Hive's `pattern`, in which `*` or `%` is any text and `|` separates choices.
fn matches(pattern: &Option<String>, name: &str) -> bool {
    let choice =
        |choice: &str| glob::Pattern::new(&choice.replace('%', "*").to_lowercase()).is_ok_and(|it| it.matches(name));
    pattern.as_ref().is_none_or(|pattern| pattern.split('|').any(choice))
}

impl Resolver<'_> {
    pub fn show(&self, show: Show) -> Result<RecordBatch> {
        let (catalog, grants) = (|| self.session.catalog.lock(), self.session.grants()?);
        let may_see = |schema: &str, name: Option<&str>| {
            grants
                .as_ref()
                .is_none_or(|all| all.iter().any(|it| it.0 == schema && name.is_none_or(|name| it.1 == name)))
        };
        match show {
            Show::Schemas => text_table(
                ["namespace"],
                catalog().schemas()?.into_iter().filter(|it| may_see(it, None)).map(|name| [name]),
            ),
            Show::Grants => {
                let row = |(name, role): (String, Role)| {
                    [
                        name,
                        role.grants
                            .iter()
                            .map(|(schema, name)| format!("{schema}.{name}"))
                            .collect::<Vec<_>>()
                            .join(", "),
                    ]
                };
                text_table(["role", "may_select"], catalog().roles()?.into_iter().map(row))
            }
            Show::Functions(pattern) => text_table(
                ["function"],
                function_names().into_iter().filter(|name| matches(&pattern, name)).map(|name| [name.into()]),
            ),
            Show::Objects(kinds, schema, pattern) => {
                let schema = schema.map_or(self.schema.clone(), |name| name.value.to_lowercase());
                let objects = catalog()
                    .definitions(&schema)?
                    .into_iter()
                    .filter(|it| kinds.contains(&it.create.kind) && matches(&pattern, &it.name))
                    .filter(|it| may_see(&it.schema, Some(&it.name)));
                text_table(
                    ["namespace", "name", "kind"],
                    objects.map(|it| [it.schema, it.name, format!("{:?}", it.create.kind).to_lowercase()]),
                )
            }
            Show::Create(name) => {
                text_table(["statement"], [[hide_secrets(&self.definition(&TableName::of(&name)?)?.entry.sql).into()]])
            }
            Show::Partitions(name) => {
                let table = self.table(&self.definition(&TableName::of(&name)?)?)?;
                let columns: Vec<_> =
                    table.columns.iter().filter(|column| column.kind == ColumnKind::Partition).collect();
                if columns.is_empty() {
                    return Err(Error::new(format!("`{}` has no partitions", table.name)).at_word(&table.name));
                }
                let files = Handle::current().block_on(self.session.shared.inputs.files(&table.options, true))?;
                let partition = |path: &str| {
                    let parts = columns.iter().map(|it| {
                        Some(partition_directory(&it.spelling, partition_value(path, it.field.name())?.as_deref()))
                    });
                    Some([parts.collect::<Option<Vec<_>>>()?.join("/")])
                };
                text_table(
                    ["partition"],
                    files.iter().filter_map(|file| partition(&file.name)).collect::<BTreeSet<_>>(),
                )
            }
        }
    }

    pub fn describe(&self, subject: Subject) -> Result<RecordBatch> {
        let (schema, names) = match subject {
            Subject::Query(query) => {
                self.planner().query(query).map(|(plan, names)| (plan.schema().inner().clone(), names))?
            }
            Subject::Table(name) if let TableName::Location(text) = TableName::of(&name)? => {
                let (location, everything) =
                    (self.locate(&text)?, Resolver { mentions: ["*".to_owned()].into(), ..self.clone() });
                self.session.shared.inputs.outgrew_sample(&location);
                let table = everything.anonymous(
                    &vec![("location".into(), text.clone())],
                    location.capabilities().is_unbounded,
                    None,
                )?;
                return text_table(["statement"], [[declaration(&table, &hide_secrets(&text))]]);
            }
            Subject::Table(name) => {
                let everything = Resolver { mentions: ["*".to_owned()].into(), ..self.clone() };
                everything.resolve(&TableName::of(&name)?).map(|table| (table.source.schema(), table.spellings))?
            }
        };
        let types = schema.fields().iter().map(|field| sql_name(field.data_type()).to_lowercase());
        text_table(["col_name", "data_type"], names.into_iter().zip(types).map(Into::into))
    }
}
