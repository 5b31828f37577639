use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use jiff::{RoundMode, TimestampRound, Unit};
use pgreel_ops::backup::{Contents, Options, Source, backup};
use pgreel_repo::backup::BackupInfo;

use crate::input;
use crate::output::{self, Progress, bytes};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// Store every page anew, sharing nothing with earlier backups
    #[arg(long)]
    full: bool,
    /// Read the running server's files straight from its data directory, in parallel
    #[arg(long, value_name = "DIR")]
    pgdata: Option<PathBuf>,
    /// Read over a replication connection, though the settings have pgdata
    #[arg(long, conflicts_with_all = ["pgdata", "adopt"])]
    stream: bool,
    /// Take in a plain pg_basebackup whose WAL has been pushed
    #[arg(long, value_name = "DIR", conflicts_with = "pgdata")]
    adopt: Option<PathBuf>,
    /// Do nothing if the server is a standby, so that every node can run the same timer
    #[arg(long, conflicts_with = "adopt", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = input::switch, value_name = "BOOL")]
    if_primary: Option<bool>,
    /// Leave out this file or folder of the data directory; may hold * and ?, and be repeated
    #[arg(long, value_name = "PATH")]
    exclude: Vec<String>,
    /// Read at most this much per second
    #[arg(long, value_name = "SIZE", value_parser = input::size)]
    max_rate: Option<u64>,
    /// Give up when WAL is due and nothing is archived for this long [default: 2m]
    #[arg(long, value_parser = input::duration, value_name = "DURATION")]
    wal_timeout: Option<Duration>,
}

pub fn run(settings: &Settings, args: Args) -> Result<()> {
    crate::signals::exit_on_signal()?;
    let defaults = settings.defaults();
    let pgdata = settings.path_or(args.pgdata, &defaults.pgdata).filter(|_| !args.stream);
    let source = match (args.adopt, pgdata) {
        (Some(directory), _) => Source::Adopt(directory),
        (None, Some(directory)) => Source::Direct(settings.server()?, directory),
        (None, None) => Source::Stream(settings.server()?),
    };
    let options = Options {
        full: args.full,
        if_primary: args.if_primary.or(defaults.if_primary).unwrap_or(false),
        contents: Contents::excluding(args.exclude.iter().chain(settings.exclude()))?,
        max_rate: args.max_rate.or(defaults.max_rate),
        wal_timeout: args.wal_timeout.or(defaults.wal_timeout).unwrap_or(Duration::from_mins(2)),
        cluster: settings.cluster_id()?,
    };
    let (repository, progress) = (settings.repository()?, Progress::new());
    let taken = backup(&repository, &source, &options, &progress);
    match taken.inspect_err(|_| pgreel_ops::expire::reclaim(&repository, &progress))? {
        Some(info) => output::report(settings.json(), &info, describe),
        None => output::report(settings.json(), &serde_json::json!({ "skipped": true }), |_| {
            "This server is a standby, so no backup was taken.".into()
        }),
    }
}

pub fn describe(info: &BackupInfo) -> String {
    let kind = format!("{:?}", info.kind).to_lowercase();
    let corrupt = match info.corrupt_pages {
        0 => String::new(),
        count => {
            format!("\n{} had a wrong checksum or header on the server.", output::counted(count, "page"))
        }
    };
    format!(
        "Backup {} ({kind}): {} in {} files, stored in {}.\nIt can be restored to any point from {:.0} ({} on timeline {}).{corrupt}",
        info.id,
        bytes(info.bytes),
        info.files,
        bytes(info.stored_bytes),
        // Rounded up, so that it can be given to `restore --time`.
        info.time
            .round(TimestampRound::new().smallest(Unit::Second).mode(RoundMode::Ceil))
            .unwrap_or(info.time),
        info.end_lsn,
        info.end_timeline
    )
}
