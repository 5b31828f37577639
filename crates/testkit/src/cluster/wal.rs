//! A cluster's WAL, archive and standbys.

use std::path::{Path, PathBuf};

use super::Cluster;
use crate::{file_names, wait_until};

impl Cluster {
    pub fn wal_dir(&self) -> PathBuf {
        self.data.join("pg_wal")
    }

    /// Where [`Builder::plain_archive`](super::Builder::plain_archive) puts WAL.
    pub fn archive_dir(&self) -> PathBuf {
        self.dir().join("archive")
    }

    /// Archives with `cp` into `dir` from the next start on.
    pub fn archive_into(&mut self, dir: &Path) {
        std::fs::create_dir_all(dir).expect("create the archive");
        self.override_setting("archive_mode", "on");
        self.override_setting("archive_command", format!("cp %p '{}/%f'", dir.display()));
    }

    /// The position up to which WAL has been inserted.
    #[track_caller]
    pub fn lsn(&self) -> String {
        self.position("select pg_current_wal_insert_lsn()")
    }

    /// The position that a script gives, written as pgreel does. From 19 on, the server pads the second half with zeros.
    #[track_caller]
    pub fn position(&self, script: &str) -> String {
        let text = self.sql(script);
        let (high, low) = text.split_once('/').expect("a position");
        format!("{high}/{:X}", u32::from_str_radix(low, 16).expect("a position"))
    }

    #[track_caller]
    pub fn system_id(&self) -> u64 {
        let id = self.sql("select system_identifier from pg_control_system()");
        id.parse::<i64>().expect("a system identifier").cast_unsigned()
    }

    /// Ends the current segment and returns its name. On an idle server that is the last one ended.
    #[track_caller]
    pub fn switch_wal(&self) -> String {
        // On an idle server the position is the very start of a segment, whose name depends on the major.
        self.sql("select pg_walfile_name(pg_switch_wal() - 1)")
    }

    /// The files that wait for the archiver.
    pub fn ready_files(&self) -> Vec<String> {
        let names = file_names(&self.wal_dir().join("archive_status"));
        names.iter().filter_map(|name| name.strip_suffix(".ready")).map(str::to_owned).collect()
    }

    /// Waits until the archiver is done with a finished segment and every file before it.
    #[track_caller]
    pub fn wait_until_archived(&self, name: &str) {
        let done = self.wal_dir().join(format!("archive_status/{name}.done"));
        wait_until(&format!("{name} is archived"), || {
            // A checkpoint removes an archived segment together with its status file.
            (done.exists() || !self.wal_dir().join(name).exists())
                && self.ready_files().iter().all(|ready| ready.as_str() > name)
        });
    }

    /// Ends the current segment, waits until it is archived, and returns its name.
    #[track_caller]
    pub fn archive_now(&self) -> String {
        let name = self.switch_wal();
        self.wait_until_archived(&name);
        name
    }

    /// Waits until this standby has replayed all that `primary` has flushed.
    #[track_caller]
    pub fn catch_up_with(&self, primary: &Cluster) {
        let lsn = primary.sql("select pg_current_wal_flush_lsn()");
        self.wait_until(&format!("pg_last_wal_replay_lsn() >= '{lsn}'"));
    }

    /// Moves a running primary to a new timeline, by restarting it as a standby and promoting it.
    #[track_caller]
    pub fn switch_timeline(&mut self) {
        self.stop();
        std::fs::write(self.data.join("standby.signal"), "").expect("create standby.signal");
        self.start();
        self.promote();
    }
}
