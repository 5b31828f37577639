//! `pg_twophase`: a file for each transaction that is prepared and not yet resolved.
//!
//! PostgreSQL will not see the PREPARE records before the handover, so without its file such a transaction would
//! silently vanish.

use pgreel_wal::{Lsn, Major, Record, Xid, crc32c};
use rustc_hash::FxHashMap;
use zerocopy::little_endian::{I64, U16, U32, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use super::counters::Counters;
use crate::error::{At, RedoError, wrong_length};
use crate::storage::{Storage, write_file};

const DIRECTORY: &str = "pg_twophase";
const MAGIC: u32 = 0x57F9_4534;

/// The start of a PREPARE record's main data, and of the file.
#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    magic: U32,
    /// Of the file, which ends in a CRC that the record lacks.
    length: U32,
    xid: U32,
    database: U32,
    time: I64,
    owner: U32,
    subtransactions: U32,
    other_counts: [U32; 5],
    invalidates_caches: [u8; 2],
    name_len: U16,
    origin_lsn: U64,
    origin_time: I64,
}

/// The database of the transaction that a file in `pg_twophase` is about.
pub fn database_of_prepared(file: &[u8]) -> Option<u32> {
    Header::ref_from_prefix(file).ok().map(|(header, _)| header.database.get())
}

pub(super) struct Prepared<'a> {
    storage: &'a dyn Storage,
    /// The backup's files, by transaction.
    files: FxHashMap<Xid, String>,
    /// At most `max_prepared_transactions` records.
    pending: FxHashMap<Xid, Vec<u8>>,
}

impl<'a> Prepared<'a> {
    pub fn load(storage: &'a dyn Storage) -> Result<Self, RedoError> {
        let names = storage.list(DIRECTORY).at(DIRECTORY)?.into_iter();
        let files = names
            .filter(|name| matches!(name.len(), 8 | 16))
            .filter_map(|name| {
                Some((Xid(u64::from_str_radix(&name, 16).ok()? as u32), format!("{DIRECTORY}/{name}")))
            })
            .collect();
        Ok(Self { storage, files, pending: FxHashMap::default() })
    }

    /// Returns the transaction's position on the node that it was replicated from.
    pub fn add(&mut self, record: &Record, counters: &mut Counters) -> Result<Lsn, RedoError> {
        let data = record.main_data();
        let (header, rest) = Header::ref_from_prefix(data).map_err(|_| wrong_length(record))?;
        if header.magic != MAGIC || header.length.get() as usize != data.len() + 4 {
            return Err(RedoError::unsupported(record, "its header is of an unknown form"));
        }
        // A subtransaction that changed only unlogged tables is named nowhere else.
        let list = rest.get(usize::from(header.name_len.get()).next_multiple_of(8)..).unwrap_or_default();
        let (subtransactions, _) =
            <[U32]>::ref_from_prefix_with_elems(list, header.subtransactions.get() as usize)
                .map_err(|_| wrong_length(record))?;
        subtransactions.iter().for_each(|xid| counters.saw_xid(Xid(xid.get())));
        // The backup may have caught this transaction's file, and even caught it half written.
        let xid = Xid(header.xid.get());
        self.resolve(xid)?;
        self.pending.insert(xid, data.to_vec());
        Ok(Lsn(header.origin_lsn.get()))
    }

    pub fn resolve(&mut self, xid: Xid) -> Result<(), RedoError> {
        self.pending.remove(&xid);
        if let Some(path) = self.files.remove(&xid) {
            self.storage.remove(&path).at(&path)?;
        }
        Ok(())
    }

    /// `next_xid` has its epoch, and is later than every prepared transaction.
    pub fn store(self, major: Major, next_xid: u64) -> Result<(), RedoError> {
        for (Xid(xid), mut bytes) in self.pending {
            let path = if major.prepared_names_have_epoch() {
                let age = (next_xid as u32).wrapping_sub(xid);
                format!("{DIRECTORY}/{:016X}", next_xid.wrapping_sub(age.into()))
            } else {
                format!("{DIRECTORY}/{xid:08X}")
            };
            bytes.extend(crc32c(&bytes).to_le_bytes());
            write_file(self.storage, &path, &bytes).at(&path)?;
        }
        Ok(())
    }
}
