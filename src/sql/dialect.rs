//! Spark's grammar, with the mends that `sqlparser`'s own Spark dialect needs.

use std::any::TypeId;
use std::cell::Cell;

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, UnaryOperator};
use datafusion::sql::sqlparser::dialect::{Dialect, Precedence, SparkSqlDialect};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::nesting::{MAX_BRACKETS, is_too_deep};

/// How tightly operators bind, where `sqlparser`'s scale has another order than Spark's. On that scale `+` is 30,
/// `&` is 23, comparisons are 20 and `LIKE` is 19.
const SHIFT_PRECEDENCE: u8 = 25;
const BETWEEN_PRECEDENCE: u8 = 19;

thread_local! {
    /// How many more operands the parser may try. It backtracks, so a mistake deep in nested calls could take hours.
    static ATTEMPTS: Cell<usize> = const { Cell::new(usize::MAX) };
}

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
        supports_string_literal_concatenation,
        supports_struct_literal,
        supports_values_as_table_factor,
        supports_window_clause_named_window_reference,
        supports_window_function_null_treatment_arg,
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        match parser.peek_token_ref().token {
            Token::StringConcat => Some(Ok(self.prec_value(Precedence::PlusMinus))),
            Token::ShiftLeft | Token::ShiftRight => Some(Ok(SHIFT_PRECEDENCE)),
            _ => None,
        }
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        match precedence {
            Precedence::Between => BETWEEN_PRECEDENCE,
            other => SparkSqlDialect.prec_value(other),
        }
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        if ATTEMPTS.replace(ATTEMPTS.get().saturating_sub(1)) == 0 {
            return Some(Err(ParserError::RecursionLimitExceeded));
        }
        // The parser would take `~a * b` for `~(a * b)`, and `NOT EXISTS (…) IS NULL` for `(NOT EXISTS (…)) IS NULL`.
        let (op, precedence) = if parser.consume_token(&Token::Tilde) {
            (UnaryOperator::BitwiseNot, Precedence::MulDivModOp)
        } else if parser.parse_keywords(&[Keyword::NOT, Keyword::EXISTS]) {
            parser.prev_token();
            (UnaryOperator::Not, Precedence::UnaryNot)
        } else {
            return None;
        };
        Some(parser.parse_subexpr(self.prec_value(precedence)).map(|expr| Expr::UnaryOp { op, expr: Box::new(expr) }))
    }

    /// `sqlparser` ignores precedence for the right operand of `DIV` and `IS [NOT] DISTINCT FROM`.
    fn parse_infix(&self, parser: &mut Parser, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
        use Keyword::{DISTINCT, DIV, FROM, IS, NOT};
        let build: fn(Box<Expr>, Box<Expr>) -> Expr = if parser.parse_keyword(DIV) {
            |left, right| Expr::BinaryOp { left, op: BinaryOperator::MyIntegerDivide, right }
        } else if parser.parse_keywords(&[IS, DISTINCT, FROM]) {
            Expr::IsDistinctFrom
        } else if parser.parse_keywords(&[IS, NOT, DISTINCT, FROM]) {
            Expr::IsNotDistinctFrom
        } else {
            return None;
        };
        // Copying `left` takes stack in proportion to its depth.
        if is_too_deep(left) {
            return Some(Err(ParserError::RecursionLimitExceeded));
        }
        Some(parser.parse_subexpr(precedence).map(|right| build(Box::new(left.clone()), Box::new(right))))
    }
}

pub fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    ATTEMPTS.set(20_000 + 50 * tokens.len());
    Parser::new(&Weir).with_recursion_limit(MAX_BRACKETS).with_tokens_with_locations(tokens)
}

/// A parser of SQL that weir itself has written.
pub fn parser_of(sql: &str) -> Parser<'static> {
    parser(super::tokens::tokenize(sql).unwrap_or_default())
}
