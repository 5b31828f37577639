//! Which files the catalogs are in.

use std::collections::HashSet;

use pgreel_wal::{Block, Record, Rmgr};
use zerocopy::FromBytes;
use zerocopy::little_endian::U32;

use super::{Catalog, FIRST_USER_OID};

/// The numbers that a catalog's file has at any time in any database. They tell threads that read ahead of a
/// [`Follower`](super::Follower) which records to keep for it.
#[derive(Clone, Debug, Default)]
pub struct CatalogFiles {
    /// Those of rewritten catalogs. The others are named after their OID.
    rewritten: HashSet<u32>,
}

impl CatalogFiles {
    /// Whether a follower needs this record. It needs the ends of transactions too.
    #[inline]
    pub fn concern(&self, record: &Record, first_block: Option<&Block>) -> bool {
        match record.rmgr() {
            Rmgr::RELMAP | Rmgr::DATABASE => true,
            Rmgr::HEAP | Rmgr::HEAP2 | Rmgr::XLOG => {
                first_block.is_some_and(|block| self.has(block.rel.number))
            }
            _ => false,
        }
    }

    #[inline]
    fn has(&self, number: u32) -> bool {
        if number < FIRST_USER_OID {
            Catalog::from_oid(number).is_some()
        } else {
            self.rewritten.contains(&number)
        }
    }

    pub(super) fn insert(&mut self, number: u32) {
        if number >= FIRST_USER_OID {
            self.rewritten.insert(number);
        }
    }

    /// Takes in the others, and says whether any was new.
    pub fn add(&mut self, others: &CatalogFiles) -> bool {
        let known = self.rewritten.len();
        self.rewritten.extend(&others.rewritten);
        self.rewritten.len() > known
    }
}

/// The database of a record that writes a relation map, and the map.
pub(super) fn relation_map<'a>(record: &Record<'a>) -> Option<(u32, &'a [u8])> {
    if record.rmgr() != Rmgr::RELMAP {
        return None;
    }
    let ([database, _tablespace, _len], map) = <[U32; 3]>::ref_from_prefix(record.main_data()).ok()?;
    Some((database.get(), map))
}

/// Where a relation map puts the catalogs that are followed.
pub(super) fn mapped(map: &[u8]) -> Vec<(Catalog, u32)> {
    pairs(map).filter_map(|(oid, file)| Some((Catalog::from_oid(oid)?, file))).collect()
}

/// A relation map is a magic number and a count, then pairs of an OID and a file number.
pub(super) fn pairs(map: &[u8]) -> impl Iterator<Item = (u32, u32)> {
    let pairs = <[U32; 2]>::ref_from_prefix(map).ok().and_then(|([_, count], rest)| {
        <[[U32; 2]]>::ref_from_prefix_with_elems(rest, count.get() as usize).ok()
    });
    pairs.into_iter().flat_map(|(pairs, _)| pairs).map(|[oid, file]| (oid.get(), file.get()))
}
