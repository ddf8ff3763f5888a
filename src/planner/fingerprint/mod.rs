//! The fingerprint of a plan's state. A job goes on from its checkpoint only with a plan that has the same one.
//!
//! It covers what the stored state depends on: the streams and their watermarks, each operator with its kind, keys,
//! expressions and stored types, and the rows of an updating result. It leaves out aliases, the rows and filters of
//! tables, and filters that come before the first operator, so those may be edited. On a stream that deletes rows, it
//! covers those filters too.
//!
//! Its expressions are those of the optimised plan, so they change when a function is reworded or DataFusion simplifies
//! in another way. A statement therefore also goes on if its SQL is the same, and so is the **outline** of its plan. That
//! is the fingerprint with each scalar expression reduced to the columns that it reads. It still tells which operators
//! there are, what types they store, and what each stored column is made from.
//!
//! Checkpoints store its digests. Any change to how they are made refuses the checkpoints that exist.

mod lineage;
mod selection;
mod term;

use std::collections::BTreeSet;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{JoinType, LogicalPlan};

pub use self::selection::Selections;
use self::term::Term;
use super::operator_spec::OperatorSpec;
use super::plan::{NodeKind, PlanNode, StreamingPlan};
use super::prepare::reads_a_stream;
use crate::Result;
use crate::sql::workarounds::Barrier;
use crate::types::sql_name;

/// How much of a definition a message quotes, in characters.
const MAX_QUOTED_LENGTH: usize = 300;

#[derive(Clone, Debug, Default)]
pub struct Fingerprint {
    parts: Vec<StateDependency>,
    /// The digest of the outline of each part.
    outline: Vec<u64>,
}

/// One thing that the state depends on.
#[derive(Clone, Debug)]
struct StateDependency {
    /// Only this is stored, since the SQL that it stands for may hold secrets.
    digest: u64,
    change: Change,
}

/// What has been edited, if a checkpoint lacks some part of a fingerprint.
#[derive(Clone, Debug)]
pub enum Change {
    /// The plan now needs state for what this text defines.
    Definition(String),
    OrderOrLimit,
    /// The kind of an operator, its version or its keys.
    Operator,
}

impl Change {
    pub(super) fn definition(text: &str) -> Self {
        Self::Definition(text.chars().take(MAX_QUOTED_LENGTH).collect())
    }
}

impl Fingerprint {
    pub fn of(plan: &StreamingPlan) -> Result<Self> {
        let mut fingerprint = Self::default();
        let streams: BTreeSet<&str> = plan.sources.iter().map(|source| source.table.name.as_str()).collect();
        fingerprint.define(Term::phrase([Term::word("reading"), Term::list(streams.into_iter().map(Term::word))]));

        // What was written comes before what follows from it, since a message names the first part that differs.
        let nodes = plan.nodes();
        for logical in nodes.iter().flat_map(|node| &node.defined_by) {
            let definition = lineage::definition(logical)?;
            if matches!(logical, LogicalPlan::Sort(_)) {
                fingerprint.add(&definition, Change::OrderOrLimit);
            } else {
                fingerprint.define(definition);
            }
        }
        // A row must be retracted as it was inserted.
        if plan.is_updating {
            fingerprint.define(Term::phrase([Term::word("giving"), lineage::rows(&plan.logical)?]));
        }
        for node in nodes {
            fingerprint.add_settings(node)?;
        }

        let mut watermarks = BTreeSet::new();
        for source in &plan.sources {
            if let Some(column) = source.watermark_column() {
                watermarks.insert(format!("{}.{}", source.table.name, source.table.columns[column].field.name()));
            }
        }
        for column in watermarks {
            fingerprint.define(Term::word(format!("a watermark on {column}")));
        }
        if plan.is_updating {
            fingerprint.add_conditions_on_groups(&plan.unoptimized)?;
        }
        fingerprint.add_lookups_below_aggregates(&plan.logical)?;
        if plan.sources.iter().any(|source| source.table.is_updating()) {
            fingerprint.add_filters(&plan.logical)?;
        }
        Ok(fingerprint)
    }

    pub fn digests(&self) -> Vec<u64> {
        self.parts.iter().map(|part| part.digest).collect()
    }

    /// One digest of its outline, and of the `sql` that its plan was made from.
    pub fn digest_as_written(&self, sql: &str) -> u64 {
        let outline = Term::list(self.outline.iter().map(|digest| Term::word(digest.to_string())));
        Term::phrase([Term::word(sql), outline]).digest()
    }

    /// What tells it from the `stored` digests of another. `None` if it only lacks parts, or has them in another order.
    pub fn change_from(&self, stored: &[u64]) -> Option<&Change> {
        let mut changes = self.parts.iter().filter(|part| !stored.contains(&part.digest)).map(|part| &part.change);
        changes.clone().find(|change| !matches!(change, Change::Operator)).or(changes.next())
    }

    pub(super) fn push(&mut self, digest: u64, change: Change) {
        self.parts.push(StateDependency { digest, change });
    }

    fn define(&mut self, term: Term) {
        self.add(&term, Change::definition(term.text()));
    }

    fn add(&mut self, term: &Term, change: Change) {
        self.push(term.digest(), change);
        self.outline.push(term.outline_digest());
    }

    /// Adds each condition on the groups of an aggregate, in the query as it was `written`.
    ///
    /// The optimiser moves a condition on keys down to the stream, where an edit of it would leave groups half counted.
    fn add_conditions_on_groups(&mut self, written: &LogicalPlan) -> Result<()> {
        let is_on_groups = |node: &LogicalPlan| matches!(node, LogicalPlan::Filter(_)) && gives_groups(node);
        for filter in nodes_on_streams(written, is_on_groups)? {
            self.define(Term::phrase([Term::word("the groups,"), lineage::operation(filter)?]));
        }
        Ok(())
    }

    /// Adds each filter on a stream's rows. A delete must pass just the filters that its insert passed.
    fn add_filters(&mut self, logical: &LogicalPlan) -> Result<()> {
        for filter in nodes_on_streams(logical, |node| matches!(node, LogicalPlan::Filter(_)))? {
            self.define(Term::phrase([Term::word("the changes,"), lineage::operation(filter)?]));
        }
        Ok(())
    }

    /// Adds each join with a table whose rows an aggregate sums up. It has no state, but decides what a sum means.
    fn add_lookups_below_aggregates(&mut self, logical: &LogicalPlan) -> Result<()> {
        for aggregate in nodes_on_streams(logical, |node| matches!(node, LogicalPlan::Aggregate(_)))? {
            for node in nodes_on_streams(aggregate, |node| matches!(node, LogicalPlan::Join(_)))? {
                // The other kinds are filters, which may be edited.
                if let LogicalPlan::Join(join) = node
                    && matches!(join.join_type, JoinType::Inner | JoinType::Left | JoinType::Right)
                    && !(reads_a_stream(&join.left)? && reads_a_stream(&join.right)?)
                {
                    self.define(Term::phrase([Term::word("an aggregate of the"), lineage::operation(node)?]));
                }
            }
        }
        Ok(())
    }

    /// Adds what the state depends on in `node` itself, beside the logical nodes that define it.
    fn add_settings(&mut self, node: &PlanNode) -> Result<()> {
        match &node.kind {
            NodeKind::Operator(spec) => self.add_operator(spec, node.inputs.len())?,
            // The rows that an operator gave before an edit do not come again, to be joined in the new way.
            NodeKind::LookupJoin(join) => {
                if node.post_order().iter().any(|below| below.operator_spec().is_some()) {
                    let kind = lineage::join_name(join.join_type);
                    self.define(Term::word(format!("a {kind} of a result with a table")));
                }
            }
            NodeKind::Source(_)
            | NodeKind::Table(_)
            | NodeKind::Union
            | NodeKind::Transform(_)
            | NodeKind::Consolidate => {}
        }
        Ok(())
    }

    fn add_operator(&mut self, spec: &OperatorSpec, input_count: usize) -> Result<()> {
        match spec {
            OperatorSpec::FinalAggregate { aggregation, .. }
            | OperatorSpec::UpdatingAggregate { aggregation, .. }
            | OperatorSpec::QuantileAggregate { aggregation, .. } => {
                self.add_stored_rows(&aggregation.partial);
            }
            OperatorSpec::RetractingAggregate { input, .. } => self.add_stored_rows(input),
            OperatorSpec::HopAggregate { grouping, .. } | OperatorSpec::SessionAggregate { grouping, .. } => {
                self.add_stored_rows(&grouping.aggregation.partial);
            }
            OperatorSpec::DistinctFilter { input, distincts, .. } => {
                let values: Vec<usize> = distincts.iter().map(|distinct| distinct.value).collect();
                self.add_stored_rows(&input.project(&values)?);
            }
            OperatorSpec::Join { spec, .. } => {
                for side in &spec.sides {
                    self.add_stored_rows(&side.input);
                }
            }
            OperatorSpec::NotIn(sides) => {
                for side in sides {
                    self.add_stored_rows(&side.input);
                }
            }
            OperatorSpec::TopN(spec) => {
                self.add_stored_rows(&spec.input);
                self.define(Term::word(format!("the rows ranked {} to {}", spec.ranks.start(), spec.ranks.end())));
            }
            OperatorSpec::Over(spec) => self.add_stored_rows(&spec.input),
            OperatorSpec::UpdatingOver(spec) => self.add_stored_rows(&spec.output),
            OperatorSpec::BufferUntilWatermark(rerun) | OperatorSpec::Recompute(rerun) => {
                for input in rerun.node.inputs() {
                    self.add_stored_rows(input.schema().as_arrow());
                }
            }
            OperatorSpec::Materialize { schema } => self.add_stored_rows(schema),
            // The join above a table stores the same rows, and a limit stores none.
            OperatorSpec::ReloadedTable { .. } | OperatorSpec::Limit { .. } => {}
        }
        // An expression's lineage has the exact percentile in place of an approximate one.
        for (call, statistics) in spec.aggregation().iter().flat_map(|it| it.statistics.iter().enumerate()) {
            if let Some(accuracy) = statistics.as_ref().and_then(|statistics| statistics.accuracy) {
                self.define(Term::word(format!("a sketch with an accuracy of {accuracy} for aggregate {}", call + 1)));
            }
        }
        let kind = spec.kind();
        let mut identity = vec![Term::word(kind.name), Term::word(kind.version.to_string())];
        for input in 0..input_count {
            identity.push(Term::list(spec.key_columns(input).iter().map(|column| Term::word(column.to_string()))));
        }
        self.add(&Term::phrase(identity), Change::Operator);
        Ok(())
    }

    fn add_stored_rows(&mut self, schema: &Schema) {
        let types: Vec<_> = schema.fields().iter().map(|field| sql_name(field.data_type())).collect();
        self.define(Term::word(format!("rows of {}", types.join(", "))));
    }
}

/// The nodes of `plan` that are wanted and read a stream.
fn nodes_on_streams(plan: &LogicalPlan, is_wanted: impl Fn(&LogicalPlan) -> bool) -> Result<Vec<&LogicalPlan>> {
    let mut nodes = Vec::new();
    plan.apply(|node| {
        if is_wanted(node) && reads_a_stream(node)? {
            nodes.push(node);
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(nodes)
}

/// Whether each row of `plan` is a group of an aggregate.
fn gives_groups(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Aggregate(_) => true,
        LogicalPlan::Filter(_) | LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => {
            gives_groups(plan.inputs()[0])
        }
        _ => Barrier::of(plan).is_some_and(|barrier| gives_groups(&barrier.input)),
    }
}
