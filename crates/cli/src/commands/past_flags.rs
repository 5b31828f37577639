//! The flags that the commands which read the past have in common.

use std::path::PathBuf;

use anyhow::Result;
use clap::ArgGroup;
use pgreel_history::{FullXid, Goal, Target};
use pgreel_ops::past::Request;
use pgreel_repo::Cluster;
use pgreel_wal::{Lsn, Timeline};

use crate::input;
use crate::settings::Settings;

/// The point of the past.
#[derive(clap::Args)]
#[command(group(ArgGroup::new("target")))]
pub struct TargetFlags {
    /// As at this time, as in "2026-03-14 09:30+01" or "10 minutes ago" [default target: all that is archived]
    #[arg(long, group = "target", value_parser = input::time)]
    time: Option<jiff::Timestamp>,
    /// As after the first record at or after this position
    #[arg(long, group = "target")]
    lsn: Option<Lsn>,
    /// As at the end of this transaction
    #[arg(long, group = "target")]
    xid: Option<FullXid>,
    /// As at this restore point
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

/// What the server on the past may use of this host.
#[derive(clap::Args)]
pub struct HostFlags {
    /// Where to make the scratch directory [default: TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// The directory of PostgreSQL's programs [default: PATH, then the usual places]
    #[arg(long, value_name = "DIR", env = "PGREEL_BINDIR")]
    bindir: Option<PathBuf>,
    /// The most disk for pages that were replayed [default: 4GB]
    #[arg(long, value_name = "SIZE", value_parser = input::size)]
    cache: Option<u64>,
    /// Give the server a setting, as in shared_preload_libraries=timescaledb; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = input::setting)]
    set: Vec<(String, String)>,
    #[command(flatten)]
    memory: super::Memory,
}

impl HostFlags {
    pub fn request(self, settings: &Settings) -> Result<Request> {
        Ok(Request {
            bindir: settings.bindir(self.bindir),
            scratch: settings.scratch(self.scratch),
            memory: self.memory.bytes(settings),
            cache: self.cache.or(settings.defaults().cache).unwrap_or(4 << 30),
            settings: [settings.defaults().open_set.clone(), self.set].concat(),
            executable: crate::settings::executable()?,
        })
    }
}
