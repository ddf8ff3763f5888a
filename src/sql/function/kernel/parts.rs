//! The serialisable form of a kernel, which is sent to executors.

use std::sync::Arc;

use datafusion::logical_expr::{Signature, Volatility};
use serde::{Deserialize, Serialize};

use super::{Body, Kernel, analytics, arithmetic, convert, from_json, listed, percentile, statistics};
use crate::Result;
use crate::sql::function::template::faulty;

/// The bodies that rules and operators call, which the function list does not name.
const UNLISTED: &[Body] = &[
    analytics::kmeans,
    analytics::pagerank,
    arithmetic::absolute,
    arithmetic::add,
    arithmetic::divide,
    arithmetic::multiply,
    arithmetic::negate,
    arithmetic::remainder,
    arithmetic::round,
    arithmetic::scale_interval,
    arithmetic::subtract,
    convert::cast,
    convert::field_of_each,
    convert::relabel,
    from_json::from_json,
    percentile::approximate,
    percentile::discrete,
    percentile::interpolated,
    statistics::sort_nested,
];

#[derive(Debug, Serialize, Deserialize)]
pub struct Parts {
    returns: String,
    zone: String,
    lenient: bool,
    /// The index of the kernel's body in `UNLISTED`, if the function list does not name it.
    body: Option<usize>,
}

fn listed_body(name: &str, lenient: bool) -> Option<Body> {
    listed(if lenient { name.strip_prefix("try_")? } else { name }).map(|(.., body)| *body)
}

impl Kernel {
    pub fn parts(&self) -> Result<Parts> {
        let body = UNLISTED.iter().position(|&body| std::ptr::fn_addr_eq(body, self.body));
        let returns = self.returns.to_string();
        let is_known = body.is_some() || listed_body(&self.name, self.lenient).is_some();
        if is_known && returns.parse().is_ok_and(|it: super::DataType| it == self.returns) {
            Ok(Parts { returns, zone: self.zone.to_string(), lenient: self.lenient, body })
        } else {
            Err(faulty(&self.name))
        }
    }

    pub fn of_parts(name: &str, Parts { returns, zone, lenient, body }: Parts) -> Result<Self> {
        let body = body
            .map_or_else(|| listed_body(name, lenient), |index| UNLISTED.get(index).copied())
            .ok_or_else(|| faulty(name))?;
        let signature = Signature::variadic_any(Volatility::Immutable);
        Ok(Self { name: name.to_owned(), returns: returns.parse()?, zone: Arc::from(zone), lenient, body, signature })
    }
}
