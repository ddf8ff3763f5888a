//! Errors as PostgreSQL's protocol has them.

use pgwire::error::{ErrorInfo, PgWireError};

use crate::Error;
use crate::error::Pointer;

impl From<Error> for PgWireError {
    fn from(error: Error) -> Self {
        let code = match error.message() {
            _ if error.is_interrupted() => return Self::QueryCanceled,
            message if message.starts_with("permission denied") => "42501",
            message if message.starts_with("unknown table") => "42P01",
            message if message.starts_with("unknown column") => "42703",
            _ if matches!(error.pointer(), Pointer::Data) => "58000",
            _ => "42000",
        };
        let mut info = ErrorInfo::new("ERROR".into(), code.into(), error.message().into());
        info.hint = error.help().map(str::to_owned);
        Self::UserError(info.into())
    }
}
