//! Opening a repository.

use pgreel_base::{Result, refused};
use pgreel_store::{Clock, Store};

use crate::cluster::{SystemId, registration_key};
use crate::keys::{Credential, MasterKey};
use crate::marker::{Marker, read_marker};
use crate::passphrase::unlock_by_passphrase;
use crate::repository::{Options, Repository, both};

impl Repository {
    pub fn open(options: &Options) -> Result<Repository> {
        Repository::open_expecting(options, None)
    }

    /// Opens the repository, and saves a round trip if this cluster is then asked for.
    pub fn open_expecting(options: &Options, cluster: Option<SystemId>) -> Result<Repository> {
        Repository::open_as(options, cluster, false)
    }

    /// Opens another repository that has this one's key, as [`open_copy`](Self::open_copy) does.
    pub fn open_peer(&self, options: &Options) -> Result<Repository> {
        let (ours, theirs) = (self.location(), &options.location);
        let store = pgreel_store::connect(theirs, &options.store)?;
        let marker = read_marker(&*store, theirs)?;
        if marker.id == self.id() {
            return Err(refused!("{theirs} and {ours} are one repository").with_hint(
                "give another place. A copy that was made file by file counts as the same repository.",
            ));
        }
        if marker.key_fingerprint != self.master_key().map(MasterKey::fingerprint) {
            return Err(refused!("{theirs} does not have the key of {ours}, so it is no copy of it")
                .with_hint("`pgreel sync` makes a copy in an empty place. It needs no `pgreel init`."));
        }
        let (store, master) = (marker.guard(store, true), self.master_key().cloned());
        Ok(Repository::assemble(options, store, marker, master, Clock::System))
    }

    /// Opens a repository that may be a copy in a store without put-if-absent. Only this lets the caller create objects
    /// there, and it must keep other writers off by its lease.
    pub fn open_copy(options: &Options) -> Result<Repository> {
        Repository::open_as(options, None, true)
    }

    fn open_as(options: &Options, cluster: Option<SystemId>, as_copy: bool) -> Result<Repository> {
        let location = &options.location;
        let store = pgreel_store::connect(location, &options.store)?;
        let read_early = || {
            let key = registration_key(cluster?);
            store.get(&key, None).ok()?.map(|bytes| (key, bytes))
        };
        let (marker, read_early) = both(location, || read_marker(&*store, location), read_early);
        let marker = marker?;
        let master = unlock(&*store, &marker, options)?;
        let repository =
            Repository::assemble(options, marker.guard(store, as_copy), marker, master, Clock::System);
        repository.0.keep_for_next_read(read_early);
        Ok(repository)
    }
}

/// The master key, if the repository is encrypted.
fn unlock(store: &dyn Store, marker: &Marker, options: &Options) -> Result<Option<MasterKey>> {
    let location = &options.location;
    let master = match (&marker.key_fingerprint, &options.credential) {
        (None, None | Some(Credential::DefaultKeyFile(_))) => None,
        // Whoever can write to the store could otherwise swap in a plain repository and be sent the data.
        (None, Some(_)) => {
            return Err(refused!("{location} is not encrypted, but a key file or passphrase is set")
                .with_hint("if this is the right repository, unset key_file and the passphrase."));
        }
        (Some(_), None) => {
            return Err(refused!("{location} is encrypted")
                .with_hint("set key_file in the settings file, or PGREEL_KEY_FILE or PGREEL_PASSPHRASE."));
        }
        (Some(_), Some(Credential::KeyFile(path) | Credential::DefaultKeyFile(path))) => {
            Some(MasterKey::read(path)?)
        }
        (Some(_), Some(Credential::Passphrase(passphrase))) => Some(unlock_by_passphrase(store, passphrase)?),
    };
    if master.as_ref().map(MasterKey::fingerprint) != marker.key_fingerprint {
        return Err(refused!("wrong key for {location}: it belongs to another repository")
            .with_hint("the passphrase opens it too."));
    }
    Ok(master)
}
