//! Whole files and folders on the server, with many requests under way so that a round trip is paid seldom.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::{Buf, Bytes};
use jiff::Timestamp;
use pgreel_base::refused;

use super::packet::{Attributes, Failure, Request, Result, kind, status, unless};
use super::session::{Pending, Session};
use crate::{Listed, Listing};

/// Every server takes this much in one request.
const CHUNK_LEN: u64 = 32 << 10;
/// As many chunks as fill ssh's own window.
const WINDOW: usize = 64;

const READ: u32 = 1;
const WRITE_NEW: u32 = 2 | 8 | 32;
const SYNC: &str = "fsync@openssh.com";
const RENAME_OVER: &str = "posix-rename@openssh.com";
const FILE_SYSTEM: &str = "statvfs@openssh.com";

/// An open file or folder. Dropping it closes it without waiting.
struct Handle<'a> {
    session: &'a Session,
    id: Option<Bytes>,
}

impl Handle<'_> {
    fn id(&self) -> &[u8] {
        self.id.as_deref().unwrap_or_default()
    }

    fn sync(&self) -> Result<()> {
        self.session.order(Request::extended(SYNC).string(self.id()))
    }

    fn close(mut self) -> Result<()> {
        self.session.order(Request::new(kind::CLOSE).string(self.id.take().unwrap_or_default()))
    }
}

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id.take() {
            self.session.send(Request::new(kind::CLOSE).string(id));
        }
    }
}

impl Session {
    fn handle(&self, request: Request) -> Result<Handle<'_>> {
        Ok(Handle { session: self, id: Some(self.ask(request, kind::HANDLE)?.string()?) })
    }

    fn open_to_read(&self, path: &str) -> Result<Handle<'_>> {
        self.handle(Request::new(kind::OPEN).string(path).u32(READ).u32(0))
    }

    pub(super) fn stat(&self, path: &str) -> Result<Option<Attributes>> {
        let reply =
            unless(status::NO_SUCH_FILE, self.ask(Request::new(kind::STAT).string(path), kind::ATTRS))?;
        reply.map(|mut reply| reply.attributes()).transpose()
    }

    /// As much of `range` as the file has.
    pub(super) fn read(&self, path: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let Some(file) = unless(status::NO_SUCH_FILE, self.open_to_read(path))? else { return Ok(None) };
        let (mut content, mut asked_to) = (Vec::new(), range.start);
        let mut pending: VecDeque<(Pending, u64)> = VecDeque::new();
        loop {
            // Most objects are small, so the window opens only as the file proves long.
            let window = (2 + 4 * content.len() / CHUNK_LEN as usize).min(WINDOW);
            while pending.len() < window && asked_to < range.end {
                let len = CHUNK_LEN.min(range.end - asked_to);
                let request = Request::new(kind::READ).string(file.id()).u64(asked_to).u32(len as u32);
                pending.push_back((self.send(request), len));
                asked_to += len;
            }
            let Some((reply, len)) = pending.pop_front() else { break };
            let Some(mut reply) = unless(status::END_OF_FILE, reply.wait(kind::DATA))? else { break };
            let chunk = reply.string()?;
            if chunk.is_empty() || chunk.len() as u64 > len {
                return Err(Failure::Garbled);
            }
            content.extend_from_slice(&chunk);
            // A short read need not be the end. Only the server's word is.
            if (chunk.len() as u64) < len {
                pending.clear();
                asked_to = range.start + content.len() as u64;
            }
        }
        Ok(Some(content.into()))
    }

    /// Makes a new file whose content is durable.
    pub(super) fn write(&self, path: &str, content: &[u8]) -> Result<()> {
        if let Some(lacking) = [SYNC, RENAME_OVER].into_iter().find(|name| !self.has_extension(name)) {
            let error = refused!("the server lacks {lacking}, so it cannot store a file safely");
            return Err(Failure::Other(error.with_hint("use OpenSSH 6.5 or later on it.")));
        }
        let file = self.handle(Request::new(kind::OPEN).string(path).u32(WRITE_NEW).mode(0o600))?;
        let mut pending: VecDeque<Pending> = VecDeque::new();
        for (index, chunk) in (0..).zip(content.chunks(CHUNK_LEN as usize)) {
            if pending.len() == WINDOW {
                pending.pop_front().map(|reply| reply.wait(kind::STATUS)).transpose()?;
            }
            pending.push_back(
                self.send(Request::new(kind::WRITE).string(file.id()).u64(index * CHUNK_LEN).string(chunk)),
            );
        }
        pending.into_iter().try_for_each(|reply| reply.wait(kind::STATUS).map(drop))?;
        file.sync()?;
        file.close()
    }

    /// Renames unless `to` is taken, and says whether it did. OpenSSH does that with a hard link, in one step.
    pub(super) fn rename_if_free(&self, from: &str, to: &str) -> Result<bool> {
        match self.order(Request::new(kind::RENAME).string(from).string(to)) {
            // The protocol has no status for a name that is taken.
            Err(Failure::Status { .. }) if self.stat(to)?.is_some() => Ok(false),
            other => other.map(|()| true),
        }
    }

    pub(super) fn rename_over(&self, from: &str, to: &str) -> Result<()> {
        self.order(Request::extended(RENAME_OVER).string(from).string(to))
    }

    /// Says whether the file was there.
    pub(super) fn remove(&self, path: &str) -> Result<bool> {
        Ok(unless(status::NO_SUCH_FILE, self.order(Request::new(kind::REMOVE).string(path)))?.is_some())
    }

    pub(super) fn make_folder(&self, path: &str) -> Result<()> {
        match self.order(Request::new(kind::MKDIR).string(path).mode(0o700)) {
            Err(Failure::Status { .. }) if self.stat(path)?.is_some_and(|found| found.is_folder()) => Ok(()),
            other => other,
        }
    }

    pub(super) fn remove_folder(&self, path: &str) -> Result<()> {
        self.order(Request::new(kind::RMDIR).string(path))
    }

    /// Makes the names in a folder durable, where the server and its file system have a way to.
    pub(super) fn sync_folder(&self, path: &str) -> Result<()> {
        let folder = match self.open_to_read(path) {
            // Other servers than OpenSSH's open nothing but files.
            Err(failure) if matches!(failure.code(), Some(status::FAILURE | status::UNSUPPORTED)) => {
                return Ok(());
            }
            other => other?,
        };
        match folder.sync() {
            Err(failure) if matches!(failure.code(), Some(status::BAD_MESSAGE | status::UNSUPPORTED)) => {
                Ok(())
            }
            other => other,
        }
    }

    /// The bytes that this user can still store, if the server tells.
    pub(super) fn free_space(&self, path: &str) -> Option<u64> {
        let request = self.has_extension(FILE_SYSTEM).then(|| Request::extended(FILE_SYSTEM).string(path))?;
        let mut body = self.ask(request, kind::EXTENDED_REPLY).ok()?.body;
        let [_, block_len, _, _, available] = [(); 5].map(|()| body.try_get_u64().ok());
        Some(block_len?.saturating_mul(available?))
    }

    pub(super) fn read_folder(&self, path: &str) -> Result<Listing> {
        // OpenSSH leaves out what it cannot look at. With the dot, a folder that cannot be searched is an error instead.
        let opened = self.handle(Request::new(kind::OPENDIR).string(format!("{path}/.")));
        let Some(folder) = unless(status::NO_SUCH_FILE, opened)? else { return Ok(Listing::default()) };
        let next_page = || self.ask(Request::new(kind::READDIR).string(folder.id()), kind::NAME);
        let mut listing = Listing::default();
        while let Some(mut page) = unless(status::END_OF_FILE, next_page())? {
            for _ in 0..Some(page.body.try_get_u32()?).filter(|&count| count > 0).ok_or(Failure::Garbled)? {
                let (name, _for_people, mut entry) = (page.string()?, page.string()?, page.attributes()?);
                let name = String::from_utf8_lossy(&name).into_owned();
                if name.contains('/') {
                    return Err(Failure::Garbled);
                } else if name == "." || name == ".." {
                    continue;
                } else if !entry.is_file() && !entry.is_folder() {
                    // A link that leads nowhere may stand for a disk that is not mounted, so it is an error.
                    entry = self
                        .ask(Request::new(kind::STAT).string(format!("{path}/{name}")), kind::ATTRS)?
                        .attributes()?;
                }
                if entry.is_folder() {
                    listing.folders.push(name);
                } else {
                    let (size, seconds) = entry.size.zip(entry.modified).ok_or(Failure::Garbled)?;
                    let modified = Timestamp::from_second(seconds.into()).unwrap_or_default();
                    listing.objects.push(Listed { name, size, modified });
                }
            }
        }
        Ok(listing.sorted())
    }
}
