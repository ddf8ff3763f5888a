//! Functions whose result can be far larger than their arguments.
//!
//! DataFusion's memory pool does not count what an expression allocates. So the size of such a result is worked out
//! first, for the whole batch of rows, and refused if it is past a share of the memory limit.

use std::any::Any;
use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, FieldRef, Int64Type};
use datafusion::common::Result;
use datafusion::common::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

use super::Safeguard;
use crate::Error;
use crate::sql::function::kernel::Kernel;
use crate::sql::function::wrapper::delegate_name_and_types;

const MIN_BUDGET: usize = 32 << 20;

/// Arrow counts the bytes of a column of text in 31 bits.
const MAX_BUDGET: usize = i32::MAX as usize;

/// Results of at most this many bytes a row are never refused, however many rows a batch has.
const ORDINARY_ROW_BYTES: usize = 1024;

/// The bytes that one call of a function may allocate for one batch of rows. It is part of a session's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ResultBudget(usize);

impl ResultBudget {
    pub fn new(memory_limit: u64, threads: usize) -> Self {
        Self((memory_limit as usize / (2 * threads)).clamp(MIN_BUDGET, MAX_BUDGET))
    }

    pub(super) fn of(settings: &ConfigOptions) -> Self {
        settings.extensions.get::<Self>().copied().unwrap_or(Self(MAX_BUDGET))
    }
}

impl ConfigExtension for ResultBudget {
    const PREFIX: &'static str = "result_budget";
}

/// No statement can show or change the budget.
impl ExtensionOptions for ResultBudget {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(*self)
    }

    fn set(&mut self, key: &str, _: &str) -> Result<()> {
        datafusion::common::config_err!("`{key}` cannot be set")
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        Vec::new()
    }
}

/// What one call has spent of its budget.
#[derive(Clone)]
pub struct Allowance {
    limit: usize,
    spent: Cell<usize>,
}

impl Allowance {
    pub fn new(budget: ResultBudget, rows: usize) -> Self {
        Self { limit: budget.0.max(rows * ORDINARY_ROW_BYTES), spent: Cell::new(0) }
    }

    pub fn of(call: &ScalarFunctionArgs) -> Self {
        Self::new(ResultBudget::of(&call.config_options), call.number_rows)
    }

    /// Notes that `what` is about to allocate `bytes` more.
    #[inline]
    pub fn spend(&self, bytes: usize, what: &str) -> crate::Result<()> {
        self.spent.set(self.spent.get().saturating_add(bytes));
        if self.spent.get() <= self.limit { Ok(()) } else { Err(self.refusal(what)) }
    }

    #[cold]
    fn refusal(&self, what: &str) -> Error {
        let limit = bytesize::ByteSize(self.limit as u64);
        let help = if self.limit < MAX_BUDGET {
            "make smaller values, or raise --memory-limit"
        } else {
            "make smaller values"
        };
        Error::new(format!("{what} needs more memory than the limit of {limit} for one batch of rows")).with_help(help)
    }
}

/// The bytes of a function's result, or a little more.
type Estimate = fn(&CallArguments) -> Result<usize>;

fn estimate_for(function: &str) -> Option<Estimate> {
    let estimate: Estimate = match function {
        "array_concat" | "concat" | "make_array" => |arguments| Ok(arguments.bytes_from(0)),
        "hex" | "url_encode" => |arguments| Ok(arguments.bytes_from(0).saturating_mul(3)),
        "concat_ws" => |arguments| {
            let separators = arguments.bytes_of(0).saturating_mul(arguments.columns.len());
            Ok(arguments.bytes_from(1).saturating_add(separators))
        },
        "array_repeat" | "repeat" => |arguments| {
            let count = arguments.counts(1)?;
            Ok(arguments.sum(|row| arguments.bytes_at(0, row).saturating_mul(count(row))))
        },
        "lpad" | "rpad" => |arguments| {
            let length = arguments.counts(1)?;
            // A character takes up to four bytes.
            let padding = |row| length(row).saturating_mul(arguments.bytes_at(2, row).clamp(1, 4));
            Ok(arguments.sum(|row| padding(row).saturating_add(arguments.bytes_at(0, row))))
        },
        "generate_series" => |arguments| {
            let [first, last, step] = [arguments.integers(0)?, arguments.integers(1)?, arguments.integers(2)?];
            let count = |row| last(row)?.abs_diff(first(row)?).checked_div(step(row)?.unsigned_abs());
            Ok(arguments.sum(|row| (count(row).unwrap_or(0) as usize).saturating_mul(size_of::<i64>())))
        },
        "replace" => replaced_bytes,
        "format_string" => formatted_bytes,
        _ => return None,
    };
    Some(estimate)
}

fn replaced_bytes(arguments: &CallArguments) -> Result<usize> {
    let grows = |row| arguments.bytes_at(2, row) > arguments.bytes_at(1, row);
    if !(0..arguments.rows).any(grows) {
        return Ok(0);
    }
    let [text, old] = [arguments.texts(0)?, arguments.texts(1)?];
    let count = |row| text.at(row).matches(old.at(row)).count();
    Ok(arguments.sum(|row| text.at(row).len().saturating_add(count(row).saturating_mul(arguments.bytes_at(2, row)))))
}

/// Each specifier may print any argument, and pads it to its width or precision.
fn formatted_bytes(arguments: &CallArguments) -> Result<usize> {
    let format = arguments.texts(0)?;
    let largest = (1..arguments.columns.len()).map(|at| arguments.bytes_of(at)).max().unwrap_or(0);
    let mut bytes = arguments.bytes_of(0);
    for specifier in format.at(0).split('%').skip(1) {
        let options = specifier.split(char::is_alphabetic).next().unwrap_or_default();
        let numbers = options.split(|it: char| !it.is_ascii_digit()).filter(|digits| !digits.is_empty());
        let width = numbers.map(|digits| digits.parse().unwrap_or(usize::MAX)).max().unwrap_or(0);
        bytes = bytes.saturating_add(width.saturating_mul(arguments.rows)).saturating_add(largest);
    }
    Ok(bytes)
}

/// An argument: a value for each row, or one for all.
struct Argument {
    values: ArrayRef,
    is_constant: bool,
}

impl Argument {
    fn index(&self, row: usize) -> usize {
        if self.is_constant { 0 } else { row }
    }

    fn cast(&self, to: &DataType) -> Result<Self> {
        Ok(Self { values: cast(&self.values, to)?, is_constant: self.is_constant })
    }

    /// The text of `row`, in a column of text.
    fn at(&self, row: usize) -> &str {
        self.values.as_string_view().value(self.index(row))
    }
}

struct CallArguments {
    columns: Vec<Argument>,
    rows: usize,
}

impl CallArguments {
    fn of(call: &ScalarFunctionArgs) -> Result<Self> {
        let column = |value: &ColumnarValue| {
            Ok(match value {
                ColumnarValue::Array(values) => Argument { values: values.clone(), is_constant: false },
                ColumnarValue::Scalar(value) => Argument { values: value.to_array()?, is_constant: true },
            })
        };
        Ok(Self { columns: call.args.iter().map(column).collect::<Result<_>>()?, rows: call.number_rows })
    }

    fn sum(&self, each: impl Fn(usize) -> usize) -> usize {
        (0..self.rows).map(each).fold(0, usize::saturating_add)
    }

    fn bytes_at(&self, at: usize, row: usize) -> usize {
        let index = self.columns[at].index(row);
        copied_bytes(&self.columns[at].values, index..index + 1)
    }

    fn bytes_of(&self, at: usize) -> usize {
        let column = &self.columns[at];
        let bytes = copied_bytes(&column.values, 0..column.values.len());
        if column.is_constant { bytes.saturating_mul(self.rows) } else { bytes }
    }

    fn bytes_from(&self, first: usize) -> usize {
        (first..self.columns.len()).map(|at| self.bytes_of(at)).fold(0, usize::saturating_add)
    }

    fn texts(&self, at: usize) -> Result<Argument> {
        self.columns[at].cast(&DataType::Utf8View)
    }

    fn integers(&self, at: usize) -> Result<impl Fn(usize) -> Option<i64> + use<>> {
        let column = self.columns[at].cast(&DataType::Int64)?;
        let values = column.values.as_primitive::<Int64Type>().clone();
        Ok(move |row| values.is_valid(column.index(row)).then(|| values.value(column.index(row))))
    }

    /// Integers, with 0 for those that are negative or NULL.
    fn counts(&self, at: usize) -> Result<impl Fn(usize) -> usize + use<>> {
        let integer = self.integers(at)?;
        Ok(move |row| integer(row).map_or(0, |count| count.max(0) as usize))
    }
}

/// The bytes that a copy of some `rows` of `values` takes, and at least one for each.
pub fn copied_bytes(values: &dyn Array, rows: Range<usize>) -> usize {
    let span = |offsets: &[i32]| offsets[rows.start] as usize..offsets[rows.end] as usize;
    let bytes = match values.data_type() {
        // The low 32 bits of a view are the length.
        DataType::Utf8View => values.as_string_view().views()[rows.clone()].iter().map(|&it| it as u32 as usize).sum(),
        DataType::Utf8 => span(values.as_string::<i32>().value_offsets()).len(),
        DataType::Binary => span(values.as_binary::<i32>().value_offsets()).len(),
        DataType::List(_) => {
            let lists = values.as_list::<i32>();
            copied_bytes(lists.values(), span(lists.value_offsets()))
        }
        DataType::Map(..) => copied_bytes(values.as_map().entries(), span(values.as_map().value_offsets())),
        DataType::Struct(_) => values.as_struct().columns().iter().map(|it| copied_bytes(it, rows.clone())).sum(),
        other => other.primitive_width().unwrap_or(1) * rows.len(),
    };
    bytes.max(rows.len())
}

/// A library function under its own name, which is called only once its result is known to fit.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct SizeChecked(pub Arc<ScalarUDF>);

impl ScalarUDFImpl for SizeChecked {
    delegate_name_and_types!();

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        self.0.return_field_from_args(args)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if let Some(estimate) = estimate_for(self.name()) {
            let what = match self.name() {
                "array_concat" => "`concat`".to_owned(),
                "generate_series" => "`sequence`".to_owned(),
                "make_array" => "`array`".to_owned(),
                name => format!("`{name}`"),
            };
            Allowance::of(&call).spend(estimate(&CallArguments::of(&call)?)?, &what)?;
        }
        self.0.invoke_with_args(call)
    }
}

/// Wraps a call of a library function in a size check, if its result can be large.
pub fn check_call(expr: Expr) -> Transformed<Expr> {
    match expr {
        Expr::ScalarFunction(call) if estimate_for(call.name()).is_some() && !call.func.inner().is::<SizeChecked>() => {
            Transformed::yes(ScalarUDF::from(SizeChecked(call.func)).call(call.args))
        }
        other => Transformed::no(other),
    }
}

/// Wraps a large constant in a check that there is room for a copy in each row.
pub fn check_constant(expr: Expr) -> Transformed<Expr> {
    let is_large = |value: &datafusion::common::ScalarValue| {
        value.size() > ORDINARY_ROW_BYTES
            && value.to_array().is_ok_and(|it| copied_bytes(&it, 0..1) > ORDINARY_ROW_BYTES)
    };
    if expr.as_literal().is_some_and(is_large) {
        Transformed::yes(Safeguard::Broadcast.call(expr))
    } else {
        Transformed::no(expr)
    }
}

/// [`check_constant`] for the operands of `expr` that may be copied. Patterns and what is only compared are not.
pub fn check_constant_operands(mut expr: Expr) -> Result<Transformed<Expr>> {
    match &mut expr {
        Expr::BinaryExpr(_) | Expr::InList(_) | Expr::Like(_) | Expr::WindowFunction(_) => Ok(Transformed::no(expr)),
        Expr::ScalarFunction(call) if Kernel::of(call).is_some() => {
            let Some(subject) = call.args.first_mut() else { return Ok(Transformed::no(expr)) };
            let checked = check_constant(std::mem::take(subject));
            *subject = checked.data;
            Ok(Transformed::new_transformed(expr, checked.transformed))
        }
        _ => expr.map_children(|operand| Ok(check_constant(operand))),
    }
}

pub fn broadcast(call: &ScalarFunctionArgs) -> Result<ColumnarValue> {
    Allowance::of(call).spend(CallArguments::of(call)?.bytes_of(0), "a large constant value")?;
    Ok(call.args[0].clone())
}
