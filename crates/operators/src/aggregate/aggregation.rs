//! A `GROUP BY` over DataFusion's accumulators: from rows to partials, and from partials to results.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{SortColumn, concat_batches, lexsort_to_indices, take, take_arrays};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion_expr::{EmitTo, GroupsAccumulator};
use datafusion_physical_expr::GroupsAccumulatorAdapter;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use weir_core::Result;
use weir_core::batch::batch_of;

use super::counted::Statistics;
use super::distinct_values::{DistinctValues, with_own_text};
use super::group_ids::{group_rows, keys_hardly_repeat};
use super::in_place::is_in_place;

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

    /// Merges each row of the columns of its `state` into the group that `group_ids` says.
    fn merge(&self, state: &[ArrayRef], group_ids: &[usize], group_count: usize, emit: Emit) -> Result<Vec<ArrayRef>> {
        let mut accumulator = self.accumulator()?;
        accumulator.merge_batch(state, group_ids, group_count)?;
        Ok(match emit {
            Emit::Partial => accumulator.state(EmitTo::All)?,
            Emit::Results => vec![accumulator.evaluate(EmitTo::All)?],
        })
    }

    fn filter_in<'a>(&self, batch: &'a RecordBatch) -> Option<&'a BooleanArray> {
        self.filter.map(|column| batch.column(column).as_boolean())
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
    /// For each call, what it gives in place of the list of its values, if anything. A partial has the whole list.
    pub statistics: Vec<Option<Arc<Statistics>>>,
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
        let (keys, partial) = (Schema::new(keys).into(), Schema::new(partial).into());
        Ok(Self { keys, partial, output, statistics: vec![None; calls.len()], calls, state_columns })
    }

    /// How many key columns there are.
    pub fn key_count(&self) -> usize {
        self.keys.fields().len()
    }

    /// Whether a sketch stands for the values of some call.
    pub fn has_sketch(&self) -> bool {
        self.statistics.iter().flatten().any(|statistics| statistics.accuracy.is_some())
    }

    /// The aggregation of just the `calls` with these indices, with no keys. The state of one that has statistics is
    /// a sketch, which [`Self::with_sketches`] makes.
    pub(super) fn of_calls(&self, calls: &[usize]) -> Result<Self> {
        let columns: Vec<usize> = calls.iter().map(|call| self.key_count() + call).collect();
        let statistics: Vec<_> = calls.iter().map(|&call| self.statistics[call].clone()).collect();
        let calls = calls.iter().map(|&call| self.calls[call].clone()).collect();
        let plain = Self::new(0, calls, self.output.project(&columns)?.into())?;
        let mut partial = plain.partial.fields().to_vec();
        for (columns, _) in plain.state_columns.iter().zip(&statistics).filter(|(_, it)| it.is_some()) {
            partial[columns.start] = Field::new("sketch", DataType::LargeBinary, true).into();
        }
        Ok(Self { partial: Schema::new(partial).into(), statistics, ..plain })
    }

    /// The `states` of its calls, with a sketch in place of the list of each that has statistics.
    pub(super) fn with_sketches(&self, mut states: Vec<ArrayRef>) -> Result<Vec<ArrayRef>> {
        for (call, statistics) in self.statistics.iter().enumerate() {
            if let Some(statistics) = statistics {
                let state = &mut states[self.state_range(call).start];
                *state = statistics.sketches_of(state)?;
            }
        }
        Ok(states)
    }

    /// `results` that have whole lists, as in format 1, with the statistics in their place.
    pub(super) fn with_statistics(&self, results: RecordBatch) -> Result<RecordBatch> {
        let mut columns = results.columns().to_vec();
        for (column, statistics) in columns.iter_mut().skip(self.key_count()).zip(&self.statistics) {
            if let Some(statistics) = statistics {
                *column = statistics.evaluate(&statistics.sketches_of(column)?)?;
            }
        }
        batch_of(&self.output, columns, results.num_rows())
    }

    /// The columns of the state of a `call`, among those that follow the keys of a partial.
    pub(super) fn state_range(&self, call: usize) -> Range<usize> {
        let columns = &self.state_columns[call];
        columns.start - self.key_count()..columns.end - self.key_count()
    }

    pub(super) fn state_types(&self, call: usize) -> Vec<DataType> {
        self.state_columns[call].clone().map(|column| self.partial.field(column).data_type().clone()).collect()
    }

    /// The columns of `batch`, a partial or a result, that follow the keys.
    pub(super) fn after_keys<'a>(&self, batch: &'a RecordBatch) -> &'a [ArrayRef] {
        &batch.columns()[self.key_count()..]
    }

    fn distinct_values(&self, call: usize) -> Option<DistinctValues<'_>> {
        DistinctValues::of(&self.calls[call], &self.partial.fields()[self.state_columns[call].clone()])
    }

    /// A partial for the rows of `batch`. If their keys hardly repeat, it has a row for each of them.
    pub fn pre_aggregate(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let row_count = batch.num_rows();
        if row_count == 0 {
            return Ok(RecordBatch::new_empty(self.partial.clone()));
        }
        let keys = &batch.columns()[..self.key_count()];
        if keys_hardly_repeat(keys, row_count)? {
            return self.partial_by_row(batch);
        }
        let groups = group_rows(keys, row_count)?;
        let group_count = groups.first_rows.len();
        let mut columns = take_arrays(keys, &UInt32Array::from(groups.first_rows), None)?;
        for call in 0..self.calls.len() {
            columns.extend(self.accumulate(call, batch, &groups.ids, group_count)?);
        }
        batch_of(&self.partial, columns, group_count)
    }

    fn partial_by_row(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let row_count = batch.num_rows();
        let mut columns = batch.columns()[..self.key_count()].to_vec();
        for (index, call) in self.calls.iter().enumerate() {
            if is_in_place(self, index) && call.function.groups_accumulator_supported() {
                let values = &batch.columns()[call.arguments.clone()];
                columns.extend(call.accumulator()?.convert_to_state(values, call.filter_in(batch))?);
            } else {
                columns.extend(self.accumulate(index, batch, &Vec::from_iter(0..row_count), row_count)?);
            }
        }
        batch_of(&self.partial, columns, row_count)
    }

    /// The columns of the state of one call for the rows of `batch`, each of which is in the group that `ids` says.
    fn accumulate(&self, index: usize, batch: &RecordBatch, ids: &[usize], count: usize) -> Result<Vec<ArrayRef>> {
        let call = &self.calls[index];
        let Some(distinct) = self.distinct_values(index) else { return call.accumulate(batch, ids, count) };
        let values = batch.column(call.arguments.start);
        Ok(vec![Arc::new(distinct.collect(values, call.filter_in(batch), ids, count)?)])
    }

    /// One partial, with each key once, for all of `partials`. It shares no memory with them.
    pub fn merge<'a>(&self, partials: impl IntoIterator<Item = &'a RecordBatch>) -> Result<RecordBatch> {
        let all = concat_batches(&self.partial, partials)?;
        if all.num_rows() == 0 {
            return Ok(all);
        }
        let keys = &all.columns()[..self.key_count()];
        let groups = group_rows(keys, all.num_rows())?;
        let group_count = groups.first_rows.len();
        let keys = take_arrays(keys, &UInt32Array::from(groups.first_rows), None)?;
        let merged = self.merge_states(keys, self.after_keys(&all), &groups.ids, group_count, Emit::Partial)?;
        batch_of(&self.partial, merged.columns().iter().map(with_own_text).collect::<Result<_>>()?, group_count)
    }

    /// Replaces a growing list of `partials` by their merge, once there are many and the later ones outweigh the first.
    ///
    /// The first is the last merge. To wait until they outweigh it keeps many keys from costing quadratic time.
    pub fn merge_if_due(&self, partials: &mut Vec<RecordBatch>) -> Result<()> {
        if partials.len() < MIN_PARTIALS_TO_MERGE {
            return Ok(());
        }
        let later_rows: usize = partials[1..].iter().map(RecordBatch::num_rows).sum();
        if later_rows >= partials[0].num_rows() {
            *partials = vec![self.merge(partials.iter())?];
        }
        Ok(())
    }

    /// Merges each row of `states` into the group that `group_ids` says. `keys` has the key columns of the groups.
    ///
    /// Every group must get a row: DataFusion's accumulators take a batch with no NULLs to have a value for each.
    pub(super) fn merge_states(
        &self,
        keys: Vec<ArrayRef>,
        states: &[ArrayRef],
        group_ids: &[usize],
        group_count: usize,
        emit: Emit,
    ) -> Result<RecordBatch> {
        let mut columns = keys;
        for (index, call) in self.calls.iter().enumerate() {
            let state = &states[self.state_range(index)];
            if let Some(statistics) = &self.statistics[index]
                && *state[0].data_type() == DataType::LargeBinary
            {
                let sketches = statistics.merge(&state[0], group_ids, group_count)?;
                columns.push(if let Emit::Partial = emit { sketches } else { statistics.evaluate(&sketches)? });
                continue;
            }
            let Some(distinct) = self.distinct_values(index) else {
                columns.extend(call.merge(state, group_ids, group_count, emit)?);
                continue;
            };
            let lists = distinct.merge(state[0].as_list(), group_ids, group_count)?;
            if let Emit::Partial = emit {
                columns.push(Arc::new(lists));
            } else if let Some(results) = distinct.evaluate(&lists)? {
                columns.push(results);
            } else {
                columns.extend(call.merge(&[Arc::new(lists)], &Vec::from_iter(0..group_count), group_count, emit)?);
            }
        }
        batch_of(emit.schema(self), columns, group_count)
    }

    /// The results of a `partial` in which no key stands twice.
    pub(super) fn evaluate(&self, partial: &RecordBatch) -> Result<RecordBatch> {
        let row_count = partial.num_rows();
        if row_count == 0 {
            return Ok(RecordBatch::new_empty(self.output.clone()));
        }
        let keys = partial.columns()[..self.key_count()].to_vec();
        self.merge_states(keys, self.after_keys(partial), &Vec::from_iter(0..row_count), row_count, Emit::Results)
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
