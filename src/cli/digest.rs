//! A small summary of a result, by which two runs can be compared in any row order.

use std::hash::BuildHasher;

use weir::Result;
use weir::arrow::array::{AsArray, RecordBatch};
use weir::arrow::compute::cast;
use weir::arrow::datatypes::{DataType, Float64Type};
use weir::arrow::row::{RowConverter, SortField};

#[derive(Debug, Default)]
pub struct Digest {
    pub rows: i64,
    /// The sum of the rows' hashes, leaving floating-point columns out.
    exact: u64,
    /// The sum of those columns, each weighted by its row's hash, and the sum of their sizes.
    floats: (f64, f64),
}

impl Digest {
    /// Adds a batch. Where it is `changing`, its first column says whether a row comes or goes.
    pub fn add(&mut self, batch: &RecordBatch, changing: bool) -> Result<()> {
        let (floats, exact): (Vec<_>, Vec<_>) = batch.columns()[usize::from(changing)..]
            .iter()
            .cloned()
            .partition(|column| column.data_type().is_floating());
        let floats = floats.iter().map(|column| cast(column, &DataType::Float64)).collect::<Result<Vec<_>, _>>()?;
        let converter =
            RowConverter::new(exact.iter().map(|column| SortField::new(column.data_type().clone())).collect())?;
        let encoded = (!exact.is_empty()).then(|| converter.convert_columns(&exact)).transpose()?;
        for row in 0..batch.num_rows() {
            let sign = if changing && batch.column(0).as_string_view().value(row) == "delete" { -1 } else { 1 };
            let hash =
                foldhash::quality::FixedState::default().hash_one(encoded.as_ref().map(|rows| rows.row(row).data()));
            self.rows += sign;
            self.exact = self.exact.wrapping_add(hash.wrapping_mul(sign as u64));
            let weight = 1.0 + (hash % 1024) as f64 / 1024.0;
            let values = floats.iter().filter(|column| column.is_valid(row));
            for value in
                values.map(|column| column.as_primitive::<Float64Type>().value(row)).filter(|value| value.is_finite())
            {
                self.floats = (self.floats.0 + sign as f64 * weight * value, self.floats.1 + value.abs());
            }
        }
        Ok(())
    }

    /// Whether the two results are the same, but for the rounding of floating sums.
    pub fn matches(&self, other: &Self) -> bool {
        let close = (self.floats.0 - other.floats.0).abs() <= 1e-9 * self.floats.1.max(other.floats.1);
        self.rows == other.rows && self.exact == other.exact && close
    }
}
