//! Combining small packs into bundles, so that a restore after many incremental backups makes few requests.
//!
//! A new bundle is read back before anything that it replaces goes. So a run that is cut off leaves a pack in two places
//! at worst, and the next run keeps one that is sound.

use std::collections::BTreeSet;

use pgreel_base::{Error, ErrorKind, Progress, Result, parallel};
use pgreel_repo::backup::{Bundle, ListedPack, PackId};

use super::Report;
use super::live::{Live, User};
use super::packs::{Limits, Settled, unless_damaged};
use super::remover::{Access, Remover};

/// A bundle holds no more than a full pack, since one thread fetches and decodes it.
const MOST: Size = Size { bytes: 8 << 20, pages: 8192 };
/// A backup's small objects stay as they are until it has so many.
const WORTH_COMBINING: usize = 4;

#[derive(Clone, Copy, Default)]
struct Size {
    bytes: u64,
    pages: u32,
}

impl Size {
    fn plus(self, other: Size) -> Size {
        Size { bytes: self.bytes + other.bytes, pages: self.pages + other.pages }
    }

    fn fits(self) -> bool {
        self.bytes <= MOST.bytes && self.pages <= MOST.pages
    }

    fn is_small(self) -> bool {
        self.plus(self).fits()
    }
}

/// An object that a new bundle may replace: a bundle, or else the one pack.
pub(super) struct Source<'a> {
    bundle: Option<&'a Bundle>,
    /// Those that are to stay, and their size.
    packs: Vec<ListedPack>,
    size: Size,
    user: Option<User>,
    /// It holds something that must go, or its head is damaged.
    pub is_stale: bool,
}

impl<'a> Source<'a> {
    fn new(live: &Live, bundle: Option<&'a Bundle>, packs: Vec<ListedPack>, is_stale: bool) -> Source<'a> {
        let size_of = |pack: &ListedPack| Size {
            bytes: pack.stored_bytes,
            pages: live.packs[&pack.id].slots().count(),
        };
        let size = packs.iter().map(size_of).fold(Size::default(), Size::plus);
        let user = packs.iter().filter_map(|pack| live.packs[&pack.id].first_user()).min();
        Source { bundle, packs, size, user, is_stale }
    }

    fn stored_bytes(&self) -> u64 {
        self.bundle.map_or(self.size.bytes, |bundle| bundle.stored_bytes)
    }
}

/// `is_sound` says that no backup is known to be broken.
pub(super) fn combine(
    remover: &Remover,
    live: &Live,
    sources: &[Source],
    settled: &Settled,
    is_sound: bool,
    report: &mut Report,
    progress: &dyn Progress,
) -> Result<()> {
    let (cluster, batches) = (remover.cluster, batches(sources));
    if !batches.is_empty() {
        match remover.act(|| cluster.announce_bundles()) {
            Err(error) if error.kind() == ErrorKind::Full => return Ok(()),
            announced => announced?,
        };
        progress.begin("combining packs", batches.iter().flatten().map(|source| source.size.bytes).sum());
    }
    let outcomes = parallel::map(&batches, cluster.repository().transfers(), |batch| {
        let outcome = match replace(remover, batch) {
            Err(error) if error.kind() == ErrorKind::Full => {
                tracing::warn!("there is no room to combine packs, so a later run does that");
                Ok((Vec::new(), 0))
            }
            outcome => outcome,
        };
        progress.advance(batch.iter().map(|source| source.size.bytes).sum());
        outcome
    })?;

    let replaced = || outcomes.iter().flat_map(|(replaced, _)| replaced);
    let members = replaced().filter_map(|source| source.bundle).flat_map(Bundle::packs).map(|pack| pack.id);
    let dead: BTreeSet<PackId> = members.filter(|id| live.packs[id].is_dead()).collect();
    let written = outcomes.iter().map(|(_, written)| written).sum::<u64>() + settled.doubled_bytes;
    report.removed_packs += dead.len() as u64;
    report.combined_packs += replaced().map(|source| source.packs.len() as u64).sum::<u64>();
    report.freed_bytes += replaced().map(|source| source.stored_bytes()).sum::<u64>().saturating_sub(written);
    match remover.act(|| cluster.record_bundles(&cluster.pack_listing()?, is_sound)) {
        // Readers then make a request for each new bundle.
        Err(error) if error.kind() == ErrorKind::Full => Ok(()),
        recorded => recorded.map(drop),
    }
}

/// The objects that are small or stale, and of which running work holds no part. They are in the order of their users.
pub(super) fn sources<'a>(
    remover: &Remover,
    live: &'a Live,
    limits: &Limits,
    settled: &Settled,
) -> Result<Vec<Source<'a>>> {
    let is_free = |pack: ListedPack| match live.packs[&pack.id].is_dead() {
        true => limits.may_remove(&pack.id),
        false => settled.packs.contains_key(&pack.id),
    };
    let free = live.bundles.iter().filter(|bundle| bundle.packs().all(is_free));
    let mut sources = parallel::map(free, remover.cluster.repository().lookups(), |bundle| {
        let packs: Vec<_> = bundle.packs().filter(|pack| settled.packs.get(&pack.id) == Some(pack)).collect();
        let is_stale = packs.len() < bundle.packs().count()
            || unless_damaged(remover.cluster.check_bundle_head(bundle))?.is_none();
        Ok::<_, Error>(Source::new(live, Some(bundle), packs, is_stale))
    })?;
    let alone = settled.packs.values().filter(|pack| pack.within.is_none());
    sources.extend(alone.map(|pack| Source::new(live, None, vec![*pack], false)));
    sources.retain(|source| source.is_stale || (source.size.is_small() && source.user.is_some()));
    sources.sort_by_key(|source| source.user);
    Ok(sources)
}

/// Each batch makes one bundle. Only objects of one backup go together, so backups that share no page share no object.
fn batches<'a>(sources: &'a [Source<'a>]) -> Vec<Vec<&'a Source<'a>>> {
    let mut batches: Vec<Vec<&Source>> = Vec::new();
    for of_backup in sources.chunk_by(|a, b| a.user.zip(b.user).is_some_and(|(a, b)| a.backup == b.backup)) {
        let mut filled: Option<Size> = None;
        for source in of_backup.iter().filter(|it| it.is_stale || of_backup.len() >= WORTH_COMBINING) {
            filled = filled.map(|filled| filled.plus(source.size)).filter(|size| size.fits());
            match batches.last_mut().filter(|_| filled.is_some()) {
                Some(batch) => batch.push(source),
                None => {
                    batches.push(vec![source]);
                    filled = Some(source.size);
                }
            }
        }
    }
    batches.retain(|batch| is_a_gain(batch));
    batches
}

fn is_a_gain(batch: &[&Source]) -> bool {
    batch.len() > 1 || batch.iter().any(|source| source.is_stale)
}

/// Returns the sources that it has replaced, and the size of the new bundle. One that holds a damaged pack stays.
fn replace<'a>(remover: &Remover, batch: &[&'a Source<'a>]) -> Result<(Vec<&'a Source<'a>>, u64)> {
    if matches!(remover.access, Access::DryRun) {
        return Ok((batch.to_vec(), batch.iter().map(|source| source.size.bytes).sum()));
    }
    let (cluster, mut sound, mut packs) = (remover.cluster, Vec::new(), Vec::new());
    for &source in batch {
        if let Some(lifted) = unless_damaged(cluster.lift_packs(&source.packs))? {
            sound.push(source);
            packs.extend(lifted);
        }
    }
    if !is_a_gain(&sound) {
        return Ok((Vec::new(), 0));
    }
    let mut written = 0;
    if !packs.is_empty() {
        let bundle = cluster.new_bundle(packs);
        if remover.act(|| cluster.store_bundle(&bundle))? != Some(true) {
            tracing::warn!(
                "{} does not hold what was written, so it is removed",
                cluster.bundle_key(bundle.id)
            );
            return remover.act(|| cluster.remove_bundle(bundle.id)).map(|_| (Vec::new(), 0));
        }
        written = bundle.stored_bytes();
    }
    for source in &sound {
        remover.act(|| match source.bundle {
            Some(bundle) => cluster.remove_bundle(bundle.id),
            None => cluster.remove_pack(&source.packs[0]),
        })?;
    }
    Ok((sound, written))
}
