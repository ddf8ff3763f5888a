//! An aggregate that reports each change to a group. A micro-batch costs the groups that it touches.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use hashbrown::HashMap;

use super::groups::Groups;
use super::keyed::OVERHEAD;
use super::{Aggregation, Changes, Context, Operator, StateReader, StateWriter, TimeColumn, take_rows, times};
use weir_core::Result;
use weir_core::row_codec::RowCodec;

/// A group's partial row, and the result row that was last reported for it.
struct Stored {
    bytes: Box<[u8]>,
    partial_length: u32,
}

impl Stored {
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

pub struct UpdatingAggregate {
    aggregation: Arc<Aggregation>,
    closing: Option<TimeColumn>,
    keys: RowCodec,
    partials: RowCodec,
    results: RowCodec,
    /// The groups of each window. With no windows there is one.
    windows: BTreeMap<i64, HashMap<Box<[u8]>, Stored>>,
    /// The result for no rows, while it is the one reported.
    placeholder: Option<RecordBatch>,
    started: bool,
}

impl UpdatingAggregate {
    pub fn new(aggregation: Arc<Aggregation>, closing: Option<TimeColumn>) -> Result<Self> {
        Ok(Self {
            keys: RowCodec::new(&aggregation.keys)?,
            partials: RowCodec::new(&aggregation.partial)?,
            results: RowCodec::new(&aggregation.output)?,
            aggregation,
            closing,
            windows: BTreeMap::new(),
            placeholder: None,
            started: false,
        })
    }

    fn windows_of(&self, partial: &RecordBatch) -> Vec<i64> {
        match &self.closing {
            Some(closing) => times(partial, closing.column).into_owned(),
            None => vec![i64::MAX; partial.num_rows()],
        }
    }

    fn update(&mut self, news: &RecordBatch) -> Result<Changes> {
        let keys = self.keys.encode(news)?;
        let stored = |(row, window)| self.windows.get(&window)?.get(keys.row(row)).map(Stored::partial);
        let before = self.partials.decode(self.windows_of(news).into_iter().enumerate().filter_map(stored))?;
        let merged = Groups::combine(&self.aggregation, [&before, news])?;
        let results = self.aggregation.evaluate(&merged)?;

        let (keys, partials) = (self.keys.encode(&merged)?, self.partials.encode(&merged)?);
        let encoded = self.results.encode(&results)?;
        let (mut changed, mut replaced) = (Vec::new(), Vec::new());
        for (row, window) in self.windows_of(&merged).into_iter().enumerate() {
            let groups = self.windows.entry(window).or_default();
            let new = Stored::new(partials.row(row), encoded.row(row));
            match groups.get_mut(keys.row(row)) {
                Some(old) if old.result() == new.result() => *old = new,
                Some(old) => {
                    replaced.push(std::mem::replace(old, new));
                    changed.push(row as u32);
                }
                None => {
                    groups.insert(keys.row(row).into(), new);
                    changed.push(row as u32);
                }
            }
        }
        let deleted =
            self.placeholder.take().into_iter().chain([self.results.decode(replaced.iter().map(Stored::result))?]);
        Ok(Changes { deleted: deleted.collect(), inserted: vec![take_rows(&results, changed)?] })
    }
}

impl Operator for UpdatingAggregate {
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let news: Vec<_> = Changes::all_inserted(inputs).collect();
        let mut changes = Changes::default();
        if !news.is_empty() {
            changes = self.update(&Groups::combine(&self.aggregation, &news)?)?;
        } else if !self.started && self.aggregation.key_count() == 0 {
            changes.inserted.push(self.placeholder.insert(self.aggregation.result_of_no_rows()?).clone());
        }
        self.started = true;
        if let Some(closing) = &self.closing {
            self.windows = self.windows.split_off(&closing.bound.at(context.time));
        }
        Ok(changes)
    }

    fn size(&self) -> usize {
        self.windows.values().flatten().map(|(key, stored)| key.len() + stored.bytes.len() + 2 * OVERHEAD).sum()
    }

    fn whole_result(&self, wanted: bool) -> Result<Option<Vec<RecordBatch>>> {
        if self.closing.is_some() {
            return Ok(None);
        }
        let groups = self.windows.values().filter(|_| wanted).flat_map(HashMap::values);
        Ok(Some(self.placeholder.iter().cloned().chain([self.results.decode(groups.map(Stored::result))?]).collect()))
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("changing aggregate")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.count(self.started.into());
        out.batches(&self.placeholder);
        let groups = || self.windows.values().flat_map(HashMap::values);
        out.rows(&self.partials, groups().map(Stored::partial))?;
        out.rows(&self.results, groups().map(Stored::result))
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        (self.started, self.placeholder) = (saved.count()? > 0, saved.batches()?.pop());
        let (batch, mut results) = (saved.batch()?, saved.rows(&self.results)?);
        let (keys, partials, windows) =
            (self.keys.encode(&batch)?, self.partials.encode(&batch)?, self.windows_of(&batch));
        let mut rows = 0..;
        for run in windows.chunk_by(i64::eq) {
            let groups = self.windows.entry(run[0]).or_default();
            groups.reserve(run.len());
            for row in rows.by_ref().take(run.len()) {
                groups.insert(keys.row(row).into(), Stored::new(partials.row(row), results.next()?));
            }
        }
        Ok(())
    }
}
