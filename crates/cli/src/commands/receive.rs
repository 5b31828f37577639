use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use pgreel_ops::receive::{Options, Report, receive};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::input;
use crate::output::{self, bytes};
use crate::settings::Settings;

/// Not that of other commands: `synchronous_standby_names` would take a backup for the receiver.
const APPLICATION_NAME: &str = "pgreel_receive";

#[derive(clap::Args)]
pub struct Args {
    /// The replication slot, which is created if the server lacks it [default: pgreel]
    #[arg(long, value_name = "NAME")]
    slot: Option<String>,
    /// Confirm WAL as soon as it is durable, to be named as pgreel_receive in synchronous_standby_names
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = input::switch, value_name = "BOOL")]
    synchronous: Option<bool>,
}

pub fn run(settings: &Settings, args: Args) -> Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // A second signal ends the process at once, which loses nothing that was confirmed.
        flag::register_conditional_shutdown(signal, 1, stop.clone())?;
        flag::register(signal, stop.clone())?;
    }
    let mut server = settings.server()?;
    server.set_fallback_application_name(APPLICATION_NAME)?;
    let defaults = settings.defaults();
    let options = Options {
        slot: args.slot.or(defaults.slot.clone()).unwrap_or("pgreel".into()),
        synchronous: args.synchronous.or(defaults.synchronous).unwrap_or(false),
        cluster: settings.cluster_id()?,
    };
    let report = receive(&settings.repository()?, &server, &options, &stop)?;
    output::report(settings.json(), &report, describe)
}

fn describe(report: &Report) -> String {
    match report.flushed_lsn.zip(report.timeline) {
        Some((lsn, timeline)) => {
            format!(
                "Stopped at {lsn} on timeline {timeline}, after receiving {}.",
                bytes(report.received_bytes)
            )
        }
        None => "Stopped before any WAL was received.".into(),
    }
}
