//! The two objects that are stored without encryption, since they say whether there is any and how to undo it.

use bytes::Bytes;
use pgreel_base::{Error, ErrorKind, Result, random};
use pgreel_store::{Location, MARKER, Store};
use serde::{Deserialize, Serialize};

use crate::keys::{KEYRING, Keyring, MasterKey};
use crate::object::{self, Object, to_json};
use crate::seal::Secrets;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Marker {
    pub id: String,
    pub key_fingerprint: Option<String>,
}

impl Marker {
    pub(crate) fn new(master: Option<&MasterKey>) -> Marker {
        Marker { id: hex::encode(random::<16>()), key_fingerprint: master.map(MasterKey::fingerprint) }
    }
}

pub(crate) fn in_the_clear(key: &str, value: &impl Serialize) -> Bytes {
    object::assemble(&Secrets::new(None), key, &to_json(value), &[])
}

pub(crate) fn read_marker(store: &dyn Store, location: &Location) -> Result<Marker> {
    let bytes = store.get(MARKER, None)?.ok_or_else(|| {
        Error::new(ErrorKind::NoRepository, format!("there is no repository at {location}")).with_hint(
            "check the address, and that its disk is mounted. `pgreel init` makes a new repository.",
        )
    })?;
    Object::parse(&Secrets::new(None), MARKER, bytes)?.head.json()
}

pub(crate) fn read_keyring(store: &dyn Store) -> Result<Keyring> {
    let bytes = store.get(KEYRING, None)?.ok_or(Error::missing(KEYRING))?;
    Object::parse(&Secrets::new(None), KEYRING, bytes)?.head.json()
}
