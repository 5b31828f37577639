//! The status for people.

use std::fmt::Display;

use jiff::{RoundMode, Timestamp, TimestampRound, Unit};
use pgreel_history::{DamagedSegment, Gap, Loss, Rival, TimelineStatus, Window};
use pgreel_ops::status::{BackupStatus, ClusterStatus, CopyStatus, Status};
use pgreel_repo::{ClusterName, SystemId};
use pgreel_wal::Timeline;

use crate::commands::expire::pinned;
use crate::output::{bytes, counted};

/// The width of a timeline's drawing.
const CELLS: usize = 60;
/// A longer list of faults ends with a count.
const MOST_FAULTS: usize = 20;

pub fn render(status: &Status) -> String {
    let encrypted = if status.encrypted { " (encrypted)" } else { "" };
    let mut lines = vec![format!("Repository {}{encrypted}", status.repository)];
    if status.clusters.is_empty() && status.unreadable_clusters.is_empty() {
        lines.push("Nothing is stored yet. Next: `pgreel setup`, then `pgreel backup`.".into());
    }
    for cluster in &status.clusters {
        lines.push(String::new());
        lines.extend(overview(cluster, status.time));
        let backups = cluster.backups.iter().map(backup_line).collect();
        for (title, body) in
            [("Backups", backups), ("Recoverable", drawing(cluster)), ("Problems", problems(cluster))]
        {
            if !body.is_empty() {
                lines.push(format!("\n  {title}"));
                lines.extend(body.iter().map(|line| format!("    {line}")));
            }
        }
    }
    for cluster in &status.unreadable_clusters {
        lines.push(format!(
            "\n{} CANNOT BE READ\n  {}",
            title(cluster.system_id, &cluster.name),
            cluster.error
        ));
    }
    lines.join("\n")
}

pub fn title(id: SystemId, name: &Option<ClusterName>) -> String {
    name.as_ref().map_or(format!("Cluster {id}"), |name| format!("Cluster {id}, {name}"))
}

fn overview(cluster: &ClusterStatus, now: Timestamp) -> Vec<String> {
    let when = |time: Option<Timestamp>| {
        time.map_or("none".into(), |time| format!("{} ago, at {}", age(now, time), moment(time)))
    };
    let verdict = |success| if success { "passed" } else { "FAILED" };
    let standing = match cluster.upgraded_to {
        Some(successor) => format!(", upgraded to {successor}"),
        None if cluster.current => String::new(),
        None => ", retired".into(),
    };
    let space = &cluster.space;
    let mut lines = vec![
        format!("{} (PostgreSQL {}{standing})", title(cluster.system_id, &cluster.name), cluster.major),
        format!("  last backup  {}", when(cluster.last_backup_time)),
        format!("  last WAL     {}", when(cluster.last_wal_time)),
    ];
    lines.extend(cluster.oldest_check_time.map(|time| format!("  oldest check {}", when(Some(time)))));
    lines.extend(cluster.last_drill.iter().map(|drill| {
        let compared = if drill.compared { ", compared with PostgreSQL's replay" } else { "" };
        let (verdict, when) = (verdict(drill.success), when(Some(drill.time)));
        format!("  last drill   {verdict} {when}; recovery took {:.1} s{compared}", drill.seconds)
    }));
    lines.extend(
        (cluster.last_verify.iter())
            .map(|last| format!("  last verify  {} {}", verdict(last.success), when(Some(last.time)))),
    );
    lines.extend(cluster.last_sync.iter().map(|last| {
        format!("  copy of      {}, synced {}{}", last.repository, when(last.time), faults(last.faults))
    }));
    lines.extend(cluster.copies.iter().map(|copy| copy_line(copy, now)));
    lines.push(format!(
        "  space        {} of WAL in {}, {} of backups in {}: {} saved",
        bytes(space.wal_bytes),
        bytes(space.wal_stored_bytes),
        bytes(space.backup_bytes),
        bytes(space.backup_stored_bytes),
        bytes(space.saved_bytes)
    ));
    lines
}

fn copy_line(copy: &CopyStatus, now: Timestamp) -> String {
    let lag = match copy.lag_seconds {
        0 => "up to date".into(),
        seconds => format!(
            "{} behind, by {} and {}",
            age(now, now - jiff::SignedDuration::from_secs(seconds as i64)),
            counted(copy.lacking_segments, "segment"),
            counted(copy.lacking_backups, "backup")
        ),
    };
    let synced = age(now, copy.last_sync_time);
    format!("  copy         {}: {lag}; synced {synced} ago{}", copy.repository, faults(copy.faults))
}

fn faults(count: u64) -> String {
    if count == 0 { String::new() } else { format!("; {} NOT COPIED", counted(count, "object")) }
}

fn backup_line(backup: &BackupStatus) -> String {
    let info = &backup.info;
    let pin = format!("  {}", pinned(backup.pinned_until, backup.pin_note.as_deref()));
    let marks = [
        (backup.pinned, pin.as_str()),
        (!backup.trusted, "  unconfirmed"),
        (info.corrupt_pages > 0, "  CORRUPT PAGES"),
        (!backup.restorable, "  BROKEN"),
    ];
    format!(
        "{}  {:11}  {}  timeline {}  {:>10}, added {}{}",
        info.id,
        format!("{:?}", info.kind).to_lowercase(),
        moment(info.time),
        info.end_timeline,
        bytes(info.bytes).to_string(),
        bytes(info.stored_bytes),
        marks.iter().filter(|(applies, _)| *applies).map(|(_, mark)| *mark).collect::<String>()
    )
}

/// Every timeline that has a window, on one axis of time.
fn drawing(cluster: &ClusterStatus) -> Vec<String> {
    let starts = cluster.timelines.iter().flat_map(|line| &line.windows).map(|window| window.start_time);
    let (Some(from), Some(last)) = (starts.min(), cluster.last_recoverable_time) else { return Vec::new() };
    let to = cluster.last_wal_time.map_or(last, |time| time.max(last));
    let cell = |time: Timestamp| {
        let share = time.duration_since(from).as_secs_f64() / to.duration_since(from).as_secs_f64().max(1e-6);
        (share.clamp(0.0, 1.0) * (CELLS - 1) as f64).round() as usize
    };
    let mut lines = vec![format!("{:13}{:<30}{:>30}", "", moment(from).to_string(), moment(to).to_string())];
    for line in &cluster.timelines {
        let mut cells = [' '; CELLS];
        if let (Some(first), Some(last)) = (line.windows.first(), line.windows.last()) {
            (cell(first.start_time)..=cell(last.end_time)).for_each(|index| cells[index] = '·');
        }
        for window in &line.windows {
            (cell(window.start_time)..=cell(window.end_time)).for_each(|index| cells[index] = '━');
        }
        for window in &line.windows {
            let own = cluster.backups.iter().filter(|backup| window.backups.contains(&backup.info.id));
            own.for_each(|backup| cells[cell(backup.info.time)] = '●');
        }
        for window in line.windows.iter().filter(|window| ends_at_fault(cluster, window.end_time)) {
            cells[(cell(window.end_time) + 1).min(CELLS - 1)] = '✕';
        }
        lines.push(format!("timeline {:<4}{}", line.timeline.0, String::from_iter(cells).trim_end()));
        lines.extend(details(line).iter().map(|detail| format!("{:13}{detail}", "")));
    }
    lines.push(format!("{:13}● backup   ━ recoverable   · not recoverable   ✕ gap or damage", ""));
    lines
}

fn ends_at_fault(cluster: &ClusterStatus, end: Timestamp) -> bool {
    let mut losses = cluster.gaps.iter().map(|gap| gap.loss).chain(cluster.damage.iter().map(|it| it.loss));
    losses.any(|loss| loss.lost_from == Some(end))
}

fn details(line: &TimelineStatus) -> Vec<String> {
    let fork = line.parent.zip(line.fork_lsn);
    let mut lines =
        Vec::from_iter(fork.map(|(parent, lsn)| format!("branched off timeline {parent} at {lsn}")));
    lines.extend(line.windows.iter().map(|it| format!("{} ({} to {})", span(it), it.start_lsn, it.end_lsn)));
    lines.extend(line.abandoned.then(|| "abandoned".into()));
    lines.extend(line.windows.is_empty().then(|| "no backup leads here".into()));
    lines.extend(line.unfinished_segment.iter().map(|name| format!("ends in the unfinished segment {name}")));
    lines
}

pub fn problems(cluster: &ClusterStatus) -> Vec<String> {
    let broken = cluster.backups.iter().filter_map(|backup| {
        Some(format!("backup {} cannot be restored: {}", backup.info.id, backup.problem.as_ref()?))
    });
    let unreadable =
        cluster.unreadable_backups.iter().map(|id| format!("backup {id} has a damaged manifest"));
    let missing =
        cluster.missing_objects.iter().map(|key| format!("the newest backup needs {key}, which is missing"));
    let rivals = cluster.competing_timelines.iter().map(rival_line);
    let corrupt = cluster.backups.last().map(|backup| &backup.info).filter(|info| info.corrupt_pages > 0);
    let corrupt = corrupt.map(|info| {
        format!(
            "backup {} holds {} that the server had corrupt",
            info.id,
            counted(info.corrupt_pages, "page")
        )
    });
    let histories = cluster.missing_histories.iter().map(history_line);
    let wal = cluster.gaps.iter().map(gap_line).chain(cluster.damage.iter().map(damage_line));
    let mut lines: Vec<String> = rivals
        .chain(corrupt)
        .chain(broken)
        .chain(unreadable)
        .chain(missing)
        .chain(histories)
        .chain(wal)
        .collect();
    if lines.len() > MOST_FAULTS {
        let more = lines.split_off(MOST_FAULTS).len();
        lines.push(format!("and {more} more, which --json lists"));
    }
    lines
}

fn rival_line(rival: &Rival) -> String {
    format!(
        "timelines {} and {} compete. {rival} Stop the stray server, and run `pgreel timeline abandon N`",
        rival.timeline, rival.newer_timeline
    )
}

/// Both ends are rounded inwards, so that `restore --time` reaches them. A window that holds no whole second is exact.
pub fn span(window: &Window) -> String {
    match window.start_time.round(TimestampRound::new().smallest(Unit::Second).mode(RoundMode::Ceil)) {
        Ok(start) if start <= window.end_time => format!("{} to {}", moment(start), moment(window.end_time)),
        _ => [window.start_time, window.end_time]
            .map(|time| time.strftime("%Y-%m-%d %H:%M:%S%.fZ").to_string())
            .join(" to "),
    }
}

pub fn history_line(timeline: &Timeline) -> String {
    format!("timeline {timeline} cannot be reached: it has no readable history file")
}

pub fn gap_line(gap: &Gap) -> String {
    let what = match gap.segments {
        1 => format!("{} is", gap.first_segment),
        count => format!("{count} segments, {} to {}, are", gap.first_segment, gap.last_segment),
    };
    format!("gap: {what} missing{}", cost(gap.loss))
}

pub fn damage_line(damage: &DamagedSegment) -> String {
    format!("damage: {} has {} at {}{}", damage.segment, damage.problem, damage.lsn, cost(damage.loss))
}

pub fn cost(loss: Loss) -> String {
    match (loss.lost_from.map(moment), loss.lost_until.map(moment)) {
        (Some(from), Some(until)) => format!("; nothing between {from} and {until} can be recovered"),
        (Some(from), None) => format!("; nothing after {from} can be recovered, until the next backup"),
        (None, Some(until)) => format!("; nothing before {until} can be recovered"),
        (None, None) => String::new(),
    }
}

/// In a form that `restore --time` takes.
pub fn moment(time: Timestamp) -> impl Display {
    time.strftime("%Y-%m-%d %H:%M:%SZ").to_string()
}

fn age(now: Timestamp, time: Timestamp) -> String {
    match now.duration_since(time).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}
