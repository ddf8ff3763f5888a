//! `LATERAL VIEW`, and the functions such as `explode` that make several rows of one.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, TableReference, UnnestOptions};
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use datafusion::sql::sqlparser::ast::{self, *};

use super::function::Builder;
use super::window::arguments;
use crate::{Error, Result};

pub const GENERATORS: [&str; 8] =
    ["explode", "explode_outer", "posexplode", "posexplode_outer", "inline", "inline_outer", "json_tuple", "stack"];

/// The alias of the rows that a generator in the select list makes.
const GENERATED: &str = "generated";

pub fn is_generator(name: &ObjectName) -> bool {
    GENERATORS.contains(&name.to_string().to_lowercase().as_str())
}

fn join(relation: TableFactor) -> Join {
    Join { relation, global: false, join_operator: JoinOperator::CrossJoin(JoinConstraint::None) }
}

fn nested(from: TableWithJoins) -> TableFactor {
    TableFactor::NestedJoin { table_with_joins: Box::new(from), alias: None }
}

/// Moves the generators of `select` into its `FROM`: each becomes a nested join, which [`plan`] knows.
pub fn move_to_from(select: &mut Select) -> Result<()> {
    let is_grouped = !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
    for item in &mut select.projection {
        let (call, names) = match &*item {
            SelectItem::UnnamedExpr(call) => (call, vec![]),
            SelectItem::ExprWithAlias { expr, alias } => (expr, vec![alias.clone()]),
            SelectItem::ExprWithAliases { expr, aliases } => (expr, aliases.clone()),
            _ => continue,
        };
        if !is_grouped && matches!(call, ast::Expr::Function(function) if is_generator(&function.name)) {
            let name: ObjectName = vec![Ident::new(format!("{GENERATED}{}", select.lateral_views.len()))].into();
            let view = LateralView {
                lateral_view: call.clone(),
                lateral_view_name: name.clone(),
                lateral_col_alias: names,
                outer: false,
            };
            select.lateral_views.push(view);
            *item =
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), Default::default());
        }
    }
    show_generated_once(select)?;
    for view in std::mem::take(&mut select.lateral_views) {
        let ast::Expr::Function(Function { name, args: FunctionArguments::List(list), .. }) = view.lateral_view else {
            return Err(Error::new("LATERAL VIEW needs a function such as explode").at_word("lateral"));
        };
        if !is_generator(&name) {
            return Err(Error::unknown("generator", &name.to_string(), GENERATORS));
        }
        let columns =
            view.lateral_col_alias.into_iter().map(|name| TableAliasColumnDef { name, data_type: None }).collect();
        let alias =
            TableAlias { explicit: true, name: Ident::new(view.lateral_view_name.to_string()), columns, at: None };
        let generator = TableFactor::Function {
            lateral: view.outer,
            name,
            args: list.args,
            with_ordinality: false,
            alias: Some(alias),
        };
        let mut tables = std::mem::take(&mut select.from).into_iter().map(nested);
        let relation = match tables.next() {
            Some(first) => {
                let input = nested(TableWithJoins { relation: first, joins: tables.map(join).collect() });
                nested(TableWithJoins { relation: input, joins: vec![join(generator)] })
            }
            None => generator,
        };
        select.from.push(TableWithJoins { relation, joins: vec![] });
    }
    Ok(())
}

/// Keeps `*` from showing the generated columns, which come last in it, a second time.
fn show_generated_once(select: &mut Select) -> Result<()> {
    let is_generated = |item: &SelectItem| matches!(item, SelectItem::QualifiedWildcard(name, _) if name.to_string().starts_with(GENERATED));
    let Some(star) = select.projection.iter().position(|item| matches!(item, SelectItem::Wildcard(_))) else {
        return Ok(());
    };
    let count = select.projection.iter().filter(|item| is_generated(item)).count();
    if select.projection[star + 1..].iter().take_while(|item| is_generated(item)).count() == count {
        select.projection.drain(star + 1..star + 1 + count);
        return Ok(());
    }
    for view in &select.lateral_views[select.lateral_views.len() - count..] {
        let is_explode = matches!(&view.lateral_view, ast::Expr::Function(it) if it.name.to_string().eq_ignore_ascii_case("explode"));
        let names = if view.lateral_col_alias.is_empty() && is_explode {
            vec![Ident::new("col")]
        } else {
            view.lateral_col_alias.clone()
        };
        let (Some((first, others)), SelectItem::Wildcard(options)) =
            (names.split_first(), &mut select.projection[star])
        else {
            return Err(Error::new(format!("beside `*`, the columns of {} need names", view.lateral_view))
                .with_help("add AS and a name for each"));
        };
        match &mut options.opt_except {
            Some(except) => except.additional_elements.extend(names.clone()),
            none => {
                *none = Some(ExceptSelectItem { first_element: first.clone(), additional_elements: others.to_vec() })
            }
        }
    }
    Ok(())
}

/// The plan of `relation`, if it is a generator, alone or after its input.
pub fn plan(
    relation: &TableFactor,
    zone: &std::sync::Arc<str>,
    context: &mut dyn RelationPlannerContext,
) -> Result<Option<LogicalPlan>> {
    let (input, generator) = match relation {
        TableFactor::NestedJoin { table_with_joins, alias: None } if table_with_joins.joins.len() == 1 => {
            (Some(&table_with_joins.relation), &table_with_joins.joins[0].relation)
        }
        alone => (None, alone),
    };
    let (name, args, alias, outer) = match generator {
        TableFactor::Function { lateral, name, args, alias, .. } if is_generator(name) => (name, args, alias, *lateral),
        TableFactor::Table { name, args: Some(call), alias, .. } if is_generator(name) && input.is_none() => {
            (name, &call.args, alias, false)
        }
        _ => return Ok(None),
    };
    let input = match input {
        Some(input) => context.plan(input.clone())?,
        None => LogicalPlanBuilder::empty(true).build()?,
    };
    let values = arguments(args).into_iter().map(|value| context.sql_to_expr(value.clone(), input.schema()));
    let values = values.collect::<Result<Vec<_>, _>>()?;
    let name = name.to_string().to_lowercase();
    let kind = name.trim_end_matches("_outer");
    let mut columns =
        lists(kind, &values, Builder::new(input.schema(), zone)).map_err(|error| error.in_function(&name))?;
    if let Some(names) = alias.as_ref().map(|alias| &alias.columns).filter(|names| !names.is_empty()) {
        if names.len() != columns.len() {
            return Err(Error::new(format!(
                "`{name}` gives {} columns here, and has {} names",
                columns.len(),
                names.len()
            ))
            .at_word(&name));
        }
        columns.iter_mut().zip(names).for_each(|(column, name)| column.0 = name.name.value.to_lowercase());
    }

    let kept: Vec<Expr> = input.schema().columns().into_iter().map(Expr::Column).collect();
    let working = |place| format!("{name} {place}");
    let made = columns.iter().enumerate().map(|(place, (_, list))| list.clone().alias(working(place)));
    let qualifier = alias.as_ref().map(|alias| TableReference::bare(alias.name.value.to_lowercase()));
    let named = columns
        .iter()
        .enumerate()
        .map(|(place, (own, _))| ident(working(place)).alias_qualified(qualifier.clone(), own));
    let options = UnnestOptions::new().with_preserve_nulls(outer || kind != name);
    let plan = LogicalPlanBuilder::from(input)
        .project(kept.iter().cloned().chain(made))?
        .unnest_columns_with_options(
            (0..columns.len()).map(|place| Column::from_name(working(place))).collect(),
            options,
        )?
        .project(kept.iter().cloned().chain(named))?;
    Ok(Some(plan.build()?))
}

/// For each column that a generator makes, its name and the array of its values.
fn lists(kind: &str, values: &[Expr], builder: Builder) -> Result<Vec<(String, Expr)>> {
    // An outer generator keeps a row for a NULL array, so an empty one is made NULL.
    let column = |name: &str, template: &str, values: &[Expr]| {
        let list = builder.expand(template, values, &[])?;
        Ok::<_, Error>((name.to_owned(), builder.expand("if(size(a) > 0, a, NULL)", &[list], &[])?))
    };
    let position = || column("pos", "CAST(df.range(0, bigint(nvl(size(a), 0))) AS ARRAY<INT>)", values);
    let types = values.iter().map(|value| builder.type_of(value)).collect::<Result<Vec<_>>>()?;
    match (kind, &types[..]) {
        ("explode" | "posexplode", [collection @ (DataType::List(_) | DataType::Map(..))]) => {
            let parts = match collection {
                DataType::List(_) => vec![column("col", "a", values)],
                _ => vec![column("key", "map_keys(a)", values), column("value", "map_values(a)", values)],
            };
            (kind == "posexplode").then(position).into_iter().chain(parts).collect()
        }
        ("inline", [DataType::List(item)]) if let DataType::Struct(fields) = item.data_type() => {
            let field = |field: &std::sync::Arc<datafusion::arrow::datatypes::Field>| {
                column(
                    &field.name().to_lowercase(),
                    "rule.field_of_each(a, b)",
                    &[values[0].clone(), lit(field.name())],
                )
            };
            fields.iter().map(field).collect()
        }
        ("json_tuple", [_, _, ..]) => {
            let member = |(place, key): (usize, &Expr)| {
                column(
                    &format!("c{place}"),
                    "array(get_json_object(a, concat('$[\\'', b, '\\']')))",
                    &[values[0].clone(), key.clone()],
                )
            };
            values[1..].iter().enumerate().map(member).collect()
        }
        ("stack", [_, _, ..])
            if let Some(&datafusion::common::ScalarValue::Int32(Some(rows @ 1..))) = values[0].as_literal() =>
        {
            let width = (values.len() - 1).div_ceil(rows as usize);
            let cell = |at: usize| values.get(1 + at).cloned().unwrap_or_default();
            let cells = |place| (0..rows as usize).map(|row| cell(row * width + place)).collect();
            (0..width).map(|place| Ok((format!("col{place}"), builder.call("array", cells(place))?))).collect()
        }
        _ => Err(Error::new("it does not take these arguments")),
    }
}
