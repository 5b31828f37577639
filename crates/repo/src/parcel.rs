//! Objects on their way from one repository to another that has the same key.
//!
//! They keep their names and their bytes. Every seal is checked on the way, which proves that the bytes are those that
//! the writer stored, and the writer decoded them before it did. So nothing is decoded here.

use bytes::Bytes;
use pgreel_base::{Error, Result, unless_lost};

use crate::Repository;
use crate::cluster::{FIRST, SystemId, registration_key};
use crate::object::{Object, PREFIX_LEN};

/// A whole object whose seals hold.
pub(crate) struct Parcel(pub Object);

impl Repository {
    pub(crate) fn parcel(&self, key: &str) -> Result<Parcel> {
        self.parcel_of(key, self.0.store.get(key, None)?.ok_or_else(|| Error::missing(key))?)
    }

    pub(crate) fn parcel_of(&self, key: &str, bytes: Bytes) -> Result<Parcel> {
        let object = Object::parse(&self.0.secrets, key, bytes)?;
        let (seal, mut scratch) = (self.0.secrets.seal(&object.bytes[..PREFIX_LEN], key), Vec::new());
        for frame in 0..object.head.frames.len() {
            let span = object.head.span(frame..frame + 1);
            let sealed = &object.bytes[span.start as usize..span.end as usize];
            if seal.open(frame as u32 + 1, sealed, &mut scratch).is_none() {
                return Err(Error::damaged(key, format!("frame {frame} was altered")));
            }
        }
        Ok(Parcel(object))
    }

    /// Stores it unless its name is taken. Returns the bytes that were added.
    pub(crate) fn accept(&self, Parcel(object): &Parcel) -> Result<u64> {
        let is_new = self.0.store.create(&object.head.key, object.bytes.clone())?;
        Ok(if is_new { object.bytes.len() as u64 } else { 0 })
    }

    /// Stores it over whatever has its name.
    pub(crate) fn accept_instead(&self, Parcel(object): &Parcel) -> Result<u64> {
        self.0.store.replace(&object.head.key, object.bytes.clone()).map(|()| object.bytes.len() as u64)
    }

    /// Registers a cluster as the other repository has, unless it is registered here.
    pub fn take_registration(&self, from: &Repository, id: SystemId) -> Result<()> {
        if self.cluster(id)?.is_none() {
            match unless_lost(from.parcel(FIRST))? {
                Some(first) => _ = self.accept(&first)?,
                None => _ = self.claim(id)?,
            }
            self.accept(&from.parcel(&registration_key(id))?)?;
        }
        Ok(())
    }

    /// Puts the other repository's object in the place of one that is lost here, and says whether it did. Only what
    /// means the same in both is taken. Packs and archived files have their own ways.
    pub fn mend_object(&self, from: &Repository, key: &str) -> Result<bool> {
        let is_alike = key == FIRST
            || key.contains(".part-")
            || matches!(key.split('/').nth(2), Some("cluster" | "profile" | "backups" | "maps" | "pins"));
        if !is_alike || unless_lost(self.parcel(key))?.is_some() {
            return Ok(false);
        }
        let Some(parcel) = unless_lost(from.parcel(key))? else { return Ok(false) };
        self.accept_instead(&parcel).map(|_| true)
    }
}
