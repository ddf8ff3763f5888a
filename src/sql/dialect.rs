//! Spark's grammar, with the mends that `sqlparser`'s own Spark dialect needs.

use std::any::TypeId;

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr};
use datafusion::sql::sqlparser::dialect::{Dialect, SparkSqlDialect};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer, TokenizerError, Word};

#[derive(Debug)]
pub struct Weir;

macro_rules! supported {
    ($($feature:ident),* $(,)?) => { $(fn $feature(&self) -> bool { true })* };
}

impl Dialect for Weir {
    fn dialect(&self) -> TypeId {
        TypeId::of::<SparkSqlDialect>()
    }

    fn is_delimited_identifier_start(&self, c: char) -> bool {
        c == '`'
    }

    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '_'
    }

    supported! {
        supports_bang_not_operator,
        supports_bitwise_shift_operators,
        supports_cte_without_as,
        supports_filter_during_aggregation,
        supports_group_by_expr,
        supports_group_by_with_modifier,
        supports_lambda_functions,
        supports_long_type_as_bigint,
        supports_map_literal_with_angle_brackets,
        supports_nested_comments,
        supports_select_item_multi_column_alias,
        supports_select_wildcard_except,
        supports_string_literal_backslash_escape,
        supports_struct_literal,
        supports_values_as_table_factor,
        supports_window_function_null_treatment_arg,
    }

    fn parse_infix(&self, parser: &mut Parser, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
        parser.parse_keyword(Keyword::DIV).then(|| {
            let right = Box::new(parser.parse_subexpr(precedence)?);
            Ok(Expr::BinaryOp { left: Box::new(left.clone()), op: BinaryOperator::MyIntegerDivide, right })
        })
    }
}

/// The tokens of `text`, with Spark's escapes resolved and names made to match in any case.
pub fn tokenize(text: &str) -> Result<Vec<TokenWithSpan>, TokenizerError> {
    let mut tokens = Tokenizer::new(&Weir, text).with_unescape(false).tokenize_with_location()?;
    for token in &mut tokens {
        match &mut token.token {
            Token::SingleQuotedString(text) => *text = unescape(text, '\''),
            Token::DoubleQuotedString(text) => *text = unescape(text, '"'),
            Token::Word(word) => {
                // DataFusion folds unquoted names, and only their ASCII letters.
                if word.quote_style.take().is_some() {
                    word.value = word.value.replace("``", "`");
                }
                if !word.value.is_ascii() {
                    let fold = |c: char| if c.is_ascii() { c.to_string() } else { c.to_lowercase().to_string() };
                    word.value = word.value.chars().map(fold).collect();
                }
            }
            _ => {}
        }
    }
    Ok(mend(tokens))
}

/// Joins and drops tokens, where Spark's grammar has forms that the parser lacks.
fn mend(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let (mut mended, mut angles) = (Vec::<TokenWithSpan>::with_capacity(tokens.len()), 0_usize);
    for token in tokens {
        let last = mended.iter_mut().rfind(|last| !matches!(last.token, Token::Whitespace(_)));
        let touches = last.as_ref().is_some_and(|last| last.span.end == token.span.start);
        let is = |word: &Word, names: &[&str]| names.iter().any(|name| word.value.eq_ignore_ascii_case(name));
        match (last.map(|last| &mut last.token), &token.token) {
            // 1Y, 1.5D and the like.
            (Some(Token::Number(digits, _)), Token::Word(suffix))
                if touches && is(suffix, &["y", "s", "l", "d", "f", "bd"]) =>
            {
                digits.push_str(&suffix.value);
                continue;
            }
            // STRUCT<name: type>
            (Some(Token::Word(_)), Token::Colon) if angles > 0 => continue,
            (Some(Token::Word(word)), Token::Lt) if is(word, &["struct", "array", "map"]) => angles += 1,
            (_, Token::Gt) => angles = angles.saturating_sub(1),
            (_, Token::ShiftRight) => angles = angles.saturating_sub(2),
            // These have a grammar of their own, which takes fewer forms than a plain call does.
            (Some(Token::Word(word)), Token::LParen) if is(word, &["ceil", "floor", "map"]) => {
                word.keyword = Keyword::NoKeyword
            }
            _ => {}
        }
        mended.push(token);
    }
    mended
}

pub fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    Parser::new(&Weir).with_recursion_limit(200).with_tokens_with_locations(tokens)
}

fn unescape(written: &str, quote: char) -> String {
    let (mut text, mut rest) = (String::new(), written);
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
