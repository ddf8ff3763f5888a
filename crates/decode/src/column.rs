//! Cells to a typed Arrow column.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_array::types::*;
use arrow_array::{ArrayRef, BinaryArray, BooleanArray, PrimitiveArray};
use arrow_buffer::{NullBuffer, NullBufferBuilder};
use arrow_schema::{ArrowError, DataType, TimeUnit};

use crate::number::{Float, parse_rounded, parse_truncated, short_float, short_integer};
use crate::time::{cell_time, day_of, usual_date};
use crate::{ColumnLocale, Locale, Span, TimeParser, is_code, parse_float, parse_scaled};

/// How many digits a double holds exactly.
pub const EXACT_DIGITS: usize = 15;

/// Whose rules turn cells into values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// weir's own. An empty cell and `\N` are NULL, and a number must fit its type exactly.
    #[default]
    Weir,
    /// Hive's text format. An empty cell is empty text, and NULL has one spelling, by default `\N`.
    Hive,
    /// Hive's and Trino's CSV, in which no text is NULL.
    OpenCsv,
    /// Spark's CSV. An empty cell is NULL, and so is the spelling of NULL, by default empty, even in quotes.
    Spark,
    /// Spark's lines of text, of which none is NULL.
    SparkText,
}

/// How a source spells its values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Notation {
    /// One more spelling of NULL, beside an empty cell and `\N`.
    pub null: Option<String>,
    /// A `strftime` pattern for dates, in place of year-month-day.
    pub date_format: Option<String>,
    /// A `strftime` pattern for timestamps, in place of ISO 8601.
    pub timestamp_format: Option<String>,
    /// The locale of numbers, if an option gives it. Otherwise the values show it.
    pub decimal: Option<Locale>,
    /// Whether the types were guessed, so that digits which a number would not preserve do not fit one.
    pub is_guessed: bool,
    /// Whose rules apply.
    pub dialect: Dialect,
    /// Whether a value that does not fit is NULL, and leaves its row good.
    pub is_lenient: bool,
}

/// How a cell that starts with `"` is read.
#[derive(Clone, Copy, Debug)]
pub struct Quoting {
    /// The byte that starts an escape, if the block has any.
    pub escape: Option<u8>,
    /// Turns a quoted cell that holds that byte into its text.
    pub unescape: fn(&[u8]) -> Cow<'_, [u8]>,
}

/// The cells of one column in a block.
#[derive(Clone, Copy, Debug)]
pub struct Cells<'a> {
    /// The text that the spans point into.
    pub block: &'a [u8],
    /// Each row's cell, with its quotes.
    pub spans: &'a [Span],
    /// `None` where quotes are plain text.
    pub quoting: Option<Quoting>,
    /// What is known of how its numbers or dates are written.
    pub column_locale: ColumnLocale,
    /// Whether unquoted text loses the spaces around it.
    pub(crate) is_padded: bool,
    pub(crate) dialect: Dialect,
    /// Whether the spans were cut at ASCII bytes from text that is known to be UTF-8.
    pub(crate) utf8: bool,
}

/// The rows of a column that have no value, because they are NULL or misfits.
#[derive(Default)]
pub(crate) struct InvalidRows {
    pub(crate) nulls: Vec<usize>,
    pub(crate) misfits: Vec<usize>,
    /// Whether a value that does not fit is NULL too.
    is_lenient: bool,
}

impl InvalidRows {
    pub(crate) fn add_misfit(&mut self, row: usize) {
        self.misfits.push(row);
        if self.is_lenient {
            self.nulls.push(row);
        }
    }

    pub(crate) fn null_buffer(&self, rows: usize) -> Option<NullBuffer> {
        let mut buffer = NullBufferBuilder::new(rows);
        for &row in &self.nulls {
            buffer.append_n_non_nulls(row - buffer.len());
            buffer.append_null();
        }
        buffer.append_n_non_nulls(rows - buffer.len());
        buffer.finish()
    }
}

/// Whether `text` means NULL in a column of numbers.
pub fn is_null_number(text: &[u8]) -> bool {
    [&b""[..], b"na", b"n/a", b"null", b"\\n"].iter().any(|null| text.eq_ignore_ascii_case(null))
}

/// Reads `true`, `t`, `yes`, `y` or `1` and their opposites, in any letter case.
pub fn parse_bool(text: &[u8]) -> Option<bool> {
    let among = |words: [&str; 5]| words.iter().any(|word| text.eq_ignore_ascii_case(word.as_bytes()));
    let truth = among(["true", "t", "yes", "y", "1"]);
    (truth || among(["false", "f", "no", "n", "0"])).then_some(truth)
}

impl<'a> Cells<'a> {
    /// The cells at `spans` of `block`.
    pub fn new(block: &'a [u8], spans: &'a [Span], quoting: Option<Quoting>) -> Self {
        Self {
            block,
            spans,
            quoting,
            column_locale: ColumnLocale::Presumed,
            is_padded: false,
            dialect: Dialect::Weir,
            utf8: false,
        }
    }

    /// The span less its quotes, if it has them.
    #[inline(always)]
    pub(crate) fn inside_quotes(&self, span: Span) -> Option<Span> {
        let quoted = self.quoting.is_some() && span.end - span.start >= 2 && self.block[span.start as usize] == b'"';
        quoted.then(|| Span { start: span.start + 1, end: span.end - 1 })
    }

    /// The span of a cell that a short record lacks. Records end in a line end, so no other starts there.
    pub(crate) fn missing(block: &[u8]) -> Span {
        Span::new(block.len(), block.len())
    }

    /// Whether a cell of text or bytes is NULL, where `null` is the table's own spelling of that.
    pub(crate) fn is_null_text(&self, span: Span, null: Option<&[u8]>) -> bool {
        let written = span.of(self.block);
        let is_missing = span == Self::missing(self.block);
        match self.dialect {
            Dialect::Weir => matches!(written, b"" | b"\\N") || Some(written) == null,
            Dialect::Hive => is_missing || written == null.unwrap_or(b"\\N"),
            Dialect::OpenCsv | Dialect::SparkText => is_missing || Some(written) == null,
            Dialect::Spark => written.is_empty() || *self.content(span) == *null.unwrap_or_default(),
        }
    }

    /// The text of a cell, with quotes and escapes resolved.
    pub fn content(&self, span: Span) -> Cow<'a, [u8]> {
        let Some(inner) = self.inside_quotes(span) else { return Cow::Borrowed(span.of(self.block)) };
        match self.quoting {
            Some(Quoting { escape: Some(escape), unescape })
                if memchr::memchr(escape, inner.of(self.block)).is_some() =>
            {
                unescape(span.of(self.block))
            }
            _ => Cow::Borrowed(inner.of(self.block)),
        }
    }

    /// The column as `data_type`, and the rows whose value does not fit it.
    pub fn convert(&self, data_type: &DataType, notation: &Notation) -> Result<(ArrayRef, Vec<usize>), ArrowError> {
        let mut invalid = InvalidRows { is_lenient: notation.is_lenient, ..InvalidRows::default() };
        let null = notation.null.as_deref().map(str::as_bytes);
        let column = CellConverter { cells: self, null, invalid: &mut invalid };
        let column_locale = self.column_locale;
        let array: ArrayRef = match data_type {
            DataType::Utf8View => Arc::new(crate::text::convert(self, null, &mut invalid)),
            DataType::Int8 => column.integers::<Int8Type>(),
            DataType::Int16 => column.integers::<Int16Type>(),
            DataType::Int32 => column.integers::<Int32Type>(),
            DataType::Int64 => column.integers::<Int64Type>(),
            DataType::Float32 => column.floats::<Float32Type>(),
            DataType::Float64 => column.floats::<Float64Type>(),
            &DataType::Decimal128(precision, scale) => {
                let fits = |value: &i128| Decimal128Type::is_valid_decimal_precision(*value, precision);
                let parse = |text: &[u8]| parse_scaled(text, scale).filter(fits);
                let fast = |text: &[u8]| if column_locale.has_point() { parse(text) } else { None };
                let slow = |text: &[u8]| match self.dialect {
                    Dialect::Weir => column_locale.number(text, parse),
                    _ => column_locale.number(text, |plain| parse_rounded(plain, scale).filter(fits)),
                };
                column.parsed::<Decimal128Type>(data_type, fast, slow)
            }
            DataType::Date32 => {
                let parse = |text: &[u8]| {
                    let time = cell_time(text, notation.date_format.as_deref(), column_locale)?;
                    // Spark drops a time of day.
                    day_of(if self.dialect == Dialect::Spark { time.local.date().into() } else { time.local })
                };
                let fast = |text: &[u8]| if notation.date_format.is_none() { usual_date(text) } else { None };
                column.parsed::<Date32Type>(data_type, fast, parse)
            }
            DataType::Timestamp(TimeUnit::Microsecond, zone) => {
                let zone = zone.as_deref().unwrap_or("+00:00").parse()?;
                let format = notation.timestamp_format.as_deref();
                let mut usual = TimeParser::new(zone, None);
                let any = TimeParser::new(zone, format);
                let fast = |text: &[u8]| if format.is_none() { usual.parse_usual(text) } else { None };
                column.parsed::<TimestampMicrosecondType>(data_type, fast, |text| any.parse_cell(text, column_locale))
            }
            DataType::Boolean => {
                // Hive and Spark know only `true` and `false`, which are the longest spellings.
                let parse = |text: &[u8]| match self.dialect {
                    Dialect::Weir => parse_bool(text),
                    _ if text.len() < "true".len() => None,
                    _ => parse_bool(text),
                };
                let (values, nulls) = column.values(|_, _| None, parse);
                Arc::new(BooleanArray::new(values.into(), nulls))
            }
            DataType::Binary => {
                let cell = |&span: &Span| (!self.is_null_text(span, null)).then(|| self.content(span));
                Arc::new(self.spans.iter().map(cell).collect::<BinaryArray>())
            }
            other => return Err(ArrowError::ParseError(format!("text cannot be read as {other}"))),
        };
        if notation.is_guessed && data_type.is_numeric() {
            self.note_codes(data_type.is_floating(), &mut invalid.misfits);
        }
        Ok((array, invalid.misfits))
    }

    /// Adds the rows whose digits a number would not preserve, such as `007`, to the `misfits`.
    fn note_codes(&self, is_floating: bool, misfits: &mut Vec<usize>) {
        let is_lost = |&row: &usize| {
            let text = self.inside_quotes(self.spans[row]).unwrap_or(self.spans[row]).of(self.block).trim_ascii_start();
            let digits = text.strip_prefix(b"-").unwrap_or(text);
            is_code(text) || (is_floating && digits.len() > EXACT_DIGITS && digits.iter().all(u8::is_ascii_digit))
        };
        misfits.extend((0..self.spans.len()).filter(is_lost));
    }
}

/// One conversion of cells that are not text.
struct CellConverter<'a> {
    cells: &'a Cells<'a>,
    null: Option<&'a [u8]>,
    invalid: &'a mut InvalidRows,
}

impl CellConverter<'_> {
    fn integers<T: ArrowPrimitiveType<Native: TryFrom<i64> + TryFrom<i128>>>(self) -> ArrayRef {
        let column_locale = self.cells.column_locale;
        let parse: fn(&[u8]) -> Option<i128> = match self.cells.dialect {
            Dialect::Weir => |text| parse_scaled(text, 0),
            Dialect::Hive => parse_truncated,
            _ => |text| str::from_utf8(text).ok()?.parse().ok(),
        };
        let (values, nulls) = self.values(
            |block, span| T::Native::try_from(short_integer(block, span)?).ok(),
            |text| T::Native::try_from(column_locale.number(text, parse)?).ok(),
        );
        Arc::new(PrimitiveArray::<T>::new(values.into(), nulls))
    }

    fn floats<T: ArrowPrimitiveType<Native: Float>>(self) -> ArrayRef {
        let column_locale = self.cells.column_locale;
        let parse = |text: &[u8]| column_locale.number(text.trim_ascii(), parse_float);
        let (values, nulls) = match column_locale {
            ColumnLocale::Undecided => self.values(|_, _| None, parse),
            ColumnLocale::Known(Locale::European) => self.values(|block, span| short_float(block, span, b','), parse),
            _ => {
                self.values(|block, span| short_float(block, span, b'.').or_else(|| parse_float(span.of(block))), parse)
            }
        };
        Arc::new(PrimitiveArray::<T>::new(values.into(), nulls))
    }

    /// Reads the text of each cell with `fast`, which knows the usual spelling, and failing that with `parse`.
    fn parsed<T: ArrowPrimitiveType>(
        self,
        data_type: &DataType,
        mut fast: impl FnMut(&[u8]) -> Option<T::Native>,
        mut parse: impl FnMut(&[u8]) -> Option<T::Native>,
    ) -> ArrayRef {
        let cells = self.cells;
        let null = self.null;
        let mut values = Vec::with_capacity(cells.spans.len());
        for (row, &span) in cells.spans.iter().enumerate() {
            let text = cells.inside_quotes(span).unwrap_or(span).of(cells.block);
            let value = if null.is_none() { fast(text) } else { None };
            values.push(value.unwrap_or_else(|| slow_path(cells, null, self.invalid, row, &mut parse)));
        }
        let nulls = self.invalid.null_buffer(values.len());
        Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(data_type.clone()))
    }

    /// Reads each cell with `fast`, which knows the usual spelling and may load bytes past the cell's end, and failing
    /// that with `parse`.
    #[inline(always)]
    fn values<V: Default>(
        self,
        fast: impl Fn(&[u8], Span) -> Option<V>,
        mut parse: impl FnMut(&[u8]) -> Option<V>,
    ) -> (Vec<V>, Option<NullBuffer>) {
        let Self { cells, null, invalid } = self;
        // A NULL that is spelled like a value, such as -999, must be seen before the value is.
        let trusts_fast = null.is_none_or(|null| {
            parse(null).or_else(|| fast(&[null, &[0; 8]].concat(), Span::new(0, null.len()))).is_none()
        });
        let value = |(row, &span): (usize, &Span)| match fast(cells.block, span) {
            Some(value) if trusts_fast => value,
            _ => slow_path(cells, null, invalid, row, &mut parse),
        };
        let values: Vec<V> = cells.spans.iter().enumerate().map(value).collect();
        (values, invalid.null_buffer(cells.spans.len()))
    }
}

/// The value of a cell that may be quoted, padded, NULL or a misfit. The last two are noted, and give a default.
#[inline(never)]
fn slow_path<V: Default>(
    cells: &Cells,
    null: Option<&[u8]>,
    invalid: &mut InvalidRows,
    row: usize,
    parse: &mut impl FnMut(&[u8]) -> Option<V>,
) -> V {
    let content = cells.content(cells.spans[row]);
    let text = if cells.dialect == Dialect::Weir { content.trim_ascii() } else { &content[..] };
    if Some(text) == null || is_null_number(text) {
        invalid.nulls.push(row);
        return V::default();
    }
    parse(text).unwrap_or_else(|| {
        invalid.add_misfit(row);
        V::default()
    })
}
