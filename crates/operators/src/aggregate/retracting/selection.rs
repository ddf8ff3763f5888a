//! The columns that a call reads, and the rows that it takes.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::NullBuffer;

/// All numbers are indices of columns.
#[derive(Clone, PartialEq)]
pub struct Selection {
    pub columns: Vec<usize>,
    /// A row is left out if it has NULL in one of these.
    pub required: Vec<usize>,
    /// A row is left out unless it has true here.
    pub filter: Option<usize>,
}

impl Selection {
    /// The rows of `columns` that it takes. `None` for all.
    pub fn passing(&self, columns: &[ArrayRef]) -> Option<NullBuffer> {
        let mut passing = self.filter.map(|filter| NullBuffer::new(columns[filter].as_boolean().values().clone()));
        for &column in self.required.iter().chain(&self.filter) {
            passing = NullBuffer::union(passing.as_ref(), columns[column].logical_nulls().as_ref());
        }
        passing.filter(|passing| passing.null_count() > 0)
    }

    /// Those of `rows` that are [`passing`](Self::passing). They may be put in `scratch`.
    #[inline]
    pub fn among<'a>(rows: &'a [u32], passing: Option<&NullBuffer>, scratch: &'a mut Vec<u32>) -> &'a [u32] {
        let Some(passing) = passing else { return rows };
        scratch.clear();
        scratch.extend(rows.iter().filter(|&&row| passing.is_valid(row as usize)));
        scratch
    }
}
