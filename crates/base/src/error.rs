//! Failures as fields: what the caller should do about it, a fact, details and a hint.

use std::fmt::{self, Display};

use serde::Serialize;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Grouped by what the caller should do. The names are those of `--json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The operator must change something. The message says what.
    Refused,
    /// Two clusters, branches or meanings are possible, and the operator must choose.
    Ambiguous,
    /// No backup and WAL lead to the target.
    Unreachable,
    /// A store or a server failed. Nothing is known about the object, and trying later may work.
    Unavailable,
    /// The store has no room.
    Full,
    /// Either the address is wrong, or the disk or bucket behind it has gone.
    NoRepository,
    /// The store says that an object is not there, though something refers to it.
    Missing,
    /// An object is not what was stored under its name.
    Damaged,
    /// Only a later release can read this.
    TooNew,
    /// Any other failure.
    Failed,
}

#[derive(Clone, Debug, Serialize)]
pub struct Error(Box<Fields>);

#[derive(Clone, Debug, Serialize)]
struct Fields {
    kind: ErrorKind,
    message: String,
    detail: Option<String>,
    hint: Option<String>,
    /// The key of the object that is missing or damaged, and what is wrong with it.
    #[serde(skip)]
    loss: Option<(String, String)>,
}

/// An [`Error`] of the kind [`ErrorKind::Refused`], from the arguments of `format!`.
#[macro_export]
macro_rules! refused {
    ($($format:tt)*) => { $crate::Error::new($crate::ErrorKind::Refused, format!($($format)*)) };
}

impl Error {
    /// `message` is one line that says what failed, and on what.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error(Box::new(Fields { kind, message: message.into(), detail: None, hint: None, loss: None }))
    }

    pub fn missing(key: impl Display) -> Error {
        Error::new(ErrorKind::Missing, format!("{key} is missing from the repository"))
            .about(key, "it is missing")
    }

    pub fn damaged(key: impl Display, reason: impl Display) -> Error {
        Error::new(ErrorKind::Damaged, format!("{key} is damaged in the repository: {reason}"))
            .about(key, reason)
    }

    pub fn too_new(key: impl Display, what: impl Display) -> Error {
        Error::new(ErrorKind::TooNew, format!("{key} was written by a newer pgreel ({what})"))
            .with_hint("upgrade pgreel on this host.")
    }

    fn about(mut self, key: impl Display, problem: impl Display) -> Error {
        self.0.loss = Some((key.to_string(), problem.to_string()));
        self.with_hint("`pgreel verify` says what this affects.")
    }

    pub fn with_kind(mut self, kind: ErrorKind) -> Error {
        self.0.kind = kind;
        self
    }

    /// Says what was being done, in front of the message.
    pub fn while_doing(mut self, context: impl Display) -> Error {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Adds lines to the detail.
    pub fn with_detail(mut self, lines: impl Into<String>) -> Error {
        let all: Vec<String> = self.0.detail.take().into_iter().chain([lines.into()]).collect();
        self.0.detail = Some(all.join("\n"));
        self
    }

    /// Says what to try, in place of any earlier hint.
    pub fn with_hint(mut self, hint: impl Into<String>) -> Error {
        self.0.hint = Some(hint.into());
        self
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn detail(&self) -> Option<&str> {
        self.0.detail.as_deref()
    }

    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }

    /// The key of the object that is missing or damaged, and what is wrong with it.
    pub fn lost_object(&self) -> Option<(&str, &str)> {
        self.0.loss.as_ref().map(|(key, problem)| (key.as_str(), problem.as_str()))
    }

    /// Whether the repository answered, and the answer shows that stored data is lost.
    pub fn is_loss(&self) -> bool {
        matches!(self.kind(), ErrorKind::Missing | ErrorKind::Damaged)
    }

    /// Whether the same step may succeed later, with nothing changed here.
    pub fn may_pass(&self) -> bool {
        matches!(self.kind(), ErrorKind::Unavailable | ErrorKind::Full | ErrorKind::NoRepository)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        for line in self.detail().unwrap_or_default().lines() {
            write!(f, "\n  {line}")?;
        }
        self.hint().map_or(Ok(()), |hint| write!(f, "\n  hint: {hint}"))
    }
}

impl std::error::Error for Error {}

/// `None` if the object is missing or damaged. An outage stays an error.
pub fn unless_lost<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_loss() => Ok(None),
        other => other.map(Some),
    }
}
