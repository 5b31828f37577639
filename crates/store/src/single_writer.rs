//! Put-if-absent for a store that lacks it. It holds among the threads of one process, and not against another.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Condvar, Mutex, PoisonError};

use bytes::Bytes;
use jiff::Timestamp;
use pgreel_base::{Result, lock, refused};

use crate::{Listing, Store};

pub struct SingleWriter {
    store: Box<dyn Store>,
    is_the_writer: bool,
    /// The keys that threads are creating.
    busy: Mutex<HashSet<String>>,
    freed: Condvar,
}

impl SingleWriter {
    /// Any other than the one writer is refused each [`create`](Store::create), and can do all else.
    pub fn new(store: Box<dyn Store>, is_the_writer: bool) -> SingleWriter {
        SingleWriter { store, is_the_writer, busy: Mutex::default(), freed: Condvar::new() }
    }
}

impl Store for SingleWriter {
    fn create(&self, key: &str, content: Bytes) -> Result<bool> {
        if !self.is_the_writer {
            return Err(refused!("cannot write {key}: this repository is a copy that has one writer")
                .with_detail("Its store cannot keep two writers from overwriting each other.")
                .with_hint("archive and back up to the original."));
        }
        let busy = self.freed.wait_while(lock(&self.busy), |busy| busy.contains(key));
        busy.unwrap_or_else(PoisonError::into_inner).insert(key.to_owned());
        let stored = match self.store.secure(key) {
            Ok(false) => self.store.replace(key, content).map(|()| true),
            taken => taken.map(|_| false),
        };
        lock(&self.busy).remove(key);
        self.freed.notify_all();
        stored
    }

    fn prepare(&self) -> Result<()> {
        self.store.prepare()
    }

    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        self.store.get(key, range)
    }

    fn replace(&self, key: &str, content: Bytes) -> Result<()> {
        self.store.replace(key, content)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.store.delete(key)
    }

    fn try_delete(&self, key: &str) -> Result<bool> {
        self.store.try_delete(key)
    }

    fn discard(&self, key: &str) -> Result<()> {
        self.store.discard(key)
    }

    fn list(&self, folder: &str) -> Result<Listing> {
        self.store.list(folder)
    }

    fn sweep(&self, before: Timestamp) -> Result<()> {
        self.store.sweep(before)
    }

    fn secure(&self, key: &str) -> Result<bool> {
        self.store.secure(key)
    }

    fn is_short_of_space(&self) -> bool {
        self.store.is_short_of_space()
    }

    fn time(&self) -> Option<Timestamp> {
        self.store.time()
    }
}
