//! The flags that name a point of a cluster's history.

use anyhow::Result;
use clap::ArgGroup;
use pgreel_history::{FullXid, Goal, Target};
use pgreel_repo::Cluster;
use pgreel_wal::{Lsn, Timeline};

use crate::input;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("target")))]
pub struct TargetFlags {
    /// Stop at this time, as in "2026-03-14 09:30+01" or "10 minutes ago" [default target: all that is archived]
    #[arg(long, group = "target", value_parser = input::time)]
    time: Option<jiff::Timestamp>,
    /// Stop at the first record at or after this position
    #[arg(long, group = "target")]
    lsn: Option<Lsn>,
    /// Stop at the end of this transaction
    #[arg(long, group = "target")]
    xid: Option<FullXid>,
    /// Stop at this restore point
    #[arg(long, group = "target")]
    name: Option<String>,
    /// Stop just before the target instead of just after it
    #[arg(long, requires = "target")]
    exclusive: bool,
    /// Follow this timeline [default: the latest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    timeline: Option<u32>,
    /// Start from this backup, or from the `latest` [default: the newest before the target]
    #[arg(long, value_name = "ID")]
    backup: Option<input::BackupName>,
}

impl TargetFlags {
    pub fn goal(self, cluster: &Cluster) -> Result<Goal> {
        let targets = [
            self.time.map(Target::Time),
            self.lsn.map(Target::Lsn),
            self.xid.map(|xid| Target::Xid(xid.xid())),
            self.name.map(Target::Name),
        ];
        Ok(Goal {
            target: targets.into_iter().flatten().next().unwrap_or(Target::Latest),
            epoch: self.xid.and_then(FullXid::epoch),
            exclusive: self.exclusive,
            timeline: self.timeline.map(Timeline),
            backup: self.backup.map(|name| name.id_in(cluster, self.timeline)).transpose()?,
            ..Goal::default()
        })
    }
}
