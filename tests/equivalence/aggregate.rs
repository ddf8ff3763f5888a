//! Aggregates, grouping sets, and the windows `TUMBLE`, `HOP` and `SESSION`.

use super::query::{Generator, Relation};
use super::source::Source;
use super::sql::{Expr, Type, either, list, output_columns, qualified, repeated, select_list};

const MAX_GROUPS: usize = 100;
const DAY_SECONDS: usize = 86_400;

/// Makes a whole number of a value whose last digits depend on the order of the rows. The odd offset keeps round
/// values clear of the point at which rounding turns.
pub fn steadied(value: &str) -> Expr {
    Expr::new(format!("round({value} * 100 + 0.3183)"), Type::Double)
}

impl Generator<'_> {
    /// A call of an aggregate function: on a group, or `over` a window.
    pub fn aggregate_call(&self, scope: &[Expr], over: Option<&str>) -> Expr {
        let choices = self.choices;
        let any = self.item(scope);
        let is_number = |column: &Expr| matches!(column.kind, Type::Integer | Type::Double | Type::Decimal);
        let integer = Expr::new(self.expression(Type::Integer, scope, 1), Type::Integer);
        let number = choices.pick_where(scope, is_number).unwrap_or(integer.clone());
        let distinct = if over.is_none() && choices.percent(25) { "DISTINCT " } else { "" };
        let end = match over {
            Some(window) => format!(" OVER {window}"),
            None => choices.part(15, || format!(" FILTER (WHERE {})", self.condition(scope, 1))).unwrap_or_default(),
        };
        let call = |function: &str, arguments: &str| format!("{function}({arguments}){end}");
        let unique = scope.iter().find(|column| column.is_unique && column.name.as_deref() == Some("id"));

        match (choices.below(20), unique) {
            (0..3, _) => Expr::new(call("count", "*"), Type::Integer),
            (3..5, _) => Expr::new(call("count", &format!("{distinct}{}", any.sql)), Type::Integer),
            (5..9, _) => Expr::new(call("sum", &format!("{distinct}{}", number.sql)), number.kind),
            (9, _) => steadied(&call("avg", &format!("{distinct}{}", integer.sql))),
            (10, _) => steadied(&call("avg", &self.expression(Type::Double, scope, 1))),
            (11, _) => steadied(&call(choices.setting(&["stddev_samp", "var_pop"]), &integer.sql)),
            (12, _) => Expr::new(call("median", &integer.sql), Type::Double),
            (13, _) => {
                Expr::new(call(choices.setting(&["bool_and", "bool_or"]), &self.condition(scope, 0)), Type::Boolean)
            }
            (14, _) => Expr::new(call(choices.setting(&["bit_or", "bit_xor", "bit_and"]), &integer.sql), Type::Integer),
            (15, _) => {
                let text = self.expression(Type::Text, scope, 1);
                let (function, tidy) = choices.pick(&[("collect_set", "list_distinct"), ("collect_list", "")]);
                let sql = either(
                    format!("array_join(sort_array({}), '|')", call(function, &text)),
                    format!("coalesce(array_to_string(list_sort({tidy}({})), '|'), '')", call("list", &text)),
                );
                Expr::new(sql, Type::Text)
            }
            (16, Some(unique)) if over.is_none() => {
                let function = choices.setting(&[either("max_by", "arg_max_null"), either("min_by", "arg_min_null")]);
                Expr::new(call(&function, &format!("{}, {}", any.sql, unique.sql)), any.kind)
            }
            _ => Expr::new(call(choices.setting(&["min", "max"]), &any.sql), any.kind),
        }
    }

    pub fn aggregate(&self, source: Source) -> Relation {
        let keys = self.keys(&source.scope);
        self.choices.begin_operator();
        Relation { is_final: false, ..self.grouped(&source, keys, true) }
    }

    /// Up to three different values to group by, none of which is a constant.
    fn keys(&self, scope: &[Expr]) -> Vec<Expr> {
        let mut keys: Vec<Expr> = Vec::new();
        for chance in [80, 35, 10] {
            let Some(key) = self.choices.part(chance, || self.item(scope)) else { continue };
            let reads_a_column = scope.iter().any(|column| key.sql.contains(&column.sql));
            if reads_a_column && keys.iter().all(|other| other.sql != key.sql) {
                keys.push(key);
            }
        }
        keys
    }

    fn grouped(&self, source: &Source, keys: Vec<Expr>, may_have_sets: bool) -> Relation {
        let choices = self.choices;
        let mut items = repeated(&keys);
        items.push(self.aggregate_call(&source.scope, None));
        items.extend((0..2).filter_map(|_| choices.part(45, || self.aggregate_call(&source.scope, None))));
        let mut having: Vec<String> = Vec::new();
        having.extend(choices.part(20, || {
            let columns_and_calls =
                items.iter().enumerate().filter(|(index, item)| *index >= keys.len() || item.name.is_some());
            self.condition(&columns_and_calls.map(|(_, item)| item.clone()).collect::<Vec<_>>(), 0)
        }));

        let are_columns = keys.iter().all(|key| key.name.is_some() || key.is_event_time);
        let chance = if may_have_sets && are_columns && !keys.is_empty() { 22 } else { 0 };
        let sets = choices.part(chance, || self.grouping_sets(&keys));
        let positions: Vec<String> = (1..=keys.len()).map(|position| position.to_string()).collect();
        let plain = choices.pick(&[list(&keys), positions.join(", ")]);
        if sets.is_some() {
            // With no rows, Spark has no grand total.
            having.push(either("true", "count(*) > 0"));
            items.extend(
                choices.part(60, || Expr::new(format!("grouping({})", choices.pick(&keys).sql), Type::Integer)),
            );
        }

        let mut sql = format!("SELECT {} FROM {}", select_list(&items), source.sql);
        if !keys.is_empty() {
            sql += &format!(" GROUP BY {}", sets.as_ref().unwrap_or(&plain));
        }
        if !having.is_empty() {
            sql += &format!(" HAVING {}", having.join(" AND "));
        }
        let rows = if keys.is_empty() { 1 } else { source.rows.min(MAX_GROUPS) };
        Relation { sql, columns: output_columns(&items), rows, is_final: source.is_final && sets.is_none() }
    }

    fn grouping_sets(&self, keys: &[Expr]) -> String {
        let all = list(keys);
        let other = self.choices.pick(keys).sql;
        self.choices.setting(&[
            format!("ROLLUP ({all})"),
            format!("CUBE ({all})"),
            format!("GROUPING SETS (({all}), ({other}))"),
            format!("GROUPING SETS ((), ({other}), ({all}))"),
        ])
    }

    pub fn aggregate_by_window(&self, depth: usize) -> Relation {
        let input = self.relation(depth);
        let sessions = self.choices.part(30, || self.aggregate_by_session(&input)).flatten();
        if let Some(sessions) = sessions {
            return sessions;
        }
        let Some(windows) = self.fixed_windows(&input) else { return self.aggregate(Source::of(&input, "x")) };
        let (columns, edges) = windows.scope.split_at(input.columns.len());
        let keys = [self.some_edges(edges), self.keys(columns)].concat();
        let is_final = windows.is_final && edges[0].is_event_time && !self.purpose.emits_changes;
        self.grouped(&Source { is_final, ..self.with_where(windows, depth) }, keys, true)
    }

    fn some_edges(&self, edges: &[Expr]) -> Vec<Expr> {
        self.choices.pick(&[&edges[..1], &edges[..1], &edges[1..], edges]).to_vec()
    }

    /// The column to put windows on.
    fn window_time(&self, input: &Relation) -> Option<Expr> {
        let any = self.choices.pick_where(&input.columns, |column| column.kind == Type::Time);
        let event_time = self.choices.pick_where(&input.columns, |column| column.is_event_time);
        if self.purpose.windows_any_time && self.choices.percent(25) { any } else { event_time }
    }

    fn may_overlap_or_merge(&self, input: &Relation) -> bool {
        input.is_final || !self.purpose.is_streamed
    }

    /// `TUMBLE` or `HOP`, if the `input` has a time. The edges are the last two columns in scope.
    pub fn fixed_windows(&self, input: &Relation) -> Option<Source> {
        let time = self.window_time(input)?;
        self.choices.begin_operator();
        let is_hop = self.choices.percent(40) && self.may_overlap_or_merge(input);
        let in_days = self.spans_days() && self.choices.percent(25);
        let (slide, size) = match (is_hop, in_days) {
            (false, false) => self.choices.setting(&[(5, 5), (12, 12), (30, 30)]),
            (true, false) => self.choices.setting(&[(5, 10), (4, 12), (6, 15)]),
            (false, true) => self.choices.setting(&[(1, 1), (2, 2)]),
            (true, true) => self.choices.setting(&[(1, 2), (2, 3)]),
        };
        let length = |count: usize| if in_days { format!("INTERVAL '{count}' DAY") } else { self.interval(count) };
        let arguments = format!("{}, {}", input.nested(), time.sql);
        let weir = if is_hop {
            format!("HOP({arguments}, {}, {})", length(slide), length(size))
        } else {
            format!("TUMBLE({arguments}, {})", length(size))
        };
        let unit = 1_000_000 * if in_days { DAY_SECONDS } else { self.data.tick };
        let duckdb = fixed_windows_in_duckdb(input, &time.sql, slide * unit, size * unit, in_days);
        let columns = if is_hop { repeated(&input.columns) } else { input.columns.clone() };
        Some(Source {
            sql: format!("{} x", either(weir, duckdb)),
            scope: [qualified(&columns, "x"), edges(&time)].concat(),
            rows: if is_hop { 3 * input.rows } else { input.rows },
            is_final: input.is_final,
        })
    }

    fn aggregate_by_session(&self, input: &Relation) -> Option<Relation> {
        let time = self.window_time(input)?;
        if !self.may_overlap_or_merge(input) {
            return None;
        }
        self.choices.begin_operator();
        let gap = self.interval(self.choices.setting(&[2, 4, 9]));
        let key = self.choices.part(75, || self.choices.pick(&input.columns));
        let weir = format!("SESSION({}, {}, {gap})", input.nested(), time.sql);
        let duckdb = sessions_in_duckdb(input, &time.sql, key.as_ref().map_or("NULL", |key| &key.sql), &gap);
        let source = Source {
            sql: format!("{} x", either(weir, duckdb)),
            is_final: time.is_event_time && !self.purpose.emits_changes,
            ..Source::of(input, "x")
        };
        let keys = [self.some_edges(&edges(&time)), qualified(key.as_slice(), "x")].concat();
        Some(self.grouped(&source, keys, false))
    }
}

fn edges(time: &Expr) -> Vec<Expr> {
    let edge = |sql: &str| Expr { is_event_time: time.is_event_time, ..Expr::new(sql, Type::Time) };
    vec![edge("x.window_start"), edge("x.window_end")]
}

/// Pairs each row with the windows that hold it. Lengths are in microseconds; days are counted on the local clock.
fn fixed_windows_in_duckdb(input: &Relation, time: &str, slide: usize, size: usize, in_days: bool) -> String {
    let micros = if in_days { format!("epoch_us(CAST({time} AS TIMESTAMP))") } else { format!("epoch_us({time})") };
    let instant = |micros: &str| {
        if in_days {
            format!("CAST(make_timestamp({micros}) AS TIMESTAMPTZ)")
        } else {
            format!("make_timestamptz({micros})")
        }
    };
    let start = format!("({micros} // {slide} - back) * {slide}");
    let end = format!("{start} + {size}");
    format!(
        "(SELECT w.*, {} AS window_start, {} AS window_end FROM {} w LEFT JOIN range({}) steps(back) ON {end} > {micros})",
        instant(&start),
        instant(&end),
        input.nested(),
        size.div_ceil(slide),
    )
}

/// Marks the rows that open a session, numbers the sessions by counting the marks, and takes the ends of each.
fn sessions_in_duckdb(input: &Relation, time: &str, key: &str, gap: &str) -> String {
    let in_order = format!("OVER (PARTITION BY {key} ORDER BY {time})");
    let opens = format!("CASE WHEN {time} < lag({time}) {in_order} + {gap} THEN 0 ELSE 1 END");
    let marked = format!("SELECT *, {opens} AS opens FROM {} w", input.nested());
    let numbered = format!("SELECT *, sum(opens) {in_order} AS run FROM ({marked})");
    let whole = format!("OVER (PARTITION BY {key}, run)");
    format!(
        "(SELECT *, min({time}) {whole} AS window_start, max({time}) {whole} + {gap} AS window_end FROM ({numbered}))"
    )
}
