//! A small summary of a result, by which two runs can be compared in any row order.

use std::hash::BuildHasher;

use weir::arrow::array::{AsArray, RecordBatch};
use weir::arrow::compute::cast;
use weir::arrow::datatypes::{DataType, Float64Type};
use weir::arrow::row::{RowConverter, SortField};
use weir::{Result, ResultKind};

/// By what share of their size two sums of floats may differ.
const TOLERANCE: f64 = 1e-9;

#[derive(Debug, Default)]
pub struct Digest {
    pub rows: i64,
    /// The sum of the rows' hashes, leaving floating-point columns out.
    exact: u64,
    /// The sum of the floating-point values, each weighted by its row's hash, so that they cannot swap rows unseen.
    float_sum: f64,
    /// The sum of their absolute values, against which rounding is judged.
    float_size: f64,
}

impl Digest {
    /// Adds a batch of a result of this `kind`. A deleted row cancels its insert.
    pub fn add(&mut self, batch: &RecordBatch, kind: ResultKind) -> Result<()> {
        let has_operation = kind == ResultKind::Changing;
        let mut floats = Vec::new();
        let mut others = Vec::new();
        for column in &batch.columns()[usize::from(has_operation)..] {
            if column.data_type().is_floating() {
                floats.push(cast(column, &DataType::Float64)?);
            } else {
                others.push(column.clone());
            }
        }
        let fields = others.iter().map(|column| SortField::new(column.data_type().clone())).collect();
        let encoded = if others.is_empty() { None } else { Some(RowConverter::new(fields)?.convert_columns(&others)?) };

        for row in 0..batch.num_rows() {
            let is_delete = has_operation && batch.column(0).as_string_view().value(row) == "delete";
            let sign = if is_delete { -1 } else { 1 };
            let bytes = encoded.as_ref().map(|rows| rows.row(row).data());
            let hash = foldhash::quality::FixedState::default().hash_one(bytes);
            self.rows += sign;
            self.exact = self.exact.wrapping_add(hash.wrapping_mul(sign as u64));

            let weight = 1.0 + (hash % 1024) as f64 / 1024.0;
            for column in floats.iter().filter(|column| column.is_valid(row)) {
                let value = column.as_primitive::<Float64Type>().value(row);
                if value.is_finite() {
                    self.float_sum += sign as f64 * weight * value;
                    self.float_size += value.abs();
                }
            }
        }
        Ok(())
    }

    /// Whether the two results are the same, but for the rounding of floating sums.
    pub fn matches(&self, other: &Self) -> bool {
        let is_close = (self.float_sum - other.float_sum).abs() <= TOLERANCE * self.float_size.max(other.float_size);
        self.rows == other.rows && self.exact == other.exact && is_close
    }
}
