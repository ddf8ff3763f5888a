//! Parts of a streaming query that run as small bounded queries, over rows that are kept for them.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use parking_lot::Mutex;

use super::columns::{Timing, closing_among};
use super::compile::{Compiler, Flow};
use super::expression::nullable;
use super::outline::ExplainNode;
use crate::operators::{BufferUntilWatermark, Function, Recompute, TimeColumn, batch_of};
use crate::sql::may_fail;
use crate::{Error, Result};

/// Where a bounded plan finds the rows of one input.
#[derive(Clone, Debug)]
pub struct Slot {
    schema: SchemaRef,
    pub batches: Arc<Mutex<Vec<RecordBatch>>>,
}

impl PartitionStream for Slot {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (schema, batches) = (self.schema.clone(), std::mem::take(&mut *self.batches.lock()));
        let renamed =
            batches.into_iter().map(move |batch| Ok(batch_of(&schema, batch.columns().to_vec(), batch.num_rows())?));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), futures::stream::iter(renamed)))
    }
}

/// The rows that one run of a plan may be confined to.
pub struct Partitioning {
    /// Columns of the input, and where they are in the result.
    pub columns: Vec<(usize, usize)>,
    pub what: String,
}

impl Compiler<'_> {
    /// The one node `plan` as a function of its inputs' rows.
    fn function(&mut self, plan: &LogicalPlan) -> Result<Function> {
        self.is_repeatable &= !plan.expressions().iter().any(Expr::is_volatile);
        plan.inputs().iter().for_each(|input| self.note_stored_rows(input.schema().as_arrow()));
        let mut slots = Vec::new();
        let from_slot = |input: LogicalPlan| {
            let numbered = input
                .schema()
                .fields()
                .iter()
                .enumerate()
                .map(|(place, field)| field.as_ref().clone().with_name(place.to_string()));
            let slot = Slot {
                schema: nullable(&datafusion::arrow::datatypes::Schema::new(numbered.collect::<Vec<_>>())),
                batches: Arc::default(),
            };
            let table = StreamingTable::try_new(slot.schema.clone(), vec![Arc::new(slot.clone())])?;
            let named =
                input.schema().iter().enumerate().map(|(place, (table, field))| {
                    ident(place.to_string()).alias_qualified(table.cloned(), field.name())
                });
            let scan =
                LogicalPlanBuilder::scan(format!("input{}", slots.len()), provider_as_source(Arc::new(table)), None)?;
            slots.push(slot);
            Ok(Transformed::yes(scan.project(named.collect::<Vec<Expr>>())?.build()?))
        };
        let plan = plan.clone().map_children(from_slot)?.data.recompute_schema()?;
        Ok((self.settings.function)(plan, slots))
    }

    /// Sets aside the rows on which an argument or a key of `plan` fails. Within it, one would fail them all.
    fn without_failing_rows(&mut self, plan: &LogicalPlan, input: Flow) -> Result<Flow> {
        let (LogicalPlan::Aggregate(_) | LogicalPlan::Window(_) | LogicalPlan::Sort(_), [below]) =
            (plan, &plan.inputs()[..])
        else {
            return Ok(input);
        };
        let (schema, mut fallible) = (below.schema(), Vec::new());
        for expr in plan.expressions() {
            expr.apply(|part| {
                if matches!(
                    part,
                    Expr::Alias(_) | Expr::AggregateFunction(_) | Expr::WindowFunction(_) | Expr::GroupingSet(_)
                ) {
                    return Ok(TreeNodeRecursion::Continue);
                }
                fallible.extend(may_fail(part).then(|| part.clone()));
                Ok(TreeNodeRecursion::Jump)
            })?;
        }
        if fallible.is_empty() {
            return Ok(input);
        }
        let own: Vec<_> = schema.columns().into_iter().map(Expr::Column).collect();
        let (tried, _) = self.append(input, &fallible, schema)?;
        self.project(tried, &own, schema, schema.as_arrow())
    }

    /// Runs the one node `plan` over `inputs`: on each window as it closes, or on each partition as it changes.
    pub fn rerun(
        &mut self,
        plan: &LogicalPlan,
        inputs: Vec<Flow>,
        Partitioning { columns, what }: Partitioning,
    ) -> Result<Flow> {
        let inputs =
            inputs.into_iter().map(|input| self.without_failing_rows(plan, input)).collect::<Result<Vec<_>>>()?;
        let closing = closing_among(&inputs[0].timings, columns.iter().map(|(column, _)| *column));
        let mut timings = vec![Timing::Unknown; plan.schema().fields().len()];
        if let Some(closing) = &closing {
            self.rely_on(&closing.bound);
            columns.iter().for_each(|&(from, to)| timings[to] = inputs[0].timings[from].if_windowed());
        }
        let freed = closing.as_ref().map(|_| "freed as each window closes");
        let (function, input_changes) = (self.function(plan)?, inputs.iter().any(|input| input.is_changing));
        if self.is_final(input_changes, closing.is_some()) {
            let operator = BufferUntilWatermark::new(function, closing, inputs.len());
            self.holds_rows_back = true;
            return Ok(Flow::of(operator, inputs, false, timings, |inputs| {
                ExplainNode::new(what, inputs).keeping("the rows of its input", freed)
            }));
        }
        let (from, to): (Vec<usize>, Vec<usize>) = columns.into_iter().unzip();
        let schemas = plan.inputs().into_iter().map(|input| (input, from.clone())).chain([(plan, to)]);
        let schemas: Vec<_> = schemas.map(|(plan, key)| (nullable(plan.schema().as_arrow()), key)).collect();
        let state = "the rows of its input and of its result";
        Ok(Flow::of(Recompute::new(function, closing, &schemas)?, inputs, true, timings, |inputs| {
            ExplainNode::new(what, inputs).keeping(state, freed)
        }))
    }

    /// Runs the one node `plan`, which keeps its input's columns, on rows once time has passed them, or at the end.
    pub fn defer(
        &mut self,
        plan: &LogicalPlan,
        input: Flow,
        closing: Option<TimeColumn>,
        what: String,
    ) -> Result<Flow> {
        let input = self.without_failing_rows(plan, input)?;
        let mut timings = vec![Timing::Unknown; input.timings.len()];
        if let Some(TimeColumn { column, bound }) = &closing {
            self.rely_on(bound);
            timings[*column] = input.timings[*column].clone();
        }
        let freed = closing.as_ref().map(|_| "freed as time passes");
        let operator = BufferUntilWatermark::new(self.function(plan)?, closing, 1);
        self.holds_rows_back = true;
        Ok(Flow::of(operator, vec![input], false, timings, |inputs| {
            ExplainNode::new(what, inputs).keeping("the rows of its input", freed)
        }))
    }

    /// Runs a node that has no streaming form over all the rows of its inputs.
    pub fn rerun_whole(&mut self, plan: &LogicalPlan) -> Result<Flow> {
        if plan.inputs().is_empty() || matches!(plan, LogicalPlan::RecursiveQuery(_)) {
            return Err(Error::new("WITH RECURSIVE cannot run on a stream")
                .with_help("run with --batch, which reads the stream as a table")
                .at_word("recursive"));
        }
        let inputs = plan.inputs().into_iter().map(|input| self.flow(input)).collect::<Result<_>>()?;
        self.rerun(plan, inputs, Partitioning { columns: Vec::new(), what: plan.display().to_string().to_lowercase() })
    }
}
