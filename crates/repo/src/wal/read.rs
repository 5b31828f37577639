//! Getting files and their summaries back.

use pgreel_base::{Error, Result, refused};
use pgreel_codec::Edges;
use pgreel_wal::{FileName, History, Lsn, Segment, SegmentName, Timeline};

use super::{ArchivedSegment, Meta, Summarizer, Summary, Tail, summary};
use crate::Cluster;
use crate::frame::Content;
use crate::object::{Object, from_binary};

/// Far more than the history of any real timeline.
const MAX_TEXT_LEN: u64 = 16 << 20;

/// An archived file, to be decoded frame by frame.
pub struct StoredFile {
    cluster: Cluster,
    name: FileName,
    body: Body,
}

enum Body {
    Archived { object: Object, meta: Meta },
    Streamed(Tail),
}

/// The segment as far as it was streamed, and zeros after that.
impl From<Tail> for StoredFile {
    fn from(tail: Tail) -> StoredFile {
        let cluster = tail.cluster.clone();
        StoredFile { name: cluster.name_of(tail.listed().segment), cluster, body: Body::Streamed(tail) }
    }
}

impl Cluster {
    /// The segment so named in this cluster.
    pub fn segment(&self, name: SegmentName) -> Result<Segment> {
        name.segment(self.segment_size()).ok_or_else(|| {
            refused!("{name} cannot be the name of a {} MB segment", self.segment_size().bytes() >> 20)
        })
    }

    pub fn name_of(&self, segment: Segment) -> FileName {
        FileName::Segment(segment.name(self.segment_size()))
    }

    /// Downloads a file, unless the store says that it is not there. Of several `.partial` files it takes the newest.
    pub fn open(&self, name: FileName) -> Result<Option<StoredFile>> {
        if !matches!(name, FileName::Partial(_)) {
            return self.open_key(name, &self.file_key(name));
        }
        let copies = self.other_files()?.into_iter().filter(|file| file.name == name);
        copies.max_by_key(|file| file.modified).map_or(Ok(None), |file| self.open_listed(&file))
    }

    /// Downloads a segment that is known to have been there.
    pub fn open_segment(&self, segment: Segment) -> Result<StoredFile> {
        let name = self.name_of(segment);
        self.open(name)?.ok_or_else(|| Error::missing(self.file_key(name)))
    }

    pub(super) fn open_key(&self, name: FileName, key: &str) -> Result<Option<StoredFile>> {
        let Some(object) = self.shared().object(key)? else { return Ok(None) };
        if object.head.frames.len() != 1 {
            return Err(Error::damaged(key, "it does not have exactly one frame"));
        }
        let body = Body::Archived { meta: from_binary(key, &object.head.meta)?, object };
        let file = StoredFile { cluster: self.clone(), name, body };
        match name {
            FileName::Segment(_) | FileName::Partial(_) if file.size() != self.segment_size().bytes() => {
                Err(Error::damaged(key, "it does not have the size of a segment"))
            }
            FileName::History(_) | FileName::Backup(..) if file.size() > MAX_TEXT_LEN => {
                Err(Error::damaged(key, "it is too long"))
            }
            _ => Ok(Some(file)),
        }
    }

    /// A segment's summary, for the price of one small read.
    pub fn summary(&self, segment: Segment) -> Result<Option<Summary>> {
        let key = self.file_key(self.name_of(segment));
        let Some(head) = self.shared().head(&key)? else { return Ok(None) };
        let meta: Meta = from_binary(&key, &head.meta)?;
        if meta.summary_version == summary::VERSION {
            return from_binary(&key, &meta.summary).map(Some);
        }
        self.open_segment(segment)?.summarize(segment).map(Some)
    }

    /// Fails unless a segment's object has a sound head, which gives the length that it was listed with.
    pub fn check_segment_head(&self, archived: &ArchivedSegment) -> Result<()> {
        let key = self.file_key(self.name_of(archived.segment));
        self.shared().head(&key)?.ok_or(Error::missing(key))?.check_len(archived.object_bytes)
    }

    /// A timeline's ancestry, unless its history file is not in the archive.
    pub fn history(&self, timeline: Timeline) -> Result<Option<History>> {
        if timeline == Timeline(1) {
            return Ok(Some(History::root(timeline)));
        }
        let parsed = self.history_file(timeline)?.map(|content| History::parse(timeline, &content));
        parsed.transpose().map_err(|error| Error::damaged(self.file_key(FileName::History(timeline)), error))
    }

    /// The content of that file.
    pub fn history_file(&self, timeline: Timeline) -> Result<Option<Vec<u8>>> {
        let Some(file) = self.open(FileName::History(timeline))? else { return Ok(None) };
        let mut content = Vec::new();
        file.read_frame(0, &mut content).map(|_| Some(content))
    }
}

impl StoredFile {
    /// What an archived file's frames hold. A tail has no such record.
    pub(super) fn contents(&self) -> Vec<Content> {
        let Body::Archived { object, meta } = &self.body else { return Vec::new() };
        [&[object.head.frames[0].content], meta.parts.as_slice()].concat()
    }

    /// The length of the file that was archived.
    pub fn size(&self) -> u64 {
        match &self.body {
            Body::Archived { .. } => self.contents().iter().map(|content| u64::from(content.len)).sum(),
            Body::Streamed(tail) => tail.size(),
        }
    }

    pub fn frames(&self) -> usize {
        match &self.body {
            Body::Archived { meta, .. } => 1 + meta.parts.len(),
            Body::Streamed(tail) => tail.frames(),
        }
    }

    /// Where the file was already damaged when it was archived.
    pub fn damage(&self) -> Result<Option<super::Damage>> {
        match &self.body {
            Body::Archived { object, meta } if meta.summary_version == summary::VERSION => {
                Ok(from_binary::<Summary>(&object.head.key, &meta.summary)?.damage)
            }
            _ => Ok(None),
        }
    }

    /// Replaces `out` with the content of a frame, checked against its hash.
    pub fn read_frame(&self, frame: usize, out: &mut Vec<u8>) -> Result<()> {
        let meta = match &self.body {
            Body::Archived { meta, .. } => meta,
            Body::Streamed(tail) => return tail.read_frame(frame, out),
        };
        if self.with_object(frame, |object| self.cluster.shared().decode(object, 0, out))?.is_none() {
            out.clear();
            out.resize(meta.parts[frame - 1].len as usize, 0);
        }
        Ok(())
    }

    /// Shows `visit` the whole records of a frame, as [`pgreel_codec::Coder::decode_records`] does. `None` means that
    /// the frame can only be read as bytes.
    ///
    /// The stored bytes are authenticated, and were proven to decode when they were archived. The hash of the content
    /// is not checked again, since that content is never put together.
    pub fn read_records(&self, frame: usize, visit: impl FnMut(Lsn, Lsn, &[u8])) -> Result<Option<Edges>> {
        let decode = |Object { head, bytes }: &Object| {
            let framer = &mut self.cluster.shared().jobs.take().framer;
            head.open(0, (0, bytes), |info, packed| framer.decode_records(&head.key, info, packed, visit))
        };
        self.with_object(frame, decode).map(Option::flatten)
    }

    /// Gives `read` the object that holds a frame. A frame of zeros and a tail have none.
    fn with_object<T>(&self, frame: usize, read: impl FnOnce(&Object) -> Result<T>) -> Result<Option<T>> {
        let Body::Archived { object: first, meta } = &self.body else { return Ok(None) };
        let Some(part) = frame.checked_sub(1).map(|index| &meta.parts[index]) else {
            return read(first).map(Some);
        };
        if part.used == 0 {
            return Ok(None);
        }
        let object = self.cluster.shared().required(&self.cluster.part_key(self.name, part))?;
        if object.head.frames.first().map(|frame| &frame.content) != Some(part) {
            return Err(Error::damaged(&object.head.key, "it is not the part that its file names"));
        }
        read(&object).map(Some)
    }

    pub fn for_each_frame<E: From<Error>>(
        &self,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut content = Vec::new();
        (0..self.frames()).try_for_each(|frame| {
            self.read_frame(frame, &mut content)?;
            visit(&content)
        })
    }

    /// Makes a summary anew, from the content of what is stored for `segment`.
    pub fn summarize(&self, segment: Segment) -> Result<Summary> {
        let start = self.cluster.segment_size().start_of(segment.number);
        let mut summarizer = Summarizer::new(self.cluster.identity(), start);
        self.for_each_frame(|frame| {
            summarizer.feed(frame);
            Ok::<(), Error>(())
        })?;
        Ok(summarizer.finish())
    }

    /// The objects that hold its later frames.
    pub fn part_keys(&self) -> Vec<String> {
        self.contents().iter().skip(1).map(|part| self.cluster.part_key(self.name, part)).collect()
    }

    /// Reads all of the file back.
    pub fn check(&self) -> Result<()> {
        if let Body::Streamed(_) = self.body {
            return self.for_each_frame(|_| Ok(()));
        }
        let shared = self.cluster.shared();
        let check = |Object { head, bytes }: &Object| {
            let framer = &mut shared.jobs.take().framer;
            head.open(0, (0, bytes), |info, packed| framer.check(&shared.secrets, &head.key, info, packed))
        };
        (0..self.frames()).try_for_each(|frame| self.with_object(frame, check).map(drop))
    }
}
