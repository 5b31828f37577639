//! An open repository.

mod limits;
mod objects;
mod threads;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use pgreel_base::{Result, refused};
use pgreel_store::{Clock, Location, Store, StoreOptions};

pub(crate) use threads::both;

use crate::compression::Compression;
use crate::frame::Framer;
use crate::keys::{Credential, MasterKey};
use crate::marker::{Marker, read_marker};
use crate::pool::Pool;
use crate::seal::Secrets;
use crate::stash::Stash;
use limits::Limits;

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

/// An open repository. Clones share their connections and their jobs.
#[derive(Clone)]
pub struct Repository(pub(crate) Arc<Shared>);

#[derive(Clone)]
pub(crate) struct Shared {
    pub store: Arc<dyn Store>,
    pub secrets: Arc<Secrets>,
    pub jobs: Arc<Pool<Job>>,
    pub limits: Limits,
    stash: Option<Arc<Stash>>,
    options: Options,
    marker: Marker,
    master: Option<MasterKey>,
    clock: Clock,
    /// How many ids a repository in memory has given out.
    ids: Arc<AtomicU64>,
    /// An object that was read along with the marker, until it is asked for.
    read_early: Arc<Mutex<Option<(String, Bytes)>>>,
}

/// The memory of one job.
#[derive(Default)]
pub(crate) struct Job {
    pub framer: Framer,
    pub buffer: Vec<u8>,
}

impl Repository {
    pub(crate) fn assemble(
        options: &Options,
        store: Box<dyn Store>,
        marker: Marker,
        master: Option<MasterKey>,
        clock: Clock,
    ) -> Repository {
        Repository(Arc::new(Shared {
            store: store.into(),
            secrets: Arc::new(Secrets::new(master.as_ref().map(MasterKey::bytes))),
            jobs: Arc::new(Pool::new(options.jobs)),
            limits: Limits::default(),
            stash: None,
            options: options.clone(),
            marker,
            master,
            clock,
            ids: Arc::default(),
            read_early: Arc::default(),
        }))
    }

    /// For a pack or a bundle. In memory they only look random, so that a simulation takes the same course each time.
    pub(crate) fn new_id(&self) -> [u8; 8] {
        match self.location() {
            Location::Memory => {
                (self.0.ids.fetch_add(1, Relaxed) + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15).to_be_bytes()
            }
            _ => pgreel_base::random(),
        }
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

    pub fn location(&self) -> &Location {
        &self.0.options.location
    }

    /// Random, and the same for all of the repository's life.
    pub fn id(&self) -> &str {
        &self.0.marker.id
    }

    /// Whether it is a copy in a store that cannot keep two writers apart.
    pub fn has_single_writer(&self) -> bool {
        self.0.marker.single_writer
    }

    pub fn master_key(&self) -> Option<&MasterKey> {
        self.0.master.as_ref()
    }

    /// Whether this file holds the repository's key.
    pub fn is_opened_by(&self, key_file: &std::path::Path) -> bool {
        MasterKey::read(key_file).is_ok_and(|key| Some(key.fingerprint()) == self.0.marker.key_fingerprint)
    }

    /// Fails unless the repository is still there. An unmounted disk or a deleted bucket answers "no such object"
    /// to everything, so only this makes such an answer proof.
    pub fn confirm_present(&self) -> Result<()> {
        if read_marker(&*self.0.store, self.location())? != self.0.marker {
            return Err(refused!("{} was replaced by another repository", self.location()));
        }
        Ok(())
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
