//! What `--delta` must know of, and save from, the directory that it is about to overwrite.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pgreel_base::refused;
use pgreel_history::Inventory;
use pgreel_repo::Cluster;
use pgreel_wal::FileName;

use super::destination::{UNFINISHED, remove};
use crate::datadir;
use pgreel_base::if_there;

/// Begins the name of a folder in `pg_wal` that holds WAL which was found there.
const SET_ASIDE: &str = "set-aside-";

pub(super) fn ensure_copy_of(root: &Path, cluster: &Cluster) -> Result<()> {
    let unfinished = fs::read_to_string(root.join(UNFINISHED)).ok().and_then(|id| id.trim().parse().ok());
    let owner = if unfinished.is_some() {
        unfinished
    } else {
        datadir::read_control(root)?.map(|control| control.system_id())
    };
    let owner = owner.with_context(|| {
        format!("{} is not a data directory, so --delta will not clear it", root.display())
    })?;
    let wanted = cluster.identity().system_id;
    ensure!(
        owner == wanted.0,
        "{} holds cluster {owner}, not {wanted}, so --delta will not overwrite it",
        root.display()
    );
    Ok(())
}

/// Where a data directory's tablespaces and its `pg_wal` really are.
pub(super) fn linked_places(root: &Path) -> Vec<PathBuf> {
    let links = fs::read_dir(root.join("pg_tblspc")).into_iter().flatten().flatten().map(|link| link.path());
    links.chain([root.join("pg_wal")]).filter_map(|link| fs::canonicalize(link).ok()).collect()
}

/// A directory that was copied with its links still leads to the original's tablespaces and WAL.
pub(super) fn ensure_unshared(root: &Path, places: &[PathBuf]) -> Result<()> {
    // A server works in its data directory, and leaves that path in two files, which a copy inherits.
    let running = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|process| fs::read_link(process.path().join("cwd")).ok());
    let [options, lock] = ["postmaster.opts", "postmaster.pid"]
        .map(|name| fs::read_to_string(root.join(name)).unwrap_or_default());
    let named = options.split('"').chain(lock.lines()).map(PathBuf::from).filter(|path| path.is_absolute());
    let own = fs::canonicalize(root)?;
    for other in running.chain(named).filter(|other| {
        other.join("PG_VERSION").exists() && fs::canonicalize(other).is_ok_and(|other| other != own)
    }) {
        if let Some(shared) = linked_places(&other).into_iter().find(|place| places.contains(place)) {
            bail!(
                refused!(
                    "{} leads to {}, which the cluster in {} uses too",
                    root.display(),
                    shared.display(),
                    other.display()
                )
                .with_hint(
                    "remove that link from the copy. --tablespace-map gives a tablespace another place."
                )
            );
        }
    }
    Ok(())
}

/// Empties `pg_wal`, which may hold another timeline's future. What the archive may lack is the only copy of recent
/// commits, so it is moved into a folder, whose path this returns.
pub(super) fn clear_wal(root: &Path, cluster: &Cluster, inventory: &Inventory) -> Result<Option<PathBuf>> {
    let wal = root.join("pg_wal");
    let is_marked = |name: &FileName, mark: &str| wal.join(format!("archive_status/{name}.{mark}")).exists();
    let (mut precious, mut doomed) = (Vec::new(), Vec::new());
    for entry in if_there(fs::read_dir(&wal))?.into_iter().flatten() {
        let (name, path) =
            entry.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))?;
        let is_precious = |file: &FileName| match *file {
            FileName::Segment(name) => {
                let archived = is_marked(file, "done")
                    && cluster.segment(name).is_ok_and(|segment| inventory.has(segment));
                !archived && datadir::holds_its_segment(&path, name, cluster.identity())
            }
            FileName::History(timeline) => !inventory.histories.contains(&timeline),
            FileName::Partial(_) => true,
            FileName::Backup(..) => false,
        };
        match FileName::parse(&name).filter(is_precious) {
            Some(file) => precious.push(file),
            None if name.starts_with(SET_ASIDE) || name == "lost+found" => {}
            None => doomed.push(path),
        }
    }

    let aside = wal.join(format!("{SET_ASIDE}{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.6fZ")));
    let last = precious.iter().filter(|file| matches!(file, FileName::Segment(_))).max();
    for file in &precious {
        // The segment that was being written must not be pushed under the name of a finished one.
        let kept = match *file {
            FileName::Segment(name)
                if Some(file) == last && !is_marked(file, "ready") && !is_marked(file, "done") =>
            {
                FileName::Partial(name)
            }
            other => other,
        };
        let kept = if kept != *file && precious.contains(&kept) { *file } else { kept };
        DirBuilder::new().recursive(true).mode(0o700).create(&aside)?;
        fs::rename(wal.join(file.to_string()), aside.join(kept.to_string()))?;
    }
    doomed.iter().try_for_each(|path| remove(path))?;
    Ok((!precious.is_empty()).then_some(aside))
}
