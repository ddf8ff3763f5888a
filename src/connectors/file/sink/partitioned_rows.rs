//! Rows sorted by partition in bounded memory, so that each partition's file can be written in one go.

use std::collections::BTreeMap;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use weir_core::ChangeKind;
use weir_core::batch::own_bytes;

use super::layout::FileLayout;
use super::stager::{Stager, THREAD_MEMORY_BYTES};
use crate::Result;
use crate::connectors::sink::ChangeBuffer;

pub struct PartitionedRows<'a> {
    layout: &'a FileLayout,
    buffer: ChangeBuffer,
    /// The indices of each partition's batches in the buffer, in the order of their rows.
    batches: BTreeMap<String, Vec<usize>>,
}

impl<'a> PartitionedRows<'a> {
    /// The inserts of `changes`. A table with no partitions needs no copy of them.
    pub fn of_inserts(stager: &Stager<'a>, changes: ChangeBuffer) -> Result<Self> {
        let layout = stager.layout;
        if !layout.partitions.is_empty() {
            return Self::sort(layout, changes.into_inserted(), stager.new_large_buffer());
        }
        let indices: Vec<_> = changes.inserted_indices().collect();
        let batches = (!indices.is_empty()).then_some((String::new(), indices)).into_iter().collect();
        Ok(Self { layout, buffer: changes, batches })
    }

    /// Sorts `rows`, which have all of the table's columns, into the empty `buffer`.
    pub fn sort(
        layout: &'a FileLayout,
        rows: impl Iterator<Item = Result<RecordBatch>>,
        buffer: ChangeBuffer,
    ) -> Result<Self> {
        let mut sorted = Self { layout, buffer, batches: BTreeMap::new() };
        let mut gathered = Vec::new();
        let mut gathered_bytes = 0;
        for batch in rows {
            let batch = batch?;
            gathered_bytes += own_bytes(&batch);
            gathered.push(batch);
            if gathered_bytes >= THREAD_MEMORY_BYTES {
                sorted.add(std::mem::take(&mut gathered))?;
                gathered_bytes = 0;
            }
        }
        sorted.add(gathered)?;
        Ok(sorted)
    }

    /// Sorts `batches` together, so that many partitions do not cut them into crumbs.
    fn add(&mut self, batches: Vec<RecordBatch>) -> Result<()> {
        let Some(first) = batches.first() else { return Ok(()) };
        let rows = concat_batches(first.schema_ref(), &batches)?;
        drop(batches);
        for (partition, rows) in self.layout.partition(&rows)? {
            if rows.num_rows() > 0 {
                let index = self.buffer.push_batch(ChangeKind::Insert, &rows)?;
                self.batches.entry(partition).or_default().push(index);
            }
        }
        Ok(())
    }

    /// The directories of the partitions that have rows.
    pub fn partitions(&self) -> Vec<&str> {
        self.batches.keys().map(String::as_str).collect()
    }

    /// How much memory the rows of one `partition` take, when they are read.
    pub fn bytes(&self, partition: &str) -> u64 {
        self.batches.get(partition).into_iter().flatten().map(|&index| self.buffer.bytes_of(index)).sum()
    }

    /// The stored columns of the rows of one `partition`.
    pub fn rows(&self, partition: &str) -> impl Iterator<Item = Result<RecordBatch>> {
        let indices = self.batches.get(partition).into_iter().flatten();
        indices.map(|&index| self.layout.stored_columns(&self.buffer.read(index)?))
    }
}
