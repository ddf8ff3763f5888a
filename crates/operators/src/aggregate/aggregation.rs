//! A `GROUP BY` over DataFusion's accumulators: from rows to partials, and from partials to results.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{SortColumn, lexsort_to_indices, take, take_arrays};
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion_expr::{EmitTo, GroupsAccumulator};
use datafusion_physical_expr::GroupsAccumulatorAdapter;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use datafusion_physical_plan::aggregates::group_values::new_group_values;
use datafusion_physical_plan::aggregates::order::GroupOrdering;
use weir_core::Result;
use weir_core::batch::batch_of;

use super::group_ids::assign_group_ids;
use super::group_table::GroupTable;

/// Fewer partials than this are never worth merging early.
const MIN_PARTIALS_TO_MERGE: usize = 16;

/// One aggregate function, and where its inputs are among the columns.
#[derive(Clone, Debug)]
pub struct AggregateCall {
    /// The function. The expressions of its arguments are not evaluated here.
    pub function: Arc<AggregateFunctionExpr>,
    /// The columns of its arguments, and then those that its `ORDER BY` sorts on.
    pub arguments: Range<usize>,
    /// The boolean column of its `FILTER`.
    pub filter: Option<usize>,
}

impl AggregateCall {
    pub(super) fn accumulator(&self) -> Result<Box<dyn GroupsAccumulator>> {
        if self.function.groups_accumulator_supported() {
            return Ok(self.function.create_groups_accumulator()?);
        }
        let function = self.function.clone();
        Ok(Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator())))
    }

    /// The columns of its state for the rows of `batch`, each of which is in the group that `group_ids` says.
    fn accumulate(&self, batch: &RecordBatch, group_ids: &[usize], group_count: usize) -> Result<Vec<ArrayRef>> {
        let mut accumulator = self.accumulator()?;
        let values = &batch.columns()[self.arguments.clone()];
        let filter = self.filter.map(|column| batch.column(column));
        let order = self.function.order_bys();
        if order.is_empty() {
            accumulator.update_batch(values, group_ids, filter.map(AsArray::as_boolean), group_count)?;
        } else {
            let mut sort_columns = Vec::new();
            for (values, sort) in values[values.len() - order.len()..].iter().zip(order) {
                sort_columns.push(SortColumn { values: values.clone(), options: Some(sort.options) });
            }
            let rows = lexsort_to_indices(&sort_columns, None)?;
            let values = take_arrays(values, &rows, None)?;
            let group_ids: Vec<usize> = rows.values().iter().map(|&row| group_ids[row as usize]).collect();
            let filter = filter.map(|filter| take(filter, &rows, None)).transpose()?;
            accumulator.update_batch(&values, &group_ids, filter.as_ref().map(AsArray::as_boolean), group_count)?;
        }
        Ok(accumulator.state(EmitTo::All)?)
    }
}

/// What is taken out of accumulators.
#[derive(Clone, Copy)]
pub(super) enum Emit {
    /// Their states, which make a partial.
    Partial,
    /// Their values, which make rows of the result.
    Results,
}

impl Emit {
    /// This empties the `accumulator`.
    pub fn columns(self, accumulator: &mut dyn GroupsAccumulator) -> Result<Vec<ArrayRef>> {
        Ok(match self {
            Self::Partial => accumulator.state(EmitTo::All)?,
            Self::Results => vec![accumulator.evaluate(EmitTo::All)?],
        })
    }

    pub fn schema(self, aggregation: &Aggregation) -> &SchemaRef {
        match self {
            Self::Partial => &aggregation.partial,
            Self::Results => &aggregation.output,
        }
    }
}

/// A `GROUP BY` over batches that start with the key columns. It holds no rows.
#[derive(Debug)]
pub struct Aggregation {
    /// The key columns.
    pub keys: SchemaRef,
    /// The key columns, and then the state of each call.
    pub partial: SchemaRef,
    /// The key columns, and then the value of each call.
    pub output: SchemaRef,
    /// The aggregate functions.
    pub calls: Vec<AggregateCall>,
    /// For each call, its columns in a partial.
    pub(super) state_columns: Vec<Range<usize>>,
}

impl Aggregation {
    /// The keys are the first `key_count` columns of `output`.
    pub fn new(key_count: usize, calls: Vec<AggregateCall>, output: SchemaRef) -> Result<Self> {
        let keys = &output.fields()[..key_count];
        let mut partial = keys.to_vec();
        let mut state_columns = Vec::new();
        for call in &calls {
            // An accumulator that cannot be made should fail now, before any input is read.
            call.accumulator()?;
            let start = partial.len();
            for (index, field) in call.function.state_fields()?.iter().enumerate() {
                partial.push(Field::new(format!("state {start}.{index}"), field.data_type().clone(), true).into());
            }
            state_columns.push(start..partial.len());
        }
        Ok(Self { keys: Schema::new(keys).into(), partial: Schema::new(partial).into(), output, calls, state_columns })
    }

    /// How many key columns there are.
    pub fn key_count(&self) -> usize {
        self.keys.fields().len()
    }

    /// The partial for the rows of `batch`.
    pub fn pre_aggregate(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        if batch.num_rows() == 0 {
            return Ok(RecordBatch::new_empty(self.partial.clone()));
        }
        let keys = &batch.columns()[..self.key_count()];
        let mut group_ids = Vec::new();
        let group_count;
        let mut columns;
        if let Some(groups) = assign_group_ids(keys, batch.num_rows()) {
            group_ids = groups.ids;
            group_count = groups.first_rows.len();
            columns = take_arrays(keys, &UInt32Array::from(groups.first_rows), None)?;
        } else {
            let mut table = new_group_values(self.keys.clone(), &GroupOrdering::None)?;
            table.intern(keys, &mut group_ids)?;
            group_count = table.len();
            columns = table.emit(EmitTo::All)?;
        }
        for call in &self.calls {
            columns.extend(call.accumulate(batch, &group_ids, group_count)?);
        }
        batch_of(&self.partial, columns, group_count)
    }

    /// One partial, with each key once, for all of `partials`.
    pub fn merge<'a>(self: &Arc<Self>, partials: impl IntoIterator<Item = &'a RecordBatch>) -> Result<RecordBatch> {
        let mut table = GroupTable::new(self)?;
        for partial in partials {
            table.merge(partial)?;
        }
        table.into_partial()
    }

    /// Replaces a growing list of `partials` by their merge, once there are many and the later ones outweigh the first.
    ///
    /// The first is the last merge. To wait until they outweigh it keeps many keys from costing quadratic time.
    pub fn merge_if_due(self: &Arc<Self>, partials: &mut Vec<RecordBatch>) -> Result<()> {
        if partials.len() < MIN_PARTIALS_TO_MERGE {
            return Ok(());
        }
        let later_rows: usize = partials[1..].iter().map(RecordBatch::num_rows).sum();
        if later_rows >= partials[0].num_rows() {
            *partials = vec![self.merge(partials.iter())?];
        }
        Ok(())
    }

    /// Merges each row of `partial` into the group that `group_ids` says. The groups have the keys of the rows of
    /// `groups`.
    ///
    /// Every group must get a row: DataFusion's accumulators take a batch with no NULLs to have a value for each.
    pub(super) fn merge_into_groups(
        &self,
        groups: &RecordBatch,
        partial: &RecordBatch,
        group_ids: &[usize],
        emit: Emit,
    ) -> Result<RecordBatch> {
        let mut columns = groups.columns()[..self.key_count()].to_vec();
        for (call, state) in self.calls.iter().zip(&self.state_columns) {
            let mut accumulator = call.accumulator()?;
            accumulator.merge_batch(&partial.columns()[state.clone()], group_ids, groups.num_rows())?;
            columns.extend(emit.columns(accumulator.as_mut())?);
        }
        batch_of(emit.schema(self), columns, groups.num_rows())
    }

    /// The results of a `partial` in which no key stands twice.
    pub(super) fn evaluate(&self, partial: &RecordBatch) -> Result<RecordBatch> {
        if partial.num_rows() == 0 {
            return Ok(RecordBatch::new_empty(self.output.clone()));
        }
        let group_ids = Vec::from_iter(0..partial.num_rows());
        self.merge_into_groups(partial, partial, &group_ids, Emit::Results)
    }

    /// The one result row of an aggregation with no keys, when it has had no input.
    pub(super) fn result_of_no_rows(&self) -> Result<RecordBatch> {
        let mut columns = Vec::new();
        for call in &self.calls {
            columns.push(call.function.create_accumulator()?.evaluate()?.to_array()?);
        }
        batch_of(&self.output, columns, 1)
    }
}
