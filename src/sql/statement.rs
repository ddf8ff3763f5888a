//! The statements that weir knows.

use datafusion::sql::sqlparser::ast::{DataType, Expr, Ident, ObjectName, Query};

/// Options with their names in lower case.
pub type Written = Vec<(String, String)>;

#[derive(Clone, Debug, PartialEq)]
pub enum Statement {
    Query(Box<Query>, Option<Emit>),
    Create(Box<Create>),
    CreateSchema {
        name: Ident,
        if_not_exists: bool,
        location: Option<String>,
    },
    Use(Ident),
    /// Drops a table, stream or view.
    Drop {
        names: Vec<ObjectName>,
        if_exists: bool,
        is_table: bool,
    },
    DropSchema {
        name: Ident,
        if_exists: bool,
        cascade: bool,
    },
    Insert(Box<Insert>),
    Show(Show),
    Describe(Subject),
    Explain {
        query: Box<Query>,
        emit: Option<Emit>,
        analyze: bool,
    },
    SetTimeZone(String),
    Role(RoleChange),
    /// A statement that weir accepts and ignores, such as `MSCK REPAIR TABLE`.
    Needless,
}

impl Statement {
    /// Whether the statement changes what other sessions see.
    pub fn has_effects(&self) -> bool {
        use Statement::*;
        matches!(self, Create(_) | CreateSchema { .. } | Drop { .. } | DropSchema { .. } | Insert(_) | Role(_))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum RoleChange {
    Create {
        name: String,
        password: String,
        if_not_exists: bool,
    },
    Password {
        name: String,
        password: String,
    },
    Drop {
        name: String,
        if_exists: bool,
    },
    /// `GRANT SELECT`, or `REVOKE SELECT`.
    Grant {
        objects: Vec<ObjectName>,
        roles: Vec<String>,
        is_granted: bool,
    },
}

/// When a streaming query gives its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Emit {
    /// Each row once, when it can no longer change.
    Final,
    /// Each change to a row, as it happens.
    Changes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Table,
    Stream,
    View,
}

/// `CREATE TABLE`, `CREATE STREAM` or `CREATE VIEW`.
#[derive(Clone, Debug, PartialEq)]
pub struct Create {
    pub name: ObjectName,
    pub kind: ObjectKind,
    pub or_replace: bool,
    pub if_not_exists: bool,
    pub temporary: bool,
    /// Whether it is a `MATERIALIZED VIEW`: a table that its query keeps filled from a stream.
    pub materialized: bool,
    pub columns: Vec<ColumnDefinition>,
    /// The event-time column, and the interval by which the watermark trails it.
    pub watermark: Option<(Ident, Option<Expr>)>,
    pub primary_key: Vec<Ident>,
    pub not_null: Vec<Ident>,
    /// The partition columns, which are among the declared columns or the query's.
    pub partitioned_by: Vec<Ident>,
    /// The options, into which Hive's and Trino's clauses have been translated.
    pub options: Written,
    pub query: Option<Box<Query>>,
    pub emit: Option<Emit>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ColumnDefinition {
    Stored(Ident, DataType),
    Computed(Ident, Box<Expr>),
    /// A view's name for a column of its query.
    Named(Ident),
}

impl ColumnDefinition {
    pub fn name(&self) -> &Ident {
        let (Self::Stored(name, _) | Self::Computed(name, _) | Self::Named(name)) = self;
        name
    }
}

/// `INSERT`, and the statements that are planned as one: `COPY`, `LOAD DATA` and `TRUNCATE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Insert {
    pub target: Target,
    pub overwrite: bool,
    /// The `PARTITION` clause. A column with no value takes it from the rows.
    pub partition: Vec<(Ident, Option<Expr>)>,
    pub columns: Vec<Ident>,
    pub rows: InsertRows,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Table(ObjectName),
    /// A location and its format, which take the query's columns.
    Location(Written),
}

#[derive(Clone, Debug, PartialEq)]
pub enum InsertRows {
    Query(Box<Query>, Option<Emit>),
    /// Files in the target's own format.
    Files(String),
    None,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Show {
    Schemas,
    Grants,
    /// The tables of these kinds in the schema, whose names match the pattern.
    Objects(Vec<ObjectKind>, Option<Ident>, Option<String>),
    Functions(Option<String>),
    Partitions(ObjectName),
    Create(ObjectName),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    Table(ObjectName),
    Query(Box<Query>),
}
