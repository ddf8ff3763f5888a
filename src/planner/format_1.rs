//! What it takes to go on from a checkpoint that weir 0.1.0 wrote. Nothing else depends on this file's text.
//!
//! That release described a statement's state in lines of DataFusion's `Display`, and stored a CRC-32 of each.
//! [`fingerprint`] writes those lines again, so not a character of them may change. It is used only for a stored
//! statement that has no [`Fingerprint`] of today's kind, and the next commit gives the statement one.
//!
//! That release also planned a few queries with other state. [`Rules`] lists the differences.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableScan, cast, ident, lit};
use regex::Regex;

use super::fingerprint::{Change, Fingerprint};
use super::plan::StreamingPlan;
use super::prepare::{optimize_streaming, reads_a_stream, streams};
use crate::Result;
use crate::catalog::{ColumnKind, Relation};
use crate::sql::workarounds::Barrier;
use crate::sql::{Grouped, WindowFunction, as_written};
use crate::types::sql_name;

/// Where today's plans have a [`Barrier`], those of 0.1.0 had a limit of this many rows.
const BARRIER_LIMIT: usize = i64::MAX as usize / 2;

/// By which release's rules a query is planned.
///
/// Today's state for these queries cannot be made from what 0.1.0 stored. So a statement that was started by that
/// release keeps its rules, and its faults, until it starts over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rules {
    Current,
    Format1,
}

impl Rules {
    /// Whether a key or a join's condition that calls `now()` or `rand()` over updating rows remembers its values.
    pub(super) fn remembers_volatile_values(self) -> bool {
        self == Self::Current
    }

    /// Whether sorting with NULLs first waits, if an outer join may make the time NULL.
    pub(super) fn waits_for_null_times(self) -> bool {
        self == Self::Current
    }

    /// Whether the table in `table LEFT JOIN stream` is compared with its rows of the run before.
    pub(super) fn keeps_preserved_tables(self) -> bool {
        self == Self::Current
    }

    /// Whether the table in `NOT IN (table)` over updating rows is compared with its rows of the run before.
    pub(super) fn keeps_not_in_tables(self) -> bool {
        self == Self::Current
    }

    /// Whether `approx_percentile` keeps a sketch. One would not give again the exact answers that are to be retracted.
    pub(super) fn keeps_sketches(self) -> bool {
        self == Self::Current
    }

    /// Whether the optimiser keeps the keys of a join on `<=>` apart from those on `=`.
    pub(super) fn keeps_null_safe_keys_apart(self) -> bool {
        self == Self::Current
    }

    /// Whether a `HOP` whose panes nothing would close is planned without panes.
    pub(super) fn avoids_endless_panes(self) -> bool {
        self == Self::Current
    }
}

/// The checksums that 0.1.0 stored for `plan`. `stored` has those of all the statements in the checkpoint.
pub fn fingerprint(plan: &StreamingPlan, state: &SessionState, stored: &[u64]) -> Result<Fingerprint> {
    let unoptimized = with_limits_as_barriers(plan.unoptimized.clone())?;
    let mut lines = lines_of(unoptimized.clone(), plan, state)?;

    // The optimiser puts conditions with calls last, and some that were operators in 0.1.0 are calls now. So a line may
    // differ from the stored one only in the order of its conditions.
    let is_stored = |line: &String| stored.contains(&checksum(line));
    if !lines.iter().all(is_stored) {
        let mut former_lines = lines_of(with_conditions_as_written(unoptimized)?, plan, state).unwrap_or_default();
        former_lines.retain(is_stored);
        for line in &mut lines {
            if !is_stored(line)
                && let Some(former) = former_lines.iter().find(|former| sorted_bytes(former) == sorted_bytes(line))
            {
                line.clone_from(former);
            }
        }
    }

    let mut fingerprint = Fingerprint::default();
    for line in lines {
        let is_sort = line.starts_with("order ");
        let change = if is_sort { Change::OrderOrLimit } else { Change::definition(&without_inner_calls(&line)) };
        fingerprint.push(checksum(&line), change);
    }
    Ok(fingerprint)
}

/// One line for the streams of `plan`, one for each stateful node, and one for an updating result.
///
/// `unoptimized` stands in for its own.
fn lines_of(unoptimized: LogicalPlan, plan: &StreamingPlan, state: &SessionState) -> Result<Vec<String>> {
    let logical = optimize_streaming(unoptimized, plan.rules, state)?;
    let mut names: Vec<_> = streams(&logical)?.iter().map(|it| it.table.name.clone()).collect();
    names.sort();
    names.dedup();
    let mut lines = vec![format!("reading {}", names.join(", "))];
    let result = trace(&logical, &mut lines)?;
    if plan.is_updating {
        lines.push(format!("giving {}", result.rows()));
    }
    Ok(lines)
}

fn checksum(line: &str) -> u64 {
    crc32fast::hash(line.as_bytes()).into()
}

fn sorted_bytes(line: &str) -> Vec<u8> {
    let mut bytes = line.as_bytes().to_vec();
    bytes.sort_unstable();
    bytes
}

/// `plan` with operators in its conditions where today's binder puts calls. It must not be executed.
fn with_conditions_as_written(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|node| match node {
        LogicalPlan::Filter(_) | LogicalPlan::Join(_) => {
            node.map_expressions(|condition| condition.transform_up(|part| Ok(Transformed::yes(as_written(part)))))
        }
        _ => Ok(Transformed::no(node)),
    });
    Ok(rewritten?.data)
}

/// `plan` as 0.1.0 gave it to the optimiser. The limits have lines of their own, and merge with those of the query.
fn with_limits_as_barriers(plan: LogicalPlan) -> Result<LogicalPlan> {
    let replace = |node: LogicalPlan| {
        let Some(barrier) = Barrier::of(&node) else { return Ok(Transformed::no(node)) };
        Ok(Transformed::yes(LogicalPlanBuilder::from(barrier.input.clone()).limit(0, Some(BARRIER_LIMIT))?.build()?))
    };
    Ok(plan.transform_up_with_subqueries(replace)?.data)
}

/// `line` less the calls that only keep a sum from overflowing.
fn without_inner_calls(line: &str) -> String {
    let calls = Regex::new(r"\b(?:widen|narrow_sum)\(((?:[^()]|\([^()]*\))*)\)").expect("the pattern is valid");
    calls.replace_all(&calls.replace_all(line, "$1"), "$1").into_owned()
}

/// Where the columns of a plan come from.
struct Lineage {
    columns: Vec<String>,
    /// The conditions since the last stateful node. `None` before the first.
    filters: Option<Vec<String>>,
}

impl Lineage {
    fn rows(&self) -> String {
        let filters = self.filters.iter().flatten().map(|filter| format!(" where {filter}"));
        self.columns.join(", ") + &filters.collect::<String>()
    }
}

/// The lineage of `plan`. Adds to `lines` one for each stateful node in it, inputs first.
fn trace(plan: &LogicalPlan, lines: &mut Vec<String>) -> Result<Lineage> {
    let inputs = plan.inputs().into_iter().map(|input| trace(input, lines)).collect::<Result<Vec<_>>>()?;
    let schemas: Vec<&DFSchema> = plan.inputs().into_iter().map(|input| input.schema().as_ref()).collect();
    let source = |column: &Column| {
        let find =
            |(schema, input): (&&DFSchema, &Lineage)| input.columns.get(schema.maybe_index_of_column(column)?).cloned();
        schemas.iter().zip(&inputs).find_map(find)
    };
    let exprs = plan.expressions().into_iter().map(|expr| describe(expr, &source)).collect::<Result<Vec<_>>>()?;
    let mut filters = inputs.iter().filter_map(|input| input.filters.clone()).reduce(|a, b| [a, b].concat());
    let streams = plan.inputs().into_iter().map(reads_a_stream).collect::<Result<Vec<_>>>()?;
    let has_state = !streams.is_empty() && streams.iter().all(|&is_stream| is_stream);
    let rows = || inputs.iter().map(Lineage::rows).collect::<Vec<_>>().join(" and ");
    // Adds the line of a stateful node, and gives the filters that its rows have passed since.
    let mut keep = |line: String| {
        if !has_state {
            return None;
        }
        lines.push(line);
        Some(Vec::new())
    };
    let columns = match plan {
        LogicalPlan::TableScan(scan) if let Some(relation) = Relation::of(scan) => scanned_columns(scan, relation)?,
        LogicalPlan::Projection(_) => exprs,
        LogicalPlan::SubqueryAlias(_) => inputs[0].columns.clone(),
        LogicalPlan::Filter(filter) => {
            if matches!(*filter.input, LogicalPlan::Window(_)) {
                filters = keep(format!("keeping {}", exprs.join(", ")));
            } else if let Some(filters) = &mut filters {
                filters.extend(exprs);
            }
            inputs[0].columns.clone()
        }
        LogicalPlan::Union(_) => {
            let each =
                |index: usize| inputs.iter().map(|it| it.columns[index].as_str()).collect::<Vec<_>>().join(" or ");
            (0..plan.schema().fields().len()).map(each).collect()
        }
        LogicalPlan::Aggregate(aggregate) => {
            let (keys, calls) = exprs.split_at(exprs.len() - aggregate.aggr_expr.len());
            let by = format!("by ({})", keys.join(", "));
            let types: Vec<_> = plan.schema().fields().iter().map(|field| sql_name(field.data_type())).collect();
            let over = filters.as_ref().map(|_| format!(" over {}", rows())).unwrap_or_default();
            filters = keep(format!("{} {by}{over}, as {}", calls.join(", "), types.join(", ")));
            let key_count = types.len() - calls.len();
            let keys = (0..key_count).map(|index| keys.get(index).cloned().unwrap_or_else(|| format!("key {index}")));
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
            let own = |(index, column)| source(&column).unwrap_or_else(|| format!("column {index} of {step}"));
            plan.schema().columns().into_iter().enumerate().map(own).collect()
        }
    };
    Ok(Lineage { columns, filters })
}

fn scanned_columns(scan: &TableScan, relation: &Relation) -> Result<Vec<String>> {
    let table = &relation.table;
    let name = |index: usize| match &table.columns[index].kind {
        ColumnKind::Computed(expr) => describe(expr.clone(), &|column| Some(format!("{}.{}", table.name, column.name))),
        _ => Ok(format!("{}.{}", table.name, table.columns[index].field.name())),
    };
    relation.project(scan.projection.as_ref()).into_iter().map(name).collect()
}

/// `expr` as text, with the `source` of each column in place of its name.
fn describe(expr: Expr, source: &dyn Fn(&Column) -> Option<String>) -> Result<String> {
    let spell = |part: Expr| {
        let part = with_bigint_count(as_written(part));
        Ok(Transformed::yes(match (&part, WindowFunction::of(&part)) {
            (Expr::Alias(_), _) => part.unalias(),
            (Expr::Column(column), _) => ident(source(column).unwrap_or_else(|| column.name.clone())),
            (_, Some((function, _))) => ident(format!("{part} of {}", shape(function))),
            _ => part,
        }))
    };
    Ok(expr.transform_up(spell)?.data.to_string())
}

/// In 0.1.0, `substring_index` took its count as a `BIGINT`. Any other expression is returned as it is.
fn with_bigint_count(expr: Expr) -> Expr {
    match expr {
        Expr::ScalarFunction(mut call) if call.name() == "substr_index" => {
            call.args[2] = match call.args[2].clone() {
                Expr::Literal(ScalarValue::Int32(count), _) => lit(ScalarValue::Int64(count.map(i64::from))),
                count => cast(count, DataType::Int64),
            };
            Expr::ScalarFunction(call)
        }
        other => other,
    }
}

fn shape(function: &WindowFunction) -> String {
    match function {
        WindowFunction::Pending(Grouped::Session(gap), _) => format!("sessions {} s apart", *gap as f64 / 1e6),
        WindowFunction::Pending(Grouped::Hop(window), _)
        | WindowFunction::Tumble(window, _)
        | WindowFunction::Starts(window)
        | WindowFunction::EndOf(window) => window.to_string(),
    }
}
