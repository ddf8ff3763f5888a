//! Runs an operator as a job would, with the threads and the memory that a seed picks.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use fastrand::Rng;
use weir_core::Changes;
use weir_core::memory::MemoryBudget;
use weir_core::state::{StateReader, StateWriter};
use weir_operators::state::{KEY_SLICES, RunDirectory};
use weir_operators::{FailedRow, FrozenState, Operator, OperatorSnapshot, Resources, Round, Task, Time, Workers};

const STACK_BYTES: usize = 2 << 20;

pub struct Driver<'a> {
    new_operator: &'a dyn Fn() -> Box<dyn Operator>,
    pub task: Task,
    pub resources: Resources,
    /// Whether the next micro-batches may defer their changes.
    pub may_defer: bool,
    /// The rows that have failed so far.
    pub failed: Vec<FailedRow>,
    /// The time of the last micro-batch, with the frontiers that a session operator gave.
    pub time: Time,
    /// Checkpoints that are not written yet.
    frozen: Vec<FrozenState>,
    rng: Rng,
}

impl<'a> Driver<'a> {
    /// Seed 0 has one thread and ample memory. Of the others, some split every micro-batch, and some have so little
    /// memory that every round is one call, and is followed by a spill.
    pub fn new(new_operator: &'a dyn Fn() -> Box<dyn Operator>, seed: u64) -> Self {
        let workers = match seed % 2 {
            0 => Workers::new(1, STACK_BYTES),
            _ => Workers::new(2, STACK_BYTES).sharing_from(4),
        };
        let memory = MemoryBudget::new(if seed % 3 == 2 { 1000 } else { 1 << 30 });
        Self {
            new_operator,
            task: Task::new(new_operator().into()),
            resources: Resources { workers: Arc::new(workers), memory, runs: Arc::default() },
            may_defer: false,
            failed: Vec::new(),
            time: Time::new(vec![i64::MIN; 2], i64::MIN, false),
            frozen: Vec::new(),
            rng: Rng::with_seed(seed),
        }
    }

    /// Runs one micro-batch, and gives the changes of each of its rounds.
    pub fn process_at(&mut self, inputs: Vec<Changes>, time: Time) -> Vec<Changes> {
        self.time = time;
        let mut round =
            Round { resources: &self.resources, time: &mut self.time, may_defer: self.may_defer, failed: Vec::new() };
        let rounds = self.task.process(inputs, &mut round).unwrap();
        self.failed.append(&mut round.failed);
        rounds
    }

    /// Runs one micro-batch in which no time passes, and gives all its changes.
    pub fn process(&mut self, inputs: Vec<Changes>) -> Changes {
        Changes::merged(self.process_at(inputs, self.time.clone()))
    }

    /// Reads state of format 1, all of which the operator must take.
    pub fn migrate(&mut self, state: StateWriter) {
        let mut saved = StateReader::new(&state.into_bytes().unwrap()).unwrap();
        self.task.migrate(&mut saved, &self.time, &self.resources).unwrap();
        assert!(saved.number().is_err() && saved.batch().is_err(), "state is left unread");
    }

    pub fn checkpoint(&mut self) -> OperatorSnapshot {
        self.task.freeze(&self.resources).unwrap().write(&self.resources).unwrap()
    }

    /// Takes a checkpoint, and goes on from it with a new operator.
    pub fn restart(&mut self) {
        let snapshot = self.checkpoint();
        let runs: BTreeMap<_, _> = snapshot.runs().map(|run| (run.id(), run.clone())).collect();
        let open = |id| match runs[&id].inline_bytes() {
            Some(bytes) => RunDirectory::inline(id, bytes.to_vec()),
            None => Ok(runs[&id].clone()),
        };
        self.task = Task::new((self.new_operator)().into());
        self.task.restore(&snapshot.stored(), open, &self.resources).unwrap();
    }

    pub fn open_rows(&mut self) -> Vec<RecordBatch> {
        self.task.open_rows(Vec::new(), &self.time, &self.resources).unwrap()
    }

    /// The whole result of a materialized operator, read in one of the two ways that there are.
    pub fn materialized_result(&mut self) -> Vec<RecordBatch> {
        if self.rng.bool() {
            return self.task.result(usize::MAX, &self.time, &self.resources).unwrap().rows;
        }
        let snapshot = self.checkpoint();
        let cut = self.rng.u32(..KEY_SLICES);
        [snapshot.result(0..cut).unwrap(), snapshot.result(cut..KEY_SLICES).unwrap()].concat()
    }

    /// Does one of the things that must not change what an operator goes on to emit.
    pub fn disturb(&mut self) {
        match self.rng.u8(..10) {
            0 | 1 => self.restart(),
            2 => self.frozen.push(self.task.freeze(&self.resources).unwrap()),
            3 => {
                for frozen in self.frozen.drain(..) {
                    frozen.write(&self.resources).unwrap();
                }
            }
            4 => self.task.spill(self.rng.usize(..=self.task.memory_bytes()), &self.resources).unwrap(),
            5 => drop(self.open_rows()),
            6 | 7 => _ = self.task.write_ahead(self.rng.usize(1..100), &self.resources).unwrap(),
            _ => {}
        }
    }
}
