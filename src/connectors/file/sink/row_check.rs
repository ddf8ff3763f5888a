//! Rows that a table's files cannot hold, such as one whose partition value is too long for a directory's name.
//!
//! A job must find those before it commits them, or it could never get past them. So its query ends in a step that
//! fails on them, which makes rejects of them as any expression that fails does.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};

use super::split::Split;
use crate::Result;
use crate::catalog::Table;
use crate::formats::{TextWriter, check_times};
use crate::operators::{Step, Steps, batch_of};

const NAME: &str = "is_writable";

/// That step for `table`, unless its files hold any row.
pub fn row_check(table: &Table) -> Result<Option<Steps>> {
    if !table.options.location.has_files() {
        return Ok(None);
    }
    let split = Split::new(table)?;
    let is_text = !split.options.format.is_binary();
    let has_times = split.stored.iter().any(|field| field.data_type().is_temporal());
    if split.partitions.is_empty() && !split.options.format.has_unquoted_cells() && !(is_text && has_times) {
        return Ok(None);
    }
    let fields: Vec<_> = split.schema.fields().iter().chain(&split.partitions).cloned().collect();
    let schema = Arc::new(Schema::new(fields.clone()));
    // What fails with no rows is a fault of the table.
    check(&split, &RecordBatch::new_empty(schema.clone()))?;

    let body = move |columns: &[ColumnarValue]| -> datafusion::common::Result<ColumnarValue> {
        let columns = ColumnarValue::values_to_arrays(columns)?;
        let rows = columns[0].len();
        check(&split, &batch_of(&schema, columns, rows)?)?;
        Ok(ColumnarValue::Scalar(ScalarValue::Boolean(Some(true))))
    };
    let types = fields.iter().map(|field| field.data_type().clone()).collect();
    let function = create_udf(NAME, types, DataType::Boolean, Volatility::Immutable, Arc::new(body));
    let columns =
        fields.iter().enumerate().map(|(at, field)| Arc::new(Column::new(field.name(), at)) as PhysicalExprRef);
    let result = Field::new(NAME, DataType::Boolean, false).into();
    let call = ScalarFunctionExpr::new(NAME, function.into(), columns.collect(), result, Arc::default());
    Ok(Some(Steps(vec![Step::Filter(Arc::new(call))])))
}

fn check(split: &Split, batch: &RecordBatch) -> Result<()> {
    split.check_partitions(batch)?;
    let stored = &batch.columns()[..split.stored.len()];
    if split.options.format.has_unquoted_cells() {
        let rows = batch_of(&split.schema, stored.to_vec(), batch.num_rows())?;
        TextWriter::for_table(&split.options.format, split.schema.clone()).rows(&rows, &mut Vec::new())?;
    } else if !split.options.format.is_binary() {
        stored.iter().try_for_each(|column| check_times(column.as_ref()))?;
    }
    Ok(())
}
