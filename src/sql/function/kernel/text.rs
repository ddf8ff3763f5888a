//! Functions of text and bytes.

use bigdecimal::{BigDecimal, RoundingMode, Signed};
use datafusion::arrow::array::{ArrayRef, AsArray, new_null_array};

use super::{Args, Entry, Returns};
use crate::{Error, Result};

pub const KERNELS: &[Entry] = &[
    ("array_join", Returns::Text, |args| {
        let list = args.list(0);
        let separator = args.text(1);
        let for_null = (args.len() > 2).then(|| args.text(2));
        args.map(|row| {
            let list = list(row);
            let for_null = for_null.as_ref().map(|text| text(row));
            let items: Vec<_> = list.as_string_view().iter().filter_map(|item| item.or(for_null)).collect();
            let bytes = items.iter().map(|item| item.len() + separator(row).len()).sum();
            args.allowance.spend(bytes, "joining texts")?;
            Ok(Some(items.join(separator(row))))
        })
    }),
    ("byte_count", Returns::Int, |args| args.map(|row| Ok(Some(args.bytes(0)(row).len() as i32)))),
    ("decode", Returns::Text, |args| {
        args.map(|row| {
            utf8_only(args.text(1)(row))?;
            str::from_utf8(args.bytes(0)(row)).map(Some).map_err(|_| Error::new("the bytes are not UTF-8"))
        })
    }),
    ("encode", Returns::Bytes, |args| {
        args.map(|row| utf8_only(args.text(1)(row)).map(|()| Some(Vec::from(args.text(0)(row)))))
    }),
    ("format_number", Returns::Text, format_number),
    ("initcap", Returns::Text, |args| {
        let capital = |word: &str| {
            let mut letters = word.chars();
            letters
                .next()
                .map_or_else(String::new, |first| first.to_uppercase().to_string() + &letters.as_str().to_lowercase())
        };
        args.map(|row| Ok(Some(args.text(0)(row).split(' ').map(capital).collect::<Vec<_>>().join(" "))))
    }),
    ("mask", Returns::Text, |args| {
        args.map(|row| {
            let mask = |c: char| {
                let kind =
                    [c.is_uppercase(), c.is_lowercase(), c.is_ascii_digit()].iter().position(|&is| is).unwrap_or(3);
                args.text(1 + kind)(row).chars().next().unwrap_or(c)
            };
            Ok(Some(args.text(0)(row).chars().map(mask).collect::<String>()))
        })
    }),
    ("raise_error", Returns::Nothing, |args| match args.array(0).0.as_string_view().iter().next() {
        Some(message) if args.rows > 0 => Err(Error::new(message.unwrap_or("raise_error was called with NULL"))),
        _ => Ok(new_null_array(args.returns, 0)),
    }),
    ("substr", Returns::Text, |args| {
        let text = args.text(0);
        let position = args.native::<i32>(1);
        let length = args.native::<i32>(2);
        args.map(|row| Ok(Some(substring(text(row), position(row).into(), length(row).into()))))
    }),
    ("substr_index", Returns::Text, |args| {
        let text = args.text(0);
        let delimiter = args.text(1);
        let count = args.native::<i32>(2);
        args.map(|row| Ok(Some(substring_index(text(row), delimiter(row), count(row)))))
    }),
    ("within_length", Returns::Text, within_length),
];

fn utf8_only(charset: &str) -> Result<()> {
    let is_utf8 = charset.eq_ignore_ascii_case("utf-8");
    is_utf8.then_some(()).ok_or_else(|| Error::new(format!("encode and decode take 'UTF-8', and not '{charset}'")))
}

/// Positions count from 1, or back from the end. What falls outside the text is left out.
#[inline]
fn substring(text: &str, position: i64, length: i64) -> &str {
    let is_ascii = text.is_ascii();
    let count = || if is_ascii { text.len() } else { text.chars().count() } as i64;
    let start = if position < 0 { count() + position } else { (position - 1).max(0) };
    let offset = |at: i64| {
        if is_ascii {
            text.len().min(at.max(0) as usize)
        } else {
            text.char_indices().nth(at.max(0) as usize).map_or(text.len(), |(offset, _)| offset)
        }
    };
    &text[offset(start)..offset(start + length.max(0))]
}

/// A text for a column of limited length. As in Spark, spaces past the limit are dropped.
fn within_length(args: &Args) -> Result<ArrayRef> {
    let text = args.text(0);
    let limit = args.native::<i64>(1);
    let column = args.text(2);
    args.map(|row| {
        let kept = substring(text(row), 1, limit(row));
        if text(row)[kept.len()..].bytes().all(|byte| byte == b' ') {
            return Ok(Some(kept));
        }
        Err(Error::new(format!("`{}` takes at most {} characters", column(row), limit(row)))
            .with_help("declare it as STRING, or shorten the text with left(…)"))
    })
}

/// What comes before the `count`th delimiter, or after it if they are counted from the end. They may overlap.
fn substring_index<'a>(text: &'a str, delimiter: &str, count: i32) -> &'a str {
    if delimiter.is_empty() || count == 0 {
        return "";
    }
    let mut starts = text.as_bytes().windows(delimiter.len()).enumerate().filter(|(_, it)| *it == delimiter.as_bytes());
    let skipped = count.unsigned_abs() as usize - 1;
    if count > 0 {
        starts.nth(skipped).map_or(text, |(start, _)| &text[..start])
    } else {
        starts.nth_back(skipped).map_or(text, |(start, _)| &text[start + delimiter.len()..])
    }
}

fn format_number(args: &Args) -> Result<ArrayRef> {
    let is_double = args.array(0).0.data_type().is_floating();
    let decimals = args.native::<i32>(1);
    args.map(|row| {
        let value =
            if is_double { BigDecimal::try_from(args.native::<f64>(0)(row)) } else { args.text(0)(row).parse() };
        let Ok(value) = value else { return Ok(Some(args.native::<f64>(0)(row).to_string().replace("inf", "∞"))) };
        if !(0..=340).contains(&decimals(row)) {
            return Ok(None);
        }
        let mut text = value.abs().with_scale_round(decimals(row).into(), RoundingMode::HalfEven).to_plain_string();
        let whole = text.find('.').unwrap_or(text.len());
        (1..whole).rev().filter(|at| (whole - at) % 3 == 0).for_each(|at| text.insert(at, ','));
        Ok(Some(if value.is_negative() { format!("-{text}") } else { text }))
    })
}
