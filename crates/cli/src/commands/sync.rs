use std::process::ExitCode;

use anyhow::Result;
use pgreel_ops::sync::{self, Fault, Report};

use crate::output::{self, Progress, bytes, counted};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// The copy: a name in the settings file, or an address as for --repo
    #[arg(value_name = "DEST")]
    destination: String,
    /// Go on until stopped, and keep the copy seconds behind
    #[arg(long)]
    follow: bool,
    /// Take DEST as the copy from now on, though it is an original or the copy of another
    #[arg(long, conflicts_with = "forget")]
    as_copy: bool,
    /// Copy nothing, but take this copy out of `status`. The copy is not touched
    #[arg(long, conflicts_with = "follow")]
    forget: bool,
}

pub fn run(settings: &Settings, args: &Args) -> Result<ExitCode> {
    crate::signals::exit_on_signal()?;
    settings.ensure_no_slip(&args.destination)?;
    let (source, options) = (settings.repository()?, settings.options_of(&args.destination)?);
    let place = options.location.to_string();
    if args.forget {
        sync::forget(&source, &options.location)?;
        let result = serde_json::json!({ "destination": place, "forgotten": true });
        output::report(settings.json(), &result, |_| format!("The copy at {place} is forgotten."))?;
        return Ok(ExitCode::SUCCESS);
    }
    // A cluster in the settings file is the default of other commands, and no reason to leave the rest without a copy.
    let wanted = settings.cluster_flag()?;
    if wanted.is_some() {
        pgreel_ops::choose_cluster(&source, wanted)?;
    }
    let (copy, is_new) = sync::open_destination(&source, &options, args.as_copy)?;
    settings.share_default_key(&copy)?;
    if is_new {
        tracing::info!("created a repository at {place}");
    }
    if args.follow {
        tracing::info!("following {} into {place}", source.location());
        match sync::follow(&source, &copy, wanted)? {}
    }
    let report = sync::sync(&source, &copy, wanted, &Progress::new())?;
    output::report(settings.json(), &report, describe)?;
    Ok(if report.complete { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(report: &Report) -> String {
    let fault_line = |fault: &Fault| format!("{} is not copied: {}", fault.object, fault.problem);
    let mut lines: Vec<String> = report.faults.iter().map(fault_line).collect();
    for cluster in &report.clusters {
        lines.push(format!(
            "Cluster {}: copied {} and {}, {}.",
            cluster.system_id,
            counted(cluster.backups.len(), "backup"),
            counted(cluster.segments, "segment"),
            bytes(cluster.stored_bytes)
        ));
        lines.extend(cluster.faults.iter().map(|fault| format!("  {}", fault_line(fault))));
    }
    lines.push(match report.complete {
        true => format!("{} is up to date.", report.destination),
        false => format!(
            "{} has all the rest.\n  hint: `pgreel verify` says what is damaged, and --mend-from takes what the copy has of it.",
            report.destination
        ),
    });
    lines.join("\n")
}
