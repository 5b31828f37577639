use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use pgreel_base::refused;
use pgreel_history::{AtGap, Goal, Target};
use pgreel_ops::restore::{self, Report, Request, ServerState};

use super::target_flags::TargetFlags;
use crate::input;
use crate::output::{self, Progress, bytes};
use crate::settings::{Replay, Settings};

#[derive(clap::Args)]
pub struct Args {
    /// The data directory to make
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    #[command(flatten)]
    point: TargetFlags,
    /// Stop as soon as the backup is consistent
    #[arg(long, group = "target")]
    immediate: bool,
    /// Make a standby. It streams from the server that -d or PGHOST names
    #[arg(long)]
    standby: bool,
    /// What the server does at the target [default: promote, or pause for a standby]
    #[arg(long, requires = "target")]
    action: Option<Action>,
    /// Who replays the WAL [default: native]
    #[arg(long)]
    replay: Option<Replay>,
    #[command(flatten)]
    memory: super::Memory,
    /// Restore over an old copy of the cluster, rewriting only what differs. Its settings and logs stay
    #[arg(long)]
    delta: bool,
    /// Put a tablespace somewhere else; may be repeated
    #[arg(long, value_name = "OLD=NEW", value_parser = input::path_mapping)]
    tablespace_map: Vec<(PathBuf, PathBuf)>,
    /// Keep the WAL in this directory, and make pg_wal a link to it
    #[arg(long, value_name = "DIR")]
    waldir: Option<PathBuf>,
    /// What becomes of this host's settings files outside DIR, such as Debian's [default: put back the backup's if there are none]
    #[arg(long, value_name = "WHAT")]
    outside_settings: Option<OutsideSettings>,
    /// Give the copy a setting, as in port=5433; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = input::setting)]
    set: Vec<(String, String)>,
    /// Restore only this database, with template0 and template1; may be repeated
    #[arg(long, value_name = "NAME")]
    database: Vec<String>,
    /// Start the server, and wait until it takes writes, streams or has paused
    #[arg(long)]
    start: bool,
    /// Where PostgreSQL's programs are [default: on the PATH, or in the usual places]
    #[arg(long, value_name = "DIR", env = "PGREEL_BINDIR")]
    bindir: Option<PathBuf>,
    /// The copy replaces the original: leave archiving, subscriptions and scheduled jobs on
    #[arg(long)]
    archive: bool,
    /// If WAL is missing or damaged before the target, recover as far as that
    #[arg(long)]
    stop_at_gap: bool,
    /// Check everything and list every change, but write nothing
    #[arg(long)]
    dry_run: bool,
    /// Restore nothing, but let the inert copy in DIR replace the original from its next start on
    #[arg(long, conflicts_with_all = ["target", "timeline", "backup", "standby", "delta", "tablespace_map", "waldir", "outside_settings", "set", "database", "start", "stop_at_gap", "dry_run"])]
    activate: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    Promote,
    Pause,
    Shutdown,
}

#[derive(Clone, Copy, ValueEnum)]
enum OutsideSettings {
    /// Write nothing outside DIR
    Keep,
    /// Put the backup's in their place, and keep copies of this host's
    Replace,
}

pub fn run(settings: &Settings, args: Args) -> Result<()> {
    if args.activate {
        return activate(settings, &args.directory);
    }
    crate::signals::exit_on_signal()?;
    let cluster = settings.cluster_in(&args.directory)?;
    let mut goal = args.point.goal(&cluster)?;
    if args.immediate {
        goal.target = Target::Immediate;
    }
    let replay = args.replay.or(settings.defaults().replay).unwrap_or(Replay::Native);
    let has_target = goal.target != Target::Latest;
    let primary = (args.standby && settings.names_a_server()).then(|| settings.server()).transpose()?;
    primary.iter().try_for_each(|server| pgreel_ops::clusters::ensure_serves(server, &cluster))?;
    if let Some(server) = primary.as_ref().filter(|server| server.standby_lacks_password())
        && args.set.iter().all(|(name, _)| name != "primary_conninfo")
    {
        let warning =
            refused!("the standby does not get the password of {server}, and cannot stream without it");
        tracing::warn!("{}", warning.with_hint("put it in the ~/.pgpass of the user that runs the standby."));
    }
    let request = Request {
        goal: Goal {
            at_gap: match (args.stop_at_gap, args.standby) {
                (_, true) if !has_target => AtGap::Follow,
                (true, _) => AtGap::Stop,
                _ => AtGap::Refuse,
            },
            // Whoever turns native replay off does not want to start from its work either.
            trusted_only: matches!(replay, Replay::Postgres),
            ..goal
        },
        placement: restore::Placement {
            directory: args.directory,
            delta: args.delta,
            tablespace_map: args.tablespace_map,
            wal_directory: args.waldir,
            outside_settings: args.outside_settings.map(|choice| match choice {
                OutsideSettings::Keep => restore::OutsideSettings::Keep,
                OutsideSettings::Replace => restore::OutsideSettings::Replace,
            }),
        },
        role: restore::Role {
            archive: args.archive,
            settings: args.set,
            standby: args.standby,
            primary: primary.map(|server| server.to_primary_conninfo()),
            action: match args.action.unwrap_or(if args.standby { Action::Pause } else { Action::Promote }) {
                Action::Promote => restore::Action::Promote,
                Action::Pause => restore::Action::Pause,
                Action::Shutdown => restore::Action::Shutdown,
            },
        },
        resources: restore::Resources {
            replay: match replay {
                Replay::Native => restore::Replay::Native,
                Replay::Postgres => restore::Replay::Postgres,
            },
            memory: args.memory.bytes(settings),
            program: settings.program(cluster.repository())?,
            bindir: settings.bindir(args.bindir),
        },
        databases: args.database,
        start: args.start,
        dry_run: args.dry_run,
    };
    let report = restore::restore(&cluster, &request, &Progress::new())?;
    output::report(settings.json(), &report, describe)
}

fn activate(settings: &Settings, directory: &Path) -> Result<()> {
    let directory = std::path::absolute(directory)?;
    let report = Activation {
        reset: restore::activate(&settings.cluster_in(&directory)?, &directory)?,
        directory: directory.display().to_string(),
    };
    output::report(settings.json(), &report, |report| {
        format!(
            "The copy in {} is no longer inert.\n  as the original had them: {}\n\
             Next: restart its server, then run `pgreel setup`, `pgreel check` and `pgreel backup`.",
            report.directory,
            report.reset.join(", ")
        )
    })
}

#[derive(serde::Serialize)]
struct Activation {
    directory: String,
    reset: Vec<String>,
}

/// The `recovery_end_command`, which runs in the data directory.
pub fn forget_recovery(settings: &Settings) -> Result<()> {
    if let Some(hold) = restore::forget_recovery(".".as_ref())?
        && let Err(error) = settings.cluster().and_then(|cluster| Ok(cluster.release_wal(&hold)?))
    {
        tracing::warn!("expire keeps the WAL of this recovery a while longer: {error}");
    }
    Ok(())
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
    if let Some(timeline) = report.sealed_timeline {
        text += &format!(
            "  sealed:  the server begins timeline {timeline}, replays nothing and needs no repository\n"
        );
    }
    if !report.databases.is_empty() {
        text += &format!("  only:    {}, with template0 and template1\n", report.databases.join(", "));
    }
    if report.takes_later_wal {
        text += "  WAL that is archived before the server starts is recovered too\n";
    }
    for (old, new) in &report.tablespaces {
        text += &format!("  tablespace {old} goes to {new}\n");
    }
    if let Some(place) = &report.wal_directory {
        text += &format!("  pg_wal leads to {place}\n");
    }
    let changed = if report.dry_run { "would have" } else { "changed:" };
    for change in &report.changes {
        text += &format!("  {changed} {change}\n");
    }
    for lack in &report.lacks {
        text += &format!("  this host lacks {lack}\n");
    }
    if report.dry_run {
        return text;
    }
    let is_recovered =
        report.server.as_ref().is_some_and(|server| server.state == ServerState::AcceptsWrites);
    text += &match report.wal_held_until {
        _ if report.sealed_timeline.is_some() || is_recovered => String::new(),
        Some(until) => format!(
            "  expire keeps the WAL that it needs until {}, or until recovery ends\n",
            until.strftime("%Y-%m-%d %H:%M UTC")
        ),
        None => {
            "  the repository cannot be written, so nothing keeps expire from the WAL that it needs\n".into()
        }
    };
    let directory = pgreel_ops::shell_text(&report.directory);
    if report.inert && report.databases.is_empty() {
        text += &format!(
            "The copy is inert. To let it replace the original: pgreel restore {directory} --activate\n"
        );
    }
    let Some(server) = &report.server else {
        return text + &format!("Next: {}", report.launch.start_command);
    };
    let state = match server.state {
        ServerState::AcceptsWrites => "takes writes",
        ServerState::Streams => "streams from its primary",
        ServerState::Recovers => "is recovering",
        ServerState::Paused => "has paused at the target; `select pg_wal_replay_resume()` promotes it",
        ServerState::Stopped => return text + "The server has recovered to the target, and shut down.",
    };
    let database = report.databases.first().map(|name| format!(" -d {}", pgreel_ops::shell_text(name)));
    text + &format!(
        "The server {state}.\n  connect: psql -h {} -p {}{}\n  stop:    {} stop -D {directory}\n  log:     {}",
        pgreel_ops::shell_text(&server.host),
        server.port,
        database.unwrap_or_default(),
        report.launch.pg_ctl,
        server.log
    )
}
