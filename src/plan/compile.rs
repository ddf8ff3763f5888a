//! The walk over an optimised plan that builds its pipeline.

use datafusion::common::DFSchema;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::{Aggregate, Expr, FetchType, LogicalPlan, SkipType, TableScan};

use super::expression::{physical, project};
use super::{Branch, Node, Pipeline, aggregate};
use crate::catalog::{ColumnKind, Relation};
use crate::operator::{Bound, ChangingAggregate, Closing, FinalAggregate, Lateness, Limit, Operator, Step, Steps};
use crate::sql::{Edge, Emit, WindowEdge};
use crate::{Error, Result};

/// The pipeline of `plan`. `ends` says whether its input will.
pub fn compile(plan: &LogicalPlan, emit: Option<Emit>, ends: bool, props: &ExecutionProps) -> Result<Pipeline> {
    let mut compiler = Compiler { props, emit, ends, branches: Vec::new(), follows_clock: false };
    let flow = compiler.flow(plan)?;
    if flow.is_changing && emit == Some(Emit::Final) {
        return Err(Error::new("no row of this query is ever final")
            .with_help("group by the window_start of a TUMBLE on a WATERMARK column or _arrived; or use EMIT CHANGES, or --drain")
            .at_word("emit"));
    }
    let Compiler { branches, follows_clock, .. } = compiler;
    Ok(Pipeline { branches, root: flow.node, is_changing: flow.is_changing, follows_clock })
}

/// A compiled part of a query.
struct Flow {
    node: Node,
    is_changing: bool,
    /// For each column, what time promises about it.
    bounds: Vec<Option<Bound>>,
}

struct Compiler<'a> {
    props: &'a ExecutionProps,
    emit: Option<Emit>,
    ends: bool,
    branches: Vec<Branch>,
    follows_clock: bool,
}

impl Compiler<'_> {
    fn flow(&mut self, plan: &LogicalPlan) -> Result<Flow> {
        match plan {
            LogicalPlan::TableScan(scan) => self.scan(scan),
            LogicalPlan::SubqueryAlias(alias) => self.flow(&alias.input),
            LogicalPlan::Filter(filter) => {
                let input = self.flow(&filter.input)?;
                let step = Step::Filter(physical(&filter.predicate, filter.input.schema(), self.props)?);
                Ok(Flow { node: self.then(input.node, step), ..input })
            }
            LogicalPlan::Projection(projection) => {
                let (input, schema) = (self.flow(&projection.input)?, projection.input.schema());
                let step = project(&projection.expr, schema, projection.schema.as_arrow(), self.props)?;
                let bounds = projection.expr.iter().map(|expr| bound_of(expr, schema, &input.bounds)).collect();
                Ok(Flow { node: self.then(input.node, step), bounds, is_changing: input.is_changing })
            }
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Limit(limit) => {
                match (self.flow(&limit.input)?, limit.get_skip_type()?, limit.get_fetch_type()?) {
                    (input @ Flow { is_changing: false, .. }, SkipType::Literal(skip), FetchType::Literal(fetch)) => {
                        let limit = Limit { skip, fetch: fetch.unwrap_or(usize::MAX) };
                        Ok(Flow { node: Node::Operator(Box::new(limit), vec![input.node]), ..input })
                    }
                    _ => Err(refusal("LIMIT over changing rows", "limit")),
                }
            }
            LogicalPlan::Sort(_) => Err(refusal("ORDER BY", "order")),
            LogicalPlan::Join(_) => Err(refusal("JOIN", "join")),
            LogicalPlan::Union(_) => Err(refusal("UNION", "union")),
            LogicalPlan::Window(_) => Err(refusal("OVER", "over")),
            other => Err(refusal(&other.display().to_string(), "select")),
        }
    }

    fn scan(&mut self, scan: &TableScan) -> Result<Flow> {
        let relation = Relation::of(scan).ok_or_else(|| refusal("this table", scan.table_name.table()))?;
        let (table, columns) = (relation.table.clone(), relation.project(scan.projection.as_ref()));
        let branch = self.branches.len();
        let bound = |&column: &usize| match &table.columns[column].kind {
            ColumnKind::Arrived => Some(Bound::Arrival),
            _ => table.watermark.filter(|watermark| watermark.column == column).map(|_| Bound::Event(branch)),
        };
        let bounds = columns.iter().map(bound).collect();
        let event_times = relation.event_times.clone();
        self.branches.push(Branch { table, columns, event_times, steps: Steps::default(), lateness: Vec::new() });
        Ok(Flow { node: Node::Branch(branch), is_changing: false, bounds })
    }

    fn aggregate(&mut self, plan: &Aggregate) -> Result<Flow> {
        let input = self.flow(&plan.input)?;
        if input.is_changing {
            return Err(refusal("an aggregate of changing rows", "group"));
        }
        let mut bounds: Vec<_> =
            plan.group_expr.iter().map(|key| bound_of(key, plan.input.schema(), &input.bounds)).collect();
        bounds.iter_mut().for_each(|bound| drop(bound.take_if(|bound| bound.window_size().is_none())));
        let closing =
            bounds.iter().enumerate().find_map(|(column, bound)| Some(Closing { column, bound: bound.clone()? }));
        if let Some(closing) = &closing {
            self.rely_on(&closing.bound);
        }
        bounds.resize(plan.schema.fields().len(), None);

        let (evaluate, aggregation) = aggregate::lower(plan, self.props)?;
        let node = self.then(input.node, evaluate);
        let node = self.then(node, Step::PreAggregate(aggregation.clone()));
        let is_changing = self.emit == Some(Emit::Changes) || (closing.is_none() && !self.ends);
        let operator: Box<dyn Operator> = match is_changing {
            true => Box::new(ChangingAggregate::new(aggregation, closing)?),
            false => Box::new(FinalAggregate::new(aggregation, closing)),
        };
        Ok(Flow { node: Node::Operator(operator, vec![node]), is_changing, bounds })
    }

    /// Makes `bound` hold, by having the branches under it set late rows aside.
    fn rely_on(&mut self, bound: &Bound) {
        match bound {
            Bound::Arrival => self.follows_clock = true,
            Bound::Event(_) => {}
            Bound::WindowStart(inner, window) | Bound::WindowEnd(inner, window) => match **inner {
                Bound::Event(branch) => self.branches[branch].lateness.push(Lateness::Window(window.clone())),
                _ => self.rely_on(inner),
            },
        }
    }

    /// Adds `step` after `node`, in its branch if nothing stands between.
    fn then(&mut self, node: Node, step: Step) -> Node {
        match node {
            Node::Branch(branch) => {
                self.branches[branch].steps.0.push(step);
                node
            }
            Node::Steps(mut steps, input) => {
                steps.0.push(step);
                Node::Steps(steps, input)
            }
            other => Node::Steps(Steps(vec![step]), Box::new(other)),
        }
    }
}

fn bound_of(expr: &Expr, schema: &DFSchema, bounds: &[Option<Bound>]) -> Option<Bound> {
    match expr {
        Expr::Alias(alias) => bound_of(&alias.expr, schema, bounds),
        Expr::Column(column) => bounds[schema.maybe_index_of_column(column)?].clone(),
        _ => {
            let (function, time) = WindowEdge::of(expr)?;
            let (inner, window) = (Box::new(bound_of(time, schema, bounds)?), function.window.clone());
            Some(if function.edge == Edge::Start {
                Bound::WindowStart(inner, window)
            } else {
                Bound::WindowEnd(inner, window)
            })
        }
    }
}

fn refusal(clause: &str, word: &str) -> Error {
    Error::new(format!("{clause} cannot run on a stream"))
        .with_help("run with --batch, which reads the stream as a table")
        .at_word(word)
}
