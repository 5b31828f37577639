//! Reading and writing notes of any kind.
//!
//! Credentials that cannot delete overwrite a note with a void instead: an object with nothing in it, which counts as absent.

use pgreel_base::Result;
use pgreel_store::Listed;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Cluster;
use crate::object::{FIRST_FORMAT, VOID_LEN, assemble_as, to_json};

/// A kind of note, stored as JSON so that later releases can add fields.
pub trait Note: Serialize + DeserializeOwned {
    /// Its folder in the cluster's.
    const FOLDER: &str;
    /// Releases that know only earlier formats refuse to read it.
    const FORMAT: u16 = FIRST_FORMAT;
}

impl Cluster {
    pub fn put_note<N: Note>(&self, name: &str, note: &N) -> Result<()> {
        let (shared, key) = (self.shared(), self.key(format_args!("{}/{name}", N::FOLDER)));
        shared.store.replace(&key, assemble_as(N::FORMAT, &shared.secrets, &key, &to_json(note), &[]))
    }

    pub fn note<N: Note>(&self, name: &str) -> Result<Option<N>> {
        let found = self.shared().object(&self.key(format_args!("{}/{name}", N::FOLDER)))?;
        found.filter(|object| !object.head.meta.is_empty()).map(|object| object.head.json()).transpose()
    }

    /// The notes of this kind, unread.
    pub fn list_notes<N: Note>(&self) -> Result<Vec<Listed>> {
        Ok(self.list(N::FOLDER)?.into_iter().filter(|note| note.size != VOID_LEN).collect())
    }

    /// Every note of this kind with its name, by name.
    pub fn notes<N: Note>(&self) -> Result<Vec<(String, N)>> {
        let read = |Listed { name, .. }| Ok(self.note(&name)?.map(|note| (name, note)));
        self.list_notes::<N>()?.into_iter().map(read).filter_map(Result::transpose).collect()
    }

    pub fn delete_note<N: Note>(&self, name: &str) -> Result<()> {
        let (shared, key) = (self.shared(), self.key(format_args!("{}/{name}", N::FOLDER)));
        // A store refuses to delete before it looks whether there is anything.
        if !shared.store.try_delete(&key)? && shared.store.secure(&key)? {
            shared.replace(&key, &[], &[])?;
        }
        Ok(())
    }

    /// Only for a kind whose names are never used again, since another host could otherwise be writing one anew.
    pub fn remove_voids<N: Note>(&self) -> Result<()> {
        let voids = self.list(N::FOLDER)?.into_iter().filter(|note| note.size == VOID_LEN);
        let remove = |void: Listed| self.delete(format_args!("{}/{}", N::FOLDER, void.name));
        pgreel_base::parallel::map(voids, self.repository().lookups(), remove).map(drop)
    }
}
