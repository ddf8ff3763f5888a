//! `SHOW`, whose answers are small tables of text.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, StringViewArray};
use tokio::runtime::Handle;

use super::resolve::Resolver;
use crate::catalog::{ColumnKind, Role};
use crate::connectors::file::partition::{partition_directory, partition_value};
use crate::secret::hide_secrets;
use crate::sql::{Show, TableName, function_names};
use crate::{Error, Result};

/// A table of text with these column `names`.
pub fn text_table<const N: usize>(
    names: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<RecordBatch> {
    let rows: Vec<_> = rows.into_iter().collect();
    let column =
        |index: usize| Arc::new(StringViewArray::from_iter_values(rows.iter().map(|row| &row[index]))) as ArrayRef;
    Ok(RecordBatch::try_from_iter((0..N).map(|index| (names[index], column(index))))?)
}

/// Whether `name` matches Hive's `pattern`, in which `*` or `%` is any text and `|` separates choices.
fn matches(pattern: &Option<String>, name: &str) -> bool {
    let choice =
        |choice: &str| glob::Pattern::new(&choice.replace('%', "*").to_lowercase()).is_ok_and(|it| it.matches(name));
    pattern.as_ref().is_none_or(|pattern| pattern.split('|').any(choice))
}

impl Resolver<'_> {
    pub fn show(&self, show: Show) -> Result<RecordBatch> {
        let catalog = || self.session.catalog.lock();
        let grants = self.session.grants()?;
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
                    let tables: Vec<_> =
                        role.grants.iter().map(|(schema, table)| format!("{schema}.{table}")).collect();
                    [name, tables.join(", ")]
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
            Show::Partitions(name) => self.show_partitions(&TableName::of(&name)?),
        }
    }

    fn show_partitions(&self, name: &TableName) -> Result<RecordBatch> {
        let table = self.table(&self.definition(name)?)?;
        let columns: Vec<_> = table.columns.iter().filter(|column| column.kind == ColumnKind::Partition).collect();
        if columns.is_empty() {
            return Err(Error::new(format!("`{}` has no partitions", table.name)).at_word(&table.name));
        }
        let partition_of = |path: &str| {
            let mut directories = Vec::new();
            for column in &columns {
                let value = partition_value(path, column.field.name())?;
                directories.push(partition_directory(&column.spelling, value.as_deref()));
            }
            Some([directories.join("/")])
        };
        let files = Handle::current().block_on(self.session.context.inputs.files(&table.options, true))?;
        let partitions: BTreeSet<_> = files.iter().filter_map(|file| partition_of(&file.name)).collect();
        text_table(["partition"], partitions)
    }
}
