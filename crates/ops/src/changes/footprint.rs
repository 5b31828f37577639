//! Where a transaction wrote: its heap pages, and which version of a row it made from which.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use pgreel_base::{Error, ErrorKind, Progress};
use pgreel_history::{Scanned, scan};
use pgreel_wal::typed::heap;
use pgreel_wal::{Fork, Record, RelFile, Rmgr};
use rangemap::RangeSet;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::commit::Commit;
use super::spool::Spool;

/// Of `Heap2`.
const MULTI_INSERT: u8 = 0x50;
/// The deletion is the first half of an update that moves a row to another partition.
const MOVES_PARTITION: u8 = 0x10;

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Delete {
    xmax: U32,
    item: U16,
    lock_bits: u8,
    flags: u8,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Update {
    old: Delete,
    new_xmax: U32,
    new_item: U16,
}

/// Where one version of a row lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Version {
    file: [u32; 3],
    pub block: u32,
    pub item: u32,
}

impl Version {
    pub fn new(file: RelFile, block: u32, item: u16) -> Version {
        Version { file: [file.tablespace, file.database, file.number], block, item: item.into() }
    }

    pub fn file(&self) -> RelFile {
        let [tablespace, database, number] = self.file;
        RelFile { tablespace, database, number }
    }
}

/// A record that may carry a row on to a new version.
pub(super) enum Step {
    Updated { old: Version, new: Version },
    LeftPartition(Version),
    Inserted(Version),
}

impl Step {
    fn of(record: &Record) -> Option<Step> {
        let (data, block) = (record.main_data(), record.block(0)?);
        let at = |item: U16| Version::new(block.rel, block.number, item.get());
        match (record.rmgr(), record.kind() & heap::KIND_MASK) {
            (Rmgr::HEAP, heap::INSERT) => Some(Step::Inserted(at(*U16::ref_from_prefix(data).ok()?.0))),
            (Rmgr::HEAP, heap::DELETE) => {
                let (delete, _) = Delete::ref_from_prefix(data).ok()?;
                (delete.flags & MOVES_PARTITION != 0).then(|| Step::LeftPartition(at(delete.item)))
            }
            (Rmgr::HEAP, heap::UPDATE | heap::HOT_UPDATE) => {
                let (update, _) = Update::ref_from_prefix(data).ok()?;
                let old_block = record.block(1).filter(|old| old.fork == Fork::Main);
                let old_number = old_block.map_or(block.number, |old| old.number);
                let old = Version::new(block.rel, old_number, update.old.item.get());
                Some(Step::Updated { old, new: at(update.new_item) })
            }
            _ => None,
        }
    }

    /// The old version and the new, with the default for one that is absent.
    fn versions(&self) -> [Version; 2] {
        match *self {
            Step::Updated { old, new } => [old, new],
            Step::LeftPartition(old) => [old, Version::default()],
            Step::Inserted(new) => [Version::default(), new],
        }
    }

    fn from_versions([old, new]: [Version; 2]) -> Step {
        match (old == Version::default(), new == Version::default()) {
            (true, _) => Step::Inserted(new),
            (_, true) => Step::LeftPartition(old),
            _ => Step::Updated { old, new },
        }
    }
}

pub(super) struct Footprint {
    /// The pages on which it made or ended a version, those of catalogs and TOAST tables too.
    pub blocks: BTreeMap<RelFile, RangeSet<u32>>,
    steps: Spool,
}

/// What a thread makes of one segment.
#[derive(Default)]
struct Gathered {
    blocks: Vec<(RelFile, u32)>,
    steps: Vec<Step>,
}

impl Footprint {
    pub fn read(commit: &Commit, scratch: &Path, progress: &dyn Progress) -> Result<Footprint> {
        let (wal, size) = (&commit.before.wal, commit.before.wal.cluster.segment_size().bytes());
        let numbers: Vec<u64> = wal.numbers(commit.start..commit.lsn).collect();
        progress.begin("reading WAL", numbers.len() as u64 * size);
        let gather = |gathered: &mut Gathered, record: &Record| {
            if writes_rows(record) && commit.xids.binary_search(&record.xid()).is_ok() {
                let heap_blocks = record.blocks().filter(|block| block.fork == Fork::Main);
                gathered.blocks.extend(heap_blocks.map(|block| (block.rel, block.number)));
                gathered.steps.extend(Step::of(record));
            }
        };
        let mut footprint = Footprint { blocks: BTreeMap::new(), steps: Spool::new(scratch)? };
        let (mut has_moved, mut last_number) = (false, None);
        scan(wal, &numbers, gather, |number, scanned| {
            let gathered = match scanned {
                Scanned::Records(gathered) => gathered,
                Scanned::Break(damage) if damage.lsn > commit.lsn => return Ok(false),
                Scanned::Break(damage) => {
                    let message = format!("the archived WAL has {} at {}", damage.problem, damage.lsn);
                    return Err(Error::new(ErrorKind::Damaged, message)
                        .with_hint("`pgreel verify` says what this affects."));
                }
            };
            for (file, block) in gathered.blocks {
                footprint.blocks.entry(file).or_default().insert(block..block.saturating_add(1));
            }
            for step in gathered.steps {
                has_moved |= matches!(step, Step::LeftPartition(_));
                if has_moved || !matches!(step, Step::Inserted(_)) {
                    footprint
                        .steps
                        .push(&[step.versions().as_bytes()])
                        .map_err(|error| crate::describe(&error))?;
                }
            }
            if last_number.replace(number) != Some(number) {
                progress.advance(size);
            }
            Ok(true)
        })?;
        footprint.steps.flush()?;
        Ok(footprint)
    }

    /// In the order of the WAL. Inserts are left out where none can be the second half of a move.
    pub fn steps(&self) -> impl Iterator<Item = Result<Step>> {
        self.steps.read(0..self.steps.end).map(|record| {
            let versions = FromBytes::read_from_bytes(&record?).ok().context("a scratch file has changed")?;
            Ok(Step::from_versions(versions))
        })
    }

    /// A transaction can write to one database, and to the catalogs that all share.
    pub fn database(&self) -> Option<u32> {
        self.blocks.keys().map(|file| file.database).find(|&database| database != 0)
    }
}

fn writes_rows(record: &Record) -> bool {
    matches!(
        (record.rmgr(), record.kind() & heap::KIND_MASK),
        (Rmgr::HEAP, heap::INSERT | heap::DELETE | heap::UPDATE | heap::HOT_UPDATE)
            | (Rmgr::HEAP2, MULTI_INSERT)
    )
}
