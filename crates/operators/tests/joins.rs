//! Joins of every type, against nested loops.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion_expr::Operator::{And, Divide, Lt, LtEq, Plus};
use datafusion_physical_expr::PhysicalExprRef;
use datafusion_physical_expr::expressions::{BinaryExpr, lit};
use fastrand::Rng;
use weir_core::Changes;
use weir_core::memory::MemoryBudget;
use weir_core::state::StateWriter;
use weir_operators::UnmatchedRows::{Anti, Mark, Nothing, Outer, Semi};
use weir_operators::{
    Band, BandBound, Frontier, Join, JoinCondition, JoinSide, JoinSpec, LookupJoin, NotIn, NotInSide, Operator, Step,
    Steps, Time, TimeColumn, UnmatchedRows,
};

use crate::harness::{Case, Driver, ENDED, Event, INT, Row, TEXT, TIME, column, schema, to_batch, to_rows};

const MAX_DISTANCE: i64 = 3;
const WINDOW: i64 = 8;

/// A type of join, as what the rows of each side add by themselves.
type JoinType = [UnmatchedRows; 2];

const INNER: JoinType = [Nothing, Nothing];
const LEFT_TYPES: [JoinType; 4] = [[Outer, Nothing], [Semi, Nothing], [Anti, Nothing], [Mark, Nothing]];
const OTHER_TYPES: [JoinType; 4] = [INNER, [Outer, Outer], [Nothing, Outer], [Nothing, Anti]];

fn all_types() -> Vec<JoinType> {
    [LEFT_TYPES, OTHER_TYPES].concat()
}

fn has_pairs(join_type: JoinType) -> bool {
    join_type.iter().all(|side| [Nothing, Outer].contains(side))
}

/// What rows must have to match.
#[derive(Clone, Copy, Debug, PartialEq)]
enum On {
    Key,
    /// The same window of time, which is the key, and at whose end they expire.
    Window,
    /// The key, and times at most [`MAX_DISTANCE`] apart. There is no band, and rows do not expire.
    NearTimeByScan,
    /// The same with an exact band, and with expiry.
    NearTime,
    /// Near times, and no key.
    NearTimeAlone,
    /// The key, near times, and a lesser value on the left. The band is not exact.
    NearTimeAndValue,
    /// The key, and a lesser value on the left. The band has one bound.
    Value,
}

const CONDITIONS: [On; 7] =
    [On::Key, On::Window, On::NearTimeByScan, On::NearTime, On::NearTimeAlone, On::NearTimeAndValue, On::Value];

fn binary(left: PhysicalExprRef, operator: datafusion_expr::Operator, right: PhysicalExprRef) -> PhysicalExprRef {
    Arc::new(BinaryExpr::new(left, operator, right))
}

/// A condition on the left time and value and the right time and value.
fn condition(filter: PhysicalExprRef) -> JoinCondition {
    JoinCondition { columns: vec![0, 1, 2, 3], schema: schema(&[INT; 4]), filter: Steps(vec![Step::Filter(filter)]) }
}

/// A side's own columns, which are time and value, and then its key and its expiry.
fn input_schema() -> SchemaRef {
    schema(&[INT, INT, TEXT, TIME])
}

fn own_columns(event: &Event) -> Row {
    vec![Some(event.time), Some(event.value)]
}

impl On {
    fn key(self, event: &Event) -> Option<i64> {
        if self == Self::Window { Some(event.time.div_euclid(WINDOW)) } else { event.key }
    }

    fn expires(self) -> bool {
        matches!(self, Self::Window | Self::NearTime | Self::NearTimeAlone | Self::NearTimeAndValue)
    }

    /// The latest time that `event` can match.
    fn expiry(self, event: &Event) -> i64 {
        match self {
            Self::Window => (event.time.div_euclid(WINDOW) + 1) * WINDOW - 1,
            _ => event.time + MAX_DISTANCE,
        }
    }

    fn matches(self, left: &Event, right: &Event) -> bool {
        let has_key = self.key(left).is_some() && self.key(left) == self.key(right);
        let is_near = (left.time - right.time).abs() <= MAX_DISTANCE;
        match self {
            Self::Key | Self::Window => has_key,
            Self::NearTimeByScan | Self::NearTime => has_key && is_near,
            Self::NearTimeAlone => is_near,
            Self::NearTimeAndValue => has_key && is_near && left.value < right.value,
            Self::Value => has_key && left.value < right.value,
        }
    }

    fn input(self, events: &[Event]) -> RecordBatch {
        let to_row = |event: &Event| [own_columns(event), vec![self.key(event), Some(self.expiry(event))]].concat();
        to_batch(&input_schema(), events.iter().map(to_row))
    }

    fn band(self, side: usize) -> Option<Band> {
        let bound = |column: usize, offset: i64| vec![BandBound { column, offset }];
        match self {
            Self::Key | Self::Window | Self::NearTimeByScan => None,
            Self::Value if side == 0 => Some(Band { column: 1, lower: vec![], upper: bound(1, -1), is_exact: false }),
            Self::Value => Some(Band { column: 1, lower: bound(1, 1), upper: vec![], is_exact: false }),
            _ => {
                let is_exact = self != Self::NearTimeAndValue;
                Some(Band { column: 3, lower: bound(0, 0), upper: bound(3, MAX_DISTANCE), is_exact })
            }
        }
    }

    fn spec(self, join_type: JoinType, is_updating: [bool; 2]) -> JoinSpec {
        let at_most_after = |a: usize, b: usize| binary(column(a), LtEq, binary(column(b), Plus, lit(MAX_DISTANCE)));
        let is_near = binary(at_most_after(0, 2), And, at_most_after(2, 0));
        let is_less = binary(column(1), Lt, column(3));
        let filter = match self {
            Self::Key | Self::Window => None,
            Self::NearTimeByScan | Self::NearTime | Self::NearTimeAlone => Some(is_near),
            Self::NearTimeAndValue => Some(binary(is_near, And, is_less)),
            Self::Value => Some(is_less),
        };
        let side = |side: usize| JoinSide {
            input: input_schema(),
            width: 2,
            unmatched: join_type[side],
            expiry: self.expires().then(|| TimeColumn { column: 3, frontier: Frontier::Event(1 - side) }),
            band: self.band(side),
            is_updating: is_updating[side],
        };
        let output = if has_pairs(join_type) {
            schema(&[INT; 4])
        } else if join_type.contains(&Mark) {
            schema(&[INT, INT, DataType::Boolean])
        } else {
            schema(&[INT, INT])
        };
        JoinSpec {
            sides: [side(0), side(1)],
            key_count: usize::from(self != Self::NearTimeAlone),
            nulls_match: false,
            pair: schema(&[INT; 4]),
            condition: filter.map(condition),
            output,
        }
    }

    /// The rows of the other side that an `event` of one `side` matches.
    fn matches_of<'a>(self, side: usize, event: &'a Event, others: &'a [Event]) -> impl Iterator<Item = &'a Event> {
        others
            .iter()
            .filter(move |other| if side == 0 { self.matches(event, other) } else { self.matches(other, event) })
    }

    /// The reference. An event of a side with no match counts only if it `is_due`.
    fn nested_loops(
        self,
        join_type: JoinType,
        inputs: [&[Event]; 2],
        is_due: impl Fn(usize, &Event) -> bool,
    ) -> Vec<Row> {
        let mut rows = Vec::new();
        for side in 0..2 {
            for event in inputs[side] {
                let own = own_columns(event);
                let mut matches = self.matches_of(side, event, inputs[1 - side]).peekable();
                let is_matched = matches.peek().is_some();
                if side == 0 && has_pairs(join_type) {
                    rows.extend(matches.map(|other| [own.clone(), own_columns(other)].concat()));
                }
                match join_type[side] {
                    _ if !is_matched && !is_due(side, event) => {}
                    Outer if !is_matched && side == 0 => rows.push([own, vec![None; 2]].concat()),
                    Outer if !is_matched => rows.push([vec![None; 2], own].concat()),
                    Semi if is_matched => rows.push(own),
                    Anti if !is_matched => rows.push(own),
                    Mark => rows.push([own, vec![Some(is_matched.into())]].concat()),
                    _ => {}
                }
            }
        }
        rows
    }
}

/// A result, as the number of copies of each row.
#[derive(Debug, Default, PartialEq)]
struct Copies(HashMap<Row, usize>);

impl Copies {
    fn of(rows: Vec<Row>) -> Self {
        let mut copies = Self::default();
        copies.insert(rows);
        copies
    }

    fn insert(&mut self, rows: Vec<Row>) {
        for row in rows {
            *self.0.entry(row).or_default() += 1;
        }
    }

    fn apply(&mut self, rounds: &[Changes], label: &str) {
        for changes in rounds {
            for row in to_rows(&changes.deleted) {
                let count = self.0.remove(&row).unwrap_or_else(|| panic!("{label}: {row:?} was never emitted"));
                self.0.extend((count > 1).then(|| (row, count - 1)));
            }
            self.insert(to_rows(&changes.inserted));
        }
    }
}

/// A property test of a [`Join`], whose sides have watermarks of their own.
#[derive(Clone, Copy, Debug)]
struct Scenario {
    on: On,
    join_type: JoinType,
    is_updating: [bool; 2],
    defers_unmatched: bool,
    /// The most rows that a side gets in one micro-batch. With many, nearly all have one key.
    max_rows: [usize; 2],
}

impl Scenario {
    fn new(on: On, join_type: JoinType, is_updating: [bool; 2]) -> Self {
        Self { on, join_type, is_updating, defers_unmatched: false, max_rows: [12, 12] }
    }

    fn operator(self) -> Box<dyn Operator> {
        let spec = self.on.spec(self.join_type, self.is_updating);
        Box::new(Join::new(spec, self.defers_unmatched, !self.defers_unmatched).unwrap())
    }

    fn is_hot(self) -> bool {
        self.max_rows.iter().any(|&rows| rows > 100)
    }

    fn random_changes(self, rng: &mut Rng, side: usize, events: &mut Vec<Event>, watermark: i64) -> Changes {
        let mut deleted = Vec::new();
        if self.is_updating[side] {
            let odds = rng.u8(1..6);
            let may_go = |event: &Event| !self.on.expires() || event.time >= watermark;
            deleted.extend(events.extract_if(.., |event| may_go(event) && rng.u8(..odds) == 0));
        }
        let mut inserted: Vec<Event> =
            (0..rng.usize(..=self.max_rows[side])).map(|_| Event::random(rng, watermark)).collect();
        for event in inserted.iter_mut().filter(|_| self.is_hot() && rng.u8(..10) > 0) {
            event.key = Some(0);
        }
        events.extend(&inserted);
        Changes { deleted: vec![self.on.input(&deleted)], inserted: vec![self.on.input(&inserted)] }
    }

    /// The state of format 1 for the `events`, once the sides have these `watermarks`.
    fn format_1(self, events: &[Vec<Event>; 2], watermarks: [i64; 2]) -> StateWriter {
        let mut out = StateWriter::default();
        for side in 0..2 {
            let expiry = |event: &Event| if self.on.expires() { self.on.expiry(event) } else { ENDED };
            let keeps_null_keys = self.defers_unmatched && matches!(self.join_type[side], Outer | Anti | Mark);
            let mut by_key: HashMap<Option<i64>, Vec<Event>> = HashMap::new();
            for event in events[side].iter().filter(|event| expiry(event) >= watermarks[1 - side]) {
                if keeps_null_keys || self.on.key(event).is_some() {
                    by_key.entry(self.on.key(event)).or_default().push(*event);
                }
            }
            out.count(by_key.len());
            for with_key in by_key.values() {
                out.number(with_key.iter().map(expiry).min().unwrap());
                out.count(with_key.len());
                for event in with_key {
                    out.number(expiry(event));
                    out.count(self.on.matches_of(side, event, &events[1 - side]).count());
                }
            }
            out.batch(&to_batch(&schema(&[TEXT]), by_key.keys().map(|&key| vec![key])));
            out.batch(&to_batch(&schema(&[INT, INT]), by_key.values().flatten().map(own_columns)));
        }
        out
    }

    /// With `migrates`, the join goes on from state of format 1 half way.
    fn check(self, seed: u64, migrates: bool) {
        const MICRO_BATCHES: usize = 8;
        let new_operator = || self.operator();
        let mut driver = Driver::new(&new_operator, seed);
        if self.is_hot() && seed % 3 == 2 {
            driver.resources.memory = MemoryBudget::new(60_000);
        }
        let mut rng = Rng::with_seed(seed);
        let mut events = [Vec::new(), Vec::new()];
        let mut watermarks = [-25, -25];
        let mut result = Copies::default();
        for index in 1..=MICRO_BATCHES {
            let label = format!("{self:?}, seed {seed}, micro-batch {index}");
            let inputs = [0, 1].map(|side| self.random_changes(&mut rng, side, &mut events[side], watermarks[side]));
            let has_ended = index == MICRO_BATCHES;
            watermarks = watermarks.map(|watermark| watermark + [0, 0, 1, 3, 7, 20][rng.usize(..6)]);
            let rounds = driver.process_at(inputs.into(), Time::new(watermarks.into(), i64::MIN, has_ended));
            result.apply(&rounds, &label);

            let has_expired =
                |side: usize, event: &Event| self.on.expires() && self.on.expiry(event) < watermarks[1 - side];
            let is_due = |side: usize, event: &Event| !self.defers_unmatched || has_ended || has_expired(side, event);
            let expected = self.on.nested_loops(self.join_type, [&events[0], &events[1]], is_due);
            assert!(result == Copies::of(expected), "{label}");
            if migrates && index == MICRO_BATCHES / 2 {
                driver = Driver::new(&new_operator, seed);
                driver.migrate(self.format_1(&events, watermarks));
            } else if !has_ended {
                driver.disturb();
            }
        }
    }
}

/// Each condition and type of join, with each side updating or not, and with deferred rows.
fn scenarios() -> Vec<Scenario> {
    let mut scenarios = Vec::new();
    for on in CONDITIONS {
        for join_type in all_types() {
            let updating = [[false, false], [false, true], [true, false], [true, true]];
            scenarios.extend(updating.map(|is_updating| Scenario::new(on, join_type, is_updating)));
            scenarios.push(Scenario { defers_unmatched: true, ..Scenario::new(on, join_type, [false; 2]) });
        }
    }
    scenarios
}

#[test]
fn joins_equal_nested_loops() {
    for (scenario, seed) in scenarios().into_iter().zip(0..) {
        scenario.check(seed, false);
        scenario.check(seed + 1, false);
    }
}

#[test]
fn joins_on_a_hot_key_equal_nested_loops() {
    for (scenario, seed) in scenarios().into_iter().zip(0..) {
        let few = if has_pairs(scenario.join_type) { 3 } else { 10 };
        let max_rows = if Rng::with_seed(seed).bool() { [200, few] } else { [few, 200] };
        Scenario { max_rows, ..scenario }.check(seed, false);
    }
}

#[test]
fn joins_go_on_from_format_1() {
    for (scenario, seed) in scenarios().into_iter().zip(0..).filter(|(it, _)| it.on != On::NearTimeAlone) {
        scenario.check(seed, true);
    }
}

fn on_one_key(times: std::ops::Range<i64>) -> Vec<Event> {
    times.map(|time| Event { key: Some(0), time, value: time }).collect()
}

fn inserts(on: On, events: [&[Event]; 2]) -> Vec<Changes> {
    events.map(|events| Changes::inserts(vec![on.input(events)])).into()
}

#[test]
fn one_row_with_many_matches_gives_them_in_pieces() {
    let new_operator = || Scenario::new(On::Key, [Outer, Outer], [false; 2]).operator();
    let mut driver = Driver::new(&new_operator, 0);
    let many = on_one_key(0..20_000);
    let mut result = Copies::default();
    result.apply(&[driver.process(inserts(On::Key, [&many, &[]]))], "the many rows");

    driver.resources.memory = MemoryBudget::new(200_000);
    let one = on_one_key(0..1);
    let rounds = driver.process_at(inserts(On::Key, [&[], &one]), driver.time.clone());
    assert!(rounds.iter().all(|changes| changes.row_count() < 10_000));
    result.apply(&rounds, "the one row");
    assert!(result == Copies::of(On::Key.nested_loops([Outer, Outer], [&many, &one], |_, _| true)));
}

#[test]
fn a_semi_join_stops_at_the_first_match() {
    // The condition fails on the last right row, and holds for all others.
    let mut right = on_one_key(1..3000);
    right.push(Event { key: Some(0), time: 0, value: 0 });
    let new_operator = || -> Box<dyn Operator> {
        let filter = binary(lit(0_i64), LtEq, binary(column(1), Divide, column(3)));
        let spec = JoinSpec { condition: Some(condition(filter)), ..On::Key.spec([Semi, Nothing], [false; 2]) };
        Box::new(Join::new(spec, false, false).unwrap())
    };
    let mut driver = Driver::new(&new_operator, 0);
    let left = on_one_key(0..5);
    assert_eq!(driver.process(inserts(On::Key, [&left, &right])).row_count(), 5);
    assert_eq!(driver.process(inserts(On::Key, [&left, &[]])).row_count(), 5);
    assert!(driver.failed.is_empty());
}

#[test]
fn a_pair_on_which_the_condition_fails_is_reported() {
    let new_operator = || -> Box<dyn Operator> {
        let filter = binary(lit(0_i64), LtEq, binary(column(1), Divide, column(3)));
        let spec = JoinSpec { condition: Some(condition(filter)), ..On::Key.spec(INNER, [false; 2]) };
        Box::new(Join::new(spec, false, false).unwrap())
    };
    let mut driver = Driver::new(&new_operator, 0);
    let changes = driver.process(inserts(On::Key, [&on_one_key(7..8), &on_one_key(0..2)]));
    assert_eq!(to_rows(&changes.inserted), [[7, 7, 1, 1].map(Some)]);
    let failed: Vec<_> = driver.failed.iter().map(|failed| failed.row.clone()).collect();
    assert_eq!(to_rows(&failed), [[7, 7, 0, 0].map(Some)]);
}

#[test]
fn expiry_frees_all_state() {
    for scenario in scenarios().into_iter().filter(|scenario| scenario.on.expires()) {
        let new_operator = || scenario.operator();
        let mut driver = Driver::new(&new_operator, 0);
        let events = on_one_key(0..30);
        driver.process(inserts(scenario.on, [&events, &events[10..]]));
        for watermarks in [[100, 0], [100, 100]] {
            driver.process_at(inserts(scenario.on, [&[], &[]]), Time::new(watermarks.into(), i64::MIN, false));
        }
        assert_eq!(driver.checkpoint().runs().count(), 0, "{scenario:?}");
    }
}

#[test]
fn lookup_joins() {
    let mut rng = Rng::with_seed(1);
    let stream: Vec<Event> = (-20..200).map(|time| Event::random(&mut rng, time)).collect();
    let repeated_keys: Vec<Event> = (-20..200).step_by(2).map(|time| Event::random(&mut rng, time)).collect();
    let unique_keys: Vec<Event> = (1..500).map(|key| Event { key: Some(key), time: key, value: 15 }).collect();
    for table in [repeated_keys, unique_keys, Vec::new()] {
        for on in [On::Key, On::NearTimeByScan, On::NearTimeAlone, On::Value] {
            for join_type in LEFT_TYPES.into_iter().chain([INNER]) {
                let loaded = Arc::new(on.input(&table).into());
                let join = LookupJoin::new(on.spec(join_type, [false; 2]), 0, false, loaded).unwrap();
                let rows = Steps(vec![Step::Lookup(Arc::new(join))]).apply(&on.input(&stream)).unwrap().rows;
                let expected = on.nested_loops(join_type, [&stream, &table], |_, _| true);
                assert_eq!(to_rows(&[rows]), expected, "{on:?}, {join_type:?}");
            }
        }
    }
}

/// A row for `NOT IN`: its time, and a value of which there are more than keys, and fewer NULLs.
fn not_in_row(event: &Event) -> Row {
    vec![Some(event.time), (event.value > 0).then_some(event.value)]
}

fn not_in_input(events: &[Event]) -> RecordBatch {
    to_batch(&schema(&[INT, INT]), events.iter().map(not_in_row))
}

fn not_in(is_updating: bool) -> Box<dyn Operator> {
    let side = NotInSide { input: schema(&[INT, INT]), value: column(1), is_updating };
    Box::new(NotIn::new([side.clone(), side]).unwrap())
}

#[test]
fn not_in_follows_the_rules_for_null() {
    let reference = |inputs: &[Vec<Event>], _| {
        let surely_differs = |row: &Row, other: &Event| row[1].zip(not_in_row(other)[1]).is_some_and(|(a, b)| a != b);
        inputs[0]
            .iter()
            .map(not_in_row)
            .filter(|row| inputs[1].iter().all(|other| surely_differs(row, other)))
            .collect()
    };
    let case = Case {
        name: "NOT IN",
        input_count: 2,
        has_updating_inputs: true,
        has_updating_result: true,
        new_operator: &|| not_in(true),
        to_input: &not_in_input,
        reference: &reference,
    };
    case.check();
}

fn values(values: &[Option<i64>]) -> RecordBatch {
    to_batch(&schema(&[INT, INT]), values.iter().map(|&value| vec![Some(0), value]))
}

#[test]
fn not_in_shows_its_rows_again_when_the_right_side_loses_its_null() {
    let new_operator = || not_in(true);
    let mut driver = Driver::new(&new_operator, 0);
    let mut result = Copies::default();
    let mut expect =
        |left: &[Option<i64>], deleted: &[Option<i64>], inserted: &[Option<i64>], shown: &[Option<i64>]| {
            let right = Changes { deleted: vec![values(deleted)], inserted: vec![values(inserted)] };
            result.apply(&[driver.process(vec![Changes::inserts(vec![values(left)]), right])], "NOT IN");
            assert_eq!(result, Copies::of(to_rows(&[values(shown)])));
        };
    expect(&[Some(1), Some(2), None], &[], &[], &[Some(1), Some(2), None]);
    expect(&[], &[], &[Some(1)], &[Some(2)]);
    expect(&[Some(3)], &[], &[None], &[]);
    expect(&[], &[None], &[Some(3)], &[Some(2)]);
    expect(&[], &[Some(1), Some(3)], &[None], &[]);
    expect(&[], &[None], &[], &[Some(1), Some(2), Some(3), None]);
}

#[test]
fn not_in_goes_on_from_format_1() {
    let batches = [values(&[Some(1), Some(2), Some(3), None]), values(&[Some(1)]), values(&[Some(2), Some(3)])];
    let mut saved = StateWriter::default();
    for number in [1, 1, ENDED, 4, 1, 2] {
        saved.number(number);
    }
    saved.batch(&to_batch(&schema(&[]), [Vec::new()]));
    batches.iter().for_each(|batch| saved.batch(batch));

    let new_operator = || not_in(false);
    let mut driver = Driver::new(&new_operator, 0);
    driver.migrate(saved);
    let mut insert = |left, right| driver.process([left, right].map(|it| Changes::inserts(vec![values(it)])).into());
    let changes = insert(&[Some(1)], &[Some(2)]);
    assert_eq!(to_rows(&changes.deleted), to_rows(&[values(&[Some(2)])]));
    assert_eq!(changes.row_count(), 1);
    assert_eq!(to_rows(&insert(&[], &[None]).deleted), to_rows(&[values(&[Some(3)])]));
    assert!(insert(&[Some(4)], &[]).is_empty());
}
