//! Which backups stay.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Result, bail};
use jiff::Timestamp;
use pgreel_base::refused;
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::{ObjectEntry, ObjectKind, Role};
use pgreel_wal::{Lsn, Timeline};
use serde::Serialize;

use super::{Kept, Options};
use pgreel_history::ClusterHistory;
use pgreel_repo::notes::is_trusted;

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
        history: &'a ClusterHistory,
        objects: &[ObjectEntry],
        broken: &BTreeSet<BackupId>,
        pins: &BTreeSet<BackupId>,
        options: Options,
        now: Timestamp,
    ) -> Result<Choice<'a>> {
        let all = &history.inventory.backups;
        let sound: Vec<&BackupInfo> = all.iter().filter(|info| !broken.contains(&info.id)).collect();
        let start = options.window.map(|window| now.checked_sub(window).unwrap_or(Timestamp::MIN));
        let since = sound.last().map(|newest| newest.time).into_iter().chain(start).min();
        let mut choice = Choice {
            kept: BTreeMap::new(),
            continuous: Vec::new(),
            needs: Vec::new(),
            active: written_since(objects, since.unwrap_or(Timestamp::MIN)),
        };
        choice.active.extend(history.live_timelines()?);
        if let Some(timeline) = history.without_history.iter().find(|id| choice.active.contains(id)) {
            bail!(refused!("timeline {timeline} is in use but has no readable history file, so there is no telling what it needs").with_hint(format!("`pgreel wal push` takes {:08X}.history from the pg_wal of a server on that timeline.", timeline.0)));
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
        for line in &history.timelines {
            // After a recovery to an earlier point, the newest backup is on a branch that nobody writes to any more.
            if choice.active.contains(&line.timeline()) {
                let mut leading = sound.iter().copied().rev().filter(|info| line.leads_from(info));
                choice.keep_with_wal(leading.clone().next(), Reason::Timeline);
                choice
                    .keep_with_wal(leading.find(|info| start.is_some() && !in_window(info)), Reason::Window);
            }
        }
        choice.keep_recent_broken(history, broken, pins);
        choice.keep_ancestors(history, &sound);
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
        history: &'a ClusterHistory,
        broken: &BTreeSet<BackupId>,
        pins: &BTreeSet<BackupId>,
    ) {
        let inventory = &history.inventory;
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
    fn keep_ancestors(&mut self, history: &'a ClusterHistory, sound: &[&'a BackupInfo]) {
        let (all, confirmed) = (&history.inventory.backups, &history.inventory.confirmed);
        // Ancestors are older, so those that are kept here are still to come.
        for info in all.iter().rev() {
            if !self.keeps(&info.id) {
                continue;
            }
            let mut wal = history.needed_by(info);
            let anchor = history.inventory.anchor_of(info);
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
                    let mut routes = history.timelines.iter();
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
        self.needs.extend(late.map(|info| (info, history.needed_by(info))));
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
fn written_since(objects: &[ObjectEntry], since: Timestamp) -> BTreeSet<Timeline> {
    let writes = objects.iter().filter_map(|object| match object.kind {
        ObjectKind::Wal(segment, Role::Whole | Role::Tail) => Some((object.modified, segment.timeline)),
        ObjectKind::History(timeline) => Some((object.modified, timeline)),
        _ => None,
    });
    let since = writes.clone().map(|(time, _)| time).max().map_or(since, |last| last.min(since));
    writes.filter(|(time, _)| *time >= since).map(|(_, timeline)| timeline).collect()
}
