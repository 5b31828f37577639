//! Creating and opening a repository, and reading and writing its objects.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use pgreel_base::{Error, ErrorKind, Result, lock, random, refused};
use pgreel_codec::Codec;
use pgreel_store::{Clock, Location, MARKER, Memory, Store, StoreOptions};
use serde::{Deserialize, Serialize};

use crate::cluster::registration_key;
use crate::frame::{self, Frame, Framer};
use crate::keys::{KEYRING, Keyring};
use crate::object::{self, Head, to_json};
use crate::pool::Pool;
use crate::seal::Secrets;
use crate::{Credential, MasterKey, SystemId};

/// How new data is compressed. Any repository can hold both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    /// Understands records and pages.
    #[default]
    Pgreel,
    Zstd,
}

impl Compression {
    pub(crate) fn codec(self, preferred: Codec) -> Codec {
        if self == Compression::Zstd { Codec::Zstd } else { preferred }
    }
}

/// Everything needed to open a repository.
#[derive(Clone)]
pub struct Options {
    pub location: Location,
    pub store: StoreOptions,
    pub credential: Option<Credential>,
    pub compression: Compression,
    /// How many threads may compress or decompress at a time.
    pub jobs: usize,
}

/// Stored without encryption, since it says whether there is any.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Marker {
    id: String,
    key_fingerprint: Option<String>,
}

/// An open repository. Clones share their connections and their jobs.
#[derive(Clone)]
pub struct Repository(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub store: Box<dyn Store>,
    pub secrets: Secrets,
    pub jobs: Pool<Job>,
    options: Options,
    marker: Marker,
    master: Option<MasterKey>,
    clock: Clock,
    /// An object that was read along with the marker, until it is asked for.
    read_early: Mutex<Option<(String, Bytes)>>,
}

/// The memory of one job.
#[derive(Default)]
pub(crate) struct Job {
    pub framer: Framer,
    pub buffer: Vec<u8>,
}

impl Repository {
    /// Makes a repository in an empty place, encrypted if given a master key and its passphrase.
    pub fn init(options: &Options, encryption: Option<(MasterKey, &str)>) -> Result<Repository> {
        Repository::init_in(pgreel_store::connect(&options.location, &options.store)?, options, encryption)
    }

    fn init_in(
        store: Box<dyn Store>,
        options: &Options,
        encryption: Option<(MasterKey, &str)>,
    ) -> Result<Repository> {
        let location = &options.location;
        let taken = || refused!("{location} is a repository already");
        store.prepare()?;
        let found = store.list("")?;
        if found.objects.iter().any(|object| object.name == MARKER) {
            return Err(taken());
        }
        let mut names = found.objects.iter().map(|object| &object.name).chain(&found.folders);
        if let Some(name) = names.find(|name| *name != "lost+found") {
            return Err(refused!("{location} is not empty: it holds {name:?}")
                .with_hint("give the repository a place of its own."));
        }
        prove_put_if_absent(&*store, location)?;

        let keyring =
            encryption.as_ref().map(|(master, passphrase)| Keyring::lock(master, passphrase)).transpose()?;
        let master = encryption.map(|(master, _)| master);
        let marker = Marker {
            id: hex::encode(random::<16>()),
            key_fingerprint: master.as_ref().map(MasterKey::fingerprint),
        };
        // The marker goes last, so that no repository lacks its keyring.
        if let Some(keyring) = keyring
            && !store.create(KEYRING, in_the_clear(KEYRING, &keyring))?
        {
            return Err(taken());
        }
        if !store.create(MARKER, in_the_clear(MARKER, &marker))? {
            return Err(taken());
        }
        Ok(Repository::assemble(options, store, marker, master, Clock::System))
    }

    /// A plain repository in memory, made if it is not there, as a host with this clock sees it. It starts no threads.
    pub fn in_memory(store: &Memory, clock: Clock) -> Result<Repository> {
        let options = Options {
            location: Location::Memory,
            store: StoreOptions::default(),
            credential: None,
            compression: Compression::Zstd,
            jobs: 1,
        };
        if store.get(MARKER, None)?.is_none() {
            Repository::init_in(Box::new(store.clone()), &options, None)?;
        }
        let marker = read_marker(store, &options.location)?;
        Ok(Repository::assemble(&options, Box::new(store.clone()), marker, None, clock))
    }

    /// The time by this host's clock, which may be wrong.
    pub fn now(&self) -> jiff::Timestamp {
        self.0.clock.now()
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.0.clock
    }

    pub fn sleep(&self, duration: std::time::Duration) {
        self.0.clock.sleep(duration);
    }

    pub fn open(options: &Options) -> Result<Repository> {
        Repository::open_expecting(options, None)
    }

    /// Opens the repository, and saves a round trip if this cluster is then asked for.
    pub fn open_expecting(options: &Options, cluster: Option<SystemId>) -> Result<Repository> {
        let location = &options.location;
        let store = pgreel_store::connect(location, &options.store)?;
        let read_early = || {
            let key = registration_key(cluster?);
            store.get(&key, None).ok()?.map(|bytes| (key, bytes))
        };
        let (marker, read_early) = both(location, || read_marker(&*store, location), read_early);
        let marker = marker?;
        let master = match (&marker.key_fingerprint, &options.credential) {
            (None, None | Some(Credential::DefaultKeyFile(_))) => None,
            // Whoever can write to the store could otherwise swap in a plain repository and be sent the data.
            (None, Some(_)) => {
                return Err(refused!("{location} is not encrypted, but a key file or passphrase is set")
                    .with_hint("if this is the right repository, unset key_file and the passphrase."));
            }
            (Some(_), None) => {
                return Err(refused!("{location} is encrypted").with_hint(
                    "set key_file in the settings file, or PGREEL_KEY_FILE or PGREEL_PASSPHRASE.",
                ));
            }
            (Some(_), Some(Credential::KeyFile(path) | Credential::DefaultKeyFile(path))) => {
                Some(MasterKey::read(path)?)
            }
            (Some(_), Some(Credential::Passphrase(passphrase))) => {
                Some(read_keyring(&*store)?.unlock(passphrase)?)
            }
        };
        if master.as_ref().map(MasterKey::fingerprint) != marker.key_fingerprint {
            return Err(refused!("wrong key for {location}: it belongs to another repository")
                .with_hint("the passphrase opens it too."));
        }
        let repository = Repository::assemble(options, store, marker, master, Clock::System);
        *lock(&repository.0.read_early) = read_early;
        Ok(repository)
    }

    fn assemble(
        options: &Options,
        store: Box<dyn Store>,
        marker: Marker,
        master: Option<MasterKey>,
        clock: Clock,
    ) -> Repository {
        let (secrets, jobs) = (Secrets::new(master.as_ref()), Pool::new(options.jobs));
        let (options, read_early) = (options.clone(), Mutex::default());
        Repository(Arc::new(Shared { store, secrets, jobs, options, marker, master, clock, read_early }))
    }

    pub fn location(&self) -> &Location {
        &self.0.options.location
    }

    /// Random, and the same for all of the repository's life.
    pub fn id(&self) -> &str {
        &self.0.marker.id
    }

    pub fn master_key(&self) -> Option<&MasterKey> {
        self.0.master.as_ref()
    }

    /// Whether this file holds the repository's key.
    pub fn is_opened_by(&self, key_file: &std::path::Path) -> bool {
        MasterKey::read(key_file).is_ok_and(|key| Some(key.fingerprint()) == self.0.marker.key_fingerprint)
    }

    pub fn jobs(&self) -> usize {
        self.0.options.jobs
    }

    /// How many threads keep the jobs busy when each request brings megabytes.
    pub fn transfers(&self) -> usize {
        match self.location() {
            Location::Memory => 1,
            Location::Directory(_) => self.jobs() + 1,
            Location::Bucket { .. } => self.jobs() * 3 + 6,
        }
    }

    /// How many threads keep the jobs busy with files of this length. Small ones spend their time waiting: for a round
    /// trip, or for a sync, which those that wait together share.
    pub fn transfers_of(&self, file_len: u64) -> usize {
        let most_per_job = if matches!(self.location(), Location::Directory(_)) { 8 } else { 16 };
        let per_job = ((16 << 20) / file_len.max(1)).min(most_per_job) as usize;
        self.transfers().max((self.jobs() * per_job).min(64))
    }

    /// Makes two requests, at the same time if that saves a round trip.
    pub fn both<A, B: Send>(&self, first: impl FnOnce() -> A, second: impl FnOnce() -> B + Send) -> (A, B) {
        both(self.location(), first, second)
    }

    /// How many threads to use for many small requests.
    pub fn lookups(&self) -> usize {
        match self.location() {
            Location::Memory => 1,
            Location::Directory(_) => self.jobs().max(4),
            Location::Bucket { .. } => 48,
        }
    }

    /// How many small requests a thread should make before it hands their results on. In a directory, one costs less
    /// than passing it between threads.
    pub fn lookups_per_turn(&self) -> usize {
        match self.location() {
            Location::Directory(_) => 32,
            Location::Bucket { .. } | Location::Memory => 1,
        }
    }

    /// Fails unless the repository is still there. An unmounted disk or a deleted bucket answers "no such object"
    /// to everything, so only this makes such an answer proof.
    pub fn confirm_present(&self) -> Result<()> {
        if read_marker(&*self.0.store, self.location())? != self.0.marker {
            return Err(refused!("{} was replaced by another repository", self.location()));
        }
        Ok(())
    }

    /// Checks the object that the passphrase opens, if the repository is encrypted.
    pub fn check_keyring(&self) -> Result<()> {
        self.master_key().map_or(Ok(()), |_| read_keyring(&*self.0.store).map(drop))
    }

    /// Rewrites one object. The old passphrase stops working, and key files go on working.
    pub fn change_passphrase(&self, passphrase: &str) -> Result<()> {
        let master = self.master_key().ok_or_else(|| refused!("{} is not encrypted", self.location()))?;
        self.0.store.replace(KEYRING, in_the_clear(KEYRING, &Keyring::lock(master, passphrase)?))
    }

    /// Whether the store is full or nearly so, as far as it can tell.
    pub fn is_short_of_space(&self) -> bool {
        self.0.store.is_short_of_space()
    }

    /// The time by the store's clock, if it can tell without storing anything.
    pub fn store_time(&self) -> Option<jiff::Timestamp> {
        self.0.store.time()
    }

    /// Removes the unfinished files of writers that died before this time.
    pub fn sweep(&self, before: jiff::Timestamp) -> Result<()> {
        self.0.store.sweep(before)
    }
}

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
        let Some(mut start) = self.store.get(key, Some(0..object::USUAL_HEAD_LEN))? else { return Ok(None) };
        let len = object::head_len(key, &start)?;
        if len > start.len() {
            let Some(longer) = self.store.get(key, Some(0..len as u64))? else { return Ok(None) };
            start = longer;
        }
        Head::parse(&self.secrets, key, &start).map(Some)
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

/// A whole object in memory, its frames still sealed.
pub(crate) struct Object {
    pub head: Head,
    pub bytes: Bytes,
}

impl Object {
    pub(crate) fn parse(secrets: &Secrets, key: &str, bytes: Bytes) -> Result<Object> {
        let head = Head::parse(secrets, key, &bytes)?;
        if head.object_len() != bytes.len() as u64 {
            return Err(Error::damaged(
                key,
                format!("it has {} bytes instead of {}", bytes.len(), head.object_len()),
            ));
        }
        Ok(Object { head, bytes })
    }
}

fn both<A, B: Send>(
    location: &Location,
    first: impl FnOnce() -> A,
    second: impl FnOnce() -> B + Send,
) -> (A, B) {
    if !matches!(location, Location::Bucket { .. }) {
        return (first(), second());
    }
    std::thread::scope(|scope| {
        let second = scope.spawn(second);
        (first(), second.join().expect("a request panicked"))
    })
}

fn in_the_clear(key: &str, value: &impl Serialize) -> Bytes {
    object::assemble(&Secrets::new(None), key, &to_json(value), &[])
}

fn read_marker(store: &dyn Store, location: &Location) -> Result<Marker> {
    let bytes = store.get(MARKER, None)?.ok_or_else(|| {
        Error::new(ErrorKind::NoRepository, format!("there is no repository at {location}")).with_hint(
            "check the address, and that its disk is mounted. `pgreel init` makes a new repository.",
        )
    })?;
    Object::parse(&Secrets::new(None), MARKER, bytes)?.head.json()
}

fn read_keyring(store: &dyn Store) -> Result<Keyring> {
    let bytes = store.get(KEYRING, None)?.ok_or(Error::missing(KEYRING))?;
    Object::parse(&Secrets::new(None), KEYRING, bytes)?.head.json()
}

/// Some stores that speak S3 accept the condition and ignore it. There, two primaries could overwrite each other's WAL.
fn prove_put_if_absent(store: &dyn Store, location: &Location) -> Result<()> {
    let key = format!("probe-{}", hex::encode(random::<8>()));
    let (first, second) = (Bytes::from_static(b"first"), Bytes::from_static(b"second"));
    let probe = || {
        Ok(store.create(&key, first.clone())?
            && !store.create(&key, second)?
            && store.get(&key, None)? == Some(first))
    };
    let (honoured, removed) = (probe(), store.delete(&key));
    if !honoured? {
        return Err(refused!("{location} overwrites an object when asked to create it only if absent")
            .with_detail("pgreel relies on that to keep archived files from being replaced.")
            .with_hint("use a store, or a newer version of this one, that supports conditional writes."));
    }
    removed
}
