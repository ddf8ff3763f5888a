//! Nested queries whose answer SQL fixes. Each is built from the inside out, and knows the types of its columns.

use std::cell::RefCell;

use super::choices::{Choices, Id};
use super::data::{Data, MAX_STREAM_ROWS, MAX_TABLE_ROWS, STREAMS, stream_columns, table_columns};
use super::source::{Source, seen_from_inside};
use super::sql::{Expr, Type, list, mentions, output_columns, qualified, repeated, select_list};

/// A query, or the name of a stream, table, view or common table expression.
#[derive(Clone)]
pub struct Relation {
    pub sql: String,
    pub columns: Vec<Expr>,
    /// About how many rows it has at most, which keeps joins of joins small.
    pub rows: usize,
    /// Whether a stream of its rows never retracts one, as far as the generator can tell.
    pub is_final: bool,
}

impl Relation {
    pub fn stream(name: &str) -> Self {
        Self { sql: name.into(), columns: stream_columns(), rows: MAX_STREAM_ROWS, is_final: true }
    }

    pub fn table() -> Self {
        Self { sql: "p".into(), columns: table_columns(), rows: MAX_TABLE_ROWS, is_final: true }
    }

    fn is_name(&self) -> bool {
        !self.sql.contains(' ')
    }

    /// As it stands in `FROM`.
    pub fn nested(&self) -> String {
        if self.is_name() { self.sql.clone() } else { format!("({})", self.sql) }
    }

    /// As a `SELECT` of just the columns that the generator knows.
    pub fn spelled_out(self) -> Self {
        if !self.is_name() {
            return self;
        }
        Self { sql: format!("SELECT {} FROM {}", list(&self.columns), self.sql), ..self }
    }
}

/// A whole query.
#[derive(Clone)]
pub struct Query {
    /// The statements that create the views that it reads.
    pub views: String,
    pub sql: String,
    pub columns: Vec<Expr>,
}

impl Query {
    pub fn reads(&self, name: &str) -> bool {
        mentions(&self.sql, name) || mentions(&self.views, name)
    }

    pub fn reads_a_stream(&self) -> bool {
        STREAMS.iter().any(|name| self.reads(name))
    }
}

/// What a query is for, which decides what it may hold.
#[derive(Clone, Copy)]
pub struct Purpose {
    /// Streaming refuses `HOP` and `SESSION` on rows that change.
    pub is_streamed: bool,
    /// With `EMIT CHANGES`, the rows of windows change too.
    pub emits_changes: bool,
    /// Whether windows may be on any time, though a stream rejects the rows in which that is NULL.
    pub windows_any_time: bool,
    /// Whether to favour chains of operators that wait on a watermark, which chance alone seldom builds.
    pub favours_time: bool,
}

pub struct Generator<'a> {
    pub choices: &'a Choices,
    pub purpose: Purpose,
    pub data: &'a Data,
    /// The views or common table expressions so far, each as its name and its query.
    definitions: RefCell<Vec<(Relation, String)>>,
    /// The subquery that the recipe wants in place of the whole.
    root: RefCell<Option<Relation>>,
}

impl<'a> Generator<'a> {
    pub fn new(choices: &'a Choices, data: &'a Data, purpose: Purpose) -> Self {
        Self { choices, purpose, data, definitions: RefCell::default(), root: RefCell::default() }
    }

    /// A query whose columns are called `{prefix}0`, `{prefix}1` and so on.
    pub fn query(&self, prefix: &str) -> Query {
        let whole = self.operator(self.choices.pick(&[0, 1, 1, 2, 2, 3]));
        self.finish(self.root.take().unwrap_or(whole), prefix)
    }

    pub fn finish(&self, relation: Relation, prefix: &str) -> Query {
        let mut items = Vec::new();
        let mut columns = Vec::new();
        for (index, column) in relation.columns.iter().enumerate() {
            items.push(format!("{} AS {prefix}{index}", column.sql));
            columns.push(Expr::column(&format!("{prefix}{index}"), column.kind));
        }
        let sql = format!("SELECT {} FROM {} q", items.join(", "), relation.nested());

        let mut used: Vec<(String, String)> = Vec::new();
        for (name, query) in self.definitions.take().into_iter().rev() {
            if mentions(&sql, &name.sql) || used.iter().any(|(_, later)| mentions(later, &name.sql)) {
                used.insert(0, (name.sql, query));
            }
        }
        if used.is_empty() || self.choices.percent(40) {
            let views = used.iter().map(|(name, query)| format!("CREATE OR REPLACE VIEW {name} AS {query};\n"));
            return Query { views: views.collect(), sql, columns };
        }
        let common: Vec<_> = used.iter().map(|(name, query)| format!("{name} AS ({query})")).collect();
        Query { views: String::new(), sql: format!("WITH {} {sql}", common.join(", ")), columns }
    }

    /// The `usual` chance of something, or the other if the purpose favours time.
    pub fn chance(&self, usual: usize, favouring_time: usize) -> usize {
        if self.purpose.favours_time { favouring_time } else { usual }
    }

    /// A name, or a query with up to `depth` levels.
    pub fn relation(&self, depth: usize) -> Relation {
        let name = self.name();
        if depth == 0 {
            return name;
        }
        let id = self.choices.id();
        let Some(relation) = self.choices.part(80, || self.operator(depth - 1)) else { return name };
        self.choices.outline.borrow_mut().subqueries.push(id);
        if self.choices.recipe.root == Some(id) {
            self.root.replace(Some(relation.clone()));
        }
        self.choices.part(15, || self.define(id, &relation)).unwrap_or(relation)
    }

    pub fn name(&self) -> Relation {
        self.choices.begin_operator();
        let defined = self.choices.pick_where(self.definitions.borrow().as_slice(), |_| true);
        match (self.choices.below(20), defined) {
            (0..8, Some((name, _))) => name,
            (0..2 | 8..15, _) => Relation::stream("a"),
            (2..6 | 15..18, _) => Relation::stream("b"),
            _ => Relation::table(),
        }
    }

    fn define(&self, id: Id, relation: &Relation) -> Relation {
        let name = Relation { sql: format!("named_{}", id % 1_000_000), ..relation.clone() };
        self.definitions.borrow_mut().push((name.clone(), relation.sql.clone()));
        name
    }

    /// A query over relations with up to `depth` levels.
    fn operator(&self, depth: usize) -> Relation {
        let is_in_time = self.choices.percent(self.chance(0, 60));
        let relation = match self.choices.below(21) {
            6..9 | 18 if is_in_time => self.aggregate_by_window(depth),
            0..6 => self.projection(self.filtered_source(depth)),
            6..9 => self.aggregate(self.filtered_source(depth)),
            9..13 => self.aggregate_by_window(depth),
            13..16 => self.window_functions(self.filtered_source(depth)),
            16 | 17 => self.best_ranks(self.filtered_source(depth)),
            18 => self.distinct(self.filtered_source(depth)),
            _ => self.set_operation(depth),
        };
        self.choices.part(self.chance(10, 3), || self.top(&relation)).unwrap_or(relation)
    }

    /// A few columns and computed values. An event time and a unique column are often among them.
    pub fn items(&self, scope: &[Expr]) -> Vec<Expr> {
        let mut items = vec![self.item(scope)];
        items.extend((0..3).filter_map(|_| self.choices.part(65, || self.item(scope))));
        let time =
            self.choices.part(self.chance(70, 100), || self.choices.pick_where(scope, |column| column.is_event_time));
        let unique = self.choices.part(60, || self.choices.pick_where(scope, |column| column.is_unique));
        items.extend(time.flatten());
        items.extend(unique.flatten());
        items
    }

    pub fn projection(&self, source: Source) -> Relation {
        let mut items = self.items(&source.scope);
        let scalar = self.choices.part(12, || self.scalar_subquery(&seen_from_inside(&source.scope), None));
        let is_final = source.is_final && scalar.is_none();
        items.extend(scalar);
        Relation { is_final, ..source.select(&items) }
    }

    fn distinct(&self, source: Source) -> Relation {
        let mut items = vec![self.item(&source.scope)];
        items.extend((0..2).filter_map(|_| self.choices.part(55, || self.item(&source.scope))));
        self.choices.begin_operator();
        let sql = format!("SELECT DISTINCT {} FROM {}", select_list(&items), source.sql);
        Relation { sql, ..source.select(&items) }
    }

    fn set_operation(&self, depth: usize) -> Relation {
        let left = self.filtered_source(depth);
        let right = self.filtered_source(depth);
        self.choices.begin_operator();
        let operators: &[&str] = if self.choices.percent(self.chance(50, 85)) {
            &["UNION ALL", "UNION ALL", "UNION"]
        } else {
            &["EXCEPT", "INTERSECT", "UNION"]
        };
        let operator = self.choices.setting(operators);
        let mut left_items = self.items(&left.scope);
        if operators[0] == "EXCEPT" {
            left_items.truncate(1 + self.choices.below(2));
        }
        let right_items: Vec<Expr> = left_items.iter().map(|item| self.counterpart(item, &right.scope)).collect();
        let mut columns = repeated(&output_columns(&left_items));
        for (column, other) in columns.iter_mut().zip(&right_items) {
            column.is_event_time &= other.is_event_time;
        }
        Relation {
            sql: format!("{} {operator} {}", left.select(&left_items).sql, right.select(&right_items).sql),
            columns,
            rows: left.rows + right.rows,
            is_final: left.is_final && right.is_final && operator != "EXCEPT",
        }
    }

    /// Something of the `scope` with the type of `item`, and most often with its name.
    pub fn counterpart(&self, item: &Expr, scope: &[Expr]) -> Expr {
        let namesake = self.choices.pick_where(scope, |other| other.kind == item.kind && other.name == item.name);
        let other = self.choices.pick_where(scope, |other| other.kind == item.kind);
        let literal = Expr::new(self.literal(item.kind), item.kind);
        if self.choices.percent(80) { namesake.or(other).unwrap_or(literal) } else { other.unwrap_or(literal) }
    }

    /// `ORDER BY … LIMIT`.
    pub fn top(&self, relation: &Relation) -> Relation {
        self.choices.begin_operator();
        let mut sql = relation.clone().spelled_out().sql;
        if sql.contains(" LIMIT ") || self.choices.percent(30) {
            sql = format!("SELECT * FROM ({sql}) x");
        }
        let first = self.sort_key(&self.choices.pick(&relation.columns));
        let order = self.without_ties(vec![first], &relation.columns);
        let limit = self.choices.setting(&[1, 3, 10, 25]);
        let offset = self.choices.setting(&["", "", "", " OFFSET 1"]);
        let sql = format!("{sql} ORDER BY {order} LIMIT {limit}{offset}");
        Relation { sql, columns: relation.columns.clone(), rows: 25, is_final: false }
    }

    pub fn sort_key(&self, key: &Expr) -> String {
        let direction = self.choices.pick(&["", "", " DESC", " DESC", " NULLS LAST", " DESC NULLS FIRST"]);
        format!("{}{direction}", key.sql)
    }

    /// An order that starts with `keys`, and in which only equal rows tie.
    pub fn without_ties(&self, mut keys: Vec<String>, columns: &[Expr]) -> String {
        let unique = columns.iter().position(|column| column.is_unique);
        for column in unique.map_or(columns, |index| &columns[index..=index]) {
            if !keys.iter().any(|key| format!("{key} ").starts_with(&format!("{} ", column.sql))) {
                keys.push(column.sql.clone());
            }
        }
        keys.join(", ")
    }

    /// `IN`, `EXISTS`, or a comparison with a subquery's one value.
    pub fn subquery_condition(&self, scope: &[Expr], depth: usize) -> String {
        let outer = &seen_from_inside(scope);
        let value = self.choices.pick(outer);
        let not = self.choices.pick(&["", "NOT "]);
        let condition = match self.choices.below(5) {
            0 | 1 => {
                let inner = self.subquery_source(outer, depth, 20);
                format!(
                    "{} {not}IN (SELECT {} FROM {})",
                    value.sql,
                    self.counterpart(&value, &inner.scope).sql,
                    inner.sql
                )
            }
            2 | 3 => format!("{not}EXISTS (SELECT 1 FROM {})", self.subquery_source(outer, depth, 90).sql),
            _ => self.compare(&value.sql, &self.scalar_subquery(outer, Some(value.kind)).sql),
        };
        self.choices.begin_operator();
        condition
    }

    /// The rows of a subquery, which with this `chance` in a hundred depend on the `outer` row.
    fn subquery_source(&self, outer: &[Expr], depth: usize, chance: usize) -> Source {
        let inner = Source::of(&self.small(self.relation(depth)), "z");
        let correlation = self.choices.part(chance, || self.join_condition(outer, &inner.scope).sql);
        let filter = self.choices.part(50, || self.condition(&inner.scope, 1));
        inner.filtered(correlation.into_iter().chain(filter).collect())
    }

    fn scalar_subquery(&self, outer: &[Expr], kind: Option<Type>) -> Expr {
        let relation = self.small(self.relation(self.choices.below(2)));
        let scope = qualified(&relation.columns, "z");
        let value = match kind {
            None => self.aggregate_call(&scope, None),
            Some(Type::Integer) if self.choices.percent(50) => Expr::new("count(*)", Type::Integer),
            Some(kind) => {
                let function = self.choices.pick(&["min", "max"]);
                Expr::new(format!("{function}({})", self.expression(kind, &scope, 1)), kind)
            }
        };
        let correlation = self.choices.part(65, || self.key_pair(outer, &scope)).flatten();
        let correlation = correlation.map(|(outer, inner)| format!("{inner} = {outer}"));
        let filter = self.choices.part(40, || self.condition(&scope, 1));
        let source = Source::of(&relation, "z").filtered(correlation.into_iter().chain(filter).collect());
        let having = self.choices.part(10, || format!(" HAVING count(*) {}", self.choices.pick(&["> 1", "< 3"])));
        self.choices.begin_operator();
        Expr::new(format!("(SELECT {} FROM {}{})", value.sql, source.sql, having.unwrap_or_default()), value.kind)
    }

    /// A query of the table `p` whose result changes, and so follows the table when that is edited.
    pub fn following_the_table(&self) -> Relation {
        let totals = Relation {
            sql: "SELECT k, g, count(*) AS v, max(d) AS d FROM a GROUP BY k, g".into(),
            columns: table_columns()[..4].to_vec(),
            rows: MAX_STREAM_ROWS,
            is_final: false,
        };
        let key = self.choices.pick(&["k", "g"]);
        let not = self.choices.pick(&["", "NOT "]);
        let totals = Source::of(&totals, "x");
        let table = Source::of(&Relation::table(), "y");
        let source = match self.choices.below(5) {
            0 => totals.filtered(vec![format!("x.{key} {not}IN (SELECT {key} FROM p)")]),
            1 => totals.filtered(vec![format!("{not}EXISTS (SELECT 1 FROM p z WHERE z.{key} = x.{key})")]),
            2 => self.join_on(table, self.choices.pick(&["LEFT", "FULL"]), Source::of(&Relation::stream("a"), "x")),
            _ => self.join_on(totals, self.choices.pick(&["INNER", "LEFT", "RIGHT", "FULL"]), table),
        };
        source.select(&source.scope)
    }

    /// A query that looks each row of a stream up in the table `p`, once and for all.
    pub fn looking_up(&self) -> Relation {
        let stream = Source::of(&Relation::stream("a"), "x");
        let source = self.join_on(stream, self.choices.pick(&["INNER", "LEFT"]), Source::of(&Relation::table(), "y"));
        source.select(&self.items(&source.scope))
    }
}
