//! The passphrases that open a repository: its own, and in a copy those that the original has had since.

use pgreel_base::{Result, refused, unless_lost};
use pgreel_store::Store;

use crate::Repository;
use crate::keys::{KEYRING, Keyring, MasterKey};
use crate::marker::{in_the_clear, read_keyring, read_keyring_at};
use crate::object::to_json;

/// The folder for the original's later keyrings.
const LATER: &str = "keyrings";

impl Repository {
    /// Checks the objects that a passphrase opens, if the repository is encrypted.
    pub fn check_keyring(&self) -> Result<()> {
        if self.master_key().is_none() {
            return Ok(());
        }
        let store = &*self.0.store;
        read_keyring(store)?;
        later_keys(store)?.iter().try_for_each(|key| read_keyring_at(store, key).map(drop))
    }

    /// Every earlier passphrase stops working, and key files go on working.
    pub fn change_passphrase(&self, passphrase: &str) -> Result<()> {
        let master = self.master_key().ok_or_else(|| refused!("{} is not encrypted", self.location()))?;
        let store = &*self.0.store;
        store.replace(KEYRING, in_the_clear(KEYRING, &Keyring::lock(master, passphrase)?))?;
        later_keys(store)?.iter().try_for_each(|key| store.delete(key))
    }

    /// Lets the other repository's present passphrase open this one too, and says whether that is new. Ours stays, or
    /// whoever can write to the other could lock everybody out of this one.
    pub fn take_keyring(&self, from: &Repository) -> Result<bool> {
        if self.master_key().is_none() {
            return Ok(false);
        }
        let Some(theirs) = unless_lost(read_keyring(&*from.0.store))? else { return Ok(false) };
        let key = format!("{LATER}/{}", hex::encode(&blake3::hash(&to_json(&theirs)).as_bytes()[..8]));
        for known in [KEYRING, &key] {
            if unless_lost(read_keyring_at(&*self.0.store, known))?.as_ref() == Some(&theirs) {
                return Ok(false);
            }
        }
        self.0.store.replace(&key, in_the_clear(&key, &theirs)).map(|()| true)
    }
}

pub(crate) fn unlock_by_passphrase(store: &dyn Store, passphrase: &str) -> Result<MasterKey> {
    let unlock = |key: &str| read_keyring_at(store, key)?.unlock(passphrase);
    let first = unlock(KEYRING);
    if first.as_ref().is_err_and(|error| !error.may_pass()) {
        for key in later_keys(store)? {
            match unlock(&key) {
                Err(error) if !error.may_pass() => {}
                outcome => return outcome,
            }
        }
    }
    first
}

fn later_keys(store: &dyn Store) -> Result<Vec<String>> {
    let listed = store.list(LATER)?.objects.into_iter().filter(|object| !object.name.starts_with('.'));
    Ok(listed.map(|object| format!("{LATER}/{}", object.name)).collect())
}
