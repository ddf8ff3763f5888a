//! Runs an operator on seeded random input, and compares it with a reference after each micro-batch.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef, TimeUnit};
use datafusion_expr::AggregateUDF;
use datafusion_physical_expr::PhysicalExprRef;
use datafusion_physical_expr::aggregate::AggregateExprBuilder;
use datafusion_physical_expr::expressions::Column;
use fastrand::Rng;
use weir_core::Changes;
use weir_core::batch::batch_of;
use weir_operators::{AggregateCall, Frontier, Operator, Time, TimeColumn};

pub use crate::driver::Driver;

const SEEDS: u64 = 10;
const MICRO_BATCHES: usize = 14;

/// A large case has fewer seeds, and micro-batches that are so many times as long.
const LARGE_SEEDS: u64 = 3;
const LARGE_SCALE: usize = 12;

pub const INT: DataType = DataType::Int64;
pub const RANK: DataType = DataType::UInt64;
pub const TEXT: DataType = DataType::Utf8View;
pub const TIME: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);

/// The watermark that a reference is given once the input has ended.
pub const ENDED: i64 = i64::MAX;

/// A row in which every value, whatever its column's type, is written as a number.
pub type Row = Vec<Option<i64>>;

/// A row of input. Its fields take few values, so that there are many ties and duplicates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event {
    pub key: Option<i64>,
    pub time: i64,
    pub value: i64,
}

impl Event {
    /// An event that is not late for `watermark`.
    pub fn random(rng: &mut Rng, watermark: i64) -> Self {
        let key = if rng.u8(..8) == 0 { None } else { Some(rng.i64(0..3)) };
        Self { key, time: watermark + rng.i64(0..20), value: rng.i64(0..30) }
    }
}

pub fn schema(types: &[DataType]) -> SchemaRef {
    let field = |(index, data_type): (usize, &DataType)| Field::new(format!("c{index}"), data_type.clone(), true);
    Arc::new(Schema::new(types.iter().enumerate().map(field).collect::<Vec<_>>()))
}

pub fn to_batch(schema: &SchemaRef, rows: impl IntoIterator<Item = Row>) -> RecordBatch {
    let rows: Vec<Row> = rows.into_iter().collect();
    let mut columns = Vec::new();
    for (index, field) in schema.fields().iter().enumerate() {
        let numbers: Int64Array = rows.iter().map(|row| row[index]).collect();
        columns.push(cast(&numbers, field.data_type()).unwrap());
    }
    batch_of(schema, columns, rows.len()).unwrap()
}

pub fn to_rows(batches: &[RecordBatch]) -> Vec<Row> {
    let mut rows = Vec::new();
    for batch in batches {
        let columns: Vec<ArrayRef> = batch.columns().iter().map(|column| cast(column, &INT).unwrap()).collect();
        let mut values: Vec<_> = columns.iter().map(|column| column.as_primitive::<Int64Type>().iter()).collect();
        for _ in 0..batch.num_rows() {
            rows.push(values.iter_mut().map(|column| column.next().unwrap()).collect());
        }
    }
    rows
}

pub fn sorted(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort();
    rows
}

pub fn column(index: usize) -> PhysicalExprRef {
    Arc::new(Column::new(&format!("c{index}"), index))
}

/// A call of `function` on one column of `input`.
pub fn call(function: Arc<AggregateUDF>, input: &SchemaRef, argument: usize) -> AggregateCall {
    let builder = AggregateExprBuilder::new(function, vec![column(argument)]).schema(input.clone()).alias("call");
    AggregateCall { function: Arc::new(builder.build().unwrap()), arguments: argument..argument + 1, filter: None }
}

/// The column with this index, as one that holds the event time of the first input.
pub fn event_time(column: usize) -> TimeColumn {
    TimeColumn { column, frontier: Frontier::Event(0) }
}

/// The whole result for the events that each input now holds, at a watermark.
pub type Reference<'a> = &'a dyn Fn(&[Vec<Event>], i64) -> Vec<Row>;

/// A property test of one operator.
pub struct Case<'a> {
    pub name: &'a str,
    pub input_count: usize,
    pub has_updating_inputs: bool,
    pub has_updating_result: bool,
    pub new_operator: &'a dyn Fn() -> Box<dyn Operator>,
    /// Makes a batch of the operator's input.
    pub to_input: &'a dyn Fn(&[Event]) -> RecordBatch,
    pub reference: Reference<'a>,
}

impl Case<'_> {
    pub fn check(&self) {
        self.check_seeds(SEEDS, 1);
    }

    /// Checks it on so many rows that a key's sorted map has pages.
    pub fn check_large(&self) {
        self.check_seeds(LARGE_SEEDS, LARGE_SCALE);
    }

    fn check_seeds(&self, seed_count: u64, scale: usize) {
        let result_rows: usize = (0..seed_count).map(|seed| self.check_seed(seed, scale)).sum();
        assert!(result_rows > 0, "{}: no seed has a result", self.name);
    }

    /// Gives how many rows the result has in the end.
    fn check_seed(&self, seed: u64, scale: usize) -> usize {
        let mut rng = Rng::with_seed(seed);
        let mut driver = Driver::new(self.new_operator, seed);
        let mut events = vec![Vec::new(); self.input_count];
        let mut result: Vec<Row> = Vec::new();
        // Times start below zero, where rounding to a window is easy to get wrong.
        let mut watermark = -25;
        for index in 0..MICRO_BATCHES {
            let label = format!("{}, seed {seed}, micro-batch {index}", self.name);
            let random_changes = |events| self.random_changes(&mut rng, events, watermark, scale);
            let inputs = events.iter_mut().map(random_changes).collect();
            watermark += [0, 0, 1, 3, 7, 30][rng.usize(..6)];
            let has_ended = index + 1 == MICRO_BATCHES;
            let time = Time::new(vec![watermark; self.input_count], i64::MIN, has_ended);
            driver.may_defer = !has_ended && rng.u8(..5) == 0;
            for changes in driver.process_at(inputs, time) {
                for deleted in to_rows(&changes.deleted) {
                    assert!(self.has_updating_result, "{label}: an append-only result retracts {deleted:?}");
                    let found = result.iter().position(|row| *row == deleted);
                    result.swap_remove(found.unwrap_or_else(|| panic!("{label}: {deleted:?} was never emitted")));
                }
                result.extend(to_rows(&changes.inserted));
            }
            assert!(driver.failed.is_empty(), "{label}: a row failed");
            if driver.may_defer {
                continue;
            }
            let expected = sorted((self.reference)(&events, if has_ended { ENDED } else { watermark }));
            assert_eq!(sorted(result.clone()), expected, "{label}");
            if driver.task.is_materialized() && rng.bool() {
                assert_eq!(sorted(to_rows(&driver.materialized_result())), expected, "{label}");
            }
            if !has_ended {
                driver.disturb();
            }
        }
        result.len()
    }

    /// Random changes to one input, which are also made to its `events`.
    fn random_changes(&self, rng: &mut Rng, events: &mut Vec<Event>, watermark: i64, scale: usize) -> Changes {
        let mut deleted = Vec::new();
        if self.has_updating_inputs {
            for _ in 0..rng.usize(0..=events.len().min(8 * scale)) {
                deleted.push(events.swap_remove(rng.usize(..events.len())));
            }
        }
        let count = [0, 1, 2, 5, 12 * scale, 40 * scale][rng.usize(..6)];
        let inserted: Vec<Event> = (0..count).map(|_| Event::random(rng, watermark)).collect();
        events.extend(&inserted);
        Changes { deleted: self.random_batches(rng, &deleted), inserted: self.random_batches(rng, &inserted) }
    }

    /// Cuts `events` into batches, of which some are empty.
    fn random_batches(&self, rng: &mut Rng, mut events: &[Event]) -> Vec<RecordBatch> {
        let mut batches = Vec::new();
        let max_length = [2, 50][rng.usize(..2)];
        while !events.is_empty() {
            let (batch, rest) = events.split_at(rng.usize(0..=max_length).min(events.len()));
            batches.push((self.to_input)(batch));
            events = rest;
        }
        batches
    }
}
