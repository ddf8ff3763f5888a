//! What one query takes of a stream's rows.
//!
//! A stream is decoded once, with the columns of all its queries. Each query still gets the rows that it would get
//! alone: a row that is late or bad for one query is set aside for all of that query's branches, and for no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::execution::context::ExecutionProps;
use weir_core::Changes;
use weir_core::batch::{take_rows, times, without_rows};
use weir_decode::{Layout, Span};

use crate::catalog::{ColumnKind, Table};
use crate::connectors::source::InputId;
use crate::ingest::block_reader::{BlockContext, BlockReader};
use crate::ingest::intake::Work;
use crate::ingest::output::{ChunkRows, HeadRows};
use crate::operators::{Applied, NO_WATERMARK, Step, WatermarkTracker};
use crate::planner::{ScanPlan, missing_time_cause};
use crate::stream::Branch;
use crate::types::SECOND;
use crate::{Error, Result};

/// The queries on one stream.
pub struct QueryInputs(pub Vec<QueryInput>);

/// The rows of a chunk, with what each query's branches made of them on the core that decoded it.
pub type DecodedChunk = ChunkRows<<QueryInputs as Work>::Output>;

impl Work for QueryInputs {
    /// `None` for a query that decodes the chunk itself.
    type Output = Vec<Option<Vec<Applied>>>;

    fn apply(&self, batch: &RecordBatch) -> Result<Self::Output> {
        let apply = |query: &QueryInput| query.apply(&batch.project(&query.columns.indexes)?);
        self.0.iter().map(|query| (!query.columns.has_own_types).then(|| apply(query)).transpose()).collect()
    }
}

/// Why a query does not get a row.
pub enum Rejection {
    /// With the watermark delay that would have kept it.
    Late(Duration),
    Bad(String),
}

/// Some of the columns that a stream is decoded with.
pub struct ColumnSubset {
    /// Their indexes among all of those.
    indexes: Vec<usize>,
    /// Whether they are of the stream as a statement in another time zone sees it.
    has_own_types: bool,
    /// A decoder of just these. `None` if they are all that is decoded.
    reader: Option<BlockReader>,
    /// The indexes of the stored columns that it reads, among those that the shared decoder reads.
    stored_indexes: Vec<usize>,
}

/// Rows of a chunk, and where each lies in it.
pub struct RowsWithSpans {
    pub batch: RecordBatch,
    pub spans: Vec<Span>,
}

/// The shared decoder of a stream, and what it takes to make another like it.
pub struct Decoding<'a> {
    pub reader: &'a BlockReader,
    /// The columns of the table that it gives.
    pub columns: &'a [usize],
    pub new_reader: &'a dyn Fn(ScanPlan) -> BlockReader,
    pub props: &'a ExecutionProps,
}

fn stored_sources(plan: &ScanPlan) -> Vec<usize> {
    let is_stored = |&column: &usize| matches!(plan.table.columns[column].kind, ColumnKind::Stored(_));
    plan.sources.iter().copied().filter(is_stored).collect()
}

/// The index of each of `columns` among `all`, which are in order and include them.
fn indexes_in(all: &[usize], columns: &[usize]) -> Vec<usize> {
    columns.iter().map(|column| all.partition_point(|other| other < column)).collect()
}

impl ColumnSubset {
    pub fn new(table: &Arc<Table>, columns: &[usize], shared: &Decoding) -> Result<Self> {
        let shared_table = &shared.reader.plan.table;
        let has_own_types = columns.iter().any(|&column| table.columns[column] != shared_table.columns[column]);
        let mut subset = Self {
            indexes: indexes_in(shared.columns, columns),
            has_own_types,
            reader: None,
            stored_indexes: Vec::new(),
        };
        if has_own_types || columns != shared.columns {
            let plan = ScanPlan::new(table, columns, &[], shared.props)?;
            subset.stored_indexes = indexes_in(&stored_sources(&shared.reader.plan), &stored_sources(&plan));
            subset.reader = Some((shared.new_reader)(plan));
        }
        Ok(subset)
    }

    /// These columns of the rows that the shared decoder gave.
    pub fn of_shared(&self, chunk: &DecodedChunk) -> Result<RecordBatch> {
        Ok(chunk.batch.project(&self.indexes)?)
    }

    /// These columns of the first rows of a file, if the shared decoder has given them as they will be.
    pub fn of_head(&self, head: &HeadRows) -> Result<Option<RecordBatch>> {
        let batch = head.batch.as_ref().filter(|_| !self.has_own_types);
        Ok(batch.map(|batch| batch.project(&self.indexes)).transpose()?)
    }

    /// Decodes `chunk` again with just these columns, if that may give other rows than the shared decoder did.
    pub fn decode_again(&self, chunk: &DecodedChunk) -> Result<Option<RowsWithSpans>> {
        let is_of_others = |column: Option<usize>| column.is_none_or(|column| !self.stored_indexes.contains(&column));
        let may_differ = self.has_own_types || chunk.bad_values.iter().any(|bad| is_of_others(bad.column));
        let Some(reader) = &self.reader else { return Ok(None) };
        if !may_differ {
            return Ok(None);
        }
        let narrowed = |layout: &Arc<Layout>| {
            let cells = self.stored_indexes.iter().map(|&index| layout.cells[index]).collect();
            let column_locales = self.stored_indexes.iter().map(|&index| layout.column_locales[index]).collect();
            Arc::new(Layout { cells, column_locales, ..Layout::clone(layout) })
        };
        let context = BlockContext { layout: chunk.context.layout.as_ref().map(narrowed), ..chunk.context.clone() };
        let read = chunk.chunk.with_content(|content| reader.read(content, &context));
        let read = read.map_err(|error| Error::io(format_args!("read {}", chunk.name), error))??;

        // The shared decoder alone decides which records are whole, and which are no rows at all.
        let bad_values: BTreeSet<u32> = chunk.bad_values.iter().map(|bad| bad.span.start).collect();
        let is_row = |span: &Span| row_at(&chunk.spans, span.start).is_some() || bad_values.contains(&span.start);
        let others = read.spans.iter().enumerate().filter(|(_, span)| !is_row(span));
        let batch = without_rows(&read.batch, others.map(|(row, _)| row))?;
        Ok(Some(RowsWithSpans { batch, spans: read.spans.into_iter().filter(is_row).collect() }))
    }
}

/// The row that starts at this byte of its chunk.
pub fn row_at(spans: &[Span], start: u32) -> Option<usize> {
    spans.binary_search_by_key(&start, |span| span.start).ok()
}

/// A row that was behind the watermark when it came.
pub struct Behind {
    /// Where it starts in its chunk.
    pub start: u32,
    pub watermark: i64,
}

/// The branches of one query on one stream.
pub struct QueryInput {
    /// Each with the indexes of its columns among the query's.
    branches: Vec<(Branch, Vec<usize>)>,
    columns: ColumnSubset,
    /// The indexes of the times that must not be NULL, each with the cause for a row in which it is.
    required_times: Vec<(usize, String)>,
    /// The index of the watermark's column, if the query relies on that.
    event_time: Option<usize>,
}

/// The columns of the table that `branch` needs.
pub fn columns_of(branch: &Branch) -> impl Iterator<Item = usize> {
    branch.columns.iter().chain(&branch.event_times).copied().chain(branch.watermark_column())
}

/// What `branch` makes of the rows of `batch` that are not set `aside`. The first `delete_count` are deletes.
///
/// A row that is set aside as a delete was set aside as an insert too, since the steps are deterministic.
fn apply_to_changes(
    branch: &Branch,
    batch: &RecordBatch,
    delete_count: usize,
    aside: &BTreeMap<usize, Rejection>,
) -> Result<Changes> {
    let kept = without_rows(batch, aside.keys().copied())?;
    let kept_deletes = delete_count - aside.range(..delete_count).count();
    let deleted = branch.steps.apply(&kept.slice(0, kept_deletes))?.rows;
    let inserted = branch.steps.apply(&kept.slice(kept_deletes, kept.num_rows() - kept_deletes))?.counted();
    Ok(Changes { deleted: vec![deleted], inserted: vec![inserted] })
}

impl QueryInput {
    pub fn new(branches: &[Branch], shared: &Decoding) -> Result<Self> {
        let table = &branches[0].table;
        // Deletes cancel against equal inserts, and a partial aggregate of some rows equals none of others.
        let mut steps = branches.iter().flat_map(|branch| &branch.steps.0);
        if table.is_updating() && steps.any(|step| matches!(step, Step::PreAggregate(_))) {
            return Err(Error::internal("the rows of an updating stream cannot be pre-aggregated"));
        }
        let columns: Vec<usize> = branches.iter().flat_map(columns_of).collect::<BTreeSet<_>>().into_iter().collect();
        let index = |column: usize| columns.partition_point(|&other| other < column);
        let event_time = branches.iter().find_map(Branch::watermark_column);
        let times: BTreeSet<usize> = branches.iter().flat_map(|it| it.event_times.clone()).chain(event_time).collect();
        Ok(Self {
            branches: branches.iter().map(|branch| (branch.clone(), indexes_in(&columns, &branch.columns))).collect(),
            columns: ColumnSubset::new(table, &columns, shared)?,
            required_times: times.into_iter().map(|it| (index(it), missing_time_cause(table, it))).collect(),
            event_time: event_time.map(index),
        })
    }

    fn apply(&self, batch: &RecordBatch) -> Result<Vec<Applied>> {
        self.branches.iter().map(|(branch, indexes)| branch.steps.apply(&batch.project(indexes)?)).collect()
    }

    /// What each branch gives for `chunk`. Adds the rows that it sets aside to `rejections`, by their rows in `chunk`.
    ///
    /// `applied` is what the branches made of all the rows of the shared decoder.
    pub fn take(
        &self,
        chunk: &DecodedChunk,
        applied: Option<Vec<Applied>>,
        clock: Option<(&WatermarkTracker<InputId>, &[Behind])>,
        rejections: &mut BTreeMap<usize, Rejection>,
    ) -> Result<Vec<Changes>> {
        let own = self.columns.decode_again(chunk)?;
        let spans = own.as_ref().map_or(&chunk.spans, |own| &own.spans);
        let batch = match &own {
            Some(own) => own.batch.clone(),
            None => self.columns.of_shared(chunk)?,
        };
        let applied = match (applied, &own) {
            (Some(applied), None) => applied,
            _ => self.apply(&batch)?,
        };

        let mut aside = BTreeMap::new();
        for failure in applied.iter().flat_map(|applied| &applied.failures) {
            aside.entry(failure.row).or_insert_with(|| Rejection::Bad(failure.cause.clone()));
        }
        for (index, cause) in &self.required_times {
            let times = batch.column(*index);
            if times.null_count() > 0 {
                let missing = (0..times.len()).filter(|&row| times.is_null(row));
                aside.extend(missing.map(|row| (row, Rejection::Bad(cause.clone()))));
            }
        }
        if let Some((clock, behind)) = clock {
            self.find_late_rows(&batch, spans, clock, behind, &mut aside)?;
        }

        // A span of a chunk of changes is the number of a row, and the deletes come first.
        let delete_count = spans.partition_point(|span| (span.start as usize) < chunk.chunk.delete_count());
        let mut outputs = Vec::new();
        for ((branch, indexes), mut applied) in self.branches.iter().zip(applied) {
            if delete_count > 0 {
                outputs.push(apply_to_changes(branch, &batch.project(indexes)?, delete_count, &aside)?);
                continue;
            }
            if applied.failures.len() < aside.len() {
                applied = branch.steps.apply(&without_rows(&batch.project(indexes)?, aside.keys().copied())?)?;
            }
            outputs.push(Changes::inserts(vec![applied.counted()]));
        }

        if own.is_some() {
            let unread = chunk.spans.iter().enumerate().filter(|(_, span)| row_at(spans, span.start).is_none());
            let cause = "a value does not fit its column, as one of the statements reads it";
            rejections.extend(unread.map(|(row, _)| (row, Rejection::Bad(cause.to_owned()))));
        }
        for (row, rejection) in aside {
            // A row that the shared decoder did not give is counted as bad already.
            let Some(row) = row_at(&chunk.spans, spans[row].start) else { continue };
            // A row counts once, whichever queries set it aside. Bad outranks late.
            if matches!(rejection, Rejection::Bad(_)) || !rejections.contains_key(&row) {
                rejections.insert(row, rejection);
            }
        }
        Ok(outputs)
    }

    /// Adds the rows that a branch would use, and no longer can, to those `aside`.
    fn find_late_rows(
        &self,
        batch: &RecordBatch,
        spans: &[Span],
        clock: &WatermarkTracker<InputId>,
        behind: &[Behind],
        aside: &mut BTreeMap<usize, Rejection>,
    ) -> Result<()> {
        let Some(event_time) = self.event_time else { return Ok(()) };
        let floor = clock.floor(&self.branches[0].0.awaited_streams);
        if behind.is_empty() && floor == NO_WATERMARK {
            return Ok(());
        }
        let times = times(batch, event_time);
        let mut watermarks = BTreeMap::new();
        watermarks.extend((0..times.len()).filter(|&row| times[row] < floor).map(|row| (row, floor)));
        watermarks.extend(behind.iter().filter_map(|it| Some((row_at(spans, it.start)?, it.watermark.max(floor)))));
        for (branch, indexes) in &self.branches {
            let mut rows = Vec::new();
            let mut delays = Vec::new();
            for (&row, &watermark) in watermarks.iter().filter(|(row, _)| !aside.contains_key(*row)) {
                let deadline = branch.lateness.iter().map(|rule| rule.deadline(times[row])).min();
                if let Some(deadline) = deadline
                    && deadline <= watermark
                {
                    let seconds = watermark.saturating_sub(deadline).saturating_add(clock.delay()) / SECOND + 1;
                    rows.push(row as u32);
                    delays.push(Duration::from_secs(seconds as u64));
                }
            }
            if rows.is_empty() {
                continue;
            }
            // A row that the branch's filters drop is not late, since it would not have counted.
            let used = branch.steps.select(&take_rows(&batch.project(indexes)?, rows.clone())?)?.origins;
            for index in used {
                aside.insert(rows[index as usize] as usize, Rejection::Late(delays[index as usize]));
            }
        }
        Ok(())
    }
}
