//! The functions such as `explode`, which make several rows of one.

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{Column, DFSchema, UnnestOptions};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::sql::sqlparser::ast::{Ident, ObjectName};

use super::function::Builder;
use crate::{Error, Result};

pub const GENERATORS: [&str; 8] =
    ["explode", "explode_outer", "posexplode", "posexplode_outer", "inline", "inline_outer", "json_tuple", "stack"];

pub fn is_generator(name: &ObjectName) -> bool {
    GENERATORS.contains(&name.to_string().to_lowercase().as_str())
}

/// A call of a generator.
pub struct Generator {
    pub columns: Vec<Generated>,
    /// Whether a row for which it makes none stays, with NULLs.
    pub keeps_empty: bool,
}

/// One column that a generator makes.
pub struct Generated {
    /// Its name in the plan.
    pub name: String,
    /// Its name in SQL.
    pub spelling: String,
    /// The array of its values for one row.
    pub list: Expr,
}

impl Generator {
    /// The columns are called `aliases`, if there are any.
    pub fn new(name: &ObjectName, values: &[Expr], aliases: &[Ident], builder: Builder) -> Result<Self> {
        let name = name.to_string().to_lowercase();
        let kind = name.trim_end_matches("_outer");
        let mut lists = lists(kind, values, builder).map_err(|error| error.in_function(&name))?;
        if !aliases.is_empty() && aliases.len() != lists.len() {
            let cause = format!("`{name}` gives {} columns here, and has {} names", lists.len(), aliases.len());
            return Err(Error::new(cause).at_word(&name));
        }
        for ((spelling, _), alias) in lists.iter_mut().zip(aliases) {
            spelling.clone_from(&alias.value);
        }
        let column = |(spelling, list): (String, Expr)| Generated { name: spelling.to_lowercase(), spelling, list };
        Ok(Self { columns: lists.into_iter().map(column).collect(), keeps_empty: kind != name })
    }

    /// The columns that it adds to rows of `input`.
    pub fn schema(&self, input: &DFSchema) -> Result<DFSchema> {
        let field = |column: &Generated| match column.list.get_type(input)? {
            DataType::List(item) => Ok(Field::new(&column.name, item.data_type().clone(), true)),
            _ => Err(Error::new("a generator needs an array or a map")),
        };
        let fields = self.columns.iter().map(field).collect::<Result<Vec<_>>>()?;
        Ok(DFSchema::from_unqualified_fields(fields.into(), Default::default())?)
    }

    /// Each row of `input`, once with each row that is made of it.
    pub fn apply(self, input: LogicalPlan) -> Result<LogicalPlan> {
        let names = self.columns.iter().map(|column| Column::from_name(&column.name)).collect();
        let kept = input.schema().columns().into_iter().map(Expr::Column);
        let lists = self.columns.into_iter().map(|column| column.list.alias(column.name));
        let options = UnnestOptions::new().with_preserve_nulls(self.keeps_empty);
        let plan = LogicalPlanBuilder::from(input)
            .project(kept.chain(lists))?
            .unnest_columns_with_options(names, options)?
            .build()?;
        Ok(crate::sql::workarounds::forget_uniqueness(plan)?)
    }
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
            let member = |(index, key): (usize, &Expr)| {
                column(
                    &format!("c{index}"),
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
            let cells = |index| (0..rows as usize).map(|row| cell(row * width + index)).collect();
            (0..width).map(|index| Ok((format!("col{index}"), builder.call("array", cells(index))?))).collect()
        }
        _ => Err(Error::new("it does not take these arguments")),
    }
}
