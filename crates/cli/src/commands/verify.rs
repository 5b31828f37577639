use std::process::ExitCode;

use anyhow::Result;
use pgreel_ops::verify::{BrokenBackup, ClusterReport, Fault, Report, verify, verify_and_mend};

use super::status::{cost, damage_line, gap_line, history_line, span};
use crate::output::{self, Progress, bytes, counted};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// Take what is damaged or missing from this copy or original: a name in the settings file, or an address
    #[arg(long, value_name = "REPO")]
    mend_from: Option<String>,
}

pub fn run(settings: &Settings, args: &Args) -> Result<ExitCode> {
    crate::signals::exit_on_signal()?;
    let report = match &args.mend_from {
        None => verify(&settings.repository()?, settings.cluster_id()?, &Progress::new())?,
        Some(other) => {
            let repository = settings.repository_or_copy()?;
            let other = repository.open_peer(&settings.options_of(other)?)?;
            verify_and_mend(&repository, &other, settings.cluster_id()?, &Progress::new())?
        }
    };
    output::report(settings.json(), &report, describe)?;
    Ok(if report.sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(report: &Report) -> String {
    let mut lines: Vec<String> = report.mended.iter().map(|name| format!("{name} is mended.")).collect();
    lines.extend(report.faults.iter().map(fault_line));
    lines.extend(report.clusters.iter().flat_map(cluster_lines));
    lines.push(if report.sound {
        "Nothing is damaged or missing.".into()
    } else {
        "The repository is damaged.\n  \
         hint: take a new backup, which shares nothing that is damaged. `pgreel wal push --repair` takes WAL from any \
         server that still has it, and --mend-from takes it all from a copy."
            .into()
    });
    lines.join("\n")
}

fn cluster_lines(cluster: &ClusterReport) -> Vec<String> {
    let mut details: Vec<String> = cluster.faults.iter().map(fault_line).collect();
    details.extend(cluster.missing_histories.iter().map(history_line));
    details.extend(cluster.gaps.iter().map(gap_line));
    details.extend(cluster.damage.iter().map(damage_line));
    details.extend(cluster.broken_backups.iter().map(backup_line));
    for line in cluster.timelines.iter().filter(|_| !cluster.sound) {
        details.extend(
            line.windows
                .iter()
                .map(|window| format!("timeline {} can be recovered from {}", line.timeline, span(window))),
        );
    }
    let head = format!(
        "Cluster {}: read {} and {}, {} in {}.",
        cluster.system_id,
        counted(cluster.backups, "backup"),
        counted(cluster.segments, "segment"),
        bytes(cluster.stored_bytes),
        counted(cluster.objects, "object")
    );
    [head].into_iter().chain(details.iter().map(|line| format!("  {line}"))).collect()
}

fn fault_line(fault: &Fault) -> String {
    format!("{}: {}", fault.object, fault.problem)
}

fn backup_line(backup: &BrokenBackup) -> String {
    let cost = backup.loss.map(cost).unwrap_or_default();
    format!("backup {} cannot be restored: {}{cost}", backup.id, backup.problem)
}
