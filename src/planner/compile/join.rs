//! Joins: of a stream with a table, of two streams, and of updating results.
//!
//! A join's sides are numbered: 0 is the left and 1 the right, so `1 - side` is the other one.

use datafusion::arrow::datatypes::{DataType, Schema, TimeUnit};
use datafusion::common::{DFSchema, JoinType, NullEquality};
use datafusion::logical_expr::{Expr, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder};
use weir_core::window::Edge;

use super::join_band::{BandSide, band, comparisons};
use super::time_attribute::{Shift, TimeAttribute};
use super::{Compiler, Fragment, loading_node, nodes_of, table_node};
use crate::Result;
use crate::operators::{
    Frontier, JoinCondition, JoinSide, JoinSpec, NotInSide, Step, Steps, TimeColumn, UnmatchedRows,
};
use crate::planner::explain::expression_list;
use crate::planner::expression::{all_columns, column_index, nullable, physical};
use crate::planner::operator_spec::OperatorSpec;
use crate::planner::plan::{Cleanup, LookupJoinSpec, NodeKind, PlanNode};
use crate::planner::prepare::reads_a_stream;
use crate::sql::conjuncts;

const LEFT: usize = 0;
const RIGHT: usize = 1;

/// When the rows of one side can be dropped: no row of the other side matches one whose `time` is below `frontier`.
struct Expiry {
    time: Expr,
    frontier: Frontier,
}

impl Compiler<'_> {
    pub(super) fn join(&mut self, plan: &LogicalPlan, join: &Join) -> Result<Fragment> {
        let table_side = table_side(join)?;
        let inputs = match table_side {
            Some(table_side) if !preserves_side(join, table_side) || self.keeps_preserved_tables() => {
                let stream = self.compile(input_of(join, 1 - table_side))?;
                if !self.must_keep_table(join, table_side, &stream) {
                    return self.lookup_join(join, 1 - table_side, stream);
                }
                let table = reloaded_table(input_of(join, table_side))?;
                if table_side == LEFT { [table, stream] } else { [stream, table] }
            }
            _ => [self.compile(&join.left)?, self.compile(&join.right)?],
        };
        let has_updating_input = inputs.iter().any(|input| input.is_updating);
        if let ([(left_value, right_value)], None) = (&join.on[..], &join.filter)
            && join.null_aware
            && (has_updating_input || !self.gives_final_rows(false))
        {
            return self.not_in(plan, join, inputs, [left_value, right_value]);
        }
        if join.null_aware || (self.has_volatile_condition(join) && has_updating_input) {
            return self.rerun(plan, inputs.into(), Vec::new(), describe(join));
        }
        let mut fragment = self.symmetric_join(join, inputs, table_side)?;
        fragment.node = fragment.node.defined_by(plan);
        Ok(fragment)
    }

    /// `NOT IN` with an updating result. `values` are what it compares of each side.
    fn not_in(&self, plan: &LogicalPlan, join: &Join, inputs: [Fragment; 2], values: [&Expr; 2]) -> Result<Fragment> {
        let side = |side: usize| -> Result<NotInSide> {
            let schema = input_of(join, side).schema();
            Ok(NotInSide {
                input: nullable(schema.as_arrow()),
                value: physical(values[side], schema, self.props)?,
                is_updating: inputs[side].is_updating,
            })
        };
        let spec = OperatorSpec::NotIn([side(LEFT)?, side(RIGHT)?]);
        let node = PlanNode::operator(spec, describe(join), nodes_of(inputs.into()))
            .keeping("the rows of its left side, and the values of its right", Cleanup::Never)
            .defined_by(plan);
        Ok(Fragment::updating(node, TimeAttribute::none_in(plan.schema())))
    }

    /// Whether a table whose own rows a join gives is kept in the state, so that the next run can see its edits.
    fn keeps_preserved_tables(&self) -> bool {
        self.options.has_checkpoint && self.options.rules.keeps_preserved_tables()
    }

    fn has_volatile_condition(&self, join: &Join) -> bool {
        join.filter.as_ref().is_some_and(Expr::is_volatile) && self.options.rules.remembers_volatile_values()
    }

    /// Whether the table on `table_side` must be kept in the state, where a lookup would keep nothing.
    ///
    /// A row must be retracted as it was inserted. But a table may have changed by the next run, and a condition that
    /// reads the clock may by then refuse a pair that it once let through.
    fn must_keep_table(&self, join: &Join, table_side: usize, stream: &Fragment) -> bool {
        if preserves_side(join, table_side) {
            return true;
        }
        let may_be_edited =
            self.options.has_checkpoint && (!join.null_aware || self.options.rules.keeps_not_in_tables());
        stream.is_updating && (may_be_edited || self.has_volatile_condition(join))
    }

    /// A join that keeps the rows of both sides, and matches each new row against those of the other.
    fn symmetric_join(&mut self, join: &Join, inputs: [Fragment; 2], table_side: Option<usize>) -> Result<Fragment> {
        let expiries = [LEFT, RIGHT].map(|side| expiry(join, side, &inputs[1 - side].times));
        let unmatched = unmatched_rows(join.join_type);
        let gives_unmatched =
            |side: &usize| matches!(unmatched[*side], UnmatchedRows::Outer | UnmatchedRows::Anti | UnmatchedRows::Mark);
        let unmatched_sides: Vec<usize> = [LEFT, RIGHT].into_iter().filter(gives_unmatched).collect();
        // An edited table brings an updating result up to date. Rows that were final stay as they were given.
        let has_updating_stream = (LEFT..=RIGHT).any(|side| inputs[side].is_updating && table_side != Some(side));
        let unmatched_rows_expire = unmatched_sides.iter().all(|&side| expiries[side].is_some());
        let defers_unmatched = !has_updating_stream && self.gives_final_rows(unmatched_rows_expire);
        let is_updating = has_updating_stream || (!defers_unmatched && !unmatched_sides.is_empty());
        self.holds_rows_back |= defers_unmatched && !unmatched_sides.is_empty();

        let times = [LEFT, RIGHT].map(|side| match &expiries[side] {
            Some(expiry) => times_until_expiry(&inputs[side].times, input_of(join, side).schema(), expiry),
            None => TimeAttribute::none_in(input_of(join, side).schema()),
        });
        let [left, right] = inputs;
        let (left, left_side) = self.keyed_side(join, LEFT, left, expiries[LEFT].as_ref())?;
        let (right, right_side) = self.keyed_side(join, RIGHT, right, expiries[RIGHT].as_ref())?;
        let mut sides = [left_side, right_side];
        let band_sides = [LEFT, RIGHT].map(|side| BandSide {
            schema: input_of(join, side).schema(),
            expiry: expiries[side].as_ref().zip(sides[side].expiry.as_ref()).map(|(it, at)| (&it.time, at.column)),
        });
        for side in [LEFT, RIGHT] {
            sides[side].band = join.filter.as_ref().and_then(|it| band(it, band_sides[side], band_sides[1 - side]));
        }
        let spec = self.join_spec(join, sides)?;
        let times = output_times(&spec, times);

        let (keeps, cleanup) = match &expiries {
            [Some(_), Some(_)] => ("the rows of both sides", Cleanup::JoinExpiry),
            [None, None] => ("the rows of both sides, as its condition sets no bound on time", Cleanup::Never),
            [Some(_), None] => {
                ("the rows of its right side, as its condition bounds time one way only", Cleanup::Never)
            }
            [None, Some(_)] => ("the rows of its left side, as its condition bounds time one way only", Cleanup::Never),
        };
        let spec = OperatorSpec::Join { spec, defers_unmatched, is_updating };
        let node = PlanNode::operator(spec, describe(join), vec![left.node, right.node]).keeping(keeps, cleanup);
        Ok(Fragment::new(node, is_updating, times))
    }

    /// Adds to the `input` on one `side` a column for each key, and then one for the time at which a row expires.
    fn keyed_side(
        &mut self,
        join: &Join,
        side: usize,
        input: Fragment,
        expiry: Option<&Expiry>,
    ) -> Result<(Fragment, JoinSide)> {
        let schema = input_of(join, side).schema();
        let width = schema.fields().len();
        let mut added = keys(join, side);
        let mut expiry_column = None;
        if let Some(Expiry { time, frontier }) = expiry {
            self.rely_on(frontier);
            expiry_column = Some(TimeColumn { column: width + added.len(), frontier: frontier.clone() });
            added.push(time.clone());
        }
        let (keyed, schema) = self.append_columns(input, &added, schema)?;
        let side = JoinSide {
            input: schema,
            width,
            unmatched: unmatched_rows(join.join_type)[side],
            expiry: expiry_column,
            band: None,
            is_updating: keyed.is_updating,
        };
        Ok((keyed, side))
    }

    fn lookup_join(&mut self, join: &Join, stream_side: usize, stream: Fragment) -> Result<Fragment> {
        let table = input_of(join, 1 - stream_side);
        let mut times = [stream.times.clone(), TimeAttribute::none_in(table.schema())];
        let (stream, keyed_stream) = self.keyed_side(join, stream_side, stream, None)?;

        let mut columns = all_columns(table.schema());
        for (index, key) in keys(join, 1 - stream_side).into_iter().enumerate() {
            columns.push(key.unalias().alias(format!("key {index}")));
        }
        let query = LogicalPlanBuilder::from(table.clone()).project(columns)?.build()?;
        let keyed_table = JoinSide {
            input: nullable(query.schema().as_arrow()),
            width: table.schema().fields().len(),
            unmatched: UnmatchedRows::Nothing,
            expiry: None,
            band: None,
            is_updating: false,
        };

        let mut sides = [keyed_stream, keyed_table];
        if stream_side == RIGHT {
            sides.reverse();
            times.reverse();
        }
        let spec = self.join_spec(join, sides)?;
        let times = output_times(&spec, times);
        let lookup = LookupJoinSpec { join_type: join.join_type, spec, stream_side, is_null_aware: join.null_aware };
        let node = PlanNode::new(NodeKind::LookupJoin(Box::new(lookup)), vec![stream.node, table_node(&query)?]);
        Ok(Fragment::new(node.described(describe(join)), stream.is_updating, times))
    }

    fn join_spec(&self, join: &Join, sides: [JoinSide; 2]) -> Result<JoinSpec> {
        let fields = join.left.schema().iter().chain(join.right.schema().iter());
        let fields = fields.map(|(table, field)| (table.cloned(), field.clone())).collect();
        let pair = DFSchema::new_with_metadata(fields, Default::default())?;
        Ok(JoinSpec {
            sides,
            key_count: join.on.len(),
            nulls_match: join.null_equality == NullEquality::NullEqualsNull,
            condition: join.filter.as_ref().map(|filter| self.join_condition(filter, &pair)).transpose()?,
            pair: nullable(&Schema::new(pair.fields().clone())),
            output: nullable(join.schema.as_arrow()),
        })
    }

    /// Compiles `filter` over just the columns of a `pair` that it reads.
    fn join_condition(&self, filter: &Expr, pair: &DFSchema) -> Result<JoinCondition> {
        let columns = filter.column_refs().into_iter().map(|column| pair.index_of_column(column));
        let mut columns = columns.collect::<Result<Vec<_>, _>>()?;
        columns.sort_unstable();
        columns.dedup();
        let fields = columns.iter().map(|&column| pair.qualified_field(column));
        let fields = fields.map(|(table, field)| (table.cloned(), field.clone())).collect();
        let schema = DFSchema::new_with_metadata(fields, Default::default())?;
        let filter = Steps(vec![Step::Filter(physical(filter, &schema, self.props)?)]);
        Ok(JoinCondition { columns, schema: nullable(schema.as_arrow()), filter })
    }
}

fn input_of(join: &Join, side: usize) -> &LogicalPlan {
    if side == LEFT { &join.left } else { &join.right }
}

fn keys(join: &Join, side: usize) -> Vec<Expr> {
    join.on.iter().map(|(left, right)| if side == LEFT { left.clone() } else { right.clone() }).collect()
}

/// The side that reads no stream, if there is one.
fn table_side(join: &Join) -> Result<Option<usize>> {
    for side in [LEFT, RIGHT] {
        if !reads_a_stream(input_of(join, side))? {
            return Ok(Some(side));
        }
    }
    Ok(None)
}

/// What a row of each side gives by itself.
fn unmatched_rows(join_type: JoinType) -> [UnmatchedRows; 2] {
    use UnmatchedRows::{Anti, Mark, Nothing, Outer, Semi};
    match join_type {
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

/// Whether `join` gives rows of this `side` by themselves, and not only in pairs. A lookup cannot do that for a table.
pub fn preserves_side(join: &Join, side: usize) -> bool {
    unmatched_rows(join.join_type)[side] != UnmatchedRows::Nothing
}

fn describe(join: &Join) -> String {
    let kind = match join.join_type {
        JoinType::Inner => "join",
        JoinType::Left => "left join",
        JoinType::Right => "right join",
        JoinType::Full => "full join",
        JoinType::LeftSemi | JoinType::RightSemi => "keep rows with a match",
        JoinType::LeftAnti | JoinType::RightAnti => "keep rows with no match",
        JoinType::LeftMark | JoinType::RightMark => "mark rows with a match",
    };
    let equalities = join.on.iter().map(|(left, right)| left.clone().eq(right.clone()));
    match equalities.chain(join.filter.clone()).reduce(Expr::and) {
        Some(condition) => format!("{kind} on {}", expression_list([&condition])),
        None => kind.to_owned(),
    }
}

fn reloaded_table(query: &LogicalPlan) -> Result<Fragment> {
    let spec = OperatorSpec::ReloadedTable { query: query.clone() };
    let node = loading_node(NodeKind::Operator(Box::new(spec)), query)?;
    Ok(Fragment::updating(node, TimeAttribute::none_in(query.schema())))
}

/// Each pair of expressions of which the condition says that the first is at most the second.
fn ordered_pairs(join: &Join) -> Vec<(&Expr, &Expr)> {
    let mut pairs: Vec<_> = join.on.iter().flat_map(|(left, right)| [(left, right), (right, left)]).collect();
    for condition in join.filter.iter().flat_map(conjuncts) {
        pairs.extend(comparisons(condition).into_iter().map(|comparison| (comparison.lesser, comparison.greater)));
    }
    pairs
}

/// When the rows of one `side` expire, given the time attributes of the other.
fn expiry(join: &Join, side: usize, other_times: &[TimeAttribute]) -> Option<Expiry> {
    let own = input_of(join, side).schema();
    let other = input_of(join, 1 - side).schema();
    let is_of = |expr: &Expr, schema: &DFSchema| {
        expr.any_column_refs() && expr.column_refs().iter().all(|column| schema.has_column(column))
    };
    let is_time = |expr: &Expr| matches!(expr.get_type(own), Ok(DataType::Timestamp(TimeUnit::Microsecond, _)));
    for (earlier, later) in ordered_pairs(join) {
        if is_of(later, own)
            && is_time(later)
            && is_of(earlier, other)
            && let TimeAttribute::Bounded(frontier) = TimeAttribute::of(earlier, other, other_times)
        {
            return Some(Expiry { time: later.clone(), frontier });
        }
    }
    None
}

/// The time attributes of a side's columns in the result, given that its rows may be matched until their `expiry`.
fn times_until_expiry(times: &[TimeAttribute], schema: &DFSchema, expiry: &Expiry) -> Vec<TimeAttribute> {
    let mut result = vec![TimeAttribute::None; times.len()];
    let shift = Shift::of(&expiry.time, schema).unwrap_or(Shift { time: &expiry.time, micros: 0, slack: 0 });
    let Some(column) = column_index(shift.time, schema) else { return result };
    let Some(new_rows) = times[column].frontier() else { return result };
    let kept_rows = Frontier::Shifted(Box::new(expiry.frontier.clone()), -shift.micros - shift.slack);
    let slower_shifted_by = |micros: i64| {
        let both = [new_rows, &kept_rows].map(|frontier| Frontier::Shifted(Box::new(frontier.clone()), micros));
        TimeAttribute::Bounded(Frontier::Least(both.into()))
    };
    result[column] = slower_shifted_by(0);

    // The other edge of the same window is no further off than the window is long.
    let Frontier::Window(_, window, edge) = new_rows else { return result };
    let Some(size) = window.fixed_size() else { return result };
    for (index, time) in times.iter().enumerate() {
        if let Some(Frontier::Window(_, other_window, other_edge)) = time.frontier()
            && other_window == window
            && other_edge != edge
            && schema.qualified_field(index).0 == schema.qualified_field(column).0
        {
            result[index] = slower_shifted_by(if *edge == Edge::Start { size } else { -size });
        }
    }
    result
}

/// The time attributes of a join's result, given those of each side.
fn output_times(spec: &JoinSpec, mut times: [Vec<TimeAttribute>; 2]) -> Vec<TimeAttribute> {
    for side in [LEFT, RIGHT] {
        if spec.sides[1 - side].unmatched == UnmatchedRows::Outer {
            times[side] = times[side].iter().map(TimeAttribute::or_null).collect();
        }
    }
    let [left, right] = times;
    let mut output = if spec.emits_pairs() {
        [left, right].concat()
    } else if spec.sides[LEFT].unmatched != UnmatchedRows::Nothing {
        left
    } else {
        right
    };
    output.resize(spec.output.fields().len(), TimeAttribute::None);
    output
}
