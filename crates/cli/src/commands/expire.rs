use std::num::NonZeroUsize;

use anyhow::Result;
use jiff::fmt::friendly::{Designator, Spacing, SpanPrinter};
use jiff::{Span, Timestamp};
use pgreel_ops::expire::{self, Kept, Options, Policy, Reason, Report};
use serde_json::json;

use crate::output::{self, Progress, bytes, counted};
use crate::settings::Settings;
use crate::{input, signals};

#[derive(clap::Args)]
pub struct Args {
    /// Keep this many of the newest backups that can be restored
    #[arg(long, value_name = "N", env = "PGREEL_KEEP")]
    keep: Option<NonZeroUsize>,
    /// Keep every point this far back recoverable, as in "14 days" or "6 months"
    #[arg(long, value_name = "DURATION", value_parser = input::retention, env = "PGREEL_WINDOW")]
    window: Option<Span>,
    /// Keep the last backup of each of the last N days that have one, in UTC
    #[arg(long, value_name = "N", env = "PGREEL_KEEP_DAILY")]
    keep_daily: Option<NonZeroUsize>,
    /// The same for weeks, which begin on Monday
    #[arg(long, value_name = "N", env = "PGREEL_KEEP_WEEKLY")]
    keep_weekly: Option<NonZeroUsize>,
    /// The same for months
    #[arg(long, value_name = "N", env = "PGREEL_KEEP_MONTHLY")]
    keep_monthly: Option<NonZeroUsize>,
    /// The same for years
    #[arg(long, value_name = "N", env = "PGREEL_KEEP_YEARLY")]
    keep_yearly: Option<NonZeroUsize>,
    /// Remove this backup and no other, whatever the rules above say. Repeat it for several
    #[arg(long, value_name = "ID")]
    backup: Vec<input::BackupName>,
    /// Also give up the data of an interrupted backup, and the WAL that is held for restored directories and for copies
    #[arg(long)]
    reclaim: bool,
    /// Say what would be removed, but remove nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub struct PinArgs {
    /// The backup, as `pgreel status` lists it, or `latest`
    id: input::BackupName,
    /// Why it is kept
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    /// When the pin ends, as in "2033-01-01 00:00 UTC" [default: never]
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    until: Option<Timestamp>,
}

#[derive(clap::Args)]
pub struct UnpinArgs {
    /// The backup, as `pgreel status` lists it, or `latest`
    id: input::BackupName,
}

pub fn run(settings: &Settings, args: &Args) -> Result<()> {
    signals::exit_on_signal()?;
    // It rewrites packs, also in a copy that takes no other writer. Its lease keeps `sync` off.
    settings.repository_or_copy()?;
    let cluster = settings.cluster()?;
    let stored = if args.backup.is_empty() { settings.retention(&cluster)? } else { Policy::default() };
    let count = |flag: Option<NonZeroUsize>, setting| flag.map(usize::from).or(setting);
    let policy = Policy {
        keep: count(args.keep, stored.keep),
        window: args.window.or(stored.window),
        keep_daily: count(args.keep_daily, stored.keep_daily),
        keep_weekly: count(args.keep_weekly, stored.keep_weekly),
        keep_monthly: count(args.keep_monthly, stored.keep_monthly),
        keep_yearly: count(args.keep_yearly, stored.keep_yearly),
    };
    let backups = args.backup.iter().map(|name| name.id_in(&cluster, None)).collect::<Result<_, _>>()?;
    let options = Options { policy, backups, reclaim: args.reclaim, dry_run: args.dry_run };
    let report = expire::expire(&cluster, &options, &Progress::new())?;
    output::report(settings.json(), &report, describe)
}

pub fn pin(settings: &Settings, PinArgs { id, note, until }: PinArgs) -> Result<()> {
    signals::exit_on_signal()?;
    let cluster = settings.cluster()?;
    let id = id.id_in(&cluster, None)?;
    let pin = expire::pin(&cluster, &id, note, until)?;
    let result = json!({ "id": id, "pinned": true, "note": pin.note, "until": pin.until });
    output::report(settings.json(), &result, |_| {
        let pinned = pinned(pin.until, pin.note.as_deref());
        format!("Backup {id} is {pinned}: expire keeps it, with the WAL that makes it consistent.")
    })
}

pub fn unpin(settings: &Settings, UnpinArgs { id }: &UnpinArgs) -> Result<()> {
    let cluster = settings.cluster()?;
    let id = id.id_in(&cluster, None)?;
    expire::unpin(&cluster, &id)?;
    output::report(settings.json(), &json!({ "id": id, "pinned": false }), |_| {
        format!("Backup {id} is not pinned.")
    })
}

fn describe(report: &Report) -> String {
    if !report.deferred_by.is_empty() && report.freed_bytes == 0 {
        let others = report.deferred_by.join(" and ");
        return format!(
            "Nothing was removed, because other work is running: {others}.\nRun expire again later."
        );
    }
    let (expired, removed, rewrote) = match report.dry_run {
        true => ("would expire", "Would remove", "rewrite"),
        false => ("expired", "Removed", "rewrote"),
    };
    let mut lines = match &report.policy {
        Some(policy) => policy_lines(policy, report.window_start),
        None => vec!["Keeping every backup that was not named.".into()],
    };
    let mut backups: Vec<String> = report.expired.iter().map(|id| format!("{id}  {expired}")).collect();
    backups.extend(report.kept.iter().map(kept_line));
    backups.sort();
    lines.extend(backups);
    for work in report.held_by.iter().chain(&report.deferred_by) {
        lines.push(format!("Some data stays, because other work is running: {work}."));
    }
    for held in &report.held_wal {
        lines.push(format!(
            "The WAL for {} on {} stays until its recovery ends, or until {:.0}.",
            held.directory, held.host, held.until
        ));
    }
    for held in &report.held_for_copies {
        lines.push(format!(
            "The copy at {} lacks {}. That WAL stays until `pgreel sync` has run, or until {:.0}.",
            held.repository,
            counted(held.segments, "segment"),
            held.until
        ));
    }
    if report.combined_packs > 0 {
        let combined = if report.dry_run { "Would combine" } else { "Combined" };
        lines.push(format!(
            "{combined} {}, for quicker restores.",
            counted(report.combined_packs, "small pack")
        ));
    }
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

/// The policy as it was understood, a rule a line.
fn policy_lines(policy: &Policy, window_start: Option<Timestamp>) -> Vec<String> {
    let mut lines = vec!["Keeping:".to_owned()];
    if let Some((window, start)) = policy.window.zip(window_start) {
        let words =
            SpanPrinter::new().designator(Designator::Verbose).spacing(Spacing::BetweenUnitsAndDesignators);
        lines
            .push(format!("  every point of the last {}, back to {start:.0}", words.span_to_string(&window)));
    }
    let (own, later) = ("without later WAL", "with all later WAL");
    let recent = if policy.window.is_some() { own } else { later };
    lines.extend(policy.keep.map(|count| format!("  the newest {}, {recent}", counted(count, "backup"))));
    let calendar = [
        (policy.keep_daily, "day", recent),
        (policy.keep_weekly, "week", own),
        (policy.keep_monthly, "month", own),
        (policy.keep_yearly, "year", own),
    ];
    for (count, period, wal) in calendar {
        lines.extend(
            count.map(|count| format!("  one backup a {period} for {}, {wal}", counted(count, period))),
        );
    }
    lines
}

pub fn pinned(until: Option<Timestamp>, note: Option<&str>) -> String {
    let until = until.map(|until| format!(" until {until:.0}")).unwrap_or_default();
    format!("pinned{until}{}", note.map(|note| format!(" ({note:?})")).unwrap_or_default())
}

fn kept_line(kept: &Kept) -> String {
    let reason = match kept.reason {
        Reason::Pinned => &pinned(kept.pinned_until, kept.pin_note.as_deref()),
        Reason::NotNamed => "not named",
        Reason::Newest => "the newest",
        Reason::Count => "one of the newest",
        Reason::Window => "needed for the window",
        Reason::Daily => "daily",
        Reason::Weekly => "weekly",
        Reason::Monthly => "monthly",
        Reason::Yearly => "yearly",
        Reason::Timeline => "it leads to a timeline in use",
        Reason::Intact => "the last without corrupt pages",
        Reason::Ancestor => "an unconfirmed synthetic backup descends from it",
        Reason::InUse => "in use by running work",
        Reason::Broken => "broken, but recent",
    };
    format!("{}  kept{}: {reason}", kept.id, if kept.continuous { " with all later WAL" } else { "" })
}
