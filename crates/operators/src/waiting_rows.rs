//! Rows that wait in a state table for a frontier to pass them.
//!
//! An entry is a **block**: some rows of one input and one key group that came in one call. Its timer is the earliest
//! of their times. Numbers are little-endian.
//!
//! ```text
//! key:   input: u32 | the call's first sequence number: u64 | the block's number in that call: u32
//! value: for each row: its index in the call: u32 | its time: i64, if there is a column of times | the encoded row
//! ```

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use weir_core::Result;
use weir_core::batch::{NULL_TIME, keep_rows, times};
use weir_core::row_codec::{EncodedRows, RowCodec};
use weir_core::state::StateReader;

use crate::frontier::END_OF_TIME;
use crate::state::{EntryId, Key, KeyGroup, RowsByKey, StateTable, TableSpec};
use crate::value_reader::ValueReader;
use crate::{BatchQuery, Context, Frontier, MAX_OPEN_ENTRIES, TimeColumn};

/// A block is written again whenever a part of it is released, so it is kept short.
const MAX_BLOCK_ROWS: usize = 128;

/// A sample reads no more blocks than this, each of which may be full.
const MAX_OPEN_BLOCKS: usize = MAX_OPEN_ENTRIES / 16;

/// Released rows are decoded into batches of at most this many.
const MAX_BATCH_ROWS: usize = 32 << 10;

/// The wall clock never comes to this. Only the steps in which time moves to the end of the input pass it.
const AFTER_ALL_ARRIVALS: i64 = 1 << 62;

/// Holds the rows of append-only inputs, and releases them in the order of their arrival as they become final.
pub(crate) struct WaitingRows {
    /// One for each input.
    row_codecs: Vec<RowCodec>,
    /// `None` if every call has all key groups.
    key_codec: Option<RowCodec>,
    /// With none, no row is final until the input ends.
    closing: Option<TimeColumn>,
    /// Whether the rows that wait for the end of the input may then be released in several calls.
    ends_in_pieces: bool,
}

/// The rows of one input that are to wait, from one call.
#[derive(Default)]
struct Arrivals {
    batches: Vec<EncodedRows>,
    rows: Vec<Arrival>,
}

struct Arrival {
    time: i64,
    index_in_call: u32,
    batch: u32,
    index_in_batch: u32,
    group: KeyGroup,
}

/// A row in a block.
struct StoredRow<'a> {
    input: usize,
    sequence: u64,
    time: i64,
    row: &'a [u8],
    /// All that the block has of it.
    bytes: &'a [u8],
}

impl WaitingRows {
    /// Rows are stored in the key group of their `key_columns`. With no such columns, the input must not be partitioned.
    pub fn new(inputs: &[SchemaRef], key_columns: &[usize], closing: Option<TimeColumn>) -> Result<Self> {
        let key_codec = match inputs.first() {
            Some(input) if !key_columns.is_empty() => Some(RowCodec::for_keys(input, key_columns.iter().copied())?),
            _ => None,
        };
        let row_codecs = inputs.iter().map(RowCodec::new).collect::<Result<_>>()?;
        Ok(Self { row_codecs, key_codec, closing, ends_in_pieces: false })
    }

    /// Holds the rows of one `input` until that ends. If they are many, it then releases some in each of several calls.
    ///
    /// For that, the timer of a block is its sequence number, counted from [`AFTER_ALL_ARRIVALS`].
    pub fn until_end(input: &SchemaRef) -> Result<Self> {
        Ok(Self { ends_in_pieces: true, ..Self::new(std::slice::from_ref(input), &[], None)? })
    }

    pub fn table(&self) -> TableSpec {
        let frontier = self.closing.as_ref().map(|closing| closing.frontier.clone());
        TableSpec { frontier: frontier.or(self.ends_in_pieces.then_some(Frontier::Arrival)), ..TableSpec::default() }
    }

    pub fn key_codec(&self) -> Option<&RowCodec> {
        self.key_codec.as_ref()
    }

    pub fn input_count(&self) -> usize {
        self.row_codecs.len()
    }

    /// Takes the new rows of each input, and gives the rows of each that are final now. No batch of those is empty.
    pub fn advance(
        &self,
        inputs: impl IntoIterator<Item = Vec<RecordBatch>>,
        table: &mut StateTable,
        first_sequence: u64,
    ) -> Result<Vec<Vec<RecordBatch>>> {
        let mut released = self.release(table)?;
        let frontier = table.frontier();
        for (input, (batches, released)) in inputs.into_iter().zip(&mut released).enumerate() {
            let mut arrivals = Arrivals::default();
            let mut first_index = 0;
            for batch in batches {
                let waiting = self.waiting_in(&batch, frontier);
                self.add_arrivals(input, &batch, &waiting, first_index, &mut arrivals)?;
                first_index += batch.num_rows() as u32;
                if waiting.len() < batch.num_rows() {
                    released.push(self.final_part(batch, &waiting, frontier)?);
                }
            }
            self.store(input, &arrivals, table, first_sequence)?;
        }
        Ok(released)
    }

    /// The indices of the rows of `batch` that are not final.
    fn waiting_in(&self, batch: &RecordBatch, frontier: i64) -> Vec<u32> {
        let all_rows = 0..batch.num_rows() as u32;
        match &self.closing {
            _ if frontier == END_OF_TIME => Vec::new(),
            None => all_rows.collect(),
            Some(closing) => {
                let times = times(batch, closing.column);
                all_rows.filter(|&row| times[row as usize] >= frontier).collect()
            }
        }
    }

    fn final_part(&self, batch: RecordBatch, waiting: &[u32], frontier: i64) -> Result<RecordBatch> {
        let final_count = batch.num_rows() - waiting.len();
        match (&self.closing, waiting.first()) {
            (Some(closing), Some(&first)) if (first as usize) < final_count => {
                keep_rows(&batch, times(&batch, closing.column).iter().map(|&time| time < frontier))
            }
            _ => Ok(batch.slice(0, final_count)),
        }
    }

    /// Encodes the `rows` of a `batch`, whose first row has the index `first_index` in its call.
    fn add_arrivals(
        &self,
        input: usize,
        batch: &RecordBatch,
        rows: &[u32],
        first_index: u32,
        arrivals: &mut Arrivals,
    ) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let keys = self.key_codec.as_ref().map(|codec| codec.encode_rows(batch, rows)).transpose()?;
        let times = self.closing.as_ref().map(|closing| times(batch, closing.column));
        let batch_number = arrivals.batches.len() as u32;
        arrivals.batches.push(self.row_codecs[input].encode_rows(batch, rows)?);
        arrivals.rows.extend(rows.iter().enumerate().map(|(index, &row)| Arrival {
            time: times.as_ref().map_or(NULL_TIME, |times| times[row as usize]),
            index_in_call: first_index + row,
            batch: batch_number,
            index_in_batch: index as u32,
            group: keys.as_ref().map_or(0, |keys| Key::new(keys.row(index)).group()),
        }));
        Ok(())
    }

    fn store(&self, input: usize, arrivals: &Arrivals, table: &mut StateTable, first_sequence: u64) -> Result<()> {
        let groups: Vec<u32> = arrivals.rows.iter().map(|row| row.group.into()).collect();
        let Some(&last_group) = groups.iter().max() else { return Ok(()) };
        let mut order = RowsByKey::new(&groups, last_group as usize + 1).rows;

        let mut keys = Vec::new();
        let mut blocks = Vec::new();
        for rows in order.chunk_by_mut(|&a, &b| groups[a as usize] == groups[b as usize]) {
            // Rows that share a block are then released at about the same time.
            if rows.len() > MAX_BLOCK_ROWS {
                rows.sort_by_key(|&row| arrivals.rows[row as usize].time);
            }
            for rows in rows.chunks(MAX_BLOCK_ROWS) {
                keys.push(block_key(input, first_sequence, blocks.len()));
                blocks.push(rows);
            }
        }
        let keys = keys.iter().zip(&blocks).map(|(key, rows)| match self.key_codec {
            Some(_) => Key::in_group(arrivals.rows[rows[0] as usize].group, key),
            None => Key::new(key),
        });

        let mut bytes = Vec::new();
        table.for_each_entry(&keys.collect::<Vec<_>>(), &[], |table, block, mut entry| {
            bytes.clear();
            let mut earliest =
                if self.ends_in_pieces { AFTER_ALL_ARRIVALS + first_sequence as i64 } else { END_OF_TIME };
            for row in blocks[block].iter().map(|&row| &arrivals.rows[row as usize]) {
                bytes.extend_from_slice(&row.index_in_call.to_le_bytes());
                if self.closing.is_some() {
                    bytes.extend_from_slice(&row.time.to_le_bytes());
                }
                bytes.extend_from_slice(arrivals.batches[row.batch as usize].row(row.index_in_batch as usize));
                earliest = earliest.min(row.time);
            }
            let end = table.value(entry).len();
            table.splice(&mut entry, end..end, bytes.len())?.copy_from_slice(&bytes);
            table.set_timer(entry, earliest);
            Ok(())
        })
    }

    fn read_block<'t>(
        &self,
        table: &'t StateTable,
        entry: EntryId,
        mut visit: impl FnMut(StoredRow<'t>),
    ) -> Result<()> {
        let mut key = ValueReader::new(table.key(entry));
        let input = u32::from_le_bytes(key.array()?) as usize;
        let first_sequence = u64::from_le_bytes(key.array()?);
        let codec = self.row_codecs.get(input).ok_or_else(ValueReader::damaged)?;
        let mut reader = ValueReader::new(table.value(entry));
        while !reader.rest().is_empty() {
            let start = reader.rest();
            let sequence = first_sequence + u64::from(u32::from_le_bytes(reader.array()?));
            let time = if self.closing.is_some() { reader.number()? } else { NULL_TIME };
            let row = reader.row(codec)?;
            visit(StoredRow { input, sequence, time, row, bytes: &start[..start.len() - reader.rest().len()] });
        }
        Ok(())
    }

    /// Takes out the stored rows that the frontier has passed.
    fn release(&self, table: &mut StateTable) -> Result<Vec<Vec<RecordBatch>>> {
        let frontier = table.frontier();
        let due = table.due()?;
        let mut final_rows = vec![Vec::new(); self.input_count()];
        let mut kept_bytes = Vec::new();
        let mut remainders = Vec::with_capacity(due.len());
        for due in &due {
            let start = kept_bytes.len();
            let mut earliest = END_OF_TIME;
            self.read_block(table, due.entry, |stored| {
                if stored.time < frontier || frontier == END_OF_TIME || self.ends_in_pieces {
                    final_rows[stored.input].push((stored.sequence, stored.row));
                } else {
                    kept_bytes.extend_from_slice(stored.bytes);
                    earliest = earliest.min(stored.time);
                }
            })?;
            remainders.push((start..kept_bytes.len(), earliest));
        }
        let released = self.decode(final_rows)?;

        for (mut due, (kept, earliest)) in due.into_iter().zip(remainders) {
            if kept.is_empty() {
                table.remove(due.entry)?;
            } else {
                table.set_value(&mut due.entry, &kept_bytes[kept])?;
                table.set_timer(due.entry, earliest);
            }
        }
        Ok(released)
    }

    /// Decodes the rows of each input, in the order of their sequence numbers.
    fn decode(&self, inputs: Vec<Vec<(u64, &[u8])>>) -> Result<Vec<Vec<RecordBatch>>> {
        let mut decoded = Vec::with_capacity(inputs.len());
        for (codec, mut rows) in self.row_codecs.iter().zip(inputs) {
            rows.sort_by_key(|&(sequence, _)| sequence);
            let batches = rows.chunks(MAX_BATCH_ROWS).map(|rows| codec.decode(rows.iter().map(|&(_, row)| row)));
            decoded.push(batches.collect::<Result<_>>()?);
        }
        Ok(decoded)
    }

    /// The waiting rows of each input, or about [`MAX_OPEN_ENTRIES`] of them if there are more.
    pub fn sample(&self, table: &mut StateTable) -> Result<Vec<Vec<RecordBatch>>> {
        let mut rows = vec![Vec::new(); self.input_count()];
        for entry in table.sample(MAX_OPEN_BLOCKS)? {
            self.read_block(table, entry, |stored| rows[stored.input].push((stored.sequence, stored.row)))?;
            if rows.iter().map(Vec::len).sum::<usize>() >= MAX_OPEN_ENTRIES {
                break;
            }
        }
        self.decode(rows)
    }

    /// What `query` makes of a [sample](Self::sample) and the `open_input`, if there is only one input.
    pub fn preview(
        &self,
        query: &BatchQuery,
        open_input: Vec<RecordBatch>,
        table: &mut StateTable,
    ) -> Result<Vec<RecordBatch>> {
        if self.input_count() != 1 {
            return Ok(Vec::new());
        }
        let mut rows = self.sample(table)?;
        rows[0].extend(open_input);
        // Rows that are not final may fail an expression that their final form passes.
        Ok(query(rows).unwrap_or_default())
    }

    /// Reads format 1, which has a list of batches for each input.
    pub fn migrate(&self, saved: &mut StateReader, table: &mut StateTable, context: &mut Context) -> Result<()> {
        for input in 0..self.input_count() {
            for batch in saved.batches()? {
                let mut arrivals = Arrivals::default();
                let all_rows = Vec::from_iter(0..batch.num_rows() as u32);
                self.add_arrivals(input, &batch, &all_rows, 0, &mut arrivals)?;
                self.store(input, &arrivals, table, context.first_sequence)?;
                context.first_sequence += batch.num_rows() as u64;
            }
        }
        Ok(())
    }
}

fn block_key(input: usize, first_sequence: u64, number: usize) -> [u8; 16] {
    let mut key = [0; 16];
    key[..4].copy_from_slice(&(input as u32).to_le_bytes());
    key[4..12].copy_from_slice(&first_sequence.to_le_bytes());
    key[12..].copy_from_slice(&(number as u32).to_le_bytes());
    key
}
