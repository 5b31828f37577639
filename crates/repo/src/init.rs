//! Making a repository.

use bytes::Bytes;
use pgreel_base::{Result, random, refused};
use pgreel_store::{Clock, Location, MARKER, Memory, Store, StoreOptions};

use crate::compression::Compression;
use crate::keys::{KEYRING, Keyring, MasterKey};
use crate::marker::{Marker, in_the_clear, read_marker};
use crate::repository::{Options, Repository};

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
        let marker = Marker::new(master.as_ref());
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
