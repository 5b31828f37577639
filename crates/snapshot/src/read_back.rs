//! Reading back a share of what a new backup inherits.
//!
//! Backups share packs for as long as their pages do not change, so one rotten pack could break them all. Packs fall
//! into groups by their random ids, and each run goes on with the groups that were read longest ago.

use std::collections::BTreeSet;

use jiff::Timestamp;
use pgreel_base::{Error, Progress, Result, refused, unless_lost};
use pgreel_repo::backup::{Entry, ListedPack, Manifest, PackId, Packs};
use pgreel_repo::notes::{self, BrokenBackup, DamagedPack, LAST, PackChecks};
use pgreel_repo::{Cluster, Note};

use crate::start_files::START_FILES;
use crate::used_packs::used_packs;
use crate::{Audit, Findings, PageReader, check_start_files};

/// A run reads this much, if there is so much.
const LEAST_BYTES: u64 = 1 << 30;
/// Daily runs come round in this many days.
const ROUND_DAYS: usize = 30;
/// A run makes up for at most this many days without one.
const MOST_DAYS_AT_ONCE: i64 = 7;
/// A few bad sectors must not stop backups, and an outage must not look like them.
const MOST_UNREAD: usize = 8;

pub struct ReadBack {
    /// The packs that the new backup must not share.
    pub unusable_packs: BTreeSet<PackId>,
    problem: Option<Error>,
}

impl ReadBack {
    /// For work that has no other source for what is damaged.
    pub fn ensure_sound(self) -> Result<()> {
        self.problem.map_or(Ok(()), Err)
    }
}

/// Reads the share that is due of `parent`'s packs, and looks whether the others are there. Damage is noted for the
/// packs and for every backup that it breaks. The caller holds a lease.
pub fn read_back(cluster: &Cluster, parent: &Manifest, progress: &dyn Progress) -> Result<ReadBack> {
    let (id, now, pages) = (&parent.info.id, cluster.repository().now(), PageReader::new(cluster)?);
    let packs = &pages.packs;
    let of_start_files =
        used_packs(cluster, START_FILES.iter().filter_map(|path| parent.entry(path.as_bytes())))?;
    let used = used_packs(cluster, parent.entries.iter())?;
    let inherited: Vec<ListedPack> = used.iter().filter_map(|&id| packs.get(id).copied()).collect();

    // What was never read back was last known to be sound when it was written.
    let written = inherited.iter().map(|pack| pack.modified).min().unwrap_or(now);
    let mut checks = notes::readable(cluster, LAST)?.unwrap_or_else(|| PackChecks::all_at(written));
    let due = take_due(&mut checks, &inherited, now);
    let noted = notes::damaged_packs(cluster)?;
    let is_noted = |pack: &ListedPack| noted.contains(&pack.id.to_string());
    let is_wanted = |pack: &ListedPack| {
        due.contains(&pack.id.group()) || of_start_files.contains(&pack.id) || is_noted(pack)
    };
    let share: Vec<ListedPack> = inherited.iter().copied().filter(is_wanted).collect();

    progress.begin("reading back", share.iter().map(|pack| pack.stored_bytes).sum());
    let audit = Audit { cluster, packs, most_unread: MOST_UNREAD, progress };
    let mut findings = audit.run(&share, std::slice::from_ref(id))?;
    if findings.broken.is_empty() && findings.unread.is_empty() {
        findings.broken.extend(check_start_files(&pages, parent)?.map(|problem| (id.clone(), problem)));
    }
    if !findings.faults.is_empty() {
        let damaged: Vec<ListedPack> =
            findings.damaged_packs.iter().filter_map(|&id| packs.get(id).copied()).collect();
        let others: Vec<_> = cluster.backup_ids()?.into_iter().filter(|other| other != id).collect();
        findings.broken.extend(Audit { progress: &(), ..audit }.run(&damaged, &others)?.broken);
        // The lease may let `expire` remove the others meanwhile.
        let listed = cluster.backup_ids()?;
        findings.broken.retain(|id, _| listed.contains(id));
    }
    record(cluster, &findings, now);
    if findings.unread.is_empty() {
        leave(cluster, LAST, &checks);
    }

    let mut unusable_packs = findings.damaged_packs;
    unusable_packs.extend(inherited.iter().filter(|pack| is_noted(pack)).map(|pack| pack.id));
    let damage = findings
        .broken
        .remove(id)
        .or_else(|| unusable_packs.first().map(|pack| format!("it shares pack {pack}")));
    let problem = damage.map(|damage| {
        refused!("a part of backup {id} is missing or was found damaged, so nothing is built on it")
            .with_detail(damage)
            .with_hint("`pgreel backup` takes a sound one.")
    });
    unusable_packs.extend(findings.unread.keys());
    Ok(ReadBack { unusable_packs, problem: problem.or(findings.unread.into_values().next()) })
}

/// The packs of an interrupted backup that are `wanted`, and not found damaged in a first share of them.
pub fn read_back_draft(
    cluster: &Cluster,
    packs: &Packs,
    draft: &[Entry],
    wanted: impl Fn(&ListedPack) -> bool,
    progress: &dyn Progress,
) -> Result<BTreeSet<PackId>> {
    let mut used = used_packs(cluster, draft.iter())?;
    used.retain(|&id| packs.get(id).is_some_and(&wanted));
    let (mut share, mut bytes) = (Vec::new(), 0);
    for pack in used.iter().filter_map(|&id| packs.get(id)) {
        if bytes < LEAST_BYTES {
            share.push(*pack);
            bytes += pack.stored_bytes;
        }
    }
    progress.begin("reading back", bytes);
    let findings = Audit { cluster, packs, most_unread: MOST_UNREAD, progress }.run(&share, &[])?;
    record(cluster, &findings, cluster.repository().now());
    used.retain(|id| !findings.damaged_packs.contains(id) && !findings.unread.contains_key(id));
    Ok(used)
}

/// Reads the suspect packs and every manifest and map, and notes what is damaged and each backup that this breaks.
pub fn note_damage(cluster: &Cluster, is_suspect: impl Fn(&ListedPack) -> bool) -> Result<()> {
    let (ids, pages) = (cluster.backup_ids()?, PageReader::new(cluster)?);
    let suspects: Vec<ListedPack> = cluster.list_packs()?.into_iter().filter(is_suspect).collect();
    let mut findings =
        Audit { cluster, packs: &pages.packs, most_unread: 0, progress: &() }.run(&suspects, &ids)?;
    for id in ids {
        if !findings.broken.contains_key(&id)
            && let Some(manifest) = unless_lost(cluster.manifest(&id))?
        {
            findings.broken.extend(check_start_files(&pages, &manifest)?.map(|problem| (id, problem)));
        }
    }
    // `expire` may have removed some meanwhile.
    let listed = cluster.backup_ids()?;
    findings.broken.retain(|id, _| listed.contains(id));
    if !findings.broken.is_empty() {
        record(cluster, &findings, cluster.repository().now());
    }
    Ok(())
}

/// Notes that all which the next backup inherits has just been read, or written.
pub fn note_all_checked(cluster: &Cluster) {
    leave(cluster, LAST, &PackChecks::all_at(cluster.repository().now()));
}

/// Marks the groups that are due as checked, and returns them. A clock decides only how many, never which.
fn take_due(checks: &mut PackChecks, packs: &[ListedPack], now: Timestamp) -> BTreeSet<u8> {
    let mut sizes = [0; PackChecks::GROUPS];
    for pack in packs {
        sizes[usize::from(pack.id.group())] += pack.stored_bytes;
    }
    let days = (now.duration_since(checks.newest()).as_hours() + 12) / 24;
    let least_groups = PackChecks::GROUPS.div_ceil(ROUND_DAYS) * days.clamp(1, MOST_DAYS_AT_ONCE) as usize;
    let total: u64 = sizes.iter().sum();
    let (mut due, mut bytes) = (BTreeSet::new(), 0);
    while due.len() < PackChecks::GROUPS
        && (due.len() < least_groups || bytes < LEAST_BYTES || bytes == total)
    {
        let group = checks.advance(now);
        due.insert(group);
        bytes += sizes[usize::from(group)];
    }
    due
}

fn record(cluster: &Cluster, findings: &Findings, time: Timestamp) {
    for fault in findings.faults.values().chain(findings.unread.values()) {
        tracing::warn!("{}", fault.message());
    }
    for pack in &findings.damaged_packs {
        leave(cluster, &pack.to_string(), &DamagedPack { time });
    }
    for (id, problem) in &findings.broken {
        tracing::warn!("backup {id} cannot be restored: {problem}");
        leave(cluster, id.as_str(), &BrokenBackup::new(time, problem));
    }
}

/// A new backup is worth more than the note.
fn leave(cluster: &Cluster, name: &str, note: &impl Note) {
    if let Err(error) = cluster.put_note(name, note) {
        tracing::warn!("what was read back is not recorded in the repository: {error}");
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;

    fn packs(count: u64, stored_bytes: u64) -> Vec<ListedPack> {
        let id = |n: u64| format!("{:016x}", n.wrapping_mul(0x9E37_79B9_7F4A_7C15)).parse().unwrap();
        (0..count)
            .map(|n| ListedPack {
                id: id(n),
                generation: 0,
                stored_bytes,
                modified: Timestamp::UNIX_EPOCH,
                within: None,
            })
            .collect()
    }

    fn day(number: i64) -> Timestamp {
        Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24 * number)
    }

    #[test]
    fn up_to_a_gigabyte_is_read_at_once() {
        for (count, size) in [(0, 0), (1, 100), (128, 8 << 20)] {
            let mut checks = PackChecks::all_at(day(0));
            assert_eq!(take_due(&mut checks, &packs(count, size), day(1)).len(), PackChecks::GROUPS);
            assert_eq!(checks.oldest(), day(1));
        }
    }

    #[test]
    fn daily_and_weekly_runs_leave_nothing_unread_for_over_a_month() {
        for (count, interval, longest) in [(300, 1, 30), (50_000, 1, 30), (50_000, 7, 35)] {
            let (packs, mut checks) = (packs(count, 8 << 20), PackChecks::all_at(day(0)));
            let mut last_read = [0; PackChecks::GROUPS];
            for today in (interval..100).step_by(interval as usize) {
                assert!(last_read.iter().all(|last| today - last <= longest), "{count} packs on day {today}");
                let due = take_due(&mut checks, &packs, day(today));
                let read = packs.iter().filter(|pack| due.contains(&pack.id.group())).count() as i64;
                assert!((128..=(count as i64 * interval / 25).max(140)).contains(&read), "{read} of {count}");
                due.iter().for_each(|&group| last_read[usize::from(group)] = today);
                assert_eq!(checks.oldest(), day(*last_read.iter().min().unwrap()));
            }
        }
    }

    #[test]
    fn a_clock_that_jumps_skips_no_group() {
        let (packs, mut checks) = (packs(50_000, 8 << 20), PackChecks::all_at(day(0)));
        let read: BTreeSet<u8> =
            (0..30).flat_map(|run| take_due(&mut checks, &packs, day(-run * 365))).collect();
        assert_eq!(read.len(), PackChecks::GROUPS);
    }
}
