//! Putting a file into the archive.

use std::io::Read;

use bytes::Bytes;
use pgreel_base::{Error, ErrorKind, Result, refused};
use pgreel_codec::Codec;
use pgreel_wal::{FileName, Timeline};

use super::index::{self, PreparedIndex};
use super::{Meta, Summarizer, Summary, summary};
use crate::Cluster;
use crate::budget::Share;
use crate::frame::{self, Content};
use crate::object::{assemble, to_binary};
use crate::repository::Job;

/// A file that is compressed and summarised, but not yet visible in the archive.
pub struct PreparedFile {
    cluster: Cluster,
    name: FileName,
    key: String,
    object: Bytes,
    /// Of every frame.
    contents: Vec<Content>,
    _room: Share,
    part_bytes: u64,
    index: Option<PreparedIndex>,
    /// Present for a whole segment.
    pub summary: Option<Summary>,
}

/// What became of a file that was offered to the archive.
#[derive(Debug)]
pub enum Stored {
    /// It is durable now, in this many bytes.
    Created(u64),
    /// The same bytes were there already, and read back correctly.
    Identical,
    /// A sound copy with other bytes is there, and stays.
    Different,
    /// A copy is there that cannot be read back.
    Unreadable(Error),
}

impl Cluster {
    /// Archives a history file that a server has, unless one of that name is there.
    pub fn store_history(&self, timeline: Timeline, content: &[u8]) -> Result<()> {
        let name = FileName::History(timeline);
        match self.prepare(name, content.len() as u64, &mut &*content)?.commit()? {
            Stored::Created(_) | Stored::Identical => Ok(()),
            Stored::Unreadable(error) => Err(error),
            Stored::Different => Err(refused!("the server's {name} differs from the archived one").with_hint(format!(
                "two servers have each begun a timeline {timeline}. Was a restored copy started with archiving on?"
            ))),
        }
    }

    /// Keeps a file's object byte for byte under `superseded/`, if it is there.
    pub(super) fn set_aside(&self, name: FileName, key: &str) -> Result<()> {
        if let Some(old) = self.shared().store.get(key, None)? {
            let hash = hex::encode(&blake3::hash(&old).as_bytes()[..8]);
            self.shared().store.create(&self.key(format_args!("superseded/{name}-{hash}")), old)?;
        }
        Ok(())
    }

    /// Reads a file of `len` bytes, one frame at a time.
    pub fn prepare(&self, name: FileName, len: u64, file: &mut impl Read) -> Result<PreparedFile> {
        let shared = self.shared();
        let is_wal = matches!(name, FileName::Segment(_) | FileName::Partial(_));
        let codec = if is_wal { shared.codec(Codec::WalLz4) } else { Codec::Zstd };
        let mut summarizer = match name {
            FileName::Segment(name) => Some(Summarizer::new(
                self.identity(),
                self.segment_size().start_of(self.segment(name)?.number),
            )),
            _ => None,
        };
        let mut next_frame = |len: u64| {
            let len = len.min(frame::MAX_LEN as u64) as usize;
            let Job { framer, buffer } = &mut *shared.jobs.take();
            let buffer = pgreel_base::aligned(buffer, len);
            file.read_exact(buffer).map_err(|error| {
                Error::new(ErrorKind::Unavailable, format!("cannot read the file: {error}"))
            })?;
            summarizer.iter_mut().for_each(|summarizer| summarizer.feed(buffer));
            let mut frame = framer.encode(&shared.secrets, codec, buffer, &name.to_string());
            frame.packed.shrink_to_fit();
            Ok(frame)
        };

        // The first frame stays while each later one is sealed and sent.
        let most_held = if len > frame::MAX_LEN as u64 { 3 * frame::MAX_LEN as u64 } else { len };
        let mut room = shared.limits.sending.take(most_held);
        let first = next_frame(len)?;
        let (mut parts, mut part_bytes) = (Vec::new(), 0);
        for offset in (0..len).step_by(frame::MAX_LEN).skip(1) {
            let frame = next_frame(len - offset)?;
            let content = frame.info.content;
            if content.used != 0 {
                // The name says what the content is, so a part that is there already can only get better.
                part_bytes += shared.replace(&self.part_key(name, &content), &[], &[frame])?;
            }
            parts.push(content);
        }
        let (summary, index) = summarizer.map(Summarizer::finish_with_index).unzip();
        let contents = [&[first.info.content], parts.as_slice()].concat();
        let mut key = self.file_key(name);
        // Two promotions can leave different files of one name.
        if let FileName::Partial(_) = name {
            key = format!("{key}-{}", hex::encode(&shared.secrets.hash(&to_binary(&contents))[..8]));
        }
        let (summary_version, encoded) =
            summary.as_ref().map_or((0, Vec::new()), |summary| (summary::VERSION, to_binary(summary)));
        let meta = to_binary(&Meta { parts, summary_version, summary: encoded });
        let object = assemble(&shared.secrets, &key, &meta, &[first]);
        room.shrink_to(object.len() as u64);
        let index = match (name, index.flatten()) {
            (FileName::Segment(name), Some(index)) => {
                self.prepare_index(self.segment(name)?, &contents, &index)
            }
            _ => None,
        };
        Ok(PreparedFile {
            cluster: self.clone(),
            name,
            key,
            object,
            contents,
            _room: room,
            part_bytes,
            index,
            summary,
        })
    }
}

impl PreparedFile {
    fn stored_bytes(&self) -> u64 {
        self.object.len() as u64 + self.part_bytes
    }

    /// Makes the file part of the archive, unless its name is taken.
    pub fn commit(&self) -> Result<Stored> {
        let Some(index) = &self.index else { return self.commit_file() };
        let (stored, indexed) =
            self.cluster.repository().both_writes(|| self.commit_file(), || index.create(&self.cluster));
        if let (Ok(_), Err(error)) = (&stored, indexed) {
            index::warn_of(&error);
        }
        stored
    }

    fn commit_file(&self) -> Result<Stored> {
        let (shared, key) = (self.cluster.shared(), &self.key);
        if shared.store.create(key, self.object.clone())? {
            return Ok(Stored::Created(self.stored_bytes()));
        }
        let compare = || {
            let stored = self.cluster.open_key(self.name, key)?.ok_or_else(|| Error::missing(key))?;
            stored.check()?;
            Ok(if stored.contents() == self.contents { Stored::Identical } else { Stored::Different })
        };
        compare().or_else(
            |error: Error| {
                if error.is_loss() { Ok(Stored::Unreadable(error)) } else { Err(error) }
            },
        )
    }

    /// Takes the place of the copy that is there, which is kept byte for byte under `superseded/`.
    pub fn supersede(&self) -> Result<u64> {
        self.cluster.set_aside(self.name, &self.key)?;
        self.cluster.shared().store.replace(&self.key, self.object.clone())?;
        if let Some(Err(error)) = self.index.as_ref().map(|index| index.replace(&self.cluster)) {
            index::warn_of(&error);
        }
        Ok(self.stored_bytes())
    }
}
