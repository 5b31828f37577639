//! Reading and writing a repository's objects.

use std::ops::Range;

use bytes::Bytes;
use pgreel_base::{Error, Result, lock};
use pgreel_codec::Codec;

use super::Shared;
use crate::frame::{self, Frame};
use crate::object::{self, Head, Object};

impl Shared {
    /// `preferred`, unless the settings ask for zstd.
    pub(crate) fn codec(&self, preferred: Codec) -> Codec {
        self.options.compression.codec(preferred)
    }

    pub(crate) fn encode(&self, key: &str, codec: Codec, content: &[u8]) -> Frame {
        self.jobs.take().framer.encode(&self.secrets, codec, content, key)
    }

    /// Content of any length that is neither WAL nor pages.
    pub(crate) fn encode_all(&self, key: &str, content: &[u8]) -> Vec<Frame> {
        content.chunks(frame::MAX_LEN).map(|chunk| self.encode(key, Codec::Zstd, chunk)).collect()
    }

    /// Stores an object unless the key is taken. Returns its size if it did.
    pub(crate) fn create(&self, key: &str, meta: &[u8], frames: &[Frame]) -> Result<Option<u64>> {
        let object = object::assemble(&self.secrets, key, meta, frames);
        let len = object.len() as u64;
        Ok(self.store.create(key, object)?.then_some(len))
    }

    pub(crate) fn replace(&self, key: &str, meta: &[u8], frames: &[Frame]) -> Result<u64> {
        let object = object::assemble(&self.secrets, key, meta, frames);
        let len = object.len() as u64;
        self.store.replace(key, object).map(|()| len)
    }

    pub(crate) fn head(&self, key: &str) -> Result<Option<Head>> {
        self.head_from(key, |len| self.store.get(key, Some(0..len)))
    }

    /// `read` gives so many of the object's first bytes.
    pub(crate) fn head_from(
        &self,
        key: &str,
        read: impl Fn(u64) -> Result<Option<Bytes>>,
    ) -> Result<Option<Head>> {
        let Some(mut start) = read(object::USUAL_HEAD_LEN)? else { return Ok(None) };
        let len = object::head_len(key, &start)?;
        if len > start.len() {
            let Some(longer) = read(len as u64)? else { return Ok(None) };
            start = longer;
        }
        Head::parse(&self.secrets, key, &start).map(Some)
    }

    /// Bytes of an object that never changes, from the stash if they are there.
    pub(crate) fn get_stashed(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let Some(stash) = &self.stash else { return self.store.get(key, range) };
        let asked = range.clone().unwrap_or(0..u64::MAX);
        if let Some(bytes) = stash.get(key, &asked) {
            return Ok(Some(bytes));
        }
        Ok(self.store.get(key, range)?.inspect(|bytes| stash.keep(key, asked, bytes)))
    }

    /// Likewise, but always from the store.
    pub(crate) fn read_back(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let (asked, found) = (range.clone().unwrap_or(0..u64::MAX), self.store.get(key, range)?);
        if let Some((stash, bytes)) = self.stash.as_ref().zip(found.as_ref()) {
            stash.keep_read_back(key, asked, bytes);
        }
        Ok(found)
    }

    pub(crate) fn keep_for_next_read(&self, object: Option<(String, Bytes)>) {
        *lock(&self.read_early) = object;
    }

    pub(crate) fn object(&self, key: &str) -> Result<Option<Object>> {
        let early = lock(&self.read_early).take_if(|(early, _)| early == key);
        let found = early.map_or_else(|| self.store.get(key, None), |(_, bytes)| Ok(Some(bytes)))?;
        found.map(|bytes| Object::parse(&self.secrets, key, bytes)).transpose()
    }

    pub(crate) fn required(&self, key: &str) -> Result<Object> {
        self.object(key)?.ok_or_else(|| Error::missing(key))
    }

    pub(crate) fn decode(&self, object: &Object, frame: usize, out: &mut Vec<u8>) -> Result<()> {
        object.head.decode(&self.secrets, &mut self.jobs.take().framer, frame, (0, &object.bytes), out)
    }

    /// The content of all frames in a row, unless that is more than `limit` bytes.
    pub(crate) fn decode_all(&self, object: &Object, limit: u64) -> Result<Vec<u8>> {
        if object.head.frames.iter().map(|frame| u64::from(frame.content.len)).sum::<u64>() > limit {
            return Err(Error::damaged(
                &object.head.key,
                format!("its content is over the limit of {limit} bytes"),
            ));
        }
        let (mut content, mut part) = (Vec::new(), Vec::new());
        for frame in 0..object.head.frames.len() {
            self.decode(object, frame, &mut part)?;
            content.extend_from_slice(&part);
        }
        Ok(content)
    }
}
