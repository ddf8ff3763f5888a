//! An aggregate with an updating result. A micro-batch costs only as much as the groups that it touches.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use hashbrown::HashMap;
use weir_core::batch::{take_rows, times};
use weir_core::row_codec::{RowBytes, RowCodec};
use weir_core::state::{StateReader, StateWriter};
use weir_core::{Changes, Result};

use super::Aggregation;
use crate::frontier::END_OF_TIME;
use crate::state::ENTRY_OVERHEAD_BYTES;
use crate::{Context, Operator, TimeColumn};

/// A group's row of a partial, and the result row that was last emitted for it, in one allocation.
struct Group {
    bytes: Box<[u8]>,
    partial_length: u32,
}

impl Group {
    fn new(partial: &[u8], result: &[u8]) -> Self {
        Self { bytes: [partial, result].concat().into(), partial_length: partial.len() as u32 }
    }

    fn partial(&self) -> &[u8] {
        &self.bytes[..self.partial_length as usize]
    }

    fn result(&self) -> &[u8] {
        &self.bytes[self.partial_length as usize..]
    }
}

/// Whenever a group's result changes, retracts the old row and emits the new one. It takes append-only partials.
pub struct UpdatingAggregate {
    aggregation: Arc<Aggregation>,
    closing: Option<TimeColumn>,
    key_codec: RowCodec,
    partial_codec: RowCodec,
    result_codec: RowCodec,
    /// The groups of each window, by key. With no closing column, all are in one window that never closes.
    windows: BTreeMap<i64, HashMap<RowBytes, Group>>,
    /// For an aggregate with no keys, the result of no rows. It is here from when it is emitted until it is retracted.
    result_of_no_rows: Option<RecordBatch>,
    has_started: bool,
}

impl UpdatingAggregate {
    /// `closing` is one of the keys. A group is freed once the frontier has passed it.
    pub fn new(aggregation: Arc<Aggregation>, closing: Option<TimeColumn>) -> Result<Self> {
        Ok(Self {
            key_codec: RowCodec::new(&aggregation.keys)?,
            partial_codec: RowCodec::new(&aggregation.partial)?,
            result_codec: RowCodec::new(&aggregation.output)?,
            aggregation,
            closing,
            windows: BTreeMap::new(),
            result_of_no_rows: None,
            has_started: false,
        })
    }

    fn groups(&self) -> impl Iterator<Item = &Group> {
        self.windows.values().flat_map(HashMap::values)
    }

    /// The window of each row of `partial`.
    fn windows_of(&self, partial: &RecordBatch) -> Vec<i64> {
        match &self.closing {
            Some(closing) => times(partial, closing.column).into_owned(),
            None => vec![END_OF_TIME; partial.num_rows()],
        }
    }

    /// The stored partial of those groups of `partial` that have had rows before.
    fn stored_partial(&self, partial: &RecordBatch) -> Result<RecordBatch> {
        let keys = self.key_codec.encode(partial)?;
        let windows = self.windows_of(partial);
        let groups = windows.iter().zip(keys.iter()).filter_map(|(window, key)| self.windows.get(window)?.get(key));
        self.partial_codec.decode(groups.map(Group::partial))
    }

    /// Merges in a `partial` in which no key stands twice.
    fn update(&mut self, partial: &RecordBatch) -> Result<Changes> {
        let merged = self.aggregation.merge([&self.stored_partial(partial)?, partial])?;
        let results = self.aggregation.evaluate(&merged)?;

        let keys = self.key_codec.encode(&merged)?;
        let partial_rows = self.partial_codec.encode(&merged)?;
        let result_rows = self.result_codec.encode(&results)?;
        let mut changed_rows = Vec::new();
        let mut replaced = Vec::new();
        for (row, window) in self.windows_of(&merged).into_iter().enumerate() {
            let groups = self.windows.entry(window).or_default();
            let new = Group::new(partial_rows.row(row), result_rows.row(row));
            match groups.get_mut(keys.row(row)) {
                Some(old) if old.result() == new.result() => *old = new,
                Some(old) => {
                    replaced.push(std::mem::replace(old, new));
                    changed_rows.push(row as u32);
                }
                None => {
                    groups.insert(keys.row(row).into(), new);
                    changed_rows.push(row as u32);
                }
            }
        }
        let mut deleted = Vec::from_iter(self.result_of_no_rows.take());
        deleted.push(self.result_codec.decode(replaced.iter().map(Group::result))?);
        Ok(Changes { deleted, inserted: vec![take_rows(&results, changed_rows)?] })
    }
}

impl Operator for UpdatingAggregate {
    fn process(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let partials: Vec<_> = Changes::all_inserted(inputs).collect();
        let mut changes = Changes::default();
        if !partials.is_empty() {
            changes = self.update(&self.aggregation.merge(&partials)?)?;
        } else if !self.has_started && self.aggregation.key_count() == 0 {
            let result = self.aggregation.result_of_no_rows()?;
            changes.inserted.push(result.clone());
            self.result_of_no_rows = Some(result);
        }
        self.has_started = true;
        if let Some(closing) = &self.closing {
            self.windows = self.windows.split_off(&closing.frontier.at(context.time));
        }
        Ok(changes)
    }

    fn state_size(&self) -> usize {
        let groups = self.windows.values().flatten();
        groups.map(|(key, group)| key.len() + group.bytes.len() + 2 * ENTRY_OVERHEAD_BYTES).sum()
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.count(self.has_started.into());
        out.batches(&self.result_of_no_rows);
        out.rows(&self.partial_codec, self.groups().map(Group::partial))?;
        out.rows(&self.result_codec, self.groups().map(Group::result))
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.has_started = saved.count()? > 0;
        self.result_of_no_rows = saved.batches()?.pop();
        let partial = saved.batch()?;
        let mut result_rows = saved.rows(&self.result_codec)?;
        let keys = self.key_codec.encode(&partial)?;
        let partial_rows = self.partial_codec.encode(&partial)?;
        let mut start = 0;
        for same_window in self.windows_of(&partial).chunk_by(i64::eq) {
            let groups = self.windows.entry(same_window[0]).or_default();
            groups.reserve(same_window.len());
            for row in start..start + same_window.len() {
                groups.insert(keys.row(row).into(), Group::new(partial_rows.row(row), result_rows.next_row()?));
            }
            start += same_window.len();
        }
        Ok(())
    }

    /// With a closing column, the groups of closed windows have been freed.
    fn is_materialized(&self) -> bool {
        self.closing.is_none()
    }

    fn materialized_result(&self) -> Result<Vec<RecordBatch>> {
        let mut batches = Vec::from_iter(self.result_of_no_rows.clone());
        batches.push(self.result_codec.decode(self.groups().map(Group::result))?);
        Ok(batches)
    }
}
