mod check;
mod prometheus;
mod text;

use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::output;
use crate::settings::Settings;
pub use text::{cost, damage_line, gap_line, history_line, span};

#[derive(clap::Args)]
pub struct Args {
    /// Print metrics in Prometheus's text format
    #[arg(long)]
    prometheus: bool,
    /// List what is not healthy or is too old, and exit with 1 if anything is
    #[arg(long, conflicts_with = "prometheus")]
    pub check: bool,
    #[command(flatten)]
    limits: check::LimitFlags,
}

pub fn run(settings: &Settings, args: &Args) -> Result<ExitCode> {
    ensure!(!(args.prometheus && settings.json()), "--prometheus and --json cannot be used together");
    let status = pgreel_ops::status::status(&settings.repository()?, settings.cluster_id()?)?;
    if args.check {
        let checked = check::check(status, &args.limits.limits(settings));
        output::report(settings.json(), &checked, check::render)?;
        return Ok(if checked.failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    output::report(
        settings.json(),
        &status,
        if args.prometheus { prometheus::render } else { text::render },
    )?;
    Ok(ExitCode::SUCCESS)
}
