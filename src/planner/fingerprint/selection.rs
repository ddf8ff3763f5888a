//! Which rows each input of a stateful node is given.
//!
//! A fingerprint leaves that out, so that filters may be edited. But two branches of a query that differ in nothing
//! else then look alike, and state is restored by position. If an edit swapped them, each would get the other's state.

use std::collections::BTreeSet;

use datafusion::logical_expr::LogicalPlan;
use serde::{Deserialize, Serialize};

use super::lineage;
use super::term::Term;
use crate::Result;

/// For each input of each stateful node, the digests of the [criteria](lineage::criteria) that choose its rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Selections(Vec<BTreeSet<u64>>);

impl Selections {
    pub fn of(plan: &LogicalPlan) -> Result<Self> {
        let mut selections = Self::default();
        selections.add(plan)?;
        Ok(selections)
    }

    /// Whether a criterion that one input had in the `stored` selections has gone over to another.
    pub fn has_moved_from(&self, stored: &Self) -> bool {
        let inputs = || self.0.iter().zip(&stored.0);
        let lost: BTreeSet<&u64> = inputs().flat_map(|(own, stored)| stored.difference(own)).collect();
        inputs().flat_map(|(own, stored)| own.difference(stored)).any(|gained| lost.contains(gained))
    }

    /// Adds the stateful nodes of `plan`. Returns the criteria of the stateless nodes above them.
    fn add(&mut self, plan: &LogicalPlan) -> Result<BTreeSet<u64>> {
        let inputs = plan.inputs().into_iter().map(|input| self.add(input)).collect::<Result<Vec<_>>>()?;
        if lineage::is_stateful(plan)? {
            self.0.extend(inputs);
            return Ok(BTreeSet::new());
        }
        let own = lineage::criteria(plan)?;
        Ok(inputs.into_iter().flatten().chain(own.iter().map(Term::digest)).collect())
    }
}
