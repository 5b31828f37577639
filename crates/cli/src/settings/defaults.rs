//! The settings that stand in for one command's flags, so that a timer or a unit needs none.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;

use super::Settings;
use crate::input::Limit;

/// Each counts where its flag is not given.
#[derive(Default)]
pub struct Defaults {
    pub memory: Option<u64>,
    pub bindir: Option<PathBuf>,
    pub scratch: Option<PathBuf>,
    pub cache: Option<u64>,
    pub idle: Option<Duration>,
    pub open_set: Vec<(String, String)>,
    pub check_timeout: Option<Duration>,
    pub replay: Option<Replay>,
    pub pgdata: Option<PathBuf>,
    pub if_primary: Option<bool>,
    pub max_rate: Option<u64>,
    pub wal_timeout: Option<Duration>,
    pub slot: Option<String>,
    pub synchronous: Option<bool>,
    pub compare: Option<bool>,
    pub checkpoints: Option<NonZeroU16>,
    pub sql_file: Option<PathBuf>,
    pub max_wal_age: Option<Limit>,
    pub max_backup_age: Option<Limit>,
    pub max_copy_lag: Option<Limit>,
    pub max_drill_age: Option<Limit>,
    pub max_verify_age: Option<Limit>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Replay {
    /// pgreel, on every core
    Native,
    /// PostgreSQL alone
    Postgres,
}

impl Settings {
    pub fn defaults(&self) -> &Defaults {
        &self.file.defaults
    }

    /// The path that a flag gave, or else that of its setting.
    pub fn path_or(&self, flag: Option<PathBuf>, setting: &Option<PathBuf>) -> Option<PathBuf> {
        flag.or_else(|| setting.as_ref().map(|path| self.beside_file(path)))
    }

    pub fn bindir(&self, flag: Option<PathBuf>) -> Option<PathBuf> {
        self.path_or(flag, &self.defaults().bindir)
    }

    /// `TMPDIR` is not meant for pgreel alone, so the file outranks it.
    pub fn scratch(&self, flag: Option<PathBuf>) -> PathBuf {
        let usual =
            || std::env::var_os("TMPDIR").filter(|path| !path.is_empty()).unwrap_or("/var/tmp".into()).into();
        self.path_or(flag, &self.defaults().scratch).unwrap_or_else(usual)
    }
}
