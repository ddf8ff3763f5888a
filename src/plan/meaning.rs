//! What the state of a streaming query means, in words that no alias, layout or filter on a stream changes.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, JoinType};
use datafusion::logical_expr::{Expr, LogicalPlan, ident};

use super::compile::reads_a_stream;
use crate::Result;
use crate::catalog::{ColumnKind, Relation};
use crate::operator::Window;
use crate::sql::{Grouped, WindowFunction, as_written};
use crate::types::sql_name;

/// One line for the streams of `plan`, one for each step with state, and one for a result that `is_changing`.
pub fn meaning(plan: &LogicalPlan, is_changing: bool) -> Result<Vec<String>> {
    let mut streams: Vec<_> = super::streams(plan)?.iter().map(|it| it.table.name.clone()).collect();
    streams.sort();
    streams.dedup();
    let mut lines = vec![format!("reading {}", streams.join(", "))];
    let result = trace(plan, false, &mut lines)?;
    // Rows that were given must be taken back as they were given.
    lines.extend(is_changing.then(|| format!("giving {}", result.rows())));
    Ok(lines)
}

/// The line for the top step of `plan`, which has state although not all of its inputs are streams.
pub fn step_meaning(plan: &LogicalPlan) -> Result<String> {
    let mut lines = Vec::new();
    trace(plan, true, &mut lines)?;
    Ok(lines.pop().unwrap_or_default())
}

/// `plan` with its conditions as the first release bound them. It is good only for working out a [`meaning`].
pub fn with_conditions_as_written(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|step| match step {
        LogicalPlan::Filter(_) | LogicalPlan::Join(_) => {
            step.map_expressions(|condition| condition.transform_up(|part| Ok(Transformed::yes(as_written(part)))))
        }
        _ => Ok(Transformed::no(step)),
    });
    Ok(rewritten?.data)
}

/// One line for each condition on the groups of a changing result, in the plan as it was `written`.
///
/// The optimiser moves a condition on keys down to the stream, where an edit of it would leave groups half counted.
pub fn conditions_on_groups(written: &LogicalPlan) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for filter in steps_on_streams(written, |step| matches!(step, LogicalPlan::Filter(_)) && gives_groups(step))? {
        lines.push(format!("the groups where {}", expressions(filter)?.join(", ")));
    }
    Ok(lines)
}

/// One line for each join with a table whose rows an aggregate sums up. It has no state, but decides what a sum means.
pub fn joins_below_aggregates(plan: &LogicalPlan) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for aggregate in steps_on_streams(plan, |step| matches!(step, LogicalPlan::Aggregate(_)))? {
        for step in steps_on_streams(aggregate, |step| matches!(step, LogicalPlan::Join(_)))? {
            // The other kinds are filters, which may be edited.
            if let LogicalPlan::Join(join) = step
                && matches!(join.join_type, JoinType::Inner | JoinType::Left | JoinType::Right)
                && !(reads_a_stream(&join.left)? && reads_a_stream(&join.right)?)
            {
                lines.push(format!("an aggregate of the {} join on {}", join.join_type, expressions(step)?.join(", ")));
            }
        }
    }
    Ok(lines)
}

/// The steps of `plan` that read a stream and are wanted.
fn steps_on_streams(plan: &LogicalPlan, is_wanted: impl Fn(&LogicalPlan) -> bool) -> Result<Vec<&LogicalPlan>> {
    let mut wanted = Vec::new();
    plan.apply(|step| {
        wanted.extend(is_wanted(step).then_some(step));
        Ok(TreeNodeRecursion::Continue)
    })?;
    let mut steps = Vec::new();
    for step in wanted {
        steps.extend(reads_a_stream(step)?.then_some(step));
    }
    Ok(steps)
}

/// Whether each row of `plan` is a group of an aggregate.
fn gives_groups(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Aggregate(_) => true,
        LogicalPlan::Filter(_) | LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => {
            gives_groups(plan.inputs()[0])
        }
        _ => false,
    }
}

/// The expressions of the top step of `plan`, in terms of the columns of its sources.
fn expressions(plan: &LogicalPlan) -> Result<Vec<String>> {
    let inputs = plan.inputs().into_iter().map(|input| trace(input, false, &mut Vec::new()));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    plan.expressions().into_iter().map(|expr| describe(expr, &|column| source_of(column, plan, &inputs))).collect()
}

/// Where a `column` of the `inputs` of `plan` comes from.
fn source_of(column: &Column, plan: &LogicalPlan, inputs: &[Lineage]) -> Option<String> {
    let mut inputs = plan.inputs().into_iter().zip(inputs);
    inputs.find_map(|(input, lineage)| lineage.columns.get(input.schema().maybe_index_of_column(column)?).cloned())
}

/// Where the columns of a plan come from.
struct Lineage {
    columns: Vec<String>,
    /// The conditions since the last step with state. `None` below the first.
    filters: Option<Vec<String>>,
}

impl Lineage {
    fn rows(&self) -> String {
        let filters = self.filters.iter().flatten().map(|filter| format!(" where {filter}"));
        self.columns.join(", ") + &filters.collect::<String>()
    }
}

fn trace(plan: &LogicalPlan, is_known_to_have_state: bool, lines: &mut Vec<String>) -> Result<Lineage> {
    let inputs = plan.inputs().into_iter().map(|input| trace(input, false, lines)).collect::<Result<Vec<_>>>()?;
    let source = |column: &Column| source_of(column, plan, &inputs);
    let exprs = plan.expressions().into_iter().map(|expr| describe(expr, &source)).collect::<Result<Vec<_>>>()?;
    let mut filters = inputs.iter().filter_map(|input| input.filters.clone()).reduce(|a, b| [a, b].concat());
    let streams = plan.inputs().into_iter().map(reads_a_stream).collect::<Result<Vec<_>>>()?;
    let has_state = is_known_to_have_state || (!streams.is_empty() && streams.iter().all(|&is_stream| is_stream));
    let rows = || inputs.iter().map(Lineage::rows).collect::<Vec<_>>().join(" and ");
    let mut keep = |line: String| {
        lines.extend(has_state.then_some(line));
        has_state.then(Vec::new)
    };
    let columns = match plan {
        LogicalPlan::TableScan(scan) if let Some(relation) = Relation::of(scan) => {
            let name = |column: usize| match &relation.table.columns[column] {
                it if let ColumnKind::Computed(expr) = &it.kind => {
                    describe(expr.clone(), &|column| Some(format!("{}.{}", relation.table.name, column.name)))
                }
                it => Ok(format!("{}.{}", relation.table.name, it.field.name())),
            };
            relation.project(scan.projection.as_ref()).into_iter().map(name).collect::<Result<_>>()?
        }
        LogicalPlan::Projection(_) => exprs,
        LogicalPlan::SubqueryAlias(_) => inputs[0].columns.clone(),
        LogicalPlan::Filter(filter) => {
            match *filter.input {
                // It says how many rows a ranking keeps.
                LogicalPlan::Window(_) => filters = keep(format!("keeping {}", exprs.join(", "))),
                _ => filters.iter_mut().for_each(|filters| filters.extend(exprs.clone())),
            }
            inputs[0].columns.clone()
        }
        LogicalPlan::Union(_) => {
            let each =
                |place: usize| inputs.iter().map(|it| it.columns[place].as_str()).collect::<Vec<_>>().join(" or ");
            (0..plan.schema().fields().len()).map(each).collect()
        }
        LogicalPlan::Aggregate(aggregate) => {
            let (keys, calls) = exprs.split_at(exprs.len() - aggregate.aggr_expr.len());
            let by = format!("by ({})", keys.join(", "));
            let types: Vec<_> = plan.schema().fields().iter().map(|field| sql_name(field.data_type())).collect();
            let over = filters.as_ref().map(|_| format!(" over {}", rows())).unwrap_or_default();
            filters = keep(format!("{} {by}{over}, as {}", calls.join(", "), types.join(", ")));
            let key_count = types.len() - calls.len();
            let keys = (0..key_count).map(|place| keys.get(place).cloned().unwrap_or_else(|| format!("key {place}")));
            keys.chain(calls.iter().map(|call| format!("{call} {by}"))).collect()
        }
        _ => {
            let step = match plan {
                LogicalPlan::Join(join) => format!("{} join", join.join_type),
                LogicalPlan::Sort(sort) => {
                    let order: Vec<_> = sort.expr.iter().map(|by| (by.asc, by.nulls_first)).collect();
                    format!("order {order:?}, at most {:?}", sort.fetch)
                }
                _ => plan.display().to_string().split(':').next().unwrap_or_default().to_owned(),
            };
            let step = format!("{} ({})", step.to_lowercase(), exprs.join(", "));
            if has_state && !matches!(plan, LogicalPlan::Unnest(_)) {
                filters = keep(format!("{step} of {}", rows()));
            }
            let own = |(place, column)| source(&column).unwrap_or_else(|| format!("column {place} of {step}"));
            plan.schema().columns().into_iter().enumerate().map(own).collect()
        }
    };
    Ok(Lineage { columns, filters })
}

fn describe(expr: Expr, source: &dyn Fn(&Column) -> Option<String>) -> Result<String> {
    let spell = |part: Expr| {
        let part = as_written(part);
        Ok(Transformed::yes(match (&part, WindowFunction::of(&part)) {
            (Expr::Alias(_), _) => part.unalias(),
            (Expr::Column(column), _) => ident(source(column).unwrap_or_else(|| column.name.clone())),
            (_, Some((function, _))) => ident(format!("{part} of {}", shape(function))),
            _ => part,
        }))
    };
    Ok(expr.transform_up(spell)?.data.to_string())
}

fn shape(function: &WindowFunction) -> String {
    match function {
        WindowFunction::Pending(Grouped::Session(gap), _) => format!("sessions {} s apart", *gap as f64 / 1e6),
        WindowFunction::Pending(Grouped::Hop(window), _)
        | WindowFunction::Tumble(window, _)
        | WindowFunction::Starts(window)
        | WindowFunction::EndOf(window) => Window::to_string(window),
    }
}
