use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use pgreel_ops::drill::{Request, drill};
use pgreel_repo::backup::BackupId;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::Memory;
use crate::output::{self, Progress};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// Also replay with PostgreSQL alone and compare the pages, which confirms a synthetic backup
    #[arg(long)]
    compare: bool,
    /// Start from this backup [default: the newest]
    #[arg(long, value_name = "ID")]
    backup: Option<BackupId>,
    /// A check of your own, run in the database that -d names. An error, false or null fails the drill
    #[arg(long)]
    sql: Option<String>,
    /// The same, from a file
    #[arg(long, value_name = "FILE", conflicts_with = "sql")]
    sql_file: Option<PathBuf>,
    /// Where to make the scratch directory. It needs room for the cluster, and for two with --compare
    #[arg(long, value_name = "DIR", default_value = "/var/tmp", env = "TMPDIR")]
    scratch: PathBuf,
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
    let sql = args.sql_file.map(read).transpose()?.or(args.sql);
    let (cluster, server) = (settings.cluster()?, settings.server()?);
    let request = Request {
        compare: args.compare,
        backup: args.backup,
        scratch: args.scratch,
        bindir: args.bindir,
        sql,
        database: server.dbname().unwrap_or("postgres").to_owned(),
        user: server.user().to_owned(),
        memory: args.memory.memory,
        program: settings.program(cluster.repository())?,
    };
    // The first signal ends the drill at its next step, with the server stopped and the copy removed. A second one kills it.
    let cancelled = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, cancelled.clone())?;
        signal_hook::flag::register(signal, cancelled.clone())?;
    }
    let report = drill(&cluster, &request, &Progress::new(), &cancelled)?;
    output::report(settings.json(), &report, |report| {
        let mut text = format!(
            "The drill passed: backup {} recovered to {} in {:.1} s, and pg_amcheck found no fault.\n",
            report.backup, report.stop_lsn, report.recovery_seconds
        );
        if request.sql.is_some() {
            text += "The SQL check passed.\n";
        }
        if let Some(comparison) = &report.comparison {
            text += &format!(
                "At {}, all {} pages agree with PostgreSQL's own replay from backup {}.\n",
                comparison.lsn, comparison.pages, comparison.against
            );
            text += if comparison.confirmed { "The synthetic backup is now confirmed." } else { "" };
        }
        text
    })
}
