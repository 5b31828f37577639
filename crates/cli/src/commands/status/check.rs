//! `status --check`: whether all is healthy and fresh, for cron and for monitors that look at an exit code.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use pgreel_ops::status::{ClusterStatus, Status};
use serde::Serialize;

use super::text::{self, title};
use crate::input::{self, Limit};
use crate::output::counted;
use crate::settings::Settings;

/// A daily job, with time to spare.
const DAILY: Duration = Duration::from_hours(26);

#[derive(clap::Args)]
#[group(requires = "check", multiple = true)]
#[command(next_help_heading = "Limits of --check, each a duration or `off`")]
pub struct LimitFlags {
    /// The age of the newest WAL that is stored [default: 1h]
    #[arg(long, value_name = "AGE", value_parser = input::limit)]
    max_wal_age: Option<Limit>,
    /// The age of the newest backup that can be restored [default: 26h]
    #[arg(long, value_name = "AGE", value_parser = input::limit)]
    max_backup_age: Option<Limit>,
    /// The age of the oldest WAL or backup that a copy lacks [default: 26h]
    #[arg(long, value_name = "AGE", value_parser = input::limit)]
    max_copy_lag: Option<Limit>,
    /// The time since the last drill [default: off]
    #[arg(long, value_name = "AGE", value_parser = input::limit)]
    max_drill_age: Option<Limit>,
    /// The time since the last verify [default: off]
    #[arg(long, value_name = "AGE", value_parser = input::limit)]
    max_verify_age: Option<Limit>,
}

pub struct Limits {
    wal: Option<Duration>,
    backup: Option<Duration>,
    copy: Option<Duration>,
    drill: Option<Duration>,
    verify: Option<Duration>,
}

impl LimitFlags {
    pub fn limits(&self, settings: &Settings) -> Limits {
        let file = settings.defaults();
        let first = |flag: Option<Limit>, setting, default| flag.or(setting).map_or(default, |Limit(it)| it);
        Limits {
            wal: first(self.max_wal_age, file.max_wal_age, Some(Duration::from_hours(1))),
            backup: first(self.max_backup_age, file.max_backup_age, Some(DAILY)),
            copy: first(self.max_copy_lag, file.max_copy_lag, Some(DAILY)),
            drill: first(self.max_drill_age, file.max_drill_age, None),
            verify: first(self.max_verify_age, file.max_verify_age, None),
        }
    }
}

#[derive(Serialize)]
pub struct Checked {
    #[serde(flatten)]
    status: Status,
    pub failures: Vec<String>,
}

pub fn check(status: Status, limits: &Limits) -> Checked {
    let mut failures = Vec::new();
    for cluster in &status.clusters {
        let mut found = faults(cluster);
        if cluster.current {
            found.extend(too_old(cluster, status.time, limits));
        }
        let title = title(cluster.system_id, &cluster.name);
        failures.extend(found.iter().map(|failure| format!("{title}: {failure}")));
    }
    for cluster in &status.unreadable_clusters {
        let title = title(cluster.system_id, &cluster.name);
        failures.push(format!("{title}: it cannot be read: {}", cluster.error.message()));
    }
    if failures.is_empty() && !status.clusters.iter().any(|cluster| cluster.current) {
        failures.push("No live cluster is protected. `pgreel setup` adds one".into());
    }
    Checked { status, failures }
}

/// What is wrong whatever the time. It is never empty for a cluster that is not healthy.
fn faults(cluster: &ClusterStatus) -> Vec<String> {
    let mut lines = text::problems(cluster);
    lines.extend(cluster.last_drill.iter().filter(|it| !it.success).map(|_| "the last drill failed".into()));
    lines
        .extend(cluster.last_verify.iter().filter(|it| !it.success).map(|_| "the last verify failed".into()));
    if lines.is_empty() && !cluster.healthy {
        lines.push("no backup leads to the end of the archive".into());
    }
    let to_copies = cluster.copies.iter().map(|copy| ("to", &copy.repository, copy.faults));
    let from_original = cluster.last_sync.iter().map(|last| ("from", &last.repository, last.faults));
    for (direction, place, faults) in to_copies.chain(from_original).filter(|&(.., faults)| faults > 0) {
        lines.push(format!("the last sync {direction} {place} could not copy {}", counted(faults, "object")));
    }
    lines
}

fn too_old(cluster: &ClusterStatus, now: Timestamp, limits: &Limits) -> Vec<String> {
    let since = |time: Timestamp| now.duration_since(time).as_secs().max(0) as u64;
    let (drill, verify) = (cluster.last_drill.as_ref(), cluster.last_verify.as_ref());
    // A copy that was just made, or an archiver that is far behind, stores old WAL in new objects.
    let wal_age = cluster.last_wal_age_seconds.max(cluster.last_recoverable_time.map(since));
    let ages = [
        ("WAL", wal_age, limits.wal),
        ("backup", cluster.last_backup_age_seconds, limits.backup),
        ("drill", drill.map(|it| since(it.time)), limits.drill),
        ("verify", verify.map(|it| since(it.time)), limits.verify),
    ];
    let mut lines = Vec::new();
    for (what, age, limit) in ages {
        match (age, limit) {
            (_, None) => {}
            (None, _) if what == "backup" && cluster.last_backup_time.is_some() => {
                lines.push("the last backup has a time in the future".into())
            }
            (None, _) => lines.push(format!("there is no {what}")),
            (Some(age), Some(limit)) if age > limit.as_secs() => lines.push(format!(
                "the last {what} is {} old, and max_{}_age is {}",
                spelled(age),
                what.to_lowercase(),
                spelled(limit.as_secs())
            )),
            _ => {}
        }
    }
    for copy in &cluster.copies {
        if let Some(limit) = limits.copy.filter(|limit| copy.lag_seconds > limit.as_secs()) {
            let (lag, limit) = (spelled(copy.lag_seconds), spelled(limit.as_secs()));
            lines.push(format!("the copy {} is {lag} behind, and max_copy_lag is {limit}", copy.repository));
        }
    }
    lines
}

/// Not rounded, or an age could read the same as the limit that it exceeds.
fn spelled(seconds: u64) -> String {
    format!("{:#}", SignedDuration::from_secs(seconds.try_into().unwrap_or(i64::MAX)))
}

pub fn render(Checked { status, failures }: &Checked) -> String {
    match failures.len() {
        0 => format!("OK: {} is healthy and fresh.", status.repository),
        count => format!(
            "FAILED: {} has {}.\n  {}",
            status.repository,
            counted(count, "problem"),
            failures.join("\n  ")
        ),
    }
}
