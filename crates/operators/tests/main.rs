//! Tests of the operators, with no SQL.
//!
//! Most are property tests: an operator gets random changes in random micro-batches, is saved and restored at random,
//! and after each micro-batch its result must equal that of a plain reference.

mod aggregates;
mod driver;
mod fallbacks;
mod harness;
mod joins;
mod limits;
mod over;
mod sorted_map;
mod state;
mod steps;
mod top_n;
mod watermarks;
