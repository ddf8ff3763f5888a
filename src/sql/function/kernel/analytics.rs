//! The kernels of `KMEANS` and `PAGERANK`. Each takes one row of arrays, and gives an array of rows.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Float64Array, Int32Array, Int64Array, ListArray, StructArray, new_null_array,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, Field, Float64Type, Schema};
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::new_group_values;
use datafusion::physical_plan::aggregates::order::GroupOrdering;

use super::Args;
use crate::analytics;
use crate::{Error, Result};

/// The type of an array of rows with these columns, which are named by their indices.
pub fn rows_of(columns: impl IntoIterator<Item = DataType>) -> DataType {
    let fields = columns.into_iter().enumerate().map(|(index, column)| Field::new(index.to_string(), column, true));
    DataType::new_list(DataType::Struct(fields.collect()), true)
}

fn one_array_of_rows(args: &Args, columns: impl FnOnce() -> Result<Vec<ArrayRef>>) -> Result<ArrayRef> {
    match args.returns {
        DataType::List(row)
            if args.rows == 1
                && args.array(0).0.is_valid(0)
                && let DataType::Struct(fields) = row.data_type() =>
        {
            let rows = StructArray::try_new(fields.clone(), columns()?, None)?;
            Ok(Arc::new(ListArray::try_new(
                row.clone(),
                OffsetBuffer::from_lengths([rows.len()]),
                Arc::new(rows),
                None,
            )?))
        }
        _ => Ok(new_null_array(args.returns, args.rows)),
    }
}

pub fn kmeans(args: &Args) -> Result<ArrayRef> {
    one_array_of_rows(args, || {
        let columns: Vec<_> = (0..args.len() - 1).map(|at| args.list(at)(0)).collect();
        let columns: Vec<&[f64]> =
            columns.iter().map(|column| column.as_primitive::<Float64Type>().values().as_ref()).collect();
        if columns.iter().any(|column| column.iter().any(|value| !value.is_finite())) {
            return Err(Error::new("KMEANS has a value that is NaN or infinite").with_help("filter such rows out"));
        }
        let clusters = analytics::kmeans(&columns, args.native::<i32>(args.len() - 1)(0) as usize);
        let mut result: Vec<ArrayRef> = vec![
            Arc::new(Int32Array::from_iter_values(0..clusters.len() as i32)),
            Arc::new(Int64Array::from_iter_values(clusters.iter().map(|cluster| cluster.size as i64))),
            Arc::new(Float64Array::from_iter_values(clusters.iter().map(|cluster| cluster.cost))),
        ];
        let axis = |axis: usize| {
            Arc::new(Float64Array::from_iter_values(clusters.iter().map(|cluster| cluster.centre[axis]))) as ArrayRef
        };
        result.extend((0..columns.len()).map(axis));
        Ok(result)
    })
}

pub fn pagerank(args: &Args) -> Result<ArrayRef> {
    one_array_of_rows(args, || {
        let ends = [0, 1].map(|at| args.list(at)(0));
        let schema = Schema::new(vec![Field::new("vertex", ends[0].data_type().clone(), true)]);
        let mut vertices = new_group_values(schema.into(), &GroupOrdering::None)?;
        let mut number = |ends: &ArrayRef| {
            let mut numbers = Vec::new();
            vertices.intern(std::slice::from_ref(ends), &mut numbers)?;
            Ok::<Vec<u32>, Error>(numbers.into_iter().map(|number| number as u32).collect())
        };
        let sources = number(&ends[0])?;
        let targets = number(&ends[1])?;
        let ranks = analytics::pagerank(vertices.len(), &sources, &targets);
        Ok(vec![vertices.emit(EmitTo::All)?.remove(0), Arc::new(Float64Array::from(ranks))])
    })
}
