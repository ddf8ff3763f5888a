//! The aggregates that are not [kept in place](super::in_place), whose states may be of any size.
//!
//! To merge such states takes accumulators, and costs as much as they are large. So a group only lists them, as
//! **pieces**, and they are merged later and for many groups at a time.
//!
//! ```text
//! piece: kind: u8 | length: u32, little-endian | body
//! ```
//!
//! | Kind | Body |
//! |---|---|
//! | 0 | The states of these calls for some of the group's rows, as an encoded row |
//! | 1 | A reference to further pieces in the [overflow table](super::overflow) |
//! | 2 | The results of these calls as they were last emitted, as an encoded row |

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat_batches;
use weir_core::row_codec::{EncodedRows, RowCodec};
use weir_core::{Error, Result};

use super::aggregation::{Aggregation, Emit};
use super::byte_list::{ByteList, read_u32};
use super::overflow::{self, Access};
use crate::state::{KeyGroup, StateTable};

pub const STATES: u8 = 0;
pub const REFERENCE: u8 = 1;
pub const RESULTS: u8 = 2;

pub const PIECE_HEADER_BYTES: usize = 5;

/// About how many bytes of pieces are merged at one go, so that the hash tables of their values stay in the cache.
const BYTES_PER_MERGE: usize = 96 << 10;

pub struct Piece<'a> {
    pub kind: u8,
    pub body: &'a [u8],
    /// The header and the body.
    pub bytes: &'a [u8],
}

impl<'a> Piece<'a> {
    /// The piece that `bytes` start with.
    #[inline]
    pub fn first_in(bytes: &'a [u8]) -> Option<Self> {
        let header = bytes.get(..PIECE_HEADER_BYTES)?;
        let bytes = bytes.get(..PIECE_HEADER_BYTES + read_u32(&header[1..]) as usize)?;
        Some(Self { kind: header[0], body: &bytes[PIECE_HEADER_BYTES..], bytes })
    }

    #[inline]
    fn all_in(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let piece = Self::first_in(bytes)?;
            bytes = &bytes[piece.bytes.len()..];
            Some(piece)
        })
    }
}

/// Appends a piece to the last string of `out`.
#[inline]
pub fn append_piece(out: &mut ByteList, kind: u8, body: &[u8]) -> Result<()> {
    let Ok(length) = u32::try_from(body.len()) else {
        return Err(Error::in_data("the values that one group has collected take more than 4 GiB")
            .with_help("collect fewer values for each key, as with a window or more keys"));
    };
    out.extend_last(&[kind]);
    out.extend_last(&length.to_le_bytes());
    out.extend_last(body);
    Ok(())
}

/// Appends to the last string of `out` all the states among `pieces`, and among those that they refer to, in order.
pub fn append_loaded(
    out: &mut ByteList,
    pieces: &[u8],
    overflow: &mut StateTable,
    group: KeyGroup,
    access: Access,
) -> Result<()> {
    // What has overflowed starts with the reference to what overflowed before it, so they may nest very deeply.
    let mut unfinished: Vec<(Vec<u8>, usize)> = Vec::new();
    let mut offset = 0;
    loop {
        let (bytes, position) = match unfinished.last_mut() {
            Some((bytes, position)) => (bytes.as_slice(), position),
            None => (pieces, &mut offset),
        };
        let Some(piece) = Piece::first_in(&bytes[*position..]) else {
            if unfinished.pop().is_none() {
                return Ok(());
            }
            continue;
        };
        *position += piece.bytes.len();
        if piece.kind == STATES {
            out.extend_last(piece.bytes);
        } else if piece.kind == REFERENCE {
            let referred = overflow::read(overflow, group, piece.body, access)?;
            unfinished.push((referred, 0));
        }
    }
}

/// Those calls of an aggregation whose states are kept as pieces.
pub struct PiecewiseCalls {
    /// Of just these calls, and with no keys.
    pub aggregation: Aggregation,
    pub state_codec: RowCodec,
    pub result_codec: RowCodec,
    /// Their columns among those of all the states.
    columns: Vec<usize>,
}

impl PiecewiseCalls {
    /// For the `calls` of `whole` that have these indices.
    pub fn new(whole: &Aggregation, calls: &[usize]) -> Result<Self> {
        let aggregation = whole.of_calls(calls)?;
        Ok(Self {
            state_codec: RowCodec::new(&aggregation.partial)?,
            result_codec: RowCodec::new(&aggregation.output)?,
            columns: calls.iter().flat_map(|&call| whole.state_range(call)).collect(),
            aggregation,
        })
    }

    /// Encodes their columns among those of all the `states`.
    pub fn encode(&self, states: &[ArrayRef], row_count: usize) -> Result<EncodedRows> {
        let columns: Vec<ArrayRef> = self.columns.iter().map(|&column| states[column].clone()).collect();
        self.state_codec.encode_columns(&self.aggregation.with_sketches(columns)?, row_count)
    }

    /// A row for each of `groups`, which are lists of pieces. Each has some states, and no reference.
    pub fn merge<'a>(&self, groups: impl Iterator<Item = &'a [u8]>, emit: Emit) -> Result<RecordBatch> {
        let mut groups = groups.peekable();
        let mut batches = Vec::new();
        while groups.peek().is_some() {
            let mut bodies = Vec::new();
            let mut group_ids = Vec::new();
            let mut group_count = 0;
            let mut byte_count = 0;
            while byte_count < BYTES_PER_MERGE
                && let Some(pieces) = groups.next()
            {
                bodies.extend(Piece::all_in(pieces).filter(|piece| piece.kind == STATES).map(|piece| piece.body));
                group_ids.resize(bodies.len(), group_count);
                group_count += 1;
                byte_count += pieces.len();
            }
            let states = self.state_codec.decode_columns(bodies)?;
            batches.push(self.aggregation.merge_states(Vec::new(), &states, &group_ids, group_count, emit)?);
        }
        if batches.len() == 1 {
            return Ok(batches.remove(0));
        }
        Ok(concat_batches(emit.schema(&self.aggregation), &batches)?)
    }
}
