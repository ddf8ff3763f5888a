//! `collect_list` with `OVER`, which gives each row its own copy of the values in its frame.
//!
//! That grows with the square of a partition's size, and DataFusion counts none of it. `median`, the percentiles and
//! `listagg` collect a list too.

use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, LogicalPlan, Signature, WindowFrame, WindowFunctionDefinition,
};

use super::sizes::{Allowance, ResultBudget, copied_bytes};

/// Adds a size check to each window function that collects lists, in a batch plan.
pub fn limit_frames(plan: LogicalPlan, settings: &ConfigOptions) -> crate::Result<LogicalPlan> {
    let limit_call = |mut expr: Expr| {
        if let Expr::WindowFunction(call) = &mut expr
            && let WindowFunctionDefinition::AggregateUDF(function) = &mut call.fun
            && function.name() == "array_agg"
        {
            let held = HeldResults::of(&call.params.window_frame, settings.execution.batch_size.into());
            let limited = Limited { function: function.clone(), budget: ResultBudget::of(settings), held };
            *function = Arc::new(limited.into());
            return Ok(Transformed::yes(expr));
        }
        Ok(Transformed::no(expr))
    };
    let limit_node = |node: LogicalPlan| match node {
        LogicalPlan::Window(_) => node.map_expressions(|expr| expr.transform_up(limit_call)),
        _ => Ok(Transformed::no(node)),
    };
    Ok(plan.transform_up_with_subqueries(limit_node)?.data)
}

/// Which results of a partition are in memory at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum HeldResults {
    /// The results of this many rows.
    Batch(usize),
    All,
    /// The frame is the whole partition, so there is one result, and it is copied to each row.
    Copies,
}

impl HeldResults {
    fn of(frame: &WindowFrame, batch_size: usize) -> Self {
        match (frame.start_bound.is_unbounded(), frame.end_bound.is_unbounded()) {
            (true, true) => Self::Copies,
            (false, true) => Self::All,
            (_, false) => Self::Batch(batch_size),
        }
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Limited {
    pub function: Arc<AggregateUDF>,
    budget: ResultBudget,
    held: HeldResults,
}

impl Limited {
    fn limit(&self, lists: Box<dyn Accumulator>) -> Box<dyn Accumulator> {
        Box::new(LimitedLists { lists, budget: self.budget, held: self.held, rows: 0, results: 0, bytes: 0 })
    }
}

impl AggregateUDFImpl for Limited {
    fn name(&self) -> &str {
        self.function.name()
    }

    fn signature(&self) -> &Signature {
        self.function.signature()
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.function.return_type(types)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.function.state_fields(args)
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(self.limit(self.function.accumulator(args)?))
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(self.limit(self.function.create_sliding_accumulator(args)?))
    }
}

#[derive(Debug)]
struct LimitedLists {
    lists: Box<dyn Accumulator>,
    budget: ResultBudget,
    held: HeldResults,
    /// How many rows have come in.
    rows: usize,
    /// How many results it has given, and the size of those that are held.
    results: usize,
    bytes: usize,
}

impl Accumulator for LimitedLists {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.rows += values[0].len();
        self.lists.update_batch(values)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.lists.retract_batch(values)
    }

    fn supports_retract_batch(&self) -> bool {
        self.lists.supports_retract_batch()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let list = self.lists.evaluate()?;
        let bytes = copied_bytes(&list.to_array()?, 0..1);
        self.bytes = match self.held {
            HeldResults::Copies => bytes.saturating_mul(self.rows),
            HeldResults::Batch(rows) if self.results.is_multiple_of(rows) => bytes,
            _ => self.bytes + bytes,
        };
        self.results += 1;
        Allowance::new(self.budget, 0)
            .spend(self.bytes, "collecting the values of each row's frame")
            .map_err(|error| error.with_help("narrow the frame, or use GROUP BY and join its result to the rows"))?;
        Ok(list)
    }

    fn size(&self) -> usize {
        self.lists.size()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.lists.state()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.lists.merge_batch(states)
    }
}
