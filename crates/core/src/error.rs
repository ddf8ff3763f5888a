//! The one error type: a cause, the place in the SQL where there is one, and the way out.

use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::Arc;

use arrow::error::ArrowError;
use datafusion_common::{DataFusionError, SchemaError};
use sqlparser::parser::ParserError;

use crate::secret::hide_secrets;

/// A result whose error is weir's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a statement failed.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, Default)]
struct Details {
    message: String,
    help: Option<String>,
    pointer: Pointer,
    interrupted: bool,
}

/// What is known of the place that an error is about.
#[derive(Clone, Debug, Default)]
pub enum Pointer {
    /// Nothing narrower than the statement.
    #[default]
    Statement,
    /// The first token of the statement that reads like this.
    Word(String),
    /// The token at this line and column.
    Token(u64, u64),
    /// The input, which the message names, and not the SQL.
    Data,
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
    /// An error with this cause.
    pub fn new(message: impl Into<String>) -> Self {
        Self(Box::new(Details { message: hide_secrets(&message.into()).into(), ..Details::default() }))
    }

    /// Adds the way out.
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(hide_secrets(&help.into()).into());
        self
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
        self.0.interrupted
    }

    #[doc(hidden)]
    pub fn interrupted() -> Self {
        let mut error = Self::in_data("stopped before the end of the input");
        error.0.interrupted = true;
        error
    }

    #[doc(hidden)]
    pub fn in_data(message: impl Into<String>) -> Self {
        Self::new(message).pointing(Pointer::Data)
    }

    /// An error from outside, such as the system's, with what was being done.
    #[doc(hidden)]
    pub fn io(action: impl Display, cause: impl Display) -> Self {
        Self::in_data(format!("cannot {action}: {cause}"))
    }

    /// `name` is no known `kind` of thing. The nearest of `known` is offered.
    #[doc(hidden)]
    pub fn unknown<S: AsRef<str>>(kind: &str, name: &str, known: impl IntoIterator<Item = S>) -> Self {
        let error = Self::new(format!("unknown {kind} `{name}`")).at_word(name);
        let mut known: Vec<String> = known.into_iter().map(|name| name.as_ref().to_owned()).collect();
        known.dedup();
        let distance = |other: &&String| strsim::damerau_levenshtein(name, other);
        match known.iter().min_by_key(distance) {
            Some(nearest) if distance(&nearest) <= name.len().div_ceil(3) => {
                error.with_help(format!("did you mean `{nearest}`?"))
            }
            Some(_) if known.len() <= 30 => error.with_help(format!("the choices are {}", known.join(", "))),
            _ => error,
        }
    }

    /// Points at `word` in the statement, unless something narrower is known.
    #[doc(hidden)]
    pub fn at_word(self, word: &str) -> Self {
        match self.0.pointer {
            Pointer::Statement => self.pointing(Pointer::Word(word.to_owned())),
            _ => self,
        }
    }

    /// Says that the error arose in a call of `name`, and points there.
    #[doc(hidden)]
    pub fn in_function(mut self, name: &str) -> Self {
        if !self.0.message.starts_with("function `") {
            self.0.message = format!("function `{name}`: {}", self.0.message);
        }
        self.pointing(Pointer::Word(name.to_owned()))
    }

    #[doc(hidden)]
    pub fn pointing(mut self, pointer: Pointer) -> Self {
        self.0.pointer = pointer;
        self
    }

    #[doc(hidden)]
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
        self.help().map_or(Ok(()), |help| write!(f, " ({help})"))
    }
}

impl std::error::Error for Error {}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::in_data(format!("internal error: {error}"))
    }
}

impl Error {
    /// DataFusion names what it lacks by a dump of the syntax, of which the first word is enough.
    fn unsupported(what: &str) -> Self {
        let leads = ["ast node in sqltorel: ", "ast node ", "logical expression "];
        let Some((_, dump)) = leads.iter().find_map(|lead| what.split_once(lead)) else {
            return Self::new(format!("not supported: {what}"));
        };
        match dump.split(|letter: char| !letter.is_alphanumeric()).next().unwrap_or_default() {
            "InSubquery" | "Exists" | "OuterReferenceColumn" | "ScalarSubquery" => {
                Self::new("a subquery cannot stand here").with_help("compute it in FROM, and join it")
            }
            "Lambda" => Self::new("this function takes no lambda").at_word("->"),
            node => Self::new(format!("weir has no {}", node.to_uppercase())).at_word(node),
        }
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        let first = error.iter().next().unwrap_or(&error);
        let root = first.find_root();
        let converted = match root {
            DataFusionError::External(inner) => match inner.downcast_ref::<Self>() {
                Some(own) => return own.clone(),
                None => Self::new(inner.to_string()),
            },
            DataFusionError::SchemaError(inner, _) => match inner.as_ref() {
                SchemaError::FieldNotFound { field, valid_fields } => match &field.relation {
                    Some(_) => Self::unknown("column", &field.flat_name(), valid_fields.iter().map(|c| c.flat_name()))
                        .pointing(Pointer::Word(field.name.clone())),
                    None => Self::unknown("column", &field.name, valid_fields.iter().map(|column| &column.name)),
                },
                SchemaError::AmbiguousReference { field } => Self::new(format!("`{}` is ambiguous", field.name))
                    .with_help("put its table's name before it")
                    .at_word(&field.name),
                other => Self::new(other.to_string()),
            },
            DataFusionError::NotImplemented(what) => Self::unsupported(what),
            DataFusionError::ArrowError(inner, _) => Self::new(match inner.as_ref() {
                ArrowError::DivideByZero => "division by zero".to_owned(),
                ArrowError::CastError(cause) | ArrowError::ParseError(cause) => cause.clone(),
                other => other.to_string(),
            }),
            other => Self::new(other.message()),
        };
        match first.diagnostic().and_then(|diagnostic| diagnostic.span) {
            Some(span) => converted.pointing(Pointer::Token(span.start.line, span.start.column)),
            None => converted,
        }
    }
}

impl From<ParserError> for Error {
    fn from(error: ParserError) -> Self {
        let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = error else {
            return Self::new("the statement is nested too deeply")
                .with_help("check its parentheses, or split it up with views");
        };
        // The parser gives the place only inside its message. It gives none at the end of the text.
        let (message, place) = message.split_once(" at Line: ").unwrap_or((&message, ""));
        let number = |text: &str| text.parse().unwrap_or(u64::MAX);
        let (line, column) = place.split_once(", Column: ").unwrap_or_default();
        let message = message.replace("Expected:", "expected").replace("found: EOF", "found the end of the statement");
        Self::new(message.replace("found:", "found")).pointing(Pointer::Token(number(line), number(column)))
    }
}
