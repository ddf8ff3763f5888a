//! Window functions, their frames, and filters on a rank.

use super::aggregate::steadied;
use super::query::{Generator, Relation};
use super::source::Source;
use super::sql::{Expr, Type, either, list, output_columns, qualified};

/// What stands in `OVER (…)`, before any frame.
struct Window {
    partition: String,
    key: Expr,
    /// By the key alone, so that rows may tie.
    order: String,
    /// Only equal rows tie in this one.
    total_order: String,
}

impl Window {
    fn with_ties(&self, frame: &str) -> String {
        format!("({}ORDER BY {}{frame})", self.partition, self.order)
    }

    fn without_ties(&self, frame: &str) -> String {
        format!("({}ORDER BY {}{frame})", self.partition, self.total_order)
    }
}

impl Generator<'_> {
    fn window(&self, scope: &[Expr]) -> Window {
        let choices = self.choices;
        let mut keys: Vec<Expr> = Vec::new();
        keys.extend(choices.part(65, || choices.pick_where(scope, |column| !column.is_unique)).flatten());
        keys.extend(choices.part(15, || self.item(scope)));
        // The edge of a window, unlike a stream's own time, closes a partition that has several rows.
        let is_edge =
            |column: &Expr| column.is_event_time && scope.iter().all(|other| !other.is_unique || column.name.is_none());
        keys.extend(choices.part(40, || choices.pick_where(scope, is_edge)).flatten());
        let partition = if keys.is_empty() { String::new() } else { format!("PARTITION BY {} ", list(&keys)) };
        let any = choices.pick(scope);
        let sorted = self.sort_key(&any);
        let (order, key) = match choices.pick_where(scope, |column| column.is_event_time) {
            Some(time) if choices.percent(self.chance(50, 85)) => (time.sql.clone(), time),
            _ => (sorted, any),
        };
        Window { partition, key, total_order: self.without_ties(vec![order.clone()], scope), order }
    }

    pub fn window_functions(&self, source: Source) -> Relation {
        let choices = self.choices;
        let scope = &source.scope;
        choices.begin_operator();
        let window = self.window(scope);
        let mut items = self.items(scope);
        // Two functions could number equal rows differently, so a second needs a column that tells all rows apart.
        let has_unique = scope.iter().any(|column| column.is_unique);
        items.push(if choices.percent(55) { self.by_position(scope, &window) } else { self.by_value(scope, &window) });
        items.extend(choices.part(if has_unique { 35 } else { 0 }, || self.by_position(scope, &window)));
        items.extend(choices.part(25, || self.by_value(scope, &window)));
        items.extend(choices.part(12, || self.by_value(scope, &self.window(scope))));

        let mut relation = Relation { is_final: false, ..source.select(&items) };
        let definition = choices.pick(&[window.with_ties(""), window.without_ties("")]);
        if choices.part(35, || ()).is_some() {
            let list_end = relation.sql.len() - source.sql.len();
            let select = relation.sql[..list_end].replace(&format!("OVER {definition}"), "OVER w");
            relation.sql = format!("{select}{} WINDOW w AS {definition}", source.sql);
        }
        relation
    }

    /// A function that gives tied rows the same value.
    fn by_value(&self, scope: &[Expr], window: &Window) -> Expr {
        let choices = self.choices;
        let in_order = window.with_ties("");
        let offset = match window.key.kind {
            Type::Time => choices.setting(&[self.some_interval(), self.some_interval()]),
            Type::Integer => choices.setting(&["1", "3", "0"]).into(),
            _ => "UNBOUNDED".into(),
        };
        let range = choices.pick(&[
            format!(" RANGE BETWEEN {offset} PRECEDING AND CURRENT ROW"),
            format!(" RANGE BETWEEN {offset} PRECEDING AND CURRENT ROW"),
            format!(" RANGE BETWEEN {offset} PRECEDING AND {offset} FOLLOWING"),
            format!(" RANGE BETWEEN CURRENT ROW AND {offset} FOLLOWING"),
        ]);
        match choices.below(10) {
            0 | 1 => {
                Expr::new(format!("{}() OVER {in_order}", choices.setting(&["rank", "dense_rank"])), Type::Integer)
            }
            2 => steadied(&format!("{}() OVER {in_order}", choices.setting(&["percent_rank", "cume_dist"]))),
            3 => self.aggregate_call(scope, Some(&format!("({})", window.partition))),
            4 | 5 => self.aggregate_call(scope, Some(&in_order)),
            _ => self.aggregate_call(scope, Some(&window.with_ties(&range))),
        }
    }

    /// A function whose value depends on a row's place among those that it ties with.
    fn by_position(&self, scope: &[Expr], window: &Window) -> Expr {
        let choices = self.choices;
        let in_order = window.without_ties("");
        let framed = window.without_ties(choices.setting(&[
            " ROWS BETWEEN 2 PRECEDING AND CURRENT ROW",
            " ROWS 4 PRECEDING",
            " ROWS BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW",
            " ROWS BETWEEN 3 PRECEDING AND 1 PRECEDING",
            " ROWS BETWEEN 1 PRECEDING AND 2 FOLLOWING",
            " ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING",
        ]));
        let value = self.item(scope);
        let close = if choices.percent(20) { either(") IGNORE NULLS", " IGNORE NULLS)") } else { ")".into() };
        let call = |function: &str, more: &str, over: &str| {
            Expr::new(format!("{function}({}{more}{close} OVER {over}", value.sql), value.kind)
        };
        match choices.below(12) {
            0 | 1 => Expr::new(format!("row_number() OVER {in_order}"), Type::Integer),
            2 => Expr::new(format!("ntile({}) OVER {in_order}", choices.setting(&[2, 5])), Type::Integer),
            3..6 => {
                // DuckDB casts a default to the type of the value, so it gets one only where the two are the same.
                let default = if value.kind == Type::Decimal { "NULL".into() } else { self.literal(value.kind) };
                let more = choices.setting(&[String::new(), ", 2".into(), format!(", 3, {default}")]);
                call(choices.pick(&["lag", "lag", "lead"]), &more, &in_order)
            }
            6 => call(choices.setting(&["first_value", "last_value"]), "", &framed),
            7 => call("nth_value", choices.setting(&[", 2", ", 3"]), &framed),
            _ => self.aggregate_call(scope, Some(&framed)),
        }
    }

    /// The first few rows of each partition.
    pub fn best_ranks(&self, source: Source) -> Relation {
        let choices = self.choices;
        choices.begin_operator();
        let window = self.window(&source.scope);
        let rank = choices.setting(&[
            format!("row_number() OVER {}", window.without_ties("")),
            format!("rank() OVER {}", window.with_ties("")),
            format!("dense_rank() OVER {}", window.with_ties("")),
        ]);
        let bound = choices.setting(&["= 1", "<= 2", "< 5", "BETWEEN 2 AND 3"]);
        let mut items = self.items(&source.scope);
        if choices.percent(30) {
            let relation = source.select(&items);
            return Relation { sql: format!("{} QUALIFY {rank} {bound}", relation.sql), is_final: false, ..relation };
        }
        items.push(Expr::new(rank, Type::Integer));
        let mut columns = qualified(&output_columns(&items), "x");
        let condition = format!("{} {bound}", columns[items.len() - 1].sql);
        if choices.percent(40) {
            columns.pop();
        }
        let ranked = Source::of(&source.select(&items), "x").filtered(vec![condition]);
        Relation { is_final: false, ..ranked.select(&columns) }
    }
}
