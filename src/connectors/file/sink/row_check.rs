//! Rows that a table's files cannot hold, such as one whose partition value is too long for a directory's name.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use weir_core::batch::batch_of;

use super::layout::FileLayout;
use crate::Result;
use crate::connectors::sink::RowCheck;
use crate::formats::{TextWriter, check_times};

impl FileLayout {
    /// The check for such rows, unless files of this layout hold any row.
    pub fn into_row_check(self) -> Result<Option<RowCheck>> {
        let is_text = !self.format.is_binary();
        let has_times = self.stored.iter().any(|field| field.data_type().is_temporal());
        if self.partitions.is_empty() && !self.format.has_unquoted_cells() && !(is_text && has_times) {
            return Ok(None);
        }
        // What fails with no rows is a fault of the table.
        let fields: Vec<_> = self.schema.fields().iter().chain(&self.partitions).cloned().collect();
        self.check_rows(&RecordBatch::new_empty(Arc::new(Schema::new(fields))))?;
        Ok(Some(Box::new(move |batch| self.check_rows(batch))))
    }

    fn check_rows(&self, batch: &RecordBatch) -> Result<()> {
        self.check_partitions(batch)?;
        let stored = &batch.columns()[..self.stored.len()];
        if self.format.has_unquoted_cells() {
            let rows = batch_of(&self.schema, stored.to_vec(), batch.num_rows())?;
            TextWriter::for_table(&self.format, self.schema.clone()).rows(&rows, &mut Vec::new())?;
        } else if !self.format.is_binary() {
            for column in stored {
                check_times(column.as_ref())?;
            }
        }
        Ok(())
    }
}
