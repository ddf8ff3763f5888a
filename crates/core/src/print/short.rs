//! Short values as text, many rows of one column at a time.
//!
//! A text is built from whole words, and copied whole before its length is looked at. So no branch depends on how many
//! digits a value has, and nothing calls `memcpy`.

use arrow::array::timezone::Tz;
use arrow::array::{Array, AsArray, MAX_INLINE_VIEW_LEN, StringViewArray};
use arrow::datatypes::*;
use chrono::{Datelike, NaiveDate};

use crate::short_bytes;
use crate::types::{DAY, SECOND, UTC, in_zone};

/// There is room for a time with its offset, in quotes, and for the last word to stick out.
const CAPACITY: usize = 47;

/// How many digits a word has, and the first number with more.
const WORD_DIGITS: usize = 8;
const WORD_LIMIT: u64 = 100_000_000;

/// Turns a word of digits into their text.
const ZEROS: u64 = u64::from_le_bytes(*b"00000000");

/// The text of one value. It is empty if that is not known, or not short.
#[derive(Clone, Copy)]
pub struct ShortText {
    bytes: [u8; CAPACITY],
    length: u8,
}

/// Sets the texts of some rows of one column, given the first of those. The text of a NULL means nothing.
pub type ShortPrinter<'a> = Box<dyn Fn(usize, &mut [ShortText]) + 'a>;

impl ShortText {
    /// A text that is not known.
    pub const EMPTY: Self = Self { bytes: [0; CAPACITY], length: 0 };

    /// Whether another printer must give the value's text.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Appends it to `out`.
    #[inline]
    pub fn append_to(&self, out: &mut Vec<u8>) {
        let end = out.len() + usize::from(self.length);
        out.extend_from_slice(&self.bytes);
        out.truncate(end);
    }
}

/// A [`ShortText`] that is being written.
struct Cursor<'a> {
    bytes: &'a mut [u8; CAPACITY],
    length: usize,
}

/// The four digits of each number that has no more, with the first in the lowest byte.
static FOUR_DIGITS: [u32; 10_000] = {
    let mut table = [0; 10_000];
    let mut number = 0;
    while number < table.len() {
        table[number] = table[number / 10] >> u8::BITS | (number as u32 % 10) << (3 * u8::BITS);
        number += 1;
    }
    table
};

/// The eight digits of `number`, which has no more, with the first in the lowest byte.
#[inline(always)]
fn digits(number: u32) -> u64 {
    let [high, low] = [number / 10_000, number % 10_000].map(|half| u64::from(FOUR_DIGITS[half as usize]));
    high | low << u32::BITS
}

impl Cursor<'_> {
    /// Appends the first `count` of `bytes`.
    #[inline(always)]
    fn push_first<const N: usize>(&mut self, count: usize, bytes: [u8; N]) {
        self.bytes[self.length..self.length + N].copy_from_slice(&bytes);
        self.length += count;
    }

    #[inline(always)]
    fn push<const N: usize>(&mut self, bytes: [u8; N]) {
        self.push_first(N, bytes);
    }

    #[inline(always)]
    fn push_if(&mut self, is_wanted: bool, byte: u8) {
        self.push_first(is_wanted.into(), [byte]);
    }

    /// Appends a number of up to eight digits, without leading zeros.
    #[inline(always)]
    fn push_leading_word(&mut self, number: u64) {
        const LAST_DIGIT: u64 = 1 << (u64::BITS - u8::BITS);
        let digits = digits(number as u32);
        let zeros = (digits | LAST_DIGIT).trailing_zeros() / u8::BITS;
        self.push_first(WORD_DIGITS - zeros as usize, ((digits | ZEROS) >> (u8::BITS * zeros)).to_le_bytes());
    }

    /// Appends the first `count` of the last eight digits of `number`.
    #[inline(always)]
    fn push_word(&mut self, count: usize, number: u64) {
        self.push_first(count, (digits((number % WORD_LIMIT) as u32) | ZEROS).to_le_bytes());
    }

    #[inline(always)]
    fn push_number(&mut self, number: u64) {
        if number < WORD_LIMIT {
            return self.push_leading_word(number);
        }
        let high = number / WORD_LIMIT;
        if high < WORD_LIMIT {
            self.push_leading_word(high);
        } else {
            self.push_leading_word(high / WORD_LIMIT);
            self.push_word(WORD_DIGITS, high);
        }
        self.push_word(WORD_DIGITS, number);
    }

    /// Appends `08:00:00`, and three or six digits of a fraction if there is one.
    #[inline(always)]
    fn push_time_of_day(&mut self, micros: u64) {
        const COLONS: u64 = u64::from_le_bytes(*b"00:00:00");
        let seconds = (micros / SECOND as u64) as u32;
        let clock = seconds / 3600 * 1_000_000 + seconds / 60 % 60 * 1000 + seconds % 60;
        self.push((digits(clock) | COLONS).to_le_bytes());
        let fraction = (micros % SECOND as u64) as u32;
        let count = 4 * usize::from(fraction != 0) + 3 * usize::from(!fraction.is_multiple_of(1000));
        self.push_first(count, (digits(10 * fraction) | u64::from_le_bytes(*b".0000000")).to_le_bytes());
    }

    /// Appends `Z`, or an offset such as `+05:30`.
    fn push_offset(&mut self, minutes: i32) {
        if minutes == 0 {
            return self.push(*b"Z");
        }
        let clock = minutes.unsigned_abs() / 60 * 1000 + minutes.unsigned_abs() % 60;
        self.push([if minutes < 0 { b'-' } else { b'+' }]);
        self.push_first(5, (digits(1000 * clock) | u64::from_le_bytes(*b"00:00000")).to_le_bytes());
    }
}

/// The text of a date, which neighbouring rows mostly share.
#[derive(Clone, Copy, Default)]
struct LastDate(Option<(i64, [u8; 10])>);

impl LastDate {
    /// `None` outside the years of four digits.
    #[inline(always)]
    fn text(&mut self, day: i64) -> Option<[u8; 10]> {
        if let Some((last_day, text)) = self.0
            && last_day == day
        {
            return Some(text);
        }
        let date = NaiveDate::from_epoch_days(day.try_into().ok()?)?;
        let year = u32::try_from(date.year()).ok().filter(|&year| year <= 9999)?;
        let [a, b, c, d, e, f, g, h] = (digits(year * 10_000 + date.month() * 100 + date.day()) | ZEROS).to_le_bytes();
        let text = [a, b, c, d, b'-', e, f, b'-', g, h];
        self.0 = Some((day, text));
        Some(text)
    }

    /// Appends a wall time, such as `2025-05-01T08:00:00`.
    #[inline(always)]
    fn push_time(&mut self, micros: i64, text: &mut Cursor) -> Option<()> {
        text.push(self.text(micros.div_euclid(DAY))?);
        text.push(*b"T");
        text.push_time_of_day(micros.rem_euclid(DAY) as u64);
        Some(())
    }
}

/// A printer of `values`, in quotes if they are `QUOTED`. `print` gives `None` for one whose text is not short.
fn printer<'a, const QUOTED: bool, T: Copy>(
    values: &'a [T],
    print: impl FnMut(T, &mut Cursor) -> Option<()> + Clone + 'a,
) -> ShortPrinter<'a> {
    Box::new(move |first_row, texts| {
        let mut print = print.clone();
        for (text, &value) in texts.iter_mut().zip(&values[first_row..]) {
            let mut cursor = Cursor { bytes: &mut text.bytes, length: 0 };
            cursor.push_if(QUOTED, b'"');
            let is_short = print(value, &mut cursor).is_some();
            cursor.push_if(QUOTED, b'"');
            text.length = if is_short { cursor.length as u8 } else { 0 };
        }
    })
}

/// A printer of numbers, booleans, dates or times, if `array` has those. Dates and times may be `QUOTED`.
pub fn scalars<const QUOTED: bool>(array: &dyn Array) -> Option<ShortPrinter<'_>> {
    Some(match array.data_type() {
        DataType::Boolean => booleans(array),
        DataType::Int8 => integers::<Int8Type>(array),
        DataType::Int16 => integers::<Int16Type>(array),
        DataType::Int32 => integers::<Int32Type>(array),
        DataType::Int64 => integers::<Int64Type>(array),
        &DataType::Decimal128(_, scale) => decimals(array, scale.try_into().ok()?)?,
        DataType::Date32 => dates::<QUOTED>(array),
        DataType::Timestamp(TimeUnit::Microsecond, zone) => {
            let micros = array.as_primitive::<TimestampMicrosecondType>().values();
            match zone.as_deref() {
                Some(zone) if zone != UTC => zoned_times::<QUOTED>(micros, zone.parse().ok()?),
                _ => wall_times::<QUOTED>(micros, zone.is_some()),
            }
        }
        _ => return None,
    })
}

fn booleans(array: &dyn Array) -> ShortPrinter<'_> {
    let values = array.as_boolean().values();
    Box::new(move |first_row, texts| {
        for (row, text) in (first_row..).zip(texts) {
            let (word, length) = if values.value(row) { (b"true ", 4) } else { (b"false", 5) };
            text.bytes[..word.len()].copy_from_slice(word);
            text.length = length;
        }
    })
}

fn integers<T: ArrowPrimitiveType<Native: Into<i64>>>(array: &dyn Array) -> ShortPrinter<'_> {
    printer::<false, T::Native>(array.as_primitive::<T>().values(), |value, text| {
        let value: i64 = value.into();
        text.push_if(value < 0, b'-');
        text.push_number(value.unsigned_abs());
        Some(())
    })
}

fn decimals(array: &dyn Array, scale: usize) -> Option<ShortPrinter<'_>> {
    let padding = 10_u64.pow(WORD_DIGITS.checked_sub(scale)? as u32);
    let one = WORD_LIMIT / padding;
    Some(printer::<false, i128>(array.as_primitive::<Decimal128Type>().values(), move |value, text| {
        let magnitude = u64::try_from(value.unsigned_abs()).ok()?;
        text.push_if(value < 0, b'-');
        text.push_number(magnitude / one);
        text.push_if(scale > 0, b'.');
        text.push_word(scale, magnitude % one * padding);
        Some(())
    }))
}

fn dates<const QUOTED: bool>(array: &dyn Array) -> ShortPrinter<'_> {
    let mut last = LastDate::default();
    printer::<QUOTED, i32>(array.as_primitive::<Date32Type>().values(), move |day, text| {
        text.push(last.text(day.into())?);
        Some(())
    })
}

fn wall_times<const QUOTED: bool>(micros: &[i64], is_utc: bool) -> ShortPrinter<'_> {
    let mut last = LastDate::default();
    printer::<QUOTED, i64>(micros, move |micros, text| {
        last.push_time(micros, text)?;
        text.push_if(is_utc, b'Z');
        Some(())
    })
}

fn zoned_times<const QUOTED: bool>(micros: &[i64], zone: Tz) -> ShortPrinter<'_> {
    let mut last = LastDate::default();
    printer::<QUOTED, i64>(micros, move |micros, text| {
        let offset = Some(in_zone(micros, &zone)?.offset().local_minus_utc()).filter(|seconds| seconds % 60 == 0)?;
        last.push_time(micros + i64::from(offset) * SECOND, text)?;
        text.push_offset(offset / 60);
        Some(())
    })
}

/// A printer of the strings that lie in their views, and have no byte under `least` and none of the two `others`.
pub fn strings<const QUOTED: bool>(array: &StringViewArray, least: u8, others: [u8; 2]) -> ShortPrinter<'_> {
    const ONES: u128 = u128::from_le_bytes([1; 16]);
    // The lowest bit that is set is in the first byte that is under its limit.
    let under = |bytes: u128, limits: u128| bytes.wrapping_sub(limits) & !bytes & (0x80 * ONES);
    let [least, one, other] = [least, others[0], others[1]].map(|byte| u128::from(byte) * ONES);
    let print = printer::<QUOTED, u128>(array.views(), move |view, text| {
        let length = Some(view as u32).filter(|&length| length <= MAX_INLINE_VIEW_LEN)?;
        let bytes = view >> u32::BITS;
        text.push_first(length as usize, bytes.to_le_bytes());
        let found = under(bytes, least) | under(bytes ^ one, ONES) | under(bytes ^ other, ONES);
        (found.trailing_zeros() >= u8::BITS * length).then_some(())
    });
    if array.data_buffers().is_empty() {
        return print;
    }
    // The longer strings are printed next.
    Box::new(move |first_row, texts| {
        short_bytes::prefetch_all((first_row..first_row + texts.len()).map(|row| array.value(row).as_bytes()));
        print(first_row, texts);
    })
}
