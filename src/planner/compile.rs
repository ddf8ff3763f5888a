//! The walk over an optimised plan that builds its pipeline.

use std::collections::BTreeMap;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, TableScan, Unnest};

use super::columns::{Timing, column_of};
use super::expression::{nullable, physical, project};
use super::outline::{ExplainNode, duration, listed};
use super::rerun::Slot;
use super::{Branch, Node, Pipeline, relations};
use crate::Result;
use crate::catalog::{ColumnKind, Relation};
use crate::operators::{Frontier, Function, Lateness, Loaded, Operator, Step, Steps};
use crate::sql::Emit;
use crate::types::sql_name;

pub struct Settings<'a> {
    pub emit: Option<Emit>,
    /// Whether the input will end.
    pub ends: bool,
    /// Whether a later run may go on from its state.
    pub is_durable: bool,
    /// Whether to plan as the first release did, for a statement that goes on from one of its checkpoints. A few
    /// queries keep other state today, which cannot be made from what was stored.
    pub as_first_release: bool,
    pub props: &'a ExecutionProps,
    /// Makes a function of a bounded plan that reads these slots.
    pub function: &'a dyn Fn(LogicalPlan, Vec<Slot>) -> Function,
}

pub fn compile(plan: &LogicalPlan, settings: &Settings) -> Result<Pipeline> {
    let mut compiler = Compiler {
        settings,
        branches: Vec::new(),
        tables: Vec::new(),
        follows_clock: false,
        is_repeatable: true,
        holds_rows_back: false,
        has_endless_panes: false,
        state_settings: Vec::new(),
    };
    let Flow { mut node, is_changing, order, outline, .. } = compiler.flow(plan)?;
    if is_changing && settings.emit == Some(Emit::Final) {
        let way_out = "group by the window_start of a window on a WATERMARK column or on _arrived; or use EMIT CHANGES, or --drain";
        return Err(crate::Error::new("EMIT FINAL would never print: no row of this query is ever final")
            .with_help(way_out)
            .at_word("emit"));
    }
    if is_changing && matches!(&node, Node::Steps(steps, _) if steps.0.iter().any(|it| !matches!(it, Step::Count(_)))) {
        node = Node::Consolidate(Box::new(node));
    }
    compiler.note_watermarks();
    Ok(Pipeline {
        branches: compiler.branches,
        tables: compiler.tables,
        root: node,
        is_changing,
        order,
        follows_clock: compiler.follows_clock,
        is_repeatable: compiler.is_repeatable,
        holds_rows_back: compiler.holds_rows_back,
        has_endless_panes: compiler.has_endless_panes,
        state_settings: compiler.state_settings,
        outline,
    })
}

/// A compiled part of a query.
pub struct Flow {
    pub node: Node,
    pub is_changing: bool,
    pub timings: Vec<Timing>,
    /// The columns by which changing rows are to be shown.
    pub order: Vec<(usize, SortOptions)>,
    pub outline: ExplainNode,
}

impl Flow {
    /// The flow of `operator` over `inputs`. `outline` is given those of the inputs.
    pub fn of(
        operator: impl Operator + 'static,
        inputs: Vec<Self>,
        is_changing: bool,
        timings: Vec<Timing>,
        outline: impl FnOnce(Vec<ExplainNode>) -> ExplainNode,
    ) -> Self {
        let (inputs, outlines) = inputs.into_iter().map(|input| (input.node, input.outline)).unzip();
        let outline = outline(outlines);
        let node = outline.operator(operator, inputs);
        Self { node, is_changing, timings, order: Vec::new(), outline }
    }
}

pub struct Compiler<'a> {
    pub settings: &'a Settings<'a>,
    branches: Vec<Branch>,
    tables: Vec<(LogicalPlan, Loaded)>,
    follows_clock: bool,
    pub is_repeatable: bool,
    pub holds_rows_back: bool,
    pub has_endless_panes: bool,
    state_settings: Vec<String>,
}

pub fn streams(plan: &LogicalPlan) -> Result<Vec<Relation>> {
    Ok(relations(plan)?.into_iter().filter(|it| it.table.options.is_stream).collect())
}

pub fn reads_a_stream(plan: &LogicalPlan) -> Result<bool> {
    Ok(!streams(plan)?.is_empty())
}

impl Compiler<'_> {
    pub fn flow(&mut self, plan: &LogicalPlan) -> Result<Flow> {
        if !reads_a_stream(plan)? {
            let (loaded, outline) = self.load(plan.clone())?;
            let timings = vec![Timing::Unknown; plan.schema().fields().len()];
            return Ok(Flow {
                node: Node::Table(Some(loaded)),
                is_changing: false,
                timings,
                order: Vec::new(),
                outline,
            });
        }
        if let Some(flow) = self.top_by_rank(plan)? {
            return Ok(flow);
        }
        match plan {
            LogicalPlan::TableScan(scan) if let Some(relation) = Relation::of(scan) => Ok(self.scan(scan, relation)),
            LogicalPlan::SubqueryAlias(alias) => self.flow(&alias.input),
            LogicalPlan::Filter(filter) => {
                let input = self.flow(&filter.input)?;
                if input.is_changing && filter.predicate.is_volatile() {
                    return self.remembered_filter(input, &filter.predicate, filter.input.schema());
                }
                self.filter(input, &filter.predicate, filter.input.schema())
            }
            LogicalPlan::Projection(projection) => {
                let input = self.flow(&projection.input)?;
                if input.is_changing && projection.expr.iter().any(Expr::is_volatile) {
                    return self.remembered_projection(input, &projection.expr, projection.input.schema());
                }
                self.project(input, &projection.expr, projection.input.schema(), projection.schema.as_arrow())
            }
            LogicalPlan::Union(union) => {
                let inputs = union.inputs.iter().map(|input| self.flow(input)).collect::<Result<Vec<_>>>()?;
                let least = |column: usize| {
                    inputs
                        .iter()
                        .map(|input| input.timings[column].bound().cloned())
                        .collect::<Option<_>>()
                        .map(Frontier::Least)
                };
                let timings = (0..plan.schema().fields().len()).map(|column| least(column).into()).collect();
                let is_changing = inputs.iter().any(|input| input.is_changing);
                let (nodes, outlines) = inputs.into_iter().map(|input| (input.node, input.outline)).unzip();
                let outline = ExplainNode::new("union all", outlines);
                Ok(self.counted(Flow { node: Node::Union(nodes), is_changing, timings, order: Vec::new(), outline }))
            }
            LogicalPlan::Unnest(unnest) if is_of_plain_lists(unnest) => {
                let lists = unnest.list_type_columns.iter().map(|(column, _)| *column).collect();
                let step = Step::Unnest {
                    lists,
                    keeps_nulls: unnest.options.preserve_nulls(),
                    schema: nullable(unnest.schema.as_arrow()),
                };
                let input = self.flow(&unnest.input)?;
                Ok(self.described(input, &step, "a row for each item".into()))
            }
            LogicalPlan::Aggregate(aggregate) => self.aggregate(plan, aggregate),
            LogicalPlan::Join(join) => self.join(plan, join),
            LogicalPlan::Window(window) => self.over(plan, window),
            LogicalPlan::Sort(sort) => self.sort(plan, sort),
            LogicalPlan::Limit(limit) => self.limit(plan, limit),
            _ => self.rerun_whole(plan),
        }
    }

    /// Notes a setting of an operator. An edit that changes it is refused, since the stored state would not fit.
    pub fn note_setting(&mut self, setting: String) {
        self.state_settings.push(setting);
    }

    /// Notes that an operator stores rows with the columns of `schema`.
    pub fn note_stored_rows(&mut self, schema: &Schema) {
        let types: Vec<_> = schema.fields().iter().map(|field| sql_name(field.data_type())).collect();
        self.note_setting(format!("rows of {}", types.join(", ")));
    }

    /// Notes which watermarks the query relies on, once that is known of every branch.
    fn note_watermarks(&mut self) {
        let column_of = |branch: &Branch| {
            let column = &branch.table.columns[branch.watermark_column()?];
            Some((branch.table.name.clone(), column.field.name().clone()))
        };
        let columns: BTreeMap<String, String> = self.branches.iter().filter_map(column_of).collect();
        let streams = columns.keys().cloned().collect::<Vec<_>>().join(", ");
        for branch in &mut self.branches {
            branch.awaited_streams.clone_from(&streams);
        }
        for (stream, column) in columns {
            self.note_setting(format!("a watermark on {stream}.{column}"));
        }
    }

    /// Has a bounded plan run when the job starts.
    pub fn load(&mut self, plan: LogicalPlan) -> Result<(Loaded, ExplainNode)> {
        let names: Vec<_> = relations(&plan)?.iter().map(|relation| relation.table.name.clone()).collect();
        let what = if names.is_empty() { "constant rows".to_owned() } else { format!("table {}", names.join(", ")) };
        let loaded = Loaded::default();
        self.tables.push((plan, loaded.clone()));
        Ok((loaded.clone(), ExplainNode::of_table(what, loaded)))
    }

    fn scan(&mut self, scan: &TableScan, relation: &Relation) -> Flow {
        let (table, columns) = (relation.table.clone(), relation.project(scan.projection.as_ref()));
        let branch = self.branches.len();
        let timing = |&column: &usize| match &table.columns[column].kind {
            ColumnKind::Arrived => Timing::Bounded(Frontier::Arrival),
            _ => table.watermark.filter(|watermark| watermark.column == column).map(|_| Frontier::Event(branch)).into(),
        };
        let timings = columns.iter().map(timing).collect();
        let names: Vec<_> = columns.iter().map(|&column| table.columns[column].spelling.as_str()).collect();
        let watermark = table
            .watermark
            .map(|it| format!(", watermark {} behind {}", duration(it.delay), table.columns[it.column].spelling));
        let what = format!(
            "stream {} ({}) from {}{}",
            table.name,
            names.join(", "),
            table.options.location,
            watermark.unwrap_or_default()
        );
        let event_times = relation.event_times.clone();
        self.branches.push(Branch {
            table,
            columns,
            event_times,
            steps: Steps::default(),
            lateness: Vec::new(),
            query: 0,
            awaited_streams: String::new(),
        });
        let outline = ExplainNode::new(what, Vec::new());
        self.counted(Flow { node: Node::Branch(branch), is_changing: false, timings, order: Vec::new(), outline })
    }

    pub fn filter(&mut self, input: Flow, predicate: &Expr, schema: &DFSchema) -> Result<Flow> {
        if self.must_remember(&input, std::slice::from_ref(predicate)) {
            return self.remembered_filter(input, predicate, schema);
        }
        let step = Step::Filter(physical(predicate, schema, self.settings.props)?);
        Ok(self.described(input, &step, format!("filter {}", listed([predicate]))))
    }

    pub fn project(&mut self, input: Flow, exprs: &[Expr], schema: &DFSchema, output: &Schema) -> Result<Flow> {
        if self.must_remember(&input, exprs) {
            return self.remembered_projection(input, exprs, schema);
        }
        let step = project(exprs, schema, output, self.settings.props)?;
        let timings = exprs.iter().map(|expr| Timing::of(expr, schema, &input.timings)).collect();
        let place = |column: usize| exprs.iter().position(|expr| column_of(expr, schema) == Some(column));
        let order = input.order.iter().map_while(|&(column, options)| Some((place(column)?, options))).collect();
        Ok(Flow { timings, order, ..self.then(input, &step) })
    }

    /// Adds a column for each of `exprs` after those of `schema`, and gives the whole schema.
    pub fn append(&mut self, input: Flow, exprs: &[Expr], schema: &DFSchema) -> Result<(Flow, SchemaRef)> {
        let all: Vec<Expr> = schema.columns().into_iter().map(Expr::Column).chain(exprs.iter().cloned()).collect();
        let field = |(place, expr): (usize, &Expr)| Ok(Field::new(format!("{place}"), expr.get_type(schema)?, true));
        let added = exprs.iter().enumerate().map(field).collect::<Result<Vec<_>>>()?;
        let output =
            Schema::new(schema.fields().iter().map(|field| field.as_ref().clone()).chain(added).collect::<Vec<_>>());
        Ok((self.project(input, &all, schema, &output)?, nullable(&output)))
    }

    /// Whether an operator gives each row once, when it is final. That needs an input that only
    /// grows, and something that makes rows final: time, if it `closes` them, or the input's end.
    pub fn is_final(&self, input_changes: bool, closes: bool) -> bool {
        !input_changes && self.settings.emit != Some(Emit::Changes) && (closes || self.settings.ends)
    }

    /// Makes `bound` hold, by having the branches under it set late rows aside.
    pub fn rely_on(&mut self, bound: &Frontier) {
        self.set_aside(bound, &Lateness::Row);
    }

    fn set_aside(&mut self, bound: &Frontier, rule: &Lateness) {
        match bound {
            Frontier::Event(branch) => self.branches[*branch].lateness.push(rule.clone()),
            Frontier::Arrival => self.follows_clock = true,
            Frontier::Window(inner, window, _) => self.set_aside(inner, &Lateness::Window(window.clone())),
            Frontier::EndOf(inner, _) | Frontier::Shifted(inner, _) => self.rely_on(inner),
            Frontier::Least(all) => all.iter().for_each(|bound| self.set_aside(bound, rule)),
            Frontier::OrNull(inner) => self.set_aside(inner, rule),
            Frontier::Session(..) => {}
        }
    }

    /// Adds `step` after `flow`, in its branches where nothing stands between.
    pub fn then(&mut self, flow: Flow, step: &Step) -> Flow {
        Flow { node: self.add_step(flow.node, step), ..flow }
    }

    /// As [`Self::then`], with a line in the outline.
    fn described(&mut self, flow: Flow, step: &Step, what: String) -> Flow {
        let flow = self.then(flow, step);
        self.counted(Flow { outline: ExplainNode::new(what, vec![flow.outline]), ..flow })
    }

    /// Has the rows of `flow` counted for the first line of its outline.
    pub fn counted(&mut self, flow: Flow) -> Flow {
        let count = Step::Count(flow.outline.meter());
        self.then(flow, &count)
    }

    fn add_step(&mut self, node: Node, step: &Step) -> Node {
        match node {
            Node::Branch(branch) => {
                self.branches[branch].steps.0.push(step.clone());
                node
            }
            Node::Union(inputs) => Node::Union(inputs.into_iter().map(|input| self.add_step(input, step)).collect()),
            Node::Steps(mut steps, input) => {
                steps.0.push(step.clone());
                Node::Steps(steps, input)
            }
            other => Node::Steps(Steps(vec![step.clone()]), Box::new(other)),
        }
    }
}

fn is_of_plain_lists(unnest: &Unnest) -> bool {
    unnest.struct_type_columns.is_empty()
        && unnest.list_type_columns.iter().all(|(_, list)| list.depth == 1)
        && unnest.schema.fields().len() == unnest.input.schema().fields().len()
}
