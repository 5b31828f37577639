use anyhow::Result;
use pgreel_wal::Timeline;

use super::Memory;
use crate::output::{self, Progress, bytes};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// Follow this timeline [default: the latest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    timeline: Option<u32>,
    #[command(flatten)]
    memory: Memory,
}

pub(super) fn run(settings: &Settings, args: &Args) -> Result<()> {
    crate::signals::exit_on_signal()?;
    let timeline = args.timeline.map(Timeline);
    let report = pgreel_ops::merge::merge(
        &settings.cluster()?,
        timeline,
        args.memory.bytes(settings),
        &Progress::new(),
    )?;
    output::report(settings.json(), &report, |report| match &report.backup {
        Some(backup) => format!(
            "Rolled backup {} forward through {} of WAL.\n{}\nNext: `pgreel drill --compare` confirms it.",
            report.parent,
            bytes(report.wal_bytes),
            super::backup::describe(backup)
        ),
        None => format!(
            "Nothing to merge: the archive has no checkpoint that backup {} can be rolled forward to.",
            report.parent
        ),
    })
}
