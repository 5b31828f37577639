use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use pgreel_ops::drill::{Request, drill};
use pgreel_wal::Timeline;

use super::Memory;
use crate::input;
use crate::output::{self, Progress};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// Also replay with PostgreSQL alone and compare the results, which confirms a synthetic backup
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = input::switch, value_name = "BOOL")]
    compare: Option<bool>,
    /// Compare at so many checkpoints, and at the end. Each costs two restores [default: 3]
    #[arg(long, value_name = "N", requires = "compare")]
    checkpoints: Option<NonZeroU16>,
    /// Follow this timeline [default: the latest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    timeline: Option<u32>,
    /// Start from this backup, or from the `latest` [default: the newest]
    #[arg(long, value_name = "ID")]
    backup: Option<input::BackupName>,
    /// A check of your own, run in the database that -d names. An error, false or null fails the drill
    #[arg(long)]
    sql: Option<String>,
    /// The same, from a file
    #[arg(long, value_name = "FILE", conflicts_with = "sql")]
    sql_file: Option<PathBuf>,
    /// Where to make the scratch directory. It needs room for the cluster, and for two with --compare [default: TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// The directory of PostgreSQL's programs [default: PATH, then the usual places]
    #[arg(long, value_name = "DIR", env = "PGREEL_BINDIR")]
    bindir: Option<PathBuf>,
    #[command(flatten)]
    memory: Memory,
}

pub fn run(settings: &Settings, args: Args) -> Result<()> {
    let read = |path: PathBuf| {
        pgreel_base::read_text(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    let defaults = settings.defaults();
    let sql = match args.sql {
        None => settings.path_or(args.sql_file, &defaults.sql_file).map(read).transpose()?,
        given => given,
    };
    let checkpoints = args.checkpoints.or(defaults.checkpoints).map_or(3, NonZeroU16::get);
    let (cluster, server) = (settings.cluster()?, settings.server()?);
    let request = Request {
        compare: args.compare.or(defaults.compare).unwrap_or(false).then_some(checkpoints.into()),
        timeline: args.timeline.map(Timeline),
        backup: args.backup.map(|name| name.id_in(&cluster, args.timeline)).transpose()?,
        scratch: settings.scratch(args.scratch),
        bindir: settings.bindir(args.bindir),
        sql,
        database: server.dbname().unwrap_or("postgres").to_owned(),
        memory: args.memory.bytes(settings),
        program: settings.program(cluster.repository())?,
    };
    let cancelled = crate::signals::cancel_on_signal()?;
    let report = drill(&cluster, &request, Arc::new(Progress::new()), &cancelled)?;
    output::report(settings.json(), &report, |report| {
        let mut text = format!(
            "The drill passed: backup {} recovered to {} in {:.1} s, and pg_amcheck found no fault.\n",
            report.backup, report.stop_lsn, report.recovery_seconds
        );
        if request.sql.is_some() {
            text += "The SQL check passed.\n";
        }
        if let Some(comparison) = &report.comparison {
            for point in &comparison.points {
                text += &format!(
                    "At {}, all {} pages agree with PostgreSQL's own replay from backup {}.\n",
                    point.lsn, point.pages, comparison.against
                );
            }
            text += if comparison.confirmed { "The synthetic backup is now confirmed." } else { "" };
        }
        text
    })
}
