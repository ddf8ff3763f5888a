//! The rows of a result that a page shows, chosen and put in order.

use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch, StringViewArray};
use datafusion::arrow::compute::kernels::comparison::ilike;
use datafusion::arrow::compute::{SortColumn, SortOptions, cast, concat_batches, filter_record_batch};
use datafusion::arrow::compute::{lexsort_to_indices, or_kleene};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use serde::Serialize;
use weir_core::ResultKind;
use weir_core::batch::{batch_of, take_rows};

use super::chart::{Chart, Roles};
use crate::Result;
use crate::formats::cell_text;

pub const DESCENDING: SortOptions = SortOptions { descending: true, nulls_first: false };

/// A snapshot of a result, for a page to show.
#[derive(Clone, Debug)]
pub struct Sheet {
    pub schema: SchemaRef,
    pub kind: ResultKind,
    /// The columns that the query orders changing rows by.
    pub order: Vec<(usize, SortOptions)>,
    /// The columns that the query groups by, if that is known.
    pub keys: Vec<usize>,
    pub rows: Vec<RecordBatch>,
    /// Rows of windows that have not closed.
    pub open: Vec<RecordBatch>,
    /// Whether the result has more rows than these.
    pub is_partial: bool,
}

/// What the page's script draws.
#[derive(Serialize)]
pub struct View {
    columns: Vec<ColumnHeader>,
    /// The cells of the table, by column, and which of its rows are open.
    cells: Vec<Vec<Option<String>>>,
    open: Vec<bool>,
    /// How many rows match the filter.
    total: usize,
    is_partial: bool,
    charts: Vec<Chart>,
}

#[derive(Serialize)]
struct ColumnHeader {
    name: String,
    is_number: bool,
}

/// Rows in one batch, of which those from `first_open` on are open.
pub struct DisplayedRows {
    pub batch: RecordBatch,
    pub first_open: usize,
}

impl DisplayedRows {
    /// Up to `max_rows` rows, the first by `order`.
    pub fn first_by(&self, order: &[(usize, SortOptions)], max_rows: usize) -> Result<Vec<u32>> {
        let column = |&(column, options): &(usize, SortOptions)| SortColumn {
            values: self.batch.column(column).clone(),
            options: Some(options),
        };
        let columns: Vec<_> = order.iter().map(column).filter(|it| !it.values.data_type().is_nested()).collect();
        let count = max_rows.min(self.batch.num_rows());
        if columns.is_empty() {
            return Ok((0..count as u32).collect());
        }
        Ok(lexsort_to_indices(&columns, Some(count))?.values().to_vec())
    }

    pub fn are_open(&self, rows: &[u32]) -> Vec<bool> {
        rows.iter().map(|&row| row as usize >= self.first_open).collect()
    }
}

impl Sheet {
    /// An empty sheet, with the columns of `schema` under these `names`.
    pub fn new(schema: &Schema, names: &[String], kind: ResultKind) -> Self {
        let fields = schema.fields().iter().zip(names).map(|(it, name)| Field::new(name, it.data_type().clone(), true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        Self {
            schema,
            kind,
            order: Vec::new(),
            keys: Vec::new(),
            rows: Vec::new(),
            open: Vec::new(),
            is_partial: false,
        }
    }

    /// The rows that have `text` in a key, in any case.
    pub fn select(&self, text: &str) -> Result<DisplayedRows> {
        let named = |batch: &RecordBatch| batch_of(&self.schema, batch.columns().to_vec(), batch.num_rows());
        let batches = self.rows.iter().chain(&self.open).map(named).collect::<Result<Vec<_>>>()?;
        let batch = concat_batches(&self.schema, &batches)?;
        let first_open = self.rows.iter().map(RecordBatch::num_rows).sum();
        if text.is_empty() {
            return Ok(DisplayedRows { batch, first_open });
        }
        let escaped = text.replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_");
        let pattern = StringViewArray::new_scalar(format!("%{escaped}%"));
        let keys = Roles::of(&self.schema, &self.keys).keys;
        let mut keep = BooleanArray::from(vec![false; batch.num_rows()]);
        for (index, column) in batch.columns().iter().enumerate() {
            if (keys.is_empty() || keys.contains(&index)) && !column.data_type().is_nested() {
                keep = or_kleene(&keep, &ilike(&cast(column, &DataType::Utf8View)?, &pattern)?)?;
            }
        }
        let first_open = keep.slice(0, first_open).true_count();
        Ok(DisplayedRows { batch: filter_record_batch(&batch, &keep)?, first_open })
    }

    /// The rows that match `text`, with the first `max_rows` of them in the table.
    pub fn view(&self, text: &str, max_rows: usize) -> Result<View> {
        let selection = self.select(text)?;
        let roles = Roles::of(&self.schema, &self.keys);
        let total = selection.batch.num_rows();
        let by_keys = roles.keys.iter().map(|&key| (key, SortOptions::default()));
        let rows = match (self.kind, roles.time, roles.measures.first()) {
            (ResultKind::Bounded, ..) => selection.first_by(&[], max_rows)?,
            _ if !self.order.is_empty() => selection.first_by(&self.order, max_rows)?,
            (_, Some(first), _) | (ResultKind::Changing, _, Some(&first)) => {
                selection.first_by(&[(first, DESCENDING)].into_iter().chain(by_keys).collect::<Vec<_>>(), max_rows)?
            }
            _ => (0..total as u32).rev().take(max_rows).collect(),
        };
        let column =
            |field: &Arc<Field>| ColumnHeader { name: field.name().clone(), is_number: field.data_type().is_numeric() };
        let visible = take_rows(&selection.batch, rows.clone())?;
        Ok(View {
            columns: self.schema.fields().iter().map(column).collect(),
            cells: visible.columns().iter().map(|column| cell_text(column)).collect::<Result<_>>()?,
            open: selection.are_open(&rows),
            total,
            is_partial: self.is_partial,
            charts: roles.charts(&selection)?,
        })
    }
}
