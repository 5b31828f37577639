mod json;
mod text;

use anyhow::Result;
use pgreel_ops::changes::Comparison;

use super::transaction_flags::TransactionFlags;
use crate::output::{self, Progress};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    transaction: TransactionFlags,
    /// Show every row, and long values whole. JSON always does [default: 20 rows of each table]
    #[arg(long)]
    all: bool,
}

pub fn run(settings: &Settings, args: Args) -> Result<()> {
    crate::signals::exit_on_signal()?;
    let (history, request) = args.transaction.request(settings)?;
    let changes = {
        let progress = Progress::new();
        Comparison::begin(&history, &request, &progress)?.finish(&progress)?
    };
    match settings.json() {
        true => output::stream_json(&json::Report::of(&changes)),
        false => output::stream(|out| text::write(&changes, args.all, out)).map(drop),
    }
}
