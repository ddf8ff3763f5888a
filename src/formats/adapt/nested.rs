//! Converting structs, arrays and maps. Fields match by name, and a value that does not fit makes its whole row bad.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, ListArray, MapArray, StructArray, UInt32Array, new_null_array,
};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{FieldRef, Fields};

use super::{Conversion, Converted};
use crate::{Error, Result};

/// Which of the `stored` fields holds `name`, one of the `wanted`: the one that is spelled so, or else the one that
/// differs only in case and is not spelled as another that is wanted.
pub fn field_for(name: &str, wanted: &Fields, stored: &Fields) -> Result<Option<usize>> {
    if let Some((index, _)) = stored.find(name) {
        return Ok(Some(index));
    }
    let free = (0..stored.len()).filter(|&index| wanted.find(stored[index].name()).is_none());
    only_match(name, stored, free)
}

/// The one among the `candidates` of `stored` that is called `name` in any case.
pub fn only_match(name: &str, stored: &Fields, candidates: impl Iterator<Item = usize>) -> Result<Option<usize>> {
    let name = name.to_lowercase();
    let mut matches = candidates.filter(|&index| stored[index].name().to_lowercase() == name);
    match (matches.next(), matches.next()) {
        (Some(one), Some(other)) => Err(Error::in_data(format!(
            "both `{}` and `{}` match `{name}`, since names match in any case; rename one where the file is written",
            stored[one].name(),
            stored[other].name()
        ))),
        (found, _) => Ok(found),
    }
}

/// The rows of `parent` that hold these `items`.
fn owners(parent: &dyn Array, offsets: &[i32], items: Vec<usize>) -> Vec<usize> {
    let owner = |item: usize| offsets.partition_point(|&start| start as usize <= item).checked_sub(1);
    items.into_iter().filter_map(owner).filter(|&row| row < parent.len() && parent.is_valid(row)).collect()
}

impl Conversion<'_> {
    /// A field that `values` lack is NULL.
    pub(super) fn structs(&self, values: &StructArray, fields: &Fields) -> Result<Converted> {
        let mut columns = Vec::new();
        let mut misfits = Vec::new();
        for field in fields {
            let Some(index) = field_for(field.name(), fields, values.fields())? else {
                columns.push(new_null_array(field.data_type(), values.len()));
                continue;
            };
            let (column, rows) = self.convert(values.column(index), field.data_type())?;
            columns.push(column);
            misfits.extend(rows.into_iter().filter(|&row| values.is_valid(row)));
        }
        Ok((Arc::new(StructArray::try_new(fields.clone(), columns, values.nulls().cloned())?), misfits))
    }

    pub(super) fn lists(&self, lists: &ListArray, item: &FieldRef) -> Result<Converted> {
        let (items, misfits) = self.convert(lists.values(), item.data_type())?;
        let converted = ListArray::try_new(item.clone(), lists.offsets().clone(), items, lists.nulls().cloned())?;
        Ok((Arc::new(converted), owners(lists, lists.offsets(), misfits)))
    }

    pub(super) fn maps(&self, maps: &MapArray, entry: &FieldRef, pair: &Fields) -> Result<Converted> {
        let (keys, bad_keys) = self.convert(maps.keys(), pair[0].data_type())?;
        let mut misfits = owners(maps, maps.offsets(), bad_keys);
        if keys.null_count() > 0 && !misfits.is_empty() {
            // No map can hold a NULL key, not even until its row is dropped.
            let mut kept: Vec<_> = (0..maps.len() as u32).map(Some).collect();
            for &row in &misfits {
                kept[row] = None;
            }
            let rest: ArrayRef = take(maps, &UInt32Array::from(kept), None)?;
            let (converted, more) = self.maps(rest.as_map(), entry, pair)?;
            misfits.extend(more);
            return Ok((converted, misfits));
        }
        let (values, bad_values) = self.convert(maps.values(), pair[1].data_type())?;
        misfits.extend(owners(maps, maps.offsets(), bad_values));
        let entries = StructArray::try_new(pair.clone(), vec![keys, values], None)?;
        let converted =
            MapArray::try_new(entry.clone(), maps.offsets().clone(), entries, maps.nulls().cloned(), false)?;
        Ok((Arc::new(converted), misfits))
    }
}
