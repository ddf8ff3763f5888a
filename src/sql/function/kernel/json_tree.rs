//! JSON as Spark reads and writes it.
//!
//! Unlike `serde_json`, this takes single quotes and raw line breaks in a string, keeps repeated keys, and keeps
//! every digit of an integer.

use std::borrow::Cow;
use std::fmt::Write;

use super::convert::java_float_text;

/// Text that is nested deeper is no JSON, as in Spark.
const MAX_DEPTH: usize = 1000;

/// What `from_json` takes for numbers, with or without quotes.
pub const NOT_FINITE: [&str; 6] = ["NaN", "Infinity", "+Infinity", "-Infinity", "+INF", "-INF"];

#[derive(Debug)]
pub enum Json<'a> {
    Null,
    Boolean(bool),
    Integer(&'a str),
    /// A number with a fraction or an exponent.
    Float(&'a str),
    Text(Cow<'a, str>),
    Array(Vec<Json<'a>>),
    Object(Vec<(Cow<'a, str>, Json<'a>)>),
}

impl<'a> Json<'a> {
    /// The value that `text` starts with. What follows is ignored.
    pub fn parse(text: &'a str) -> Option<Self> {
        Parser { rest: text, takes_nan: false }.value(0)
    }

    /// As [`Self::parse`], and also takes NaN and the infinities.
    pub fn parse_with_nan(text: &'a str) -> Option<Self> {
        Parser { rest: text, takes_nan: true }.value(0)
    }

    pub fn to_text(&self) -> String {
        let mut text = String::new();
        self.write(&mut text);
        text
    }

    pub fn write(&self, out: &mut String) {
        match self {
            Self::Null => out.push_str("null"),
            Self::Boolean(truth) => out.push_str(if *truth { "true" } else { "false" }),
            Self::Integer("-0") => out.push('0'),
            Self::Integer(digits) => out.push_str(digits),
            Self::Float(digits) => match digits.parse().unwrap_or(f64::NAN) {
                value if f64::is_finite(value) => out.push_str(&java_float_text(value)),
                value => write_string(&java_float_text(value), out),
            },
            Self::Text(text) => write_string(text, out),
            Self::Array(items) => write_separated(items, ['[', ']'], out, |item, out| item.write(out)),
            Self::Object(members) => write_separated(members, ['{', '}'], out, |(key, value), out| {
                write_string(key, out);
                out.push(':');
                value.write(out);
            }),
        }
    }
}

pub fn write_separated<T>(
    items: impl IntoIterator<Item = T>,
    [open, close]: [char; 2],
    out: &mut String,
    write: impl Fn(T, &mut String),
) {
    out.push(open);
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.push(',');
        }
        write(item, out);
    }
    out.push(close);
}

pub fn write_string(text: &str, out: &mut String) {
    out.push('"');
    for letter in text.chars() {
        match letter {
            '"' | '\\' => out.extend(['\\', letter]),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            '\x08' => out.push_str("\\b"),
            '\x0c' => out.push_str("\\f"),
            '\0'..' ' => {
                let _ = write!(out, "\\u{:04X}", u32::from(letter));
            }
            _ => out.push(letter),
        }
    }
    out.push('"');
}

struct Parser<'a> {
    rest: &'a str,
    takes_nan: bool,
}

impl<'a> Parser<'a> {
    fn peek(&mut self) -> Option<u8> {
        self.rest = self.rest.trim_ascii_start();
        self.rest.bytes().next()
    }

    /// Takes the ASCII `mark` if it comes next.
    fn skip(&mut self, mark: u8) -> bool {
        let is_next = self.peek() == Some(mark);
        if is_next {
            self.rest = &self.rest[1..];
        }
        is_next
    }

    fn value(&mut self, depth: usize) -> Option<Json<'a>> {
        match self.peek()? {
            b'[' | b'{' if depth >= MAX_DEPTH => None,
            b'[' => self.separated(b']', |parser| parser.value(depth + 1)).map(Json::Array),
            b'{' => self.separated(b'}', |parser| parser.member(depth + 1)).map(Json::Object),
            b'"' | b'\'' => self.string().map(Json::Text),
            _ => self.word(),
        }
    }

    fn member(&mut self, depth: usize) -> Option<(Cow<'a, str>, Json<'a>)> {
        let key = self.string()?;
        if self.skip(b':') { Some((key, self.value(depth)?)) } else { None }
    }

    /// The items from the opening bracket, which comes next, up to `close`.
    fn separated<T>(&mut self, close: u8, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        self.rest = &self.rest[1..];
        let mut items = Vec::new();
        while !self.skip(close) {
            if !items.is_empty() && !self.skip(b',') {
                return None;
            }
            items.push(item(self)?);
        }
        Some(items)
    }

    fn word(&mut self) -> Option<Json<'a>> {
        let length = self.rest.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count();
        let (word, rest) = self.rest.split_at(length);
        self.rest = rest;
        match word {
            "null" => Some(Json::Null),
            "true" => Some(Json::Boolean(true)),
            "false" => Some(Json::Boolean(false)),
            "+INF" if self.takes_nan => Some(Json::Float("Infinity")),
            "-INF" if self.takes_nan => Some(Json::Float("-Infinity")),
            _ if self.takes_nan && NOT_FINITE.contains(&word) => Some(Json::Float(word)),
            _ => number(word),
        }
    }

    fn string(&mut self) -> Option<Cow<'a, str>> {
        let quote = self.peek().filter(|mark| b"\"'".contains(mark))?;
        self.rest = &self.rest[1..];
        let mut unescaped = String::new();
        loop {
            let (plain, marked) = self.rest.split_at(memchr::memchr2(quote, b'\\', self.rest.as_bytes())?);
            self.rest = &marked[1..];
            if marked.as_bytes()[0] == quote {
                return Some(if unescaped.is_empty() { plain.into() } else { (unescaped + plain).into() });
            }
            unescaped += plain;
            unescaped.push(self.escaped()?);
        }
    }

    /// The character that is spelled after a backslash.
    fn escaped(&mut self) -> Option<char> {
        let (letter, rest) = self.rest.split_at_checked(1)?;
        self.rest = rest;
        Some(match letter {
            "\"" | "'" | "\\" | "/" => char::from(letter.as_bytes()[0]),
            "b" => '\x08',
            "f" => '\x0c',
            "n" => '\n',
            "r" => '\r',
            "t" => '\t',
            "u" => {
                let mut units = vec![self.code_unit()?];
                if (0xD800..0xDC00).contains(&units[0])
                    && let Some(rest) = self.rest.strip_prefix("\\u")
                {
                    self.rest = rest;
                    units.push(self.code_unit()?);
                }
                // This is how Java prints a lone surrogate.
                char::decode_utf16(units).next()?.unwrap_or('?')
            }
            _ => return None,
        })
    }

    fn code_unit(&mut self) -> Option<u16> {
        let (digits, rest) = self.rest.split_at_checked(4)?;
        self.rest = rest;
        if digits.starts_with('+') { None } else { u16::from_str_radix(digits, 16).ok() }
    }
}

fn number(word: &str) -> Option<Json<'_>> {
    let unsigned = word.strip_prefix('-').unwrap_or(word);
    let (whole, rest) = unsigned.split_at(unsigned.bytes().take_while(u8::is_ascii_digit).count());
    if whole.is_empty() || (whole.len() > 1 && whole.starts_with('0')) {
        return None;
    }
    if rest.is_empty() {
        return Some(Json::Integer(word));
    }
    let lacks_fraction = rest.strip_prefix('.').is_some_and(|it| !it.starts_with(|it: char| it.is_ascii_digit()));
    (!lacks_fraction && word.parse::<f64>().is_ok()).then_some(Json::Float(word))
}
