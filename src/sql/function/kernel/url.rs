//! URLs as `java.net.URI` takes them apart: each part as it was written, with nothing decoded or normalised.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::{Entry, Returns};
use crate::Error;

pub const KERNELS: &[Entry] = &[
    ("parse_url", Returns::Text, |args| {
        let text = args.text(0);
        let part = args.text(1);
        let key = (args.len() > 2).then(|| args.text(2));
        args.map(|row| {
            if key.is_some() && part(row) != "QUERY" {
                return Ok(None);
            }
            let url = Url::parse(text(row)).ok_or_else(|| {
                Error::new(format!("'{}' is no valid URL", text(row))).with_help("use try_parse_url, which gives NULL")
            })?;
            Ok(match &key {
                Some(key) => url.parameter(key(row)),
                None => url.part(part(row)),
            })
        })
    }),
    ("url_decode", Returns::Text, |args| {
        let text = args.text(0);
        args.map(|row| {
            if !has_whole_escapes(text(row)) {
                return Err(Error::new(format!("'{}' has a `%` without two hexadecimal digits", text(row)))
                    .with_help("use try_url_decode, which gives NULL"));
            }
            let spaced = text(row).replace('+', " ");
            Ok(Some(percent_encoding::percent_decode_str(&spaced).decode_utf8_lossy().into_owned()))
        })
    }),
];

fn has_whole_escapes(text: &str) -> bool {
    text.split('%').skip(1).all(|after| after.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2)
}

#[derive(Default)]
struct Url<'a> {
    scheme: Option<&'a str>,
    authority: Option<&'a str>,
    /// The path with its query. `None` in a URL such as `mailto:someone`.
    file: Option<&'a str>,
    fragment: Option<&'a str>,
}

impl<'a> Url<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let is_illegal = |it: char| it.is_control() || it.is_whitespace() || "\"<>\\^`{|}".contains(it);
        if text.contains(is_illegal) || !has_whole_escapes(text) || text.matches('#').count() > 1 {
            return None;
        }
        let mut url = Self::default();
        let mut rest = text;
        if let Some((before, fragment)) = rest.split_once('#') {
            url.fragment = Some(fragment);
            rest = before;
        }
        if let Some((scheme, after)) = rest.split_once(':').filter(|(scheme, _)| !scheme.contains(['/', '?'])) {
            let is_word = scheme.bytes().all(|it| it.is_ascii_alphanumeric() || b"+-.".contains(&it));
            if !is_word || !scheme.starts_with(|it: char| it.is_ascii_alphabetic()) || after.is_empty() {
                return None;
            }
            url.scheme = Some(scheme);
            if !after.starts_with('/') {
                return Some(url);
            }
            rest = after;
        }
        if let Some(after) = rest.strip_prefix("//") {
            if after.is_empty() && url.fragment.is_none() {
                return None;
            }
            let (authority, file) = after.split_at(after.find(['/', '?']).unwrap_or(after.len()));
            url.authority = Some(authority).filter(|it| !it.is_empty());
            rest = file;
        }
        url.file = Some(rest);
        let has_brackets = |part: Option<&str>| part.is_some_and(|it| it.contains(['[', ']']));
        let has_stray_brackets =
            has_brackets(url.part("PATH")) || (has_brackets(url.authority) && url.server().is_none());
        (!has_stray_brackets).then_some(url)
    }

    fn part(&self, name: &str) -> Option<&'a str> {
        match name {
            "AUTHORITY" => self.authority,
            "FILE" => self.file,
            "HOST" => Some(self.server()?.1),
            "PATH" => self.file?.split('?').next(),
            "PROTOCOL" => self.scheme,
            "QUERY" => Some(self.file?.split_once('?')?.1),
            "REF" => self.fragment,
            "USERINFO" => self.server()?.0,
            _ => None,
        }
    }

    fn parameter(&self, key: &str) -> Option<&'a str> {
        self.part("QUERY")?.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }

    /// The user and the host, if the authority names a host of the Internet.
    fn server(&self) -> Option<(Option<&'a str>, &'a str)> {
        let authority = self.authority?;
        let (user, address) = authority.split_once('@').map_or((None, authority), |(user, rest)| (Some(user), rest));
        let host = match address.rsplit_once(':') {
            Some((host, port)) if port.bytes().all(|it| it.is_ascii_digit()) => host,
            _ => address,
        };
        is_host(host).then_some((user, host))
    }
}

fn is_host(host: &str) -> bool {
    if let Some(address) = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        return address.parse::<Ipv6Addr>().is_ok();
    }
    let name = host.strip_suffix('.').unwrap_or(host);
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-')
    };
    let ends_in_word =
        name.rsplit_once('.').is_none_or(|(_, last)| last.starts_with(|it: char| it.is_ascii_alphabetic()));
    host.parse::<Ipv4Addr>().is_ok() || (name.split('.').all(is_label) && ends_in_word)
}
