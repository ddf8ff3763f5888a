//! A branch of a streaming query as it is sent to an executor: the plan's transforms, in a form that can be serialised.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use serde::{Deserialize, Serialize};

use super::{Base64Bytes, Batches};
use crate::catalog::Table;
use crate::cluster::codec::Codec;
use crate::operators::{AggregateCall, Aggregation, Lateness, Steps};
use crate::planner::Transform;
use crate::sql::Portable;
use crate::stream::Branch;
use crate::{Error, Result};

const CHANGES_ROWS: &str = "a query joins or explodes its rows before it adds them up";

/// The fields are those of a [`Branch`].
#[derive(Debug, Serialize, Deserialize)]
pub struct SentBranch {
    columns: Vec<usize>,
    event_times: Vec<usize>,
    lateness: Vec<Lateness>,
    query: usize,
    awaited_streams: String,
    transforms: Vec<SentTransform>,
}

#[derive(Debug, Serialize, Deserialize)]
enum SentTransform {
    Filter { predicate: Base64Bytes },
    Project { exprs: Base64Bytes, output: Batches },
    PreAggregate { key_count: usize, calls: Vec<SentCall>, output: Batches },
}

#[derive(Debug, Serialize, Deserialize)]
struct SentCall {
    name: String,
    arguments: Range<usize>,
    filter: Option<usize>,
    /// One for each of the last `arguments`, which are the keys of its `ORDER BY`.
    order: Vec<SentOrder>,
    is_distinct: bool,
    ignores_nulls: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct SentOrder {
    descending: bool,
    nulls_first: bool,
}

impl SentBranch {
    /// Fails unless the branch needs nothing but its rows, and ends in partial aggregates, which are small.
    pub fn of(branch: &Branch) -> Result<Self> {
        let mut schema = Arc::new(branch.table.schema(&branch.columns));
        let mut transforms = Vec::new();
        for transform in branch.transforms.as_ref().ok_or_else(|| Error::new(CHANGES_ROWS))? {
            transforms.push(SentTransform::of(transform, &schema)?);
            if let Transform::Project(_, output) = transform {
                schema = output.clone();
            }
        }
        if !matches!(transforms.last(), Some(SentTransform::PreAggregate { .. })) {
            return Err(Error::new("a query needs each of its rows, in order"));
        }
        Ok(Self {
            columns: branch.columns.clone(),
            event_times: branch.event_times.clone(),
            lateness: branch.lateness.clone(),
            query: branch.query,
            awaited_streams: branch.awaited_streams.clone(),
            transforms,
        })
    }

    pub fn receive(&self, table: &Arc<Table>, context: &TaskContext) -> Result<Branch> {
        let mut schema = Arc::new(table.schema(&self.columns));
        let mut transforms = Vec::new();
        for sent in &self.transforms {
            let transform = sent.receive(&schema, context)?;
            if let Transform::Project(_, output) = &transform {
                schema = output.clone();
            }
            transforms.push(transform);
        }
        Ok(Branch {
            table: table.clone(),
            columns: self.columns.clone(),
            event_times: self.event_times.clone(),
            steps: Steps(transforms.iter().map(Transform::to_step).collect()),
            transforms: Some(transforms),
            lateness: self.lateness.clone(),
            query: self.query,
            awaited_streams: self.awaited_streams.clone(),
        })
    }
}

impl SentTransform {
    fn of(transform: &Transform, input: &SchemaRef) -> Result<Self> {
        Ok(match transform {
            Transform::Filter(predicate) => {
                Self::Filter { predicate: send_expressions(std::slice::from_ref(predicate), input)? }
            }
            Transform::Project(exprs, output) => {
                Self::Project { exprs: send_expressions(exprs, input)?, output: Batches::empty(output.clone()) }
            }
            Transform::PreAggregate(aggregation) => Self::PreAggregate {
                key_count: aggregation.key_count(),
                calls: aggregation.calls.iter().map(SentCall::of).collect(),
                output: Batches::empty(aggregation.output.clone()),
            },
            Transform::Unnest { .. } => return Err(Error::new(CHANGES_ROWS)),
        })
    }

    fn receive(&self, input: &SchemaRef, context: &TaskContext) -> Result<Transform> {
        Ok(match self {
            Self::Filter { predicate } => {
                let predicate = receive_expressions(predicate, context)?.pop();
                Transform::Filter(predicate.ok_or_else(|| Error::internal("a filter has no condition"))?)
            }
            Self::Project { exprs, output } => {
                Transform::Project(receive_expressions(exprs, context)?, output.schema.clone())
            }
            Self::PreAggregate { key_count, calls, output } => {
                let calls = calls.iter().map(|call| call.receive(input)).collect::<Result<_>>()?;
                Transform::PreAggregate(Aggregation::new(*key_count, calls, output.schema.clone())?.into())
            }
        })
    }
}

impl SentCall {
    fn of(AggregateCall { function, arguments, filter }: &AggregateCall) -> Self {
        let sent_order = |by: &PhysicalSortExpr| SentOrder {
            descending: by.options.descending,
            nulls_first: by.options.nulls_first,
        };
        Self {
            name: function.fun().name().to_owned(),
            arguments: arguments.clone(),
            filter: *filter,
            order: function.order_bys().iter().map(sent_order).collect(),
            is_distinct: function.is_distinct(),
            ignores_nulls: function.ignore_nulls(),
        }
    }

    fn receive(&self, input: &SchemaRef) -> Result<AggregateCall> {
        let column = |index: usize| Arc::new(Column::new(input.field(index).name(), index)) as PhysicalExprRef;
        let mut arguments: Vec<_> = self.arguments.clone().map(column).collect();
        let sort_keys = arguments.split_off(arguments.len() - self.order.len());
        let mut order = Vec::new();
        for (key, &SentOrder { descending, nulls_first }) in sort_keys.into_iter().zip(&self.order) {
            order.push(PhysicalSortExpr::new(key, SortOptions { descending, nulls_first }));
        }
        let function = AggregateExprBuilder::new(Portable::DataFusion.aggregate(&self.name)?, arguments)
            .schema(input.clone())
            .alias(&self.name)
            .order_by(order)
            .with_distinct(self.is_distinct)
            .with_ignore_nulls(self.ignores_nulls)
            .build()?;
        Ok(AggregateCall { function: function.into(), arguments: self.arguments.clone(), filter: self.filter })
    }
}

/// Expressions travel as the projection of a table with no rows.
fn send_expressions(exprs: &[PhysicalExprRef], input: &SchemaRef) -> Result<Base64Bytes> {
    let named = exprs.iter().enumerate().map(|(index, expr)| (expr.clone(), index.to_string()));
    let plan = ProjectionExec::try_new(named, Arc::new(EmptyExec::new(input.clone())))?;
    Ok(Base64Bytes(physical_plan_to_bytes_with_extension_codec(Arc::new(plan), &Codec::default())?.into()))
}

fn receive_expressions(Base64Bytes(bytes): &Base64Bytes, context: &TaskContext) -> Result<Vec<PhysicalExprRef>> {
    let plan = physical_plan_from_bytes_with_extension_codec(bytes, context, &Codec::default())?;
    Ok(plan.downcast_ref::<ProjectionExec>().iter().flat_map(|it| it.expr()).map(|it| it.expr.clone()).collect())
}
