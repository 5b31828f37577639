use std::time::Duration;

use anyhow::Result;

use crate::settings::Settings;
use crate::{input, output};

#[derive(clap::Args)]
pub struct Args {
    /// How long to wait for the segment to arrive
    #[arg(long, default_value = "60s", value_parser = input::duration, value_name = "DURATION")]
    timeout: Duration,
}

pub fn run(settings: &Settings, args: &Args) -> Result<()> {
    let report = pgreel_ops::check::check(
        &settings.repository()?,
        &settings.server()?,
        settings.cluster_id()?,
        args.timeout,
    )?;
    output::report(settings.json(), &report, |report| {
        let next = if report.backups == 0 {
            "\nThere is no backup yet, so nothing can be restored. Next: `pgreel backup`."
        } else {
            ""
        };
        format!(
            "Archiving works: {} was stored and read back in {:.2} s.{next}",
            report.segment, report.seconds
        )
    })
}
