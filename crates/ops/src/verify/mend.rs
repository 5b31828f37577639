//! `verify --mend-from`: takes what is damaged or missing from another repository with the same key.

use std::collections::BTreeSet;

use pgreel_base::{Error, Progress, Result, parallel, refused, unless_lost};
use pgreel_repo::notes;
use pgreel_repo::{Cluster, Repository, SystemId, Work};
use pgreel_wal::{FileName, Segment, SegmentName};

use super::{ClusterReport, Report, mend_packs, verify};
use crate::mending::{mend_segment, suspects};

/// A mended registration can show a damaged manifest, that a map, and that a pack.
const MOST_ROUNDS: usize = 5;

/// Verifies, mends what it can, and verifies again. The report is of the repository as it is left.
pub fn verify_and_mend(
    repository: &Repository,
    other: &Repository,
    wanted: Option<SystemId>,
    progress: &dyn Progress,
) -> anyhow::Result<Report> {
    let (ours, theirs) = (repository.cluster_ids()?, other.cluster_ids()?);
    if !theirs.is_empty() && !ours.iter().any(|id| theirs.contains(id)) {
        Err(refused!("{} has no cluster of {}", other.location(), repository.location())
            .with_hint("give its copy, or its original."))?;
    }
    let (mut report, mut mended) = (verify(repository, wanted, progress)?, BTreeSet::new());
    for _ in 0..MOST_ROUNDS {
        let known = mended.len();
        for fault in &report.faults {
            mended.extend(repository.mend_object(other, &fault.object)?.then(|| fault.object.clone()));
        }
        for found in report.clusters.iter().filter(|found| !found.sound) {
            let theirs = unless_lost(other.cluster(found.system_id))?.flatten();
            if let Some((ours, theirs)) = repository.cluster(found.system_id)?.zip(theirs) {
                let theirs = theirs.matching(ours.identity())?;
                mended.extend(Mender { ours: &ours, theirs: &theirs, found }.run()?);
            }
        }
        if mended.len() == known {
            break;
        }
        report = verify(repository, wanted, progress)?;
    }
    Ok(Report { mended: mended.into_iter().collect(), ..report })
}

/// Each of its steps returns the names of what it has mended.
struct Mender<'a> {
    ours: &'a Cluster,
    theirs: &'a Cluster,
    found: &'a ClusterReport,
}

impl Mender<'_> {
    fn run(&self) -> Result<Vec<String>> {
        let lease = self.ours.lease(Work::Sync)?;
        lease.ensure_single_writer()?;
        let others = [self.objects()?, self.files()?, self.segments()?].concat();
        Ok([others, mend_packs::run(self.ours, self.theirs, self.found, &lease)?].concat())
    }

    fn objects(&self) -> Result<Vec<String>> {
        let faulty = self.found.faults.iter().map(|fault| fault.object.clone());
        // A pinned backup whose manifest is missing has no fault of its own.
        let manifests = self.found.broken_backups.iter().map(|backup| self.ours.manifest_key(&backup.id));
        let mut mended = Vec::new();
        for key in faulty.chain(manifests) {
            mended.extend(self.ours.repository().mend_object(self.theirs.repository(), &key)?.then_some(key));
        }
        Ok(mended)
    }

    /// History, `.backup` and `.partial` files.
    fn files(&self) -> Result<Vec<String>> {
        let mut mended = Vec::new();
        for file in self.theirs.other_files()? {
            let is_lost = self.found.faults.iter().any(|fault| fault.object == file.key())
                || matches!(file.name, FileName::History(it) if self.found.missing_histories.contains(&it));
            if is_lost && let Some(parcel) = unless_lost(self.theirs.file_parcel(&file))?.flatten() {
                mended.extend(unless_lost(parcel.supersede(self.ours))?.map(|_| file.name.to_string()));
            }
        }
        Ok(mended)
    }

    fn segments(&self) -> Result<Vec<String>> {
        let (ours, mut lost) = (self.ours, BTreeSet::new());
        let segment = |name: String| SegmentName::parse(&name)?.segment(ours.segment_size());
        for gap in &self.found.gaps {
            let Some(first) = segment(gap.first_segment.to_string()) else { continue };
            lost.extend((0..gap.segments).map(|index| Segment { number: first.number + index, ..first }));
        }
        for name in self.found.damage.iter().map(|damaged| damaged.segment.to_string()) {
            let Some(marked) = segment(name.clone()) else { continue };
            lost.extend(suspects(ours, marked, notes::readable(ours, &name)?.as_ref()));
        }
        lost.extend(self.lacking_for_backups()?);
        let mend = |segment| {
            let written = unless_lost(mend_segment(ours, self.theirs, segment))?.unwrap_or(0);
            Ok::<_, Error>((written > 0).then(|| ours.name_of(segment).to_string()))
        };
        Ok(parallel::map(lost, ours.repository().transfers(), mend)?.into_iter().flatten().collect())
    }

    /// At the very end of the archive, only a backup shows that a segment is missing.
    fn lacking_for_backups(&self) -> Result<Vec<Segment>> {
        let (history, mut lacking) = (pgreel_history::ClusterHistory::take(self.ours)?, Vec::new());
        for info in self.found.broken_backups.iter().filter_map(|it| history.inventory.backup(&it.id)) {
            for wal in history.timelines.iter().filter(|wal| wal.leads_from(info)) {
                let own = wal.numbers(info.start_lsn..info.end_lsn).map(|number| wal.segment(number));
                lacking.extend(own.filter(|&segment| !history.inventory.has(segment)));
            }
        }
        Ok(lacking)
    }
}
