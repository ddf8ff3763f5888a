//! Typed pieces of SQL, in one text for both dialects.

use serde::Serialize;

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Weir,
    DuckDb,
}

/// Text that is spelled differently in the two dialects. [`spell`] chooses between them.
pub fn either(weir: impl AsRef<str>, duckdb: impl AsRef<str>) -> String {
    format!("⟦{}¦{}⟧", weir.as_ref(), duckdb.as_ref())
}

pub fn spell(text: &str, dialect: Dialect) -> String {
    let mut spelled = String::new();
    let mut enclosing = Vec::new();
    for character in text.chars() {
        match character {
            '⟦' => enclosing.push(Dialect::Weir),
            '¦' => *enclosing.last_mut().unwrap() = Dialect::DuckDb,
            '⟧' => enclosing.truncate(enclosing.len() - 1),
            _ if enclosing.iter().all(|side| *side == dialect) => spelled.push(character),
            _ => {}
        }
    }
    spelled
}

/// Whether `sql` has `name` as a whole word.
pub fn mentions(sql: &str, name: &str) -> bool {
    sql.split(|character: char| !character.is_alphanumeric() && character != '_').any(|word| word == name)
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Type {
    Integer,
    Double,
    Decimal,
    Text,
    Boolean,
    Time,
    Date,
}

impl Type {
    pub fn sql(self) -> String {
        match self {
            Self::Integer => "BIGINT".into(),
            Self::Double => "DOUBLE".into(),
            Self::Decimal => "DECIMAL(20, 2)".into(),
            Self::Text => "STRING".into(),
            Self::Boolean => "BOOLEAN".into(),
            Self::Time => either("TIMESTAMP", "TIMESTAMPTZ"),
            Self::Date => "DATE".into(),
        }
    }

    /// What columns of this type are called. There are few names, so that the sides of a join share many.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Integer => &["v", "g", "n"],
            Self::Double => &["d", "e"],
            Self::Decimal => &["m"],
            Self::Text => &["k", "tag"],
            Self::Boolean => &["f"],
            Self::Time => &["ts", "u"],
            Self::Date => &["dt"],
        }
    }
}

/// A column, or a value computed from columns.
#[derive(Clone)]
pub struct Expr {
    pub sql: String,
    pub kind: Type,
    /// A column's name, with no qualifier.
    pub name: Option<String>,
    /// Whether it is a stream's watermark column, or the edge of a window on one.
    pub is_event_time: bool,
    /// Whether no two rows have the same value.
    pub is_unique: bool,
}

impl Expr {
    pub fn new(sql: impl Into<String>, kind: Type) -> Self {
        Self { sql: sql.into(), kind, name: None, is_event_time: false, is_unique: false }
    }

    pub fn column(name: &str, kind: Type) -> Self {
        Self { name: Some(name.into()), ..Self::new(name, kind) }
    }
}

pub fn list(exprs: &[Expr]) -> String {
    exprs.iter().map(|expr| expr.sql.as_str()).collect::<Vec<_>>().join(", ")
}

pub fn qualified(columns: &[Expr], alias: &str) -> Vec<Expr> {
    columns.iter().map(|column| Expr { sql: format!("{alias}.{}", column.sql), ..column.clone() }).collect()
}

/// The `columns` after a step that may repeat rows.
pub fn repeated(columns: &[Expr]) -> Vec<Expr> {
    columns.iter().map(|column| Expr { is_unique: false, ..column.clone() }).collect()
}

/// The columns that selecting `items` gives. Each keeps its name, or takes a free one of its type.
pub fn output_columns(items: &[Expr]) -> Vec<Expr> {
    let mut columns: Vec<Expr> = Vec::new();
    for item in items {
        let usual = item.kind.names().iter().map(|name| name.to_string());
        let numbered = (2..).map(|number| format!("{}{number}", item.kind.names()[0]));
        let mut names = item.name.clone().into_iter().chain(usual).chain(numbered);
        let name = names.find(|name| columns.iter().all(|column| column.sql != *name)).unwrap();
        columns.push(Expr { sql: name.clone(), name: Some(name), ..item.clone() });
    }
    columns
}

/// The select list that gives `items` the names of [`output_columns`].
pub fn select_list(items: &[Expr]) -> String {
    let aliased = |(item, column): (&Expr, Expr)| {
        if item.sql.ends_with(&format!(".{}", column.sql)) {
            item.sql.clone()
        } else {
            format!("{} AS {}", item.sql, column.sql)
        }
    };
    items.iter().zip(output_columns(items)).map(aliased).collect::<Vec<_>>().join(", ")
}
