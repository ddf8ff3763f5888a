//! The values of `$1`, `$2`, …, from the bytes that a client sends to SQL's literals. The library's own decoding
//! unescapes text, drops zones, and holds only 28 digits.

use std::fmt::Write;

use bigdecimal::BigDecimal;
use chrono::{DateTime, NaiveDate};
use pgwire::api::Type;
use pgwire::api::portal::{Format, Portal};
use pgwire::error::PgWireResult;

use super::failure;
use super::values::{DAYS_TO_2000, MICROS_TO_2000};

const MAX_DECIMAL_DIGITS: u64 = 38;

#[derive(Clone, Debug)]
pub enum Parameter {
    /// NULL, with the name of its SQL type if the client gave one.
    Null(Option<&'static str>),
    Text(String),
    Boolean(bool),
    Int(i32),
    BigInt(i64),
    Bytes(Vec<u8>),
    Interval(String),
    /// A text, and the name of the SQL type that it is cast to.
    Cast(String, String),
}

impl Parameter {
    /// A stand-in value of the type `of`, so that a statement can be planned before its parameters are bound.
    pub fn example(of: &Type) -> Self {
        match *of {
            Type::INT2 | Type::INT4 => Self::Int(1),
            Type::INT8 | Type::OID => Self::BigInt(1),
            Type::INTERVAL => Self::Interval("1 seconds".into()),
            _ => Self::Null(sql_type(of)),
        }
    }

    /// The value as an SQL literal; `string` quotes text. Only weir's dialect has a suffix for a `BIGINT`.
    pub fn literal(&self, string: impl Fn(&str) -> String, is_of_weir: bool) -> String {
        match self {
            Self::Null(Some(name)) if is_of_weir => format!("CAST(NULL AS {name})"),
            Self::Null(_) => "NULL".to_owned(),
            Self::Text(text) => string(text),
            Self::Boolean(value) => format!("({value})"),
            Self::Int(i32::MIN) => format!("CAST({} AS INT)", i32::MIN),
            Self::Int(number) => format!("({number})"),
            Self::BigInt(i64::MIN) => format!("CAST('{}' AS BIGINT)", i64::MIN),
            Self::BigInt(number) => format!("({number}{})", if is_of_weir { "L" } else { "" }),
            Self::Bytes(bytes) => {
                let mut literal = "X'".to_owned();
                for byte in bytes {
                    let _ = write!(literal, "{byte:02x}");
                }
                literal + "'"
            }
            Self::Interval(text) => format!("INTERVAL {}", string(text)),
            Self::Cast(text, name) => format!("CAST({} AS {name})", string(text)),
        }
    }
}

fn sql_type(of: &Type) -> Option<&'static str> {
    Some(match *of {
        Type::BOOL => "BOOLEAN",
        Type::INT2 | Type::INT4 => "INT",
        Type::INT8 | Type::OID => "BIGINT",
        Type::FLOAT4 => "FLOAT",
        Type::FLOAT8 => "DOUBLE",
        Type::NUMERIC => "DECIMAL(1,0)",
        Type::DATE => "DATE",
        Type::TIMESTAMP => "TIMESTAMP_NTZ",
        Type::TIMESTAMPTZ => "TIMESTAMP",
        Type::BYTEA => "BINARY",
        _ => return None,
    })
}

/// The parameters that are bound to `portal`. One that the client gives no type is text.
pub fn of_portal(portal: &Portal<String>) -> PgWireResult<Vec<Parameter>> {
    if matches!(&portal.parameter_format, Format::Individual(codes) if codes.len() != portal.parameters.len()) {
        return Err(failure("08P01", "there are not as many formats as parameters").into());
    }
    let mut parameters = Vec::new();
    for (index, bytes) in portal.parameters.iter().enumerate() {
        let of = portal.statement.parameter_types.get(index).cloned().flatten().unwrap_or(Type::TEXT);
        if of.name().starts_with('_') {
            return Err(failure("0A000", "a parameter cannot be an array").hint("write IN ($1, $2, …)").into());
        }
        let parameter = match bytes {
            None => Some(Parameter::Null(sql_type(&of))),
            Some(bytes) if portal.parameter_format.is_binary(index) => from_binary(bytes, &of),
            Some(bytes) => str::from_utf8(bytes).ok().and_then(|text| from_text(text, &of)),
        };
        let invalid = || failure("22P02", format!("${} is no {} that weir can hold", index + 1, of.name()));
        parameters.push(parameter.ok_or_else(invalid)?);
    }
    Ok(parameters)
}

fn cast(text: impl ToString, of: &Type) -> Option<Parameter> {
    Some(Parameter::Cast(text.to_string(), sql_type(of)?.to_owned()))
}

fn float(number: f64, of: &Type) -> Option<Parameter> {
    match number {
        f64::INFINITY => cast("Infinity", of),
        f64::NEG_INFINITY => cast("-Infinity", of),
        _ if *of == Type::FLOAT4 => cast(format!("{:e}", number as f32), of),
        _ => cast(format!("{number:e}"), of),
    }
}

/// A UUID is text, spelled as PostgreSQL prints it.
fn uuid(bits: u128) -> Parameter {
    let digits = format!("{bits:032x}");
    Parameter::Text([0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]).join("-"))
}

fn from_text(text: &str, of: &Type) -> Option<Parameter> {
    let bare = text.trim();
    match *of {
        Type::BOOL => match &*bare.to_lowercase() {
            "t" | "true" | "y" | "yes" | "on" | "1" => Some(Parameter::Boolean(true)),
            "f" | "false" | "n" | "no" | "off" | "0" => Some(Parameter::Boolean(false)),
            _ => None,
        },
        Type::INT2 | Type::INT4 => bare.parse().ok().map(Parameter::Int),
        Type::INT8 | Type::OID => bare.parse().ok().map(Parameter::BigInt),
        Type::FLOAT4 => float(bare.parse::<f32>().ok()?.into(), of),
        Type::FLOAT8 => float(bare.parse().ok()?, of),
        Type::NUMERIC => numeric(bare),
        Type::DATE | Type::TIMESTAMP if bare.ends_with("BC") => None,
        // As in PostgreSQL, a date ignores a time and an offset, and a timestamp ignores an offset.
        Type::DATE => cast(bare.split([' ', 'T']).next()?, of),
        Type::TIMESTAMP => cast(without_offset(bare)?, of),
        Type::TIMESTAMPTZ => cast(bare, of),
        Type::INTERVAL => interval(bare).map(Parameter::Interval),
        Type::BYTEA => bytes(text).map(Parameter::Bytes),
        // psycopg leaves the hyphens out.
        Type::UUID => {
            let digits = bare.replace(['-', '{', '}'], "");
            if digits.len() != 32 {
                return None;
            }
            u128::from_str_radix(&digits, 16).ok().map(uuid)
        }
        _ => Some(Parameter::Text(text.to_owned())),
    }
}

fn from_binary(bytes: &[u8], of: &Type) -> Option<Parameter> {
    let int = || bytes.try_into().ok().map(i32::from_be_bytes);
    let big_int = || bytes.try_into().ok().map(i64::from_be_bytes);
    let time = || DateTime::from_timestamp_micros(big_int()?.checked_add(MICROS_TO_2000)?);
    let text = |bytes| str::from_utf8(bytes).ok().map(|text| Parameter::Text(text.to_owned()));
    match *of {
        Type::BOOL => Some(Parameter::Boolean(*bytes.first()? != 0)),
        Type::INT2 => Some(Parameter::Int(i16::from_be_bytes(bytes.try_into().ok()?).into())),
        Type::INT4 => int().map(Parameter::Int),
        Type::OID => Some(Parameter::BigInt(int()?.cast_unsigned().into())),
        Type::INT8 => big_int().map(Parameter::BigInt),
        Type::FLOAT4 => float(f32::from_be_bytes(bytes.try_into().ok()?).into(), of),
        Type::FLOAT8 => float(f64::from_be_bytes(bytes.try_into().ok()?), of),
        Type::NUMERIC => numeric(&numeric_text(bytes)?),
        Type::DATE => cast(NaiveDate::from_epoch_days(int()?.checked_add(DAYS_TO_2000)?)?, of),
        Type::TIMESTAMP => cast(time()?.naive_utc(), of),
        Type::TIMESTAMPTZ => cast(format!("{}Z", time()?.naive_utc()), of),
        Type::TIME => Some(Parameter::Text(DateTime::from_timestamp_micros(big_int()?)?.time().to_string())),
        Type::INTERVAL => {
            let (micros, rest) = bytes.split_first_chunk()?;
            let (days, months) = rest.split_first_chunk()?;
            let months = i32::from_be_bytes(months.try_into().ok()?);
            let parts = [(i64::from(months), "months"), (i32::from_be_bytes(*days).into(), "days")];
            let parts =
                parts.iter().filter(|(amount, _)| *amount != 0).map(|(amount, unit)| format!("{amount} {unit} "));
            Some(Parameter::Interval(format!(
                "{}{} microseconds",
                parts.collect::<String>(),
                i64::from_be_bytes(*micros)
            )))
        }
        Type::BYTEA => Some(Parameter::Bytes(bytes.to_vec())),
        Type::UUID => Some(uuid(u128::from_be_bytes(bytes.try_into().ok()?))),
        Type::JSONB => text(bytes.strip_prefix(&[1])?),
        Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::CHAR | Type::JSON | Type::UNKNOWN => text(bytes),
        _ => None,
    }
}

fn without_offset(time: &str) -> Option<&str> {
    let Some(clock) = time.find(':') else { return time.split(' ').next() };
    Some(time[clock..].find(['+', '-', 'Z']).map_or(time, |zone| time[..clock + zone].trim_end()))
}

/// A decimal of just the digits that `text` has. What is no finite number is a `DOUBLE`.
fn numeric(text: &str) -> Option<Parameter> {
    /// Longer text is not worth parsing, which takes quadratic time.
    const MAX_BYTES: usize = 1000;
    if !text.contains(|letter: char| letter.is_ascii_digit()) {
        return float(text.parse().ok()?, &Type::FLOAT8);
    }
    if text.len() > MAX_BYTES {
        return None;
    }
    let written: BigDecimal = text.parse().ok()?;
    [written.clone(), written.normalized()].into_iter().find_map(|number| {
        let scale = number.fractional_digit_count();
        let precision = match u64::try_from(scale) {
            Ok(scale) => number.digits().max(scale),
            Err(_) => number.digits().saturating_add(scale.unsigned_abs()),
        };
        (precision <= MAX_DECIMAL_DIGITS)
            .then(|| Parameter::Cast(number.to_plain_string(), format!("DECIMAL({precision},{})", scale.max(0))))
    })
}

/// The text of a binary numeric: its count of digits in base 10,000, the weight of the first, its sign and its scale,
/// and then those digits.
fn numeric_text(bytes: &[u8]) -> Option<String> {
    let words: Vec<u16> = bytes.as_chunks::<2>().0.iter().map(|pair| u16::from_be_bytes(*pair)).collect();
    let ([_, weight, sign, scale], digits) = words.split_first_chunk::<4>()?;
    let sign = match sign {
        0 => "",
        0x4000 => "-",
        0xD000 => return Some("Infinity".to_owned()),
        0xF000 => return Some("-Infinity".to_owned()),
        _ => return Some("NaN".to_owned()),
    };
    let weight = i32::from(weight.cast_signed());
    let digit = |power: i32| {
        let digit = usize::try_from(weight - power).ok().and_then(|index| digits.get(index));
        format!("{:04}", digit.unwrap_or(&0))
    };
    let whole: String = (0..=weight.max(0)).rev().map(digit).collect();
    let fraction: String = (1..=i32::from(scale.div_ceil(4))).map(|position| digit(-position)).collect();
    let point = if *scale > 0 { "." } else { "" };
    Some(format!("{sign}{whole}{point}{}", &fraction[..usize::from(*scale)]))
}

/// `1 day -04:05:06` with each part in words, which is how weir reads an interval.
fn interval(text: &str) -> Option<String> {
    let mut parts = Vec::new();
    for word in text.split([' ', ',']).filter(|word| !word.is_empty()) {
        if !word.contains(':') {
            parts.push(word.to_owned());
            continue;
        }
        let sign = if word.starts_with('-') { "-" } else { "" };
        let mut units = ["hours", "minutes", "seconds"].into_iter();
        for amount in word.trim_start_matches(['+', '-']).split(':') {
            parts.push(format!("{sign}{amount} {}", units.next()?));
        }
    }
    Some(parts.join(" "))
}

/// `\x00ff`, or text in which `\\` and `\377` are escapes.
fn bytes(text: &str) -> Option<Vec<u8>> {
    let number = |digits: &[u8], radix| u8::from_str_radix(str::from_utf8(digits).ok()?, radix).ok();
    if let Some(hex) = text.strip_prefix("\\x") {
        let (pairs, []) = hex.as_bytes().as_chunks::<2>() else { return None };
        return pairs.iter().map(|pair| number(pair, 16)).collect();
    }
    let mut bytes = Vec::new();
    let mut rest = text.as_bytes();
    loop {
        let (byte, length) = match rest {
            [] => return Some(bytes),
            [b'\\', b'\\', ..] => (b'\\', 2),
            [b'\\', ..] => (number(rest.get(1..4)?, 8)?, 4),
            [byte, ..] => (*byte, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}
