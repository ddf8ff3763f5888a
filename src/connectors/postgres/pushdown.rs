//! The statement that has PostgreSQL give only the columns and rows that a scan needs.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, Operator};

use super::client::{Database, quoted};
use crate::connectors::ScanRequest;
use crate::formats::cell_text;
use crate::types::{UTC, timestamp};
use crate::{Error, ErrorKind, Result};

/// The type that a column of PostgreSQL's type `name` is read as, and whether both order their values alike.
pub fn postgres_type(name: &str, zone: &Arc<str>) -> (DataType, bool) {
    let (base, rest) = name.split_once('(').unwrap_or((name, ""));
    let digits = rest
        .split(')')
        .next()
        .and_then(|it| it.split_once(','))
        .and_then(|(all, scale)| Some((all.parse().ok()?, scale.parse().ok()?)));
    match base {
        _ if let Some(item) = name.strip_suffix("[]") => (DataType::new_list(postgres_type(item, zone).0, true), false),
        "boolean" => (DataType::Boolean, true),
        "smallint" => (DataType::Int16, true),
        "integer" => (DataType::Int32, true),
        "bigint" => (DataType::Int64, true),
        "real" => (DataType::Float32, false),
        "double precision" => (DataType::Float64, true),
        "numeric" if let Some((precision @ 1..=38, scale @ 0..=38)) = digits => {
            (DataType::Decimal128(precision, scale), true)
        }
        "numeric" => (DataType::Decimal128(38, 18), false),
        "money" => (DataType::Decimal128(19, 2), false),
        "oid" => (DataType::Int64, false),
        // As its seconds, since a stored column cannot be an interval.
        _ if base == "interval" || base.starts_with("interval ") => (DataType::Decimal128(24, 6), false),
        "date" => (DataType::Date32, true),
        _ if base == "timestamp" || base.starts_with("timestamp ") => {
            (timestamp(zone), name.ends_with("with time zone") || **zone == *UTC)
        }
        _ => (DataType::Utf8View, matches!(base, "text" | "character varying")),
    }
}

/// Whether PostgreSQL's type `name` is read as text that has another order than its values, as an enum or `inet` is.
pub fn has_own_order(name: &str) -> bool {
    const LIKE_TEXT: &str = "text character bpchar citext name \"char\" uuid bytea bit macaddr macaddr8 json jsonb xml";
    let base = name.split(['(', ' ']).next().unwrap_or_default();
    let is_time_of_day = base == "time" && name.ends_with("without time zone");
    postgres_type(name, &UTC.into()).0.is_string() && !is_time_of_day && !LIKE_TEXT.split(' ').any(|it| it == base)
}

/// A `COPY` of the table, whose `actual` columns are these, with NULL for all that the `request` does not read.
///
/// Filters that mean the same in PostgreSQL are pushed down to it. The query still applies all of its filters.
pub fn copy_statement(request: &ScanRequest, database: &Database, actual: &[(String, String)]) -> Result<String> {
    let find = |name: &str| {
        actual.iter().find(|(own, _)| own == name).or_else(|| actual.iter().find(|(own, _)| own.to_lowercase() == name))
    };
    let mut columns = Vec::new();
    let mut texts = Vec::new();
    for (index, field) in request.fields.iter().enumerate() {
        if !request.columns.contains(field.name()) {
            columns.push("NULL".to_owned());
            continue;
        }
        let (name, kind) = find(field.name()).ok_or_else(|| {
            Error::unknown(&format!("column of {database}:"), field.name(), actual.iter().map(|it| &it.0))
                .with_kind(ErrorKind::UnknownColumn)
        })?;
        if *field.data_type() == DataType::Binary {
            return Err(Error::new(format!("`{name}` cannot be read as BINARY"))
                .with_help(format!("declare it as STRING, and write unhex(substr({name}, 3))")));
        }
        columns.push(format!("{} AS c{index}", value(&quoted(name), kind, field.data_type())));
        if field.data_type().is_string() {
            texts.push(format!("c{index}"));
        }
    }
    let column = |expr: &Expr| {
        let field = request.fields.iter().find(|it| Some(it.name()) == expr.try_as_col().map(|column| &column.name))?;
        let (name, kind) = find(field.name())?;
        let declared = field.data_type();
        let zone = if let DataType::Timestamp(_, Some(zone)) = declared { zone.clone() } else { UTC.into() };
        let (own, is_alike) = postgres_type(kind, &zone);
        (is_alike && (own == *declared || (own.is_integer() && declared.is_integer()))).then(|| quoted(name))
    };
    let conditions: Vec<_> = request.filters.iter().filter_map(|filter| condition(filter, &column)).collect();
    let filter = if conditions.is_empty() { String::new() } else { format!(" WHERE {}", conditions.join(" AND ")) };
    let quoting = if texts.is_empty() { String::new() } else { format!(", FORCE_QUOTE ({})", texts.join(", ")) };
    Ok(format!(
        "COPY (SELECT {} FROM {}{filter}) TO STDOUT (FORMAT csv, NULL '\\N'{quoting})",
        columns.join(", "),
        database.name("")
    ))
}

/// The expression whose text is read as `declared`, for a `column` of PostgreSQL's type `kind`.
fn value(column: &str, kind: &str, declared: &DataType) -> String {
    if let Some(item_kind) = kind.strip_suffix("[]") {
        let item_type = if let DataType::List(item) = declared { item.data_type() } else { declared };
        return match value("item", item_kind, item_type) {
            item if item == "item" => format!("to_json({column})"),
            item => format!(
                "CASE WHEN {column} IS NOT NULL THEN to_json(ARRAY(SELECT {item} FROM unnest({column}) item)) END"
            ),
        };
    }
    match kind.split(['(', ' ']).next().unwrap_or_default() {
        "money" | "oid" if declared.is_numeric() => {
            format!("{column}::{}", if kind == "money" { "numeric" } else { "bigint" })
        }
        "interval" if declared.is_numeric() => format!("extract(epoch FROM {column})::numeric(24, 6)"),
        // The spaces that pad it are no part of its value.
        "character" | "bpchar" if !kind.starts_with("character varying") => format!("{column}::text"),
        _ => column.to_owned(),
    }
}

fn condition(expr: &Expr, column: &dyn Fn(&Expr) -> Option<String>) -> Option<String> {
    use Operator::*;
    let inner = |expr: &Expr| condition(expr, column);
    Some(match expr {
        Expr::BinaryExpr(it) if matches!(it.op, And | Or) => {
            format!("({} {} {})", inner(&it.left)?, it.op, inner(&it.right)?)
        }
        Expr::BinaryExpr(it) if matches!(it.op, Eq | NotEq | Lt | LtEq | Gt | GtEq) => {
            let is_ordered_text = !matches!(it.op, Eq | NotEq) && it.right.as_literal()?.data_type().is_string();
            format!(
                "{} {} {}{}",
                column(&it.left)?,
                it.op,
                literal(&it.right)?,
                if is_ordered_text { " COLLATE \"C\"" } else { "" }
            )
        }
        Expr::InList(it) => {
            let items = it.list.iter().map(literal).collect::<Option<Vec<_>>>()?;
            format!("{}{} IN ({})", column(&it.expr)?, if it.negated { " NOT" } else { "" }, items.join(", "))
        }
        Expr::IsNull(it) => format!("{} IS NULL", column(it)?),
        Expr::IsNotNull(it) => format!("{} IS NOT NULL", column(it)?),
        Expr::Not(it) => format!("NOT ({})", inner(it)?),
        _ => column(expr)?,
    })
}

fn literal(expr: &Expr) -> Option<String> {
    let value = expr.as_literal()?;
    let text = cell_text(&value.to_array().ok()?).ok()?.pop()??;
    let is_plain_time = || text.starts_with(|first: char| first.is_ascii_digit()) && !text.starts_with("0000");
    match value.data_type() {
        exact if exact.is_integer() || matches!(exact, DataType::Decimal128(..)) => Some(text),
        time if time.is_temporal() && !is_plain_time() => None,
        _ => (!text.contains('\0')).then(|| format!("'{}'", text.replace('\'', "''"))),
    }
}
