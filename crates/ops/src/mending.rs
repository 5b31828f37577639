//! Replacing a damaged segment by that of another repository, as `verify` and `sync` do.

use pgreel_base::{Result, unless_lost};
use pgreel_repo::Cluster;
use pgreel_repo::wal::Damage;
use pgreel_wal::Segment;

/// The segments in which the cause of a mark may lie. A bad record may begin in the segment before.
pub(crate) fn suspects(cluster: &Cluster, marked: Segment, damage: Option<&Damage>) -> Vec<Segment> {
    let begins_before =
        damage.is_some_and(|damage| damage.lsn < cluster.segment_size().start_of(marked.number));
    let before = marked.number.checked_sub(1).filter(|_| begins_before);
    before.map(|number| Segment { number, ..marked }).into_iter().chain([marked]).collect()
}

/// Takes the other's segment, unless ours reads back with the same content or theirs came damaged. Ours is kept under
/// `superseded/`. Returns the bytes that were written.
pub(crate) fn mend_segment(ours: &Cluster, theirs: &Cluster, segment: Segment) -> Result<u64> {
    let name = ours.name_of(segment);
    let reads_back = unless_lost(ours.open_segment(segment).and_then(|file| file.check()))?.is_some();
    if reads_back
        && (!ours.differs_from(theirs, name)? || theirs.note::<Damage>(&name.to_string())?.is_some())
    {
        return Ok(0);
    }
    let Some(parcel) = theirs.segment_parcel(segment)? else { return Ok(0) };
    if reads_back && parcel.summary()?.is_some_and(|summary| summary.damage.is_some()) {
        return Ok(0);
    }
    parcel.supersede(ours)
}
