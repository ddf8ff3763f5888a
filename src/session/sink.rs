//! From a [`Write`] to the sink that its table's connector gives.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use weir_core::batch::batch_of;

use super::write::Write;
use crate::connectors::sink::{BatchSink, Replace, RowCheck, SinkTable, TwoPhaseSink, UpdateMode};
use crate::operators::{Step, Steps};
use crate::{Error, Result};

/// The name of the function that runs a sink's [`RowCheck`].
const ROW_CHECK_FUNCTION: &str = "is_writable";

/// What a streaming query must do at its end, for the sake of its sink.
pub struct SinkNeeds {
    /// Whether it must keep its whole result, since the sink takes no changes.
    pub whole_result: bool,
    /// A step that fails on the rows that the sink cannot hold, which makes rejects of them as any failed expression does.
    pub row_check: Option<Steps>,
}

impl Write {
    /// The table as its sink is told of it. `is_updating` says whether the statement may retract rows.
    pub fn sink_table(&self, is_updating: bool) -> SinkTable {
        let table = &self.table;
        let written = table.written_columns();
        let field = |&index: &usize| {
            let column = &table.columns[index];
            Field::new(&column.spelling, column.field.data_type().clone(), true)
        };
        let among_written = |columns: &[usize]| {
            columns.iter().filter_map(|wanted| written.iter().position(|column| column == wanted)).collect()
        };
        SinkTable {
            name: table.name.clone(),
            schema: Arc::new(Schema::new(written.iter().map(field).collect::<Vec<_>>())),
            key: among_written(&table.primary_key),
            omitted: among_written(&self.omitted),
            is_updating,
            stored: table.stored.clone(),
            format: table.options.format.clone(),
            memory_limit: u64::MAX,
        }
    }

    /// Opens a bounded write to the table. It blocks.
    pub fn batch_sink(&self, memory_limit: u64) -> Result<Box<dyn BatchSink>> {
        let table = SinkTable { memory_limit, ..self.sink_table(false) };
        self.check_document(&table)?;
        self.table.options.location.batch_sink(&table, self.replace.clone())
    }

    pub fn stream_sink(&self, table: &SinkTable) -> Result<Box<dyn TwoPhaseSink>> {
        self.check_document(table)?;
        self.table.options.location.stream_sink(table)
    }

    fn check_document(&self, table: &SinkTable) -> Result<()> {
        if !table.format.is_document() {
            return Ok(());
        }
        let location = &self.table.options.location;
        if !location.has_files() || location.is_directory() || !table.partition_columns().is_empty() {
            return Err(
                Error::new("a workbook or a page is one file").with_help("give the name of a file, and no partitions")
            );
        }
        Ok(())
    }

    /// Fails unless the table can hold the result of a streaming query, and says what that query must do for it.
    pub fn plan_stream(&self, is_updating: bool) -> Result<SinkNeeds> {
        if self.replace == Replace::Written {
            return Err(
                Error::new("a stream cannot overwrite the partitions that it comes to").with_help("write INSERT INTO")
            );
        }
        let table = self.sink_table(is_updating);
        let sink = self.stream_sink(&table)?;
        if table.format.is_document() {
            return Err(Error::new("a workbook or a page cannot grow with a stream")
                .with_help("run with --batch, or watch the stream with --ui"));
        }
        if is_updating && sink.update_mode() == UpdateMode::Upsert && table.key.is_empty() {
            let name = &table.name;
            return Err(Error::new(format!(
                "the rows of this query change, and `{name}` has no key to replace them by"
            ))
            .with_help("declare its PRIMARY KEY, or group by a window that closes"));
        }
        sink.check_table(&table)?;
        Ok(SinkNeeds {
            whole_result: is_updating && sink.update_mode() == UpdateMode::WholeResult,
            row_check: sink.row_check(&table)?.map(|check| row_check_step(&table.schema, check)),
        })
    }
}

/// A filter that keeps every row of this `schema`, and fails where `check` does.
fn row_check_step(schema: &SchemaRef, check: RowCheck) -> Steps {
    let batch_schema = schema.clone();
    let body = move |columns: &[ColumnarValue]| -> datafusion::common::Result<ColumnarValue> {
        let columns = ColumnarValue::values_to_arrays(columns)?;
        let rows = columns[0].len();
        check(&batch_of(&batch_schema, columns, rows)?)?;
        Ok(ColumnarValue::Scalar(ScalarValue::Boolean(Some(true))))
    };
    let fields = schema.fields();
    let types = fields.iter().map(|field| field.data_type().clone()).collect();
    let function = create_udf(ROW_CHECK_FUNCTION, types, DataType::Boolean, Volatility::Immutable, Arc::new(body));
    let arguments =
        fields.iter().enumerate().map(|(index, field)| Arc::new(Column::new(field.name(), index)) as PhysicalExprRef);
    let result = Field::new(ROW_CHECK_FUNCTION, DataType::Boolean, false).into();
    let call =
        ScalarFunctionExpr::new(ROW_CHECK_FUNCTION, function.into(), arguments.collect(), result, Arc::default());
    Steps(vec![Step::Filter(Arc::new(call))])
}
