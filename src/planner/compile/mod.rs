//! The walk over an optimised logical plan that makes a [`StreamingPlan`] of it, or refuses it.

mod aggregate;
mod join;
mod join_band;
mod over;
mod over_call;
mod rerun;
mod statistics;
mod time_attribute;
mod top_n;
mod volatile;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::{Expr, ExprSchemable, Filter, LogicalPlan, Projection, TableScan, Union, Unnest};
use weir_core::window::Edge;

pub(super) use self::join::preserves_side;
use self::statistics::StatisticsQuery;
use self::time_attribute::TimeAttribute;
use super::PlanOptions;
use super::explain::{duration_text, expression_list};
use super::expression::{all_columns, column_index, nullable, physical, projection};
use super::plan::{Cleanup, NodeKind, PlanNode, Source, StreamingPlan, Transform};
use super::prepare::{reads_a_stream, relations};
use super::scan::check_retractable;
use crate::catalog::{ColumnKind, Relation};
use crate::operators::{Frontier, Lateness};
use crate::sql::Emit;
use crate::sql::workarounds::Barrier;
use crate::{Error, Result};

/// Compiles `logical`, which is what the optimiser made of `unoptimized`.
pub fn compile(
    unoptimized: LogicalPlan,
    logical: LogicalPlan,
    options: &PlanOptions,
    props: &ExecutionProps,
) -> Result<StreamingPlan> {
    let mut compiler = Compiler {
        options,
        props,
        sources: Vec::new(),
        session_count: 0,
        tracked_sessions: Vec::new(),
        follows_clock: false,
        holds_rows_back: false,
    };
    let Fragment { node: mut root, is_updating, order, .. } = compiler.compile(&logical)?;
    aggregate::track_session_starts(&mut root, &compiler.tracked_sessions);
    if is_updating && options.emit == Some(Emit::Final) {
        let help = "group by the window_start of a window on a WATERMARK column or on _arrived; or use EMIT CHANGES, or --drain";
        return Err(Error::new("EMIT FINAL would never print: no row of this query is ever final")
            .with_help(help)
            .at_word("emit"));
    }
    // A projection may drop the only column in which an update's old and new rows differ.
    if is_updating && transforms_an_operator(&root) {
        root = PlanNode::new(NodeKind::Consolidate, vec![root]);
    }
    let plan = StreamingPlan {
        unoptimized,
        logical,
        rules: options.rules,
        root,
        sources: compiler.sources,
        is_updating,
        order,
        follows_clock: compiler.follows_clock,
        holds_rows_back: compiler.holds_rows_back,
    };
    Ok(plan.with_ids())
}

/// Whether `node` is the last of one or more stateless nodes that follow an operator.
fn transforms_an_operator(node: &PlanNode) -> bool {
    if !matches!(node.kind, NodeKind::Transform(_) | NodeKind::LookupJoin(_)) {
        return false;
    }
    let input = &node.inputs[0];
    input.operator_spec().is_some() || transforms_an_operator(input)
}

/// A compiled part of a query, and what is known of the rows that it gives.
struct Fragment {
    node: PlanNode,
    /// Whether it may retract rows.
    is_updating: bool,
    /// One for each column.
    times: Vec<TimeAttribute>,
    /// The columns by which updating rows are to be shown.
    order: Vec<(usize, SortOptions)>,
}

impl Fragment {
    fn new(node: PlanNode, is_updating: bool, times: Vec<TimeAttribute>) -> Self {
        Self { node, is_updating, times, order: Vec::new() }
    }

    fn append_only(node: PlanNode, times: Vec<TimeAttribute>) -> Self {
        Self::new(node, false, times)
    }

    fn updating(node: PlanNode, times: Vec<TimeAttribute>) -> Self {
        Self::new(node, true, times)
    }

    /// Its `order`, for a result in which `new_index` says where each column went. It ends at a column that is gone.
    fn order_after(&self, new_index: impl Fn(usize) -> Option<usize>) -> Vec<(usize, SortOptions)> {
        self.order.iter().map_while(|&(column, options)| Some((new_index(column)?, options))).collect()
    }
}

struct Compiler<'a> {
    options: &'a PlanOptions,
    props: &'a ExecutionProps,
    sources: Vec<Source>,
    /// How many aggregates by session have been compiled.
    session_count: usize,
    /// The ids of those for whose sessions' starts an operator relies on the frontier.
    tracked_sessions: Vec<usize>,
    // These two become the fields of the plan that have the same names.
    follows_clock: bool,
    holds_rows_back: bool,
}

impl Compiler<'_> {
    fn compile(&mut self, plan: &LogicalPlan) -> Result<Fragment> {
        if !reads_a_stream(plan)? {
            return Ok(Fragment::append_only(table_node(plan)?, TimeAttribute::none_in(plan.schema())));
        }
        match plan {
            LogicalPlan::TableScan(scan) if let Some(relation) = Relation::of(scan) => self.scan(scan, relation),
            LogicalPlan::SubqueryAlias(alias) => self.compile(&alias.input),
            LogicalPlan::Filter(filter) => self.logical_filter(plan, filter),
            LogicalPlan::Projection(_) if let Some(query) = StatisticsQuery::of(plan)? => self.statistics_query(query),
            LogicalPlan::Projection(projection) => self.logical_projection(projection),
            LogicalPlan::Union(union) => self.union(union),
            LogicalPlan::Unnest(unnest) if is_of_plain_lists(unnest) => self.unnest(unnest),
            LogicalPlan::Aggregate(aggregate) => self.aggregate(plan, aggregate, &[]),
            LogicalPlan::Join(join) => self.join(plan, join),
            LogicalPlan::Window(window) => self.over(plan, window),
            LogicalPlan::Sort(sort) => self.sort(plan, sort),
            LogicalPlan::Limit(limit) => self.limit(plan, limit),
            _ if let Some(barrier) = Barrier::of(plan) => self.compile(&barrier.input),
            _ => self.rerun_whole(plan),
        }
    }

    fn scan(&mut self, scan: &TableScan, relation: &Relation) -> Result<Fragment> {
        let table = relation.table.clone();
        let columns = relation.project(scan.projection.as_ref());
        let is_updating = table.is_updating();
        if is_updating {
            check_retractable(&table, &columns)?;
            check_retractable(&table, &relation.event_times)?;
        }
        let source = self.sources.len();
        let time_attribute = |&column: &usize| {
            if table.columns[column].kind == ColumnKind::Arrived {
                TimeAttribute::Bounded(Frontier::Arrival)
            } else if table.watermark.is_some_and(|watermark| watermark.column == column) {
                TimeAttribute::Bounded(Frontier::Event(source))
            } else {
                TimeAttribute::None
            }
        };
        let times = columns.iter().map(time_attribute).collect();

        let names: Vec<_> = columns.iter().map(|&column| table.columns[column].spelling.as_str()).collect();
        let mut description = format!("stream {} ({}) from {}", table.name, names.join(", "), table.options.location);
        if let Some(watermark) = table.watermark {
            let column = &table.columns[watermark.column].spelling;
            description += &format!(", watermark {} behind {column}", duration_text(watermark.delay));
        }
        if is_updating {
            description += ", with deletes";
        }
        self.sources.push(Source { table, columns, event_times: relation.event_times.clone(), lateness: Vec::new() });
        let node = PlanNode::new(NodeKind::Source(source), Vec::new()).described(description);
        Ok(Fragment::new(node, is_updating, times))
    }

    fn logical_filter(&mut self, plan: &LogicalPlan, filter: &Filter) -> Result<Fragment> {
        let schema = filter.input.schema();
        let mut fragment = if let Some(ranked) = self.top_n_by_rank(filter)? {
            self.filter(ranked, &filter.predicate, schema)?
        } else {
            let input = self.compile(&filter.input)?;
            if input.is_updating && filter.predicate.is_volatile() {
                self.remembered_filter(input, &filter.predicate, schema)?
            } else {
                self.filter(input, &filter.predicate, schema)?
            }
        };
        // A condition on a window function may say how many rows a ranking keeps.
        if matches!(*filter.input, LogicalPlan::Window(_)) {
            fragment.node = fragment.node.defined_by(plan);
        }
        Ok(fragment)
    }

    fn logical_projection(&mut self, projection: &Projection) -> Result<Fragment> {
        let input = self.compile(&projection.input)?;
        let schema = projection.input.schema();
        if input.is_updating && projection.expr.iter().any(Expr::is_volatile) {
            return self.remembered_projection(input, &projection.expr, schema);
        }
        self.project(input, &projection.expr, schema, projection.schema.as_arrow())
    }

    fn union(&mut self, union: &Union) -> Result<Fragment> {
        let inputs = union.inputs.iter().map(|input| self.compile(input)).collect::<Result<Vec<_>>>()?;
        let slowest_frontier = |column: usize| {
            let frontiers = inputs.iter().map(|input| input.times[column].frontier().cloned());
            TimeAttribute::from(frontiers.collect::<Option<_>>().map(Frontier::Least))
        };
        let times = (0..union.schema.fields().len()).map(slowest_frontier).collect();
        let is_updating = inputs.iter().any(|input| input.is_updating);
        let node = PlanNode::new(NodeKind::Union, nodes_of(inputs)).described("union all");
        Ok(Fragment::new(node, is_updating, times))
    }

    fn unnest(&mut self, unnest: &Unnest) -> Result<Fragment> {
        let transform = Transform::Unnest {
            lists: unnest.list_type_columns.iter().map(|(column, _)| *column).collect(),
            keeps_nulls: unnest.options.preserve_nulls(),
            schema: nullable(unnest.schema.as_arrow()),
        };
        let input = self.compile(&unnest.input)?;
        Ok(Fragment { node: input.node.then(transform).described("a row for each item"), ..input })
    }

    fn filter(&mut self, input: Fragment, predicate: &Expr, schema: &DFSchema) -> Result<Fragment> {
        if self.must_remember(&input, std::slice::from_ref(predicate)) {
            return self.remembered_filter(input, predicate, schema);
        }
        let transform = Transform::Filter(physical(predicate, schema, self.props)?);
        Ok(Fragment { node: input.node.then(transform).described(describe_filter(predicate)), ..input })
    }

    fn project(&mut self, input: Fragment, exprs: &[Expr], schema: &DFSchema, output: &Schema) -> Result<Fragment> {
        if self.must_remember(&input, exprs) {
            return self.remembered_projection(input, exprs, schema);
        }
        let transform = projection(exprs, schema, output, self.props)?;
        let times = exprs.iter().map(|expr| TimeAttribute::of(expr, schema, &input.times)).collect();
        let order = input.order_after(|column| exprs.iter().position(|it| column_index(it, schema) == Some(column)));
        Ok(Fragment { node: input.node.then(transform), is_updating: input.is_updating, times, order })
    }

    /// Adds a column for each of `exprs` after those of `schema`. Also gives the schema with those columns.
    fn append_columns(&mut self, input: Fragment, exprs: &[Expr], schema: &DFSchema) -> Result<(Fragment, SchemaRef)> {
        let mut all = all_columns(schema);
        let mut fields = schema.fields().to_vec();
        for (index, expr) in exprs.iter().enumerate() {
            all.push(expr.clone());
            fields.push(Field::new(index.to_string(), expr.get_type(schema)?, true).into());
        }
        let output = Schema::new(fields);
        Ok((self.project(input, &all, schema, &output)?, nullable(&output)))
    }

    /// Whether an operator over append-only rows gives each result once, when it is final.
    ///
    /// That needs something that makes results final: a frontier, or the end of the input.
    fn gives_final_rows(&self, has_frontier: bool) -> bool {
        self.options.emit != Some(Emit::Changes) && (has_frontier || self.options.input_ends)
    }

    /// Makes the promise of `frontier` hold, by having the sources under it set late rows aside.
    fn rely_on(&mut self, frontier: &Frontier) {
        self.set_late_rows_aside(frontier, &Lateness::Row);
    }

    fn set_late_rows_aside(&mut self, frontier: &Frontier, rule: &Lateness) {
        match frontier {
            Frontier::Event(source) => self.sources[*source].lateness.push(rule.clone()),
            Frontier::Arrival => self.follows_clock = true,
            Frontier::Window(inner, window, _) => self.set_late_rows_aside(inner, &Lateness::Window(window.clone())),
            Frontier::EndOf(inner, _) | Frontier::Shifted(inner, _) => self.rely_on(inner),
            Frontier::OrNull(inner) => self.set_late_rows_aside(inner, rule),
            Frontier::Least(frontiers) => {
                for inner in frontiers {
                    self.set_late_rows_aside(inner, rule);
                }
            }
            // The session operator keeps this promise itself.
            Frontier::Session { id, edge: Edge::Start, .. } => self.tracked_sessions.push(*id),
            Frontier::Session { edge: Edge::End, .. } => {}
        }
    }
}

fn describe_filter(predicate: &Expr) -> String {
    format!("filter {}", expression_list([predicate]))
}

fn nodes_of(fragments: Vec<Fragment>) -> Vec<PlanNode> {
    fragments.into_iter().map(|fragment| fragment.node).collect()
}

/// The node for a `query` that reads no stream.
fn table_node(query: &LogicalPlan) -> Result<PlanNode> {
    loading_node(NodeKind::Table(Box::new(query.clone())), query)
}

/// A node of this `kind` that holds the rows of a bounded `query`.
fn loading_node(kind: NodeKind, query: &LogicalPlan) -> Result<PlanNode> {
    let names: Vec<_> = relations(query)?.iter().map(|relation| relation.table.name.clone()).collect();
    let description = if names.is_empty() { "constant rows".to_owned() } else { format!("table {}", names.join(", ")) };
    Ok(PlanNode::new(kind, Vec::new()).described(description).keeping("its rows", Cleanup::ReadOnce))
}

fn is_of_plain_lists(unnest: &Unnest) -> bool {
    unnest.struct_type_columns.is_empty()
        && unnest.list_type_columns.iter().all(|(_, list)| list.depth == 1)
        && unnest.schema.fields().len() == unnest.input.schema().fields().len()
}
