//! How many rows a second each of the main operators takes on one core, and how long its state takes to save.
//!
//! `cargo bench --bench operators -- [NAME]` runs those whose names contain `NAME`.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, TimestampMicrosecondArray};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion_expr::WindowFrame;
use datafusion_functions_aggregate::sum::sum_udaf;
use datafusion_physical_expr::aggregate::AggregateExprBuilder;
use datafusion_physical_expr::expressions::col;
use weir_core::memory::MemoryBudget;
use weir_core::types::{SECOND, UTC};
use weir_core::window::{Edge, Window};
use weir_core::{Changes, Result};
use weir_operators::{
    AggregateCall, Aggregation, FinalAggregate, Frontier, HopAggregate, Join, JoinSide, JoinSpec, Operator,
    OverAggregate, OverCall, OverFunction, OverSpec, Ranking, Resources, Round, SessionAggregate, SessionSpec, Task,
    Time, TimeColumn, TopN, TopNSpec, UnmatchedRows, UpdatingAggregate, Workers,
};

/// Each micro-batch has one batch, and one second of event time.
const MICRO_BATCHES: i64 = if cfg!(debug_assertions) { 10 } else { 200 };
const BATCH_ROWS: usize = 8192;
const KEYS: i64 = 50_000;
const MEMORY_BYTES: usize = 4 << 30;

const TIME: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;

fn random_batch(second: i64, rng: &mut fastrand::Rng) -> Result<RecordBatch> {
    let mut numbers = |limit: i64| Int64Array::from_iter_values((0..BATCH_ROWS).map(|_| rng.i64(0..limit)));
    let time: ArrayRef = Arc::new(TimestampMicrosecondArray::from_value(second * SECOND, BATCH_ROWS));
    let key: ArrayRef = Arc::new(numbers(KEYS));
    let value: ArrayRef = Arc::new(numbers(1000));
    Ok(RecordBatch::try_from_iter_with_nullable([("time", time, true), ("key", key, true), ("value", value, true)])?)
}

struct Benchmark {
    name: &'static str,
    task: Task,
    /// For an aggregate: this makes its partials, and is timed with it.
    aggregation: Option<Arc<Aggregation>>,
    input_count: usize,
}

impl Benchmark {
    fn new(name: &'static str, operator: impl Operator + 'static) -> Self {
        Self { name, task: Task::new(Arc::new(operator)), aggregation: None, input_count: 1 }
    }

    fn of_partials(self, aggregation: &Arc<Aggregation>) -> Self {
        Self { aggregation: Some(aggregation.clone()), ..self }
    }

    fn run(mut self) -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(0);
        let workers = Arc::new(Workers::new(1, 0));
        let resources = Resources { workers, memory: MemoryBudget::new(MEMORY_BYTES), runs: Arc::default() };
        let mut elapsed = Duration::ZERO;
        for second in 0..MICRO_BATCHES {
            let batches = (0..self.input_count).map(|_| random_batch(second, &mut rng)).collect::<Result<Vec<_>>>()?;
            let started = Instant::now();
            let mut inputs = Vec::new();
            for mut batch in batches {
                if let Some(aggregation) = &self.aggregation {
                    batch = aggregation.pre_aggregate(&batch)?;
                }
                inputs.push(Changes::inserts(vec![batch]));
            }
            let mut time = Time::new(vec![second * SECOND], i64::MIN, false);
            let mut round = Round { resources: &resources, time: &mut time, may_defer: false, failed: Vec::new() };
            black_box(self.task.process(inputs, &mut round)?);
            elapsed += started.elapsed();
        }
        let million_rows = MICRO_BATCHES as f64 * (BATCH_ROWS * self.input_count) as f64 / 1e6;
        let rate = million_rows / elapsed.as_secs_f64();

        let started = Instant::now();
        let snapshot = self.task.freeze(&resources)?.write(&resources)?;
        let kilobytes = snapshot.runs().map(|run| run.size()).sum::<u64>() / 1000;
        let save_millis = started.elapsed().as_secs_f64() * 1e3;
        println!("{:<20}{rate:>8.2} M rows/s{kilobytes:>10} kB saved in {save_millis:.1} ms", self.name);
        Ok(())
    }
}

/// `sum(value)`, where the value is the last column of `input`.
fn sum_call(input: &SchemaRef) -> Result<AggregateCall> {
    let builder = AggregateExprBuilder::new(sum_udaf(), vec![col("value", input)?]).schema(input.clone()).alias("sum");
    Ok(AggregateCall { function: Arc::new(builder.build()?), arguments: VALUE..VALUE + 1, filter: None })
}

fn aggregates(rows: &SchemaRef) -> Result<Vec<Benchmark>> {
    let sums = Arc::new(Aggregation::new(2, vec![sum_call(rows)?], rows.clone())?);
    let second = Window::new(SECOND, SECOND, &UTC.into());
    let window_start = Frontier::Window(Box::new(Frontier::Event(0)), second, Edge::Start);
    let closing = Some(TimeColumn { column: TIME, frontier: window_start });
    let edges = vec![(TIME, Edge::Start)];
    let hops = Window::new(SECOND, 5 * SECOND, &UTC.into());
    let watermark = Some(Frontier::Event(0));
    let sessions = SessionSpec { id: 0, gap: 3 * SECOND, is_updating: false, tracks_starts: false };
    let benchmarks = [
        Benchmark::new("tumbling windows", FinalAggregate::new(sums.clone(), closing.clone())?),
        Benchmark::new("updating aggregate", UpdatingAggregate::new(sums.clone(), closing)?),
        Benchmark::new("hopping windows", HopAggregate::new(sums.clone(), edges.clone(), hops, watermark.clone())?),
        Benchmark::new("session windows", SessionAggregate::new(sums.clone(), edges, watermark, sessions)?),
    ];
    Ok(benchmarks.into_iter().map(|benchmark| benchmark.of_partials(&sums)).collect())
}

/// An inner join by key, in which each side keeps its rows for two seconds.
fn interval_join(rows: &SchemaRef) -> Result<Benchmark> {
    let frontier = Frontier::Shifted(Box::new(Frontier::Event(0)), -2 * SECOND);
    let expiry = Some(TimeColumn { column: TIME, frontier });
    let side = JoinSide {
        input: rows.clone(),
        width: KEY,
        unmatched: UnmatchedRows::Nothing,
        expiry,
        band: None,
        is_updating: false,
    };
    let pair = Arc::new(rows.project(&[TIME, TIME])?);
    let spec = JoinSpec {
        sides: [side.clone(), side],
        key_count: 1,
        nulls_match: false,
        output: pair.clone(),
        pair,
        condition: None,
    };
    Ok(Benchmark { input_count: 2, ..Benchmark::new("interval join", Join::new(spec, true, false)?) })
}

fn top_three(rows: &SchemaRef) -> Result<Benchmark> {
    let spec = TopNSpec {
        input: rows.clone(),
        copied_columns: Vec::new(),
        output: rows.clone(),
        shows_rank: false,
        partition: vec![KEY],
        order: vec![(VALUE, SortOptions::default().desc())],
        ranking: Ranking::RowNumber,
        ranks: 1..=3,
        is_input_updating: false,
        is_final: false,
        closing: None,
    };
    Ok(Benchmark::new("top 3", TopN::new(spec)?))
}

fn running_total(rows: &SchemaRef) -> Result<Benchmark> {
    let mut fields = rows.fields().to_vec();
    fields.push(Field::new("total", DataType::Int64, true).into());
    let call = OverCall {
        function: OverFunction::Aggregate(sum_call(rows)?.function),
        arguments: vec![col("value", rows)?],
        filter: None,
        frame: WindowFrame::new(Some(true)),
    };
    let operator = OverAggregate::new(OverSpec {
        input: rows.clone(),
        output: Arc::new(Schema::new(fields)),
        partition: vec![KEY],
        order: vec![(TIME, SortOptions::default())],
        calls: vec![call],
        time: TimeColumn { column: TIME, frontier: Frontier::Event(0) },
        output_time: Some(TIME),
    })?;
    Ok(Benchmark::new("running total", operator))
}

fn main() -> Result<()> {
    // Cargo passes `--bench`.
    let wanted = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let rows = random_batch(0, &mut fastrand::Rng::new())?.schema();
    let mut benchmarks = aggregates(&rows)?;
    benchmarks.extend([interval_join(&rows)?, top_three(&rows)?, running_total(&rows)?]);
    for benchmark in benchmarks {
        if benchmark.name.contains(&wanted) {
            benchmark.run()?;
        }
    }
    Ok(())
}
