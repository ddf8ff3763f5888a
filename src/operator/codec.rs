//! Rows as bytes that are equal when the rows are, for state that is looked up by key.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::row::{RowConverter, Rows, SortField};

use super::batch_of;
use crate::Result;

/// Converts between batches of one schema and Arrow's row format.
#[derive(Debug)]
pub struct RowCodec {
    schema: SchemaRef,
    converter: RowConverter,
}

/// The encoded rows of a batch. With no columns, each is empty.
pub struct Encoded(Option<Rows>);

impl Encoded {
    pub fn row(&self, row: usize) -> &[u8] {
        self.0.as_ref().map_or(&[], |rows| rows.row(row).data())
    }
}

impl RowCodec {
    pub fn new(schema: &SchemaRef) -> Result<Self> {
        let fields = schema.fields().iter().map(|field| SortField::new(field.data_type().clone()));
        Ok(Self { schema: schema.clone(), converter: RowConverter::new(fields.collect())? })
    }

    /// Encodes the leading columns of `batch`, as many as the schema has.
    pub fn encode(&self, batch: &RecordBatch) -> Result<Encoded> {
        let columns = &batch.columns()[..self.schema.fields().len()];
        Ok(Encoded((!columns.is_empty()).then(|| self.converter.convert_columns(columns)).transpose()?))
    }

    pub fn decode<'a>(&self, rows: impl IntoIterator<Item = &'a [u8]>) -> Result<RecordBatch> {
        let parser = self.converter.parser();
        let rows: Vec<_> = rows.into_iter().map(|row| parser.parse(row)).collect();
        let count = rows.len();
        batch_of(&self.schema, self.converter.convert_rows(rows)?, count)
    }
}
