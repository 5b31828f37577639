//! Telling why the server asks for a history file.
//!
//! It asks before it has read any WAL, to find the latest timeline, and again when it promotes, to find a free number.
//! The promotion has changed nothing by then, so an error stops it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pgreel_base::refused;
use pgreel_wal::Timeline;

use super::cache::server_run;
use crate::conf;

/// The startup process of a server, which runs `wal fetch`.
pub(super) struct Startup {
    data_directory: PathBuf,
    /// Names the last startup process that asked for a segment.
    marker: PathBuf,
    name: Vec<u8>,
}

impl Startup {
    pub(super) fn new(data_directory: &Path) -> Startup {
        // Each child of the postmaster leads a session, so this tells a startup process from one before a crash.
        let session = rustix::process::getsid(None).map_or(0, |pid| pid.as_raw_nonzero().get());
        Startup {
            data_directory: data_directory.into(),
            marker: data_directory.join("pg_wal/pgreel-startup"),
            name: [server_run(data_directory), session.to_string().into()].concat(),
        }
    }

    pub(super) fn has_read_wal(&self) -> bool {
        fs::read(&self.marker).is_ok_and(|name| name == self.name)
    }

    pub(super) fn note_reading_wal(&self) -> Result<()> {
        if !self.has_read_wal() {
            fs_err::write(&self.marker, &self.name)?;
        }
        Ok(())
    }

    fn setting(&self, name: &str) -> Option<Vec<u8>> {
        conf::value_in(&fs::read(self.data_directory.join(conf::AUTO)).ok()?, name)
    }

    pub(super) fn is_choosing_timeline(&self) -> bool {
        !self.has_read_wal() && self.follows_latest()
    }

    pub(super) fn follows_latest(&self) -> bool {
        self.setting("recovery_target_timeline").is_some_and(|value| value == b"latest")
    }

    /// A running standby also counts up through the history files, as one that promotes does. Only then does it ask for
    /// the last one again, to follow that timeline. Says whether this request is such a one.
    pub(super) fn is_switching_to(&self, asked: Timeline, is_archived: bool) -> Result<bool> {
        let path = self.marker.with_extension("absent");
        let state = |timeline: u32| [self.name.as_slice(), format!(" {timeline}").as_bytes()].concat();
        let before = fs::read(&path).unwrap_or_default();
        let now = if is_archived { Vec::new() } else { state(asked.0) };
        if now != before {
            fs_err::write(&path, now)?;
        }
        Ok(is_archived && before == state(asked.0.saturating_add(1)))
    }

    /// A server that was to pause promotes instead if it takes no queries at the target. `restore` plans around that,
    /// but a restart begins at a later checkpoint.
    pub(super) fn ensure_no_promotion_by_mistake(&self, asked: Timeline) -> Result<()> {
        let followed = self.setting("recovery_target_timeline").and_then(|value| conf::integer(&value));
        let is_promoting = self.has_read_wal() && followed.is_some_and(|followed| asked.0 > followed);
        let was_to_pause =
            self.setting("recovery_target_action").is_some_and(|value| value.eq_ignore_ascii_case(b"pause"));
        ensure!(
            !(is_promoting && was_to_pause) || self.has_taken_queries()?,
            refused!("the server is about to promote, though it was to pause")
                .with_detail("It takes no queries at the target, since a transaction with over 64 subtransactions is open there.")
                .with_hint("to pause, restore again with --delta. To promote, set recovery_target_action to 'promote' in postgresql.auto.conf.")
        );
        Ok(())
    }

    /// The postmaster says so in its lock file, where the word stays over a crash.
    fn has_taken_queries(&self) -> Result<bool> {
        let lock_file = self.data_directory.join("postmaster.pid");
        let is_ready =
            conf::lines(&fs_err::read(&lock_file)?).nth(7).is_some_and(|status| status.starts_with(b"ready"));
        Ok(is_ready
            && fs_err::metadata(&lock_file)?.modified()? >= fs_err::metadata(&self.marker)?.modified()?)
    }
}
