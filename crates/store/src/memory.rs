//! A store in memory, for tests and simulations.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use jiff::Timestamp;
use pgreel_base::{Error, ErrorKind, Result, lock};

use crate::{Clock, Listed, Listing, Store};

/// Clones hold the same objects.
#[derive(Clone)]
pub struct Memory {
    clock: Clock,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    objects: BTreeMap<String, (Bytes, Timestamp)>,
    /// How many more changes succeed, if there is a limit.
    changes_left: Option<u64>,
    /// After so many more reads and listings, it looks empty.
    reads_left: Option<u64>,
    /// Reading a key that holds this text fails.
    unreadable: Option<String>,
}

impl Memory {
    /// `clock` gives objects their times.
    pub fn new(clock: Clock) -> Memory {
        Memory { clock, state: Arc::default() }
    }

    /// Lets only so many more changes succeed, as if the writer died then.
    pub fn limit_changes(&self, count: Option<u64>) {
        lock(&self.state).changes_left = count;
    }

    /// Looks empty after so many more reads and listings, as if all had been deleted then. `None` brings it all back.
    pub fn vanish_after(&self, reads: Option<u64>) {
        lock(&self.state).reads_left = reads;
    }

    /// Has an outage for the keys that hold this text.
    pub fn fail_reads(&self, of: Option<&str>) {
        lock(&self.state).unreadable = of.map(str::to_owned);
    }

    pub fn keys(&self) -> Vec<String> {
        lock(&self.state).objects.keys().cloned().collect()
    }

    /// `None` once it has vanished.
    fn for_reading(&self) -> Option<MutexGuard<'_, State>> {
        let mut state = lock(&self.state);
        if let Some(left) = &mut state.reads_left {
            *left = left.checked_sub(1)?;
        }
        Some(state)
    }

    fn for_change(&self, key: &str) -> Result<MutexGuard<'_, State>> {
        let mut state = lock(&self.state);
        if let Some(left) = &mut state.changes_left {
            *left = left.checked_sub(1).ok_or_else(|| outage("write", key))?;
        }
        Ok(state)
    }
}

fn outage(action: &str, key: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format!("cannot {action} {key}: the store was told to fail"))
}

impl Store for Memory {
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let Some(state) = self.for_reading() else { return Ok(None) };
        if state.unreadable.as_ref().is_some_and(|part| key.contains(part)) {
            return Err(outage("read", key));
        }
        Ok(state.objects.get(key).map(|(content, _)| {
            let range = range.unwrap_or(0..u64::MAX);
            let [start, end] =
                [range.start, range.end].map(|offset| offset.min(content.len() as u64) as usize);
            content.slice(start..end)
        }))
    }

    fn create(&self, key: &str, content: Bytes) -> Result<bool> {
        let mut state = self.for_change(key)?;
        let is_free = !state.objects.contains_key(key);
        if is_free {
            state.objects.insert(key.to_owned(), (content, self.clock.now()));
        }
        Ok(is_free)
    }

    fn replace(&self, key: &str, content: Bytes) -> Result<()> {
        self.for_change(key)?.objects.insert(key.to_owned(), (content, self.clock.now()));
        Ok(())
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.for_change(key)?.objects.remove(key);
        Ok(())
    }

    fn list(&self, folder: &str) -> Result<Listing> {
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        let mut listing = Listing::default();
        let Some(state) = self.for_reading() else { return Ok(listing) };
        for (key, (content, modified)) in state.objects.range(prefix.clone()..) {
            let Some(name) = key.strip_prefix(&prefix) else { break };
            match name.split_once('/') {
                Some((below, _)) if listing.folders.last().is_some_and(|last| last == below) => {}
                Some((below, _)) => listing.folders.push(below.to_owned()),
                None => listing.objects.push(Listed {
                    name: name.to_owned(),
                    size: content.len() as u64,
                    modified: *modified,
                }),
            }
        }
        listing.folders.sort_unstable();
        Ok(listing)
    }

    fn sweep(&self, _: Timestamp) -> Result<()> {
        Ok(())
    }
}
