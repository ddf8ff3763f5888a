//! How a top-N encodes its rows, puts them in order, and decodes them.
//!
//! No column is stored twice. A row is its partition's key, its **sort key**, and the **rest**: the columns that are in
//! neither. The rest of an updating input's row is in the ordered encoding, since it breaks ties.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use weir_core::batch::{NULL_TIME, batch_of};
use weir_core::row_codec::{EncodedRows, RowCodec};
use weir_core::{Changes, Result};

use super::TopNSpec;
use crate::sort::{compare, sort_rows};

/// The most rows in one batch of changes.
const BATCH_ROWS: usize = 32_768;

#[derive(Clone)]
pub(super) struct Codecs {
    pub key: RowCodec,
    pub order: RowCodec,
    /// For the first columns of the order, as far as they have a fixed width. If none has, it is for the first.
    pub order_prefix: RowCodec,
    pub rest: RowCodec,
    /// Where each column of the rows is among the columns of the sort key, the rest and the key.
    sources: Vec<usize>,
    output: SchemaRef,
    shows_rank: bool,
}

/// A row of the result.
#[derive(Clone, Copy)]
pub(super) struct RankedRow<'a> {
    pub key: &'a [u8],
    /// The sort key, and then the rest.
    pub bytes: &'a [u8],
    pub rank: u64,
}

impl Codecs {
    pub fn new(spec: &TopNSpec) -> Result<Self> {
        let order: Vec<_> = spec.order.iter().map(|&(column, options)| (spec.original(column), options)).collect();
        let partition: Vec<_> = spec.partition.iter().map(|&column| spec.original(column)).collect();
        let mut stored: Vec<_> = order.iter().map(|&(column, _)| column).collect();
        // A key does not keep the sign of a zero.
        let is_in_key =
            |column: usize| partition.contains(&column) && !spec.input.field(column).data_type().is_floating();
        let rest: Vec<_> = (0..spec.row_width()).filter(|&it| !stored.contains(&it) && !is_in_key(it)).collect();
        stored.extend(rest.iter().chain(&partition));
        let sources = (0..spec.row_width()).filter_map(|column| stored.iter().position(|&it| it == column)).collect();
        let rest = if spec.is_input_updating {
            let ascending: Vec<_> = rest.into_iter().map(|column| (column, SortOptions::default())).collect();
            RowCodec::for_order(&spec.input, &ascending)?
        } else {
            RowCodec::for_columns(&spec.input, rest)?
        };
        let has_fixed_width =
            |&&(column, _): &&(usize, SortOptions)| spec.input.field(column).data_type().is_primitive();
        let prefix_length = order.iter().take_while(has_fixed_width).count().max(1).min(order.len());
        Ok(Self {
            order_prefix: RowCodec::for_order(&spec.input, &order[..prefix_length])?,
            key: RowCodec::for_keys(&spec.input, partition)?,
            order: RowCodec::for_order(&spec.input, &order)?,
            rest,
            sources,
            output: spec.output.clone(),
            shows_rank: spec.shows_rank,
        })
    }

    pub fn decode(&self, rows: &[RankedRow]) -> Result<RecordBatch> {
        let mut bytes: Vec<_> = rows.iter().map(|row| row.bytes).collect();
        let mut stored = self.order.decode_prefixes(&mut bytes)?;
        stored.extend(self.rest.decode_prefixes(&mut bytes)?);
        if self.sources.iter().any(|&source| source >= stored.len()) {
            stored.extend(self.key.decode_columns(rows.iter().map(|row| row.key))?);
        }
        let mut columns: Vec<_> = self.sources.iter().map(|&source| stored[source].clone()).collect();
        if self.shows_rank {
            columns.push(Arc::new(UInt64Array::from_iter_values(rows.iter().map(|row| row.rank))));
        }
        batch_of(&self.output, columns, rows.len())
    }
}

/// Decodes rows into batches as they come.
pub(super) struct Batches<'a> {
    codecs: &'a Codecs,
    rows: Vec<RankedRow<'a>>,
    batches: Vec<RecordBatch>,
}

impl<'a> Batches<'a> {
    pub fn new(codecs: &'a Codecs) -> Self {
        Self { codecs, rows: Vec::new(), batches: Vec::new() }
    }

    #[inline]
    pub fn push(&mut self, row: RankedRow<'a>) -> Result<()> {
        self.rows.push(row);
        if self.rows.len() == BATCH_ROWS {
            self.batches.push(self.codecs.decode(&self.rows)?);
            self.rows.clear();
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<RecordBatch>> {
        if !self.rows.is_empty() {
            self.batches.push(self.codecs.decode(&self.rows)?);
        }
        Ok(self.batches)
    }
}

/// Copies of rows of the result, which outlast changes to the state.
#[derive(Default)]
pub(super) struct RowList {
    bytes: Vec<u8>,
    rows: Vec<ListedRow>,
}

struct ListedRow {
    start: usize,
    key_end: usize,
    end: usize,
    rank: u64,
    time: i64,
}

impl RowList {
    /// Adds the row whose sort key and rest are `parts` put together. Its `time` serves only to sort by.
    #[inline]
    pub fn push(&mut self, key: &[u8], parts: [&[u8]; 2], rank: u64, time: i64) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(key);
        self.bytes.extend_from_slice(parts[0]);
        self.bytes.extend_from_slice(parts[1]);
        self.rows.push(ListedRow { start, key_end: start + key.len(), end: self.bytes.len(), rank, time });
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Reverses the order of the rows from `start` on.
    pub fn reverse_from(&mut self, start: usize) {
        self.rows[start..].reverse();
    }

    pub fn sort_by_time(&mut self) {
        self.rows.sort_by_key(|row| row.time);
    }

    pub fn iter(&self) -> impl Iterator<Item = RankedRow<'_>> {
        self.rows.iter().map(|row| RankedRow {
            key: &self.bytes[row.start..row.key_end],
            bytes: &self.bytes[row.key_end..row.end],
            rank: row.rank,
        })
    }

    pub fn decode(&self, codecs: &Codecs) -> Result<Vec<RecordBatch>> {
        let mut batches = Batches::new(codecs);
        self.iter().try_for_each(|row| batches.push(row))?;
        batches.finish()
    }
}

/// Changes to the result.
#[derive(Default)]
pub(super) struct Output {
    deleted: RowList,
    inserted: RowList,
}

impl Output {
    /// Inserts so many `copies` of a row, or deletes them if that is negative.
    #[inline]
    pub fn add(&mut self, key: &[u8], parts: [&[u8]; 2], rank: u64, copies: i64) {
        let list = if copies < 0 { &mut self.deleted } else { &mut self.inserted };
        for _ in 0..copies.unsigned_abs() {
            list.push(key, parts, rank, NULL_TIME);
        }
    }

    pub fn decode(&self, codecs: &Codecs) -> Result<Changes> {
        Ok(Changes { deleted: self.deleted.decode(codecs)?, inserted: self.inserted.decode(codecs)? })
    }
}

/// The time that a sort key starts with, in ascending order. The times of sorted keys ascend, also with NULLs.
pub(super) fn leading_time(sort_key: &[u8]) -> i64 {
    match sort_key.first_chunk::<9>() {
        Some(&[0, ..]) => i64::MIN,
        Some(&[1, ref time @ ..]) => i64::from_be_bytes(*time) ^ i64::MIN,
        _ => NULL_TIME,
    }
}

/// The order of the rows of one batch of an append-only input.
#[derive(Clone, Copy)]
pub(super) struct ArrivalOrder<'a> {
    pub sort_keys: &'a EncodedRows,
    pub latest_leads: bool,
}

impl ArrivalOrder<'_> {
    #[inline]
    fn compare(self, a: u32, b: u32) -> Ordering {
        let arrival = if self.latest_leads { b.cmp(&a) } else { a.cmp(&b) };
        compare(self.sort_keys.row(a as usize), self.sort_keys.row(b as usize)).then(arrival)
    }

    /// Of the `rows` from `start` on, keeps the first `count` in this order, and sorts them.
    #[inline]
    pub fn keep_first(self, rows: &mut Vec<u32>, start: usize, count: usize) {
        if rows.len() - start > count {
            rows[start..].select_nth_unstable_by(count.saturating_sub(1), |&a, &b| self.compare(a, b));
            rows.truncate(start + count);
        }
        sort_rows(&mut rows[start..], self.sort_keys, |a, b| self.compare(a, b));
    }
}
