//! State tables against a map, under checkpoints, restarts, spills and merges.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use fastrand::Rng;
use weir_core::memory::MemoryBudget;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Result};
use weir_operators::state::{Key, RunDirectory, StateTable, TableSpec};
use weir_operators::{Context, Frontier, Operator, Task, Time};

use crate::harness::{Driver, INT, Row, schema, to_batch, to_rows};

/// Takes rows of a key, a length and a timer. A row appends that many bytes to its key's value, or with no length,
/// removes the key. It emits the key with the length that its value had, and again, negated, when its timer fires.
struct Appender(RowCodec);

fn appender() -> Box<dyn Operator> {
    Box::new(Appender(RowCodec::for_keys(&schema(&[INT; 3]), [0]).unwrap()))
}

/// Values start again at this length, so that they shrink as well as grow.
const MAX_LENGTH: usize = 600;

impl Operator for Appender {
    fn tables(&self) -> Vec<TableSpec> {
        vec![TableSpec { frontier: Some(Frontier::Event(0)), tracks_changes: false }]
    }

    fn partition_key(&self, _: usize) -> Option<&RowCodec> {
        Some(&self.0)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], _: &mut Context) -> Result<Changes> {
        let table = &mut state[0];
        let mut out = Vec::new();
        for batch in Changes::all_inserted(inputs) {
            let keys = self.0.encode(&batch)?;
            let rows = to_rows(&[batch]);
            table.for_each_entry(&Key::of_each(&keys), &[], |table, index, mut entry| {
                let [Some(key), length, timer] = rows[index][..] else { unreachable!() };
                let old_length = table.value(entry).len();
                assert!(table.value(entry).iter().all(|&byte| byte == key as u8));
                out.push(vec![Some(key), Some(old_length as i64)]);
                let Some(length) = length else { return table.remove(entry) };
                let replaced = if old_length > MAX_LENGTH { 0..old_length } else { old_length / 2..old_length / 2 };
                table.splice(&mut entry, replaced, length as usize)?.fill(key as u8);
                table.set_timer(entry, timer.unwrap_or(i64::MAX));
                Ok(())
            })?;
        }
        for due in table.due()? {
            let key = to_rows(&[self.0.decode([table.key(due.entry)])?])[0][0];
            // Even keys stay, with no timer, and are not emitted again when the input ends.
            let is_odd = key.is_some_and(|key| key % 2 == 1);
            if is_odd || due.time < i64::MAX {
                out.push(vec![key, Some(-1 - table.value(due.entry).len() as i64)]);
            }
            if is_odd {
                table.remove(due.entry)?;
            }
        }
        Ok(Changes::inserts(vec![to_batch(&schema(&[INT; 2]), out)]))
    }

    fn migrate(&self, _: &mut StateReader, _: &mut [StateTable], _: &mut Context) -> Result<()> {
        unreachable!()
    }
}

/// For each key, the length of its value and its timer.
#[derive(Default)]
struct Reference(BTreeMap<i64, (usize, i64)>);

impl Reference {
    fn process(&mut self, rows: &[Row], time: &Time) -> Vec<Row> {
        let mut out = Vec::new();
        for row in rows {
            let key = row[0].unwrap();
            let (length, timer) = self.0.entry(key).or_insert((0, i64::MAX));
            out.push(vec![Some(key), Some(*length as i64)]);
            let Some(added) = row[1] else {
                self.0.remove(&key);
                continue;
            };
            *length = added as usize + if *length > MAX_LENGTH { 0 } else { *length };
            *timer = row[2].unwrap_or(i64::MAX).min(*timer);
        }
        self.0.retain(|&key, (length, timer)| {
            if *timer >= time.watermarks[0] && !time.ended {
                return true;
            }
            if key % 2 == 1 || *timer < i64::MAX {
                out.push(vec![Some(key), Some(-1 - *length as i64)]);
            }
            *timer = i64::MAX;
            key % 2 == 0
        });
        out
    }
}

fn batch_of_rows(rows: &[Row]) -> Vec<Changes> {
    vec![Changes::inserts(vec![to_batch(&schema(&[INT; 3]), rows.to_vec())])]
}

fn sorted_rows(rounds: Vec<Changes>) -> Vec<Row> {
    let batches: Vec<RecordBatch> = Changes::merged(rounds).inserted;
    let mut rows = to_rows(&batches);
    rows.sort();
    rows
}

#[test]
fn a_table_equals_a_map() {
    const MICRO_BATCHES: i64 = 60;
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        let mut driver = Driver::new(&appender, seed);
        let mut reference = Reference::default();
        let key_count = [20, 3000][rng.usize(..2)];
        for now in 0..MICRO_BATCHES {
            let count = [0, 3, 40, 500][rng.usize(..4)];
            let mut random_row = || {
                let length = (rng.u8(..6) > 0).then(|| rng.i64(0..300));
                let timer = (rng.u8(..4) > 0).then(|| now + rng.i64(-3..25));
                vec![Some(rng.i64(0..key_count)), length, timer]
            };
            let rows: Vec<Row> = (0..count).map(|_| random_row()).collect();
            let time = Time::new(vec![now], i64::MIN, now + 1 == MICRO_BATCHES);
            let mut expected = reference.process(&rows, &time);
            expected.sort();
            assert_eq!(sorted_rows(driver.process_at(batch_of_rows(&rows), time)), expected, "seed {seed} at {now}");
            if now + 1 < MICRO_BATCHES {
                driver.disturb();
            }
        }
    }
}

/// An appender with `count` keys, each of which has ten bytes and this `timer`.
fn filled(count: i64, timer: Option<i64>) -> Driver<'static> {
    let mut driver = Driver::new(&appender, 0);
    let rows: Vec<Row> = (0..count).map(|key| vec![Some(2 * key + 1), Some(10), timer]).collect();
    driver.process(batch_of_rows(&rows));
    driver
}

#[test]
fn a_checkpoint_writes_only_what_changed() {
    let mut driver = filled(20_000, None);
    let first: u64 = driver.checkpoint().runs().map(|run| run.size()).sum();
    driver.process(batch_of_rows(&[vec![Some(1), Some(1), None]]));
    let snapshot = driver.checkpoint();
    let second: u64 = snapshot.runs().map(|run| run.size()).sum();
    assert!(first > 500_000 && second - first < 500, "{first} bytes, and then {second}");
    assert_eq!(snapshot.changed_slices().iter().count(), 1);
}

#[test]
fn a_restart_reads_only_what_it_needs() {
    let mut driver = filled(20_000, None);
    let before = driver.task.memory_bytes();
    driver.restart();
    let changes = driver.process(batch_of_rows(&[vec![Some(1), Some(1), None]]));
    assert_eq!(to_rows(&changes.inserted), [[Some(1), Some(10)]]);
    assert!(driver.task.memory_bytes() < before / 50);
}

#[test]
fn expired_entries_leave_no_tombstones_and_their_runs_go() {
    let mut driver = filled(20_000, Some(5));
    driver.checkpoint();
    driver.process_at(batch_of_rows(&[]), Time::new(vec![6], i64::MIN, false));
    driver.checkpoint();
    driver.process(batch_of_rows(&[]));
    assert_eq!(driver.checkpoint().runs().count(), 0);
}

#[test]
fn state_stays_within_the_budget() {
    let mut driver = Driver::new(&appender, 0);
    driver.resources.memory = MemoryBudget::new(1 << 20);
    for start in (0..100_000).step_by(5000) {
        let rows: Vec<Row> = (start..start + 5000).map(|key| vec![Some(key), Some(80), None]).collect();
        driver.process(batch_of_rows(&rows));
        assert!(!driver.resources.memory.is_exceeded());
    }
    assert!(driver.task.stored_bytes() > 8 << 20);
    let all = sorted_rows(driver.process_at(batch_of_rows(&[]), Time::new(vec![0], i64::MIN, true)));
    assert_eq!(all, (1..100_000).step_by(2).map(|key| vec![Some(key), Some(-81)]).collect::<Vec<_>>());
}

#[test]
fn a_damaged_run_is_an_error() {
    let mut driver = filled(100, None);
    let snapshot = driver.checkpoint();
    let bytes = snapshot.runs().next().unwrap().inline_bytes().unwrap().to_vec();
    for position in [0, 20, bytes.len() - 30, bytes.len() - 20, bytes.len() - 1] {
        let mut damaged = bytes.clone();
        damaged[position] ^= 0x40;
        let mut task = Task::new(Arc::from(appender()));
        let restored =
            task.restore(&snapshot.stored(), |id| RunDirectory::inline(id, damaged.clone()), &driver.resources);
        let error = restored.and_then(|()| task.result(usize::MAX, &driver.time, &driver.resources)).unwrap_err();
        assert!(error.message().contains("is damaged"), "{error}");
    }
}
