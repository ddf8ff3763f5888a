//! What DataFusion's planner is told when it plans one expression: weir's functions and types, and no tables.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{Result, TableReference, internal_err};
use datafusion::functions_nested::all_default_higher_order_functions;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, TypePlanner};
use datafusion::logical_expr::{AggregateUDF, HigherOrderUDF, ScalarUDF, TableSource, WindowUDF};

use crate::sql::function::{Family, family};
use crate::sql::planner::Planner;
use crate::sql::typed::{LISTED, Placeholder};
use crate::sql::types::Types;

pub struct Provider<'a> {
    pub planner: &'a Planner<'a>,
    pub expressions: Vec<Arc<dyn ExprPlanner>>,
}

impl ContextProvider for Provider<'_> {
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>> {
        internal_err!("the table {name} was not bound")
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.expressions
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(Types(self.planner.zone().clone())))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        (family(name.strip_prefix(LISTED)?) != Some(Family::Aggregate)).then(|| Arc::new(Placeholder::new(name).into()))
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        all_default_higher_order_functions().into_iter().find(|function| function.name() == name)
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        name.starts_with(LISTED).then(|| Arc::new(Placeholder::new(name).into()))
    }

    fn get_window_meta(&self, _: &str) -> Option<Arc<WindowUDF>> {
        None
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.planner.options()
    }

    fn udf_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udwf_names(&self) -> Vec<String> {
        Vec::new()
    }
}
