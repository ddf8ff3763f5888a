//! Input that is put off, as [`Context::may_defer`](crate::Context::may_defer) allows. A backlog is then sorted and
//! evaluated once.
//!
//! An entry is a block of changes that came in one call, and are in one key group:
//!
//! ```text
//! key:   the call's first sequence number: u64 | the block's number in that call: u32, both big-endian
//! value: for each row: 1 for a delete or 0 for an insert: u8 | the encoded row
//! ```

use arrow::array::RecordBatch;
use weir_core::row_codec::RowCodec;
use weir_core::{ChangeKind, Changes, Result};

use crate::state::{KEY_GROUPS, Key, RowsByKey, StateTable, TableSpec};
use crate::value_reader::ValueReader;

/// A task splits its work by the number of changed entries, so large blocks would leave cores idle.
const MAX_BLOCK_ROWS: usize = 8;

pub(super) struct DeferredInput {
    pub partition_key: RowCodec,
    pub row: RowCodec,
}

impl DeferredInput {
    pub fn table() -> TableSpec {
        TableSpec { frontier: None, tracks_changes: true }
    }

    /// Puts off the rows of `batch`, of which the first `delete_count` are deletes.
    pub fn add(
        &self,
        batch: &RecordBatch,
        delete_count: usize,
        first_sequence: u64,
        table: &mut StateTable,
    ) -> Result<()> {
        let groups: Vec<u32> =
            self.partition_key.encode(batch)?.iter().map(|key| Key::new(key).group().into()).collect();
        let rows_by_group = RowsByKey::new(&groups, KEY_GROUPS);
        let rows = self.row.encode(batch)?;
        let mut value = Vec::new();
        let mut block_count = 0_u32;
        for group in table.key_groups() {
            for block in rows_by_group.of(group.into()).chunks(MAX_BLOCK_ROWS) {
                value.clear();
                for &row in block {
                    value.push(u8::from((row as usize) < delete_count));
                    value.extend_from_slice(rows.row(row as usize));
                }
                let key = (u128::from(first_sequence) << u32::BITS | u128::from(block_count)).to_be_bytes();
                table.entry(Key::in_group(group, &key[size_of::<u32>()..]), &value)?;
                block_count += 1;
            }
        }
        Ok(())
    }

    /// Empties the `table`. The rows of a key keep their order, and a delete may be of one of the inserts.
    pub fn take(&self, table: &mut StateTable) -> Result<Changes> {
        let mut changes = Changes::default();
        let added = table.take_changes()?;
        if added.is_empty() {
            return Ok(changes);
        }
        let mut blocks: Vec<_> = added.iter().filter_map(|change| Some((change.key, change.entry?))).collect();
        blocks.sort_by_key(|&(key, entry)| (entry.group(), key));
        let mut deleted = Vec::new();
        let mut inserted = Vec::new();
        for &(_, entry) in &blocks {
            let mut reader = ValueReader::new(table.value(entry));
            while !reader.rest().is_empty() {
                let rows = if reader.array()? == [1] { &mut deleted } else { &mut inserted };
                rows.push(reader.row(&self.row)?);
            }
        }
        changes.push(ChangeKind::Delete, self.row.decode(deleted)?);
        changes.push(ChangeKind::Insert, self.row.decode(inserted)?);
        for (_, entry) in blocks {
            table.remove(entry)?;
        }
        table.take_changes()?;
        Ok(changes)
    }
}
