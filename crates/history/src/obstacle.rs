//! Why a position cannot be reached, or a backup not be restored.

use std::fmt;

use pgreel_repo::backup::BackupId;
use pgreel_repo::wal::Damage;
use pgreel_wal::{Lsn, SegmentName, Timeline};

/// What keeps recovery from going further, though more WAL was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Missing(SegmentName),
    /// The WAL was wrong when it was archived, or the repository's copy of it is.
    Damaged(SegmentName, Damage),
    /// From here on the server left changes out of the WAL.
    MinimalWal(Lsn),
    /// A promotion proves that WAL was written up to here.
    ForkBeyond(Lsn, Timeline),
    /// A backup proves that WAL was written up to here.
    BackupBeyond(Lsn, BackupId),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Obstacle::Missing(name) => write!(f, "{name} is missing from the archive"),
            Obstacle::Damaged(name, damage) => {
                write!(f, "{name} is damaged: it has {} at {}", damage.problem, damage.lsn)
            }
            Obstacle::MinimalWal(lsn) => write!(f, "from {lsn} on, the server ran with wal_level = minimal"),
            Obstacle::ForkBeyond(lsn, child) => {
                write!(f, "the WAL up to {lsn}, where timeline {child} began, is not all archived")
            }
            Obstacle::BackupBeyond(lsn, id) => {
                write!(f, "the WAL up to {lsn}, where backup {id} ends, is not all archived")
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BackupProblem {
    UnreadableManifest,
    NoHistory(Timeline),
    /// Recovery cannot come from its start to its end.
    Wal(Obstacle),
    /// Its files could not be read back, for this reason.
    Damaged(String),
    /// `drill --compare` found it to differ from PostgreSQL's replay, in this way.
    Refuted(String),
    /// It was made from this refuted backup.
    MadeFromRefuted(BackupId),
}

impl fmt::Display for BackupProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            BackupProblem::UnreadableManifest => f.write_str("its manifest is damaged"),
            BackupProblem::NoHistory(timeline) => {
                write!(f, "the history of timeline {timeline} is not readable")
            }
            BackupProblem::Wal(Obstacle::Missing(name)) => write!(f, "it needs {name}, which is missing"),
            BackupProblem::Wal(obstacle) => write!(f, "the WAL that it needs is damaged: {obstacle}"),
            BackupProblem::Damaged(reason) => f.write_str(reason),
            BackupProblem::Refuted(difference) => {
                write!(f, "it failed `pgreel drill --compare`: {difference}")
            }
            BackupProblem::MadeFromRefuted(id) => {
                write!(f, "it was made from backup {id}, which failed `pgreel drill --compare`")
            }
        }
    }
}
