//! Unlogged relations, which the end of recovery empties.

use pgreel_datadir::{Layout, RelationPath};
use pgreel_wal::{Fork, RelFile};
use rustc_hash::FxHashSet;

use crate::error::At;
use crate::{RedoError, Storage};

/// Makes each relation that has an init fork a copy of that fork, and nothing else.
pub(crate) fn reset(storage: &dyn Storage, layout: Layout) -> Result<(), RedoError> {
    let below = |parent: &str| -> Result<Vec<String>, RedoError> {
        Ok(storage
            .list_directories(parent)
            .at(parent)?
            .iter()
            .map(|name| format!("{parent}/{name}"))
            .collect())
    };
    let mut databases = below("base")?;
    for tablespace in below("pg_tblspc")? {
        databases.extend(below(&format!("{tablespace}/{}", layout.version_directory()))?);
    }
    for directory in databases {
        let names = storage.list(&directory).at(&directory)?;
        if !names.iter().any(|name| name.contains("_init")) {
            continue;
        }
        let files =
            names.iter().filter_map(|name| RelationPath::parse(&format!("{directory}/{name}"), layout));
        let (init, others): (Vec<_>, Vec<_>) = files.partition(|file| file.fork == Fork::Init);
        let unlogged: FxHashSet<RelFile> = init.iter().map(|file| file.rel).collect();
        for path in others.iter().filter(|file| unlogged.contains(&file.rel)).map(|file| file.format(layout))
        {
            storage.remove(&path).at(&path)?;
        }
        for file in init {
            let main = RelationPath { fork: Fork::Main, ..file }.format(layout);
            storage.copy(&file.format(layout), &main).at(&main)?;
        }
    }
    Ok(())
}
