//! Which chart fits a result, and its points.

use datafusion::arrow::array::AsArray;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Float64Type, Schema};
use serde::Serialize;

use super::sheet::{DESCENDING, Selection};
use crate::Result;
use crate::formats::cell_text;
use crate::operators::take_rows;

const MAX_CHARTS: usize = 6;
const MAX_LINES: usize = 10;
const MAX_BARS: usize = 25;
const MAX_POINTS: usize = 4000;

/// Whole numbers whose names end so tell things apart, and measure nothing.
const KEY_WORDS: [&str; 8] = ["id", "key", "code", "year", "month", "hour", "room", "number"];

/// What the columns of a result are to a chart.
pub struct Roles {
    pub time: Option<usize>,
    /// Longitude and latitude.
    place: Option<(usize, usize)>,
    pub keys: Vec<usize>,
    pub measures: Vec<usize>,
}

#[derive(Serialize)]
pub struct Chart {
    kind: &'static str,
    x_name: String,
    y_name: String,
    series: Vec<Series>,
    /// Whether rows are left out.
    is_partial: bool,
}

#[derive(Default, Serialize)]
struct Series {
    key: String,
    x: Vec<Option<String>>,
    y: Vec<Option<f64>>,
    open: Vec<bool>,
}

fn has_word(field: &Field, words: &[&str]) -> bool {
    field.name().to_lowercase().split('_').any(|word| words.contains(&word))
}

impl Roles {
    /// With nothing known to be `grouped`, names and types tell the keys.
    pub fn of(schema: &Schema, grouped: &[usize]) -> Self {
        let (fields, all) = (schema.fields(), 0..schema.fields().len());
        let is_time = |&at: &usize| matches!(fields[at].data_type(), DataType::Timestamp(..) | DataType::Date32);
        let is_number = |at: usize| fields[at].data_type().is_numeric();
        let named = |words: &[&str]| all.clone().find(|&at| is_number(at) && has_word(&fields[at], words));
        let place = named(&["lon", "lng", "long", "longitude"]).zip(named(&["lat", "latitude"]));
        let rest: Vec<usize> = all.clone().filter(|at| !is_time(at) && !fields[*at].data_type().is_nested()).collect();
        let is_key = |&at: &usize| {
            if !grouped.is_empty() {
                return grouped.contains(&at) || !is_number(at);
            }
            // In `SELECT vendor, count(*)` the first column is the key, even if it is a number.
            let leads = Some(&at) == rest.first() && rest.len() > 1 && !all.clone().any(|at| is_time(&at));
            !is_number(at) || (fields[at].data_type().is_integer() && (leads || has_word(&fields[at], &KEY_WORDS)))
        };
        let (keys, measures) = rest.iter().copied().partition(is_key);
        Self { time: all.clone().find(is_time), place, keys, measures }
    }

    pub fn charts(&self, selection: &Selection) -> Result<Vec<Chart>> {
        let count = selection.batch.num_rows();
        if let Some((longitude, latitude)) = self.place {
            let latest = (count.saturating_sub(MAX_POINTS) as u32..count as u32).collect();
            return Ok(vec![self.chart("points", selection, latest, Some(longitude), latitude)?]);
        }
        let latest = self.time.map(|time| selection.first_by(&[(time, DESCENDING)], MAX_POINTS)).transpose()?;
        let chart = |&measure: &usize| match &latest {
            Some(latest) => self.chart("lines", selection, latest.iter().rev().copied().collect(), self.time, measure),
            None => {
                self.chart("bars", selection, selection.first_by(&[(measure, DESCENDING)], MAX_BARS)?, None, measure)
            }
        };
        let has_axis = self.time.is_some() || !self.keys.is_empty();
        self.measures.iter().take(if has_axis { MAX_CHARTS } else { 0 }).map(chart).collect()
    }

    /// With an `x`, each key has a series. Without, the keys are the `x` of one.
    fn chart(
        &self,
        kind: &'static str,
        selection: &Selection,
        rows: Vec<u32>,
        x: Option<usize>,
        y: usize,
    ) -> Result<Chart> {
        let (open, batch) = (selection.are_open(&rows), take_rows(&selection.batch, rows)?);
        let parts = self.keys.iter().map(|&key| cell_text(batch.column(key))).collect::<Result<Vec<_>>>()?;
        let key =
            |row: usize| parts.iter().map(|it| it[row].as_deref().unwrap_or("NULL")).collect::<Vec<_>>().join(" · ");
        let (xs, ys) = (x.map(|x| cell_text(batch.column(x))).transpose()?, cast(batch.column(y), &DataType::Float64)?);
        let mut groups = std::collections::BTreeMap::<String, Series>::new();
        for (row, value) in ys.as_primitive::<Float64Type>().iter().enumerate() {
            let (key, x) =
                xs.as_ref().map_or_else(|| (String::new(), Some(key(row))), |xs| (key(row), xs[row].clone()));
            let series = groups.entry(key.clone()).or_insert_with(|| Series { key, ..Series::default() });
            series.x.push(x);
            series.y.push(value);
            series.open.push(open[row]);
        }
        let (mut series, mut is_partial): (Vec<_>, _) =
            (groups.into_values().collect(), batch.num_rows() < selection.batch.num_rows());
        if series.len() > MAX_LINES && kind == "points" {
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
