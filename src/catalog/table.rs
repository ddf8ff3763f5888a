//! A table or stream whose columns are known.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, ExprSchemable, lit};
use datafusion::sql::sqlparser::ast;

use super::TableOptions;
use crate::sql::{Builder, ColumnDefinition, Create, Planner, arrow_type};
use crate::types::{sql_name, timestamp};
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub name: String,
    pub options: TableOptions,
    /// The columns that the input itself holds, in its order.
    pub stored: Fields,
    pub columns: Vec<Column>,
    pub watermark: Option<Watermark>,
    pub primary_key: Vec<usize>,
    pub not_null: Vec<usize>,
    /// Each column of type `VARCHAR(n)` or `CHAR(n)`, with its `n`.
    pub max_lengths: Vec<(usize, i64)>,
    /// The columns of type `CHAR(n)`. Spaces at the end of their values are padding, which is dropped as they are read.
    pub padded_columns: Vec<usize>,
    /// Whether weir chose its location, so that no files there means no rows.
    pub is_managed: bool,
    /// The schema of the catalog that has it, if one does.
    pub schema_name: Option<String>,
    /// The `CREATE` that completed it, with stars for its secrets.
    pub sql: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    /// Its name is in lower case.
    pub field: FieldRef,
    pub spelling: String,
    pub kind: ColumnKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ColumnKind {
    /// The input holds it, at this index among the stored columns.
    Stored(usize),
    /// Named by the directories that a file is in.
    Partition,
    /// Made from columns that are not computed.
    Computed(Expr),
    /// The hidden `_file`.
    File,
    /// The hidden `_arrived`.
    Arrived,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Watermark {
    pub column: usize,
    /// In microseconds.
    pub delay: i64,
}

impl Column {
    fn new(spelling: &str, data_type: DataType, kind: ColumnKind) -> Self {
        Self { field: Field::new(spelling.to_lowercase(), data_type, true).into(), spelling: spelling.to_owned(), kind }
    }

    pub fn is_hidden(&self) -> bool {
        matches!(self.kind, ColumnKind::File | ColumnKind::Arrived)
    }
}

impl Table {
    /// A table with these `fields`, of which those named in `partitions` come last, and its hidden columns.
    pub fn new(
        name: &str,
        options: TableOptions,
        fields: &[Field],
        partitions: &[String],
        zone: &Arc<str>,
    ) -> Result<Self> {
        let name = name.to_owned();
        let stored = Fields::empty();
        let columns = Vec::new();
        let mut table = Self {
            name,
            options,
            stored,
            columns,
            watermark: None,
            primary_key: vec![],
            not_null: vec![],
            max_lengths: vec![],
            padded_columns: vec![],
            is_managed: false,
            schema_name: None,
            sql: None,
        };
        for (index, field) in
            fields.iter().filter(|field| !partitions.contains(&field.name().to_lowercase())).enumerate()
        {
            table.add(Column::new(field.name(), field.data_type().clone(), ColumnKind::Stored(index)))?;
        }
        table.stored = table.columns.iter().map(|column| column.field.clone()).collect();
        if table.stored.is_empty() || (table.options.format.only_column().is_some() && table.stored.len() > 1) {
            return Err(Error::new("a table needs a column that is no partition, and the format `text` has just one"));
        }
        for name in partitions {
            let field = fields.iter().find(|field| field.name().to_lowercase() == *name);
            let field = field.ok_or_else(|| Error::unknown_column(name, fields.iter().map(Field::name)))?;
            table.add(Column::new(field.name(), field.data_type().clone(), ColumnKind::Partition))?;
        }
        if !table.options.location.capabilities().is_unbounded && table.position("_file").is_none() {
            table.add(Column::new("_file", DataType::Utf8View, ColumnKind::File))?;
        }
        if table.options.is_stream && table.position("_arrived").is_none() {
            table.add(Column::new("_arrived", timestamp(zone), ColumnKind::Arrived))?;
        }
        Ok(table)
    }

    /// The stored columns that `definition` declares.
    pub fn declared_columns(definition: &Create, zone: &Arc<str>) -> Result<Vec<Field>> {
        let field = |column: &ColumnDefinition| match column {
            ColumnDefinition::Stored(name, sql) => {
                Some(arrow_type(sql, zone).map(|it| Field::new(&name.value, it, true)))
            }
            _ => None,
        };
        definition.columns.iter().filter_map(field).collect()
    }

    /// Adds the computed columns, the keys and the watermark of `definition`.
    pub fn complete(mut self, definition: &Create, planner: &Planner) -> Result<Self> {
        let only_computed = definition.columns.iter().all(|column| matches!(column, ColumnDefinition::Computed(..)));
        for (index, column) in definition.columns.iter().enumerate() {
            if let ColumnDefinition::Computed(name, expr) = column {
                let column = self.computed(name, expr, planner).map_err(|error| error.at_word(&name.value))?;
                self.add(column)?;
                let index = if only_computed { self.stored.len() + index } else { index };
                self.columns[index..].rotate_right(1);
            }
        }
        for column in &definition.columns {
            if let ColumnDefinition::Stored(name, sql) = column
                && let Some(length) = max_length(sql)
            {
                let index = self.find(name)?;
                self.max_lengths.push((index, length));
                if matches!(sql, ast::DataType::Char(_) | ast::DataType::Character(_)) {
                    self.padded_columns.push(index);
                }
            }
        }
        let find_all = |names: &[ast::Ident]| names.iter().map(|name| self.find(name)).collect::<Result<Vec<_>>>();
        let primary_key = find_all(&definition.primary_key)?;
        let not_null = find_all(&definition.not_null)?;
        self.primary_key = primary_key;
        self.not_null = not_null;
        if let Some((name, delay)) = &definition.watermark {
            if self.is_updating() {
                return Err(Error::new(format!(
                    "`{}` can have no watermark, since it may delete a row of any time",
                    self.name
                ))
                .with_help("leave it out; windows then stay open, and their results change")
                .at_word("watermark"));
            }
            let column = self.find(name)?;
            let data_type = self.columns[column].field.data_type();
            if *data_type != timestamp(planner.zone()) {
                return Err(Error::new(format!(
                    "a watermark needs a TIMESTAMP, and `{name}` is {}",
                    sql_name(data_type)
                ))
                .with_help(format!("add a computed column, such as `ts AS cast({name} AS TIMESTAMP)`"))
                .at_word("watermark"));
            }
            let delay = delay.clone().map(|delay| planner.interval(delay)).transpose()?.unwrap_or(0);
            self.watermark = Some(Watermark { column, delay });
        }
        Ok(self)
    }

    fn computed(&self, name: &ast::Ident, expr: &ast::Expr, planner: &Planner) -> Result<Column> {
        let schema = DFSchema::try_from(self.schema(&(0..self.columns.len()).collect::<Vec<_>>()))?;
        let expr = planner.expression(expr.clone(), &schema)?;
        let inline = |expr: Expr| {
            let column = expr.try_as_col().and_then(|column| self.position(&column.name));
            Ok(match column.map(|column| &self.columns[column].kind) {
                Some(ColumnKind::Computed(inner)) => Transformed::yes(inner.clone()),
                _ => Transformed::no(expr),
            })
        };
        let mut expr = expr.transform_up(inline)?.data;
        if let DataType::Timestamp(..) = expr.get_type(&schema)? {
            expr = expr.cast_to(&timestamp(planner.zone()), &schema)?;
        }
        Ok(Column::new(&name.value, expr.get_type(&schema)?, ColumnKind::Computed(expr)))
    }

    /// `value`, as an expression that fails if it is too long to be written to `column`.
    pub fn within_length(&self, column: usize, value: Expr, builder: Builder) -> Result<Expr> {
        let Some(&(_, length)) = self.max_lengths.iter().find(|(own, _)| *own == column) else { return Ok(value) };
        builder.expand("kernel.within_length(a, b, c)", &[value, lit(length), lit(&self.columns[column].spelling)], &[])
    }

    fn add(&mut self, column: Column) -> Result<()> {
        if self.position(column.field.name()).is_some() {
            return Err(
                Error::new(format!("there are two columns named `{}`", column.spelling)).at_word(&column.spelling)
            );
        }
        self.columns.push(column);
        Ok(())
    }

    /// Whether a watermark follows `column`: it is the declared event time, or `_arrived`.
    pub fn is_clock(&self, column: usize) -> bool {
        self.columns[column].kind == ColumnKind::Arrived
            || self.watermark.is_some_and(|watermark| watermark.column == column)
    }

    pub fn find(&self, name: &ast::Ident) -> Result<usize> {
        let name = name.value.to_lowercase();
        let names = self.columns.iter().map(|column| column.field.name());
        self.position(&name).ok_or_else(|| Error::unknown_column(&name, names))
    }

    /// The columns that a written row has: the stored ones, and then the partitions.
    pub fn written_columns(&self) -> Vec<usize> {
        let indexes = 0..self.columns.len();
        let stored = indexes.clone().filter(|&index| matches!(self.columns[index].kind, ColumnKind::Stored(_)));
        let partitions = indexes.filter(|&index| self.columns[index].kind == ColumnKind::Partition);
        stored.chain(partitions).collect()
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.field.name() == name)
    }

    pub fn schema(&self, columns: &[usize]) -> Schema {
        Schema::new(columns.iter().map(|&column| self.columns[column].field.clone()).collect::<Fields>())
    }

    /// Whether it is a stream that deletes rows as well as inserting them.
    pub fn is_updating(&self) -> bool {
        self.options.location.capabilities().is_updating()
    }
}

fn max_length(sql: &ast::DataType) -> Option<i64> {
    use ast::DataType::{Char, Character, CharacterVarying, Varchar};
    let (Char(length) | Character(length) | CharacterVarying(length) | Varchar(length)) = sql else { return None };
    match length {
        Some(ast::CharacterLength::IntegerLength { length, .. }) => i32::try_from(*length).ok().map(i64::from),
        _ => None,
    }
}
