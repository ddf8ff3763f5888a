//! Sums of doubles, and of their products, with no rounding. So a value that is subtracted again leaves no trace.
//!
//! A sum is a fixed-point number that is wide enough for any double, in digits of 32 bits. Only those from the lowest
//! to the highest that is not zero are stored, which are two or three for most data.
//!
//! ```text
//! how many values are +∞ or NaN: varint | how many are -∞ or NaN: varint |
//! whether it is negative: u8 | index of the lowest digit: u8 | number of digits: u8 | digits: u32, little-endian
//! ```

use std::ops::Range;

use weir_core::Result;

use crate::value_reader::{ValueReader, write_varint};

const DIGIT_BITS: usize = 32;

/// Enough for the product of two sums, each of 2⁶⁴ of the largest doubles.
const DIGIT_COUNT: usize = 144;

/// A sum of values counts in units of two to this power. A sum of products counts in the square of that unit.
const UNIT_EXPONENT: i32 = -1088;

/// The exponent of the least double above zero.
const LEAST_EXPONENT: i32 = -1074;

/// The bits of a double's mantissa, with the one that is not stored.
const MANTISSA_BITS: usize = f64::MANTISSA_DIGITS as usize;

/// The stored form of zero.
pub const STORED_ZERO: [u8; 5] = [0; 5];

/// A finite double, as `mantissa × 2^position` units.
struct Parts {
    mantissa: u64,
    position: usize,
    is_negative: bool,
}

impl Parts {
    #[inline]
    fn of(value: f64) -> Self {
        const HIDDEN_BIT: u64 = 1 << (MANTISSA_BITS - 1);
        let bits = value.abs().to_bits();
        let exponent = (bits / HIDDEN_BIT) as usize;
        Self {
            mantissa: bits % HIDDEN_BIT + if exponent > 0 { HIDDEN_BIT } else { 0 },
            position: exponent.saturating_sub(1) + (LEAST_EXPONENT - UNIT_EXPONENT) as usize,
            is_negative: value.is_sign_negative(),
        }
    }
}

/// A sum as it is stored.
#[derive(Clone, Copy)]
pub struct StoredSum<'a> {
    infinities: [u64; 2],
    is_negative: bool,
    first_digit: usize,
    digits: &'a [[u8; 4]],
}

impl<'a> StoredSum<'a> {
    pub const ZERO: Self = Self { infinities: [0; 2], is_negative: false, first_digit: 0, digits: &[] };

    #[inline]
    pub fn read(reader: &mut ValueReader<'a>) -> Result<Self> {
        let infinities = [reader.varint()?, reader.varint()?];
        let [is_negative, first_digit, count] = reader.array()?;
        let digits = reader.bytes(usize::from(count) * size_of::<u32>())?.as_chunks().0;
        Ok(Self { infinities, is_negative: is_negative != 0, first_digit: first_digit.into(), digits })
    }

    /// Each digit, with the position of its lowest bit.
    #[inline]
    fn digits(self) -> impl Iterator<Item = (u64, usize)> {
        let position = move |index: usize| (self.first_digit + index) * DIGIT_BITS;
        self.digits.iter().enumerate().map(move |(index, digit)| (u32::from_le_bytes(*digit).into(), position(index)))
    }

    /// The double that is nearest to a sum of values.
    pub fn value(self) -> f64 {
        match self.infinities {
            [0, 0] => self.quotient(1.0, UNIT_EXPONENT),
            [_, 0] => f64::INFINITY,
            [0, _] => f64::NEG_INFINITY,
            _ => f64::NAN,
        }
    }

    /// Divides before it scales, so that only a quotient that is too large overflows.
    fn quotient(self, divisor: f64, unit_exponent: i32) -> f64 {
        /// So many digits have more bits than a mantissa.
        const ROUNDED_DIGITS: usize = 3;
        let (lower, highest) = self.digits.split_at(self.digits.len().saturating_sub(ROUNDED_DIGITS));
        let top = highest.iter().rfold(0, |top, digit| top << DIGIT_BITS | u128::from(u32::from_le_bytes(*digit)));
        // The lowest digit is not zero, so any lower digits break a tie.
        let rounded = (top | u128::from(!lower.is_empty())) as f64;
        let exponent = unit_exponent + ((self.first_digit + lower.len()) * DIGIT_BITS) as i32;
        scaled(if self.is_negative { -rounded } else { rounded } / divisor, exponent)
    }
}

/// `value × 2^exponent`.
fn scaled(mut value: f64, mut exponent: i32) -> f64 {
    const MAX_STEP: i32 = 900;
    while exponent != 0 && value != 0.0 {
        let step = exponent.clamp(-MAX_STEP, MAX_STEP);
        value *= f64::from_bits(((step + f64::MAX_EXP - 1) as u64) << (MANTISSA_BITS - 1));
        exponent -= step;
    }
    value
}

/// A sum that is being worked out. It takes a thousand million terms before it must be [stored](Self::take).
pub struct ExactSum {
    /// Carries are put off, so a digit may be negative or too large.
    digits: [i64; DIGIT_COUNT],
    /// All digits outside this range are zero. It starts past its end while they all are.
    used: Range<usize>,
    infinities: [u64; 2],
}

impl Default for ExactSum {
    fn default() -> Self {
        Self { digits: [0; DIGIT_COUNT], used: Self::NONE_USED, infinities: [0; 2] }
    }
}

impl ExactSum {
    const NONE_USED: Range<usize> = Range { start: DIGIT_COUNT, end: 0 };

    #[inline]
    fn add_bits(&mut self, magnitude: u64, position: usize, is_negative: bool) {
        if magnitude == 0 {
            return;
        }
        let touched = position / DIGIT_BITS..position / DIGIT_BITS + 3;
        self.used = self.used.start.min(touched.start)..self.used.end.max(touched.end);
        let shifted = u128::from(magnitude) << (position % DIGIT_BITS);
        let sign = if is_negative { -1 } else { 1 };
        for (index, digit) in self.digits[touched].iter_mut().enumerate() {
            *digit += sign * i64::from((shifted >> (index * DIGIT_BITS)) as u32);
        }
    }

    #[inline]
    pub fn add(&mut self, value: f64) {
        if value.is_finite() {
            let Parts { mantissa, position, is_negative } = Parts::of(value);
            self.add_bits(mantissa, position, is_negative);
        } else {
            self.infinities[0] += u64::from(value != f64::NEG_INFINITY);
            self.infinities[1] += u64::from(value != f64::INFINITY);
        }
    }

    /// Adds `x × y` if both are finite. The sums of the factors tell of the others.
    #[inline]
    pub fn add_product(&mut self, x: f64, y: f64) {
        if x.is_finite() && y.is_finite() {
            let (x, y) = (Parts::of(x), Parts::of(y));
            let product = u128::from(x.mantissa) * u128::from(y.mantissa);
            let position = x.position + y.position;
            let is_negative = x.is_negative != y.is_negative;
            self.add_bits(product as u64, position, is_negative);
            self.add_bits((product >> u64::BITS) as u64, position + u64::BITS as usize, is_negative);
        }
    }

    /// Adds `sum`, or subtracts it if `sign` is -1.
    #[inline]
    pub fn add_stored(&mut self, sum: StoredSum, sign: i64) {
        for (count, added) in self.infinities.iter_mut().zip(sum.infinities) {
            *count = count.wrapping_add_signed(sign.wrapping_mul(added as i64));
        }
        for (digit, position) in sum.digits() {
            self.add_bits(digit, position, sum.is_negative != (sign < 0));
        }
    }

    /// Brings each digit into its range, and puts what is left over, which has the sum's sign, in a new highest one.
    fn carry(&mut self) {
        let mut carry = 0;
        for digit in &mut self.digits[self.used.clone()] {
            carry += *digit;
            *digit = i64::from(carry as u32);
            carry >>= DIGIT_BITS;
        }
        self.digits[self.used.end] = carry;
        self.used.end += 1;
    }

    /// Appends its stored form to `out`, and becomes zero.
    pub fn take(&mut self, out: &mut Vec<u8>) {
        for count in std::mem::take(&mut self.infinities) {
            write_varint(count, out);
        }
        let mut is_negative = false;
        if !self.used.is_empty() {
            self.carry();
            is_negative = self.digits[self.used.end - 1] < 0;
        }
        if is_negative {
            self.digits[self.used.clone()].iter_mut().for_each(|digit| *digit = -*digit);
            self.carry();
        }
        let mut used = std::mem::replace(&mut self.used, Self::NONE_USED).filter(|&index| self.digits[index] != 0);
        let kept = used.next().map_or(0..0, |first| first..used.next_back().unwrap_or(first) + 1);
        out.extend_from_slice(&[u8::from(is_negative), kept.start as u8, kept.len() as u8]);
        for digit in &mut self.digits[kept] {
            out.extend_from_slice(&(std::mem::take(digit) as u32).to_le_bytes());
        }
    }

    /// `Σ(x - mean of x)(y - mean of y)` over `count` pairs, given `Σx`, `Σy` and `Σxy`. This sum must be zero.
    pub fn co_moment(&mut self, count: u64, [x, y]: [StoredSum; 2], products: StoredSum) -> Result<f64> {
        if x.infinities != [0; 2] || y.infinities != [0; 2] {
            return Ok(f64::NAN);
        }
        // The terms of `count × Σxy - Σx × Σy` nearly cancel, so only their difference is rounded.
        for (digit, position) in products.digits() {
            self.add_bits(digit * u64::from(count as u32), position, products.is_negative);
            self.add_bits(digit * (count >> DIGIT_BITS), position + DIGIT_BITS, products.is_negative);
        }
        for (x_digit, x_position) in x.digits() {
            for (y_digit, y_position) in y.digits() {
                self.add_bits(x_digit * y_digit, x_position + y_position, x.is_negative == y.is_negative);
            }
        }
        let mut difference = Vec::new();
        self.take(&mut difference);
        Ok(StoredSum::read(&mut ValueReader::new(&difference))?.quotient(count as f64, 2 * UNIT_EXPONENT))
    }
}
