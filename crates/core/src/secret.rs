//! Keeps passwords and keys out of what weir shows and stores.

use std::borrow::Cow;
use std::sync::LazyLock;

use parking_lot::RwLock;
use regex::Regex;

/// A name that has one of these anywhere in it is that of a secret.
const SECRET_STEMS: [&str; 12] = [
    "password",
    "passwd",
    "passphrase",
    "secret",
    "token",
    "signature",
    "credential",
    "connection_string",
    "connectionstring",
    "authorization",
    "bearer",
    "jaas",
];

/// A name is also that of a secret if one of its words is among these, or ends in `key`.
const SECRET_WORDS: [&str; 7] = ["sas", "sig", "auth", "pass", "pwd", "jwt", "hmac"];

/// A name that ends in one of these words says where a secret is, or how it is used, and is no secret itself.
const HARMLESS_ENDINGS: &str = "location path file url uri endpoint enabled method mechanism algorithm type scope \
    name ms seconds delimiter";

/// A name that starts with one of these words is that of a switch, and not of a secret.
const HARMLESS_BEGINNINGS: [&str; 5] = ["skip", "use", "enable", "disable", "allow"];

/// The ends of dotted names that are secret wherever they stand, and not only among a server's options.
const SECRET_SUFFIXES: &str = r"(?:password|secret|token|_key|key_id|key\.pem|_sas|credential|connection_string|\bsig)";

/// A secret shorter than this could be an ordinary word, so it is hidden only where its place gives it away.
const DISTINCTIVE_BYTES: usize = 12;

/// Finds the secrets that their surroundings give away, such as the password in a URL. Each is a capture group.
static IN_CONTEXT: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r#"\bpostgres(?:ql)?://[^\s:/'"]*:(?:\$\{env:[^}]*\}@|\d{1,5}(?:[/?]|\s|'|$)|((?:[^'\n]|'')+)@)"#.to_owned(),
        // A password may hold anything, so it is all up to the last `@` of its string. A port and a path are none.
        r#"://[^\s:/@'"]*:(?:\$\{env:[^}]*\}@|\d{1,5}(?:[/?,]|\s|'|$)|((?:[^'"\n]|'')+)@)"#.to_owned(),
        r#"\bhttps?://([^\s:/@'"]+)@"#.to_owned(),
        format!(
            r#"(?:\bpassword|\bsecret_access_key|\.[\w.]*?{SECRET_SUFFIXES}|\bsig)['"`]?\s*=?\s*(?:'((?:[^'\\]|\\.|'')+)|"([^"]+))"#
        ),
        r#"(?:[.\s]password=|\.password['"`]?\s*=\s*)([^\s'",)]+)"#.to_owned(),
    ];
    Regex::new(&format!("(?i){}", patterns.join("|"))).expect("the pattern is valid")
});

/// A name and its value: in the query of a URL, or as an option for a server. [`is_secret`] judges the name.
static SETTINGS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    let in_query = r#"[?&]([\w.-]+)=([^\s&'"`]+)"#;
    let option = concat!(
        r"(?i)\b(?:s3|gcs|azure|kafka|postgres|fs)\.([\w.-]+)",
        r#"(?:['"`]?\s*=\s*|['"`]\s*|\s+)(?:'((?:[^'\\]|\\.|'')+)|"([^"]+))"#
    );
    [in_query, option].map(|pattern| Regex::new(pattern).expect("the pattern is valid"))
});

/// The secrets that were passed to [`remember`].
static KNOWN_SECRETS: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// The options that registered connectors call secret.
static DECLARED_SECRETS: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// For each option of a registered connector, the pattern that finds its name and its value in SQL.
static WATCHED_OPTIONS: RwLock<Vec<Regex>> = RwLock::new(Vec::new());

/// Has [`is_secret`] hold for the option `name` from now on, whatever the name looks like.
pub fn declare_secret_option(name: &str) {
    let name = name.to_ascii_lowercase();
    let mut declared = DECLARED_SECRETS.write();
    if !declared.contains(&name) {
        declared.push(name);
    }
}

/// Has the value of the option `name` hidden in SQL if [`is_secret`] holds for it. A name that ends in `.` stands for
/// all that start with it.
pub fn watch_option(name: &str) {
    let rest = if name.ends_with('.') { r"[\w.-]+" } else { "" };
    let value = r#"(?:['"`]?\s*=\s*|['"`]\s*|\s+)(?:'((?:[^'\\]|\\.|'')+)|"([^"]+))|['"`]?\s*=\s*([^\s'",)]+)"#;
    let pattern = format!(r"(?i)\b({}{rest})(?:{value})", regex::escape(name));
    let mut watched = WATCHED_OPTIONS.write();
    if watched.iter().all(|known| known.as_str() != pattern)
        && let Ok(pattern) = Regex::new(&pattern)
    {
        watched.push(pattern);
    }
}

/// Whether an option with this name holds a secret.
pub fn is_secret(option: &str) -> bool {
    let name = option.to_ascii_lowercase();
    if DECLARED_SECRETS.read().contains(&name) {
        return true;
    }
    let words: Vec<&str> = name.split(['.', '_', '-']).collect();
    let is_switch = words.iter().take(2).any(|word| HARMLESS_BEGINNINGS.contains(word));
    let is_about_one = HARMLESS_ENDINGS.split_whitespace().any(|ending| words.last() == Some(&ending));
    // Google's and libpq's names for the path of a file.
    let is_path = name.ends_with("application_credentials") || name.ends_with("sslkey");
    if is_switch || is_about_one || is_path {
        return false;
    }
    SECRET_STEMS.iter().any(|stem| name.contains(stem))
        || words.iter().any(|word| SECRET_WORDS.contains(word) || word.ends_with("key"))
}

/// Has `secret` hidden wherever it turns up, as in a server's answer.
pub fn remember(secret: &str) {
    if secret.len() >= DISTINCTIVE_BYTES && !KNOWN_SECRETS.read().iter().any(|known| known == secret) {
        KNOWN_SECRETS.write().push(secret.to_owned());
    }
}

/// The byte ranges of the secrets that can be told by what surrounds them in `text`.
fn find_secrets(text: &str) -> Vec<std::ops::Range<usize>> {
    // Most text has no sign of one, and compiling the pattern would slow every start.
    let lower = text.to_ascii_lowercase();
    let has = |signs: &[&str]| signs.iter().any(|sign| lower.contains(sign));
    let mut secrets = Vec::new();
    if has(&["://", "password", "secret", "token", "key", "sas", "sig", "credential", "connection_"]) {
        secrets.extend(IN_CONTEXT.captures_iter(text).filter_map(|found| found.iter().skip(1).flatten().next()));
    }
    if has(&["?", "&", "s3.", "gcs.", "azure.", "kafka.", "postgres.", "fs."]) {
        for found in SETTINGS.iter().flat_map(|pattern| pattern.captures_iter(text)) {
            let Some(value) = found.iter().skip(2).flatten().next() else { continue };
            // `code` is Azure's name for the key of a function, and also an everyday parameter.
            let is_long_code = found[1].eq_ignore_ascii_case("code") && value.len() >= 2 * DISTINCTIVE_BYTES;
            if is_secret(&found[1]) || is_long_code {
                secrets.push(value);
            }
        }
    }
    for pattern in WATCHED_OPTIONS.read().iter() {
        for found in pattern.captures_iter(text).filter(|found| is_secret(&found[1])) {
            secrets.extend(found.iter().skip(2).flatten().next());
        }
    }
    // A reference to a variable shows nothing.
    secrets.retain(|secret| !secret.as_str().starts_with("${"));
    secrets.iter().map(|secret| secret.range()).collect()
}

/// `text` with a star for each byte of each password or key in it.
pub fn hide_secrets(text: &str) -> Cow<'_, str> {
    let mut ranges = find_secrets(text);
    for secret in KNOWN_SECRETS.read().iter() {
        ranges.extend(text.match_indices(secret).map(|(start, _)| start..start + secret.len()));
    }
    let mut hidden = Cow::Borrowed(text);
    for range in ranges {
        hidden.to_mut().replace_range(range.clone(), &"*".repeat(range.len()));
    }
    hidden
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
        "'s3.sse_customer_key_base64' = 'ZZ', 'kafka.sasl.oauthbearer.config' = 'a=ZZ', 'fs.s3a.secret.key' 'ZZ'",
        "'https://host/a.csv?X-Amz-Signature=ZZ&jwt=ZZ&access_token_v2=ZZ'",
    ] {
        assert!(!hide_secrets(text).contains('Z'), "{}", hide_secrets(text));
    }
    for text in [
        "'http://host:8080/a@b.csv'",
        "tcp://h:1 and a@b",
        "'postgres://u:${env:P}@h/d'",
        "SELECT password, key FROM t WHERE t.key = 'a'",
        "'s3.skip_signature' = 'true', 'kafka.ssl.key.location' = 'a.pem', 'https://host/a.csv?code=NO&author=me'",
    ] {
        assert_eq!(hide_secrets(text), text);
    }
}
