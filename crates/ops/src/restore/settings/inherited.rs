//! Which of the settings that it finds a copy keeps.
//!
//! Those of a backup were written for another server, at another time. Those of a directory that `--delta` restores
//! over are its own, as are those that this host keeps for the directory. They stay unless they would stop the server or lead it astray.

use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use super::view::View;
use crate::restore::destination::can_write_into;
use crate::restore::{Purpose, path_of};

pub(super) const TARGETS: [&str; 5] = [
    "recovery_target",
    "recovery_target_lsn",
    "recovery_target_name",
    "recovery_target_time",
    "recovery_target_xid",
];

pub(super) struct Inheritance<'a> {
    pub view: &'a View<'a>,
    pub purpose: Purpose,
    /// Whether the files that are being read were on this host already.
    pub is_own: bool,
}

impl Inheritance<'_> {
    pub(super) fn keeps(&self, name: &str, value: &[u8]) -> bool {
        let destination = self.view.destination;
        let (is_own, replaces) = (self.is_own, self.purpose == Purpose::Replacement);
        // A directory that was copied by hand has the settings of the server that it was copied from.
        let is_for_this_server = is_own && (replaces || !destination.was_copied());
        let (path, home) = (path_of(value), self.view.home);
        match name {
            "data_directory" => path.is_absolute() && crate::datadir::resolve(&path) == destination.root,
            // The server takes a relative path from wherever it is started.
            "hba_file" | "ident_file" | "hosts_file" if path.is_relative() => is_own,
            "hba_file" | "ident_file" | "hosts_file" => {
                !home.superseded.contains(&path) && self.may_read(&path) && self.view.has(&path)
            }
            "log_directory" if destination.inside(&destination.root.join(&path)).is_none() => {
                (is_for_this_server || replaces || home.main.is_some())
                    && can_write_into(&destination.root.join(&path))
            }
            "external_pid_file" => is_for_this_server || home.main.is_some(),
            "primary_slot_name"
            | "sync_replication_slots"
            | "synchronous_standby_names"
            | "synchronized_standby_slots" => is_for_this_server,
            "config_file"
            | "restore_command"
            | "archive_cleanup_command"
            | "recovery_end_command"
            | "recovery_min_apply_delay"
            | "primary_conninfo"
            | "promote_trigger_file" => is_own,
            _ if TARGETS.contains(&name) => value.is_empty(),
            _ => is_own || !name.starts_with("recovery_target"),
        }
    }

    /// Whether the copy may depend on this file or folder.
    pub(super) fn may_read(&self, path: &Path) -> bool {
        let destination = self.view.destination;
        self.is_own
            || self.view.home.main.is_some()
            || self.purpose == Purpose::Replacement
            || destination.inside(path).is_some()
    }

    /// The value that a setting which is not kept has by default.
    pub(super) fn neutral_value(&self, name: &str) -> Vec<u8> {
        let file = |name: &str| self.view.destination.root.join(name).into_os_string().into_vec();
        match name {
            "config_file" => file(crate::conf::MAIN),
            "hba_file" => file("pg_hba.conf"),
            "ident_file" => file("pg_ident.conf"),
            "hosts_file" => file("pg_hosts.conf"),
            "log_directory" => "log".into(),
            "sync_replication_slots" | "recovery_min_apply_delay" => "0".into(),
            "recovery_target_inclusive" => "on".into(),
            "recovery_target_timeline" => "latest".into(),
            "recovery_target_action" => "pause".into(),
            _ => Vec::new(),
        }
    }
}
