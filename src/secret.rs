//! Keeps passwords and keys out of what weir shows and stores.

use std::borrow::Cow;
use std::sync::LazyLock;

use parking_lot::RwLock;
use regex::Regex;

/// The ends of the names of options whose values are secret.
const NAMES: &str = r"(?:password|secret|token|_key|key_id|key\.pem|_sas|signature|credential|connection_string|\bsig)";

/// A secret shorter than this could be an ordinary word, so it is hidden only where its place gives it away.
const DISTINCTIVE_BYTES: usize = 12;

static PLACES: LazyLock<Regex> = LazyLock::new(|| {
    let places = [
        r#"\bpostgres(?:ql)?://[^\s:/'"]*:(?:\$\{env:[^}]*\}@|\d{1,5}(?:[/?]|\s|'|$)|((?:[^'\n]|'')+)@)"#.to_owned(),
        // A password may hold anything, so it is all up to the last `@` of its string. A port and a path are none.
        r#"://[^\s:/@'"]*:(?:\$\{env:[^}]*\}@|\d{1,5}(?:[/?,]|\s|'|$)|((?:[^'"\n]|'')+)@)"#.to_owned(),
        r#"\bhttps?://([^\s:/@'"]+)@"#.to_owned(),
        format!(r#"[?&][\w.-]*?(?:{NAMES}|key|auth)=([^\s&'"`]+)"#),
        format!(
            r#"(?:\bpassword|\bsecret_access_key|\.[\w.]*?{NAMES}|\bsig)['"`]?\s*=?\s*(?:'((?:[^'\\]|\\.|'')+)|"([^"]+))"#
        ),
        r#"(?:[.\s]password=|\.password['"`]?\s*=\s*)([^\s'",)]+)"#.to_owned(),
    ];
    Regex::new(&format!("(?i){}", places.join("|"))).expect("the pattern is valid")
});

static KNOWN: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// Whether an option with this name holds a secret.
pub fn is_secret(option: &str) -> bool {
    !places(&format!(".{option} = 'x'")).is_empty()
}

/// Has `secret` hidden wherever it turns up, as in a server's answer.
pub fn remember(secret: &str) {
    if secret.len() >= DISTINCTIVE_BYTES && !KNOWN.read().iter().any(|known| known == secret) {
        KNOWN.write().push(secret.to_owned());
    }
}

fn places(text: &str) -> Vec<std::ops::Range<usize>> {
    // Most text has no sign of one, and compiling the pattern would slow every start.
    let lower = text.to_ascii_lowercase();
    if !["://", "password", "secret", "token", "key", "sas", "sig", "connection_"]
        .iter()
        .any(|sign| lower.contains(sign))
    {
        return Vec::new();
    }
    let secrets = PLACES.captures_iter(text).filter_map(|found| found.iter().skip(1).flatten().next());
    secrets.filter(|it| !it.as_str().starts_with("${")).map(|it| it.range()).collect()
}

/// `text` with a star for each byte of each password or key in it.
pub fn hide_secrets(text: &str) -> Cow<'_, str> {
    let mut hidden = Cow::Borrowed(text);
    let known: Vec<_> =
        KNOWN.read().iter().flat_map(|it| text.match_indices(it).map(|(at, it)| at..at + it.len())).collect();
    for range in places(text).into_iter().chain(known) {
        hidden.to_mut().replace_range(range.clone(), &"*".repeat(range.len()));
    }
    hidden
}

/// Bytes that nobody can guess.
pub fn random_bytes<const N: usize>() -> crate::Result<[u8; N]> {
    let mut bytes = [0; N];
    ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut bytes)
        .map(|()| bytes)
        .map_err(|error| crate::Error::io("get random numbers", error))
}

#[test]
fn secrets_are_hidden_wherever_they_stand() {
    for text in [
        "'postgres://u:ZZ/ZZ@host/db'",
        "'postgres://u:ZZ Z''Z@host:5432/db'",
        "'postgres://me@corp:ZZ@host/db' 'postgres://u:Z\"Z@host' 'postgres://u:123,ZZ@host'",
        "'https://ZZZ@host/a.csv'",
        "'https://host/a.csv?apikey=ZZ&key=ZZ&sig=ZZ'",
        "secret_access_key = 'ZZ', 's3.session_token' 'ZZ'",
        "location = 'host=h password=ZZ'",
        "kafka.sasl.password = ZZ, x = 1",
        "CREATE ROLE r PASSWORD 'ZZ",
    ] {
        assert!(!hide_secrets(text).contains('Z'), "{}", hide_secrets(text));
    }
    for text in [
        "'http://host:8080/a@b.csv'",
        "tcp://h:1 and a@b",
        "'postgres://u:${env:P}@h/d'",
        "SELECT password, key FROM t",
    ] {
        assert_eq!(hide_secrets(text), text);
    }
}
