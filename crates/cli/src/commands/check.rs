use std::time::Duration;

use anyhow::Result;

use crate::settings::Settings;
use crate::{input, output};

#[derive(clap::Args)]
pub struct Args {
    /// How long to wait for the segment to arrive [default: 60s]
    #[arg(long, value_parser = input::duration, value_name = "DURATION")]
    timeout: Option<Duration>,
}

pub fn run(settings: &Settings, args: &Args) -> Result<()> {
    let report = pgreel_ops::check::check(
        &settings.repository()?,
        &settings.server()?,
        settings.cluster_id()?,
        args.timeout.or(settings.defaults().check_timeout).unwrap_or(Duration::from_mins(1)),
    )?;
    output::report(settings.json(), &report, |report| {
        let next = if report.backups == 0 {
            "\nThere is no backup yet, so nothing can be restored. Next: `pgreel backup`."
        } else {
            ""
        };
        let way = if report.archiver { "Archiving" } else { "Streaming" };
        format!("{way} works: {} was stored and read back in {:.2} s.{next}", report.segment, report.seconds)
    })
}
