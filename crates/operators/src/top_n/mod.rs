//! The first rows of each partition in some order: top-N, and deduplication to the first or latest row of each key.
//!
//! Each partition is an entry under its encoded key. The spec alone decides what its value is:
//!
//! | Input and ranks | The value |
//! |---|---|
//! | Append-only, `row_number` up to [`MAX_INLINE_ROWS`] | The rows, one after another: see [`inline`] |
//! | Any other | A sorted map of the rows: see [`sorted`] |
//!
//! With a closing column, an entry's timer is the earliest time among its rows that are not final.

mod cuts;
mod inline;
mod migrate;
mod ranks;
mod rows;
mod sorted;

use std::ops::RangeInclusive;

use arrow::array::RecordBatch;
use arrow::compute::{SortOptions, concat_batches};
use arrow::datatypes::SchemaRef;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{ChangeKind, Changes, Result};

use self::inline::Inline;
use self::rows::{Codecs, Output, RowList};
use self::sorted::Sorted;
use crate::frontier::END_OF_TIME;
use crate::state::{DueEntry, StateTable, TableSpec};
use crate::{Context, MAX_OPEN_ENTRIES, Operator, Ranking, TimeColumn};

/// The highest rank for which a partition's rows are kept inline. Checkpoints depend on this.
const MAX_INLINE_ROWS: u64 = 32;

/// What a [`TopN`] computes.
#[derive(Clone, Debug)]
pub struct TopNSpec {
    /// The rows' columns, and then any that are only partitioned or sorted on.
    pub input: SchemaRef,
    /// Those further columns that are copies of one of the rows' columns, each with that column.
    pub copied_columns: Vec<(usize, usize)>,
    /// The rows' columns, and then their rank if that is shown.
    pub output: SchemaRef,
    /// Whether the last column of the output is the rank.
    pub shows_rank: bool,
    /// The columns of `PARTITION BY`.
    pub partition: Vec<usize>,
    /// The columns of `ORDER BY`.
    pub order: Vec<(usize, SortOptions)>,
    /// How rows are numbered.
    pub ranking: Ranking,
    /// The ranks that are wanted.
    pub ranks: RangeInclusive<u64>,
    /// Whether the input has deletes. All its rows must then be kept, since any may move up into the result.
    pub is_input_updating: bool,
    /// Whether each row is emitted once, when it is final. If not, the result is updating.
    pub is_final: bool,
    /// A partition column, by which whole partitions close, or else the first column of an ascending order.
    pub closing: Option<TimeColumn>,
}

impl TopNSpec {
    fn last_rank(&self) -> u64 {
        *self.ranks.end()
    }

    /// How many columns the rows have.
    fn row_width(&self) -> usize {
        self.output.fields().len() - usize::from(self.shows_rank)
    }

    /// The column of the rows that `column` is a copy of, or else `column` itself.
    fn original(&self, column: usize) -> usize {
        self.copied_columns.iter().find(|(copy, _)| *copy == column).map_or(column, |&(_, original)| original)
    }

    /// Whether all rows of a partition become final together.
    fn closes_partitions(&self) -> bool {
        self.closing.as_ref().is_none_or(|closing| self.partition.contains(&closing.column))
    }

    /// Whether, of the rows of an append-only input that tie, the last to arrive comes first.
    fn latest_leads(&self) -> bool {
        self.order.first().is_some_and(|(_, options)| options.descending)
    }
}

/// Keeps the rows of each partition that have, or may yet get, a wanted rank.
///
/// Of the rows of an append-only input that tie, the first to arrive leads an ascending order, and the last to arrive
/// leads a descending one. Those of an updating input are in the ascending order of their columns.
pub struct TopN {
    spec: TopNSpec,
    codecs: Codecs,
    storage: Storage,
}

enum Storage {
    Inline(Inline),
    Sorted(Sorted),
}

impl TopN {
    /// The operator that computes `spec`.
    pub fn new(spec: TopNSpec) -> Result<Self> {
        let codecs = Codecs::new(&spec)?;
        let is_inline =
            !spec.is_input_updating && spec.ranking == Ranking::RowNumber && spec.last_rank() <= MAX_INLINE_ROWS;
        let storage = if is_inline {
            Storage::Inline(Inline::new(&spec, &codecs))
        } else {
            Storage::Sorted(Sorted::new(&spec, &codecs))
        };
        Ok(Self { spec, codecs, storage })
    }

    /// Applies `input` to the state. Only sorted maps give their changes here: those of inline rows are tracked.
    fn apply(&self, input: &Changes, state: &mut [StateTable], first_sequence: u64) -> Result<Output> {
        let batches: Vec<_> = input.batches().filter(|batch| batch.num_rows() > 0).collect();
        if batches.is_empty() || self.spec.ranks.is_empty() {
            return Ok(Output::default());
        }
        let batch = match batches[..] {
            [batch] => batch.clone(),
            _ => concat_batches(&self.spec.input, batches)?,
        };
        match &self.storage {
            Storage::Inline(inline) => inline.insert_all(&batch, &mut state[0]).map(|()| Output::default()),
            Storage::Sorted(sorted) => {
                let delete_count = input.deleted.iter().map(RecordBatch::num_rows).sum();
                sorted.apply(&batch, delete_count, first_sequence, state)
            }
        }
    }

    /// Moves the rows of a partition that are final at `frontier` to `out`.
    fn close(&self, due: DueEntry, frontier: i64, state: &mut [StateTable], out: &mut RowList) -> Result<()> {
        let closing = Closing { frontier, partition_time: self.spec.closes_partitions().then_some(due.time) };
        match &self.storage {
            Storage::Inline(inline) => inline.close(due.entry, closing, &mut state[0], out),
            Storage::Sorted(sorted) => sorted.close(due.entry, closing, state, out),
        }
    }

    /// Takes the rows that have become final, in the order of their times.
    fn take_final_rows(&self, state: &mut [StateTable]) -> Result<Changes> {
        let frontier = state[0].frontier();
        let mut rows = RowList::default();
        for due in state[0].due()? {
            self.close(due, frontier, state, &mut rows)?;
        }
        let mut changes = Changes::default();
        if !rows.is_empty() {
            rows.sort_by_time();
            changes.push(ChangeKind::Insert, self.codecs.decode(&rows.iter().collect::<Vec<_>>())?);
        }
        Ok(changes)
    }
}

/// Tells which rows of one partition are final.
#[derive(Clone, Copy)]
struct Closing {
    frontier: i64,
    /// The time of all its rows, if they have the same. If not, each has its own at the start of its sort key.
    partition_time: Option<i64>,
}

impl Closing {
    fn time_of(self, sort_key: &[u8]) -> i64 {
        self.partition_time.unwrap_or_else(|| rows::leading_time(sort_key))
    }

    fn is_final(self, time: i64) -> bool {
        time < self.frontier || self.is_end()
    }

    /// Whether the input has ended, after which the state is never read again.
    fn is_end(self) -> bool {
        self.frontier == END_OF_TIME
    }
}

impl Operator for TopN {
    fn tables(&self) -> Vec<TableSpec> {
        let frontier = self.spec.closing.as_ref().map(|closing| closing.frontier.clone());
        match self.storage {
            Storage::Inline(_) => vec![TableSpec { frontier, tracks_changes: !self.spec.is_final }],
            Storage::Sorted(_) => vec![TableSpec { frontier, tracks_changes: false }, TableSpec::default()],
        }
    }

    fn partition_key(&self, _input: usize) -> Option<&RowCodec> {
        (!self.spec.partition.is_empty()).then_some(&self.codecs.key)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let output = self.apply(&Changes::merged(inputs), state, context.first_sequence)?;
        if self.spec.is_final {
            return self.take_final_rows(state);
        }
        match &self.storage {
            Storage::Inline(_) if context.may_defer && self.spec.closing.is_none() => Ok(Changes::default()),
            Storage::Inline(inline) => {
                let changes = inline.take_changes(&mut state[0])?;
                state[0].expire()?;
                Ok(changes)
            }
            Storage::Sorted(sorted) => {
                sorted.expire(state)?;
                output.decode(&self.codecs)
            }
        }
    }

    fn order_column(&self) -> Option<usize> {
        let column = self.spec.original(self.spec.closing.as_ref()?.column);
        (self.spec.is_final && column < self.spec.row_width()).then_some(column)
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], context: &mut Context) -> Result<()> {
        self.read_format_1(saved, state, context)
    }

    fn open_rows(&self, _open_input: Vec<RecordBatch>, state: &mut [StateTable]) -> Result<Vec<RecordBatch>> {
        if !self.spec.is_final {
            return Ok(Vec::new());
        }
        let mut rows = RowList::default();
        for entry in state[0].sample(MAX_OPEN_ENTRIES)? {
            // To close a partition at the end of time only reads it.
            let time = state[0].timer(entry);
            self.close(DueEntry { entry, time }, END_OF_TIME, state, &mut rows)?;
            if rows.len() >= MAX_OPEN_ENTRIES {
                break;
            }
        }
        rows.sort_by_time();
        rows.decode(&self.codecs)
    }

    fn is_materialized(&self) -> bool {
        matches!(self.storage, Storage::Inline(_)) && !self.spec.is_final && self.spec.closing.is_none()
    }

    fn result_of(&self, entries: &[(&[u8], &[u8])]) -> Result<Vec<RecordBatch>> {
        match &self.storage {
            Storage::Inline(inline) => inline.result_of(entries),
            Storage::Sorted(_) => Ok(Vec::new()),
        }
    }
}
