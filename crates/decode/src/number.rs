//! Numbers from text. Short ones are read eight digits at a time, with no branch on their length.

use std::ops::{Div, Neg};

use crate::Span;

/// A one in each byte, which repeats a byte eight times when multiplied by it.
const ONES: u64 = 0x0101_0101_0101_0101;

/// A floating-point type that cells can be read as.
pub trait Float: fast_float2::FastFloat + Div<Output = Self> + Neg<Output = Self> + Into<f64> + PartialEq {
    /// The nearest value to `whole`.
    fn nearest(whole: u32) -> Self;
}

impl Float for f32 {
    fn nearest(whole: u32) -> Self {
        whole as f32
    }
}

impl Float for f64 {
    fn nearest(whole: u32) -> Self {
        whole.into()
    }
}

/// The value of the first `count` (1 to 8) bytes of `word`, if all are digits.
#[inline(always)]
pub(crate) fn leading_digits(word: u64, count: u32) -> Option<u32> {
    // Digits become their values, and the bytes past `count` are shifted out.
    let digits = (word ^ (ONES * 0x30)) << (64 - 8 * count);
    // Adding 0x76 sets the high bit of any byte above 9.
    if (digits.wrapping_add(ONES * 0x76) | digits) & (ONES * 0x80) != 0 {
        return None;
    }
    // Each multiplication joins neighbours: digits to pairs, pairs to fours, fours to all eight.
    let pairs = (digits.wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let quads = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
    Some((quads.wrapping_mul(10_000 << 32 | 1) >> 32) as u32)
}

#[inline(always)]
fn word_at(block: &[u8], at: u32) -> Option<u64> {
    block.get(at as usize..)?.first_chunk().map(|bytes| u64::from_le_bytes(*bytes))
}

/// Whether the cell starts with a minus sign, and where and how long the rest is.
#[inline(always)]
fn unsigned(block: &[u8], span: Span) -> Option<(bool, u32, u32)> {
    let negative = *block.get(span.start as usize)? == b'-';
    let start = span.start + u32::from(negative);
    Some((negative, start, span.end.wrapping_sub(start)))
}

/// A plain integer of up to 16 digits.
#[inline(always)]
pub(crate) fn short_integer(block: &[u8], span: Span) -> Option<i64> {
    let (negative, start, length) = unsigned(block, span)?;
    let word = word_at(block, start)?;
    let value = match length {
        1..=8 => i64::from(leading_digits(word, length)?),
        9..=16 => {
            let low = leading_digits(word_at(block, span.end - 8)?, 8)?;
            i64::from(leading_digits(word, length - 8)?) * 100_000_000 + i64::from(low)
        }
        _ => return None,
    };
    Some(if negative { -value } else { value })
}

/// Up to eight bytes of digits and a point. Both sides of the division are exact, so it rounds once.
#[inline(always)]
pub(crate) fn short_float<F: Float>(block: &[u8], span: Span, point: u8) -> Option<F> {
    const POWERS: [u32; 8] = [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000];
    let (negative, start, length) = unsigned(block, span)?;
    if !(1..=8).contains(&length) {
        return None;
    }
    let word = word_at(block, start)?;
    // The point's byte becomes zero, and the first zero byte is found. With no point, that gives 8.
    let others = word ^ (ONES * u64::from(point));
    let point = (others.wrapping_sub(ONES) & !others & (ONES * 0x80)).trailing_zeros() / 8;
    let before_point = u64::MAX.unbounded_shr(64 - 8 * point);
    let count = length - u32::from(point < length);
    if count == 0 {
        return None;
    }
    let digits = leading_digits((word & before_point) | ((word >> 8) & !before_point), count)?;
    let value = F::nearest(digits) / F::nearest(POWERS[count.saturating_sub(point) as usize % 8]);
    Some(if negative { -value } else { value })
}

/// The nearest value to a decimal number. One past the type's range is `None`, not infinity.
#[inline]
pub fn parse_float<F: Float>(text: &[u8]) -> Option<F> {
    let value: F = fast_float2::parse(text).ok()?;
    (value.into().is_finite() || !text.iter().any(u8::is_ascii_digit)).then_some(value)
}

/// A decimal number times ten to the `scale`, if that is exactly an integer.
pub fn parse_scaled(text: &[u8], scale: i8) -> Option<i128> {
    let (negative, text) = match text.split_first()? {
        (b'-', rest) => (true, rest),
        (b'+', rest) => (false, rest),
        _ => (false, text),
    };
    let mut value = 0_i128;
    let mut power = i64::from(scale);
    // Zeros are only counted until another digit follows, so that trailing ones cannot overflow.
    let mut zeros = 0_u32;
    let mut seen_point = false;
    let mut seen_digit = false;
    for (at, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' => {
                seen_digit = true;
                power -= i64::from(seen_point);
                zeros += 1;
                if byte != b'0' {
                    value = times_ten_to(value, zeros)?.checked_add(i128::from(byte - b'0'))?;
                    zeros = 0;
                }
            }
            b'.' if !seen_point => seen_point = true,
            b'e' | b'E' => {
                power += i64::from(str::from_utf8(&text[at + 1..]).ok()?.parse::<i32>().ok()?);
                break;
            }
            _ => return None,
        }
    }
    if value != 0 {
        value = times_ten_to(value, u32::try_from(power + i64::from(zeros)).ok()?)?;
    }
    seen_digit.then_some(if negative { -value } else { value })
}

/// A decimal number times ten to the `scale`, with halves rounded away from zero, as Hive and Spark read it.
pub(crate) fn parse_rounded(text: &[u8], scale: i8) -> Option<i128> {
    if let Some(exact) = parse_scaled(text, scale) {
        return Some(exact);
    }
    let text = str::from_utf8(text).ok()?;
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = [whole, fraction].concat();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let kept = whole.len() as i64 + i64::from(exponent.parse::<i32>().ok()?) + i64::from(scale);
    let Ok(kept) = usize::try_from(kept) else { return Some(0) };
    let rounds_up = *digits.as_bytes().get(kept)? >= b'5';
    let truncated = if kept == 0 { 0 } else { digits[..kept].parse::<i128>().ok()? };
    let value = truncated.checked_add(rounds_up.into())?;
    Some(if mantissa.starts_with('-') { -value } else { value })
}

/// An integer as Hive reads it: digits after a point are dropped.
pub(crate) fn parse_truncated(text: &[u8]) -> Option<i128> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    whole.parse().ok()
}

#[inline]
fn times_ten_to(value: i128, power: u32) -> Option<i128> {
    match (value, power) {
        (0, _) | (_, 0) => Some(value),
        (_, 1) => value.checked_mul(10),
        _ => value.checked_mul(10_i128.checked_pow(power)?),
    }
}
