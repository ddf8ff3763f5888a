//! The keys whose results an operator has put off, as [`Context::may_defer`](crate::Context::may_defer) allows.
//!
//! They are the entries of a table of their own, whose values are empty.

use weir_core::Result;

use crate::state::{DistinctKeys, EntryChanges, Key, StateTable, TableSpec};

/// Partition keys whose results are overdue.
pub(crate) struct DeferredKeys(EntryChanges);

impl DeferredKeys {
    pub fn table() -> TableSpec {
        TableSpec { frontier: None, tracks_changes: true }
    }

    /// Notes that the results of `keys` are put off.
    pub fn add(table: &mut StateTable, keys: &[Key]) -> Result<()> {
        table.for_each_entry(keys, &[], |_, _, _| Ok(()))
    }

    /// Empties the `table`.
    pub fn take(table: &mut StateTable) -> Result<Self> {
        let added = table.take_changes()?;
        if !added.is_empty() {
            for entry in added.iter().filter_map(|change| change.entry) {
                table.remove(entry)?;
            }
            table.take_changes()?;
        }
        Ok(Self(added))
    }

    /// These keys and the distinct `others`, each once.
    pub fn with<'a>(&'a self, others: Vec<Key<'a>>) -> Vec<Key<'a>> {
        if self.0.is_empty() {
            return others;
        }
        let all: Vec<Key> = self.0.iter().map(|change| Key::new(change.key)).chain(others).collect();
        DistinctKeys::new(all.into_iter()).keys
    }
}
