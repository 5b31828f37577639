//! Taking archived files from another repository.

use pgreel_base::{Error, Result, unless_lost};
use pgreel_wal::{FileName, Segment};

use super::{ArchivedFile, Meta, Summary, index, summary};
use crate::Cluster;
use crate::frame::Content;
use crate::object::{Head, from_binary};
use crate::parcel::Parcel;

/// An archived file whose first frame has been downloaded and checked.
pub struct FileParcel<'a> {
    from: &'a Cluster,
    name: FileName,
    parcel: Parcel,
    meta: Meta,
}

impl Cluster {
    /// `None` if the store says that it is not there.
    pub fn segment_parcel(&self, segment: Segment) -> Result<Option<FileParcel<'_>>> {
        let name = self.name_of(segment);
        self.parcel_at(name, &self.file_key(name))
    }

    pub fn file_parcel(&self, file: &ArchivedFile) -> Result<Option<FileParcel<'_>>> {
        self.parcel_at(file.name, file.key())
    }

    fn parcel_at(&self, name: FileName, key: &str) -> Result<Option<FileParcel<'_>>> {
        let parcel = match self.repository().parcel(key) {
            Err(error) if error.kind() == pgreel_base::ErrorKind::Missing => return Ok(None),
            parcel => parcel?,
        };
        Ok(Some(FileParcel { from: self, name, meta: from_binary(key, &parcel.0.head.meta)?, parcel }))
    }

    /// Whether both have a segment or history file of this name, with sound heads and different content.
    pub fn differs_from(&self, other: &Cluster, name: FileName) -> Result<bool> {
        let key = self.file_key(name);
        let read = |cluster: &Cluster| cluster.shared().head(&key)?.as_ref().map(contents).transpose();
        let (ours, theirs) = (unless_lost(read(self))?.flatten(), unless_lost(read(other))?.flatten());
        Ok(ours.zip(theirs).is_some_and(|(ours, theirs)| ours != theirs))
    }
}

fn contents(head: &Head) -> Result<Vec<Content>> {
    let meta: Meta = from_binary(&head.key, &head.meta)?;
    Ok(head.frames.iter().map(|frame| frame.content).chain(meta.parts).collect())
}

impl FileParcel<'_> {
    /// That of a whole segment, unless a later release made it.
    pub fn summary(&self) -> Result<Option<Summary>> {
        let is_known = self.meta.summary_version == summary::VERSION;
        is_known.then(|| from_binary(&self.parcel.0.head.key, &self.meta.summary)).transpose()
    }

    /// Stores the file unless its name is taken. Returns the bytes that were added.
    pub fn deliver(&self, to: &Cluster) -> Result<u64> {
        let parts = self.deliver_parts(to)?;
        let (file, index) =
            to.repository().both(|| to.repository().accept(&self.parcel), || self.deliver_index(to));
        Ok(parts + file? + index.inspect_err(index::warn_of).unwrap_or(0))
    }

    /// One that is absent or damaged is left to the copy's `verify`.
    fn deliver_index(&self, to: &Cluster) -> Result<u64> {
        let FileName::Segment(name) = self.name else { return Ok(0) };
        if !index::is_worthwhile(&contents(&self.parcel.0.head)?) {
            return Ok(0);
        }
        let parcel =
            unless_lost(self.from.repository().parcel(&self.from.index_key(self.from.segment(name)?)))?;
        parcel.map_or(Ok(0), |parcel| to.repository().accept(&parcel))
    }

    /// Takes the place of the file that is there, which is kept under `superseded/`.
    pub fn supersede(&self, to: &Cluster) -> Result<u64> {
        let parts = self.deliver_parts(to)?;
        to.set_aside(self.name, &self.parcel.0.head.key)?;
        Ok(parts + to.repository().accept_instead(&self.parcel)?)
    }

    fn deliver_parts(&self, to: &Cluster) -> Result<u64> {
        let deliver = |part: &Content| {
            let key = self.from.part_key(self.name, part);
            let parcel = self.from.repository().parcel(&key)?;
            if parcel.0.head.frames.first().map(|frame| &frame.content) != Some(part) {
                return Err(Error::damaged(key, "it is not the part that its file names"));
            }
            to.repository().accept_instead(&parcel)
        };
        self.meta.parts.iter().filter(|part| part.used != 0).map(deliver).sum()
    }
}
