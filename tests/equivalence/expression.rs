//! Typed scalar expressions. None can fail or overflow, or tell 0.0 from -0.0, and every double is exact.

use super::query::Generator;
use super::sql::{Expr, Type, either};

const COMPARISONS: &[&str] = &["=", "<>", "<>", "<", "<=", ">", ">="];

impl Generator<'_> {
    /// A column of the `scope`, or now and then a value computed from them.
    pub fn item(&self, scope: &[Expr]) -> Expr {
        let column = self.choices.pick(scope);
        let kind = match self.choices.below(12) {
            0 => Type::Integer,
            1 => Type::Boolean,
            2 if column.kind == Type::Time => Type::Date,
            _ => column.kind,
        };
        self.choices.part(30, || Expr::new(self.compound(kind, scope, 1), kind)).unwrap_or(column)
    }

    pub fn expression(&self, kind: Type, scope: &[Expr], depth: usize) -> String {
        let column = self.choices.pick_where(scope, |column| column.kind == kind);
        let leaf = column.map_or(self.literal(kind), |column| column.sql);
        if depth == 0 {
            return leaf;
        }
        self.choices.part(35, || self.compound(kind, scope, depth - 1)).unwrap_or(leaf)
    }

    pub fn literal(&self, kind: Type) -> String {
        let choices = self.choices;
        if choices.percent(3) {
            return format!("CAST(NULL AS {})", kind.sql());
        }
        match kind {
            Type::Integer => choices.pick(&["0", "1", "2", "3", "4", "7", "12", "(-1)"]).into(),
            Type::Double => {
                let number = choices.pick(&["0.0", "-0.0", "0.25", "1.5", "8", "-1", "NaN", "Infinity"]);
                format!("CAST('{number}' AS DOUBLE)")
            }
            Type::Decimal => choices.pick(&["0.00", "1.10", "5.25"]).into(),
            Type::Text => choices.pick(&["'ash'", "'birch'", "''", "'cedar'", "'Ash'"]).into(),
            Type::Boolean => choices.pick(&["true", "true", "false"]).into(),
            Type::Time => format!("CAST('{}' AS {})", self.data.middle.to_rfc3339(), kind.sql()),
            Type::Date => format!("DATE '{}'", self.data.middle.date_naive()),
        }
    }

    pub fn interval(&self, ticks: usize) -> String {
        format!("INTERVAL '{}' SECOND", ticks * self.data.tick)
    }

    /// A short interval or, if the data spans days, one day of the calendar.
    pub fn some_interval(&self) -> String {
        if self.spans_days() && self.choices.percent(35) {
            return "INTERVAL '1' DAY".into();
        }
        self.interval(self.choices.pick(&[1, 3, 8, 20]))
    }

    pub fn spans_days(&self) -> bool {
        self.data.tick > 60
    }

    fn compound(&self, kind: Type, scope: &[Expr], depth: usize) -> String {
        let value = || self.expression(kind, scope, depth);
        let test = || self.condition(scope, depth);
        match self.choices.below(16) {
            0 => format!("CASE WHEN {} THEN {} ELSE {} END", test(), value(), self.literal(kind)),
            1 => format!("CASE WHEN {} THEN {} WHEN {} THEN {} END", test(), value(), test(), value()),
            2 => format!("coalesce({}, {})", value(), value()),
            3 => format!("coalesce({}, {})", value(), self.literal(kind)),
            4 => format!("nullif({}, {})", value(), self.literal(kind)),
            5 => format!("{}({}, {})", self.choices.pick(&["greatest", "least"]), value(), value()),
            6 => self.literal(kind),
            _ => match kind {
                Type::Integer => self.integer(scope, depth),
                Type::Double => self.double(scope, depth),
                Type::Decimal => format!("({} {} {})", value(), self.choices.pick(&["+", "-"]), value()),
                Type::Text => self.text(scope, depth),
                Type::Boolean => test(),
                Type::Time => self.time(scope, depth),
                Type::Date => format!("CAST({} AS DATE)", self.expression(Type::Time, scope, depth)),
            },
        }
    }

    fn integer(&self, scope: &[Expr], depth: usize) -> String {
        let of = |kind| self.expression(kind, scope, depth);
        let number = of(Type::Integer);
        match self.choices.below(11) {
            0 | 1 => format!("({number} {} {})", self.choices.pick(&["+", "-"]), of(Type::Integer)),
            2 | 3 => format!("({number} % {})", 2 + self.choices.below(3)),
            4 => format!("({number} % 10 * ({} % 10))", of(Type::Integer)),
            5 => format!("({number} {} nullif({}, 0))", either("DIV", "//"), of(Type::Integer)),
            6 => format!("abs({number})"),
            7 => format!("length({})", of(Type::Text)),
            8 => format!("{}({})", self.choices.pick(&["hour", "minute", "day"]), of(Type::Time)),
            // DuckDB's cast rounds, where Spark's cuts the fraction off.
            9 => format!("try_cast({}({}) AS INT)", either("", "trunc"), of(Type::Double)),
            _ => format!("CAST({} AS INT)", self.condition(scope, depth)),
        }
    }

    fn double(&self, scope: &[Expr], depth: usize) -> String {
        let of = |kind| self.expression(kind, scope, depth);
        let number = of(Type::Double);
        match self.choices.below(7) {
            0 | 1 => format!("({number} {} {})", self.choices.pick(&["+", "-"]), of(Type::Double)),
            2 => format!("(- {number})"),
            3 => format!("({number} * {})", self.choices.pick(&["0", "2", "(-1)"])),
            4 => format!("abs({number})"),
            5 => format!("({} / 4)", of(Type::Integer)),
            _ => format!("({number} + {})", of(Type::Integer)),
        }
    }

    fn text(&self, scope: &[Expr], depth: usize) -> String {
        let of = |kind| self.expression(kind, scope, depth);
        let text = of(Type::Text);
        match self.choices.below(6) {
            0 => format!("{}({text})", self.choices.pick(&["upper", "lower"])),
            1 => format!("({text} || {})", of(Type::Text)),
            2 => format!("substr({text}, {}, {})", 1 + self.choices.below(3), self.choices.below(4)),
            3 => format!("concat_ws('-', {text}, {})", of(Type::Text)),
            4 => format!("replace({text}, 'sh', 'x')"),
            _ => format!("CAST({} AS STRING)", of(Type::Integer)),
        }
    }

    fn time(&self, scope: &[Expr], depth: usize) -> String {
        let time = self.expression(Type::Time, scope, depth);
        match self.choices.below(4) {
            0 => format!("date_trunc('{}', {time})", self.choices.pick(&["minute", "day"])),
            _ => format!("({time} {} {})", self.choices.pick(&["+", "-"]), self.interval(1 + self.choices.below(9))),
        }
    }

    /// A test that most often looks at a column, and that many rows pass.
    pub fn condition(&self, scope: &[Expr], depth: usize) -> String {
        let simple = self.comparison(scope, depth);
        if depth == 0 {
            return simple;
        }
        let inner = || self.condition(scope, depth - 1);
        let combined = self.choices.part(45, || match self.choices.below(8) {
            0..4 => format!("({simple} OR {})", inner()),
            4 | 5 => format!("({simple} AND {})", inner()),
            6 => format!("(NOT {})", inner()),
            _ => format!("({} IS NOT {})", inner(), self.choices.pick(&["TRUE", "FALSE"])),
        });
        combined.unwrap_or(simple)
    }

    fn comparison(&self, scope: &[Expr], depth: usize) -> String {
        let choices = self.choices;
        let column = choices.pick(scope);
        let kind = column.kind;
        let computed = if depth > 0 { choices.part(25, || self.compound(kind, scope, depth - 1)) } else { None };
        let left = computed.unwrap_or(column.sql);
        let other = choices.pick_where(scope, |other| other.kind == kind && other.sql != left);
        let literal = self.literal(kind);
        let right = match other {
            Some(other) if kind == Type::Time || choices.percent(45) => other.sql,
            _ => literal,
        };
        let not = choices.pick(&["", "NOT ", "NOT "]);
        match choices.below(12) {
            0 => format!("({left} IS {not}NULL)"),
            1 => format!("({left} IS NOT NULL)"),
            2 => format!("({left} IS {}DISTINCT FROM {right})", if not.is_empty() { "NOT " } else { "" }),
            3 => {
                let values: Vec<_> = (0..=choices.below(6)).map(|_| self.literal(kind)).collect();
                format!("({left} {not}IN ({}))", values.join(", "))
            }
            4 => format!("({left} {not}BETWEEN {} AND {right})", self.literal(kind)),
            5 | 6 if kind == Type::Text => format!("({left} {not}LIKE '{}')", choices.pick(&["%h", "_s%", "%i%"])),
            // In Spark, NULL is known not to be NaN.
            5 if kind == Type::Double => format!("({not}isnan({}))", either(&left, format!("coalesce({left}, 0)"))),
            _ => self.compare(&left, &right),
        }
    }

    pub fn compare(&self, left: &str, right: &str) -> String {
        format!("({left} {} {right})", self.choices.pick(COMPARISONS))
    }
}
