//! A frame is up to 16 MiB of content, compressed and hashed on its own.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pgreel_base::{Error, Result};
use pgreel_codec::{Codec, Coder, Edges};
use pgreel_wal::Lsn;
use serde::{Deserialize, Serialize};

use crate::seal::Secrets;

pub(crate) const MAX_LEN: usize = pgreel_codec::MAX_INPUT;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FrameInfo {
    pub codec: u8,
    pub content: Content,
    /// After compression.
    pub packed_len: u32,
}

impl FrameInfo {
    /// Fails for a frame that cannot be decoded, whatever its bytes.
    fn codec(&self, key: &str) -> Result<Codec> {
        let codec =
            Codec::from_id(self.codec).ok_or_else(|| Error::too_new(key, format!("codec {}", self.codec)))?;
        if self.content.len as usize > MAX_LEN || self.content.used > self.content.len {
            return Err(Error::damaged(key, "a frame has an impossible length"));
        }
        Ok(codec)
    }
}

/// Equal for equal bytes in WAL, however they were compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Content {
    pub len: u32,
    /// The bytes from here on are zeros, which are neither compressed nor hashed. A switched segment is
    /// little else.
    pub used: u32,
    pub hash: [u8; 32],
}

pub(crate) struct Frame {
    pub info: FrameInfo,
    pub packed: Vec<u8>,
}

/// What one job needs to make and read frames.
#[derive(Default)]
pub(crate) struct Framer {
    coder: Coder,
    check: Vec<u8>,
}

impl Framer {
    /// Compresses `content`, and proves that it comes back. `name` is for the warning if it does not.
    pub(crate) fn encode(
        &mut self,
        secrets: &Secrets,
        mut codec: Codec,
        content: &[u8],
        name: &str,
    ) -> Frame {
        let used = if codec == Codec::Pages { content } else { without_trailing_zeros(content) };
        let mut packed = Vec::new();
        if codec != Codec::Zstd {
            codec = self.round_trip(codec, used, &mut packed).unwrap_or_else(|| {
                tracing::warn!(
                    "{name} did not survive pgreel's own codec, so it is stored with zstd; please report this"
                );
                (packed, self.coder) = (Vec::new(), Coder::new());
                Codec::Zstd
            });
        }
        if codec == Codec::Zstd {
            self.coder.encode(codec, used, &mut packed);
        }
        let content =
            Content { len: content.len() as u32, used: used.len() as u32, hash: secrets.hash(used) };
        Frame { info: FrameInfo { codec: codec.id(), content, packed_len: packed.len() as u32 }, packed }
    }

    /// The codec to record, if the content came back with it.
    fn round_trip(&mut self, codec: Codec, content: &[u8], packed: &mut Vec<u8>) -> Option<Codec> {
        if self.check.len() < content.len() {
            self.check = vec![0; content.len()];
        }
        let check = &mut self.check[..content.len()];
        // A bug in the codec must not stop archiving, or the primary's disk fills.
        let attempt = AssertUnwindSafe(|| {
            let codec = self.coder.encode(codec, content, packed);
            (self.coder.read_back(codec, packed, check).is_ok() && check == content).then_some(codec)
        });
        catch_unwind(attempt).unwrap_or(None)
    }

    /// Replaces `out` with the content of a frame of the object `key`.
    pub(crate) fn decode(
        &mut self,
        secrets: &Secrets,
        key: &str,
        info: &FrameInfo,
        packed: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<()> {
        self.decode_unchecked(key, info, packed, out)?;
        if secrets.hash(&out[..info.content.used as usize]) != info.content.hash {
            return Err(Error::damaged(key, "its content does not have the recorded hash"));
        }
        Ok(())
    }

    /// Fails where [`decode`](Self::decode) would, without spelling out the zeros at the end.
    pub(crate) fn check(
        &mut self,
        secrets: &Secrets,
        key: &str,
        info: &FrameInfo,
        packed: &[u8],
    ) -> Result<()> {
        info.codec(key)?;
        let info = FrameInfo { content: Content { len: info.content.used, ..info.content }, ..*info };
        self.decode(secrets, key, &info, packed, &mut Vec::new())
    }

    /// As [`decode`](Self::decode), for a caller that checks the parts of the content that it uses.
    pub(crate) fn decode_unchecked(
        &mut self,
        key: &str,
        info: &FrameInfo,
        packed: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let (codec, len, used) = (info.codec(key)?, info.content.len as usize, info.content.used as usize);
        if out.capacity() < len {
            *out = vec![0; len];
        } else {
            out.truncate(used);
            out.resize(len, 0);
        }
        self.coder.decode(codec, packed, &mut out[..used]).map_err(|error| Error::damaged(key, error))
    }

    /// See [`Coder::decode_records`].
    pub(crate) fn decode_records(
        &mut self,
        key: &str,
        info: &FrameInfo,
        packed: &[u8],
        visit: impl FnMut(Lsn, Lsn, &[u8]),
    ) -> Result<Option<Edges>> {
        let decoded = self.coder.decode_records(info.codec(key)?, packed, info.content.used as usize, visit);
        decoded.map_err(|error| Error::damaged(key, error))
    }
}

pub(crate) fn without_trailing_zeros(mut bytes: &[u8]) -> &[u8] {
    while let Some(rest) = bytes.strip_suffix(&[0; 4096]) {
        bytes = rest;
    }
    &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}
