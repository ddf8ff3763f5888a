//! Serialises functions, so that a cluster's executors can look them up again.

use std::sync::Arc;

use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use serde::{Deserialize, Serialize};

use super::kernel::{Kernel, Parts};
use super::over::AGGREGATES;
use super::safeguard::{Limited, Safeguard, SizeChecked};
use super::sliding::Afresh;
use super::template::{DATAFUSION, SPARK, faulty};
use crate::Result;
use crate::sql::WindowFunction;

/// What identifies a function, together with its name.
#[derive(Debug, Serialize, Deserialize)]
pub enum Portable {
    DataFusion,
    Spark,
    Afresh,
    Window(WindowFunction),
    Kernel(Parts),
    Safeguard(Safeguard),
    SizeChecked(Box<Portable>),
}

impl Portable {
    pub fn of_scalar(function: &ScalarUDF) -> Result<Self> {
        let name = function.name();
        let inner = function.inner();
        if let Some(kernel) = inner.downcast_ref::<Kernel>() {
            Ok(Self::Kernel(kernel.parts()?))
        } else if let Some(window) = inner.downcast_ref::<WindowFunction>() {
            Ok(Self::Window(window.clone()))
        } else if let Some(safeguard) = inner.downcast_ref::<Safeguard>() {
            Ok(Self::Safeguard(*safeguard))
        } else if let Some(checked) = inner.downcast_ref::<SizeChecked>() {
            Ok(Self::SizeChecked(Self::of_scalar(&checked.0)?.into()))
        } else if SPARK.get(name).is_some_and(|it| **it == *function) {
            Ok(Self::Spark)
        } else if DATAFUSION.get(name).is_some_and(|it| **it == *function) {
            Ok(Self::DataFusion)
        } else {
            Err(faulty(name))
        }
    }

    pub fn of_aggregate(function: &AggregateUDF) -> Self {
        // The limit on a frame's size applies only in this process.
        let function = function.inner().downcast_ref::<Limited>().map_or(function, |limited| &limited.function);
        if function.inner().is::<Afresh>() { Self::Afresh } else { Self::DataFusion }
    }

    pub fn scalar(self, name: &str) -> Result<Arc<ScalarUDF>> {
        match self {
            Self::Kernel(parts) => Ok(Arc::new(Kernel::of_parts(name, parts)?.into())),
            Self::Window(window) => Ok(Arc::new(window.into())),
            Self::Safeguard(safeguard) => Ok(Arc::new(safeguard.into())),
            Self::SizeChecked(function) => Ok(Arc::new(SizeChecked(function.scalar(name)?).into())),
            Self::Spark => SPARK.get(name).cloned().ok_or_else(|| faulty(name)),
            _ => DATAFUSION.get(name).cloned().ok_or_else(|| faulty(name)),
        }
    }

    pub fn aggregate(self, name: &str) -> Result<Arc<AggregateUDF>> {
        let function = AGGREGATES.iter().find(|it| it.name() == name).ok_or_else(|| faulty(name))?.clone();
        Ok(if matches!(self, Self::Afresh) { Arc::new(Afresh(function).into()) } else { function })
    }
}
