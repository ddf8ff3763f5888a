//! Decides what is kept for each call of an aggregate of updating rows. That is a part of the stored layout.

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use weir_core::Result;
use weir_core::row_codec::RowCodec;

use super::RetractingSpec;
use super::formula::Formula;
use super::selection::Selection;
use super::sums::Sums;
use crate::aggregate::counted::CountedValues;

/// Where the result of a call comes from.
pub enum Source {
    /// The call of [`Calls::sums`] with this index.
    Sums(usize),
    /// The [`Calls::sets`] with this index.
    Set(usize, Reading),
}

/// What a call makes of its counted values.
#[derive(Clone, Copy)]
pub enum Reading {
    Least,
    Greatest,
    DistinctCount,
    DistinctList,
    /// The call of [`ValueSet::distinct_sums`] with this index.
    DistinctSum(usize),
    Statistics,
}

/// The values of some columns, which one or more calls read.
pub struct ValueSet {
    pub selection: Selection,
    order: Vec<SortOptions>,
    pub values: CountedValues,
    /// The sums that take each value once.
    pub distinct_sums: Option<Sums>,
}

#[derive(Default)]
pub struct Calls {
    /// It also counts each group's rows.
    pub sums: Sums,
    pub sets: Vec<ValueSet>,
    /// One for each call.
    pub sources: Vec<Source>,
}

impl Calls {
    /// `None` if some call cannot be kept up to date under retractions.
    pub fn of(spec: &RetractingSpec) -> Result<Option<Self>> {
        let mut calls = Self::default();
        for index in 0..spec.aggregation.calls.len() {
            let Some(source) = calls.add(spec, index)? else { return Ok(None) };
            calls.sources.push(source);
        }
        Ok(Some(calls))
    }

    fn add(&mut self, spec: &RetractingSpec, index: usize) -> Result<Option<Source>> {
        let aggregation = &spec.aggregation;
        let call = &aggregation.calls[index];
        let function = &call.function;
        let name = function.fun().name();
        let result_type = aggregation.output.field(aggregation.key_count() + index).data_type().clone();
        let columns: Vec<usize> = call.arguments.clone().map(|column| spec.first_equal_column(column)).collect();
        let types: Vec<&DataType> = columns.iter().map(|&column| spec.schema.field(column).data_type()).collect();
        let filter = call.filter.map(|column| spec.first_equal_column(column));
        let mut selection = Selection { columns: columns.clone(), required: columns, filter };
        let order: Vec<SortOptions> = function.order_bys().iter().map(|by| by.options).collect();

        let formula = Formula::of(name, &types).filter(|_| order.is_empty());
        let is_plain = order.is_empty() && types.len() == 1;
        let reading = match (name, formula) {
            (_, Some(formula)) if !function.is_distinct() => {
                return Ok(Some(Source::Sums(self.sums.push(formula, selection, result_type))));
            }
            _ if aggregation.statistics[index].is_some() => Reading::Statistics,
            ("min", _) if is_plain && !types[0].is_nested() => Reading::Least,
            ("max", _) if is_plain && !types[0].is_nested() => Reading::Greatest,
            ("count", _) if is_plain => Reading::DistinctCount,
            ("array_agg", _) if is_plain && function.is_distinct() => Reading::DistinctList,
            (_, Some(formula)) if is_plain => {
                let set = self.set_for(spec, selection, order, index)?;
                let each_value = Selection { columns: vec![0], required: Vec::new(), filter: None };
                let sum = self.sets[set].distinct_sums.get_or_insert_default().push(formula, each_value, result_type);
                return Ok(Some(Source::Set(set, Reading::DistinctSum(sum))));
            }
            ("first_value" | "last_value", _) if !order.is_empty() && !types[1..].iter().any(|it| it.is_nested()) => {
                // The value goes after what it is sorted by.
                selection.required.truncate(usize::from(function.ignore_nulls()));
                selection.columns.rotate_left(1);
                if name == "first_value" { Reading::Least } else { Reading::Greatest }
            }
            _ => return Ok(None),
        };
        Ok(Some(Source::Set(self.set_for(spec, selection, order, index)?, reading)))
    }

    /// The index of the set for a `call`. `order` is for all columns of the `selection` but the last.
    fn set_for(
        &mut self,
        spec: &RetractingSpec,
        selection: Selection,
        mut order: Vec<SortOptions>,
        call: usize,
    ) -> Result<usize> {
        order.push(SortOptions::default());
        let statistics = &spec.aggregation.statistics[call];
        let is_same = |set: &ValueSet| set.selection == selection && set.order == order && !set.values.has_statistics();
        if let Some(shared) = self.sets.iter().position(is_same).filter(|_| statistics.is_none()) {
            return Ok(shared);
        }
        let values = match statistics {
            Some(statistics) => CountedValues::for_statistics(statistics.clone()),
            None => {
                let columns: Vec<_> = selection.columns.iter().copied().zip(order.iter().copied()).collect();
                CountedValues::new(RowCodec::for_order(&spec.schema, &columns)?)
            }
        };
        self.sets.push(ValueSet { selection, order, values, distinct_sums: None });
        Ok(self.sets.len() - 1)
    }
}
