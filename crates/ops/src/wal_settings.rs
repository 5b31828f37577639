//! The settings that the WAL records. A backup's configuration files can be much older: those of a synthetic backup
//! are the last real backup's.

use pgreel_base::{Error, Result};
use pgreel_datadir::ControlFile;
use pgreel_history::Plan;
use pgreel_wal::Lsn;
use pgreel_wal::typed::xlog::{self, Parameters, Xlog};

/// What the server ran with, from a backup to where a plan stops.
pub(crate) struct WalSettings {
    in_backup: Parameters,
    changes: Vec<(Lsn, Parameters)>,
}

impl WalSettings {
    /// `control` is that of the plan's backup.
    pub(crate) fn read(plan: &Plan, control: &ControlFile) -> Result<WalSettings> {
        let mut changes = Vec::new();
        for place in &plan.survey.parameter_changes {
            let found = plan.wal.find_record(place.clone(), |record| match xlog::parse(record) {
                Ok(Some(Xlog::Parameters(parameters))) => Some(*parameters),
                _ => None,
            })?;
            let segment = plan.wal.name(*plan.wal.numbers(place.clone()).start());
            let parameters = found.ok_or_else(|| {
                Error::damaged(segment, "it lacks a change of settings that its summary lists")
            })?;
            changes.push((place.start, parameters));
        }
        Ok(WalSettings { in_backup: control.parameters(), changes })
    }

    /// As they are once everything before `lsn` is replayed.
    pub(crate) fn before(&self, lsn: Lsn) -> Parameters {
        self.changes.iter().rfind(|(at, _)| *at < lsn).map_or(self.in_backup, |(_, parameters)| *parameters)
    }

    /// The settings other than limits, as they are where recovery stops, by their names in `postgresql.conf`. A server
    /// that promotes without `track_commit_timestamp` removes all commit times.
    pub(crate) fn at_end(&self) -> [(&'static str, &'static str); 3] {
        const LOGICAL: u32 = 2;
        let last = self.before(Lsn(u64::MAX));
        let switch = |value: u8| if value == 0 { "off" } else { "on" };
        [
            ("wal_level", if last.wal_level == LOGICAL { "logical" } else { "replica" }),
            ("wal_log_hints", switch(last.wal_log_hints)),
            ("track_commit_timestamp", switch(last.track_commit_timestamp)),
        ]
    }

    pub(crate) fn wal_log_hints_changed(&self) -> bool {
        self.changes.iter().any(|(_, parameters)| parameters.wal_log_hints != self.in_backup.wal_log_hints)
    }
}
