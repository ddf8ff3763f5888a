//! Spark's functions, operators and casts, as DataFusion expressions.
//!
//! Only what the files in `list/` name can be called. Each line there is one signature, and its
//! meaning as SQL over the arguments `a`, `b`, … and `rest`. A prefix says where a name is from:
//!
//! | Prefix | Is |
//! |---|---|
//! | `df.`, `spark.` | a scalar function of DataFusion, or of `datafusion-spark` |
//! | `aggregate.`, `window.` | one of DataFusion's, with the call's own `DISTINCT`, `FILTER` and `OVER` |
//! | `present.`, `distinct.` | such an aggregate over the values that are not NULL, or the distinct ones |
//! | `kernel.` | weir's own, where neither library gives Spark's answer |
//! | `rule.` | Rust that builds an expression from the types or constants of its arguments |

mod cast;
mod coerce;
mod constants;
mod date_pattern;
mod java_regex;
mod kernel;
mod operator;
mod over;
mod pattern;
#[cfg(feature = "cluster")]
mod portable;
mod rules;
mod safeguard;
mod sharing;
mod signature;
mod sliding;
mod template;
mod time_operator;
mod wrapper;

use std::sync::{Arc, LazyLock};

pub use coerce::common_type;
pub use constants::check_constants;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, ExprSchemable};
pub use kernel::is_kernel;
pub use kernel::percentile::StatisticCall;
pub use operator::number;
pub use over::Clauses;
pub use pattern::java_to_strftime;
#[cfg(feature = "cluster")]
pub use portable::Portable;
pub use safeguard::{
    ResultBudget, Safeguard, SafeguardConstants, all_conjuncts, as_written, conjuncts, kernel_may_fail, limit_frames,
    may_fail, normalize_floats, safeguard_constants, safeguard_expression, safeguard_plan,
};
pub use signature::{Family, family, function_names};
pub use time_operator::time_operands;

use crate::Result;
use crate::types::UTC;

/// Builds expressions whose operands are in `schema`.
#[derive(Clone, Copy)]
pub struct Builder<'a> {
    pub schema: &'a DFSchema,
    pub zone: &'a Arc<str>,
    /// The clauses of the aggregate or window call being built.
    clauses: Option<&'a Clauses>,
    /// Whether a row on which the expression would fail gives NULL.
    lenient: bool,
    /// Whether `zone` is not the session's, but UTC standing in for no zone.
    is_zoneless: bool,
}

impl<'a> Builder<'a> {
    pub fn new(schema: &'a DFSchema, zone: &'a Arc<str>) -> Self {
        Self { schema, zone, clauses: None, lenient: false, is_zoneless: false }
    }

    pub fn with_clauses(self, clauses: &'a Clauses) -> Self {
        Self { clauses: Some(clauses), ..self }
    }

    pub fn lenient(self) -> Self {
        Self { lenient: true, ..self }
    }

    /// A builder for times without a zone. It takes them for times in UTC, whose clocks never change.
    fn zoneless(self) -> Self {
        static ZONE: LazyLock<Arc<str>> = LazyLock::new(|| UTC.into());
        Self { zone: &ZONE, is_zoneless: true, ..self }
    }

    pub fn type_of(&self, expr: &Expr) -> Result<DataType> {
        // DataFusion would first work out the type of every operand.
        if let Expr::ScalarFunction(call) = expr
            && let Some(kernel) = kernel::Kernel::of(call)
        {
            return Ok(kernel.returns().clone());
        }
        Ok(expr.get_type(self.schema)?)
    }
}
