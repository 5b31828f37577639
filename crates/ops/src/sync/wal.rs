//! One look at all the WAL on both sides, and the copying of what the copy lacks.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use pgreel_base::{Result, unless_lost};
use pgreel_history::{ClusterHistory, Inventory};
use pgreel_repo::notes::{self, Arrivals, Horizon, LAST};
use pgreel_repo::wal::{ArchivedFile, ArchivedSegment, Damage};
use pgreel_repo::{Hold, Work};
use pgreel_wal::{FileName, Lsn, Segment, Timeline};

use super::tails::Tails;
use super::{Pair, Tally, marks};

const CONFLICT: &str = "the copy has another file of this name, so no more of this timeline is copied. \
                        Did a server archive into the copy?";

/// How far the copy has come.
pub(super) struct Position {
    /// By timeline, the number after the last segment that was dealt with.
    pub next: BTreeMap<Timeline, u64>,
    /// The timelines that hold the WAL of one server here and of another there.
    pub disputed: BTreeSet<Timeline>,
    pub tails: Tails,
}

struct Pass<'a> {
    pair: &'a Pair,
    source: &'a ClusterHistory,
    copy: Inventory,
    /// What the copy has given up.
    horizon: Horizon,
    /// The archived files other than segments that the copy lacks.
    files: Vec<ArchivedFile>,
    tally: &'a Tally<'a>,
}

/// Returns the original as it was found. The copy then has all the WAL that this lists, but for what it has expired.
pub(super) fn sync(pair: &Pair, tally: &Tally) -> Result<(ClusterHistory, Position)> {
    let (source, copy) =
        pair.copy.repository().both(|| ClusterHistory::take(&pair.source), || Inventory::take(&pair.copy));
    let (source, copy) = (source?, copy?);
    let known: HashSet<String> = pair.copy.other_files()?.iter().map(|file| file.key().to_owned()).collect();
    let mut files = pair.source.other_files()?;
    files.retain(|file| !known.contains(file.key()));
    let horizon = horizon_of_copy(pair, &source.inventory, &copy)?;
    let position = Pass { pair, source: &source, copy, horizon, files, tally }.run()?;
    Ok((source, position))
}

/// A copy without a backup has expired nothing. It takes all that there is, with the note that explains the holes in it.
fn horizon_of_copy(pair: &Pair, source: &Inventory, copy: &Inventory) -> Result<Horizon> {
    if !copy.backups.is_empty() || !copy.unreadable.is_empty() {
        return Ok(copy.horizon.clone());
    }
    if source.horizon != copy.horizon {
        pair.copy.put_note(LAST, &source.horizon)?;
    }
    Ok(Horizon::default())
}

impl Pass<'_> {
    fn run(&self) -> Result<Position> {
        let (pair, inventory) = (self.pair, &self.source.inventory);
        let is_lacking =
            |it: &&ArchivedSegment| !self.copy.has(it.segment) && !self.horizon.has_passed(it.segment);
        let lacking: Vec<ArchivedSegment> = inventory.segments.iter().filter(is_lacking).copied().collect();
        self.tally.progress.begin("copying WAL", lacking.iter().map(|archived| archived.stored_bytes).sum());
        // Without it, the original's `expire` could only leave a gap in the copy.
        let _lease = lacking.iter().map(|archived| archived.segment.number).min().and_then(|first| {
            let hold = Hold::new([], pair.source.segment_size().start_of(first)..Lsn(u64::MAX));
            pair.source
                .lease_on(Work::Sync, hold)
                .inspect_err(|error| tracing::debug!("no lease: {error}"))
                .ok()
        });
        let repaired = self.take_repairs()?;
        marks::copy_segment_notes(pair, self.source, |segment| !self.horizon.has_passed(segment))?;

        let mut timelines = inventory.timelines();
        timelines.extend(inventory.histories.iter().chain(self.copy.arrivals.keys()));
        timelines.extend(inventory.tails.iter().map(|tail| tail.segment.timeline));
        timelines.extend(self.files.iter().map(|file| file.name.timeline()));
        let (mut next, mut disputed) = (BTreeMap::new(), BTreeSet::new());
        let mut tails = Tails::new(pair)?;
        // A history file proves that its parent was written up to the fork, so the parent goes first.
        for timeline in timelines {
            let own: Vec<_> = lacking.iter().filter(|it| it.segment.timeline == timeline).copied().collect();
            if let Some(name) = self.conflict(timeline, !own.is_empty(), &repaired)? {
                self.tally.add_fault(name, CONFLICT);
                disputed.insert(timeline);
                continue;
            }
            self.copy_timeline(timeline, &own)?;
            next.extend(inventory.on(timeline).last().map(|last| (timeline, last.segment.number + 1)));
            let is_wanted = |at: Segment| {
                at.timeline == timeline
                    && !inventory.has(at)
                    && !self.copy.has(at)
                    && !self.horizon.has_passed(at)
            };
            tails.extend(pair, inventory.tails.iter().filter(|tail| is_wanted(tail.segment)), self.tally)?;
        }
        tails.remove_superseded(pair, |segment| inventory.has(segment))?;
        tails.streamed_at = inventory.tails.iter().map(|tail| tail.modified).max();
        marks::copy_timeline_notes(pair, self.source)?;
        Ok(Position { next, disputed, tails })
    }

    fn copy_timeline(&self, timeline: Timeline, lacking: &[ArchivedSegment]) -> Result<()> {
        let (pair, tally) = (self.pair, self.tally);
        let files = self.files.iter().filter(|file| file.name.timeline() == timeline);
        let (history, side): (Vec<_>, Vec<_>) = files.partition(|it| matches!(it.name, FileName::History(_)));
        history.into_iter().try_for_each(|file| self.copy_file(file))?;

        let shown = self.copy.on(timeline).last().map(|last| last.segment);
        let (within, beyond) = lacking.split_at(lacking.partition_point(|it| Some(it.segment) < shown));
        pair.fill(within, tally)?;
        if let Some((shown, first)) = shown.zip(beyond.first())
            && let missed = (Segment { number: shown.number + 1, ..shown })
            && missed < first.segment
            && self.source.inventory.horizon.has_passed(missed)
        {
            tracing::warn!(
                "the original expired {} before it was copied, so the copy has a gap there",
                pair.source.name_of(missed)
            );
        }
        let unfinished = self.copy.arrivals.get(&timeline);
        pair.append(beyond, unfinished, tally)?;
        if beyond.is_empty() && unfinished.is_some() {
            pair.copy.delete_note::<Arrivals>(&timeline.to_string())?;
        }
        side.into_iter().try_for_each(|file| self.copy_file(file))
    }

    fn copy_file(&self, file: &ArchivedFile) -> Result<()> {
        let Pair { source, copy } = self.pair;
        if let FileName::Partial(name) | FileName::Backup(name, _) = file.name
            && self.horizon.has_passed(source.segment(name)?)
        {
            return Ok(());
        }
        let deliver = || source.file_parcel(file)?.map_or(Ok(0), |parcel| parcel.deliver(copy));
        self.tally.add_bytes(self.tally.unless_lost(self.pair, file.name, deliver())?.unwrap_or(0));
        Ok(())
    }

    /// A file that both have, with different content. Listings show most such. Before the timeline `grows`, its history
    /// and the last segment that both have are compared too.
    fn conflict(&self, timeline: Timeline, grows: bool, repaired: &[Segment]) -> Result<Option<FileName>> {
        let (Pair { source, copy }, theirs) = (self.pair, self.copy.on(timeline));
        let (mut suspects, mut last_shared) = (Vec::new(), None);
        for ours in self.source.inventory.on(timeline) {
            let Ok(index) = theirs.binary_search_by_key(&ours.segment, |it| it.segment) else { continue };
            // The copy may have the sound version of a segment that came to the original damaged.
            let next = Segment { number: ours.segment.number + 1, ..ours.segment };
            let is_damaged = [ours.segment, next].iter().any(|it| self.source.damage.contains_key(it));
            if !is_damaged && !repaired.contains(&ours.segment) {
                let name = source.name_of(ours.segment);
                suspects.extend((theirs[index].object_bytes != ours.object_bytes).then_some(name));
                last_shared = Some(name);
            }
        }
        if grows {
            suspects.extend(last_shared);
            suspects.extend(self.copy.histories.contains(&timeline).then_some(FileName::History(timeline)));
        }
        let differ = pgreel_base::parallel::map(suspects, copy.repository().lookups(), |name| {
            source.differs_from(copy, name).map(|differs| differs.then_some(name))
        })?;
        Ok(differ.into_iter().flatten().next())
    }

    /// Replaces the segments that are marked as damaged in the copy, where the original has them sound.
    fn take_repairs(&self) -> Result<Vec<Segment>> {
        let (Pair { source, copy }, mut repaired) = (self.pair, Vec::new());
        for note in copy.list_notes::<Damage>()? {
            let Some(name) = pgreel_wal::SegmentName::parse(&note.name) else { continue };
            let marked = copy.segment(name)?;
            if !self.source.inventory.has(marked) || self.source.damage.contains_key(&marked) {
                continue;
            }
            // The note is written before its segment, and the original may have been repaired in between.
            if !self.copy.has(marked) {
                copy.delete_note::<Damage>(&note.name)?;
                continue;
            }
            let damage: Option<Damage> = notes::readable(copy, &note.name)?;
            let mut is_replaced = false;
            for segment in crate::mending::suspects(copy, marked, damage.as_ref()) {
                let written = unless_lost(crate::mending::mend_segment(copy, source, segment))?.unwrap_or(0);
                self.tally.add_bytes(written);
                repaired.extend((written > 0).then_some(segment));
                is_replaced |= written > 0;
            }
            if is_replaced {
                copy.delete_note::<Damage>(&note.name)?;
            }
        }
        Ok(repaired)
    }
}
