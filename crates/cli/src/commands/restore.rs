use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgGroup, ValueEnum};
use pgreel_history::{AtGap, Goal, Target};
use pgreel_ops::restore::{self, Report, Request};
use pgreel_repo::backup::BackupId;
use pgreel_wal::{Lsn, Timeline, Xid};

use crate::input;
use crate::output::{self, Progress, bytes};
use crate::settings::Settings;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("target")))]
pub struct Args {
    /// The data directory to make
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Recover to this time, as in "2026-03-14 09:30+01" or "10 minutes ago" [default target: all that is archived]
    #[arg(long, group = "target", value_parser = input::time)]
    time: Option<jiff::Timestamp>,
    /// Recover to the first record at or after this position
    #[arg(long, group = "target")]
    lsn: Option<Lsn>,
    /// Recover to the end of this transaction
    #[arg(long, group = "target")]
    xid: Option<u64>,
    /// Recover to this restore point
    #[arg(long, group = "target")]
    name: Option<String>,
    /// Recover only until the backup is consistent
    #[arg(long, group = "target")]
    immediate: bool,
    /// Stop just before the target instead of just after it
    #[arg(long, requires = "target")]
    exclusive: bool,
    /// Follow this timeline [default: the latest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    timeline: Option<u32>,
    /// Start from this backup [default: the newest before the target]
    #[arg(long, value_name = "ID")]
    backup: Option<BackupId>,
    /// Make a standby. It streams from the server that -d or PGHOST names
    #[arg(long)]
    standby: bool,
    /// What the server does at the target [default: promote, or pause for a standby]
    #[arg(long, requires = "target")]
    action: Option<Action>,
    /// Who replays the WAL up to the last checkpoint before the target
    #[arg(long, default_value = "native")]
    replay: Replay,
    #[command(flatten)]
    memory: super::Memory,
    /// Restore over an old copy of the cluster, rewriting only what differs
    #[arg(long)]
    delta: bool,
    /// Put a tablespace somewhere else; may be repeated
    #[arg(long, value_name = "OLD=NEW", value_parser = input::path_mapping)]
    tablespace_map: Vec<(PathBuf, PathBuf)>,
    /// Leave archiving on, for a server that replaces the original
    #[arg(long)]
    archive: bool,
    /// If WAL is missing or damaged before the target, recover as far as that
    #[arg(long)]
    stop_at_gap: bool,
    /// Check everything and print the plan, but write nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    Promote,
    Pause,
    Shutdown,
}

#[derive(Clone, Copy, ValueEnum)]
enum Replay {
    /// pgreel, on every core
    Native,
    /// PostgreSQL alone
    Postgres,
}

pub fn run(settings: &Settings, args: Args) -> Result<()> {
    let cluster = settings.cluster_in(&args.directory)?;
    let targets = [
        args.time.map(Target::Time),
        args.lsn.map(Target::Lsn),
        // `pg_current_xact_id()` has an epoch in its high half, which the WAL leaves out.
        args.xid.map(|xid| Target::Xid(Xid(xid as u32))),
        args.name.map(Target::Name),
        args.immediate.then_some(Target::Immediate),
    ];
    let has_target = targets.iter().any(Option::is_some);
    let request = Request {
        goal: Goal {
            target: targets.into_iter().flatten().next().unwrap_or(Target::Latest),
            exclusive: args.exclusive,
            timeline: args.timeline.map(Timeline),
            backup: args.backup,
            at_gap: match (args.stop_at_gap, args.standby) {
                (_, true) if !has_target => AtGap::Follow,
                (true, _) => AtGap::Stop,
                _ => AtGap::Refuse,
            },
            // Whoever turns native replay off does not want to start from its work either.
            trusted_only: matches!(args.replay, Replay::Postgres),
        },
        placement: restore::Placement {
            directory: args.directory,
            delta: args.delta,
            tablespace_map: args.tablespace_map,
        },
        role: restore::Role {
            archive: args.archive,
            standby: args.standby,
            primary: (args.standby && settings.names_a_server())
                .then(|| settings.server())
                .transpose()?
                .map(|server| server.to_primary_conninfo()),
            action: match args.action.unwrap_or(if args.standby { Action::Pause } else { Action::Promote }) {
                Action::Promote => restore::Action::Promote,
                Action::Pause => restore::Action::Pause,
                Action::Shutdown => restore::Action::Shutdown,
            },
        },
        resources: restore::Resources {
            replay: match args.replay {
                Replay::Native => restore::Replay::Native,
                Replay::Postgres => restore::Replay::Postgres,
            },
            memory: args.memory.memory,
            program: settings.program(cluster.repository())?,
        },
        dry_run: args.dry_run,
    };
    let report = restore::restore(&cluster, &request, &Progress::new())?;
    output::report(settings.json(), &report, describe)
}

fn describe(report: &Report) -> String {
    let (restored, replayed) =
        if report.dry_run { ("Would restore", "would be") } else { ("Restored", "was") };
    let mut text = format!(
        "{restored} backup {} ({}) of cluster {} into {}.\n  target:  {}, at {} on timeline {}\n  replay:  {} of WAL {replayed} replayed natively; {} is left to PostgreSQL\n",
        report.backup.id,
        bytes(report.backup.bytes),
        report.system_id,
        report.directory,
        report.target,
        report.stop_lsn,
        report.timeline,
        bytes(report.native_wal_bytes),
        bytes(report.postgres_wal_bytes),
    );
    for (old, new) in &report.tablespaces {
        text += &format!("  tablespace {old} goes to {new}\n");
    }
    for change in &report.changes {
        text += &format!("  changed: {change}\n");
    }
    if !report.dry_run {
        text += &format!("Next: pg_ctl start -D {}", pgreel_ops::shell_text(&report.directory));
    }
    text
}
