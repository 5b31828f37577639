//! A cluster's objects as such, for the jobs that must account for every one: `expire` and `verify`.

use jiff::Timestamp;
use pgreel_base::{Error, Result, parallel};
use pgreel_wal::{FileName, Segment, SegmentName, Timeline};

use crate::backup::{BackupId, MapId};
use crate::{Cluster, Repository, SystemId};

/// An object in a listing.
#[derive(Clone, Debug)]
pub struct ObjectEntry {
    key: String,
    pub kind: ObjectKind,
    pub size: u64,
    /// By the store's clock.
    pub modified: Timestamp,
}

/// What an object is, by its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Wal(Segment, Role),
    History(Timeline),
    Manifest(BackupId),
    Map(MapId),
    Pack,
    Draft,
    /// A note, the registration, or something from a later release.
    Other,
}

/// What an object is to the segment that it is named after.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Whole,
    /// A `.partial` or `.backup` file.
    Side,
    Tail,
    /// A later frame of the whole segment or of a `.partial` file.
    Part,
    Index,
    Superseded,
    DamageNote,
}

impl ObjectEntry {
    pub fn key(&self) -> &str {
        &self.key
    }
}

impl Repository {
    /// The clusters that have a folder, whether their registration can be read or not.
    pub fn cluster_ids(&self) -> Result<Vec<SystemId>> {
        Ok(self.0.store.list("clusters")?.folders.iter().filter_map(|name| name.parse().ok()).collect())
    }
}

impl Cluster {
    /// Every object of the cluster. Fails on any listing error.
    pub fn objects(&self) -> Result<Vec<ObjectEntry>> {
        let (mut folders, mut objects) = (vec![String::new()], Vec::new());
        while !folders.is_empty() {
            let (level, threads) = (std::mem::take(&mut folders), self.repository().lookups());
            for (below, found) in parallel::map(level, threads, |folder| self.holdings_in(&folder))? {
                folders.extend(below);
                objects.extend(found);
            }
        }
        self.repository().confirm_present()?;
        Ok(objects)
    }

    /// The folders and objects directly in a folder, given and returned as paths below the cluster's own, `""`.
    fn holdings_in(&self, folder: &str) -> Result<(Vec<String>, Vec<ObjectEntry>)> {
        let listing = self.shared().store.list(self.key(folder).trim_end_matches('/'))?;
        let path = |name: &str| if folder.is_empty() { name.to_owned() } else { format!("{folder}/{name}") };
        let top = folder.split('/').next().unwrap_or_default();
        // File systems and file managers leave hidden files, and no object's name begins with a dot.
        let objects =
            listing.objects.iter().filter(|object| !object.name.starts_with('.')).map(|object| ObjectEntry {
                key: self.key(path(&object.name)),
                kind: self.kind_of(top, &object.name).unwrap_or(ObjectKind::Other),
                size: object.size,
                modified: object.modified,
            });
        let folders = listing.folders.iter().filter(|name| !name.starts_with('.'));
        Ok((folders.map(|name| path(name)).collect(), objects.collect()))
    }

    fn kind_of(&self, top: &str, name: &str) -> Option<ObjectKind> {
        let role = match top {
            "" => return (name == "draft").then_some(ObjectKind::Draft),
            "backups" => return name.parse().ok().map(ObjectKind::Manifest),
            "maps" => return MapId::parse(name).map(ObjectKind::Map),
            "packs" => return Some(ObjectKind::Pack),
            "history" => {
                let FileName::History(timeline) = FileName::parse(name)? else { return None };
                return Some(ObjectKind::History(timeline));
            }
            "wal" | "partial" if name.contains(".part-") => Role::Part,
            "wal" if name.len() == 24 => Role::Whole,
            "partial" | "labels" => Role::Side,
            "tail" => Role::Tail,
            "index" => Role::Index,
            "superseded" => Role::Superseded,
            "damage" | "minimal-wal" => Role::DamageNote,
            _ => return None,
        };
        Some(ObjectKind::Wal(SegmentName::parse(name.get(..24)?)?.segment(self.segment_size())?, role))
    }

    /// Reads an object back, whatever it holds, unless it has gone since it was listed.
    pub fn check(&self, object: &ObjectEntry) -> Result<()> {
        let (shared, key) = (self.shared(), object.key());
        if key.starts_with(&self.key("superseded/")) {
            // It may have been damaged when it was set aside, so it is held only to the hash that it had then.
            let hash =
                shared.store.get(key, None)?.map(|bytes| hex::encode(&blake3::hash(&bytes).as_bytes()[..8]));
            let same = hash.is_none_or(|hash| key.ends_with(&hash));
            return same
                .then_some(())
                .ok_or_else(|| Error::damaged(key, "it changed after it was set aside"));
        }
        let Some(object) = shared.object(key)? else { return Ok(()) };
        let mut content = Vec::new();
        (0..object.head.frames.len()).try_for_each(|frame| shared.decode(&object, frame, &mut content))
    }

    /// Removes an object. A manifest is gone for good on return, so its data can follow. Anything else may come back
    /// after a power cut, to be removed again.
    pub fn remove(&self, object: &ObjectEntry) -> Result<()> {
        match object.kind {
            ObjectKind::Manifest(_) | ObjectKind::Draft => self.shared().store.delete(&object.key),
            _ => self.shared().store.discard(&object.key),
        }
    }
}
