//! A row on which a step failed, as a person can read it in the rejects file.
//!
//! `min` and `max` of floats are computed on integers that sort as the floats do, and the next projection turns those
//! back. A row that fails before it is through that projection still holds the integers.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Field, Schema};
use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion_physical_expr::expressions::Column;
use datafusion_physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use weir_core::Result;

use super::Step;

/// The kernel that turns such an integer back.
const DECODER: &str = "unordered";

/// For each column that `steps` decode, its name and the call that does so on a batch of that column alone.
fn decoders(steps: &[Step]) -> Result<Vec<(String, PhysicalExprRef)>> {
    let mut found = Vec::new();
    let mut visit = |expression: &PhysicalExprRef| {
        if let Some(call) = expression.downcast_ref::<ScalarFunctionExpr>()
            && call.name().ends_with(DECODER)
            && let Some(column) = call.args().first().and_then(|argument| argument.downcast_ref::<Column>())
        {
            let only_column: PhysicalExprRef = Arc::new(Column::new(column.name(), 0));
            found.push((column.name().to_owned(), expression.clone().with_new_children(vec![only_column])?));
        }
        Ok(TreeNodeRecursion::Continue)
    };
    for step in steps {
        let expressions = match step {
            Step::Filter(predicate) => std::slice::from_ref(predicate),
            Step::Project(expressions, _) => expressions.as_slice(),
            _ => continue,
        };
        for expression in expressions {
            expression.apply(&mut visit)?;
        }
    }
    Ok(found)
}

/// `rows`, which are the input of `steps`, with the values that the query means.
pub fn readable(steps: &[Step], rows: &RecordBatch) -> Result<RecordBatch> {
    let decoders = decoders(steps)?;
    if decoders.is_empty() {
        return Ok(rows.clone());
    }
    let mut columns: Vec<ArrayRef> = rows.columns().to_vec();
    let mut fields = Vec::new();
    for (index, field) in rows.schema_ref().fields().iter().enumerate() {
        if let Some((_, decoder)) = decoders.iter().find(|(name, _)| name == field.name()) {
            columns[index] = decoder.evaluate(&rows.project(&[index])?)?.into_array(rows.num_rows())?;
        }
        fields.push(Field::new(field.name(), columns[index].data_type().clone(), true));
    }
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
}
