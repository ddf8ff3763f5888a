//! Operators that hand their rows to a bounded query: once they are final, or whenever they change.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use hashbrown::{HashMap, HashSet};

use super::keyed::{Bytes, Keyed, OVERHEAD, remove_each};
use super::pending::Pending;
use super::{Changes, Context, Operator, StateReader, StateWriter, TimeColumn, times};
use weir_core::Result;
use weir_core::row_codec::RowCodec;

/// A bounded query, from the rows of each of its inputs to its result.
pub type Function = Box<dyn FnMut(Vec<Vec<RecordBatch>>) -> Result<Vec<RecordBatch>> + Send>;

/// Holds rows that only come, and runs the query on each window as it closes, or on all at the end.
pub struct BufferUntilWatermark {
    function: Function,
    closing: Option<TimeColumn>,
    inputs: Vec<Pending>,
}

impl BufferUntilWatermark {
    pub fn new(function: Function, closing: Option<TimeColumn>, inputs: usize) -> Self {
        Self { function, closing, inputs: (0..inputs).map(|_| Pending::default()).collect() }
    }
}

impl Operator for BufferUntilWatermark {
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let (column, frontier) =
            (self.closing.as_ref().map(|it| it.column), TimeColumn::frontier(&self.closing, context.time));
        let mut ready = Vec::new();
        for (pending, input) in self.inputs.iter_mut().zip(inputs) {
            input.inserted.into_iter().try_for_each(|batch| pending.push(batch, column))?;
            ready.push(pending.release(frontier, column)?);
        }
        let is_due = context.time.ended || ready.iter().any(|batches| !batches.is_empty());
        Ok(Changes::inserts(if is_due { (self.function)(ready)? } else { Vec::new() }))
    }

    fn size(&self) -> usize {
        self.inputs.iter().map(Pending::size).sum()
    }

    fn open_rows(&mut self, input: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let [pending] = &self.inputs[..] else { return Ok(Vec::new()) };
        // Rows that are not final may fail an expression that their final form passes.
        Ok((self.function)(vec![pending.batches().cloned().chain(input).collect()]).unwrap_or_default())
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("waiting rows")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        self.inputs.iter().for_each(|pending| out.batches(pending.batches()));
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        let column = self.closing.as_ref().map(|closing| closing.column);
        self.inputs.iter_mut().try_for_each(|pending| pending.restore(saved, column))
    }
}

#[derive(Default)]
struct Partition {
    /// The rows of each input.
    inputs: Vec<Vec<Bytes>>,
    /// The result as it was last reported.
    result: Vec<Bytes>,
}

impl Partition {
    /// The rows of the input at `place`, or past the last of `inputs`, those of the result.
    fn rows(&self, place: usize, inputs: usize) -> &[Bytes] {
        if place == inputs { &self.result } else { self.inputs.get(place).map_or(&[], Vec::as_slice) }
    }
}

/// Keeps all rows by partition, reruns the query on the partitions that changed, and reports the difference.
pub struct Recompute {
    function: Function,
    closing: Option<TimeColumn>,
    /// For each input and then for the result, the codecs of its partition key and of its rows.
    codecs: Vec<(RowCodec, RowCodec)>,
    partitions: Keyed<Partition>,
    started: bool,
}

impl Recompute {
    /// `schemas` are those of the inputs and then of the result, each with its partition columns.
    pub fn new(function: Function, closing: Option<TimeColumn>, schemas: &[(SchemaRef, Vec<usize>)]) -> Result<Self> {
        let codecs = |(schema, key): &(SchemaRef, Vec<usize>)| {
            Ok((RowCodec::of_keys(schema, key.iter().copied())?, RowCodec::new(schema)?))
        };
        let codecs = schemas.iter().map(codecs).collect::<Result<_>>()?;
        Ok(Self { function, closing, codecs, partitions: Keyed::default(), started: false })
    }

    fn absorb(&mut self, input: usize, changes: &Changes, touched: &mut HashSet<Bytes>) -> Result<()> {
        let (key_codec, row_codec) = &self.codecs[input];
        let encode = |batch: &RecordBatch| Ok((key_codec.encode(batch)?, row_codec.encode(batch)?));
        let deleted = changes.deleted.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let mut going: HashMap<&[u8], Vec<&[u8]>> = HashMap::new();
        deleted
            .iter()
            .flat_map(|(keys, rows)| keys.iter().zip(rows.iter()))
            .for_each(|(key, row)| going.entry(key).or_default().push(row));
        for (key, rows) in going {
            touched.get_or_insert_with(key, |key| key.into());
            if let Some(stored) = self.partitions.get_mut(key).and_then(|partition| partition.inputs.get_mut(input)) {
                remove_each(stored, &rows, |row| row);
            }
        }
        for batch in &changes.inserted {
            let ((keys, rows), due) =
                (encode(batch)?, self.closing.as_ref().map(|closing| times(batch, closing.column)));
            for (place, (key, row)) in keys.iter().zip(rows.iter()).enumerate() {
                touched.get_or_insert_with(key, |key| key.into());
                let partition = self.partitions.entry(key, due.as_ref().map_or(i64::MAX, |due| due[place]));
                partition.inputs.resize_with(self.codecs.len() - 1, Vec::new);
                partition.inputs[input].push(row.into());
            }
        }
        Ok(())
    }

    fn rerun(&mut self, touched: &HashSet<Bytes>) -> Result<Changes> {
        let Some(((key_codec, result_codec), inputs)) = self.codecs.split_last() else { return Ok(Changes::default()) };
        let rows_of = |(input, (_, codec)): (usize, &(RowCodec, RowCodec))| {
            let rows = touched.iter().filter_map(|key| self.partitions.get(key)?.inputs.get(input)).flatten();
            Ok(vec![codec.decode(rows.map(AsRef::as_ref))?])
        };
        let inserted = (self.function)(inputs.iter().enumerate().map(rows_of).collect::<Result<_>>()?)?;
        let mut old = Vec::new();
        for key in touched {
            let Some(partition) = self.partitions.get_mut(key) else { continue };
            old.append(&mut partition.result);
            if partition.inputs.iter().all(Vec::is_empty) {
                self.partitions.remove(key);
            }
        }
        for batch in &inserted {
            for (key, row) in key_codec.encode(batch)?.iter().zip(result_codec.encode(batch)?.iter()) {
                self.partitions.entry(key, i64::MAX).result.push(row.into());
            }
        }
        Changes { deleted: vec![result_codec.decode(old.iter().map(AsRef::as_ref))?], inserted }.consolidated()
    }
}

impl Operator for Recompute {
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let mut touched = HashSet::new();
        // With no partitions, even no rows have a result.
        if !std::mem::replace(&mut self.started, true) && self.codecs[0].0.schema.fields().is_empty() {
            touched.insert(Bytes::default());
        }
        inputs.iter().enumerate().try_for_each(|(input, changes)| self.absorb(input, changes, &mut touched))?;
        let changes = if touched.is_empty() { Changes::default() } else { self.rerun(&touched)? };
        if let Some(closing) = &self.closing {
            self.partitions.expire(closing.bound.at(context.time), |_| None);
        }
        Ok(changes)
    }

    fn size(&self) -> usize {
        self.partitions.size(|partition| {
            partition.inputs.iter().flatten().chain(&partition.result).map(|row| row.len() + OVERHEAD).sum()
        })
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("rows and result")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        let inputs = self.codecs.len() - 1;
        out.count(self.started.into());
        self.partitions.save(&self.codecs[0].0, out, |partition, out| {
            (0..=inputs).for_each(|place| out.count(partition.rows(place, inputs).len()));
        })?;
        self.codecs.iter().enumerate().try_for_each(|(place, (_, codec))| {
            out.rows(codec, self.partitions.values().flat_map(|it| it.rows(place, inputs)).map(AsRef::as_ref))
        })
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.started = saved.count()? > 0;
        let keys = saved.rows(&self.codecs[0].0)?;
        let mut all = self.codecs.iter().map(|(_, codec)| saved.rows(codec)).collect::<Result<Vec<_>>>()?;
        self.partitions.restore(keys, saved, |saved| {
            let lists = all.iter_mut().map(|rows| saved.list(|_| Ok(rows.next()?.into())));
            let mut inputs = lists.collect::<Result<Vec<_>>>()?;
            Ok(Partition { result: inputs.pop().unwrap_or_default(), inputs })
        })
    }
}
