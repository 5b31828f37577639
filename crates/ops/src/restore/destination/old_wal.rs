//! Emptying `pg_wal`, which may hold another timeline's future, without losing the only copy of recent commits.

use std::path::PathBuf;

use anyhow::Result;
use pgreel_base::if_there;
use pgreel_history::Inventory;
use pgreel_repo::Cluster;
use pgreel_wal::FileName;

use super::clearing::check_removal;
use crate::datadir;

/// How the names begin of what else the server and `wal fetch` keep there.
const SCRATCH: [&str; 7] =
    ["archive_status", "summaries", "xlogtemp.", "RECOVERY", "pgreel-prefetch", "pgreel-startup", ".pgreel-"];

#[derive(Default)]
pub(super) struct OldWal {
    /// Files that the archive may lack, and the names under which they are set aside.
    precious: Vec<(PathBuf, FileName)>,
    aside: PathBuf,
    doomed: Vec<PathBuf>,
}

impl OldWal {
    pub(super) fn inspect(
        folder: Option<PathBuf>,
        cluster: &Cluster,
        inventory: &Inventory,
    ) -> Result<OldWal> {
        let Some(folder) = folder else { return Ok(OldWal::default()) };
        let is_marked =
            |name: &FileName, mark: &str| folder.join(format!("archive_status/{name}.{mark}")).exists();
        let (mut files, mut doomed) = (Vec::new(), Vec::new());
        for entry in if_there(fs_err::read_dir(&folder))?.into_iter().flatten() {
            let entry = entry?;
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            let is_precious = |file: &FileName| match *file {
                FileName::Segment(name) => {
                    let is_archived = is_marked(file, "done")
                        && cluster.segment(name).is_ok_and(|segment| inventory.has(segment));
                    // What cannot be read may be anything.
                    let may_hold_wal = std::fs::File::open(&path).is_err()
                        || datadir::holds_its_segment(&path, name, cluster.identity());
                    !is_archived && may_hold_wal
                }
                FileName::History(timeline) => !inventory.histories.contains(&timeline),
                FileName::Partial(_) => true,
                FileName::Backup(..) => false,
            };
            let file = FileName::parse(&name);
            if file.is_none() && !SCRATCH.iter().any(|known| name.starts_with(known)) {
                continue;
            }
            check_removal(&path)?;
            match file.filter(is_precious) {
                Some(file) => files.push(file),
                None => doomed.push(path),
            }
        }

        let last = files.iter().filter(|file| matches!(file, FileName::Segment(_))).max();
        let kept_as = |file: &FileName| match *file {
            // The segment that was being written must not be pushed under the name of a finished one.
            FileName::Segment(name)
                if Some(file) == last
                    && !is_marked(file, "ready")
                    && !is_marked(file, "done")
                    && !files.contains(&FileName::Partial(name)) =>
            {
                FileName::Partial(name)
            }
            other => other,
        };
        Ok(OldWal {
            precious: files.iter().map(|file| (folder.join(file.to_string()), kept_as(file))).collect(),
            aside: folder
                .join(format!("set-aside-{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.6fZ"))),
            doomed,
        })
    }

    pub(super) fn change(&self) -> Option<String> {
        match self.precious.len() {
            0 => (self.doomed.len() > 1).then(|| "emptied pg_wal, whose WAL is all archived".into()),
            count => Some(format!(
                "emptied pg_wal, and set aside the WAL files that may not be archived ({count})"
            )),
        }
    }

    pub(super) fn clear(&self) -> Result<()> {
        if !self.precious.is_empty() {
            super::make_folder(&self.aside)?;
            self.precious
                .iter()
                .try_for_each(|(path, name)| fs_err::rename(path, self.aside.join(name.to_string())))?;
            tracing::warn!(
                "WAL that may not be archived was moved to {}. If its commits are wanted, give it to `pgreel wal push`, and run this restore again before starting the server",
                self.aside.display()
            );
        }
        self.doomed.iter().try_for_each(|path| super::remove(path))
    }
}
