//! A base backup and its WAL, made by hand.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use pgreel_datadir::page::{self, Page};
use pgreel_datadir::{BackupLabel, ControlFile, PAGE_SIZE, RelationPath, SEGMENT_PAGES};
use pgreel_redo::{Directory, Handover, Options, RedoError, Storage};
use pgreel_wal::typed::{database, storage, xlog};
use pgreel_wal::write::{Identity, NewBlock, NewRecord, Writer};
use pgreel_wal::{Fork, Lsn, Reader, RelFile, Rmgr, Timeline, Xid};
use tempfile::TempDir;
use zerocopy::IntoBytes;

/// PostgreSQL 18, with checksums and 1 MB segments.
const CONTROL: &[u8] = include_bytes!("../../../datadir/tests/data/pg_control-18");

/// Where pages keep the bytes that tests write.
pub const CONTENT: usize = 8000;

pub const TABLE: RelFile = rel(5, 16384);

pub const fn rel(database: u32, number: u32) -> RelFile {
    RelFile { tablespace: 1663, database, number }
}

pub fn control() -> ControlFile {
    ControlFile::parse(CONTROL).unwrap()
}

pub fn path(rel: RelFile, fork: Fork, segment: u32) -> String {
    RelationPath { rel, fork, segment }.format(control().layout())
}

pub fn page_with(content: [u8; 4]) -> Page {
    let mut page = [0; PAGE_SIZE];
    page::init(&mut page);
    page::header_mut(&mut page).upper.set(CONTENT as u16);
    page[CONTENT..][..4].copy_from_slice(&content);
    page
}

pub struct Backup(TempDir);

impl Backup {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    pub fn storage(&self) -> Directory<'_> {
        Directory::new(self.0.path(), |oid, _| Ok(self.path(&format!("elsewhere/{oid}")))).unwrap()
    }

    pub fn write(&self, relative: &str, offset: u64, bytes: &[u8]) {
        self.storage().create(relative).unwrap().write_at(bytes, offset).unwrap();
    }

    pub fn put(&self, rel: RelFile, fork: Fork, block: u32, mut page: Page) {
        page::set_checksum(&mut page, block);
        self.write(&path(rel, fork, block / SEGMENT_PAGES), offset(block), &page);
    }

    pub fn page(&self, rel: RelFile, block: u32) -> Page {
        let mut page = [0; PAGE_SIZE];
        let file = fs::File::open(self.path(&path(rel, Fork::Main, block / SEGMENT_PAGES))).unwrap();
        file.read_exact_at(&mut page, offset(block)).unwrap();
        page
    }

    /// The length in pages of each of the main fork's files.
    pub fn lengths(&self, rel: RelFile) -> Vec<u32> {
        let files = (0..).map_while(|segment| fs::metadata(self.path(&path(rel, Fork::Main, segment))).ok());
        files.map(|file| (file.len() / PAGE_SIZE as u64) as u32).collect()
    }

    pub fn replay(&self, wal: Wal) -> Result<Handover, RedoError> {
        let (bytes, plan) = wal.finish();
        replay(&self.storage(), &bytes, &plan)
    }
}

fn offset(block: u32) -> u64 {
    u64::from(block % SEGMENT_PAGES) * PAGE_SIZE as u64
}

/// Where a replay hands over.
#[derive(Clone)]
pub struct Plan {
    pub options: Options,
    pub redo: Lsn,
    pub checkpoint: Lsn,
}

/// The frames are short, so that many records lie across their edges.
pub fn replay(storage: &impl Storage, wal: &[u8], plan: &Plan) -> Result<Handover, RedoError> {
    const FRAME: usize = 4 * PAGE_SIZE;
    pgreel_redo::replay(storage, &plan.options, |mut replay| {
        let (sorter, first) = (replay.sorter(plan.redo), control().segment_size().start_of(1));
        let frames = (first.0..).step_by(FRAME).zip(wal.chunks(FRAME));
        replay.apply(
            &sorter,
            frames.map(|(address, pages)| Ok(sorter.pages(Lsn(address), &mut pages.to_vec()))),
        )?;
        let mut reader = Reader::new();
        let mut records = reader.feed(wal);
        loop {
            let record = records.next_record().unwrap().unwrap();
            if record.lsn() >= plan.checkpoint {
                return replay.hand_over(&record);
            }
        }
    })
}

pub struct Wal {
    writer: Writer<Vec<u8>>,
    start: Lsn,
    pub jobs: usize,
    pub memory: usize,
}

impl Wal {
    /// WAL whose backup has ended.
    pub fn new() -> Self {
        let mut wal = Self::during_backup();
        wal.end_backup();
        wal
    }

    pub fn during_backup() -> Self {
        let control = control();
        let identity = Identity {
            segment_size: control.segment_size(),
            ..Identity::new(control.major(), control.system_id())
        };
        let writer = Writer::new(Vec::new(), identity, 1);
        let mut wal = Self { start: writer.next_lsn(), writer, jobs: 2, memory: 64 << 20 };
        wal.checkpoint();
        wal
    }

    pub fn end_backup(&mut self) {
        self.record(Rmgr::XLOG, xlog::BACKUP_END, &self.start.0.to_le_bytes());
    }

    pub fn append(&mut self, record: NewRecord) -> Lsn {
        self.writer.append(&record).unwrap()
    }

    pub fn record(&mut self, rmgr: Rmgr, kind: u8, data: &[u8]) -> Lsn {
        self.append(NewRecord::new(rmgr, kind).main_data(data))
    }

    pub fn checkpoint(&mut self) -> Lsn {
        let mut checkpoint = *control().checkpoint();
        checkpoint.redo.set(self.writer.next_lsn().0);
        self.record(Rmgr::XLOG, xlog::CHECKPOINT_ONLINE, &checkpoint.to_bytes(control().major()))
    }

    pub fn image(&mut self, rel: RelFile, block: u32, content: [u8; 4]) {
        let page = page_with(content);
        let blocks = [NewBlock::new(0, rel, block).image(&page, page::HEADER_SIZE..CONTENT)];
        self.append(NewRecord::new(Rmgr::XLOG, xlog::IMAGE).blocks(&blocks));
    }

    /// Sets one of the four bytes of a page's content.
    pub fn edit(&mut self, rel: RelFile, block: u32, index: usize, value: u8) -> Lsn {
        let delta = [[(CONTENT + index) as u16, 1].as_bytes(), &[value]].concat();
        self.append(NewRecord::new(Rmgr::GENERIC, 0).blocks(&[NewBlock::new(0, rel, block).data(&delta)]))
    }

    pub fn truncate(&mut self, rel: RelFile, blocks: u32) {
        self.record(
            Rmgr::STORAGE,
            storage::TRUNCATE,
            [blocks, rel.tablespace, rel.database, rel.number, 7].as_bytes(),
        );
    }

    pub fn drop_relation(&mut self, rel: RelFile) {
        // A commit with flags: a time, "drops relations", and a list of one.
        let data = [0, 0, 4, 1, rel.tablespace, rel.database, rel.number];
        self.append(NewRecord::new(Rmgr::TRANSACTION, 0x80).xid(Xid(1000)).main_data(data.as_bytes()));
    }

    pub fn copy_database(&mut self, from: u32, to: u32) {
        self.record(Rmgr::DATABASE, database::CREATE_FILE_COPY, [to, 1663, from, 1663].as_bytes());
    }

    pub fn drop_database(&mut self, database: u32) {
        self.record(Rmgr::DATABASE, database::DROP, [database, 1, 1663].as_bytes());
    }

    /// Ends the current batch if memory is small, with a record that is larger than any small batch.
    pub fn overflow(&mut self) {
        let (page, filler) = (page_with([0; 4]), rel(9, 9));
        let blocks: Vec<_> =
            (0..33).map(|id| NewBlock::new(id, filler, id.into()).image(&page, 0..0)).collect();
        self.append(NewRecord::new(Rmgr::XLOG, xlog::IMAGE).blocks(&blocks));
    }

    /// Adds a checkpoint, and plans to hand over at it.
    pub fn finish(mut self) -> (Vec<u8>, Plan) {
        let redo = self.checkpoint();
        let Self { writer, start, jobs, memory } = self;
        let label = BackupLabel { start, checkpoint: start, timeline: Timeline(1), from_standby: false };
        let options =
            Options { control: control(), label, tablespaces: Vec::new(), filter: None, jobs, memory };
        (writer.finish_page().unwrap(), Plan { options, redo, checkpoint: redo })
    }
}
