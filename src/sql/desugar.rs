//! Spark's special forms of expression, as plain calls that [`Typed`](super::typed) resolves.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::*;

use super::function::{family, function_names};
use super::generator::GENERATORS;
use super::typed::{LISTED, Mark, mark, unmark_number};
use super::window::arguments;
use crate::{Error, Result};

/// Functions that take a lambda, and DataFusion's names for them.
pub const WITH_LAMBDA: [(&str, &str); 4] = [
    ("transform", "array_transform"),
    ("filter", "array_filter"),
    ("exists", "array_any_match"),
    ("forall", "array_any_match"),
];

/// Functions whose first argument may be a bare unit of time.
const WITH_UNIT: [&str; 6] = ["date_add", "dateadd", "timestampadd", "date_diff", "datediff", "timestampdiff"];

pub fn call(name: &str, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    let args = arguments.into_iter().map(|argument| FunctionArg::Unnamed(argument.into())).collect();
    Expr::Function(Function {
        name: vec![Ident::new(name)].into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: vec![] }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: vec![],
    })
}

pub fn string(text: impl ToString) -> Expr {
    Expr::value(Value::SingleQuotedString(text.to_string()))
}

pub fn integer(value: i32) -> Expr {
    Expr::value(Value::Number(value.to_string(), false))
}

pub fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

pub fn not_if(negated: bool, expr: Expr) -> Expr {
    if negated { Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(expr) } } else { expr }
}

/// `conditions` with `OR` between them, in a tree that stays shallow however many they are.
fn any_of(conditions: Vec<Expr>) -> Option<Expr> {
    super::nesting::balanced(conditions, |left, right| binary(left, BinaryOperator::Or, right))
}

/// The plain form of `expr`, before its operands are visited.
pub fn plain(expr: Expr) -> Result<Expr> {
    use BinaryOperator::{Minus, Spaceship};
    Ok(match expr {
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match *expr {
            Expr::Value(ValueWithSpan { value: Value::Number(digits, long), .. }) => {
                Expr::value(Value::Number(format!("-{digits}"), long))
            }
            other => call("negative", [other]),
        },
        Expr::UnaryOp { op: UnaryOperator::Plus, expr } => call("positive", [*expr]),
        Expr::UnaryOp { op: UnaryOperator::BitwiseNot, expr } => binary(integer(-1), Minus, *expr),
        Expr::UnaryOp { op: UnaryOperator::Not | UnaryOperator::BangNot, expr } => {
            not_if(true, call("boolean", [*expr]))
        }
        Expr::IsDistinctFrom(left, right) => not_if(true, binary(*left, Spaceship, *right)),
        Expr::IsNotDistinctFrom(left, right) => binary(*left, Spaceship, *right),
        Expr::RLike { negated, expr, pattern, .. } => not_if(negated, call("rlike", [*expr, *pattern])),
        Expr::Substring { expr, substring_from, substring_for, .. } => {
            call("substring", [Some(expr), substring_from, substring_for].into_iter().flatten().map(|it| *it))
        }
        Expr::Trim { expr, trim_characters: Some(text), .. } => call("trim", [*expr].into_iter().chain(text)),
        Expr::Trim { expr, trim_where, trim_what, .. } => {
            let name = match trim_where {
                Some(TrimWhereField::Leading) => "ltrim",
                Some(TrimWhereField::Trailing) => "rtrim",
                _ => "trim",
            };
            call(name, [trim_what, Some(expr)].into_iter().flatten().map(|it| *it))
        }
        Expr::Position { expr, r#in } => call("position", [*expr, *r#in]),
        Expr::Overlay { expr, overlay_what, overlay_from, overlay_for } => {
            call("overlay", [expr, overlay_what, overlay_from].into_iter().chain(overlay_for).map(|it| *it))
        }
        Expr::Extract { field, expr, .. } => call("extract", [string(field), *expr]),
        Expr::TypedString(TypedString { data_type, value, .. }) => Expr::Cast {
            kind: CastKind::Cast,
            expr: Box::new(Expr::Value(value)),
            data_type,
            array: false,
            format: None,
        },
        Expr::CompoundFieldAccess { root, mut access_chain } => {
            names_as_fields(&mut access_chain);
            Expr::CompoundFieldAccess { root, access_chain }
        }
        Expr::Like { negated, any: true, expr, pattern, escape_char } => {
            let like = |pattern| Expr::Like {
                negated,
                any: false,
                expr: expr.clone(),
                pattern: Box::new(pattern),
                escape_char: escape_char.clone(),
            };
            let patterns = if let Expr::Tuple(patterns) = *pattern { patterns } else { vec![*pattern] };
            Expr::Nested(Box::new(any_of(patterns.into_iter().map(like).collect()).unwrap_or(string(""))))
        }
        Expr::Lambda(mut lambda) => {
            let parameters: Vec<_> = lambda.params.iter().map(|it| it.name.value.to_lowercase()).collect();
            let _ = visit_expressions_mut(&mut lambda.body, |expr| {
                fields_of_parameter(expr, &parameters);
                ControlFlow::<()>::Continue(())
            });
            Expr::Lambda(lambda)
        }
        Expr::Array(array) => call("array", array.elem),
        Expr::Tuple(values) | Expr::Struct { values, .. } => structure(values),
        Expr::Function(function) => plain_call(function)?,
        other => other,
    })
}

/// Makes `x.name` a field of a lambda's parameter, where the planner would take `x` for a table.
fn fields_of_parameter(expr: &mut Expr, parameters: &[String]) {
    let is_parameter = |name: &Ident| parameters.contains(&name.value.to_lowercase());
    match expr {
        Expr::CompoundIdentifier(parts) if is_parameter(&parts[0]) => {
            let access_chain = parts[1..].iter().map(|name| AccessExpr::Dot(string(&name.value))).collect();
            *expr = Expr::CompoundFieldAccess { root: Box::new(Expr::Identifier(parts[0].clone())), access_chain };
        }
        Expr::CompoundFieldAccess { root, access_chain } if matches!(&**root, Expr::Identifier(it) if is_parameter(it)) =>
        {
            names_as_fields(access_chain);
        }
        _ => {}
    }
}

fn names_as_fields(accesses: &mut [AccessExpr]) {
    for access in accesses {
        if let AccessExpr::Dot(Expr::Identifier(name)) = access {
            *access = AccessExpr::Dot(string(&name.value));
        }
    }
}

fn structure(values: Vec<Expr>) -> Expr {
    let named = values.into_iter().enumerate().flat_map(|(index, value)| match value {
        Expr::Named { expr, name } => [string(name.value), *expr],
        Expr::Identifier(ref name) => [string(&name.value), value],
        Expr::CompoundIdentifier(ref parts) => [string(&parts[parts.len() - 1].value), value],
        _ => [string(format!("col{}", index + 1)), value],
    });
    call("named_struct", named)
}

fn plain_call(mut function: Function) -> Result<Expr> {
    let name = function.name.to_string().to_lowercase();
    if let FunctionArguments::Subquery(_) = function.args {
        return Err(Error::bad_call(&name, "takes a subquery only in parentheses of its own"));
    }
    let FunctionArguments::List(list) = &mut function.args else { return Ok(call(&name, [])) };
    if let ("count", [star @ FunctionArg::Unnamed(FunctionArgExpr::Wildcard)]) = (name.as_str(), &mut list.args[..])
        && list.duplicate_treatment.is_none()
    {
        *star = FunctionArg::Unnamed(integer(1).into());
    }
    let mut values: Vec<Expr> = arguments(&list.args).into_iter().cloned().collect();
    if values.len() < list.args.len() {
        return Err(Error::bad_call(&name, "takes neither `*` nor named arguments"));
    }
    list.clauses.retain(|clause| match clause {
        FunctionArgumentClause::IgnoreOrRespectNulls(treatment) => {
            function.null_treatment.replace(*treatment).is_some()
        }
        _ => true,
    });
    match (name.as_str(), &mut values[..], &function.within_group[..]) {
        ("struct", ..) => return Ok(structure(values)),
        ("forall", [_, Expr::Lambda(lambda)], _) => {
            *lambda.body = not_if(true, Expr::Nested(lambda.body.clone()));
            return Ok(not_if(true, call("exists", values)));
        }
        (name, [unit @ Expr::Identifier(_), _, _], _) if WITH_UNIT.contains(&name) => *unit = string(&unit),
        ("percentile_cont" | "percentile_disc" | "mode", _, [order]) if order.options.asc != Some(false) => {
            values.insert(0, function.within_group.remove(0).expr);
        }
        ("listagg" | "string_agg", _, [_, ..]) => {
            list.clauses.push(FunctionArgumentClause::OrderBy(std::mem::take(&mut function.within_group)))
        }
        (_, _, [_, ..]) => {
            return Err(Error::bad_call(&name, "cannot take this WITHIN GROUP"));
        }
        _ => {}
    }
    list.args = values.into_iter().map(|value| FunctionArg::Unnamed(value.into())).collect();
    Ok(Expr::Function(function))
}

/// `expr`, whose operands have been visited, wrapped so that it is resolved with their types.
pub fn marked(mut expr: Expr) -> Result<Expr> {
    Ok(match &mut expr {
        Expr::Value(ValueWithSpan { value: Value::Number(digits, long), .. }) => {
            mark(string(format!("{digits}{}", if *long { "L" } else { "" })), Mark::Number)
        }
        Expr::Value(ValueWithSpan { value: Value::DoubleQuotedString(_), .. }) => mark(expr, Mark::DoubleQuoted),
        Expr::Interval(Interval { value: operand, .. }) => {
            if let Expr::BinaryOp { left, op: BinaryOperator::Custom(_), .. } = operand.as_ref() {
                *operand = left.clone();
            }
            expr
        }
        Expr::Function(function) => {
            let name = function.name.to_string().to_lowercase();
            if let Some((_, theirs)) = WITH_LAMBDA.iter().find(|(own, _)| *own == name) {
                function.name = vec![Ident::new(*theirs)].into();
                return Ok(expr);
            }
            let refuse = |cause: &str| Err(Error::bad_call(&name, cause));
            match family(&name) {
                None if GENERATORS.contains(&name.as_str()) => {
                    return refuse("makes rows, so it must be a whole item of the select list, or follow LATERAL VIEW");
                }
                None if name == "to_char" => {
                    return refuse("is not in weir: write date_format(time, 'yyyy-MM-dd HH:mm')");
                }
                None => {
                    return Err(Error::unknown("function", &name, function_names().chain(WITH_LAMBDA.map(|it| it.0))));
                }
                Some(_) => {}
            }
            if let Some(WindowType::WindowSpec(window)) = &mut function.over {
                unmark_frame(window);
            }
            function.name = vec![Ident::new(format!("{LISTED}{name}"))].into();
            mark(expr, Mark::Expression)
        }
        Expr::Between { .. }
        | Expr::Cast { .. }
        | Expr::Case { .. }
        | Expr::InList { .. }
        | Expr::Like { .. }
        | Expr::ILike { .. } => mark(expr, Mark::Expression),
        _ => expr,
    })
}

fn unmark_frame(window: &mut WindowSpec) {
    let bounds = window
        .window_frame
        .iter_mut()
        .flat_map(|frame| std::iter::once(&mut frame.start_bound).chain(&mut frame.end_bound));
    for bound in bounds {
        if let WindowFrameBound::Preceding(Some(offset)) | WindowFrameBound::Following(Some(offset)) = bound {
            unmark_number(offset);
        }
    }
}
