//! Which backups stay. This reads no store and no clock: it is a function of the [`Situation`].

use std::collections::{BTreeMap, BTreeSet};

use jiff::{Span, Timestamp};
use pgreel_history::ClusterHistory;
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_wal::Timeline;
use serde::Serialize;

use super::calendar::{self, Period};
use super::choice::{Choice, Reason};
use super::present::Present;

/// A backup stays if any of these rules keeps it.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Policy {
    /// How many of the newest backups that can be restored stay.
    pub keep: Option<usize>,
    /// Every point this far back stays recoverable.
    pub window: Option<Span>,
    /// The last backup of each of the last so many days that have one stays. The next three are alike.
    pub keep_daily: Option<usize>,
    pub keep_weekly: Option<usize>,
    pub keep_monthly: Option<usize>,
    pub keep_yearly: Option<usize>,
}

/// All that a choice depends on.
#[derive(Clone)]
pub(super) struct Situation<'a> {
    pub history: &'a ClusterHistory,
    pub present: Present,
    /// The timelines that may be the cluster's present.
    pub live: BTreeSet<Timeline>,
    /// The latest time in each timeline's WAL.
    pub last_times: BTreeMap<Timeline, Timestamp>,
    pub broken: BTreeSet<BackupId>,
    pub pinned: BTreeSet<BackupId>,
    /// By running work.
    pub held: BTreeSet<BackupId>,
}

impl<'a> Situation<'a> {
    /// The backups that can be restored, in the order of the WAL.
    pub(super) fn sound(&self) -> Vec<&'a BackupInfo> {
        self.history.inventory.backups.iter().filter(|info| !self.broken.contains(&info.id)).collect()
    }

    /// Those of them from which recovery can follow this timeline.
    pub(super) fn leading_to(&self, timeline: Timeline) -> Vec<&'a BackupInfo> {
        let wal = self.history.wal(timeline);
        self.sound().into_iter().filter(|info| wal.is_some_and(|wal| wal.leads_from(info))).collect()
    }

    /// The timelines after the newest, of which only the history file is archived so far.
    pub(super) fn new_timelines(&self) -> Vec<Timeline> {
        let (inventory, newest) = (&self.history.inventory, self.history.newest_timeline());
        let is_new =
            |timeline: &Timeline| Some(*timeline) > newest && !inventory.abandoned.contains(timeline);
        inventory.histories.iter().copied().filter(is_new).collect()
    }

    /// Whether a backup ended after `start`. One that bears a time from the future ended before the next one did.
    fn is_after(&self, backup: &BackupInfo, start: Timestamp) -> bool {
        if !self.present.is_future(backup.time) {
            return backup.time > start;
        }
        let mut later = self.history.inventory.backups.iter().skip_while(|info| info.id != backup.id);
        later.find(|info| !self.present.is_future(info.time)).is_none_or(|next| next.time > start)
    }
}

impl Policy {
    pub fn is_empty(&self) -> bool {
        self.keep.is_none() && self.window.is_none() && self.calendar().next().is_none()
    }

    pub(super) fn window_start(&self, present: Present) -> Option<Timestamp> {
        self.window.map(|window| calendar::before(present.now, window))
    }

    /// The rules by calendar that are set, finest first.
    fn calendar(&self) -> impl Iterator<Item = (Period, usize, Reason)> {
        let rules = [
            (Period::Day, self.keep_daily, Reason::Daily),
            (Period::Week, self.keep_weekly, Reason::Weekly),
            (Period::Month, self.keep_monthly, Reason::Monthly),
            (Period::Year, self.keep_yearly, Reason::Yearly),
        ];
        rules.into_iter().filter_map(|(period, count, reason)| Some((period, count?, reason)))
    }

    /// A broken backup takes no place, and still stays as long as it would if it were sound, since it may be mended.
    pub(super) fn choose<'a>(&self, situation: &Situation<'a>) -> Choice<'a> {
        let mut choice = self.apply(situation);
        if !situation.broken.is_empty() {
            choice
                .add(self.apply(&Situation { broken: BTreeSet::new(), ..situation.clone() }), Reason::Broken);
        }
        choice.keep_ancestors(situation);
        choice
    }

    /// What the rules keep, if only the sound backups count.
    fn apply<'a>(&self, situation: &Situation<'a>) -> Choice<'a> {
        let (all, sound) = (&situation.history.inventory.backups, situation.sound());
        let mut choice = Choice::new(situation);
        choice.keep_all(all.last(), Reason::Newest);
        choice.keep_with_wal(sound.last().copied(), Reason::Newest);
        choice.keep_with_wal(last_intact(&sound), Reason::Intact);
        self.keep_counted(&mut choice, situation, &sound, Reason::Count);
        for &timeline in &situation.live {
            // After a recovery to an earlier point, the newest backup is on a branch that nobody writes to any more.
            let leading = situation.leading_to(timeline);
            choice.keep_with_wal(leading.last().copied(), Reason::Timeline);
            choice.keep_with_wal(last_intact(&leading), Reason::Intact);
            // Either may be production, so each gets the whole policy.
            if situation.live.len() > 1 {
                self.keep_counted(&mut choice, situation, &leading, Reason::Timeline);
            }
        }
        if let Some(start) = self.window_start(situation.present) {
            keep_window(&mut choice, situation, start);
        }
        choice.keep_way_to_new_timelines(situation);
        keep_unsound_since_oldest(&mut choice, situation);
        choice
    }

    /// The rules that count backups. Unless a window says how far back WAL is kept, the newest and the daily ones do.
    fn keep_counted<'a>(
        &self,
        choice: &mut Choice<'a>,
        situation: &Situation<'a>,
        backups: &[&'a BackupInfo],
        newest_reason: Reason,
    ) {
        let newest = backups.iter().rev().take(self.keep.unwrap_or(0)).map(|&info| (info, newest_reason));
        for (info, reason) in newest.chain(self.by_calendar(backups, situation.present)) {
            match self.window.is_none() && (reason == newest_reason || reason == Reason::Daily) {
                true => choice.keep_with_wal([info], reason),
                false => choice.keep_all([info], reason),
            }
        }
    }

    fn by_calendar<'a>(&self, backups: &[&'a BackupInfo], present: Present) -> Vec<(&'a BackupInfo, Reason)> {
        let mut kept = Vec::new();
        for (rule, (period, count, reason)) in self.calendar().enumerate() {
            let mut last_of_period = BTreeMap::new();
            for (index, info) in backups.iter().enumerate().filter(|(_, info)| !present.is_future(info.time))
            {
                let last = last_of_period.entry(period.around(info.time)).or_insert(index);
                if info.corrupt_pages == 0 || backups[*last].corrupt_pages > 0 {
                    *last = index;
                }
            }
            let mut chosen: Vec<usize> = last_of_period.into_values().rev().take(count).collect();
            // A backup from the future has no known period and takes no place. It stays until the finest rule has
            // filled all of its places with later ones.
            if rule == 0 {
                let oldest = chosen.iter().copied().min().filter(|_| chosen.len() == count).unwrap_or(0);
                chosen
                    .extend((oldest..backups.len()).filter(|&index| present.is_future(backups[index].time)));
            }
            kept.extend(chosen.into_iter().map(|index| (backups[index], reason)));
        }
        kept
    }
}

/// Keeps the backups that cannot be restored, from the oldest one on whose WAL stays.
fn keep_unsound_since_oldest<'a>(choice: &mut Choice<'a>, situation: &Situation<'a>) {
    let inventory = &situation.history.inventory;
    let oldest = inventory.backups.iter().position(|info| choice.is_continuous(&info.id));
    let later = inventory.backups[oldest.unwrap_or(0)..].iter();
    choice.keep_all(later.filter(|info| situation.broken.contains(&info.id)), Reason::Broken);
    // Only its id says when one without a readable manifest began.
    for (id, _) in &inventory.unreadable {
        if choice.continuous.is_empty() || choice.continuous.iter().any(|info| !id.began_before(&info.id)) {
            choice.keep(id, Reason::Broken);
        }
    }
}

fn last_intact<'a>(backups: &[&'a BackupInfo]) -> Option<&'a BackupInfo> {
    backups.iter().copied().rfind(|info| info.corrupt_pages == 0)
}

fn keep_window<'a>(choice: &mut Choice<'a>, situation: &Situation<'a>, start: Timestamp) {
    let abandoned = &situation.history.inventory.abandoned;
    for (&timeline, &time) in &situation.last_times {
        if time > start && !(abandoned.contains(&timeline) && situation.present.is_future(time)) {
            choice.active.insert(timeline);
        }
    }
    let in_window = |info: &&BackupInfo| situation.is_after(info, start);
    choice.keep_with_wal(situation.sound().into_iter().filter(in_window), Reason::Window);
    for timeline in choice.active.clone() {
        // All after the base stay, so one whose time is too early cannot take the base's place.
        let leading = situation.leading_to(timeline);
        let base = leading.iter().position(in_window).unwrap_or(leading.len()).saturating_sub(1);
        choice.keep_with_wal(leading[base..].iter().copied(), Reason::Window);
    }
}
