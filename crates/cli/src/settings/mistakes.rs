//! Which commands a mistake in the settings stops.
//!
//! A server whose archiving fails fills its disk. So archiving stops only for a mistake that may change where its WAL
//! goes, or how that is protected.

use pgreel_base::{Error, Result};
use pgreel_store::Location;

use super::Settings;
use super::keys::Topic;

/// What a command does with the settings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// `wal push`, the worker and `wal fetch`, which a server runs.
    Archive,
    Receive,
    Expire,
    Other,
}

pub(super) struct Mistake {
    pub topic: Topic,
    pub kind: MistakeKind,
    pub error: Error,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MistakeKind {
    /// The setting exists, but its line or its value cannot be read.
    BadValue,
    UnknownKey,
    UnknownVariable,
}

impl Settings {
    /// Fails on the first mistake that matters to the command, and warns of the others.
    pub(super) fn judge(&self, mistakes: Vec<Mistake>) -> Result<()> {
        let (fatal, harmless): (Vec<_>, Vec<_>) = mistakes.into_iter().partition(|it| self.is_stopped_by(it));
        if let Some(mistake) = fatal.into_iter().next() {
            return Err(mistake.error);
        }
        for mistake in harmless {
            tracing::warn!("{}", mistake.error.with_detail("This command goes on without it."));
        }
        Ok(())
    }

    fn is_stopped_by(&self, &Mistake { topic, kind, .. }: &Mistake) -> bool {
        let (flags, file) = (&self.flags, &self.file);
        // Beside the real setting, a key that only looks like it changes nothing.
        let is_beside = |real: bool| real && kind == MistakeKind::UnknownKey;
        match (self.purpose, topic) {
            (Purpose::Other, Topic::Retention) => kind != MistakeKind::BadValue,
            (Purpose::Other | Purpose::Expire, _) => true,
            (_, Topic::SettingsFile) => flags.config.is_none(),
            (_, Topic::Repository) => flags.repo.is_none() && !is_beside(file.repo.is_some()),
            (_, Topic::Encryption) => {
                flags.key_file.is_none()
                    && !is_beside(file.key_file.is_some() || file.passphrase_file.is_some())
            }
            (_, Topic::NamedRepository) => self.named().is_some(),
            (_, Topic::Storage) if self.named().is_some() => false,
            (_, Topic::Storage) => !matches!(self.location(), Ok(Location::Directory(_))),
            (Purpose::Receive, Topic::Server) => {
                flags.dbname.is_none() && self.variables.dbname.is_none() && !is_beside(file.dbname.is_some())
            }
            (Purpose::Receive, Topic::Cluster) => {
                flags.cluster.is_none() && !is_beside(file.cluster.is_some())
            }
            (Purpose::Receive, Topic::Receiver) => true,
            (_, Topic::Server | Topic::Cluster | Topic::Receiver | Topic::Retention | Topic::Other) => false,
        }
    }
}
