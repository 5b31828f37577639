//! A store in a directory of another host, over SFTP. It has the layout and the order of writes of a local one.
//!
//! The system's `ssh` makes the connection, so keys, known hosts and jump hosts are set up as for any other use of it.

mod address;
mod files;
mod packet;
mod session;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use jiff::Timestamp;
use pgreel_base::{Error, ErrorKind, Result, lock, random};

pub use address::Address;

use crate::directory::STAGED;
use crate::{Listing, MARKER, Store, StoreOptions};
use packet::{Failure, status};
use session::Session;

const REMEMBERED_FOLDERS: usize = 64;
/// The protocol has no status for a full disk. With less room than this, a failed write is taken for one.
const LITTLE_ROOM: u64 = 16 << 20;

/// A failure to connect is kept with its time, for the threads that waited meanwhile.
type Attempt = Result<Arc<Session>, (Failure, Instant)>;

pub(super) struct Sftp {
    address: Address,
    root: String,
    options: StoreOptions,
    patience: Duration,
    /// Made at the first request.
    session: Mutex<Option<Attempt>>,
    /// Folders that are known to be durable themselves.
    folders: Mutex<HashSet<String>>,
}

impl Sftp {
    pub(super) fn new(address: &Address, options: &StoreOptions) -> Result<Sftp> {
        Ok(Sftp {
            address: address.clone(),
            root: address.root(),
            options: options.clone(),
            patience: options.patience()?,
            session: Mutex::default(),
            folders: Mutex::default(),
        })
    }

    fn path(&self, key: &str) -> String {
        if key.is_empty() { self.root.clone() } else { format!("{}/{key}", self.root.trim_end_matches('/')) }
    }

    fn session(&self) -> packet::Result<Arc<Session>> {
        let (asked, mut current) = (Instant::now(), lock(&self.session));
        match &*current {
            Some(Ok(session)) if session.is_open() => return Ok(session.clone()),
            Some(Err((failure, when))) if *when >= asked => return Err(failure.clone()),
            _ => {}
        }
        let started = Session::start(&self.address, &self.options).map(Arc::new);
        *current = Some(started.clone().map_err(|failure| (failure, Instant::now())));
        started
    }

    /// Does `work`, and again on a new connection if that one breaks. `work` is told whether it has run before.
    ///
    /// A first login that fails is not repeated: ssh does not say whether it could pass, and servers ban those who insist.
    fn run<T>(
        &self,
        action: &str,
        key: &str,
        work: impl Fn(&Session, bool) -> packet::Result<T>,
    ) -> Result<T> {
        let has_worked = matches!(*lock(&self.session), Some(Ok(_)));
        let (mut has_run, mut first_loss, mut pause) = (false, None, self.patience / 256);
        loop {
            let outcome =
                self.session().and_then(|session| work(&session, std::mem::replace(&mut has_run, true)));
            match outcome {
                Err(Failure::Lost(why))
                    if (has_worked || has_run)
                        && first_loss.get_or_insert_with(Instant::now).elapsed() < self.patience =>
                {
                    tracing::debug!("trying again: the connection to {} ended: {why}", self.address.host);
                    std::thread::sleep(pause);
                    pause = (pause * 2).min(self.patience / 8);
                }
                other => {
                    let place = format!("{}/{key}", self.address.to_string().trim_end_matches('/'));
                    let context = format!("cannot {action} {}", place.trim_end_matches('/'));
                    return other.map_err(|failure| self.explain(failure).while_doing(context));
                }
            }
        }
    }

    fn explain(&self, failure: Failure) -> Error {
        let host = &self.address.host;
        let unavailable = |message| Error::new(ErrorKind::Unavailable, message);
        match failure {
            Failure::Other(error) => error,
            Failure::Status { code: status::PERMISSION_DENIED, message } => {
                unavailable(format!("{host} answered: {message}"))
                    .with_hint("the directory must belong to the user who logs in, and be writable.")
            }
            Failure::Status { code, message } => {
                unavailable(format!("{host} answered: {message} (status {code})"))
                    .with_hint("the log of its SSH server may say more.")
            }
            Failure::Garbled => unavailable(format!("{host} gave an unusable answer")),
            Failure::Lost(last_words) => {
                let error = unavailable(format!("there is no SFTP connection to {host}")).with_hint(
                    "as the user who runs pgreel, `sftp` must log in there without a prompt: with a key, and with \
                     the host's own key in known_hosts.",
                );
                if last_words.is_empty() { error } else { error.with_detail(last_words) }
            }
        }
    }

    /// Makes a folder and its parents below the root, which it never makes.
    fn make_folder(&self, session: &Session, folder: &str) -> packet::Result<()> {
        if folder.is_empty() || lock(&self.folders).contains(folder) {
            return Ok(());
        }
        match parent(folder) {
            "" if session.stat(&self.path(MARKER))?.is_none() => {
                return Err(Failure::Other(Error::new(
                    ErrorKind::Unavailable,
                    "the repository is no longer there",
                )));
            }
            above => self.make_folder(session, above)?,
        }
        session.make_folder(&self.path(folder))?;
        // Also when it was there: whoever made it may have died before this step.
        session.sync_folder(&self.path(parent(folder)))?;
        let mut folders = lock(&self.folders);
        if folders.len() >= REMEMBERED_FOLDERS {
            folders.clear();
        }
        folders.insert(folder.to_owned());
        Ok(())
    }

    /// Writes a file beside the key's place, which `publish` then gives its name, if it says so.
    fn put(
        &self,
        session: &Session,
        key: &str,
        content: &[u8],
        publish: impl FnOnce(&str, &str) -> packet::Result<bool>,
    ) -> packet::Result<bool> {
        let folder = self.path(parent(key));
        let staged = format!("{folder}/{STAGED}{}", hex::encode(random::<8>()));
        let stage = || self.make_folder(session, parent(key)).and_then(|()| session.write(&staged, content));
        let written = stage().or_else(|failure| match failure.code() {
            // A remembered folder may have been emptied and removed since.
            Some(status::NO_SUCH_FILE) => {
                lock(&self.folders).clear();
                stage()
            }
            Some(status::FAILURE)
                if session.free_space(&self.root).is_some_and(|free| free < LITTLE_ROOM) =>
            {
                let error = Error::new(ErrorKind::Full, "the server's disk is full");
                Err(Failure::Other(error.with_hint("make room there, as with `pgreel expire`.")))
            }
            _ => Err(failure),
        });
        let published = written.and_then(|()| publish(&staged, &self.path(key)));
        if !matches!(published, Ok(true)) {
            let _left_for_a_sweep = session.remove(&staged);
        }
        let published = published?;
        session.sync_folder(&folder)?;
        Ok(published)
    }
}

fn parent(key: &str) -> &str {
    key.rsplit_once('/').map_or("", |(folder, _)| folder)
}

impl Store for Sftp {
    fn prepare(&self) -> Result<()> {
        self.run("create", "", |session, _| {
            let mut absent = Vec::new();
            for path in std::iter::successors(Some(&*self.root), |path| Some(parent(path))) {
                if path.is_empty() || session.stat(path)?.is_some() {
                    break;
                }
                absent.push(path);
            }
            for path in absent.into_iter().rev() {
                session.make_folder(path)?;
                session.sync_folder(&format!("{}/", parent(path)))?;
            }
            Ok(())
        })
    }

    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        self.run("read", key, |session, _| {
            session.read(&self.path(key), range.clone().unwrap_or(0..u64::MAX))
        })
    }

    fn create(&self, key: &str, content: Bytes) -> Result<bool> {
        self.run("write", key, |session, has_run| {
            let stored = self.put(session, key, &content, |from, to| session.rename_if_free(from, to))?;
            // A retry after a lost reply collides with its own write, which the salt in each object tells apart.
            Ok(stored || (has_run && session.read(&self.path(key), 0..u64::MAX)?.as_ref() == Some(&content)))
        })
    }

    fn replace(&self, key: &str, content: Bytes) -> Result<()> {
        self.run("write", key, |session, _| {
            self.put(session, key, &content, |from, to| session.rename_over(from, to).map(|()| true))
                .map(drop)
        })
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.run("remove", key, |session, has_run| {
            if session.remove(&self.path(key))? || has_run {
                packet::unless(status::NO_SUCH_FILE, session.sync_folder(&self.path(parent(key))))?;
            }
            Ok(())
        })
    }

    fn discard(&self, key: &str) -> Result<()> {
        self.run("remove", key, |session, _| session.remove(&self.path(key)).map(drop))
    }

    fn list(&self, folder: &str) -> Result<Listing> {
        let mut listing = self.run("list", folder, |session, _| session.read_folder(&self.path(folder)))?;
        listing.objects.retain(|object| !object.name.starts_with(STAGED));
        Ok(listing)
    }

    fn secure(&self, key: &str) -> Result<bool> {
        // A file's content is synced before it gets its name.
        self.run("sync", key, |session, _| match session.stat(&self.path(key))? {
            Some(_) => session.sync_folder(&self.path(parent(key))).map(|()| true),
            None => Ok(false),
        })
    }

    fn is_short_of_space(&self) -> bool {
        self.session()
            .ok()
            .and_then(|session| session.free_space(&self.root))
            .is_some_and(|free| free < LITTLE_ROOM)
    }

    fn sweep(&self, before: Timestamp) -> Result<()> {
        let mut pending = vec!["clusters".to_owned()];
        while let Some(folder) = pending.pop() {
            let listing = self.run("list", &folder, |session, _| session.read_folder(&self.path(&folder)))?;
            let abandoned =
                listing.objects.iter().filter(|o| o.name.starts_with(STAGED) && o.modified < before);
            for object in abandoned {
                self.discard(&format!("{folder}/{}", object.name))?;
            }
            if listing.objects.is_empty() && listing.folders.is_empty() {
                // This fails harmlessly if a writer got there first, and a writer that comes after makes it anew.
                let _ = self.session().and_then(|session| session.remove_folder(&self.path(&folder)));
            }
            pending.extend(listing.folders.iter().map(|name| format!("{folder}/{name}")));
        }
        Ok(())
    }
}
