//! What a sink is told of its table.

use datafusion::arrow::datatypes::{Fields, SchemaRef};

use crate::formats::FormatOptions;

/// The table that a statement writes to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SinkTable {
    /// The table's name in SQL, for messages.
    pub name: String,
    /// The columns of each row, spelled as they were declared. The partition columns come last.
    pub schema: SchemaRef,
    /// The indices of the primary key's columns.
    pub key: Vec<usize>,
    /// The indices of the columns that the statement does not name. They are NULL in each row.
    pub omitted: Vec<usize>,
    /// Whether the statement's result is updating, so that rows may be retracted.
    pub is_updating: bool,
    /// The columns that are not partition columns, with their names in lower case, as readers take them.
    pub(crate) stored: Fields,
    pub(crate) format: FormatOptions,
    /// The memory limit of a bounded write's session.
    pub(crate) memory_limit: u64,
}

impl SinkTable {
    /// The partition columns, which are the last of the [`schema`](Self::schema).
    pub fn partition_columns(&self) -> Fields {
        self.schema.fields()[self.stored.len()..].into()
    }
}
