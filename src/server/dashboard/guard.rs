//! Which requests the dashboard answers.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use axum::http::{HeaderMap, HeaderName, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::digest::{SHA256, digest};

use crate::catalog::Entry;
use crate::server::{Logins, log_failed_login};
use crate::session::Access;

/// The tables whose results a role may see, each with its definition now. `None` for everything.
pub type Grants = Option<BTreeMap<(String, String), Entry>>;

pub struct Guard {
    /// What it may be called, beside any IP address.
    pub names: Vec<String>,
    /// `None` where no login is needed.
    pub logins: Option<Logins>,
    /// What a request must carry, where that takes the place of a login.
    pub token: Option<String>,
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

impl Guard {
    /// The refusal, if another site has made a browser send the request, directly or by DNS rebinding.
    pub fn refuse_other_sites(&self, headers: &HeaderMap) -> Option<Response> {
        let host = text(headers, header::HOST).unwrap_or_default();
        let name = host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).map_or(host, |(name, _)| name);
        let is_own = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || self.names.iter().any(|own| own.eq_ignore_ascii_case(name));
        let origin = text(headers, header::ORIGIN).map(|origin| origin.split_once("://").map(|(_, host)| host));
        let cause = if !is_own {
            "weir does not answer to this host name: use its address, or give the name to --ui\n"
        } else if origin.is_some_and(|origin| origin != Some(host)) {
            "weir does not answer the pages of other sites\n"
        } else {
            return None;
        };
        Some((StatusCode::FORBIDDEN, cause).into_response())
    }

    /// The refusal, if the request lacks the token. The metrics need none, nor do the page's scripts and styles.
    pub fn refuse_without_token(&self, address: &Uri, headers: &HeaderMap) -> Option<Response> {
        const OPEN: [&str; 5] = ["/metrics", "/page.css", "/charts.js", "/result.js", "/dashboard.js"];
        let token = self.token.as_ref()?;
        let in_address = address.query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("token="));
        let given = in_address.or_else(|| text(headers, header::AUTHORIZATION)?.strip_prefix("Bearer "));
        // The time that comparing two digests takes says nothing of the token.
        let hash = |text: &str| digest(&SHA256, text.as_bytes()).as_ref().to_vec();
        if OPEN.contains(&address.path()) || given.map(hash) == Some(hash(token)) {
            return None;
        }
        let cause = "open the address that weir printed at its start, with its token\n";
        Some((StatusCode::FORBIDDEN, cause).into_response())
    }

    /// `None` if the login is missing or wrong. It may block.
    pub fn grants(&self, headers: &HeaderMap, peer: SocketAddr) -> Option<Grants> {
        let Some(logins) = &self.logins else { return Some(None) };
        let given = BASE64_STANDARD.decode(text(headers, header::AUTHORIZATION)?.strip_prefix("Basic ")?).ok()?;
        let (name, password) = str::from_utf8(&given).ok()?.split_once(':')?;
        let (verifier, access) = logins.find(name).ok()?;
        if !verifier.accepts(password) {
            log_failed_login("the dashboard", name, peer);
            return None;
        }
        let Access::Role(role) = access else { return Some(None) };
        let catalog = logins.session.catalog();
        // Grants first, so that the grant of a new table is never paired with the definition of an old one.
        let granted = catalog.roles().ok()?.remove(&role)?.grants;
        let definitions = catalog.all_definitions().ok()?;
        let stored =
            definitions.into_iter().filter(|it| !it.create.temporary).map(|it| ((it.schema, it.name), it.entry));
        Some(Some(stored.filter(|(table, _)| granted.contains(table)).collect()))
    }
}
