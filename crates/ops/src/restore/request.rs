//! What a restore is asked to do, and what it reports.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use pgreel_history::{Goal, Target};
use pgreel_repo::backup::BackupInfo;
use pgreel_wal::{Lsn, Timeline};
use serde::Serialize;

use super::{Launch, Started};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Promote,
    Pause,
    Shutdown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Replay {
    #[default]
    Native,
    Postgres,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub goal: Goal,
    pub placement: Placement,
    pub role: Role,
    pub resources: Resources,
    /// If any are named, the copy has no others but the templates.
    pub databases: Vec<String>,
    /// Starts the server afterwards.
    pub start: bool,
    pub dry_run: bool,
}

/// Where the copy goes.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    pub directory: PathBuf,
    pub delta: bool,
    pub tablespace_map: Vec<(PathBuf, PathBuf)>,
    /// Where `pg_wal` is to lead.
    pub wal_directory: Option<PathBuf>,
    /// By default, settings outside the directory are put back where this host has none.
    pub outside_settings: Option<OutsideSettings>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutsideSettings {
    /// Nothing outside the directory is written.
    Keep,
    /// The backup's take the place of this host's.
    Replace,
}

/// What the copy becomes.
#[derive(Clone, Debug, Default)]
pub struct Role {
    pub standby: bool,
    /// A standby's `primary_conninfo`.
    pub primary: Option<String>,
    pub action: Action,
    pub archive: bool,
    /// Names in lower case, and values.
    pub settings: Vec<(String, String)>,
}

/// What does the work.
#[derive(Clone, Debug, Default)]
pub struct Resources {
    pub replay: Replay,
    /// Bytes for native replay.
    pub memory: u64,
    /// The words that make a server run pgreel on this repository.
    pub program: Vec<OsString>,
    /// Where PostgreSQL's programs are.
    pub bindir: Option<PathBuf>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub directory: String,
    pub dry_run: bool,
    pub system_id: pgreel_repo::SystemId,
    pub backup: BackupInfo,
    pub timeline: Timeline,
    pub target: Target,
    /// Everything before this position is part of the result.
    pub stop_lsn: Lsn,
    /// PostgreSQL replays from here.
    pub handover_lsn: Lsn,
    /// The timeline that a sealed copy begins. Its server replays nothing, and needs no repository.
    pub sealed_timeline: Option<Timeline>,
    pub native_wal_bytes: u64,
    pub postgres_wal_bytes: u64,
    /// Where each tablespace goes, by the path that it had on the server.
    pub tablespaces: BTreeMap<String, String>,
    /// Where `pg_wal` leads, if it is a link.
    pub wal_directory: Option<String>,
    /// Whether recovery goes on past `stop_lsn`, with WAL that is archived before the server starts.
    pub takes_later_wal: bool,
    /// Whether the copy archives nothing, and runs no subscription or job.
    pub inert: bool,
    /// `expire` keeps the WAL that recovery needs until then, or until recovery ends.
    pub wal_held_until: Option<jiff::Timestamp>,
    /// What was changed so that the copy starts and does not harm the original, and what of an old copy went.
    pub changes: Vec<String>,
    /// What the settings ask for and this host does not have.
    pub lacks: Vec<String>,
    #[serde(flatten)]
    pub launch: Launch,
    /// Whether native replay went wrong, so that PostgreSQL replays all the WAL.
    pub native_replay_failed: bool,
    /// Those that were named, if the copy lacks the others.
    pub databases: Vec<String>,
    pub server: Option<Started>,
    /// The processor time of the restore, and the part of it that only one thread could spend.
    pub cpu_seconds: f64,
    pub serial_cpu_seconds: f64,
}
