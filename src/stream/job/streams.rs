//! The streams of a job: each is opened once, whichever statements read it, and a quiet one holds back no other.

use std::sync::Arc;

use crate::catalog::Table;
use crate::operators::NO_WATERMARK;
use crate::planner;
use crate::stream::feed::Feed;
use crate::stream::{Branch, Pipeline};
use crate::{Error, Result};

/// One stream, and the branches on it. Those of one query are next to each other.
pub struct Stream {
    /// The stream as the statements that rely on its watermark see it.
    pub table: Arc<Table>,
    pub branches: Vec<Branch>,
}

/// Where a branch of a query gets its rows.
#[derive(Clone, Copy)]
pub struct BranchId {
    pub feed: usize,
    /// Among the branches on that stream.
    pub branch: usize,
}

/// Whether the two are one stream of the catalog. They may still differ, if `SET TIME ZONE` came between two statements.
fn is_same_stream(one: &Table, other: &Table) -> bool {
    let names = |table: &Table| table.columns.iter().map(|column| column.field.name().clone()).collect::<Vec<_>>();
    one.name == other.name
        && one.schema_name == other.schema_name
        && one.options.location == other.options.location
        && one.options.format.kind == other.options.format.kind
        && one.options.format.syntax == other.options.format.syntax
        && one.options.format.header == other.options.format.header
        && names(one) == names(other)
}

/// Sorts the branches of `queries` by stream. Gives the streams, and for each query the ids of its branches.
pub fn gather(queries: &[&Pipeline], has_checkpoint: bool) -> Result<(Vec<Stream>, Vec<Vec<BranchId>>)> {
    let mut streams: Vec<Stream> = Vec::new();
    let mut ids = Vec::new();
    for (number, query) in queries.iter().enumerate() {
        let branches = &query.branches;
        let mut own_ids = Vec::new();
        for branch in branches {
            let relies = branches.iter().any(|it| it.table == branch.table && it.watermark_column().is_some());
            // A stream has one watermark, and so its time can be read in only one zone.
            let fits = |stream: &Stream| {
                let is_relied_on = stream.branches.iter().any(|it| it.watermark_column().is_some());
                stream.table == branch.table
                    || (is_same_stream(&stream.table, &branch.table) && !(relies && is_relied_on))
            };
            let feed = streams.iter().position(fits).unwrap_or(streams.len());
            if feed == streams.len() {
                streams.iter().try_for_each(|it| check_second_reading(&it.table, &branch.table, has_checkpoint))?;
                streams.push(Stream { table: branch.table.clone(), branches: Vec::new() });
            }
            let stream = &mut streams[feed];
            if relies {
                stream.table = branch.table.clone();
            }
            own_ids.push(BranchId { feed, branch: stream.branches.len() });
            stream.branches.push(Branch { query: number, ..branch.clone() });
        }
        ids.push(own_ids);
    }
    for (plan, _) in queries.iter().flat_map(|query| &query.tables) {
        for relation in planner::relations(plan)? {
            streams.iter().try_for_each(|stream| check_one_reader(&stream.table, &relation.table))?;
        }
    }
    Ok((streams, ids))
}

/// Fails unless `second` can be read beside `first`, with a source of its own.
fn check_second_reading(first: &Table, second: &Table, has_checkpoint: bool) -> Result<()> {
    let location = &first.options.location;
    let can_be_read_twice = location.capabilities().can_replay;
    if is_same_stream(first, second) && (has_checkpoint || !can_be_read_twice) {
        return Err(Error::new(format!("statements in two time zones wait on the watermark of `{}`", first.name))
            .with_help("use one time zone for both, or run them as two jobs"));
    }
    if has_checkpoint && first.name == second.name {
        return Err(Error::new(format!(
            "two streams are called `{}`, and a checkpoint knows them by name",
            first.name
        ))
        .with_help("rename one of them"));
    }
    check_one_reader(first, second)
}

fn check_one_reader(first: &Table, second: &Table) -> Result<()> {
    let location = &first.options.location;
    if *location == second.options.location && location.capabilities().is_exclusive {
        return Err(Error::new(format!(
            "`{}` and `{}` both read {location}, and each would get only some of its rows",
            first.name, second.name
        ))
        .with_help("declare one stream, and use that in every statement"));
    }
    Ok(())
}

/// Moves the watermark of each quiet stream of a query on with those of its other streams. Says whether any moved.
pub fn release_quiet(feeds: &mut [Feed], branches: &[Branch], ids: &[BranchId]) -> bool {
    let awaited = || branches.iter().zip(ids).filter(|(branch, _)| branch.watermark_column().is_some());
    let Some((first, _)) = awaited().next() else { return false };
    let streams = &first.awaited_streams;
    let clocks = || awaited().filter_map(|(_, id)| feeds[id.feed].clock());
    let watermarks = |is_quiet: bool| {
        let alike = clocks().filter(move |clock| clock.is_quiet() == is_quiet);
        alike.map(|clock| clock.watermark().max(clock.floor(streams)))
    };
    let floor = match watermarks(false).min() {
        Some(slowest) => slowest,
        None if clocks().all(|clock| clock.is_idle()) => watermarks(true).max().unwrap_or(NO_WATERMARK),
        None => return false,
    };
    let mut has_moved = false;
    for (_, id) in awaited() {
        if let Some(clock) = feeds[id.feed].clock_mut()
            && clock.is_quiet()
        {
            has_moved |= clock.raise_floor(streams, floor);
        }
    }
    has_moved
}
