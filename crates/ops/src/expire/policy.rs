//! Which backups stay.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Result, bail};
use jiff::{SignedDuration, Timestamp};
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::{Held, Kind, Role};
use pgreel_wal::{Lsn, Timeline};
use serde::Serialize;

use super::{Kept, Options};
use crate::coverage::Coverage;
use crate::notes::is_trusted;

/// A timeline that went on beside a newer one counts as in use for this long after its last write.
const GRACE: SignedDuration = SignedDuration::from_hours(24);

/// Why a backup stays. Of several reasons the first is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    Pinned,
    Newest,
    /// It is one of the newest `keep`.
    Count,
    /// It lies in the window, or the window begins with it.
    Window,
    /// It is the newest that leads to a timeline which is still being written.
    Timeline,
    /// An unconfirmed synthetic backup descends from it.
    Ancestor,
    /// It cannot be restored, but is recent enough to be worth a repair.
    Broken,
}

pub(super) struct Choice<'a> {
    kept: BTreeMap<&'a BackupId, Reason>,
    /// The backups from which all later WAL is kept.
    pub continuous: Vec<&'a BackupInfo>,
    /// Each kept backup with the WAL that stays for its sake.
    pub needs: Vec<(&'a BackupInfo, Range<Lsn>)>,
    /// The timelines on which a server may still be writing, or did within the window.
    pub active: BTreeSet<Timeline>,
}

impl<'a> Choice<'a> {
    pub(super) fn make(
        coverage: &'a Coverage,
        objects: &[Held],
        broken: &BTreeSet<BackupId>,
        pins: &BTreeSet<BackupId>,
        options: Options,
        now: Timestamp,
    ) -> Result<Choice<'a>> {
        let all = &coverage.inventory.backups;
        let sound: Vec<&BackupInfo> = all.iter().filter(|info| !broken.contains(&info.id)).collect();
        let start = options.window.map(|window| now.checked_sub(window).unwrap_or(Timestamp::MIN));
        let since = sound.last().map(|newest| newest.time).into_iter().chain(start).min();
        let mut choice = Choice {
            kept: BTreeMap::new(),
            continuous: Vec::new(),
            needs: Vec::new(),
            active: written_since(objects, since.unwrap_or(Timestamp::MIN)),
        };
        choice.active.extend(written_beside_newer(coverage, objects, now - GRACE)?);
        if let Some(timeline) = coverage.without_history.iter().find(|id| choice.active.contains(id)) {
            bail!(
                "timeline {timeline} is in use but has no readable history file, so there is no telling what it needs\n  \
                 hint: `pgreel wal push` takes {:08X}.history from the pg_wal of a server on that timeline.",
                timeline.0
            );
        }

        all.iter().filter(|info| pins.contains(&info.id)).for_each(|info| choice.keep(info, Reason::Pinned));
        all.last().into_iter().for_each(|info| choice.keep(info, Reason::Newest));
        choice.keep_with_wal(sound.last().copied(), Reason::Newest);
        for &info in sound.iter().rev().take(options.keep.unwrap_or(0)) {
            choice.keep(info, Reason::Count);
            choice.continuous.extend(start.is_none().then_some(info));
        }
        let in_window = |info: &&BackupInfo| start.is_some_and(|start| info.time > start);
        choice.keep_with_wal(sound.iter().copied().filter(in_window), Reason::Window);
        for line in &coverage.lines {
            // After a recovery to an earlier point, the newest backup is on a branch that nobody writes to any more.
            if choice.active.contains(&line.timeline()) {
                let mut leading = sound.iter().copied().rev().filter(|info| line.route.leads_from(info));
                choice.keep_with_wal(leading.clone().next(), Reason::Timeline);
                choice
                    .keep_with_wal(leading.find(|info| start.is_some() && !in_window(info)), Reason::Window);
            }
        }
        choice.keep_recent_broken(coverage, broken, pins);
        choice.keep_ancestors(coverage, &sound);
        Ok(choice)
    }

    fn keep(&mut self, info: &'a BackupInfo, reason: Reason) {
        self.keep_id(&info.id, reason);
    }

    fn keep_id(&mut self, id: &'a BackupId, reason: Reason) {
        let known = self.kept.entry(id).or_insert(reason);
        *known = reason.min(*known);
    }

    fn keep_with_wal(&mut self, backups: impl IntoIterator<Item = &'a BackupInfo>, reason: Reason) {
        for info in backups {
            self.keep(info, reason);
            self.continuous.push(info);
        }
    }

    /// A broken backup stays as long as it would if it were sound. Its id says when it began, even if nothing else does.
    fn keep_recent_broken(
        &mut self,
        coverage: &'a Coverage,
        broken: &BTreeSet<BackupId>,
        pins: &BTreeSet<BackupId>,
    ) {
        let inventory = &coverage.inventory;
        let oldest = self.continuous.iter().copied().min_by_key(|info| info.time);
        for info in inventory.backups.iter().filter(|info| broken.contains(&info.id)) {
            if oldest.is_none_or(|oldest| info.time >= oldest.time) {
                self.keep(info, Reason::Broken);
            }
        }
        for (id, _) in &inventory.unreadable {
            if pins.contains(id) || oldest.is_none_or(|oldest| !id.began_before(&oldest.id)) {
                self.keep_id(id, Reason::Broken);
            }
        }
    }

    /// Keeps what it takes to check each unconfirmed backup, or to do without it.
    fn keep_ancestors(&mut self, coverage: &'a Coverage, sound: &[&'a BackupInfo]) {
        let (all, confirmed) = (&coverage.inventory.backups, &coverage.inventory.confirmed);
        // Ancestors are older, so those that are kept here are still to come.
        for info in all.iter().rev() {
            if !self.keeps(&info.id) {
                continue;
            }
            let mut wal = coverage.needed_by(info);
            let anchor = coverage.inventory.anchor_of(info);
            if let Some(anchor) = anchor {
                self.keep(anchor, Reason::Ancestor);
                let named =
                    |link: &BackupInfo| [&link.parent, &link.anchor].contains(&&Some(anchor.id.clone()));
                if let Some(parent) =
                    all.iter().find(|it| !named(info) && Some(&it.id) == info.parent.as_ref())
                {
                    self.keep(parent, Reason::Ancestor);
                }
            }
            if !is_trusted(info, confirmed) && anchor.is_none_or(|anchor| !sound.contains(&anchor)) {
                let leads_here = |other: &BackupInfo| {
                    let mut routes = coverage.lines.iter().map(|line| &line.route);
                    other.end_lsn <= info.end_lsn
                        && routes.any(|it| it.leads_from(other) && it.leads_from(info))
                };
                if let Some(other) = sound.iter().rfind(|it| is_trusted(it, confirmed) && leads_here(it)) {
                    self.keep(other, Reason::Ancestor);
                    wal.start = wal.start.min(other.start_lsn);
                }
            }
            self.needs.push((info, wal));
        }
        let seen: BTreeSet<&BackupId> = self.needs.iter().map(|(info, _)| &info.id).collect();
        // Clocks can put an ancestor after its descendant.
        let late = all.iter().filter(|info| self.kept.contains_key(&info.id) && !seen.contains(&info.id));
        self.needs.extend(late.map(|info| (info, coverage.needed_by(info))));
    }

    pub(super) fn keeps(&self, id: &BackupId) -> bool {
        self.kept.contains_key(id)
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = &'a BackupId> {
        self.kept.keys().copied()
    }

    pub(super) fn describe(&self, id: &BackupId) -> Option<Kept> {
        let continuous = self.continuous.iter().any(|info| info.id == *id);
        Some(Kept { id: id.clone(), reason: *self.kept.get(id)?, continuous })
    }
}

/// The timelines that were written to since this time, and in any case the last that was.
fn written_since(objects: &[Held], since: Timestamp) -> BTreeSet<Timeline> {
    let writes = objects.iter().filter_map(|held| match held.kind {
        Kind::Wal(segment, Role::Whole | Role::Tail) => Some((held.modified, segment.timeline)),
        Kind::History(timeline) => Some((held.modified, timeline)),
        _ => None,
    });
    let since = writes.clone().map(|(time, _)| time).max().map_or(since, |last| last.min(since));
    writes.filter(|(time, _)| *time >= since).map(|(_, timeline)| timeline).collect()
}

/// The timelines that were written to since this time, and after a newer one began, as production is beside a restored
/// copy. WAL from before the fork does not count: after a failover it may well arrive late.
fn written_beside_newer(
    coverage: &Coverage,
    objects: &[Held],
    since: Timestamp,
) -> Result<BTreeSet<Timeline>> {
    let (cluster, mut found) = (&coverage.cluster, BTreeSet::new());
    for line in &coverage.lines {
        let Some(history) = objects.iter().find(|held| held.kind == Kind::History(line.timeline())) else {
            continue;
        };
        for held in objects.iter().filter(|held| held.modified >= since.max(history.modified)) {
            let Kind::Wal(segment, role @ (Role::Whole | Role::Tail)) = held.kind else { continue };
            if segment.timeline >= line.timeline() || found.contains(&segment.timeline) {
                continue;
            }
            let went_on = match line.route.history.span(segment.timeline).map(|span| span.end) {
                None => true,
                Some(fork) if segment.number < cluster.segment_size().number_of(fork) => false,
                Some(fork) => {
                    role == Role::Whole
                        || coverage.inventory.is_streamed_past(cluster, segment.timeline, fork)?
                }
            };
            found.extend(went_on.then_some(segment.timeline));
        }
    }
    Ok(found)
}
