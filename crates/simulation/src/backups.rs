//! Backups of a few small files, stored as the real job stores them.

use std::ops::Range;

use anyhow::Result;
use jiff::Timestamp;
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{BackupId, BackupInfo, BackupKind, Entry, Manifest, Node, Page};
use pgreel_repo::notes::DamagedPack;
use pgreel_wal::{Lsn, Timeline, crc32c};

use crate::server::{SYSTEM_ID, segment_size};

/// What truly holds of a backup that was published.
#[derive(Clone)]
pub struct Backup {
    pub info: BackupInfo,
    /// The page of its one table.
    table: Page,
}

pub struct NewBackup<'a> {
    pub number: usize,
    pub kind: BackupKind,
    pub parent: Option<&'a Backup>,
    pub timeline: Timeline,
    pub wal: Range<Lsn>,
    /// By the clock of whoever takes it.
    pub time: Timestamp,
    pub corrupt_pages: u64,
}

impl NewBackup<'_> {
    pub fn publish(&self, cluster: &Cluster) -> Result<Backup> {
        let label = BackupLabel {
            start: self.wal.start,
            checkpoint: self.wal.start,
            timeline: self.timeline,
            from_standby: false,
        };
        let mut packs = cluster.pack_writer();
        let mut add = |content: &[u8]| {
            anyhow::Ok((
                content.len(),
                Page { hash: cluster.hash_page(content), address: packs.add(content, false)? },
            ))
        };
        let (label, control) = (add(label.format(segment_size()).as_bytes())?, add(&control_file())?);
        let version = add(b"18\n")?;
        let table = match self.parent.map(|parent| parent.table) {
            Some(page) if is_sound(cluster, page)? => page,
            _ => add(&self.number.to_le_bytes())?.1,
        };
        packs.finish()?;
        let file = |path: &str, (size, page): (usize, Page)| {
            let node = Node::File { size: size as u64, map: cluster.store_map(&[page], None)?.0 };
            anyhow::Ok(Entry { path: path.into(), node })
        };
        let entries = vec![
            file("PG_VERSION", version)?,
            file(BackupLabel::PATH, label)?,
            Entry { path: "global".into(), node: Node::Directory },
            file(ControlFile::PATH, control)?,
            file("table", (size_of::<usize>(), table))?,
        ];
        let id: BackupId = format!("{}-{:04x}", self.time.strftime("%Y%m%dT%H%M%SZ"), self.number)
            .try_into()
            .map_err(anyhow::Error::msg)?;
        let parent = self.parent.map(|parent| &parent.info);
        let anchor = |parent: &BackupInfo| parent.anchor.clone().unwrap_or(parent.id.clone());
        let info = BackupInfo {
            id,
            kind: self.kind,
            parent: parent.map(|parent| parent.id.clone()),
            anchor: parent.filter(|_| self.kind == BackupKind::Synthetic).map(anchor),
            timeline: self.timeline,
            start_lsn: self.wal.start,
            end_lsn: self.wal.end,
            end_timeline: self.timeline,
            time: self.time,
            duration_seconds: 0,
            from_standby: false,
            files: 4,
            bytes: 0,
            stored_bytes: 0,
            corrupt_pages: self.corrupt_pages,
            corrupt_blocks: Vec::new(),
            server_version: None,
        };
        cluster.publish(&Manifest { info: info.clone(), entries })?;
        Ok(Backup { info, table })
    }
}

/// Whether a new backup may share this page.
fn is_sound(cluster: &Cluster, page: Page) -> Result<bool> {
    let pack = page.address.pack;
    Ok(cluster.packs()?.get(pack).is_some() && cluster.note::<DamagedPack>(&pack.to_string())?.is_none())
}

/// That of a real server of PostgreSQL 18, made to fit the simulated cluster.
fn control_file() -> Vec<u8> {
    const SEGMENT_SIZE: usize = 228;
    const CRC: usize = 292;
    let mut bytes = include_bytes!("../../datadir/tests/data/pg_control-18")[..CRC].to_vec();
    bytes[..8].copy_from_slice(&SYSTEM_ID.to_le_bytes());
    bytes[SEGMENT_SIZE..][..4].copy_from_slice(&(segment_size().bytes() as u32).to_le_bytes());
    bytes.extend(crc32c(&bytes).to_le_bytes());
    bytes
}

impl Backup {
    pub fn pack(&self) -> pgreel_repo::backup::PackId {
        self.table.address.pack
    }
}
