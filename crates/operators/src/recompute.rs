//! The fallback for an updating result: a batch query runs again on each partition whose rows have changed.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use hashbrown::{HashMap, HashSet};
use weir_core::batch::times;
use weir_core::row_codec::{RowBytes, RowCodec};
use weir_core::state::{SavedRows, StateReader, StateWriter};
use weir_core::{Changes, Error, Result};

use crate::frontier::END_OF_TIME;
use crate::state::{ENTRY_OVERHEAD_BYTES, KeyedState, remove_one_of_each};
use crate::{Context, Operator, TimeColumn};

/// A batch query: a function from the rows of each of its inputs to its result.
pub type BatchQuery = Box<dyn FnMut(Vec<Vec<RecordBatch>>) -> Result<Vec<RecordBatch>> + Send>;

#[derive(Default)]
struct Partition {
    /// The rows of each input. This is empty if the partition has had none.
    inputs: Vec<Vec<RowBytes>>,
    /// The result as it was last emitted.
    result: Vec<RowBytes>,
}

impl Partition {
    fn input(&self, index: usize) -> &[RowBytes] {
        self.inputs.get(index).map_or(&[], Vec::as_slice)
    }
}

/// The codecs of an input, or of the result.
struct Codecs {
    partition_key: RowCodec,
    row: RowCodec,
}

impl Codecs {
    fn new((schema, partition_columns): &(SchemaRef, Vec<usize>)) -> Result<Self> {
        let partition_key = RowCodec::for_keys(schema, partition_columns.iter().copied())?;
        Ok(Self { partition_key, row: RowCodec::new(schema)? })
    }
}

/// Keeps all rows by partition, reruns its query on the partitions that changed, and emits the difference.
pub struct Recompute {
    query: BatchQuery,
    /// A partition column. A partition is freed once the frontier has passed it.
    closing: Option<TimeColumn>,
    input_codecs: Vec<Codecs>,
    result_codecs: Codecs,
    partitions: KeyedState<Partition>,
    has_started: bool,
}

impl Recompute {
    /// `schemas` are those of the inputs and then of the result, each with its partition columns.
    pub fn new(query: BatchQuery, closing: Option<TimeColumn>, schemas: &[(SchemaRef, Vec<usize>)]) -> Result<Self> {
        let Some((result, inputs @ [_, ..])) = schemas.split_last() else {
            return Err(Error::internal("a query to rerun has no input"));
        };
        Ok(Self {
            query,
            closing,
            input_codecs: inputs.iter().map(Codecs::new).collect::<Result<_>>()?,
            result_codecs: Codecs::new(result)?,
            partitions: KeyedState::default(),
            has_started: false,
        })
    }

    /// Removes the rows of `batches` from an `input`, and adds the keys of their partitions to `changed`.
    fn delete(&mut self, input: usize, batches: &[RecordBatch], changed: &mut HashSet<RowBytes>) -> Result<()> {
        let codecs = &self.input_codecs[input];
        let mut encoded = Vec::new();
        for batch in batches {
            encoded.push((codecs.partition_key.encode(batch)?, codecs.row.encode(batch)?));
        }
        let mut rows_by_key: HashMap<&[u8], Vec<&[u8]>> = HashMap::new();
        for (keys, rows) in &encoded {
            for (key, row) in keys.iter().zip(rows.iter()) {
                rows_by_key.entry(key).or_default().push(row);
            }
        }
        for (key, rows) in rows_by_key {
            changed.get_or_insert_with(key, |key| key.into());
            if let Some(partition) = self.partitions.get_mut(key)
                && let Some(stored) = partition.inputs.get_mut(input)
            {
                remove_one_of_each(stored, &rows, |row| row);
            }
        }
        Ok(())
    }

    /// Adds the rows of `batch` to an `input`, and the keys of their partitions to `changed`.
    fn insert(&mut self, input: usize, batch: &RecordBatch, changed: &mut HashSet<RowBytes>) -> Result<()> {
        let keys = self.input_codecs[input].partition_key.encode(batch)?;
        let rows = self.input_codecs[input].row.encode(batch)?;
        let times = self.closing.as_ref().map(|closing| times(batch, closing.column));
        for (index, key) in keys.iter().enumerate() {
            changed.get_or_insert_with(key, |key| key.into());
            let timer = times.as_ref().map_or(END_OF_TIME, |times| times[index]);
            let partition = self.partitions.entry(key, timer);
            partition.inputs.resize_with(self.input_codecs.len(), Vec::new);
            partition.inputs[input].push(rows.row(index).into());
        }
        Ok(())
    }

    /// Runs the query once on all the `changed` partitions, and gives the difference from their old results.
    fn rerun(&mut self, changed: &HashSet<RowBytes>) -> Result<Changes> {
        let mut inputs = Vec::new();
        for (input, codecs) in self.input_codecs.iter().enumerate() {
            let partitions = changed.iter().filter_map(|key| self.partitions.get(key));
            let rows = partitions.flat_map(|partition| partition.input(input));
            inputs.push(vec![codecs.row.decode(rows.map(AsRef::as_ref))?]);
        }
        let inserted = (self.query)(inputs)?;

        let mut old_rows = Vec::new();
        for key in changed {
            let Some(partition) = self.partitions.get_mut(key) else { continue };
            old_rows.append(&mut partition.result);
            if partition.inputs.iter().all(Vec::is_empty) {
                self.partitions.remove(key);
            }
        }
        for batch in &inserted {
            let keys = self.result_codecs.partition_key.encode(batch)?;
            let rows = self.result_codecs.row.encode(batch)?;
            for (key, row) in keys.iter().zip(rows.iter()) {
                self.partitions.entry(key, END_OF_TIME).result.push(row.into());
            }
        }
        let deleted = vec![self.result_codecs.row.decode(old_rows.iter().map(AsRef::as_ref))?];
        Changes { deleted, inserted }.consolidated()
    }
}

impl Operator for Recompute {
    fn process(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let mut changed = HashSet::new();
        // With no partition columns, even no rows have a result.
        if !self.has_started && self.result_codecs.partition_key.column_count() == 0 {
            changed.insert(RowBytes::default());
        }
        self.has_started = true;
        for (input, changes) in inputs.iter().enumerate() {
            self.delete(input, &changes.deleted, &mut changed)?;
            for batch in &changes.inserted {
                self.insert(input, batch, &mut changed)?;
            }
        }
        let changes = if changed.is_empty() { Changes::default() } else { self.rerun(&changed)? };
        if let Some(closing) = &self.closing {
            self.partitions.fire_timers(closing.frontier.at(context.time), |_| None);
        }
        Ok(changes)
    }

    fn state_size(&self) -> usize {
        self.partitions.size(|partition| {
            let rows = partition.inputs.iter().flatten().chain(&partition.result);
            rows.map(|row| row.len() + ENTRY_OVERHEAD_BYTES).sum()
        })
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.count(self.has_started.into());
        self.partitions.save(&self.input_codecs[0].partition_key, out, |partition, out| {
            for input in 0..self.input_codecs.len() {
                out.count(partition.input(input).len());
            }
            out.count(partition.result.len());
        })?;
        for (input, codecs) in self.input_codecs.iter().enumerate() {
            let rows = self.partitions.values().flat_map(|partition| partition.input(input));
            out.rows(&codecs.row, rows.map(AsRef::as_ref))?;
        }
        let results = self.partitions.values().flat_map(|partition| &partition.result);
        out.rows(&self.result_codecs.row, results.map(AsRef::as_ref))
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        fn read_rows(saved: &mut StateReader, rows: &mut SavedRows) -> Result<Vec<RowBytes>> {
            saved.list(|_| Ok(rows.next_row()?.into()))
        }
        self.has_started = saved.count()? > 0;
        let keys = saved.rows(&self.input_codecs[0].partition_key)?;
        let mut inputs = self.input_codecs.iter().map(|codecs| saved.rows(&codecs.row)).collect::<Result<Vec<_>>>()?;
        let mut results = saved.rows(&self.result_codecs.row)?;
        self.partitions.restore(keys, saved, |saved| {
            let inputs = inputs.iter_mut().map(|rows| read_rows(saved, rows)).collect::<Result<_>>()?;
            let result = read_rows(saved, &mut results)?;
            Ok(Partition { inputs, result })
        })
    }
}
