//! `ORDER BY`, `LIMIT`, and a filter on a rank.

use std::ops::RangeInclusive;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{
    BinaryExpr, Expr, FetchType, Filter, Limit, LogicalPlan, Operator, Projection, SkipType, Sort, SortExpr,
};

use super::time_attribute::{TimeAttribute, window_column};
use super::{Compiler, Fragment};
use crate::operators::{Frontier, Ranking, TimeColumn, TopNSpec};
use crate::planner::explain::expression_list;
use crate::planner::expression::{bare_column_index, column_index, nullable};
use crate::planner::operator_spec::OperatorSpec;
use crate::planner::plan::{Cleanup, PlanNode};
use crate::sql::{Emit, conjuncts};
use crate::{Error, Result};

/// A request for the first rows of each partition.
struct TopN<'a> {
    /// The sort or the window function. Its columns are those of `input`, and then any rank.
    node: &'a LogicalPlan,
    input: &'a LogicalPlan,
    partition: &'a [Expr],
    order: &'a [SortExpr],
    /// `None` where the rank is not a column of the result.
    ranking: Option<Ranking>,
    ranks: RangeInclusive<u64>,
}

impl<'a> TopN<'a> {
    fn of_sort(node: &'a LogicalPlan, sort: &'a Sort, ranks: RangeInclusive<u64>) -> Self {
        Self { node, input: &sort.input, partition: &[], order: &sort.expr, ranking: None, ranks }
    }

    fn describe(&self) -> String {
        let mut text = format!("first {}", self.ranks.end());
        if !self.partition.is_empty() {
            text += &format!(" for each {}", expression_list(self.partition));
        }
        let sort_key = |by: &SortExpr| expression_list([&by.expr]) + if by.asc { "" } else { " desc" };
        format!("{text}, by {}", self.order.iter().map(sort_key).collect::<Vec<_>>().join(", "))
    }

    /// What it keeps of append-only rows.
    fn kept_rows(&self) -> String {
        let count = *self.ranks.end();
        let rows = if count == 1 { "row" } else { "rows" };
        if self.partition.is_empty() { format!("{count} {rows}") } else { format!("{count} {rows} for each key") }
    }

    /// The order in which to show the result: by partition and then by rank, as far as those are plain columns.
    fn display_order(&self) -> Vec<(usize, SortOptions)> {
        let keys = self.partition.iter().map(|key| (key, SortOptions::default()));
        let keys = keys.chain(self.order.iter().map(|by| (&by.expr, sort_options(by))));
        keys.map_while(|(expr, options)| Some((column_index(expr, self.input.schema())?, options))).collect()
    }
}

pub fn sort_options(by: &SortExpr) -> SortOptions {
    SortOptions { descending: !by.asc, nulls_first: by.nulls_first }
}

/// `order` as columns, given that its keys have been evaluated into those from `first_column` on.
pub fn sort_columns(order: &[SortExpr], first_column: usize) -> Vec<(usize, SortOptions)> {
    order.iter().enumerate().map(|(index, by)| (first_column + index, sort_options(by))).collect()
}

/// Those of `keys` that are bare columns of `schema`, given that they have been evaluated into the columns after it.
fn copied_columns(keys: &[Expr], schema: &DFSchema) -> Vec<(usize, usize)> {
    (schema.fields().len()..)
        .zip(keys)
        .filter_map(|(copy, key)| Some((copy, bare_column_index(key, schema)?)))
        .collect()
}

/// The projection that `plan` is, if it is one, and what lies under that.
fn under_projection(plan: &LogicalPlan) -> (Option<&Projection>, &LogicalPlan) {
    match plan {
        LogicalPlan::Projection(projection) => (Some(projection), &projection.input),
        below => (None, below),
    }
}

fn without_casts(expr: &Expr) -> &Expr {
    match expr {
        Expr::Cast(cast) => without_casts(&cast.expr),
        Expr::Alias(alias) => without_casts(&alias.expr),
        _ => expr,
    }
}

/// The highest rank that `condition` lets through, if it compares a rank with a constant.
fn highest_rank(condition: &Expr, is_rank: &dyn Fn(&Expr) -> bool) -> Option<u64> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
    let (operator, constant) = if is_rank(left) {
        (*op, right.as_literal()?)
    } else if is_rank(right) {
        (op.swap()?, left.as_literal()?)
    } else {
        return None;
    };
    let ScalarValue::UInt64(Some(limit)) = constant.cast_to(&DataType::UInt64).ok()? else { return None };
    match operator {
        Operator::Lt if constant.data_type().is_integer() => Some(limit.saturating_sub(1)),
        Operator::Eq | Operator::LtEq | Operator::Lt => Some(limit),
        _ => None,
    }
}

impl Compiler<'_> {
    /// The input of `filter` as a top-N, if the filter keeps only the first ranks of a window function.
    pub(super) fn top_n_by_rank(&mut self, filter: &Filter) -> Result<Option<Fragment>> {
        let (projection, node) = under_projection(&filter.input);
        let LogicalPlan::Window(window) = node else { return Ok(None) };
        let [call] = &window.window_expr[..] else { return Ok(None) };
        let Expr::WindowFunction(call) = call.clone().unalias() else { return Ok(None) };
        let Some(ranking) = Ranking::named(call.fun.name()) else { return Ok(None) };

        let rank_column = window.schema.fields().len() - 1;
        let is_rank = |expr: &Expr| {
            let Some(column) = column_index(without_casts(expr), filter.input.schema()) else { return false };
            match projection {
                Some(projection) => {
                    column_index(without_casts(&projection.expr[column]), &window.schema) == Some(rank_column)
                }
                None => column == rank_column,
            }
        };
        let limits = conjuncts(&filter.predicate).into_iter().filter_map(|condition| highest_rank(condition, &is_rank));
        let Some(highest) = limits.min() else { return Ok(None) };

        let ranked = self.top_n(TopN {
            node,
            input: &window.input,
            partition: &call.params.partition_by,
            order: &call.params.order_by,
            ranking: Some(ranking),
            ranks: 1..=highest,
        })?;
        self.with_projection(ranked, projection).map(Some)
    }

    fn with_projection(&mut self, input: Fragment, projection: Option<&Projection>) -> Result<Fragment> {
        match projection {
            Some(it) => self.project(input, &it.expr, it.input.schema(), it.schema.as_arrow()),
            None => Ok(input),
        }
    }

    /// The operator's input has the rows' own columns, the partition keys, and then the sort keys.
    fn top_n(&mut self, wanted: TopN) -> Result<Fragment> {
        let schema = wanted.input.schema();
        let width = schema.fields().len();
        let partition = width..width + wanted.partition.len();
        let order = sort_columns(wanted.order, partition.end);
        let keys: Vec<Expr> = wanted.partition.iter().chain(wanted.order.iter().map(|by| &by.expr)).cloned().collect();
        let input = self.compile(wanted.input)?;
        let (input, keyed_schema) = self.append_columns(input, &keys, schema)?;

        let window = window_column(&input.times, partition.clone());
        let is_by_window = window.is_some();
        let closing = window.or_else(|| self.ascending_time(&input, &order));
        let is_final = !input.is_updating && self.gives_final_rows(closing.is_some());
        let closing = if is_final || is_by_window { closing } else { None };
        if let Some(closing) = &closing {
            self.rely_on(&closing.frontier);
        }
        self.holds_rows_back |= is_final;
        let mut times = TimeAttribute::none_in(wanted.node.schema());
        if is_by_window {
            for column in wanted.partition.iter().filter_map(|key| column_index(key, schema)) {
                times[column] = input.times[column].after_whole_windows();
            }
        }

        let keeps = if input.is_updating { "the rows of its input".to_owned() } else { wanted.kept_rows() };
        let cleanup = if is_by_window {
            Cleanup::WindowClose
        } else if partition.is_empty() && !input.is_updating {
            Cleanup::FixedSize
        } else {
            Cleanup::Never
        };
        let spec = OperatorSpec::TopN(TopNSpec {
            input: keyed_schema,
            copied_columns: copied_columns(&keys, schema),
            output: nullable(wanted.node.schema().as_arrow()),
            shows_rank: wanted.ranking.is_some(),
            partition: partition.collect(),
            order,
            ranking: wanted.ranking.unwrap_or(Ranking::RowNumber),
            ranks: wanted.ranks.clone(),
            is_input_updating: input.is_updating,
            is_final,
            closing,
        });
        let node = PlanNode::operator(spec, wanted.describe(), vec![input.node])
            .keeping(keeps, cleanup)
            .defined_by(wanted.node);
        Ok(Fragment { node, is_updating: !is_final, times, order: wanted.display_order() })
    }

    /// The first column of `order`, if the first rows in that order are final once time has passed them.
    ///
    /// For event time that means waiting, so it must be asked for with `EMIT FINAL`.
    fn ascending_time(&self, input: &Fragment, order: &[(usize, SortOptions)]) -> Option<TimeColumn> {
        let &(column, options) = order.first()?;
        let frontier = input.times[column].sorted_frontier(options, self.options.rules)?;
        let may_wait = matches!(frontier, Frontier::Arrival) || self.options.emit == Some(Emit::Final);
        (may_wait && !input.is_updating).then(|| TimeColumn { column, frontier: frontier.clone() })
    }

    pub(super) fn sort(&mut self, plan: &LogicalPlan, sort: &Sort) -> Result<Fragment> {
        if let Some(fetch) = sort.fetch {
            return self.top_n(TopN::of_sort(plan, sort, 1..=fetch as u64));
        }
        let input = self.compile(&sort.input)?;
        let schema = sort.input.schema();
        let order: Vec<_> =
            sort.expr.iter().map_while(|by| Some((column_index(&by.expr, schema)?, sort_options(by)))).collect();
        if input.is_updating {
            // Changes have no order. A live table shows their rows in this one.
            return Ok(Fragment { node: input.node.defined_by(plan), order, ..input });
        }
        let time = order.first().and_then(|&(column, options)| {
            let frontier = input.times[column].sorted_frontier(options, self.options.rules)?;
            Some(TimeColumn { column, frontier: frontier.clone() })
        });
        if time.is_none() && !self.options.input_ends {
            return Err(Error::new("ORDER BY would never print: a stream with no end has no first row")
                .with_help("add a LIMIT, order by window_start or the WATERMARK column first (with NULLS LAST after an outer join), or run with --drain")
                .at_word("order"));
        }
        // If the input ends, waiting for that makes no row late.
        let closing = time.filter(|time| !self.options.input_ends || time.frontier.window_step().is_some());
        let description = format!("sort by {}", expression_list(sort.expr.iter().map(|by| &by.expr)));
        self.buffer_until_watermark(plan, input, closing, description)
    }

    pub(super) fn limit(&mut self, plan: &LogicalPlan, limit: &Limit) -> Result<Fragment> {
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) = (limit.get_skip_type()?, limit.get_fetch_type()?)
        else {
            return Err(Error::new("LIMIT and OFFSET need constant numbers").at_word("limit"));
        };
        let (projection, below) = under_projection(&limit.input);
        if let LogicalPlan::Sort(sort) = below {
            let last_rank = fetch.map_or(u64::MAX, |fetch| (skip + fetch) as u64);
            let mut first_rows = self.top_n(TopN::of_sort(below, sort, skip as u64 + 1..=last_rank))?;
            first_rows.node = first_rows.node.defined_by(plan);
            return self.with_projection(first_rows, projection);
        }
        let input = self.compile(&limit.input)?;
        let description = plan.display().to_string().to_lowercase();
        if input.is_updating {
            return self.rerun(plan, vec![input], Vec::new(), description);
        }
        let spec = OperatorSpec::Limit { skip, fetch: fetch.unwrap_or(usize::MAX) };
        let node = PlanNode::operator(spec, description, vec![input.node]).defined_by(plan);
        Ok(Fragment::append_only(node, input.times))
    }
}
