//! Spark's grammar, with the mends that `sqlparser`'s own Spark dialect needs.

use std::any::TypeId;
use std::cell::Cell;

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr};
use datafusion::sql::sqlparser::dialect::{Dialect, Precedence, SparkSqlDialect};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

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
        supports_window_function_null_treatment_arg,
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        (parser.peek_token_ref().token == Token::StringConcat).then(|| Ok(self.prec_value(Precedence::PlusMinus)))
    }

    fn parse_prefix(&self, _: &mut Parser) -> Option<Result<Expr, ParserError>> {
        let left = ATTEMPTS.replace(ATTEMPTS.get().saturating_sub(1));
        (left == 0).then_some(Err(ParserError::RecursionLimitExceeded))
    }

    /// The parser's own forms of these take all that follows for their right side.
    fn parse_infix(&self, parser: &mut Parser, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
        use Keyword::{DISTINCT, DIV, FROM, IS, NOT};
        let build: fn(Box<Expr>, Box<Expr>) -> Expr = match () {
            () if parser.parse_keyword(DIV) => {
                |left, right| Expr::BinaryOp { left, op: BinaryOperator::MyIntegerDivide, right }
            }
            () if parser.parse_keywords(&[IS, DISTINCT, FROM]) => Expr::IsDistinctFrom,
            () if parser.parse_keywords(&[IS, NOT, DISTINCT, FROM]) => Expr::IsNotDistinctFrom,
            () => return None,
        };
        Some(parser.parse_subexpr(precedence).map(|right| build(Box::new(left.clone()), Box::new(right))))
    }
}

pub fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    ATTEMPTS.set(20_000 + 50 * tokens.len());
    Parser::new(&Weir).with_recursion_limit(200).with_tokens_with_locations(tokens)
}

/// A parser of SQL that weir itself has written.
pub fn parser_of(sql: &str) -> Parser<'static> {
    parser(super::tokens::tokenize(sql).unwrap_or_default())
}
