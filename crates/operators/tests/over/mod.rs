//! Window functions: a plain reference, and the calls that it stands for.

mod in_time_order;
mod updating;

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float64Type, IntervalMonthDayNano, SchemaRef};
use datafusion_common::ScalarValue;
use datafusion_expr::{AggregateUDF, Operator as BinaryOperator, WindowFrame, WindowFrameBound, WindowFrameUnits};
use datafusion_functions_aggregate::{average, bit_and_or_xor, count, first_last, min_max, stddev, sum};
use datafusion_physical_expr::aggregate::AggregateExprBuilder;
use datafusion_physical_expr::expressions::{BinaryExpr, lit};
use weir_operators::{OverCall, OverFunction, Ranking};

use crate::harness::{Event, INT, RANK, Row, TEXT, TIME, column, schema, to_batch};
use crate::top_n::ranks_of;

const KEY: usize = 0;
const ORDER: usize = 1;
const VALUE: usize = 2;
/// The value times [`SCALE`]. Results are compared as integers, and none of this column is close to one but zero.
const DOUBLE: usize = 3;
const SCALE: f64 = 100.0 * std::f64::consts::PI;

/// The value of a shift that finds no row.
const DEFAULT: i64 = -7;
/// A filtered aggregate takes the values above this.
const FILTER_BOUND: i64 = 10;

fn input_schema(order_type: DataType) -> SchemaRef {
    schema(&[TEXT, order_type, INT, DataType::Float64])
}

/// The first three columns of the input.
fn to_row(event: &Event) -> Row {
    vec![event.key, Some(event.time), (event.value % 4 != 0).then_some(event.value)]
}

fn to_input(schema: &SchemaRef, rows: impl IntoIterator<Item = Row>) -> RecordBatch {
    let batch = to_batch(schema, rows.into_iter().map(|row| [&row[..], &row[VALUE..]].concat()));
    let mut columns = batch.columns().to_vec();
    columns[DOUBLE] = Arc::new(columns[DOUBLE].as_primitive::<Float64Type>().unary::<_, Float64Type>(|it| it * SCALE));
    RecordBatch::try_new(schema.clone(), columns).unwrap()
}

#[derive(Clone, Copy, Debug)]
enum Function {
    Rank(Ranking),
    /// How far it looks back, and whether it ignores NULLs.
    Shift(i64, bool),
    Nth(i64, bool),
    First(bool),
    Last(bool),
    Count,
    CountDistinct,
    Sum,
    FilteredSum,
    Min,
    Max,
    Average,
    Deviation,
    /// It has no fold.
    FilteredXor,
}

const AGGREGATES: [Function; 13] = [
    Function::First(false),
    Function::First(true),
    Function::Last(false),
    Function::Last(true),
    Function::Count,
    Function::CountDistinct,
    Function::Sum,
    Function::FilteredSum,
    Function::Min,
    Function::Max,
    Function::Average,
    Function::Deviation,
    Function::FilteredXor,
];

/// Its edges are offsets from the current row, and `None` is unbounded.
#[derive(Clone, Copy, Debug)]
struct Frame {
    units: WindowFrameUnits,
    start: Option<i64>,
    end: Option<i64>,
}

impl Frame {
    const DEFAULT: Self = Self::range(None, Some(0));

    const fn rows(start: Option<i64>, end: Option<i64>) -> Self {
        Self { units: WindowFrameUnits::Rows, start, end }
    }

    const fn range(start: Option<i64>, end: Option<i64>) -> Self {
        Self { units: WindowFrameUnits::Range, start, end }
    }

    fn lower(self, order_type: &DataType) -> WindowFrame {
        let distance = |distance: i64| match (self.units, order_type) {
            (WindowFrameUnits::Rows, _) => ScalarValue::from(distance as u64),
            (_, &TIME) => ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano::new(0, 0, distance * 1000))),
            _ => ScalarValue::from(distance).cast_to(order_type).unwrap(),
        };
        let bound = |offset: i64| match offset {
            0 => WindowFrameBound::CurrentRow,
            ..0 => WindowFrameBound::Preceding(distance(-offset)),
            _ => WindowFrameBound::Following(distance(offset)),
        };
        let start = self.start.map_or(WindowFrameBound::Preceding(ScalarValue::UInt64(None)), bound);
        let end = self.end.map_or(WindowFrameBound::Following(ScalarValue::UInt64(None)), bound);
        WindowFrame::new_bounds(self.units, start, end)
    }

    /// The indices of the rows in the frame of `row`. The sort key of a NULL is the least or the greatest number.
    fn of(self, sort_keys: &[i64], row: usize) -> impl Iterator<Item = usize> {
        let offset_of = move |other: usize| match self.units {
            WindowFrameUnits::Rows => other as i64 - row as i64,
            _ => sort_keys[other].saturating_sub(sort_keys[row]),
        };
        let is_null = self.units == WindowFrameUnits::Range && [i64::MIN, i64::MAX].contains(&sort_keys[row]);
        let [start, end] = [self.start, self.end].map(|edge| edge.map(|offset| if is_null { 0 } else { offset }));
        let offsets = start.unwrap_or(i64::MIN)..=end.unwrap_or(i64::MAX);
        (0..sort_keys.len()).filter(move |&other| offsets.contains(&offset_of(other)))
    }
}

#[derive(Clone, Copy, Debug)]
struct Call(Function, Frame);

impl Call {
    fn result_type(self) -> DataType {
        match self.0 {
            Function::Rank(_) => RANK,
            Function::Average | Function::Deviation => DataType::Float64,
            _ => INT,
        }
    }

    fn lower(self, input: &SchemaRef) -> OverCall {
        let argument = column(if self.result_type() == DataType::Float64 { DOUBLE } else { VALUE });
        let aggregate = |function: Arc<AggregateUDF>| {
            let builder = AggregateExprBuilder::new(function, vec![argument.clone()])
                .with_distinct(matches!(self.0, Function::CountDistinct))
                .with_ignore_nulls(matches!(self.0, Function::First(true) | Function::Last(true)));
            OverFunction::Aggregate(Arc::new(builder.schema(input.clone()).alias("call").build().unwrap()))
        };
        let function = match self.0 {
            Function::Rank(ranking) => OverFunction::Rank(ranking),
            Function::Shift(offset, ignores_nulls) => {
                OverFunction::Shift { offset, default: DEFAULT.into(), ignores_nulls }
            }
            Function::Nth(n, ignores_nulls) => OverFunction::Nth { n, ignores_nulls },
            Function::First(_) => aggregate(first_last::first_value_udaf()),
            Function::Last(_) => aggregate(first_last::last_value_udaf()),
            Function::Count | Function::CountDistinct => aggregate(count::count_udaf()),
            Function::Sum | Function::FilteredSum => aggregate(sum::sum_udaf()),
            Function::Min => aggregate(min_max::min_udaf()),
            Function::Max => aggregate(min_max::max_udaf()),
            Function::Average => aggregate(average::avg_udaf()),
            Function::Deviation => aggregate(stddev::stddev_udaf()),
            Function::FilteredXor => aggregate(bit_and_or_xor::bit_xor_udaf()),
        };
        let is_filtered = matches!(self.0, Function::FilteredSum | Function::FilteredXor);
        OverCall {
            function,
            arguments: if matches!(self.0, Function::Rank(_)) { Vec::new() } else { vec![argument] },
            filter: is_filtered
                .then(|| Arc::new(BinaryExpr::new(column(VALUE), BinaryOperator::Gt, lit(FILTER_BOUND))) as _),
            frame: self.1.lower(input.field(ORDER).data_type()),
        }
    }

    /// Its value for each row of a partition, by the definitions in SQL's standard.
    fn values(self, sort_keys: &[i64], arguments: &[Option<i64>]) -> Vec<Option<i64>> {
        let value_of = |row: usize| match self.0 {
            Function::Shift(0, _) => arguments[row],
            Function::Shift(offset, ignores_nulls) => {
                let side = if offset > 0 { &arguments[..row] } else { &arguments[row + 1..] };
                nth(side, -offset, ignores_nulls).unwrap_or(Some(DEFAULT))
            }
            _ => self.aggregate(&self.1.of(sort_keys, row).map(|other| arguments[other]).collect::<Vec<_>>()),
        };
        match self.0 {
            Function::Rank(ranking) => ranks_of(ranking, sort_keys).into_iter().map(|rank| Some(rank as i64)).collect(),
            _ => (0..arguments.len()).map(value_of).collect(),
        }
    }

    fn aggregate(self, frame: &[Option<i64>]) -> Option<i64> {
        let values = frame.iter().copied().flatten();
        let filtered = values.clone().filter(|&value| value > FILTER_BOUND);
        let count = values.clone().count();
        let mean = values.clone().sum::<i64>() as f64 / count as f64;
        match self.0 {
            Function::Rank(_) | Function::Shift(..) => unreachable!("it has no frame"),
            Function::Nth(n, ignores_nulls) => nth(frame, n, ignores_nulls).flatten(),
            Function::First(ignores_nulls) => nth(frame, 1, ignores_nulls).flatten(),
            Function::Last(ignores_nulls) => nth(frame, -1, ignores_nulls).flatten(),
            Function::Count => Some(count as i64),
            Function::CountDistinct => Some(values.collect::<BTreeSet<_>>().len() as i64),
            Function::Sum => values.reduce(|a, b| a + b),
            Function::FilteredSum => filtered.reduce(|a, b| a + b),
            Function::Min => values.min(),
            Function::Max => values.max(),
            Function::Average => (count > 0).then_some((mean * SCALE) as i64),
            Function::Deviation => (count > 1).then(|| {
                let squares: f64 = values.map(|value| (value as f64 - mean).powi(2)).sum();
                ((squares / (count - 1) as f64).sqrt() * SCALE) as i64
            }),
            Function::FilteredXor => filtered.reduce(|a, b| a ^ b),
        }
    }
}

/// Counts from 1 at the start of `values`, or from -1 at their end.
fn nth(values: &[Option<i64>], n: i64, ignores_nulls: bool) -> Option<Option<i64>> {
    let mut counted = values.iter().copied().filter(|value| value.is_some() || !ignores_nulls);
    if n > 0 { counted.nth(n as usize - 1) } else { counted.nth_back((-n) as usize - 1) }
}

/// The rows with the value of each of `calls`. Peers keep their order.
fn with_values(calls: &[Call], mut rows: Vec<Row>, sort_key: impl Fn(&Row) -> i64) -> Vec<Row> {
    rows.sort_by_key(|row| (row[KEY], sort_key(row)));
    for partition in rows.chunk_by_mut(|a, b| a[KEY] == b[KEY]) {
        let sort_keys: Vec<i64> = partition.iter().map(&sort_key).collect();
        let arguments: Vec<_> = partition.iter().map(|row| row[VALUE]).collect();
        for call in calls {
            for (row, value) in partition.iter_mut().zip(call.values(&sort_keys, &arguments)) {
                row.push(value);
            }
        }
    }
    rows
}
