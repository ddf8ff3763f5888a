//! Keeps passwords and keys out of what weir shows and stores.
//!
//! This module knows the words that name credentials everywhere, and where a URL has its password. Each connector
//! declares what is its own, as [`SecretRule`]s. Those hold for the whole process, since any error may quote SQL.

use std::borrow::Cow;
use std::sync::{LazyLock, OnceLock};

use parking_lot::RwLock;
use regex::{Match, Regex};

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
const SECRET_SUFFIXES: &str = r"(?:password|secret|token|_key|key_id|_sas|credential|connection_string|\bsig)";

/// A secret shorter than this could be an ordinary word, so it is hidden only where its place gives it away.
const DISTINCTIVE_BYTES: usize = 12;

/// What follows the name of an option whose value is in quotes. The value is one of two capture groups.
const QUOTED_VALUE: &str = r#"(?:['"`]?\s*=\s*|['"`]\s*|\s+)(?:'((?:[^'\\]|\\.|'')+)|"([^"]+))"#;

/// Finds the secrets that their surroundings give away, such as the password in a URL. Each is a capture group.
static IN_CONTEXT: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        // A password may hold anything, so it is all up to the last `@` of its string. A port and a path are none.
        r#"://[^\s:/@'"]*:(?:\$\{env:[^}]*\}@|\d{1,5}(?:[/?,]|\s|'|$)|((?:[^'"\n]|'')+)@)"#.to_owned(),
        format!(r#"(?:\bpassword|\.[\w.]*?{SECRET_SUFFIXES}|\bsig)['"`]?\s*=?\s*(?:'((?:[^'\\]|\\.|'')+)|"([^"]+))"#),
        r#"(?:[.\s]password=|\.password['"`]?\s*=\s*)([^\s'",)]+)"#.to_owned(),
    ];
    Regex::new(&format!("(?i){}", patterns.join("|"))).expect("the pattern is valid")
});

/// A name and its value in the query of a URL. [`is_secret`] judges the name.
static IN_QUERY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"[?&]([\w.-]+)=([^\s&'"`]+)"#).expect("the pattern is valid"));

/// What a connector knows of where its secrets stand in SQL and in messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SecretRule {
    /// Options start with this prefix, in lower case. A quoted value is hidden if the rest of the name is a secret's.
    OptionPrefix(&'static str),
    /// An option whose name ends in this holds the path of a file, though the name looks like a secret's.
    PathOption(&'static str),
    /// What a regular expression captures is hidden. It ignores case.
    Pattern {
        /// Text in lower case that every match has. The expression is compiled only once that turns up.
        sign: &'static str,
        /// The expression. In each match, the first group that takes part is the secret.
        regex: &'static str,
    },
}

/// Finds the secrets of one [`SecretRule`] in text.
struct Finder {
    sign: &'static str,
    pattern: String,
    /// Whether the first group is a name, which decides whether the next is a secret.
    captures_name: bool,
    compiled: OnceLock<Regex>,
}

static FINDERS: RwLock<Vec<Finder>> = RwLock::new(Vec::new());

/// The endings of each [`SecretRule::PathOption`].
static PATH_OPTIONS: RwLock<Vec<&str>> = RwLock::new(Vec::new());

impl SecretRule {
    /// Fails if its regular expression is not valid.
    pub fn check(self) -> Result<(), regex::Error> {
        match self {
            Self::Pattern { regex, .. } => Regex::new(regex).map(drop),
            Self::OptionPrefix(_) | Self::PathOption(_) => Ok(()),
        }
    }
}

/// Has `rule` hold from now on. It must pass its [check](SecretRule::check).
pub fn declare_rule(rule: SecretRule) {
    let (sign, pattern, captures_name) = match rule {
        SecretRule::PathOption(ending) => {
            let mut endings = PATH_OPTIONS.write();
            if !endings.contains(&ending) {
                endings.push(ending);
            }
            return;
        }
        SecretRule::OptionPrefix(prefix) => {
            (prefix, format!(r"(?i)\b{}([\w.-]+){QUOTED_VALUE}", regex::escape(prefix)), true)
        }
        SecretRule::Pattern { sign, regex } => (sign, format!("(?i){regex}"), false),
    };
    let mut finders = FINDERS.write();
    if finders.iter().all(|known| known.pattern != pattern) {
        finders.push(Finder { sign, pattern, captures_name, compiled: OnceLock::new() });
    }
}

impl Finder {
    fn find<'a>(&self, text: &'a str, secrets: &mut Vec<Match<'a>>) {
        let regex = self.compiled.get_or_init(|| Regex::new(&self.pattern).expect("the rule has been checked"));
        for found in regex.captures_iter(text) {
            if !self.captures_name {
                secrets.extend(found.iter().skip(1).flatten().next());
            } else if is_secret(&found[1]) {
                secrets.extend(found.iter().skip(2).flatten().next());
            }
        }
    }
}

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

/// Has the value of the option `name` hidden in SQL if [`is_secret`] holds for it, with quotes or without. A name that
/// ends in `.` stands for all that start with it.
pub fn watch_option(name: &str) {
    let rest = if name.ends_with('.') { r"[\w.-]+" } else { "" };
    let bare_value = r#"['"`]?\s*=\s*([^\s'",)]+)"#;
    let pattern = format!(r"(?i)\b({}{rest})(?:{QUOTED_VALUE}|{bare_value})", regex::escape(name));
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
    let is_path = PATH_OPTIONS.read().iter().any(|ending| name.ends_with(ending));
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
    if has(&["?", "&"]) {
        let of_secrets = IN_QUERY.captures_iter(text).filter(|found| is_secret(&found[1]));
        secrets.extend(of_secrets.filter_map(|found| found.get(2)));
    }
    for finder in FINDERS.read().iter().filter(|finder| lower.contains(finder.sign)) {
        finder.find(text, &mut secrets);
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
fn common_secrets_are_hidden_with_no_rule() {
    for text in [
        "'db://u:ZZ/ZZ@host/db'",
        "'db://u:ZZ Z''Z@host:5432/db'",
        "'web://host/a.csv?apikey=ZZ&key=ZZ&sig=ZZ&X-Signature=ZZ&jwt=ZZ&access_token_v2=ZZ'",
        "'store.session_token' 'ZZ'",
        "location = 'host=h password=ZZ'",
        "queue.login.password = ZZ, x = 1",
        "CREATE ROLE r PASSWORD 'ZZ",
    ] {
        assert!(!hide_secrets(text).contains('Z'), "{}", hide_secrets(text));
    }
    for text in [
        "'web://host:8080/a@b.csv'",
        "tcp://h:1 and a@b",
        "'db://u:${env:P}@h/d'",
        "SELECT password, key FROM t WHERE t.key = 'a'",
    ] {
        assert_eq!(hide_secrets(text), text);
    }
}

#[test]
fn a_rule_holds_once_it_is_declared() {
    let text = "vault.auth = 'ZZ', vault.keyfile_auth = 'a.pem', vault.key = other.key, PIN 1234";
    assert_eq!(hide_secrets(text), text);
    declare_rule(SecretRule::OptionPrefix("vault."));
    declare_rule(SecretRule::PathOption("keyfile_auth"));
    declare_rule(SecretRule::Pattern { sign: "pin", regex: r"\bpin (\d+)" });
    assert_eq!(hide_secrets(text), "vault.auth = '**', vault.keyfile_auth = 'a.pem', vault.key = other.key, PIN ****");
}
