//! Marks the first row of each key with each value, so that `count(DISTINCT x)` is a plain count of those.
//!
//! An accumulator of distinct values holds them all, and would be read and stored whole at each change.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion_expr::EmitTo;
use datafusion_physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion_physical_plan::aggregates::order::GroupOrdering;

use super::{Changes, Context, Operator, StateReader, StateWriter, TimeColumn, batch_of, take_rows, times};
use weir_core::Result;

/// A column of values, and the filter columns of at most 64 aggregates of its distinct values.
#[derive(Clone, Debug)]
pub struct Distinct {
    pub value: usize,
    pub filters: Vec<usize>,
}

/// Each pair of key and value, and which of the filters have let it through.
struct Seen {
    schema: SchemaRef,
    pairs: Box<dyn GroupValues>,
    passed: Vec<u64>,
}

impl Seen {
    /// `pairs` must be distinct, so that each is numbered by its row.
    fn new(pairs: &RecordBatch, passed: Vec<u64>) -> Result<Self> {
        let mut table = new_group_values(pairs.schema(), &GroupOrdering::None)?;
        table.intern(pairs.columns(), &mut Vec::new())?;
        Ok(Self { schema: pairs.schema(), pairs: table, passed })
    }
}

pub struct DistinctFilter {
    key_count: usize,
    distincts: Vec<Distinct>,
    closing: Option<TimeColumn>,
    /// By window.
    seen: BTreeMap<i64, Vec<Seen>>,
}

impl DistinctFilter {
    /// For batches that start with `key_count` keys.
    pub fn new(key_count: usize, distincts: Vec<Distinct>, closing: Option<TimeColumn>) -> Self {
        Self { key_count, distincts, closing, seen: BTreeMap::new() }
    }

    /// `batch`, which is all in one `window`, with its filters false for the values that they have had.
    fn mark(&mut self, window: i64, batch: &RecordBatch) -> Result<RecordBatch> {
        let (seen, mut columns, mut pairs) =
            (self.seen.entry(window).or_default(), batch.columns().to_vec(), Vec::new());
        for (place, Distinct { value, filters }) in self.distincts.iter().enumerate() {
            let keyed = batch.project(&(0..self.key_count).chain([*value]).collect::<Vec<_>>())?;
            if place == seen.len() {
                seen.push(Seen::new(&keyed.slice(0, 0), Vec::new())?);
            }
            let Seen { pairs: table, passed, .. } = &mut seen[place];
            table.intern(keyed.columns(), &mut pairs)?;
            passed.resize(table.len(), 0);
            for (bit, &column) in filters.iter().enumerate() {
                let filter = batch.column(column).as_boolean();
                let is_first = |(row, &pair): (usize, &usize)| {
                    let new = u64::from(filter.value(row) && filter.is_valid(row)) << bit & !passed[pair];
                    passed[pair] |= new;
                    new != 0
                };
                columns[column] =
                    std::sync::Arc::new(BooleanArray::new(pairs.iter().enumerate().map(is_first).collect(), None))
                        as ArrayRef;
            }
        }
        batch_of(batch.schema_ref(), columns, batch.num_rows())
    }
}

impl Operator for DistinctFilter {
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let mut changes = Changes::default();
        for batch in Changes::all_inserted(inputs) {
            let Some(closing) = &self.closing else {
                changes.push(true, self.mark(i64::MAX, &batch)?);
                continue;
            };
            let mut windows: BTreeMap<i64, Vec<u32>> = BTreeMap::new();
            times(&batch, closing.column)
                .iter()
                .zip(0..)
                .for_each(|(&window, row)| windows.entry(window).or_default().push(row));
            for (window, rows) in windows {
                changes.push(true, self.mark(window, &take_rows(&batch, rows)?)?);
            }
        }
        self.seen = self.seen.split_off(&TimeColumn::frontier(&self.closing, context.time));
        Ok(changes)
    }

    fn size(&self) -> usize {
        self.seen.values().flatten().map(|seen| seen.pairs.size() + 8 * seen.passed.len()).sum()
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("distinct values")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.count(self.seen.len());
        for (&window, all) in &mut self.seen {
            out.number(window);
            out.count(all.len());
            for seen in all {
                // Reading a table empties it.
                let pairs = batch_of(&seen.schema, seen.pairs.emit(EmitTo::All)?, seen.passed.len())?;
                *seen = Seen::new(&pairs, std::mem::take(&mut seen.passed))?;
                out.batch(&pairs);
                out.count(seen.passed.len());
                seen.passed.iter().for_each(|&filters| out.number(filters as i64));
            }
        }
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        let seen =
            |saved: &mut StateReader| Seen::new(&saved.batch()?, saved.list(|saved| Ok(saved.number()? as u64))?);
        self.seen = saved.list(|saved| Ok((saved.number()?, saved.list(seen)?)))?.into_iter().collect();
        Ok(())
    }
}
