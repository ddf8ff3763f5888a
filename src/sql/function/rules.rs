//! Functions whose expression depends on the types or constants of their arguments.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::NullTreatment;
use datafusion::logical_expr::{Expr, cast, lit};

use super::Builder;
use super::cast::as_literal;
use super::coerce::{common_type, decimal, digits};
use super::kernel::zone::has_clock_changes;
use super::kernel::{self, Body, Kernel, percentile};
use super::safeguard::Safeguard;
use super::template::faulty;
use super::time_operator::holds_span;
use crate::sql::types::parse_schema;
use crate::types::{UTC, sql_name, timestamp};
use crate::{Error, Result};

fn text_constant(value: &Expr) -> Result<String> {
    let text = value.as_literal().and_then(ScalarValue::try_as_str).flatten();
    text.map(str::to_owned).ok_or_else(|| Error::new("its unit, format or schema must be a constant string"))
}

fn int_constant(value: &Expr) -> Result<i32> {
    match as_literal(value.clone()).as_literal() {
        Some(ScalarValue::Int32(Some(value))) => Ok(*value),
        _ => Err(Error::new("its scale must be a constant integer")),
    }
}

fn is_true(value: &Expr) -> bool {
    *value == lit(true)
}

impl Builder<'_> {
    pub(super) fn rule(&self, name: &str, arguments: &[Expr]) -> Result<Expr> {
        let expand = |template: &str| self.expand(template, arguments, &[]);
        Ok(match (name, arguments) {
            ("abs", [value]) => match self.type_of(value)? {
                integer if integer.is_signed_integer() => {
                    self.apply("abs", integer, kernel::arithmetic::absolute, vec![value.clone()])
                }
                _ => expand("df.abs(a)")?,
            },
            ("all_or_null", [value, required @ ..]) => {
                let present = required.iter().fold(lit(true), |all, it| all.and(it.clone().is_not_null()));
                self.case(vec![(present, value.clone())], lit(ScalarValue::Null))?
            }
            ("refuse", [why]) => return Err(Error::new(text_constant(why)?)),
            ("approx_percentile", [value, share, accuracy]) => {
                self.percentile(percentile::APPROXIMATE, percentile::approximate, value, share, Some(accuracy))?
            }
            ("array_sort", [items, ..]) => match self.type_of(items)? {
                DataType::List(item) if item.data_type().is_nested() => {
                    self.apply("array_sort", DataType::List(item), kernel::statistics::sort_nested, arguments.to_vec())
                }
                _ => expand("df.array_sort(a, b, c)")?,
            },
            ("concat_ws", [separator, parts @ ..]) => self.concat_ws(separator, parts)?,
            ("date_trunc", [unit, time]) => self.truncate(&text_constant(unit)?, time, usize::MAX)?,
            ("decimal_average", [value]) => {
                let (precision, scale) = digits(&self.type_of(value)?).unwrap_or_default();
                let mean = expand("if(count(a) > 0, sum(a) / count(a), NULL)")?;
                self.cast(mean, &decimal(precision + 4, (scale + 4).min(38), 38))?
            }
            ("decimal_sum", [value]) => {
                let (precision, scale) = digits(&self.type_of(value)?).unwrap_or_default();
                // The state must be too wide to wrap, whatever the number of rows.
                let wide = if precision > 18 {
                    DataType::Decimal256(76, scale as i8)
                } else {
                    DataType::Decimal128(38, scale as i8)
                };
                let sum = self.expand("aggregate.sum(a)", &[cast(value.clone(), wide)], &[])?;
                self.cast(sum, &decimal(precision + 10, scale, 38))?
            }
            ("decode", [value, cases @ ..]) => {
                let branch = |[search, result]: &[Expr; 2]| {
                    Ok((self.call("equal_null", vec![value.clone(), search.clone()])?, result.clone()))
                };
                let (pairs, default) = cases.as_chunks();
                self.case(
                    pairs.iter().map(branch).collect::<Result<_>>()?,
                    default.first().cloned().unwrap_or(lit(ScalarValue::Null)),
                )?
            }
            ("extreme", [value, which]) => {
                // DataFusion's own lose NaN and the infinities when they are grouped.
                let bits = self.expand(
                    &format!("aggregate.{}(kernel.ordered(double(a)))", text_constant(which)?),
                    std::slice::from_ref(value),
                    &[],
                )?;
                self.cast(self.kernel("unordered", vec![bits])?, &self.type_of(value)?)?
            }
            ("extract", [field, time]) => {
                self.expand(date_field(&text_constant(field)?)?, std::slice::from_ref(time), &[])?
            }
            ("field_of_each", [rows, name]) => {
                let name = text_constant(name)?;
                let field = match self.type_of(rows)? {
                    DataType::List(ref row) if let DataType::Struct(fields) = row.data_type() => {
                        fields.iter().find(|it| it.name().eq_ignore_ascii_case(&name)).cloned()
                    }
                    _ => None,
                };
                let field = field.ok_or_else(|| Error::new(format!("the array's items have no field `{name}`")))?;
                let returns = DataType::new_list(field.data_type().clone(), true);
                self.apply(
                    "field_of_each",
                    returns,
                    kernel::convert::field_of_each,
                    vec![rows.clone(), lit(field.name())],
                )
            }
            ("first_by", [value, key, ascending]) => {
                let mut clauses = self
                    .clauses
                    .cloned()
                    .filter(|it| it.over.is_none())
                    .ok_or_else(|| Error::new("it cannot take OVER"))?;
                clauses.order_by = vec![key.clone().sort(is_true(ascending), false)];
                clauses.and_filter(key.clone().is_not_null());
                self.with_clauses(&clauses).over_rows("aggregate", "first_value", vec![value.clone()])?
            }
            ("format_string", [format, values @ ..]) => self.format_string(format, values)?,
            ("from_json", [text, schema]) => {
                let returns = parse_schema(&text_constant(schema)?, self.zone)?;
                self.apply("from_json", returns, kernel::from_json::from_json, vec![text.clone()])
            }
            ("kmeans", [columns @ .., _]) => {
                let returns = [DataType::Int32, DataType::Int64, DataType::Float64]
                    .into_iter()
                    .chain(columns.iter().map(|_| DataType::Float64));
                self.apply("kmeans", kernel::analytics::rows_of(returns), kernel::analytics::kmeans, arguments.to_vec())
            }
            ("pagerank", [sources, _]) if let DataType::List(vertex) = self.type_of(sources)? => {
                let returns = kernel::analytics::rows_of([vertex.data_type().clone(), DataType::Float64]);
                self.apply("pagerank", returns, kernel::analytics::pagerank, arguments.to_vec())
            }
            ("like", [text, pattern]) => text.clone().like(pattern.clone()),
            ("map", entries) if entries.len() % 2 == 0 => {
                let every_other = |start| self.call("array", entries.iter().skip(start).step_by(2).cloned().collect());
                self.call("map_from_arrays", vec![every_other(0)?, every_other(1)?])?
            }
            ("map", _) => return Err(Error::new("it takes keys and values in turn")),
            ("map_value", _) => expand("try_element_at(map_values(a), nullif(array_position(map_keys(a), b), 0))")?,
            ("negate", [value]) => self.negate(value.clone())?,
            ("normalize", [value]) => Safeguard::Normalize.call(value.clone()),
            ("now", []) => Kernel::now(self.zone),
            ("percentile", [value, share, discrete]) if is_true(discrete) => {
                self.percentile(percentile::DISCRETE, percentile::discrete, value, share, None)?
            }
            ("percentile", [value, share, _]) => {
                self.percentile(percentile::INTERPOLATED, percentile::interpolated, value, share, None)?
            }
            ("quotient", [dividend, divisor]) => dividend.clone() / divisor.clone(),
            ("rank", [rank]) => cast(rank.clone(), DataType::Int32),
            ("replace", [_, old, _]) if text_constant(old).is_ok_and(|it| !it.is_empty()) => {
                // The same type as the general form below has, and as checkpoints have stored.
                cast(expand("df.replace(a, b, c)")?, DataType::Utf8View)
            }
            ("replace", _) => expand("if(b = '', nvl2(c, a, NULL), df.replace(a, b, c))")?,
            ("round", [value, scale, mode]) => self.round(value, int_constant(scale)?, mode)?,
            ("row", _) => self.expand("df.struct(rest)", &[], arguments)?,
            ("sequence", _) => self.sequence(arguments)?,
            ("shift", [_, _, default, direction]) => match (as_literal(default.clone()), text_constant(direction)?) {
                (Expr::Literal(..), name) => expand(&format!("window.{name}(a, bigint(b), c)"))?,
                // DataFusion takes only a constant for the default.
                (_, name) if self.clauses.is_some_and(|it| it.null_treatment == Some(NullTreatment::IgnoreNulls)) => {
                    expand(&format!("if(b = 0, a, coalesce({name}(a, b), c))"))?
                }
                (_, name) => expand(&format!("if({name}(a IS NULL, b) IS NULL, c, {name}(a, b))"))?,
            },
            ("time_zone", []) => lit(if **self.zone == *UTC { "UTC" } else { self.zone }),
            ("to_json", [value]) => match sql_name(&self.type_of(value)?) {
                name if !name.contains('<') => return Err(Error::new("it takes a struct, an array or a map")),
                name if ["TIMESTAMP", "BINARY", "MAP<STRUCT", "MAP<ARRAY", "MAP<MAP"]
                    .iter()
                    .any(|it| name.contains(it)) =>
                {
                    return Err(Error::new("it takes no timestamps, bytes or nested keys")
                        .with_help("turn them into text first"));
                }
                _ => expand("kernel.to_json(a)")?,
            },
            ("trunc", [date, unit]) => self.cast(
                self.truncate(&text_constant(unit)?, &self.cast(date.clone(), &timestamp(self.zone))?, 4)?,
                &DataType::Date32,
            )?,
            ("typeof", [value]) => match self.type_of(value)? {
                // Spark names an interval by its units, which weir does not keep.
                span if holds_span(&span) => return Err(Error::new("it takes no interval")),
                other => lit(sql_name(&other).to_lowercase().replace(' ', "")),
            },
            ("unix_date", [date]) => {
                self.apply("unix_date", DataType::Int32, kernel::convert::relabel, vec![date.clone()])
            }
            ("unix_micros", [time]) => {
                self.apply("unix_micros", DataType::Int64, kernel::convert::relabel, vec![time.clone()])
            }
            ("wall_clock", [time]) if has_clock_changes(self.zone) => self.kernel("wall_clock", vec![time.clone()])?,
            ("wall_clock", [time]) => time.clone(),
            _ => return Err(faulty(name)),
        })
    }

    fn concat_ws(&self, separator: &Expr, parts: &[Expr]) -> Result<Expr> {
        let text = |part: &Expr| match self.type_of(part)? {
            DataType::List(_) => self.expand(
                "if(size(array_compact(a)) > 0, array_join(a, b), NULL)",
                &[part.clone(), separator.clone()],
                &[],
            ),
            _ => self.cast(part.clone(), &DataType::Utf8View),
        };
        self.expand(
            "df.concat_ws(a, rest)",
            std::slice::from_ref(separator),
            &parts.iter().map(text).collect::<Result<Vec<_>>>()?,
        )
    }

    /// Integers of the type that the first, the last and any step have in common.
    fn sequence(&self, arguments: &[Expr]) -> Result<Expr> {
        let types = arguments.iter().map(|argument| self.type_of(argument)).collect::<Result<Vec<_>>>()?;
        let widen = |argument: &Expr| self.cast(argument.clone(), &DataType::Int64);
        let mut wide = arguments.iter().map(widen).collect::<Result<Vec<_>>>()?;
        if wide.len() == 2 {
            wide.push(widen(&self.expand("if(a <= b, 1, -1)", &wide, &[])?)?);
        }
        let series = self.expand("df.generate_series(a, b, kernel.sequence_step(a, b, c))", &wide, &[])?;
        self.cast(series, &DataType::new_list(common_type(&types, self.zone)?, true))
    }

    /// Truncates to one of the first `units` units. Any other gives NULL, as in Spark.
    fn truncate(&self, unit: &str, time: &Expr, units: usize) -> Result<Expr> {
        const UNITS: [&str; 10] = [
            "year yyyy yy",
            "quarter",
            "month mm mon",
            "week",
            "day dd",
            "hour",
            "minute",
            "second",
            "millisecond",
            "microsecond",
        ];
        let spellings =
            UNITS.iter().take(units).find(|spellings| spellings.split(' ').any(|it| it.eq_ignore_ascii_case(unit)));
        match spellings.and_then(|spellings| spellings.split(' ').next()) {
            Some(unit) => self.kernel("truncate", vec![lit(unit), time.clone()]),
            None => self.cast(lit(ScalarValue::Null), &timestamp(self.zone)),
        }
    }

    /// Java prints with `%s` as a cast does, and rounds `%f` half up. The library does neither.
    fn format_string(&self, format: &Expr, values: &[Expr]) -> Result<Expr> {
        let text = text_constant(format)?;
        let mut values = values.to_vec();
        let specifier = regex::Regex::new(r"%(?:(\d+)\$)?[-#+ 0,(]*\d*(?:\.(\d+))?([a-zA-Z%])").map_err(faulty)?;
        let mut indices = 0..;
        for found in specifier.captures_iter(&text).filter(|found| !matches!(&found[3], "%" | "n")) {
            let number = |group| found.get(group).and_then(|digits| digits.as_str().parse::<i32>().ok());
            let Some(value) = number(1)
                .map(|index| index - 1)
                .or_else(|| indices.next())
                .and_then(|index| values.get_mut(index as usize))
            else {
                continue;
            };
            match &found[3] {
                "s" | "S" if !self.type_of(value)?.is_temporal() => {
                    *value = self.cast(value.clone(), &DataType::Utf8View)?
                }
                "f" => {
                    *value = self.expand("double(round(a, b))", &[value.clone(), lit(number(2).unwrap_or(6))], &[])?
                }
                _ => {}
            }
        }
        self.expand("spark.format_string(a, rest)", std::slice::from_ref(format), &values)
    }

    fn round(&self, value: &Expr, scale: i32, mode: &Expr) -> Result<Expr> {
        let returns = match self.type_of(value)? {
            DataType::Decimal128(precision, old) => {
                let whole = i32::from(precision) - i32::from(old) + 1;
                let kept = scale.clamp(0, old.into());
                decimal(whole.max(1 - scale.max(-38)) + kept, kept, 38)
            }
            other => other,
        };
        Ok(self.apply(
            "round",
            returns,
            kernel::arithmetic::round,
            vec![value.clone(), lit(scale.clamp(-400, 400)), mode.clone()],
        ))
    }

    fn percentile(&self, name: &str, body: Body, value: &Expr, share: &Expr, accuracy: Option<&Expr>) -> Result<Expr> {
        let values = self.over_rows("present", "array_agg", vec![value.clone()])?;
        let item = if name == percentile::INTERPOLATED { DataType::Float64 } else { self.type_of(value)? };
        let (returns, shares) = match self.type_of(share)? {
            DataType::List(_) => (DataType::new_list(item, true), share.clone()),
            _ => (item, self.call("array", vec![share.clone()])?),
        };
        let shares = self.cast(shares, &DataType::new_list(DataType::Float64, true))?;
        Ok(self.apply(name, returns, body, [values, shares].into_iter().chain(accuracy.cloned()).collect()))
    }
}

/// The template that extracts `field` from the date or time `a`.
fn date_field(field: &str) -> Result<&'static str> {
    Ok(match field.to_lowercase().as_str() {
        "year" | "y" | "years" | "yr" | "yrs" => "year(a)",
        "yearofweek" => "year(date_add(a, 3 - weekday(a)))",
        "quarter" | "qtr" => "quarter(a)",
        "month" | "mon" | "mons" | "months" => "month(a)",
        "week" | "w" | "weeks" => "weekofyear(a)",
        "day" | "d" | "days" => "day(a)",
        "dayofweek" | "dow" => "dayofweek(a)",
        "dayofweek_iso" | "dow_iso" => "weekday(a) + 1",
        "doy" => "dayofyear(a)",
        "hour" | "h" | "hours" | "hr" | "hrs" => "hour(a)",
        "minute" | "m" | "min" | "mins" | "minutes" => "minute(a)",
        "second" | "s" | "sec" | "seconds" | "secs" => {
            "CAST(pmod(rule.unix_micros(rule.wall_clock(timestamp(a))), 60000000) * 0.000001 AS DECIMAL(8, 6))"
        }
        "epoch" => return Err(Error::new("weir has no field EPOCH").with_help("write unix_seconds(time)")),
        _ => return Err(Error::new(format!("`{field}` is no field of a date or time"))),
    })
}
