//! Conversions between [`Error`] and the errors of DataFusion, Arrow, the SQL parser and Tokio.

use arrow::error::ArrowError;
use datafusion_common::{DataFusionError, SchemaError};
use sqlparser::parser::ParserError;

use crate::error::{Error, ErrorKind, Pointer};

/// The error comes out again unchanged, kind and all, when DataFusion's is converted back.
impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        Self::from(&error)
    }
}

impl From<&DataFusionError> for Error {
    fn from(error: &DataFusionError) -> Self {
        let first = error.iter().next().unwrap_or(error);
        let converted = match first.find_root() {
            DataFusionError::External(inner) => match inner.downcast_ref::<Self>() {
                Some(own) => return own.clone(),
                None => Self::new(inner.to_string()),
            },
            DataFusionError::SchemaError(inner, _) => from_schema_error(inner),
            DataFusionError::NotImplemented(what) => unsupported(what),
            DataFusionError::ArrowError(inner, _) => from_arrow_error(inner),
            other => Self::new(other.message()),
        };
        match first.diagnostic().and_then(|diagnostic| diagnostic.span) {
            Some(span) => converted.pointing(Pointer::Token(span.start.line, span.start.column)),
            None => converted,
        }
    }
}

fn from_schema_error(error: &SchemaError) -> Error {
    match error {
        SchemaError::FieldNotFound { field, valid_fields } if field.relation.is_some() => {
            let known = valid_fields.iter().map(|column| column.flat_name());
            Error::unknown_column(&field.flat_name(), known).pointing(Pointer::Word(field.name.clone()))
        }
        SchemaError::FieldNotFound { field, valid_fields } => {
            Error::unknown_column(&field.name, valid_fields.iter().map(|column| &column.name))
        }
        SchemaError::AmbiguousReference { field } => Error::new(format!("`{}` is ambiguous", field.name))
            .with_help("put its table's name before it")
            .at_word(&field.name),
        other => Error::new(other.to_string()),
    }
}

fn from_arrow_error(error: &ArrowError) -> Error {
    match error {
        ArrowError::DivideByZero => Error::new("division by zero"),
        ArrowError::CastError(cause) | ArrowError::ParseError(cause) => Error::new(cause),
        other => Error::new(other.to_string()),
    }
}

/// DataFusion names what it lacks by a dump of the syntax tree, of which the first word is enough.
fn unsupported(what: &str) -> Error {
    let prefixes = ["ast node in sqltorel: ", "ast node ", "logical expression "];
    let Some((_, dump)) = prefixes.iter().find_map(|prefix| what.split_once(prefix)) else {
        return Error::new(format!("not supported: {what}"));
    };
    match dump.split(|letter: char| !letter.is_alphanumeric()).next().unwrap_or_default() {
        "InSubquery" | "Exists" | "OuterReferenceColumn" | "ScalarSubquery" => {
            Error::new("a subquery cannot stand here").with_help("compute it in FROM, and join it")
        }
        "Lambda" => Error::new("this function takes no lambda").at_word("->"),
        node => Error::new(format!("weir has no {}", node.to_uppercase())).at_word(node),
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<&ArrowError> for Error {
    fn from(error: &ArrowError) -> Self {
        from_arrow_error(error)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::internal(error)
    }
}

impl From<ParserError> for Error {
    fn from(error: ParserError) -> Self {
        let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = error else {
            return Self::new("the statement is nested too deeply")
                .with_kind(ErrorKind::Syntax)
                .with_help("check its parentheses, or split it up with views");
        };
        // The parser gives the position only inside its message. It gives none at the end of the text.
        let (message, position) = message.split_once(" at Line: ").unwrap_or((&message, ""));
        let (line, column) = position.split_once(", Column: ").unwrap_or_default();
        let number = |text: &str| text.parse().unwrap_or(u64::MAX);
        let message = message
            .replace("Expected:", "expected")
            .replace("found: EOF", "found the end of the statement")
            .replace("found:", "found");
        Self::new(message).with_kind(ErrorKind::Syntax).pointing(Pointer::Token(number(line), number(column)))
    }
}
