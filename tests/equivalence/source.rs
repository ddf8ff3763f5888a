//! What stands after `FROM`: relations, joins and `WHERE`.

use super::query::{Generator, Relation};
use super::sql::{Dialect, Expr, Type, either, list, output_columns, qualified, repeated, select_list, spell};

/// A join's side with more rows than this is cut down first.
const MAX_JOINED_ROWS: usize = 150;
/// The same for its other side, if that is to be joined with a small one.
const MAX_LEADING_ROWS: usize = 700;

const JOINS: &[&str] = &["INNER", "LEFT", "FULL", "RIGHT", "INNER", "LEFT"];

/// The text after `FROM`, and the columns that it brings into scope.
#[derive(Clone)]
pub struct Source {
    pub sql: String,
    pub scope: Vec<Expr>,
    pub rows: usize,
    pub is_final: bool,
}

impl Source {
    pub fn of(relation: &Relation, alias: &str) -> Self {
        Self {
            sql: format!("{} {alias}", relation.nested()),
            scope: qualified(&relation.columns, alias),
            rows: relation.rows,
            is_final: relation.is_final,
        }
    }

    pub fn filtered(self, conditions: Vec<String>) -> Self {
        if conditions.is_empty() {
            return self;
        }
        Self { sql: format!("{} WHERE {}", self.sql, conditions.join(" AND ")), ..self }
    }

    pub fn select(&self, items: &[Expr]) -> Relation {
        Relation {
            sql: format!("SELECT {} FROM {}", select_list(items), self.sql),
            columns: output_columns(items),
            rows: self.rows,
            is_final: self.is_final,
        }
    }
}

/// The `scope` as a subquery names it. There the bare key of a `USING` could mean a column of the subquery's own, so
/// it is spelled as it is for DuckDB.
pub fn seen_from_inside(scope: &[Expr]) -> Vec<Expr> {
    scope.iter().map(|column| Expr { sql: spell(&column.sql, Dialect::DuckDb), ..column.clone() }).collect()
}

pub struct JoinCondition {
    pub sql: String,
    /// About one in this many pairs of rows matches.
    selectivity: usize,
    is_bounded_in_time: bool,
}

impl Generator<'_> {
    pub fn filtered_source(&self, depth: usize) -> Source {
        let first = self.relation(depth);
        let several = self.choices.part(55, || match self.choices.below(14) {
            0..8 => self.join(&first, depth),
            8 | 9 => self.join_using(&first, depth),
            10 => self.semi_join(&first, depth),
            11 => self.exploded(&first),
            _ => self.fixed_windows(&first).unwrap_or_else(|| Source::of(&first, "x")),
        });
        self.with_where(several.unwrap_or_else(|| Source::of(&first, "x")), depth)
    }

    pub fn with_where(&self, source: Source, depth: usize) -> Source {
        let scope = &source.scope;
        let mut conditions: Vec<_> =
            [33, 12].into_iter().filter_map(|chance| self.choices.part(chance, || self.condition(scope, 2))).collect();
        let chance = if source.rows > MAX_LEADING_ROWS { 0 } else { 14 };
        let subquery = self.choices.part(chance, || {
            let test = self.subquery_condition(scope, depth.saturating_sub(1));
            self.choices.part(20, || format!("({} OR {test})", self.condition(scope, 0))).unwrap_or(test)
        });
        let is_final = source.is_final && subquery.is_none();
        conditions.extend(subquery);
        Source { is_final, ..source.filtered(conditions) }
    }

    pub fn small(&self, relation: Relation) -> Relation {
        if relation.rows > MAX_JOINED_ROWS { self.top(&relation) } else { relation }
    }

    fn sides(&self, first: &Relation, depth: usize) -> (Relation, Relation) {
        let left = if first.rows > MAX_LEADING_ROWS { self.top(first) } else { first.clone() };
        let right = self.small(self.relation(depth));
        self.choices.begin_operator();
        (left, right)
    }

    fn join(&self, first: &Relation, depth: usize) -> Source {
        let (left, right) = self.sides(first, depth);
        let joined = self.join_on(Source::of(&left, "x"), self.choices.setting(JOINS), Source::of(&right, "y"));
        let chance = if joined.rows > MAX_LEADING_ROWS { 0 } else { 15 };
        let third = self.choices.part(chance, || {
            let third = Source::of(&self.small(self.name()), "j");
            self.join_on(joined.clone(), self.choices.setting(JOINS), third)
        });
        third.unwrap_or(joined)
    }

    pub fn join_on(&self, left: Source, kind: &str, right: Source) -> Source {
        let on = self.join_condition(&left.scope, &right.scope);
        Source {
            sql: format!("{} {kind} JOIN {} ON {}", left.sql, right.sql, on.sql),
            scope: repeated(&[left.scope, right.scope].concat()),
            rows: (left.rows * right.rows / on.selectivity).max(left.rows + right.rows),
            is_final: left.is_final && right.is_final && (kind == "INNER" || on.is_bounded_in_time),
        }
    }

    /// A column of each side, of one type and most often of one name.
    pub fn key_pair(&self, left: &[Expr], right: &[Expr]) -> Option<(String, String)> {
        let any = self.choices.pick_where(left, |key| right.iter().any(|other| other.kind == key.kind))?;
        // Most often one with few values, so that rows match.
        let is_common =
            |key: &Expr| key.kind != Type::Time && !key.is_unique && right.iter().any(|other| other.name == key.name);
        let common = self.choices.pick_where(left, is_common);
        let key = if self.choices.percent(75) { common.unwrap_or(any) } else { any };
        let other = self.counterpart(&key, right);
        Some((key.sql, other.sql))
    }

    pub fn join_condition(&self, left: &[Expr], right: &[Expr]) -> JoinCondition {
        let choices = self.choices;
        let equality = |chance| {
            let (one, other) = choices.part(chance, || self.key_pair(left, right))??;
            let equals = if choices.percent(12) { either("<=>", "IS NOT DISTINCT FROM") } else { "=".into() };
            Some(format!("({one} {equals} {other})"))
        };
        let mut terms: Vec<String> = [self.chance(85, 65), 8].into_iter().filter_map(equality).collect();
        let bound = choices.part(self.chance(30, 90), || self.time_bound(left, right)).flatten();
        let is_bounded_in_time = bound.is_some();
        terms.extend(bound);
        let selectivity = 4_usize.pow(terms.len() as u32);

        let unequal = choices.part(15, || self.key_pair(left, right)).flatten();
        terms.extend(unequal.map(|(one, other)| self.compare(&one, &other)));
        let both = [left, right].concat();
        terms.extend(choices.part(25, || self.condition(choices.pick(&[left, right, both.as_slice()]), 1)));
        let sql = if terms.is_empty() { "true".into() } else { terms.join(" AND ") };
        JoinCondition { sql, selectivity, is_bounded_in_time }
    }

    fn time_bound(&self, left: &[Expr], right: &[Expr]) -> Option<String> {
        let one = self.choices.pick_where(left, |column| column.is_event_time)?.sql;
        let other = self.choices.pick_where(right, |column| column.is_event_time)?.sql;
        let before = self.some_interval();
        let after = self.some_interval();
        Some(match self.choices.below(7) {
            0 => format!("{one} = {other}"),
            1 => format!("{other} >= {one} AND {other} < {one} + {after}"),
            2 => format!("{one} > {other} AND {one} - {before} <= {other}"),
            _ => format!("{other} BETWEEN {one} - {before} AND {one} + {after}"),
        })
    }

    fn semi_join(&self, first: &Relation, depth: usize) -> Source {
        let (left, right) = self.sides(first, depth);
        let left = Source::of(&left, "x");
        let right = Source::of(&right, "y");
        let kind = self.choices.setting(&["SEMI", "ANTI"]);
        let on = self.join_condition(&left.scope, &right.scope);
        let sql = format!("{} {}{kind} JOIN {} ON {}", left.sql, either("LEFT ", ""), right.sql, on.sql);
        Source { sql, is_final: false, ..left }
    }

    /// Spark puts the keys of `USING` first in `*`, and DuckDB does not, so its join is spelled with `ON`.
    fn join_using(&self, first: &Relation, depth: usize) -> Source {
        let (left, right) = self.sides(first, depth);
        let left = left.spelled_out();
        let right = right.spelled_out();
        let kind = self.choices.setting(JOINS);
        let is_shared = |key: &Expr| right.columns.iter().any(|other| other.sql == key.sql && other.kind == key.kind);
        let Some(key) = self.choices.pick_where(&left.columns, is_shared) else {
            return self.join_on(Source::of(&left, "x"), kind, Source::of(&right, "y"));
        };
        let name = &key.sql;
        let merged = Expr { sql: either(name, format!("coalesce(x.{name}, y.{name})")), ..key.clone() };
        let mut scope = [qualified(&left.columns, "x"), qualified(&right.columns, "y")].concat();
        scope.retain(|column| column.name != key.name);
        scope.insert(0, merged);
        let on = either(format!("USING ({name})"), format!("ON x.{name} = y.{name}"));
        let joined = Source {
            sql: format!("{} x {kind} JOIN {} y {on}", left.nested(), right.nested()),
            scope: repeated(&scope),
            rows: (left.rows * right.rows / 4).max(left.rows + right.rows),
            is_final: left.is_final && right.is_final && kind == "INNER",
        };
        if self.choices.percent(50) {
            return joined;
        }
        let columns = output_columns(&joined.scope);
        let sql = format!("(SELECT {} FROM {}) x({})", either("*", list(&scope)), joined.sql, list(&columns));
        Source { sql, scope: qualified(&columns, "x"), ..joined }
    }

    fn exploded(&self, first: &Relation) -> Source {
        let source = Source::of(first, "x");
        let values = format!(
            "{}, {}",
            self.expression(Type::Integer, &source.scope, 1),
            self.expression(Type::Integer, &source.scope, 1)
        );
        let items = either(
            format!("LATERAL VIEW explode(array({values})) y AS item"),
            format!("CROSS JOIN unnest([{values}]) y(item)"),
        );
        let mut scope = repeated(&source.scope);
        scope.push(Expr::new("y.item", Type::Integer));
        Source { sql: format!("{} {items}", source.sql), scope, rows: 2 * source.rows, is_final: source.is_final }
    }
}
