use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use pgreel_ops::expire::{self, Kept, Options, Reason, Report};
use pgreel_repo::backup::BackupId;
use serde_json::json;

use crate::input;
use crate::output::{self, Progress, bytes, counted};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// Keep this many of the newest backups that can be restored
    #[arg(long, value_name = "N", env = "PGREEL_KEEP")]
    keep: Option<NonZeroUsize>,
    /// Keep every point this far back recoverable, as in "14 days"
    #[arg(long, value_name = "DURATION", value_parser = input::duration, env = "PGREEL_WINDOW")]
    window: Option<Duration>,
    /// Say what would be removed, but remove nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub struct PinArgs {
    /// The backup, as `pgreel status` lists it
    id: BackupId,
}

pub fn run(settings: &Settings, args: &Args) -> Result<()> {
    let options = Options {
        keep: args.keep.or(settings.keep()).map(usize::from),
        window: args.window.or(settings.window()?),
        dry_run: args.dry_run,
    };
    let report = expire::expire(&settings.cluster()?, options, &Progress::new())?;
    output::report(settings.json(), &report, describe)
}

pub fn set_pin(settings: &Settings, PinArgs { id }: &PinArgs, pinned: bool) -> Result<()> {
    let cluster = settings.cluster()?;
    let (change, outcome): (fn(_, _) -> _, _) = match pinned {
        true => (expire::pin, "is pinned: expire keeps it, with the WAL that makes it consistent"),
        false => (expire::unpin, "is not pinned"),
    };
    change(&cluster, id)?;
    output::report(settings.json(), &json!({ "id": id, "pinned": pinned }), |_| {
        format!("Backup {id} {outcome}.")
    })
}

fn describe(report: &Report) -> String {
    if !report.deferred_by.is_empty() {
        let others = report.deferred_by.join(" and ");
        return format!(
            "Nothing was removed, because other work is running: {others}.\nRun expire again later."
        );
    }
    let (expired, removed, rewrote) = match report.dry_run {
        true => ("would expire", "Would remove", "rewrite"),
        false => ("expired", "Removed", "rewrote"),
    };
    let mut lines: Vec<String> = report.expired.iter().map(|id| format!("{id}  {expired}")).collect();
    lines.extend(report.kept.iter().map(kept_line));
    lines.sort();
    lines.push(format!(
        "{removed} {}, {} and {}, and {rewrote} {}: {} freed.",
        counted(report.expired.len(), "backup"),
        counted(report.removed_segments, "segment"),
        counted(report.removed_packs, "pack"),
        counted(report.rewritten_packs, "pack"),
        bytes(report.freed_bytes)
    ));
    lines.join("\n")
}

fn kept_line(kept: &Kept) -> String {
    let reason = match kept.reason {
        Reason::Pinned => "pinned",
        Reason::Newest => "the newest",
        Reason::Count => "one of the newest",
        Reason::Window => "needed for the window",
        Reason::Timeline => "the newest that leads to a timeline in use",
        Reason::Ancestor => "an unconfirmed synthetic backup descends from it",
        Reason::Broken => "broken, but recent",
    };
    format!("{}  kept{}: {reason}", kept.id, if kept.continuous { " with all later WAL" } else { "" })
}
