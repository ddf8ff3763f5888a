//! Writes to a table of a SQLite database, in one transaction.

mod foreign_keys;
pub mod job;
mod target;
mod time;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;

use self::target::{RowWriter, Target};
use crate::Result;
use crate::catalog::Table;
use crate::connectors::sink::shape::Shape;
use crate::connectors::sink::{Replace, Sink};

pub fn column_type(data_type: &DataType) -> String {
    let name = match data_type {
        DataType::Boolean => "BOOLEAN",
        DataType::Date32 => "DATE",
        DataType::Timestamp(..) => "TIMESTAMP",
        DataType::Binary => "BLOB",
        // A double holds 15 digits exactly. More are kept as text, which the word TEXT in a type's name ensures.
        DataType::Decimal128(..=15, _) | DataType::Float32 | DataType::Float64 => "REAL",
        DataType::Decimal128(precision, scale) => return format!("DECIMAL TEXT({precision}, {scale})"),
        _ if data_type.is_integer() => "INTEGER",
        _ => "TEXT",
    };
    name.to_owned()
}

pub struct SqliteSink {
    target: Target,
    shape: Shape,
}

impl SqliteSink {
    pub fn open(path: &str, name: &str, table: &Table, replace: &Replace) -> Result<Self> {
        let shape = Shape::of(table, column_type);
        let target = Target::begin(path, name)?;
        target.create_if_absent(&shape)?;
        if *replace != Replace::Nothing {
            if !target.is_own()? {
                return Err(crate::connectors::sink::not_own_table(&target.place));
            }
            target.run(&format!("DELETE FROM {}", target.name))?;
        }
        target.check_key(&shape)?;
        Ok(Self { target, shape })
    }
}

impl Sink for SqliteSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut writer = RowWriter::new(&self.target, &self.shape).map_err(self.target.failed())?;
        let cells = writer.cells(&batch.project(&self.shape.given_places())?)?;
        let keys = writer.key_cells(&batch.project(&self.shape.key)?)?;
        for row in 0..batch.num_rows() {
            writer.upsert(&cells, &keys, row).map_err(self.target.failed())?;
        }
        Ok(())
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.target.run("COMMIT").map(drop)
    }
}
