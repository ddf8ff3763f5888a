//! Marks the first row of each group with each value, so that `count(DISTINCT x)` is a plain count of the marked rows.
//!
//! An accumulator of distinct values holds them all, and would be read and stored whole at each change.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion_expr::EmitTo;
use datafusion_physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion_physical_plan::aggregates::order::GroupOrdering;
use weir_core::batch::{batch_of, take_rows, times};
use weir_core::state::{StateReader, StateWriter};
use weir_core::{ChangeKind, Changes, Result};

use crate::frontier::END_OF_TIME;
use crate::{Context, Operator, TimeColumn};

/// A column whose distinct values some aggregates take.
#[derive(Clone, Debug)]
pub struct DistinctColumn {
    /// The index of the column.
    pub value: usize,
    /// The boolean column that is the `FILTER` of each of those aggregates. There are at most 64.
    pub filters: Vec<usize>,
}

/// The pairs of group key and value that one [`DistinctColumn`] has had.
struct SeenPairs {
    schema: SchemaRef,
    /// Gives each pair an id.
    table: Box<dyn GroupValues>,
    /// By the id of each pair, a bit for each filter that has let it pass.
    passed_filters: Vec<u64>,
}

impl SeenPairs {
    /// `pairs` must be distinct, so that the id of each is the index of its row.
    fn new(pairs: &RecordBatch, passed_filters: Vec<u64>) -> Result<Self> {
        let mut table = new_group_values(pairs.schema(), &GroupOrdering::None)?;
        table.intern(pairs.columns(), &mut Vec::new())?;
        Ok(Self { schema: pairs.schema(), table, passed_filters })
    }

    /// `filter`, which has this index among the filters, true only for the first row of each pair that it lets pass.
    fn first_passes(&mut self, filter_index: usize, filter: &BooleanArray, pair_ids: &[usize]) -> BooleanArray {
        let is_first_pass = |(row, &pair): (usize, &usize)| {
            let passing_bit = u64::from(filter.value(row) && filter.is_valid(row)) << filter_index;
            let new_bit = passing_bit & !self.passed_filters[pair];
            self.passed_filters[pair] |= new_bit;
            new_bit != 0
        };
        BooleanArray::new(pair_ids.iter().enumerate().map(is_first_pass).collect(), None)
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        // Reading the table empties it, so it is built again.
        let pairs = batch_of(&self.schema, self.table.emit(EmitTo::All)?, self.passed_filters.len())?;
        *self = Self::new(&pairs, std::mem::take(&mut self.passed_filters))?;
        out.batch(&pairs);
        out.count(self.passed_filters.len());
        for &bits in &self.passed_filters {
            out.number(bits as i64);
        }
        Ok(())
    }

    fn restore(saved: &mut StateReader) -> Result<Self> {
        let pairs = saved.batch()?;
        let passed_filters = saved.list(|saved| Ok(saved.number()? as u64))?;
        Self::new(&pairs, passed_filters)
    }
}

/// Passes on the rows of an append-only input, with each filter set to false for a value that it has let pass before.
pub struct DistinctFilter {
    key_count: usize,
    columns: Vec<DistinctColumn>,
    closing: Option<TimeColumn>,
    /// For each window, what each of `columns` has had. With no closing column, there is one window that never closes.
    windows: BTreeMap<i64, Vec<SeenPairs>>,
}

impl DistinctFilter {
    /// For batches that start with `key_count` group keys, of which `closing` is one.
    pub fn new(key_count: usize, columns: Vec<DistinctColumn>, closing: Option<TimeColumn>) -> Self {
        Self { key_count, columns, closing, windows: BTreeMap::new() }
    }

    /// Sets the filters of `batch`, all of whose rows are in one `window`.
    fn mark(&mut self, window: i64, batch: &RecordBatch) -> Result<RecordBatch> {
        let seen_by_column = self.windows.entry(window).or_default();
        let mut marked = batch.columns().to_vec();
        let mut pair_ids = Vec::new();
        for (index, column) in self.columns.iter().enumerate() {
            let pair_columns: Vec<usize> = (0..self.key_count).chain([column.value]).collect();
            let pairs = batch.project(&pair_columns)?;
            if index == seen_by_column.len() {
                seen_by_column.push(SeenPairs::new(&pairs.slice(0, 0), Vec::new())?);
            }
            let seen = &mut seen_by_column[index];
            seen.table.intern(pairs.columns(), &mut pair_ids)?;
            seen.passed_filters.resize(seen.table.len(), 0);
            for (filter_index, &filter) in column.filters.iter().enumerate() {
                marked[filter] =
                    Arc::new(seen.first_passes(filter_index, batch.column(filter).as_boolean(), &pair_ids));
            }
        }
        batch_of(batch.schema_ref(), marked, batch.num_rows())
    }
}

impl Operator for DistinctFilter {
    fn process(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let mut changes = Changes::default();
        for batch in Changes::all_inserted(inputs) {
            let Some(closing) = &self.closing else {
                changes.push(ChangeKind::Insert, self.mark(END_OF_TIME, &batch)?);
                continue;
            };
            let mut rows_by_window: BTreeMap<i64, Vec<u32>> = BTreeMap::new();
            for (row, &window) in times(&batch, closing.column).iter().enumerate() {
                rows_by_window.entry(window).or_default().push(row as u32);
            }
            for (window, rows) in rows_by_window {
                changes.push(ChangeKind::Insert, self.mark(window, &take_rows(&batch, rows)?)?);
            }
        }
        self.windows = self.windows.split_off(&context.time.frontier_of(self.closing.as_ref()));
        Ok(changes)
    }

    fn state_size(&self) -> usize {
        let all_seen = self.windows.values().flatten();
        all_seen.map(|seen| seen.table.size() + size_of_val(seen.passed_filters.as_slice())).sum()
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.count(self.windows.len());
        for (&window, seen_by_column) in &mut self.windows {
            out.number(window);
            out.count(seen_by_column.len());
            for seen in seen_by_column {
                seen.save(out)?;
            }
        }
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        for _ in 0..saved.count()? {
            let window = saved.number()?;
            self.windows.insert(window, saved.list(SeenPairs::restore)?);
        }
        Ok(())
    }
}
