//! The object that makes a backup exist.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;

use jiff::Timestamp;
use pgreel_base::{Error, Result, random, refused};
use pgreel_wal::{Lsn, Timeline};
use serde::{Deserialize, Serialize};

use super::FileMap;
use crate::Cluster;
use crate::object::{from_binary, to_binary, to_json};

/// Room for tens of millions of files.
const MAX_LEN: u64 = 4 << 30;
const MAX_PATH_LEN: usize = 1024;
/// The manifest of the last backup that did not finish, which the next one takes up.
const DRAFT: &str = "draft";

/// When the backup was begun by the server's clock, and four random digits, as in `20260314T093000Z-5f1c`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct BackupId(String);

impl BackupId {
    pub fn new(begun: Timestamp) -> BackupId {
        BackupId(format!("{}-{}", begun.strftime("%Y%m%dT%H%M%SZ"), hex::encode(random::<2>())))
    }

    /// Whether the ids show that it began in an earlier second than the other.
    pub fn began_before(&self, other: &BackupId) -> bool {
        self.0.split('-').next() < other.0.split('-').next()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for BackupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl FromStr for BackupId {
    type Err = String;

    fn from_str(text: &str) -> Result<BackupId, String> {
        if text.len() != 21 || !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return Err(format!("{text:?} is not the id of a backup; `pgreel status` lists them"));
        }
        Ok(BackupId(text.to_owned()))
    }
}

impl TryFrom<String> for BackupId {
    type Error = String;

    fn try_from(text: String) -> Result<BackupId, String> {
        text.parse()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackupKind {
    /// Shares nothing with earlier backups.
    Full,
    /// Shares the pages that did not change since its parent.
    Incremental,
    /// Made from its parent and WAL, without a server.
    Synthetic,
}

/// What is known of a backup without its list of files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupInfo {
    pub id: BackupId,
    pub kind: BackupKind,
    /// The backup that this one was compared with or made from. Restoring does not need it.
    pub parent: Option<BackupId>,
    /// For a synthetic backup, its nearest ancestor that was real or confirmed when it was made. The backups between
    /// the two may be expired.
    pub anchor: Option<BackupId>,
    pub timeline: Timeline,
    /// Replay begins here.
    pub start_lsn: Lsn,
    /// The files are consistent once replay has come this far.
    pub end_lsn: Lsn,
    /// Differs from `timeline` if a standby followed a promotion while it was backed up.
    pub end_timeline: Timeline,
    /// No commit in the backup is later than this.
    pub time: Timestamp,
    pub duration_seconds: u64,
    pub from_standby: bool,
    pub files: u64,
    /// The size of the files.
    pub bytes: u64,
    /// What this backup added to the repository, without its manifest.
    pub stored_bytes: u64,
    /// Pages that had a wrong checksum or header on the server, and were stored as they were.
    pub corrupt_pages: u64,
    /// The first few of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub corrupt_blocks: Vec<CorruptBlock>,
    /// Such as "18.7". A synthetic backup has its parent's, and an adopted one has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server_version: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CorruptBlock {
    pub path: String,
    /// Counted from the start of the fork, not of the file.
    pub block: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Relative to the data directory. A tablespace's files are under its link in `pg_tblspc`.
    pub path: Vec<u8>,
    pub node: Node,
}

/// The order of the variants is part of the format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    Directory,
    File {
        size: u64,
        map: FileMap,
    },
    /// `pg_tblspc/OID`, with the absolute path that it pointed to. There are no other links.
    Tablespace {
        location: Vec<u8>,
    },
}

impl Entry {
    /// 0 unless it is a file.
    pub fn size(&self) -> u64 {
        if let Node::File { size, .. } = self.node { size } else { 0 }
    }

    pub fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.path))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Manifest {
    pub info: BackupInfo,
    /// Sorted by path.
    pub entries: Vec<Entry>,
}

impl Manifest {
    pub fn entry(&self, path: &[u8]) -> Option<&Entry> {
        self.entries
            .binary_search_by(|entry| entry.path.as_slice().cmp(path))
            .ok()
            .map(|index| &self.entries[index])
    }
}

/// Holds on both writing and reading: every path stays inside the data directory or a tablespace.
fn check(entries: &[Entry]) -> Result<(), String> {
    let mut folders: HashSet<&[u8]> = HashSet::from([&[][..]]);
    let mut before: &[u8] = &[];
    for entry in entries {
        let path = entry.path.as_slice();
        let slash = path.iter().rposition(|&byte| byte == b'/').filter(|&index| index > 0);
        let (folder, name) = slash.map_or((&[][..], path), |index| (&path[..index], &path[index + 1..]));
        let plain = !matches!(name, b"" | b"." | b"..") && !name.contains(&0) && !name.contains(&b'/');
        let link_allowed = match &entry.node {
            Node::Tablespace { location } => {
                folder == b"pg_tblspc" && name.iter().all(u8::is_ascii_digit) && location.starts_with(b"/")
            }
            _ => true,
        };
        if !(plain && link_allowed && path > before && path.len() <= MAX_PATH_LEN && folders.contains(folder))
        {
            return Err(format!("the path {:?} is not allowed in a backup", entry.path()));
        }
        if !matches!(entry.node, Node::File { .. }) {
            folders.insert(path);
        }
        before = path;
    }
    Ok(())
}

impl Cluster {
    pub fn manifest_key(&self, id: &BackupId) -> String {
        self.key(format_args!("backups/{id}"))
    }

    /// Makes a backup exist. Its packs, maps and WAL must be durable already.
    pub fn publish(&self, manifest: &Manifest) -> Result<()> {
        check(&manifest.entries).map_err(|problem| refused!("{problem}"))?;
        let key = self.manifest_key(&manifest.info.id);
        let frames = self.shared().encode_all(&key, &to_binary(&manifest.entries));
        let created = self.shared().create(&key, &to_json(&manifest.info), &frames)?;
        created.map(drop).ok_or_else(|| refused!("backup {} exists already", manifest.info.id))
    }

    /// The ids of all backups, whether they can be read or not.
    pub fn backup_ids(&self) -> Result<Vec<BackupId>> {
        Ok(self.list("backups")?.iter().filter_map(|object| object.name.parse().ok()).collect())
    }

    /// When a manifest was last written, by the store's clock.
    pub fn last_manifest_time(&self) -> Result<Option<Timestamp>> {
        Ok(self.list("backups")?.iter().map(|object| object.modified).max())
    }

    /// The space that all backups take together.
    pub fn stored_backup_bytes(&self) -> Result<u64> {
        let size = |folder| Ok(self.list(folder)?.iter().map(|object| object.size).sum::<u64>());
        ["backups", "maps", "packs"].into_iter().map(size).sum()
    }

    pub fn backup_info(&self, id: &BackupId) -> Result<BackupInfo> {
        let key = self.manifest_key(id);
        self.shared().head(&key)?.ok_or(Error::missing(key))?.json()
    }

    pub fn manifest(&self, id: &BackupId) -> Result<Manifest> {
        let key = self.manifest_key(id);
        let object = self.shared().required(&key)?;
        let entries: Vec<Entry> = from_binary(&key, &self.shared().decode_all(&object, MAX_LEN)?)?;
        check(&entries).map_err(|reason| Error::damaged(&key, reason))?;
        Ok(Manifest { info: object.head.json()?, entries })
    }

    /// Notes the files that a running backup has read so far. They may point into packs that never get written.
    pub fn save_draft(&self, entries: &[Entry]) -> Result<()> {
        let key = self.key(DRAFT);
        self.shared().replace(&key, &[], &self.shared().encode_all(&key, &to_binary(&entries))).map(drop)
    }

    /// In no particular order, and empty if the last backup finished.
    pub fn draft(&self) -> Result<Vec<Entry>> {
        let key = self.key(DRAFT);
        let Some(object) = self.shared().object(&key)? else { return Ok(Vec::new()) };
        from_binary(&key, &self.shared().decode_all(&object, MAX_LEN)?)
    }

    /// Credentials that may not delete leave an empty one.
    pub fn delete_draft(&self) -> Result<()> {
        if self.shared().store.try_delete(&self.key(DRAFT))? { Ok(()) } else { self.save_draft(&[]) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_out_of_the_data_directory() {
        let folder = |path: &str| Entry { path: path.into(), node: Node::Directory };
        let link =
            |path: &str| Entry { path: path.into(), node: Node::Tablespace { location: "/srv".into() } };
        assert_eq!(
            check(&[folder("base"), folder("base/1"), folder("pg_tblspc"), link("pg_tblspc/7")]),
            Ok(())
        );
        for path in
            ["/etc", "..", "base/..", "base/../..", "base/", "base//1", "base/.", "c/unlisted", "base", "c\0"]
        {
            assert!(check(&[folder("base"), folder(path)]).is_err(), "{path}");
        }
        assert!(check(&[folder("base"), link("base/7")]).is_err());
    }
}
