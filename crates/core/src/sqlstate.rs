//! Errors as PostgreSQL's protocol reports them. Rust allows this conversion only in the crate that defines [`Error`].

use pgwire::error::{ErrorInfo, PgWireError};

use crate::{Error, ErrorKind};

impl From<Error> for PgWireError {
    fn from(error: Error) -> Self {
        let sqlstate = match error.kind() {
            ErrorKind::Interrupted => return Self::QueryCanceled,
            ErrorKind::PermissionDenied => "42501",
            ErrorKind::UnknownTable => "42P01",
            ErrorKind::UnknownColumn => "42703",
            ErrorKind::Data | ErrorKind::Io | ErrorKind::Internal => "58000",
            ErrorKind::Syntax | ErrorKind::UnknownName | ErrorKind::NoMatchingFile | ErrorKind::Other => "42000",
        };
        let mut info = ErrorInfo::new("ERROR".into(), sqlstate.into(), error.message().into());
        info.hint = error.help().map(str::to_owned);
        Self::UserError(info.into())
    }
}
