/// The result of any operation on a repository.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, grouped by what the caller should do about it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The store failed. Nothing is known about the object, and trying later may work.
    #[error("cannot {action} {place}: {cause}")]
    Unavailable { action: &'static str, place: String, cause: String },
    /// Either the address is wrong, or the disk or bucket behind it has gone.
    #[error(
        "there is no repository at {0}\n  \
         hint: check the address, and that its disk is mounted. `pgreel init` makes a new repository."
    )]
    NoRepository(crate::Location),
    /// The store says that an object is not there, though something refers to it.
    #[error("{key} is missing from the repository\n  hint: `pgreel verify` says what this affects.")]
    Missing { key: String },
    /// The object is not what was stored under this name.
    #[error("{key} is damaged in the repository: {reason}\n  hint: `pgreel verify` says what this affects.")]
    Damaged { key: String, reason: String },
    /// Only a later release can read this.
    #[error("{key} was written by a newer pgreel ({what})\n  hint: upgrade pgreel on this host.")]
    TooNew { key: String, what: String },
    /// The operator must change something. The message says what.
    #[error("{0}")]
    Refused(String),
    /// The file that was to be stored could not be read.
    #[error("cannot read the file: {0}")]
    Input(std::io::Error),
}

impl Error {
    pub(crate) fn damaged(key: &str, reason: impl ToString) -> Error {
        Error::Damaged { key: key.to_owned(), reason: reason.to_string() }
    }

    /// Whether the repository answered, and the answer shows that stored data is lost.
    pub fn is_loss(&self) -> bool {
        matches!(self, Error::Missing { .. } | Error::Damaged { .. })
    }
}
