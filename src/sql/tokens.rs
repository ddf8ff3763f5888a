//! The tokenizer. It rewrites the Spark syntax that `sqlparser` lacks into syntax that it has.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer, TokenizerError};

use super::dialect::Weir;

const UNITS: [&str; 9] = ["year", "month", "week", "day", "hour", "minute", "second", "millisecond", "microsecond"];

/// Every token of `text`, as it was written.
pub fn raw_tokens(text: &str) -> Result<Vec<TokenWithSpan>, TokenizerError> {
    Tokenizer::new(&Weir, text).with_unescape(false).tokenize_with_location()
}

/// The tokens of `text` that the parser is to see.
pub fn tokenize(text: &str) -> Result<Vec<TokenWithSpan>, TokenizerError> {
    raw_tokens(text).map(mend)
}

pub fn is_word(token: &Token, text: &str) -> bool {
    matches!(token, Token::Word(word) if word.value.eq_ignore_ascii_case(text))
}

fn is_any(token: &Token, words: &[&str]) -> bool {
    words.iter().any(|word| is_word(token, word))
}

pub fn mend(raw: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let mut tokens = joined(raw);
    let mut at = 0;
    let mut angles = 0_usize;
    while at < tokens.len() {
        let next = [1, 2].map(|ahead| tokens.get(at + ahead).map_or(Token::EOF, |it| it.token.clone()));
        let span = tokens[at].span;
        let token = &mut tokens[at].token;
        match (&*token, &next) {
            (_, [Token::Lt, _]) if is_any(token, &["struct", "array", "map"]) => angles += 1,
            (Token::Gt, _) => angles = angles.saturating_sub(1),
            (Token::ShiftRight, _) => angles = angles.saturating_sub(2),
            (Token::SemiColon, _) => angles = 0,
            (Token::Word(_), [Token::Colon, _]) if angles > 0 => drop(tokens.remove(at + 1)),
            // The parser has a special grammar for these functions, which takes fewer forms than a plain call does.
            (Token::Word(word), [Token::LParen, first])
                if is_any(token, &["ceil", "floor", "map"])
                    || (word.keyword == Keyword::EXISTS
                        && *first != Token::LParen
                        && !is_any(first, &["select", "with", "values"])) =>
            {
                *token = Token::make_word(&word.value, Some('`'));
            }
            // `top` is a name, unless it starts another database's `TOP 10`.
            (Token::Word(word), [next, _]) if word.keyword == Keyword::TOP && !matches!(next, Token::Number(..)) => {
                *token = Token::make_word(&word.value, Some('`'));
            }
            (_, [from, _]) if is_any(token, &["both", "leading", "trailing"]) && is_word(from, "from") => {
                drop(tokens.remove(at + 1))
            }
            (_, [Token::SingleQuotedString(_), _]) if is_word(token, "timestamp_ltz") => {
                *token = Token::make_keyword("TIMESTAMP")
            }
            (_, [Token::Number(..) | Token::SingleQuotedString(_), _]) if is_word(token, "values") => {
                // VALUES 1, 2
                let mut item = at + 1;
                while matches!(
                    tokens.get(item).map(|it| &it.token),
                    Some(Token::Number(..) | Token::SingleQuotedString(_))
                ) {
                    tokens.insert(item + 1, TokenWithSpan::new(Token::RParen, span));
                    tokens.insert(item, TokenWithSpan::new(Token::LParen, span));
                    item += if tokens.get(item + 3).is_some_and(|it| it.token == Token::Comma) { 4 } else { 3 };
                }
            }
            _ if is_word(token, "interval") => join_interval(&mut tokens, at + 1),
            _ => {}
        }
        // DataFusion folds only names that have no quotes, and only their ASCII letters.
        if let Token::Word(word) = &mut tokens[at].token {
            if word.quote_style.take().is_some() {
                word.value = word.value.replace("``", "`");
            }
            if !word.value.is_ascii() {
                word.value = word
                    .value
                    .chars()
                    .map(|c| if c.is_ascii() { c.to_string() } else { c.to_lowercase().to_string() })
                    .collect();
            }
        }
        at += 1;
    }
    tokens
}

/// Drops white space, resolves escapes, and joins `1.5D` and `r'…'` into one token each.
fn joined(raw: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let mut tokens = Vec::<TokenWithSpan>::with_capacity(raw.len());
    for TokenWithSpan { mut token, span } in raw.into_iter().filter(|it| !matches!(it.token, Token::Whitespace(_))) {
        let is_suffix = is_any(&token, &["y", "s", "l", "d", "f", "bd"]);
        match (tokens.last_mut().filter(|last| last.span.end == span.start), &mut token) {
            (Some(TokenWithSpan { token: Token::Number(digits, _), span: whole }), Token::Word(suffix))
                if is_suffix =>
            {
                digits.push_str(&suffix.value);
                whole.end = span.end;
                continue;
            }
            (Some(last), Token::SingleQuotedString(text) | Token::DoubleQuotedString(text))
                if is_word(&last.token, "r") =>
            {
                last.token = Token::SingleQuotedString(text.clone());
                last.span.end = span.end;
                continue;
            }
            (_, Token::SingleQuotedString(text)) => *text = unescape(text, '\''),
            (_, Token::DoubleQuotedString(text)) => *text = unescape(text, '"'),
            _ => {}
        }
        tokens.push(TokenWithSpan { token, span });
    }
    tokens
}

/// Turns `-1 DAY 2 HOURS`, from `start` on, into one string. The usual single amount stays as it is.
fn join_interval(tokens: &mut Vec<TokenWithSpan>, start: usize) {
    let mut end = start;
    let mut text = String::new();
    loop {
        let negative = tokens.get(end).is_some_and(|it| it.token == Token::Minus);
        let Some([amount, unit]) = tokens.get(end + usize::from(negative)..).and_then(|rest| rest.first_chunk()) else {
            break;
        };
        let (Token::Number(amount, _) | Token::SingleQuotedString(amount), Token::Word(unit)) =
            (&amount.token, &unit.token)
        else {
            break;
        };
        if !UNITS.contains(&unit.value.to_lowercase().trim_end_matches('s')) {
            break;
        }
        text += &format!("{}{amount} {} ", if negative { "-" } else { "" }, unit.value);
        end += 2 + usize::from(negative);
    }
    if end > start + 2 {
        let span = tokens[start].span.union(&tokens[end - 1].span);
        tokens.splice(start..end, [TokenWithSpan::new(Token::SingleQuotedString(text.trim_end().to_owned()), span)]);
    }
}

fn unescape(written: &str, quote: char) -> String {
    let mut text = String::new();
    let mut rest = written;
    while let Some(at) = rest.find(['\\', quote]) {
        text.push_str(&rest[..at]);
        let after = &rest[at + 1..];
        let code = |digits: std::ops::Range<usize>, radix| {
            let value = u32::from_str_radix(after.get(digits.clone())?, radix).ok()?;
            Some((char::from_u32(value)?, digits.end))
        };
        let Some(next) = after.chars().next() else { return text };
        let numbered = match next {
            'u' => code(1..5, 16),
            'U' => code(1..9, 16),
            '0' | '1' => code(0..3, 8),
            _ => None,
        };
        let (meant, length) = numbered.unwrap_or(match next {
            '0' => ('\0', 1),
            'b' => ('\x08', 1),
            'n' => ('\n', 1),
            'r' => ('\r', 1),
            't' => ('\t', 1),
            'Z' => ('\x1a', 1),
            // These two keep their backslash, for LIKE.
            '%' | '_' => ('\\', 0),
            other => (other, other.len_utf8()),
        });
        text.push(meant);
        rest = &after[length..];
    }
    text + rest
}
