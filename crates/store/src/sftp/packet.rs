//! Packets of version 3 of the SSH File Transfer Protocol, and why a request can fail.

use bytes::{Buf, BufMut, Bytes};

pub(super) mod kind {
    pub const INIT: u8 = 1;
    pub const VERSION: u8 = 2;
    pub const OPEN: u8 = 3;
    pub const CLOSE: u8 = 4;
    pub const READ: u8 = 5;
    pub const WRITE: u8 = 6;
    pub const OPENDIR: u8 = 11;
    pub const READDIR: u8 = 12;
    pub const REMOVE: u8 = 13;
    pub const MKDIR: u8 = 14;
    pub const RMDIR: u8 = 15;
    pub const STAT: u8 = 17;
    pub const RENAME: u8 = 18;
    pub const STATUS: u8 = 101;
    pub const HANDLE: u8 = 102;
    pub const DATA: u8 = 103;
    pub const NAME: u8 = 104;
    pub const ATTRS: u8 = 105;
    pub const EXTENDED: u8 = 200;
    pub const EXTENDED_REPLY: u8 = 201;
}

pub(super) mod status {
    pub const OK: u32 = 0;
    pub const END_OF_FILE: u32 = 1;
    pub const NO_SUCH_FILE: u32 = 2;
    pub const PERMISSION_DENIED: u32 = 3;
    pub const FAILURE: u32 = 4;
    /// OpenSSH's word for `EINVAL`.
    pub const BAD_MESSAGE: u32 = 5;
    pub const UNSUPPORTED: u32 = 8;
}

const HAS_SIZE: u32 = 1;
const HAS_OWNER: u32 = 2;
const HAS_MODE: u32 = 4;
const HAS_TIMES: u32 = 8;
const HAS_EXTENSIONS: u32 = 1 << 31;

pub(super) type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Debug)]
pub(super) enum Failure {
    /// The server turned the request down.
    Status { code: u32, message: String },
    /// The connection ended or fell silent, with these last words of ssh.
    Lost(String),
    /// The server's answer is not one that the protocol has.
    Garbled,
    /// One of ours.
    Other(pgreel_base::Error),
}

impl Failure {
    pub(super) fn code(&self) -> Option<u32> {
        if let Failure::Status { code, .. } = self { Some(*code) } else { None }
    }
}

impl From<bytes::TryGetError> for Failure {
    fn from(_: bytes::TryGetError) -> Failure {
        Failure::Garbled
    }
}

/// Turns one status into `None`.
pub(super) fn unless<T>(code: u32, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(failure) if failure.code() == Some(code) => Ok(None),
        other => other.map(Some),
    }
}

/// Begins with room for its length, then its kind, then room for its id.
pub(super) struct Request(Vec<u8>);

impl Request {
    pub(super) fn new(kind: u8) -> Request {
        Request(vec![0, 0, 0, 0, kind, 0, 0, 0, 0])
    }

    pub(super) fn extended(name: &str) -> Request {
        Request::new(kind::EXTENDED).string(name)
    }

    pub(super) fn u32(mut self, value: u32) -> Request {
        self.0.put_u32(value);
        self
    }

    pub(super) fn u64(mut self, value: u64) -> Request {
        self.0.put_u64(value);
        self
    }

    pub(super) fn string(mut self, value: impl AsRef<[u8]>) -> Request {
        self.0.put_u32(value.as_ref().len() as u32);
        self.0.put_slice(value.as_ref());
        self
    }

    /// Attributes that give only the permissions.
    pub(super) fn mode(self, mode: u32) -> Request {
        self.u32(HAS_MODE).u32(mode)
    }

    pub(super) fn finish(mut self, id: u32) -> Vec<u8> {
        let len = self.0.len() as u32 - 4;
        self.0[..4].copy_from_slice(&len.to_be_bytes());
        self.0[5..9].copy_from_slice(&id.to_be_bytes());
        self.0
    }
}

/// What follows a reply's id.
pub(super) struct Reply {
    pub kind: u8,
    pub body: Bytes,
}

pub(super) struct Attributes {
    pub size: Option<u64>,
    mode: u32,
    pub modified: Option<u32>,
}

impl Attributes {
    pub(super) fn is_folder(&self) -> bool {
        self.mode & 0o170_000 == 0o040_000
    }

    pub(super) fn is_file(&self) -> bool {
        self.mode & 0o170_000 == 0o100_000
    }
}

impl Reply {
    /// The reply if it is of this kind, and otherwise the failure that it tells of.
    pub(super) fn of_kind(mut self, wanted: u8) -> Result<Reply> {
        if self.kind == kind::STATUS {
            let code = self.body.try_get_u32()?;
            if code != status::OK {
                let message = String::from_utf8_lossy(&self.string().unwrap_or_default())
                    .escape_debug()
                    .take(300)
                    .collect();
                return Err(Failure::Status { code, message });
            }
        }
        if self.kind == wanted { Ok(self) } else { Err(Failure::Garbled) }
    }

    pub(super) fn string(&mut self) -> Result<Bytes> {
        let len = self.body.try_get_u32()? as usize;
        if len <= self.body.len() { Ok(self.body.split_to(len)) } else { Err(Failure::Garbled) }
    }

    pub(super) fn attributes(&mut self) -> Result<Attributes> {
        let flags = self.body.try_get_u32()?;
        let has = |flag| flags & flag != 0;
        let size = has(HAS_SIZE).then(|| self.body.try_get_u64()).transpose()?;
        let _owner = has(HAS_OWNER).then(|| self.body.try_get_u64()).transpose()?;
        let mode = has(HAS_MODE).then(|| self.body.try_get_u32()).transpose()?.unwrap_or(0);
        let _accessed = has(HAS_TIMES).then(|| self.body.try_get_u32()).transpose()?;
        let modified = has(HAS_TIMES).then(|| self.body.try_get_u32()).transpose()?;
        if has(HAS_EXTENSIONS) {
            for _ in 0..self.body.try_get_u32()? {
                let _name_and_value = (self.string()?, self.string()?);
            }
        }
        Ok(Attributes { size, mode, modified })
    }
}
