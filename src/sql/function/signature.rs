//! The list of functions, and the choice of a signature for a call.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::logical_expr::Expr;

use super::Builder;
use super::coerce::{common_type, digits};
use super::time_operator::is_wall_clock;
use crate::types::{sql_name, timestamp};
use crate::{Error, Result};

/// How a function is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Scalar,
    /// With `GROUP BY` or `OVER`.
    Aggregate,
}

struct Signature {
    parameters: Vec<&'static str>,
    /// Whether the last parameter takes one or more arguments.
    variadic: bool,
    template: &'static str,
}

const LISTS: [(Family, &str); 5] = [
    (Family::Scalar, include_str!("list/numbers.txt")),
    (Family::Scalar, include_str!("list/text.txt")),
    (Family::Scalar, include_str!("list/time.txt")),
    (Family::Scalar, include_str!("list/collections.txt")),
    (Family::Aggregate, include_str!("list/aggregates.txt")),
];

/// Functions that take a `TIMESTAMP_NTZ` as it is. The others first put it into the session's zone.
const OF_WALL_CLOCK: [&str; 14] = [
    "date_add",
    "date_diff",
    "date_part",
    "dateadd",
    "datediff",
    "datepart",
    "extract",
    "hour",
    "minute",
    "second",
    "timestampadd",
    "timestampdiff",
    "to_unix_timestamp",
    "unix_timestamp",
];

static FUNCTIONS: LazyLock<BTreeMap<&str, (Family, Vec<Signature>)>> = LazyLock::new(|| {
    let mut functions: BTreeMap<_, (Family, Vec<Signature>)> = BTreeMap::new();
    for (family, line) in LISTS.iter().flat_map(|(family, list)| list.lines().map(move |line| (*family, line))) {
        let Some((head, template)) = line.split_once(") = ") else { continue };
        let (names, parameters) = head.split_once('(').unwrap_or_default();
        for name in names.split(", ") {
            let variadic = parameters.ends_with("...");
            let listed = parameters.trim_end_matches("...");
            let parameters = listed.split(", ").filter(|parameter| !parameter.is_empty()).collect();
            functions.entry(name).or_insert((family, Vec::new())).1.push(Signature { parameters, variadic, template });
        }
    }
    functions
});

/// The names of the scalar, aggregate and window functions.
pub fn function_names() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.keys().copied()
}

pub fn family(name: &str) -> Option<Family> {
    FUNCTIONS.get(name).map(|(family, _)| *family)
}

/// How well an argument suits a parameter.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Exact,
    Widened,
    Converted,
}

fn fit(parameter: &str, given: &DataType) -> Option<Fit> {
    use DataType::*;
    let is_binary = matches!(given, Binary | BinaryView | LargeBinary);
    let exact = match parameter {
        "any" | "same" | "item" => true,
        "string" => given.is_string(),
        "binary" => is_binary,
        "boolean" => *given == Boolean,
        "int" | "bigint" | "integer" => given.is_integer(),
        "double" | "floating" => given.is_floating(),
        "decimal" => matches!(given, Decimal128(..)),
        "number" => given.is_numeric(),
        "date" => *given == Date32,
        "timestamp" => matches!(given, Timestamp(..)),
        "interval" => matches!(given, Interval(_) | Duration(_)),
        "array" => matches!(given, List(_)),
        _ => matches!(given, Map(..)),
    };
    match parameter {
        _ if exact => Some(Fit::Exact),
        "array" if *given == Null => Some(Fit::Converted),
        "map" | "interval" | "floating" => None,
        _ if *given == Null => Some(Fit::Widened),
        "double" | "decimal" if given.is_integer() => {
            Some(if parameter == "double" { Fit::Widened } else { Fit::Converted })
        }
        "double" if given.is_numeric() || given.is_string() => Some(Fit::Widened),
        "timestamp" if *given == Date32 || given.is_string() => Some(Fit::Widened),
        "array" | "decimal" => None,
        _ if given.is_string() => Some(Fit::Converted),
        // Bytes are not text: a function that has its own meaning for them must say so.
        "string" if !given.is_nested() && !is_binary => Some(Fit::Converted),
        "int" | "bigint" if given.is_numeric() => Some(Fit::Converted),
        "date" if matches!(given, Timestamp(..)) => Some(Fit::Converted),
        _ => None,
    }
}

impl Signature {
    fn parameter(&self, position: usize) -> &'static str {
        self.parameters[position.min(self.parameters.len() - 1)]
    }

    fn fit(&self, types: &[DataType]) -> Option<Fit> {
        let count = self.parameters.len();
        if types.len() < count || (types.len() > count && !self.variadic) {
            return None;
        }
        types
            .iter()
            .enumerate()
            .try_fold(Fit::Exact, |worst, (at, given)| Some(worst.max(fit(self.parameter(at), given)?)))
    }
}

impl Builder<'_> {
    /// Calls a function of the list.
    pub fn call(&self, name: &str, arguments: Vec<Expr>) -> Result<Expr> {
        let (_, signatures) = FUNCTIONS.get(name).ok_or_else(|| Error::unknown("function", name, function_names()))?;
        let types = arguments.iter().map(|argument| self.type_of(argument)).collect::<Result<Vec<_>>>()?;
        let fitting = signatures.iter().filter_map(|signature| Some((signature.fit(&types)?, signature)));
        let Some((_, signature)) = fitting.min_by_key(|(fit, _)| *fit) else {
            let given: Vec<_> = types.iter().map(sql_name).collect();
            let form =
                |it: &Signature| format!("{name}({}{})", it.parameters.join(", "), if it.variadic { "…" } else { "" });
            return Err(Error::bad_call(name, format!("does not take ({})", given.join(", ")))
                .with_help(format!("weir has {}", signatures.iter().map(form).collect::<Vec<_>>().join(", "))));
        };
        let built = if OF_WALL_CLOCK.contains(&name) && is_wall_clock(&types) {
            self.zoneless().call_on_wall_clock(signature, arguments, &types)
        } else {
            self.call_signature(signature, arguments, &types)
        };
        built.map_err(|error| error.in_function(name))
    }

    fn call_signature(&self, signature: &Signature, arguments: Vec<Expr>, types: &[DataType]) -> Result<Expr> {
        let mut arguments = self.convert(signature, arguments, types)?;
        let rest = arguments.split_off(signature.parameters.len() - usize::from(signature.variadic));
        let expr = self.expand(signature.template, &arguments, &rest)?;
        self.type_of(&expr)?;
        Ok(expr)
    }

    /// For a zoneless builder. A time that comes out has no zone either.
    fn call_on_wall_clock(&self, signature: &Signature, arguments: Vec<Expr>, types: &[DataType]) -> Result<Expr> {
        let result = self.call_signature(signature, arguments, types)?;
        match self.type_of(&result)? {
            DataType::Timestamp(..) => self.cast(result, &DataType::Timestamp(TimeUnit::Microsecond, None)),
            _ => Ok(result),
        }
    }

    /// Casts each argument to the type of its parameter.
    fn convert(&self, signature: &Signature, arguments: Vec<Expr>, types: &[DataType]) -> Result<Vec<Expr>> {
        let shared = |class: &[&str]| {
            let members = types.iter().enumerate().filter(|(at, _)| class.contains(&signature.parameter(*at)));
            let element = |(at, given): (usize, &DataType)| match given {
                DataType::List(item) if signature.parameter(at) == "array" => item.data_type().clone(),
                other => other.clone(),
            };
            common_type(&members.map(element).collect::<Vec<_>>(), self.zone)
        };
        let convert = |(at, (argument, given)): (usize, (Expr, &DataType))| {
            let target = match signature.parameter(at) {
                "string" => DataType::Utf8View,
                "binary" => DataType::Binary,
                "boolean" => DataType::Boolean,
                "int" => DataType::Int32,
                "bigint" => DataType::Int64,
                "integer" if !given.is_integer() => DataType::Int64,
                "double" => DataType::Float64,
                "number" if !given.is_numeric() => DataType::Float64,
                "decimal" if !matches!(given, DataType::Decimal128(..)) => {
                    DataType::Decimal128(digits(given).map_or(20, |(precision, _)| precision as u8), 0)
                }
                "date" => DataType::Date32,
                "timestamp" => timestamp(self.zone),
                "same" => shared(&["same"])?,
                "item" => shared(&["array", "item"])?,
                "array" => DataType::new_list(shared(&["array", "item"])?, true),
                _ => return Ok(argument),
            };
            self.cast(argument, &target)
        };
        arguments.into_iter().zip(types).enumerate().map(convert).collect()
    }
}
