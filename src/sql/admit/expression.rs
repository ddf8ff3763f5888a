//! The list of expressions, operators, literals and clauses of calls.

use datafusion::sql::sqlparser::ast::*;

use super::{plain_arguments, refuse, refuse_any, refuse_with, sort_keys, window};
use crate::sql::function::{Family, family};
use crate::sql::generator::is_generator;
use crate::sql::nesting::MAX_DEPTH;
use crate::{Error, Result};

/// The functions that take `IGNORE NULLS` and `RESPECT NULLS`.
const WITH_NULL_TREATMENT: [&str; 8] =
    ["lag", "lead", "first", "last", "first_value", "last_value", "nth_value", "any_value"];

/// The most arguments of a call. Some functions take time or stack in proportion to more than their number.
const MAX_ARGUMENTS: usize = 2000;

/// Checks `expr` itself. Its operands are checked as the walk comes to them.
pub fn check(expr: &Expr) -> Result<()> {
    match expr {
        Expr::Identifier(_)
        | Expr::CompoundIdentifier(_)
        | Expr::IsFalse(_)
        | Expr::IsNotFalse(_)
        | Expr::IsTrue(_)
        | Expr::IsNotTrue(_)
        | Expr::IsNull(_)
        | Expr::IsNotNull(_)
        | Expr::IsUnknown(_)
        | Expr::IsNotUnknown(_)
        | Expr::IsDistinctFrom(..)
        | Expr::IsNotDistinctFrom(..)
        | Expr::InList { .. }
        | Expr::InSubquery { .. }
        | Expr::Between { .. }
        | Expr::RLike { .. }
        | Expr::Extract { .. }
        | Expr::Position { .. }
        | Expr::Substring { .. }
        | Expr::Trim { .. }
        | Expr::Overlay { .. }
        | Expr::Nested(_)
        | Expr::Case { .. }
        | Expr::Exists { .. }
        | Expr::Subquery(_)
        | Expr::GroupingSets(_)
        | Expr::Cube(_)
        | Expr::Rollup(_)
        | Expr::Tuple(_)
        | Expr::Named { .. }
        | Expr::Array(_) => Ok(()),
        Expr::Value(literal) => value(&literal.value),
        Expr::BinaryOp { op, .. } => binary_operator(op),
        Expr::UnaryOp { op, .. } => unary_operator(op),
        Expr::Function(function) => call(function),
        Expr::CompoundFieldAccess { root: _, access_chain } => access_chain.iter().try_for_each(access),
        Expr::ILike { any: true, .. } => refuse_with("ILIKE ANY", "write OR"),
        Expr::Like { escape_char, .. } | Expr::ILike { escape_char, .. } => {
            match escape_char.as_ref().and_then(|escape| escape.value.clone().into_string()).as_deref() {
                None | Some("\\") => Ok(()),
                Some(_) => refuse_with("ESCAPE but the backslash", "write \\% and \\_ in the pattern"),
            }
        }
        Expr::Cast { kind, expr: _, data_type: _, array, format } => match kind {
            CastKind::Cast | CastKind::TryCast | CastKind::DoubleColon => {
                refuse_any(&[(*array, "ARRAY after a cast's type"), (format.is_some(), "FORMAT in a cast")])
            }
            CastKind::SafeCast => refuse_with("SAFE_CAST", "write try_cast"),
        },
        Expr::TypedString(TypedString { data_type: _, value: literal, uses_odbc_syntax }) => {
            refuse_any(&[(*uses_odbc_syntax, "literals in braces")])?;
            value(&literal.value)
        }
        Expr::Struct { values: _, fields } => refuse_any(&[(!fields.is_empty(), "STRUCT<…>(…)")]),
        Expr::Interval(interval) => match interval.value.as_ref() {
            Expr::Value(_) | Expr::UnaryOp { .. } => Ok(()),
            _ => refuse_with("INTERVAL of an expression", "write INTERVAL 1 DAY * n"),
        },
        Expr::Lambda(LambdaFunction { params, body: _, syntax }) => match syntax {
            LambdaSyntax::Arrow => {
                refuse_any(&[(params.iter().any(|it| it.data_type.is_some()), "types for a lambda's parameters")])
            }
            LambdaSyntax::LambdaKeyword => refuse_with("LAMBDA", "write x -> …"),
        },
        Expr::SimilarTo { .. } => refuse_with("SIMILAR TO", "write LIKE, or RLIKE '^(…)$'"),
        Expr::AnyOp { .. } => refuse_with("ANY or SOME after a comparison", "write IN, EXISTS or array_contains"),
        Expr::AllOp { .. } => refuse_with("ALL after a comparison", "write NOT IN or NOT EXISTS"),
        Expr::AtTimeZone { .. } => {
            refuse_with("AT TIME ZONE", "write from_utc_timestamp(time, zone), or SET TIME ZONE")
        }
        Expr::Collate { .. } => refuse_with("COLLATE", "write lower(…) on both sides"),
        Expr::JsonAccess { .. } => refuse_with("path after a colon", "write get_json_object"),
        Expr::InUnnest { .. } => refuse_with("UNNEST", "write array_contains"),
        Expr::MemberOf(_) => refuse_with("MEMBER OF", "write array_contains"),
        Expr::Convert { .. } => refuse_with("CONVERT", "write CAST"),
        Expr::Ceil { .. } | Expr::Floor { .. } => refuse_with("rounding TO a unit", "write date_trunc"),
        Expr::Dictionary(_) | Expr::Map(_) => refuse_with("literals in braces", "write map(…) or named_struct(…)"),
        Expr::IsNormalized { .. } => refuse("NORMALIZED"),
        Expr::Prefixed { .. } => refuse("character set before a string"),
        Expr::MatchAgainst { .. } => refuse("MATCH … AGAINST"),
        Expr::Wildcard(_) | Expr::QualifiedWildcard(..) => refuse("`*` inside an expression"),
        Expr::OuterJoin(_) => refuse_with("`(+)`", "write LEFT JOIN"),
        Expr::Prior(_) => refuse("PRIOR"),
    }
}

fn access(access: &AccessExpr) -> Result<()> {
    match access {
        AccessExpr::Dot(Expr::Identifier(_)) | AccessExpr::Subscript(Subscript::Index { .. }) => Ok(()),
        AccessExpr::Dot(other) => Err(Error::new(format!("a field's name must follow the dot, and not `{other}`"))),
        AccessExpr::Subscript(Subscript::Slice { .. }) => {
            Err(Error::new("a subscript takes no range").with_help("use slice()"))
        }
    }
}

fn value(value: &Value) -> Result<()> {
    match value {
        Value::Number(..)
        | Value::SingleQuotedString(_)
        | Value::DoubleQuotedString(_)
        | Value::HexStringLiteral(_)
        | Value::Boolean(_)
        | Value::Null => Ok(()),
        Value::Placeholder(name) => {
            Err(Error::new(format!("the parameter `{name}` has no value")).with_help("write ${name}, and pass --set"))
        }
        Value::DollarQuotedString(_)
        | Value::TripleSingleQuotedString(_)
        | Value::TripleDoubleQuotedString(_)
        | Value::EscapedStringLiteral(_)
        | Value::UnicodeStringLiteral(_)
        | Value::SingleQuotedByteStringLiteral(_)
        | Value::DoubleQuotedByteStringLiteral(_)
        | Value::TripleSingleQuotedByteStringLiteral(_)
        | Value::TripleDoubleQuotedByteStringLiteral(_)
        | Value::SingleQuotedRawStringLiteral(_)
        | Value::DoubleQuotedRawStringLiteral(_)
        | Value::TripleSingleQuotedRawStringLiteral(_)
        | Value::TripleDoubleQuotedRawStringLiteral(_)
        | Value::NationalStringLiteral(_)
        | Value::QuoteDelimitedStringLiteral(_)
        | Value::NationalQuoteDelimitedStringLiteral(_) => {
            refuse_with("such form of string", "write '…', r'…' or X'…'")
        }
    }
}

fn binary_operator(operator: &BinaryOperator) -> Result<()> {
    use BinaryOperator::*;
    let syntax = || format!("operator `{operator}`");
    match operator {
        Plus | Minus | Multiply | Divide | Modulo | MyIntegerDivide | StringConcat | Gt | Lt | GtEq | LtEq
        | Spaceship | Eq | NotEq | And | Or | BitwiseOr | BitwiseAnd | BitwiseXor | PGBitwiseShiftLeft
        | PGBitwiseShiftRight => Ok(()),
        PGRegexMatch | PGRegexIMatch | PGRegexNotMatch | PGRegexNotIMatch | Match | Regexp => {
            refuse_with(&syntax(), "write RLIKE")
        }
        PGLikeMatch | PGILikeMatch | PGNotLikeMatch | PGNotILikeMatch | PGStartsWith => {
            refuse_with(&syntax(), "write LIKE")
        }
        Arrow | LongArrow | HashArrow | HashLongArrow => refuse_with(&syntax(), "write get_json_object"),
        DuckIntegerDivide => refuse_with(&syntax(), "write DIV"),
        Xor => refuse_with(&syntax(), "write <>"),
        Custom(_)
        | PGCustomBinaryOperator(_)
        | PGBitwiseXor
        | PGExp
        | PGOverlap
        | AtAt
        | AtArrow
        | ArrowAt
        | HashMinus
        | AtQuestion
        | Question
        | QuestionAnd
        | QuestionPipe
        | Overlaps
        | DoubleHash
        | LtDashGt
        | AndLt
        | AndGt
        | LtLtPipe
        | PipeGtGt
        | AndLtPipe
        | PipeAndGt
        | LtCaret
        | GtCaret
        | QuestionHash
        | QuestionDash
        | QuestionDashPipe
        | QuestionDoublePipe
        | At
        | TildeEq
        | Assignment => refuse(&syntax()),
    }
}

fn unary_operator(operator: &UnaryOperator) -> Result<()> {
    use UnaryOperator::*;
    match operator {
        Plus | Minus | Not | BangNot | BitwiseNot => Ok(()),
        AtDashAt | DoubleAt | Hash | PGAbs | PGCubeRoot | PGPostfixFactorial | PGPrefixFactorial | PGSquareRoot
        | QuestionDash | QuestionPipe => refuse(&format!("operator `{operator}`")),
    }
}

fn call(function: &Function) -> Result<()> {
    let Function { name: written, uses_odbc_syntax, parameters, args, filter, null_treatment, over, within_group } =
        function;
    let name = written.to_string().to_lowercase();
    let takes_no = |clause: &str| Err(Error::bad_call(&name, format!("takes no {clause}")));
    refuse_any(&[
        (*uses_odbc_syntax, "calls in braces"),
        (*parameters != FunctionArguments::None, "second list of arguments"),
    ])?;
    match over {
        None | Some(WindowType::NamedWindow(_)) => {}
        Some(WindowType::WindowSpec(spec)) => window(spec)?,
    }
    sort_keys(within_group)?;
    let mut treats_nulls = null_treatment.is_some();
    let mut has_aggregate_clause = over.is_some() || filter.is_some() || !within_group.is_empty();
    match args {
        FunctionArguments::None | FunctionArguments::Subquery(_) => {}
        FunctionArguments::List(FunctionArgumentList { duplicate_treatment, args, clauses }) => {
            has_aggregate_clause |= duplicate_treatment.is_some();
            let is_aggregate = family(&name) == Some(Family::Aggregate);
            let max_arguments = if is_aggregate { MAX_DEPTH } else { MAX_ARGUMENTS };
            if args.len() > max_arguments && !["array", "map"].contains(&name.as_str()) {
                return Err(Error::bad_call(&name, format!("takes at most {max_arguments} arguments")));
            }
            if is_generator(written) {
                plain_arguments(args)?;
            }
            for clause in clauses {
                match clause {
                    FunctionArgumentClause::IgnoreOrRespectNulls(_) => treats_nulls = true,
                    FunctionArgumentClause::OrderBy(keys) => {
                        has_aggregate_clause = true;
                        sort_keys(keys)?;
                    }
                    FunctionArgumentClause::Limit(_) => return takes_no("LIMIT"),
                    FunctionArgumentClause::OnOverflow(_) => return takes_no("ON OVERFLOW"),
                    FunctionArgumentClause::Having(_) => return takes_no("HAVING"),
                    FunctionArgumentClause::Separator(_) => return takes_no("SEPARATOR"),
                    FunctionArgumentClause::JsonNullClause(_) => return takes_no("ON NULL"),
                    FunctionArgumentClause::JsonReturningClause(_) => return takes_no("RETURNING"),
                }
            }
        }
    }
    // A name that is on no list is refused later, with the nearest that is.
    let is_listed = || crate::sql::function_names().contains(&name.as_str());
    if treats_nulls && is_listed() && !WITH_NULL_TREATMENT.contains(&name.as_str()) {
        return takes_no("IGNORE NULLS or RESPECT NULLS");
    }
    if has_aggregate_clause && family(&name) != Some(Family::Aggregate) && is_listed() {
        return Err(Error::bad_call(&name, "is no aggregate, so it takes no OVER, FILTER, DISTINCT or ORDER BY"));
    }
    Ok(())
}
