//! Joins: of a stream with a table, of two streams, and of changing results.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema, TimeUnit};
use datafusion::common::{DFSchema, JoinType, NullEquality};
use datafusion::logical_expr::{self, BinaryExpr, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator};

use super::Node;
use super::columns::{Timing, column_of, shift_of};
use super::compile::{Compiler, Flow, reads_a_stream};
use super::expression::{nullable, physical};
use super::meaning::step_meaning;
use super::outline::{ExplainNode, listed};
use super::rerun::Partitioning;
use crate::Result;
use crate::operators::{Frontier, Join, JoinSpec, Lookup, Reloaded, Side, Step, Steps, TimeColumn, UnmatchedRows};
use crate::sql::conjuncts;

fn alone(kind: JoinType) -> [UnmatchedRows; 2] {
    use UnmatchedRows::*;
    match kind {
        JoinType::Inner => [Nothing, Nothing],
        JoinType::Left => [Outer, Nothing],
        JoinType::Right => [Nothing, Outer],
        JoinType::Full => [Outer, Outer],
        JoinType::LeftSemi => [Semi, Nothing],
        JoinType::RightSemi => [Nothing, Semi],
        JoinType::LeftAnti => [Anti, Nothing],
        JoinType::RightAnti => [Nothing, Anti],
        JoinType::LeftMark => [Mark, Nothing],
        JoinType::RightMark => [Nothing, Mark],
    }
}

fn keys(join: &logical_expr::Join, side: usize) -> Vec<Expr> {
    join.on.iter().map(|(left, right)| if side == 0 { left } else { right }.clone()).collect()
}

/// Each pair of expressions of which the condition says that the first is at most the second.
fn orderings(join: &logical_expr::Join) -> Vec<(&Expr, &Expr)> {
    let mut pairs: Vec<_> = join.on.iter().flat_map(|(left, right)| [(left, right), (right, left)]).collect();
    for condition in join.filter.iter().flat_map(conjuncts) {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { continue };
        pairs.extend(matches!(op, Operator::Lt | Operator::LtEq | Operator::Eq).then_some((&**left, &**right)));
        pairs.extend(matches!(op, Operator::Gt | Operator::GtEq | Operator::Eq).then_some((&**right, &**left)));
    }
    pairs
}

/// A time of a row of `own` that no row of `other` can match once a bound has passed it, and that bound.
fn expiry(join: &logical_expr::Join, own: &DFSchema, other: &DFSchema, timings: &[Timing]) -> Option<(Expr, Frontier)> {
    let is_of = |expr: &Expr, schema: &DFSchema| {
        expr.any_column_refs() && expr.column_refs().iter().all(|column| schema.has_column(column))
    };
    orderings(join).into_iter().find_map(|(earlier, later)| {
        let is_time =
            is_of(later, own) && matches!(later.get_type(own), Ok(DataType::Timestamp(TimeUnit::Microsecond, _)));
        (is_time && is_of(earlier, other))
            .then(|| Some((later.clone(), Timing::of(earlier, other, timings).bound()?.clone())))?
    })
}

fn has_operators(node: &Node) -> bool {
    match node {
        Node::Branch(_) | Node::Table(_) => false,
        Node::Union(inputs) => inputs.iter().any(has_operators),
        Node::Steps(_, input) | Node::Consolidate(input) => has_operators(input),
        Node::Operator { .. } => true,
    }
}

impl Compiler<'_> {
    pub fn join(&mut self, plan: &LogicalPlan, join: &logical_expr::Join) -> Result<Flow> {
        let (plans, alone) = ([&join.left, &join.right], alone(join.join_type));
        let condition = join
            .on
            .iter()
            .map(|(left, right)| left.clone().eq(right.clone()))
            .chain(join.filter.clone())
            .reduce(Expr::and);
        let kind = match join.join_type {
            JoinType::Inner => "join",
            JoinType::Left => "left join",
            JoinType::Right => "right join",
            JoinType::Full => "full join",
            JoinType::LeftSemi | JoinType::RightSemi => "keep rows with a match",
            JoinType::LeftAnti | JoinType::RightAnti => "keep rows with no match",
            JoinType::LeftMark | JoinType::RightMark => "mark rows with a match",
        };
        let what = condition.map_or(kind.to_owned(), |it| format!("{kind} on {}", listed([&it])));
        // A row must be retracted as it was given. So a pair that the condition once let through must be remembered, if
        // the condition reads the clock; and so must a table, which may have changed by the next run.
        let is_volatile = join.filter.as_ref().is_some_and(Expr::is_volatile) && !self.settings.as_first_release;
        let mut flows = [None, None];
        let mut tables = [false, false];
        for side in [1, 0] {
            tables[1 - side] = !reads_a_stream(plans[1 - side])?;
            if !tables[1 - side] {
                continue;
            }
            let can_look_up = alone[1 - side] == UnmatchedRows::Nothing;
            if !can_look_up && (!self.settings.is_durable || self.settings.as_first_release) {
                continue;
            }
            let input = self.flow(plans[side])?;
            let keeps_table = self.settings.is_durable && !(join.null_aware && self.settings.as_first_release);
            if can_look_up && !(input.is_changing && (keeps_table || is_volatile)) {
                // The rows that an operator gave before an edit do not come again, to be joined in the new way.
                if has_operators(&input.node) {
                    self.note_setting(format!("a {} join of a result with a table", join.join_type).to_lowercase());
                }
                return self.look_up(join, side, input, what);
            }
            flows[1 - side] = Some(self.reloaded(plans[1 - side])?);
            flows[side] = Some(input);
        }
        let mut input = |side: usize| flows[side].take().map_or_else(|| self.flow(plans[side]), Ok);
        let inputs = [input(0)?, input(1)?];
        if tables.contains(&true) {
            self.note_setting(step_meaning(plan)?);
        }
        if join.null_equality == NullEquality::NullEqualsNull || join.null_aware {
            self.note_setting(format!(
                "a {} that {} NULL keys",
                join.join_type,
                if join.null_aware { "minds" } else { "matches" }
            ));
        }
        let input_changes = inputs.iter().any(|input| input.is_changing);
        if join.null_aware || (is_volatile && input_changes) {
            return self.rerun(plan, inputs.into(), Partitioning { columns: Vec::new(), what });
        }
        let expiries =
            [0, 1].map(|side| expiry(join, plans[side].schema(), plans[1 - side].schema(), &inputs[1 - side].timings));
        // An edited table brings a changing result up to date. Rows that were final stay as they were given.
        let stream_changes = (0..2).any(|side| inputs[side].is_changing && !tables[side]);
        let has_unmatched =
            |side: &usize| matches!(alone[*side], UnmatchedRows::Outer | UnmatchedRows::Anti | UnmatchedRows::Mark);
        let waits = self.is_final(stream_changes, (0..2).filter(has_unmatched).all(|side| expiries[side].is_some()));
        let gives_unmatched = (0..2).any(|side| has_unmatched(&side));
        let is_changing = stream_changes || (!waits && gives_unmatched);
        self.holds_rows_back |= waits && gives_unmatched;

        let (mut timings, mut sides, mut flows) = ([Vec::new(), Vec::new()], Vec::new(), Vec::new());
        for (side, input) in inputs.into_iter().enumerate() {
            let (schema, width) = (plans[side].schema(), plans[side].schema().fields().len());
            timings[side] = held_timings(&input.timings, schema, expiries[side].as_ref());
            expiries[side].iter().for_each(|(_, bound)| self.rely_on(bound));
            let added: Vec<Expr> =
                keys(join, side).into_iter().chain(expiries[side].iter().map(|(time, _)| time.clone())).collect();
            let (flow, input) = self.append(input, &added, schema)?;
            let expiry = expiries[side]
                .as_ref()
                .map(|(_, bound)| TimeColumn { column: width + join.on.len(), bound: bound.clone() });
            self.note_stored_rows(&input);
            sides.push(Side { input, width, alone: alone[side], expiry });
            flows.push(flow);
        }
        let shape = self.shape(join, [sides.remove(0), sides.remove(0)])?;
        let (state, freed) = match expiries.each_ref().map(Option::is_some) {
            [true, true] => ("the rows of both sides", Some("freed once time has passed all that could match them")),
            [false, false] => ("the rows of both sides, as its condition sets no bound on time", None),
            [true, false] => ("the rows of its right side, as its condition bounds time one way only", None),
            [false, true] => ("the rows of its left side, as its condition bounds time one way only", None),
        };
        let timings = output_timings(&shape, timings);
        Ok(Flow::of(Join::new(shape, waits, is_changing)?, flows, is_changing, timings, |inputs| {
            ExplainNode::new(what, inputs).keeping(state, freed)
        }))
    }

    fn reloaded(&mut self, table: &LogicalPlan) -> Result<Flow> {
        let (loaded, outline) = self.load(table.clone())?;
        let timings = vec![Timing::Unknown; table.schema().fields().len()];
        let operator = Reloaded::new(loaded, &nullable(table.schema().as_arrow()))?;
        Ok(Flow::of(operator, Vec::new(), true, timings, |_| outline))
    }

    fn look_up(&mut self, join: &logical_expr::Join, side: usize, input: Flow, what: String) -> Result<Flow> {
        let (plans, alone) = ([&join.left, &join.right], alone(join.join_type));
        let (stream, table) = (plans[side].schema(), plans[1 - side].schema());
        let mut timings = [input.timings.clone(), vec![Timing::Unknown; table.fields().len()]];
        let (input, schema) = self.append(input, &keys(join, side), stream)?;
        let keys = keys(join, 1 - side)
            .into_iter()
            .enumerate()
            .map(|(place, key)| key.unalias().alias(format!("key {place}")));
        let keyed = LogicalPlanBuilder::from(plans[1 - side].clone())
            .project(table.columns().into_iter().map(Expr::Column).chain(keys))?
            .build()?;
        let mut sides = [
            Side { input: schema, width: stream.fields().len(), alone: alone[side], expiry: None },
            Side {
                input: nullable(keyed.schema().as_arrow()),
                width: table.fields().len(),
                alone: UnmatchedRows::Nothing,
                expiry: None,
            },
        ];
        sides.swap(0, side);
        timings.swap(0, side);
        let (shape, (loaded, outline)) = (self.shape(join, sides)?, self.load(keyed)?);
        let timings = output_timings(&shape, timings);
        let flow = self.then(input, &Step::Lookup(Arc::new(Lookup::new(shape, side, join.null_aware, loaded)?)));
        Ok(self.counted(Flow {
            timings,
            order: Vec::new(),
            outline: ExplainNode::new(what, vec![flow.outline, outline]),
            ..flow
        }))
    }

    fn shape(&self, join: &logical_expr::Join, sides: [Side; 2]) -> Result<JoinSpec> {
        let both = join
            .left
            .schema()
            .iter()
            .chain(join.right.schema().iter())
            .map(|(table, field)| (table.cloned(), field.clone()));
        let pair = DFSchema::new_with_metadata(both.collect(), Default::default())?;
        let condition =
            join.filter.iter().map(|filter| Ok(Step::Filter(physical(filter, &pair, self.settings.props)?)));
        Ok(JoinSpec {
            sides,
            key_count: join.on.len(),
            nulls_match: join.null_equality == NullEquality::NullEqualsNull,
            condition: Steps(condition.collect::<Result<_>>()?),
            pair: nullable(&Schema::new(pair.fields().clone())),
            output: nullable(join.schema.as_arrow()),
        })
    }
}

/// The timings of a side's columns, given that its rows are held until they expire.
fn held_timings(timings: &[Timing], schema: &DFSchema, expiry: Option<&(Expr, Frontier)>) -> Vec<Timing> {
    let mut held = vec![Timing::Unknown; timings.len()];
    let Some((time, other)) = expiry else { return held };
    let (time, by, slack) = shift_of(time, schema).unwrap_or((time, 0, 0));
    let Some(column) = column_of(time, schema) else { return held };
    let Some(own) = timings[column].bound() else { return held };
    let least = |shift: i64| {
        Frontier::Least(
            vec![own.clone(), Frontier::Shifted(Box::new(other.clone()), -by - slack)]
                .into_iter()
                .map(|it| Frontier::Shifted(Box::new(it), shift))
                .collect(),
        )
    };
    held[column] = Timing::Bounded(least(0));
    // The other edge of the same window is no further off than the window is long.
    if let Frontier::Window(_, window, edge) = own {
        for (place, timing) in timings.iter().enumerate() {
            if let Some(Frontier::Window(_, same, other_edge)) = timing.bound()
                && same == window
                && other_edge != edge
                && schema.qualified_field(place).0 == schema.qualified_field(column).0
                && let Some(size) = window.fixed_size()
            {
                held[place] = Timing::Bounded(least(if *edge == crate::operators::Edge::Start { size } else { -size }));
            }
        }
    }
    held
}

fn output_timings(shape: &JoinSpec, mut timings: [Vec<Timing>; 2]) -> Vec<Timing> {
    for (timings, other) in timings.iter_mut().zip(shape.sides.iter().rev()) {
        if other.alone == UnmatchedRows::Outer {
            *timings = timings.iter().map(Timing::or_null).collect();
        }
    }
    let [left, right] = timings;
    let mut timings = match shape.gives_pairs() {
        true => [left, right].concat(),
        false if shape.sides[0].alone != UnmatchedRows::Nothing => left,
        false => right,
    };
    timings.resize(shape.output.fields().len(), Timing::Unknown);
    timings
}
