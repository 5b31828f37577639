//! Backups of a few small files, stored as the real job stores them.

use std::ops::Range;

use anyhow::Result;
use jiff::Timestamp;
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{
    BackupId, BackupInfo, BackupKind, Entry, Manifest, Node, PackId, PackWriter, Page,
};
use pgreel_repo::notes::DamagedPack;
use pgreel_snapshot::Snapshot;
use pgreel_wal::{Lsn, Timeline, crc32c};

use crate::server::{SYSTEM_ID, segment_size};

/// What truly holds of a backup that was published.
#[derive(Clone)]
pub struct Backup {
    pub info: BackupInfo,
    /// The one page of each of its tables.
    tables: Vec<Page>,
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
    /// The first table never changes. The others do now and then, and every three have a pack of their own.
    pub tables: usize,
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
        let add = |packs: &mut PackWriter, content: &[u8]| {
            anyhow::Ok((
                content.len(),
                Page { hash: cluster.hash_page(content), address: packs.add(content, false)? },
            ))
        };
        let label = add(&mut packs, label.format(segment_size()).as_bytes())?;
        let (control, version) = (add(&mut packs, &control_file())?, add(&mut packs, b"18\n")?);
        let mut tables = Vec::new();
        for table in 0..self.tables {
            if table % 3 == 1 {
                std::mem::replace(&mut packs, cluster.pack_writer()).finish()?;
            }
            let has_changed = table > 0 && (self.number + table).is_multiple_of(2 + table % 4);
            tables.push(match self.parent.map(|parent| parent.tables[table]) {
                Some(page) if !has_changed && is_sound(cluster, page)? => page,
                _ => add(&mut packs, &(self.number * self.tables + table).to_le_bytes())?.1,
            });
        }
        packs.finish()?;
        let file = |path: &str, (size, page): (usize, Page)| {
            let node = Node::File { size: size as u64, map: cluster.store_map(&[page], None)?.0 };
            anyhow::Ok(Entry { path: path.into(), node })
        };
        let mut entries = vec![
            file("PG_VERSION", version)?,
            file(BackupLabel::PATH, label)?,
            Entry { path: "global".into(), node: Node::Directory },
            file(ControlFile::PATH, control)?,
        ];
        for (number, page) in tables.iter().enumerate() {
            entries.push(file(&format!("table{number:02}"), (size_of::<usize>(), *page))?);
        }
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
            files: 3 + self.tables as u64,
            bytes: 0,
            stored_bytes: 0,
            corrupt_pages: self.corrupt_pages,
            corrupt_blocks: Vec::new(),
            server_version: None,
        };
        cluster.publish(&Manifest { info: info.clone(), entries })?;
        Ok(Backup { info, tables })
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
    pub fn packs(&self) -> impl Iterator<Item = PackId> {
        self.tables.iter().map(|page| page.address.pack)
    }
}

/// Reads every table, and checks it against its hash.
pub fn read_tables(snapshot: &Snapshot) -> pgreel_base::Result<()> {
    for entry in snapshot.manifest.entries.iter().filter(|entry| entry.path.starts_with(b"table")) {
        if let Node::File { size, map } = &entry.node {
            snapshot.pages.file(map, *size)?;
        }
    }
    Ok(())
}
