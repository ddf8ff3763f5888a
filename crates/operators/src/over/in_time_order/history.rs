//! The fallback for a moving frame: the arguments of its rows are kept, and each new row's frame is evaluated afresh.
//!
//! ```text
//! root:    clock: i64
//! history: a serial number: u64, big-endian, maps to the row's position: i64 | its encoded arguments
//! ```
//!
//! Rows that the call's filter drops are not kept.

use std::ops::{Bound, Range};

use arrow::array::{ArrayRef, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{concat, take};
use weir_core::Result;
use weir_core::row_codec::RowCodec;

use super::lookback::Lookback;
use super::partitions::{CallState, Partitions, history_of, next_number};
use crate::over::call::{CallInput, TypedCall, with_type};
use crate::over::frames::evaluate_frames;
use crate::value_reader::ValueReader;

/// The rows of all frames, partition by partition.
#[derive(Default)]
struct Layout {
    /// Each is the index of a new row, or the number of new rows plus the index of a stored one.
    rows: Vec<u32>,
    /// One for each of `rows`.
    positions: Vec<i64>,
    stored_bytes: Vec<u8>,
    stored_rows: Vec<Range<usize>>,
    /// One for each new row, partition by partition.
    frames: Vec<Range<usize>>,
}

impl Layout {
    fn add_stored(&mut self, value: &[u8], new_count: usize) -> Result<()> {
        let mut reader = ValueReader::new(value);
        self.positions.push(reader.number()?);
        self.rows.push((new_count + self.stored_rows.len()) as u32);
        let start = self.stored_bytes.len();
        self.stored_bytes.extend_from_slice(reader.rest());
        self.stored_rows.push(start..self.stored_bytes.len());
        Ok(())
    }
}

pub(super) fn evaluate(
    call: &TypedCall,
    input: &CallInput,
    lookback: &Lookback,
    mut state: CallState,
) -> Result<ArrayRef> {
    let partitions = state.partitions;
    let new_count = partitions.row_count();
    let codec = RowCodec::for_types(call.argument_types.iter().cloned())?;
    let encoded = codec.encode_columns(&input.arguments, new_count)?;
    let mut layout = Layout::default();
    let mut buffer = Vec::new();
    state.for_each_root(&0_i64.to_le_bytes(), |table, partition, root| {
        let mut clock = ValueReader::new(table.value(root)).number()?;
        let mut history = history_of(table, root, &mut buffer)?;
        let first_stored = layout.rows.len();
        let mut outcome = Ok(());
        history.scan(table, Bound::Unbounded, |_, value| {
            outcome = layout.add_stored(value, new_count);
            outcome.is_ok()
        })?;
        outcome?;

        let first_new = layout.rows.len();
        let mut frame = first_stored..first_stored;
        for rows in partitions.steps(partition, lookback.includes_peers()) {
            let (first, last) = lookback.advance(&mut clock, partitions.times[rows[0] as usize]);
            let is_taken = |row: &&u32| input.filter.as_ref().is_none_or(|filter| filter.value(**row as usize));
            layout.rows.extend(rows.iter().filter(is_taken));
            layout.positions.resize(layout.rows.len(), clock);
            frame.start += layout.positions[frame.start..].partition_point(|&position| position < first);
            frame.end += layout.positions[frame.end..].partition_point(|&position| position <= last);
            frame.end = frame.end.max(frame.start);
            layout.frames.resize(layout.frames.len() + rows.len(), frame.clone());
        }

        let mut passed = first_stored..frame.start;
        history.drain_while(table, |_, _| passed.next().is_some())?;
        let numbers = next_number(&history, table)?..;
        for (number, index) in numbers.zip(frame.start.max(first_new)..layout.rows.len()) {
            buffer.clear();
            buffer.extend_from_slice(&layout.positions[index].to_le_bytes());
            buffer.extend_from_slice(encoded.row(layout.rows[index] as usize));
            history.insert(table, &number.to_be_bytes(), &buffer)?;
        }
        table.value_mut(root).copy_from_slice(&clock.to_le_bytes());
        table.set_timer(root, lookback.expiry(clock));
        Ok(())
    })?;

    let stored = codec.decode_columns(layout.stored_rows.iter().map(|row| &layout.stored_bytes[row.clone()]))?;
    let rows = UInt32Array::from(layout.rows);
    let mut arguments = Vec::new();
    for (new, stored) in input.arguments.iter().zip(stored) {
        let stored = with_type(&stored, new.data_type())?;
        arguments.push(take(&concat(&[new, &stored])?, &rows, None)?);
    }
    let values = evaluate_frames(call, &CallInput { arguments, filter: None }, &layout.frames)?;
    Ok(take(&values, &UInt32Array::from(partitions.places()), None)?)
}

/// Evaluates a call whose frame is a row's peers, or the row alone. That needs no state.
pub(super) fn evaluate_peers(
    call: &TypedCall,
    input: &CallInput,
    includes_peers: bool,
    partitions: &Partitions,
) -> Result<ArrayRef> {
    let mut frames = Vec::with_capacity(partitions.row_count());
    for peers in (0..partitions.count()).flat_map(|partition| partitions.steps(partition, includes_peers)) {
        let frame = frames.len()..frames.len() + peers.len();
        frames.resize(frame.end, frame);
    }
    let values = evaluate_frames(call, &by_partition(input, partitions)?, &frames)?;
    Ok(take(&values, &UInt32Array::from(partitions.places()), None)?)
}

/// `input` with the rows of each partition side by side.
pub(super) fn by_partition(input: &CallInput, partitions: &Partitions) -> Result<CallInput> {
    let rows = &partitions.rows.rows;
    let indices = UInt32Array::from(rows.clone());
    let arguments = input.arguments.iter().map(|values| take(values, &indices, None)).collect::<Result<_, _>>()?;
    let reorder = |filter: &BooleanBuffer| rows.iter().map(|&row| filter.value(row as usize)).collect();
    Ok(CallInput { arguments, filter: input.filter.as_ref().map(reorder) })
}
