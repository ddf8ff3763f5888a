//! Rows as bytes that compare as the rows do, for state that is looked up by key.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, Rows, SortField};
use datafusion_common::utils::normalize_float_zero;

use crate::Result;
use crate::batch::batch_of;

/// Converts between some columns of batches and Arrow's row format.
#[derive(Debug)]
pub struct RowCodec {
    /// Of those columns.
    pub schema: SchemaRef,
    columns: Vec<usize>,
    converter: RowConverter,
    /// Whether `-0.0` is taken for `0.0`.
    is_of_keys: bool,
}

/// The encoded rows of a batch. With no columns, each is empty.
pub struct Encoded(Option<Rows>, usize);

impl Encoded {
    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        self.0.as_ref().map_or(&[], |rows| rows.row(row).data())
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.1).map(|row| self.row(row))
    }
}

impl RowCodec {
    /// For batches that start with the columns of `schema`.
    pub fn new(schema: &SchemaRef) -> Result<Self> {
        Self::of(schema, 0..schema.fields().len())
    }

    pub fn of(schema: &SchemaRef, columns: impl IntoIterator<Item = usize>) -> Result<Self> {
        Self::sorted(schema, &columns.into_iter().map(|column| (column, SortOptions::default())).collect::<Vec<_>>())
    }

    /// For the columns that rows are matched or partitioned by.
    pub fn of_keys(schema: &SchemaRef, columns: impl IntoIterator<Item = usize>) -> Result<Self> {
        Ok(Self { is_of_keys: true, ..Self::of(schema, columns)? })
    }

    pub fn sorted(schema: &SchemaRef, order: &[(usize, SortOptions)]) -> Result<Self> {
        let fields = order
            .iter()
            .map(|&(column, options)| SortField::new_with_options(schema.field(column).data_type().clone(), options));
        let columns: Vec<usize> = order.iter().map(|(column, _)| *column).collect();
        Ok(Self {
            schema: schema.project(&columns)?.into(),
            converter: RowConverter::new(fields.collect())?,
            columns,
            is_of_keys: false,
        })
    }

    pub fn encode(&self, batch: &RecordBatch) -> Result<Encoded> {
        let own = if self.is_of_keys { normalize_float_zero } else { ArrayRef::clone };
        let columns: Vec<_> = self.columns.iter().map(|&column| own(batch.column(column))).collect();
        self.encode_own(&columns, batch.num_rows())
    }

    /// Encodes just the columns that [`Self::decode`] gives.
    pub fn encode_own(&self, columns: &[ArrayRef], rows: usize) -> Result<Encoded> {
        Ok(Encoded((!columns.is_empty()).then(|| self.converter.convert_columns(columns)).transpose()?, rows))
    }

    pub fn decode<'a>(&self, rows: impl IntoIterator<Item = &'a [u8]>) -> Result<RecordBatch> {
        let parser = self.converter.parser();
        let rows: Vec<_> = rows.into_iter().map(|row| parser.parse(row)).collect();
        let count = rows.len();
        batch_of(&self.schema, self.converter.convert_rows(rows)?, count)
    }
}
