//! Where streaming goes on.
//!
//! It always begins at the start of a segment. What the repository has of that segment is compared with what the server
//! sends, so that the WAL of two different servers is never joined. If it has nothing of it, streaming begins a segment
//! earlier. If the server cannot send that one, the first record must link to the repository's last.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use pgreel_base::unless_lost;
use pgreel_history::Walker;
use pgreel_repo::Cluster;
use pgreel_repo::wal::StoredFile;
use pgreel_wal::{History, Lsn, Segment};

use super::finisher::Finisher;

/// What a server can send.
pub(super) struct Server<'a> {
    pub history: History,
    /// The slot's position.
    pub kept_from: Option<Lsn>,
    pub flushed: Lsn,
    pub gone: &'a BTreeSet<Segment>,
}

pub(super) struct Start {
    pub segment: Segment,
    /// Whether the slot keeps the segment. If not, the server may have removed it.
    pub is_kept: bool,
    /// The repository has nothing of this timeline's segments from this number on.
    pub new_from: u64,
    pub proof: Proof,
}

/// What will show that the server's WAL goes on from the repository's.
pub(super) enum Proof {
    /// The repository has nothing that it could go on from.
    None,
    /// The repository has the beginning of the segment.
    Beginning,
    /// It has the whole segment, which is streamed only to be compared.
    Overlap,
    /// The state after the segment before, which the first record must fit.
    Link(Walker),
}

/// The first segment that the repository lacks and the server may have. Tails that are due to be archived or removed
/// are handed to `finisher`.
pub(super) fn find_start(cluster: &Cluster, server: &Server, finisher: &Finisher) -> Result<Start> {
    let size = cluster.segment_size();
    let on_timeline = |number| server.history.segment(number, size);
    let tails: Vec<Segment> = cluster.tails()?.iter().map(|tail| tail.segment).collect();
    let mut stored = Stored { cluster, folders: HashMap::new(), complete_tails: BTreeSet::new() };
    for &segment in &tails {
        if !stored.has(segment)? {
            match cluster.open_tail(segment)? {
                Some(tail) if tail.is_complete() && tail.secure()? => {}
                _ if cluster.has_durably(segment)? => {}
                _ => continue,
            }
        }
        stored.complete_tails.insert(segment);
    }
    stored.complete_tails.iter().for_each(|&segment| finisher.submit(cluster, segment));

    // The slot is the surest guide, but it may be new. Then the repository can end, or have a hole, before it.
    let current = size.number_of(server.flushed);
    let kept = server.kept_from.map_or(current, |lsn| size.number_of(lsn));
    let mut candidates = BTreeSet::from([kept]);
    let mut archived_to = HashMap::new();
    let mut archived_on_timeline = None;
    for (timeline, span) in server.history.spans() {
        let fork = size.number_of(span.end);
        if let Some(last) = cluster.last_segment(timeline)? {
            archived_to.insert(timeline, last.segment.number + 1);
            archived_on_timeline = archived_on_timeline.max(Some((last.segment.number + 1).min(fork)));
        }
        for tail in tails.iter().filter(|tail| tail.timeline == timeline) {
            // An ancestor's last tail stays long after the WAL that follows it is archived.
            let number = tail.number.min(fork);
            if on_timeline(number) == *tail || !stored.has(on_timeline(number))? {
                candidates.insert(number);
            }
        }
    }
    candidates.extend(archived_on_timeline);

    let mut first = current;
    for mut number in candidates.into_iter().filter(|&number| number < current) {
        while number < current && stored.has(on_timeline(number))? {
            number += 1;
        }
        if !server.gone.contains(&on_timeline(number)) {
            first = number;
            break;
        }
    }
    if let Some(before) = first.checked_sub(1) {
        // Everything before the start is about to be confirmed.
        cluster.has_durably(on_timeline(before))?;
    }
    let mut segment = on_timeline(first);
    let is_begun = cluster.open_tail(segment)?.is_some_and(|tail| tail.end() > size.start_of(first));
    let proof = match first.checked_sub(1).map(on_timeline) {
        _ if is_begun || stored.has(segment)? => Proof::Beginning,
        Some(before) if stored.has(before)? => {
            // A stream of an ancestor would end at the fork, and lead back here.
            if before.timeline == segment.timeline && !server.gone.contains(&before) {
                segment = before;
                Proof::Overlap
            } else {
                walker_after(cluster, before)?.map_or(Proof::None, Proof::Link)
            }
        }
        _ => Proof::None,
    };
    let streamed_to =
        tails.iter().rfind(|tail| tail.timeline == segment.timeline).map(|tail| tail.number + 1);
    let new_from = streamed_to.max(archived_to.get(&segment.timeline).copied()).unwrap_or(0);
    Ok(Start { segment, is_kept: segment.number >= kept, new_from, proof })
}

/// Absent if the repository's copy of the segment cannot be read.
fn walker_after(cluster: &Cluster, segment: Segment) -> Result<Option<Walker>> {
    // The tail first, since it is removed once the segment is archived.
    let summary = cluster.open_tail(segment).and_then(|tail| match cluster.summary(segment)? {
        None => tail.map(|tail| StoredFile::from(tail).summarize(segment)).transpose(),
        archived => Ok(archived),
    });
    Ok(unless_lost(summary)?.flatten().and_then(|summary| {
        let mut walker = Walker::new(cluster);
        walker.cross(segment, &summary).is_ok().then_some(walker)
    }))
}

/// The segments of which the repository has every byte, listed as they are asked for.
struct Stored<'a> {
    cluster: &'a Cluster,
    folders: HashMap<(u32, u64), Vec<Segment>>,
    complete_tails: BTreeSet<Segment>,
}

impl Stored<'_> {
    fn has(&mut self, segment: Segment) -> Result<bool> {
        let size = self.cluster.segment_size();
        let folder = (segment.timeline.0, size.start_of(segment.number).0 >> 32);
        let archived = match self.folders.entry(folder) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let listed = self.cluster.segments_in(segment.name(size))?;
                unknown.insert(listed.iter().map(|archived| archived.segment).collect())
            }
        };
        Ok(archived.binary_search(&segment).is_ok() || self.complete_tails.contains(&segment))
    }
}
