//! Freeing the space of dead pages.

use anyhow::Result;
use pgreel_base::{Error, Progress, parallel};
use pgreel_repo::backup::ListedPack;

use super::live::{Live, Pack};
use super::{Remover, Report};

/// A pack is rewritten if less of it is live. So dead pages take about as much room as live ones at most, and
/// rewriting frees about as much as it writes at least.
const WORTH_KEEPING: f64 = 0.5;

pub(super) fn tidy(
    remover: &Remover,
    live: &Live,
    report: &mut Report,
    progress: &dyn Progress,
) -> Result<()> {
    let (cluster, repository) = (remover.cluster, remover.cluster.repository());
    let remove = |pack: &ListedPack| remover.act(|| cluster.remove_pack(pack)).map(|_| pack.stored_bytes);

    // These first: rewriting needs room, and a full disk is a likely reason for this run.
    let (dead, used): (Vec<&Pack>, Vec<&Pack>) = live.packs.values().partition(|pack| pack.is_dead());
    report.removed_packs = dead.len() as u64;
    let generations = dead.iter().flat_map(|pack| &pack.generations);
    report.freed_bytes += parallel::map(generations, repository.lookups(), remove)?.iter().sum::<u64>();

    let mut settled: Vec<(&Pack, &ListedPack)> = Vec::new();
    for pack in used {
        let Some(best) = best_generation(remover, pack)? else { continue };
        let others = pack.generations.iter().filter(|&other| other != best);
        report.freed_bytes += others.map(remove).sum::<Result<u64, Error>>()?;
        settled.push((pack, best));
    }

    let shares = parallel::map(settled, repository.lookups(), |(pack, listed)| {
        let share = unless_damaged(cluster.live_share(listed, &pack.slots()))?;
        Ok::<_, Error>(share.filter(|&share| share < WORTH_KEEPING).map(|share| (pack, listed, share)))
    })?;
    let sparse: Vec<_> = shares.into_iter().flatten().collect();
    progress.begin("rewriting packs", sparse.iter().map(|(_, listed, _)| listed.stored_bytes).sum());
    let freed = parallel::map(sparse, repository.transfers(), |(pack, listed, share)| {
        let written = unless_damaged(remover.act(|| cluster.repack(listed, &pack.slots())))?;
        progress.advance(listed.stored_bytes);
        let Some(written) = written else { return Ok(None) };
        let written = written.unwrap_or((listed.stored_bytes as f64 * share) as u64);
        remove(listed).map(|removed| Some(removed.saturating_sub(written)))
    })?;
    report.rewritten_packs = freed.iter().flatten().count() as u64;
    report.freed_bytes += freed.iter().flatten().sum::<u64>();
    Ok(())
}

/// The generation to keep. A run that was cut off leaves two, and may not have read the newer one back.
fn best_generation<'a>(remover: &Remover, pack: &'a Pack) -> Result<Option<&'a ListedPack>> {
    if let [only] = pack.generations.as_slice() {
        return Ok(Some(only));
    }
    for listed in pack.generations.iter().rev() {
        if unless_damaged(remover.cluster.check_pack(listed, &pack.slots()))?.is_some() {
            return Ok(Some(listed));
        }
    }
    Ok(None)
}

/// A damaged pack is left as it is, for whatever can still be read from it.
pub(super) fn unless_damaged<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.is_loss() => {
            tracing::warn!("{error}");
            Ok(None)
        }
        other => other.map(Some),
    }
}
