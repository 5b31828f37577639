mod prometheus;
mod text;

use anyhow::{Result, ensure};

use crate::output;
use crate::settings::Settings;
pub use text::{cost, damage_line, gap_line, history_line, span};

#[derive(clap::Args)]
pub struct Args {
    /// Print metrics in Prometheus's text format
    #[arg(long)]
    prometheus: bool,
}

pub fn run(settings: &Settings, args: &Args) -> Result<()> {
    ensure!(!(args.prometheus && settings.json()), "--prometheus and --json cannot be used together");
    let status = pgreel_ops::status::status(&settings.repository()?, settings.cluster_id()?)?;
    output::report(settings.json(), &status, if args.prometheus { prometheus::render } else { text::render })
}
