//! Checks columns that were inferred from a sample against the whole table.
//!
//! A statement whose inferred columns prove too narrow starts again with wider ones. It cannot once it has given rows,
//! so such a statement is checked before its first row.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;

use super::Session;
use crate::Result;
use crate::batch::check_sample;
use crate::catalog::Relation;
use crate::planner::format_1::Rules;
use crate::planner::{self, Execution, lower_windows};

impl Session {
    /// Reads what `plan` needs of each sampled table. A value that does not fit fails the statement, which starts again.
    pub(super) async fn check_samples(&self, plan: &LogicalPlan) -> Result<()> {
        if !planner::relations(plan)?.iter().any(|it| self.context.inputs.is_in_doubt(&it.table)) {
            return Ok(());
        }
        let bounded = lower_windows(plan.clone(), Execution::Batch)?;
        let optimized = planner::optimize_streaming(bounded, Rules::Current, &self.state())?;
        let mut scans = Vec::new();
        // A few rows off the top are right as they are, and must not wait for the rest.
        if matches!(optimized, LogicalPlan::Limit(_))
            || optimized.inputs().iter().any(|it| matches!(it, LogicalPlan::Limit(_)))
        {
            return Ok(());
        }
        optimized.apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = node {
                scans.extend(Relation::of(scan).map(|it| (it.table.clone(), it.project(scan.projection.as_ref()))));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        for (table, columns) in scans.into_iter().filter(|(table, _)| self.context.inputs.is_in_doubt(table)) {
            self.until_stopped(check_sample(&table, &columns, &self.state(), &self.context)).await?;
        }
        Ok(())
    }

    /// Looks through the sampled tables of a statement for a column that it names and their samples lack.
    pub(super) async fn look_for_columns(&self) {
        let sampled = std::mem::take(&mut *self.script.sampled.lock());
        for table in &sampled {
            if table.options.format.kind.names_columns() || table.options.location.is_several() {
                // If this finds more columns it fails, and the input cache notes that the sample was outgrown.
                let columns = table.written_columns();
                let _ = self.until_stopped(check_sample(table, &columns, &self.state(), &self.context)).await;
            }
        }
    }
}
