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
        r#"://[^\s:/@'"]*:(?:\$\{env:[^}]*\}|([^\s/'"]+))@"#.to_owned(),
        format!(r#"[?&][\w.-]*?{NAMES}=([^\s&'"]+)"#),
        format!(r#"(?:\bpassword|\.[\w.]*?{NAMES}|\bsig)['"`]?\s*=?\s*(?:'((?:[^'\\]|\\.|'')+)'|"([^"]+)")"#),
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
