//! Maps SQL types to Arrow types.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields, TimeUnit};
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::sql::sqlparser::ast::{ArrayElemTypeDef, DataType as Sql, ExactNumberInfo, TimezoneInfo};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::dialect;
use super::tokens::tokenize;
use crate::types::timestamp;
use crate::{Error, Result};

const NAMES: [&str; 15] = [
    "STRING",
    "BOOLEAN",
    "TINYINT",
    "SMALLINT",
    "INT",
    "BIGINT",
    "FLOAT",
    "DOUBLE",
    "DECIMAL",
    "DATE",
    "TIMESTAMP",
    "BINARY",
    "ARRAY",
    "MAP",
    "STRUCT",
];

/// The Arrow type of `sql`, with timestamps in `zone`.
pub fn arrow_type(sql: &Sql, zone: &Arc<str>) -> Result<DataType> {
    let unknown = || Error::unknown("type", &sql.to_string().to_uppercase(), NAMES);
    Ok(match sql {
        Sql::Interval { .. } => {
            return Err(Error::new("nothing can be cast to INTERVAL, or stored as one")
                .with_help("write it like INTERVAL '5' MINUTE"));
        }
        Sql::String(_) | Sql::Text | Sql::Varchar(_) | Sql::Char(_) | Sql::Character(_) | Sql::CharacterVarying(_) => {
            DataType::Utf8View
        }
        Sql::Boolean | Sql::Bool => DataType::Boolean,
        Sql::TinyInt(_) => DataType::Int8,
        Sql::SmallInt(_) | Sql::Int2(_) => DataType::Int16,
        Sql::Int(_) | Sql::Integer(_) | Sql::Int4(_) => DataType::Int32,
        Sql::BigInt(_) | Sql::Int8(_) => DataType::Int64,
        Sql::Float(_) | Sql::Real | Sql::Float4 => DataType::Float32,
        Sql::Double(_) | Sql::DoublePrecision | Sql::Float8 => DataType::Float64,
        Sql::Decimal(digits) | Sql::Numeric(digits) | Sql::Dec(digits) => match *digits {
            ExactNumberInfo::None => DataType::Decimal128(10, 0),
            ExactNumberInfo::Precision(precision @ 1..=38) => DataType::Decimal128(precision as u8, 0),
            ExactNumberInfo::PrecisionAndScale(precision @ 1..=38, scale)
                if (0..=precision as i64).contains(&scale) =>
            {
                DataType::Decimal128(precision as u8, scale as i8)
            }
            _ => return Err(Error::new(format!("{sql} is out of range: a decimal has 1 to 38 digits in all"))),
        },
        Sql::Date => DataType::Date32,
        Sql::Timestamp(_, TimezoneInfo::WithoutTimeZone) | Sql::TimestampNtz(_) => {
            DataType::Timestamp(TimeUnit::Microsecond, None)
        }
        Sql::Timestamp(..) | Sql::Datetime(_) => timestamp(zone),
        Sql::Binary(_) | Sql::Varbinary(_) | Sql::Bytea => DataType::Binary,
        Sql::Array(
            ArrayElemTypeDef::AngleBracket(item)
            | ArrayElemTypeDef::Parenthesis(item)
            | ArrayElemTypeDef::SquareBracket(item, _),
        ) => DataType::new_list(arrow_type(item, zone)?, true),
        Sql::Map(key, value) => map_type(arrow_type(key, zone)?, arrow_type(value, zone)?),
        Sql::Struct(fields, _) => {
            let fields = fields.iter().map(|field| {
                let name =
                    field.field_name.as_ref().ok_or_else(|| Error::new("each field of a STRUCT needs a name"))?;
                Ok(Field::new(&name.value, arrow_type(&field.field_type, zone)?, true))
            });
            DataType::Struct(fields.collect::<Result<Fields>>()?)
        }
        Sql::Custom(name, arguments) if arguments.is_empty() => match name.to_string().to_lowercase().as_str() {
            "byte" => DataType::Int8,
            "short" => DataType::Int16,
            "timestamp_ltz" => timestamp(zone),
            _ => return Err(unknown()),
        },
        _ => return Err(unknown()),
    })
}

/// Makes DataFusion's planner read the type of a cast as weir reads that of a column.
#[derive(Debug)]
pub struct Types(pub Arc<str>);

impl TypePlanner for Types {
    fn plan_type_field(&self, sql: &Sql) -> datafusion::common::Result<Option<FieldRef>> {
        Ok(Some(Field::new("", arrow_type(sql, &self.0)?, true).into()))
    }
}

/// Parses the schema argument of `from_json`: a type, or a list of columns.
pub fn parse_schema(text: &str, zone: &Arc<str>) -> Result<DataType> {
    let parse = |text: &str| {
        let tokens = tokenize(text).map_err(|error| Error::new(error.message))?;
        super::nesting::stack_to_parse(tokens.iter().map(|it| &it.token))?;
        let mut parser = dialect::parser(tokens);
        let sql = parser.parse_data_type()?;
        parser.expect_token(&Token::EOF)?;
        arrow_type(&sql, zone)
    };
    parse(text).or_else(|_| parse(&format!("STRUCT<{text}>")))
}

pub fn map_type(key: DataType, value: DataType) -> DataType {
    let key = Field::new("key", key, false);
    let value = Field::new("value", value, true);
    Field::new_map("", "entries", key, value, false, true).data_type().clone()
}
