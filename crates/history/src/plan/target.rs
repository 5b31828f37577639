//! Where recovery is to stop, and which record that is. The rules are PostgreSQL's own.

use std::fmt;

use pgreel_base::Result;
use pgreel_datadir::Encoding;
use pgreel_repo::backup::BackupInfo;
use pgreel_repo::wal::WalEventKind;
use pgreel_wal::typed::xact;
use pgreel_wal::{Lsn, Record, Timestamp, Xid};
use serde::Serialize;

use crate::Stretch;
use crate::TimelineWal;
use crate::{postgres_time, wal_time};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", content = "value", rename_all = "lowercase")]
pub enum Target {
    /// The end of the archive.
    #[default]
    Latest,
    /// The end of the backup.
    Immediate,
    Time(jiff::Timestamp),
    Lsn(Lsn),
    Xid(Xid),
    Name(String),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Target::Latest => f.write_str("the end of the archive"),
            Target::Immediate => f.write_str("the end of the backup"),
            Target::Time(time) => f.write_str(&postgres_time(*time)),
            Target::Lsn(lsn) => write!(f, "LSN {lsn}"),
            Target::Xid(xid) => write!(f, "transaction {xid}"),
            Target::Name(name) => write!(f, "restore point {name:?}"),
        }
    }
}

/// The record at which recovery stops.
#[derive(Clone, Copy, Debug)]
pub struct Stop {
    pub lsn: Lsn,
    pub end: Lsn,
    /// Whether the record is replayed.
    pub included: bool,
}

impl Stop {
    /// Everything before this position is replayed.
    pub fn replayed_to(self) -> Lsn {
        if self.included { self.end } else { self.lsn }
    }
}

impl Target {
    /// The first record of a stretch at which recovery from `backup` stops. It decodes only where the summary says
    /// that there may be one.
    pub(super) fn stop_in(
        &self,
        stretch: &Stretch,
        exclusive: bool,
        wal: &TimelineWal,
        backup: &BackupInfo,
    ) -> Result<Option<Stop>> {
        let facts = stretch.facts;
        let Some((last, end)) = facts.last else { return Ok(None) };
        let outcome = |record: &Record| {
            xact::parse(record, wal.cluster.identity().major).ok().flatten().map(|outcome| outcome.xid)
        };
        let search = |from: Lsn, included: bool, stops: &dyn Fn(&Record) -> bool| match from > last {
            true => Ok(None),
            false => wal.find_record(from.max(stretch.from)..end, |record| {
                stops(record).then(|| Stop { lsn: record.lsn(), end: record.end(), included })
            }),
        };
        match self {
            Target::Time(time) => {
                let limit = Timestamp(wal_time(*time).0 - i64::from(exclusive));
                // Also before the backup's start: a late commit there is in its files, which rules the backup out.
                Ok(wal.first_outcome_after(stretch, limit)?.map(|(lsn, end)| Stop {
                    lsn,
                    end,
                    included: false,
                }))
            }
            Target::Xid(xid) if facts.outcomes.as_ref().is_some_and(|all| all.xids.contains(xid)) => {
                search(backup.start_lsn, !exclusive, &|record| outcome(record) == Some(*xid))
            }
            Target::Lsn(lsn) => search(*lsn, !exclusive, &|_| true),
            Target::Name(wanted) => {
                let mut events = facts.events.iter().filter(|event| event.lsn >= backup.start_lsn);
                let point = events.find(|event| matches!(&event.what, WalEventKind::RestorePoint { name, .. } if Encoding::any_spells(name, wanted)));
                Ok(point.map(|event| Stop { lsn: event.lsn, end: event.end, included: true }))
            }
            Target::Immediate if end >= backup.end_lsn => {
                Ok(Some(Stop { lsn: backup.end_lsn, end: backup.end_lsn, included: false }))
            }
            _ => Ok(None),
        }
    }
}
