//! DataFusion's accumulators, by key.
//!
//! Aggregates travel as *partials*: batches of key columns and then each accumulator's state.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{SortColumn, lexsort_to_indices, take, take_arrays};
use arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};
use datafusion_expr::{EmitTo, GroupsAccumulator};
use datafusion_physical_expr::GroupsAccumulatorAdapter;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use datafusion_physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion_physical_plan::aggregates::order::GroupOrdering;

use super::Edge;
use super::numbering::number_rows;
use weir_core::Result;
use weir_core::batch::{batch_of, time_column};

/// One aggregate, and where its inputs are among the columns.
#[derive(Clone, Debug)]
pub struct AggregateCall {
    pub function: Arc<AggregateFunctionExpr>,
    /// Its arguments, and then what its `ORDER BY` sorts on.
    pub arguments: Range<usize>,
    pub filter: Option<usize>,
}

/// A `GROUP BY` over batches that start with the key columns.
#[derive(Debug)]
pub struct Aggregation {
    pub keys: SchemaRef,
    pub partial: SchemaRef,
    pub output: SchemaRef,
    pub calls: Vec<AggregateCall>,
    /// For each call, its columns in a partial.
    states: Vec<Range<usize>>,
}

impl Aggregation {
    pub fn new(key_count: usize, calls: Vec<AggregateCall>, output: SchemaRef) -> Result<Self> {
        let keys = &output.fields()[..key_count];
        let (mut partial, mut states): (Vec<FieldRef>, _) = (keys.to_vec(), Vec::new());
        for call in &calls {
            let start = partial.len();
            // One that cannot be made should fail now, before any input is read.
            call.accumulator()?;
            for (position, field) in call.function.state_fields()?.iter().enumerate() {
                partial.push(Field::new(format!("state {start}.{position}"), field.data_type().clone(), true).into());
            }
            states.push(start..partial.len());
        }
        Ok(Self { keys: Schema::new(keys).into(), partial: Schema::new(partial).into(), output, calls, states })
    }

    pub fn key_count(&self) -> usize {
        self.keys.fields().len()
    }

    pub fn combine(self: &Arc<Self>, partials: &[RecordBatch]) -> Result<RecordBatch> {
        Groups::combine(self, partials)
    }

    /// The partial for the rows of `batch`.
    pub fn pre_aggregate(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        if batch.num_rows() == 0 {
            return Ok(RecordBatch::new_empty(self.partial.clone()));
        }
        let keys = &batch.columns()[..self.key_count()];
        let (mut columns, groups, count) = match number_rows(keys, batch.num_rows()) {
            Some(numbering) => {
                let firsts = UInt32Array::from(numbering.firsts);
                (take_arrays(keys, &firsts, None)?, numbering.groups, firsts.len())
            }
            None => {
                let (mut table, mut groups) = (new_group_values(self.keys.clone(), &GroupOrdering::None)?, Vec::new());
                table.intern(keys, &mut groups)?;
                let count = table.len();
                (table.emit(EmitTo::All)?, groups, count)
            }
        };
        for call in &self.calls {
            columns.extend(call.state_of(batch, &groups, count)?);
        }
        batch_of(&self.partial, columns, count)
    }

    /// The same aggregates by the keys that are not `edges` of a window.
    pub fn without_keys(&self, edges: &[(usize, Edge)]) -> Result<Self> {
        let kept: Vec<usize> =
            (0..self.output.fields().len()).filter(|column| edges.iter().all(|(edge, _)| edge != column)).collect();
        Self::new(self.key_count() - edges.len(), self.calls.clone(), self.output.project(&kept)?.into())
    }

    /// A partial of this aggregation, from one that also has `edges` among its keys.
    pub fn drop_edges(&self, partial: &RecordBatch, edges: &[(usize, Edge)]) -> Result<RecordBatch> {
        let kept =
            partial.columns().iter().enumerate().filter(|(column, _)| edges.iter().all(|(edge, _)| edge != column));
        batch_of(&self.partial, kept.map(|(_, values)| values.clone()).collect(), partial.num_rows())
    }

    /// The reverse of [`Self::drop_edges`], with each row in one of `windows`.
    pub fn add_edges(
        &self,
        partial: &RecordBatch,
        edges: &[(usize, Edge)],
        windows: &[(i64, i64)],
    ) -> Result<RecordBatch> {
        let mut columns = partial.columns().to_vec();
        edges.iter().for_each(|&(column, edge)| columns.insert(column, self.edge_column(column, edge, windows)));
        batch_of(&self.partial, columns, windows.len())
    }

    pub fn set_edges(
        &self,
        partial: &RecordBatch,
        edges: &[(usize, Edge)],
        windows: &[(i64, i64)],
    ) -> Result<RecordBatch> {
        let mut columns = partial.columns().to_vec();
        edges.iter().for_each(|&(column, edge)| columns[column] = self.edge_column(column, edge, windows));
        batch_of(&self.partial, columns, windows.len())
    }

    fn edge_column(&self, column: usize, edge: Edge, windows: &[(i64, i64)]) -> ArrayRef {
        time_column(
            windows.iter().map(|&(start, end)| if edge == Edge::Start { start } else { end }),
            self.keys.field(column).data_type(),
        )
    }

    /// A partial with the keys of `groups`, from a `partial` and the group that each of its rows goes to.
    ///
    /// Every group must get a row. DataFusion's accumulators take a batch with no NULLs to have a value for each.
    pub fn merge_by(&self, groups: &RecordBatch, partial: &RecordBatch, targets: &[usize]) -> Result<RecordBatch> {
        self.merged(groups, partial, targets, &self.partial, states_of)
    }

    fn merged(
        &self,
        groups: &RecordBatch,
        partial: &RecordBatch,
        targets: &[usize],
        schema: &SchemaRef,
        columns_of: ColumnsOf,
    ) -> Result<RecordBatch> {
        let mut columns = groups.columns()[..self.key_count()].to_vec();
        for (call, state) in self.calls.iter().zip(&self.states) {
            let mut accumulator = call.accumulator()?;
            accumulator.merge_batch(&partial.columns()[state.clone()], targets, groups.num_rows())?;
            columns.extend(columns_of(accumulator.as_mut())?);
        }
        batch_of(schema, columns, groups.num_rows())
    }

    /// The result of a query with no keys, before it has seen a row.
    pub fn result_of_no_rows(&self) -> Result<RecordBatch> {
        let value = |call: &AggregateCall| call.function.create_accumulator()?.evaluate()?.to_array();
        batch_of(&self.output, self.calls.iter().map(value).collect::<Result<_, _>>()?, 1)
    }

    /// The results of a partial in which no key stands twice.
    pub fn evaluate(&self, partial: &RecordBatch) -> Result<RecordBatch> {
        let rows = partial.num_rows();
        if rows == 0 {
            return Ok(RecordBatch::new_empty(self.output.clone()));
        }
        self.merged(partial, partial, &Vec::from_iter(0..rows), &self.output, results_of)
    }
}

type ColumnsOf = fn(&mut dyn GroupsAccumulator) -> Result<Vec<ArrayRef>>;

fn states_of(accumulator: &mut dyn GroupsAccumulator) -> Result<Vec<ArrayRef>> {
    Ok(accumulator.state(EmitTo::All)?)
}

fn results_of(accumulator: &mut dyn GroupsAccumulator) -> Result<Vec<ArrayRef>> {
    Ok(vec![accumulator.evaluate(EmitTo::All)?])
}

impl AggregateCall {
    fn accumulator(&self) -> Result<Box<dyn GroupsAccumulator>> {
        if self.function.groups_accumulator_supported() {
            return Ok(self.function.create_groups_accumulator()?);
        }
        let function = self.function.clone();
        Ok(Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator())))
    }

    fn state_of(&self, batch: &RecordBatch, groups: &[usize], count: usize) -> Result<Vec<ArrayRef>> {
        let mut accumulator = self.accumulator()?;
        let values = &batch.columns()[self.arguments.clone()];
        let filter = self.filter.map(|column| batch.column(column));
        let order = self.function.order_bys();
        if order.is_empty() {
            accumulator.update_batch(values, groups, filter.map(AsArray::as_boolean), count)?;
        } else {
            let sorted_on = values[values.len() - order.len()..].iter().zip(order);
            let sorted_on =
                sorted_on.map(|(values, by)| SortColumn { values: values.clone(), options: Some(by.options) });
            let rows = lexsort_to_indices(&sorted_on.collect::<Vec<_>>(), None)?;
            let groups: Vec<usize> = rows.values().iter().map(|&row| groups[row as usize]).collect();
            let filter = filter.map(|filter| take(filter, &rows, None)).transpose()?;
            let filter = filter.as_ref().map(AsArray::as_boolean);
            accumulator.update_batch(&take_arrays(values, &rows, None)?, &groups, filter, count)?;
        }
        Ok(accumulator.state(EmitTo::All)?)
    }
}

/// Live accumulators that partials are merged into.
pub struct Groups {
    aggregation: Arc<Aggregation>,
    /// `None` where there are no keys.
    keys: Option<Box<dyn GroupValues>>,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
    count: usize,
}

impl Groups {
    pub fn new(aggregation: &Arc<Aggregation>) -> Result<Self> {
        let keys =
            (aggregation.key_count() > 0).then(|| new_group_values(aggregation.keys.clone(), &GroupOrdering::None));
        let accumulators = aggregation.calls.iter().map(AggregateCall::accumulator).collect::<Result<_>>()?;
        Ok(Self { aggregation: aggregation.clone(), keys: keys.transpose()?, accumulators, count: 0 })
    }

    /// One partial, with each key once, for all of `partials`.
    pub fn combine<'a>(
        aggregation: &Arc<Aggregation>,
        partials: impl IntoIterator<Item = &'a RecordBatch>,
    ) -> Result<RecordBatch> {
        let mut groups = Self::new(aggregation)?;
        partials.into_iter().try_for_each(|partial| groups.merge(partial))?;
        groups.into_partial()
    }

    pub fn merge(&mut self, partial: &RecordBatch) -> Result<()> {
        if partial.num_rows() == 0 {
            return Ok(());
        }
        let mut groups = vec![0; partial.num_rows()];
        self.count = 1;
        if let Some(keys) = &mut self.keys {
            keys.intern(&partial.columns()[..self.aggregation.key_count()], &mut groups)?;
            self.count = keys.len();
        }
        for (accumulator, state) in self.accumulators.iter_mut().zip(&self.aggregation.states) {
            accumulator.merge_batch(&partial.columns()[state.clone()], &groups, self.count)?;
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.keys
            .iter()
            .map(|keys| keys.size())
            .chain(self.accumulators.iter().map(|accumulator| accumulator.size()))
            .sum()
    }

    pub fn into_partial(self) -> Result<RecordBatch> {
        let schema = self.aggregation.partial.clone();
        self.emit(schema, states_of)
    }

    pub fn into_results(self) -> Result<RecordBatch> {
        let schema = self.aggregation.output.clone();
        self.emit(schema, results_of)
    }

    fn emit(mut self, schema: SchemaRef, columns_of: ColumnsOf) -> Result<RecordBatch> {
        if self.count == 0 {
            return Ok(RecordBatch::new_empty(schema));
        }
        let mut columns = self.keys.map(|mut keys| keys.emit(EmitTo::All)).transpose()?.unwrap_or_default();
        for accumulator in &mut self.accumulators {
            columns.extend(columns_of(accumulator.as_mut())?);
        }
        batch_of(&schema, columns, self.count)
    }
}
