//! Making a repository.

use bytes::Bytes;
use pgreel_base::{Error, Result, random, refused, unless_lost};
use pgreel_store::{Clock, Location, MARKER, Memory, Store, StoreOptions};

use crate::compression::Compression;
use crate::keys::{KEYRING, Keyring, MasterKey};
use crate::marker::{Marker, in_the_clear, read_keyring, read_marker};
use crate::repository::{Options, Repository};

/// Begins the name of the object that tries a new store. Credentials that cannot delete leave it behind.
const PROBE: &str = "probe-";

impl Repository {
    /// Makes a repository in an empty place, encrypted if given a master key and its passphrase.
    pub fn init(options: &Options, encryption: Option<(MasterKey, &str)>) -> Result<Repository> {
        Repository::init_in(pgreel_store::connect(&options.location, &options.store)?, options, encryption)
    }

    /// Makes an empty repository with this one's key and passphrase, to copy objects into. A store that lacks
    /// put-if-absent is accepted too, and can then be filled only through [`open_copy`](Self::open_copy).
    pub fn init_copy(&self, options: &Options) -> Result<Repository> {
        let store = pgreel_store::connect(&options.location, &options.store)?;
        let keyring = self.master_key().map(|_| read_keyring(&*self.0.store)).transpose()?;
        // An earlier attempt may have died between the keyring and the marker.
        let is_begun = keyring.is_some() && unless_lost(read_keyring(&*store))? == keyring;
        prepare_empty(&*store, &options.location, is_begun.then_some(KEYRING))?;
        let marker = Marker::new(self.master_key(), !has_put_if_absent(&*store)?);
        let keyring = keyring.filter(|_| !is_begun);
        let store = marker.guard(store, true);
        mark(&*store, &options.location, &marker, keyring)?;
        Ok(Repository::assemble(options, store, marker, self.master_key().cloned(), Clock::System))
    }

    fn init_in(
        store: Box<dyn Store>,
        options: &Options,
        encryption: Option<(MasterKey, &str)>,
    ) -> Result<Repository> {
        let location = &options.location;
        prepare_empty(&*store, location, None)?;
        if !has_put_if_absent(&*store)? {
            let hint = match location {
                Location::Bucket { .. } => {
                    "use a store, or a newer version of this one, that supports conditional writes."
                }
                _ => {
                    "use a file system with hard links or RENAME_NOREPLACE. For a mounted bucket, give the bucket's own address."
                }
            };
            return Err(refused!("{location} cannot create an object only if it is absent")
                .with_detail("pgreel relies on that to keep archived files from being replaced.")
                .with_hint(hint));
        }
        let keyring =
            encryption.as_ref().map(|(master, passphrase)| Keyring::lock(master, passphrase)).transpose()?;
        let master = encryption.map(|(master, _)| master);
        let marker = Marker::new(master.as_ref(), false);
        mark(&*store, location, &marker, keyring)?;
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
}

fn taken(location: &Location) -> Error {
    refused!("{location} is a repository already")
}

fn prepare_empty(store: &dyn Store, location: &Location, own: Option<&str>) -> Result<()> {
    store.prepare()?;
    let found = store.list("")?;
    if found.objects.iter().any(|object| object.name == MARKER) {
        return Err(taken(location));
    }
    let mut names = found.objects.iter().map(|object| &object.name).chain(&found.folders);
    match names.find(|name| *name != "lost+found" && !name.starts_with(PROBE) && Some(name.as_str()) != own) {
        Some(name) => Err(refused!("{location} is not empty: it holds {name:?}")
            .with_hint("give the repository a place of its own.")),
        None => Ok(()),
    }
}

/// Some stores that speak S3 accept the condition and ignore it. There, two primaries could overwrite each other's WAL.
fn has_put_if_absent(store: &dyn Store) -> Result<bool> {
    let key = format!("{PROBE}{}", hex::encode(random::<8>()));
    let (first, second) = (Bytes::from_static(b"first"), Bytes::from_static(b"second"));
    let probe = || {
        if store.try_create(&key, first.clone())?.is_none() {
            // Only a plain write shows that it was the condition which the store turned down.
            return store.replace(&key, first).map(|()| false);
        }
        Ok(!store.create(&key, second)? && store.get(&key, None)? == Some(first))
    };
    let (outcome, removed): (Result<bool>, _) = (probe(), store.try_delete(&key));
    outcome.and_then(|has_it| removed.map(|_| has_it))
}

/// The marker goes last, so that no repository lacks its keyring.
fn mark(store: &dyn Store, location: &Location, marker: &Marker, keyring: Option<Keyring>) -> Result<()> {
    let keyring = keyring.map(|keyring| (KEYRING, in_the_clear(KEYRING, &keyring)));
    for (key, content) in keyring.into_iter().chain([(MARKER, in_the_clear(MARKER, marker))]) {
        if !store.create(key, content)? {
            return Err(taken(location));
        }
    }
    Ok(())
}
