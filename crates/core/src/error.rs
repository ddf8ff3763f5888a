//! The one error type: a kind, a cause, the place in the SQL where there is one, and help.

use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::Arc;

use crate::secret::hide_secrets;

/// The help for an unknown name lists the known ones, if there are no more than this.
const MAX_LISTED_CHOICES: usize = 30;

/// A result whose error is weir's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a statement failed.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    help: Option<String>,
    pointer: Pointer,
    /// Whether the message already names the function that failed.
    names_function: bool,
}

/// What sort of thing went wrong. Programs decide by this, since the words of a message may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The SQL parser did not accept the statement.
    Syntax,
    /// There is no table, stream or view of that name.
    UnknownTable,
    /// There is no column of that name.
    UnknownColumn,
    /// There is no schema, function, option, type or the like of that name.
    UnknownName,
    /// No file matches a path or pattern.
    NoMatchingFile,
    /// The role may not do that.
    PermissionDenied,
    /// The fault is in the input or in stored data, and not in the SQL.
    Data,
    /// A file, a connection or a server could not be read or written.
    Io,
    /// Work that had an end was stopped before it.
    Interrupted,
    /// A fault in weir itself.
    Internal,
    /// Anything else, such as a statement that weir cannot run or an expression that fails.
    Other,
}

/// What is known of the place that an error is about. The layer that has the script turns it into a [`Place`].
#[derive(Clone, Debug)]
pub enum Pointer {
    /// Nothing narrower than the statement.
    Statement,
    /// The first token of the statement that reads like this.
    Word(String),
    /// The token at this line and column.
    Token(u64, u64),
    /// The input, which the message names, and not the SQL.
    Data,
    /// The place has been found.
    Placed(Place),
}

/// A stretch of a script as it was written, before any `${…}` was replaced.
#[derive(Clone, Debug)]
pub struct Place {
    /// The script's name.
    pub script: Arc<str>,
    /// The script's whole text, with stars for its passwords and keys.
    pub text: Arc<str>,
    /// The bytes of `text` that are at fault.
    pub range: Range<usize>,
}

impl Place {
    /// The line and column at which the stretch starts, both from 1.
    pub fn line_and_column(&self) -> (usize, usize) {
        let before = &self.text[..self.range.start];
        let line = before.rsplit('\n').next().unwrap_or_default();
        (before.matches('\n').count() + 1, line.chars().count() + 1)
    }
}

impl Error {
    /// An error with this cause, of the kind [`ErrorKind::Other`]. Passwords and keys in it are replaced by stars.
    pub fn new(message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind: ErrorKind::Other,
            message: hide_secrets(&message.into()).into(),
            help: None,
            pointer: Pointer::Statement,
            names_function: false,
        }))
    }

    /// An error in the input or in stored data. The message should name the input, as no place in the SQL is shown.
    pub fn in_data(message: impl Into<String>) -> Self {
        Self::new(message).with_kind(ErrorKind::Data).pointing(Pointer::Data)
    }

    /// An error from the system or from a server, which reads "cannot `action`: `cause`".
    pub fn io(action: impl Display, cause: impl Display) -> Self {
        Self::in_data(format!("cannot {action}: {cause}")).with_kind(ErrorKind::Io)
    }

    /// The error of work that was stopped before its end.
    pub fn interrupted() -> Self {
        Self::in_data("stopped before the end of the input").with_kind(ErrorKind::Interrupted)
    }

    /// Sets the kind.
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Adds the way out.
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(hide_secrets(&help.into()).into());
        self
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The cause.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The way out, where one is known.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    /// The SQL that is at fault.
    pub fn place(&self) -> Option<&Place> {
        match &self.0.pointer {
            Pointer::Placed(place) => Some(place),
            _ => None,
        }
    }

    /// Whether work that had an end was stopped before it.
    pub fn is_interrupted(&self) -> bool {
        self.kind() == ErrorKind::Interrupted
    }
}

/// For weir's own crates. These are no part of the library's API.
#[doc(hidden)]
impl Error {
    /// An invariant of weir's own was broken.
    pub fn internal(cause: impl Display) -> Self {
        Self::in_data(format!("internal error: {cause}")).with_kind(ErrorKind::Internal)
    }

    /// There is no `noun` called `name`. The help offers the nearest of the `known` names, or lists them.
    pub fn unknown<S: AsRef<str>>(noun: &str, name: &str, known: impl IntoIterator<Item = S>) -> Self {
        let error = Self::new(format!("unknown {noun} `{name}`")).with_kind(ErrorKind::UnknownName).at_word(name);
        let mut known: Vec<String> = known.into_iter().map(|name| name.as_ref().to_owned()).collect();
        known.dedup();
        let distance = |other: &str| strsim::damerau_levenshtein(name, other);
        let Some(nearest) = known.iter().min_by_key(|other| distance(other)) else {
            return error;
        };
        if distance(nearest) <= name.len().div_ceil(3) {
            error.with_help(format!("did you mean `{nearest}`?"))
        } else if known.len() <= MAX_LISTED_CHOICES {
            error.with_help(format!("the choices are {}", known.join(", ")))
        } else {
            error
        }
    }

    /// [`Self::unknown`] for a column.
    pub fn unknown_column<S: AsRef<str>>(name: &str, known: impl IntoIterator<Item = S>) -> Self {
        Self::unknown("column", name, known).with_kind(ErrorKind::UnknownColumn)
    }

    /// Points at `word` in the statement, unless something narrower is known.
    pub fn at_word(self, word: &str) -> Self {
        match self.0.pointer {
            Pointer::Statement => self.pointing(Pointer::Word(word.to_owned())),
            _ => self,
        }
    }

    /// A call of the function `name` is not valid. The message reads "function `name` `predicate`".
    pub fn bad_call(name: &str, predicate: impl Display) -> Self {
        let mut error = Self::new(format!("function `{name}` {predicate}")).at_word(name);
        error.0.names_function = true;
        error
    }

    /// Says that the error arose in a call of `name`, and points there. Of nested calls, the message names the
    /// innermost.
    pub fn in_function(mut self, name: &str) -> Self {
        if !self.0.names_function {
            self.0.message = format!("function `{name}`: {}", self.0.message);
            self.0.names_function = true;
        }
        self.pointing(Pointer::Word(name.to_owned()))
    }

    /// Replaces what is known of the place.
    pub fn pointing(mut self, pointer: Pointer) -> Self {
        self.0.pointer = pointer;
        self
    }

    /// What is known of the place.
    pub fn pointer(&self) -> &Pointer {
        &self.0.pointer
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(place) = self.place() {
            let (line, column) = place.line_and_column();
            write!(f, "{}:{line}:{column}: ", place.script)?;
        }
        write!(f, "{}", self.message())?;
        if let Some(help) = self.help() {
            write!(f, " ({help})")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}
