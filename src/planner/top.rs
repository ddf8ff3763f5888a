//! `ORDER BY`, `LIMIT`, and a filter on a rank.

use std::ops::RangeInclusive;

use datafusion::arrow::compute::SortOptions;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{
    BinaryExpr, Expr, FetchType, LogicalPlan, Operator, Projection, SkipType, Sort, SortExpr,
};

use super::columns::{Timing, closing_among, column_of};
use super::compile::{Compiler, Flow};
use super::expression::nullable;
use super::outline::{ExplainNode, listed};
use super::rerun::Partitioning;
use crate::operators::{Frontier, Limit, Ranking, TimeColumn, TopN, TopNSpec};
use crate::sql::{Emit, conjuncts};
use crate::{Error, Result};

/// The first rows of each partition.
struct Wanted<'a> {
    partition: &'a [Expr],
    order: &'a [SortExpr],
    /// `None` where the rank is not a column of the result.
    ranking: Option<Ranking>,
    ranks: RangeInclusive<u64>,
}

pub fn sort_options(by: &SortExpr) -> SortOptions {
    SortOptions { descending: !by.asc, nulls_first: by.nulls_first }
}

/// The projection that `plan` is, if it is one, and what lies under that.
fn under_projection(plan: &LogicalPlan) -> (Option<&Projection>, &LogicalPlan) {
    match plan {
        LogicalPlan::Projection(projection) => (Some(projection), &projection.input),
        below => (None, below),
    }
}

/// The highest value of `rank` that `condition` lets through.
fn highest_rank(condition: &Expr, is_rank: &dyn Fn(&Expr) -> bool) -> Option<u64> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
    let (op, limit) = if is_rank(left) { (*op, right) } else { (op.swap().filter(|_| is_rank(right))?, left) };
    let is_whole = limit.as_literal()?.data_type().is_integer();
    let ScalarValue::UInt64(Some(limit)) =
        limit.as_literal()?.cast_to(&datafusion::arrow::datatypes::DataType::UInt64).ok()?
    else {
        return None;
    };
    match op {
        Operator::Eq | Operator::LtEq => Some(limit),
        Operator::Lt => Some(limit.saturating_sub(is_whole.into())),
        _ => None,
    }
}

impl Compiler<'_> {
    /// The flow of `plan`, if it keeps only the first ranks of a window function.
    pub fn top_by_rank(&mut self, plan: &LogicalPlan) -> Result<Option<Flow>> {
        let LogicalPlan::Filter(filter) = plan else { return Ok(None) };
        let (between, below) = under_projection(&filter.input);
        let LogicalPlan::Window(window) = below else { return Ok(None) };
        let [call] = &window.window_expr[..] else { return Ok(None) };
        let Expr::WindowFunction(call) = call.clone().unalias() else { return Ok(None) };
        let last = window.schema.fields().len() - 1;
        fn bare(expr: &Expr) -> &Expr {
            match expr {
                Expr::Cast(cast) => bare(&cast.expr),
                Expr::Alias(alias) => bare(&alias.expr),
                _ => expr,
            }
        }
        let is_rank = |expr: &Expr| match (column_of(bare(expr), filter.input.schema()), between) {
            (Some(column), Some(projection)) => column_of(bare(&projection.expr[column]), &window.schema) == Some(last),
            (column, _) => column == Some(last) && between.is_none(),
        };
        let highest =
            conjuncts(&filter.predicate).into_iter().filter_map(|condition| highest_rank(condition, &is_rank)).min();
        let (Some(highest), ranking @ Some(_)) = (highest, Ranking::named(call.fun.name())) else { return Ok(None) };

        let wanted =
            Wanted { partition: &call.params.partition_by, order: &call.params.order_by, ranking, ranks: 1..=highest };
        let mut flow = self.top(&window.input, below, wanted)?;
        if let Some(projection) = between {
            flow = self.project(flow, &projection.expr, &window.schema, projection.schema.as_arrow())?;
        }
        self.filter(flow, &filter.predicate, filter.input.schema()).map(Some)
    }

    /// `output` has the columns of `input`, and then any rank.
    fn top(&mut self, input: &LogicalPlan, output: &LogicalPlan, wanted: Wanted) -> Result<Flow> {
        let (schema, width, keys) = (input.schema(), input.schema().fields().len(), wanted.partition.len());
        let added: Vec<Expr> =
            wanted.partition.iter().cloned().chain(wanted.order.iter().map(|by| by.expr.clone())).collect();
        let flow = self.flow(input)?;
        let (flow, appended) = self.append(flow, &added, schema)?;
        let order: Vec<_> =
            wanted.order.iter().enumerate().map(|(place, by)| (width + keys + place, sort_options(by))).collect();

        let by_window = closing_among(&flow.timings, width..width + keys);
        // The first rows in time are final once time has passed them. For event time that means waiting, so it must be asked for.
        let by_time = order.first().filter(|_| !flow.is_changing).and_then(|&(column, options)| {
            let bound = flow.timings[column]
                .ordered_bound(options, self.settings)
                .filter(|it| matches!(it, Frontier::Arrival) || self.settings.emit == Some(Emit::Final))?;
            Some(TimeColumn { column, bound: bound.clone() })
        });
        let is_final = self.is_final(flow.is_changing, by_window.is_some() || by_time.is_some());
        let closing = by_window.clone().or(by_time.filter(|_| is_final));
        closing.iter().for_each(|closing| self.rely_on(&closing.bound));
        let mut timings = vec![Timing::Unknown; output.schema().fields().len()];
        for column in wanted.partition.iter().filter_map(|key| column_of(key, schema)).filter(|_| by_window.is_some()) {
            timings[column] = flow.timings[column].if_windowed();
        }

        let count = wanted.ranks.end();
        let per = if keys > 0 { format!(" for each {}", listed(wanted.partition)) } else { String::new() };
        let what = format!(
            "first {count}{per}, by {}",
            wanted
                .order
                .iter()
                .map(|by| listed([&by.expr]) + if by.asc { "" } else { " desc" })
                .collect::<Vec<_>>()
                .join(", ")
        );
        let state = if flow.is_changing {
            "the rows of its input".to_owned()
        } else {
            format!("{count} row{}{}", if *count == 1 { "" } else { "s" }, if keys > 0 { " for each key" } else { "" })
        };
        let freed = by_window
            .map(|_| "freed as each window closes")
            .or((keys == 0 && !flow.is_changing).then_some("it does not grow"));
        let shown = wanted
            .partition
            .iter()
            .map(|key| (key, SortOptions::default()))
            .chain(wanted.order.iter().map(|by| (&by.expr, sort_options(by))));
        let shown = shown.map_while(|(expr, options)| Some((column_of(expr, schema)?, options))).collect();
        self.holds_rows_back |= is_final;
        self.note_stored_rows(&appended);
        self.note_setting(format!("the rows ranked {} to {count}", wanted.ranks.start()));
        let shape = TopNSpec {
            input: appended,
            output: nullable(output.schema().as_arrow()),
            shows_rank: wanted.ranking.is_some(),
            partition: (width..width + keys).collect(),
            order,
            ranking: wanted.ranking.unwrap_or(Ranking::RowNumber),
            ranks: wanted.ranks,
            input_changes: flow.is_changing,
            is_final,
            closing,
        };
        let flow = Flow::of(TopN::new(shape)?, vec![flow], !is_final, timings, |inputs| {
            ExplainNode::new(what, inputs).keeping(&state, freed)
        });
        Ok(Flow { order: shown, ..flow })
    }

    pub fn sort(&mut self, plan: &LogicalPlan, sort: &Sort) -> Result<Flow> {
        if let Some(fetch) = sort.fetch {
            return self.top(
                &sort.input,
                plan,
                Wanted { partition: &[], order: &sort.expr, ranking: None, ranks: 1..=fetch as u64 },
            );
        }
        let (input, schema) = (self.flow(&sort.input)?, sort.input.schema());
        let order: Vec<_> =
            sort.expr.iter().map_while(|by| Some((column_of(&by.expr, schema)?, sort_options(by)))).collect();
        if input.is_changing {
            // Changes have no order. A live table shows their rows in this one.
            return Ok(Flow { order, ..input });
        }
        let in_time = order
            .first()
            .filter(|(column, options)| input.timings[*column].ordered_bound(*options, self.settings).is_some());
        if in_time.is_none() && !self.settings.ends {
            return Err(Error::new("ORDER BY would never print: a stream with no end has no first row")
                .with_help("add a LIMIT, order by window_start or the WATERMARK column first (with NULLS LAST after an outer join), or run with --drain")
                .at_word("order"));
        }
        let closing =
            in_time.and_then(|&(column, _)| Some(TimeColumn { column, bound: input.timings[column].bound()?.clone() }));
        // With an end in sight, waiting for it costs no row its place.
        let closing = closing.filter(|closing| !self.settings.ends || closing.bound.window_step().is_some());
        self.defer(plan, input, closing, format!("sort by {}", listed(sort.expr.iter().map(|by| &by.expr))))
    }

    pub fn limit(&mut self, plan: &LogicalPlan, limit: &datafusion::logical_expr::Limit) -> Result<Flow> {
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) = (limit.get_skip_type()?, limit.get_fetch_type()?)
        else {
            return Err(Error::new("LIMIT and OFFSET need constant numbers").at_word("limit"));
        };
        if fetch == Some(super::windows::BARRIER) {
            return self.flow(&limit.input);
        }
        let ranks = skip as u64 + 1..=fetch.map_or(u64::MAX, |fetch| (skip + fetch) as u64);
        let (between, below) = under_projection(&limit.input);
        if let LogicalPlan::Sort(sort) = below {
            let flow =
                self.top(&sort.input, below, Wanted { partition: &[], order: &sort.expr, ranking: None, ranks })?;
            return match between {
                Some(projection) => self.project(flow, &projection.expr, below.schema(), projection.schema.as_arrow()),
                None => Ok(flow),
            };
        }
        let (input, what) = (self.flow(&limit.input)?, plan.display().to_string().to_lowercase());
        if input.is_changing {
            return self.rerun(plan, vec![input], Partitioning { columns: Vec::new(), what });
        }
        let timings = input.timings.clone();
        Ok(Flow::of(Limit { skip, fetch: fetch.unwrap_or(usize::MAX) }, vec![input], false, timings, |inputs| {
            ExplainNode::new(what, inputs)
        }))
    }
}
