//! `GROUP BY`, with its grouping sets, and the aggregate step.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, ScalarValue};
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{Aggregate, Expr, GroupingSet, LogicalPlan, Operator, lit};
use datafusion::sql::sqlparser::ast::{self, GroupByExpr, GroupByWithModifier};

use super::Binder;
use super::expression::{has_aggregate, refuse_aggregates, refuse_windows};
use super::names::Names;
use super::scope::columns_of;
use super::select::position;
use super::subquery::used_columns;
use crate::sql::workarounds::name_apart;
use crate::{Error, Result};

/// The most grouping sets of one `GROUP BY`, which is Spark's limit too, and the most keys among them.
const MAX_SETS: usize = 4096;
const MAX_KEYS_OF_SETS: usize = 31;

/// One item of `GROUP BY`. Its numbers are indices into the keys.
enum Item {
    Key(usize),
    Rollup(Vec<Vec<usize>>),
    Cube(Vec<Vec<usize>>),
    Sets(Vec<Vec<usize>>),
}

#[derive(Default)]
pub struct Grouping {
    /// Whether the query has a `GROUP BY`.
    pub is_written: bool,
    /// Each key once, in the order in which they first stand.
    pub keys: Vec<Expr>,
    items: Vec<Item>,
}

impl Grouping {
    fn has_sets(&self) -> bool {
        self.items.iter().any(|item| !matches!(item, Item::Key(_)))
    }

    /// `having`, and the condition that drops the grand total of no rows, which Spark does not give.
    pub fn without_total_of_nothing(&self, having: Option<Expr>) -> Option<Expr> {
        if self.items.is_empty() || self.items.iter().any(|item| matches!(item, Item::Key(_))) {
            return having;
        }
        let has_rows = count(lit(1)).gt(lit(0_i64));
        Some(match having {
            Some(having) => has_rows.and(having),
            None => has_rows,
        })
    }

    fn index_of(&self, expr: &Expr) -> Option<usize> {
        self.keys.iter().position(|key| is_equivalent(key, expr))
    }

    fn add_key(&mut self, key: Expr) -> Result<usize> {
        refuse_aggregates(&key, "GROUP BY")?;
        refuse_windows(&key, "GROUP BY")?;
        Ok(self.index_of(&key).unwrap_or_else(|| {
            self.keys.push(key);
            self.keys.len() - 1
        }))
    }

    /// The items as DataFusion takes them, with `keys` in place of the grouping's own.
    fn planned(&self, keys: &[Expr]) -> Result<Vec<Expr>> {
        if !self.has_sets() {
            return Ok(keys.to_vec());
        }
        let set_count = self.items.iter().fold(1_usize, |product, item| {
            product.saturating_mul(match item {
                Item::Key(_) => 1,
                Item::Rollup(parts) => parts.len() + 1,
                Item::Cube(parts) => 1 << parts.len().min(MAX_KEYS_OF_SETS),
                Item::Sets(sets) => sets.len(),
            })
        });
        if set_count > MAX_SETS || keys.len() > MAX_KEYS_OF_SETS {
            let cause =
                format!("GROUP BY can have at most {MAX_SETS} grouping sets, over at most {MAX_KEYS_OF_SETS} keys");
            return Err(Error::new(cause).at_word("group"));
        }
        let exprs = |indices: &Vec<usize>| {
            let mut seen = HashSet::new();
            indices.iter().filter(|&&index| seen.insert(index)).map(|&index| keys[index].clone()).collect::<Vec<_>>()
        };
        // DataFusion's own `ROLLUP` and `CUBE` take only single keys, and each of them once.
        let are_single = |parts: &[Vec<usize>]| {
            parts.iter().all(|part| part.len() == 1) && exprs(&parts.concat()).len() == parts.len()
        };
        let sets =
            |sets: Vec<Vec<usize>>| Expr::GroupingSet(GroupingSet::GroupingSets(sets.iter().map(exprs).collect()));
        let plan = |item: &Item| match item {
            Item::Key(index) => keys[*index].clone(),
            Item::Rollup(parts) if are_single(parts) => Expr::GroupingSet(GroupingSet::Rollup(exprs(&parts.concat()))),
            Item::Cube(parts) if are_single(parts) => Expr::GroupingSet(GroupingSet::Cube(exprs(&parts.concat()))),
            Item::Rollup(parts) => sets((0..=parts.len()).map(|length| parts[..length].concat()).collect()),
            Item::Cube(parts) => {
                let subset = |bits: usize| {
                    (0..parts.len()).filter(|at| (bits >> at) & 1 == 1).flat_map(|at| parts[at].clone()).collect()
                };
                sets((0..1_usize << parts.len()).map(subset).collect())
            }
            Item::Sets(listed) => sets(listed.clone()),
        };
        Ok(self.items.iter().map(plan).collect())
    }
}

impl Binder<'_> {
    pub(super) fn grouping(self, clause: GroupByExpr, names: Names) -> Result<Grouping> {
        let results = names.results.map_or(&[][..], |results| &results.0);
        let mut grouping = Grouping { is_written: true, ..Grouping::default() };
        let (written, mut modifiers) = match clause {
            GroupByExpr::Expressions(written, modifiers) if written.is_empty() && modifiers.is_empty() => {
                return Ok(Grouping::default());
            }
            GroupByExpr::Expressions(written, modifiers) => (written, modifiers),
            GroupByExpr::All(modifiers) if self.local_name(&["all".to_owned()], names)?.is_some() => {
                (vec![ast::Expr::Identifier("all".into())], modifiers)
            }
            GroupByExpr::All(modifiers) => {
                if !modifiers.is_empty() {
                    return Err(Error::new("GROUP BY ALL has no subtotals").with_help("name the keys").at_word("all"));
                }
                for result in results.iter().filter(|result| !has_aggregate(&result.expr)) {
                    grouping.add_key(result.expr.clone())?;
                }
                return Ok(grouping);
            }
        };
        // `()` adds no key. Alone, it asks for the total, even of no rows.
        for expr in written.into_iter().filter(|expr| !matches!(expr, ast::Expr::Tuple(none) if none.is_empty())) {
            let item = self.grouping_item(expr, &mut grouping, names)?;
            grouping.items.push(item);
        }
        let Some(modifier) = modifiers.pop() else { return Ok(grouping) };
        if grouping.has_sets() || !modifiers.is_empty() {
            return Err(Error::new(format!("{modifier} can follow only plain keys")).at_word("group"));
        }
        let singly = grouping
            .items
            .iter()
            .filter_map(|item| if let Item::Key(index) = item { Some(vec![*index]) } else { None });
        let item = match modifier {
            GroupByWithModifier::Rollup => Item::Rollup(singly.collect()),
            GroupByWithModifier::Cube => Item::Cube(singly.collect()),
            GroupByWithModifier::GroupingSets(sets) => self.grouping_item(sets, &mut grouping, names)?,
            GroupByWithModifier::Totals => return Err(Error::new("weir has no WITH TOTALS").at_word("totals")),
        };
        if let Item::Sets(sets) = &item
            && (0..grouping.keys.len()).any(|index| sets.iter().all(|set| !set.contains(&index)))
        {
            return Err(Error::new("a key of GROUP BY is in none of its GROUPING SETS")
                .with_help("leave it out")
                .at_word("sets"));
        }
        grouping.items = vec![item];
        Ok(grouping)
    }

    fn grouping_item(self, expr: ast::Expr, grouping: &mut Grouping, names: Names) -> Result<Item> {
        let results = names.results.map_or(&[][..], |results| &results.0);
        let mut key = |expr: ast::Expr| match position(&expr, results.len(), "GROUP BY")? {
            Some(index) => grouping.add_key(results[index].expr.clone()),
            None => grouping.add_key(self.expression(expr, names)?),
        };
        let mut lists = |lists: Vec<Vec<ast::Expr>>| -> Result<Vec<Vec<usize>>> {
            lists.into_iter().map(|list| list.into_iter().map(&mut key).collect()).collect()
        };
        Ok(match expr {
            ast::Expr::Rollup(parts) => Item::Rollup(lists(parts)?),
            ast::Expr::Cube(parts) => Item::Cube(lists(parts)?),
            ast::Expr::GroupingSets(sets) => Item::Sets(lists(sets)?),
            plain => Item::Key(key(plain)?),
        })
    }

    /// Groups `input`, and rewrites `exprs` to read the keys and aggregates. They may also read the columns
    /// `generated`, which are added later.
    pub(super) fn aggregate(
        self,
        input: LogicalPlan,
        grouping: Grouping,
        exprs: Vec<&mut Expr>,
        generated: &[Column],
    ) -> Result<LogicalPlan> {
        let calls = aggregates_in(&exprs)?;
        let mut keys = grouping.keys.clone();
        let input = self.join_subqueries(input, &mut keys)?;
        name_apart(&mut keys)?;
        let mut planned = calls.iter().map(|call| checked_call(call, &grouping, &keys)).collect::<Result<Vec<_>>>()?;
        let input = self.join_subqueries(input, &mut planned)?;
        name_apart(&mut planned)?;
        // DataFusion needs something to compute.
        if keys.is_empty() && planned.is_empty() {
            planned.push(count(lit(1)));
        }
        let group_exprs = if keys.is_empty() { Vec::new() } else { grouping.planned(&keys)? };
        let call_count = planned.len();
        let aggregate = Aggregate::try_new(Arc::new(input), group_exprs, planned)?;

        let key_order: Vec<_> = grouping_set_to_exprlist(&aggregate.group_expr)?.into_iter().cloned().collect();
        let plan = LogicalPlan::Aggregate(aggregate);
        let columns = columns_of(&plan);
        let key_column = |index: usize| Some(&columns[key_order.iter().position(|key| *key == keys[index])?]);
        let call_columns: HashMap<_, _> = calls.iter().zip(&columns[columns.len() - call_count..]).collect();
        let replace = |part: Expr| {
            let column = match &part {
                Expr::AggregateFunction(_) => call_columns.get(&part).copied(),
                Expr::Literal(..) if !grouping.has_sets() => None,
                _ => grouping.index_of(&part).and_then(key_column),
            };
            if let Some(column) = column {
                return Ok(Transformed::new(column.clone(), true, TreeNodeRecursion::Jump));
            }
            let is_at_hand = |column: &Column| {
                generated.contains(column) || grouping.keys.iter().any(|key| key.try_as_col() == Some(column))
            };
            let missing = part.try_as_col().into_iter().chain(used_columns(&part)).find(|column| !is_at_hand(column));
            match missing {
                Some(Column { name, .. }) => Err(not_grouped(name).into()),
                None => Ok(Transformed::no(part)),
            }
        };
        for expr in exprs {
            *expr = std::mem::take(expr).transform_down(replace)?.data;
        }
        Ok(plan)
    }
}

fn not_grouped(name: &str) -> Error {
    Error::new(format!("`{name}` is neither in GROUP BY nor in an aggregate"))
        .with_help(format!("group by it too, or write any_value({name})"))
        .at_word(name)
}

/// Each aggregate in `exprs`, once.
fn aggregates_in(exprs: &[&mut Expr]) -> Result<Vec<Expr>> {
    let mut seen = HashSet::new();
    let mut calls = Vec::new();
    for expr in exprs {
        expr.apply(|part| {
            if matches!(part, Expr::AggregateFunction(_)) && seen.insert(part) {
                calls.push(part.clone());
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    Ok(calls)
}

/// The aggregate `call` as it is to be planned. `keys` are the grouping's keys as those are planned.
fn checked_call(call: &Expr, grouping: &Grouping, keys: &[Expr]) -> Result<Expr> {
    refuse_windows(call, "an aggregate")?;
    // In SQL, such an aggregate belongs to the outer query.
    if call.contains_outer() && !call.any_column_refs() {
        return Err(Error::new("an aggregate in a subquery cannot be of the outer query's columns alone")
            .with_help("compute it in the outer query's FROM"));
    }
    let mut call = call.clone();
    if let Expr::AggregateFunction(function) = &mut call
        && function.func.name() == "grouping"
    {
        if !grouping.has_sets() || keys.is_empty() {
            return Err(Error::new("`grouping` and `grouping_id` need ROLLUP, CUBE or GROUPING SETS with keys"));
        }
        let key = |argument: &Expr| match grouping.index_of(argument) {
            Some(index) => Ok(keys[index].clone()),
            None => Err(Error::new("`grouping` and `grouping_id` take only keys of GROUP BY")),
        };
        function.params.args = match &function.params.args[..] {
            [Expr::Literal(ScalarValue::Null, _)] => keys.to_vec(),
            arguments => arguments.iter().map(key).collect::<Result<_>>()?,
        };
    }
    Ok(call)
}

/// Whether two expressions differ at most in the order of operands that commute, as `a + b` and `b + a` do.
fn is_equivalent(a: &Expr, b: &Expr) -> bool {
    if a == b {
        return true;
    }
    let Some((operator, _)) = commuting(a) else { return false };
    if commuting(b).is_none_or(|(other, _)| other != operator) {
        return false;
    }
    let mut unmatched = operands(b, &operator);
    let take_match = |operand: &Expr| {
        let Some(index) = unmatched.iter().position(|other| is_equivalent(operand, other)) else { return false };
        unmatched.swap_remove(index);
        true
    };
    operands(a, &operator).into_iter().all(take_match) && unmatched.is_empty()
}

/// The operator and the operands of `expr`, if their order and bracketing do not matter.
fn commuting(expr: &Expr) -> Option<(Operator, [&Expr; 2])> {
    use Operator::{And, BitwiseAnd, BitwiseOr, BitwiseXor, Multiply, Or, Plus};
    match expr {
        Expr::BinaryExpr(it) if matches!(it.op, Plus | Multiply | And | Or | BitwiseAnd | BitwiseOr | BitwiseXor) => {
            Some((it.op, [&it.left, &it.right]))
        }
        Expr::ScalarFunction(call) => match (call.name(), &call.args[..]) {
            ("add", [left, right]) => Some((Plus, [left, right])),
            ("multiply", [left, right]) => Some((Multiply, [left, right])),
            _ => None,
        },
        _ => None,
    }
}

fn operands<'e>(expr: &'e Expr, operator: &Operator) -> Vec<&'e Expr> {
    let mut found = Vec::new();
    let mut pending = vec![expr];
    while let Some(next) = pending.pop() {
        match commuting(next) {
            Some((own, both)) if own == *operator => pending.extend(both),
            _ => found.push(next),
        }
    }
    found
}
