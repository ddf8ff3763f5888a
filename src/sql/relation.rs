//! Plans what stands in `FROM`, where DataFusion does not know it or would type it otherwise.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{Expr, JoinConstraint, LogicalPlan, LogicalPlanBuilder, Union, ident};
use datafusion::sql::sqlparser::ast::{self, TableFactor};

use super::function::{Builder, common_type};
use super::typed::LEADING;
use super::{analytics, generator, window};
use crate::{Error, Result};

/// The table function that `VALUES` becomes. It takes the number of columns, and then each cell.
pub const ROWS: &str = "rows_of_values";

#[derive(Debug)]
pub struct Relations {
    zone: Arc<str>,
    /// Set while DataFusion is asked for its own plan of a relation, so that it does not ask back.
    delegating: AtomicBool,
}

impl Relations {
    pub fn new(zone: Arc<str>) -> Self {
        Self { zone, delegating: AtomicBool::new(false) }
    }
}

impl RelationPlanner for Relations {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> datafusion::common::Result<RelationPlanning> {
        let planned = |plan, alias| Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias))));
        if self.delegating.swap(false, Relaxed) {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        }
        if let Some(plan) = generator::plan(&relation, &self.zone, context)? {
            return planned(plan, None);
        }
        if let TableFactor::Table { name, alias, args: Some(call), .. } = &relation {
            let (name, arguments) = (name.to_string().to_lowercase(), window::arguments(&call.args));
            let plan = match name.as_str() {
                ROWS => values(&arguments, &self.zone, context),
                name if window::NAMES.contains(&name) => window::plan(name, &arguments, &self.zone, context),
                name if analytics::NAMES.contains(&name) => analytics::plan(name, &arguments, &self.zone, context),
                _ => Err(Error::unknown(
                    "table function",
                    &name,
                    [&window::NAMES[..], &analytics::NAMES, &generator::GENERATORS].concat(),
                )),
            };
            return planned(plan.map_err(|error| error.at_word(&name))?, alias.clone());
        }
        if let TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. } = relation {
            return Err(Error::new("weir has no TABLESAMPLE")
                .with_help("write WHERE rand() < 0.1")
                .at_word("tablesample")
                .into());
        }
        self.delegating.store(true, Relaxed);
        planned(settle_types(context.plan(relation)?, &self.zone)?, None)
    }
}

fn values(arguments: &[&ast::Expr], zone: &Arc<str>, context: &mut dyn RelationPlannerContext) -> Result<LogicalPlan> {
    let schema = DFSchema::empty();
    let cells =
        arguments.iter().map(|&cell| context.sql_to_expr(cell.clone(), &schema)).collect::<Result<Vec<_>, _>>()?;
    let Some((Expr::Literal(ScalarValue::Int32(Some(width @ 1..)), _), cells)) = cells.split_first() else {
        return Err(Error::new("VALUES has no columns"));
    };
    let (width, builder) = (*width as usize, Builder::new(&schema, zone));
    let mut rows = vec![Vec::new(); cells.len() / width];
    for column in 0..width {
        let cells = builder
            .unify(cells.iter().skip(column).step_by(width).cloned().collect())
            .map_err(|error| error.at_word("values"))?;
        rows.iter_mut().zip(cells).for_each(|(row, cell)| row.push(cell));
    }
    let names = (1..=width).map(|place| ident(format!("column{place}")).alias(format!("col{place}")));
    Ok(LogicalPlanBuilder::values(rows)?.project(names)?.build()?)
}

/// For a `USING` key that `*` is to show first, its place.
fn leading_place(column: &Expr) -> Option<&str> {
    let Expr::Alias(alias) = column else { return None };
    alias.name.strip_prefix(LEADING).or_else(|| leading_place(&alias.expr))
}

/// Casts the sides of each `UNION`, and the keys that `INTERSECT` and `EXCEPT` compare, to their
/// common types, and puts `USING` keys first. DataFusion would settle those later, and by other rules.
pub fn settle_types(plan: LogicalPlan, zone: &Arc<str>) -> Result<LogicalPlan> {
    let mut changed = false;
    let align = |mut node: LogicalPlan| {
        match &mut node {
            LogicalPlan::Projection(projection)
                if projection.expr.iter().any(|column| leading_place(column).is_some()) =>
            {
                projection.expr.sort_by_key(|column| {
                    leading_place(column).map_or((true, String::new()), |place| (false, place.to_owned()))
                });
                for column in projection.expr.iter_mut().filter(|column| leading_place(column).is_some()) {
                    *column = column.clone().unalias_nested().data.alias(column.qualified_name().1);
                }
                changed = true;
            }
            LogicalPlan::Join(join) => {
                let (left, right) = (Builder::new(join.left.schema(), zone), Builder::new(join.right.schema(), zone));
                for (a, b) in &mut join.on {
                    let common = common_type(&[left.type_of(a)?, right.type_of(b)?], zone)?;
                    if common.is_numeric() && join.join_constraint == JoinConstraint::On {
                        (*a, *b) = (left.cast(a.clone(), &common)?, right.cast(b.clone(), &common)?);
                    }
                }
            }
            _ => {}
        }
        let LogicalPlan::Union(union) = &node else {
            return Ok(if changed { Transformed::yes(node.recompute_schema()?) } else { Transformed::no(node) });
        };
        let column = |place: usize| {
            union.inputs.iter().map(|input| input.schema().field(place).data_type().clone()).collect::<Vec<_>>()
        };
        let columns: Vec<_> = (0..union.schema.fields().len()).map(column).collect();
        if !changed && columns.iter().all(|types| types.iter().all(|it| *it == types[0])) {
            return Ok(Transformed::no(node));
        }
        changed = true;
        let types = columns.iter().map(|types| common_type(types, zone).map_err(|error| error.at_word("union")));
        let types = types.collect::<Result<Vec<_>>>()?;
        let cast = |input: &Arc<LogicalPlan>| {
            let builder = Builder::new(input.schema(), zone);
            let columns = input.schema().columns().into_iter().zip(&types).map(|(column, to)| {
                Ok(builder.cast(Expr::Column(column.clone()), to)?.alias_qualified(column.relation, column.name))
            });
            Ok(Arc::new(
                LogicalPlanBuilder::from(input.clone()).project(columns.collect::<Result<Vec<_>>>()?)?.build()?,
            ))
        };
        let inputs = union.inputs.iter().map(cast).collect::<Result<Vec<_>>>()?;
        Ok(Transformed::yes(LogicalPlan::Union(Union::try_new_with_loose_types(inputs)?)))
    };
    Ok(plan.transform_up(align)?.data)
}
