//! The status as metrics. Alerts rely on these names: add to them, and never rename one.

use jiff::Timestamp;
use pgreel_ops::status::{ClusterStatus, CopyStatus, Status, UnreadableCluster};
use pgreel_repo::{ClusterName, SystemId};

/// A name, what it means, and a cluster's value unless it has none.
type Gauge = (&'static str, &'static str, fn(&ClusterStatus) -> Option<f64>);

const GAUGES: &[Gauge] = &[
    ("cluster_current", "1 for a live cluster, 0 for one that was retired or upgraded.", |it| {
        flag(it.current)
    }),
    ("healthy", "1 if nothing is missing, damaged or ambiguous, and no last drill or verify failed.", |it| {
        flag(it.healthy)
    }),
    ("backups", "Backups that can be restored.", |it| count(restorable(it))),
    ("broken_backups", "Backups that cannot be restored.", |it| {
        count(it.backups.len() - restorable(it) + it.unreadable_backups.len())
    }),
    ("unconfirmed_backups", "Synthetic backups that no drill has confirmed.", |it| {
        count(it.backups.iter().filter(|backup| !backup.trusted).count())
    }),
    ("last_backup_timestamp_seconds", "When the newest restorable backup ended.", |it| {
        it.last_backup_time.map(unix)
    }),
    ("last_backup_age_seconds", "The age of the newest restorable backup, or +Inf.", |it| {
        age(it.last_backup_age_seconds)
    }),
    ("last_backup_corrupt_pages", "Pages of the newest backup that failed their checksum.", |it| {
        it.backups.last().map(|backup| backup.info.corrupt_pages as f64)
    }),
    (
        "oldest_check_age_seconds",
        "The time in which all of the newest backup was read back or written.",
        |it| it.oldest_check_age_seconds.map(|seconds| seconds as f64),
    ),
    ("last_wal_timestamp_seconds", "When WAL was last stored.", |it| it.last_wal_time.map(unix)),
    ("last_wal_age_seconds", "The time since WAL was last stored, or +Inf.", |it| {
        age(it.last_wal_age_seconds)
    }),
    ("last_recoverable_timestamp_seconds", "The latest time that can be recovered.", |it| {
        it.last_recoverable_time.map(unix)
    }),
    ("wal_gaps", "Runs of segments that are missing.", |it| count(it.gaps.len())),
    ("wal_missing_segments", "Segments in those runs.", |it| {
        Some(it.gaps.iter().map(|gap| gap.segments as f64).sum())
    }),
    ("wal_damaged_segments", "Segments that recovery cannot pass.", |it| count(it.damage.len())),
    ("wal_missing_histories", "Timelines without a history file.", |it| count(it.missing_histories.len())),
    ("competing_timelines", "Timelines that were written after a newer one began.", |it| {
        count(it.competing_timelines.len())
    }),
    ("wal_segments", "Whole segments in the archive.", |it| Some(it.space.wal_segments as f64)),
    ("wal_bytes", "Their size as the server wrote them.", |it| Some(it.space.wal_bytes as f64)),
    ("wal_stored_bytes", "Their size in the repository.", |it| Some(it.space.wal_stored_bytes as f64)),
    ("backup_bytes", "The size of all backups when restored.", |it| Some(it.space.backup_bytes as f64)),
    ("backup_stored_bytes", "Their size in the repository.", |it| Some(it.space.backup_stored_bytes as f64)),
    ("last_drill_timestamp_seconds", "When the last drill ran.", |it| {
        Some(unix(it.last_drill.as_ref()?.time))
    }),
    ("last_drill_success", "1 if it passed.", |it| flag(it.last_drill.as_ref()?.success)),
    ("last_drill_duration_seconds", "How long its recovery took.", |it| {
        Some(it.last_drill.as_ref()?.seconds)
    }),
    ("last_verify_timestamp_seconds", "When verify last ran.", |it| {
        Some(unix(it.last_verify.as_ref()?.time))
    }),
    ("last_verify_success", "1 if it found nothing wrong.", |it| flag(it.last_verify.as_ref()?.success)),
    ("last_sync_timestamp_seconds", "In a copy, when it was last brought up to date.", |it| {
        Some(unix(it.last_sync.as_ref()?.time?))
    }),
    ("last_sync_faults", "What that sync could not copy.", |it| Some(it.last_sync.as_ref()?.faults as f64)),
];

/// The same for each copy, which these have a label for.
type CopyGauge = (&'static str, &'static str, fn(&CopyStatus) -> u64);

const COPY_GAUGES: &[CopyGauge] = &[
    ("copy_lag_seconds", "The age of the oldest WAL or backup that a copy lacks.", |it| it.lag_seconds),
    ("copy_faults", "What the last sync could not copy.", |it| it.faults),
];

pub fn render(status: &Status) -> String {
    let head = |name, help| format!("# HELP pgreel_{name} {help}\n# TYPE pgreel_{name} gauge\n");
    let mut text = head("clusters", "Clusters that are reported.");
    text += &format!("pgreel_clusters {}\n", status.clusters.len() + status.unreadable_clusters.len());
    text += &head("status_timestamp_seconds", "When these metrics were taken.");
    text += &format!("pgreel_status_timestamp_seconds {}\n", status.time.as_second());
    for &(metric, help, value) in GAUGES {
        let readable = status.clusters.iter().map(|it| sample(metric, it.system_id, &it.name, value(it)));
        let unreadable = status.unreadable_clusters.iter();
        let unreadable =
            unreadable.map(|it| sample(metric, it.system_id, &it.name, of_unreadable(metric, it)));
        let samples: String = readable.chain(unreadable).flatten().collect();
        if !samples.is_empty() {
            text += &(head(metric, help) + &samples);
        }
    }
    for &(metric, help, value) in COPY_GAUGES {
        let copies = status.clusters.iter().flat_map(|it| it.copies.iter().map(move |copy| (it, copy)));
        let sample = |(cluster, copy): (&ClusterStatus, &CopyStatus)| {
            let place = copy.repository.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            let labels = labels(cluster.system_id, &cluster.name);
            format!("pgreel_{metric}{{{labels},copy=\"{place}\"}} {}\n", value(copy))
        };
        let samples: String = copies.map(sample).collect();
        if !samples.is_empty() {
            text += &(head(metric, help) + &samples);
        }
    }
    text
}

fn labels(id: SystemId, name: &Option<ClusterName>) -> String {
    let name = name.as_ref().map_or(String::new(), |name| format!(",name=\"{name}\""));
    format!("system_id=\"{id}\"{name}")
}

fn sample(metric: &str, id: SystemId, name: &Option<ClusterName>, value: Option<f64>) -> Option<String> {
    let value = value.map(|n| if n.is_finite() { (n + 0.0).to_string() } else { "+Inf".into() })?;
    Some(format!("pgreel_{metric}{{{}}} {value}\n", labels(id, name)))
}

/// Enough for the alert on health to fire.
fn of_unreadable(metric: &str, cluster: &UnreadableCluster) -> Option<f64> {
    match metric {
        "cluster_current" => flag(cluster.current),
        "healthy" => flag(false),
        _ => None,
    }
}

fn restorable(cluster: &ClusterStatus) -> usize {
    cluster.backups.iter().filter(|backup| backup.restorable).count()
}

fn flag(value: bool) -> Option<f64> {
    Some(value.into())
}

fn count(value: usize) -> Option<f64> {
    Some(value as f64)
}

/// What never happened is infinitely old, so that an alert on the age fires.
fn age(seconds: Option<u64>) -> Option<f64> {
    Some(seconds.map_or(f64::INFINITY, |seconds| seconds as f64))
}

fn unix(time: Timestamp) -> f64 {
    time.as_second() as f64
}
