//! Batches and errors, as the protocol has them.

use std::sync::Arc;

use arrow_pg::datatypes::{arrow_schema_to_pg_fields, encode_recordbatch};
use datafusion::arrow::array::{ArrayRef, RecordBatch, StringViewArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use pgwire::api::Type;
use pgwire::api::portal::Format;
use pgwire::api::results::{FieldFormat, FieldInfo, QueryResponse};
use pgwire::error::{ErrorInfo, PgWireError, PgWireResult};
use tokio_util::sync::CancellationToken;

use super::values::Encoding;
use crate::formats::cell_text;
use crate::{Error, Result};

pub struct ResultSet {
    pub schema: SchemaRef,
    pub batches: BoxStream<'static, Result<RecordBatch>>,
}

/// An error that has a code of PostgreSQL's.
pub struct CodedError(Box<ErrorInfo>);

pub fn failure(code: &str, message: impl Into<String>) -> CodedError {
    CodedError(ErrorInfo::new("ERROR".into(), code.into(), message.into()).into())
}

impl CodedError {
    /// Adds the hint, which tells the client what to do.
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }
}

impl From<CodedError> for PgWireError {
    fn from(failure: CodedError) -> Self {
        Self::UserError(failure.0)
    }
}

/// `schema` as clients get it: arrays, maps and structs are text, in JSON.
pub fn plain(schema: &Schema) -> SchemaRef {
    let field = |field: &Arc<Field>| {
        let is_text = field.data_type().is_nested() || field.data_type().is_null();
        Field::new(field.name(), if is_text { DataType::Utf8View } else { field.data_type().clone() }, true)
    };
    Arc::new(Schema::new(schema.fields().iter().map(field).collect::<Vec<_>>()))
}

pub fn fields(schema: &Schema, format: &Format) -> PgWireResult<Vec<FieldInfo>> {
    if matches!(format, Format::Individual(codes) if codes.len() != schema.fields().len()) {
        return Err(Error::new("the result has another number of columns than formats were asked for").into());
    }
    let with_digits = |(info, field): (FieldInfo, &Arc<Field>)| match *field.data_type() {
        // PostgreSQL's modifier counts the four bytes of a value's length too.
        DataType::Decimal128(precision, scale) => {
            info.with_type_modifier((i32::from(precision) << 16) + i32::from(scale) + 4)
        }
        _ => info,
    };
    Ok(arrow_schema_to_pg_fields(schema, format, None)?.into_iter().zip(schema.fields()).map(with_digits).collect())
}

/// `column` as the type that the client was told. PostgreSQL has no integer of one byte.
fn as_told(column: &ArrayRef, told: &DataType) -> Result<ArrayRef> {
    Ok(match told {
        DataType::Int8 => datafusion::arrow::compute::cast(column, &DataType::Int16)?,
        _ if told == column.data_type() => column.clone(),
        DataType::Utf8View => Arc::new(StringViewArray::from(cell_text(column)?)),
        _ => datafusion::arrow::compute::cast(column, told)?,
    })
}

impl ResultSet {
    pub fn respond(
        self,
        format: &Format,
        has_iso_intervals: bool,
        cancel: CancellationToken,
    ) -> PgWireResult<QueryResponse> {
        let Self { schema, batches } = self;
        let fields = Arc::new(fields(&schema, format)?);
        let told = fields.clone();
        let encode = move |batch: RecordBatch| {
            let mut columns = Vec::new();
            let mut infos = Vec::new();
            for ((column, field), info) in batch.columns().iter().zip(schema.fields()).zip(&*told) {
                let column = as_told(column, field.data_type())?;
                let encoding = Encoding { is_binary: info.format() == FieldFormat::Binary, has_iso_intervals };
                // The library passes binary `bytea` on as it is.
                if let Some(encoded) = encoding.encode(&column)? {
                    columns.push((info.name(), Arc::new(encoded) as ArrayRef));
                    infos.push(FieldInfo::new(String::new(), None, None, Type::BYTEA, FieldFormat::Binary));
                } else {
                    columns.push((info.name(), column));
                    infos.push(info.clone());
                }
            }
            Ok(stream::iter(encode_recordbatch(Arc::new(infos), RecordBatch::try_from_iter(columns)?)))
        };
        let cancelled = stream::once(async { Err(Error::interrupted()) }).filter({
            let cancel = cancel.clone();
            move |_| std::future::ready(cancel.is_cancelled())
        });
        let batches = batches.take_until(cancel.cancelled_owned()).chain(cancelled);
        Ok(QueryResponse::new(
            fields,
            batches.map(move |batch| encode(batch?)).map_err(|it: Error| PgWireError::from(it)).try_flatten(),
        ))
    }
}
