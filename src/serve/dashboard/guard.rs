//! Which requests the dashboard answers.

use std::collections::BTreeSet;
use std::net::IpAddr;

use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::serve::Logins;
use crate::session::Access;

/// The tables whose results a role may see. `None` for everything.
pub type Grants = Option<BTreeSet<(String, String)>>;

pub struct Guard {
    /// What it may be called, beside any IP address.
    pub names: Vec<String>,
    /// `None` where no login is needed.
    pub logins: Option<Logins>,
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

impl Guard {
    /// Why a request that another site has had a browser make is refused.
    pub fn foreign(&self, headers: &HeaderMap) -> Option<Response> {
        let host = text(headers, header::HOST).unwrap_or_default();
        let name = host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).map_or(host, |(name, _)| name);
        let is_own = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || self.names.iter().any(|own| own.eq_ignore_ascii_case(name));
        let origin = text(headers, header::ORIGIN).map(|origin| origin.split_once("://").map(|(_, host)| host));
        let cause = match origin {
            _ if !is_own => "weir does not answer to this host name: use its address, or give the name to --ui\n",
            Some(origin) if origin != Some(host) => "weir does not answer the pages of other sites\n",
            _ => return None,
        };
        Some((StatusCode::FORBIDDEN, cause).into_response())
    }

    /// `None` if the login is missing or wrong. It may block.
    pub fn grants(&self, headers: &HeaderMap) -> Option<Grants> {
        let Some(logins) = &self.logins else { return Some(None) };
        let given = BASE64_STANDARD.decode(text(headers, header::AUTHORIZATION)?.strip_prefix("Basic ")?).ok()?;
        let (name, password) = str::from_utf8(&given).ok()?.split_once(':')?;
        match logins.find(name).ok().filter(|(verifier, _)| verifier.accepts(password))?.1 {
            Access::Role(name) => Some(Some(logins.session.catalog().roles().ok()?.remove(&name)?.grants)),
            _ => Some(None),
        }
    }
}
