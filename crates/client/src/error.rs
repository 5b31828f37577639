//! Errors as fact, detail and hint.

use std::{fmt, io};

/// The result of anything that involves a server.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, grouped by what the caller should do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The connection settings, or a file that they name, must be corrected.
    Settings,
    /// The server is down, busy, unreachable or in the wrong role. A later attempt may succeed.
    Unavailable,
    /// One side did not accept the other: a password, `pg_hba.conf`, a certificate or a version.
    Rejected,
    /// The server refused a command. [`Error::sqlstate`] says why.
    Server,
    /// The peer does not follow the protocol, or the session was left in the middle of a command.
    Protocol,
}

/// A failure to reach or to use a server. It never holds a password.
#[derive(Clone, Debug)]
pub struct Error(Box<Fields>);

#[derive(Clone, Debug)]
struct Fields {
    kind: ErrorKind,
    message: String,
    details: Vec<String>,
    hint: Option<String>,
    sqlstate: Option<String>,
}

impl Error {
    /// The group that this error belongs to.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The five-character code, if the server reported the error.
    pub fn sqlstate(&self) -> Option<&str> {
        self.0.sqlstate.as_deref()
    }

    /// The fact alone, in one line. `Display` adds the details and the hint.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Further facts, one per entry.
    pub fn details(&self) -> &[String] {
        &self.0.details
    }

    /// What to try.
    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Fields {
            kind,
            message: message.into(),
            details: Vec::new(),
            hint: None,
            sqlstate: None,
        }))
    }

    pub(crate) fn settings(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Settings, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn rejected(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Rejected, message)
    }

    pub(crate) fn protocol(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Protocol, message)
    }

    pub(crate) fn unexpected(tag: u8, during: &str) -> Self {
        Self::protocol(format!(
            "the server sent an unexpected message '{}' during {during}",
            tag.escape_ascii()
        ))
    }

    pub(crate) fn lost(cause: impl fmt::Display) -> Self {
        Self::unavailable(format!("lost the connection to the server: {cause}"))
    }

    /// Decodes the body of an ErrorResponse or a NoticeResponse.
    pub(crate) fn from_server(body: &[u8]) -> Self {
        let sqlstate = server_field(body, b'C');
        let kind = match sqlstate.as_deref() {
            Some("53300" | "57P01" | "57P02" | "57P03") => ErrorKind::Unavailable,
            Some("28000" | "28P01") => ErrorKind::Rejected,
            _ => ErrorKind::Server,
        };
        Self(Box::new(Fields {
            kind,
            message: server_field(body, b'M').unwrap_or_else(|| "the server reported an error".into()),
            details: server_field(body, b'D').into_iter().collect(),
            hint: server_field(body, b'H'),
            sqlstate,
        }))
    }

    pub(crate) fn with_detail(mut self, detail: impl Into<String>) -> Self {
        self.0.details.push(detail.into());
        self
    }

    /// Adds a hint, unless a more specific one is there already.
    pub(crate) fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint.get_or_insert_with(|| hint.into());
        self
    }

    pub(crate) fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }
}

/// One field of an ErrorResponse or a NoticeResponse.
pub(crate) fn server_field(body: &[u8], code: u8) -> Option<String> {
    let value = body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(&[code]))?;
    Some(String::from_utf8_lossy(value).into_owned())
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        for detail in self.details() {
            write!(f, "\n  {detail}")?;
        }
        self.hint().map_or(Ok(()), |hint| write!(f, "\n  hint: {hint}"))
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
