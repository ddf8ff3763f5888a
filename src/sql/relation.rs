//! Plans what stands in `FROM`, where DataFusion does not know it or would type it otherwise.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Union};
use datafusion::sql::sqlparser::ast::TableFactor;

use super::function::{Builder, common_type};
use super::{analytics, generator, window};
use crate::{Error, Result};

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
        planned(align_unions(context.plan(relation)?, &self.zone)?, None)
    }
}

/// Casts the sides of each `UNION` to their common types. Until its analysis, DataFusion shows only the first side's.
pub fn align_unions(plan: LogicalPlan, zone: &Arc<str>) -> Result<LogicalPlan> {
    let mut changed = false;
    let align = |node: LogicalPlan| {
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
