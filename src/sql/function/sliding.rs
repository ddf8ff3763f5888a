//! An aggregate over a moving frame, computed afresh for each frame.
//!
//! DataFusion subtracts the rows that leave a frame. With floats that loses digits, and a NaN stays for good.

use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{Result, ScalarValue, not_impl_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};

use super::wrapper::delegate_name_and_types;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Afresh(pub Arc<AggregateUDF>);

impl AggregateUDFImpl for Afresh {
    delegate_name_and_types!();

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.0.state_fields(args)
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.0.accumulator(args)
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let function = AggregateExprBuilder::new(self.0.clone(), args.exprs.to_vec())
            .schema(args.schema.clone().into())
            .alias(args.name);
        let function = function.with_distinct(args.is_distinct).with_ignore_nulls(args.ignore_nulls).build()?;
        Ok(Box::new(Frame { function, columns: Vec::new() }))
    }
}

#[derive(Debug)]
struct Frame {
    function: AggregateFunctionExpr,
    columns: Vec<ArrayRef>,
}

impl Accumulator for Frame {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let longer =
            self.columns.iter().zip(values).map(|(old, new)| concat(&[old, new])).collect::<Result<Vec<_>, _>>()?;
        self.columns = if longer.is_empty() { values.to_vec() } else { longer };
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for (column, retracted) in self.columns.iter_mut().zip(values) {
            *column = column.slice(retracted.len(), column.len() - retracted.len());
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let mut accumulator = self.function.create_accumulator()?;
        if !self.columns.is_empty() {
            accumulator.update_batch(&self.columns)?;
        }
        accumulator.evaluate()
    }

    fn size(&self) -> usize {
        self.columns.iter().map(|column| column.get_array_memory_size()).sum()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        not_impl_err!("a moving frame has no state to hand on")
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        not_impl_err!("a moving frame has no state to hand on")
    }
}
