//! Rows as bytes that compare as the rows do, for state that is looked up by key.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, Rows, SortField};
use datafusion_common::utils::normalize_float_zero;

use crate::Result;
use crate::batch::batch_of;

/// One encoded row or key, in memory of its own.
pub type RowBytes = Box<[u8]>;

/// Converts between some columns of batches and Arrow's row format.
///
/// That format may differ from one release of Arrow to the next, so encoded rows are never stored.
#[derive(Debug)]
pub struct RowCodec {
    /// The schema of the encoded columns.
    schema: SchemaRef,
    /// Where those columns are in the batches that are encoded.
    columns: Vec<usize>,
    converter: RowConverter,
    /// Whether `-0.0` is encoded as `0.0`, so that the two are one key.
    normalizes_zero: bool,
}

/// The encoded rows of one batch.
pub struct EncodedRows {
    /// `None` if there are no columns. Each row is then empty.
    rows: Option<Rows>,
    row_count: usize,
}

impl EncodedRows {
    /// The row with this index.
    #[inline]
    pub fn row(&self, index: usize) -> &[u8] {
        match &self.rows {
            Some(rows) => rows.row(index).data(),
            None => &[],
        }
    }

    /// All rows, in order.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.row_count).map(|index| self.row(index))
    }

    /// How many rows there are.
    pub fn row_count(&self) -> usize {
        self.row_count
    }
}

impl RowCodec {
    /// For all the columns of `schema`. A batch may have further columns after them.
    pub fn new(schema: &SchemaRef) -> Result<Self> {
        Self::for_columns(schema, 0..schema.fields().len())
    }

    /// For some `columns` of `schema`.
    pub fn for_columns(schema: &SchemaRef, columns: impl IntoIterator<Item = usize>) -> Result<Self> {
        let order: Vec<_> = columns.into_iter().map(|column| (column, SortOptions::default())).collect();
        Self::for_order(schema, &order)
    }

    /// For the `columns` that rows are matched or partitioned by.
    pub fn for_keys(schema: &SchemaRef, columns: impl IntoIterator<Item = usize>) -> Result<Self> {
        Ok(Self { normalizes_zero: true, ..Self::for_columns(schema, columns)? })
    }

    /// For sort keys, whose bytes compare in this `order`.
    pub fn for_order(schema: &SchemaRef, order: &[(usize, SortOptions)]) -> Result<Self> {
        let mut columns = Vec::new();
        let mut fields = Vec::new();
        for &(column, options) in order {
            columns.push(column);
            fields.push(SortField::new_with_options(schema.field(column).data_type().clone(), options));
        }
        Ok(Self {
            schema: schema.project(&columns)?.into(),
            converter: RowConverter::new(fields)?,
            columns,
            normalizes_zero: false,
        })
    }

    /// How many columns are encoded.
    pub fn column_count(&self) -> usize {
        self.columns.len()
    }

    /// Encodes the codec's columns of `batch`.
    pub fn encode(&self, batch: &RecordBatch) -> Result<EncodedRows> {
        let prepare = if self.normalizes_zero { normalize_float_zero } else { ArrayRef::clone };
        let columns: Vec<_> = self.columns.iter().map(|&column| prepare(batch.column(column))).collect();
        self.encode_columns(&columns, batch.num_rows())
    }

    /// Encodes `columns`, which are just those that [`Self::decode`] gives.
    pub(crate) fn encode_columns(&self, columns: &[ArrayRef], row_count: usize) -> Result<EncodedRows> {
        let rows = if columns.is_empty() { None } else { Some(self.converter.convert_columns(columns)?) };
        Ok(EncodedRows { rows, row_count })
    }

    /// A batch of the encoded columns, from `rows` that this codec made.
    pub fn decode<'a>(&self, rows: impl IntoIterator<Item = &'a [u8]>) -> Result<RecordBatch> {
        let parser = self.converter.parser();
        let rows: Vec<_> = rows.into_iter().map(|row| parser.parse(row)).collect();
        let row_count = rows.len();
        batch_of(&self.schema, self.converter.convert_rows(rows)?, row_count)
    }
}
