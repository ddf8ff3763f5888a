//! Parquet's INTERVAL, as DuckDB writes it: months, days and milliseconds. The library reads only the last two.

use std::sync::Arc;

use datafusion::parquet::arrow::ProjectionMask;
use datafusion::parquet::basic::ConvertedType;
use datafusion::parquet::column::reader::{ColumnReader, get_column_reader};
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::file::metadata::RowGroupMetaData;
use datafusion::parquet::file::serialized_reader::SerializedPageReader;

use super::reader::FileCursor;

/// Fails if one of the `wanted` columns of `group` holds an interval whose months would be lost.
pub fn check_no_months(
    file: &FileCursor,
    group: &RowGroupMetaData,
    wanted: &ProjectionMask,
) -> Result<(), ParquetError> {
    for (leaf, column) in group.columns().iter().enumerate() {
        if column.column_descr().converted_type() != ConvertedType::INTERVAL || !wanted.leaf_included(leaf) {
            continue;
        }
        let rows = group.num_rows().max(0) as usize;
        let pages = SerializedPageReader::new(Arc::new(file.clone()), column, rows, None)?;
        let reader = get_column_reader(column.column_descr_ptr(), Box::new(pages));
        let ColumnReader::FixedLenByteArrayColumnReader(mut reader) = reader else { continue };
        let mut values = Vec::new();
        reader.read_records(rows, Some(&mut Vec::new()), Some(&mut Vec::new()), &mut values)?;
        if values.iter().any(|value| !value.data().starts_with(&[0; 4])) {
            let name = column.column_path().string();
            return Err(ParquetError::General(format!(
                "`{name}` holds an interval with months, which weir cannot read; write them as a column of their own"
            )));
        }
    }
    Ok(())
}
