//! Rows as aligned text.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};
use weir::Result;
use weir::arrow::array::ArrayRef;
use weir::arrow::datatypes::{DataType, FieldRef};

use super::report::printable;

pub type Row = Vec<String>;

/// The rows of some columns, as they are shown.
pub fn rows_of(columns: &[ArrayRef]) -> Result<Vec<Row>> {
    let mut rows = vec![Row::new(); columns.first().map_or(0, |column| column.len())];
    for column in columns {
        for (row, text) in rows.iter_mut().zip(weir::cell_text(column)?) {
            row.push(text.map_or_else(|| "NULL".to_owned(), |text| printable(&text)));
        }
    }
    Ok(rows)
}

/// The columns of a table. They only ever widen, so that later rows line up with earlier ones.
#[derive(Clone)]
pub struct Columns {
    names: Row,
    widths: Vec<usize>,
    is_number: Vec<bool>,
}

impl Columns {
    /// With `room_to_grow`, columns start wide enough for the values that are likely to come.
    pub fn new(fields: &[FieldRef], room_to_grow: bool) -> Self {
        let likely = |field: &FieldRef| match field.data_type() {
            _ if !room_to_grow => 0,
            DataType::Float64 => 18,
            DataType::Timestamp(..) => 20,
            _ => 8,
        };
        let names: Row = fields.iter().map(|field| printable(field.name())).collect();
        Self {
            widths: names.iter().zip(fields).map(|(name, field)| name.width().max(likely(field))).collect(),
            is_number: fields.iter().map(|field| field.data_type().is_numeric()).collect(),
            names,
        }
    }

    pub fn fit(&mut self, rows: &[Row]) {
        for row in rows {
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.width().max(*width);
            }
        }
    }

    pub fn header(&self) -> String {
        let rules: Vec<_> = self.widths.iter().map(|&width| "─".repeat(width)).collect();
        format!("{}\n{}\n", self.line(&self.names).trim_end(), rules.join("  "))
    }

    pub fn lines(&self, rows: &[Row], suffix: &str) -> String {
        rows.iter().map(|row| format!("{}\n", (self.line(row) + suffix).trim_end())).collect()
    }

    fn line(&self, row: &Row) -> String {
        let cell = |((cell, width), &is_number): ((&String, &usize), &bool)| {
            let padding = " ".repeat(width.saturating_sub(cell.width()));
            if is_number { padding + cell } else { cell.clone() + &padding }
        };
        row.iter().zip(&self.widths).zip(&self.is_number).map(cell).collect::<Vec<_>>().join("  ")
    }
}

/// `text` with each line cut to `width`, since a line that wraps cannot be redrawn.
pub fn clip(text: &str, width: usize) -> String {
    let clip = |line: &str| {
        if line.width() <= width {
            return format!("{line}\n");
        }
        let mut used = 1;
        let fits = |c: &char| {
            used += c.width().unwrap_or(0);
            used <= width
        };
        line.chars().take_while(fits).chain("…\n".chars()).collect()
    };
    text.lines().map(clip).collect()
}
