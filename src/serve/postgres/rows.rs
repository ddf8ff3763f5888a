//! Batches and errors, as the protocol has them.

use std::sync::Arc;

use arrow_pg::datatypes::{arrow_schema_to_pg_fields, encode_recordbatch};
use datafusion::arrow::array::{ArrayRef, BinaryArray, RecordBatch, StringViewArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use pgwire::api::Type;
use pgwire::api::portal::Format;
use pgwire::api::results::{FieldFormat, FieldInfo, QueryResponse};
use pgwire::error::{ErrorInfo, PgWireError, PgWireResult};
use tokio_util::sync::CancellationToken;

use crate::error::Pointer;
use crate::format::cell_text;
use crate::session::DENIED;
use crate::{Error, Result};

pub struct Table {
    pub schema: SchemaRef,
    pub batches: BoxStream<'static, Result<RecordBatch>>,
}

impl From<Error> for PgWireError {
    fn from(error: Error) -> Self {
        let code = match error.message() {
            _ if error.is_interrupted() => return Self::QueryCanceled,
            message if message.starts_with(DENIED) => "42501",
            message if message.starts_with("unknown table") => "42P01",
            message if message.starts_with("unknown column") => "42703",
            _ if matches!(error.pointer(), Pointer::Data) => "58000",
            _ => "42000",
        };
        let mut info = ErrorInfo::new("ERROR".into(), code.into(), error.message().into());
        info.hint = error.help().map(str::to_owned);
        Self::UserError(info.into())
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
    arrow_schema_to_pg_fields(schema, format, None)
}

/// `column` for the library to encode as `wanted`. That holds only 28 digits, so a decimal is encoded here.
fn prepared(column: &ArrayRef, wanted: &DataType, format: FieldFormat) -> Result<ArrayRef> {
    crate::format::check_times(column)?;
    let encode = |text: String| if format == FieldFormat::Binary { binary_numeric(&text) } else { text.into_bytes() };
    Ok(match wanted {
        DataType::Decimal128(..) => {
            Arc::new(cell_text(column)?.into_iter().map(|it| it.map(encode)).collect::<BinaryArray>())
        }
        _ if wanted == column.data_type() => column.clone(),
        DataType::Utf8View => Arc::new(StringViewArray::from(cell_text(column)?)),
        _ => datafusion::arrow::compute::cast(column, wanted)?,
    })
}

/// The count of its digits in base 10,000, the weight of the first, the sign and the scale, and then those digits.
fn binary_numeric(text: &str) -> Vec<u8> {
    let unsigned = text.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let (before, after) = (whole.len().next_multiple_of(4), fraction.len().next_multiple_of(4));
    let padded = format!("{whole:0>before$}{fraction:0<after$}");
    let digits =
        padded.as_bytes().chunks(4).map(|four| four.iter().fold(0, |sum, digit| sum * 10 + usize::from(digit - b'0')));
    let head = [padded.len() / 4, before / 4 - 1, if text.starts_with('-') { 0x4000 } else { 0 }, fraction.len()];
    head.into_iter().chain(digits).flat_map(|word| (word as u16).to_be_bytes()).collect()
}

impl Table {
    pub fn respond(self, format: &Format, cancel: CancellationToken) -> PgWireResult<QueryResponse> {
        let Self { schema, batches } = self;
        let fields = Arc::new(fields(&schema, format)?);
        let as_bytes = |(field, info): (&Arc<Field>, &FieldInfo)| match field.data_type() {
            DataType::Decimal128(..) => FieldInfo::new(String::new(), None, None, Type::BYTEA, FieldFormat::Binary),
            _ => info.clone(),
        };
        let (told, encoded) =
            (fields.clone(), Arc::new(schema.fields().iter().zip(&*fields).map(as_bytes).collect::<Vec<_>>()));
        let encode = move |batch: RecordBatch| {
            let columns = batch.columns().iter().zip(schema.fields()).zip(&*told);
            let columns = columns
                .map(|((column, field), info)| Ok((info.name(), prepared(column, field.data_type(), info.format())?)));
            let batch = RecordBatch::try_from_iter(columns.collect::<Result<Vec<_>>>()?)?;
            Ok(stream::iter(encode_recordbatch(encoded.clone(), batch)))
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

/// A value of a parameter's type, to plan a statement with before it has its own.
pub fn example(of: &Type) -> ScalarValue {
    match *of {
        Type::BOOL => false.into(),
        Type::INT2 | Type::INT4 => 1.into(),
        Type::INT8 => 1_i64.into(),
        Type::FLOAT4 => 1_f32.into(),
        Type::FLOAT8 => 1_f64.into(),
        Type::NUMERIC => ScalarValue::Decimal128(Some(1), 38, 10),
        Type::DATE => ScalarValue::Date32(Some(0)),
        Type::TIMESTAMP => ScalarValue::TimestampMicrosecond(Some(0), None),
        Type::TIMESTAMPTZ => ScalarValue::TimestampMicrosecond(Some(0), Some(crate::types::UTC.into())),
        _ => ScalarValue::Utf8(None),
    }
}
