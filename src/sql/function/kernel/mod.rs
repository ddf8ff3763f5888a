//! weir's own scalar functions, for where no library has Spark's answer.

pub mod analytics;
mod args;
pub mod arithmetic;
pub mod convert;
pub mod from_json;
mod from_text;
mod json;
mod json_tree;
#[cfg(feature = "cluster")]
mod parts;
pub mod percentile;
mod regexp;
pub mod statistics;
mod text;
mod time;
mod url;
pub mod zone;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

pub use args::Args;
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
#[cfg(feature = "cluster")]
pub use parts::Parts;

use super::Builder;
use super::safeguard::Allowance;
use super::template::faulty;
use crate::Result;
use crate::types::{sql_name, timestamp};

/// The suffix in the name of a cast to UTC where UTC stands for no zone. It keeps that cast apart from a plain one.
const ZONELESS: &str = "_zoneless";

pub type Body = fn(&Args) -> Result<ArrayRef>;

/// The type that a kernel of the function list gives.
#[derive(Clone, Copy)]
pub enum Returns {
    Text,
    Texts,
    Bytes,
    Boolean,
    Int,
    BigInt,
    Unsigned,
    Wide,
    Double,
    Date,
    Dates,
    Timestamp,
    /// A timestamp without a zone.
    WallClock,
    Duration,
    Nothing,
    /// The type of the first argument's items.
    Item,
}

type Entry = (&'static str, Returns, Body);

fn listed(name: &str) -> Option<&'static Entry> {
    let lists = [
        arithmetic::KERNELS,
        json::KERNELS,
        regexp::KERNELS,
        statistics::KERNELS,
        text::KERNELS,
        time::KERNELS,
        url::KERNELS,
        zone::KERNELS,
    ];
    lists.into_iter().flatten().find(|entry| entry.0 == name)
}

#[derive(Clone, Debug)]
pub struct Kernel {
    /// Includes the return type and the leniency where those vary, since DataFusion tells calls apart by name.
    name: String,
    returns: DataType,
    zone: Arc<str>,
    lenient: bool,
    body: Body,
    signature: Signature,
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.returns, &self.zone) == (&other.name, &other.returns, &other.zone)
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// Whether `expr` is a call of one of weir's own functions.
pub fn is_kernel(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if Kernel::of(call).is_some())
}

impl Kernel {
    pub fn of(call: &ScalarFunction) -> Option<&Self> {
        call.func.inner().downcast_ref()
    }

    /// If this is a zoneless cast, the same kernel under the name of a plain cast.
    pub fn under_plain_name(&self) -> Option<Self> {
        Some(Self { name: self.name.strip_suffix(ZONELESS)?.to_owned(), ..self.clone() })
    }

    pub fn returns(&self) -> &DataType {
        &self.returns
    }

    pub fn is_lenient(&self) -> bool {
        self.lenient
    }

    /// The start of a bounded query, or the present in a streaming one.
    pub fn now(zone: &Arc<str>) -> Expr {
        let name = "now".to_owned();
        let signature = Signature::nullary(Volatility::Volatile);
        let body: Body = |args| args.map(|_| Ok(Some(args.now)));
        ScalarUDF::from(Self { name, returns: timestamp(zone), zone: zone.clone(), lenient: true, body, signature })
            .call(vec![])
    }
}

impl Builder<'_> {
    pub(in crate::sql::function) fn apply(
        &self,
        name: &str,
        returns: DataType,
        body: Body,
        arguments: Vec<Expr>,
    ) -> Expr {
        let try_ = if self.lenient { "try_" } else { "" };
        let name = match name {
            "cast" if self.is_zoneless && returns == timestamp(self.zone) => format!("{try_}cast_timestamp{ZONELESS}"),
            "cast" | "from_json" => format!("{try_}{name}_{}", sql_name(&returns).to_lowercase()),
            _ => format!("{try_}{name}"),
        };
        let signature = Signature::variadic_any(Volatility::Immutable);
        ScalarUDF::from(Kernel { name, returns, zone: self.zone.clone(), lenient: self.lenient, body, signature })
            .call(arguments)
    }

    pub(in crate::sql::function) fn kernel(&self, name: &str, arguments: Vec<Expr>) -> Result<Expr> {
        let &(_, returns, body) = listed(name).ok_or_else(|| faulty(name))?;
        let returns = match returns {
            Returns::Text => DataType::Utf8View,
            Returns::Texts => DataType::new_list(DataType::Utf8View, true),
            Returns::Bytes => DataType::Binary,
            Returns::Boolean => DataType::Boolean,
            Returns::Int => DataType::Int32,
            Returns::BigInt => DataType::Int64,
            Returns::Unsigned => DataType::UInt64,
            Returns::Wide => DataType::Decimal128(38, 0),
            Returns::Double => DataType::Float64,
            Returns::Dates => DataType::new_list(DataType::Date32, true),
            Returns::Date => DataType::Date32,
            Returns::Timestamp => timestamp(self.zone),
            Returns::WallClock => DataType::Timestamp(TimeUnit::Microsecond, None),
            Returns::Duration => DataType::Duration(TimeUnit::Microsecond),
            Returns::Nothing => DataType::Null,
            Returns::Item => match self.type_of(&arguments[0])? {
                DataType::List(item) => item.data_type().clone(),
                other => other,
            },
        };
        Ok(self.apply(name, returns, body, arguments))
    }
}

impl ScalarUDFImpl for Kernel {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::common::Result<DataType> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::common::Result<ColumnarValue> {
        // The optimiser tries conditions on a column that has no type, and takes an error for "unknown".
        let is_untyped = call.args.iter().any(|value| value.data_type() == DataType::Null);
        if is_untyped && !self.name.contains("cast_") {
            return datafusion::common::exec_err!("`{}` takes no value without a type", self.name);
        }
        let is_constant =
            call.args.iter().all(|value| matches!(value, ColumnarValue::Scalar(_))) && call.number_rows > 0;
        let rows = if is_constant { 1 } else { call.number_rows };
        let args = Args::new(&call.args, rows, &self.returns, &self.zone, self.lenient, Allowance::of(&call))?;
        let result = (self.body)(&args)?;
        Ok(if is_constant { ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?) } else { result.into() })
    }

    fn simplify(&self, args: Vec<Expr>, context: &SimplifyContext) -> datafusion::common::Result<ExprSimplifyResult> {
        Ok(match context.query_execution_start_time() {
            Some(start) if self.name == "now" => {
                let start = ScalarValue::TimestampMicrosecond(Some(start.timestamp_micros()), Some(self.zone.clone()));
                ExprSimplifyResult::Simplified(lit(start))
            }
            _ => ExprSimplifyResult::Original(args),
        })
    }
}
