//! Which chart fits a result, and its points.

use datafusion::arrow::array::AsArray;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Float64Type, Schema};
use serde::Serialize;
use weir_core::batch::take_rows;

use super::sheet::{DESCENDING, DisplayedRows};
use crate::Result;
use crate::formats::cell_text;

const MAX_CHARTS: usize = 6;
const MAX_LINES: usize = 10;
const MAX_BARS: usize = 25;
const MAX_POINTS: usize = 4000;

/// A column of whole numbers with one of these words in its name is a key, and no measure.
const KEY_WORDS: [&str; 8] = ["id", "key", "code", "year", "month", "hour", "room", "number"];

/// What the columns of a result are to a chart.
pub struct Roles {
    pub time: Option<usize>,
    /// The columns of longitude and latitude.
    coordinates: Option<(usize, usize)>,
    pub keys: Vec<usize>,
    pub measures: Vec<usize>,
}

#[derive(Serialize)]
pub struct Chart {
    kind: ChartKind,
    x_name: String,
    y_name: String,
    series: Vec<Series>,
    /// Whether rows are left out.
    is_partial: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum ChartKind {
    Lines,
    Bars,
    Points,
}

#[derive(Default, Serialize)]
struct Series {
    key: String,
    x: Vec<Option<String>>,
    y: Vec<Option<f64>>,
    /// For each point, whether its window is still open.
    open: Vec<bool>,
}

fn has_word(field: &Field, words: &[&str]) -> bool {
    field.name().to_lowercase().split('_').any(|word| words.contains(&word))
}

impl Roles {
    /// The columns that the query has `grouped` by are keys. If none is known, names and types tell.
    pub fn of(schema: &Schema, grouped: &[usize]) -> Self {
        let fields = schema.fields();
        let all = 0..fields.len();
        let is_time =
            |&column: &usize| matches!(fields[column].data_type(), DataType::Timestamp(..) | DataType::Date32);
        let is_number = |column: usize| fields[column].data_type().is_numeric();
        let named = |words: &[&str]| all.clone().find(|&column| is_number(column) && has_word(&fields[column], words));
        let coordinates = named(&["lon", "lng", "long", "longitude"]).zip(named(&["lat", "latitude"]));
        let rest: Vec<usize> =
            all.clone().filter(|column| !is_time(column) && !fields[*column].data_type().is_nested()).collect();
        let is_key = |&column: &usize| {
            if !grouped.is_empty() {
                return grouped.contains(&column) || !is_number(column);
            }
            // In `SELECT vendor, count(*)` the first column is the key, even if it is a number.
            let leads = Some(&column) == rest.first() && rest.len() > 1 && !all.clone().any(|column| is_time(&column));
            !is_number(column)
                || (fields[column].data_type().is_integer() && (leads || has_word(&fields[column], &KEY_WORDS)))
        };
        let (keys, measures) = rest.iter().copied().partition(is_key);
        Self { time: all.clone().find(is_time), coordinates, keys, measures }
    }

    pub fn charts(&self, selection: &DisplayedRows) -> Result<Vec<Chart>> {
        let count = selection.batch.num_rows();
        if let Some((longitude, latitude)) = self.coordinates {
            let latest = (count.saturating_sub(MAX_POINTS) as u32..count as u32).collect();
            return Ok(vec![self.chart(ChartKind::Points, selection, latest, Some(longitude), latitude)?]);
        }
        let mut charts = Vec::new();
        let measures = self.measures.iter().copied().take(MAX_CHARTS);
        if let Some(time) = self.time {
            let mut latest = selection.first_by(&[(time, DESCENDING)], MAX_POINTS)?;
            latest.reverse();
            for measure in measures {
                charts.push(self.chart(ChartKind::Lines, selection, latest.clone(), Some(time), measure)?);
            }
        } else if !self.keys.is_empty() {
            for measure in measures {
                let largest = selection.first_by(&[(measure, DESCENDING)], MAX_BARS)?;
                charts.push(self.chart(ChartKind::Bars, selection, largest, None, measure)?);
            }
        }
        Ok(charts)
    }

    /// A chart of the column `y` in these `rows`. With an `x` column, each key has a series. With none, there is one
    /// series, and the keys are its x axis.
    fn chart(
        &self,
        kind: ChartKind,
        selection: &DisplayedRows,
        rows: Vec<u32>,
        x: Option<usize>,
        y: usize,
    ) -> Result<Chart> {
        let open = selection.are_open(&rows);
        let batch = take_rows(&selection.batch, rows)?;
        let parts = self.keys.iter().map(|&key| cell_text(batch.column(key))).collect::<Result<Vec<_>>>()?;
        let key =
            |row: usize| parts.iter().map(|it| it[row].as_deref().unwrap_or("NULL")).collect::<Vec<_>>().join(" · ");
        let xs = x.map(|x| cell_text(batch.column(x))).transpose()?;
        let ys = cast(batch.column(y), &DataType::Float64)?;
        let mut groups = std::collections::BTreeMap::<String, Series>::new();
        for (row, value) in ys.as_primitive::<Float64Type>().iter().enumerate() {
            let (key, x) = match &xs {
                Some(xs) => (key(row), xs[row].clone()),
                None => (String::new(), Some(key(row))),
            };
            let series = groups.entry(key.clone()).or_insert_with(|| Series { key, ..Series::default() });
            series.x.push(x);
            series.y.push(value);
            series.open.push(open[row]);
        }
        let mut series: Vec<_> = groups.into_values().collect();
        let mut is_partial = batch.num_rows() < selection.batch.num_rows();
        if series.len() > MAX_LINES && kind == ChartKind::Points {
            series = vec![series.into_iter().fold(Series::default(), Series::joined)];
        } else if series.len() > MAX_LINES {
            let weight = |series: &Series| series.y.iter().flatten().map(|y| y.abs()).sum::<f64>();
            series.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
            series.truncate(MAX_LINES);
            series.sort_by(|a, b| a.key.cmp(&b.key));
            is_partial = true;
        }
        let name = |column: usize| batch.schema_ref().field(column).name().clone();
        let x_name = x.map_or_else(|| self.keys.iter().map(|&key| name(key)).collect::<Vec<_>>().join(" · "), name);
        Ok(Chart { kind, x_name, y_name: name(y), series, is_partial })
    }
}

impl Series {
    fn joined(mut self, other: Self) -> Self {
        self.x.extend(other.x);
        self.y.extend(other.y);
        self.open.extend(other.open);
        self
    }
}
