//! Damage that a job runs into, made known to all other jobs.

use anyhow::Result;
use pgreel_repo::Cluster;
use pgreel_repo::wal::Damage;
use pgreel_wal::SegmentName;

/// Passes a job's result on. If the job failed on a damaged object, this first leaves the notes that `verify` would:
/// `status` then shows it, planning goes round it, and `expire` does not count what it breaks.
pub(crate) fn noting<T>(cluster: &Cluster, result: Result<T>) -> Result<T> {
    if let Err(error) = &result
        && let Some((key, _)) = crate::describe(error).lost_object()
        && let Err(error) = note(cluster, key)
    {
        tracing::warn!("the damage is not recorded in the repository: {}", error.message());
    }
    result
}

/// It looks again, since the object may have been expired or repaired meanwhile.
fn note(cluster: &Cluster, key: &str) -> pgreel_base::Result<()> {
    let name = key.rsplit('/').next().unwrap_or(key);
    let Some(name) = name.split('.').next().and_then(SegmentName::parse) else {
        return pgreel_snapshot::note_damage(cluster, |pack| {
            cluster.pack_key(pack.id, pack.generation) == key
        });
    };
    let segment = cluster.segment(name)?;
    // A segment that is missing shows in every listing.
    let is_stored = cluster.summary(segment).map_or_else(|error| error.is_loss(), |found| found.is_some());
    if is_stored
        && cluster.open_segment(segment).and_then(|file| file.check()).is_err_and(|error| error.is_loss())
    {
        let damage = Damage::unreadable(cluster.segment_size().start_of(segment.number));
        cluster.put_note(&name.to_string(), &damage)?;
    }
    Ok(())
}
