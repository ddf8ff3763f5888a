//! The trait that every operator implements.

use arrow::array::RecordBatch;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Result};

use crate::frontier::SessionFrontiers;
use crate::state::{StateTable, TableSpec};
use crate::{Time, Workers};

/// What an operator is told in one call, and what it tells beside its changes.
pub struct Context<'a> {
    /// How far time has come. While more input of the same micro-batch is to come, no frontier has passed anything.
    pub time: &'a Time,
    /// Numbers the rows of the input in the order of their arrival: the first has this number, the next one more, and
    /// so on. The rows of one key in any later call have higher numbers, also after a restart.
    pub first_sequence: u64,
    /// Whether nobody will see the result of this micro-batch, as under a backlog. An operator whose result has no
    /// frontier may then leave its [changes](StateTable::take_changes) for a later call.
    pub may_defer: bool,
    /// About how many bytes of changes one call should give. See [`Self::unprocessed`].
    pub max_output_bytes: usize,

    /// The rows on which an expression failed. They are left out of the result, and the job reports them.
    pub failed: Vec<FailedRow>,
    /// An operator whose output may be far larger than its input stops at [`Self::max_output_bytes`], and leaves here
    /// what it has not taken of each input. It is called again with that, and fires its timers only in the last call.
    pub unprocessed: Option<Vec<Changes>>,
    /// Whether it will emit nothing more, whatever its input.
    pub is_done: bool,
    /// From a session operator: its id, and the frontiers of these key groups' sessions.
    pub(crate) sessions: Option<(usize, SessionFrontiers)>,
}

impl<'a> Context<'a> {
    /// For a call that must give all its changes at once.
    pub fn new(time: &'a Time, first_sequence: u64) -> Self {
        Self {
            time,
            first_sequence,
            may_defer: false,
            max_output_bytes: usize::MAX,
            failed: Vec::new(),
            unprocessed: None,
            is_done: false,
            sessions: None,
        }
    }
}

/// A row on which an expression failed.
pub struct FailedRow {
    /// A batch of that one row.
    pub row: RecordBatch,
    /// The error's message.
    pub cause: String,
}

/// The logic of a stateful part of a streaming query. All that changes is in its [`StateTable`]s.
///
/// A small micro-batch is one call, with all key groups. A large one is split by key group, into calls that run on all
/// cores. Each key group is in some call of each micro-batch, even if it has no rows, since time may have moved on.
///
/// # What an operator may rely on
///
/// - Its inputs come in the order of the plan: for a join, left and right. The rows of one key keep their order.
/// - A deleted row equals a row that an earlier call was given as an insert, and that has not been deleted since. An
///   operator that takes only append-only inputs is given no deletes.
/// - No row is inserted or deleted below the frontier that its column had in an earlier micro-batch.
/// - No micro-batch follows the one in which [`Time::ended`] is set, or one that failed.
///
/// # What an operator must promise
///
/// - **It retracts only what it emitted** in an earlier call, with the same value in every column.
/// - **Its result does not depend on where the input is cut**, into micro-batches or by key group.
/// - **A call costs what changed**, and not what is stored, even for a key with many rows.
/// - **The layout of its keys and values is fixed**, and is weir's own. Users' checkpoints hold it, so another layout
///   needs another version in the plan.
pub trait Operator: Send + Sync {
    /// The tables that it keeps. Its other methods get them in this order.
    fn tables(&self) -> Vec<TableSpec>;

    /// Reduces the changes to an `input` before they are partitioned. Its other methods get only what this gives.
    fn pre_aggregate(&self, input: Changes, _workers: &Workers) -> Result<Changes> {
        Ok(input)
    }

    /// Encodes the key by which the rows of an `input` are partitioned: their key group is that of
    /// [`Key::new`](crate::state::Key::new) of it. With `None`, every call has all rows and all key groups.
    fn partition_key(&self, input: usize) -> Option<&RowCodec>;

    /// Takes the changes to each input, and gives the changes to the result.
    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes>;

    /// A column of times by which each batch that it inserts is sorted. The calls' rows are merged in that order.
    fn order_column(&self) -> Option<usize> {
        None
    }

    /// Reads the state that it has in a checkpoint of format 1 into its empty tables, which have all key groups.
    ///
    /// If that state has numbered rows, it raises [`Context::first_sequence`] past them.
    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], context: &mut Context) -> Result<()>;

    /// Early results: rows that it holds back until they are final, as they stand now.
    ///
    /// `open_input` has the early results of its inputs. These rows promise nothing, and an operator may leave some
    /// out. It should read no more than [`MAX_OPEN_ENTRIES`] entries, and must change none.
    fn open_rows(&self, _open_input: Vec<RecordBatch>, _state: &mut [StateTable]) -> Result<Vec<RecordBatch>> {
        Ok(Vec::new())
    }

    /// Whether the entries of its first table make its whole result, so that a reader of that need not keep a copy.
    fn is_materialized(&self) -> bool {
        false
    }

    /// The rows of the result that some entries of its first table make, given the key and the value of each. It is
    /// called only if [`Self::is_materialized`].
    fn result_of(&self, _entries: &[(&[u8], &[u8])]) -> Result<Vec<RecordBatch>> {
        Ok(Vec::new())
    }
}

/// How many entries [`Operator::open_rows`] may read.
pub const MAX_OPEN_ENTRIES: usize = 100_000;
