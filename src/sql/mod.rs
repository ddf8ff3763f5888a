//! The SQL dialect: parses scripts into statements, and binds queries into logical plans. Nothing here does I/O.

mod admit;
mod analytics;
mod bind;
mod ddl;
mod desugar;
mod dialect;
mod function;
mod generator;
mod hive;
mod nesting;
mod parse;
mod planner;
mod roles;
mod script;
mod statement;
mod tokens;
mod typed;
mod types;
mod window;
mod words;
pub mod workarounds;

pub use bind::is_random;
#[cfg(feature = "cluster")]
pub use function::Portable;
pub use function::{
    Builder, ResultBudget, SafeguardConstants, StatisticCall, all_conjuncts, as_written, check_constants, common_type,
    conjuncts, is_kernel, java_to_strftime, kernel_may_fail, limit_frames, may_fail, normalize_floats,
    safeguard_constants, safeguard_expression, safeguard_plan, time_operands,
};
pub use hive::{SERDE_PROPERTY, SPARK_OPTION, TABLE_PROPERTY};
pub use nesting::{balanced, check_catalog_query};
pub use planner::{Planner, Resolved, TableName, Tables};
pub use script::{Mentions, Origin, Script};
pub use statement::*;
pub use types::{arrow_type, parse_schema};
pub use window::{EDGE_COLUMNS, Grouped, WindowFunction, WindowKind, Windowing, interval_micros};

/// The name of every function, in order.
pub fn function_names() -> Vec<&'static str> {
    let special = [
        &window::NAMES[..],
        &analytics::NAMES,
        &generator::GENERATORS,
        &desugar::WITH_LAMBDA.map(|it| it.0),
        &["struct"],
    ];
    let mut names: Vec<_> = function::function_names().chain(special.concat()).collect();
    names.sort_unstable();
    names
}
