//! Expands the SQL templates of the function list into expressions.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::common::ScalarValue;
use datafusion::execution::SessionStateDefaults;
use datafusion::logical_expr::{Expr, ScalarUDF, lit};
use datafusion::sql::sqlparser::ast::{self, FunctionArguments, UnaryOperator, Value};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::Builder;
use super::operator::number;
use crate::sql::tokens::tokenize;
use crate::sql::{arrow_type, dialect, window};
use crate::{Error, Result};

type Library = LazyLock<HashMap<String, Arc<ScalarUDF>>>;

pub(super) static DATAFUSION: Library = LazyLock::new(|| by_name(SessionStateDefaults::default_scalar_functions()));
pub(super) static SPARK: Library = LazyLock::new(|| by_name(datafusion_spark::all_default_scalar_functions()));

fn by_name(functions: Vec<Arc<ScalarUDF>>) -> HashMap<String, Arc<ScalarUDF>> {
    functions.into_iter().map(|function| (function.name().to_owned(), function)).collect()
}

fn call_in(library: &Library, name: &str, arguments: Vec<Expr>) -> Result<Expr> {
    Ok(library.get(name).ok_or_else(|| faulty(name))?.call(arguments))
}

pub fn faulty(part: impl std::fmt::Display) -> Error {
    Error::internal(format!("`{part}` in the function list means nothing"))
}

impl Builder<'_> {
    /// The meaning of `template`, with `named` as `a`, `b`, … and the other arguments as `rest`.
    pub fn expand(&self, template: &str, named: &[Expr], rest: &[Expr]) -> Result<Expr> {
        let mut tokens = tokenize(template).map_err(faulty)?;
        for token in &mut tokens {
            // In lower case, a word such as `substr` is a function's name, with no grammar of its own.
            if let Token::Word(word) = &mut token.token
                && word.value.starts_with(char::is_lowercase)
                && !matches!(word.keyword, Keyword::TRUE | Keyword::FALSE)
            {
                word.keyword = Keyword::NoKeyword;
            }
        }
        let parsed = dialect::parser(tokens).parse_expr()?;
        self.sharing(&[named, rest].concat(), |arguments| {
            let (named, rest) = arguments.split_at(named.len());
            self.build(&parsed, named, rest)
        })
    }

    fn build(&self, node: &ast::Expr, named: &[Expr], rest: &[Expr]) -> Result<Expr> {
        let build = |node: &ast::Expr| self.build(node, named, rest);
        Ok(match node {
            ast::Expr::Identifier(name) => {
                let position = usize::from(name.value.as_bytes()[0].wrapping_sub(b'a'));
                named.get(position).ok_or_else(|| faulty(name))?.clone()
            }
            ast::Expr::Value(value) => match &value.value {
                Value::Number(text, _) => number(text)?,
                Value::SingleQuotedString(text) => lit(text),
                Value::Boolean(truth) => lit(*truth),
                _ => lit(ScalarValue::Null),
            },
            ast::Expr::Interval(_) => lit(ScalarValue::new_interval_mdn(0, 1, 0)),
            ast::Expr::Nested(inner) => build(inner)?,
            ast::Expr::IsNull(inner) => build(inner)?.is_null(),
            ast::Expr::IsNotNull(inner) => build(inner)?.is_not_null(),
            ast::Expr::UnaryOp { op: UnaryOperator::Minus, expr } => self.negate(build(expr)?)?,
            ast::Expr::BinaryOp { left, op, right } => self.binary(op, build(left)?, build(right)?)?,
            ast::Expr::Cast { expr, data_type, .. } => {
                self.written_cast(build(expr)?, &arrow_type(data_type, self.zone)?)?
            }
            ast::Expr::Case { conditions, else_result: Some(otherwise), .. } => {
                let branch = |when: &ast::CaseWhen| Ok((build(&when.condition)?, build(&when.result)?));
                self.case(conditions.iter().map(branch).collect::<Result<_>>()?, build(otherwise)?)?
            }
            ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. }) => {
                let name = name.to_string();
                let nodes = window::arguments(&list.args);
                if name == "try" {
                    return self.lenient().build(nodes[0], named, rest);
                }
                let mut arguments = Vec::new();
                for node in nodes {
                    match node {
                        ast::Expr::Identifier(name) if name.value == "rest" => arguments.extend_from_slice(rest),
                        _ => arguments.push(build(node)?),
                    }
                }
                match name.split_once('.') {
                    None => self.call(&name, arguments)?,
                    Some(("df", name)) => call_in(&DATAFUSION, name, arguments)?,
                    Some(("spark", name)) => call_in(&SPARK, name, arguments)?,
                    Some(("kernel", name)) => self.kernel(name, arguments)?,
                    Some(("rule", name)) => self.rule(name, &arguments)?,
                    Some((prefix, name)) => self.over_rows(prefix, name, arguments)?,
                }
            }
            other => return Err(faulty(other)),
        })
    }
}
