use anyhow::Result;
use pgreel_ops::timeline::{Report, set_abandoned};
use pgreel_wal::Timeline;

use crate::output;
use crate::settings::Settings;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Mark a timeline as a stray: no command takes it for the latest, and expire may remove it
    Abandon {
        /// The timeline, as `pgreel status` lists it
        #[arg(value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        timeline: u32,
        /// Take the mark back
        #[arg(long)]
        undo: bool,
    },
}

pub fn run(settings: &Settings, &Command::Abandon { timeline, undo }: &Command) -> Result<()> {
    let report = set_abandoned(&settings.cluster()?, Timeline(timeline), !undo)?;
    output::report(settings.json(), &report, |Report { timeline, abandoned, live_timelines }| {
        let state = match abandoned {
            true => "is abandoned. If a server archives another transaction on it, it competes again",
            false => "is not abandoned",
        };
        let live: Vec<String> = live_timelines.iter().map(Timeline::to_string).collect();
        match live.as_slice() {
            [latest] => format!("Timeline {timeline} {state}.\nThe latest is timeline {latest}."),
            _ => format!("Timeline {timeline} {state}.\nTimelines {} compete.", live.join(" and ")),
        }
    })
}
