use anyhow::Result;
use pgreel_ops::undo::{Request, undo};

use super::transaction_flags::TransactionFlags;
use crate::output::{self, Progress};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    transaction: TransactionFlags,
    /// Leave alone the rows that later work is in the way of, and put back the others [default: fail as a whole]
    #[arg(long)]
    skip_conflicts: bool,
}

pub fn run(settings: &Settings, args: Args) -> Result<()> {
    crate::signals::exit_on_signal()?;
    output::ensure_piped()?;
    output::stream_whole(settings.json(), |out| {
        let (history, changes) = args.transaction.request(settings)?;
        undo(&history, &Request { changes, skip_conflicts: args.skip_conflicts }, &Progress::new(), out)
    })
}
