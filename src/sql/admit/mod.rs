//! Admits syntax by list, as functions are.
//!
//! The parser knows the syntax of many databases, and DataFusion would give much of it some meaning. Only what has been
//! checked against Spark gets past here. No match below has a catch-all, so what a newer parser adds must be decided on.

mod expression;

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::*;

use crate::{Error, Result};

/// Fails if `tree` has syntax that is not on the list.
pub fn admit(tree: &impl Visit) -> Result<()> {
    tree.visit(&mut List).break_value().map_or(Ok(()), Err)
}

/// The refusal of `syntax`. It points at the first word of that which is in capitals.
fn lacks(syntax: &str) -> Error {
    let error = Error::new(format!("weir has no {syntax}"));
    match syntax
        .split([' ', '(', '`'])
        .find(|word| word.len() > 1 && word.chars().all(|it| it.is_ascii_uppercase() || it == '_'))
    {
        Some(word) => error.at_word(word),
        None => error,
    }
}

fn refuse(syntax: &str) -> Result<()> {
    Err(lacks(syntax))
}

fn refuse_with(syntax: &str, help: &str) -> Result<()> {
    Err(lacks(syntax).with_help(help))
}

/// Refuses the first of `clauses` that is present.
fn refuse_any(clauses: &[(bool, &str)]) -> Result<()> {
    clauses.iter().find(|(is_present, _)| *is_present).map_or(Ok(()), |(_, syntax)| refuse(syntax))
}

struct List;

fn flow(checked: Result<()>) -> ControlFlow<Error> {
    checked.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl Visitor for List {
    type Break = Error;

    fn pre_visit_query(&mut self, tree: &Query) -> ControlFlow<Error> {
        flow(query(tree))
    }

    fn pre_visit_select(&mut self, tree: &Select) -> ControlFlow<Error> {
        flow(select(tree))
    }

    fn pre_visit_table_factor(&mut self, tree: &TableFactor) -> ControlFlow<Error> {
        flow(relation(tree))
    }

    fn pre_visit_expr(&mut self, tree: &Expr) -> ControlFlow<Error> {
        flow(expression::check(tree))
    }
}

fn query(query: &Query) -> Result<()> {
    let Query { with, body, order_by, limit_clause, fetch, locks, for_clause, settings, format_clause, pipe_operators } =
        query;
    if fetch.is_some() {
        return refuse_with("FETCH", "write LIMIT");
    }
    refuse_any(&[
        (!locks.is_empty(), "FOR UPDATE or FOR SHARE"),
        (for_clause.is_some(), "FOR XML, FOR JSON or FOR BROWSE"),
        (settings.is_some(), "SETTINGS"),
        (format_clause.is_some(), "FORMAT after a query"),
        (!pipe_operators.is_empty(), "pipe operator `|>`"),
    ])?;
    for Cte { alias, query: _, from, materialized, closing_paren_token: _ } in
        with.iter().flat_map(|with| &with.cte_tables)
    {
        refuse_any(&[
            (from.is_some(), "FROM right after a common table"),
            (materialized.is_some(), "MATERIALIZED in WITH"),
        ])?;
        table_alias(Some(alias))?;
    }
    match order_by {
        None => {}
        Some(OrderBy { interpolate: Some(_), .. }) => refuse("INTERPOLATE")?,
        Some(OrderBy { kind: OrderByKind::All(_), .. }) => refuse("ORDER BY ALL")?,
        Some(OrderBy { kind: OrderByKind::Expressions(keys), interpolate: None }) => sort_keys(keys)?,
    }
    match limit_clause {
        None => {}
        Some(LimitClause::LimitOffset { limit: _, offset: _, limit_by }) => {
            refuse_any(&[(!limit_by.is_empty(), "LIMIT … BY")])?
        }
        Some(LimitClause::OffsetCommaLimit { .. }) => {
            refuse_with("LIMIT with two numbers", "write LIMIT count OFFSET skipped")?
        }
    }
    query_body(body)
}

fn sort_keys(keys: &[OrderByExpr]) -> Result<()> {
    for OrderByExpr { expr: _, options: OrderByOptions { asc: _, nulls_first: _ }, with_fill } in keys {
        refuse_any(&[(with_fill.is_some(), "WITH FILL")])?;
    }
    Ok(())
}

fn query_body(body: &SetExpr) -> Result<()> {
    match body {
        SetExpr::Select(_) | SetExpr::Query(_) => Ok(()),
        SetExpr::Values(Values { explicit_row, value_keyword, rows: _ }) => {
            refuse_any(&[(*explicit_row, "ROW in VALUES"), (*value_keyword, "VALUE in place of VALUES")])
        }
        SetExpr::SetOperation { left, op, set_quantifier, right } => {
            match (op, set_quantifier) {
                (
                    SetOperator::Union | SetOperator::Except | SetOperator::Minus | SetOperator::Intersect,
                    SetQuantifier::Distinct | SetQuantifier::None,
                )
                | (SetOperator::Union, SetQuantifier::All) => {}
                (SetOperator::Except | SetOperator::Minus | SetOperator::Intersect, SetQuantifier::All) => {
                    refuse_with(&format!("{op} ALL"), "number equal rows with row_number(), and leave ALL out")?
                }
                (_, SetQuantifier::ByName | SetQuantifier::AllByName | SetQuantifier::DistinctByName) => {
                    refuse_with(&format!("{op} BY NAME"), "list the columns in the same order")?
                }
            }
            query_body(left)?;
            query_body(right)
        }
        SetExpr::Table(_) => refuse_with("TABLE as a query", "write SELECT * FROM"),
        SetExpr::Insert(_) => refuse("INSERT inside a query"),
        SetExpr::Update(_) => refuse("UPDATE"),
        SetExpr::Delete(_) => refuse("DELETE"),
        SetExpr::Merge(_) => refuse("MERGE"),
    }
}

fn select(select: &Select) -> Result<()> {
    let Select {
        select_token: _,
        optimizer_hints: _,
        distinct,
        select_modifiers,
        top,
        top_before_distinct: _,
        projection,
        exclude,
        into,
        from,
        lateral_views: _,
        prewhere,
        selection: _,
        connect_by,
        group_by,
        cluster_by: _,
        distribute_by: _,
        sort_by,
        having: _,
        named_window,
        qualify: _,
        window_before_qualify: _,
        value_table_mode,
        flavor,
    } = select;
    if let Some(into) = into {
        return Err(Error::new("weir has no SELECT INTO")
            .with_help(format!("write CREATE TABLE {} AS SELECT", into.name))
            .at_word("into"));
    }
    match distinct {
        None | Some(Distinct::All | Distinct::Distinct) => {}
        Some(Distinct::On(_)) => {
            refuse_with("DISTINCT ON", "write QUALIFY row_number() OVER (PARTITION BY … ORDER BY …) = 1")?
        }
    }
    match flavor {
        SelectFlavor::Standard => {}
        SelectFlavor::FromFirst | SelectFlavor::FromFirstNoSelect => refuse("FROM before SELECT")?,
    }
    if top.is_some() {
        return refuse_with("TOP", "write LIMIT");
    }
    refuse_any(&[
        (select_modifiers.is_some(), "modifiers after SELECT"),
        (exclude.is_some(), "EXCLUDE"),
        (prewhere.is_some(), "PREWHERE"),
        (!connect_by.is_empty(), "CONNECT BY"),
        (value_table_mode.is_some(), "SELECT AS STRUCT or AS VALUE"),
        (projection.is_empty(), "SELECT of no columns"),
    ])?;
    let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) = group_by;
    for modifier in modifiers {
        match modifier {
            GroupByWithModifier::Rollup | GroupByWithModifier::Cube | GroupByWithModifier::GroupingSets(_) => {}
            GroupByWithModifier::Totals => refuse_with("WITH TOTALS", "write WITH ROLLUP")?,
        }
    }
    for NamedWindowDefinition(_, definition) in named_window {
        match definition {
            NamedWindowExpr::NamedWindow(_) => {}
            NamedWindowExpr::WindowSpec(spec) => window(spec)?,
        }
    }
    sort_keys(sort_by)?;
    projection.iter().try_for_each(select_item)?;
    from.iter().try_for_each(joins)
}

fn select_item(item: &SelectItem) -> Result<()> {
    let options = match item {
        SelectItem::UnnamedExpr(_) | SelectItem::ExprWithAlias { .. } | SelectItem::ExprWithAliases { .. } => {
            return Ok(());
        }
        SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::Expr(_), _) => {
            return refuse("`.*` after an expression");
        }
        SelectItem::Wildcard(options)
        | SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(_), options) => options,
    };
    let WildcardAdditionalOptions {
        wildcard_token: _,
        opt_ilike,
        opt_exclude,
        opt_except: _,
        opt_replace,
        opt_rename,
        opt_alias,
    } = options;
    refuse_any(&[
        (opt_ilike.is_some(), "ILIKE after `*`"),
        (opt_exclude.is_some(), "EXCLUDE"),
        (opt_replace.is_some(), "REPLACE after `*`"),
        (opt_rename.is_some(), "RENAME after `*`"),
        (opt_alias.is_some(), "alias for `*`"),
    ])
}

fn window(WindowSpec { window_name: _, partition_by: _, order_by, window_frame }: &WindowSpec) -> Result<()> {
    match window_frame.as_ref().map(|frame| frame.units) {
        None | Some(WindowFrameUnits::Rows | WindowFrameUnits::Range) => sort_keys(order_by),
        Some(WindowFrameUnits::Groups) => refuse_with("GROUPS frame", "write a RANGE frame over dense_rank()"),
    }
}

fn joins(TableWithJoins { relation: _, joins }: &TableWithJoins) -> Result<()> {
    for Join { relation: _, global, join_operator } in joins {
        refuse_any(&[(*global, "GLOBAL JOIN")])?;
        let constraint = match join_operator {
            JoinOperator::Join(on)
            | JoinOperator::Inner(on)
            | JoinOperator::Left(on)
            | JoinOperator::LeftOuter(on)
            | JoinOperator::Right(on)
            | JoinOperator::RightOuter(on)
            | JoinOperator::FullOuter(on)
            | JoinOperator::CrossJoin(on)
            | JoinOperator::Semi(on)
            | JoinOperator::LeftSemi(on)
            | JoinOperator::Anti(on)
            | JoinOperator::LeftAnti(on) => on,
            JoinOperator::RightSemi(_) => {
                return refuse_with("RIGHT SEMI JOIN", "swap the tables, and write LEFT SEMI JOIN");
            }
            JoinOperator::RightAnti(_) => {
                return refuse_with("RIGHT ANTI JOIN", "swap the tables, and write LEFT ANTI JOIN");
            }
            JoinOperator::CrossApply | JoinOperator::OuterApply => {
                return refuse_with("APPLY", "write JOIN LATERAL, or LATERAL VIEW");
            }
            JoinOperator::AsOf { .. } => {
                return refuse_with(
                    "ASOF JOIN",
                    "join on the times, and keep the latest match with QUALIFY row_number()",
                );
            }
            JoinOperator::StraightJoin(_) => return refuse_with("STRAIGHT_JOIN", "write JOIN"),
            JoinOperator::ArrayJoin | JoinOperator::LeftArrayJoin | JoinOperator::InnerArrayJoin => {
                return refuse_with("ARRAY JOIN", "write LATERAL VIEW explode(…)");
            }
        };
        match constraint {
            JoinConstraint::On(_) | JoinConstraint::Using(_) | JoinConstraint::None => {}
            JoinConstraint::Natural => refuse_with("NATURAL JOIN", "name the keys with USING")?,
        }
    }
    Ok(())
}

fn relation(relation: &TableFactor) -> Result<()> {
    match relation {
        TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. } => {
            refuse_with("TABLESAMPLE", "write WHERE rand() < 0.1")
        }
        TableFactor::Table {
            name: _,
            alias,
            args,
            with_hints,
            version,
            with_ordinality,
            partitions,
            json_path,
            sample: None,
            index_hints,
        } => {
            refuse_any(&[
                (!with_hints.is_empty(), "WITH after a table"),
                (version.is_some(), "AS OF"),
                (*with_ordinality, "WITH ORDINALITY"),
                (!partitions.is_empty(), "PARTITION after a table in FROM"),
                (json_path.is_some(), "path after a table"),
                (!index_hints.is_empty(), "INDEX hint"),
            ])?;
            if let Some(TableFunctionArgs { args, settings }) = args {
                refuse_any(&[(settings.is_some(), "SETTINGS")])?;
                plain_arguments(args)?;
            }
            table_alias(alias.as_ref())
        }
        TableFactor::Derived { lateral: _, subquery: _, alias, sample: None } => table_alias(alias.as_ref()),
        TableFactor::NestedJoin { table_with_joins, alias } => {
            joins(table_with_joins)?;
            table_alias(alias.as_ref())
        }
        TableFactor::Function { .. } => refuse_with("LATERAL before a function", "write LATERAL VIEW"),
        TableFactor::TableFunction { .. } => refuse_with("TABLE(…)", "call the function without it"),
        TableFactor::UNNEST { .. } => refuse_with("UNNEST", "write LATERAL VIEW explode(…)"),
        TableFactor::JsonTable { .. } => refuse_with("JSON_TABLE", "write LATERAL VIEW json_tuple(…)"),
        TableFactor::OpenJsonTable { .. } => refuse_with("OPENJSON", "write LATERAL VIEW json_tuple(…)"),
        TableFactor::Pivot { .. } => refuse_with("PIVOT", "write sum(x) FILTER (WHERE key = 'a') for each column"),
        TableFactor::Unpivot { .. } => refuse_with("UNPIVOT", "write stack(2, 'a', a, 'b', b)"),
        TableFactor::MatchRecognize { .. } => refuse("MATCH_RECOGNIZE"),
        TableFactor::XmlTable { .. } => refuse("XMLTABLE"),
        TableFactor::SemanticView { .. } => refuse("SEMANTIC_VIEW"),
    }
}

fn table_alias(alias: Option<&TableAlias>) -> Result<()> {
    let Some(TableAlias { explicit: _, name: _, columns, at }) = alias else { return Ok(()) };
    refuse_any(&[
        (at.is_some(), "AT after an alias"),
        (columns.iter().any(|column| column.data_type.is_some()), "types in an alias's list of columns"),
    ])
}

/// Admits only arguments that are plain expressions.
fn plain_arguments(arguments: &[FunctionArg]) -> Result<()> {
    for argument in arguments {
        match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(_)) => {}
            FunctionArg::Named { .. } | FunctionArg::ExprNamed { .. } => {
                refuse_with("named arguments", "give them in order")?
            }
            FunctionArg::Unnamed(
                FunctionArgExpr::Wildcard
                | FunctionArgExpr::QualifiedWildcard(_)
                | FunctionArgExpr::WildcardWithOptions(_),
            ) => refuse_with("`*` as an argument, but in count(*)", "name the columns")?,
        }
    }
    Ok(())
}
