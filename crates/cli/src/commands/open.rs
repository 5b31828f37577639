use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use pgreel_base::refused;
use pgreel_history::{ClusterHistory, Plan};
use pgreel_ops::past::Past;
use pgreel_ops::shell_text;
use pgreel_repo::backup::BackupId;
use pgreel_wal::{Lsn, Timeline};
use serde::Serialize;

use super::host_flags::HostFlags;
use super::target_flags::TargetFlags;
use crate::output::{self, Progress};
use crate::settings::Settings;
use crate::{input, signals};

#[derive(clap::Args)]
pub struct Args {
    /// The database to connect to [default: that of -d or PGDATABASE, or postgres]
    #[arg(long, value_name = "NAME")]
    database: Option<String>,
    /// Run no command: print how to connect, and stay open for other clients
    #[arg(long, conflicts_with = "command")]
    serve: bool,
    /// With --serve, end when no client has been connected for this long [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = input::duration, requires = "serve")]
    idle: Option<Duration>,
    #[command(flatten)]
    target: TargetFlags,
    #[command(flatten)]
    host: HostFlags,
    /// What to run, with the PG* variables set [default: psql]
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Serialize)]
struct Serving<'a> {
    backup: &'a BackupId,
    timeline: Timeline,
    stop_lsn: Lsn,
    variables: BTreeMap<&'static str, String>,
}

pub fn run(settings: &Settings, args: Args) -> Result<ExitCode> {
    signals::exit_on_signal()?;
    let (cluster, request) = (settings.cluster()?, args.host.request(settings)?);
    let history = ClusterHistory::take(&cluster)?;
    let plan = Plan::make(&history, &args.target.goal(&cluster)?)?;
    plan.warn(&history)?;
    let past = Past::open(&history, &plan, &request, &Progress::new())?;
    let database = match args.database.map_or_else(|| settings.named_database(), |name| Ok(Some(name)))? {
        Some(name) => past.ensure_database(&name).map(|()| name)?,
        None => past.any_database().to_owned(),
    };
    let (timeline, stop_lsn) = (plan.wal.timeline(), plan.survey.replayed_to());
    tracing::info!("opened {database} read-only at {}: {stop_lsn} on timeline {timeline}", plan.achieved);
    if !args.serve {
        return run_command(&past, &args.command, &database);
    }

    let variables = past.variables(&database).into_iter().collect();
    output::report(
        settings.json(),
        &Serving { backup: &plan.backup.id, timeline, stop_lsn, variables },
        |it| {
            it.variables
                .iter()
                .map(|(name, value)| format!("export {name}={}\n", shell_text(value)))
                .collect()
        },
    )?;
    let idle = args.idle.or(settings.defaults().idle).unwrap_or(Duration::from_hours(1));
    past.wait_until_idle(idle)?;
    tracing::info!(
        "closing, since no client has been connected for {:#}",
        jiff::SignedDuration::try_from(idle)?
    );
    Ok(ExitCode::SUCCESS)
}

/// Gives the command's status, as a shell would.
fn run_command(past: &Past, words: &[OsString], database: &str) -> Result<ExitCode> {
    let (program, arguments) =
        words.split_first().map_or(("psql".as_ref(), words), |(first, rest)| (first.as_os_str(), rest));
    let mut command = past.command(program, database)?;
    let status = signals::run_in_foreground(|| start(command.args(arguments), program))?;
    Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
}

fn start(command: &mut Command, program: &OsStr) -> Result<Child> {
    match command.spawn() {
        // After `sudo`, a folder on the path that cannot be searched turns the first into the second.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            Err(refused!("there is no program {program:?} that this user can run")
                .with_hint("each word of a command is an argument of its own, as in `pgreel open -- psql -c 'table t'`.")
                .into())
        }
        child => child.with_context(|| format!("cannot run {program:?}")),
    }
}
