//! Functions as another process of the same weir finds them again.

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

/// What, beside its name, tells a function from all others.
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
        let (name, inner) = (function.name(), function.inner());
        Ok(match () {
            () if let Some(kernel) = inner.downcast_ref::<Kernel>() => Self::Kernel(kernel.parts()?),
            () if let Some(window) = inner.downcast_ref::<WindowFunction>() => Self::Window(window.clone()),
            () if let Some(safeguard) = inner.downcast_ref::<Safeguard>() => Self::Safeguard(*safeguard),
            () if let Some(checked) = inner.downcast_ref::<SizeChecked>() => {
                Self::SizeChecked(Self::of_scalar(&checked.0)?.into())
            }
            () if SPARK.get(name).is_some_and(|it| **it == *function) => Self::Spark,
            () if DATAFUSION.get(name).is_some_and(|it| **it == *function) => Self::DataFusion,
            () => return Err(faulty(name)),
        })
    }

    pub fn of_aggregate(function: &AggregateUDF) -> Self {
        // The limit on a frame's size is one of this process.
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
