//! The backups that stay, and what must stay with them whatever the policy.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use pgreel_history::BackupProblem;
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_wal::{Lsn, Timeline};
use serde::Serialize;

use super::policy::Situation;

/// Why a backup stays. Of several reasons the first is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Pinned,
    /// Only other backups were named for removal.
    NotNamed,
    Newest,
    /// It is one of the newest `keep`.
    Count,
    /// It lies in the window, or the window begins with it.
    Window,
    Daily,
    Weekly,
    Monthly,
    Yearly,
    /// It leads to a timeline that may be the cluster's present.
    Timeline,
    /// It is the last without corrupt pages.
    Intact,
    /// An unconfirmed synthetic backup descends from it.
    Ancestor,
    /// Running work holds it.
    InUse,
    /// It cannot be restored, but is recent enough to be worth a repair.
    Broken,
}

pub(super) struct Choice<'a> {
    kept: BTreeMap<&'a BackupId, Reason>,
    /// The backups from which all later WAL is kept.
    pub continuous: Vec<&'a BackupInfo>,
    /// Kept backups with WAL that stays for their sake.
    pub needs: Vec<(&'a BackupInfo, Range<Lsn>)>,
    /// The timelines on which a server may still be writing, or did within the window.
    pub active: BTreeSet<Timeline>,
}

impl<'a> Choice<'a> {
    /// Begins with what is pinned or held.
    pub(super) fn new(situation: &Situation<'a>) -> Choice<'a> {
        let (inventory, active) = (&situation.history.inventory, situation.live.clone());
        let mut choice = Choice { kept: BTreeMap::new(), continuous: Vec::new(), needs: Vec::new(), active };
        let unreadable = inventory.unreadable.iter().map(|(id, _)| id);
        for id in inventory.backups.iter().map(|info| &info.id).chain(unreadable) {
            if situation.pinned.contains(id) {
                choice.keep(id, Reason::Pinned);
            } else if situation.held.contains(id) {
                choice.keep(id, Reason::InUse);
            }
        }
        choice
    }

    pub(super) fn keep(&mut self, id: &'a BackupId, reason: Reason) {
        let known = self.kept.entry(id).or_insert(reason);
        *known = reason.min(*known);
    }

    pub(super) fn keep_all(&mut self, backups: impl IntoIterator<Item = &'a BackupInfo>, reason: Reason) {
        backups.into_iter().for_each(|info| self.keep(&info.id, reason));
    }

    pub(super) fn keep_with_wal(
        &mut self,
        backups: impl IntoIterator<Item = &'a BackupInfo>,
        reason: Reason,
    ) {
        for info in backups {
            self.keep(&info.id, reason);
            self.continuous.push(info);
        }
    }

    /// Also keeps all that `other` does.
    pub(super) fn add(&mut self, other: Choice<'a>, reason: Reason) {
        other.ids().for_each(|id| self.keep(id, reason));
        self.continuous.extend(other.continuous);
        self.needs.extend(other.needs);
        self.active.extend(other.active);
    }

    /// A promotion archives its history file before any WAL. Until that comes, the way to the fork stays.
    pub(super) fn keep_way_to_new_timelines(&mut self, situation: &Situation<'a>) {
        for timeline in situation.new_timelines() {
            self.active.insert(timeline);
            let base = situation.leading_to(timeline).pop();
            if let Some((base, wal)) = base.zip(situation.history.wal(timeline)) {
                self.keep(&base.id, Reason::Timeline);
                self.needs.push((base, base.start_lsn..wal.fork()));
            }
        }
    }

    /// Keeps what it takes to check each unconfirmed backup, or to do without it. This comes last, since it also notes
    /// the WAL that each kept backup needs.
    pub(super) fn keep_ancestors(&mut self, situation: &Situation<'a>) {
        let (history, sound) = (situation.history, situation.sound());
        let inventory = &history.inventory;
        let mut pending: Vec<&BackupInfo> =
            inventory.backups.iter().filter(|info| self.keeps(&info.id)).collect();
        while let Some(info) = pending.pop() {
            let (mut wal, anchor) = (history.needed_by(info), inventory.anchor_of(info));
            let mut ancestors = Vec::from_iter(anchor);

            // The anchor, and a refutation, are found by way of the parent.
            let is_named =
                |anchor: &BackupInfo| [&info.parent, &info.anchor].contains(&&Some(anchor.id.clone()));
            let is_refuted = matches!(history.failed.get(&info.id), Some(BackupProblem::MadeFromRefuted(_)));
            if is_refuted || anchor.is_some_and(|anchor| !is_named(anchor)) {
                ancestors.extend(info.parent.as_ref().and_then(|parent| inventory.backup(parent)));
            }

            if !inventory.is_trusted(info)
                && anchor.is_none_or(|anchor| situation.broken.contains(&anchor.id))
            {
                let leads_here = |other: &BackupInfo| {
                    other.end_lsn <= info.end_lsn
                        && history.timelines.iter().any(|wal| wal.leads_from(other) && wal.leads_from(info))
                };
                if let Some(&other) =
                    sound.iter().rfind(|other| inventory.is_trusted(other) && leads_here(other))
                {
                    ancestors.push(other);
                    wal.start = wal.start.min(other.start_lsn);
                }
            }
            for ancestor in ancestors {
                pending.extend((!self.keeps(&ancestor.id)).then_some(ancestor));
                self.keep(&ancestor.id, Reason::Ancestor);
            }
            self.needs.push((info, wal));
        }
    }

    pub(super) fn reason(&self, id: &BackupId) -> Option<Reason> {
        self.kept.get(id).copied()
    }

    pub(super) fn keeps(&self, id: &BackupId) -> bool {
        self.kept.contains_key(id)
    }

    pub(super) fn is_continuous(&self, id: &BackupId) -> bool {
        self.continuous.iter().any(|info| info.id == *id)
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = &'a BackupId> {
        self.kept.keys().copied()
    }
}
