//! An [`Error`] on its way from the cluster to the client.
//!
//! Ballista passes a failure on only as text, inside messages of its own. So weir appends the error to that text in a
//! form that no quoting changes: a marker, and then its JSON in base64.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use datafusion::common::DataFusionError;
use serde::{Deserialize, Serialize};

use super::{from_json, to_json};
use crate::error::Pointer;
use crate::{Error, ErrorKind};

const MARKER: &str = "weir-error:";

#[derive(Serialize, Deserialize)]
pub struct SentError {
    kind: ErrorKind,
    message: String,
    help: Option<String>,
    /// Whether the error is about the input. If not, the client shows it at the statement.
    is_in_data: bool,
}

impl SentError {
    pub fn of(error: &Error) -> Self {
        // The client would take an executor that was stopped for a stop that its own user had asked for.
        let kind = if error.is_interrupted() { ErrorKind::Io } else { error.kind() };
        Self {
            kind,
            message: error.message().to_owned(),
            help: error.help().map(str::to_owned),
            is_in_data: matches!(error.pointer(), Pointer::Data),
        }
    }

    pub fn receive(self) -> Error {
        let pointer = if self.is_in_data { Pointer::Data } else { Pointer::Statement };
        let error = Error::new(self.message).with_kind(self.kind).pointing(pointer);
        match self.help {
            Some(help) => error.with_help(help),
            None => error,
        }
    }
}

/// Wraps `error` for Ballista, so that [`decode_error`] finds it again. The plain message comes first, for logs.
pub fn encode_error(error: Error) -> DataFusionError {
    let Ok(json) = to_json(&SentError::of(&error)) else { return error.into() };
    DataFusionError::Execution(format!("{} [{MARKER}{}]", error.message(), URL_SAFE_NO_PAD.encode(json)))
}

/// The error that [`encode_error`] has put somewhere in `text`, if there is one.
pub fn decode_error(text: &str) -> Option<Error> {
    // The plain message may quote input that looks like a marker, so the last one counts.
    let (_, after_marker) = text.rsplit_once(MARKER)?;
    let (encoded, _) = after_marker.split_once(']')?;
    let json = URL_SAFE_NO_PAD.decode(encoded).ok()?;
    let sent: SentError = from_json(&json).ok()?;
    Some(sent.receive())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn through_ballista(error: Error) -> Error {
        let task_failure = format!("Task failed: {:?}", encode_error(error));
        decode_error(&format!("Job 1 failed: {task_failure:?}")).unwrap()
    }

    #[test]
    fn an_error_keeps_its_kind_message_and_help() {
        let message = "`transport error \"\\ é\n weir-error:e30]` is no number";
        let received = through_ballista(Error::in_data(message).with_help("use \"try_cast\""));
        assert_eq!(received.kind(), ErrorKind::Data);
        assert_eq!(received.message(), message);
        assert_eq!(received.help(), Some("use \"try_cast\""));
    }

    #[test]
    fn a_stopped_executor_is_a_failure_to_the_client() {
        assert!(!through_ballista(Error::interrupted()).is_interrupted());
    }

    #[test]
    fn other_text_holds_no_error() {
        assert!(decode_error("Job 1 failed: no executors").is_none());
    }
}
