//! The envelope of every object: a prefix in the clear, a sealed head, then sealed frames.

use std::ops::Range;

use bytes::Bytes;
use pgreel_base::{Error, Result, random};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::frame::{Frame, FrameInfo, Framer};
use crate::seal::{Seal, Secrets, TAG_LEN};

/// The version of the stored format that this release writes, and the newest that it reads.
/// An object has the lowest version whose readers can be trusted with it.
pub(crate) const FIRST_FORMAT: u16 = 1;
/// Its readers know bundles.
pub(crate) const NEWEST_FORMAT: u16 = 2;
const MAGIC: &[u8; 6] = b"PGREEL";
/// Magic, version, the sealed head's length, a salt, and the CRC-32C of those.
pub(crate) const PREFIX_LEN: usize = 6 + 2 + 4 + 16 + 4;
const MAX_HEAD_LEN: usize = 64 << 20;
/// Reading this much gets the whole head of nearly every object in one request.
pub(crate) const USUAL_HEAD_LEN: u64 = 4096;

/// The length of an object without metadata or frames, and of no other.
pub(crate) const VOID_LEN: u64 = (PREFIX_LEN + 2 + TAG_LEN) as u64;

#[derive(Serialize, Deserialize)]
struct HeadFields<'a> {
    frames: Vec<FrameInfo>,
    meta: &'a [u8],
}

/// The bytes of an object named `key`.
pub(crate) fn assemble(secrets: &Secrets, key: &str, meta: &[u8], frames: &[Frame]) -> Bytes {
    assemble_as(FIRST_FORMAT, secrets, key, meta, frames)
}

pub(crate) fn assemble_as(format: u16, secrets: &Secrets, key: &str, meta: &[u8], frames: &[Frame]) -> Bytes {
    let head = to_binary(&HeadFields { frames: frames.iter().map(|frame| frame.info).collect(), meta });
    let sections = || [head.as_slice()].into_iter().chain(frames.iter().map(|frame| frame.packed.as_slice()));
    let mut object =
        Vec::with_capacity(PREFIX_LEN + sections().map(|section| section.len() + TAG_LEN).sum::<usize>());
    object.extend(MAGIC);
    object.extend(format.to_le_bytes());
    object.extend(((head.len() + TAG_LEN) as u32).to_le_bytes());
    object.extend(random::<16>());
    object.extend(pgreel_wal::crc32c(&object).to_le_bytes());
    let seal = secrets.seal(&object, key);
    for (index, section) in (0..).zip(sections()) {
        seal.close(index, section, &mut object);
    }
    object.into()
}

/// How many bytes [`Head::parse`] needs, given the object's first ones.
pub(crate) fn head_len(key: &str, start: &[u8]) -> Result<usize> {
    let prefix = start.first_chunk::<PREFIX_LEN>().ok_or_else(|| Error::damaged(key, "it is cut short"))?;
    let (fields, crc) = prefix.split_at(PREFIX_LEN - 4);
    // The CRC comes first, so that a flipped bit is not taken for a newer format.
    let (Some(&[v0, v1, l0, l1, l2, l3, ..]), true) =
        (fields.strip_prefix(MAGIC), pgreel_wal::crc32c(fields).to_le_bytes() == crc)
    else {
        return Err(Error::damaged(key, "it does not begin as an object does"));
    };
    match (u16::from_le_bytes([v0, v1]), u32::from_le_bytes([l0, l1, l2, l3]) as usize) {
        (version, _) if version > NEWEST_FORMAT => Err(Error::too_new(key, format!("format {version}"))),
        (_, len) if len > MAX_HEAD_LEN => Err(Error::damaged(key, "its head is over the limit of 64 MiB")),
        (_, len) => Ok(PREFIX_LEN + len),
    }
}

/// An object's table of frames and its metadata, authenticated.
pub(crate) struct Head {
    pub key: String,
    pub meta: Vec<u8>,
    pub frames: Vec<FrameInfo>,
    /// Where each frame begins, and where the last one ends.
    offsets: Vec<u64>,
    seal: Seal,
}

impl Head {
    pub(crate) fn parse(secrets: &Secrets, key: &str, start: &[u8]) -> Result<Head> {
        let len = head_len(key, start)?;
        let sealed = start.get(PREFIX_LEN..len).ok_or_else(|| Error::damaged(key, "it is cut short"))?;
        let seal = secrets.seal(&start[..PREFIX_LEN], key);
        let mut scratch = Vec::new();
        let head = seal.open(0, sealed, &mut scratch);
        let head =
            head.ok_or_else(|| Error::damaged(key, "its head was altered, or belongs to another object"))?;
        let HeadFields { frames, meta } =
            postcard::from_bytes(head).map_err(|error| Error::damaged(key, error))?;
        let mut offsets = vec![len as u64];
        for frame in &frames {
            offsets.push(offsets[offsets.len() - 1] + u64::from(frame.packed_len) + TAG_LEN as u64);
        }
        Ok(Head { key: key.to_owned(), meta: meta.to_vec(), frames, offsets, seal })
    }

    /// Where these frames lie in the object.
    pub(crate) fn span(&self, frames: Range<usize>) -> Range<u64> {
        self.offsets[frames.start]..self.offsets[frames.end]
    }

    pub(crate) fn object_len(&self) -> u64 {
        self.offsets[self.frames.len()]
    }

    pub(crate) fn check_len(&self, len: u64) -> Result<()> {
        match self.object_len() {
            expected if expected == len => Ok(()),
            expected => Err(Error::damaged(&self.key, format!("it has {len} bytes instead of {expected}"))),
        }
    }

    /// Replaces `out` with the content of a frame, given bytes of the object that begin at `offset`.
    pub(crate) fn decode(
        &self,
        secrets: &Secrets,
        framer: &mut Framer,
        frame: usize,
        bytes: (u64, &[u8]),
        out: &mut Vec<u8>,
    ) -> Result<()> {
        self.open(frame, bytes, |info, packed| framer.decode(secrets, &self.key, info, packed, out))
    }

    /// Authenticates a frame, and gives it to `decode` while it is still compressed.
    pub(crate) fn open<T>(
        &self,
        frame: usize,
        (offset, bytes): (u64, &[u8]),
        decode: impl FnOnce(&FrameInfo, &[u8]) -> Result<T>,
    ) -> Result<T> {
        let span = self.span(frame..frame + 1);
        let sealed = bytes.get((span.start - offset) as usize..(span.end - offset) as usize);
        let sealed = sealed.ok_or_else(|| Error::damaged(&self.key, "it is cut short"))?;
        let mut scratch = Vec::new();
        let packed = self.seal.open(frame as u32 + 1, sealed, &mut scratch);
        let packed = packed.ok_or_else(|| Error::damaged(&self.key, format!("frame {frame} was altered")))?;
        decode(&self.frames[frame], packed)
    }

    pub(crate) fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.meta).map_err(|error| Error::damaged(&self.key, error))
    }
}

/// A whole object in memory, its frames still sealed.
pub(crate) struct Object {
    pub head: Head,
    pub bytes: Bytes,
}

impl Object {
    pub(crate) fn parse(secrets: &Secrets, key: &str, bytes: Bytes) -> Result<Object> {
        let head = Head::parse(secrets, key, &bytes)?;
        head.check_len(bytes.len() as u64)?;
        Ok(Object { head, bytes })
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("stored types have string keys")
}

pub(crate) fn to_binary(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("stored types have known lengths")
}

pub(crate) fn from_binary<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|error| Error::damaged(key, error))
}
