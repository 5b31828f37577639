//! Reading and writing notes of any kind.

use pgreel_base::Result;
use pgreel_store::Listed;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Cluster;
use crate::object::to_json;

/// A kind of note, stored as JSON so that later releases can add fields.
pub trait Note: Serialize + DeserializeOwned {
    /// Its folder in the cluster's.
    const FOLDER: &str;
}

impl Cluster {
    pub fn put_note<N: Note>(&self, name: &str, note: &N) -> Result<()> {
        self.shared().replace(&self.key(format_args!("{}/{name}", N::FOLDER)), &to_json(note), &[]).map(drop)
    }

    pub fn note<N: Note>(&self, name: &str) -> Result<Option<N>> {
        let found = self.shared().object(&self.key(format_args!("{}/{name}", N::FOLDER)))?;
        found.map(|object| object.head.json()).transpose()
    }

    /// The notes of this kind, unread.
    pub fn list_notes<N: Note>(&self) -> Result<Vec<Listed>> {
        self.list(N::FOLDER)
    }

    /// Every note of this kind with its name, by name.
    pub fn notes<N: Note>(&self) -> Result<Vec<(String, N)>> {
        let read = |Listed { name, .. }| Ok(self.note(&name)?.map(|note| (name, note)));
        self.list_notes::<N>()?.into_iter().map(read).filter_map(Result::transpose).collect()
    }

    pub fn delete_note<N: Note>(&self, name: &str) -> Result<()> {
        self.delete(format_args!("{}/{name}", N::FOLDER))
    }
}
