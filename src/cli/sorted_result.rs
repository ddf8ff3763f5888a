//! An updating result, built up from its changes and kept in order for the terminal.

use std::collections::BTreeMap;

use weir::Result;
use weir::arrow::array::{AsArray, RecordBatch};
use weir::arrow::compute::SortOptions;
use weir::arrow::datatypes::FieldRef;
use weir::arrow::row::{OwnedRow, RowConverter, SortField};

use super::table::{Row, rows_of};

pub struct SortedResult {
    /// The columns of the query's `ORDER BY`, and then every column.
    key_columns: Vec<usize>,
    order_length: usize,
    converter: RowConverter,
    /// Each row, as bytes that sort by `key_columns`, and how many times the result has it.
    counts: BTreeMap<OwnedRow, usize>,
    row_count: usize,
}

impl SortedResult {
    pub fn new(fields: &[FieldRef], order: &[(usize, SortOptions)]) -> Result<Self> {
        let mut keys = order.to_vec();
        keys.extend((0..fields.len()).map(|column| (column, SortOptions::default())));
        let sort_field = |&(column, options): &(usize, SortOptions)| {
            SortField::new_with_options(fields[column].data_type().clone(), options)
        };
        Ok(Self {
            converter: RowConverter::new(keys.iter().map(sort_field).collect())?,
            key_columns: keys.iter().map(|(column, _)| *column).collect(),
            order_length: order.len(),
            counts: BTreeMap::new(),
            row_count: 0,
        })
    }

    /// Applies `changes`, whose first column is `_op`.
    pub fn apply(&mut self, changes: &RecordBatch) -> Result<()> {
        let keys: Vec<_> = self.key_columns.iter().map(|column| changes.column(column + 1).clone()).collect();
        let rows = self.converter.convert_columns(&keys)?;
        for (row, operation) in rows.iter().zip(changes.column(0).as_string_view()) {
            let change = if operation == Some("insert") { 1 } else { -1 };
            self.row_count = self.row_count.saturating_add_signed(change);
            let count = self.counts.entry(row.owned()).or_default();
            *count = count.saturating_add_signed(change);
            if *count == 0 {
                self.counts.remove(&row.owned());
            }
        }
        Ok(())
    }

    pub fn row_count(&self) -> usize {
        self.row_count
    }

    pub fn first_rows(&self, limit: usize) -> Result<Vec<Row>> {
        let rows = self.counts.iter().flat_map(|(row, &count)| std::iter::repeat_n(row.row(), count));
        let columns = self.converter.convert_rows(rows.take(limit))?;
        rows_of(&columns[self.order_length..])
    }
}
