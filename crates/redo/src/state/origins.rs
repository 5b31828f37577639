//! How far each replication origin has been applied.

use pgreel_wal::{Lsn, Record, crc32c};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::error::{At, RedoError, wrong_length};
use crate::storage::{Storage, read_file, write_file};

pub(super) const SET: u8 = 0x00;
pub(super) const DROP: u8 = 0x10;

const PATH: &str = "pg_logical/replorigin_checkpoint";
const MAGIC: [u8; 4] = 0x1257_DADE_u32.to_le_bytes();

/// Marks changes that must not be replicated. Its progress is not tracked.
const UNTRACKED: u16 = u16::MAX;

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Progress {
    origin: U16,
    padding: [u8; 6],
    remote: U64,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Set {
    remote: U64,
    origin: U16,
    force: u8,
    padding: [u8; 5],
}

pub(super) struct Origins {
    /// A freed slot is the next to be used, which keeps the file in the order that PostgreSQL would give it.
    slots: Vec<Option<Progress>>,
    changed: bool,
}

impl Origins {
    pub fn load(storage: &dyn Storage) -> Result<Self, RedoError> {
        let slots = match read_file(storage, PATH).at(PATH)? {
            Some(bytes) => parse(&bytes).ok_or_else(|| RedoError::DamagedFile {
                path: PATH.to_owned(),
                problem: "fails its checks",
            })?,
            None => Vec::new(),
        };
        Ok(Self { slots, changed: false })
    }

    pub fn redo(&mut self, record: &Record) -> Result<(), RedoError> {
        if record.kind() == SET {
            let set = Set::ref_from_bytes(record.main_data()).map_err(|_| wrong_length(record))?;
            self.advance(set.origin.get(), Lsn(set.remote.get()), set.force != 0);
        } else {
            let origin = U16::read_from_bytes(record.main_data()).map_err(|_| wrong_length(record))?;
            self.slots.iter_mut().for_each(|slot| _ = slot.take_if(|progress| progress.origin == origin));
            self.changed = true;
        }
        Ok(())
    }

    pub fn advance(&mut self, origin: u16, Lsn(remote): Lsn, force: bool) {
        if origin == UNTRACKED {
            return;
        }
        self.changed = true;
        if let Some(progress) = self.slots.iter_mut().flatten().find(|progress| progress.origin == origin) {
            if force || progress.remote < remote {
                progress.remote.set(remote);
            }
            return;
        }
        let progress = Some(Progress { origin: origin.into(), padding: [0; 6], remote: remote.into() });
        match self.slots.iter_mut().find(|slot| slot.is_none()) {
            Some(slot) => *slot = progress,
            None => self.slots.push(progress),
        }
    }

    pub fn store(&self, storage: &dyn Storage) -> Result<(), RedoError> {
        if !self.changed {
            return Ok(());
        }
        let mut bytes = MAGIC.to_vec();
        bytes.extend(self.slots.iter().flatten().flat_map(Progress::as_bytes));
        bytes.extend(crc32c(&bytes).to_le_bytes());
        write_file(storage, PATH, &bytes).at(PATH)
    }
}

fn parse(bytes: &[u8]) -> Option<Vec<Option<Progress>>> {
    let (covered, crc) = bytes.split_last_chunk()?;
    let entries = <[Progress]>::ref_from_bytes(covered.strip_prefix(&MAGIC)?).ok()?;
    (crc32c(covered) == u32::from_le_bytes(*crc)).then(|| entries.iter().copied().map(Some).collect())
}
