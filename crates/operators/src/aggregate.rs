//! An aggregate that gives each group once, when it can no longer change.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use arrow::array::RecordBatch;

use super::groups::Groups;
use super::{Aggregation, Changes, Context, Operator, StateReader, StateWriter, TimeColumn, take_rows, times};
use weir_core::Result;

/// How many windows share one table. Small windows then close many at a time, and closing one
/// never disturbs more than this many that stay open.
const WINDOWS_PER_TABLE: i64 = 64;

pub struct FinalAggregate {
    aggregation: Arc<Aggregation>,
    /// `None` where groups are final only when the input ends.
    closing: Option<TimeColumn>,
    /// Each table, with the earliest window in it.
    tables: BTreeMap<i64, (i64, Groups)>,
}

impl FinalAggregate {
    pub fn new(aggregation: Arc<Aggregation>, closing: Option<TimeColumn>) -> Self {
        Self { aggregation, closing, tables: BTreeMap::new() }
    }

    fn absorb(&mut self, partial: &RecordBatch) -> Result<()> {
        let Some(closing) = &self.closing else { return self.merge(0, i64::MAX, partial) };
        let span = closing.bound.grain().saturating_mul(WINDOWS_PER_TABLE);
        let mut parts: BTreeMap<i64, (i64, Vec<u32>)> = BTreeMap::new();
        for (row, &window) in times(partial, closing.column).iter().enumerate() {
            let (earliest, rows) = parts.entry(window.div_euclid(span)).or_insert((window, Vec::new()));
            *earliest = window.min(*earliest);
            rows.push(row as u32);
        }
        for (table, (earliest, rows)) in parts {
            match rows.len() == partial.num_rows() {
                true => self.merge(table, earliest, partial)?,
                false => self.merge(table, earliest, &take_rows(partial, rows)?)?,
            }
        }
        Ok(())
    }

    fn merge(&mut self, table: i64, window: i64, partial: &RecordBatch) -> Result<()> {
        let (earliest, groups) = match self.tables.entry(table) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert((window, Groups::new(&self.aggregation)?)),
        };
        *earliest = window.min(*earliest);
        groups.merge(partial)
    }

    fn partials(&mut self) -> Result<Vec<RecordBatch>> {
        // Reading an accumulator empties it, so its state is merged back.
        let read = |(_, groups): &mut (i64, Groups)| {
            let partial = std::mem::replace(groups, Groups::new(&self.aggregation)?).into_partial()?;
            groups.merge(&partial).map(|()| partial)
        };
        self.tables.values_mut().map(read).collect()
    }

    /// Takes the groups of the windows before `frontier` out, in window order.
    fn close(&mut self, column: usize, frontier: i64, everything: bool) -> Result<Vec<RecordBatch>> {
        let mut results = Vec::new();
        while let Some(table) = self.tables.first_entry().filter(|table| everything || table.get().0 < frontier) {
            let partial = table.remove().1.into_partial()?;
            let windows = times(&partial, column);
            let (mut closed, open): (Vec<u32>, Vec<u32>) =
                (0..windows.len() as u32).partition(|&row| everything || windows[row as usize] < frontier);
            closed.sort_by_key(|&row| windows[row as usize]);
            results.push(self.aggregation.evaluate(&take_rows(&partial, closed)?)?);
            self.absorb(&take_rows(&partial, open)?)?;
        }
        Ok(results)
    }
}

impl Operator for FinalAggregate {
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        Changes::all_inserted(inputs).try_for_each(|partial| self.absorb(&partial))?;
        let ended = context.time.ended;
        Ok(Changes::inserts(match &self.closing {
            Some(closing) => self.close(closing.column, closing.bound.at(context.time), ended)?,
            None if !ended => Vec::new(),
            None => match self.tables.pop_first() {
                Some((_, (_, groups))) => vec![groups.into_results()?],
                None if self.aggregation.key_count() == 0 => vec![self.aggregation.result_of_no_rows()?],
                None => Vec::new(),
            },
        }))
    }

    fn size(&self) -> usize {
        self.tables.values().map(|(_, groups)| groups.size()).sum()
    }

    fn open_rows(&mut self, input: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let partials = self.partials()?;
        let partial = Groups::combine(&self.aggregation, partials.iter().chain(&input))?;
        Ok(vec![self.aggregation.evaluate(&partial)?])
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("final aggregate")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.batches(&self.partials()?);
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        saved.batches()?.iter().try_for_each(|partial| self.absorb(partial))
    }
}
